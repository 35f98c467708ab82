"""What a process's pending saves share: memory, a few threads, their order at each path, and progress."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from jaxckpt.runtime.streaming import Budget
from jaxckpt.storage.base import Queue

_MOST_RUNNING = 8  # the others wait with no thread


class _Shared:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.snapshots, self.windows = Budget(), Budget()
        self.lock = threading.Lock()  # entered directly, since Ctrl-C can leave a Condition locked
        self.changed = threading.Condition(self.lock)
        self.lines: dict[str, list[PathLock]] = {}
        self.waiting: dict[PathLock, Callable[[], None]] = {}
        self.runners: set[threading.Thread] = set()
        self.progress: dict[Progress, None] = {}


shared = _Shared()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's saves
    os.register_at_fork(after_in_child=shared.reset)


class PathLock:
    """Makes work on one path run in the order of its calls, so that the last call wins.

    Once it has joined the line it must be released, whether or not it was acquired.
    """

    def __init__(self, url: str) -> None:
        self._url, self._begun = url, False

    def acquire(self, check: Callable[[], None]) -> None:
        with shared.lock:
            self._join()
        while True:
            with shared.lock:
                if shared.changed.wait_for(self._is_first, 0.1):
                    return
            check()

    def release(self) -> None:
        with shared.lock:
            if line := [other for other in shared.lines.get(self._url, []) if other is not self]:
                shared.lines[self._url] = line
            else:
                shared.lines.pop(self._url, None)
            shared.changed.notify_all()
            # Python 3.12.0 to 3.12.2 start no thread at exit, but the caller's thread then takes the work.
            with contextlib.suppress(RuntimeError):
                _start_runner()

    def run_later(self, work: Callable[[], None]) -> None:
        """Run `work` in the background once it is first in line. The interpreter waits for it at exit.

        The oldest work goes first, so several processes always have one save running in common.
        """
        with shared.lock:
            self._join()
            shared.waiting[self] = work
            _start_runner()

    def withdraw(self) -> bool:
        """Drop the work of `run_later`. False if it has begun."""
        with shared.lock:
            shared.waiting.pop(self, None)
            return not self._begun

    def _join(self) -> None:
        if self not in (line := shared.lines.get(self._url, [])):
            shared.lines[self._url] = [*line, self]

    def _is_first(self) -> bool:
        return shared.lines[self._url][0] is self


def in_background(work: Callable[[], None]) -> None:
    """Run `work` on one of the threads of saves. The interpreter waits for it at exit."""
    lock = PathLock(f"work {os.urandom(8).hex()}")

    def run() -> None:
        lock.release()
        work()

    # Where no thread starts at exit, the caller's thread takes the work once it is free.
    with contextlib.suppress(RuntimeError):
        lock.run_later(run)


def _next() -> PathLock | None:
    return next((lock for lock in shared.waiting if lock._is_first()), None)


def _start_runner() -> None:
    if len(shared.runners) < _MOST_RUNNING and _next():
        thread = threading.Thread(target=_run, name="jaxckpt save", daemon=False)
        thread.start()
        shared.runners.add(thread)


def _run() -> None:
    try:
        while True:
            with shared.lock:
                if (lock := _next()) is None:
                    return shared.runners.discard(threading.current_thread())
                work, lock._begun = shared.waiting.pop(lock), True
            work()
            del work
    finally:
        shared.runners.discard(threading.current_thread())


class Progress:
    """The bytes moved by one save and by those that it may be waiting behind, for telling slow from stalled.

    Only saves that began before this one last moved count, so a stream of new ones cannot hide its stall.
    """

    def __init__(self) -> None:
        self.queue: Queue | None = None
        self._seen = 0
        shared.progress[self] = None
        self._counted = list(shared.progress)

    def moved(self) -> int:
        """A number that changes while there is progress."""
        if (own := self.queue.moved if self.queue else 0) != self._seen:
            self._seen, self._counted = own, list(shared.progress)
        return sum(other.queue.moved for other in self._counted if other.queue)

    def close(self) -> None:
        shared.progress.pop(self, None)
        self._counted = []
