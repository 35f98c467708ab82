"""Clocks, and the state of memory and files that a timing starts from."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

Figures = dict[str, float]
_SPARE = 2**31
_TOUCHERS = 4
_REPORTING_SECONDS = 2.5  # Linux reports free pages to the host two seconds after the first is freed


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
    began = time.monotonic()
    with mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        # Small pages, such as a RAM disk's, come first from fragments that no huge page would touch.
        memory.madvise(mmap.MADV_HUGEPAGE, nbytes // 4 // mmap.PAGESIZE * mmap.PAGESIZE)
        with ThreadPoolExecutor(_TOUCHERS) as pool:
            pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
            list(pool.map(lambda part: part.fill(0), np.array_split(pages, _TOUCHERS)))
        del pages
        if nbytes > _SPARE:  # let a report that is due go by, so that the next does not come at once
            time.sleep(max(began + _REPORTING_SECONDS - time.monotonic(), 0))


def free_memory() -> int:
    """Not jaxckpt's own function, since this module also runs beside other releases and libraries."""
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024


def trim() -> None:
    """Make the C library give back the memory that has been freed.

    Before a load, as at a restart. Otherwise some rounds reuse the last load's pages, and others do not.
    """
    ctypes.CDLL(None).malloc_trim(0)


def trim_if_short() -> None:
    """Between rounds, leave room for the next contender. Otherwise each keeps its heap, as in training."""
    if free_memory() < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        gc.collect()
        trim()


def free_space(folder: Path) -> None:
    """Empty the files but keep them: after a deletion, ext4 with no journal is slow to create files."""
    for file in folder.rglob("*"):
        if file.is_file():
            os.truncate(file, 0)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drop_cache(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file():
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)
