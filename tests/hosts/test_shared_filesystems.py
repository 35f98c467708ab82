"""Filesystems that remember missing names or cannot rename, and work that outlasts the timeout."""

import contextlib
import errno
import os
import subprocess
import time
from unittest import mock

import jax
import pytest

import jaxckpt
from jaxckpt import CheckpointManager, Options
from jaxckpt.reporting import events
from jaxckpt.storage.local import LocalStore
from tests.hosts.trees import state
from tests.manager.runs import entries, fill, intercepted, tree, value
from tests.needs import missing
from tests.servers import ACCESS_KEY, SECRET_KEY, find_tool

TIMEOUT = 1.5


def begin_a_run(path, cached_for=0):
    """Returns the keys that this process asked about while resuming."""
    asked, size = [], LocalStore.size
    with CheckpointManager(path, options=Options(timeout=TIMEOUT)) as manager:
        with (
            intercepted("list", lambda _, key: asked.append(key)),
            intercepted("size", lambda _, key: asked.append(key)),
        ):
            assert manager.resume(None) == (None, None)
        until = time.monotonic() + cached_for * jax.process_index()
        with mock.patch.object(
            LocalStore, "size", lambda *args: size(*args) if time.monotonic() > until else None
        ):
            manager.save(1, {"step": 1})
            manager.wait()
    return asked


def test_only_process_0_looks_and_the_others_outlast_their_caches(pair, tmp_path):
    first, second = pair.run(begin_a_run, tmp_path / "run", 2 * TIMEOUT)
    assert first and not second
    assert jaxckpt.load(tmp_path / "run/1") == {"step": 1}
    assert pair.log(1).count(f"cannot yet see what process 0 wrote at {tmp_path}") == 1


def resume_and_save_slowly(path):
    pause = 0.25 * (jax.process_index() == 0)
    slow = intercepted("list", lambda _, key: time.sleep(pause * (key in map(str, range(2, 10)))))
    with slow, CheckpointManager(path, options=Options(timeout=TIMEOUT)) as manager:
        step = manager.resume(None)[1]
        manager.save(10, {"step": 10})
    return step


def test_resuming_and_sweeping_may_take_longer_than_the_timeout(pair, tmp_path):
    fill(tmp_path, [1])
    for step in range(2, 10):
        (tmp_path / str(step)).mkdir()
    assert pair.run(resume_and_save_slowly, tmp_path) == [1, 1]


def test_a_filesystem_with_neither_link_nor_rename_is_refused_before_any_data(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("link", "replace", "rename"):
        monkeypatch.setattr(os, name, unsupported)
    seen = []
    with events.listening(lambda event: seen.append(event.name)):
        for save in (lambda: jaxckpt.save(tmp_path / "c", tree(1)), lambda: fill(tmp_path, {1: 1.0})):
            with pytest.raises(jaxckpt.StorageError, match=r"(?s)cannot rename.*bucket's own URL"):
                save()
    assert "write" not in seen and entries(tmp_path) == []


@pytest.fixture
def mount(minio, s3, tmp_path):
    """A function that mounts the folder `s3.url` through FUSE, with no cache for writes."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("FUSE is not available")
    rclone = find_tool("rclone", "rclone/bin") or missing("rclone", "run `make rclone`")
    fusermount = find_tool("fusermount3", "rclone/sbin") or missing("fusermount3", "run `make rclone`")
    environment = {
        "HOME": str(tmp_path),
        "PATH": os.path.dirname(fusermount),
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENDPOINT": minio,
        "RCLONE_S3_ACCESS_KEY_ID": ACCESS_KEY,
        "RCLONE_S3_SECRET_ACCESS_KEY": SECRET_KEY,
    }
    with contextlib.ExitStack() as stack:

        def start(name):
            folder = tmp_path / name
            folder.mkdir()
            command = [rclone, "mount", s3.url.replace("s3://", ":s3:"), folder, "--dir-cache-time", "2s"]
            with open(tmp_path / f"{name}.log", "wb") as log:
                process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=log))
            stack.callback(process.kill)
            stack.callback(subprocess.run, [fusermount, "-uzq", folder], check=False)
            while not os.path.ismount(folder):
                if process.poll() is not None:
                    pytest.skip(f"mounting is not allowed: {(tmp_path / f'{name}.log').read_text()}")
                time.sleep(0.02)
            return folder

        yield start


def test_a_run_on_a_mounted_bucket(mount, s3, engine):
    run, options = mount("host") / "run", Options(engine=engine, pack_below=8)
    manager = fill(run, {1: 0.1, 2: 0.5, 3: 0.6}, keep_best=1, best_by="loss", options=options)
    with manager:
        manager.save(3, tree(4), overwrite=True)
    for place in (run, f"{s3.url}/run"):
        manager = CheckpointManager(place)
        assert (manager.steps(), value(manager.resume(None)[0]), manager.metrics(1)) == (
            [1, 3],
            4,
            {"loss": 0.1},
        )


def begin_on_own_mount(folder):
    back = os.getcwd()
    os.chdir(folder / str(jax.process_index()))
    try:
        with CheckpointManager("/proc/self/cwd/run") as manager:
            assert not os.path.exists("run")  # which the mount then remembers
            manager.resume(None)
            manager.save(1, state())
    finally:
        os.chdir(back)


def test_two_hosts_begin_a_run_through_mounts_of_their_own(pair, mount, s3, tmp_path):
    mount("0"), mount("1")
    pair.run(begin_on_own_mount, tmp_path)
    jaxckpt.verify(f"{s3.url}/run/1")
