"""Steps that are not whole or not understood, runs that go back, and what the manager says about them."""

import shutil
from pathlib import Path

import msgpack
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointManager, Options, StorageError
from jaxckpt.format import layout
from jaxckpt.format.chunks import crc32c
from jaxckpt.format.layout import UNFINISHED
from jaxckpt.reporting import events
from jaxckpt.storage import commit
from jaxckpt.storage.locate import open_store
from tests.manager.runs import entries, failing_commits, fill, snapshot, tree, value
from tests.reliability.test_two_writers import clean_all

TESTS = Path(__file__).parent.parent
LATER = {
    "feature": {"requires": ["something-new"]},
    "version": {"version": 2},
    "compression": {"compression": "something-new"},
}


def rewrite(step, changes):
    fields = msgpack.unpackb((step / layout.MANIFEST).read_bytes())
    body = msgpack.packb(fields | changes)[:-4]
    (step / layout.MANIFEST).write_bytes(body + crc32c(body).to_bytes(4, "little"))


@pytest.mark.parametrize("change", LATER)
def test_nothing_beside_a_manifest_that_is_not_understood_is_removed(tmp_path, change, caplog):
    fill(tmp_path, {1: 1.0})
    step, other = tmp_path / "1", layout.new_attempt()
    shutil.copytree(next(step.glob("data-*")), step / layout.data_folder(other))
    for name in (layout.claim(other), layout.metrics_file(other), UNFINISHED):
        (step / name).touch()
    rewrite(step, LATER[change])
    before = snapshot(step)
    fill(tmp_path, [2, 3], keep_last=1)
    clean_all(str(tmp_path), Options())
    assert (snapshot(step), entries(tmp_path)) == (before, ["1", "3"])
    assert caplog.text.count("Keeping step 1") == 1

    jaxckpt.save(step, tree(5), overwrite=True)
    del before[str(step / layout.MANIFEST)]
    assert before.items() <= snapshot(step).items()


def test_a_manager_neither_deletes_nor_replaces_a_step_from_a_later_release(tmp_path):
    manager = fill(tmp_path, [1])
    rewrite(tmp_path / "1", LATER["feature"])
    before = snapshot(tmp_path)
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Upgrade"):
        manager.delete(1)
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Upgrade"), manager:
        manager.save(1, {}, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("lost", ["packs/0-0", "arrays/w/c.0"])
@pytest.mark.parametrize("left", [None, b"cut"])
def test_a_step_with_a_file_missing_or_cut_short_replaces_no_other(anywhere, lost, left, caplog):
    """Two writers of release 1.0.0 could commit one, and a copy that was interrupted leaves one."""
    with CheckpointManager(anywhere, options=Options(pack_below=64)) as manager:
        for step in (1, 2):
            manager.save(step, {"w": np.ones(64), "b": np.ones(1)})
    store = open_store(anywhere, Options())
    store.delete([key := next(n for n in store.list() if n.startswith("2/") and n.endswith(lost))])
    if left:
        store.create(key, [left])
    assert fill(anywhere, [3], keep_last=2).steps() == [1, 2, 3]
    assert "Step 2 is incomplete" in caplog.text
    with pytest.raises(jaxckpt.CorruptCheckpointError, match=r"Step 2 .* missing or cut short"):
        CheckpointManager(anywhere).rewind(2)
    assert fill(anywhere, [4], keep_last=2).steps() == [3, 4]


def test_what_release_1_left_is_swept(anywhere):
    store, attempt = open_store(anywhere, Options()), layout.new_attempt()
    for name in (
        f"{UNFINISHED}.tmp",
        layout.metrics_file(attempt),
        layout.root_group(attempt),
        layout.staged_manifest(attempt),
    ):
        store.put(f"9/{name}", b"half")
    fill(anywhere, [1])
    assert store.list(depth=1) == ["1/"]


def test_a_save_that_lost_its_claim_stops_before_it_has_written_everything(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.saving.attempt._CLAIM_SECONDS", 0)
    seen = []

    def sweep(event):
        seen.append(event.name)
        if event.name == "claimed":
            commit.remove(open_store(tmp_path, Options()), event.detail)

    with events.listening(sweep), pytest.raises(jaxckpt.CoordinationError, match="Another writer"):
        jaxckpt.save(tmp_path, tree(1))
    assert "sync" not in seen and entries(tmp_path) == []


def test_a_commit_that_arrives_after_its_step_came_and_went_is_taken_back(s3):
    """The request cannot be stopped, and its condition, that there is no manifest, holds again."""
    held = s3.proxy.inject("hold", methods=("PUT",), path=layout.MANIFEST, times=1)
    late = jaxckpt.save_async(f"{s3.url}/1", tree(1))
    assert held.fired.wait(60)
    store = open_store(f"{s3.url}/1", Options())
    [attempt] = [layout.attempt_of_folder(name) for name in store.list(depth=1)]
    assert commit.remove(store, attempt) == "committing"
    store.put(layout.MANIFEST, (TESTS / "frozen/format-1/packed" / layout.MANIFEST).read_bytes())
    assert commit.remove(store, attempt) == "removed"
    store.delete([layout.MANIFEST])
    s3.proxy.release()
    with pytest.raises(jaxckpt.CoordinationError, match="Another writer"):
        late.wait()
    assert store.list() == []


def test_saving_outside_a_with_block_says_once_that_sigterm_is_not_answered(tmp_path, caplog):
    manager = CheckpointManager(tmp_path, save_every=2)
    manager.save(1, tree(1))
    assert not caplog.text
    manager.save(2, tree(2)), manager.save(4, tree(4))
    manager.close()
    assert caplog.text.count("will not answer SIGTERM") == 1


def test_a_late_failure_names_its_step(tmp_path):
    with failing_commits(), CheckpointManager(tmp_path) as manager:
        manager.save(7, tree(7))
        with pytest.raises(StorageError) as caught:
            manager.save(8, tree(8))
    assert str(caught.value) == caught.value.problem == "The save of step 7 failed. the disk is on fire"


def test_a_converted_step_commits_its_metrics_with_it(tmp_path, anywhere):
    fill(tmp_path / "old", {1: 0.1})
    present = []

    def look(event):
        if event.name == "commit":
            present.extend(open_store(f"{anywhere}/1", Options()).list(depth=1))

    with events.listening(look):
        jaxckpt.convert(tmp_path / "old/1", f"{anywhere}/1")
    assert any(map(layout.attempt_of_metrics, present))
    manager = fill(anywhere, {2: 0.5, 3: 0.6}, keep_best=1, best_by="loss")
    assert (manager.steps(), value(manager.load("best"))) == ([1, 3], 1)


def test_converting_keeps_orbaxs_metrics_and_refuses_damaged_ones(tmp_path):
    jaxckpt.convert(TESTS / "sources/samples/orbax/0.6.4_mgr/3", tmp_path / "3")
    assert CheckpointManager(tmp_path).metrics(3) == {"l": 1.0}
    next(tmp_path.glob("3/metrics-*")).write_text("{")
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Repair or remove that file"):
        jaxckpt.convert(tmp_path / "3", tmp_path / "4")


def test_a_save_whose_mark_was_swept_before_it_began_still_writes_under_one(tmp_path, monkeypatch):
    def swept_first(store, attempt):
        monkeypatch.setattr(commit, "claim", claim)
        fill(tmp_path, [2])
        assert not (tmp_path / "3" / UNFINISHED).exists()
        claim(store, attempt)

    def resume_meanwhile(event):
        if event.name == "sync" and event.operation.step == 3:
            found.append(CheckpointManager(tmp_path).resume(None)[1])

    found, claim = [], commit.claim
    monkeypatch.setattr(commit, "claim", swept_first)
    monkeypatch.setattr("jaxckpt.saving.pending.is_writing", lambda url: False)
    with events.listening(resume_meanwhile):
        fill(tmp_path, [3])
    assert found == [2]
