"""The queue of tensorstore and obstore: threads that checksum, scatter, and make one request each."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxckpt.format.chunks import BLOCK
from jaxckpt.format.dtypes import NonFinite, has_nonfinite
from jaxckpt.reporting import events
from jaxckpt.runtime.streaming import Budget
from jaxckpt.runtime.workers import Workers
from jaxckpt.storage.base import Bytes, Pending, Read, Store, Write, damaged
from jaxckpt.storage.driver import Driver

T = TypeVar("T")
_SMALLEST_SPLIT = 2 * BLOCK


def numpy_check_part(
    part: Bytes, pattern: NonFinite | None, copy: Bytes | None = None, /
) -> tuple[bytes, bool]:
    """The CRCs of `part` and whether any element matches. With `copy`, they are of the bytes put there."""
    if copy is not None:
        copy[:], part = part, copy
    return block_crcs(part), has_nonfinite(part, pattern)


try:  # google-crc32c holds the GIL, and one core cannot checksum all that a fast link carries
    from jaxckpt._native import block_crcs, check_part
except ImportError:
    from jaxckpt.format.chunks import block_crcs

    check_part = numpy_check_part  # type: ignore[assignment]


class Piece(NamedTuple):
    """Whole blocks of one read, as a range of its file."""

    start: int
    stop: int
    job: Read


class Request(NamedTuple):
    """A range of a file that covers some pieces."""

    key: str
    start: int
    stop: int
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return self.stop - self.start


class PythonQueue:
    """A `Queue` over any `Driver`, whose buffers stay within `window`. Its first job imports the library."""

    def __init__(self, store: Store, driver: Driver, window: int) -> None:
        self.moved = 0
        self._store = store
        self._driver = driver
        self._counting = threading.Lock()
        self._window = window
        self._held, self._turn = Budget(), threading.Lock()
        self._unbegun = 0  # bytes of the reads that no thread has taken
        self._closed = False
        self._workers = Workers(driver.threads)
        events.count_moved(self)

    def write(self, jobs: Sequence[Write]) -> Pending[list[bytes]]:
        crcs = [b""] * len(jobs)
        sizes = [sum(np.frombuffer(part, np.uint8).size for part in job.parts) for job in jobs]
        # Other memory is copied once, so that the checksums and every try of the request see the same bytes.
        direct = [len(job.parts) == 1 and (job.stable or type(job.parts[0]) is bytes) for job in jobs]
        held = [size * ((not each) + self._driver.copies(size)) for size, each in zip(sizes, direct)]

        def write_file(task: tuple[int, Write]) -> None:
            index, job = task
            parts = [np.frombuffer(part, np.uint8) for part in job.parts]
            patterns, found = job.search or ([None] * len(parts), bytearray(len(parts)))
            if direct[index]:
                data, checks = parts[0], [check_part(parts[0], patterns[0])]
            else:
                data, ends = np.empty(sizes[index], np.uint8), [0, *itertools.accumulate(map(len, parts))]
                copies = [data[start:stop] for start, stop in itertools.pairwise(ends)]
                checks = [*map(check_part, parts, patterns, copies)]
            crcs[index] = b"".join([each for each, _ in checks])
            for number, (_, nonfinite) in enumerate(checks):
                found[number] |= nonfinite
            self._driver.put(job.key, data)
            self._count(sizes[index])

        return self._start(write_file, list(zip(held, enumerate(jobs))), crcs)

    def read(self, jobs: Sequence[Read]) -> Pending[None]:
        # Under a tight limit, smaller requests keep several in flight.
        size = min(self._driver.request_size, self._window // 8)
        requests = plan_requests(jobs, size, self._driver.gap)
        with self._counting:
            self._unbegun += sum(each.size for each in requests)
        return self._start(self._fetch, [*map(_read_task, requests)], None)

    def close(self) -> None:
        self._closed = True
        self._driver.close()
        self._workers.close()

    def _start(self, function: Callable[[Any], None], tasks: list[tuple[int, Any]], value: T) -> Pending[T]:
        batch = _Batch(tasks, value)
        if self._closed:
            batch.fail(CancelledError())
        self._staff(batch, function, len(tasks))
        return batch

    def _staff(self, batch: _Batch[Any], function: Callable[[Any], None], tasks: int) -> None:
        for _ in range(min(tasks, self._driver.threads)):
            self._workers.submit(self._drain, batch, function).add_done_callback(batch.dropped)

    def _share(self, request: Request, batch: _Batch[Any]) -> Request:
        """Near the end of the reads, leave parts of a request to threads that would otherwise be idle."""
        with self._counting:
            size = max(self._unbegun // self._driver.threads, _SMALLEST_SPLIT)
            first, *rest = (
                split_request(request, size, self._driver.gap) if request.size > 1.5 * size else [request]
            )
            self._unbegun += sum(each.size for each in rest) - request.size
        if rest:
            batch.add([*map(_read_task, rest)])
            self._staff(batch, self._fetch, len(rest))
        return first

    def _drain(self, batch: _Batch[Any], function: Callable[[Any], None]) -> None:
        while task := batch.take():
            try:
                if isinstance(task[1], Request):
                    task = _read_task(self._share(task[1], batch))
                with self._holding(task[0]):
                    if self._closed:
                        raise CancelledError
                    if not batch.failed:
                        function(task[1])
            except BaseException as error:
                batch.fail(error)
            del task  # whoever waits may free the buffers as soon as the batch is done
            batch.finish()

    @contextlib.contextmanager
    def _holding(self, nbytes: int) -> Iterator[None]:
        """Admit requests in turn while their bytes fit the window, with room for a passing copy of one."""
        with self._turn:
            self._held.take(nbytes, self._window - nbytes)
        try:
            yield
        finally:
            self._held.give(nbytes)

    def _fetch(self, request: Request) -> None:
        key, start, stop, pieces = request
        reply = self._driver.get(key, start, stop)
        if reply is None:
            raise damaged(self._store, key, pieces[0].job.leaf, "is missing")
        if len(reply) == stop - start:
            data = np.frombuffer(reply, np.uint8)
            for piece in pieces:
                self._deliver(piece, data[piece.start - start : piece.stop - start])
            self._count(sum(piece.stop - piece.start for piece in pieces))
        else:
            size = self._store.size(key) or 0
            job = next((piece for piece in pieces if piece.stop > size), pieces[0]).job
            problem = f"is too short: it has {size:,} bytes, and needs {job.offset + job.length:,}"
            raise damaged(self._store, key, job.leaf, problem)

    def _deliver(self, piece: Piece, data: Bytes) -> None:
        job = piece.job
        skipped = piece.start - job.offset
        if job.crcs is not None:
            found = block_crcs(data)
            wanted = job.crcs[4 * (skipped // BLOCK) :][: len(found)]
            if found != wanted:
                block = next(i // 4 for i in range(len(found)) if found[i : i + 1] != wanted[i : i + 1])
                problem = f"has a wrong checksum in the block at byte {piece.start + block * BLOCK:,}"
                raise damaged(self._store, job.key, job.leaf, problem)
        for copy in job.copies:
            scatter(data, copy.destination, copy.offset - skipped, copy.strides)

    def _count(self, nbytes: int) -> None:
        with self._counting:
            self.moved += nbytes


def _read_task(request: Request) -> tuple[int, Request]:
    return 2 * request.size, request  # a reply may be held twice: as it arrives, and in one piece


class _Batch(Generic[T]):
    """The tasks of one call. After a failure no more begin, and it is raised when the rest have ended."""

    def __init__(self, tasks: list[tuple[int, Any]], value: T) -> None:
        self._waiting = collections.deque(tasks)
        self._running = 0
        self._value = value
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def add(self, tasks: list[tuple[int, Any]]) -> None:
        with self._changed:
            self._waiting.extend(() if self.failed else tasks)

    def take(self) -> tuple[int, Any] | None:
        with self._changed:
            if not self._waiting:
                return None
            self._running += 1
            return self._waiting.popleft()

    def finish(self) -> None:
        with self._changed:
            self._running -= 1
            if self._done():
                self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._waiting.clear()
            self._changed.notify_all()

    def dropped(self, _: object) -> None:
        """A thread has left the batch. Tasks remain only if the queue was closed before it came."""
        with self._changed:
            if self._waiting:
                self.fail(CancelledError())

    def result(self) -> T:
        with self._changed:
            while not self._changed.wait_for(self._done, 0.2):  # on Windows, Ctrl-C ends no wait
                pass
        if self._error is not None:
            raise self._error
        return self._value

    def _done(self) -> bool:
        return not self._waiting and not self._running


def plan_requests(jobs: Sequence[Read], size: int, gap: int) -> list[Request]:
    """Split long reads, and merge those at most `gap` bytes apart, into requests of at most `size` bytes.

    Splits fall between blocks, so that each request can be checked alone. `size` is one block at least.
    """
    files: dict[str, list[Piece]] = {}
    for job in jobs:
        files.setdefault(job.key, []).append(Piece(job.offset, job.offset + job.length, job))
    return [request for key, pieces in files.items() for request in _requests(key, pieces, size, gap)]


def split_request(request: Request, size: int, gap: int) -> list[Request]:
    """The same reads, in smaller requests."""
    return _requests(request.key, request.pieces, size, gap)


def _requests(key: str, whole: Sequence[Piece], size: int, gap: int) -> list[Request]:
    size = max(size // BLOCK, 1) * BLOCK
    pieces = [
        Piece(at, min(at + size, stop), job)
        for start, stop, job in whole
        for at in range(start, stop, size) or [start]
    ]
    pieces.sort(key=lambda piece: piece.start)
    requests, first, start, stop = [], 0, pieces[0].start, pieces[0].stop
    for index, piece in enumerate(pieces):
        if piece.start > stop + gap or piece.stop > start + size:
            requests.append(Request(key, start, stop, pieces[first:index]))
            first, start, stop = index, piece.start, piece.stop
        stop = max(stop, piece.stop)
    return [*requests, Request(key, start, stop, pieces[first:])]


def scatter(data: Bytes, destination: Bytes, offset: int, strides: tuple[int, ...]) -> None:
    """Carry out as much of a `Copy` as lies within `data`. `offset` counts from there: it may be < 0."""
    if not destination.size:
        return
    if not strides:
        low, high = max(-offset, 0), min(len(destination), len(data) - offset)
        if low < high:
            destination[low:high] = data[offset + low : offset + high]
        return
    steps = (*strides, 1)
    extent = 1 + sum((count - 1) * step for count, step in zip(destination.shape, steps))
    if offset >= len(data) or offset + extent <= 0:
        return
    if offset >= 0 and offset + extent <= len(data):
        destination[...] = np.ndarray(destination.shape, np.uint8, data, offset, steps)
        return
    # Rows ascend, so those wholly inside are consecutive, with at most one cut row on either side.
    rows, step = len(destination), strides[0]
    cut = {0}
    if rows > 1:
        row_extent = extent - (rows - 1) * step
        low, high = max(-(offset // step), 0), min((len(data) - offset - row_extent) // step + 1, rows)
        if low < high:
            scatter(data, destination[low:high], offset + low * step, strides)
        cut = {row for row in (low - 1, high) if 0 <= row < rows}
    for row in cut:
        scatter(data, destination[row], offset + row * step, strides[1:])
