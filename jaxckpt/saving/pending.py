"""What a process's pending saves share: memory, a few threads, their order at each path, and progress."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from jaxckpt.reporting.events import Operation
from jaxckpt.runtime.background import Serial, Task
from jaxckpt.runtime.streaming import Budget

THREAD = "jaxckpt save"
_MOST_RUNNING = 8  # the others wait with no thread


class _Shared:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.snapshots, self.windows = Budget(), Budget()
        self.lock = threading.RLock()  # a signal handler may save while its thread is in here
        self.serials = [Serial(THREAD) for _ in range(_MOST_RUNNING)]
        self.serial_of: dict[str, Serial] = {}  # by the URL of a save that may be pending
        self.writing: dict[object, str] = {}
        self.progress: dict[Progress, None] = {}


shared = _Shared()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's saves
    os.register_at_fork(after_in_child=shared.reset)


def add(url: str, task: Task[Any]) -> None:
    """Run a save after the earlier ones to its path, so that the last call wins.

    The oldest save is always at the head of its queue, so several processes have one running in common.
    """
    with shared.lock:
        shared.serial_of = {other: serial for other, serial in shared.serial_of.items() if serial.pending}
        idlest = min(shared.serials, key=lambda serial: serial.pending)
        shared.serial_of.setdefault(url, idlest).add(task)


@contextlib.contextmanager
def writing(url: str) -> Iterator[None]:
    """Tell `is_writing`, so that a sweep does not take this process's own work for a leftover."""
    token = object()
    try:
        shared.writing[token] = url
        yield
    finally:
        shared.writing.pop(token, None)


def is_writing(url: str) -> bool:
    return url in list(shared.writing.values())


class Progress:
    """The bytes moved by one save and by those that it may be waiting behind, for telling slow from stalled.

    Only saves that began before this one last moved count, so a stream of new ones cannot hide its stall.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation, self._seen = operation, 0
        shared.progress[self] = None
        self._counted = list(shared.progress)

    def moved(self) -> int:
        """A number that changes while there is progress."""
        if (own := self._operation.moved) != self._seen:
            self._seen, self._counted = own, list(shared.progress)
        return sum([other._operation.moved for other in self._counted])

    def close(self) -> None:
        shared.progress.pop(self, None)
        self._counted = []
