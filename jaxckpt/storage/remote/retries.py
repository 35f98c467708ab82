"""When a request that hangs, fails or is denied is sent again, and when it is given up."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from jaxckpt.runtime.workers import new_future
from jaxckpt.storage.remote.errors import RequestError

T = TypeVar("T")
RETRIES = 10  # about 30 seconds in all
LEAST_PATIENCE = 2.0  # seconds, after which Amazon advises sending a small request again
LONGEST_REST = 10.0  # seconds after a look-up of credentials that failed, or that followed a denial
_SLOW_LINK = 2**23  # bytes a second for all requests together, until one of the size has been timed
_SMALL = 2**16  # below this, a request's size does not show in its time
_GRACE = 1.0  # for writes in flight to land when a queue closes, so that the clean-up finds their files
_POLL = 0.2
# S3's codes for a slow upload, a conditional write while another is under way, and keys that are overdue.
_PASSING = re.compile("RequestTimeout|ConditionalRequestConflict|ExpiredToken")
_jitter = random.SystemRandom()  # the same seed on every host would make them all retry together


def likely_size(start: int, stop: int | None) -> int:
    """Of the reply to a request for a range, which often ends far beyond its file."""
    return stop - start if stop is not None and stop - start <= 2**25 else 0


def threaded(function: Callable[[Any], T], argument: Any) -> Future[T]:
    """Call a function on a thread of its own, so that it can be abandoned."""
    future: Future[T] = new_future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(argument))
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=work, name="jaxckpt", daemon=True).start()
    except RuntimeError:  # no thread starts while the interpreter shuts down
        work()
    return future


class Pace:
    """How long a server's requests have been taking, which tells one that hangs from a link that is slow."""

    def __init__(self) -> None:
        self.recent: dict[str, collections.deque[tuple[int, float]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=256)  # sizes and seconds, for each kind of request
        )
        self.flying: dict[object, int] = {}  # the size of each request
        self.doubled: set[object] = set()  # those that have been sent again

    def patience(self, kind: str, size: int) -> float:
        """The seconds after which a request is taken to hang."""
        alike = [
            seconds * max(size / other, 1)
            for other, seconds in self.recent[kind].copy()
            if size / 4 <= other <= 4 * size
        ][-16:]
        if not alike:
            return LEAST_PATIENCE + sum(self.flying.copy().values()) / _SLOW_LINK
        return max(3 * sorted(alike)[3 * len(alike) // 4], LEAST_PATIENCE)

    def may_double(self, request: object) -> bool:
        """Only a few at once, since on a link that has become slow all are late, and copies slow it more."""
        if len(self.doubled) < 2 + len(self.flying) // 16:
            self.doubled.add(request)
        return request in self.doubled


class Credentials:
    """One identity, kept for the process. Once it has been found, no request goes unsigned.

    `find` searches for it, and returns None or a function that gives its keys, refreshed when they are due.
    """

    def __init__(self, find: Callable[[], Callable[[], Any] | None] = lambda: None) -> None:
        self._find, self._lock = find, threading.Lock()
        self._source: Callable[[], Any] | None = None
        self._keys: Any = None
        self._failure, self._searched, self._rest_until = "", False, 0.0

    def use(self, request: Callable[[Any], T]) -> T:
        """Make a request with the keys, and again if it is denied and a new search finds others."""
        keys = self._look_up(search=False)
        try:
            return request(keys)
        except RequestError as error:
            if not error.denied or (renewed := self._look_up(search=True)) == keys:
                raise
        return request(renewed)

    def _look_up(self, search: bool) -> Any:
        with self._lock:
            if (began := time.monotonic()) >= self._rest_until:
                try:
                    if search or self._failure or not self._searched:
                        self._source, self._searched = self._find() or self._source, True
                    self._keys, self._failure = self._source and self._source(), ""
                except Exception as error:  # the libraries pass on those of programs, files and servers
                    self._failure = f"Could not get credentials: {error}"
                if search or (self._failure and self._keys):  # it can take seconds, and every thread waits
                    self._rest_until = (now := time.monotonic()) + min(10 * (now - began), LONGEST_REST)
            # Keys are refreshed early, so the old ones serve until a server denies them.
            if self._failure and (search or not self._keys):
                raise RequestError("credentials", self._failure, retries=RETRIES if self._keys else 3)
            return self._keys


@dataclasses.dataclass
class RetryClock:
    """Bounds waits and retries by the time in which no request of one call or queue has succeeded."""

    pace: Pace
    credentials: Credentials
    timeout: float
    retries: int | None
    progress: Callable[[], None] | None
    unanswered: bool = False  # whether some try may have been applied, or may yet be
    _advanced: float = -math.inf
    _abandon_at: float = math.inf

    def close(self) -> None:
        self._abandon_at = time.monotonic() + _GRACE

    def advance(self) -> None:
        self._advanced = time.monotonic()
        if self.progress:
            self.progress()

    def expired(self) -> RequestError:
        return RequestError("silence", f"No request succeeded for {self.timeout:g} s")

    def retrying(self, request: Callable[[Any], T]) -> T:
        """Call `request` with the keys, and again after each transient failure, with exponential backoff."""
        began, tries, pause = time.monotonic(), 0, 0.1
        while True:
            try:
                return self.credentials.use(request)
            except RequestError as error:
                refused = 400 <= error.status < 500 and error.status != 408
                self.unanswered |= not refused and error.kind != "credentials"
                if (tries := tries + 1) > self._allowed(error) or (left := self._left(began)) <= 0:
                    raise
            end = time.monotonic() + min(pause * _jitter.uniform(0.5, 1), left)
            while (left := end - time.monotonic()) > 0:
                time.sleep(min(left, _POLL))
                if self._abandon_at < math.inf:
                    raise CancelledError
            pause = min(2 * pause, 8)

    def wait(self, start: Callable[[], Any], kind: str, nbytes: int) -> Any:
        """The result of the future that `start` returns. The request must be safe to repeat.

        A connection can hang for ever, so a request that is late is sent again, and the first answer counts.
        The first try goes on, since it may only be slow. Each later one replaces the one before it.
        """
        pace, request, size = self.pace, object(), max(nbytes, _SMALL)
        first = last = start()
        began = sent = time.monotonic()
        pace.flying[request], backoff = size, 1
        try:
            while not (first.done() or last.done()):
                if (now := time.monotonic()) > self._abandon_at:
                    raise CancelledError
                if self._left(began) < 0:
                    raise self.expired()
                waited = (now - sent) / backoff
                late = waited > LEAST_PATIENCE and waited > pace.patience(kind, size)
                if (late or waited > self.timeout / 2) and pace.may_double(request):
                    if last is not first:
                        last.cancel()
                    self.unanswered, last, sent, backoff = True, start(), now, 2 * backoff
                with contextlib.suppress(TimeoutError):
                    last.exception(timeout=min(_POLL, self.timeout / 10))
            answer, since = (first, began) if first.done() else (last, sent)
            pace.recent[kind].append((size, time.monotonic() - since))
            result = answer.result()
            self.advance()
            return result
        finally:
            del pace.flying[request]
            pace.doubled.discard(request)
            first.cancel()
            last.cancel()

    def call(self, request: Callable[[Any], T], kind: str, nbytes: int = 0) -> T:
        """`retrying` and `wait`, for a request that blocks."""
        result: T = self.retrying(lambda keys: self.wait(lambda: threaded(request, keys), kind, nbytes))
        return result

    def _left(self, since: float) -> float:
        return self.timeout - (time.monotonic() - max(since, self._advanced))

    def _allowed(self, error: RequestError) -> float:
        passing = error.kind == "network" or error.retries or _PASSING.search(error.body)
        if not (passing or error.status in (408, 429) or error.status >= 500):
            return 0
        usual = math.inf if error.throttled else 5 if error.status in (501, 507) else RETRIES
        return self.retries or error.retries or usual
