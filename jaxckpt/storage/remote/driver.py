"""Requests to a bucket or server, with retries and timeouts. A failure is never reported as absence."""

from __future__ import annotations

import contextlib
import errno
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jaxckpt.errors import StorageError
from jaxckpt.runtime.workers import concurrently, usable_cores
from jaxckpt.storage.base import Bytes, Entry, InDoubtError
from jaxckpt.storage.failures import failure
from jaxckpt.storage.remote.client import RequestError, RetryClock
from jaxckpt.storage.remote.connection import Connection
from jaxckpt.storage.remote.obstore_client import ObstoreClient

T = TypeVar("T")
_PAGE = 1000
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_NO_FILE = re.compile(r"NoSuchKey|BlobNotFound|No such object")


class RemoteDriver:
    """A `Driver` for the folder at `path`. Its requests share one clock."""

    gap = 2**18

    def __init__(self, connection: Connection, path: str, progress: Callable[[], None] | None = None) -> None:
        endpoint = connection.endpoint
        self.threads = endpoint.threads
        # malloc keeps about 64 MiB of replies for each core. More are mapped afresh, at twice the CPU time.
        self.request_size = 2**23 if self.threads <= 8 * usable_cores() else 2**22
        self._connection, self._folder = connection, path
        self._clock = RetryClock(endpoint.timeout, endpoint.settings.get("retries"), progress)

    def get(self, key: str, start: int, stop: int | None, role: str = "arrays") -> Bytes | bytes | None:
        def read(client: Any, path: str) -> Any:
            try:
                return client.get(path, start, stop, self._clock)
            except RequestError as error:
                if error.status != 416:
                    raise
                return b""

        return self._look(key, role, read)

    def size(self, key: str) -> int | None:
        return self._look(key, "small", lambda client, path: client.size(path, self._clock))

    def stamp(self, key: str, role: str) -> Any:
        """A token that changes when the file is written, or None if it is missing."""
        return self._look(key, role, lambda client, path: client.stamp(path, self._clock))

    def copies(self, nbytes: int) -> bool:
        return getattr(self._connection.clients.writes, "copies", False)

    def put(self, key: str, data: Bytes | bytes) -> None:
        with self._failing(key, "write"):
            self._ask("writes", lambda client: client.put(self._path(key), data, self._clock))

    def put_if(self, key: str, data: bytes, stamp: Any) -> bool:
        """Write a file if its stamp is still this one."""
        with self._failing(key, "write", InDoubtError):
            try:
                self._ask("writes", lambda client: client.put_if(self._path(key), data, stamp, self._clock))
            except RequestError as error:
                if error.status != 412:
                    raise
                return False
        return True

    def put_parts(self, key: str, parts: Iterable[bytes], size: int, threads: int) -> None:
        client = self._connection.clients.writes
        assert isinstance(client, ObstoreClient)
        with self._failing(key, "write"):
            client.put_parts(self._path(key), parts, size, threads, self._clock)

    def duplicate(self, key: str, new_key: str) -> bool:
        """Have the server copy a file. False if it did not, as tensorstore cannot ask for that."""
        if copy := getattr(self._connection.clients.lists, "copy", None):
            with contextlib.suppress(RequestError):
                self._clock.retrying(lambda: copy(self._path(key), self._path(new_key), self._clock))
                return True
        return False

    def close(self) -> None:
        self._clock.close()

    def delete(self, keys: Sequence[str]) -> None:
        """Remove files, in as few requests as the server allows."""
        self.require_writable(keys[0], "delete")
        bulk = getattr(self._connection.clients.deletes, "bulk", 1)
        batches = [keys[start : start + bulk] for start in range(0, len(keys), bulk)]
        options = self._connection.options
        done = concurrently(lambda batch: len(batch) > 1 and self._delete(batch), batches, options)
        concurrently(
            self._delete, [[key] for batch, gone in zip(batches, done) if not gone for key in batch], options
        )

    def entries(self, key: str, depth: int | None) -> dict[str, Entry]:
        """The names at most `depth` levels below a folder, whose key is empty or ends with `/`."""
        most = _PAGE if depth and depth > 1 else math.inf
        found = self._list(key, depth == 1, most)
        if depth and len(found) >= most and getattr(self._connection.clients.lists, "delimits", False):
            # There may be any number of files further down, so go level by level.
            found = self._list(key, True, math.inf)
            folders = [name for name in found if name.endswith("/") and name != "/"]
            inside = concurrently(
                lambda name: self.entries(f"{key}{name}", depth - 1), folders, self._connection.options
            )
            found |= {
                top + name: entry for top, below in zip(folders, inside) for name, entry in below.items()
            }
        entries: dict[str, Entry] = {}
        for name, entry in found.items():
            parts = name.split("/")
            entries |= {"/".join(parts[:level]) + "/": Entry() for level in range(1, len(parts))[:depth]}
            if parts[-1] and (depth is None or len(parts) <= depth):
                entries[name] = entry
        return entries

    def require_writable(self, key: str, action: str) -> None:
        if self._connection.clients.writes is None:
            remedy = "Save to a local path, s3://, gs:// or az://."
            raise failure(self._where(key), action, "http(s):// is read-only", remedy, errno.EROFS)

    def _list(self, key: str, delimiter: bool, most: float) -> dict[str, Entry]:
        prefix = f"{self._path(key)}/".lstrip("/")
        with self._failing(key, "list"):
            found = self._ask("lists", lambda client: client.list(prefix, delimiter, most, self._clock))
        # The folder's own marker object stays as an entry, since the count shows whether the listing is
        # complete.
        return {
            path[len(prefix) :] if path.startswith(prefix) else "": entry for path, entry in found.items()
        }

    def _delete(self, keys: Sequence[str]) -> bool:
        """Delete the keys in one request.

        False if a bulk request failed and they must be deleted one by one.
        """
        connection, paths = self._connection, [self._path(key) for key in keys]
        with self._failing(keys[0] if len(keys) == 1 else "", "delete"):
            if len(keys) == 1:
                self._unless_missing(
                    lambda: self._ask("deletes", lambda c: c.delete(paths, self._clock)), paths[0]
                )
                return True
            try:
                if connection.deletes_in_bulk and (client := connection.clients.deletes):
                    self._clock.retrying(lambda: client.delete(paths, self._clock))
                    return True
            except RequestError as error:
                if error.kind in ("silence", "network") or error.throttled:
                    raise
                connection.deletes_in_bulk = error.status not in (400, 405, 501)  # not every server has it
        return False

    def _look(self, key: str, role: str, request: Callable[[Any, str], T]) -> T | None:
        if not (path := self._path(key)):  # the top of a bucket is no file
            return None
        with self._failing(key, "read"):
            return self._unless_missing(lambda: self._ask(role, lambda client: request(client, path)), path)

    def _unless_missing(self, request: Callable[[], T], path: str) -> T | None:
        """None for a missing file. A missing bucket has the same status, and raises."""
        connection = self._connection
        try:
            return request()
        except RequestError as error:
            if error.status != 404 or (connection.clients.lists and _NO_BUCKET.search(error.body)):
                raise
            connection.exists |= bool(_NO_FILE.search(error.body))
        if not connection.exists:
            try:
                self._ask("lists", lambda client: client.list(f"{path}/absent/", True, 1, self._clock))
            except RequestError as error:
                if error.status not in (401, 403):  # a bucket that refuses does exist
                    raise
            connection.exists = True
        self._clock.advance()
        return None

    def _ask(self, role: str, request: Callable[[Any], T]) -> T:
        """Make a request through the client that has this role in `Clients`."""
        connection = self._connection
        clients = connection.clients
        try:
            result = self._clock.retrying(lambda: request(getattr(clients, role)))
        except RequestError as error:
            if error.kind == "unsupported" and role != "fallback" and clients.fallback:
                return self._ask("fallback", request)
            if connection.adapt(clients, error, self._clock):
                return self._ask(role, request)
            raise
        connection.exists = True
        return result

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key.strip('/')}".strip("/")

    def _where(self, key: str) -> str:
        return f"{self._connection.endpoint.url}/{self._path(key)}"

    @contextlib.contextmanager
    def _failing(self, key: str, action: str, kind: type[StorageError] = StorageError) -> Iterator[None]:
        if action == "write":
            self.require_writable(key, action)
        try:
            yield
        except RequestError as error:
            advice, with_options, code = _diagnose(error)
            end = "."
            if code == errno.EACCES:
                if not self._clock.unanswered:
                    kind = StorageError  # a denied request was certainly not applied
                if self._connection.endpoint.settings.get("anonymous"):
                    end += ' None were sent, since Options.storage has "anonymous".'
            remedy = advice + end + (f" In Python, {with_options}." if with_options else "")
            raise failure(self._where(key), action, str(error), remedy, code, kind) from None


def _diagnose(error: RequestError) -> tuple[str, str, int | None]:
    """A remedy, its continuation for Python callers (the command line has no `Options`), and an errno."""
    if error.status in (401, 403) or error.kind == "credentials":
        return "Check the credentials, and that they allow this on this path", "", errno.EACCES
    if error.status == 404:
        return "Check the name of the bucket and the endpoint. jaxckpt does not create buckets", "", None
    if error.kind == "silence":
        return "Check the network and the server", "you can raise Options(timeout=)", errno.ETIMEDOUT
    if error.kind == "certificate":
        advice = "Name the authority's file in AWS_CA_BUNDLE or SSL_CERT_FILE"
        return advice, 'you can name it in Options(storage={"ca_bundle": ...})', None
    if error.status == 507:
        return "The server is full. Free some space, or save somewhere else", "", errno.ENOSPC
    if error.throttled:
        return (
            "The server is throttling requests, or is overloaded. Try again later",
            "you can lower Options(threads=), or make fewer files with Options(pack_below=), or wait longer "
            "with Options(timeout=)",
            None,
        )
    if error.status >= 500:
        return "The server failed. Check its status, and try again", "", None
    return (
        "Check the address, the region and the network",
        "also check the settings in Options(storage=)",
        None,
    )
