"""Plans a shared load: which process reads each chunk, and how the bytes reach the others that need it.

The chunks that a set of processes exchange form one stream, which is cut into frames of one size. In a round,
each process writes the parts that it read into a frame of zeros, and an all-reduce gives every process the
sum. So a set of processes needs one compiled program, whatever the arrays' shapes and dtypes are.

Process 0 calls `route` with what all processes need. Each process then calls `rounds` on the result.
A set of processes is an integer, with bit `n` set for process `n`.
"""

from __future__ import annotations

import collections
import functools
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.plan.boxes import Box, Shape, cell_box, grid_shape, intersect, slabs, volume
from jaxckpt.plan.writes import chunk_shape

Grid = npt.NDArray[np.int32]
UNSHARED = -1
TRAILER = 64  # the bytes at the end of a frame, which say whether a process has failed
RUN = 2**22  # consecutive small chunks go to one reader up to this size, so that their requests merge
_SMALLEST_FRAME = 2**16
_ROUNDS = 32  # a long stream has about this many or more, so that the first starts early
# Each set costs its members a compilation and a communicator, which takes device memory.
_MOST_SETS = 3
_WORTH_A_SET = 2**18
_SMALLEST_TILE, _LARGEST_TILE = 2**16, 2**23


class Need(NamedTuple):
    """The boxes of a saved array that a process reads for one leaf."""

    position: int  # of the leaf, in the order of loading
    leaf: str
    array: int
    boxes: tuple[Box, ...]


class Stored(NamedTuple):
    """How a saved array may be divided among readers."""

    info: ArrayInfo
    chunk: Shape | None  # None if any run of its bytes can be read alone
    holders: Grid | None = None  # for each chunk, the only process that can read it, or a negative number


class Route(NamedTuple):
    """How the chunks of one saved array travel for one leaf."""

    position: int
    leaf: str
    array: int
    tile: Shape
    hull: Box  # contains all that any process needs
    grid: int  # an index into `Routes.grids`


class Stream(NamedTuple):
    members: Sequence[int]
    nbytes: int
    frame: int


class Routes(NamedTuple):
    """Plain data, so that it can be sent to every process."""

    routes: Sequence[Route]
    grids: Sequence[bytes]  # int32s in C order: each chunk's stream, or `UNSHARED`
    streams: Sequence[Stream]

    @classmethod
    def from_lists(cls, data: Any) -> Routes:
        routes, grids, streams = data
        return cls(
            [Route(*head, tuple(tile), as_box(hull), grid) for *head, tile, hull, grid in routes],  # type: ignore[call-arg]
            grids,
            [Stream(*stream) for stream in streams],
        )


class Piece(NamedTuple):
    """A chunk, or a slab of a large one, that one process reads and sends."""

    route: Route
    cell: Shape
    box: Box
    nbytes: int
    reader: int


class Span(NamedTuple):
    """The part of a piece that is in one frame."""

    piece: int
    start: int  # in the piece
    offset: int  # in the frame
    length: int


class Round(NamedTuple):
    position: int  # of the first leaf that it has bytes of
    stream: int
    spans: list[Span]


def as_box(lists: Any) -> Box:
    return tuple([(start, stop) for start, stop in lists])


def cell_slices(box: Box, tile: Shape) -> tuple[slice, ...]:
    """The index into a grid of the cells that `box` touches."""
    return tuple([slice(start // n, -(-stop // n)) for (start, stop), n in zip(box, tile)])


def route(
    needs: Sequence[tuple[int, Sequence[Need]]], stored: Callable[[int], Stored], count: int, frame: int
) -> Routes:
    """`needs` pairs each set of processes with what its members need. `frame` is the largest allowed."""
    wanted: dict[tuple[str, int], list[tuple[int, tuple[Box, ...]]]] = collections.defaultdict(list)
    positions: dict[tuple[str, int], int] = {}
    for processes, some in needs:
        for position, leaf, array, boxes in some:
            wanted[leaf, array].append((processes, boxes))
            positions[leaf, array] = min(positions.get((leaf, array), position), position)

    survey = functools.cache(_survey)  # most arrays of a model share their geometry with others
    sizes: collections.Counter[int] = collections.Counter()  # by the set of processes that need the bytes
    senders: dict[int, int] = collections.defaultdict(int)
    found = []
    for leaf, array in sorted(wanted, key=positions.__getitem__):
        info, chunk, holders = stored(array)
        tile, hull, sets, labels = survey(info.shape, info.dtype.itemsize, chunk, tuple(wanted[leaf, array]))
        held = np.full(labels.shape, UNSHARED) if holders is None else np.maximum(holders.ravel(), UNSHARED)
        only = np.array([s.bit_length() - 1 if s.bit_count() == 1 else count for s in sets])[labels]
        shared = (labels > 0) & (only != held) & ((only == count) | (held >= 0))
        pairs, counts = np.unique(labels[shared] * (count + 1) + held[shared] + 1, return_counts=True)
        each = math.prod(map(min, tile, info.shape)) * info.dtype.itemsize
        for pair, chunks in zip(pairs.tolist(), counts.tolist()):
            label, holder = divmod(pair, count + 1)
            sizes[sets[label]] += chunks * each
            senders[sets[label]] |= 1 << holder >> 1
        if len(pairs):
            found.append(((positions[leaf, array], leaf, array, tile, hull), sets, labels * shared))

    carrier = _choose_sets({needers: (needers | senders[needers], n) for needers, n in sizes.items()}, count)
    totals: collections.Counter[int] = collections.Counter()
    for needers, members in carrier.items():
        totals[members] += sizes[needers]
    numbers = {members: number for number, members in enumerate(totals)}
    grids: dict[bytes, int] = {}
    routes = []
    for head, sets, labels in found:
        streams = np.array([numbers[carrier[s]] if s in carrier else UNSHARED for s in sets], "<i4")
        routes.append(Route(*head, grids.setdefault(streams[labels].tobytes(), len(grids))))
    return Routes(
        routes,
        list(grids),
        [Stream(_members(members), n, _frame_size(n, frame)) for members, n in totals.items()],
    )


def rounds(
    plan: Routes, stored: Callable[[int], Stored], process: int, largest: int
) -> tuple[list[Piece], list[Round]]:
    """The pieces, of at most `largest` bytes, and the rounds of the streams that `process` is a member of.

    All processes list the rounds that they have in common in the same order, so none can deadlock.
    """
    joined = {n: _Filler(stream) for n, stream in enumerate(plan.streams) if process in stream.members}
    pieces: list[Piece] = []
    ordered: list[Round] = []

    @functools.cache
    def chunks(grid: int, shape: Shape, tile: Shape, hull: Box) -> list[tuple[Shape, Box, int]]:
        streams = np.frombuffer(plan.grids[grid], "<i4").reshape(grid_shape(shape, tile))
        cells = map(tuple, np.argwhere(np.isin(streams, list(joined))).tolist())
        return [(cell, intersect(cell_box(cell, tile), hull) or (), int(streams[cell])) for cell in cells]

    for each in plan.routes:
        info, _, holders = stored(each.array)
        itemsize = info.dtype.itemsize
        for cell, box, stream in chunks(each.grid, info.shape, each.tile, each.hull):
            filler, nbytes = joined[stream], volume(box) * itemsize
            # One process reads all of a chunk, since a compressed one can only be decoded from its start.
            reader = int(holders[cell]) if holders is not None and holders[cell] >= 0 else filler.pick(nbytes)
            for slab in [box] if nbytes <= largest else slabs(box, max(largest // itemsize, 1)):
                pieces.append(Piece(each, cell, slab, volume(slab) * itemsize, reader))
                for spans in filler.add(len(pieces) - 1, pieces[-1].nbytes):
                    ordered.append(Round(each.position, stream, spans))
    return pieces, ordered


class _Filler:
    """Lays a stream's pieces out in frames, and balances their reading among its members."""

    def __init__(self, stream: Stream) -> None:
        self._room = self._used = stream.frame - TRAILER
        self._spans: list[Span] = []
        self._loads = [(0, member) for member in stream.members]
        self._run_length, self._run = min(RUN, stream.nbytes // len(stream.members)), 0

    def pick(self, nbytes: int) -> int:
        load, reader = self._loads[0]
        self._run += nbytes
        if self._run >= self._run_length:
            heapq.heapreplace(self._loads, (load + self._run, reader))
            self._run = 0
        return reader

    def add(self, piece: int, nbytes: int) -> Iterator[list[Span]]:
        """Yields the span list of each frame that this piece opens. Later pieces may extend the last."""
        start = 0
        while start < nbytes:
            if self._used == self._room:
                self._spans, self._used = [], 0
                yield self._spans
            length = min(nbytes - start, self._room - self._used)
            self._spans.append(Span(piece, start, self._used, length))
            start, self._used = start + length, self._used + length


def _survey(
    shape: Shape, itemsize: int, chunk: Shape | None, wanted: Sequence[tuple[int, tuple[Box, ...]]]
) -> tuple[Shape, Box, list[int], npt.NDArray[np.int64]]:
    """An array's tile and hull, the sets that need its cells (the empty one first), and each cell's set."""
    every = [box for _, boxes in wanted for box in boxes]
    hull = tuple([(min(a for a, _ in axis), max(b for _, b in axis)) for axis in zip(*every)])
    tile = _rows(shape, itemsize, every) if chunk is None else chunk
    needers = np.zeros(grid_shape(shape, tile), object)
    for processes, boxes in wanted:
        for box in boxes:
            needers[cell_slices(box, tile)] |= processes
    numbers = {0: 0}
    labels = [numbers.setdefault(processes, len(numbers)) for processes in needers.ravel().tolist()]
    return tile, hull, list(numbers), np.array(labels, np.int64)


def _rows(shape: Shape, itemsize: int, boxes: Sequence[Box]) -> Shape:
    """Contiguous tiles for an array without chunks. They end where shards end, unless those are tiny."""
    if not shape:
        return ()
    shard = (math.gcd(shape[0], *[edge for box in boxes for edge in box[0]]), *shape[1:])
    tiny = math.prod(shard) * itemsize < _SMALLEST_TILE
    return chunk_shape(shape, shape if tiny else shard, itemsize, _LARGEST_TILE)


def _choose_sets(wanted: dict[int, tuple[int, int]], count: int) -> dict[int, int]:
    """For each key of `wanted`, which has (members, bytes), the set of processes whose stream carries it.

    The largest get sets of their own. The rest join a set that contains them, at worst that of all processes.
    """
    everyone = (1 << count) - 1
    joined: dict[int, list[int]] = collections.defaultdict(list)
    carrier = {}
    for key, (members, nbytes) in sorted(wanted.items(), key=lambda item: -item[1][1]):
        processes = _members(members)
        containing = [other for other in joined[processes[0]] if other & members == members]
        carrier[key] = min([*containing, everyone], key=int.bit_count)
        wasteful = carrier[key].bit_count() >= 2 * len(processes)
        if wasteful and nbytes >= _WORTH_A_SET and all(len(joined[p]) < _MOST_SETS for p in processes):
            carrier[key] = members
            for process in processes:
                joined[process].append(members)
    return carrier


def _members(processes: int) -> list[int]:
    bits = np.frombuffer(processes.to_bytes(processes.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()


def _frame_size(nbytes: int, largest: int) -> int:
    """A power of two, so that later loads find the program compiled."""
    wanted = min(nbytes + TRAILER, max(nbytes // _ROUNDS, RUN))
    return max(min(1 << (wanted - 1).bit_length(), largest), _SMALLEST_FRAME)
