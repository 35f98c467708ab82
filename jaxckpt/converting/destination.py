"""The place that a conversion writes to: refused if it is taken, and left empty if the conversion fails."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator

from jaxckpt.converting.weights import format_of_name
from jaxckpt.errors import CheckpointExistsError, StorageError
from jaxckpt.format import layout
from jaxckpt.storage import streamed
from jaxckpt.storage.base import Bytes, InDoubtError, Store

_log = logging.getLogger("jaxckpt")
UNFINISHED = "unfinished-conversion"
NEW, OLD = f"{UNFINISHED}.new", f"{UNFINISHED}.old"  # the folders of an overwrite
# Suffixes that imply a format. ".ckpt" does not, since it is used for anything.
_SUFFIX = re.compile(
    r"\.(zarr|safetensors?|np[yz]|pth?|bin|h5|hdf5|keras|pb|tflite|onnx|gguf|pkl|pickle|msgpack|zip|tar|t?gz)\Z",
    re.IGNORECASE,
)


def format_by_name(store: Store) -> str | None:
    """The format that its suffix would make a reader expect, which may be one that is not written."""
    found = _SUFFIX.search(store.url)
    return found[1].lower() if found else None


def is_one_file(store: Store, format: str) -> bool:
    return format == format_by_name(store) == "safetensors"


def require_vacant(store: Store, format: str, overwrite: bool = False) -> bool:
    """Raise unless `format` may be written there. True if it is to replace an earlier output.

    Our own format shares its folder only with hidden files and dead attempts, and the others with any files
    that are not weights.
    """
    is_file, names = store.exists(""), store.list(depth=1) or ()
    if any(name.startswith(UNFINISHED) for name in names):
        raise _unfinished_error(store, f"{OLD}/" in names)
    found = {format_of_name(name) for name in names if not name.startswith(".")}
    if is_one_file(store, format):
        occupied, replaceable = is_file or bool(names), is_file
    elif format == "jaxckpt":
        replaceable = not is_file and layout.MANIFEST in names
        occupied = is_file or replaceable or bool(found - {format})
    else:
        occupied, replaceable = is_file or any(found), not is_file and found <= {format, None}
    if occupied and not replaceable:
        raise CheckpointExistsError(
            f"{store.url} already exists, and holds something other than a {format} checkpoint.",
            remedy="Write to a new path or an empty folder.",
            file=store.url,
        )
    if occupied and not overwrite:
        raise exists_error(store)
    return occupied


def create(store: Store, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> None:
    if not streamed.create(store, key, parts, replace=replace):
        raise exists_error(store.child(key))


class Keys(list[str]):
    """The files that a conversion writes. It refuses a key that collides with the folder's other files."""

    def __init__(self, store: Store, others: Iterable[str]) -> None:
        self._store, self._others = store, {name.rstrip("/") for name in others}

    def append(self, key: str) -> None:
        if (name := key.partition("/")[0]) in self._others:
            raise CheckpointExistsError(
                f"{self._store.where(name)} already exists, and the weights need that name.",
                remedy="Move it, or write to another path.",
                file=self._store.where(name),
            )
        super().append(key)

    def __iadd__(self, keys: Iterable[str]) -> Keys:  # type: ignore[override, misc]
        for key in keys:
            self.append(key)
        return self


@contextlib.contextmanager
def locked(store: Store) -> Iterator[None]:
    """Keep other conversions out of a folder."""
    claim = layout.new_attempt().encode()
    try:
        if not streamed.create(store, UNFINISHED, [claim]):
            raise _unfinished_error(store)
    except BaseException:
        with contextlib.suppress(StorageError):
            store.delete([UNFINISHED, "/"] if store.read(UNFINISHED) == claim else ["/"])
        raise
    try:
        yield
    finally:
        try:
            store.delete([UNFINISHED, "/"])
        except StorageError as error:
            _log.warning("Left the file %s, which may be removed. %s", UNFINISHED, error)


@contextlib.contextmanager
def claimed(store: Store, last: str) -> Iterator[list[str]]:
    """Hold a folder whose files have fixed names, so that two conversions cannot mix theirs.

    The block lists each key before it writes it, and ends by creating `last`, which makes the folder whole.
    """
    with locked(store):
        # Another conversion may have finished here since the first check.
        others = store.list(depth=1) or ()
        if any(format_of_name(name) for name in others if not name.startswith(".")):
            raise exists_error(store)
        keys = Keys(store, others)
        try:
            yield keys
        except BaseException as error:
            if isinstance(error, InDoubtError) and last in keys:
                error.add_note("The conversion may have completed, so its files were kept.")
            else:
                _remove(store, keys, last)
            raise


def folders_of(keys: Iterable[str]) -> list[str]:
    """The parent folders of these files, each before its own parent."""
    return sorted({key[: at + 1] for key in keys for at, each in enumerate(key) if each == "/"}, reverse=True)


def exists_error(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.url} already exists.",
        remedy="Pass overwrite=True to replace it, or write to a new path.",
        file=store.url,
    )


def _unfinished_error(store: Store, swapping: bool = False) -> CheckpointExistsError:
    restore = f"move the files in {OLD} back up and " * swapping
    return CheckpointExistsError(
        f"{store.url} holds a conversion that is still running, or was killed.",
        remedy=f"Wait for it, write to another path, or {restore}remove what it left: the names that begin "
        f"with {UNFINISHED}, and any partial weights.",
        file=store.url,
    )


def _remove(store: Store, keys: list[str], last: str) -> None:
    try:
        store.delete([last] if last in keys else [])
        store.delete(keys, ordered=False)
        store.delete(folders_of(keys))
    except Exception as error:
        _log.warning("Left part of a failed conversion in %s. %s", store.url, error)
