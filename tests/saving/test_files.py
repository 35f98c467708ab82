"""`files`: committed, checked and deleted with the checkpoint."""

import dataclasses
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxckpt
from jaxckpt import CorruptCheckpointError, Options
from jaxckpt.format.manifest import decode_manifest, encode_manifest
from jaxckpt.reporting import events
from jaxckpt.saving import copies, pending
from jaxckpt.storage import commit
from jaxckpt.storage.locate import open_store

TREE = {"x": np.arange(3)}
TIGHT = Options(memory_limit=2**24)
LARGE = np.random.default_rng(0).bytes(20 * 2**20 + 5)


def contents(path):
    found = jaxckpt.inspect(path).files
    return {name: open_store(where, Options()).read("") for name, where in found.items()}


def test_bytes_text_files_and_folders_come_back(tmp_path, engine):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/large").write_bytes(LARGE)
    (tmp_path / "in/link").symlink_to(tmp_path / "one")
    (tmp_path / "one").write_bytes(b"1")
    files = {"empty": b"", "é %20#?.txt": "é\n", "a/one": tmp_path / "one", "in": tmp_path / "in"}
    jaxckpt.save(tmp_path / "c", TREE, files=files, options=dataclasses.replace(TIGHT, engine=engine))
    jaxckpt.convert(tmp_path / "c", tmp_path / "d")
    expected = {"empty": b"", "é %20#?.txt": "é\n".encode(), "a/one": b"1", "in/deep/large": LARGE}
    assert contents(tmp_path / "c") == contents(tmp_path / "d") == expected | {"in/link": b"1"}
    assert "files: empty" in str(jaxckpt.inspect(tmp_path / "c"))
    jaxckpt.verify(tmp_path / "d")


def test_on_a_bucket_they_go_with_their_step(s3, tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    files = {"large": tmp_path / "large", "a b/é+%.txt": "text", "empty": b""}
    with jaxckpt.CheckpointManager(s3.url, keep_last=1, options=Options(memory_limit=2**27)) as manager:
        manager.save(1, TREE, files=files)
        assert contents(manager.path(1)) == {"large": LARGE, "a b/é+%.txt": b"text", "empty": b""}
        jaxckpt.verify(manager.path(1))
        manager.save(2, TREE)
    assert not open_store(s3.url, Options()).list("1")


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_background_save_stores_what_the_file_held_at_the_call(tmp_path, size):
    (source := tmp_path / "source").write_bytes(LARGE[:size])
    changed, data = threading.Event(), bytearray(b"then")
    with events.listening(lambda event: event.name == "begin" and size == 10 and changed.wait(30)):
        handle = jaxckpt.save_async(tmp_path / "c", TREE, files={"f": source, "d": data}, options=TIGHT)
        source.write_bytes(b"later")
        data[:] = b"late"
        changed.set()
        handle.wait()
    assert contents(tmp_path / "c") == {"f": LARGE[:size], "d": b"then"}
    assert pending.shared.snapshots.used == 0


def test_a_large_file_is_streamed(tmp_path):
    (source := tmp_path / "source").write_bytes(LARGE)
    jaxckpt.save(tmp_path / "warm", TREE)
    jaxckpt.verify(tmp_path / "warm")
    tracemalloc.start()
    try:
        jaxckpt.save_async(tmp_path / "c", TREE, files={"f": source}, options=TIGHT).wait()
        jaxckpt.verify(tmp_path / "c", options=TIGHT)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_file_that_changes_during_the_save_fails_it_and_leaves_nothing(tmp_path, size):
    (source := tmp_path / "source").write_bytes(LARGE[:size])
    with (
        events.listening(lambda event: event.name == "write" and source.write_bytes(LARGE[: size - 1])),
        pytest.raises(jaxckpt.StorageError, match="changed while"),
    ):
        jaxckpt.save(tmp_path / "c", TREE, files={"a": "a", "b/f": source}, options=TIGHT)
    assert not (tmp_path / "c").exists()


BAD_NAMES = [
    [""], ["/etc/x"], ["C:x"], ["../x"], ["a/../../x"], ["."], ["a//b"], ["a/"], ["a\\b"], ["a\0"],
    ["\udcff"], ["x" * 256], ["a", "a/b"], ["A", "a"], ["a/b", "A"],
]  # fmt: skip


@pytest.mark.parametrize("names", BAD_NAMES, ids=ascii)
def test_bad_names_are_refused_in_a_call_and_in_a_manifest(tmp_path, names):
    with pytest.raises(ValueError, match="In `files`"):
        jaxckpt.save_async(tmp_path / "c", TREE, files=dict.fromkeys(names, b""))
    assert not (tmp_path / "c").exists()
    if names != ["\udcff"]:  # which msgpack cannot hold
        jaxckpt.save(tmp_path / "c", TREE)
        manifest = decode_manifest((file := tmp_path / "c/manifest.msgpack").read_bytes(), "")
        file.write_bytes(encode_manifest(dataclasses.replace(manifest, files=dict.fromkeys(names, (0, b"")))))
        with pytest.raises(CorruptCheckpointError, match="file"):
            jaxckpt.inspect(tmp_path / "c")


def test_bad_contents_are_refused_before_anything_is_written(tmp_path):
    for name in ("folder", "loop"):
        (tmp_path / name).mkdir()
    (tmp_path / "folder/a").touch()
    (tmp_path / "loop/again").symlink_to(tmp_path / "loop")
    os.mkfifo(tmp_path / "pipe")
    for files, error, words in [
        ({"a": tmp_path / "missing"}, FileNotFoundError, "missing.*does not exist"),
        ({"f": tmp_path / "folder", "f/a": b""}, ValueError, "'f/a' is there twice"),
        ({"a": tmp_path / "loop"}, TypeError, "link to a folder above"),
        ({"a": tmp_path / "pipe"}, TypeError, "neither a file nor a folder"),
        ({"a": {"layers": 2}}, TypeError, "is a dict"),
        ([tmp_path], TypeError, "must map names"),
    ]:
        with pytest.raises(error, match=words):
            jaxckpt.save_async(tmp_path / "c", TREE, files=files)
    assert not (tmp_path / "c").exists()


def test_verify_and_convert_find_each_damaged_file(tmp_path):
    jaxckpt.save(tmp_path / "c", TREE, files=dict.fromkeys(["flipped", "long", "gone", "good"], b"12"))
    files = jaxckpt.inspect(tmp_path / "c").files
    Path(files["flipped"]).write_bytes(b"13")
    Path(files["long"]).write_bytes(b"123")
    Path(files["gone"]).unlink()
    with pytest.raises(CorruptCheckpointError, match=r"(?s)3 faults.*wrong checksum.*has 3 bytes.*missing"):
        jaxckpt.verify(tmp_path / "c")
    with pytest.raises(CorruptCheckpointError, match="flipped"):
        jaxckpt.convert(tmp_path / "c", tmp_path / "d")
    assert not (tmp_path / "d").exists()
    store = open_store(tmp_path / "c", Options())
    assert not copies.is_complete(store, commit.current(store))


def test_an_overwrite_removes_the_saved_files_and_no_other(tmp_path):
    jaxckpt.save(tmp_path, TREE, files={"a/b": "first"})
    jaxckpt.save(tmp_path, TREE, files={"a/b": "second"}, overwrite=True)
    [data] = tmp_path.glob("data-*")
    (notes := data / "files/a/notes").write_text("mine")
    jaxckpt.save(tmp_path, TREE, overwrite=True)
    assert [path for path in data.rglob("*") if path.is_file()] == [notes]


def test_the_sweep_removes_the_files_of_a_save_that_crashed(tmp_path, monkeypatch):
    def crash(event):
        if event.name == "merge":
            raise RuntimeError("crash")

    with monkeypatch.context() as patch, events.listening(crash), pytest.raises(RuntimeError):
        patch.setattr(commit, "discard", lambda *args, **kwargs: None)
        with jaxckpt.CheckpointManager(tmp_path) as manager:
            manager.save(1, TREE, files={"a/b": "text"})
    assert list(tmp_path.glob("1/data-*/files/a/b"))
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        manager.save(2, TREE)
    assert os.listdir(tmp_path) == ["2"]
