"""A pool of Python threads that keeps working while the interpreter shuts down."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxckpt.options import Options

T = TypeVar("T")
U = TypeVar("U")
REQUESTS = 32  # small, blocking reads in flight at once


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Runs functions in the order given, on threads that all start now.

    `ThreadPoolExecutor` will not do: once the main thread has ended it refuses work, and Python 3.12 refuses
    new threads, just when a pending save still has to finish. Where none starts, as in an `atexit` hook, the
    caller does the work.
    """

    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = False
        self._threads: list[threading.Thread] = []
        with contextlib.suppress(RuntimeError):  # no more threads are to be had
            for _ in range(count):
                thread = threading.Thread(target=self._work, name="jaxckpt", daemon=True)
                thread.start()
                self._threads.append(thread)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        if self._threads:
            self._tasks.put((future, function, args))
        else:
            self._run(future, function, args)
        return future

    def close(self) -> None:
        """Cancel what has not begun, and wait for what has."""
        self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            self._run(*task)
            del task  # an idle thread must not keep a buffer alive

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
