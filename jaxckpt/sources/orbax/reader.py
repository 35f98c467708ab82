"""Fills boxes of Orbax arrays on threads, decoding each chunk once."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import numpy as np
import zstandard

from jaxckpt import memory
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Box, Shape, cell_box, cells, grid_shape, intersect, slabs, volume, whole
from jaxckpt.sources.base import All, Fill
from jaxckpt.sources.orbax import decoding
from jaxckpt.sources.orbax.decoding import STREAMED, Stream, Target
from jaxckpt.sources.orbax.stored import Fault, Stored, blaming
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.storage.base import Pending, Store, is_local
from jaxckpt.workers import REQUESTS, Workers, usable_cores

_CODEC_WINDOW = 2**21  # what zstd keeps for a stream at Orbax's levels
_GAP = 2**14  # values this close in a file share a request


class _Job(NamedTuple):
    """One chunk. With no targets it is only decoded."""

    array: ZarrArray
    leaf: str
    cell: Shape
    stored: Stored | None
    targets: Sequence[Target] | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.array.chunk) * self.array.dtype.itemsize


class _Paused(NamedTuple):
    """A stream left part of the way through a chunk."""

    box: Box
    stream: Stream


class OrbaxReader:
    def __init__(self, store: Store, arrays: Sequence[ZarrArray], options: Options) -> None:
        self._store, self._arrays = store, arrays
        remote = not is_local(store)
        # Half of the window is for the threads, and half for paused streams.
        half = memory.window(options) // 2
        threads = options.threads or (REQUESTS if remote else min(max(usable_cores(), 4), REQUESTS))
        threads = max(min(threads, half // (2 * _CODEC_WINDOW)), 1)
        self._piece = max(min((half // threads - _CODEC_WINDOW) // 2, 2**23 if remote else 2**20), 2**16)
        self._most_paused = max(half // (self._piece + _CODEC_WINDOW), 1)
        self._threads, self._share = threads, half // threads
        # A large array is asked for in slabs. Each goes on where the last one stopped in the same chunk,
        # for otherwise it would decode all that came before it again.
        self._latest: dict[tuple[int, Shape], Future[None]] = {}
        self._paused: dict[tuple[int, Shape], _Paused] = {}
        # Kept for their buffers, which are slow to touch anew.
        self._idle: list[zstandard.ZstdDecompressor] = []
        self._lock, self._oversize = threading.Lock(), threading.Lock()
        self._closed = False
        self._workers = Workers(threads)

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        jobs = []
        for fill in fills:
            array = self._arrays[fill.array]
            # NumPy holds the GIL while it copies ml_dtypes' types, but not for plain bytes.
            plain = np.dtype(f"u{array.dtype.itemsize}" if array.dtype.itemsize <= 8 else "V16")
            touched: dict[Shape, list[Target]] = {}
            for box, destination in fill.boxes:
                target = (box, destination.view(plain))
                for cell in cells(box, array.chunk):
                    touched.setdefault(cell, []).append(target)
            jobs += [_Job(array, fill.leaf, cell, array.find(cell), to) for cell, to in touched.items()]
        return self._start(jobs)

    def check(self, array: int, leaf: str) -> Pending[None]:
        """Start decoding every chunk of an array, keeping nothing."""
        found = self._arrays[array]
        return self._start(
            [_Job(found, leaf, c, found.find(c), None) for c in cells(whole(found.shape), found.chunk)]
        )

    def close(self) -> None:
        self._closed = True
        self._workers.close()
        self._paused.clear()
        self._idle.clear()

    def _start(self, jobs: Sequence[_Job]) -> All:
        futures = []
        for job in jobs:
            if job.nbytes > self._piece:
                with self._lock:
                    key = (id(job.array), job.cell)
                    self._latest[key] = self._workers.submit(self._run_after, self._latest.get(key), job)
                    futures.append(self._latest[key])
        small = [job for job in jobs if job.nbytes <= self._piece]
        return All(futures + [self._workers.submit(self._run_all, b) for b in _batches(small, self._piece)])

    def _run_after(self, earlier: Future[None] | None, job: _Job) -> None:
        if earlier is not None:
            earlier.exception()  # workers take jobs in order, so it has begun
        held_whole = job.array.codec == "blosc" and 2 * job.nbytes > self._share
        with self._oversize if held_whole else contextlib.nullcontext():
            self._run(job)

    def _run_all(self, batch: Sequence[_Job]) -> None:
        first, last = _span(batch[0]), _span(batch[-1])
        data = b""
        if first and last:
            data = self._store.read(first[0], first[1], last[2]) or b""
        for job in batch:
            # What a short read lacks is asked for again, and so reported with its own leaf.
            if first and (span := _span(job)) and span[2] - first[1] <= len(data):
                job = job._replace(stored=Stored(span[0], data=data[span[1] - first[1] : span[2] - first[1]]))
            self._run(job)

    def _run(self, job: _Job) -> None:
        array = job.array
        chunk = cell_box(job.cell, array.chunk)
        with blaming(self._store, job.leaf):
            stored, small = job.stored, job.nbytes < self._piece
            # A file's size is dear on a bucket, and a compressed stream tells its own end.
            if stored and (
                small or not array.complete or array.inner is not None or array.codec not in STREAMED
            ):
                stored = stored.located(self._store, self._piece if small else 0)
            if stored is None or array.inner is None:
                return self._decode(job, chunk, stored)
            grid = grid_shape(array.chunk, array.inner)
            index = decoding.inner_chunk_index(self._store, stored, grid)
            for cell in cells(intersect(chunk, whole(array.shape)) or (), array.inner):
                entry = index[tuple([i % n for i, n in zip(cell, grid)])]
                self._decode(job, cell_box(cell, array.inner), decoding.inner_chunk(stored, entry))

    def _decode(self, job: _Job, chunk: Box, stored: Stored | None) -> None:
        array, itemsize = job.array, job.array.dtype.itemsize
        targets = [target for target in job.targets or () if intersect(target[0], chunk) is not None]
        if not targets and job.targets is not None:
            return
        if stored is None:
            if array.complete:
                raise Fault(array.chunk_key(job.cell), "is missing")
            for box, destination in targets:
                zeros = decoding.view_of(destination, box, intersect(box, chunk) or ())
                zeros[...] = np.zeros((), zeros.dtype)
            return

        nbytes = volume(chunk) * itemsize
        needed = decoding.band(chunk, targets) if targets else chunk
        key = (id(array), job.cell)
        with self._lock:
            paused = self._paused.pop(key, None)
        start = decoding.position(needed, chunk) * itemsize
        if paused and paused.box == chunk and paused.stream.at <= start:
            stream = paused.stream
        else:
            with self._lock:
                zstd = self._idle.pop() if self._idle else zstandard.ZstdDecompressor()
            stream = Stream(self._store, stored, array.codec, nbytes, self._piece, zstd)
        if not targets:
            scratch = np.empty(min(nbytes, self._piece), np.uint8)
            while stream.at < nbytes:
                self._stop_if_closed()
                stream.read_into(scratch[: nbytes - stream.at])
        else:
            for piece in slabs(needed, self._piece // itemsize) if nbytes > self._piece else [needed]:
                self._stop_if_closed()
                decoding.scatter(stream, piece, chunk, targets)
        if self._piece < nbytes and stream.at < nbytes and array.codec in STREAMED:
            with self._lock:
                self._paused[key] = _Paused(chunk, stream)
                if len(self._paused) > self._most_paused:
                    del self._paused[next(iter(self._paused))]
        elif len(self._idle) < self._threads:
            self._idle.append(stream.zstd)

    def _stop_if_closed(self) -> None:
        if self._closed:
            raise CancelledError


def _span(job: _Job) -> tuple[str, int, int] | None:
    """The file, start and end of a chunk that is one stretch of a larger file, and of a plausible size."""
    if job.stored is None or job.stored.spans is None or len(job.stored.spans) != 1:
        return None
    offset, length = job.stored.spans[0]
    return (job.stored.key, offset, offset + length) if length <= 2 * job.nbytes + 2**10 else None


def _batches(jobs: Sequence[_Job], limit: int) -> Iterator[Sequence[_Job]]:
    """Groups of small chunks that need one request between them, or none."""
    spans, at_hand = [], []
    for job in jobs:
        if span := _span(job):
            spans.append((span, job))
        elif job.stored is None or job.stored.data is not None:
            at_hand.append(job)
        else:
            yield [job]
    for start in range(0, len(at_hand), 64):
        yield at_hand[start : start + 64]
    batch: list[_Job] = []
    file, begin, end = "", 0, 0
    for (key, start, stop), job in sorted(spans, key=lambda pair: pair[0]):
        if batch and (key != file or start - end > _GAP or stop - begin > limit):
            yield batch
            batch = []
        if not batch:
            file, begin = key, start
        batch.append(job)
        end = stop
    if batch:
        yield batch
