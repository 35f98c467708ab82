"""The host memory that a load reads into: buffers that become its result, and reusable slots."""

from __future__ import annotations

import collections
import itertools
import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.pinned import Ring, expect
from jaxckpt.runtime import memory
from jaxckpt.storage.base import Bytes

_WORTH_MAPPING = 2**20
_MAPPING = 2**28
_SHARED = 2**16  # a buffer for tiny leaves; small, because any one of them keeps it alive


class Buffers:
    """Hands out aligned, uninitialised arrays, which JAX on the CPU adopts without a copy.

    Leaves share mappings, since a process's mappings are limited. A freed leaf releases its own pages.
    """

    def __init__(self, total: int) -> None:
        self._left = total
        self._small: Bytes = np.empty(0, np.uint8)
        self._used = 0
        self._mapping: mmap.mmap | None = None
        self._mapped = 0

    def allocate(self, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[npt.NDArray[Any]]:
        """`count` arrays. They share memory, since one leaf's shards are freed together."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return [np.empty(shape, dtype)] * count
        step = nbytes + -nbytes % (mmap.PAGESIZE if nbytes >= _WORTH_MAPPING else memory.XLA_ALIGNMENT)
        if step * count > _SHARED // 8:
            buffer, start = self._large(step * count), 0
        else:
            if self._used + step * count > len(self._small):
                self._small, self._used = memory.allocate(_SHARED), 0
            buffer, start = self._small, self._used
            self._used += step * count
        self._left -= nbytes * count
        return [np.ndarray(shape, dtype, buffer, start + step * number) for number in range(count)]

    def _large(self, nbytes: int) -> Bytes:
        if not _WORTH_MAPPING <= nbytes < _MAPPING // 8:
            return memory.allocate(nbytes)
        nbytes += -nbytes % mmap.PAGESIZE
        if self._mapping is None or self._mapped + nbytes > len(self._mapping):
            size = min(max(self._left + self._left // 128, nbytes), _MAPPING)
            self._mapping, self._mapped = memory.map_huge_pages(size), 0
            if self._mapping is None:
                return memory.allocate(nbytes)
        buffer = np.frombuffer(self._mapping, np.uint8, nbytes, self._mapped)
        weakref.finalize(
            buffer, self._mapping.madvise, mmap.MADV_DONTNEED, self._mapped, nbytes
        ).atexit = False
        self._mapped += nbytes
        return buffer


class Slots:
    """Buffers that are filled, sent to the devices, and filled again. Up to `sending` are on their way."""

    def __init__(self, ring: Ring, nbytes: int, sending: int, devices: Sequence[Device]) -> None:
        expect(devices)
        self._ring, self._nbytes, self._most = ring, nbytes, sending
        if devices and transfers.current.pins(devices[0]) and transfers.current.stages:
            self._most = min(sending, ring.width // max(nbytes, 1) - 1)  # JAX's own copies must fit the ring
        self._lenders = itertools.cycle(devices)  # slots come from each GPU's pinned pool in turn
        self._free: list[Bytes] = []
        self._sending: collections.deque[tuple[Bytes, Sequence[jax.Array]]] = collections.deque()

    def take(self) -> Bytes:
        return self._free.pop() if self._free else self._ring.slot(self._nbytes, next(self._lenders))

    def give(self, slot: Bytes, arrays: Sequence[jax.Array]) -> None:
        """`slot` is free once `arrays` are ready."""
        self._sending.append((slot, arrays))
        self.wait(max(self._most, 0))

    def wait(self, left: int = 0) -> None:
        while len(self._sending) > left:
            slot, arrays = self._sending.popleft()
            transfers.current.wait(arrays)
            self._free.append(slot)
