"""The Keras models in release-1.1.0-keras/, each saved by that release as `Stateful(filled(create(...)))`."""

import numpy as np

X = np.linspace(1, 9, 16, dtype="f4").reshape(4, 4)
KINDS = ("sequential", "functional", "subclass", "towers", "scaled")


def create(keras, kind):
    layers, x = keras.layers, keras.Input((4,))
    stack = [layers.Normalization(), layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)]
    stack += [layers.Dense(3, name="block_3", trainable=False), layers.Dense(2)]

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.scale = keras.Sequential([x, *stack]), self.add_weight((), "random_normal")

        def call(self, x):
            return self.inner(x) * self.scale

    if kind == "functional":
        y = x
        for layer in stack:
            y = layer(y)
        model = keras.Model(x, y)
    elif kind == "towers":
        left, right = (keras.Model(x, layers.Dense(2, name="projection")(x), name=name) for name in "lr")
        model = keras.Model(x, left(x) - right(x))
    else:
        model = Own() if kind == "subclass" else keras.Sequential([x, *stack])
    model(X)
    adam = keras.optimizers.Adam()
    model.compile(keras.optimizers.LossScaleOptimizer(adam) if kind == "scaled" else adam, "mse")
    return model


def filled(model):
    """`model`, with its optimizer built and a different value in each variable."""
    model.optimizer.build(model.trainable_variables)
    for number, variable in enumerate([*model.variables, *model.optimizer.variables], 1):
        variable.assign(np.full(variable.shape, number))
    for layer in model._flatten_layers():
        getattr(layer, "finalize_state", lambda: None)()
    return model
