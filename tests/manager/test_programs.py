"""Whole programs that are signalled, killed, followed, or left to exit."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from jaxckpt import CheckpointManager, CheckpointNotFoundError
from tests.manager import trainer
from tests.manager.runs import PATIENCE, entries, fill, tree, value


@contextlib.contextmanager
def python(*arguments):
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_run_that_is_preempted_and_killed_ends_like_one_left_alone(tmp_path):
    run, chance = tmp_path / "run", random.Random(0)
    with python("-m", "tests.manager.trainer", run, 10**9, 10**9) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        *_, last, word = ["1", *process.stdout.read().split()]
        assert (word, process.wait(PATIENCE), entries(run)) == ("preempted", 0, [last])

    for _ in range(2):
        with python("-m", "tests.manager.trainer", run, 1, 10**9) as process:
            for _ in range(chance.randint(2, 6)):
                step = int(process.stdout.readline())
            time.sleep(chance.random() / 50)  # to land anywhere in a save or a deletion
        assert CheckpointManager(run).latest_step() >= step - 1

    end = CheckpointManager(run).latest_step() + 3
    assert trainer.train(run, 1, end) == trainer.train(tmp_path / "alone", 10**9, end)
    assert [len(entries(run / str(step))) for step in entries(run)] == [3, 3]


EXIT = """
import sys, threading
from tests.manager import runs, trainer
print(trainer.a_forked_worker_dies_of_sigterm(sys.argv[1]))

def wait_for_exit(store, key):
    threading.main_thread().join()

manager = runs.CheckpointManager(sys.argv[1], keep_best=1, best_by="loss")
hook = runs.intercepted("publish", wait_for_exit)
hook.__enter__()
manager.save(3, runs.tree(3), metrics={"loss": 0.5})
"""


def test_workers_stay_mortal_and_a_pending_save_and_its_retention_finish_at_exit(tmp_path):
    fill(tmp_path, {1: 0.1, 2: 0.2})
    with python("-c", EXIT, tmp_path) as process:
        assert (int(process.stdout.read()), process.wait(PATIENCE)) == (-signal.SIGTERM, 0)
    manager = CheckpointManager(tmp_path)
    assert (entries(tmp_path), value(manager.load(3)), manager.metrics(3)) == (["1", "3"], 3, {"loss": 0.5})


EVALUATOR = """
import sys
from tests.manager.test_programs import evaluate
evaluate(sys.argv[1])
"""


def evaluate(directory):
    manager = CheckpointManager(directory)
    for step in manager.watch(PATIENCE):
        with contextlib.suppress(CheckpointNotFoundError):
            assert value(manager.load(step)) == step
            manager.set_metrics(step, {"error": abs(step - 2)})
        print(step, flush=True)
        if step == 30:
            return


def test_an_evaluator_follows_a_run_and_its_scores_steer_retention(tmp_path):
    with (
        python("-c", EVALUATOR, tmp_path) as evaluator,
        CheckpointManager(tmp_path, keep_best=1, best_by="error") as manager,
    ):
        for step in range(5):
            manager.save(step, tree(step))
            assert int(evaluator.stdout.readline()) == step
        for step in range(5, 31):  # now too fast for it, so scores arrive while retention runs
            manager.save(step, tree(step))
        seen = [int(line) for line in evaluator.stdout]
        assert (evaluator.wait(PATIENCE), seen, seen[-1]) == (0, list(range(5, 31)), 30)
        manager.save(31, tree(31))  # retention runs only after a save
        assert (manager.steps(), manager.best_step()) == ([2, 31], 2)


def test_watch_yields_in_order_and_passes_over_what_was_deleted(anywhere):
    manager = fill(anywhere, [2, 9, 10])
    steps = manager.watch(timeout=0.05)
    assert next(steps) == 2
    manager.delete(9)
    fill(anywhere, [11])
    assert list(steps) == [10, 11]
