"""The one scheduler of reads, for `load`, `convert`, `export`, `diff` and `verify`. It needs no JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.casts import castable
from jaxckpt.plan.boxes import Box, box_shape, intersect, slabs, volume, whole, within
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.runtime.streaming import batched, stream
from jaxckpt.sources.base import Fill, Reader, Source
from jaxckpt.tree.origins import Assembled, Computed, Origin, Segment, Wanted, box_of, view_of

T = TypeVar("T")
Values = npt.NDArray[Any]
Regions = Sequence[tuple[Box, Values]]  # boxes of an array, each with the memory that holds it
LARGEST_BATCH = 2**24
_BOOKKEEPING = 1024  # the memory overhead of one box


class Leaf(Protocol):
    """An array to produce, and where its values come from."""

    @property
    def path(self) -> str: ...
    @property
    def info(self) -> ArrayInfo: ...
    @property
    def origin(self) -> Origin: ...


class Request(NamedTuple):
    leaf: Leaf
    regions: Regions


class Computations:
    """Runs the functions of computed arrays, and keeps each result only while it is being copied out."""

    def __init__(self, source: Source, reader: Reader, window: int) -> None:
        self._source, self._reader, self._window = source, reader, window
        self._held: dict[int, Values] = {}

    def whole(self, origin: Origin, path: str, advance: Callable[[int], None] = lambda _: None) -> Values:
        """The whole array in a new buffer, to pass to a user's function."""
        stored = as_saved(origin, self._source.arrays)
        value = np.empty(stored.shape, stored.dtype)
        leaf, all_of_it = Wanted(path, origin, ArrayInfo(value.shape, value.dtype)), whole(value.shape)

        def allocate(boxes: Sequence[tuple[Leaf, Box]]) -> list[Request]:
            return [Request(leaf, [(box, view_of(value, within(box, all_of_it))) for _, box in boxes])]

        buffered = buffered_bytes(leaf, self._source.arrays)
        boxes = in_slabs([leaf], self._source, self._window) if buffered else [(leaf, all_of_it)]
        batches = in_batches(self._source, boxes, self._window)
        for batch in schedule(self._source, self._reader, batches, allocate, self._window):
            batch.wait()
            advance(sum([view.nbytes for _, view in batch.requests[0].regions]))
        return value

    def fill(self, wanted: Sequence[tuple[Computed, Regions]], path: str) -> None:
        """Copy computed values into their regions. Results are kept, as the next call may reuse them."""
        self._held = {id(c): self._held[id(c)] for c, _ in wanted if id(c) in self._held}
        for computed, regions in wanted:
            if id(computed) not in self._held:
                self._held[id(computed)] = computed.function(self.whole(computed.origin, path))
            for view, value in _views(regions, self._held[id(computed)]):
                _cast_into(view, value, path)
                del value
            if any(tuple([stop for _, stop in box]) == computed.shape for box, _ in regions):
                del self._held[id(computed)]  # the last element is always read last


class Batch(Generic[T]):
    """Reads that have started."""

    def __init__(
        self,
        items: T,
        requests: list[Request],
        reader: Reader,
        saved: Sequence[ArrayInfo],
        computations: Computations,
    ) -> None:
        self.items, self.requests = items, requests
        self._saved, self._computations = saved, computations
        self._casts: list[tuple[Values, Values, str]] = []
        self._computed: list[tuple[list[tuple[Computed, Regions]], str]] = []
        self._fills: list[Fill] = []
        for leaf, regions in requests:
            if (shape := as_saved(leaf.origin, saved).shape) != leaf.info.shape:  # resized
                regions = overlap(regions, whole(shape))
            # Only a zero-size array has empty boxes, so checking the first is enough.
            if regions and regions[0][1].size and (computed := self._plan(leaf.origin, regions, leaf.path)):
                self._computed.append((computed, leaf.path))
        self._reads, self._fills = reader.fill(self._fills), []

    def wait(self) -> None:
        """Block until every region holds its values, verified and cast."""
        self._reads.result()
        while self._casts:
            _cast_into(*self._casts.pop())
        while self._computed:
            self._computations.fill(*self._computed.pop(0))

    def _plan(
        self, origin: Origin, regions: Regions, path: str, strided: bool = False
    ) -> list[tuple[Computed, Regions]]:
        """Note the reads and copies that fill `regions`. Returns what is left to be computed."""
        computed: list[tuple[Computed, Regions]] = []
        if isinstance(origin, int):
            dtype = self._saved[origin].dtype
            if strided or regions[0][1].dtype != dtype:
                buffers = [(box, np.empty(view.shape, dtype)) for box, view in regions]
                self._casts += [(view, buffer, path) for (_, view), (_, buffer) in zip(regions, buffers)]
                regions = buffers
            self._fills.append(Fill(origin, path, regions))
        elif isinstance(origin, Assembled):
            shares: dict[int, list[tuple[Box, Values]]] = {}
            for box, view in regions:
                for number in origin.touching(box):
                    shares.setdefault(number, []).append(_in_origin(origin.segments[number], box, view))
            for number, share in shares.items():
                computed += self._plan(origin.segments[number].origin, share, path, origin.strided)
        elif isinstance(origin, Computed):
            computed.append((origin, regions))
        else:
            self._casts += [(view, value, path) for view, value in _views(regions, origin)]
        return computed


def box_in_origin(segment: Segment, box: Box) -> tuple[Box, Box]:
    """The part of `box` that `segment` fills: as a box of the segment's origin, and of the new array."""
    part = intersect(box, box_of(segment.put)) or ()
    spans = iter([(a - at[0], b - at[0]) for (a, b), at in zip(part, segment.put) if not isinstance(at, int)])
    taken = [
        (at, at + 1) if isinstance(at, int) else (at[0] + (span := next(spans))[0], at[0] + span[1])
        for at in segment.take
    ]
    return tuple(taken), part


def _in_origin(segment: Segment, box: Box, view: Values) -> tuple[Box, Values]:
    """The part of a region that `segment` fills, as a region of the segment's origin."""
    taken, part = box_in_origin(segment, box)
    # The reshape only adds or removes axes of length 1, so the result is still a view.
    return taken, view_of(view, within(part, box)).reshape(box_shape(taken))


def _views(regions: Regions, value: Values) -> Iterator[tuple[Values, Values]]:
    return ((view, view_of(value, within(box, whole(value.shape)))) for box, view in regions)


def _cast_into(view: Values, value: Values, path: str) -> None:
    if value.dtype.type is np.void:  # raw bytes, whose dtype came from `like`
        value = value.view(view.dtype)
    view[...] = value if value.dtype == view.dtype else castable(value, view.dtype, path)


def schedule(
    source: Source,
    reader: Reader,
    batches: Iterable[tuple[T, int]],
    allocate: Callable[[T], list[Request]],
    window: int,
) -> Iterator[Batch[T]]:
    """Read ahead as far as the batches' costs fit `window`, and yield each in order, to be waited on.

    `allocate` gives a batch its memory just before it starts.
    """

    computations = Computations(source, reader, window)

    def start(items: T) -> Batch[T]:
        with gc_paused():
            return Batch(items, allocate(items), reader, source.arrays, computations)

    return stream(batches, start, window)


def values(source: Source, boxes: Iterable[tuple[Leaf, Box]], window: int) -> Generator[Values]:
    """The value of each box in turn, in a new buffer. Close it to stop the reading."""
    with contextlib.closing(source.reader()) as reader:
        for batch in schedule(source, reader, in_batches(source, boxes, window), fresh_memory, window):
            batch.wait()
            found = [value for request in batch.requests for _, value in request.regions][::-1]
            del batch
            while found:
                yield found.pop()


def same_bytes(source: Source, first: Origin, second: Origin, path: str) -> bool:
    """Whether two arrays are identical. They are read side by side, up to the first difference."""
    a, b = as_saved(first, source.arrays), as_saved(second, source.arrays)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    pair = [Wanted(path, origin, ArrayInfo(a.shape, a.dtype)) for origin in (first, second)]
    window = source.store.window
    boxes = ((leaf, box) for _, box in in_slabs(pair[:1], source, window // 2) for leaf in pair)
    with contextlib.closing(values(source, boxes, window // 2)) as found:
        return all(x.tobytes() == y.tobytes() for x, y in zip(found, found))


def in_batches(
    source: Source, boxes: Iterable[tuple[Leaf, Box]], window: int
) -> Iterator[tuple[list[tuple[Leaf, Box]], int]]:
    def cost(item: tuple[Leaf, Box]) -> int:
        return volume(item[1]) * element_cost(item[0], source.arrays) + _BOOKKEEPING

    return batched(boxes, cost, batch_bytes(window))


def in_slabs(leaves: Iterable[Leaf], source: Source, window: int) -> Iterator[tuple[Leaf, Box]]:
    """Boxes that give the elements of these arrays one after another, each in C order."""
    for leaf in leaves:
        elements = max(batch_bytes(window) // element_cost(leaf, source.arrays), 1)
        yield from ((leaf, box) for box in slabs(whole(leaf.info.shape), elements))


def batch_bytes(window: int) -> int:
    return min(window // 4, LARGEST_BATCH)


def fresh_memory(boxes: Sequence[tuple[Leaf, Box]]) -> list[Request]:
    """Neighbouring boxes of one leaf make one request, so that they share their reads."""
    requests: list[Any] = []
    for leaf, box in boxes:
        if not requests or requests[-1].leaf is not leaf:
            requests.append(Request(leaf, []))
        requests[-1].regions.append((box, np.empty(box_shape(box), leaf.info.dtype)))
    return requests


def as_saved(origin: Origin, saved: Sequence[ArrayInfo]) -> ArrayInfo | Values | Assembled | Computed:
    """Something with the shape and dtype that `origin` has before any cast or resize."""
    return saved[origin] if isinstance(origin, int) else origin


def element_cost(leaf: Leaf, saved: Sequence[ArrayInfo]) -> int:
    """The bytes that one element takes while it is read and cast."""
    return leaf.info.dtype.itemsize + buffered_bytes(leaf, saved)


def buffered_bytes(leaf: Leaf, saved: Sequence[ArrayInfo]) -> int:
    """The bytes of one element in its saved form, if it cannot be read straight into place."""
    stored = as_saved(leaf.origin, saved)
    buffered = stored.dtype != leaf.info.dtype or (isinstance(stored, Assembled) and stored.strided)
    return stored.dtype.itemsize * buffered


def overlap(regions: Regions, bounds: Box) -> Regions:
    parts = [(intersect(box, bounds), box, view) for box, view in regions]
    return [
        (part, view if part == box else view[within(part, box)])
        for part, box, view in parts
        if part is not None
    ]
