import itertools
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import msgpack
import numpy as np
import pytest

import jaxckpt
from jaxckpt import (
    CheckpointExistsError,
    CheckpointManager,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    Options,
    UnsupportedTypeError,
)
from jaxckpt.cli.main import main
from jaxckpt.format import layout
from jaxckpt.format.chunks import crc32c
from jaxckpt.manager import directory
from jaxckpt.reporting import events
from jaxckpt.storage.locate import open_store
from tests.manager.runs import PATIENCE, fill, flip_a_bit, snapshot, tree, value

RANDOM = np.random.default_rng(0)
STATE = {
    "large": {name: RANDOM.random(2**18) for name in "abcd"},
    "small": [RANDOM.random(n).astype(jax.numpy.bfloat16) for n in (0, 1, 1000)],
    "step": 7,
}
FILES = {"config/model.json": "{}"}


def assert_state(path):
    jaxckpt.verify(path)
    jax.tree.map(np.testing.assert_array_equal, jaxckpt.load(path, to="numpy"), STATE)
    assert list(jaxckpt.inspect(path).files) == list(FILES)


@pytest.fixture
def source(tmp_path):
    jaxckpt.save(tmp_path / "source", STATE, files=FILES, metadata={"seed": 1})
    return tmp_path / "source"


def uploaded(remote):
    """The chunks and packs whose bytes were sent."""
    puts = [r for r in remote.proxy.requests if r.method in ("PUT", "POST") and "rewriteTo" not in r.path]
    return [
        r.path
        for r in puts
        if ("/c." in r.path or "/packs/" in r.path) and "x-amz-copy-source" not in r.headers
    ]


def times(run):
    return {n: step.time for n, step in directory.all_steps(open_store(run, Options()), Options()).items()}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_checkpoint_goes_round_every_storage(tmp_path, s3, gcs, azure, compression):
    jaxckpt.save(tmp_path / "a", STATE, files=FILES, metadata=1, options=Options(compression=compression))
    places = [tmp_path / "a", s3.url, gcs.url, azure.url, tmp_path / "b", tmp_path / "c"]
    for origin, place in itertools.pairwise(places):
        jaxckpt.copy(origin, place)
        assert_state(place)
    assert jaxckpt.inspect(places[-1]).metadata == 1
    first, last = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for folder in (next(tmp_path.glob(f"{name}/data-*")) for name in "ac")
    )
    assert first == last and len(os.listdir(tmp_path / "c")) == 2


def test_a_run_keeps_its_metrics_and_times_and_a_second_call_adds_only_what_is_new(tmp_path, bucket):
    run = fill(tmp_path / "run", {1: 0.5, 2: 0.25})
    jaxckpt.copy(tmp_path / "run", bucket.url)
    fill(tmp_path / "run", {3: 0.125})
    run.set_metrics(1, {"accuracy": 1})
    bucket.proxy.requests.clear()
    jaxckpt.copy(tmp_path / "run", bucket.url)
    assert len(uploaded(bucket)) == 1
    jaxckpt.copy(bucket.url, tmp_path / "back")
    back = CheckpointManager(tmp_path / "back")
    assert [value(back.load(step)) for step in back.steps()] == [1, 2, 3]
    assert back.metrics(1) == {"loss": 0.5, "accuracy": 1} and times(tmp_path / "back") == times(
        tmp_path / "run"
    )


def test_a_killed_copy_leaves_no_step_and_the_next_sends_only_the_rest(tmp_path, source, bucket):
    (tmp_path / "run").mkdir()
    source.rename(tmp_path / "run/5")
    held = bucket.proxy.inject("hold", methods=("PUT", "POST"), path="large/d/c.0")
    with subprocess.Popen([sys.executable, "-m", "jaxckpt", "cp", tmp_path / "run", bucket.url]) as process:
        try:
            assert held.fired.wait(PATIENCE)
            while len(sent := [r for r in bucket.proxy.requests if r.path in uploaded(bucket)]) < 5:
                assert process.poll() is None
            assert all(r.answered.wait(PATIENCE) for r in sent if "large/d/" not in r.path)
        finally:
            process.kill()
    held.times = 0
    assert CheckpointManager(bucket.url).resume(None) == (None, None)
    bucket.proxy.requests.clear()
    jaxckpt.copy(tmp_path / "run", bucket.url)
    assert len(uploaded(bucket)) == 1 and "large/d/" in uploaded(bucket)[0]
    assert_state(f"{bucket.url}/5")
    assert len(bucket.open().list("5", 1)) == 2


def test_an_interrupted_copy_is_finished_without_trusting_its_files(source, tmp_path):
    def interrupt(event):
        if event.name == "sync":
            raise KeyboardInterrupt

    with events.listening(interrupt), pytest.raises(KeyboardInterrupt):
        jaxckpt.copy(source, tmp_path / "copy")
    with pytest.raises(CheckpointNotFoundError):
        jaxckpt.load(tmp_path / "copy")
    a, b, c, d = sorted(tmp_path.glob("copy/data-*/arrays/large/*/c.0"))
    a.write_bytes(bytes(a.stat().st_size))
    b.write_bytes(b.read_bytes() + b"more")
    c.unlink()
    kept = d.stat().st_ino
    jaxckpt.copy(source, tmp_path / "copy")
    assert_state(tmp_path / "copy")
    assert [path.stat().st_ino for path in tmp_path.glob("copy/data-*/arrays/large/d/c.0")] == [kept]


def test_a_copy_that_has_lost_a_file_is_repaired(source, tmp_path):
    jaxckpt.copy(source, tmp_path / "copy")
    next(tmp_path.glob("copy/data-*/arrays/large/a/c.0")).unlink()
    jaxckpt.copy(source, tmp_path / "copy")
    assert_state(tmp_path / "copy")


def test_overwrite_repairs_a_copy_whose_bytes_are_damaged(source, tmp_path):
    jaxckpt.copy(source, tmp_path / "copy")
    flip_a_bit(tmp_path / "copy")
    jaxckpt.copy(source, tmp_path / "copy", overwrite=True)
    assert_state(tmp_path / "copy")


def test_later_steps_at_the_destination_stay_with_a_warning(tmp_path, caplog):
    fill(tmp_path / "run", [1])
    fill(tmp_path / "copy", [9])
    jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    assert "beyond the source's latest: 9" in caplog.text and list(times(tmp_path / "copy")) == [1, 9]


def test_a_copy_is_refused_if_steps_that_the_source_has_abandoned_would_hide_its_latest(tmp_path):
    manager = fill(tmp_path / "run", [1, 9])
    jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    manager.delete(9)
    fill(tmp_path / "run", [2])
    with pytest.raises(CheckpointExistsError, match=r"(?s)would hide it from `resume`: 9.*rewind"):
        jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    (copy := CheckpointManager(tmp_path / "copy")).rewind(1)
    jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    assert copy.steps() == [1, 2]


def test_a_copy_onto_itself_changes_nothing(source):
    before = snapshot(source)
    jaxckpt.copy(source, source, overwrite=True)
    assert snapshot(source) == before


@pytest.mark.parametrize(
    "file",
    ["manifest.msgpack", "*/packs/*", "*/arrays/large/d/c.0", "*/arrays/large/d/zarr.json", "*/files/*/*"],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_damaged_source_raises_and_leaves_the_destination_as_it_was(source, tmp_path, file, overwrite):
    if overwrite:
        jaxckpt.save(tmp_path / "copy", tree(1))
    [path] = source.glob(file)
    path.write_bytes(b"x" + path.read_bytes()[1:])
    before = snapshot(tmp_path)
    with pytest.raises(CorruptCheckpointError, match=path.name):
        jaxckpt.copy(source, tmp_path / "copy", overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_steps_that_cannot_be_copied_raise_once_the_others_are(tmp_path):
    fill(tmp_path / "run", [1, 2, 3, 4])
    flip_a_bit(tmp_path / "run/3")
    (tmp_path / "run/2" / layout.MANIFEST).unlink()
    jaxckpt.convert(tmp_path / "run/1", tmp_path / "run/0", format="orbax")
    with pytest.raises(CorruptCheckpointError, match="wrong checksum") as raised:
        jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    assert "Steps not copied: 0, 2, 3" in raised.value.__notes__[0]
    assert sorted(os.listdir(tmp_path / "copy")) == ["1", "4"]


def test_a_live_run_that_deletes_a_step_meanwhile_has_its_successor_copied(tmp_path):
    fill(tmp_path / "run", [1], keep_last=1)
    later = [2, 3]

    def train(event):
        if event.operation.kind == "copy" and event.name == "write" and later:
            fill(tmp_path / "run", [later.pop(0)], keep_last=1)

    with events.listening(train):
        jaxckpt.copy(tmp_path / "run", tmp_path / "copy")
    assert os.listdir(tmp_path / "copy") == ["3"] and value(jaxckpt.load(tmp_path / "copy/3")) == 3


def test_a_source_that_is_overwritten_meanwhile_is_copied_anew(source, tmp_path):
    later = [5]

    def overwrite(event):
        if event.operation.kind == "copy" and event.name == "write" and later:
            jaxckpt.save(source, tree(later.pop()), overwrite=True)

    with events.listening(overwrite):
        jaxckpt.copy(source, tmp_path / "copy")
    assert value(jaxckpt.load(tmp_path / "copy")) == 5 and len(os.listdir(tmp_path / "copy")) == 2


def test_something_different_at_the_destination_needs_overwrite(source, tmp_path):
    fill(tmp_path / "run", [1, 2])
    fill(tmp_path / "other", [1])
    before = snapshot(tmp_path)
    with pytest.raises(CheckpointExistsError, match="has a different step 1"):
        jaxckpt.copy(tmp_path / "run", tmp_path / "other")
    with pytest.raises(CheckpointExistsError, match="already exists"):
        jaxckpt.copy(source, tmp_path / "other/1")
    with pytest.raises(CheckpointExistsError, match="holds the steps of a run"):
        jaxckpt.copy(source, tmp_path / "other")
    assert snapshot(tmp_path) == before
    jaxckpt.copy(source, tmp_path / "other/1", overwrite=True)
    assert_state(tmp_path / "other/1")
    jaxckpt.copy(tmp_path / "run", tmp_path / "other", overwrite=True)
    assert times(tmp_path / "other") == times(tmp_path / "run")


def test_fields_and_attributes_that_we_do_not_know_are_kept_and_other_files_are_named(
    source, tmp_path, caplog
):
    fields = {"later": [1]} | msgpack.unpackb((source / layout.MANIFEST).read_bytes())
    body = msgpack.packb(fields)[:-4]
    (source / layout.MANIFEST).write_bytes(body + crc32c(body).to_bytes(4, "little"))
    [root] = source.glob("data-*/arrays/zarr.json")
    root.write_text(json.dumps(json.loads(root.read_text()) | {"attributes": {"by": "us"}}))
    (source / "notes.txt").write_text("")
    with caplog.at_level(logging.WARNING):
        jaxckpt.copy(source, tmp_path / "copy")
    assert msgpack.unpackb((tmp_path / "copy" / layout.MANIFEST).read_bytes())["later"] == [1]
    assert next(tmp_path.glob("copy/data-*/arrays/zarr.json")).read_text() == root.read_text()
    assert "not part of the checkpoint: notes.txt" in caplog.text


def test_other_formats_subtrees_and_missing_paths_are_refused(source, tmp_path):
    jaxckpt.export(tmp_path / "model.safetensors", STATE["large"])
    for path, words in (
        (tmp_path / "model.safetensors", "safetensors format"),
        (source / "large", "only part"),
    ):
        with pytest.raises(UnsupportedTypeError, match=f"(?s){words}.*jaxckpt.convert"):
            jaxckpt.copy(path, tmp_path / "copy")
    with pytest.raises(CheckpointNotFoundError):
        jaxckpt.copy(tmp_path / "absent", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_checkpoint_is_copied_from_a_web_server(source, web, tmp_path):
    shutil.copytree(source, web.files.root / "model")
    jaxckpt.copy(f"{web.url}/model", tmp_path / "copy")
    assert_state(tmp_path / "copy")


def test_the_command_counts_what_it_copied(tmp_path, capsys):
    fill(tmp_path / "run", [1, 2])
    arguments = ["cp", str(tmp_path / "run"), str(tmp_path / "copy")]
    assert main(arguments) == 0 and "Copied 2 checkpoints" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0 and json.loads(capsys.readouterr().out)["skipped"] == 2
    assert main(["cp", str(tmp_path / "run/1"), str(tmp_path / "copy/2")]) == 5
    assert "--overwrite" in capsys.readouterr().err and Path(tmp_path / "copy/2").is_dir()
