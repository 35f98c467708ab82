"""A run's files on one host: `<local>/<run>/<step>-<attempt>-<process>/`, one folder for each portion.

A folder holds the attempt's data folder, with the files that one process wrote, and then `portion.msgpack`,
which describes them. Processes on one host may share `local`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgpack

from jaxckpt.errors import StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.chunks import crc32c
from jaxckpt.format.limits import field
from jaxckpt.saving import copies
from jaxckpt.saving.plan import documents
from jaxckpt.saving.portion import Portion, decode_portion
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import decode_metrics, encode_metrics

_log = logging.getLogger("jaxckpt")
_PORTION = "portion.msgpack"
_VERSION = 1
_FOLDER = re.compile(rf"([0-9]{{1,19}})-({layout.ATTEMPT.pattern})-([0-9]{{1,9}})/")


class Folder(NamedTuple):
    step: int
    attempt: str
    process: int

    @property
    def name(self) -> str:
        return f"{self.step}-{self.attempt}-{self.process}"


@dataclasses.dataclass(frozen=True)
class Saved:
    """A portion that was written in full, and what the manager was asked to save with it."""

    folder: Folder
    portion: Portion
    metrics: Mapping[str, float]
    overwrite: bool

    def stored(self, run: Store) -> copies.Stored:
        p, attempt = self.portion, self.folder.attempt
        described = documents(attempt, p.records, p.shared, p.codec, p.process, p.process_count)
        files = copies.files_of_portion(p, attempt)
        return copies.Stored(run.child(self.folder.name), attempt, files, described, p.files)


class LaterRelease(Exception):
    """The folder is in a form that this release does not know, so it is neither used nor removed."""


def folders(run: Store) -> list[Folder]:
    matches = [_FOLDER.fullmatch(name) for name in run.list(depth=1) or ()]
    return [Folder(int(found[1]), found[2], int(found[3])) for found in matches if found]


@contextlib.contextmanager
def uploading(run: Store) -> Iterator[None]:
    """Show other programs on this host, through `is_uploading`, that the run's steps are being uploaded."""
    with _lock(run, exclusive=False):
        yield


def is_uploading(run: Store) -> bool:
    """False where there are no file locks."""
    for _ in range(5):  # another process of this job may be asking too
        with _lock(run, exclusive=True) as refused:
            if not refused:
                return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def _lock(run: Store, *, exclusive: bool) -> Iterator[bool]:
    """Lock the run's folder if that is possible at once. Gives whether another's lock prevented it."""
    descriptor, refused = None, False
    try:
        import fcntl

        descriptor = os.open(run.url, os.O_RDONLY)
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        refused = isinstance(error, BlockingIOError)
    try:
        yield refused
    finally:
        if descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            with contextlib.suppress(OSError):
                os.close(descriptor)


def write(run: Store, saved: Saved) -> None:
    """The portion's files must be durable by now."""
    fields = {
        "version": _VERSION,
        "folder": saved.folder.name,
        "metrics": encode_metrics(saved.metrics),
        "overwrite": saved.overwrite,
        "portion": saved.portion.encode(),
    }
    data, staging = msgpack.packb(fields), layout.staged_manifest(saved.folder.attempt)
    store = run.child(saved.folder.name)
    store.publish(_PORTION, data + crc32c(data).to_bytes(4, "little"), staging=staging, replace=True)


def read(run: Store, folder: Folder) -> Saved | None:
    """None if the folder was never finished, or its description is damaged."""
    store = run.child(folder.name)
    try:
        if (data := store.read(_PORTION, 0, limits.MANIFEST_BYTES)) is None:
            return None
        if len(data) < 5 or crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("Its checksum is wrong.")
        fields = msgpack.unpackb(data[:-4])
        if field(fields, "version", int) != _VERSION:
            raise LaterRelease
        if field(fields, "folder", str) != folder.name:
            raise ValueError("Its folder was renamed.")
        metrics = decode_metrics(field(fields, "metrics", bytes))
        portion = decode_portion(field(fields, "portion", bytes))
        return Saved(folder, portion, metrics, field(fields, "overwrite", bool))
    except (ValueError, StorageError) as error:
        _log.warning("Ignoring the local step in %s, which cannot be read. %s", store.url, error)
        return None


def remove(run: Store, doomed: Iterable[Folder]) -> None:
    """Only what jaxckpt wrote goes. A failure is logged, and the next start tries again."""
    for folder in doomed:
        store = run.child(folder.name)
        try:
            store.delete([_PORTION])
        except StorageError as error:
            _log.warning("Could not remove the local step in %s. %s", store.url, error)
        else:
            commit.discard(store, folder.attempt)
