"""The transaction in which every checkpoint is written: a save, a step, an upload, a copy or a slim step.

    with Attempt(store, group, operation, options) as attempt:  # leaving without a commit removes it
        portion = write_portion(attempt.output, plan, staging)
        attempt.commit(portion.report(), portion.manifest)

Every process of the group enters it, and writes its own files. Process 0 claims and commits.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxckpt.errors import CheckpointExistsError, CoordinationError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.manifest import Manifest
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import printable
from jaxckpt.saving import pending
from jaxckpt.sources.names import folder_format, format_of_file, format_of_suffix, is_run
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store, Write
from jaxckpt.storage.local import NO_SPACE
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.metrics import add_metrics, read_metrics, write_metrics

# From an attempt's id and each process's report: its manifest, and that encoded.
MakeManifest = Callable[[str, Sequence[Any]], tuple[Manifest, bytes]]

_log = logging.getLogger("jaxckpt")
_NAME_CACHE_SECONDS = 65.0  # NFS and gcsfuse remember that a name is missing for up to 60
_CLAIM_SECONDS = 10.0  # between looks at the claim while writing
# What zarr, transformers, diffusers and PEFT load when they are given the folder.
_LOADED_BY_OTHERS = re.compile(r"zarr\.json|\.z[a-z]+|([a-z]+_)*model\b.*|.*\.(safetensors|distcp)")


class Output:
    """Where one process writes the files of an attempt. Closing it ends the threads that write."""

    def __init__(self, store: Store, attempt: str, operation: Operation) -> None:
        self.store, self.attempt, self.operation = store, attempt, operation
        self.keys: list[str] = []  # of the files written, whose names are durable after `sync`
        self.threads = contextlib.ExitStack()
        self.queue = self.threads.enter_context(contextlib.closing(store.queue()))

    def sync(self) -> None:
        self.operation.emit("sync")
        if self.keys:  # otherwise the folder may not exist
            self.store.sync(self.keys)

    def close(self) -> None:
        self.threads.close()


class Attempt:
    """Only process 0's keyword arguments count.

    Args:
        overwrite: Replace any checkpoint of ours that is there.
        metrics: Committed with the tree.
        origin: The attempt that this one is a copy of. It replaces any other copy, even without `overwrite`.
        only: Replace this attempt or none, and give way to any other writer.
        root_group: The first file, which shows the other processes that they see the same storage.
        resumable: Keep the files after Ctrl-C or a failure of the storage, for the next try to reuse.
    """

    output: Output

    def __init__(
        self,
        store: Store,
        group: ProcessGroup,
        operation: Operation,
        options: Options,
        *,
        overwrite: bool = False,
        metrics: Mapping[str, float] | None = None,
        origin: str | None = None,
        only: str | None = None,
        root_group: bytes = zarr_metadata.GROUP,
        resumable: bool = False,
    ) -> None:
        self.store, self.group, self.operation = store, group, operation
        self.id = ""
        self.manifest: Manifest | None = None  # on process 0, once it has committed
        self._timeout, self._overwrite, self._metrics = options.timeout, overwrite, metrics or {}
        self._origin, self._only, self._root_group, self._resumable = origin, only, root_group, resumable
        self._had_folder = self._committed = False
        self._claim_due: float | None = None
        self._stop = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self.operation.emit("begin")
            self._stop.enter_context(pending.writing(self.store.url))
            self.id, self._had_folder = self.group.agree(None, lambda _: self._claim())
            if self.group.index:
                self._start_output()
                self._await_root_group()
            self.operation.emit("write")
        except BaseException as error:
            self._abandon(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._committed:
            self._abandon(error or CoordinationError("The attempt was given up."))
        self._stop.close()

    def commit(self, report: Any, make_manifest: MakeManifest) -> None:
        """Once this process has written. `report` is plain data, for `make_manifest` on process 0."""
        replaced = None

        def publish(reports: Sequence[Any]) -> int:
            nonlocal replaced
            self._claim_due = None
            self.operation.emit("merge")
            manifest, data = make_manifest(self.id, reports)
            self.group.seal()
            try:
                self.operation.emit("commit")
            except BaseException:
                commit.discard(self.store, self.id)  # after `seal`, no other process removes it
                raise
            replaced = commit.commit(self.store, self.id, data, overwrite=self._overwrite, only=self._only)
            self.manifest = manifest
            return sum([record.nbytes for record in manifest.arrays])

        self.output.sync()
        if self.group.count > 1:
            self.operation.emit("gather")
        self.operation.committed = self.group.agree(report, publish)
        self._committed = True
        if replaced:  # only now, since the others would take a long removal for a stall
            self._carry_metrics(replaced)
            commit.discard(self.store, replaced)

    def _claim(self) -> tuple[str, bool]:
        store = self.store
        self._had_folder = store.is_folder("")
        self.operation.emit("claim")
        self._overwrite = self._holds_copy() or _may_replace(store, self._overwrite)
        self.id = layout.attempt_for_copy(self._origin) if self._origin else layout.new_attempt()
        self._start_output()
        commit.claim(store, self.id)
        self.output.queue.write([Write(layout.root_group(self.id), [self._root_group])]).result()
        if self._metrics:
            write_metrics(store, self.id, self._metrics)
        self.operation.emit("claimed", self.id)
        self._claim_due = time.monotonic() + _CLAIM_SECONDS
        self.operation.checks.append(self._check_claim)
        return self.id, self._had_folder

    def _holds_copy(self) -> bool:
        return bool(self._origin and layout.same_origin(commit.winner(self.store), self._origin))

    def _start_output(self) -> None:
        self.output = self._stop.enter_context(
            contextlib.closing(Output(self.store, self.id, self.operation))
        )
        self.output.keys.append(layout.root_group(self.id))

    def _check_claim(self) -> None:
        """The commit checks it too, but a job that wakes from a freeze should stop writing early."""
        if self._claim_due and time.monotonic() > self._claim_due:
            self._claim_due = time.monotonic() + _CLAIM_SECONDS
            commit.check_claim(self.store, self.id)

    def _await_root_group(self) -> None:
        """On the other processes: raise unless they see the storage that process 0 does."""
        store, began, pause = self.store, time.monotonic(), 0.0
        patience = _NAME_CACHE_SECONDS if store.renames else 0  # a bucket's own answers are never stale
        while not store.exists(layout.root_group(self.id)):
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
            pause = min(pause * 2 or 0.01, self._timeout / 10, 1)
            time.sleep(pause)
            self.operation.advance()

    def _carry_metrics(self, replaced: str) -> None:
        """A copy takes over the metrics that were set while it was being written."""
        if layout.same_origin(replaced, self.id):
            with contextlib.suppress(CorruptCheckpointError):
                old = read_metrics(self.store, replaced)
                if new := {k: v for k, v in old.items() if repr(v) != repr(self._metrics.get(k))}:
                    add_metrics(self.store, self.id, new)

    def _abandon(self, error: BaseException) -> None:
        """Tell the other processes, and remove what was written unless it may be the checkpoint."""
        self._claim_due = None
        cause = commit.explained(self.store, self.id, error)
        try:
            removable = self.group.fail(cause)
        finally:
            self._stop.close()  # first, so that no file appears after the removal
        if removable and self.group.leave() and self.id and not (self._resumable and _is_temporary(cause)):
            commit.discard(self.store, self.id, keep_folder=self._had_folder)
        if cause is not error:
            raise cause from error


def open_destination(path: str | os.PathLike[str], options: Options) -> Store:
    store = open_store(path, options)
    if suffix := format_of_suffix(store.url):
        raise ValueError(
            f"{printable(store.url)} ends in .{suffix}, but would be a folder in jaxckpt's own format.\n"
            "Leave out the suffix. For safetensors or Zarr, use jaxckpt.convert or jaxckpt.export."
        )
    return store


def _is_temporary(error: BaseException) -> bool:
    plain = type(error) is StorageError and error.errno not in NO_SPACE
    return plain or isinstance(error, KeyboardInterrupt)


def _may_replace(store: Store, overwrite: bool) -> bool:
    """`overwrite`. It raises for what a checkpoint there would hide, or leave for other libraries to load."""
    names = [name for name in store.list(depth=2) or () if not layout.attempt_of_folder(name.split("/")[0])]
    others = [name for name in names if name.rstrip("/") != layout.MANIFEST]
    if len(others) < len(names) and not overwrite:
        raise commit.exists_error(store)
    if len(others) == len(names) and is_run(others):
        raise CheckpointExistsError(
            f"{store.url} holds the steps of a run, which a checkpoint there would hide.",
            remedy="Save to a folder inside it, such as `final`, or through its CheckpointManager.",
        )
    loose = (format_of_file(name) for name in others if "/" not in name and _LOADED_BY_OTHERS.fullmatch(name))
    if found := folder_format(others) or next(filter(None, loose), None):
        raise CheckpointExistsError(
            f"{store.url} holds a checkpoint in the {found} format, which jaxckpt does not overwrite.",
            remedy="Save to another path, or first remove that checkpoint with another tool.",
            file=store.url,
        )
    return overwrite
