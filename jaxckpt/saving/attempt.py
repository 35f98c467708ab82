"""One attempt to write a checkpoint, from the first look at the storage to the commit."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from jaxckpt.errors import CheckpointExistsError, CoordinationError, StorageError
from jaxckpt.format import layout
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Event, Operation
from jaxckpt.saving.payload import Payload
from jaxckpt.saving.pending import PathLock, Progress
from jaxckpt.sources.names import format_of
from jaxckpt.storage import commit
from jaxckpt.storage.base import Queue, Store, Write

_log = logging.getLogger("jaxckpt")
_NAME_CACHE_SECONDS = 65.0  # NFS and gcsfuse remember that a name is missing for up to 60
_CLAIM_SECONDS = 10.0  # between looks at the claim while writing
_STEP_MANIFEST = re.compile(rf"[0-9]+/{re.escape(layout.MANIFEST)}")


class Attempt:
    """Making one does no I/O and starts no thread. It must then be run or abandoned."""

    def __init__(
        self, store: Store, payload: Payload, group: ProcessGroup, overwrite: bool, operation: Operation
    ) -> None:
        self.store, self.payload, self.group = store, payload, group
        self.operation, self.overwrite = operation, overwrite
        self.lock = PathLock(store.url)
        self._id: str | None = None
        self._had_folder = self._closing = False
        self._claim_due = math.inf
        self._threads = contextlib.ExitStack()
        self._progress = Progress()
        group.moved = self._progress.moved
        operation.total = payload.nbytes
        operation.listeners.append(self._follow)

    def run(self) -> int:
        """Write and commit, with the other processes. Returns the bytes of the checkpoint's arrays."""
        try:
            with self.operation.running():
                nbytes = self.operation.committed = self._run()
        except BaseException as error:
            self.abandon(error)
            # A process that fails removes the attempt, which makes others fail for misleading reasons.
            cause = self.group.cause()
            if cause and isinstance(error, Exception) and str(cause) != str(error):
                raise cause from error
            raise
        try:
            self._close()
        except KeyboardInterrupt:  # finish the clean-up, or later saves would wait for ever
            self._close()
            raise
        return nbytes

    def abandon(self, error: BaseException) -> None:
        """Give up: tell the other processes, and remove what was written unless it may be the checkpoint."""
        try:
            removable = not self._closing and self.group.fail(error)
            self._threads.close()  # first, so that no file appears after the removal
            if removable and self.group.leave() and self._id:
                self._discard(self._id, error)
        finally:
            self._close()

    def _discard(self, attempt: str, error: BaseException) -> None:
        commit.discard(self.store, attempt, keep_folder=self._had_folder)

    def _start_queue(self) -> Queue:
        """Closing `_threads` stops the queue and the payload's threads."""
        queue = self._progress.queue = self._threads.enter_context(contextlib.closing(self.store.queue()))
        self._threads.callback(self.payload.stop)
        return queue

    def _run(self) -> int:
        group, store, enter = self.group, self.store, self.operation.emit
        enter("queue")
        self.lock.acquire(group.poll)
        queue = self._start_queue()

        enter("compare")
        if group.count > 1:
            self.payload.compare(group, store.url, self.overwrite)

        enter("begin")
        attempt, self._had_folder = group.agree(None, lambda _: self._begin(queue))
        self._id = attempt
        if group.index:
            self._await_root_group(attempt)
        try:
            enter("write")
            keys, written = self.payload.write(store, queue, attempt, self.operation)

            enter("sync")
            store.sync([layout.root_group(attempt), *keys])
            if group.count > 1:
                enter("gather")
            return self._commit(attempt, written)
        except StorageError as error:
            commit.explain(store, error)
            raise

    def _begin(self, queue: Queue) -> tuple[str, bool]:
        """On process 0: refuse a place that is taken, and write a file for the others to look for."""
        self._had_folder = self.store.is_folder("")
        self.operation.emit("claim")
        _refuse_taken(self.store, self.overwrite)
        self._id = self.payload.new_attempt()
        commit.claim(self.store, self._id)
        try:
            queue.write([Write(layout.root_group(self._id), [self.payload.root_group])]).result()
            self.operation.emit("claimed", self._id)
        except StorageError as error:
            commit.explain(self.store, error)
            raise
        self._claim_due = time.monotonic() + _CLAIM_SECONDS
        return self._id, self._had_folder

    def _follow(self, event: Event) -> None:
        if event.name == "progress":
            self.group.check()
            # The commit checks the claim too, but a job that wakes from a freeze should stop writing early.
            if self._id and time.monotonic() > self._claim_due:
                self._claim_due = time.monotonic() + _CLAIM_SECONDS
                commit.check_claim(self.store, self._id)
        elif event.name == "merge":
            self._claim_due = math.inf

    def _await_root_group(self, attempt: str) -> None:
        """On the other processes: raise unless they see the storage that process 0 does."""
        store, began, pause = self.store, time.monotonic(), 0.0
        patience = _NAME_CACHE_SECONDS if store.renames else 0  # a bucket's own answers are never stale
        while not store.exists(layout.root_group(attempt)):
            if time.monotonic() - began >= patience:
                raise CoordinationError(
                    f"The storage is not shared: process {self.group.index} cannot see what process 0 wrote "
                    f"at {store.url}.",
                    remedy="Save to a filesystem or bucket that every process reaches. If it is one, look "
                    "for another writer, or a mount that caches folders for over a minute.",
                    file=store.url,
                )
            if not pause:
                _log.warning(
                    "Process %d cannot yet see what process 0 wrote at %s. Waiting up to %g s, since a "
                    "network filesystem may remember that the folder was missing.",
                    self.group.index, store.url, patience,
                )  # fmt: skip
            pause = min(pause * 2 or 0.01, self.payload.options.timeout / 10, 1)
            time.sleep(pause)
            self.operation.advance()

    def _commit(self, attempt: str, written: Any) -> int:
        replaced = None

        def publish(reports: Sequence[Any]) -> int:
            nonlocal replaced
            self.operation.emit("merge")
            data, nbytes = self.payload.manifest(attempt, reports)
            self.group.seal()
            try:
                self.operation.emit("commit")
            except BaseException:
                commit.discard(self.store, attempt)  # after `seal`, no other process removes it
                raise
            replaced = commit.commit(self.store, attempt, data, overwrite=self.overwrite)
            return nbytes

        nbytes = self.group.agree(written, publish)
        if replaced:  # only now, since the others would take a long removal for a stall
            commit.discard(self.store, replaced)
        return nbytes

    def _close(self) -> None:
        self._closing = True
        self._threads.close()
        self.group.close()
        self.payload.close()
        self._progress.close()
        self.lock.release()


def _refuse_taken(store: Store, overwrite: bool) -> None:
    if overwrite and store.exists(layout.MANIFEST):
        return
    names = store.list(depth=2) or ()
    found, where = format_of(names), store.url
    if found is None and any(_STEP_MANIFEST.fullmatch(name) for name in names):
        raise CheckpointExistsError(
            f"{where} holds the steps of a run, which a checkpoint there would hide.",
            remedy="Save to a folder inside it, such as `final`, or through its CheckpointManager.",
        )
    if found == "jaxckpt" and not overwrite:
        raise commit.exists_error(store)
    if found and not overwrite:
        raise CheckpointExistsError(
            f"{where} holds a checkpoint in the {found} format.",
            remedy="Save to another path. With overwrite=True its files would stay, but `load` would ignore "
            "them.",
        )
