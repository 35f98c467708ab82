"""Cuts arrays into chunks, and decides which process writes each, and into which file."""

from __future__ import annotations

import collections
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.format import limits
from jaxckpt.plan.boxes import Shape, grid_shape

_log = logging.getLogger("jaxckpt")
Ints = npt.NDArray[np.intp]
CHUNK_TARGET = 32 * 2**20
_TOO_FINE = 32  # a divisor that gives chunks this many times under the target is skipped
_SMALLEST_PACK = 16 * 2**20
_PACKS = 8  # enough to write in parallel
MANY = 50_000  # a new GCS bucket takes about 1,000 writes a second
_SUGGESTED = 16 * 2**20
_warned = False


@functools.lru_cache(maxsize=4096)
def chunk_shape(shape: Shape, shard: Shape, itemsize: int, target: int = CHUNK_TARGET) -> Shape:
    """Chunks of about `target` bytes or less, none of which crosses from one shard into another.

    Leading axes are cut first, which keeps each chunk contiguous in its shard.
    """
    if 0 in shape:
        return (1,) * len(shape)
    chunk = list(shard)
    # The second pass is for sharded extents with no useful divisor, such as a large prime.
    for most, finest in ((target, target // _TOO_FINE), (limits.CHUNK_BYTES, 0)):
        for axis, extent in enumerate(chunk):
            nbytes = math.prod(chunk) * itemsize
            if nbytes <= most:
                break
            row = nbytes // extent
            chunk[axis] = _cut(extent, max(most // row, 1), finest // row, may_pad=shard[axis] == shape[axis])
    return tuple(chunk)


def _cut(extent: int, most: int, least: int, *, may_pad: bool) -> int:
    low = [n for n in range(1, math.isqrt(extent) + 1) if extent % n == 0]
    divisors = low + [extent // n for n in reversed(low)]
    best = max(n for n in divisors if n <= most)
    if may_pad and 2 * best < most:
        return -(-extent // -(-extent // most))
    return best if best >= least else min(n for n in divisors if n > most)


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


def count_objects(grids: Sequence[Grid], process_count: int, pack_below: int, largest_pack: int) -> int:
    """About how many files all the processes write, if each has an equal part of the packed chunks."""
    alike = collections.Counter(grids)
    own = sum(n * (grid.count + 1) for grid, n in alike.items() if grid.chunk_bytes >= pack_below)
    packed = [
        (n * g.count, g.chunk_bytes) for g, n in alike.items() if g.count and g.chunk_bytes < pack_below
    ]
    if not packed:
        return own
    writers = min(process_count, sum(count for count, _ in packed))
    most = pack_size(sum(count * size for count, size in packed) // writers, largest_pack)
    packs = sum(count / max(most // max(size, 1), 1) for count, size in packed)
    return own + writers * math.ceil(packs / writers)


def warn_if_many(grids: Sequence[Grid], process_count: int, pack_below: int, largest_pack: int) -> None:
    """Warn, once in the life of this process, of a save that makes more than `MANY` files."""
    global _warned
    if _warned or (count := count_objects(grids, process_count, pack_below, largest_pack)) <= MANY:
        return
    _warned = True
    # Packs grow with `pack_below`, as far as memory allows.
    larger = count_objects(grids, process_count, _SUGGESTED, max(largest_pack, 4 * _SUGGESTED))
    if pack_below < _SUGGESTED and larger < count:
        remedy = f"With Options(pack_below=16 * 2**20) it would make about {larger:,}."
    else:
        remedy = "A larger Options(pack_below=...) puts more of its chunks in shared files."
    _log.warning(
        "This save makes about %s files. Storage limits how many are created each second, so their number "
        "may set its speed. %s Packed arrays are not Zarr arrays on disk; jaxckpt.open_zarr reads them.",
        f"{count:,}",
        remedy,
    )
