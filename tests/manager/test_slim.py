"""`slim=`: old steps keep only some leaves."""

import errno
import os
import shutil

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointManager, CorruptCheckpointError, MismatchError, Options, PerProcess
from jaxckpt.format import layout
from jaxckpt.storage.local import LocalStore
from tests.manager.runs import PATIENCE, entries, snapshot
from tests.rig import mesh_of, on, recorded_reads
from tests.strategies import assert_same

OPTIONS = Options(pack_below=2**12)


def state(step, nan=False):
    def some(offset):
        large = np.random.default_rng([step, offset]).random((16, 512), np.float32)
        return {
            "w": on(mesh_of(x=4), large, "x"),
            "layers": [np.full(3, step + offset, np.float32), np.arange(step)],
        }

    return {
        "opt": [some(1), np.float32(np.nan if nan else 0)],
        "params": some(2),
        "step": step,
        "own": PerProcess(1),
    }


def train(directory, steps, options=OPTIONS, nan_from=99, **rules):
    with CheckpointManager(directory, options=options, **{"slim": ["params", "step"]} | rules) as manager:
        for step in steps:
            extras = {"metrics": {"loss": step}, "metadata": {"at": step}, "files": {"note": str(step)}}
            manager.save(step, state(step, step >= nan_from), **extras)
    return manager


def slim_steps(manager):
    return [step for step in manager.steps() if "opt/1" not in jaxckpt.inspect(manager.path(step)).leaves]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_slim_step_keeps_its_chosen_leaves_and_all_that_was_saved_with_them(anywhere, compression):
    options = Options(pack_below=2**12, compression=compression)
    whole = jaxckpt.inspect(train(anywhere, [1, 2], options, slim=None).path(2))
    manager = train(anywhere, [3, 4, 5], options, keep_last=2, keep_every=2)
    assert manager.steps() == [2, 4, 5] and slim_steps(manager) == [2]
    slim, like = jaxckpt.inspect(manager.path(2)), {"params": state(2)["params"], "step": 2}
    assert_same(manager.load(2), like)
    assert manager.load(2)["params"]["w"].sharding == like["params"]["w"].sharding
    assert (manager.metrics(2), manager.metadata(2), list(slim.files)) == ({"loss": 2}, {"at": 2}, ["note"])
    before, after = (listed.files["note"].split("data-")[1][:24] for listed in (whole, slim))
    assert before != after and layout.attempt_started(before) == layout.attempt_started(after)
    assert slim.stored_bytes < 0.6 * whole.stored_bytes
    jaxckpt.verify(anywhere, select="opt")
    np.testing.assert_array_equal(jaxckpt.open_zarr(manager.path(2))["params/w"][:], like["params"]["w"])


def test_large_arrays_are_neither_read_nor_written_again(tmp_path):
    train(tmp_path, [1])
    chunks = {path.name: path.stat().st_ino for path in tmp_path.glob("1/*/arrays/params/w/c*")}
    with recorded_reads() as reads:
        train(tmp_path, [2])
    assert len(chunks) == 4 and reads and all("/packs/" in key for key, *_ in reads)
    assert {path.name: path.stat().st_ino for path in tmp_path.glob("1/*/arrays/*/w/c*")} == chunks
    assert len(entries(tmp_path / "1")) == 3


def test_a_bucket_copies_them_itself(s3):
    train(s3.url, [1])
    s3.proxy.requests.clear()
    train(s3.url, [2])
    chunks = [r for r in s3.proxy.requests if "/1/data-" in r.path and "/c." in r.path]
    assert ["x-amz-copy-source" in r.headers for r in chunks if r.method == "PUT"] == [True] * 4
    assert all(r.received <= 1 for r in chunks if r.method == "GET")  # which asks for the size


def test_a_filesystem_without_hard_links_gets_copies(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "duplicate", lambda store, pairs, progress: [False] * len(pairs))
    assert slim_steps(train(tmp_path, [1, 2])) == [1]
    jaxckpt.verify(tmp_path)


def test_the_last_good_step_stays_whole_until_there_is_a_better_one(tmp_path):
    assert slim_steps(train(tmp_path, [1, 2, 3, 4, 5], nan_from=3)) == [1, 3, 4]
    assert slim_steps(train(tmp_path, [6])) == [1, 2, 3, 4, 5]


def test_resume_never_returns_a_slim_step(tmp_path):
    manager = train(tmp_path, [1, 2, 3, 4], nan_from=3)
    manager.delete(4)
    with pytest.raises(CorruptCheckpointError, match=r"(?s)3, is slim.*last good step is 2"):
        manager.resume(None)
    assert manager.resume(None, fallback=True)[1] == 2
    manager.delete(2)
    with pytest.raises(CorruptCheckpointError, match="No earlier step loads"):
        manager.resume({"step": 0}, partial=True, fallback=True)


@pytest.mark.parametrize("globs", ["parms", ["params", "optimizer"], ["params", "!params/v"]])
def test_a_glob_that_matches_nothing_raises_at_the_first_save(tmp_path, globs):
    with pytest.raises(MismatchError, match="`slim`"):
        train(tmp_path, [1], slim=globs)
    assert entries(tmp_path) == []


@pytest.mark.parametrize("globs", [[], 3, ["params", None]])
def test_slim_must_be_globs(globs):
    with pytest.raises(ValueError, match="slim must be"):
        CheckpointManager("unused", slim=globs)


def test_an_old_step_that_the_globs_do_not_fit_or_that_is_damaged_stays_as_it_is(tmp_path, caplog):
    jaxckpt.save(tmp_path / "1", {"model": np.ones(2)})
    train(tmp_path, [2], slim=None)
    [pack] = tmp_path.glob("2/*/packs/*")
    pack.write_bytes(bytes(pack.stat().st_size))
    before = snapshot(tmp_path)
    train(tmp_path, [3, 4])
    assert before.items() <= snapshot(tmp_path).items()
    assert [caplog.text.count(f"Step {step} stays as it is") for step in (1, 2)] == [1, 1]


def test_a_copy_can_make_a_step_whole_and_never_makes_one_slim(tmp_path):
    run, early, late = (tmp_path / name for name in ("run", "early", "late"))
    train(run, [1])
    jaxckpt.copy(run, early)
    train(run, [2])
    for copy in (early, late):
        jaxckpt.copy(run, copy, overwrite=True)
    assert [slim_steps(CheckpointManager(copy)) for copy in (early, late)] == [[], [1]]
    jaxckpt.copy(early, late)
    assert slim_steps(CheckpointManager(late)) == []


def test_slimming_follows_uploads_and_leaves_a_reader_a_whole_answer(tmp_path):
    manager = train(tmp_path / "run", [1], local=tmp_path / "local")

    def slim_meanwhile(path):
        if not slim_steps(manager):
            train(tmp_path / "run", [2], local=tmp_path / "local")
        return path

    loaded = manager.load(1, select="params", rename=slim_meanwhile)
    assert slim_steps(manager) == [1] and jax.tree.all(
        jax.tree.map(np.array_equal, loaded["params"], state(1)["params"])
    )


def test_a_link_that_is_made_but_reported_as_failed_is_never_written_through(tmp_path, engine, monkeypatch):
    options, link = Options(pack_below=2**12, engine=engine), os.link

    def lose_the_reply(source, new):
        link(source, new)
        if "/arrays/" in new:
            raise OSError(errno.EIO, "")

    train(tmp_path / "run", [1], options)
    shutil.copytree(tmp_path / "run/1", tmp_path / "same files", copy_function=link)
    monkeypatch.setattr(os, "link", lose_the_reply)
    assert slim_steps(train(tmp_path / "run", [2], options)) == [1]
    assert all(file.stat().st_nlink == 1 for file in (tmp_path / "same files").rglob("c.*"))
    jaxckpt.verify(tmp_path / "run")


def test_a_run_does_not_go_back_to_a_step_whose_slim_manifest_is_on_its_way(s3):
    train(s3.url, [1])
    held = s3.proxy.inject("hold", methods=("PUT",), path="/1/manifest.msgpack", times=1)
    with CheckpointManager(s3.url, slim="params", options=OPTIONS) as manager:
        manager.save(2, state(2))
        try:
            assert held.fired.wait(PATIENCE)
            with pytest.raises(jaxckpt.CoordinationError, match="Another writer is slimming step 1"):
                CheckpointManager(s3.url).rewind(1)
        finally:
            s3.proxy.release()
    assert slim_steps(manager) == [1] and manager.resume(None)[1] == 2
