"""Saves a step to the local tier: each process writes its portion to its own host."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Mapping, Sequence

from jaxckpt.errors import StorageError
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import Folder, Saved
from jaxckpt.manager.local.steps import LocalStep
from jaxckpt.manager.local.uploads import Admission, Uploads
from jaxckpt.manager.step_save import name_step
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Event, Operation
from jaxckpt.reporting.text import size_text
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.payload import TreePayload
from jaxckpt.storage.base import Store
from jaxckpt.storage.failures import failure

_log = logging.getLogger("jaxckpt")
_SMALL_FILES = 2**20  # bytes that a portion needs besides its arrays'


class LocalAttempt(Attempt):
    """Nothing commits here. The attempt ends when every process has written its portion, or failed to.

    If any failed, it goes on until the step's upload has ended, which takes the rest from the snapshot.
    """

    def __init__(
        self,
        uploads: Uploads,
        number: int,
        metrics: Mapping[str, float],
        may_exist: bool,
        store: Store,
        payload: TreePayload,
        group: ProcessGroup,
        overwrite: bool,
        operation: Operation,
    ) -> None:
        super().__init__(uploads.run, payload, group, overwrite, operation)
        self._uploads, self._tree, self._url = uploads, payload, store.url
        self._step = LocalStep(number, "", metrics, overwrite, may_exist)
        if operation.called:
            self._step.began = operation.called
        operation.url = uploads.run.url
        operation.listeners.append(self._follow)

    def abandon(self, error: BaseException) -> None:
        try:
            removable = not self._closing and self.group.fail(error)
            self._threads.close()
            if removable and self._step.folders:
                self._uploads.withdraw(self._step)
        finally:
            self._close()

    def _run(self) -> int:
        group, step, enter = self.group, self._step, self.operation.emit
        enter("queue")
        self.lock.acquire(group.poll)
        enter("compare")
        if group.count > 1:
            self._tree.compare(group, self._url, self.overwrite)
        enter("begin")
        step.attempt = group.agree(None, lambda _: self._tree.new_attempt())
        folder = Folder(step.number, step.attempt, group.index)
        step.folders = [folder]
        self._uploads.offer(step)
        try:
            self._write(folder)
        except StorageError as error:
            if error.file in [file.where for file in self._tree.plan.side_files.values()]:
                raise  # the user's own file is at fault
            _log.warning(
                "Step %d goes straight to %s, since the local folder failed. %s",
                step.number, self._url, error.problem,
            )  # fmt: skip
            step.unwritten = self._tree
        self._threads.close()
        enter("gather")
        decision = Admission(*group.agree(step.unwritten is None, self._decide))
        self._closing = True  # the queue has the step now
        group.close()
        if not decision.whole:
            enter("dropped")  # the upload has the log line and the stall warnings
        self._uploads.admit(step, decision)
        step.unwritten = None
        return sum([array.info.nbytes for array in self._tree.plan.arrays])

    def _write(self, folder: Folder) -> None:
        step, tree, enter = self._step, self._tree, self.operation.emit
        store = self.store = self._uploads.run.child(folder.name)
        free = self._uploads.run.free_space()
        if free is not None and not tree.options.compression and free < tree.nbytes + _SMALL_FILES:
            cause = f"It has {size_text(free)} free, and needs {size_text(tree.nbytes)}"
            raise failure(store.url, "write", cause, "", errno.ENOSPC)
        enter("write")
        keys, _ = tree.write(store, self._start_queue(), folder.attempt, self.operation)
        enter("sync")
        if keys:  # otherwise the folder does not exist yet
            store.sync(keys)
        assert tree.portion is not None
        saved = Saved(folder, tree.portion, step.metrics, step.overwrite)
        folders.write(self._uploads.run, saved)
        step.held, step.first = [saved], tree.portion

    def _decide(self, written: Sequence[bool]) -> Admission:
        self.group.seal()
        return self._uploads.decide(self._step, all(written))

    def _follow(self, event: Event) -> None:
        if event.name == "returned":
            self._step.blocked = time.perf_counter() - self._step.began
        elif event.name == "ended" and event.detail is not None:
            name_step(event.detail, self._step.number)
