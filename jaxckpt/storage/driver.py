"""What the Python queue needs of a storage, and that for local files through tensorstore."""

from __future__ import annotations

import functools
import os
import re
import threading
import weakref
from typing import Any, Protocol

import numpy as np

from jaxckpt.errors import StorageError
from jaxckpt.format.chunks import BLOCK
from jaxckpt.options import Options
from jaxckpt.runtime.host import usable_cores
from jaxckpt.storage.base import Bytes, Store
from jaxckpt.storage.failures import failure, storage_error

_IN_PLACE_FROM = 2 * 2**20  # below this, copying a file's bytes costs less than opening an array on them
_PLAIN_BYTES = {"dtype": "|u1", "compressor": None, "fill_value": None, "order": "C", "filters": None}
_copying = threading.Lock()
_users: dict[str, int] = {}  # the process that has used each library


class Driver(Protocol):
    """Blocking requests, from any number of threads."""

    threads: int  # requests in flight
    request_size: int  # of a read, at best
    gap: int  # unwanted bytes that cost less than another request

    def get(self, key: str, start: int, stop: int) -> Bytes | bytes | None:
        """A range of a file, or None if it is missing. If the file ends too soon, fewer bytes or none."""

    def copies(self, nbytes: int) -> bool:
        """Whether `put` holds a copy of a file of this size while it works."""

    def put(self, key: str, data: Bytes | bytes) -> None:
        """Write a new file, durably. Afterwards nothing reads `data`."""

    def close(self) -> None:
        """Give up on the requests that can be abandoned."""


def refuse_fork(where: str, library: str) -> None:
    """Call before each use of a library that aborts or hangs in a process forked from one that used it."""
    if _users.setdefault(library, os.getpid()) != os.getpid():
        remedy = 'Start this process with multiprocessing\'s "spawn" method.'
        raise failure(where, "open", f"{library} cannot be used after a fork", remedy)


def write_copy(kvstore: Any, key: str | bytes, data: Bytes | bytes) -> Any:
    """Start a write. tensorstore takes only `bytes` and copies them, so for a moment there are two copies."""
    with _copying:
        return kvstore.write(key, bytes(data))


def complaint(error: Exception) -> str:
    """What tensorstore said, without the source locations and payloads that it appends."""
    return re.sub(r" \[[\w .:/-]+='.*", "", str(error), flags=re.DOTALL)


def out_of_range(error: Exception) -> bool:
    return str(error).startswith("OUT_OF_RANGE")


class FileDriver:
    """A `Driver` for a local folder. It has no timeout, since a system call cannot be abandoned."""

    # tensorstore hands over a reply through two copies, which cost little while they stay in the CPU's cache.
    request_size = BLOCK
    gap = 2**14

    def __init__(self, store: Store, options: Options) -> None:
        self.threads = options.threads or min(max(2 * usable_cores(), 4), 16)
        refuse_fork(store.url, "tensorstore")
        self._store = store
        self._real_root: str | None = None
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

    def copies(self, nbytes: int) -> bool:
        # An array's spec is JSON, which cannot hold a path that is not UTF-8.
        return nbytes < _IN_PLACE_FROM or not self._root.isprintable()

    def put(self, key: str, data: Bytes | bytes) -> None:
        try:
            if self.copies(len(data)):
                write_copy(self._files(), self._path(key), data).result()
            else:
                self._write_in_place(key, data)
        except ValueError as error:
            raise self._failure(error, key, "write") from None

    def close(self) -> None:
        pass

    def _write_in_place(self, key: str, part: Bytes | bytes) -> None:
        """Write from the caller's memory, which only tensorstore's array drivers can do.

        The file is presented as the one chunk of a plain array of bytes, whose metadata is not stored.
        """
        import tensorstore as ts

        data, released = np.frombuffer(part, np.uint8), threading.Event()
        weakref.finalize(data, released.set)
        file = {"driver": "file", "path": os.fsdecode(self._path(key))}
        spec = {
            "driver": "zarr",
            "kvstore": {"driver": "kvstack", "layers": [{"base": file, "exact": "0"}]},
            "metadata": {"shape": data.shape, "chunks": data.shape, **_PLAIN_BYTES},
            "store_data_equal_to_fill_value": True,
        }
        array = ts.open(spec, context=self._open()[0], open=True, assume_metadata=True).result()
        array.write(data, can_reference_source_data_indefinitely=True).result()
        del array, data
        released.wait(1)  # tensorstore releases the buffer shortly after it returns, and the caller reuses it

    def _files(self) -> Any:
        return self._open()[1]

    def _open(self) -> tuple[Any, Any]:
        with self._opening:
            return self._opened

    @functools.cached_property
    def _opened(self) -> tuple[Any, Any]:
        import tensorstore as ts

        # No reader looks at an attempt before it commits, so its files need no locks or temporary names.
        context = ts.Context(
            {"file_io_locking": {"mode": "non_atomic"}, "file_io_concurrency": {"limit": self.threads}}
        )
        return context, ts.KvStore.open({"driver": "file"}, context=context).result()

    @property
    def _root(self) -> str:
        # Python 3.11's cached_property has one lock for all instances, which a hung filesystem would hold.
        self._real_root = self._real_root or os.path.realpath(self._store.url)  # tensorstore refuses ".."
        return self._real_root

    def _path(self, key: str) -> bytes:
        return os.fsencode(os.path.join(self._root, key) if key else self._root)

    def _failure(self, error: ValueError, key: str, action: str) -> StorageError:
        code = re.search(r"\[os_error_code='(\d+)'\]", str(error))
        cause = OSError(int(code[1]), "") if code and os.name != "nt" else OSError(complaint(error))
        return storage_error(cause, self._store.where(key), action)
