"""Host memory that is quick to fill, and that JAX on the CPU can adopt without a copy."""

from __future__ import annotations

import contextlib
import math
import mmap
from typing import Any

import numpy as np
import numpy.typing as npt

_XLA_ALIGNMENT = 64
_PAGE = 4096
_HUGE_PAGE = 2**21
_WORTH_MAPPING = 2**20
_PIECE = 2**16  # small, because one surviving leaf keeps all of it


class Buffers:
    """Hands out aligned, uninitialised arrays. Small ones are cut from a shared piece, which is quicker."""

    def __init__(self) -> None:
        self._piece: npt.NDArray[np.uint8] | None = None
        self._used = 0

    def allocate(self, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[npt.NDArray[Any]]:
        """`count` arrays. They share memory, since one leaf's shards die together."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return [np.empty(shape, dtype)] * count
        step = nbytes + -nbytes % (_PAGE if nbytes >= _WORTH_MAPPING else _XLA_ALIGNMENT)
        if step * count > _PIECE // 8:
            memory, start = _aligned(step * count), 0
        else:
            if self._piece is None or self._used + step * count > _PIECE:
                self._piece, self._used = _aligned(_PIECE), 0
            memory, start = self._piece, self._used
            self._used += step * count
        return [np.ndarray(shape, dtype, memory, start + step * number) for number in range(count)]


def _aligned(nbytes: int) -> npt.NDArray[np.uint8]:
    if nbytes < _WORTH_MAPPING or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.empty(nbytes + _XLA_ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % _XLA_ALIGNMENT :]
    # Faulting in 4 KiB pages costs more than reading into them. The untouched slack takes no memory.
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return memory[start : start + nbytes]
