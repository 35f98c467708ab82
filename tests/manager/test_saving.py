import gc
import json
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import jax
import jax.numpy as jnp
import pytest

import jaxckpt
from jaxckpt import CheckpointExistsError, CheckpointManager, CheckpointNotFoundError, StorageError
from jaxckpt.format import layout
from jaxckpt.storage.local import LocalStore
from tests.manager.runs import (
    PATIENCE,
    entries,
    failing_commits,
    fill,
    held_commits,
    held_deletions,
    intercepted,
    snapshot,
    tree,
    value,
)


def test_a_run_saves_keeps_and_resumes(anywhere):
    policy = {"save_every": 2, "keep_last": 1, "keep_best": 1, "best_by": "loss"}
    with CheckpointManager(anywhere, **policy) as manager:
        assert manager.resume(None, init=lambda: "fresh") == ("fresh", None)
        assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([], None, None)
        taken = [manager.save(s, tree(s), metrics={"loss": abs(s - 2)}, metadata={"s": s}) for s in range(7)]
        assert taken == [True, False] * 3 + [True]
        assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([2, 6], 6, 2)
    with CheckpointManager(anywhere, **policy) as manager:
        state, step = manager.resume(tree(0))
        assert (value(state), step) == (6, 6)
        assert [value(manager.load(which)) for which in ("best", "latest", 2)] == [2, 6, 2]
        assert jaxckpt.inspect(manager.path(2)).metadata == {"s": 2}
        manager.set_metrics(6, {"loss": -1})
        assert manager.save(7, tree(7), force=True)
        assert (manager.steps(), manager.metrics(6), manager.metrics(7)) == ([6, 7], {"loss": -1}, {})
        manager.delete(6)
        with pytest.raises(CheckpointNotFoundError, match=r"no step 6 .* Its steps are 7\."):
            manager.load(6)
    names = jaxckpt.storage.locate.open_store(anywhere, jaxckpt.Options()).list(depth=2)
    assert [name for name in names if "/data-" not in name] == ["7/", "7/manifest.msgpack"]


def test_the_best_never_displaces_the_latest_and_nan_is_never_best(tmp_path):
    manager = fill(tmp_path, {1: math.nan, 2: 3.0, 3: math.nan, 4: 9.0}, keep_best=1, best_by="loss")
    assert (entries(tmp_path), manager.best_step()) == (["2", "4"], 2)


def test_an_overwrite_of_an_earlier_step_survives_its_own_retention(tmp_path):
    fill(tmp_path, [5, 10, 20])
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(5, tree(6), overwrite=True)
    assert (manager.steps(), value(manager.load(5)), manager.latest_step()) == ([5, 20], 6, 20)


def test_an_existing_step_raises_at_once_unless_overwritten(anywhere):
    fill(anywhere, {1: 1.0})
    with CheckpointManager(anywhere) as manager:
        manager.save(2, tree(2))
        for step in (1, 2):
            with pytest.raises(CheckpointExistsError, match=f"Step {step} .*\n.*overwrite=True"):
                manager.save(step, tree(0))
        manager.save(1, tree(9), metrics={"other": 2}, overwrite=True)
        assert (value(manager.load(1)), manager.metrics(1)) == (9, {"other": 2})


def test_a_step_that_another_program_saved_meanwhile_is_not_replaced(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, tree(1))
        jaxckpt.save(tmp_path / "2", tree(7))
        manager.save(2, tree(2), metrics={"loss": 1})
        with pytest.raises(CheckpointExistsError):
            manager.wait()
        assert (value(manager.load(2)), manager.metrics(2)) == (7, {})


def test_the_tree_and_its_metrics_may_be_donated(tmp_path):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    state, loss = jnp.zeros(4), jnp.float32(0.25)
    with CheckpointManager(tmp_path) as manager, held_commits():
        manager.save(1, {"x": state}, metrics={"loss": loss})
        bump(state), loss.delete()
    assert (value(manager.load(1)), manager.metrics(1)) == (0, {"loss": 0.25})
    [file] = tmp_path.glob("1/metrics-*.json")
    assert json.loads(file.read_text()) == {"loss": 0.25}


def test_a_step_that_is_not_due_touches_nothing(tmp_path):
    manager = CheckpointManager(tmp_path / "run", save_every=10)
    with intercepted("list", lambda *_: pytest.fail("listed")):
        assert not manager.should_save(3)
        assert not manager.save(3, object(), metrics={"loss": object()})


def test_a_manager_that_never_saves_changes_nothing(tmp_path):
    with CheckpointManager(tmp_path / "new", keep_last=1) as manager:
        assert manager.resume(5) == (5, None)
        assert (manager.steps(), list(manager.watch(0)), manager.path(3)) == ([], [], str(tmp_path / "new/3"))
    assert entries(tmp_path) == []
    fill(tmp_path, [1, 2, 3])
    (tmp_path / "3" / layout.data_folder(layout.new_attempt())).mkdir()
    before = snapshot(tmp_path)
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        assert (manager.resume(None)[1], manager.steps()) == (3, [1, 2, 3])
    assert snapshot(tmp_path) == before


def test_should_save_and_save_agree_though_time_passes_between_them(tmp_path, monkeypatch):
    now = [0.0]
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        manager = CheckpointManager(tmp_path, save_every=timedelta(seconds=10))
    assert not manager.should_save(1)
    now[0] = 11
    assert not manager.save(1, tree(1))
    assert manager.should_save(2) and manager.should_save(2) and manager.save(2, tree(2))
    assert not manager.save(3, tree(3))
    assert manager.steps() == [2]


def test_the_times_of_steps_survive_restarts_and_copies(tmp_path, monkeypatch):
    for step, minute in enumerate([0, 40, 70, 100, 135, 140]):
        monkeypatch.setattr(layout, "new_attempt", lambda m=minute: f"{m * 60_000:012x}{0:012x}")
        fill(tmp_path, [step], keep_every=timedelta(hours=1))
        os.utime(tmp_path / str(step), (0, 0))
    assert entries(tmp_path) == ["0", "2", "4", "5"]


def test_a_step_outlives_the_save_of_its_successor(tmp_path):
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(1, tree(1))
        manager.wait()
        with held_commits() as arrived:
            manager.save(2, tree(2))
            assert arrived.wait(PATIENCE)
            assert CheckpointManager(tmp_path).steps() == [1]
        assert manager.steps() == [2]


def test_a_commit_that_may_not_last_displaces_nothing(tmp_path, monkeypatch):
    real = LocalStore.publish

    def unsynced(store, key, *args, **kwargs):
        real(store, key, *args, **kwargs)
        if store.where(key).endswith(f"9/{layout.MANIFEST}"):
            raise jaxckpt.storage.base.NotDurableError("no sync")
        return True

    monkeypatch.setattr(LocalStore, "publish", unsynced)
    fill(tmp_path, [1, 5])
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(9, tree(9))
        with pytest.raises(StorageError):
            manager.wait()
        manager.save(1, tree(1), overwrite=True)
        assert manager.steps() == [1, 5, 9]


def test_saves_do_not_wait_for_deletions(tmp_path):
    with CheckpointManager(tmp_path, keep_last=1) as manager, held_deletions() as arrived:
        for step in range(5):
            manager.save(step, tree(step))
        assert arrived.wait(PATIENCE)
        assert manager.latest_step() == 4
        assert len(entries(tmp_path)) == 5
    assert entries(tmp_path) == ["4"]


def test_a_save_returns_while_the_bucket_answers_nothing(s3):
    with CheckpointManager(s3.url, keep_last=1) as manager:
        manager.resume(None)
        s3.proxy.inject("hold")
        assert manager.save(1, tree(1), metrics={"loss": 1})
        s3.proxy.release()
        assert manager.steps() == [1]


@pytest.mark.parametrize(
    "call",
    [lambda m: m.save(4, tree(4)), CheckpointManager.steps, CheckpointManager.wait, CheckpointManager.close],
)
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, call):
    fill(tmp_path, [1])
    with failing_commits(), CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(2, tree(2), metrics={"loss": 1})
        with pytest.raises(StorageError, match="on fire"):
            call(manager)
        assert manager.steps() == [1]
    assert entries(tmp_path) == ["1"]


def test_a_failed_save_does_not_mask_the_loops_own_error(tmp_path):
    with pytest.raises(KeyError) as caught, failing_commits(), CheckpointManager(tmp_path) as manager:
        manager.save(1, tree(1))
        raise KeyError("the loop's own")
    assert "on fire" in caught.value.__notes__[0]


def test_a_failure_that_nobody_collects_is_logged(tmp_path, caplog):
    with failing_commits():
        CheckpointManager(tmp_path).save(1, tree(1))
        for thread in threading.enumerate():
            if thread.name == "jaxckpt save":
                thread.join()
    gc.collect()
    assert "on fire" in caplog.text


def test_a_failed_overwrite_keeps_the_best_step_with_its_metrics(tmp_path):
    fill(tmp_path, {1: 0.1, 2: 0.5})
    with CheckpointManager(tmp_path, keep_best=1, best_by="loss") as manager:
        with failing_commits(), pytest.raises(StorageError):
            manager.save(1, tree(9), metrics={"loss": 9.0}, overwrite=True)
            manager.wait()
        manager.save(3, tree(3), metrics={"loss": 0.7})
        assert (manager.steps(), manager.metrics(1), value(manager.load("best"))) == (
            [1, 3],
            {"loss": 0.1},
            1,
        )


def test_a_score_that_arrives_during_retention_saves_its_step(tmp_path):
    fill(tmp_path, {1: 5.0, 2: 5.0, 3: 1.0})
    with CheckpointManager(tmp_path, keep_best=1, best_by="loss") as trainer, held_deletions() as arrived:
        trainer.save(4, tree(4))
        assert arrived.wait(PATIENCE)
        CheckpointManager(tmp_path).set_metrics(2, {"loss": 0.5, "accuracy": 1})
    assert (trainer.best_step(), trainer.metrics(2)) == (2, {"loss": 0.5, "accuracy": 1})


def test_a_step_whose_poor_score_arrives_as_it_is_being_deleted_still_goes(tmp_path):
    fill(tmp_path, {1: 1.0, 2: 5.0})
    with CheckpointManager(tmp_path, keep_best=1, best_by="loss") as trainer, held_deletions() as arrived:
        trainer.save(3, tree(3), metrics={"loss": 2})
        assert arrived.wait(PATIENCE)
        CheckpointManager(tmp_path).set_metrics(2, {"loss": 4})
    assert entries(tmp_path) == ["1", "3"]


def test_setting_metrics_on_a_step_that_goes_meanwhile_raises_and_leaves_nothing(tmp_path):
    manager = fill(tmp_path, [1])

    def delete_first(store, key):
        if key.startswith("metrics-"):
            CheckpointManager(tmp_path).delete(1)

    with intercepted("publish", delete_first), pytest.raises(CheckpointNotFoundError):
        manager.set_metrics(1, {"loss": 1})
    assert entries(tmp_path) == []


def test_a_step_with_damaged_metrics_is_kept(tmp_path):
    fill(tmp_path, {1: 0.1, 2: 0.5})
    next(tmp_path.glob("1/metrics-*")).write_text("{")
    manager = fill(tmp_path, {3: 0.2}, keep_best=1, best_by="loss")
    assert manager.steps() == [1, 3]
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="metrics-"):
        manager.best_step()


def test_a_missing_metric_warns_once_and_is_never_best(tmp_path, caplog):
    manager = fill(tmp_path, {1: 0.1, 2: 0.5}, keep_best=1, best_by="accuracy", best_mode="max")
    assert (manager.steps(), manager.best_step()) == ([1, 2], None)
    assert caplog.text.count("best_by is 'accuracy'") == 1
    with pytest.raises(CheckpointNotFoundError, match="None has the metric"):
        manager.load("best")


def test_keep_best_keeps_the_steps_that_an_evaluator_has_yet_to_score(anywhere):
    evaluator = CheckpointManager(anywhere)
    with CheckpointManager(anywhere, keep_best=1, best_by="val_loss") as trainer:
        for step in range(1, 5):
            trainer.save(step, tree(step), metrics={"loss": 1})
        assert trainer.steps() == [1, 2, 3, 4]
        for step, loss in ((1, 0.5), (2, 0.1), (3, math.nan)):
            evaluator.set_metrics(step, {"val_loss": loss})
        trainer.save(5, tree(5))
        assert trainer.steps() == [2, 4, 5]
        trainer.save(6, tree(6), metrics={"val_loss": 1})  # so no evaluator is waited for
        trainer.save(7, tree(7))
        trainer.save(8, tree(8))
        assert trainer.steps() == [2, 8]


@pytest.mark.parametrize("name", ["accuracy", "reward", "perplexity"])
def test_best_mode_is_needed_unless_the_name_says_that_low_is_good(name):
    with pytest.raises(ValueError, match=f"{name}.*best_mode"):
        CheckpointManager("unused", best_by=name)
    for clear in ("val/Loss", "word_error_rate"):
        CheckpointManager("unused", best_by=clear)


@pytest.mark.parametrize("anywhere", ["disk", "s3"], indirect=True)  # GCS's emulator has no atomic writes
def test_programs_that_set_different_metrics_at_once_lose_none(anywhere):
    fill(anywhere, {1: 0.5})

    def evaluate(name):
        for n in range(8):
            CheckpointManager(anywhere).set_metrics(1, {f"{name}{n}": n})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(evaluate, "abc"))
    wanted = {f"{name}{n}": n for name in "abc" for n in range(8)}
    assert CheckpointManager(anywhere).metrics(1) == {"loss": 0.5, **wanted}


def test_metrics_that_could_not_be_read_back_are_refused_at_the_call(tmp_path):
    half = [{f"{'m' * 1000}{half}{n}": 0.5 for n in range(10_000)} for half in "ab"]
    with CheckpointManager(tmp_path) as manager:
        with pytest.raises(ValueError, match=r"the limit is 16\.0 MiB"):
            manager.save(1, tree(1), metrics=half[0] | half[1])
        manager.save(1, tree(1), metrics=half[0])
        with pytest.raises(ValueError, match=r"the limit is 16\.0 MiB"):
            manager.set_metrics(1, half[1])
        assert manager.metrics(1) == half[0]


def test_the_first_save_sweeps_what_crashes_left_and_nothing_else(tmp_path):
    fill(tmp_path, {0: 0.0, 1: 1.0, 2: 2.0, 3: 3.0})
    for step in "23":  # as a crash leaves a save, or a deletion
        (tmp_path / step / layout.MANIFEST).rename(tmp_path / step / layout.UNFINISHED)
    (tmp_path / "0" / layout.MANIFEST).unlink()
    dead = layout.new_attempt()
    (tmp_path / "1" / layout.data_folder(dead)).mkdir()
    (tmp_path / "1" / layout.metrics_file(dead)).write_text('{"loss": 99}')
    (tmp_path / "2/notes.txt").write_text("mine")
    lost = snapshot(tmp_path / "0")
    assert CheckpointManager(tmp_path).metrics(1) == {"loss": 1.0}

    manager = fill(tmp_path, {3: 0.5})
    assert (manager.steps(), value(manager.load(3)), manager.metrics(3)) == ([1, 3], 3, {"loss": 0.5})
    assert [len(entries(tmp_path / step)) for step in "123"] == [3, 1, 3]
    assert snapshot(tmp_path / "0") == lost


def test_the_sweep_spares_another_save_of_this_process(tmp_path):
    first, second = CheckpointManager(tmp_path), CheckpointManager(tmp_path)
    with held_commits() as arrived:
        first.save(1, tree(1))
        assert arrived.wait(PATIENCE)
        arrived.clear()
        second.save(2, tree(2))
        assert arrived.wait(PATIENCE)
    assert (value(first.load(1)), value(second.load(2))) == (1, 2)


def test_a_failed_deletion_warns_and_the_next_save_finishes_it(tmp_path, caplog):
    def refuse(store, keys):
        if any("/packs/" in key for key in keys):
            raise StorageError("busy")

    with CheckpointManager(tmp_path, keep_last=1) as manager:
        with intercepted("delete", refuse):
            manager.save(1, tree(1))
            manager.save(2, tree(2))
            assert (manager.steps(), entries(tmp_path)) == ([2], ["1", "2"])
        manager.save(3, tree(3))
    assert "busy" in caplog.text
    assert entries(tmp_path) == ["3"]


def test_retention_leaves_links_and_checkpoints_with_other_names(tmp_path):
    fill(tmp_path / "other", [1])
    jaxckpt.save(tmp_path / "run/export_2", tree(2))
    (tmp_path / "run/1").symlink_to(tmp_path / "other/1")
    manager = fill(tmp_path / "run", [3, 4], keep_last=1)
    assert (manager.steps(), entries(tmp_path / "run")) == ([1, 4], ["1", "4", "export_2"])
    with pytest.raises(jaxckpt.CheckpointError, match="symbolic link"):
        manager.delete(1)
    assert value(manager.load(1)) == 1


def test_bad_calls_are_refused(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for call, error, text in [
            (lambda: manager.save(-1, {}), ValueError, "at least 0"),
            (lambda: manager.save(1.5, {}), TypeError, "integer"),
            (lambda: manager.save(1, {"x": object()}), jaxckpt.UnsupportedTypeError, "x"),
            (lambda: manager.save(1, {}, metrics={"loss": jnp.ones(2)}), TypeError, r"loss .* \(2,\)"),
            (lambda: manager.load("newest"), ValueError, "latest"),
            (lambda: manager.load("latest"), CheckpointNotFoundError, "no steps"),
            (lambda: manager.resume(None, parital=True), TypeError, "parital"),
            (lambda: manager.metrics(1), CheckpointNotFoundError, "no step 1"),
            (lambda: manager.set_metrics(1, {"a": 1}), CheckpointNotFoundError, "no step 1"),
            (lambda: manager.delete(1), CheckpointNotFoundError, "no step 1"),
            (lambda: manager.watch(-1), ValueError, "timeout"),
            (manager.best_step, ValueError, "best_by"),
        ]:
            with pytest.raises(error, match=text):
                call()
    with pytest.raises(ValueError, match="closed"):
        manager.save(1, {})
    assert entries(tmp_path) == []


@pytest.fixture
def own_handler():
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGTERM, previous)


def test_sigterm_forces_the_next_save_and_reaches_the_programs_handler(tmp_path, own_handler):
    before = signal.getsignal(signal.SIGTERM)
    with CheckpointManager(tmp_path, save_every=100) as manager:
        assert not manager.save(1, tree(1))
        signal.raise_signal(signal.SIGTERM)
        assert (own_handler, manager.preempted, manager.should_save(2)) == ([1], False, True)
        with failing_commits(), pytest.raises(StorageError):
            manager.save(2, tree(2))
        assert not manager.preempted
        assert manager.save(3, tree(3)) and manager.preempted
        assert CheckpointManager(tmp_path).steps() == [3]
        assert not manager.save(4, tree(4))
    assert signal.getsignal(signal.SIGTERM) is before


def test_sigterm_ends_a_watch(tmp_path, own_handler):
    fill(tmp_path, [1, 2])
    with CheckpointManager(tmp_path) as manager:
        assert [(step, signal.raise_signal(signal.SIGTERM)) for step in manager.watch()] == [(1, None)]


def test_a_manager_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=fill, args=(tmp_path, [1, 2]), kwargs={"keep_last": 1})
    thread.start()
    thread.join()
    assert entries(tmp_path) == ["2"]


def test_what_a_trainer_that_owns_the_loop_asks(tmp_path, own_handler):
    with CheckpointManager(tmp_path, save_every=100) as manager:
        with held_commits():
            assert not manager.saving and manager.save(100, tree(1), metadata={"epoch": 2}) and manager.saving
        assert manager.metadata(100) == {"epoch": 2} and not manager.saving
        assert not manager.should_save(101) and not manager.preemption_requested
        signal.raise_signal(signal.SIGTERM)
        assert manager.preemption_requested and not manager.preempted
        assert manager.save(101, tree(2)) and manager.preempted and manager.preemption_requested
        assert manager.metadata(101) is None
    with pytest.raises(CheckpointNotFoundError, match="no step 7"):
        manager.metadata(7)


def test_watch_can_skip_to_the_newest_step(tmp_path):
    fill(tmp_path, [1, 2, 3])
    seen = []
    for step in CheckpointManager(tmp_path).watch(0, latest=True):
        seen.append(step)
        if step == 3:
            fill(tmp_path, [4, 5])
    assert seen == [3, 5]
