"""The commit rule, the same on every storage: a checkpoint is whatever attempt its manifest names.

Writers need no lock to keep out of each other's way. An attempt holds a claim from before its first file. To
commit, it stages a file and then checks the claim. To remove it, another writer deletes the claim and then
looks for the staged file. Whichever comes second sees the other.

Replacing and deleting a manifest are conditional. A bucket checks the condition itself. On a filesystem each
is a rename that another writer can spoil, and each writer prepares its own before it spoils the others'.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from jaxckpt.errors import CheckpointExistsError, CoordinationError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.manifest import Manifest, TooNewError, attempt_of, decode_manifest
from jaxckpt.storage.base import InDoubtError, NotDurableError, Store
from jaxckpt.storage.local import NO_SPACE

_log = logging.getLogger("jaxckpt")
_MOST_SWAPS = 100

Fate = Literal["removed", "committed", "committing", "failed"]


class OtherWriterError(CoordinationError, StorageError):
    """Another program changed the checkpoint's folder, and this one gave way."""


class _ChangedError(Exception):
    """A file no longer holds what a `swap` expects."""


def other_writer(store: Store, did: str) -> OtherWriterError:
    return OtherWriterError(
        f"Another writer is using {store.url}, and {did}.",
        remedy="Let one job write there at a time. Look for an earlier job that is still running, and for "
        "hosts that have not called jax.distributed.initialize().",
        file=store.url,
    )


def claim(store: Store, attempt: str) -> None:
    """Begin an attempt. This comes before any other file of it."""
    note = f"This attempt may commit while this file exists. It began at {time.time():.0f}.\n".encode()
    store.put(layout.claim(attempt), note, staging=layout.staged_manifest(attempt))


def began(store: Store, attempt: str) -> float:
    """When the writing of an unused attempt began, in Unix seconds. A copy's id has its original's time."""
    found = re.search(rb"began at ([0-9]{1,12})\.", store.read(layout.claim(attempt), 0, 2**10) or b"")
    return max(float(found[1]) if found else 0, layout.attempt_started(attempt))


def check_claim(store: Store, attempt: str) -> None:
    """Raise if another writer has begun to remove the attempt."""
    # NFS answers `exists` from its cache, but asks the server when a file is opened.
    if store.read(layout.claim(attempt)) is None:
        raise _removed(store)


def explained(store: Store, attempt: str, error: BaseException) -> BaseException:
    """The error to raise for `error`. If a folder of the attempt went missing, another writer removed it."""
    if not (
        isinstance(error, StorageError) and error.errno in (errno.ENOENT, errno.ESTALE) and store.renames
    ):
        return error
    # Not if the checkpoint's own folder cannot be made, or if the file is one that was being copied.
    return _removed(store) if attempt and f"{error.file}{os.sep}".startswith(store.url + os.sep) else error


def commit(
    store: Store, attempt: str, manifest: bytes, *, overwrite: bool, only: str | None = None
) -> str | None:
    """Publish the manifest of a claimed attempt whose data is written and synced.

    Returns the attempt that it replaced, if any, for the caller to `discard`. With `only`, it replaces that
    attempt or none, and gives way to any other writer.
    On failure the caller must delete nothing. The attempt is discarded here, unless it may be the checkpoint.
    """
    staged, old, sent = layout.staged_manifest(attempt), None, False

    def ready() -> None:
        nonlocal old, sent
        beside = attempts_in(store.list(depth=1) or ()) if overwrite and store.renames else ()
        old = _understood(store, _manifest(store)) if overwrite else None
        rivals = [other for other in beside if other != attempt and (old is None or other != old.attempt)]
        if only and (old is None or old.attempt != only or rivals):
            raise other_writer(store, "changed the checkpoint meanwhile")
        # A paused copy of the old checkpoint, such as a slim one, must not take this one's place.
        if copies := [other for other in rivals if old and layout.same_origin(other, old.attempt)]:
            store.delete([layout.staged_manifest(other) for other in copies])
        if not store.renames:  # nothing can stop the request, so others must know when it could succeed
            store.put(staged, _replacing(old))
        check_claim(store, attempt)
        if store.renames and old:  # or a deletion of the old checkpoint could take this one's manifest
            store.delete([layout.withdrawal_folder(old.attempt) + "/"])
        sent = True

    try:
        published = store.publish(layout.MANIFEST, manifest, staging=staged, replace=overwrite, ready=ready)
    except NotDurableError:
        raise  # the old attempt stays too, since a loss of power could bring its manifest back
    except StorageError as error:
        if not sent:
            discard(store, attempt)
            raise
        _settle(store, attempt, error, overwrite)
    else:
        if not published:
            _settle(store, attempt, None, overwrite)
    # A request to create the manifest can arrive after another writer has saved and deleted a checkpoint.
    if not store.renames and not store.exists(layout.root_group(attempt)) and withdraw(store, attempt):
        discard(store, attempt)
        raise _removed(store)
    with contextlib.suppress(StorageError):  # they are harmless, and are removed with the attempt
        store.delete([layout.claim(attempt), staged], ordered=False)
    return old.attempt if old and old.attempt != attempt else None


def _settle(store: Store, attempt: str, error: StorageError | None, overwrite: bool) -> None:
    """Return if a publish that failed, or found the name taken, took effect after all. Otherwise raise.

    When a reply is lost, the request that is sent again collides with its own first copy.
    """
    try:
        found = winner(store)
    except StorageError as unreadable:
        error = error or unreadable
        error.add_note("The save may have committed, so its files were kept.")
        raise error from None
    if found == attempt:
        store.sync([layout.MANIFEST])
        return
    in_doubt = isinstance(error, InDoubtError)
    if not in_doubt:
        discard(store, attempt)
    if error is None and overwrite:
        raise other_writer(store, "changed the checkpoint while this save was committing")
    if error is None or (found is not None and not overwrite):
        raise exists_error(store, " Another writer saved it during this save.") from error
    if in_doubt:
        error.add_note("The save may yet commit, so its files were kept.")
    raise error


def withdraw(store: Store, attempt: str | None, wanted: Callable[[], bool] = lambda: True) -> bool:
    """Remove the manifest if it is `wanted`, unless it has come to name another attempt. Says whether it did.

    However long this writer pauses, it cannot remove a manifest that has taken that one's place. The caller
    calls `sync_folder`, and then removes the data.
    """

    def ready() -> bool:
        if not wanted():
            return False
        if store.renames:
            attempts = attempts_in(store.list(depth=1) or ())
            store.delete([layout.staged_manifest(other) for other in attempts if other != attempt])
        return (data := _manifest(store)) is not None and attempt_of(data) in (attempt, None)

    return store.withdraw(layout.MANIFEST, staging=layout.withdrawn_manifest(attempt), ready=ready)


def swap(store: Store, key: str, old: bytes | None, new: bytes) -> bool:
    """Make a small file hold `new` if it holds `old`, or is missing if that is None, in one durable step.

    False means that another writer got in the way, and perhaps has since built on `new`. So read again, and
    repeat only a change that can be made twice.
    """
    stem = posixpath.splitext(key)[0]
    folder, staged = posixpath.dirname(key), f"{stem}.{os.urandom(6).hex()}.tmp"
    rivals = re.compile(re.escape(stem) + r"\.[0-9a-f]{12}\.tmp")

    def ready() -> None:
        if store.renames:
            keys = (posixpath.join(folder, name) for name in store.list(folder, 1) or ())
            store.delete([other for other in keys if other != staged and rivals.fullmatch(other)])
        if store.read(key) != old:
            raise _ChangedError

    try:
        return store.publish(key, new, staging=staged, replace=True, ready=ready)
    except _ChangedError:
        return False
    except StorageError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or error.file != store.where(key):
            raise
        return False


def update(store: Store, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
    """`swap` a file for `change` of it, until no other writer gets in the way. Returns what it then held."""
    for tries in range(_MOST_SWAPS):
        new = change(old := store.read(key))
        if new == old or swap(store, key, old, new):
            return new
        time.sleep(random.SystemRandom().uniform(0, min(0.002 * 2**tries, 1)))
    raise other_writer(store, f"kept changing {key}")


def exists_error(store: Store, more: str = "") -> CheckpointExistsError:
    """The error for a save that finds a checkpoint in its place."""
    return CheckpointExistsError(
        f"A checkpoint already exists at {store.url}.{more}",
        remedy="Save to another path, or pass overwrite=True to replace it.",
        file=store.url,
    )


def discard(
    store: Store, attempt: str, *, keep_folder: bool = False, progress: Callable[[], None] | None = None
) -> None:
    """Remove an attempt that no manifest names, or ever will: one's own, or one that was replaced.

    The checkpoint's own folder goes too if that empties it, unless `keep_folder`. A failure is only logged.
    """
    try:
        _remove(store, attempt, _files(store, attempt, progress), [layout.metrics_file(attempt)], progress)
        if not keep_folder:
            store.delete(["/"])
    except Exception as error:
        where = store.where(layout.data_folder(attempt))
        _log.warning("Left the unused folder %s, which `jaxckpt clean` removes. %s", where, error)


def attempts_in(names: Iterable[str]) -> list[str]:
    """The attempts that have a folder in this listing."""
    return [found for name in names if name.endswith("/") and (found := layout.attempt_of_folder(name))]


def unused(store: Store, attempts: Collection[str]) -> list[str]:
    """Those of `attempts` that the checkpoint does not need. A running save is among them.

    A manifest that this release cannot fully understand needs them all.
    """
    if not attempts or (data := _manifest(store)) is None:
        return list(attempts)
    manifest = _understood(store, data)
    return [attempt for attempt in attempts if manifest and attempt != manifest.attempt]


def may_commit(store: Store, attempt: str) -> bool:
    """Whether a request that would commit the attempt may be on its way, and cannot be stopped."""
    staged = None if store.renames else store.read(layout.staged_manifest(attempt))
    return staged is not None and staged == _replacing(_understood(store, _manifest(store)))


def remove(
    store: Store, attempt: str, metrics: Sequence[str] = (), progress: Callable[[], None] | None = None
) -> Fate:
    """Stop an `unused` attempt from committing and remove it, with those of its `metrics` files.

    Its writer may be running. Only files that were seen before the claim was taken are removed, since a claim
    that is missing may also be one that has not been made yet.
    """
    names = _files(store, attempt, progress)
    store.delete([layout.claim(attempt), *[layout.staged_manifest(attempt)] * store.renames])
    if may_commit(store, attempt):
        return "committing"
    if not unused(store, [attempt]):
        return "committed"
    sync_folder(store)  # or a loss of power could bring back a manifest with no data
    _remove(store, attempt, names, metrics, progress)
    return "failed" if store.list(layout.data_folder(attempt), 1) else "removed"


def sync_folder(store: Store) -> None:
    """Make the names in the checkpoint's folder durable, unless another writer has removed it."""
    try:
        store.sync([layout.MANIFEST])
    except StorageError as error:
        if error.errno != errno.ENOENT:
            raise


def winner(store: Store) -> str | None:
    """The attempt that the manifest names, or None if that is missing or damaged."""
    return attempt_of(_manifest(store) or b"")


def current(store: Store) -> Manifest | None:
    """The manifest, or None if there is none. It raises if this release cannot fully understand it."""
    data = _manifest(store)
    return None if data is None else decode_manifest(data, store.where(layout.MANIFEST))


def refuse_too_new(store: Store) -> Manifest | None:
    """The manifest, unless a later release wrote it. A damaged one may be deleted or replaced on request."""
    try:
        return current(store)
    except TooNewError:
        raise
    except CorruptCheckpointError:
        return None


def own_files(store: Store, attempt: str, names: Collection[str]) -> list[str]:
    """Those of the `names` below an attempt's folder that jaxckpt wrote."""
    given: set[str] = set()
    if any(name.startswith(layout.FILES) for name in names):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            index = store.read(layout.files_index(attempt), 0, limits.MANIFEST_BYTES)
            given = {layout.FILES + name for name in json.loads(index or b"")}
    return [name for name in names if name in given or layout.is_ours(name)]


def _manifest(store: Store) -> bytes | None:
    data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES)
    if data is None and (store.is_link(layout.MANIFEST) or store.is_folder(layout.MANIFEST)):
        return b""  # such as a link to a disk that is not mounted
    return data


def _understood(store: Store, data: bytes | None) -> Manifest | None:
    with contextlib.suppress(CorruptCheckpointError):
        return None if data is None else decode_manifest(data, store.url)
    return None


def _replacing(old: Manifest | None) -> bytes:
    return f"replaces {old.attempt if old else 'nothing'}\n".encode()


def _files(store: Store, attempt: str, progress: Callable[[], None] | None) -> list[str]:
    return sorted(store.entries(layout.data_folder(attempt), progress=progress) or ())


def _remove(
    store: Store,
    attempt: str,
    names: Sequence[str],
    metrics: Sequence[str],
    progress: Callable[[], None] | None,
) -> None:
    folder, root = layout.data_folder(attempt), layout.root_group(attempt)
    files = [f"{folder}/{name}" for name in own_files(store, attempt, names) if name != layout.FILES_INDEX]
    if root in files:  # first, so that an attempt which has it has everything
        files.remove(root)
        store.delete([root])
    folders = [*(f"{folder}/{name}" for name in reversed(names) if name.endswith("/")), f"{folder}/"]
    batch = 8 if store.cheap_requests else 4000  # between reports of progress; a bucket deletes in bulk

    def delete(keys: list[str]) -> None:
        for start in range(0, len(keys), batch):
            store.delete(keys[start : start + batch], ordered=keys is folders)
            if progress:
                progress()

    delete([*files, *metrics])
    # The index stays while a writer that is still running adds files that it names.
    index = [layout.FILES_INDEX]
    if index[0] in names and own_files(store, attempt, _files(store, attempt, progress)) == index:
        _sync_side_files(store, attempt, names)
        delete([layout.files_index(attempt)])
    delete(folders)


def _sync_side_files(store: Store, attempt: str, names: Sequence[str]) -> None:
    """Make their removal durable. One that a loss of power brought back without the index would stay."""
    inner = [name for name in names if name.startswith(layout.FILES) and name.endswith("/")]
    try:
        store.sync([f"{layout.data_folder(attempt)}/{name}" for name in ["", *inner]])
    except StorageError as error:
        # Another writer is removing the attempt too, or the disk is full, where deletion must still work.
        if error.errno not in {errno.ENOENT, errno.ESTALE, *NO_SPACE}:
            raise


def _removed(store: Store) -> OtherWriterError:
    return other_writer(store, "removed the files of this save before it could finish")
