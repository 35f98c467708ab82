"""A callback that saves and resumes `fit`, for Keras 3.16 on JAX. Copy this file.

    with jaxckpt.CheckpointManager("run", save_every=1000, keep_last=3) as manager:
        model.fit(dataset, epochs=10, callbacks=[Checkpoints(manager)])
    if not manager.preempted:
        model.save("model.keras")

A step is a batch, or `steps_per_execution` of them. After SIGTERM the one in progress is saved, and `fit`
returns. The next `fit` reads and skips the batches of that epoch that are done. So the run ends as an
unbroken one would, if each epoch always has the same batches in order, and other callbacks have no state.
"""

import keras

import jaxckpt


class Checkpoints(keras.callbacks.Callback):
    def __init__(self, manager):
        super().__init__()
        self._manager = manager

    def on_train_begin(self, logs=None):
        self._state = jaxckpt.Stateful(model := self.model)
        _, self._saved = self._manager.resume(self._state)
        self._step, self._position = self._saved or 0, {"epoch": 0, "batches": 0}
        if self._saved is not None:
            self._position = self._manager.metadata(self._saved)
        model._initial_epoch = self._position["epoch"]  # as Keras's own BackupAndRestore does
        self._skip, self._train = self._position["batches"], model.train_function
        self._metrics = [variable.numpy() for variable in model.metrics_variables]

    def on_epoch_begin(self, epoch, logs=None):
        self._epoch = epoch
        if self._skip:
            model = self.model
            for variable, value in zip(model.metrics_variables, self._metrics):  # `fit` has just reset them
                variable.assign(value)
            so_far = model.get_metrics_result()

            def skip(state, batches):
                next(batches)
                return so_far, state

            model.train_function = skip

    def on_train_batch_end(self, batch, logs=None):
        if self._skip:
            if batch + 1 >= self._skip:
                self._stop_skipping()
            return
        self._step, self._position = self._step + 1, {"epoch": self._epoch, "batches": batch + 1}
        if self._manager.save(self._step, self._state, metadata=self._position):
            self._saved = self._step
        if self._manager.preempted:
            self.model.stop_training = True

    def on_epoch_end(self, epoch, logs=None):
        self._stop_skipping()  # in case the epoch has become shorter

    def on_train_end(self, logs=None):
        self.model._initial_epoch = None
        if self._step != (self._saved or 0):
            self._manager.save(self._step, self._state, metadata=self._position, force=True)

    def _stop_skipping(self):
        if self._skip:
            self._skip, self.model.train_function = 0, self._train
