"""Writes another library's format by one rule: all is written first, and then appears in one atomic step.

For a new folder on a disk, that step is the folder's rename. Anywhere else it is the creation or replacement
of the one file that readers start from, such as an index. Every other file is new, and `vacancy` refuses
what would take a second step.

Files that are written in place are first listed in `UNFINISHED`. That blocks nothing: a later conversion
takes the list over and removes what it names, and the earlier one fails if it is still running.
"""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, cast

from jaxckpt.converting import vacancy
from jaxckpt.converting.vacancy import NEW_PATH, folders_of, shards_of
from jaxckpt.errors import CheckpointExistsError, StorageError
from jaxckpt.format.layout import ZARR_JSON
from jaxckpt.format.limits import expect
from jaxckpt.runtime.workers import REQUESTS, Workers
from jaxckpt.sources.names import ORBAX_SUCCESS, UNFINISHED, format_of_suffix
from jaxckpt.sources.untrusted import inside, parsing, read_object
from jaxckpt.storage.base import Bytes, InDoubtError, Queue, Store, Write
from jaxckpt.storage.local import failing
from jaxckpt.storage.side_files import SideFile

_log = logging.getLogger("jaxckpt")
_STAGED_WEIGHTS = re.compile(r"model[^/]*\.[0-9a-f]{12}\.partial")  # as `Store.create` names them
Parts = Iterable[Bytes | bytes]


class Destination:
    """A place that has been found free. A writer makes its files inside `writing`, and ends with `commit`."""

    def __init__(self, store: Store, format: str, overwrite: bool) -> None:
        self.url, self._format, self._overwrite = store.url, format, overwrite
        self.one_file = format_of_suffix(store.url) == "safetensors"
        self.folder = store.above() if self.one_file else store
        self.taken: set[str] = set()  # the names at the top of the folder
        self._left: list[str] = []  # by an earlier conversion
        self._claim = b""  # how `UNFINISHED` begins while it is this conversion's
        self._files: Mapping[str, SideFile] = {}
        self._new_files: dict[str, bool] = {}
        self._created: list[str] = []
        if self.one_file:
            there = vacancy.replaced_file(store, overwrite)
            self.replaces = os.path.basename(store.url) if there else None
        else:
            names = store.list(depth=1) or ()
            self._left = _unused(store, _recorded(store)) if UNFINISHED in names else []
            self._left += filter(_STAGED_WEIGHTS.fullmatch, names)
            names = sorted(set(names) - {top for top in map(_top, self._left) if not store.is_link(top)})
            self.replaces = vacancy.replaced_in_folder(store, names, format, overwrite)
            self.taken = {name.rstrip("/") for name in names}
        self._before = self.folder.entry(self.replaces) if self.replaces else None

    def add_files(self, files: Mapping[str, SideFile], callers: Collection[str]) -> None:
        """A source never replaces a file, and none is replaced as well as the weights."""
        replaceable = callers if self._overwrite and not self.replaces else ()
        self._files, self._new_files = files, vacancy.files_to_write(self.folder, files, replaceable)
        self.taken |= {_top(name).rstrip("/") for name in files}

    @contextlib.contextmanager
    def writing(self, keys: Sequence[str]) -> Iterator[None]:
        """`keys` are the files that the block makes before `commit`. A failure removes them."""
        if clashes := self.taken.intersection(_top(key).rstrip("/") for key in keys):
            where = self.folder.where(min(clashes))
            raise CheckpointExistsError(
                f"{where} already exists or is one of the files, and the weights need that name.",
                remedy="Move it, or write to another path.",
                file=where,
            )
        is_new = self.folder.renames and not self.one_file and not os.path.lexists(self.url)
        with self._renamed() if is_new else self._in_place(keys):
            yield

    def create(self, key: str, parts: Parts) -> None:
        self._create(key, _then(parts, self.check_claim), False)

    def commit(self, key: str, parts: Parts) -> None:
        """Write the file that readers start from. The side files go just before it gets its name."""

        def ready() -> None:
            self.check_claim()
            for name, replace in self._new_files.items():
                self._create(name, self._files[name].parts(), replace)
                self._created += [] if replace else [name]
            if self.replaces and self.folder.entry(key) != self._before:
                raise self._overtaken()

        try:
            self._create(key, _then(parts, ready), self.replaces is not None)
        except InDoubtError:
            raise
        except BaseException:
            with contextlib.suppress(StorageError):
                if self.folder.entry(key) == self._before:
                    self.folder.delete([*self._created, *folders_of(self._new_files)])
            raise
        self.check_claim()

    def queue(self) -> Queue:
        """For writing many files at once."""
        return cast(Queue, _DiskQueue(self) if self.folder.renames else _BucketQueue(self))

    def check_claim(self) -> None:
        if self._claim and self.folder.read(UNFINISHED, 0, len(self._claim)) != self._claim:
            raise self._overtaken()

    def _create(self, key: str, parts: Parts, replace: bool) -> None:
        if not self.folder.create(key, parts, replace=replace):
            raise self._overtaken()

    def _overtaken(self) -> CheckpointExistsError:
        return CheckpointExistsError(
            f"Something else wrote to {self.url} during the conversion.", remedy=NEW_PATH, file=self.url
        )

    @contextlib.contextmanager
    def _renamed(self) -> Iterator[None]:
        above, name = self.folder.above(), os.path.basename(self.url)
        stem = f"{name[:40]}.{zlib.crc32(os.fsencode(name)):08x}"
        # On a disk, Orbax takes any folder without its suffix for a committed one.
        suffix = ".orbax-checkpoint-tmp" if self._format == "orbax" else ".partial"
        self.folder = above.child(stem + os.urandom(4).hex() + suffix)
        try:
            with failing(self.url, "write"):
                os.makedirs(self.folder.url)
            yield
            with failing(self.url, "write"):
                os.rename(self.folder.url, self.url)
        except BaseException as error:
            shutil.rmtree(self.folder.url, ignore_errors=True)
            if isinstance(error, StorageError) and os.path.lexists(self.url):
                raise self._overtaken() from error
            raise
        above.sync([name])
        # Other conversions to this path were killed, or can now only fail.
        for left in glob.glob(f"{glob.escape(above.where(stem))}{'[0-9a-f]' * 8}{suffix}"):
            shutil.rmtree(left, ignore_errors=True)

    @contextlib.contextmanager
    def _in_place(self, keys: Sequence[str]) -> Iterator[None]:
        folder = self.folder
        old = shards_of(folder) if self.replaces == vacancy.INDEX else ()
        if not (listed := sorted({*keys, *old, *self._left})):
            yield
            return
        owner = os.urandom(8).hex()
        self._claim = json.dumps({"owner": owner}).encode()[:-1]
        try:
            self._create(UNFINISHED, [json.dumps({"owner": owner, "files": listed}).encode()], True)
            _remove(folder, _unused(folder, self._left))
            yield
        except InDoubtError as error:
            self._claim = b""
            error.add_note("The conversion may have completed, so its files were kept.")
            raise
        finally:
            try:
                if self._claim and folder.read(UNFINISHED, 0, len(self._claim)) == self._claim:
                    _remove(folder, _unused(folder, listed))
                    folder.delete([UNFINISHED])
            except StorageError as error:
                _log.warning("Left files that %s lists. %s", folder.where(UNFINISHED), error)


class _DiskQueue:
    """The engine's own queue, which stops once another conversion has taken the folder over."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._queue = destination, destination.folder.queue()
        self.close = self._queue.close

    def write(self, jobs: Sequence[Write]) -> object:
        self._destination.check_claim()
        return self._queue.write(jobs)


class _BucketQueue:
    """An engine's plain upload could land late, on a file of the conversion that took the folder over."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._workers = destination, Workers(REQUESTS)
        self.close = self._workers.close

    def write(self, jobs: Sequence[Write]) -> object:
        started = [self._workers.submit(self._destination.create, job.key, job.parts) for job in jobs]
        return _Uploads(started)


class _Uploads(NamedTuple):
    started: Sequence[Future[None]]

    def result(self) -> list[bytes]:
        return [upload.result() or b"" for upload in self.started]  # these formats keep no checksums


def _recorded(folder: Store) -> list[str]:
    with parsing(folder, UNFINISHED):
        files = expect((read_object(folder, UNFINISHED) or {}).get("files", []), list, "files")
        return [inside(expect(key, str, "a file's name")) for key in files]


def _unused(folder: Store, keys: Sequence[str]) -> list[str]:
    """Those of a conversion's files that are not part of the checkpoint that is committed in the folder."""
    if not keys or folder.exists(ZARR_JSON) or folder.exists(ORBAX_SUCCESS):
        return []
    used = shards_of(folder)
    return [key for key in keys if key not in used]


def _remove(folder: Store, keys: Sequence[str]) -> None:
    folder.delete(keys, ordered=False)
    folder.delete(folders_of(keys))


def _top(key: str) -> str:
    """The name in a one-level listing that a key is or lies in."""
    return "".join(key.partition("/")[:2])


def _then(parts: Parts, ready: Callable[[], None]) -> Parts:
    """`parts`, and a call after the last, before the file that they make gets its name."""
    yield from parts
    ready()
