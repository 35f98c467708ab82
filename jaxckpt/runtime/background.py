"""Background work, in order: saves, uploads, `on_commit` and retention each run on a `Serial`.

Python raises Ctrl-C between any two steps of the main thread, which can leave a `Condition` or an `Event`
locked for ever. So the locks here are entered directly, and each wait also looks at a flag now and then.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from jaxckpt.errors import CheckpointError

T = TypeVar("T")
_LOOK_SECONDS = 0.05


class Latch:
    """A flag that is set once, and that any thread may wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._closed = threading.Lock()
        self._closed.acquire()

    def set(self) -> None:
        self.is_set = True
        self._open()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._closed.acquire(timeout=min(left, _LOOK_SECONDS)):
                self._open()
        return self.is_set

    def _open(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is open already
            self._closed.release()


class Task(Generic[T]):
    """A function to run once, and what came of it. `name` is for messages, as in "The save to /runs/a"."""

    def __init__(self, work: Callable[[], T], name: str = "This work") -> None:
        self.error: BaseException | None = None
        self._work, self._name = [work], name
        self._value: Any = None
        self._ended, self._process = Latch(), os.getpid()

    @property
    def done(self) -> bool:
        return self._ended.is_set

    def run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:  # it was withdrawn
            return self._ended.set()
        try:
            self._value = work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            self.error = error
        finally:
            del work
            self._ended.set()

    def withdraw(self) -> bool:
        """Keep it from running. False if it has begun."""
        with contextlib.suppress(IndexError):
            self._work.pop()
            self._ended.set()
            return True
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended."""
        if not self.done and os.getpid() != self._process:
            raise CheckpointError(
                f"{self._name} began before a fork, and goes on only in the parent.",
                remedy="Wait for it there.",
            )
        return self._ended.wait(timeout)

    def result(self) -> T:
        self.wait()
        if self.error is not None:
            raise self.error
        return self._value  # type: ignore[no-any-return]


class Serial:
    """Runs tasks one at a time, on a thread that ends when there are none. Python waits for it at exit.

    Where nothing would wait for a new thread, as in an `atexit` hook, the caller does the work.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()
        self._tasks: collections.deque[Task[Any]] = collections.deque()  # the first may be running
        self._worker: int | None = None

    @property
    def pending(self) -> int:
        """The tasks that have not ended."""
        return sum([not task.done for task in self._tasks.copy()])

    @property
    def inside(self) -> bool:
        """Whether this thread is running one of the tasks, where a wait for them would never end."""
        return self._worker == threading.get_ident()

    def submit(self, work: Callable[[], object]) -> None:
        """For a function that deals with its own failures."""
        self.add(Task(work))

    def add(self, task: Task[Any]) -> None:
        with self._lock:  # which the new thread waits for, so that it finds the task
            taken = self._worker is not None or start_thread(self._work, self._name)
            self._tasks.append(task)
        if not taken:
            self._work()

    def wait(self, until: Callable[[], object] = lambda: False) -> None:
        """Until no task is left, or `until()` is true."""
        while not self.inside and (left := [task for task in self._tasks.copy() if not task.done]):
            if until():
                return
            left[-1].wait(_LOOK_SECONDS / 5)

    def _work(self) -> None:
        try:
            with self._lock:
                if self._worker is not None:
                    return
                self._worker = threading.get_ident()
            while self._run_next():
                pass
        finally:
            if self.inside:  # a caller that does the work can be interrupted
                self._worker = None

    def _run_next(self) -> bool:
        with self._lock:
            if not self._tasks:
                self._worker = None
                return False
        self._tasks[0].run()
        self._tasks.popleft()
        return True


def start_thread(target: Callable[[], object], name: str) -> bool:
    """Start a thread that Python waits for at exit. False once it is too late for that."""
    thread, tried = threading.Thread(target=target, name=name, daemon=False), Latch()

    def start() -> None:
        with contextlib.suppress(RuntimeError):  # also when the system has no more threads to give
            if threading.main_thread().is_alive():
                thread.start()
        tried.set()

    if threading.current_thread() is not threading.main_thread():
        start()
    else:  # neither of those calls survives Ctrl-C, so a thread that gets no signals makes them
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(start, ())
            tried.wait()
    return thread.ident is not None
