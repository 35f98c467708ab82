"""The interface of a bucket or server client, and the timeouts and retries around its requests."""

from __future__ import annotations

import contextlib
import math
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Literal, Protocol, TypeVar

from jaxckpt.storage.base import Bytes, Entry

T = TypeVar("T")
Kind = Literal["status", "network", "silence", "credentials", "certificate", "unsupported", "other"]
RETRIES = 10  # about 30 seconds in all
_jitter = random.SystemRandom()  # the same seed on every host would make them all retry together
_GRACE = 1.0  # for writes in flight to land when a queue closes, so that the clean-up finds their files


class RequestError(Exception):
    """A request failed. "unsupported" means that this library cannot do what another can."""

    def __init__(self, kind: Kind, cause: str, status: int = 0, body: str = "", tries: int = 1) -> None:
        # A query string may be a credential.
        super().__init__(re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", cause))
        self.kind, self.status, self.body = kind, status, body
        self.tries = tries  # that the library made by itself

    @property
    def throttled(self) -> bool:
        return self.status in (429, 503)

    def element(self, name: str) -> str:
        """The text of an element of the XML in which S3, GCS and Azure explain a status."""
        found = re.search(f"<{name}>([^<\n]*)", self.body)
        return found[1] if found else ""


def status_error(status: int, body: str = "", tries: int = 1) -> RequestError:
    """The error for an unsuccessful reply, with the server's message if it sent one."""
    found = re.search(r'<Message>([^<\n]{1,300})|"message": *"([^"]{1,300})', body)
    words = (found[1] or found[2]).rstrip(". ") if found else "The request failed"
    return RequestError("status", f"{words} (HTTP {status})", status, body, tries)


class Client(Protocol):
    """Blocking requests from any number of threads, each tried once. A missing file is a status of 404."""

    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> Bytes | bytes:
        """A range of a file, cut short at its end. A range that starts there may be a status of 416."""

    def size(self, path: str, clock: RetryClock) -> int:
        """The size of a file."""

    def stamp(self, path: str, clock: RetryClock) -> Any:
        """A token, never None, that changes when the file is written."""


class BucketClient(Client, Protocol):
    copies: bool  # whether `put` holds a copy of its own
    delimits: bool  # whether `list` supports `delimiter` and `most`
    bulk: int  # the most paths that `delete` takes

    def put(self, path: str, data: Bytes | bytes, clock: RetryClock) -> None:
        """Write a file. Afterwards no request reads `data`."""

    def put_if(self, path: str, data: bytes, stamp: Any, clock: RetryClock) -> None:
        """Write a file that has this stamp, or that is missing if it is None. Otherwise the status is 412."""

    def list(self, prefix: str, delimiter: bool, most: float, clock: RetryClock) -> dict[str, Entry]:
        """The paths that start with `prefix`. It may stop once it has `most`."""

    def delete(self, paths: Sequence[str], clock: RetryClock) -> None:
        """Remove files, in one request."""


class RetryClock:
    """Bounds waits and retries by the time in which no request of one call or queue has succeeded."""

    def __init__(self, timeout: float, retries: int | None, progress: Callable[[], None] | None) -> None:
        self.timeout = timeout
        self.unanswered = False  # whether some try may have been applied, or may yet be
        self._retries, self._progress = retries, progress
        self._poll = min(timeout / 10, 0.2)
        self._advanced = -math.inf
        self._abandon_at = math.inf

    def close(self) -> None:
        self._abandon_at = time.monotonic() + _GRACE

    def advance(self) -> None:
        self._advanced = time.monotonic()
        if self._progress:
            self._progress()

    def _silence(self, since: float) -> float:
        return time.monotonic() - max(since, self._advanced)

    def expired(self) -> RequestError:
        return RequestError("silence", f"No request succeeded for {self.timeout:g} s")

    def retrying(self, request: Callable[[], T]) -> T:
        """Repeat a request after each transient failure, with exponential backoff."""
        began, tries, pause = time.monotonic(), 0, 0.1
        while True:
            try:
                return request()
            except RequestError as error:
                tries += error.tries
                self.unanswered |= not 400 <= error.status < 500 or error.status == 408
                left = self.timeout - self._silence(began)
                if tries > self._allowed(error) or left <= 0:
                    error.tries = sys.maxsize  # so that no outer loop starts over
                    raise
            self._sleep(min(pause * _jitter.uniform(0.5, 1), left))
            pause = min(2 * pause, 8)

    def _allowed(self, error: RequestError) -> float:
        # S3 sends these codes for a slow upload, and for a conditional write while another is under way.
        transient = error.element("Code") in ("RequestTimeout", "ConditionalRequestConflict")
        if not (transient or error.kind == "network" or error.status in (408, 429) or error.status >= 500):
            return 0
        if self._retries:
            return self._retries
        return sys.maxsize - 1 if error.throttled else 5 if error.status in (501, 507) else RETRIES

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._abandon_at == math.inf:
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, self._poll))
        raise CancelledError

    def wait(self, request: Callable[[], Any], alive: Callable[[], bool] | None = None) -> Any:
        """The result of the future that `request` starts, which must be safe to repeat.

        A connection can hang for ever, so halfway to the timeout the request is sent once more, and
        the first answer counts. For an operation of many requests, `alive` says whether it has advanced.
        """
        futures, began = [request()], time.monotonic()
        try:
            while True:
                future = futures[0] if futures[0].done() else futures[-1]
                with contextlib.suppress(TimeoutError):
                    future.exception(timeout=self._poll)
                if future.done():
                    result = future.result()
                    self.advance()
                    return result
                if alive and alive():
                    self.advance()
                if time.monotonic() > self._abandon_at:
                    raise CancelledError
                if self._silence(began) > self.timeout:
                    raise self.expired()
                if self._silence(began) > self.timeout / 2 and len(futures) == 1:
                    self.unanswered = True
                    futures.append(request())
        finally:
            for future in futures:
                future.cancel()

    def call(self, function: Callable[[], T]) -> T:
        """`wait` for a function that blocks. It runs on a thread of its own, so that it can be abandoned."""

        def work(future: Future[T]) -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        def start() -> Future[T]:
            future: Future[T] = Future()
            future.set_running_or_notify_cancel()
            try:
                threading.Thread(target=work, args=(future,), name="jaxckpt", daemon=True).start()
            except RuntimeError:  # no thread starts while the interpreter shuts down
                work(future)
            return future

        result: T = self.wait(start)
        return result
