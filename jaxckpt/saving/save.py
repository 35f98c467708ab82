"""One save, from the call to its end: the caller stages the tree, and another thread writes it."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import entry_point
from jaxckpt.options import Options
from jaxckpt.processes.group import join
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import printable, size_text
from jaxckpt.runtime.background import Latch, Task
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving import pending
from jaxckpt.saving.agreement import check_agreement
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.describe import describe_save
from jaxckpt.saving.files import Files
from jaxckpt.saving.plan import SavePlan
from jaxckpt.saving.portion import write_portion
from jaxckpt.saving.staging import Staging
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
_STOPPING_SECONDS = 5.0  # that Ctrl-C waits for a save to remove its files, in case the storage hangs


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


@entry_point
class SaveHandle:
    """A save that is running in the background. `save_async` returns one."""

    _task: Task[SaveStats]

    def __init__(self, url: str, operation: Operation, options: Options) -> None:
        self._url, self._operation, self._options = url, operation, options
        self._unheard: Any = None

    def done(self) -> bool:
        """Whether the save has ended, in success or failure."""
        return self._task.done

    def wait(self, timeout: float | None = None) -> SaveStats:
        """Wait until the checkpoint is committed, or raise what made the save fail.

        After `timeout` seconds it raises `TimeoutError`, and the save goes on.
        """
        if not self.done():
            with self._bar():
                if not self._task.wait(timeout):
                    raise TimeoutError(
                        f"The save to {printable(self._url)} is still running after {timeout:g} s."
                    )
        if self._unheard:
            self._unheard.detach()
        return self._task.result()

    def __repr__(self) -> str:
        state = "failed" if self._task.error else "done" if self.done() else "running"
        return f"<SaveHandle {self._url!r} {state}>"

    def _bar(self) -> contextlib.AbstractContextManager[None]:
        return progress_bar(f"Saving {self._url}", self._operation, self._options)

    def _failed(self, error: BaseException) -> None:
        message = "The save to %s failed, and nothing waited for it: %s"
        self._unheard = weakref.finalize(self, _log.error, message, self._url, str(error))  # also at exit


class Save:
    """Making one joins the other processes, so `start` must follow."""

    plan: SavePlan
    staging: Staging
    staged: bool  # whether the snapshot has all of the tree

    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.options, self.began = store, options, time.perf_counter()
        self.blocked: float | None = None
        self.operation = Operation("save", store.url)
        self.group = join(options)  # first, so that the others hear at once if this process refuses its tree
        self.operation.checks = [self.group.check]
        self._held = contextlib.ExitStack()
        self._released, self._interrupted = Latch(), False
        self._returning = threading.RLock()

    def start(
        self,
        tree: Any,
        metadata: Any,
        files: Files | None,
        write: Callable[[Save], SaveStats],
        *,
        background: bool,
        prepare: Callable[[Save], None] = lambda save: None,
        keep: Callable[[SaveHandle], None] = lambda handle: None,
    ) -> SaveHandle:
        """Have another thread call `write`, and return once that no longer needs the caller's tree.

        `prepare` sees the plan before the snapshot is taken. `keep` gets the handle first, since Ctrl-C can
        come between a return and its assignment. A save in the foreground has ended on return.
        """
        url, task = self.store.url, None
        try:
            handle = SaveHandle(url, self.operation, self.options)
            task = handle._task = Task(functools.partial(self._run, write, handle), f"The save to {url}")
            self._stage(tree, metadata, files, prepare, background)
            with self._returning:
                keep(handle)
                pending.add(url, task)
                if background and self.staged:
                    self.release()
            if not (background and self.staged):
                with handle._bar():
                    (self._released if background else task).wait()
            return handle
        except BaseException as error:
            self._interrupt(task, error)
            raise

    @contextlib.contextmanager
    def running(self, overwrite: bool) -> Iterator[None]:
        """Around the writing. It first checks that the processes agree, and at the end frees the memory."""
        with self.operation, self._held, self.group:
            self.operation.emit("queue")
            self.group.poll()
            self.operation.emit("compare")
            if self.group.count > 1:
                check_agreement(self.group, self.plan, self.staging, self.store.url, overwrite, self._files)
            yield

    def write_and_commit(self, attempt: Attempt) -> None:
        portion = write_portion(attempt.output, self.plan, self.staging, self.release)
        attempt.commit(portion.report(), portion.manifest)

    def release(self) -> None:
        """The caller's arrays and files are no longer needed."""
        if self.operation.background and self.blocked is None:
            self.blocked = time.perf_counter() - self.began
            self.operation.emit("returned")
        self._released.set()

    def stats(self) -> SaveStats:
        return stats_of(self.store, self.operation, self.began, self.blocked)

    @gc_paused()
    def _stage(
        self, tree: Any, metadata: Any, files: Files | None, prepare: Callable[[Save], None], background: bool
    ) -> None:
        operation = self.operation
        operation.background = background
        with operation.running():
            operation.emit("describe")
            self.plan, self.staging = describe_save(
                tree, metadata, files, self.store, self.group, self.options
            )
            self._held.callback(self.staging.close)
            self._files = [str(name) for name in files or ()]
            self.group.moved = self._held.enter_context(contextlib.closing(pending.Progress(operation))).moved
            prepare(self)
            operation.total = self.plan.nbytes
            operation.emit("stage")
            self.staged = self.staging.snapshot(self.plan, background=background)
            operation.emit("staged")

    def _run(self, write: Callable[[Save], SaveStats], handle: SaveHandle) -> SaveStats:
        with self._returning:  # starting sooner would compete for the GIL with the caller
            pass
        try:
            return write(self)
        except BaseException as error:
            if self._interrupted:  # the caller has had its own error
                return self.stats()
            if self.operation.background:
                handle._failed(error)
            raise
        finally:
            self._released.set()

    def _interrupt(self, task: Task[SaveStats] | None, error: BaseException) -> None:
        self._interrupted, self.operation.background = True, False
        if task is None or task.withdraw():
            with self._held, contextlib.closing(self.group):
                self.group.fail(error)
            self.operation.emit("dropped")
        else:
            self.group.cancel(error)
            task.wait(_STOPPING_SECONDS)


def stats_of(store: Store, operation: Operation, began: float, blocked: float | None) -> SaveStats:
    total = time.perf_counter() - began
    return SaveStats(
        path=store.url,
        nbytes=operation.committed or 0,
        blocked_seconds=total if blocked is None else blocked,
        total_seconds=total,
        engine=store.engine,
    )
