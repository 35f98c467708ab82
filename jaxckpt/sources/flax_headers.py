"""Fetches a Flax file's headers ahead of the scan.

The file has no index: only each array's header tells where the next one is. On remote storage that would be
one request after another, so the arrays passed so far are used to guess what will be needed.
"""

from __future__ import annotations

from collections import deque

from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.probing import FIRST_READ
from jaxckpt.storage.base import Store

_SMALL_ARRAY = 2**21  # reading through one costs less than a request to skip it
_REQUEST = 2**23
_SLACK = 2**12  # around a guess, for the header and for keys of other lengths
_HISTORY = 64  # arrays


class Headers:
    def __init__(self, store: Store, key: str, options: Options) -> None:
        self._store, self._key, self._options = store, key, options
        self._fetched = deque([(0, store.read(key, 0, FIRST_READ) or b"")])
        self.size = store.size(key) or 0
        self._sizes: list[int] = []
        self._ends: list[int] = []
        self._small_since = 0  # the end of the last large array

    def passed(self, nbytes: int, end: int) -> None:
        """Note an array's size, and where it ends."""
        self._sizes.append(nbytes)
        self._ends.append(end)
        if nbytes > _SMALL_ARRAY:
            self._small_since = end

    def covering(self, start: int, stop: int) -> tuple[int, bytes]:
        """An offset and the bytes from there, which include this range unless the file has shrunk."""
        while self._fetched:
            offset, data = self._fetched.popleft()
            if offset <= start and stop <= offset + len(data):
                return offset, data
        ranges = [(start, max(stop, start + FIRST_READ))]
        if not self._store.cheap_requests and len(self._sizes) >= 4:
            small = max(self._sizes[-_HISTORY:]) <= _SMALL_ARRAY
            ranges = self._read_through(*ranges[0]) if small else self._guesses(*ranges[0])
        ranges = [(low, min(high, self.size)) for low, high in ranges if low < self.size]
        replies = concurrently(lambda each: self._store.read(self._key, *each) or b"", ranges, self._options)
        self._fetched.extend((low, reply) for (low, _), reply in zip(ranges, replies))
        return self._fetched.popleft()

    def _read_through(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Ranges that read small arrays with their headers. They grow with the run of small arrays so far."""
        ahead = min(3 * (start - self._small_since), self._store.window // 2)
        size = min(max(ahead // 4, 2 * _SMALL_ARRAY), _REQUEST, ahead)
        if size <= stop - start:
            return [(start, stop)]
        return [(at, at + size + _SLACK) for at in range(start, start + ahead, size)]

    def _guesses(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where the next headers are if the arrays go on repeating, as the layers of a model do."""
        sizes = self._sizes

        def repeated(period: int) -> int:
            most = min(len(sizes) - period, _HISTORY)
            return next((n for n in range(most) if sizes[-1 - n] != sizes[-1 - n - period]), most)

        period = max(range(1, min(len(sizes), 2 * _HISTORY)), key=repeated)
        steps = [self._ends[n] - self._ends[n - 1] for n in range(-period, 0)]
        ranges, at = [(start, stop)], self._ends[-1]
        for n in range(4 * repeated(period)):
            at += steps[n % period]
            if at - _SLACK <= ranges[-1][1]:
                ranges[-1] = ranges[-1][0], max(at + _SLACK, ranges[-1][1])
            elif len(ranges) < REQUESTS:
                ranges.append((at - _SLACK, at + _SLACK))
        return ranges
