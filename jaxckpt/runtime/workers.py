"""A pool of Python threads that keeps working while the interpreter shuts down."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from jaxckpt.options import Options

T = TypeVar("T")
U = TypeVar("U")
REQUESTS = 32  # small, blocking reads in flight at once
_IDLE_SECONDS = 1.0


class _Condition(threading.Condition):
    """Its lock is entered directly. The usual one runs Python in between, where Ctrl-C leaves it locked."""

    __enter__ = property(lambda self: self._lock.__enter__)
    __exit__ = property(lambda self: self._lock.__exit__)


def new_future() -> Future[Any]:
    """A future that the main thread may be interrupted in waiting for."""
    future: Future[Any] = Future()
    future._condition = _Condition()
    return future


def has_ended(future: Future[Any], timeout: float | None) -> bool:
    """`concurrent.futures.wait`, which is not safe under Ctrl-C, for one future."""
    with contextlib.suppress(TimeoutError, CancelledError):
        future.exception(timeout)
    return future.done()


class Workers:
    """Runs functions in the order given, on up to `count` threads that start on demand and end when idle.

    `ThreadPoolExecutor` refuses work once the main thread has ended, when a pending save still has to finish.
    If no thread can be started, as in an `atexit` hook, the caller's thread does the work.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0
        self._closed = False

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = new_future()
        with self._lock:
            if not self._closed and len(self._threads) < min(self._unfinished + 1, self._count):
                with contextlib.suppress(RuntimeError):  # no more threads can be started
                    thread = threading.Thread(target=self._work, name="jaxckpt", daemon=True)
                    thread.start()
                    self._threads.add(thread)
            if self._threads and not self._closed:
                self._unfinished += 1
                self._tasks.put((future, function, args))
                return future
        self._run(future, function, args)
        return future

    def close(self) -> None:
        """Cancel what has not begun, and wait for what has."""
        with self._lock:
            self._closed, threads = True, list(self._threads)
        for _ in threads:
            self._tasks.put(None)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._tasks.empty():
                        return self._threads.discard(threading.current_thread())
                continue
            if task is None:
                return
            self._run(*task)
            del task  # an idle thread must not keep a buffer alive
            with self._lock:
                self._unfinished -= 1

    def _run(self, future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)


def concurrently(function: Callable[[T], U], items: Sequence[T], options: Options) -> list[U]:
    """`function` of each item, in order. The first failure is raised, and drops what has not begun."""
    if len(items) < 2:
        return [function(item) for item in items]
    workers = Workers(min(options.threads or REQUESTS, len(items)))
    try:
        return [future.result() for future in [workers.submit(function, item) for item in items]]
    finally:
        workers.close()
