import errno
import os
import pickle
import stat
import subprocess
import sys

import pytest

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format.chunks import BLOCK
from jaxckpt.options import Options
from jaxckpt.storage.failures import storage_error
from jaxckpt.storage.locate import open_store
from tests.storage.backends import checked_read, filled, noise, put, run


@pytest.fixture
def local(tmp_path, engine):
    return open_store(tmp_path / "store", Options(engine=engine))


@pytest.fixture
def synced(monkeypatch):
    """The inodes that Python syncs, in order."""
    inodes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (inodes.append(os.fstat(fd).st_ino), fsync(fd)))
    return inodes


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def test_an_error_keeps_its_errno_and_reads_cleanly():
    error = storage_error(OSError(errno.ENOSPC, "?", "other"), "/data/\x1b[2J", "write")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert str(each).startswith(
            "Could not write /data/\\x1b[2J: No space left on device.\nThe disk is full"
        )
    assert error.errno == errno.ENOSPC


@pytest.mark.parametrize("size", [1, 5 * BLOCK])
def test_a_failed_write_names_the_file_and_keeps_the_errno(local, size):
    put(local, {"file": b""})
    with pytest.raises(StorageError, match="store/file/below") as caught:
        put(local, {"file/below": bytes(size)})
    assert caught.value.errno in (errno.ENOTDIR, errno.EEXIST)


def test_a_failure_is_not_absence(local, tmp_path):
    (tmp_path / "store").symlink_to("store")
    job = checked_read("key", b"x")
    for call in (local.size, local.read, local.list, lambda _: run(local, [job])):
        with pytest.raises(StorageError) as caught:
            call("key")
        assert caught.value.errno == errno.ELOOP


def test_fifos_and_devices_are_no_files(local, tmp_path):
    (tmp_path / "store").mkdir()
    os.mkfifo(tmp_path / "store/fifo")
    (tmp_path / "store/device").symlink_to("/dev/zero")
    for key in ("fifo", "device"):
        assert local.read(key) is local.size(key) is None
        with pytest.raises(CorruptCheckpointError):
            run(local, [checked_read(key, bytes(4))])


def test_the_umask_is_honoured(local, tmp_path):
    before = os.umask(0o027)
    try:
        put(local, {"dir/small": b"x", "dir/large": bytes(5 * BLOCK)})
        local.publish("key", b"x", staging="other/tmp", replace=False)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


@pytest.mark.parametrize("folder", ["link/../beside", "a b#%41", os.fsdecode(b"not utf-8 \xff")])
def test_paths_mean_what_they_do_to_the_system(tmp_path, engine, folder):
    (tmp_path / "deep/target").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/target")
    store = open_store(tmp_path / folder, Options(engine=engine))
    files = {"small": b"x", "large": noise(5 * BLOCK)}
    put(store, files)
    jobs = [checked_read(*file) for file in files.items()]
    run(store, jobs)
    assert [filled(job) for job in jobs] == [(tmp_path / folder / key).read_bytes() for key in files]


def test_only_shallow_listings_follow_links_and_deletion_never_does(local, tmp_path):
    (tmp_path / "outside/inner").mkdir(parents=True)
    (tmp_path / "outside/inner/precious").touch()
    put(local, {"file": b""})
    (tmp_path / "store/link").symlink_to(tmp_path / "outside")
    assert local.list() == local.list(depth=1) == ["file", "link/"]
    assert local.list(depth=2) == ["file", "link/", "link/inner/"]
    local.delete(["link/inner/precious", "../outside/inner/precious", "link/inner/", "link/"])
    assert (tmp_path / "store/link/inner/precious").exists()


def test_sync_reaches_every_folder_on_the_way(tmp_path, synced):
    store = open_store(tmp_path / "new/run", Options(engine="tensorstore"))
    put(store, {"a/b/c": b""})
    store.sync(["a/b/c"])
    folders = [tmp_path / name for name in ("new/run/a/b", "new/run/a", "new/run", "new", "")]
    assert {folder.stat().st_ino for folder in folders} <= set(synced)


def test_sync_passes_over_ancestors_that_it_may_not_open(local, tmp_path, monkeypatch, synced):
    put(local, {"file": b""})
    real, refuse = os.open, refusing(errno.EACCES)
    monkeypatch.setattr(os, "open", lambda path, *a: refuse() if path == tmp_path else real(path, *a))
    local.sync(["file"])
    assert tmp_path.stat().st_ino not in synced
    assert tmp_path.parent.stat().st_ino in synced


@pytest.mark.parametrize("replace", [False, True])
def test_publish_syncs_the_file_and_then_its_folder(tmp_path, synced, replace):
    open_store(tmp_path, Options()).publish("key", b"x", staging="tmp", replace=replace)
    assert synced == [(tmp_path / "key").stat().st_ino, tmp_path.stat().st_ino]


def test_publish_works_without_hard_links(local, monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    assert local.publish("key", b"first", staging="tmp", replace=False)
    assert not local.publish("key", b"second", staging="tmp", replace=False)
    assert (local.list(), local.read("key")) == (["key"], b"first")


def test_a_queue_works_after_the_main_thread_has_ended(tmp_path):
    script = """
import sys, threading
from jaxckpt.options import Options
from jaxckpt.storage.base import Write
from jaxckpt.storage.locate import open_store
queue = open_store(sys.argv[1], Options(engine="tensorstore")).queue()
def finish():
    threading.main_thread().join()
    queue.write([Write("small", [b"x"]), Write("large", [bytes(5 << 20)])]).result()
    queue.close()
threading.Thread(target=finish).start()
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert sorted(path.stat().st_size for path in tmp_path.iterdir()) == [1, 5 << 20]


@pytest.mark.parametrize("answer", [None, errno.ENOTSUP, errno.EIO])
def test_on_macos_everything_is_flushed_from_the_drives_cache(tmp_path, monkeypatch, synced, answer):
    flushed = []

    def control(descriptor, command):
        flushed.append((os.fstat(descriptor).st_ino, command))
        if answer:
            raise OSError(answer, "refused")

    store = open_store(tmp_path, Options())
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", control)
    if answer == errno.EIO:
        with pytest.raises(StorageError):
            store.publish("key", b"x", staging="tmp", replace=False)
        assert not synced
        return
    store.publish("key", b"x", staging="tmp", replace=False)
    nodes = [(tmp_path / "key").stat().st_ino, tmp_path.stat().st_ino]
    assert (flushed, synced) == ([(node, 51) for node in nodes], nodes if answer else [])
