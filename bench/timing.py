"""Clocks, medians, and the processes that measurements run in."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxckpt.memory import free_memory

Figures = dict[str, float]
_SPARE = 2**31


@contextlib.contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    """Record the block's seconds as `name`, and the whole process's CPU seconds as `name cpu`."""
    began, cpu = time.perf_counter(), time.process_time()
    yield
    figures[name], figures[f"{name} cpu"] = time.perf_counter() - began, time.process_time() - cpu


def settle(nbytes: int) -> None:
    """Collect garbage, and touch and free `nbytes`, just before a timing.

    A virtual machine may hand memory back to its host seconds after it is freed. Whoever touches it next then
    runs several times slower, which would swamp the differences between contenders.
    """
    gc.collect()
    if free_memory() < nbytes + _SPARE:
        trim()
        nbytes = max(min(nbytes, free_memory() - _SPARE), 0)
    with mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(nbytes // mmap.PAGESIZE + 1 + bool(nbytes % mmap.PAGESIZE))


def trim() -> None:
    """Make the C library give back the memory that has been freed."""
    ctypes.CDLL(None).malloc_trim(0)


def medians(rounds: Sequence[Figures]) -> Figures:
    """The first round is a warm-up."""
    return {name: statistics.median(figures[name] for figures in rounds[1:]) for name in rounds[-1]}


def free_space(folder: Path) -> None:
    """Empty the files but keep them: after a deletion, ext4 with no journal is slow to create files."""
    for file in folder.rglob("*"):
        if file.is_file():
            os.truncate(file, 0)


def drop_cache(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def isolated(function: Callable[..., Figures], *calls: dict[str, Any], devices: int = 8) -> list[Figures]:
    """Run `function` once for each set of arguments, all at the same time, each in a process of its own."""
    environment = {"JAX_NUM_CPU_DEVICES": str(devices), **os.environ}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        running = []
        for number, arguments in enumerate(calls):
            out = Path(scratch, str(number))
            log = stack.enter_context(out.with_suffix(".log").open("w"))
            call = json.dumps([function.__module__, function.__name__, arguments, str(out)], default=str)
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, call], env=environment, stdout=log, stderr=log
            )
            stack.callback(process.kill)
            running.append((process, out))
        for process, out in running:
            if process.wait():
                raise RuntimeError(
                    f"{function.__name__}{calls} failed:\n{out.with_suffix('.log').read_text()[-4000:]}"
                )
        return [json.loads(out.read_text()) for _, out in running]


if __name__ == "__main__":
    module, name, arguments, out = json.loads(sys.argv[1])
    Path(out).write_text(json.dumps(getattr(importlib.import_module(module), name)(**arguments)))
