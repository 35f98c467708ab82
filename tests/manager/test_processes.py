"""Three processes under `jax.distributed`."""

import contextlib
import itertools
import os
import signal
import time
from datetime import timedelta

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import CheckpointManager, Options, PerProcess
from jaxckpt.processes import group
from tests.cluster import Cluster
from tests.manager.runs import entries, failing_commits, flip_a_bit
from tests.servers import BUCKET, s3_environment

OPTIONS = Options(timeout=30)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3) as cluster:
        yield cluster


def state(step):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
    x = jax.make_array_from_callback((6,), sharding, lambda index: np.full(2, step, np.int32))
    return {"x": x, "reader": PerProcess(10 * step + jax.process_index())}


def held_here(tree):
    return int(tree["x"].addressable_shards[0].data[0]), tree["reader"].value


def train(directory, stop, environment=()):
    os.environ.update(environment)
    with CheckpointManager(directory, save_every=2, keep_best=1, best_by="loss", options=OPTIONS) as manager:
        tree, last = manager.resume(state(0))
        for step in range((last or 0) + 1, stop + 1):
            manager.save(step, state(step), metrics={"loss": step + jax.process_index()})
            if jax.process_index() == 0 and manager.should_save(step):  # logging, which must not hang
                assert (manager.steps()[-1], manager.metrics(step)) == (step, {"loss": step})
                assert (manager.latest_step(), manager.best_step()) == (step, 2)
        with pytest.raises(jaxckpt.CheckpointExistsError):
            manager.save(stop, state(0))
        return last, held_here(tree), manager.steps(), held_here(manager.load("best", state(0)))


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_all_save_and_resume_the_same_steps(cluster, tmp_path, storage, request):
    where, environment = tmp_path, {}
    if storage == "s3":
        where, environment = (
            f"s3://{BUCKET}/{tmp_path.name}",
            s3_environment(request.getfixturevalue("minio")),
        )
    assert cluster.run(train, where, 4, environment) == [
        (None, (0, i), [2, 4], (2, 20 + i)) for i in range(3)
    ]
    assert cluster.run(train, where, 6) == [(4, (4, 40 + i), [2, 6], (2, 20 + i)) for i in range(3)]


def train_by_a_clock_of_its_own(directory):
    now, real, trips = [0.0], (time.monotonic, group.join), []
    time.monotonic = lambda: now[0]
    manager = CheckpointManager(directory, save_every=timedelta(seconds=10), options=OPTIONS)
    time.monotonic, group.join = real[0], lambda *args: trips.append(1) or real[1](*args)
    try:
        taken = []
        for step in range(1, 3500):
            now[0] += [0.01, 1.0, 0.0][jax.process_index()]
            due = manager.should_save(step)
            assert manager.save(step, state(step) if due else None) == due
            taken += [step] * due
        manager.close()
    finally:
        group.join = real[1]
    return taken, len(trips)


def test_process_zero_keeps_the_time_with_few_round_trips(cluster, tmp_path):
    first, *others = cluster.run(train_by_a_clock_of_its_own, tmp_path)
    assert others == [first, first]
    taken, trips = first
    assert [round(step, -3) for step in taken] == [1000, 2000, 3000]
    assert trips < 40


def save_two(directory):
    with CheckpointManager(directory, options=OPTIONS) as manager:
        manager.save(1, state(1))
        manager.save(2, state(2))


def resume(directory, fallback=False, mismatch_on=None):
    like = state(0) | ({"extra": 1} if jax.process_index() == mismatch_on else {})
    tree, step = CheckpointManager(directory, options=OPTIONS).resume(like, fallback=fallback)
    return step, held_here(tree)


def test_all_fall_back_though_only_one_reads_the_damage(cluster, tmp_path):
    cluster.run(save_two, tmp_path)
    errors = cluster.outcomes(resume, tmp_path, mismatch_on=1)
    assert all(isinstance(error, jaxckpt.MismatchError) and "extra" in str(error) for error in errors)
    flip_a_bit(tmp_path / "2", "2-*")
    for process, error in enumerate(cluster.outcomes(resume, tmp_path)):
        assert isinstance(error, jaxckpt.CorruptCheckpointError)
        assert ("On process 2" in str(error)) == (process != 2) and "last good step is 1" in str(error)
    assert cluster.run(resume, tmp_path, fallback=True) == [(1, (1, 10 + i)) for i in range(3)]


def fail_once(directory):
    raised = []
    with CheckpointManager(directory, save_every=2, options=OPTIONS) as manager:
        for step in range(7):
            with failing_commits() if step == 2 else contextlib.nullcontext():
                try:
                    manager.save(step, state(step))
                except jaxckpt.CheckpointError as error:
                    raised.append((step, "on fire" in str(error)))
                if jax.process_index() == 0:
                    manager.steps()
    return raised, manager.steps()


def test_a_failure_is_raised_on_all_at_the_same_step(cluster, tmp_path):
    assert cluster.run(fail_once, tmp_path) == [([(4, True)], [0, 6])] * 3


def follow(directory):
    return list(CheckpointManager(directory, options=OPTIONS).watch(0.1 if jax.process_index() == 0 else 0))


def test_all_watch_the_same_steps(cluster, tmp_path):
    cluster.run(save_two, tmp_path)
    assert cluster.run(follow, tmp_path) == [[1, 2]] * 3


def train_until_preempted(directory):
    with CheckpointManager(directory, save_every=10**9, options=OPTIONS) as manager:
        for step in itertools.count(7, 7):
            if step == 35 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.002 * (1 + jax.process_index()))  # training, at unequal speeds
            manager.save(step, state(step))
            if manager.preempted:
                return step


def test_sigterm_to_one_stops_all_at_the_same_step(cluster, tmp_path):
    steps = cluster.run(train_until_preempted, tmp_path)
    assert steps == [steps[0]] * 3
    assert entries(tmp_path) == [str(steps[0])]
    assert [step for step, _ in cluster.run(resume, tmp_path)] == steps


def fail_on_process_0(path):
    calls, raised = [], None

    def hook(step, stats):
        calls.append(step)
        assert step != 1, "the hook failed"

    with CheckpointManager(path, on_commit=None if jax.process_index() else hook) as manager:
        manager.save(1, state(1))
        manager.steps()
        manager._background.writer.hooks.wait()
        try:
            manager.save(2, state(2))
        except (AssertionError, jaxckpt.CoordinationError) as error:
            raised = "the hook failed" in str(error)
        manager.save(3, state(3))
    return calls, raised, manager.steps()


def test_with_several_processes_only_the_first_calls_it_and_all_raise_its_failure(cluster, tmp_path):
    assert cluster.run(fail_on_process_0, tmp_path) == [([1, 3], True, [1, 3]), *[([], True, [1, 3])] * 2]


def save_continuously(path):
    with CheckpointManager(path, save_every="continuous") as manager:
        saved = [step for step in range(20) if manager.save(step, state(step))]
    return saved, manager.steps()


def test_every_process_takes_the_continuous_saves_that_process_0_does(cluster, tmp_path):
    first, *others = cluster.run(save_continuously, tmp_path)
    assert others == [first] * 2 and first[0] == first[1] != []


def save_only_when_asked(path, answer):
    with CheckpointManager(path, save_every=10**9, options=OPTIONS) as manager:
        manager.save(0, state(0))
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        for step in itertools.count(1):
            time.sleep(0.002 * (1 + jax.process_index()))
            if manager.preemption_requested:
                return step, answer and manager.save(step, state(step)), manager.preempted


@pytest.mark.parametrize("answer", [True, False], ids=["answered", "unanswered"])
def test_a_request_to_stop_reaches_all_at_one_step_and_ends_them_if_no_save_answers_it(tmp_path, answer):
    with Cluster(3) as cluster:
        first, second, _ = cluster.outcomes(save_only_when_asked, tmp_path, answer)
    if answer:
        assert first == second == (int(entries(tmp_path)[-1]), True, True)
    else:
        assert first.code == -signal.SIGTERM and second.code and entries(tmp_path) == ["0"]


def diverge_on_one(path):
    with CheckpointManager(path, keep_last=1, keep_every=3, slim="x", options=OPTIONS) as manager:
        for step in range(3, 7):
            mine = np.array([np.nan if step > 4 and jax.process_index() == 2 else 0.0])
            manager.save(step, state(step) | {"mine": PerProcess(mine)})
        steps = manager.steps()
        manager.rewind(4)
        return steps, manager.resume(None)[1], list(manager.load(3))


def test_one_processs_nan_keeps_the_last_good_step_whole_for_all(cluster, tmp_path):
    assert cluster.run(diverge_on_one, tmp_path) == [([3, 4, 6], 4, ["x"])] * 3


def save_a_bad_metric_on_one(path):
    with CheckpointManager(path, options=OPTIONS) as manager:
        manager.save(1, state(1), metrics={"loss": "high" if jax.process_index() == 1 else 1})


def test_a_metric_that_one_process_refuses_fails_the_save_on_all(cluster, tmp_path):
    assert all(
        "The metric loss" in str(error) for error in cluster.outcomes(save_a_bad_metric_on_one, tmp_path)
    )
