"""A folder in an S3, GCS or Azure bucket, or on a web server, where it is read-only."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxckpt.options import Options
from jaxckpt.runtime import memory
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage.base import Bytes, Entry, Queue
from jaxckpt.storage.failures import failure
from jaxckpt.storage.python_queue import PythonQueue
from jaxckpt.storage.remote.connection import Connection
from jaxckpt.storage.remote.driver import RemoteDriver
from jaxckpt.storage.remote.endpoints import parse_url

_FOR_EACH_REQUEST = 40 * 2**20  # a whole chunk, and some to spare since requests end out of order
_SMALLEST_PART, _LARGEST_PART, _MOST_PARTS = 5 * 2**20, 2**25, 10_000  # the first and last are S3's rules
_LARGEST_REQUEST = 5 * 2**30


def open_remote(scheme: str, rest: str, options: Options) -> RemoteStore:
    endpoint, path = parse_url(scheme, rest, options)
    return RemoteStore(Connection(endpoint, options), path)


@dataclass(frozen=True)
class RemoteStore:
    """A `Store` at `path` in a bucket or on a server."""

    connection: Connection
    path: str
    cheap_requests = renames = False
    largest_pack = 2**24  # one connection is slow, so many requests have to fit the window

    @property
    def window(self) -> int:
        copies = 1 + getattr(self.connection.clients.writes, "copies", False)
        wanted = self.connection.endpoint.threads * copies * _FOR_EACH_REQUEST
        return max(min(wanted, memory.memory_limit(self._options) // 4), memory.window(self._options))

    @property
    def engine(self) -> str:
        return self.connection.clients.engine

    @property
    def largest_file(self) -> int:
        """The most that `create` takes within the memory limit."""
        return (
            self._part * _MOST_PARTS
            if self._part
            else min(memory.memory_limit(self._options) // 4, _LARGEST_REQUEST)
        )

    def is_link(self, key: str) -> bool:
        return False

    def is_folder(self, key: str) -> bool:
        return False

    @property
    def url(self) -> str:
        return f"{self.connection.endpoint.url}/{self.path}".rstrip("/")

    def child(self, key: str) -> RemoteStore:
        return RemoteStore(self.connection, f"{self.path}/{key.strip('/')}".strip("/"))

    def above(self) -> RemoteStore:
        return RemoteStore(self.connection, self.path.rpartition("/")[0])

    def where(self, key: str) -> str:
        return self.child(key).url

    def exists(self, key: str) -> bool:
        return self._driver().stamp(key, "small") is not None

    def size(self, key: str) -> int | None:
        return self._driver().size(key)

    def entry(self, key: str) -> Entry | None:
        stamp = self._driver().stamp(key, "small")
        return None if stamp is None else Entry(self.size(key), str(stamp))

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if stop is not None and stop <= start:
            return b"" if self.exists(key) else None
        data = self._driver().get(key, start, stop, "small")
        return None if data is None else bytes(data)

    def list(self, key: str = "", depth: int | None = None) -> Sequence[str] | None:
        entries = self.entries(key, depth)
        return None if entries is None else [*entries]

    def entries(
        self, key: str = "", depth: int | None = None, *, progress: Callable[[], None] | None = None
    ) -> Mapping[str, Entry] | None:
        if self.connection.clients.lists is None:
            return None
        return dict(sorted(self.child(key)._driver(progress).entries("", depth).items()))

    def queue(self) -> Queue:
        return PythonQueue(self, self._driver(), self.window)

    def sync(self, keys: Sequence[str]) -> None:
        """A bucket has made a write durable when it answers."""

    def free_space(self) -> None:
        return None

    def put(self, key: str, data: bytes, *, staging: str | None = None) -> None:
        self._driver().put(key, data)

    def duplicate(self, pairs: Sequence[tuple[str, str]], progress: Callable[[], None]) -> Sequence[bool]:
        driver = self._driver(progress)
        return concurrently(lambda pair: driver.duplicate(*pair), pairs, self._options)

    def withdraw(self, key: str, *, staging: str, ready: Callable[[], bool]) -> bool:
        if wanted := ready():
            self.delete([key])
        return wanted

    def publish(
        self, key: str, data: bytes, *, staging: str, replace: bool, ready: Callable[[], None] | None = None
    ) -> bool:
        # Even a replacement is conditional. Otherwise a delayed copy of the request could bring this manifest
        # back after another save had replaced it and deleted its data.
        driver = self._driver()
        driver.require_writable(key, "write")
        stamp = driver.stamp(key, "writes")
        if stamp is not None and not replace:  # the only check, where a server ignores conditions
            return False
        if ready:
            ready()
        if driver.put_if(key, data, stamp):
            return True
        if driver.stamp(key, "writes") == stamp:
            remedy = "Check that the server supports conditional writes, and try again."
            raise failure(self.where(key), "write", "The server rejected a valid conditional write", remedy)
        return False

    def create(self, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
        """Make `key` hold `parts` in one atomic step. False if the name is taken and not replaced."""
        rest = (memoryview(part) for part in parts)  # type: ignore[arg-type]
        with io.BytesIO() as buffer:
            for part in rest:
                if self._part and buffer.tell() + len(part) > 2 * self._part:
                    return self._create_in_parts(
                        key, itertools.chain([memoryview(buffer.getvalue()), part], rest), replace
                    )
                buffer.write(part)
            data = buffer.getvalue()
        # When a reply is lost, the request that is sent again collides with its own first copy.
        return self.publish(key, data, staging="", replace=replace) or (
            self.size(key) == len(data)
            and all(
                self.read(key, at, at + 2**24) == data[at : at + 2**24] for at in range(0, len(data), 2**24)
            )
        )

    def delete(self, keys: Sequence[str], *, ordered: bool = True) -> None:
        driver = self._driver()
        if files := [key for key in keys if not key.endswith("/")]:
            for batch in [[file] for file in files] if ordered else [files]:
                driver.delete(batch)

    def _create_in_parts(self, key: str, parts: Iterable[memoryview], replace: bool) -> bool:
        """obstore cannot end a multipart upload on a condition, so the name is checked just before."""
        size = self._part

        def pieces() -> Iterator[bytes]:
            for part in parts:
                yield from (bytes(part[at : at + size]) for at in range(0, len(part), size))
            if not replace and self.exists(key):
                raise _TakenError

        if not replace and self.exists(key):
            return False
        threads = min(max(self.window // size - 4, 1), self.connection.endpoint.threads)
        try:
            self._driver().put_parts(key, pieces(), size, threads)
        except _TakenError:
            return False
        return True

    @property
    def _part(self) -> int:
        """The size of each part of a multipart upload, or 0 if there can be none."""
        size = min(self.window // 6, _LARGEST_PART)
        return size if size >= _SMALLEST_PART and self.engine == "obstore" else 0

    @property
    def _options(self) -> Options:
        return self.connection.options

    def _driver(self, progress: Callable[[], None] | None = None) -> RemoteDriver:
        return RemoteDriver(self.connection, self.path, progress)


class _TakenError(Exception):
    """The name was taken during an upload."""
