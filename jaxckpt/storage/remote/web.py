"""Plain HTTP requests, and the client of a web server."""

from __future__ import annotations

import functools
import os
import re
import threading
from typing import Any
from urllib.parse import quote

from jaxckpt.storage.base import Entry
from jaxckpt.storage.remote.client import Client
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.errors import RequestError, status_error
from jaxckpt.storage.remote.retries import RetryClock, likely_size


@functools.lru_cache(maxsize=16)
def _session(endpoint: Endpoint, process: int) -> Any:
    import requests

    class Session(requests.Session):
        def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
            """A redirect does not take the user's headers to another host."""
            if self.should_strip_auth(response.request.url, prepared_request.url):
                for name in ("Authorization", *dict(endpoint.headers)):
                    prepared_request.headers.pop(name, None)

    session = Session()
    session.headers.update({"Accept-Encoding": "identity", **dict(endpoint.headers)})
    session.auth = lambda request: request  # or ~/.netrc would replace the Authorization header
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=2 * endpoint.threads))
    return session


def send(endpoint: Endpoint, method: str, url: str, headers: Any, data: bytes = b"") -> tuple[Any, bytes]:
    """One request, on a connection that is kept. It gives a reply that is no error, and its body."""
    from requests import ConnectionError, Timeout
    from urllib3.exceptions import HTTPError

    session, timeout = _session(endpoint, os.getpid()), min(2 * endpoint.timeout, 10**6)
    settings = {"stream": True, "verify": endpoint.authorities or True, "timeout": timeout}
    try:
        with session.request(method, url, headers=headers, data=data, **settings) as reply:
            body = reply.raw.read(decode_content=True)
    except (OSError, HTTPError) as error:  # its text would show the query string
        if "certificate" in str(error).lower():
            raise RequestError("certificate", "The server's certificate is not trusted") from None
        if not isinstance(error, ConnectionError | Timeout | HTTPError):
            raise RequestError("other", f"The request failed with {type(error).__name__}") from None
        reason = re.search(r"\[Errno -?\d+\] ([\w ]+)", str(error))
        cause = f"Could not connect: {reason[1]}" if reason else "The connection broke"
        raise RequestError("network", cause) from None
    if reply.status_code >= 300 and (reply.status_code, method) != (308, "PUT"):  # GCS asks for the next part
        raise status_error(reply.status_code, body[:4096].decode(errors="replace"))
    return reply, body


def read(
    endpoint: Endpoint, url: str, start: int, stop: int | None, headers: dict[str, str]
) -> tuple[bytes, Entry, bool]:
    """The reply to a request for a range, what it tells of the file, and whether it is the whole file."""
    reply, body = send(endpoint, "GET", url, headers | range_header(start, stop))
    tag = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
    if reply.status_code != 206:
        return body, Entry(len(body), tag), True
    span = re.fullmatch(r"bytes (\d+)-(-?\d+)/(\d+|\*)", reply.headers.get("Content-Range", ""))
    if not span or int(span[1]) != start:
        raise RequestError("other", "The server sent another range than the one asked for")
    size = int(span[3]) if span[3] != "*" else None
    if size is not None and start + len(body) < min(size, stop or size):
        raise RequestError("network", "The server sent less than the range asked for")
    return body[: None if stop is None else stop - start], Entry(size, tag), False


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}


class WebClient(Client):
    """Copes with redirects, replies of no stated length, and servers that ignore ranges."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._honours_ranges = False  # until it has been seen to
        self._one_at_a_time = threading.Lock()
        self._whole: dict[str, tuple[bytes, Entry]] = {}  # the last two that came whole in place of a range

    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        if not self._honours_ranges:
            with self._one_at_a_time:  # since each reply may be a whole file
                if path in self._whole:
                    return self._whole[path][0][start:stop], self._whole[path][1]
                if not self._honours_ranges:
                    return self._read(path, start, stop, clock)
        return self._read(path, start, stop, clock)

    def _read(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        endpoint, size = self.endpoint, likely_size(start, stop)
        url = f"{endpoint.url}/{quote(path, errors='surrogateescape')}?{endpoint.query}".removesuffix("?")
        data, entry, whole = clock.call(lambda _: read(endpoint, url, start, stop, {}), "GET", size)
        if start or stop:
            self._honours_ranges = not whole
            if whole:
                self._whole = dict([*self._whole.items(), (path, (data, entry))][-2:])
        return data[start:stop] if whole else data, entry
