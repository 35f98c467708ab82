"""A run's files on one host: `<local>/<run>/<step>-<attempt>-<process>/`, a folder for each step and process.

A folder holds the attempt's data folder, with the files that one process wrote, and then `portion.msgpack`,
which describes them. Processes on one host may share `local`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import logging
import os
import random
import re
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack

from jaxckpt.errors import StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.arrays import ArrayRecord
from jaxckpt.format.chunks import crc32c
from jaxckpt.format.limits import field
from jaxckpt.format.manifest import Manifest
from jaxckpt.saving import copies
from jaxckpt.saving.plan import documents
from jaxckpt.saving.portion import Portion, decode_portion
from jaxckpt.saving.write import report
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import decode_metrics, encode_metrics

_log = logging.getLogger("jaxckpt")
_PORTION = "portion.msgpack"
_VERSION = 2
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}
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
    """A folder that was written in full, and what the manager was asked to save with it."""

    folder: Folder
    portion: Portion  # its process's own
    metrics: Mapping[str, float]
    overwrite: bool
    replicas: Mapping[int, dict[str, Any]]  # the chunks of each portion that another folder has too
    backups: Sequence[int]  # those of them that the other is to upload
    needed: Sequence[int]  # the portions without which the step is not whole

    @property
    def portions(self) -> dict[int, Portion]:
        own = self.portion
        more = {n: dataclasses.replace(own, process=n, files={}, chunks=c) for n, c in self.replicas.items()}
        return {own.process: own, **more}

    def as_step(self, began: float, blocked: float) -> LocalStep:
        """For the process that has just written it."""
        folder, first = self.folder, None if self.folder.process else self.portion
        held = [(folder, portion) for number, portion in self.portions.items() if number not in self.backups]
        return LocalStep(
            folder.step,
            folder.attempt,
            self.metrics,
            self.overwrite,
            [folder],
            held,
            first,
            False,
            began,
            blocked,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class LocalStep:
    """One process's view of a step in the local folders. Only process 0's `metrics` and `overwrite` count."""

    number: int
    attempt: str
    metrics: Mapping[str, float]
    overwrite: bool
    folders: Sequence[Folder]  # those that this process is to remove
    held: Sequence[tuple[Folder, Portion]] = ()  # what it is to read and upload
    first: Portion | None = None  # on process 0: a portion that describes the tree
    found: bool = False  # an earlier job saved it
    began: float = dataclasses.field(default_factory=time.perf_counter)
    blocked: float = 0.0

    def stored(self, run: Store) -> list[copies.Stored]:
        """This process's files. The Zarr documents are not stored locally, and are made here."""

        def documents_of(records: Sequence[ArrayRecord], portion: Portion) -> dict[str, bytes]:
            return documents(self.attempt, records, 0, portion.codec, 0, 1)

        stored = [
            copies.Stored(
                run.child(folder.name), self.attempt, copies.files_of_portion(p, self.attempt),
                documents_of(p.records[p.shared :], p) if p.process < p.process_count else {}, p.files,
            )
            for folder, p in self.held
        ]  # fmt: skip
        if first := self.first:
            stored.append(
                copies.Stored(run, self.attempt, [], documents_of(first.records[: first.shared], first), {})
            )
        return stored

    def reports(self) -> list[tuple[int, bytes]]:
        """For process 0: the number and the encoded report of each portion that this process holds."""
        return [(portion.process, msgpack.packb(portion.report())) for _, portion in self.held]

    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[Manifest, bytes]:
        """From each process's `reports`. A portion that none holds has no chunks."""
        assert self.first is not None
        numbered = {number: msgpack.unpackb(data) for pairs in reports for number, data in pairs}
        in_order = [numbered.get(number) or report({}, {}) for number in range(max(numbered, default=0) + 1)]
        return self.first.manifest(attempt, in_order)


class LaterRelease(Exception):
    """The folder is in a form that this release does not know, so it is neither used nor removed."""


def is_shortage(error: BaseException) -> bool:
    """Whether the process ran out of something. Any other failure to read a local file counts as its loss."""
    return isinstance(error, StorageError) and error.errno in _SHORTAGES


def folders(run: Store) -> list[Folder]:
    matches = [_FOLDER.fullmatch(name) for name in run.list(depth=1) or ()]
    return [Folder(int(found[1]), found[2], int(found[3])) for found in matches if found]


def run_folder(run: str, url: str) -> str:
    """With the directory's URL in it, one that was duplicated file by file is a different run too."""
    return f"run-{run}-{hashlib.blake2b(os.fsencode(url), digest_size=4).hexdigest()}"


class Lock:
    """Shows other programs on this host, through `is_locked`, that a job saves or uploads the run's steps.

    Where the folder cannot be locked, it does nothing.
    """

    def __init__(self, run: Store, *, create: bool = False, exclusive: bool = False) -> None:
        self.refused = False
        self.release: Callable[[], object] = lambda: None
        try:
            import fcntl

            if create:
                os.makedirs(run.url, exist_ok=True)
            descriptor = os.open(run.url, os.O_RDONLY)
            self.release = weakref.finalize(self, _close, descriptor)
            _locks.add(self)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except (ImportError, OSError) as error:
            self.refused = isinstance(error, BlockingIOError)


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # or a data loader's worker that outlives the job would keep its lock
    os.register_at_fork(after_in_child=lambda: [lock.release() for lock in list(_locks)])


def is_locked(run: Store) -> bool:
    for _ in range(20):  # the other processes of this job may be asking too
        (probe := Lock(run, exclusive=True)).release()
        if not probe.refused:
            return False
        time.sleep(random.SystemRandom().uniform(0, 0.01))
    return True


def write(run: Store, saved: Saved) -> None:
    """The folder's other files must be durable by now."""
    fields = {
        "version": _VERSION,
        "folder": saved.folder.name,
        "metrics": encode_metrics(saved.metrics),
        "overwrite": saved.overwrite,
        "portion": saved.portion.encode(),
        "replicas": list(saved.replicas.items()),
        "backups": saved.backups,
        "needed": saved.needed,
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
        if field(fields, "version", int) > _VERSION:
            raise LaterRelease
        if field(fields, "folder", str) != folder.name:
            raise ValueError("Its folder was renamed.")
        metrics = decode_metrics(field(fields, "metrics", bytes))
        portion = decode_portion(field(fields, "portion", bytes))
        replicas, backups = dict(field(fields, "replicas", list, [])), field(fields, "backups", list, [])
        needed = field(fields, "needed", list, list(range(portion.process_count)))
        return Saved(folder, portion, metrics, field(fields, "overwrite", bool), replicas, backups, needed)
    except (ValueError, StorageError) as error:
        if is_shortage(error):
            raise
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
