"""Keeps the work in flight within a number of bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Work that copies nothing still counts a little, so that queues stay short and progress is steady.
UNCOPIED_SHARE = 8


class Allowance:
    """A count of bytes in use, shared between threads."""

    def __init__(self) -> None:
        self.used = 0
        self._changed = threading.Condition()

    def try_take(self, nbytes: int, limit: int) -> bool:
        with self._changed:
            fits = self.used + nbytes <= limit
            if fits:
                self.used += nbytes
            return fits

    def take(self, nbytes: int, limit: int) -> None:
        """Wait for room. Something larger than the limit gets its turn when nothing else is in use."""
        with self._changed:
            self._changed.wait_for(lambda: not self.used or self.used + nbytes <= limit)
            self.used += nbytes

    def give(self, nbytes: int) -> None:
        with self._changed:
            self.used -= nbytes
            self._changed.notify_all()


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


def stream(
    items: Iterable[T],
    cost: Callable[[T], int],
    start: Callable[[list[T]], Callable[[], None]],
    window: int,
    allowance: Allowance,
) -> None:
    """Start batches of items while they fit the window, and finish them in order.

    `start` begins a batch and returns the function that waits for it and lets go of its buffers.
    """
    flying: deque[tuple[Callable[[], None], int]] = deque()
    held = 0

    def land() -> None:
        nonlocal held
        finish, price = flying.popleft()
        finish()
        del finish
        allowance.give(price)
        held -= price

    try:
        for batch, price in batched(items, cost, min(window // 4, 2**24)):
            while flying and not allowance.try_take(price, window):
                land()
            if not flying:
                allowance.take(price, window)
            held += price
            flying.append((start(batch), price))
            batch.clear()
        while flying:
            land()
    finally:
        allowance.give(held)
