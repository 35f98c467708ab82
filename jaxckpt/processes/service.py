"""`jax.distributed`'s key-value service, with time limits, values of any size, and heartbeats.

The client's calls never return while the service's process is frozen, so other threads make them. All the
groups of a process share those threads.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import msgpack

from jaxckpt.errors import CoordinationError
from jaxckpt.runtime.workers import Workers, has_ended, new_future

_INLINE = 2**12  # process 0 fetches all the senders' keys in one request, so they stay short
_PART = 2**23  # the service limits the size of a value
_FOREVER = 2**31 - 1  # milliseconds
_THREADS = 16  # in each pool
_AHEAD = 8  # parts that one group fetches at once


@functools.cache
def _pools() -> tuple[Workers, Workers]:
    """Threads for calls that are answered at once, and for those that wait for a key."""
    return Workers(_THREADS), Workers(_THREADS)


class Keys:
    """The keys below a prefix. Calls raise `CoordinationError` if the service does not answer in time."""

    def __init__(self, client: Any, prefix: str, timeout: float, interval: float) -> None:
        self._client, self._prefix, self._timeout, self._interval = client, prefix, timeout, interval
        self._calls, self._waits = _pools()
        self.unreachable = False

    def set(self, key: str, value: bytes) -> bool:
        """False if the key was set already."""
        return self._call(self.set_now, key, value)  # type: ignore[no-any-return]

    def get(self, key: str) -> bytes | None:
        return self._call(self.get_now, key)  # type: ignore[no-any-return]

    def increment(self, key: str) -> int:
        return self._call(self._client.key_value_increment, self._prefix + key, 1)  # type: ignore[no-any-return]

    def folder(self, name: str) -> dict[int, bytes]:
        """The values of a folder whose keys are numbers."""
        entries = self._call(self._client.key_value_dir_get_bytes, f"{self._prefix}{name}/")
        return {int(key.rpartition("/")[2]): value for key, value in entries}

    def delete(self, folder: str) -> None:
        self._call(self._client.key_value_delete, f"{self._prefix}{folder}/")

    def set_now(self, key: str, value: bytes, overwrite: bool = False) -> bool:
        """`set` with no time limit, for a function given to `start`."""
        with _unless("ALREADY_EXISTS"):
            self._client.key_value_set_bytes(self._prefix + key, value, allow_overwrite=overwrite)
            return True
        return False

    def get_now(self, key: str) -> bytes | None:
        with _unless("NOT_FOUND"):
            return self._client.key_value_try_get_bytes(self._prefix + key)  # type: ignore[no-any-return]
        return None

    def watch(self, key: str) -> Future[bytes]:
        """The key's value, once it is set. The future starts running only when there is a thread for it."""
        future: Future[bytes] = new_future()
        caller = threading.get_ident()

        def wait() -> None:
            # At exit `Workers` runs this on the caller's thread, which must not block here.
            if threading.get_ident() != caller and future.set_running_or_notify_cancel():
                try:  # one request for the whole wait: the service leaks requests that time out
                    future.set_result(self._client.blocking_key_value_get_bytes(self._prefix + key, _FOREVER))
                except Exception as error:
                    future.set_exception(error)

        self._waits.submit(wait)
        return future

    def send(self, key: str, value: Any, progress: Callable[[], None]) -> bool:
        """`set` for plain data of any size. A long value goes below `parts/`, and the key counts them."""
        data = pack(value)
        starts = range(0, len(data), _PART) if len(data) > _INLINE else ()
        for number, start in enumerate(starts):
            self.set(f"parts/{key}/{number}", data[start : start + _PART])
            progress()
        return self.set(key, pack(len(starts) or data))

    def values(self, heads: Iterable[tuple[str, bytes]], progress: Callable[[], None]) -> Iterator[Any]:
        """What was sent to each key, given what the key holds. Parts are fetched ahead, in parallel."""
        sent = [(key, unpack(head)) for key, head in heads]
        names = (f"parts/{key}/{n}" for key, head in sent if isinstance(head, int) for n in range(head))
        calls = (self.start(self.get_now, name) for name in names)
        ahead = collections.deque(itertools.islice(calls, _AHEAD))

        def part() -> Any:
            data = self.result(ahead.popleft())
            ahead.extend(itertools.islice(calls, 1))
            progress()
            return data

        for _, head in sent:
            yield unpack(b"".join([part() for _ in range(head)]) if isinstance(head, int) else head)

    def offer(self, folder: str, index: int, count: int, value: Any, progress: Callable[[], None]) -> None:
        """Send a value for process 0, from one of `count` processes. The last one sets `<folder>/all`."""
        self.send(f"{folder}/from/{index}", value, progress)
        if self.increment(f"{folder}/count") == count - 1:
            self.set(f"{folder}/all", b"all")

    def offered(self, folder: str, count: int, progress: Callable[[], None]) -> list[Any]:
        """The values of processes 1 and up, once all have been offered."""
        heads = self.folder(f"{folder}/from")
        values = list(self.values([(f"{folder}/from/{n}", heads[n]) for n in range(1, count)], progress))
        self.delete(f"parts/{folder}/from")  # the service's copy takes this process's memory too
        return values

    def start(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run a function that calls the service. It takes effect if the service ever answers."""
        return self._calls.submit(function, *args)

    def result(self, call: Future[Any]) -> Any:
        clock = self.clock()
        while not has_ended(call, 0 if self.unreachable else self._interval):
            if self.unreachable or next(clock) > self._timeout:
                raise self._lost(f"no answer came in {self._timeout:g} s")
        try:
            return call.result()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        raise self._lost(cause)

    def clock(self) -> Iterator[float]:
        """The seconds spent waiting, read once an interval. Time that this process slept is left out."""
        waited, last = 0.0, time.monotonic() - self._interval
        while True:
            now = time.monotonic()
            waited += min(now - last, max(2 * self._interval, self._timeout / 4))
            last = now
            yield waited

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.unreachable:
            raise self._lost("it stopped answering")
        return self.result(self.start(function, *args))

    def _lost(self, cause: str) -> CoordinationError:
        self.unreachable = True
        return CoordinationError(
            f"Process 0, which runs jax.distributed's service, cannot be reached: {cause}.",
            remedy="Restart the job; the last checkpoint that committed is whole.",
        )


class Heartbeat:
    """Stores `state()` at a key, at once and each `period` seconds if it changed. One thread serves all."""

    _lock = threading.Lock()
    _wake = threading.Event()
    _due: dict[Heartbeat, float] = {}  # noqa: RUF012
    _thread: threading.Thread | None = None

    def __init__(self, keys: Keys, key: str, state: Callable[[], Any], period: float) -> None:
        self._keys, self._key, self._state, self._period = keys, key, state, period
        self._last: bytes | None = None
        self._sending: Future[None] | None = None
        with Heartbeat._lock:
            Heartbeat._due[self] = 0
            if Heartbeat._thread is None:
                thread = threading.Thread(target=Heartbeat._run, name="jaxckpt heartbeat", daemon=True)
                with contextlib.suppress(RuntimeError):  # as in an `atexit` hook
                    thread.start()
                    Heartbeat._thread = thread
        Heartbeat._wake.set()

    def stop(self) -> None:
        """Afterwards no beat is under way, unless this raises because the service does not answer."""
        with Heartbeat._lock:
            Heartbeat._due.pop(self, None)
        if self._sending:
            self._keys.result(self._sending)

    def _beat(self) -> None:
        with Heartbeat._lock:
            if self not in Heartbeat._due:
                return
            Heartbeat._due[self] = time.monotonic() + self._period
            sending = self._sending = new_future()
        # Other groups' heartbeats must continue. This group's own calls report a failing service.
        with contextlib.suppress(Exception):
            if (state := pack(self._state())) != self._last:
                self._keys.set_now(self._key, state, overwrite=True)
                self._last = state
        sending.set_result(None)

    @classmethod
    def _run(cls) -> None:
        while True:
            cls._wake.clear()
            cls._wake.wait(cls._beat_all())

    @classmethod
    def _beat_all(cls) -> float | None:
        """Send the beats that are due. Returns the seconds until the next, if there is one."""
        with cls._lock:
            now = time.monotonic()
            ready = [heartbeat for heartbeat, due in cls._due.items() if due <= now]
        for heartbeat in ready:
            heartbeat._beat()
        with cls._lock:
            return max(min(cls._due.values()) - time.monotonic(), 0) if cls._due else None


@contextlib.contextmanager
def _unless(code: str) -> Iterator[None]:
    """Suppress the client's error with this status code, which is an answer and not a failure."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(f"{code}:"):
            raise


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)
