"""`local=` in one process. tests/hosts has it on several, and tests/reliability under faults."""

import contextlib
import errno
import logging
import shutil
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointManager,
    CorruptCheckpointError,
    Options,
    StorageError,
)
from jaxckpt.format import layout
from jaxckpt.manager.local import folders
from jaxckpt.storage import native
from jaxckpt.storage.failures import failure, storage_error
from jaxckpt.storage.local import LocalStore
from tests.accelerator import accelerators
from tests.manager.runs import (
    PATIENCE,
    fill,
    flip_a_bit,
    held,
    held_commits,
    intercepted,
    snapshot,
    tree,
    value,
)
from tests.needs import need_native
from tests.rig import watching


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


def local_steps(local):
    return sorted(int(folder.name.split("-")[0]) for folder in local.glob("run-*/*"))


def local_folder(local, step):
    [folder] = local.glob(f"run-*/{step}-*")
    return folder


def refusing_commits(code=errno.EACCES):
    def hook(store, key):
        if key == layout.MANIFEST:
            raise failure(store.where(key), "write", "The storage is down", "", code)

    return intercepted("publish", hook)


def stranded(run, local, uploaded, waiting, **arguments):
    """A job that has uploaded some steps, and has the others only in `local`."""
    manager = CheckpointManager(run, local=local, **arguments)
    for step in uploaded:
        manager.save(step, tree(step))
        manager.wait()
    with refusing_commits():
        with held_commits():
            for step in waiting:
                manager.save(step, tree(step), metrics={"loss": step}, files={"note": f"step {step}"})
            manager.steps()
        with pytest.raises(StorageError, match="The storage is down"):
            manager.close()


def test_a_save_ends_before_its_upload_and_overtaken_steps_are_skipped(run, local):
    committed = []
    with (
        CheckpointManager(run, local=local, keep_last=9, on_commit=lambda *a: committed.append(a)) as manager,
        held_commits() as arrived,
    ):
        manager.save(1, tree(1))
        assert arrived.wait(PATIENCE)
        for step in range(2, 8):
            manager.save(step, tree(step))
        assert manager.steps() == [] and manager.latest_step() is None and not committed
        assert local_steps(local) == [1, 7]
    assert manager.steps() == [1, 7] and local_steps(local) == [7]
    assert [(step, stats.path, stats.nbytes) for step, stats in committed] == [
        (step, str(run / str(step)), 16) for step in (1, 7)
    ]
    assert all(0 < stats.blocked_seconds < stats.total_seconds for _, stats in committed)
    assert value(jaxckpt.load(run / "7")) == 7 and jaxckpt.verify(run / "7") is None


@pytest.mark.parametrize(
    ("rule", "arrive"),
    [
        ({"keep_every": 5}, [1, 5, 8]),
        ({"keep_if": lambda step, metrics: metrics["loss"] == 0}, [1, 3, 8]),
        ({"keep_best": 2, "best_by": "loss"}, [1, 3, 6, 8]),
        ({"keep_every": timedelta(days=1)}, [1, 8]),
    ],
)
def test_steps_that_a_rule_keeps_arrive_with_their_metrics_and_files(run, local, rule, arrive):
    losses, committed = dict(zip(range(1, 9), [9, 8, 0, 7, 6, 1, 5, 4])), []
    with (
        CheckpointManager(
            run, local=local, on_commit=lambda step, _: committed.append(step), **rule
        ) as manager,
        held_commits() as arrived,
    ):
        for step, loss in losses.items():
            manager.save(step, tree(step), metrics={"loss": loss}, files={"note": f"step {step}"})
            assert arrived.wait(PATIENCE)
        manager.steps()
    assert committed == arrive and set(arrive[1:]) <= set(manager.steps())
    for step in manager.steps():
        assert manager.metrics(step) == {"loss": losses[step]} and value(manager.load(step)) == step
        assert Path(jaxckpt.inspect(manager.path(step)).files["note"]).read_text() == f"step {step}"


def test_with_no_rule_nothing_is_skipped_and_save_waits_when_steps_pile_up(run, local):
    with CheckpointManager(run, local=local) as manager:
        fourth = threading.Thread(target=manager.save, args=(4, tree(4)))
        with held_commits():
            for step in (1, 2, 3):
                manager.save(step, tree(step))
            fourth.start()
            fourth.join(0.5)
            assert fourth.is_alive()
            assert local_steps(local)[-1] <= 3
        fourth.join()
    assert manager.steps() == [1, 2, 3, 4]


def test_questions_about_one_step_wait_for_its_upload(run, local):
    with CheckpointManager(run, local=local, keep_last=2) as manager:
        manager.save(1, tree(1), metrics={"loss": 3})
        manager.set_metrics(1, {"accuracy": 1})
        assert manager.metrics(1) == {"loss": 3, "accuracy": 1}
        manager.save(2, tree(2))
        assert value(manager.load("latest")) == 2
        manager.save(3, tree(3))
        with pytest.raises(CheckpointExistsError, match="Step 3 already exists"):
            manager.save(3, tree(4))


def test_an_overwrite_is_never_skipped(run, local):
    with CheckpointManager(run, local=local, keep_last=9) as manager:
        manager.save(2, tree(0))
        manager.wait()
        with held_commits() as arrived:
            manager.save(3, tree(3))
            assert arrived.wait(PATIENCE)
            manager.save(2, tree(2), overwrite=True)
            manager.save(4, tree(4))
            manager.steps()
    assert value(manager.load(2)) == 2


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_resume_reads_no_array_from_the_bucket_unless_its_local_copy_is_damaged(
    s3, local, compression, caplog
):
    state = {name: np.random.default_rng(1).random(2**18) for name in "ab"} | tree(1)
    with CheckpointManager(s3.url, local=local, options=Options(compression=compression)) as manager:
        manager.save(1, state)

    def arrays_read():
        s3.proxy.requests.clear()
        loaded, step = CheckpointManager(s3.url, local=local).resume(None, to="numpy")
        assert step == 1 and all(np.array_equal(loaded[name], state[name]) for name in state)
        return {r.path.split("/", 5)[5] for r in s3.proxy.requests if "/data-" in r.path}

    assert arrays_read() == set()
    flip_a_bit(local_folder(local, 1))
    assert arrays_read() == {"packs/0-0"} and "Some local files fail" in caplog.text
    next(local_folder(local, 1).glob("data-*/arrays/b/c.0")).unlink()
    assert arrays_read() == {"packs/0-0", "arrays/b/c.0"}


def test_steps_found_only_locally_are_resumed_and_then_uploaded_with_their_times(run, local):
    stranded(run, local, [1], [2, 3])
    attempt = local_folder(local, 3).name.split("-")[1]
    assert CheckpointManager(run).steps() == [1]
    with CheckpointManager(run, local=local) as manager:
        loaded, step = manager.resume(tree(0))
        assert (value(loaded), step) == (3, 3)
    assert manager.steps() == [1, 2, 3] and manager.metrics(2) == {"loss": 2} and local_steps(local) == [3]
    assert Path(jaxckpt.inspect(run / "3").files["note"]).read_text() == "step 3"
    [folder] = (run / "3").glob("data-*")
    assert layout.attempt_started(folder.name[5:]) == layout.attempt_started(attempt)


@pytest.mark.parametrize("file", ["data-*/packs/*", "portion.msgpack", "data-*/files/note"])
def test_a_damaged_local_step_is_passed_over_and_removed_at_the_next_save(run, local, file, caplog):
    stranded(run, local, [1], [2, 3])
    [path] = local_folder(local, 3).glob(file)
    path.write_bytes(b"x" + path.read_bytes()[1:])
    with CheckpointManager(run, local=local) as manager:
        loaded, step = manager.resume(tree(0))
        assert (value(loaded), step) == (2, 2) and str(path.parent.name) in caplog.text
        manager.save(3, tree(30))
    assert manager.steps() == [1, 2, 3] and value(manager.load(3)) == 30 and local_steps(local) == [3]


def test_a_step_that_lost_its_manifest_in_the_directory_is_restored_from_the_local_one(run, local):
    with CheckpointManager(run, local=local) as manager:
        manager.save(1, tree(1), metrics={"loss": 2})
    (run / "1" / layout.MANIFEST).unlink()
    with CheckpointManager(run, local=local) as manager:
        assert manager.resume(tree(0))[1] == 1
    assert value(jaxckpt.load(run / "1")) == 1 and manager.metrics(1) == {"loss": 2}


def test_damage_in_both_places_raises_as_it_does_without_a_local_folder(run, local):
    with CheckpointManager(run, local=local) as manager:
        manager.save(1, tree(1))
        manager.save(2, tree(2))
    flip_a_bit(run / "2")
    assert value(CheckpointManager(run, local=local).resume(tree(0))[0]) == 2
    flip_a_bit(local_folder(local, 2))
    with pytest.raises(CorruptCheckpointError, match="The last good step is 1"):
        CheckpointManager(run, local=local).resume(tree(0))
    assert CheckpointManager(run, local=local).resume(tree(0), fallback=True)[1] == 1


@pytest.mark.parametrize("other", ["at another path", "at the same path", "duplicated"])
def test_what_another_run_left_is_neither_resumed_nor_deleted(run, local, other):
    stranded(run, local, [1], [5])
    (local / "notes.txt").write_text("mine")
    before, second = snapshot(local), run if other == "at the same path" else run.with_name("second")
    if other == "duplicated":
        shutil.copytree(run, second)
    else:
        shutil.rmtree(run)
    with CheckpointManager(second, local=local) as manager:
        assert manager.resume(tree(0))[1] == (1 if other == "duplicated" else None)
        manager.save(2, tree(2))
    assert before.items() <= snapshot(local).items()


def test_a_local_step_is_not_resumed_once_the_run_has_gone_on_without_it(run, local):
    stranded(run, local, [1], [5])
    with CheckpointManager(run) as elsewhere:
        elsewhere.save(2, tree(2))
    with CheckpointManager(run, local=local) as manager:
        assert manager.resume(tree(0))[1] == 2
    assert manager.steps() == [1, 2]


def test_deleting_the_latest_step_rolls_back_the_local_ones_too(run, local):
    stranded(run, local, [1, 2, 3], [4])
    CheckpointManager(run).delete(1)
    shutil.copytree(local, kept := local.with_name("kept"))
    CheckpointManager(run).delete(3)
    assert CheckpointManager(run, local=kept).resume(tree(0))[1] == 2


def test_saving_without_resume_uploads_the_steps_that_were_waiting(run, local):
    stranded(run, local, [], [4, 5])
    with CheckpointManager(run, local=local) as manager:
        with pytest.raises(CheckpointExistsError, match=r"(?s)below the latest .* 5.*rewind"):
            manager.save(1, tree(1))
        manager.save(6, tree(6))
    assert manager.steps() == [4, 5, 6] and local_steps(local) == [6]


def test_resume_writes_nothing_and_wait_uploads(run, local):
    stranded(run, local, [1], [2])
    before, manager = snapshot(run.parent), CheckpointManager(run, local=local)
    assert manager.resume(tree(0))[1] == 2 and not manager.saving
    assert (manager.metrics(2), manager.metadata(2), manager.steps()) == ({"loss": 2}, None, [1])
    for step in (2, "latest"):
        with pytest.raises(jaxckpt.CheckpointNotFoundError, match=r"(?s)only in the hosts' local.*`wait`"):
            manager.load(step)
    assert snapshot(run.parent) == before
    CheckpointManager(run, local=local).wait()
    assert value(manager.load(2)) == 2


def test_a_trainer_waits_for_another_jobs_uploads_and_then_saves(run, local):
    stranded(run, local, [], [1])
    other = threading.Thread(target=CheckpointManager(run, local=local).wait)
    with CheckpointManager(run, local=local, options=Options(timeout=0.3)) as trainer:
        with held_commits() as arrived:
            other.start()
            assert arrived.wait(PATIENCE)
            with pytest.raises(jaxckpt.CoordinationError, match="has yet to upload step 1"):
                trainer.save(2, tree(2))
        other.join()
        trainer.save(2, tree(2))
    assert trainer.steps() == [1, 2]


def test_a_rewind_leaves_behind_the_later_steps_that_are_only_local(run, local):
    stranded(run, local, [1, 2], [3])
    CheckpointManager(run).rewind(1)
    with CheckpointManager(run, local=local) as manager:
        assert manager.resume(tree(0))[1] == 1
    stranded(run, local, [], [2])
    with CheckpointManager(run, local=local) as manager:
        assert manager.resume(tree(0))[1] == 2
    assert manager.steps() == [1, 2] and manager.metrics(2) == {"loss": 2}


def test_a_manager_with_local_uploads_before_it_rewinds_and_so_loses_nothing(run, local):
    stranded(run, local, [1], [2, 3])
    with CheckpointManager(run, local=local, keep_last=1) as manager:
        manager.rewind(1)
        assert manager.resume(tree(0))[1] == 1 and [value(manager.load(step)) for step in (2, 3)] == [2, 3]
    assert CheckpointManager(run, local=local).resume(tree(0))[1] == 1


def test_no_step_that_an_earlier_job_left_is_skipped(run, local):
    stranded(run, local, [], [1, 2, 3])
    committed = []
    rules = {"keep_last": 1, "on_commit": lambda step, _: committed.append(step)}
    with CheckpointManager(run, local=local, **rules) as manager, held_commits():
        manager.save(4, tree(4))
        manager.steps()
    assert committed == [1, 2, 3, 4]


def test_a_job_that_starts_while_a_reader_surveys_the_local_folders_sees_its_lock(run, local):
    stranded(run, local, [1], [2])
    reader, locked = CheckpointManager(run, local=local), []

    def look(store, key):
        if "/run-" in store.url and not locked:
            locked.append(folders.is_locked(store))

    with intercepted("list", look):
        reader.wait()
    assert locked == [True]


def test_the_last_good_step_is_not_skipped(run, local):
    with CheckpointManager(run, local=local, keep_last=1) as manager, held_commits() as arrived:
        for step in range(1, 8):
            manager.save(step, {"w": np.full(2, step if step <= 3 else np.nan)})
            assert arrived.wait(PATIENCE)
        manager.steps()
    assert manager.steps() == [3, 7]


def test_the_last_good_step_is_not_skipped_behind_one_that_an_earlier_job_left(run, local):
    stranded(run, local, [], [1])
    with CheckpointManager(run, local=local, keep_last=1) as manager, held_commits():
        for step in range(2, 5):
            manager.save(step, {"mask": np.full(2, np.inf), "w": np.full(2, step if step == 2 else np.nan)})
        manager.steps()
        assert local_steps(local) == [1, 2, 4]


def abandon_step_2(run, local):
    """Returns a manager that has saved step 2 again, and could not upload it."""
    manager = CheckpointManager(run, local=local)
    for step in (1, 2):
        manager.save(step, tree(step), metadata="old", metrics={"loss": 9})
    manager.rewind(1)
    with refusing_commits(), pytest.raises(StorageError):
        manager.save(2, tree(20), metadata="new", metrics={"loss": 1})
        manager.close()
    return manager


def test_an_older_save_of_its_number_never_stands_in_for_a_step_that_is_only_local(run, local):
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="only in the hosts' local folders"):
        abandon_step_2(run, local).load(2)
    with CheckpointManager(run, local=local) as manager:
        assert value(manager.resume(tree(0))[0]) == 20
        assert (manager.metadata(2), manager.metrics(2)) == ("new", {"loss": 1})
        for step in (2, "latest"):
            with pytest.raises(jaxckpt.CheckpointNotFoundError, match="only in the hosts' local folders"):
                manager.load(step)
        CheckpointManager(run, local=local).wait()
        assert value(manager.load(2)) == value(manager.load("latest")) == 20


@contextlib.contextmanager
def out_of_descriptors(local, reads):
    """The first of these reads in `local` fails."""
    failed = []

    def fail(where):
        if where.startswith(str(local)) and not failed:
            failed.append(where)
            raise storage_error(OSError(errno.EMFILE, ""), where, "read")

    def result(batch, real=native._Batch.result):
        value = real(batch)
        if value is None:  # a write gives its checksums
            fail(str(next(local.glob("run-*")) / "file"))
        return value

    def hook(store, key):
        if key.endswith(reads) or reads == "folders":
            fail(store.where(key))

    if reads == "arrays":
        need_native()
        failing = mock.patch.object(native._Batch, "result", result)
    else:
        failing = intercepted("list" if reads == "folders" else "read", hook)
    with failing:
        yield
    assert failed


@pytest.mark.parametrize("reads", ["folders", "portion.msgpack", "arrays", "files/note"])
def test_running_out_of_descriptors_is_not_taken_for_damage(run, local, reads):
    stranded(run, local, [1], [2])
    with CheckpointManager(run, local=local) as manager:
        with out_of_descriptors(local, reads), pytest.raises(StorageError, match="ulimit"):
            manager.resume(tree(0))
        with out_of_descriptors(local, "arrays"):
            manager.save(3, tree(3))
            manager.wait()
    assert manager.steps() == [1, 2, 3]


def test_a_deletion_that_is_refused_leaves_the_local_steps(run, local):
    stranded(run, local, [1], [2])
    with mock.patch.object(LocalStore, "withdraw", return_value=False), pytest.raises(CheckpointError):
        CheckpointManager(run).delete(1)
    assert CheckpointManager(run, local=local).resume(tree(0))[1] == 2


def test_a_local_write_stops_as_soon_as_it_is_interrupted(run, local, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    batches = []

    def interrupt(jobs):
        batches.append(jobs)
        if len(batches) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    state = [np.zeros(2**14) for _ in range(400)]  # more than the limit, so that the call blocks
    with CheckpointManager(run, local=local, options=Options(memory_limit=2**20, pack_below=0)) as manager:
        with watching(write=interrupt), pytest.raises(KeyboardInterrupt):
            manager.save(1, state)
        manager.wait()
        assert len(batches) < 50 and local_steps(local) == []
        manager.save(1, tree(1))
    assert manager.steps() == [1]


def large(step):
    arrays = {f"w{n}": np.full(2**18, step + n, np.float32) for n in range(6)}
    return arrays | tree(step)


def assert_large(path, step):
    loaded = jaxckpt.load(path, to="numpy")
    assert all(np.array_equal(loaded[name], array) for name, array in large(step).items())
    assert Path(jaxckpt.inspect(path).files["note"]).read_text() == "text"
    jaxckpt.verify(path)


@pytest.mark.parametrize("fault", ["is a file", "is full", "a chunk", "a side file", "the description"])
@pytest.mark.parametrize("limit", [None, 2**22])
def test_a_failing_local_folder_sends_the_step_straight_to_the_directory(
    run, local, fault, limit, caplog, monkeypatch
):
    blocked = {"a chunk": "arrays/w4/c.0", "a side file": "files/note", "the description": "manifest.tmp"}

    def obstruct(store, _):
        folder = Path(store.url)
        if fault in blocked and folder.parent.parent == local:
            (folder / f"data-{folder.name.split('-')[1]}" / blocked[fault]).mkdir(parents=True, exist_ok=True)

    if fault == "is a file":
        local.write_text("")
    elif fault == "is full":
        monkeypatch.setattr(
            "jaxckpt.storage.local.LocalStore.free_space", lambda s: 0 if str(local) in s.url else None
        )
    real = jaxckpt.storage.local.LocalStore.queue
    monkeypatch.setattr("jaxckpt.storage.local.LocalStore.queue", lambda s: obstruct(s, None) or real(s))
    options = Options(memory_limit=limit, pack_below=2**10)
    with CheckpointManager(run, local=local, keep_last=2, options=options) as manager:
        for step in (1, 2):
            state = large(step)
            manager.save(step, state, files={"note": "text"}, metrics={"loss": step})
            for array in state.values():
                array[...] = -1
        assert manager.steps() == [1, 2]
    assert "Step 1 goes straight to" in caplog.text and manager.metrics(1) == {"loss": 1}
    assert_large(run / "1", 1)
    assert_large(run / "2", 2)
    assert local.is_file() or not [path for path in local.rglob("*") if path.is_file()]


def test_an_accelerators_snapshot_outlives_a_failing_local_folder(run, local):
    manager = CheckpointManager(run, local=local, options=Options(snapshot="device"))
    with (
        accelerators(),
        intercepted("sync", lambda store, _: str(local) in store.url and fail(store)),
        manager,
    ):
        state = jax.device_put(large(1))
        manager.save(1, state, files={"note": "text"})
        jax.tree.map(lambda array: array.delete(), state)
    assert_large(run / "1", 1)


def fail(store):
    raise failure(store.url, "sync", "The disk failed", "", errno.EIO)


def test_an_upload_is_tried_again_after_an_outage(run, local, caplog):
    failures = [errno.EIO] * 2

    def hook(store, key):
        if key == layout.MANIFEST and failures:
            raise failure(store.url, "write", "The storage is down", "", failures.pop())

    with (
        intercepted("publish", hook),
        CheckpointManager(run, local=local, options=Options(timeout=60)) as manager,
    ):
        manager.save(1, tree(1))
    assert manager.steps() == [1] and caplog.text.count("The upload of step 1 to") == 2
    assert len([*(run / "1").glob("data-*")]) == 1


def test_an_upload_whose_reply_was_lost_still_counts(s3, local):
    committed, options = [], Options(storage={"retries": 1}, timeout=60)
    with CheckpointManager(
        s3.url, local=local, options=options, on_commit=lambda s, _: committed.append(s)
    ) as m:
        m.save(1, tree(1))
        m.wait()
        lost = s3.proxy.inject("lose reply", methods=("PUT",), path=f"/2/{layout.MANIFEST}", times=1)

        def down_once_lost(store, key):
            if lost.fired.is_set() and key == layout.MANIFEST and not tried:
                tried.append(True)
                raise failure(store.url, "read", "The storage is down", "")

        tried = []
        with intercepted("read", down_once_lost, type(s3.open())):
            m.save(2, tree(2))
            m.wait()
    assert tried and committed == [1, 2] and value(m.load(2)) == 2


@pytest.mark.parametrize("rule", [{}, {"keep_last": 1}])
def test_a_directory_that_stays_down_gives_warnings_then_errors_and_local_stays_bounded(
    run, local, rule, caplog
):
    manager, errors = CheckpointManager(run, local=local, options=Options(timeout=0.2), **rule), []
    with refusing_commits(errno.EIO):
        with held_commits() as arrived:  # so that it is not skipped
            manager.save(1, tree(1))
            assert arrived.wait(PATIENCE)
        for step in range(2, 10_000):
            try:
                manager.save(step, tree(step))
            except StorageError as error:
                errors.append(error)
            assert len(local_steps(local)) <= 4
            if len(errors) == 3:
                break
    assert len(errors) == 3 and "The save of step 1 failed" in str(errors[0])
    assert any(r.levelno == logging.WARNING and "The upload of step 1" in r.message for r in caplog.records)
    manager.save(step + 1, tree(step + 1))
    manager.close()
    assert manager.latest_step() == step + 1


def test_a_local_file_that_is_damaged_before_its_upload_fails_that_step_alone(run, local):
    with CheckpointManager(run, local=local) as manager:
        with held_commits():
            for step in (1, 2, 3):
                manager.save(step, tree(step))
            manager.steps()
            flip_a_bit(local_folder(local, 2))
        with pytest.raises(CorruptCheckpointError, match=r"(?s)The save of step 2 failed.*out of `local`"):
            manager.wait()
    assert manager.steps() == [1, 3] and not (run / "2").exists()


def test_losing_a_step_that_could_have_been_skipped_is_only_a_warning(run, local, caplog):
    with CheckpointManager(run, local=local, keep_last=2) as manager, held("put", lambda _: True) as arrived:
        manager.save(1, tree(1))
        assert arrived.wait(PATIENCE)
        shutil.rmtree(local)
        manager.save(2, tree(2))
        manager.steps()
    assert manager.steps() == [2] and "The upload of step 1" in caplog.text


def test_preempted_turns_true_only_once_the_step_is_in_the_directory(run, local):
    with CheckpointManager(run, local=local, save_every=100) as manager:
        signal.raise_signal(signal.SIGTERM)
        with refusing_commits(), pytest.raises(StorageError):
            manager.save(1, tree(1))
        assert not manager.preempted
        manager.save(2, tree(2))
        assert manager.preempted and value(jaxckpt.load(run / "2")) == 2


def test_keep_if_may_ask_the_manager(run, local):
    manager = CheckpointManager(run, local=local, keep_if=lambda step, _: step not in manager.steps()[1:])
    with manager:
        for step in (1, 2, 3):
            manager.save(step, tree(step))
    assert manager.steps() == [1, 3]


def test_a_reader_resumes_a_live_trainers_local_step_and_leaves_its_upload_alone(run, local):
    with CheckpointManager(run, local=local) as trainer, held_commits() as arrived:
        for step in (1, 2):
            trainer.save(step, tree(step))
        assert trainer.steps() == [] and arrived.wait(PATIENCE)
        before = snapshot(run.parent)
        with CheckpointManager(run, local=local) as reader:
            assert value(reader.resume(tree(0))[0]) == 2
        assert snapshot(run.parent) == before
    assert trainer.steps() == [1, 2]


def test_wait_tries_a_failed_upload_again(run, local):
    with CheckpointManager(run, local=local) as manager:
        with refusing_commits():
            manager.save(1, tree(1))
            for _ in range(2):
                with pytest.raises(StorageError):
                    manager.wait()
        manager.wait()
        assert manager.steps() == [1]


def test_a_deleted_step_below_the_latest_does_not_come_back(run, local):
    with CheckpointManager(run, local=local) as manager:
        for step in (9, 10):
            manager.save(step, tree(step))
        manager.save(9, tree(9), overwrite=True)
        manager.delete(9)
    with CheckpointManager(run, local=local) as manager:
        assert manager.resume(tree(0))[1] == 10
    assert manager.steps() == [10]


def test_a_job_that_fell_back_is_resumed_from_its_local_step(run, local):
    fill(run, [8, 100])
    flip_a_bit(run / "100")
    with refusing_commits(), pytest.raises(StorageError), CheckpointManager(run, local=local) as manager:
        manager.resume(tree(0), fallback=True)
        manager.save(50, tree(50))
    with CheckpointManager(run, local=local) as manager:
        loaded, step = manager.resume(tree(0))
    assert value(loaded) == step == 50 and manager.steps() == [8, 50]


@pytest.mark.parametrize("local", ["s3://bucket/cache", True])
def test_local_must_be_a_folder(run, local):
    with pytest.raises(ValueError, match="local must be a folder on this host"):
        CheckpointManager(run, local=local)


def test_a_portion_with_no_files_stays_local(run, local, caplog):
    with CheckpointManager(run, local=local) as manager, held_commits():
        manager.save(1, {"step": 1})
        assert manager.steps() == [] and CheckpointManager(run, local=local).resume(None) == ({"step": 1}, 1)
    assert manager.steps() == [1] and "goes straight" not in caplog.text
