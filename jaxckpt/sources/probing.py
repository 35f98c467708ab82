"""Wraps a store while another library's format is detected and opened, and notes its files' versions."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, StorageError
from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.base import ReplacedError
from jaxckpt.storage.base import Entry, Store

T = TypeVar("T")
FIRST_READ = 2**16  # holds most headers and small files


class ProbingStore:
    """What readers need of a `Store`. Until `finish`, it caches replies and takes some refusals for absence.

    A presigned URL denies every other name, and a bucket without list permission denies missing names. Such
    an error is raised only if no checkpoint can be opened.
    """

    def __init__(self, store: Store, refusal: StorageError | None) -> None:
        """`refusal` is how the store answered for a file that need not exist, if it refused."""
        self.store, self._refuses_absent = store, refusal is not None
        self.url, self.window, self.cheap_requests = store.url, store.window, store.cheap_requests
        self.where, self.above, self.entries, self.queue = (
            store.where,
            store.above,
            store.entries,
            store.queue,
        )
        self._refusals = [refusal] if refusal else []
        self._listed: dict[str, Mapping[str, Entry]] = {}
        self._heads: dict[str, tuple[bytes, bool]] = {}  # the start of a file, and whether that is all of it
        self._opening = not store.cheap_requests
        self._watched: dict[str, tuple[Store, Entry]] = {}  # each file by its URL

    def parent(self, name: str) -> ProbingStore:
        """The same for the folder above this store, which is its file `name`."""
        above = ProbingStore(self.store.above(), None)
        above._refuses_absent, above._refusals = self._refuses_absent, self._refusals
        above._heads = {name: self._heads[""]} if "" in self._heads else {}
        above._watched = self._watched
        return above

    def watch(self, keys: Sequence[str], options: Options) -> None:
        """Note the versions of these files for `check_unchanged`. Call it before they are first read."""

        def note(key: str) -> None:
            optional = not key or (self._refuses_absent and not self._is_listed(key))
            if (entry := self._ask(lambda: self.store.entry(key), optional)) is not None:
                self._watched[self.store.where(key)] = self.store.child(key), entry

        concurrently(note, keys, options)

    def forget(self, key: str) -> None:
        self._watched.pop(self.store.where(key), None)

    def check_unchanged(self, options: Options) -> None:
        if any(concurrently(lambda then: then[0].entry("") != then[1], [*self._watched.values()], options)):
            raise ReplacedError(
                f"{self.store.url} was overwritten or deleted while it was being read.",
                remedy="Read it again.",
            )

    def watched_bytes(self) -> int:
        return sum(entry.size or 0 for _, entry in self._watched.values())

    def is_watched(self, key: str) -> bool:
        return self.store.where(key) in self._watched

    def prefetch(self, keys: Sequence[str], options: Options) -> None:
        """Read these listed files at once, if they are small, since they will be asked for in turn."""
        if self._opening:
            most = self.store.window // REQUESTS
            small = [key for key in keys[:REQUESTS] if (self.size(key) or 0) < most]
            for key, data in zip(small, concurrently(lambda key: self.read(key, 0, most), small, options)):
                if data is not None:
                    self._heads[key] = data, len(data) < most

    def finish(self) -> None:
        self._opening = False
        self._listed, self._heads = {}, {}

    def refusal_behind(self, error: CheckpointError) -> StorageError | None:
        """The permission error that really caused `error`, if there is one."""
        if isinstance(error, CheckpointNotFoundError):
            # Web servers often refuse a folder's own URL, which says nothing of the files in it.
            return next((r for r in self._refusals if self._refuses_absent or r.file != self.url), None)
        return next((refusal for refusal in self._refusals if refusal.file == error.file), None)

    def list(self, key: str = "", depth: int | None = None) -> Any:
        if not self._opening:
            return self.store.list(key, depth)
        entries = self._ask(lambda: self.store.entries(key, depth), True)
        if entries is not None:
            self._listed[key] = entries
        return None if entries is None else sorted(entries)

    def exists(self, key: str) -> bool:
        if (listed := self._is_listed(key)) is not None:
            return listed
        return bool(self._ask(lambda: self.store.exists(key), self._refuses_absent))

    def size(self, key: str) -> int | None:
        head, is_all = self._heads.get(key, (b"", False))
        if is_all:
            return len(head)
        if watched := self._watched.get(self.store.where(key)):
            return watched[1].size
        if (listed := self._is_listed(key)) is False:
            return None
        folder, _, name = key.rpartition("/")
        if listed and (size := self._listed[folder][name].size) is not None:
            return size
        return self._ask(lambda: self.store.size(key), self._refuses_absent and not listed)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        head, is_all = self._heads.get(key, (None, False))
        if head is not None and (is_all or (stop is not None and stop <= len(head))):
            return head[start:stop]
        if (listed := self._is_listed(key)) is False:
            return None
        optional = not key or (self._refuses_absent and not listed)
        data = self._ask(lambda: self.store.read(key, start, stop), optional and not start)
        if self._opening and data is not None and not start and len(data) <= FIRST_READ:
            self._heads[key] = data, stop is None or len(data) < stop
        return data

    def _is_listed(self, key: str) -> bool | None:
        """Whether the listings so far show the file, or None if they do not say."""
        folder, _, name = key.rpartition("/")
        if key and folder in self._listed:
            return name in self._listed[folder]
        while folder:
            folder, _, name = folder.rpartition("/")
            if folder in self._listed:
                return None if f"{name}/" in self._listed[folder] else False
        return None

    def _ask(self, request: Callable[[], T], optional: bool) -> T | None:
        try:
            return request()
        except StorageError as error:
            if not (self._opening and optional and error.errno == errno.EACCES):
                raise
            self._refusals.append(error)
            return None
