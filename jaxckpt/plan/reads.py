"""Works out which bytes of which chunks fill the boxes that a process wants.

Everything here is in bytes: an array's last axis is widened by its item size, and a 0-d array has one axis.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.format.chunks import BLOCK
from jaxckpt.plan.boxes import Box, Shape, c_strides, cell_box, cells, intersect, within


class Span(NamedTuple):
    """A strided run of a chunk's bytes, and the part of a wanted box that it fills."""

    box: int
    slices: tuple[slice, ...]
    offset: int
    strides: Shape

    def reach(self, axis: int = 0) -> int:
        """The distance from the first byte to the end of the last, over the axes from `axis` on."""
        return 1 + sum(
            [(s.stop - s.start - 1) * step for s, step in zip(self.slices[axis:], self.strides[axis:])]
        )

    def rows(self, axis: int, start: int, stop: int) -> Span:
        first = self.slices[axis].start
        slices = (*self.slices[:axis], slice(first + start, first + stop), *self.slices[axis + 1 :])
        return Span(self.box, slices, self.offset + start * self.strides[axis], self.strides)


class Range(NamedTuple):
    """Bytes of a chunk to read at once. The offsets of its spans count from `start`."""

    start: int
    stop: int
    spans: list[Span]


def in_bytes(box: Box, itemsize: int) -> Box:
    """`box` with its last axis counted in bytes."""
    return (*box[:-1], (box[-1][0] * itemsize, box[-1][1] * itemsize)) if box else ((0, itemsize),)


def spans_by_chunk(chunk_shape: Shape, itemsize: int, boxes: Sequence[Box]) -> dict[Shape, list[Span]]:
    """For each chunk that the boxes touch, by its cell, the spans that come from it."""
    tile = (*chunk_shape[:-1], chunk_shape[-1] * itemsize) if chunk_shape else (itemsize,)
    strides = c_strides(tile)
    found: dict[Shape, list[Span]] = {}
    for number, box in enumerate(boxes):
        wide = in_bytes(box, itemsize)
        for cell in cells(wide, tile):
            chunk = cell_box(cell, tile)
            part = intersect(wide, chunk)
            assert part is not None
            offset = sum(
                [(start - origin) * step for (start, _), (origin, _), step in zip(part, chunk, strides)]
            )
            found.setdefault(cell[: len(box)], []).append(Span(number, within(part, wide), offset, strides))
    return found


@functools.lru_cache(maxsize=256)  # most arrays of a model share their geometry with others
def plan_reads(
    chunk_shape: Shape, itemsize: int, boxes: tuple[Box, ...], align: int, longest: int
) -> list[tuple[Shape, list[Range]]]:
    """For each chunk touched, ranges that begin and end on multiples of `align` and hold no byte twice.

    A chunk's last range may reach past its end. No range holds a whole block that no box needs.
    """
    plan = []
    for cell, spans in spans_by_chunk(chunk_shape, itemsize, boxes).items():
        runs: list[list[int]] = []
        for start, stop in sorted(piece for span in spans for piece in _dense_pieces(span, 0)):
            start, stop = start - start % align, stop + -stop % align
            if runs and start - runs[-1][1] < BLOCK:
                runs[-1][1] = max(runs[-1][1], stop)
            else:
                runs.append([start, stop])
        cuts = [(at, min(at + longest, stop)) for start, stop in runs for at in range(start, stop, longest)]
        plan.append((cell, [Range(start, stop, clip(spans, start, stop)) for start, stop in cuts]))
    return plan


def clip(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """The parts of `spans` that lie within the bytes from `start` to `stop`, with offsets from `start`."""
    parts = [part for span in spans for part in _clip(span, start, stop, 0)]
    return [part._replace(offset=part.offset - start) for part in parts] if start else parts


def _clip(span: Span, start: int, stop: int, axis: int) -> list[Span]:
    end = span.offset + span.reach()
    if span.offset >= stop or end <= start:
        return []
    if span.offset >= start and end <= stop:
        return [span]
    count, step = span.slices[axis].stop - span.slices[axis].start, span.strides[axis]
    first = max(-((span.offset - start) // step), 0)
    last = min((stop - span.offset - span.reach(axis + 1)) // step + 1, count)
    parts = [span.rows(axis, first, last)] if first < last else []
    for row in {first - 1, last}:  # the rows that a boundary may pass through
        if 0 <= row < count:
            parts += _clip(span.rows(axis, row, row + 1), start, stop, axis + 1)
    return parts


def _dense_pieces(span: Span, axis: int) -> Iterator[tuple[int, int]]:
    """The span's bytes as intervals whose gaps are each shorter than a block."""
    counts = [s.stop - s.start for s in span.slices]
    if any(counts[a] > 1 and span.strides[a] - span.reach(a + 1) >= BLOCK for a in range(axis, len(counts))):
        for row in range(counts[axis]):
            yield from _dense_pieces(span.rows(axis, row, row + 1), axis + 1)
    else:
        yield span.offset, span.offset + span.reach()
