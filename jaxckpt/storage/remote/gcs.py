"""The client of Google Cloud Storage: its JSON API, with google-auth's tokens."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import google_crc32c

from jaxckpt.storage.base import Entry
from jaxckpt.storage.remote import web
from jaxckpt.storage.remote.client import Bucket, Page
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.engines import Engine, Obstore, Tensorstore
from jaxckpt.storage.remote.errors import RequestError, ignoring
from jaxckpt.storage.remote.retries import Credentials, RetryClock, likely_size

_API = "https://storage.googleapis.com"
_FIELDS = "nextPageToken,prefixes,items(name,size,generation)"
# tensorstore reads a user's refresh token, a private key, and a VM's account. Given any other kind of
# credentials it fails, or silently acts as the VM.
_TENSORSTORE_READS = re.compile(r"google\.(oauth2\.(credentials|service_account)|auth\.compute_engine\.\w+)")


class Token(NamedTuple):
    value: str
    tensorstore_finds_it: bool


class GcsClient(Bucket):
    bulk = 100

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, _credentials(endpoint.environment, os.getpid()))
        self._api = (os.environ.get("TENSORSTORE_GCS_HTTP_URL") or _API).rstrip("/")
        self._bucket = f"/b/{quote(endpoint.bucket, safe='')}"
        self._hierarchical: bool | None = None

    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        url, size = self._api + self._address(_object(path), alt="media"), likely_size(start, stop)
        data, entry, whole = clock.call(
            lambda token: web.read(self.endpoint, url, start, stop, _signature(token)), "GET", size
        )
        return data[start:stop] if whole else data, entry

    def stat(self, path: str, clock: RetryClock) -> Entry:
        return _entry(self._json("GET", self._address(_object(path)), clock))

    def put(self, path: str, data: bytes, tag: str | None, clock: RetryClock) -> None:
        generation = None if tag is None else tag or 0
        address = self._address("/o", uploadType="media", name=path, ifGenerationMatch=generation)
        headers = {"Content-Type": "application/octet-stream", **_checksum(google_crc32c.value(data))}
        self._ask("POST", f"/upload{address}", clock, data, headers)

    def upload(self, path: str, parts: Iterable[bytes], new: bool, threads: int, clock: RetryClock) -> None:
        """A resumable upload, whose parts go in order. One that is never finished costs nothing."""
        address = self._address("/o", uploadType="resumable", name=path, ifGenerationMatch=0 if new else None)
        reply, _ = self._ask("POST", f"/upload{address}", clock, b"{}", {"Content-Type": "application/json"})
        upload, sent, crc = re.sub(r"^\w+://[^/]+", "", reply.headers["Location"]), 0, 0
        for part, following in itertools.pairwise(itertools.chain(parts, [b""])):
            end, crc = sent + len(part), google_crc32c.extend(crc, part)
            while sent < end:  # the server may keep less than it was sent
                headers = {"Content-Range": f"bytes {sent}-{end - 1}/{'*' if following else end}"}
                headers |= {} if following else _checksum(crc)
                reply, _ = self._ask("PUT", upload, clock, part[sent - end :], headers)
                kept = int(reply.headers.get("Range", "-").rpartition("-")[2] or -1) + 1
                if reply.status_code == 308 and (kept <= sent or (kept == end and not following)):
                    raise RequestError("other", "The server stopped taking the upload")
                sent = kept if reply.status_code == 308 else end

    def copy(self, path: str, new_path: str, clock: RetryClock) -> None:
        name, step = f"{_object(path)}/rewriteTo{self._bucket}{_object(new_path)}", dict[str, Any]()
        while not step.get("done"):
            step = self._json("POST", self._address(name, rewriteToken=step.get("rewriteToken")), clock)

    def page(self, prefix: str, delimiter: str, token: Any, clock: RetryClock) -> Page:
        query = {"prefix": prefix or None, "delimiter": delimiter or None, "pageToken": token}
        page = self._json("GET", self._address("/o", fields=_FIELDS, **query), clock)
        entries = {item["name"]: _entry(item) for item in page.get("items", ())}
        return entries | dict.fromkeys(page.get("prefixes", ()), Entry()), page.get("nextPageToken")

    def delete(self, path: str, tag: str | None, clock: RetryClock) -> None:
        name = f"/folders/{quote(path, safe='')}" if path.endswith("/") else _object(path)
        self._ask("DELETE", self._address(name, ifGenerationMatch=tag), clock)

    def delete_all(self, paths: Sequence[str], clock: RetryClock) -> bool:
        head = "--jaxckpt\r\nContent-Type: application/http\r\n\r\n"
        body = "".join(f"{head}DELETE {self._address(_object(path))} HTTP/1.1\r\n\r\n\r\n" for path in paths)
        kind = {"Content-Type": "multipart/mixed; boundary=jaxckpt"}
        _, replies = self._ask("POST", "/batch/storage/v1", clock, f"{body}--jaxckpt--\r\n".encode(), kind)
        return len(re.findall(rb"HTTP/1\.1 (2\d\d|404) ", replies)) == len(paths)

    def has_folders(self, clock: RetryClock) -> bool:
        if self._hierarchical is None:
            layout = {}
            with ignoring(400, 403, 404, 501):
                layout = self._json("GET", self._address("/storageLayout"), clock)
            self._hierarchical = bool(layout.get("hierarchicalNamespace", {}).get("enabled"))
        return self._hierarchical

    def _open_engine(self, token: Token | None) -> Engine:
        project = self.endpoint.user_project
        if self.endpoint.engine == "tensorstore" and token and token.tensorstore_finds_it:
            payer = {"project_id": project} if project else {}
            return Tensorstore(self.endpoint, "gcs", gcs_user_project=payer)
        return Obstore(
            "GCSStore",
            self.endpoint,
            {"default_headers": {"x-goog-user-project": project} if project else {}},
            base_url=self._api,
            skip_signature=not token,  # which its writes ignore: they would ask the metadata server
            credential_provider=lambda: {"token": token.value if token else "", "expires_at": None},
        )

    def _address(self, name: str, /, **query: Any) -> str:
        query["userProject"] = self.endpoint.user_project
        given = urlencode({key: value for key, value in query.items() if value is not None}, quote_via=quote)
        return f"/storage/v1{self._bucket}{name}?{given}".removesuffix("?")

    def _ask(self, method: str, address: str, clock: RetryClock, data: bytes = b"", headers: Any = ()) -> Any:
        send = functools.partial(web.send, self.endpoint, method, self._api + address, data=data)
        return clock.call(lambda token: send(_signature(token) | dict(headers)), method, len(data))

    def _json(self, method: str, address: str, clock: RetryClock) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(self._ask(method, address, clock)[1])
        raise RequestError("other", "The reply is not JSON")


def _signature(token: Token | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token.value}"} if token else {}


def _object(path: str) -> str:
    return "/o/" + quote(path, safe="", errors="surrogateescape")


def _entry(item: dict[str, Any]) -> Entry:
    return Entry(int(item["size"]), item.get("generation"))


def _checksum(crc: int) -> dict[str, str]:
    return {"X-Goog-Hash": f"crc32c={base64.b64encode(crc.to_bytes(4)).decode()}"}


@functools.cache
def _credentials(environment: object, process: int) -> Credentials:
    return Credentials(_find)


def _find() -> Callable[[], Token] | None:
    """The application default credentials."""
    if fixed := os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING"):  # tensorstore's name for an emulator's token
        return lambda: Token(fixed, True)
    import google.auth
    import google.auth.transport.requests

    try:
        found: Any = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]
    except google.auth.exceptions.DefaultCredentialsError as error:
        if "default credentials were not found" not in str(error):
            raise
        return None

    def current() -> Token:
        if not found.valid:
            found.refresh(functools.partial(google.auth.transport.requests.Request(), timeout=10))
        return Token(found.token, bool(_TENSORSTORE_READS.fullmatch(type(found).__module__)))

    return current
