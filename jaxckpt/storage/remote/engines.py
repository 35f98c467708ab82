"""obstore and tensorstore, which move a bucket's array data. Each request is tried once."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import os
import re
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from jaxckpt.storage.base import Bytes
from jaxckpt.storage.driver import complaint, out_of_range, refuse_fork, write_copy
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.errors import RequestError, status_error
from jaxckpt.storage.remote.retries import RetryClock

NOT_A_FILE = "BlobNotFound, but a folder"
_STATUSES = {"PERMISSION_DENIED": 403, "UNAUTHENTICATED": 401, "NOT_FOUND": 404}
_starting = threading.Lock()


class Obstore:
    """`kind` names obstore's class. `client` and `config` are added to its settings."""

    name = "obstore"

    def __init__(self, kind: str, endpoint: Endpoint, client: dict[str, Any], /, **config: Any) -> None:
        import obstore.store

        bundle = client.pop("ca_bundle", endpoint.ca_bundle)
        plain = any(str(value).startswith("http://") for value in config.values())
        client = {"allow_http": plain, "timeout": timedelta(days=1000)} | client
        with translating():
            if bundle:
                client["root_certificate"] = Path(bundle).expanduser().read_bytes()
            config = {"client_options": client, "retry_config": {"max_retries": 0}} | config
            self._url, self.store = endpoint.url, getattr(obstore.store, kind)(endpoint.bucket, **config)

    def get(self, path: str, start: int, stop: int, clock: RetryClock) -> Bytes:
        span = {"start": start, "end": stop}
        reply = self.ask(lambda store: store.get_range_async(path, **span), clock, "read", stop - start)
        return np.frombuffer(reply, np.uint8)

    def put(self, path: str, data: Bytes | bytes, clock: RetryClock) -> None:
        import obstore  # its methods would keep the buffer in a traceback, unlike its functions

        loans: list[threading.Event] = []

        def lend() -> Any:
            view = np.frombuffer(data, np.uint8)[:]
            loans.append(threading.Event())
            weakref.finalize(view, loans[-1].set)
            return view

        def request(store: Any) -> Awaitable[Any]:
            return obstore.put_async(store, path, lend(), use_multipart=False)

        try:
            self.ask(request, clock, "write", len(data))
        finally:
            # A request that was cancelled must not go on to send what the caller puts there next.
            returned = all(loan.wait(10) for loan in loans)
        if not returned and len(loans) > 1:
            raise RequestError("other", "A request that had stalled could not be cancelled")

    def ask(self, request: Callable[[Any], Awaitable[Any]], clock: RetryClock, kind: str, nbytes: int) -> Any:
        """Only obstore's asynchronous calls can be cancelled."""
        refuse_fork(self._url, "obstore")
        with translating():
            return clock.wait(lambda: _submit(lambda: request(self.store), clock), kind, nbytes)


class Tensorstore:
    name = "tensorstore"

    def __init__(self, endpoint: Endpoint, driver: str, /, **spec: Any) -> None:
        refuse_fork(endpoint.url, "tensorstore")
        import tensorstore as ts

        spec |= {"driver": driver, "bucket": endpoint.bucket, f"{driver}_request_retries": {"max_retries": 0}}
        spec[f"{driver}_request_concurrency"] = {"limit": 2**16}  # a request that hangs keeps its place
        self._url = endpoint.url
        with self._translating():
            self._files = ts.KvStore.open(spec).result()

    def get(self, path: str, start: int, stop: int, clock: RetryClock) -> bytes:
        with self._translating():
            span = slice(start, stop)
            reply = clock.wait(lambda: self._files.read(path, byte_range=span), "read", stop - start)
        if reply.state != "value":
            raise status_error(404)
        return bytes(reply.value)

    def put(self, path: str, data: Bytes | bytes, clock: RetryClock) -> None:
        with self._translating():
            clock.wait(lambda: write_copy(self._files, path, data), "write", len(data))

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        refuse_fork(self._url, "tensorstore")
        try:
            yield
        except (ValueError, NotImplementedError) as error:  # the second is for a 501
            raise _from_tensorstore(error) from None


Engine = Obstore | Tensorstore


def _from_tensorstore(error: Exception) -> RequestError:
    text, words = str(error), re.sub(r"^[A-Z_]+: ", "", complaint(error))
    # Some servers answer a range past the end with a backward one, instead of refusing it.
    backward = re.search(r'Content-Range.*"bytes (\d+)-(-?\d+)/\d+"', text)
    if out_of_range(error) or (backward and int(backward[1]) > int(backward[2])):
        return status_error(416)
    status = re.search(r"(?:http_response_code='|HTTP code )(\d+)", text)
    if code := int(status[1]) if status else _STATUSES.get(text.partition(":")[0]):
        return RequestError("status", f"{words.rstrip('.')} (HTTP {code})", code, text)
    if "certificate" in words.lower():
        return RequestError("certificate", f"{words}. tensorstore reads only TENSORSTORE_CA_BUNDLE")
    passing = "retry attempts" in text or text.startswith(("UNAVAILABLE", "DEADLINE_EXCEEDED"))
    return RequestError("network" if passing else "other", words)


@contextlib.contextmanager
def translating() -> Iterator[None]:
    """obstore gives the status and the reason of a failure only as text."""
    from obstore.exceptions import BaseError

    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        words, _, debug = str(error).partition("\n\nDebug source:")
        raise _from_obstore(words, debug) from None


def _from_obstore(words: str, debug: str) -> RequestError:
    if "TokenRequest" in debug:
        return RequestError("credentials", f"Could not get credentials: {words}", retries=5)
    if status := re.search(r"(?:non-2xx status|Bulk delete request.*)[ (]code: (\d+)(.*)", words, re.DOTALL):
        return status_error(int(status[1]), status[2])
    if "Not a file" in words:
        return status_error(404, NOT_A_FILE)
    if re.search(r'Wanted range starting at|"bytes 0--1/0"|Received non-partial', words):
        return status_error(416)  # a reply of nothing, in its place
    if "redirect without LOCATION" in words:
        return status_error(301)
    if "InvalidCertificate" in debug:
        return RequestError("certificate", "The server's certificate is not trusted")
    cut = re.search("invalid list response: (syntax error|ill-formed)", words)
    if cut or ("HttpError" in debug and not re.search("kind: (Redirect|Builder)", debug)):
        reason = re.search(r'message: "([^"]*)"', debug)
        what = "Could not connect" if "Connect," in debug else "The connection broke"
        return RequestError("network", what + (f": {reason[1]}" if reason else ""))
    return RequestError("other", words)


class _Loop(asyncio.SelectorEventLoop):
    """Keeps the interpreter from ending while a Rust thread hands over a result, which would abort it."""

    def __init__(self) -> None:
        super().__init__()
        self.handing_over = threading.RLock()
        self._process = os.getpid()

    def call_soon_threadsafe(self, *args: Any, **keywords: Any) -> Any:  # type: ignore[override]
        with self.handing_over:
            return super().call_soon_threadsafe(*args, **keywords)

    def settle(self) -> None:
        if self._process == os.getpid() and self.handing_over.acquire(timeout=1):
            self.handing_over.release()
            time.sleep(0.01)  # lets cancelled requests release their buffers


def event_loop() -> _Loop | None:
    """This process's loop. Call it early: at exit, when a pending save needs it, no thread may start."""
    with _starting:
        return _started(os.getpid())


@functools.cache
def _started(process: int) -> _Loop | None:
    loop = _Loop()
    try:
        threading.Thread(target=loop.run_forever, name="jaxckpt requests", daemon=True).start()
    except RuntimeError:
        loop.close()
        return None
    atexit.register(loop.settle)
    return loop


def _submit(request: Callable[[], Awaitable[Any]], clock: RetryClock) -> Future[Any]:
    """Start a request. With no loop, the caller makes it here."""

    async def run(loop: Any) -> Any:
        try:
            return await request()
        finally:
            # An exit hook may come after the loop's own, or have registered that too late for it to run.
            if not threading.main_thread().is_alive():
                with loop.handing_over:
                    pass
                await asyncio.sleep(0.01)

    if loop := event_loop():
        return asyncio.run_coroutine_threadsafe(run(loop), loop)
    future: Future[Any] = Future()
    with asyncio.Runner(loop_factory=_Loop) as runner:
        try:
            future.set_result(runner.run(asyncio.wait_for(run(runner.get_loop()), clock.timeout)))
        except Exception as error:
            future.set_exception(clock.expired() if isinstance(error, TimeoutError) else error)
    return future
