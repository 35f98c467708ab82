"""One process fails, stalls, is frozen or is killed, in each phase of a save."""

import os
import signal
import tempfile
import time
from unittest import mock

import jax
import pytest

import jaxckpt
from jaxckpt import CoordinationError, Options, SaveStats
from jaxckpt.reporting import events
from jaxckpt.storage.local import LocalStore
from tests.cluster import Cluster, Ended
from tests.hosts import faults
from tests.hosts.trees import assert_same, check_state, ramp, save_state, spread, state

TIMEOUT = 2  # where a test leaves it at ten minutes, the cluster's deadline shows that nothing waited for it


def others(victim):
    return [index for index in range(3) if index != victim]


def assert_no_checkpoint(path):
    with pytest.raises(jaxckpt.CheckpointNotFoundError):
        jaxckpt.load(path)


def assert_next_save_works(cluster, path):
    cluster.run(save_state, path, 9, overwrite=True)
    cluster.run(check_state, path, 9)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_failure_in_any_phase_reaches_everyone_at_once_and_keeps_the_old_checkpoint(trio, tmp_path, victim):
    for phase in faults.phases(victim):
        save_state(tmp_path / phase)
    before = sorted(tmp_path.rglob("*"))
    trio.run(faults.start_failing, tmp_path, victim)
    outcomes = trio.run(faults.finish)
    trio.run(faults.heal)
    for phase in faults.phases(victim):
        assert type(outcomes[victim][phase]) is jaxckpt.StorageError
        for index in others(victim):
            error = outcomes[index][phase]
            assert type(error) is CoordinationError
            assert f"Process {victim} failed with StorageError" in str(error)
            assert f"No space left in {phase}" in str(error)
            assert not hasattr(error, "__notes__")
        check_state(tmp_path / phase)
    assert sorted(tmp_path.rglob("*")) == before
    assert_next_save_works(trio, tmp_path / "write")


def save_unsupported_leaf(path, victim):
    jaxckpt.save(path, {"x": object() if jax.process_index() == victim else 1})


@pytest.mark.parametrize("victim", [0, 1])
def test_a_tree_that_one_process_refuses_fails_everywhere_at_once(trio, tmp_path, victim):
    errors = trio.outcomes(save_unsupported_leaf, tmp_path / "c", victim)
    assert type(errors[victim]) is jaxckpt.UnsupportedTypeError
    for index in others(victim):
        assert type(errors[index]) is CoordinationError
        assert f"Process {victim} failed with UnsupportedTypeError: {errors[victim]}" in str(errors[index])
    assert not os.listdir(tmp_path)
    assert_next_save_works(trio, tmp_path / "c")


def save_while_files_vanish(path):
    """Process 2 fails, and process 1 syncs only after the attempt's files have been removed."""

    def fault(phase):
        if jax.process_index() == 2:
            while not list(path.glob("*/packs/1*")):
                time.sleep(0.01)
            raise jaxckpt.StorageError("The disk is full")
        if jax.process_index() == 1:
            while list(path.glob("*/packs/1*")):
                time.sleep(0.01)
            raise jaxckpt.StorageError("No such folder")

    faults.inject(fault)
    try:
        save_state(path)
    finally:
        faults.heal()


def test_the_first_failure_is_raised_and_not_one_that_it_caused(trio, tmp_path):
    errors = trio.outcomes(save_while_files_vanish, tmp_path / "sync")
    assert [str(error) for error in errors[:2]] == [
        "Process 2 failed with StorageError: The disk is full"
    ] * 2
    assert "No such folder" in errors[1].__notes__[0]  # in the traceback
    assert not os.listdir(tmp_path)


def save_until_interrupted(path):
    if jax.process_index() == 1:
        # Another thread writes, and must not get ahead of the main thread's handler.
        faults.inject(lambda phase: (signal.raise_signal(signal.SIGINT), time.sleep(1)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        save_state(path)
    finally:
        faults.heal()


def test_ctrl_c_in_one_process_ends_the_save_everywhere(pair, tmp_path):
    first, second = pair.outcomes(save_until_interrupted, tmp_path / "write")
    assert str(first) == "Process 1 failed with KeyboardInterrupt"
    assert type(second) is KeyboardInterrupt
    assert not os.listdir(tmp_path)


def warm_up():
    """Import and compile all that a save needs, so that no healthy process is late."""
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(folder, state()["key"], options=Options(collective=False))


def assert_all_name(outcomes, victim):
    for saves in outcomes:
        assert set(saves) == {"arrive", *faults.phases(victim)}
        for error in saves.values():
            assert type(error) is CoordinationError
            assert str(error).startswith(f"Process {victim}")
            assert f"{TIMEOUT} s" in str(error)


def wake(cluster, folder, victim):
    """Let the victim go on with its saves, and make the one that it never came to."""
    cluster.run(faults.heal, on=[victim])
    cluster.run(faults.start, folder, ["arrive"], timeout=TIMEOUT, on=[victim])
    return cluster.run(faults.finish, on=[victim])[0]


@pytest.mark.parametrize("frozen", [False, True], ids=["blocked thread", "SIGSTOP"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_stall_in_any_phase_times_out_and_leaves_nothing_partial(trio, tmp_path, victim, frozen):
    trio.run(warm_up)
    trio.run(faults.start_blocked, tmp_path, victim, TIMEOUT)
    try:
        if frozen:
            trio.signal(victim, signal.SIGSTOP)
        survivors = trio.run(faults.finish, on=others(victim))
        for phase in faults.phases(victim):
            assert_no_checkpoint(tmp_path / phase)
    finally:
        trio.signal(victim, signal.SIGCONT)
        late = wake(trio, tmp_path, victim)

    assert_all_name(survivors, victim)
    if victim or not frozen:
        assert all("did not arrive" in str(saves["arrive"]) for saves in survivors)
        assert all("made no progress" in str(saves["write"]) for saves in survivors)
    else:
        assert all("cannot be reached" in str(saves["write"]) for saves in survivors)
    committed = {phase for phase, outcome in late.items() if isinstance(outcome, SaveStats)}
    # While process 0 is frozen, nobody can record that the save was given up.
    assert committed - ({"merge"} if frozen else set()) == (set() if victim else {"commit"})
    for phase in committed:
        assert all("may still commit" in saves[phase].__notes__[0] for saves in survivors)
        check_state(tmp_path / phase, 8)
    assert set(os.listdir(tmp_path)) == committed
    assert_next_save_works(trio, tmp_path / "write")


def test_the_survivors_of_a_killed_process_name_it_and_remove_the_attempts(pair, tmp_path):
    with Cluster(3, devices=2) as cluster:
        cluster.run(warm_up)
        cluster.run(faults.start_blocked, tmp_path, 1, TIMEOUT)
        cluster.signal(1, signal.SIGKILL)
        assert_all_name(cluster.run(faults.finish, on=others(1)), 1)
        assert not os.listdir(tmp_path)
        cluster.run(jaxckpt.save, tmp_path / "alone", {"step": 8}, options=Options(collective=False), on=[2])
    assert jaxckpt.load(tmp_path / "alone") == {"step": 8}
    assert_next_save_works(pair, tmp_path / "write")


def test_killing_process_0_ends_the_job_and_leaves_nothing_visible(pair, tmp_path):
    with Cluster(2, devices=2) as cluster:
        cluster.run(faults.start_blocked, tmp_path, 0, 600)
        cluster.signal(0, signal.SIGKILL)
        [outcome] = cluster.outcomes(faults.finish, on=[1])
    if isinstance(outcome, Ended):  # JAX aborts a process that has lost the service, and usually comes first
        assert "JAX distributed service detected fatal errors" in outcome.log
    else:
        assert all("Process 0" in str(error) for error in outcome.values())
    for phase in faults.phases(0):
        assert_no_checkpoint(tmp_path / phase)
        pair.run(save_state, tmp_path / phase)
        pair.run(check_state, tmp_path / phase)


def save_slowly(path):
    """Process 1 takes twice the timeout over eight chunks, while a second save waits for the same path."""
    options = Options(timeout=TIMEOUT, memory_limit=2**20, pack_below=0, compression="zstd")

    def dawdle(event):
        if event.name == "progress" and event.detail:
            time.sleep(jax.process_index() * event.detail / 2**16 * TIMEOUT / 4)

    with events.listening(dawdle):
        slow = jaxckpt.save_async(path, {"x": spread(ramp(16, 2**14), "data")}, options=options)
        jaxckpt.save(path, {"last": True}, overwrite=True, options=options)
    return slow.wait().total_seconds


def test_a_slow_process_that_makes_progress_is_waited_for(pair, tmp_path):
    assert min(pair.run(save_slowly, tmp_path / "c")) > 1.5 * TIMEOUT  # the sleeps alone take longer
    assert jaxckpt.load(tmp_path / "c") == {"last": True}


def save_behind_a_stall(path):
    if jax.process_index() == 1:
        faults.block()
    faults.start(path.parent, [path.name], timeout=TIMEOUT / 2)
    if jax.process_index() == 1:
        faults.start(path.parent, [f"./{path.name}"], timeout=TIMEOUT / 2)
    else:
        save_state(path, 8, timeout=TIMEOUT / 2)


def test_waiting_behind_a_stalled_save_is_not_progress(pair, tmp_path):
    pair.run(warm_up)
    try:
        error, _ = pair.outcomes(save_behind_a_stall, tmp_path / "write")
    finally:
        pair.run(faults.heal)
        pair.run(faults.finish)
    assert str(error).startswith("Process 1 made no progress")
    assert not os.listdir(tmp_path)


def lose_the_race(path):
    publish = LocalStore.publish

    def publish_second(self, *args, **kwargs):
        with mock.patch.object(LocalStore, "publish", publish):
            jaxckpt.save(path, {"winner": ramp(3)}, options=Options(collective=False))
        return publish(self, *args, **kwargs)

    # The rival is in this process, where saves to one path take turns, so it goes by another name.
    with mock.patch.object(LocalStore, "publish", publish_second):
        save_state(path.with_name("link"))


def test_a_save_that_finds_its_place_taken_raises_the_same_error_everywhere(pair, tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "link").symlink_to("c")
    for errors in (pair.outcomes(lose_the_race, tmp_path / "c"), pair.outcomes(save_state, tmp_path / "c")):
        assert [type(error) for error in errors] == [jaxckpt.CheckpointExistsError] * 2
        assert_same(jaxckpt.load(tmp_path / "c"), {"winner": ramp(3)})
        assert len(os.listdir(tmp_path / "c")) == 2
