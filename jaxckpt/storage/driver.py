"""What the tensorstore engine needs of a storage, and that for local files."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from jaxckpt.errors import StorageError
from jaxckpt.format.checksums import BLOCK
from jaxckpt.options import Options
from jaxckpt.storage.base import Bytes, Store
from jaxckpt.storage.failures import storage_error
from jaxckpt.workers import usable_cores


class Driver(Protocol):
    """Blocking requests through one of tensorstore's key-value drivers, from any number of threads."""

    threads: int  # requests in flight
    request_size: int  # of a read, at best
    gap: int  # unwanted bytes that cost less than another request

    def get(self, key: str, start: int, stop: int) -> bytes | None:
        """A range of a file, or None if it is missing. If the file ends too soon, fewer bytes or none."""

    def put(self, key: str, parts: Sequence[Bytes | bytes]) -> None:
        """Write a new file, durably. It may take twice its size in memory."""

    def close(self) -> None:
        """Give up on the requests that can be abandoned."""


def complaint(error: ValueError) -> str:
    """What tensorstore said, without the source locations and payloads that it appends."""
    return re.sub(r" \[[\w .:/-]+='.*", "", str(error), flags=re.DOTALL)


def out_of_range(error: ValueError) -> bool:
    return str(error).startswith("OUT_OF_RANGE")


class FileDriver:
    """A `Driver` for a local folder. It has no timeout, since a system call cannot be abandoned."""

    # tensorstore hands over a reply through two copies, which cost little while they stay in the CPU's cache.
    request_size = BLOCK
    gap = 2**14

    def __init__(self, store: Store, options: Options) -> None:
        self.threads = options.threads or min(max(2 * usable_cores(), 4), 16)
        self._store = store
        self._opening = threading.Lock()

    def get(self, key: str, start: int, stop: int) -> bytes | None:
        size = self._store.size(key)  # None for a FIFO too, which tensorstore would wait on
        if size is None or size < stop:
            return None if size is None else b""
        try:
            reply = self._files().read(self._path(key), byte_range=slice(start, stop)).result()
        except ValueError as error:
            if out_of_range(error):
                return b""
            raise self._failure(error, key, "read") from None
        if reply.state == "missing":  # tensorstore says so of some files that it merely could not open
            return self._store.read(key, start, stop)
        value: bytes = reply.value
        return value

    def put(self, key: str, parts: Sequence[Bytes | bytes]) -> None:
        try:
            self._files().write(self._path(key), b"".join(parts)).result()  # type: ignore[arg-type]
        except ValueError as error:
            raise self._failure(error, key, "write") from None

    def close(self) -> None:
        pass

    def _files(self) -> Any:
        with self._opening:
            return self._opened

    @functools.cached_property
    def _opened(self) -> Any:
        import tensorstore as ts

        # No reader looks at an attempt before it commits, so its files need no locks or temporary names.
        context = {"file_io_locking": {"mode": "non_atomic"}, "file_io_concurrency": {"limit": self.threads}}
        return ts.KvStore.open({"driver": "file"}, context=ts.Context(context)).result()

    @functools.cached_property
    def _root(self) -> str:
        return os.path.realpath(self._store.url)  # tensorstore refuses ".."

    def _path(self, key: str) -> bytes:
        return os.fsencode(os.path.join(self._root, key) if key else self._root)

    def _failure(self, error: ValueError, key: str, action: str) -> StorageError:
        code = re.search(r"\[os_error_code='(\d+)'\]", str(error))
        cause = OSError(int(code[1]), "") if code and os.name != "nt" else OSError(complaint(error))
        return storage_error(cause, self._store.where(key), action)
