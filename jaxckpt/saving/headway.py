"""Measures a save's progress, by which other processes tell a slow one from a stalled one."""

from __future__ import annotations

from jaxckpt.storage.base import Queue

_running: dict[Headway, Queue] = {}


class Headway:
    """The bytes moved by one save, and by the saves that it may be waiting behind.

    A process's saves share memory and take turns at a path. Only those that began before this one last moved
    count for it, so that a stream of new saves cannot hide its stall for ever.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = _running[self] = queue
        self._own = 0
        self._counted = list(_running.values())

    def moved(self) -> int:
        """A number that changes while there is progress."""
        if (own := self._queue.moved) != self._own:
            self._own, self._counted = own, list(_running.values())
        return sum(queue.moved for queue in self._counted)

    def end(self) -> None:
        _running.pop(self, None)
