"""Finds the bytes of Orbax's chunks for `ChunkReader`, and checks beforehand that enough are stored."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format.chunks import crc32c
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, c_strides, grid_shape
from jaxckpt.reporting.text import size_text
from jaxckpt.runtime import host, memory
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.base import Fill
from jaxckpt.sources.chunked import ChunkFill, ChunkReader, StoredArray, chunk_fills, longest_stored
from jaxckpt.sources.decoding import EXPANSION
from jaxckpt.sources.frames import FrameFill
from jaxckpt.sources.locations import Extent, Fault, InMemory, Location, WholeFile, read_now, reporting_damage
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.storage.base import Read, Store, damaged

_ABSENT = [2**64 - 1, 2**64 - 1]
_FEW_CHUNKS = 2**12
_TINY_CHUNK = 2**12  # takes more memory to plan than to hold
_ABSENT_CHUNKS = 2**16  # for each array, and in all if they are tiny; otherwise 16 times that in all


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


def has_many_tiny_chunks(array: ZarrArray) -> bool:
    """Whether merely going through its chunks could cost far more than its files suggest."""
    tile = array.inner or array.chunk
    tiny = math.prod(tile) * array.dtype.itemsize < _TINY_CHUNK
    return tiny and math.prod(grid_shape(array.shape, tile)) > _FEW_CHUNKS


def check_stored(store: Store, arrays: Sequence[tuple[ZarrArray, str]], options: Options) -> None:
    """Raise unless these arrays are stored, apart from as many left-out zeros as memory can take."""
    extents: list[tuple[Extent, str]] = []
    absent_in_all, counting = 0, threading.Lock()

    def length(location: Location | None, enough: int, leaf: str) -> int | None:
        """The length of a chunk, or `enough` if it has that much, or None if it is absent."""
        if isinstance(location, WholeFile):
            last = store.read(location.key, enough - 1, enough)
            return None if last is None else enough if last else store.size(location.key)
        if isinstance(location, Extent):
            extents.append((location, leaf))
        return None if location is None else location.length

    def unstored(array: ZarrArray, leaf: str) -> int:
        """How many bytes were left out as zeros. Raises unless the chunks could decode to all the others."""
        nonlocal absent_in_all
        grid, expansion = grid_shape(array.shape, array.chunk), EXPANSION[array.codec]
        # With few chunks, stop once enough bytes are found: the read itself soon finds any other damage.
        inner = math.prod(grid_shape(array.chunk, array.inner or array.chunk))
        few = math.prod(grid) * inner <= _FEW_CHUNKS or array.chunk_bytes // inner >= 2**20
        index = 16 * inner if array.inner else 0
        weight = 16 if array.chunk_bytes // inner < _TINY_CHUNK else 1
        lacking, absent = math.prod(array.shape) * array.dtype.itemsize, 0
        for cell in _cells(grid):
            enough = max(-(-lacking // expansion) if array.codec else min(lacking, array.chunk_bytes), 1)
            if (found := length(array.find(cell), max(enough, index), leaf)) is not None:
                if found < index:
                    raise damaged(store, array.chunk_key(cell), leaf, "is too short for its index")
                lacking -= found * expansion
            elif array.complete:
                raise damaged(store, array.chunk_key(cell), leaf, "is missing")
            else:
                absent += inner
                with counting:
                    absent_in_all += inner * weight
                if absent > _ABSENT_CHUNKS or absent_in_all > 16 * _ABSENT_CHUNKS:
                    problem = "is missing, with more chunks than can have been zeros"
                    raise damaged(store, array.chunk_key(cell), leaf, problem)
            if few and lacking <= 0:
                break
        if lacking > 0 and array.complete:
            raise damaged(
                store, array.chunk_key((0,) * len(grid)), leaf, "is too short for the array's shape"
            )
        return max(lacking, 0)

    def reach(extent: Extent, leaf: str) -> None:
        end = extent.offset + extent.length
        if not (last := store.read(extent.key, max(end - 1, 0), end)):
            raise damaged(store, extent.key, leaf, "is missing" if last is None else "is truncated")

    parts = [arrays[start::REQUESTS] for start in range(min(REQUESTS, len(arrays)))]
    found = concurrently(lambda part: [(unstored(*each), each[1]) for each in part], parts, options)
    # If a file reaches the end of its last extent, it holds all the others too.
    farthest = {extent.key: (extent, leaf) for extent, leaf in sorted(extents)}
    concurrently(lambda pair: reach(*pair), list(farthest.values()), options)

    zeros = list(itertools.chain(*found))
    total = sum(nbytes for nbytes, _ in zeros)
    if total and total > (room := max(memory.memory_limit(options), host.free_memory() // 2)):
        raise CorruptCheckpointError(
            f"{store.url} stores nothing for {size_text(total)} of its arrays, most of it in "
            f"{max(zeros)[1]}. Old Orbax releases left out zeros, but the limit for that is "
            f"{size_text(room)}.",
            remedy="If you trust the checkpoint, raise Options(memory_limit=) above that size.",
            leaf=max(zeros)[1],
        )


def _cells(grid: Shape) -> Iterator[Shape]:
    """Every cell in C order. `itertools.product` would first build a tuple as long as each axis."""
    strides = c_strides(grid)
    return (tuple([n // step % size for step, size in zip(strides, grid)]) for n in range(math.prod(grid)))
