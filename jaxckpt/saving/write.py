"""Streams chunks to storage, so that their transfer, compression and writing overlap."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format import compression
from jaxckpt.format.chunks import OWN_FILE, table_of
from jaxckpt.format.dtypes import FLOATS, NonFinite, dtype_name
from jaxckpt.loading.read import Values
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape
from jaxckpt.plan.writes import File, Grid
from jaxckpt.reporting.events import Operation, waiting
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.streaming import UNCOPIED_SHARE, batched, stream
from jaxckpt.runtime.workers import Workers
from jaxckpt.saving import pending
from jaxckpt.saving.staging import Staging, transfer_threads
from jaxckpt.storage.base import Bytes, Pending, Queue, Search, Write

_LARGEST_BATCH = 2**24
_TASK_BYTES = 2**22  # of a pack, for one thread to encode
_Fetched = tuple[Callable[[], Values], Grid]  # a chunk's values to come
_Submitted = tuple[
    list[tuple[list[int], bytearray]], Pending[list[bytes]]
]  # `Written`, with its CRCs to come
# A chunk's bytes to store, what the engine is to search them for, and whether that was found already.
_Encoded = tuple[Bytes | bytes, NonFinite | None, bool]


class Written(NamedTuple):
    lengths: list[int]  # of each chunk, as stored
    nonfinite: bytearray  # for each chunk, whether it holds a NaN or an infinity
    crcs: bytes


class Writer:
    """Keeps the chunks that are on their way within `window` bytes, over all of this process's saves."""

    def __init__(
        self,
        staging: Staging,
        queue: Queue,
        window: int,
        options: Options,
        operation: Operation,
        written: dict[str, Written] | None = None,  # each file is added to this once it is durable
        codec: compression.Codec = "blosc",  # if `options` asks for compression
    ) -> None:
        self._staging, self._queue, self._window, self._operation = staging, queue, window, operation
        self._compressed, self._codec = options.compression is not None, codec
        # With many more compressors than cores, the one that has the GIL is often not running, and the rest
        # wait. One more covers the waits for a device.
        threads = usable_cores() + 1 if self._compressed else transfer_threads(options)
        self._workers = Workers(options.threads or threads)
        self.written = {} if written is None else written

    def write(self, files: Mapping[str, File], started: Callable[[], object] = lambda: None) -> None:
        """`started` is called once the last file is under way, to start small writes beside it."""

        def batches() -> Iterator[tuple[list[tuple[str, File]], int]]:
            yield from batched(files.items(), self._cost, min(self._window // 4, _LARGEST_BATCH))
            started()

        for finish in stream(batches(), self._start, self._window, pending.shared.windows, self):
            finish()

    def close(self) -> None:
        try:
            self._workers.close()
        finally:
            pending.shared.windows.give(holder=self)

    def _copies(self, index: int) -> int:
        padded = not self._staging.grids[index].is_in_place
        return self._staging.copies(index) + padded + self._compressed

    def _cost(self, keyed: tuple[str, File]) -> int:
        total = 0
        for index, count in keyed[1].counts.items():
            nbytes = count * self._staging.grids[index].chunk_bytes
            total += nbytes * self._copies(index) or nbytes // UNCOPIED_SHARE
        return total

    def _start(self, batch: list[tuple[str, File]]) -> Callable[[], None]:
        self._operation.advance()
        staging, grids = self._staging, self._staging.grids
        at_hand, jobs, tasks = [], [], []
        for key, file in batch:
            arrays = file.counts
            slow, stable = any(map(self._copies, arrays)), all(map(staging.stable, arrays))
            fetched = [(staging.fetch(index, chunk), grids[index]) for index, chunk in file.chunks]
            if slow:
                *runs, last = [run for run, _ in batched(fetched, lambda f: f[1].chunk_bytes, _TASK_BYTES)]
                earlier = [self._workers.submit(self._encode, run) for run in runs]
                tasks.append((key, self._workers.submit(self._encode_and_submit, key, earlier, last, stable)))
            else:
                at_hand.append(key)
                jobs.append(_job(key, self._encode(fetched), stable))
        return functools.partial(self._finish, batch, at_hand, self._submit(jobs) if jobs else None, tasks)

    def _encode(self, chunks: list[_Fetched]) -> list[_Encoded]:
        parts: list[_Encoded] = []
        with waiting("the devices", self._operation):
            for value, grid in chunks:
                values = value()
                raw = raw_bytes(values, grid.chunk_shape)
                if not self._compressed:
                    parts.append((raw, FLOATS.get(dtype_name(values.dtype) or ""), False))
                elif self._codec == "blosc":
                    frame, nonfinite = compression.compress(raw, values.dtype)
                    parts.append((frame, None, nonfinite))
                else:  # for Orbax's format, which does not record what is finite
                    parts.append((compression.plain_zstd(raw.data), None, False))
        return parts

    def _encode_and_submit(
        self, key: str, earlier: list[Future[list[_Encoded]]], last: list[_Fetched], stable: bool
    ) -> _Submitted:
        parts = self._encode(last)
        # Workers take tasks in order, so the earlier ones have begun.
        parts[:0] = [part for run in earlier for part in run.result()]
        return self._submit([_job(key, parts, stable or self._compressed)])

    def _submit(self, jobs: Sequence[Write]) -> _Submitted:
        files = [([len(part) for part in job.parts], job.search.found) for job in jobs if job.search]
        return files, self._queue.write(jobs)

    def _finish(
        self,
        batch: list[tuple[str, File]],
        at_hand: list[str],
        submitted: _Submitted | None,
        tasks: list[tuple[str, Future[_Submitted]]],
    ) -> None:
        started = [(at_hand, submitted)] if submitted else []
        for keys, (files, writes) in started + [([key], task.result()) for key, task in tasks]:
            for key, described, crcs in zip(keys, files, writes.result(), strict=True):
                self.written[key] = Written(*described, crcs)
        for _, file in batch:
            self._staging.written(file)
        grids = self._staging.grids
        self._operation.advance(sum([grids[i].chunk_bytes for _, file in batch for i, _ in file.chunks]))


def largest_first(files: Mapping[str, File], grids: Sequence[Grid]) -> dict[str, File]:
    """A file goes over one connection, so a large one at the end would leave the others idle."""

    def size(keyed: tuple[str, File]) -> int:
        return sum([grids[index].chunk_bytes * count for index, count in keyed[1].counts.items()])

    return dict(sorted(files.items(), key=size, reverse=True))


def _job(key: str, chunks: Sequence[_Encoded], stable: bool) -> Write:
    parts, patterns, found = zip(*chunks)
    return Write(key, parts, stable, Search(patterns, bytearray(found)))


def raw_bytes(value: Values, chunk_shape: Shape) -> Bytes:
    """Little-endian C-order bytes, padded to a whole chunk. It copies only if `value` is not those."""
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
    if value.shape != chunk_shape:
        padded = np.zeros(chunk_shape, dtype)
        padded[tuple(map(slice, value.shape))] = value
        value = padded
    elif not (value.flags.c_contiguous and value.dtype.isnative):
        value = np.ascontiguousarray(value, dtype)
    return value.reshape(-1).view(np.uint8)


def report(files: Mapping[str, File], written: Mapping[str, Written]) -> dict[str, Any]:
    """This process's packs, rows of the chunk table and arrays that are not finite, for process 0.

    `files` are in the plan's order.
    """
    nonfinite: set[int] = set()
    packs: list[int] = []
    places, rows = [], []
    for key, file in files.items():
        number, offset = len(packs) + 1 if file.packed else OWN_FILE, 0
        for (index, chunk), length in zip(file.chunks, written[key].lengths):
            places.append((index, chunk.number))
            rows.append((number, offset, length))
            offset += length
        if file.packed:
            packs.append(offset)
        nonfinite.update(index for index, _ in itertools.compress(file.chunks, written[key].nonfinite))
    table = table_of(rows, b"".join([written[key].crcs for key in files]))
    return {
        "packs": packs,
        "places": np.array(places, "<u4").tobytes(),
        "table": table.encode(),
        "nonfinite": sorted(nonfinite),
    }
