"""Copies one checkpoint, as an attempt like any save's."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.manifest import attempt_of, with_attempt
from jaxckpt.loading.verify import find_faults
from jaxckpt.manager import changes, directory
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Event, Listener, Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import some
from jaxckpt.saving import copies
from jaxckpt.saving.attempt import Attempt
from jaxckpt.sources.base import ReplacedError, Source
from jaxckpt.sources.own import open_own
from jaxckpt.sources.own_files import zarr_documents
from jaxckpt.storage import commit, metrics
from jaxckpt.storage.base import Queue, Store
from jaxckpt.storage.local import NO_SPACE

_log = logging.getLogger("jaxckpt")


def copy_checkpoint(source: Source, store: Store, overwrite: bool, options: Options) -> bool:
    """False if `store` has all of it already. Its metrics are brought up to date even so."""
    assert source.manifest is not None
    manifest, origin = source.manifest, source.manifest.attempt
    scores = metrics.read_metrics(source.store, origin)
    data = source.store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES) or b""
    if attempt_of(data) != origin:
        source.check_current()
        raise ReplacedError(f"{source.url} changed while it was being read. Read it again.")
    stored = copies.Stored(source.store, origin, copies.files_of_manifest(manifest), {}, manifest.files)

    there = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES) or b""
    existing = attempt_of(there)
    if existing and layout.same_origin(existing, origin) and with_attempt(there, existing, origin) == data:
        if copies.is_complete(store, existing, stored) and not (overwrite and _is_damaged(store, options)):
            if (old := metrics.read_metrics(store, existing)) != (new := old | scores):
                metrics.write_metrics(store, existing, new)
            _remove(store, _earlier_tries(store, existing), None)
            _finish(store, existing)
            return False
        overwrite, scores = True, metrics.read_metrics(store, existing) | scores  # which repairs it
    elif overwrite:
        commit.refuse_too_new(store)

    listeners: list[Listener] = [_Mark(store), metrics.with_metrics(store, scores)]
    with source.still_current(), Operation("copy", store.url, listeners) as operation:
        stored = stored._replace(documents=zarr_documents(source.store, manifest, options))
        _warn_of_other_files(stored)
        payload = _Copied(stored, data, sum([record.nbytes for record in manifest.arrays]), options)
        with progress_bar(f"Copying to {store.url}", operation, options):
            _ResumableAttempt(store, payload, ProcessGroup(), overwrite, operation).run()
    return True


@dataclass
class _Copied:
    """A `Payload`."""

    stored: copies.Stored
    data: bytes  # the source's manifest
    array_bytes: int
    options: Options

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    def compare(self, group: ProcessGroup, url: str, overwrite: bool) -> None:
        pass

    def new_attempt(self) -> str:
        return layout.attempt_for_copy(self.stored.attempt)

    @property
    def root_group(self) -> bytes:
        return self.stored.documents[layout.root_group(self.stored.attempt)]

    def write(self, store: Store, queue: Queue, attempt: str, operation: Operation) -> tuple[list[str], Any]:
        left = {file.key: file for file in self.stored.data}
        earlier = _earlier_tries(store, attempt)
        keys = [
            layout.in_attempt(left.pop(file.key).key, attempt)
            for other in earlier
            for file in copies.reuse(store, other, attempt, list(left.values()), operation)
        ]
        _remove(store, earlier, operation.advance)
        rest = self.stored._replace(data=list(left.values()))
        return keys + copies.copy_files(rest, store, queue, attempt, operation), None

    def stop(self) -> None:
        pass

    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[bytes, int]:
        return with_attempt(self.data, self.stored.attempt, attempt), self.array_bytes

    def close(self) -> None:
        pass


class _ResumableAttempt(Attempt):
    """After Ctrl-C or a failure of the storage, its files stay for the next `copy` to reuse."""

    def _discard(self, attempt: str, error: BaseException) -> None:
        temporary = isinstance(error, StorageError) and error.errno not in NO_SPACE
        if isinstance(error, commit.OtherWriterError | ReplacedError) or not (
            temporary or isinstance(error, KeyboardInterrupt)
        ):
            super()._discard(attempt, error)


@dataclass
class _Mark:
    """Marks the folder as unfinished, or in a run a copy that is cut short would look like a damaged step."""

    store: Store
    _attempt: str | None = None

    def __call__(self, event: Event) -> None:
        if event.name == "claimed":
            self._attempt = event.detail
        if event.name in ("claim", "claimed"):  # twice, since another writer's sweep may take the first
            if not self.store.exists(layout.MANIFEST) and not self.store.exists(directory.UNFINISHED):
                changes.mark(self.store)
        elif event.name == "ended":
            _finish(self.store, None if event.detail else self._attempt)


def _is_damaged(store: Store, options: Options) -> bool:
    copy = open_own(store, options)
    return copy is None or bool(find_faults(copy, options))


def _earlier_tries(store: Store, attempt: str) -> dict[str, list[str]]:
    """The other copies of the same save in this folder, each with its metrics files."""
    found: dict[str, list[str]] = {}
    for name in store.list(depth=1) or ():
        other = layout.attempt_of_folder(name) or layout.attempt_of_metrics(name)
        if other and other != attempt and layout.same_origin(other, attempt):
            found.setdefault(other, []).extend([] if name.endswith("/") else [name])
    return found


def _remove(store: Store, attempts: Mapping[str, Sequence[str]], progress: directory.Progress) -> None:
    for attempt in commit.unused(store, attempts):
        commit.remove(store, attempt, attempts[attempt], progress)


def _finish(store: Store, attempt: str | None) -> None:
    with contextlib.suppress(StorageError, CorruptCheckpointError):  # a mark that stays does no harm
        if store.exists(directory.UNFINISHED):
            changes.unmark(store, attempt)


def _warn_of_other_files(stored: copies.Stored) -> None:
    folder = layout.data_folder(stored.attempt)
    inside = [
        f"{folder}/{name}"
        for name in stored.store.list(folder) or ()
        if not (name.endswith("/") or layout.is_ours(name) or name.removeprefix(layout.FILES) in stored.files)
    ]
    beside = [
        name
        for name in stored.store.list(depth=1) or ()
        if name not in (layout.MANIFEST, directory.UNFINISHED)
        and not (layout.attempt_of_folder(name) or layout.attempt_of_metrics(name))
    ]
    warn_not_copied(stored.store, beside + inside, "the checkpoint")


def warn_not_copied(store: Store, names: Sequence[str], what: str) -> None:
    if names:
        _log.warning("Not copied from %s, since they are not part of %s: %s.", store.url, what, some(names))
