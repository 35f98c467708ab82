"""A folder in an S3, GCS or Azure bucket, or on a web server. A failure is never reported as absence."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c

from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.runtime import memory
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage.base import Bytes, Entry, InDoubtError, Queue
from jaxckpt.storage.failures import failure
from jaxckpt.storage.python_queue import PythonQueue
from jaxckpt.storage.remote.azure import AzureClient
from jaxckpt.storage.remote.client import ABSENT, Bucket, Client
from jaxckpt.storage.remote.endpoints import Endpoint, parse_url
from jaxckpt.storage.remote.errors import RequestError, diagnose, ignoring, status_error
from jaxckpt.storage.remote.gcs import GcsClient
from jaxckpt.storage.remote.retries import RetryClock, T
from jaxckpt.storage.remote.s3 import S3Client
from jaxckpt.storage.remote.web import WebClient

_CLIENTS: dict[str, Callable[[Endpoint], Bucket]] = {"s3": S3Client, "gs": GcsClient, "az": AzureClient}
_FOR_EACH_REQUEST = 40 * 2**20  # a whole chunk, and some to spare since requests end out of order
_SMALLEST_PART, _LARGEST_PART, _MOST_PARTS = 5 * 2**20, 2**25, 10_000  # the first and last are S3's rules
_NO_CONDITIONS = re.compile(r"If-(None-)?Match|NotImplemented|[Cc]onditional (write|put|request)s? ")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_NO_FILE = re.compile(r"NoSuchKey|BlobNotFound|No such object")


def open_remote(scheme: str, rest: str, options: Options) -> RemoteStore:
    endpoint, path = parse_url(scheme, rest, options)
    client = WebClient(endpoint) if endpoint.kind == "http" else _bucket(endpoint, os.getpid())
    return RemoteStore(client, path, options)


@functools.lru_cache(maxsize=16)
def _bucket(endpoint: Endpoint, process: int) -> Bucket:
    """Kept from call to call, with its connections and what it has learnt of the server."""
    return _CLIENTS[endpoint.kind](endpoint)


@dataclasses.dataclass(frozen=True)
class RemoteStore:
    """A `Store` at `path` in a bucket, or on a web server, where it is read-only."""

    client: Client
    path: str
    options: Options
    cheap_requests = renames = False
    largest_pack = 2**24  # one connection is slow, so many requests have to fit the window

    @property
    def url(self) -> str:
        return f"{self.client.endpoint.url}/{self.path}".rstrip("/")

    @property
    def engine(self) -> str:
        return self.client.engine

    @property
    def window(self) -> int:
        endpoint = self.client.endpoint
        wanted = (
            endpoint.threads
            * _FOR_EACH_REQUEST
            * (2 if endpoint.engine in ("tensorstore", "botocore") else 1)
        )
        return max(min(wanted, memory.memory_limit(self.options) // 4), memory.window(self.options))

    @property
    def largest_file(self) -> int:
        """The most that `create` takes within the memory limit."""
        return self._part * _MOST_PARTS or memory.memory_limit(self.options) // 4

    def is_link(self, key: str) -> bool:
        return False

    def is_folder(self, key: str) -> bool:
        return False

    def child(self, key: str) -> RemoteStore:
        return dataclasses.replace(self, path=self._path(key))

    def above(self) -> RemoteStore:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0])

    def where(self, key: str) -> str:
        return self.child(key).url

    def exists(self, key: str) -> bool:
        return self.entry(key) is not None

    def size(self, key: str) -> int | None:
        return (self.entry(key) or Entry()).size

    def entry(self, key: str) -> Entry | None:
        with self._failing(key, "read"):
            return self._look(key, self.client.stat)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if stop is None or start < stop:
            with self._failing(key, "read"), ignoring(416):
                found = self._look(key, lambda path, clock: self.client.get(path, start, stop, clock))
                return None if found is None else found[0]
        return b"" if self.exists(key) else None  # Data Lake gives a 416 for a folder too

    def list(self, key: str = "", depth: int | None = None) -> Sequence[str] | None:
        entries = self.entries(key, depth)
        return None if entries is None else [*entries]

    def entries(
        self, key: str = "", depth: int | None = None, *, progress: Callable[[], None] | None = None
    ) -> Mapping[str, Entry] | None:
        if not isinstance(self.client, Bucket):
            return None
        with self._failing(key, "list"):
            return dict(sorted(self.child(key)._entries(depth, self._clock(progress)).items()))

    def queue(self) -> Queue:
        return PythonQueue(self, _Driver(self), self.window)

    def sync(self, keys: Sequence[str]) -> None:
        """A bucket has made a write durable when it answers."""

    def free_space(self) -> None:
        return None

    def put(self, key: str, data: bytes, *, staging: str | None = None) -> None:
        bucket = self._bucket(key, "write")
        # For a claim, try a commit's conditions, so that a server that lacks them refuses before the upload.
        probing = staging is not None and bucket.endpoint.conditional_writes
        written = self._change(key, data, ABSENT if probing else None)
        if probing and written and not bucket.checks_conditions:
            bucket.checks_conditions = bool(self._change(key, data, written.tag or ABSENT))

    def publish(
        self, key: str, data: bytes, *, staging: str, replace: bool, ready: Callable[[], None] | None = None
    ) -> bool:
        # Even a replacement is conditional. Otherwise a delayed copy of the request could bring this manifest
        # back after another save had replaced it and deleted its data.
        self._bucket(key, "write")
        if (old := self.entry(key)) and not replace:  # the only check, where a server ignores conditions
            return False
        if ready:
            ready()
        return bool(self._change(key, data, (old or Entry()).tag or ABSENT))

    def withdraw(self, key: str, *, staging: str, ready: Callable[[], bool]) -> bool:
        self._bucket(key, "delete")
        old = self.entry(key)
        return bool(ready() and old and self._change(key, None, old.tag))

    def duplicate(self, pairs: Sequence[tuple[str, str]], progress: Callable[[], None]) -> Sequence[bool]:
        clock = self._clock(progress)

        def copy(pair: tuple[str, str]) -> bool:
            with contextlib.suppress(RequestError):
                self._bucket(pair[1], "write").copy(self._path(pair[0]), self._path(pair[1]), clock)
                return True
            return False

        return concurrently(copy, pairs, self.options)

    def create(self, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
        """Make `key` hold `parts` in one atomic step. False if the name is taken and not replaced."""
        pieces = _pieces(parts, self._part or math.inf)
        first = [*itertools.islice(pieces, 2)]
        sent: list[tuple[int, int]] = []  # the size and CRC of each piece

        def noted(piece: bytes) -> bytes:
            sent.append((len(piece), google_crc32c.value(piece)))
            return piece

        def checked() -> Iterator[bytes]:
            while first:
                yield noted(first.pop(0))
            yield from map(noted, pieces)
            if not replace and self.exists(key):  # the only check on Azure, where obstore sends no condition
                raise status_error(412)

        if len(first) == 1:
            if self.publish(key, noted(first[0]), staging="", replace=replace):
                return True
        elif replace or not self.exists(key):
            bucket = self._bucket(key, "write")
            new = not replace and bucket.endpoint.conditional_writes
            threads = min(max(self.window // self._part - 4, 1), bucket.endpoint.threads)
            with self._failing(key, "write"), ignoring(412):
                bucket.upload(self._path(key), checked(), new, threads, self._clock())
                return True
        # When a reply is lost, the request that is sent again collides with its own first copy.
        ends = [0, *itertools.accumulate(size for size, _ in sent)]
        found = (google_crc32c.value(self.read(key, *span) or b"") for span in itertools.pairwise(ends))
        return bool(sent) and self.size(key) == ends[-1] and all(a == b for a, (_, b) in zip(found, sent))

    def delete(self, keys: Sequence[str], *, ordered: bool = True) -> None:
        bucket, clock = self._bucket("", "delete"), self._clock()

        def left_of(batch: Sequence[str]) -> Sequence[str]:
            # Not every server deletes in bulk, and one by one each file gives its own cause.
            with ignoring(400, 403, 404, 405, 501):
                if len(batch) > 1 and bucket.delete_all([*map(self._path, batch)], clock):
                    return []
            return batch

        def remove_folder(path: str) -> None:
            with ignoring(400, 403, 404, 409):  # such as one that is not empty
                bucket.delete(f"{path}/", None, clock)

        files = [key for key in keys if not key.endswith("/")]
        folders = {self._path(key) for key in keys if key.endswith("/")} - {""}
        with self._failing("", "delete"):
            for group in [[file] for file in files] if ordered else [files]:
                batches = [group[at : at + bucket.bulk] for at in range(0, len(group), bucket.bulk)]
                left = [*itertools.chain(*concurrently(left_of, batches, self.options))]
                concurrently(lambda key: self._change(key, None, None), left, self.options)
            if folders and bucket.has_folders(clock):
                for depth in sorted({path.count("/") for path in folders}, reverse=True):
                    concurrently(remove_folder, [f for f in folders if f.count("/") == depth], self.options)

    def _change(self, key: str, data: bytes | None, tag: str | None) -> Entry | None:
        """Write a file, or remove it if `data` is None, if it has this tag. None if it has another."""
        action = "delete" if data is None else "write"
        bucket, clock, path = self._bucket(key, action), self._clock(), self._path(key)

        if tag is not None and not bucket.endpoint.conditional_writes:
            return self._change(key, data, None) if self._tag(key) == tag else None
        with self._failing(key, action, clock):
            try:
                if data is not None:
                    return Entry(len(data), bucket.put(path, data, tag, clock))
                bucket.delete(path, tag, clock)
            except RequestError as error:
                gone = error.status == 404 and not _NO_BUCKET.search(error.body)
                now = ABSENT if gone else self._tag(key) if error.status == 412 else tag
                if data is None and now == ABSENT:  # perhaps by an earlier try
                    return Entry()
                if tag is not None and now != tag:
                    return None
                if tag is not None and (error.status in (412, 501) or _NO_CONDITIONS.search(error.body)):
                    error.kind = "condition"
                raise
        return Entry()

    def _tag(self, key: str) -> str:
        return (self.entry(key) or Entry()).tag or ABSENT

    def _entries(self, depth: int | None, clock: RetryClock) -> dict[str, Entry]:
        bucket, prefix = self._bucket("", "list"), f"{self.path}/".lstrip("/")
        found, token = bucket.page(prefix, delimiter := "/" * (depth == 1), None, clock)
        entries: dict[str, Entry] = {}
        if token and depth and depth > 1:  # there may be any number of files further down: go level by level
            entries = self._entries(1, clock)
            tops = [name for name in entries if name.endswith("/") and name != "/"]
            inside = concurrently(lambda top: self.child(top)._entries(depth - 1, clock), tops, self.options)
            return entries | {top + name: below[name] for top, below in zip(tops, inside) for name in below}
        while token:
            more, token = bucket.page(prefix, delimiter, token, clock)
            found |= more
        for path, entry in found.items():
            parts = path[len(prefix) :].split("/") if path.startswith(prefix) else [""]
            entries |= {"/".join(parts[:level]) + "/": Entry() for level in range(1, len(parts))[:depth]}
            if parts[-1] and (depth is None or len(parts) <= depth):
                entries["/".join(parts)] = entry
        return entries

    def _look(self, key: str, request: Callable[[str, RetryClock], T], clock: Any = None) -> T | None:
        """None for a missing file. A missing bucket has the same status, and raises."""
        client, path, clock = self.client, self._path(key), clock or self._clock()
        if not path:  # the top of a bucket is no file
            return None
        try:
            found = request(path, clock)
        except RequestError as error:
            if error.status != 404 or (isinstance(client, Bucket) and _NO_BUCKET.search(error.body)):
                raise
            if isinstance(client, Bucket) and not (client.exists or _NO_FILE.search(error.body)):
                with ignoring(401, 403):  # a bucket that refuses does exist
                    client.page(f"{path}/absent/", "/", None, clock)
            found = None
            clock.advance()
        client.exists = True
        return found

    @property
    def _part(self) -> int:
        """The size of each part of a large file, or 0 if the memory limit allows none."""
        size = min(self.window // 6, _LARGEST_PART) // 2**20 * 2**20
        return size if size >= _SMALLEST_PART else 0

    def _path(self, key: str) -> str:
        return f"{self.path}/{key.strip('/')}".strip("/")

    def _clock(self, progress: Callable[[], None] | None = None) -> RetryClock:
        client, endpoint = self.client, self.client.endpoint
        return RetryClock(client.pace, client.credentials, endpoint.timeout, endpoint.retries, progress)

    def _bucket(self, key: str, action: str) -> Bucket:
        if not isinstance(self.client, Bucket):
            remedy = "Save to a local path, s3://, gs:// or az://."
            raise failure(self.where(key), action, "http(s):// is read-only", remedy, errno.EROFS)
        return self.client

    @contextlib.contextmanager
    def _failing(self, key: str, action: str, changing: RetryClock | None = None) -> Iterator[None]:
        """`changing` is the clock of a change, which stays in doubt once any try has had no clear answer."""
        try:
            yield
        except RequestError as error:
            advice, with_options, code = diagnose(error)
            if code == errno.EACCES and self.client.endpoint.anonymous:
                advice += '. None were sent, since Options.storage has "anonymous"'
            remedy = f"{advice}." + (f" In Python, {with_options}." if with_options else "")
            kind = InDoubtError if changing and changing.unanswered else StorageError
            raise failure(self.where(key), action, str(error), remedy, code, kind) from None


class _Driver:
    """A `Driver` for a store's array data. Its requests share one clock."""

    gap = 2**18

    def __init__(self, store: RemoteStore) -> None:
        self._store, self._clock, self.threads = store, store._clock(), store.client.endpoint.threads
        self._direct = store.engine not in ("obstore", "tensorstore")  # the client moves the data too
        # malloc keeps about 64 MiB of replies for each core. More are mapped afresh, at twice the CPU time.
        self.request_size = 2**23 if self.threads <= 8 * usable_cores() else 2**22

    def get(self, key: str, start: int, stop: int) -> Bytes | bytes | None:
        def read(path: str, clock: RetryClock) -> Bytes | bytes:
            if self._direct:
                return self._store.client.get(path, start, stop, clock)[0]
            return self._store._bucket(key, "read").move(lambda by: by.get(path, start, stop, clock), clock)

        if start == stop:  # no request can ask for an empty range
            return self._store.read(key, start, stop)
        with self._store._failing(key, "read"), ignoring(416):
            return self._store._look(key, read, self._clock)
        return b""

    def copies(self, nbytes: int) -> bool:
        return self._store.engine != "obstore"

    def put(self, key: str, data: Bytes | bytes) -> None:
        bucket, path, clock = self._store._bucket(key, "write"), self._store._path(key), self._clock
        with self._store._failing(key, "write"):
            if self._direct:
                bucket.put(path, bytes(data), None, clock)
            else:
                bucket.move(lambda engine: engine.put(path, data, clock), clock)

    def close(self) -> None:
        self._clock.close()


def _pieces(parts: Iterable[Bytes | bytes], size: float) -> Iterator[bytes]:
    """The same bytes, in pieces of this size but for the last."""
    buffer = io.BytesIO()
    for part in parts:
        rest = memoryview(part)  # type: ignore[arg-type]
        while len(rest) > size - buffer.tell():
            rest = rest[buffer.write(rest[: int(size) - buffer.tell()]) :]
            yield buffer.getvalue()
            buffer = io.BytesIO()
        buffer.write(rest)
    yield buffer.getvalue()
