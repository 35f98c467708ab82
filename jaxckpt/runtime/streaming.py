"""Keeps the work in flight within a number of bytes."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

# Work that copies nothing still counts a little, so that queues stay short and progress is steady.
UNCOPIED_SHARE = 8


class Budget:
    """A count of bytes in use, shared between threads.

    It tracks the bytes of each `holder`, so they can all be given back even after Ctrl-C between two calls.
    """

    def __init__(self) -> None:
        self.used = 0
        self._held: dict[Hashable, int] = {}
        self._lock = threading.Lock()  # entered directly, since Ctrl-C can leave a Condition locked
        self._changed = threading.Condition(self._lock)

    def try_take(self, nbytes: int, limit: float, holder: Hashable = None) -> bool:
        with self._lock:
            fits = self.used + nbytes <= limit
            if fits:
                self._add(nbytes, holder)
            return fits

    def take(self, nbytes: int, limit: int, holder: Hashable = None) -> None:
        """Wait for room. A request larger than the limit is granted when nothing else is in use."""
        with self._lock:
            self._changed.wait_for(lambda: not self.used or self.used + nbytes <= limit)
            self._add(nbytes, holder)

    def give(self, nbytes: int | None = None, holder: Hashable = None) -> None:
        """Give back `nbytes`, or all that `holder` has."""
        with self._lock:
            self._add(-(self._held.get(holder, 0) if nbytes is None else nbytes), holder)
            self._changed.notify_all()

    def _add(self, nbytes: int, holder: Hashable) -> None:
        held = self._held[holder] = self._held.get(holder, 0) + nbytes
        self.used += nbytes
        if not held:
            del self._held[holder]


def batched(items: Iterable[T], cost: Callable[[T], int], most: int) -> Iterator[tuple[list[T], int]]:
    """Runs of items that cost at most `most` together (or one item that costs more), with their cost."""
    batch: list[T] = []
    total = 0
    for item in items:
        price = cost(item)
        if batch and total + price > most:
            yield batch, total
            batch, total = [], 0
        batch.append(item)
        total += price
    if batch:
        yield batch, total


def round_robin(queues: Iterable[Iterable[T]]) -> list[T]:
    """The items in round-robin order: the first of each queue, then the second of each, and so on."""
    return [item for turn in itertools.zip_longest(*queues) for item in turn if item is not None]


def stream(
    batches: Iterable[tuple[T, int]],
    start: Callable[[T], U],
    window: int,
    budget: Budget | None = None,
    holder: Hashable = None,
) -> Iterator[U]:
    """Start batches while their costs fit the window, and yield what `start` returned for each, in order.

    A batch is counted until the next is asked for, so the caller must finish it and let go of its buffers.
    If the stream is abandoned, the caller must give back what it took from a shared `budget`.
    """
    budget = budget or Budget()
    flying: deque[U] = deque()
    costs: deque[int] = deque()
    for batch, cost in batches:
        while flying and not budget.try_take(cost, window, holder):
            yield flying.popleft()
            budget.give(costs.popleft(), holder)
        if not flying:
            budget.take(cost, window, holder)
        flying.append(start(batch))
        costs.append(cost)
    while flying:
        yield flying.popleft()
        budget.give(costs.popleft(), holder)
