"""A training script for the tests to signal and kill: `trainer.py DIRECTORY SAVE_EVERY STEPS`.

It prints each step, and at the end a digest of its state.
"""

import hashlib
import itertools
import multiprocessing
import sys
import time
import warnings

import jax
import numpy as np

import jaxckpt


@jax.jit
def update(weights, key, batch):
    key, noise = jax.random.split(key)
    return 0.9 * weights + batch * jax.random.normal(noise, weights.shape), key


def train(directory, save_every, steps):
    data = np.random.default_rng(0)
    state = {"weights": np.zeros(64, np.float32), "key": jax.random.key(0), "data": data.bit_generator.state}
    with jaxckpt.CheckpointManager(directory, save_every=save_every, keep_last=2) as manager:
        state, last = manager.resume(state)
        data.bit_generator.state = state["data"]
        for step in itertools.takewhile(steps.__ge__, itertools.count((last or 0) + 1)):
            weights, key = update(state["weights"], state["key"], data.random(64, np.float32))
            state = {"weights": weights, "key": key, "data": data.bit_generator.state}
            manager.save(step, state, metrics={"sum": weights.sum()})
            print(step, flush=True)
            if manager.preempted:
                return "preempted"
    return hashlib.sha256(np.asarray(state["weights"])).hexdigest()


def a_forked_worker_dies_of_sigterm(directory):
    warnings.simplefilter("ignore")
    context = multiprocessing.get_context("fork")
    ready = context.Event()

    def work():
        ready.set()
        for _ in range(600):
            time.sleep(0.05)

    with jaxckpt.CheckpointManager(directory):
        worker = context.Process(target=work)
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
    return worker.exitcode


if __name__ == "__main__":
    print(train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
