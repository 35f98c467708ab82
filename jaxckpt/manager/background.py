"""A manager's work in the background: the pending save, uploads, `on_commit` and deletions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jaxckpt.manager.local.tier import LocalTier
from jaxckpt.manager.local.uploads import Uploads
from jaxckpt.manager.retention import Retention
from jaxckpt.manager.step_save import StepSave
from jaxckpt.options import Options
from jaxckpt.processes.group import process
from jaxckpt.reporting.events import Event, Listener
from jaxckpt.saving.api import MakeAttempt
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.handle import SaveHandle
from jaxckpt.storage.metrics import with_metrics


class _Pending(NamedTuple):
    handle: SaveHandle
    over: threading.Event


class Background:
    """With several processes a failure is raised only by calls that all of them make, to stay in step."""

    def __init__(self, retention: Retention, tier: LocalTier | None, options: Options) -> None:
        self._retention, self._hook, self._tier, self._options = retention, retention.hook, tier, options
        self._lock = threading.RLock()
        self._pending: _Pending | None = None

    @property
    def idle(self) -> bool:
        """Whether no save is pending. Uploads do not count."""
        return (pending := self._pending) is None or pending.handle.done()

    def start(
        self,
        save: Callable[[list[Listener], MakeAttempt], SaveHandle],
        number: int,
        metrics: Mapping[str, float],
        overwrite: bool,
        may_exist: bool,
    ) -> None:
        """Start a step's `save`, to the local tier if there is one."""
        over = threading.Event()

        def notice_end(event: Event) -> None:
            if event.name == "finished":
                over.set()

        # In an `atexit` hook, nothing would wait for an upload.
        if self._tier and threading.main_thread().is_alive():
            handle = save([notice_end], self._tier.attempts(number, metrics, may_exist))
        else:
            self.finish_saves()
            around = StepSave(self._retention, number, overwrite, may_exist, process(self._options))
            scored = with_metrics(self._retention.store.child(str(number)), metrics)
            handle = save([notice_end, around, scored], Attempt)
        self._pending = _Pending(handle, over)

    def collect(self) -> None:
        """Wait for the pending save, and raise its failure."""
        if (pending := self._pending) is None or self._hook.calling:
            return
        try:
            pending.handle.wait()
        except BaseException:
            with self._lock:
                if pending.handle.done():
                    if self._pending is not pending:  # another thread has raised it
                        return
                    self._pending = None
            raise
        with self._lock:
            if self._pending is pending:
                self._pending = None

    def raise_known_failure(self) -> None:
        """For a process that is alone. It does not wait."""
        if self.idle:
            self.collect()
        self._hook.raise_failure()
        if uploads := self._uploads:
            uploads.raise_failure()

    def finish_saves(self) -> None:
        """Wait until the newest step is in the directory, or raise why it is not."""
        self.collect()
        if uploads := self._uploads:
            uploads.finish()

    def wait(self) -> None:
        """For all of it."""
        try:
            self.finish_saves()
        except Exception:
            self._wait_for_the_rest()
            raise
        self._wait_for_the_rest()
        self._hook.raise_failure()

    def settle(self, *, upload: int | Literal["all"] | None = None, retention: bool = False) -> None:
        """Before a query: wait for the pending save, and on request for a step's upload and for deletions."""
        if self._retention.asking:
            return
        alone = process(self._options)[1] == 1
        if alone:
            self.collect()
        elif (pending := self._pending) and not self._hook.calling:
            pending.over.wait()
        if upload is not None and (uploads := self._uploads):
            uploads.wait(None if upload == "all" else upload)
            if alone:
                uploads.raise_failure()
        if retention:
            self._retention.wait()

    @property
    def _uploads(self) -> Uploads | None:
        """None inside `on_commit`, which must not wait for the manager."""
        return self._tier.uploads if self._tier and not self._hook.calling else None

    def _wait_for_the_rest(self) -> None:
        if uploads := self._uploads:
            uploads.wait()
        self._hook.wait()
        self._retention.wait()
