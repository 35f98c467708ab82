"""Finds the bytes of Orbax's chunks, in files of their own or behind Zarr 3's indexes, for `ChunkReader`."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.format.chunks import crc32c
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, grid_shape
from jaxckpt.sources.base import Fill
from jaxckpt.sources.chunked import ChunkFill, ChunkReader, StoredArray, chunk_fills, longest_stored
from jaxckpt.sources.frames import FrameFill
from jaxckpt.sources.locations import Extent, Fault, InMemory, WholeFile, read_now, reporting_damage
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.storage.base import Read, Store, damaged

_ABSENT = [2**64 - 1, 2**64 - 1]


class _Outer(NamedTuple):
    """What is stored under one of an array's keys."""

    location: Extent | InMemory | None
    entries: npt.NDArray[np.uint64] | None = None  # the offset and length of each inner chunk


class OrbaxReader(ChunkReader):
    """Reads `ZarrArray`s, and the other arrays from the msgpack aggregate file."""

    def __init__(self, store: Store, arrays: Sequence[ZarrArray | StoredArray], options: Options) -> None:
        self._arrays: Sequence[Any] = arrays
        self._large: dict[tuple[int, Shape], _Outer] = {}
        self._opening: dict[tuple[int, Shape], threading.Lock] = {}
        super().__init__(store, options, lambda array: self._arrays[array])

    def _plan(self, fill: Fill, reads: list[Read], jobs: list[ChunkFill], frames: list[FrameFill]) -> None:
        array = self._arrays[fill.array]
        if not isinstance(array, ZarrArray):
            return super()._plan(fill, reads, jobs, frames)
        tile, itemsize = array.inner or array.chunk, array.dtype.itemsize
        jobs += chunk_fills(fill, tile, itemsize, array.codec, lambda cell: array.find(array.outer(cell)))

    def _locate(self, jobs: Sequence[ChunkFill], small: bool) -> Sequence[Extent | InMemory | None]:
        keys = [(job.array, self._arrays[job.array].outer(job.cell)) for job in jobs]
        # A small outer chunk is fetched whole, so that its index takes no request of its own.
        whole = {
            key: job
            for key, job in zip(keys, jobs)
            if small and self._arrays[job.array].chunk_bytes <= self._request_size
        }
        fetched = self._fetch(
            [(j.location, j.leaf, self._arrays[j.array].chunk_bytes) for j in whole.values()]
        )
        outers = {k: self._outer(j._replace(location=at), True) for (k, j), at in zip(whole.items(), fetched)}
        return [
            self._inner(job, outers.get(key) or self._large_outer(key, job)) for key, job in zip(keys, jobs)
        ]

    def _large_outer(self, key: tuple[int, Shape], job: ChunkFill) -> _Outer:
        with self._opening.setdefault(key, threading.Lock()):
            if key not in self._large:
                self._large[key] = self._outer(job, False)
            return self._large[key]

    def _outer(self, job: ChunkFill, small: bool) -> _Outer:
        array, location = self._arrays[job.array], job.location
        if isinstance(location, WholeFile):
            location = location.located(self._store, longest_stored(array.chunk_bytes) if small else 0)
        if location is None or array.inner is None:
            return _Outer(location)
        grid = grid_shape(array.chunk, array.inner)
        size = 16 * math.prod(grid) + 4
        with reporting_damage(self._store, job.leaf):
            if size > location.length:
                raise Fault(location.key, "has a chunk that is truncated")
            index = read_now(self._store, location.part(location.length - size, location.length))
            if crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
                raise Fault(location.key, "has a chunk that is truncated, or whose index fails its checksum")
        return _Outer(location, np.frombuffer(index[:-4], "<u8").reshape(*grid, 2))

    def _inner(self, job: ChunkFill, outer: _Outer) -> Extent | InMemory | None:
        array, (location, index) = self._arrays[job.array], outer
        if location is not None and index is not None:
            offset, length = entry = index[tuple([i % n for i, n in zip(job.cell, index.shape)])].tolist()
            if entry != _ABSENT and offset + length > location.length:
                raise damaged(
                    self._store, location.key, job.leaf, "has a chunk whose index points outside it"
                )
            location = None if entry == _ABSENT else location.part(offset, offset + length)
        if location is None and array.complete:
            raise damaged(self._store, array.chunk_key(array.outer(job.cell)), job.leaf, "is missing")
        return location
