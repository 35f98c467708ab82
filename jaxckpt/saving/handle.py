"""What a save returns: its statistics, or a handle on it while it runs."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from jaxckpt.errors import CheckpointError
from jaxckpt.reporting.text import printable, size_text

_log = logging.getLogger("jaxckpt")


@dataclass(frozen=True, kw_only=True)
class SaveStats:
    """A save that has committed.

    Attributes:
        path: Its absolute path or URL.
        nbytes: The bytes of its arrays, over all processes, before compression.
        blocked_seconds: How long the call held up its caller.
        total_seconds: From the call to the commit.
        engine: What wrote its array data, such as `"native"`, `"obstore"` or `"tensorstore"`.
    """

    path: str
    nbytes: int
    blocked_seconds: float
    total_seconds: float
    engine: str

    def __str__(self) -> str:
        return (
            f"Saved {size_text(self.nbytes)} to {printable(self.path)} in {self.total_seconds:.3g} s "
            f"(blocked {self.blocked_seconds:.3g} s, {self.engine} engine)"
        )


class Outcome:
    """How a background save ends. Its thread holds this, so the handle can be garbage-collected."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.ended = threading.Event()
        self.result: Callable[[], SaveStats] | BaseException | None = None
        self._lock = threading.Lock()
        self._abandoned = False
        self.collected = False

    def end(self, result: Callable[[], SaveStats] | BaseException) -> None:
        self.result = result
        self._log_if_lost()
        self.ended.set()

    def abandon(self) -> None:
        self._abandoned = True
        self._log_if_lost()

    def _log_if_lost(self) -> None:
        # The lock is taken once and kept, so the failure is logged once whichever thread comes second.
        lost = self._abandoned and isinstance(self.result, BaseException) and not self.collected
        if lost and self._lock.acquire(blocking=False):
            _log.error("The save to %s failed, and nothing waited for it: %s", self.url, self.result)


class SaveHandle:
    """A save that is running in the background. `save_async` returns one."""

    def __init__(self, outcome: Outcome, bar: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._outcome, self._bar = outcome, bar
        self._process = os.getpid()
        weakref.finalize(self, outcome.abandon)  # also runs at exit, once the save's thread has ended

    def done(self) -> bool:
        """Whether the save has ended, in success or failure."""
        return self._outcome.ended.is_set()

    def wait(self, timeout: float | None = None) -> SaveStats:
        """Wait until the checkpoint is committed, or raise what made the save fail.

        After `timeout` seconds it raises `TimeoutError`, and the save goes on.
        """
        outcome = self._outcome
        if not self.done():
            if os.getpid() != self._process:
                raise CheckpointError(
                    f"The save to {outcome.url} began before a fork, and goes on only in the "
                    "parent. Wait for it there."
                )
            with self._bar():
                if not outcome.ended.wait(timeout):
                    raise TimeoutError(
                        f"The save to {printable(outcome.url)} is still running after {timeout:g} s."
                    )
        outcome.collected = True
        if isinstance(outcome.result, BaseException):
            raise outcome.result
        assert outcome.result is not None
        return outcome.result()

    def __repr__(self) -> str:
        failed = isinstance(self._outcome.result, BaseException)
        state = "failed" if failed else "done" if self.done() else "running"
        return f"<SaveHandle {self._outcome.url!r} {state}>"
