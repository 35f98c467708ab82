"""Reads boxes of arrays that are stored as grids of C-order chunks, raw or compressed."""

from __future__ import annotations

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import zstandard

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.chunks import BLOCK
from jaxckpt.format.compression import Codec
from jaxckpt.format.nodes import Node
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Box, Shape, box_shape, cell_box, cells, slabs, volume, within
from jaxckpt.plan.reads import Range, clip, in_bytes, plan_reads
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.streaming import Budget, batched
from jaxckpt.runtime.workers import REQUESTS, Workers
from jaxckpt.sources import decoding
from jaxckpt.sources.base import All, Fill, Later, Source
from jaxckpt.sources.decoding import ReadAhead, Region, Stream
from jaxckpt.sources.frames import FrameFill, FrameReader, frame_fills
from jaxckpt.sources.locations import Extent, InMemory, Location, WholeFile, reporting_damage
from jaxckpt.storage.base import Bytes, Copy, Pending, Queue, Read, Store

_LONGEST_READ = 8 * BLOCK
_SMALL = 2**18  # such a chunk is read whole, however little of it is wanted
_DECODER_BYTES = 3 * 2**20  # zstd's window at the usual levels, and one decoded slab
_BOOKKEEPING = 2**12  # what a chunk costs beyond its bytes


class StoredArray(NamedTuple):
    shape: Shape
    itemsize: int
    chunk_shape: Shape
    codec: Codec | None
    # From a chunk's cell to where its bytes are. Only a raw chunk with no checksums may have several extents.
    extents: Callable[[Shape], Sequence[Extent]]
    checksummed: bool = False


class Scanned(NamedTuple):
    """What the headers of a safetensors or Flax file say. Each array is one raw chunk.

    The extents have been compared with the file's size.
    """

    root: Node
    arrays: Sequence[ArrayInfo]
    extents: Sequence[Sequence[Extent]]  # each array's bytes, back to back
    metadata: Mapping[str, str] = {}

    def source(self, format: str, store: Store, options: Options) -> Source:
        return Source(
            format=format,
            store=store,
            url=store.url,
            root=self.root,
            records=self.arrays,
            start_reader=lambda: ChunkReader(
                store, options, lambda i: raw_array(self.arrays[i], self.extents[i])
            ),
            metadata=self.metadata or None,
        )


def raw_array(info: ArrayInfo, extents: Sequence[Extent]) -> StoredArray:
    chunk = tuple([max(n, 1) for n in info.shape])
    return StoredArray(info.shape, info.dtype.itemsize, chunk, None, lambda cell: extents)


class ChunkFill(NamedTuple):
    """What one `fill` wants of one chunk. Its boxes count bytes on their last axis."""

    array: int
    leaf: str
    cell: Shape
    chunk: Box
    nbytes: int
    codec: str | None
    location: Location | None
    regions: Sequence[Region]


class _Queued(NamedTuple):
    """A job on a large chunk."""

    job: ChunkFill
    stop: int  # the end of what it needs, in the decoded chunk
    done: Future[None]


class ChunkReader:
    """A `Reader` for arrays whose chunks `stored` can locate.

    Raw bytes go from the store's queue straight to where they are wanted. Small compressed chunks are fetched
    in batches. Of our own large ones, only the wanted blocks are read. Any other large one is a stream, which
    later slabs continue, so that no byte is decoded twice.
    """

    def __init__(
        self, store: Store, options: Options, stored: Callable[[int], StoredArray], queue: Queue | None = None
    ) -> None:
        self._store, self._stored, self._window = store, stored, store.window
        self._longest = _whole_blocks(min(_LONGEST_READ, self._window // 4))
        near = store.cheap_requests
        self._request_size = _whole_blocks(min(2 * BLOCK if near else _LONGEST_READ, self._window // 32))
        self._deepest = 2 if near else self._window // 2 // self._request_size
        threads = min(usable_cores() + 2, REQUESTS) if near else max(self._deepest, REQUESTS)
        self._thread_count = options.threads or threads
        self._workers = Workers(self._thread_count)
        self._memory = Budget()  # three quarters of the window; the rest is for paused streams
        self._queued: dict[tuple[int, Shape], deque[_Queued]] = {}
        self._paused: dict[tuple[int, Shape], tuple[Stream, int]] = {}
        self._paused_bytes = 0
        self._lock = threading.Lock()
        self._closed = False
        self._queue = queue or store.queue()
        self._frames = FrameReader(store, self._queue, self._request_size, 2 if near else 4)

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        reads: list[Read] = []
        jobs: list[ChunkFill] = []
        frames: list[FrameFill] = []
        for fill in fills:
            self._plan(fill, reads, jobs, frames)
        pending = [self._queue.read(reads)] if reads else []
        for batch, _ in batched(frames, lambda job: job.nbytes + _BOOKKEEPING, self._request_size):
            pending.append(self._workers.submit(self._run_frames, batch))
        return All(pending + self._start(jobs) if jobs else pending)

    def close(self) -> None:
        self._closed = True
        self._queue.close()  # first, since workers may be waiting for it
        self._workers.close()
        for each in itertools.chain(*self._queued.values()):
            each.done.cancel()
        self._queued.clear()
        self._paused.clear()

    def _plan(self, fill: Fill, reads: list[Read], jobs: list[ChunkFill], frames: list[FrameFill]) -> None:
        stored = self._stored(fill.array)
        if stored.codec == "zstd":
            jobs += chunk_fills(
                fill, stored.chunk_shape, stored.itemsize, "zstd", lambda c: stored.extents(c)[0]
            )
            return
        boxes = tuple([box for box, _ in fill.boxes])
        views = [as_bytes(destination) for _, destination in fill.boxes]
        if stored.codec:
            frames += frame_fills(
                fill.leaf, stored.chunk_shape, stored.itemsize, stored.extents, boxes, views
            )
            return
        align = BLOCK if stored.checksummed else 1
        for cell, ranges in plan_reads(stored.chunk_shape, stored.itemsize, boxes, align, self._longest):
            _add_reads(reads, stored.extents(cell), ranges, views, fill.leaf)

    def _locate(self, jobs: Sequence[ChunkFill], small: bool) -> Sequence[Extent | InMemory | None]:
        """Where exactly each chunk's bytes are, or None for zeros. It runs on a worker, and may read."""
        return [job.location for job in jobs if not isinstance(job.location, WholeFile)]

    def _fetch(self, wanted: Sequence[tuple[Any, str, int]]) -> list[Any]:
        """The location of each (location, leaf, decoded size), with extents of a plausible length read."""
        found, reads = [], []
        for location, leaf, nbytes in wanted:
            if isinstance(location, Extent) and location.length <= longest_stored(nbytes):
                read, buffer = location.request(0, location.length, leaf)
                reads.append(read)
                location = InMemory(location.key, buffer.data)
            found.append(location)
        if reads:
            self._queue.read(reads).result()
        return found

    def _start(self, jobs: Sequence[ChunkFill]) -> list[Pending[None]]:
        pending: list[Pending[None]] = []
        small, raw, begun, workers = [], [], [], self._workers
        with self._lock:
            for job in jobs:
                needed = job.chunk if job.nbytes <= _SMALL else decoding.band(job.chunk, job.regions)
                if job.codec is None and job.nbytes > _SMALL:
                    raw.append(job)
                elif needed == job.chunk and job.nbytes <= self._request_size:
                    small.append(job)
                else:
                    if (key := (job.array, job.cell)) not in self._queued:
                        self._queued[key] = deque()
                        begun.append(key)
                    each = _Queued(job, decoding.position(needed, job.chunk) + volume(needed), Future())
                    self._queued[key].append(each)
                    pending.append(each.done)
        pending += [_started(workers.submit(self._start_raw, job)) for job in raw]
        for key in begun:
            workers.submit(self._run_stream, key)
        return pending + [workers.submit(self._run_batch, *b) for b in _batches(small, self._request_size)]

    def _start_raw(self, job: ChunkFill) -> Pending[None]:
        """A large raw chunk that has to be located first."""
        [location] = self._locate([job], False)
        if not isinstance(location, Extent):
            self._decode(job, self._open(job, location, zstandard.ZstdDecompressor()))
            return All(())
        with reporting_damage(self._store, job.leaf):
            decoding.check_length(location.key, location.length, None, job.nbytes)
        parts = decoding.overlaps(job.chunk, job.regions)
        boxes = tuple([tuple([(s.start, s.stop) for s in within(part, job.chunk)]) for part, _ in parts])
        reads: list[Read] = []
        for _, ranges in plan_reads(box_shape(job.chunk), 1, boxes, 1, self._longest):
            _add_reads(reads, [location], ranges, [view for _, view in parts], job.leaf)
        return self._queue.read(reads)

    def _run_frames(self, jobs: Sequence[FrameFill]) -> None:
        cost = self._frames.cost(jobs)
        self._memory.take(cost, self._window * 3 // 4)
        try:
            self._frames.read(jobs)
        finally:
            self._memory.give(cost)

    def _run_batch(self, jobs: Sequence[ChunkFill], nbytes: int) -> None:
        cost = nbytes + min(nbytes, _DECODER_BYTES)
        self._memory.take(cost, self._window * 3 // 4)
        try:
            located = zip(self._locate(jobs, True), jobs)
            zstd = zstandard.ZstdDecompressor()
            for job, location in zip(jobs, self._fetch([(at, job.leaf, job.nbytes) for at, job in located])):
                self._decode(job, self._open(job, location, zstd))
        finally:
            self._memory.give(cost)

    def _run_stream(self, key: tuple[int, Shape]) -> None:
        """Run the jobs on one large chunk in order, and then keep its stream paused for later jobs."""
        with self._lock:
            queued = self._queued[key]
            stream, held = self._paused.pop(key, (None, 0))
            self._paused_bytes -= held
        whole = 2 * queued[0].job.nbytes if queued[0].job.codec == "blosc" else 0
        holder = object()
        self._memory.take(self._request_size + _DECODER_BYTES + whole, self._window * 3 // 4, holder)
        depth = 1
        try:
            while True:
                with self._lock:
                    if not queued:
                        del self._queued[key]
                        return self._pause(key, stream)
                    job, _, done = queued[0]
                    horizon = max([each.stop for each in queued])
                    share = -(-self._deepest // min(len(self._queued), self._thread_count))
                # Use spare memory for more requests in flight, shared among the chunks being read.
                while depth < min(max(share, 2), job.nbytes // self._request_size + 1) and (
                    self._memory.try_take(self._request_size, self._window * 5 // 8, holder)
                ):
                    depth += 1
                try:
                    stream = self._continue(job, stream, horizon, depth)
                    done.set_result(None)
                except BaseException as error:
                    stream = None
                    done.set_exception(error)
                with self._lock:
                    queued.popleft()
        finally:
            self._memory.give(holder=holder)

    def _continue(self, job: ChunkFill, stream: Stream | None, horizon: int, depth: int) -> Stream | None:
        start = decoding.position(decoding.band(job.chunk, job.regions), job.chunk)
        if stream is None or stream.at > start:
            stream = self._open(job, self._locate([job], False)[0], zstandard.ZstdDecompressor(), depth)
        source = stream.source if stream else None
        if isinstance(source, ReadAhead):
            source.goal, source.depth = source.length * horizon // job.nbytes, depth
        self._decode(job, stream)
        if isinstance(source, ReadAhead) and stream and stream.at >= horizon:
            source.settle()
        return stream if stream and stream.at < job.nbytes else None

    def _pause(self, key: tuple[int, Shape], stream: Stream | None) -> None:
        if stream is not None:
            held = stream.held
            self._paused[key] = stream, held
            self._paused_bytes += held
            while len(self._paused) > 1 and self._paused_bytes > self._window // 4:
                self._paused_bytes -= self._paused.pop(next(iter(self._paused)))[1]

    def _open(
        self,
        job: ChunkFill,
        location: Extent | InMemory | None,
        zstd: zstandard.ZstdDecompressor,
        depth: int = 1,
    ) -> Stream | None:
        if location is None:
            return None
        source: ReadAhead | InMemory
        if isinstance(location, Extent):
            source = ReadAhead(self._queue, location, job.leaf, self._request_size, depth)
        else:
            source = location
        with reporting_damage(self._store, job.leaf):
            return Stream(source, job.codec, job.nbytes, zstd)

    def _decode(self, job: ChunkFill, stream: Stream | None) -> None:
        if stream is None:
            for _, view in decoding.overlaps(job.chunk, job.regions):
                view[...] = 0
            return
        few = job.nbytes <= _SMALL
        with reporting_damage(self._store, job.leaf):
            for slab in [job.chunk] if few else slabs(decoding.band(job.chunk, job.regions), BLOCK):
                if self._closed:
                    raise CancelledError
                decoding.scatter(stream, slab, job.chunk, job.regions)


def chunk_fills(
    fill: Fill, chunk_shape: Shape, itemsize: int, codec: str | None, find: Callable[[Shape], Location | None]
) -> list[ChunkFill]:
    """A job for each chunk that the fill touches. `find` does no I/O."""
    touched: dict[Shape, list[Region]] = {}
    for box, memory in fill.boxes:
        region = in_bytes(box, itemsize), as_bytes(memory)
        for cell in cells(box, chunk_shape):
            touched.setdefault(cell, []).append(region)
    array, leaf, nbytes = fill.array, fill.leaf, math.prod(chunk_shape) * itemsize
    return [
        ChunkFill(
            array, leaf, cell, in_bytes(cell_box(cell, chunk_shape), itemsize), nbytes, codec, find(cell), to
        )
        for cell, to in touched.items()
    ]


def best_read_whole(codec: str | None, chunk_bytes: int, window: int) -> bool:
    """Whether a caller should ask for a chunk at once. A larger one streams, if it is asked for in order."""
    return codec == "blosc" or (codec is not None and chunk_bytes <= min(window // 4, 2**25))


def longest_stored(nbytes: int) -> int:
    """An upper bound on the size of `nbytes` after any codec."""
    return nbytes + nbytes // 16 + _BOOKKEEPING


def as_bytes(array: npt.NDArray[Any]) -> Bytes:
    """A view whose last axis counts bytes."""
    return (array if array.ndim else array.reshape(1)).view(np.uint8)


def _started(start: Future[Pending[None]]) -> Pending[None]:
    """Work that a worker starts, and does not wait for."""
    return Later(lambda: start.result().result())


def _whole_blocks(nbytes: int) -> int:
    return max(nbytes // BLOCK, 1) * BLOCK


def _batches(jobs: Sequence[ChunkFill], most: int) -> Iterator[tuple[list[ChunkFill], int]]:
    """Small chunks in groups, with their cost. Neighbours in a file go together, so the queue merges them."""
    files: dict[str, list[ChunkFill]] = {}
    for job in jobs:
        files.setdefault(job.location.key if isinstance(job.location, WholeFile) else "", []).append(job)
    files.get("", []).sort(key=lambda job: job.location[:2] if isinstance(job.location, Extent) else ("", 0))
    for group in files.values():
        yield from batched(group, lambda job: job.nbytes + _BOOKKEEPING, most)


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
                copies = [Copy(views[box][slices], at, strides[:-1]) for box, slices, at, strides in inside]
                blocks = crcs and crcs[low // BLOCK * 4 : -(-high // BLOCK) * 4]
                reads.append(Read(key, offset + low, high - low, blocks, copies, leaf))
        origin += length
