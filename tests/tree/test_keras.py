"""A Keras model in a Stateful loads into another instance, whether or not either is compiled or trained."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import MismatchError, Stateful, UnsupportedTypeError
from tests.frozen import keras_models
from tests.loading.test_migrating import resume

X, Y = np.linspace(0, 1, 16, dtype="f4").reshape(4, 4), np.ones((4, 2), "f4")


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        import keras
    return keras


def create(keras, optimizer=None, kind="sequential"):
    layers = keras.layers
    stack = [
        layers.Dense(3),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(3, name="block_3"),
    ]
    stack.append(layers.Dense(2))

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.scale = keras.Sequential(stack), self.add_weight((), "random_normal")

        def call(self, x):
            return self.inner(x) * self.scale

    if kind == "sequential":
        model = keras.Sequential([keras.Input((4,)), *stack])
    elif kind == "functional":
        x = inputs = keras.Input((4,))
        for layer in stack:
            x = layer(x)
        model = keras.Model(inputs, x)
    else:
        (model := Own())(X)
    if optimizer:
        model.compile(optimizer, "mse", metrics=["mae"])
    return model


def values(variables):
    return [variable.numpy().tolist() for variable in variables]


@pytest.mark.parametrize("kind", ["sequential", "functional", "subclass"])
def test_a_second_instance_takes_the_weights_and_the_optimizer(tmp_path, keras, kind):
    model, fresh = create(keras, "adam", kind), create(keras, "adam", kind)
    model.optimizer.build(model.trainable_variables)
    for i, variable in enumerate(model.optimizer.variables):
        variable.assign(np.full(variable.shape, i + 1))
    jaxckpt.save(tmp_path, {"model": Stateful(model)})
    for _ in ("not built", "built"):
        jaxckpt.load(tmp_path, {"model": Stateful(fresh)})
        assert values(fresh.variables) == values(model.variables)
        assert values(fresh.optimizer.variables) == values(model.optimizer.variables)
    assert any(path.endswith("layers/dense_1/kernel") for path in jaxckpt.inspect(tmp_path).leaves)


def test_training_goes_on_alike_from_a_save_in_a_callback(tmp_path, keras):
    model, fresh = create(keras, "adam"), create(keras, "adam")
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: jaxckpt.save(tmp_path / str(batch), Stateful(model))
    )
    model.fit(X, Y, batch_size=2, shuffle=False, verbose=0, callbacks=[save])
    jaxckpt.load(tmp_path / "0", Stateful(fresh))
    fresh.fit(X[2:], Y[2:], batch_size=2, verbose=0)
    assert values(fresh.variables) == values(model.variables)


@pytest.mark.parametrize(
    ("saved", "loaded"), [(None, None), ("adam", None), (None, "adam"), ("adam", "adam")]
)
def test_either_model_may_be_uncompiled(tmp_path, keras, saved, loaded):
    model, fresh = create(keras, saved), create(keras, loaded)
    jaxckpt.save(tmp_path, Stateful(model))
    jaxckpt.load(tmp_path, Stateful(fresh))
    assert values(fresh.variables) == values(model.variables)


def test_a_run_does_not_resume_without_its_optimizer(tmp_path, keras):
    jaxckpt.save(tmp_path, {"model": Stateful(model := create(keras, "adam"))})
    before = values((fresh := create(keras)).variables)
    with pytest.raises(MismatchError, match="must first be compiled"):
        resume(tmp_path, {"model": Stateful(fresh)})
    assert values(fresh.variables) == before
    resume(tmp_path, {"model": Stateful(fresh)}, {"select": "!**/optimizer_variables"})
    assert values(fresh.variables) == values(model.variables)


def test_another_model_or_optimizer_is_refused_with_nothing_set(tmp_path, keras):
    jaxckpt.save(tmp_path / "a", [Stateful(create(keras, "adam"))])
    before = values((other := create(keras, "sgd")).variables)
    with pytest.raises(MismatchError, match=r"optimizer/sgd/iterations +wanted"):
        jaxckpt.load(tmp_path / "a", [Stateful(other)])
    assert values(other.variables) == before
    jaxckpt.load(tmp_path / "a", [Stateful(other)], select="!**/optimizer_variables")
    assert values(other.variables) != before
    with pytest.raises(MismatchError, match="dense/kernel"):
        jaxckpt.load(tmp_path / "a", [Stateful(keras.Sequential([keras.Input((4,)), keras.layers.Dense(9)]))])
    with pytest.raises(UnsupportedTypeError, match="`0` in the tree is a Keras model that is not built"):
        jaxckpt.save(tmp_path / "b", [Stateful(keras.Sequential([keras.layers.Dense(2)]))])


def randomized(variables, seed=0):
    rng = np.random.default_rng(seed)
    for variable in variables:
        variable.assign(rng.uniform(1, 9, variable.shape).astype(variable.dtype))


LEAVES = st.sampled_from(["dense", "named", "normalization", "batch", "dropout", "shared", "own"])
PLANS = st.recursive(
    LEAVES,
    lambda inner: st.tuples(
        st.sampled_from(["sequential", "functional", "branches", "subclass", "dict"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


def assemble(keras, plan, random):
    """A model of this plan. `random` chooses the order in which its layers are made, and which are frozen."""
    layers, shared = keras.layers, keras.layers.Dense(4)

    class Own(keras.Layer):
        def build(self, _):
            self.terms = [self.add_weight((4,), name=f"{self.name}_term") for _ in range(2)]

        def call(self, x):
            return x * self.terms[0] + self.terms[1]

    class Holder(keras.Model):
        def __init__(self, parts):
            super().__init__()
            self.parts = parts

        def call(self, x):
            for part in self.parts.values() if isinstance(self.parts, dict) else self.parts:
                x = part(x)
            return x

    def normalization():
        """Built while Keras traces the model that holds it, it would keep a tracer."""
        (layer := layers.Normalization()).build(X.shape)
        return layer

    def make(plan):
        if plan == "named":
            x = keras.Input((4,))
            return keras.Model(x, layers.Dense(4, name="projection")(x))
        if isinstance(plan, str):
            return {
                "dense": lambda: layers.Dense(4),
                "normalization": normalization,
                "batch": layers.BatchNormalization,
                "dropout": lambda: layers.Dropout(random.choice([0.0, 0.5])),
                "shared": lambda: shared,
                "own": Own,
            }[plan]()
        kind, plans = plan
        made = {n: make(plans[n]) for n in random.sample(range(len(plans)), len(plans))}
        parts, x = [made[n] for n in range(len(plans))], keras.Input((4,))
        if kind in ("subclass", "dict"):
            return Holder(parts if kind == "subclass" else {part.name: part for part in parts})
        if kind == "sequential":
            return keras.Sequential([x, *dict.fromkeys(parts)])
        y = x
        for part in parts:
            y = part(y) if kind == "functional" else part(x) - y
        return keras.Model(x, y)

    (model := make(("subclass", [plan])))(X)
    for layer in model._flatten_layers(include_self=False):
        if random.random() < 0.2:
            layer.trainable = False
    return model


@settings(max_examples=25, deadline=None)
@given(plan=PLANS, random=st.randoms(use_true_random=False))
def test_a_load_sets_what_load_weights_does(tmp_path_factory, keras, plan, random):
    folder = tmp_path_factory.mktemp("oracle")
    model, ours, theirs = (assemble(keras, plan, random) for _ in range(3))
    randomized(model.weights)
    model.save_weights(folder / "m.weights.h5")
    theirs.load_weights(folder / "m.weights.h5")
    jaxckpt.save(folder / "c", Stateful(model))
    jaxckpt.load(folder / "c", Stateful(ours))
    assert values(ours.weights) == values(theirs.weights)
    np.testing.assert_array_equal(ours(X), theirs(X))


def test_what_layers_derive_or_store_themselves_is_loaded_even_after_predicting(tmp_path, keras):
    class Lookup(keras.Layer):
        table = np.zeros(0)

        def call(self, x):
            return x + self.table.sum()

        def save_own_variables(self, store):
            store["table"] = self.table

        def load_own_variables(self, store):
            self.table = store["table"][:]

    model, fresh = (
        keras.Sequential([keras.Input((4,)), keras.layers.Normalization(), Lookup()]) for _ in "ab"
    )
    model.layers[0].adapt(X)
    model.layers[1].table = np.arange(3.0)
    fresh.predict(X, verbose=0)
    jaxckpt.save(tmp_path, Stateful(model))
    jaxckpt.load(tmp_path, Stateful(fresh))
    np.testing.assert_array_equal(fresh.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_a_state_loads_from_another_format(tmp_path, keras, format):
    model, fresh = create(keras, "adam"), create(keras, "adam")
    model.optimizer.build(model.trainable_variables)
    randomized(model.optimizer.variables)
    jaxckpt.export(tmp_path / "out", Stateful(model), format=format)
    jaxckpt.load(tmp_path / "out", Stateful(fresh))
    assert values(fresh.variables + fresh.optimizer.variables) == values(
        model.variables + model.optimizer.variables
    )


def test_lora_stays_apart_from_the_kernel(tmp_path, keras):
    model, fresh = create(keras), create(keras)
    for each in (model, fresh):
        each.layers[0].enable_lora(2)
    randomized(model.weights)
    jaxckpt.save(tmp_path, Stateful(model))
    jaxckpt.load(tmp_path, Stateful(fresh))
    assert values(fresh.variables) == values(model.variables)


@pytest.mark.parametrize("name", ["Adam", "Adafactor", "Muon", "Nadam", "SGD", "scaled", "averaged"])
def test_every_optimizer_of_a_model_is_loaded_whether_or_not_it_is_built(tmp_path, keras, name):
    def optimizer():
        if name == "scaled":
            return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
        if name == "averaged":
            return keras.optimizers.RMSprop(use_ema=True, gradient_accumulation_steps=2)
        return getattr(keras.optimizers, name)()

    model, fresh = create(keras, optimizer(), "subclass"), create(keras, optimizer(), "subclass")
    model.second, fresh.second = optimizer(), optimizer()
    model.optimizer.build(model.trainable_variables)
    model.second.build(model.inner.trainable_variables[::-2])
    randomized(model.optimizer.variables + model.second.variables)
    jaxckpt.save(tmp_path, Stateful(model))
    for _ in ("not built", "built"):
        jaxckpt.load(tmp_path, Stateful(fresh))
        assert values(fresh.optimizer.variables) == values(model.optimizer.variables)
        assert values(fresh.second.variables) == values(model.second.variables)


@pytest.mark.parametrize("name", ["adam", "adafactor"])
def test_after_freezing_each_weight_keeps_its_own_slots(tmp_path, keras, name):
    def frozen(number):
        model = keras.Sequential([keras.Input((4,)), *[keras.layers.Dense(4, use_bias=False) for _ in "abc"]])
        model.layers[number].trainable = False
        model.compile(name, "mse")
        return model

    def slots(model, number):
        optimizer = model.optimizer
        lists = (optimizer._momentums,) if name == "adam" else (optimizer._r, optimizer._c, optimizer._v)
        return values(each[optimizer._get_variable_index(model.layers[number].kernel)] for each in lists)

    model, fresh = frozen(0), frozen(2)
    model.optimizer.build(model.trainable_variables)
    randomized(model.optimizer.variables)
    jaxckpt.save(tmp_path, Stateful(model))
    resume(tmp_path, Stateful(fresh))
    assert values(fresh.weights) == values(model.weights)
    assert slots(fresh, 1) == slots(model, 1)
    assert not any(np.any(slot) for slot in slots(fresh, 0))


@pytest.mark.parametrize("kind", keras_models.KINDS)
def test_what_release_1_1_stored_loads(keras, kind):
    folder = Path(keras_models.__file__).with_name("release-1.1.0-keras") / kind
    model, fresh = keras_models.filled(keras_models.create(keras, kind)), keras_models.create(keras, kind)
    jaxckpt.load(folder, Stateful(fresh))
    assert values(fresh.variables) == values(model.variables)
    assert values(fresh.optimizer.variables) == values(model.optimizer.variables)
    np.testing.assert_array_equal(fresh(X), model(X))
    (unfrozen := keras_models.create(keras, kind)).trainable = True
    jaxckpt.load(folder, Stateful(unfrozen), select="!optimizer_variables")
    assert values(unfrozen.variables) == values(model.variables)
    with pytest.raises(MismatchError):
        jaxckpt.load(folder, Stateful(create(keras, "adam")))


@pytest.mark.parametrize("only_weights", [False, True])
def test_what_the_orbax_callback_of_keras_stored_loads(tmp_path, keras, only_weights):
    fresh, model = create(keras, "adam"), create(keras, "adam")
    save = keras.callbacks.OrbaxCheckpoint(tmp_path, save_on_background=False, save_weights_only=only_weights)
    model.fit(X, Y, verbose=0, callbacks=[save])
    jaxckpt.load(tmp_path / "0/pytree", Stateful(fresh))
    assert values(fresh.variables) == values(model.variables)
    assert (values(fresh.optimizer.variables) == values(model.optimizer.variables)) != only_weights
