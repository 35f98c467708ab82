"""With the example's callback, a `fit` that is stopped and resumed ends as an unbroken one."""

import os
import runpy
import signal

import numpy as np
import pytest

import jaxckpt
from tests.rig import ROOT
from tests.tree.test_keras import keras  # noqa: F401

X, Y = np.random.default_rng(0).normal(size=(2, 10, 3)).astype("f4")  # five batches an epoch


class Crash(Exception):
    pass


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise Crash


@pytest.fixture
def fit(keras):  # noqa: F811
    checkpoints = runpy.run_path(str(ROOT / "examples/trainers/keras_callback.py"))["Checkpoints"]

    def fit(manager=None, *, seed=0, together=1, at=None, do=None):
        """Trains a new model, and calls `do` in the batch `at`. Gives the state, and each epoch's loss."""
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.3), keras.layers.Dense(3)])
        model.compile("adam", "mse", steps_per_execution=together)
        epochs = []
        watch = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
            on_train_batch_begin=lambda batch, logs: (epochs[-1], batch) == at and do(),
        )
        callbacks = [watch, checkpoints(manager)] if manager else []
        history = model.fit(X, Y, batch_size=2, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
        state = [variable.numpy().tobytes() for variable in model.variables + model.optimizer.variables]
        return state, dict(zip(history.epoch, history.history["loss"]))

    return fit


@pytest.mark.parametrize(
    ("together", "at", "steps"),
    [(1, (1, 1), [4, 7, 8, 12, 15]), (1, (0, 4), [4, 5, 8, 12, 15]), (2, (1, 2), [4, 5, 8, 9])],
    ids=["within an epoch", "in an epoch's last batch", "with several batches a step"],
)
def test_sigterm_saves_the_step_and_the_next_fit_goes_on_from_it(tmp_path, fit, together, at, steps):
    state, losses = fit(together=together)
    with jaxckpt.CheckpointManager(tmp_path, save_every=4) as manager:
        fit(manager, together=together, at=at, do=sigterm)
    assert manager.preempted and manager.steps() == steps[:2]
    with jaxckpt.CheckpointManager(tmp_path, save_every=4) as manager:
        resumed = fit(manager, together=together, seed=1)
    assert resumed == (state, {epoch: loss for epoch, loss in losses.items() if epoch >= at[0]})
    assert not manager.preempted and manager.steps() == steps


def test_a_crashed_run_resumes_and_a_finished_one_trains_no_more(tmp_path, fit):
    state, _ = fit()
    with pytest.raises(Crash), jaxckpt.CheckpointManager(tmp_path, save_every=4) as manager:
        fit(manager, at=(2, 0), do=crash)
    assert manager.steps() == [4, 8]
    for seed in (1, 2):
        with jaxckpt.CheckpointManager(tmp_path, save_every=4) as manager:
            assert fit(manager, seed=seed)[0] == state
        assert manager.steps() == [4, 8, 12, 15]
