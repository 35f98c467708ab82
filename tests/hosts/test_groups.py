"""Groups by themselves: their threads, heartbeats and traffic, and jobs in which they cannot form."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import pytest

import jaxckpt
from bench.coordination import Metered, send_for_all
from jaxckpt import CoordinationError, Options
from jaxckpt.devices.jax_internals import key_value_client
from jaxckpt.processes import service
from jaxckpt.processes.group import DistributedGroup, join, share, together
from jaxckpt.reporting.events import Operation
from jaxckpt.runtime.workers import Workers
from tests.cluster import ROOT, Cluster

TIMEOUT = 1.5
BRIEF = Options(timeout=TIMEOUT)


def open_many():
    before = set(threading.enumerate())
    with contextlib.ExitStack() as stack:
        many = [stack.enter_context(contextlib.closing(join(Options(), "many"))) for _ in range(200)]
        sums = {group.agree(1, sum) for group in many[:8]}
        beating = [thread.name for thread in threading.enumerate()].count("jaxckpt heartbeat")
        return sums, beating, len(set(threading.enumerate()) - before)


def test_open_groups_share_a_few_threads(pair):
    for sums, beating, started in pair.run(open_many):
        assert (sums, beating) == ({2}, 1) and started <= 2 * service._THREADS + 1


def wait_in_more_groups_than_there_are_threads():
    """Process 1's first waits take every thread, and are answered last."""
    many = [join(Options(), "crowd") for _ in range(service._THREADS + 2)]
    if jax.process_index():
        with ThreadPoolExecutor(len(many)) as threads:
            calls = []
            for group in many:
                calls.append(threads.submit(group.agree, 1, sum))
                while group._awaited is None and not calls[-1].done():
                    time.sleep(0.001)
            calls[-1].result()
            key_value_client().key_value_set("crowd", "the last was answered")
        sums = [call.result() for call in calls]
    else:
        sums = [many[-1].agree(1, sum)]
        key_value_client().blocking_key_value_get("crowd", 60_000)
        sums += [group.agree(1, sum) for group in many[:-1]]
    for group in many:
        group.close()
    return set(sums)


def test_a_group_gets_its_answer_when_no_thread_is_free_to_wait_for_it(pair):
    assert pair.run(wait_in_more_groups_than_there_are_threads) == [{2}] * 2


def agree_without_threads(failing):
    with mock.patch.object(service, "_pools", lambda: (Workers(0), Workers(0))), together(Options()) as group:
        assert group.agree(1, sum) == 2
        if jax.process_index() == failing:
            raise ValueError("no")
        group.agree(1, sum)


@pytest.mark.parametrize("failing", [0, 1])
def test_answers_and_failures_arrive_where_no_thread_can_start(pair, failing):
    errors = pair.outcomes(agree_without_threads, failing)
    assert str(errors[1 - failing]) == f"Process {failing} failed with ValueError: no"


def wait_behind_others():
    with contextlib.closing(join(BRIEF, "behind")) as group:
        if jax.process_index():
            group.moved = time.monotonic_ns
            time.sleep(2 * TIMEOUT)
        return group.agree(1, sum)


def test_a_group_that_only_waits_its_turn_beats_with_the_progress_ahead_of_it(pair):
    assert pair.run(wait_behind_others) == [2, 2]


def work():
    operation = Operation("load", "somewhere")
    for _ in range(20):
        time.sleep(TIMEOUT / 10)
        operation.advance()
    return "done"


def work_together(worker, on_own_thread=True):
    with together(BRIEF) as group, ThreadPoolExecutor(1) as elsewhere:
        if jax.process_index() == worker:
            work() if on_own_thread else elsewhere.submit(work).result()
        return group.agree(1, sum)


def test_long_work_before_and_inside_an_agreement_is_waited_for(trio):
    assert trio.run(work_together, 2) == [3] * 3
    assert trio.run(share, BRIEF, work) == ["done"] * 3


def test_the_progress_of_unrelated_work_does_not_hide_a_stall(trio):
    for error in trio.outcomes(work_together, 2, on_own_thread=False):
        assert type(error) is CoordinationError
        assert error.problem == f"Process 2 made no progress for {TIMEOUT} s."
        assert "Options(timeout=...)" in error.remedy


class Overlapping(Metered):
    """Answers the first request for a part only once a second has come."""

    def __init__(self, client):
        super().__init__(client)
        self.asked, self.both = itertools.count(), threading.Barrier(2, timeout=30)

    def key_value_try_get_bytes(self, key):
        if "/parts/" in key and next(self.asked) < 2:
            self.both.wait()
        return self.__getattr__("key_value_try_get_bytes")(key)


def gather(hosts, size):
    def value(host):
        return bytes([host]) * size

    client, channel = key_value_client(), f"gather-{size}"
    if jax.process_index():
        return send_for_all(client, channel, hosts, value)
    metered = Overlapping(client)
    with contextlib.closing(DistributedGroup(metered, 0, hosts, channel, 600)) as group:
        assert group.agree(value(0), lambda values: values == [value(host) for host in range(hosts)])
    return sum(metered.fetched), client.key_value_dir_get_bytes(f"jaxckpt/{channel}/0/parts/")


@pytest.mark.parametrize("size", [3000, 9000], ids=["short", "long"])
def test_process_0_fetches_each_report_once_and_long_ones_in_parallel(pair, size):
    (fetched, left), _ = pair.run(gather, 101, size)
    assert 100 * size < fetched < 110 * size
    assert not left


def save_numpy(path, timeout):
    jaxckpt.save(path, {"step": 1}, options=Options(timeout=timeout))


def test_a_peer_that_has_not_started_its_backend_is_waited_for_only_until_the_timeout(tmp_path):
    with Cluster(2, backend=False) as cluster:
        [error] = cluster.outcomes(save_numpy, tmp_path, 1, on=[0], deadline=60)
        assert type(error) is CoordinationError and "backend did not start within 1 s" in str(error)
        cluster.run(save_numpy, tmp_path, 60)
    assert jaxckpt.load(tmp_path) == {"step": 1}


def test_hosts_that_are_not_coordinated_save_only_if_told_to_do_so_alone(tmp_path, monkeypatch):
    tree = {"w": jax.numpy.ones(3)}
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    manager = jaxckpt.CheckpointManager(tmp_path / "run")
    for save in (jaxckpt.save, jaxckpt.save_async, lambda _, tree: manager.save(1, tree)):
        with pytest.raises(CoordinationError, match=r"(?s)4 processes.*initialize\(\).*collective=False"):
            save(tmp_path / "a", tree)
    assert not list(tmp_path.iterdir())
    jaxckpt.save(tmp_path / "meant", tree, options=Options(collective=False))
    assert jaxckpt.load(tmp_path / "meant")["w"].tolist() == [1, 1, 1]


def test_saving_numpy_arrays_starts_no_backend(tmp_path):
    code = (
        "import sys, jax, numpy, jaxckpt; jaxckpt.save(sys.argv[1], numpy.ones(3)); "
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)
