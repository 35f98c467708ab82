"""The client of Azure Blob Storage, flat or Data Lake: obstore, which also keeps its credentials."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast
from urllib.parse import quote, urlsplit

from jaxckpt.storage.base import Entry
from jaxckpt.storage.remote import web
from jaxckpt.storage.remote.client import ABSENT, Bucket, Page
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.engines import NOT_A_FILE, Obstore, translating
from jaxckpt.storage.remote.errors import RequestError, ignoring, status_error
from jaxckpt.storage.remote.retries import RETRIES, RetryClock, T, likely_size

_PAGE = 5000
_VALID = timedelta(hours=1)


class AzureClient(Bucket):
    bulk = 256

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, None)
        self._config = _config(endpoint)
        self._hierarchical: bool | None = None

    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        span = {"range": (start, stop) if stop else {"offset": start}} if start or stop else {}

        async def request(store: Any) -> tuple[bytes, Entry]:
            reply = await store.get_async(path, options=span)
            entry = _entry(reply.meta)
            return bytes(await reply.buffer_async()), entry

        return self._ask(request, clock, "get", likely_size(start, stop))

    def put(self, path: str, data: bytes, tag: str | None, clock: RetryClock) -> None:
        mode = "overwrite" if tag is None else "create" if tag == ABSENT else {"e_tag": tag}
        how = {"mode": mode, "use_multipart": False}
        try:
            self._ask(lambda store: store.put_async(path, data, **how), clock, "put", len(data))
        except RequestError as error:
            raise status_error(412) if "BlobAlreadyExists" in error.body else error from None

    def upload(self, path: str, parts: Iterable[bytes], new: bool, threads: int, clock: RetryClock) -> None:
        """obstore makes these requests, and times and retries them by itself."""
        raised: list[BaseException] = []
        first, limit = next(parts := iter(parts)), timedelta(seconds=min(clock.timeout / 2, 10**6))

        def watched() -> Iterator[bytes]:
            try:
                yield from itertools.chain([first], parts)
            except BaseException as error:
                raised.append(error)
                raise

        retry = {"retry_config": {"max_retries": clock.retries or RETRIES, "retry_timeout": 1.5 * limit}}
        store = Obstore("AzureStore", self.endpoint, {"timeout": limit}, **retry, **self._config).store
        try:
            with translating():
                store.put(path, watched(), use_multipart=True, chunk_size=len(first), max_concurrency=threads)
        finally:
            if raised:
                raise raised.pop()

    def copy(self, path: str, new_path: str, clock: RetryClock) -> None:
        size, deadline = self.stat(path, clock).size, time.monotonic() + clock.timeout
        self._ask(lambda store: store.copy_async(path, new_path), clock, "copy", size or 0)
        # Azure may answer before it has finished. The copy is empty until then.
        while self.stat(new_path, clock).size != size:
            if time.monotonic() > deadline:
                raise clock.expired()
            time.sleep(0.5)

    def page(self, prefix: str, delimiter: str, token: Any, clock: RetryClock) -> Page:
        """obstore hides its pages, so after the first files the next page is the whole listing."""

        async def request(store: Any) -> tuple[list[Any], list[str]]:
            if delimiter:
                found = await store.list_with_delimiter_async(prefix)
                return found["objects"], found["common_prefixes"]
            files = []
            async for some in store.list(prefix, chunk_size=_PAGE):
                files += some
                clock.advance()
                if not token:
                    break
            return files, []

        files, folders = self._ask(request, clock, f"list {token}")
        if self._hierarchical is None and (folders or (files and prefix)):
            self._hierarchical = self._is_folder(prefix or folders[0], clock)
        # A folder that holds no file is left out, as on a flat account, where one more page can show that.
        if folders and self._hierarchical and not (below := self.page(prefix, "", None, clock))[1]:
            holding = {prefix + path[len(prefix) :].partition("/")[0] for path in below[0]}
            folders = [folder for folder in folders if folder in holding]
        entries = {file["path"]: _entry(file) for file in files}
        for above in {path[: slash.start()] for path in entries for slash in re.finditer("/", path)}:
            if above in entries and not entries[above].size:  # some tools store a folder as an empty file
                del entries[above]
        more = not delimiter and not token and len(files) >= _PAGE
        return entries | {f"{folder}/": Entry() for folder in folders}, more

    def delete(self, path: str, tag: str | None, clock: RetryClock) -> None:
        """By a signed URL, since obstore sends no condition, and only batches, which Data Lake may refuse."""
        from obstore import sign_async

        if path.endswith("/") and not self._is_folder(path := path[:-1], clock):
            return
        sas = self._config.get("sas_key", "").removeprefix("?")
        url = f"{self._config['endpoint']}/{self.endpoint.bucket}/{quote(path)}?{sas}"
        with ignoring(403):  # an identity needs a permission of its own to sign
            if not (sas or self.endpoint.anonymous):
                url = self._ask(lambda store: sign_async(store, "DELETE", path, _VALID), clock, "sign")
            clock.call(lambda _: web.send(self.endpoint, "DELETE", url, {"If-Match": tag}), "DELETE")
            return
        self.delete_all([path], clock)

    def delete_all(self, paths: Sequence[str], clock: RetryClock) -> bool:
        self._ask(lambda store: store.delete_async(paths), clock, "delete", 2**14 * len(paths))
        return True

    def has_folders(self, clock: RetryClock) -> bool:
        return bool(self._hierarchical)

    def _is_folder(self, path: str, clock: RetryClock) -> bool:
        try:
            self._ask(lambda store: store.head_async(path), clock, "get")
        except RequestError as error:
            if error.status not in (403, 404):
                raise
            return error.body == NOT_A_FILE
        return False

    def _ask(self, request: Callable[[Any], Awaitable[T]], clock: RetryClock, kind: str, size: int = 0) -> T:
        answer: T = self.move(lambda engine: cast(Obstore, engine).ask(request, clock, kind, size), clock)
        return answer

    def _open_engine(self, keys: None) -> Obstore:
        return Obstore("AzureStore", self.endpoint, {}, **self._config)


def _entry(meta: Any) -> Entry:
    """A listing gives the tag without its quotes."""
    return Entry(meta["size"], meta["e_tag"] and '"{}"'.format(meta["e_tag"].strip('"')))


def _config(endpoint: Endpoint) -> dict[str, Any]:
    """obstore's settings, from ours and the variables of Azure's own tools. It reads its own too."""
    env = os.environ.get
    pairs = (part.partition("=") for part in env("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    given = {name.strip().lower(): value for name, _, value in pairs}
    if endpoint.account not in (None, given.get("accountname")):
        given = {}
    address = endpoint.endpoint or given.get("blobendpoint") or env("AZURE_STORAGE_ENDPOINT")
    address = address or env("AZURE_ENDPOINT")
    account = endpoint.account or given.get("accountname") or env("AZURE_STORAGE_ACCOUNT_NAME")
    account = account or env("AZURE_STORAGE_ACCOUNT") or urlsplit(address or "").netloc.partition(".")[0]
    if not account:
        raise ValueError(
            "az:// needs the name of the storage account. Set AZURE_STORAGE_ACCOUNT_NAME or "
            'AZURE_STORAGE_CONNECTION_STRING, or pass Options(storage={"account": ...}).'
        )
    usual = f"https://{account}.blob.{given.get('endpointsuffix', 'core.windows.net')}"
    config = {
        "account_name": account,
        "endpoint": (address or usual).rstrip("/"),
        "account_key": given.get("accountkey") or env("AZURE_STORAGE_KEY"),
        "sas_key": given.get("sharedaccesssignature") or env("AZURE_STORAGE_SAS_TOKEN"),
        "skip_signature": endpoint.anonymous,
    }
    return {name: value for name, value in config.items() if value}
