"""Requests to a bucket or server through tensorstore, bounded in time, with failures told from absence."""

from __future__ import annotations

import contextlib
import errno
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.storage.base import Bytes, InDoubtError
from jaxckpt.storage.driver import complaint, out_of_range, refuse_fork, write_copy
from jaxckpt.storage.endpoints import THREADS, Endpoint, gcs_api
from jaxckpt.storage.failures import failure

_POLL = 0.05
_GRACE = 1.0  # for writes in flight to land when a queue closes, so that the clean-up finds their files
_FIRST_PROBE, _PROBE, _PROBES = 2**20, 2**16, 8
_NO_BUCKET = "Check the name of the bucket and the endpoint. jaxckpt does not create buckets."


class Connection:
    """A bucket or server, opened on first use, and what has been learnt about it."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self.url, self.spec = endpoint
        self.driver: str = self.spec["driver"]
        self.options = options
        self.exists = self.driver == "http"
        self.honours_ranges = False  # until it has been seen to
        self.unranged: set[str] = set()  # files that came whole when a range was asked for
        self.whole_files: dict[str, bytes] = {}  # the last two, from a server that ignores ranges
        self.one_at_a_time = threading.Lock()
        self._opening = threading.Lock()
        self._kvstore: Any = None

    def kvstore(self) -> Any:
        refuse_fork(self.url)
        with self._opening:
            if self._kvstore is None:
                import tensorstore as ts

                self._kvstore = ts.KvStore.open(self.spec).result()
            return self._kvstore


class RemoteDriver:
    """A `Driver` for the folder at `path`. Its requests share one clock of time without progress."""

    request_size = 8 * 2**20
    gap = 2**18

    def __init__(self, connection: Connection, path: str) -> None:
        self.threads = connection.options.threads or THREADS
        self._connection = connection
        self._folder = path
        self._progress = -math.inf
        self._abandon_at = math.inf

    def get(self, key: str, start: int, stop: int | None) -> bytes | None:
        with self._failing(key, "read"):
            reply = self._range(key, start, stop)
            return b"" if isinstance(reply, _Short) else reply

    def copies(self, parts: Sequence[Bytes | bytes]) -> bool:
        return True  # a request that was abandoned may still be sent, after the caller has changed its array

    def put(self, key: str, parts: Sequence[Bytes | bytes]) -> None:
        self.require_writable(key, "write")
        with self._failing(key, "write"):
            self._ask(lambda kv: write_copy(kv, self._path(key), parts))
            self._connection.exists = True

    def close(self) -> None:
        self._abandon_at = time.monotonic() + _GRACE

    def require_writable(self, key: str, action: str) -> None:
        if self._connection.driver == "http":
            remedy = "Save to a local path, s3:// or gs://."
            raise failure(self._where(key), action, "http(s):// is read-only", remedy, errno.EROFS)

    def stamp(self, key: str) -> tuple[bool, bytes]:
        """Whether a file exists, and a token that changes when it is written."""
        with self._failing(key, "read"):
            reply = self._read(key, 0, 0)
            return reply.state == "value", reply.stamp.generation

    def put_if(self, key: str, data: bytes, token: bytes) -> bool:
        """Write a file if its token is still this one."""
        with self._failing(key, "write", InDoubtError):
            return bool(self._ask(lambda kv: kv.write(self._path(key), data, if_equal=token)).generation)

    def delete(self, keys: Sequence[str]) -> None:
        """Remove files, all at once."""
        self.require_writable(keys[0], "delete")
        with self._failing(keys[0] if len(keys) == 1 else "", "delete"):
            self._ask_all([self._deleting(key) for key in keys])

    def list(self, key: str) -> list[str]:
        """The names of all the files below a folder, relative to it."""
        path = self._path(key).encode(errors="surrogateescape")
        prefix, after = (path + b"/", path + b"0") if path else (b"", b"")  # "0" is the byte after "/"
        with self._failing(key, "list"):
            try:
                names = self._ask(lambda kv: kv.list(kv.KeyRange(prefix, after)))
            except ValueError:
                self._doubt_gcs_listing(key)
                raise
            # tensorstore could strip the prefix, but aborts the process if a server lists a name without it.
            names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
            if not names:
                self._doubt_gcs_listing(key)
        self._connection.exists = True
        return [name.decode(errors="surrogateescape") for name in names]

    def size(self, key: str) -> int | None:
        """Search for the end of a file. tensorstore tells a size only when a range crosses the end."""
        with self._failing(key, "read"):
            first = self._range(key, 0, _FIRST_PROBE)
            if first is None or isinstance(first, _Short):
                return None if first is None else first.size or 0
            if whole := self._connection.whole_files.get(self._path(key)):
                return len(whole)
            low, high = _FIRST_PROBE, None
            while high is None or low < high:
                if high is None:
                    starts = [low * 4**n for n in range(_PROBES)]
                else:
                    starts = [low + (high - low) * n // _PROBES for n in range(_PROBES)]
                futures = [self._reading(key, start, start + _PROBE)(self._kvstore) for start in starts]
                for start, future in zip(starts, futures):
                    try:
                        if self._ask(self._reading(key, start, start + _PROBE), future).state != "value":
                            return None
                    except ValueError as error:
                        if (size := _short(error).size) is not None:
                            return size
                        high = start
                        break
                    low = start + _PROBE
            return low

    def _range(self, key: str, start: int, stop: int | None) -> bytes | _Short | None:
        """Read a range, even from a server that answers with the whole file."""
        connection = self._connection
        if connection.driver != "http" or (start, stop) == (0, None):
            return self._ranged(key, start, stop)
        if not connection.honours_ranges:
            with connection.one_at_a_time:  # since each reply may be a whole file
                if not connection.honours_ranges:
                    return self._range_in_doubt(key, start, stop)
        try:
            return self._ranged(key, start, stop)
        except _RangeIgnoredError:
            connection.unranged.add(self._path(key))
            connection.honours_ranges = False
            return self._range(key, start, stop)

    def _range_in_doubt(self, key: str, start: int, stop: int | None) -> bytes | _Short | None:
        connection, path = self._connection, self._path(key)
        # One or two may be generated pages, such as a folder's index. More show how the server is.
        if path not in connection.unranged and len(connection.unranged) < 3:
            try:
                reply = self._ranged(key, start, stop)
            except _RangeIgnoredError:
                connection.unranged.add(path)
            else:
                connection.honours_ranges = isinstance(reply, bytes)
                return reply
        return self._from_whole_file(key, start, stop)

    def _ranged(self, key: str, start: int, stop: int | None) -> bytes | _Short | None:
        try:
            reply = self._read(key, start, stop)
        except ValueError as error:
            if "ignored by server" in str(error):
                raise _RangeIgnoredError(str(error)) from None
            return _short(error)
        return reply.value if reply.state == "value" else None

    def _from_whole_file(self, key: str, start: int, stop: int | None) -> bytes | _Short | None:
        files, path = self._connection.whole_files, self._path(key)
        if path not in files:
            if len(files) > 1:
                del files[next(iter(files))]
            whole = self._ranged(key, 0, None)
            if not isinstance(whole, bytes):
                return whole
            files[path] = whole
        size = len(files[path])
        return _Short(size) if (stop or 0) > size else files[path][start:stop]

    def _read(self, key: str, start: int, stop: int | None) -> Any:
        if not self._path(key):  # the top of a bucket is no file
            return self._kvstore.ReadResult("missing")
        reply = self._ask(self._reading(key, start, stop))
        if reply.state == "value":
            self._connection.exists = True
        elif reply.state != "missing":
            raise ValueError("The server answered with neither the file nor its absence")
        else:
            self._confirm_bucket(key)
        return reply

    def _reading(self, key: str, start: int, stop: int | None) -> Callable[[Any], Any]:
        return lambda kv: kv.read(self._path(key), byte_range=slice(start, stop))

    def _deleting(self, key: str) -> Callable[[Any], Any]:
        return lambda kv: kv.write(self._path(key), None)

    def _confirm_bucket(self, key: str) -> None:
        """Raise if the bucket is missing, which a read reports just as it does a missing file."""
        connection = self._connection
        if connection.exists:
            return
        import tensorstore as ts

        try:
            if connection.driver == "s3":
                unused = f"{self._path(key)}/absent"
                self._ask(lambda kv: kv.list(kv.KeyRange(f"{unused}0", f"{unused}1")))
            else:  # GCS says whether a bucket exists to a request with no credentials
                spec = {"driver": "http", "base_url": gcs_api()}
                spec["http_request_retries"] = connection.spec["gcs_request_retries"]
                api = ts.KvStore.open(spec).result()
                if (
                    self._ask(lambda _: api.read(f"storage/v1/b/{connection.spec['bucket']}")).state
                    != "value"
                ):
                    raise ValueError("NOT_FOUND: The bucket does not exist")
        except ValueError as error:
            if _diagnose(error)[1] != errno.EACCES:  # a bucket that refuses does exist
                raise
        connection.exists = True

    def _doubt_gcs_listing(self, key: str) -> None:
        """tensorstore takes GCS's refusal of a listing for an empty one. It does report that of a read."""
        if self._connection.driver == "gcs":
            self._read(f"{key}/absent", 0, 0)

    @property
    def _kvstore(self) -> Any:
        return self._connection.kvstore()

    def _ask_all(self, requests: Sequence[Callable[[Any], Any]]) -> None:
        futures = [request(self._kvstore) for request in requests]
        try:
            for request, future in zip(requests, futures):
                self._ask(request, future)
        finally:
            for future in futures:
                future.cancel()

    def _ask(self, request: Callable[[Any], Any], started: Any = None) -> Any:
        """The answer to a request, which must be safe to repeat.

        tensorstore retries after an error but waits for ever on a silent connection, so halfway to the
        timeout the request is sent once more, and the first answer counts.
        """
        futures = [started or request(self._kvstore)]
        began, timeout = time.monotonic(), self._connection.options.timeout
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    future = futures[0] if futures[0].done() else futures[-1]
                    future.exception(timeout=_POLL)
                    self._progress = time.monotonic()
                    return future.result()
                now = time.monotonic()
                silence = now - max(began, self._progress)
                if now > self._abandon_at:
                    raise CancelledError
                if silence > timeout:
                    raise ValueError(f"DEADLINE_EXCEEDED: No request succeeded for {timeout:g} s")
                if silence > timeout / 2 and len(futures) == 1:
                    futures.append(request(self._kvstore))
        finally:
            for future in futures:
                future.cancel()

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key.strip('/')}".strip("/")

    def _where(self, key: str) -> str:
        return f"{self._connection.url}/{self._path(key)}"

    @contextlib.contextmanager
    def _failing(self, key: str, action: str, kind: type[StorageError] = StorageError) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            remedy, code = _diagnose(error)
            status = re.search(r"http_response_code='(\d+)'", str(error))
            cause = re.sub(r"^[A-Z_]+: ", "", complaint(error)).rstrip(".")
            cause += f" (HTTP {status[1]})" if status else ""
            kind = StorageError if code == errno.EACCES else kind  # a refusal leaves no doubt
            raise failure(self._where(key), action, cause, remedy, code, kind) from None


class _RangeIgnoredError(ValueError):
    """The server sent a whole file in place of a range."""


class _Short:
    """The answer when a file ends before a range does. The server may have said where."""

    def __init__(self, size: int | None) -> None:
        self.size = size


def _short(error: ValueError) -> _Short:
    """What an error says about the end of the file. Any other error is raised."""
    if out_of_range(error):
        size = re.search(r"(?:total|of) size (\d+)", complaint(error))
        return _Short(int(size[1]) if size else None)
    # Some servers answer a range past the end with a backward one, instead of refusing it.
    backward = re.search(r'Content-Range.*"bytes (\d+)-(-?\d+)/\d+"', str(error))
    if backward and int(backward[1]) > int(backward[2]):
        return _Short(None)
    raise error


def _diagnose(error: ValueError) -> tuple[str, int | None]:
    """A remedy and an errno."""
    text = str(error)
    status = found[1] if (found := re.search(r"(?:http_response_code='|HTTP code )(\d+)", text)) else None
    if status in ("401", "403") or text.startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
        return "Check the credentials, and that they allow this on this path.", errno.EACCES
    if text.startswith("NOT_FOUND"):
        return _NO_BUCKET, None
    if text.startswith("DEADLINE_EXCEEDED"):
        return "Check the network and the server, or raise Options(timeout=).", errno.ETIMEDOUT
    if status == "507":
        return "The server is full. Free some space, or save somewhere else.", errno.ENOSPC
    return "Check the address, the region, Options(storage=) and the network, and try again.", None
