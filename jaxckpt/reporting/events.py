"""One stream of events for each operation. Logs, metrics and stall warnings observe it."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol, Self

Kind = Literal["save", "load", "convert", "verify", "delete", "resume", "copy", "upload", "slim"]
# An operation enters its phases in this order. "merge" and "commit" are process 0's.
Phase = Literal[
    "open", "describe", "stage", "queue", "compare", "begin", "read", "write", "sync", "gather", "merge",
    "commit", "remove",
]  # fmt: skip
Name = Phase | Literal[
    "staged",  # a background save has its snapshot
    "returned",  # the call has returned, and the work goes on in the background
    "claim",  # on process 0, before anything is written
    "claimed",  # on process 0, once the attempt exists; the detail is its id
    "progress",
    "dropped",  # there is nothing to report: the call was refused or interrupted, or found nothing to do
    "ended",  # the detail is the error or None, and no listener may raise
]  # fmt: skip


class Event(NamedTuple):
    operation: Operation
    name: Name
    detail: Any = None


class Engine(Protocol):
    @property
    def moved(self) -> int: ...


# A listener runs on the working thread, so it also runs at exit. If it raises, the operation fails.
Listener = Callable[[Event], None]
everywhere: list[Listener] = []
_running: ContextVar[Operation | None] = ContextVar("running", default=None)
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())
_step: ContextVar[tuple[int, float] | None] = ContextVar("step", default=None)


class Operation:
    """One call's work on one checkpoint. `total` and `done` are this process's bytes, before compression."""

    def __init__(self, kind: Kind, url: str) -> None:
        self.kind, self.url = kind, url
        self.checks = list(_checks.get())  # each is called as the work advances, and raises to stop it
        self.total = self.done = 0
        self.committed: int | None = None  # the bytes of the arrays, over all processes
        self.background = False
        step = _step.get()
        self.step = step[0] if step else None
        self.called = step[1] if step else None  # when the manager was asked for it
        self.outer = _running.get()
        self.waits: list[str] = []
        self._engines: list[weakref.ref[Engine]] = []
        self._entered = contextlib.ExitStack()

    def emit(self, name: Name, detail: Any = None) -> None:
        event = Event(self, name, detail)
        for listener in tuple(everywhere):
            listener(event)

    def __enter__(self) -> Self:
        self._entered.enter_context(self.running())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered.close()
        self.emit("ended", error)

    def advance(self, nbytes: int = 0) -> None:
        """Report progress, which need not be in bytes. It raises if the work should stop."""
        self.done += nbytes
        self.emit("progress", nbytes)
        for check in tuple(self.checks):
            check()

    @property
    def moved(self) -> int:
        """The bytes that its engines have transferred. This also advances between progress events."""
        return sum([engine.moved for ref in self._engines if (engine := ref())])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Attribute the engines, waits and nested operations of the block to this operation."""
        before = _running.get()
        _running.set(self)
        try:
            yield
        finally:
            _running.set(before)


def count_moved(engine: Engine) -> None:
    """Count what `engine` moves as progress of the operation that this thread is running."""
    if operation := _running.get():
        operation._engines.append(weakref.ref(engine))


@contextlib.contextmanager
def waiting(what: str, operation: Operation | None = None) -> Iterator[None]:
    """Record what the operation (by default this thread's) is waiting for, for the stall warning."""
    waits = operation.waits if (operation := operation or _running.get()) else []
    waits.append(what)
    try:
        yield
    finally:
        waits.remove(what)


@contextlib.contextmanager
def for_step(step: int) -> Iterator[None]:
    """Label the operations created in the block with this step, and time them from now."""
    token = _step.set((step, time.perf_counter()))
    try:
        yield
    finally:
        _step.reset(token)


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Add `check` to those of the operations created in the block."""
    token = _checks.set((*_checks.get(), check))
    try:
        yield
    finally:
        _checks.reset(token)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give `listener` the events of every operation in this process."""
    everywhere.append(listener)
    try:
        yield
    finally:
        everywhere.remove(listener)
