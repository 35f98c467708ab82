"""The host memory limit of a call, and the allocation of aligned and huge-page buffers."""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import threading
import time
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from jaxckpt.options import Options
from jaxckpt.runtime.host import free_address_space, free_memory, usable_cores

_WINDOW = 512 * 2**20
_SMALLEST_WINDOW = 2**16  # with less, a leaf would move a few elements at a time
_FOR_EACH_COMPRESSOR = 96 * 2**20  # a chunk, its compressed form, and one being written
XLA_ALIGNMENT = 64
HUGE_PAGE = 2**21


def memory_limit(options: Options) -> int:
    """The bytes that this process may use beyond the tree."""
    if options.memory_limit:
        return options.memory_limit
    # Each thread also takes address space for its stack and its heap.
    return max(min(_free_memory(int(time.monotonic())) // 2, free_address_space() // 4), 2**24)


@functools.lru_cache(maxsize=1)
def _free_memory(second: int) -> int:
    """Looked up once a second at most, since a save asks several times while training waits."""
    return free_memory()


def window(options: Options) -> int:
    """The bytes that one stage of streaming may hold.

    There are two stages, the pipeline's buffers and the engine's, so streaming takes half of the limit.
    """
    cores = usable_cores() if options.compression else 0
    compressors = min(options.threads or cores, cores)
    wanted = max(_WINDOW, compressors * _FOR_EACH_COMPRESSOR)
    return max(min(memory_limit(options) // 4, wanted), _SMALLEST_WINDOW)


def power_of_two(most: int) -> int:
    """The largest power of two that is at most `most`, or 0."""
    return 1 << max(most, 0).bit_length() >> 1


def allocate(nbytes: int) -> npt.NDArray[np.uint8]:
    """Uninitialised bytes, aligned so that JAX on the CPU can adopt them."""
    if nbytes >= HUGE_PAGE and (mapping := map_huge_pages(nbytes)) is not None:
        return np.frombuffer(mapping, np.uint8)
    memory = np.empty(nbytes + XLA_ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % XLA_ALIGNMENT :][:nbytes]


def map_huge_pages(nbytes: int) -> mmap.mmap | None:
    """A huge-page mapping, or None if the system lacks them.

    Faulting in 4 KiB pages is slower than the read that fills them.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    try:
        mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"Unable to map {nbytes:,} bytes") from None
    with contextlib.suppress(OSError):  # the kernel may be built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause Python's garbage collector while a few objects are made for each leaf. Never use it around I/O.

    A few thousand leaves set off a full collection, which walks the whole program's heap, finds nothing, and
    takes as long as the work itself. The setting is global, so only the main thread changes it.
    """
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
