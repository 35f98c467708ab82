"""Reads chunks that are Blosc frames of byte planes. Only the blocks that are wanted are fetched."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt.format import limits
from jaxckpt.format.chunks import BLOCK
from jaxckpt.format.compression import Frame
from jaxckpt.plan.boxes import Box, Shape
from jaxckpt.plan.reads import plan_reads
from jaxckpt.sources.locations import Extent, Fault, reporting_damage
from jaxckpt.storage.base import Bytes, Copy, Pending, Queue, Store
from jaxckpt.storage.python_queue import scatter

_NOTHING = np.empty(0, np.uint8)


class FrameFill(NamedTuple):
    """What one `fill` wants of one frame. Its ranges and copies count decoded bytes."""

    leaf: str
    extent: Extent
    nbytes: int
    ranges: Sequence[tuple[int, int]]
    copies: Sequence[Copy]

    @property
    def wanted(self) -> int:
        return sum([stop - start for start, stop in self.ranges])


def frame_fills(
    leaf: str,
    chunk_shape: Shape,
    itemsize: int,
    extents: Callable[[Shape], Sequence[Extent]],
    boxes: tuple[Box, ...],
    views: Sequence[Bytes],
) -> Iterator[FrameFill]:
    nbytes = math.prod(chunk_shape) * itemsize
    for cell, ranges in plan_reads(chunk_shape, itemsize, boxes, 1, limits.CHUNK_BYTES):
        copies = []
        for start, _, spans in ranges:
            for span in spans:
                view = views[span.box][span.slices]
                flat = view.flags.c_contiguous and view.size == span.reach()
                strides = () if flat else span.strides[:-1]
                copies.append(Copy(view.reshape(-1) if flat else view, start + span.offset, strides))
        yield FrameFill(leaf, extents(cell)[0], nbytes, [each[:2] for each in ranges], copies)


class FrameReader:
    """Any number of threads may call `read`. Each call holds at most `cost` bytes."""

    def __init__(self, store: Store, queue: Queue, request_size: int, depth: int) -> None:
        self._store, self._queue, self._request_size, self._depth = store, queue, request_size, depth
        self._headers: dict[tuple[str, int], Frame] = {}  # of frames that later fills may want more of

    def cost(self, jobs: Sequence[FrameFill]) -> int:
        """Their requests, and one block as it is stored, as planes and whole."""
        most = self._depth * self._request_size
        requests = sum([min(job.extent.length, job.wanted + 3 * BLOCK, most) for job in jobs])
        return requests + 3 * min(max([job.nbytes for job in jobs]), BLOCK)

    def read(self, jobs: Sequence[FrameFill]) -> None:
        """Frames that take one request are all fetched at once, so the queue can merge neighbours."""
        small = {
            n: job.extent.request(0, self._request_size, job.leaf)
            for n, job in enumerate(jobs)
            if job.extent.length <= (self._request_size if job.wanted == job.nbytes else BLOCK)
        }
        self._queue.read([read for read, _ in small.values()]).result()
        for n, job in enumerate(jobs):
            stored = _Stored(self._queue, job, self._request_size, self._depth)
            if n in small:
                stored.hold(small.pop(n)[1])
            with reporting_damage(self._store, job.leaf):
                try:
                    self._decode(job, stored)
                except ValueError as error:
                    raise Fault(job.extent.key, f"has a chunk that does not decompress ({error})") from None

    def _decode(self, job: FrameFill, stored: _Stored) -> None:
        whole, length = job.wanted == job.nbytes, job.extent.length
        if not (frame := self._headers.get(job.extent[:2])):
            stored.want([(0, length if whole else 1)])
            frame = Frame.read(stored.take(0, min(length, BLOCK)), job.nbytes, length)
            if not whole and length > BLOCK:
                self._headers[job.extent[:2]] = frame
        size, starts, scratch = frame.block_size, frame.starts, None
        numbers = _touched(job.ranges, size)
        stored.want([(starts[number], starts[number + 1]) for number in numbers])
        for number in numbers:
            start, stop = number * size, min((number + 1) * size, job.nbytes)
            home = next((copy for copy in job.copies if _holds(copy, start, stop)), None)
            if home:
                block = home.destination[start - home.offset : stop - home.offset]
            else:
                scratch = np.empty(size, np.uint8) if scratch is None else scratch
                block = scratch[: stop - start]
            frame.decode(stored.take(starts[number], starts[number + 1]), block)
            for copy in job.copies:
                if copy is not home:
                    scatter(block, copy.destination, copy.offset - start, copy.strides)


class _Stored:
    """A frame's bytes, taken in ascending order. Whole checksummed blocks are requested ahead, each once."""

    def __init__(self, queue: Queue, job: FrameFill, request_size: int, depth: int) -> None:
        self._queue, self._job, self._request_size, self._depth = queue, job, request_size, depth
        self._at, self._held = 0, _NOTHING
        self._wanted_until = 0
        self._runs: deque[list[int]] = deque()  # not yet requested
        self._arriving: deque[tuple[int, Bytes, Pending[None]]] = deque()

    def hold(self, all_of_it: Bytes) -> None:
        self._held, self._wanted_until = all_of_it, len(all_of_it)

    def want(self, spans: Sequence[tuple[int, int]]) -> None:
        runs = self._runs
        for at in [n * BLOCK for n in _touched(spans, BLOCK) if n * BLOCK >= self._wanted_until]:
            if runs and runs[-1][1] == at and at - runs[-1][0] < self._request_size:
                runs[-1][1] += BLOCK
            else:
                runs.append([at, at + BLOCK])
            self._wanted_until = at + BLOCK

    def take(self, start: int, stop: int) -> Bytes:
        while self._at + len(self._held) <= start:
            self._advance()
        if stop <= self._at + len(self._held):
            return self._held[start - self._at : stop - self._at]
        joined = np.empty(stop - start, np.uint8)
        while True:
            scatter(self._held, joined, start - self._at, ())
            if stop <= self._at + len(self._held):
                return joined
            self._advance()

    def _advance(self) -> None:
        self._held = _NOTHING
        while self._runs and len(self._arriving) < self._depth:
            start, stop = self._runs.popleft()
            read, buffer = self._job.extent.request(start, stop, self._job.leaf)
            self._arriving.append((start, buffer, self._queue.read([read])))
        self._at, self._held, pending = self._arriving.popleft()
        pending.result()


def _touched(ranges: Sequence[tuple[int, int]], size: int) -> list[int]:
    """The blocks of this size that the ranges lie in."""
    return sorted({*itertools.chain(*[range(start // size, -(-stop // size)) for start, stop in ranges])})


def _holds(copy: Copy, start: int, stop: int) -> bool:
    """Whether the copy takes all of these bytes, and keeps them together."""
    return not copy.strides and copy.offset <= start and stop <= copy.offset + len(copy.destination)
