"""Copies one checkpoint, as an attempt like any save's."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.manifest import Manifest, attempt_of, with_attempt
from jaxckpt.loading.verify import find_faults
from jaxckpt.manager import changes, directory
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import some
from jaxckpt.saving import copies
from jaxckpt.saving.attempt import Attempt
from jaxckpt.sources.base import ReplacedError, Source
from jaxckpt.sources.own import open_own, zarr_documents
from jaxckpt.storage import commit, metrics
from jaxckpt.storage.base import Store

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
    if _has_copy(store, manifest, scores, overwrite, options):
        return False

    with source.still_current(), Operation("copy", store.url) as operation:
        documents = zarr_documents(source.store, manifest, options)
        stored = copies.Stored(
            source.store, origin, copies.files_of_manifest(manifest), documents, manifest.files
        )
        _warn_of_other_files(stored)
        operation.total = stored.nbytes
        attempt = Attempt(
            store, ProcessGroup(), operation, options, overwrite=overwrite, metrics=scores, origin=origin,
            root_group=stored.root_group, resumable=True,
        )  # fmt: skip
        with progress_bar(f"Copying to {store.url}", operation, options), changes.marked(attempt):
            earlier = _earlier_tries(store, attempt.id)
            for other in earlier:
                intact = copies.intact(store, other, stored.data, operation)
                stored = stored.without(copies.duplicate(intact, other, attempt.output))
            _remove(store, earlier, operation.advance)
            copies.copy_files(stored, attempt.output)
            attempt.commit(None, lambda new, _: (manifest, with_attempt(data, origin, new)))
    return True


def _has_copy(
    store: Store, source: Manifest, scores: Mapping[str, float], overwrite: bool, options: Options
) -> bool:
    """A whole copy of a step that has since been slimmed counts, but a slim copy of a whole step does not."""
    there = commit.refuse_too_new(store)
    if there is None or not layout.same_origin(there.attempt, source.attempt):
        return False
    if there.slim > source.slim or not copies.is_complete(store, there):
        return False
    if overwrite and _is_damaged(store, options):
        return False
    if scores:
        metrics.add_metrics(store, there.attempt, scores)
    _remove(store, _earlier_tries(store, there.attempt), None)
    with contextlib.suppress(StorageError, CorruptCheckpointError):  # a mark that stays does no harm
        if store.exists(layout.UNFINISHED):
            changes.unmark(store, there.attempt)
    return True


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
        if name not in (layout.MANIFEST, layout.UNFINISHED)
        and not (layout.attempt_of_folder(name) or layout.attempt_of_metrics(name))
    ]
    warn_not_copied(stored.store, beside + inside, "the checkpoint")


def warn_not_copied(store: Store, names: Sequence[str], what: str) -> None:
    if names:
        _log.warning("Not copied from %s, since they are not part of %s: %s.", store.url, what, some(names))
