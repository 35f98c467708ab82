"""Decides which process writes each chunk, and into which file."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.plan.boxes import Shape, grid_shape

Ints = npt.NDArray[np.intp]
_SMALLEST_PACK = 16 * 2**20
_PACKS = 8  # enough to write in parallel


class Chunk(NamedTuple):
    number: int  # its place in C order
    cell: Shape
    shard: int  # its shard's place in C order
    slices: tuple[slice, ...] | None  # its part of the shard, or None for all of it


@dataclass(frozen=True, eq=False)
class Grid:
    """How an array is cut into shards and chunks. Arrays that are cut alike share one grid."""

    shape: Shape
    shard_shape: Shape
    chunk_shape: Shape
    itemsize: int
    holders: tuple[tuple[int, ...], ...]  # for each shard in C order, the processes that have it

    @functools.cached_property
    def count(self) -> int:
        return math.prod(grid_shape(self.shape, self.chunk_shape))

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.itemsize

    @functools.cached_property
    def shard_bytes(self) -> int:
        return math.prod(self.shard_shape) * self.itemsize

    @functools.cached_property
    def is_in_place(self) -> bool:
        """Whether every chunk is a contiguous run of its shard's bytes, with no padding."""
        cut = [axis for axis, (c, s) in enumerate(zip(self.chunk_shape, self.shard_shape)) if c != s]
        padded = any(s % c for c, s in zip(self.chunk_shape, self.shard_shape))
        return not cut or (not padded and math.prod(self.chunk_shape[: cut[-1]]) == 1)

    @functools.cached_property
    def _cells(self) -> Ints:
        return np.indices(grid_shape(self.shape, self.chunk_shape)).reshape(len(self.shape), self.count).T

    @functools.cached_property
    def shard_of_chunk(self) -> Ints:
        shard = np.zeros(self.count, np.intp)
        if self.count:
            for cell, n, s, c in zip(self._cells.T, self.shape, self.shard_shape, self.chunk_shape):
                shard = shard * (n // s) + cell * c // s
        return shard

    @functools.cached_property
    def turns(self) -> tuple[Ints, Ints, Ints]:
        """The distinct sets of holders as rows, each chunk's row, and its round-robin position there."""
        rows = {holders: row for row, holders in enumerate(dict.fromkeys(self.holders))}
        width = max(map(len, rows))
        holder_sets = np.array([(holders * width)[:width] for holders in rows], np.intp)
        holder_set = np.array([rows[holders] for holders in self.holders], np.intp)[self.shard_of_chunk]
        order = np.argsort(holder_set, kind="stable")
        turn = np.empty_like(holder_set)
        turn[order] = np.arange(self.count) - np.searchsorted(holder_set[order], holder_set[order])
        return holder_sets, holder_set, turn % width

    def chunk(self, number: int) -> Chunk:
        cell = tuple(self._cells[number].tolist())
        slices = None
        if self.chunk_shape != self.shard_shape:
            extents = zip(cell, self.chunk_shape, self.shard_shape)
            slices = tuple(slice(i * c % s, min(i * c % s + c, s)) for i, c, s in extents)
        return Chunk(number, cell, self.shard_of_chunk.item(number), slices)


@dataclass(frozen=True, eq=False)
class Share:
    """The chunks of one array that one process deals with."""

    grid: Grid
    numbers: tuple[int, ...]

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        return [self.grid.chunk(number) for number in self.numbers]

    @functools.cached_property
    def shards(self) -> list[int]:
        return sorted(set(self.grid.shard_of_chunk[list(self.numbers)].tolist()))

    @functools.cached_property
    def by_shard(self) -> dict[int, list[Chunk]]:
        chunks: dict[int, list[Chunk]] = {}
        for chunk in self.chunks:
            chunks.setdefault(chunk.shard, []).append(chunk)
        return chunks

    @functools.cached_property
    def nbytes(self) -> int:
        return len(self.numbers) * self.grid.chunk_bytes

    @functools.cached_property
    def shard_bytes(self) -> int:
        """Of all the shards that its chunks are in."""
        return len(self.shards) * self.grid.shard_bytes


@functools.lru_cache(maxsize=1024)
def everything(grid: Grid) -> Share:
    return Share(grid, tuple(range(grid.count)))


def assign(grids: Sequence[Grid], process_count: int) -> list[Ints]:
    """The writer of each chunk of each array. Every process works this out alone, with the same result.

    Chunks with one holder go first. Then, from the largest down, replicated chunks go to whichever of their
    holders have the least to write.
    """
    load = np.zeros(process_count)
    writers: dict[int, Ints] = {}
    for index in sorted(
        range(len(grids)), key=lambda i: (grids[i].turns[0].shape[1] > 1, -grids[i].chunk_bytes)
    ):
        holder_sets, holder_set, turn = grids[index].turns
        if holder_sets.shape[1] > 1:
            holder_sets = np.take_along_axis(
                holder_sets, np.argsort(load[holder_sets], axis=1, kind="stable"), axis=1
            )
        writers[index] = holder_sets[holder_set, turn]
        load += np.bincount(writers[index], minlength=process_count) * grids[index].chunk_bytes
    return [writers[index] for index in range(len(grids))]


@functools.lru_cache(maxsize=4)  # a run saves the same grids again and again
def shares(grids: tuple[Grid, ...], process: int, process_count: int) -> Sequence[Share]:
    """What `process` writes of each array."""
    if process_count == 1:
        return [everything(grid) for grid in grids]
    share = functools.cache(Share)
    writers = assign(grids, process_count)
    return [share(grid, tuple(np.flatnonzero(w == process).tolist())) for grid, w in zip(grids, writers)]


class File(NamedTuple):
    """One chunk in a file of its own, or a pack of chunks."""

    packed: bool
    chunks: list[tuple[int, Chunk]]  # with the array of each

    @property
    def counts(self) -> Mapping[int, int]:
        """How many chunks it has of each array."""
        if len(self.chunks) == 1:
            return {self.chunks[0][0]: 1}
        return collections.Counter([index for index, _ in self.chunks])


def pack_size(total: int, largest_pack: int) -> int:
    """The most that a pack holds, for a process with `total` bytes to pack."""
    return min(max(total // _PACKS, _SMALLEST_PACK), largest_pack)


@functools.lru_cache(maxsize=4)
def planned_files(shares: tuple[Share, ...], packed: tuple[bool, ...], largest_pack: int) -> Sequence[File]:
    return list(files(zip(range(len(shares)), shares, packed), largest_pack))


def files(arrays: Iterable[tuple[int, Share, bool]], largest_pack: int) -> Iterator[File]:
    """The files that hold these (array, share, packed). The largest go first, so that all end together."""
    arrays = list(arrays)
    most = pack_size(sum(share.nbytes for _, share, packed in arrays if packed), largest_pack)
    pack: list[tuple[int, Chunk]] = []
    size = 0
    for array, share, packed in arrays:
        for chunk in share.chunks if packed else ():
            if pack and size + share.grid.chunk_bytes > most:
                yield File(True, pack)
                pack, size = [], 0
            pack.append((array, chunk))
            size += share.grid.chunk_bytes
    if pack:
        yield File(True, pack)
    for array, share, packed in sorted(arrays, key=lambda entry: -entry[1].grid.chunk_bytes):
        for chunk in () if packed else share.chunks:
            yield File(False, [(array, chunk)])
