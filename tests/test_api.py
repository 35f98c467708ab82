"""The public names: each is in the reference, and none needs what only Unix has."""

import subprocess
import sys
from pathlib import Path

import pytest

import jaxckpt

ERRORS = {
    "CheckpointError": Exception,
    "CheckpointNotFoundError": FileNotFoundError,
    "CheckpointExistsError": FileExistsError,
    "MismatchError": ValueError,
    "UnsupportedTypeError": TypeError,
    "CorruptCheckpointError": Exception,
    "StorageError": OSError,
    "CoordinationError": Exception,
}


def test_each_public_name_is_in_the_reference():
    reference = (Path(__file__).parent.parent / "docs/api.md").read_text()
    classes = (jaxckpt.CheckpointManager, jaxckpt.SaveHandle, jaxckpt.LoadHandle)
    names = {*jaxckpt.__all__, *(name for cls in classes for name in dir(cls))}
    assert [name for name in names if name[0] != "_" and name not in reference] == []


@pytest.mark.parametrize("name", ERRORS)
def test_error_bases(name):
    assert issubclass(getattr(jaxckpt, name), jaxckpt.CheckpointError)
    assert issubclass(getattr(jaxckpt, name), ERRORS[name])


WITHOUT_UNIX = """
import sys, os, mmap, signal
import jax, numpy, tensorstore

for module in ("fcntl", "resource", "termios", "pwd", "grp", "jaxckpt._native"):
    sys.modules[module] = None
for owner, names in (
    (os, "fork register_at_fork sched_getaffinity sysconf pread preadv pwrite pwritev writev readv fdatasync "
         "posix_fadvise posix_fallocate getuid statvfs O_DIRECTORY O_NONBLOCK O_CLOEXEC O_NOFOLLOW O_DIRECT"),
    (mmap, "MAP_PRIVATE MAP_ANONYMOUS MADV_HUGEPAGE"),
    (signal, "SIGPIPE SIGKILL SIGALRM pthread_sigmask"),
):
    for name in names.split():
        vars(owner).pop(name, None)

import jaxckpt
from jaxckpt.cli.main import main

state = {"w": jax.numpy.arange(2**20)}
with jaxckpt.CheckpointManager("run", keep_last=1) as manager:
    manager.save(1, state)
    manager.save(2, state, metrics={"loss": 1})
    assert manager.steps() == [2] and (manager.load("latest")["w"] == state["w"]).all()
assert jaxckpt.save("run/2", state, overwrite=True).engine == "tensorstore"
jaxckpt.convert("run/2", "w.safetensors", format="safetensors")
assert main(["diff", "run/2", "w.safetensors"]) == 0
"""


def test_nothing_that_only_unix_has_is_needed_without_the_native_engine(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_UNIX], cwd=tmp_path, check=True, timeout=120)
