"""Runs many small, blocking reads side by side, so that their delays overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxckpt.options import Options
from jaxckpt.workers import Workers

T = TypeVar("T")
U = TypeVar("U")

REQUESTS = 32


def concurrently(function: Callable[[T], U], items: Sequence[T], options: Options) -> list[U]:
    """`function` of each item, in order. The first failure is raised, and drops what has not begun."""
    if len(items) < 2:
        return [function(item) for item in items]
    workers = Workers(min(options.threads or REQUESTS, len(items)))
    try:
        return [future.result() for future in [workers.submit(function, item) for item in items]]
    finally:
        workers.close()
