"""What `load_async` returns."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any, Generic, TypeVar

from jaxckpt.errors import CheckpointError
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import printable

T = TypeVar("T")


class LoadHandle(Generic[T]):
    """A load that is running in the background. Dropping the handle stops it."""

    def __init__(self, operation: Operation, reading: Future[Callable[[], T]], options: Options) -> None:
        self._operation, self._reading, self._options = operation, reading, options
        self._process, self._lock = os.getpid(), threading.Lock()
        self._tree: list[Any] = []
        alive = weakref.ref(self)

        def stop_if_dropped() -> None:
            if alive() is None:
                raise CancelledError

        operation.checks.append(stop_if_dropped)

    def done(self) -> bool:
        """Whether the load has ended, in success or failure."""
        return self._reading.done()

    def wait(self, timeout: float | None = None) -> T:
        """The tree, once it is loaded, or raise what made the load fail. Each call gives the same tree.

        After `timeout` seconds it raises `TimeoutError`, and the load goes on.
        """
        if not self.done():
            url = printable(self._operation.url)
            if os.getpid() != self._process:
                raise CheckpointError(
                    f"The load of {url} began before a fork, and goes on only in the parent.",
                    remedy="Wait for it there.",
                )
            with progress_bar(f"Loading {self._operation.url}", self._operation, self._options):
                if not wait([self._reading], timeout).done:
                    raise TimeoutError(f"The load of {url} is still running after {timeout:g} s.")
        with self._lock:
            self._tree = self._tree or [self._reading.result()()]  # builds the tree on the caller's thread
        return self._tree[0]  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        state = "running" if not self.done() else "failed" if self._reading.exception() else "done"
        return f"<LoadHandle {self._operation.url!r} {state}>"
