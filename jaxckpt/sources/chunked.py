"""Reads boxes of arrays that are stored as grids of C-order chunks in byte ranges of files."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt import memory
from jaxckpt.format import compression
from jaxckpt.format.checksums import BLOCK
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape
from jaxckpt.plan.reads import Range, Span, clip, plan_reads, spans_by_chunk
from jaxckpt.sources.base import All, Fill
from jaxckpt.storage.base import Bytes, Copy, Pending, Read, Store, damaged
from jaxckpt.streaming import Allowance, batched
from jaxckpt.workers import Workers, usable_cores

_LONGEST_READ = 8 * BLOCK


class Extent(NamedTuple):
    """A byte range of a file, with the checksums of its blocks if the format has them."""

    key: str
    offset: int
    length: int
    crcs: bytes | None = None


class StoredArray(NamedTuple):
    shape: Shape
    itemsize: int
    chunk_shape: Shape
    compressed: bool
    # From a chunk's cell to where its bytes are. Only a raw chunk with no checksums may have several extents.
    extents: Callable[[Shape], Sequence[Extent]]
    checksummed: bool = False


class _Frame(NamedTuple):
    """A compressed chunk, and where its contents go."""

    extent: Extent
    nbytes: int
    copies: list[Copy]
    leaf: str


class ChunkReader:
    """A `Reader` for arrays whose chunks `stored` can locate."""

    def __init__(self, store: Store, options: Options, stored: Callable[[int], StoredArray]) -> None:
        self._store, self._stored = store, stored
        self._window = memory.window(options)
        self._longest = max(min(_LONGEST_READ, self._window // 4 // BLOCK * BLOCK), BLOCK)
        self._thread_count = options.threads or min(usable_cores() + 2, 32)
        self._decoders: Workers | None = None
        self._decoding = Allowance()
        self._queue = store.queue()

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        reads: list[Read] = []
        frames: list[_Frame] = []
        for array, leaf, wanted in fills:
            stored = self._stored(array)
            boxes = tuple([box for box, _ in wanted])
            views = [as_bytes(destination) for _, destination in wanted]
            if stored.compressed:
                nbytes = math.prod(stored.chunk_shape) * stored.itemsize
                for cell, spans in spans_by_chunk(stored.chunk_shape, stored.itemsize, boxes).items():
                    frames.append(_Frame(stored.extents(cell)[0], nbytes, _copies(spans, views), leaf))
            else:
                align = BLOCK if stored.checksummed else 1
                plan = plan_reads(stored.chunk_shape, stored.itemsize, boxes, align, self._longest)
                for cell, ranges in plan:
                    _add_reads(reads, stored.extents(cell), ranges, views, leaf)
        pending = [self._queue.read(reads)] if reads else []
        for group, cost in batched(frames, lambda frame: frame.extent.length + frame.nbytes, self._longest):
            self._decoders = self._decoders or Workers(self._thread_count)
            pending.append(self._decoders.submit(self._decode, group, cost))
        return All(pending)

    def close(self) -> None:
        if self._decoders:
            self._decoders.close()
        self._queue.close()

    def _decode(self, frames: list[_Frame], cost: int) -> None:
        self._decoding.take(cost, self._window)
        try:
            buffers = [np.empty(frame.extent.length, np.uint8) for frame in frames]
            self._queue.read(
                [Read(*f.extent, [Copy(b, 0, ())], f.leaf) for f, b in zip(frames, buffers)]
            ).result()
            for frame in frames:
                try:
                    raw = compression.decompress(buffers.pop(0), frame.nbytes)
                except ValueError as error:
                    raise damaged(self._store, frame.extent.key, frame.leaf, str(error)) from None
                for destination, offset, strides in frame.copies:
                    destination[...] = np.ndarray(destination.shape, np.uint8, raw, offset, (*strides, 1))
                del raw
        finally:
            self._decoding.give(cost)


def as_bytes(array: npt.NDArray[Any]) -> Bytes:
    """A view whose last axis counts bytes."""
    return (array if array.ndim else array.reshape(1)).view(np.uint8)


def _copies(spans: Sequence[Span], views: Sequence[Bytes]) -> list[Copy]:
    return [Copy(views[box][slices], offset, strides[:-1]) for box, slices, offset, strides in spans]


def _add_reads(
    reads: list[Read], extents: Sequence[Extent], ranges: Sequence[Range], views: Sequence[Bytes], leaf: str
) -> None:
    origin = 0
    for key, offset, length, crcs in extents:
        for start, stop, spans in ranges:
            low, high = max(start - origin, 0), min(stop - origin, length)
            if low < high:
                inside = (
                    spans if len(extents) == 1 else clip(spans, origin + low - start, origin + high - start)
                )
                blocks = crcs and crcs[low // BLOCK * 4 : -(-high // BLOCK) * 4]
                reads.append(Read(key, offset + low, high - low, blocks, _copies(inside, views), leaf))
        origin += length
