"""Overwrites a checkpoint in a format whose files have fixed names."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from jaxckpt.converting import destination
from jaxckpt.converting.destination import NEW, OLD, UNFINISHED, folders_of
from jaxckpt.converting.weights import MARKERS, weights_in
from jaxckpt.errors import CheckpointExistsError, StorageError
from jaxckpt.options import Options
from jaxckpt.reporting.text import printable
from jaxckpt.runtime.streaming import batched
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage import streamed
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")


@contextlib.contextmanager
def replaced(store: Store, format: str, options: Options) -> Iterator[Store]:
    """An empty folder to write. Once the block has filled it, its files take the place of those in `store`.

    The old ones are set aside until the new are all in place, and are put back after a failure.
    """
    with destination.locked(store):
        try:
            yield store.child(NEW)
            keys = [key for key in _files(store) if not key.startswith(UNFINISHED)]
            old, new = weights_in(store, format, keys), _files(store.child(NEW))
            _require_free(store, new, set(keys) - set(old))
            if len(new) == 1 and old == new:
                _move(store, new, f"{NEW}/", "", options)  # in one step
            else:
                _swap(store, old, new, options)
        finally:
            _discard(store, NEW)


def _require_free(store: Store, new: Sequence[str], others: set[str]) -> None:
    folders = {folder[:-1] for folder in folders_of(others)}
    clashes = (others | folders).intersection(new) | others.intersection(f[:-1] for f in folders_of(new))
    if clashes:
        where = store.where(min(clashes))
        raise CheckpointExistsError(
            f"{where} is in the way, and is not part of the weights that are replaced.",
            remedy="Move it, or write to another path.",
            file=where,
        )


def _swap(store: Store, old: Sequence[str], new: Sequence[str], options: Options) -> None:
    def move(keys: Sequence[str], source: str, target: str) -> None:
        """Move markers out first and in last, so that a mix of old and new files never looks complete."""
        markers, rest = [key for key in keys if key in MARKERS], [key for key in keys if key not in MARKERS]
        for some in (rest, markers) if source else (markers, rest):
            _move(store, some, source, target, options)

    arriving: Sequence[str] = ()
    try:
        move(old, "", f"{OLD}/")
        arriving = new
        move(new, f"{NEW}/", "")
    except BaseException as error:
        try:
            store.delete([key for key in arriving if key in MARKERS])
            store.delete(arriving, ordered=False)
            store.delete(folders_of(arriving))
            move(_files(store.child(OLD)), f"{OLD}/", "")
        except Exception as failure:
            error.add_note(
                f"The old files could not all be put back ({failure}). Move those in "
                f"{printable(store.where(OLD))} up into {printable(store.url)}."
            )
        else:
            _discard(store, OLD)
        raise
    _discard(store, OLD)


def _move(store: Store, keys: Sequence[str], source: str, target: str, options: Options) -> None:
    def move(key: str) -> None:
        streamed.move(store, source + key, target + key)

    def held(key: str) -> int:
        """A bucket's file passes through memory."""
        return 0 if store.renames else 3 * (sizes[key].size or 0)

    sizes = {} if store.renames or not keys else store.entries(source) or {}
    for batch, _ in batched(keys, held, store.window):
        concurrently(move, batch, options)
    store.delete([source + folder for folder in folders_of(keys)])
    store.sync([target + key for key in keys])


def _files(store: Store) -> list[str]:
    return [key for key in store.list() or () if not key.endswith("/")]


def _discard(store: Store, folder: str) -> None:
    try:
        keys = [f"{folder}/{key}" for key in store.list(folder) or ()]
        store.delete([key for key in keys if not key.endswith("/")], ordered=False)
        store.delete([*sorted((key for key in keys if key.endswith("/")), reverse=True), f"{folder}/"])
    except StorageError as error:
        _log.warning("Left %s, which may be removed. %s", store.where(folder), error)
