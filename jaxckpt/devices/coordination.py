"""Lets several processes act as a team, through `jax.distributed`'s key-value service.

Device collectives would race with the training step, so none is used. Below `jaxckpt/<channel>/<number>/`:

    <round>/from/<process>   what each process sends to process 0
    <round>/reply            process 0's answer
    beat/<process>           changes while the process makes progress
    failure                  the first failure, which every process raises
    outcome                  "commit" or "abort"; the service lets only one of them be set
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgpack

from jaxckpt.devices.jax_internals import key_value_client
from jaxckpt.errors import CheckpointExistsError, CoordinationError
from jaxckpt.team import Team
from jaxckpt.workers import Workers

T = TypeVar("T")

_POLL = 0.1
_INLINE = 2**12
_PART = 2**23  # the service limits the size of a value
# These say the same thing on every process, so each raises them as they are.
_SHARED = {error.__name__: error for error in (CheckpointExistsError, CoordinationError)}


class _Channel:
    """Numbers the teams of one kind, and knows which are still open."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.open: set[int] = set()
        self.cleared = 0


_lock = threading.Lock()
_channels: dict[str, _Channel] = collections.defaultdict(_Channel)


class Processes(Team):
    def __init__(self, index: int, count: int, channel: str, timeout: float) -> None:
        super().__init__()
        self.index, self.count, self._timeout = index, count, timeout
        self._client = key_value_client()
        with _lock:
            self._channel = _channels[channel]
            self._number = next(self._channel.numbers)
            self._channel.open.add(self._number)
        self._root = f"jaxckpt/{channel}"
        self._prefix = f"{self._root}/{self._number}/"
        self._rounds = itertools.count()
        self._ticks = 0
        self._checked = 0.0
        self._unreachable = False
        self._closed = threading.Event()
        # The client's calls have no deadline, and never return if the service's process is frozen.
        self._threads = Workers(2)
        self._threads.submit(self._beat)

    def agree(self, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
        number = next(self._rounds)
        with _lock:
            oldest = min(self._channel.open)
        if self.index:
            self._send(f"{number}/from/{self.index}", [oldest, value])
            [reply] = self._receive(f"{number}/reply/", [0])
            return reply  # type: ignore[no-any-return]
        others = self._receive(f"{number}/from/", range(1, self.count))
        self._look_for_failure()
        result = decide([_unpack(_pack(value)), *(value for _, value in others)])
        self._send(f"{number}/reply/0", result)
        self._clear_before(min(oldest, *(oldest for oldest, _ in others)))
        return result

    def check(self) -> None:
        super().check()
        self._ticks += 1
        if time.monotonic() - self._checked >= _POLL:
            self._look_for_failure()

    def seal(self) -> None:
        super().seal()
        if not self._set("outcome", b"commit"):
            self._look_for_failure()
            raise CoordinationError("Another process gave up on this save.")

    def fail(self, error: BaseException) -> bool:
        with contextlib.suppress(CoordinationError):
            self._set("failure", _pack([self.index, type(error).__name__, str(error)[: 2**16]]))
            if self._set("outcome", b"abort") or self._get("outcome") == b"abort":
                return True
        if self.index == 0:
            return super().fail(error)
        error.add_note("Process 0 may still commit this checkpoint, which is then whole.")
        return False

    def close(self) -> None:
        self._closed.set()
        if not self._unreachable:
            self._threads.close()
        with _lock:
            self._channel.open.discard(self._number)

    def _look_for_failure(self) -> None:
        self._checked = time.monotonic()
        if (failure := self._get("failure")) is not None:
            index, kind, message = _unpack(failure)
            if kind in _SHARED:
                raise _SHARED[kind](message)
            raise CoordinationError(f"Process {index} failed with {kind}: {message}".rstrip(": "))

    def _send(self, key: str, value: Any) -> None:
        data = _pack(value)
        parts = [data[at : at + _PART] for at in range(0, len(data), _PART)] if len(data) > _INLINE else []
        for number, part in enumerate(parts):
            self._set(f"parts/{key}/{number}", part)
        self._set(key, _pack(len(parts) or data))

    def _receive(self, folder: str, senders: Sequence[int]) -> list[Any]:
        """Wait for each sender's value, for as long as those that are late make progress."""
        heads: dict[int, bytes] = {}
        beats: dict[int, tuple[bytes | None, float]] = dict.fromkeys(senders, (None, time.monotonic()))
        while late := [sender for sender in senders if sender not in heads]:
            head = self._get(f"{folder}{late[0]}", wait=_POLL)
            if len(senders) > 1:
                heads |= self._folder(folder)
            elif head is not None:
                heads[late[0]] = head
            if head is None:
                self.check()
                self._check_progress([sender for sender in late if sender not in heads], beats)
        return [self._value(f"{folder}{sender}", _unpack(heads[sender])) for sender in senders]

    def _value(self, key: str, head: bytes | int) -> Any:
        if isinstance(head, bytes):
            return _unpack(head)
        return _unpack(b"".join([self._get(f"parts/{key}/{number}") or b"" for number in range(head)]))

    def _check_progress(self, late: list[int], beats: dict[int, tuple[bytes | None, float]]) -> None:
        current = self._folder("beat/") if self.index == 0 else {0: self._get("beat/0")}
        now = time.monotonic()
        for sender in late:
            if current.get(sender) != beats[sender][0]:
                beats[sender] = current.get(sender), now
        if stalled := [sender for sender in late if now - beats[sender][1] > self._timeout]:
            names = ", ".join(map(str, stalled[:20])) + (
                f" and {len(stalled) - 20} more" if stalled[20:] else ""
            )
            never = all(beats[sender][0] is None for sender in stalled)
            raise CoordinationError(
                f"Process{'es' if stalled[1:] else ''} {names} "
                f"{'did not arrive within' if never else 'made no progress for'} {self._timeout:g} s.\n"
                "Check that every process is alive and makes the same calls in the same order. For one process to "
                "save alone, pass Options(collective=False); to wait longer, Options(timeout=...)."
            )

    def _beat(self) -> None:
        last = None
        while True:
            if (beat := _pack([self.moved(), self._ticks])) != last:
                self._client.key_value_set_bytes(
                    f"{self._prefix}beat/{self.index}", beat, allow_overwrite=True
                )
                last = beat
            if self._closed.wait(min(self._timeout / 10, 5)):
                return

    def _clear_before(self, number: int) -> None:
        """Drop the keys of teams that every process has finished with, or the service would grow for ever."""
        with _lock:
            finished = range(self._channel.cleared, number)
            self._channel.cleared = max(self._channel.cleared, number)
        with contextlib.suppress(CoordinationError):
            for old in finished:
                self._call(self._client.key_value_delete, f"{self._root}/{old}/")

    def _set(self, key: str, value: bytes) -> bool:
        """False if the key was set already."""
        set_once = self._client.key_value_set_bytes
        return self._call(set_once, self._prefix + key, value, on={"ALREADY_EXISTS": False}) is None

    def _get(self, key: str, wait: float = 0) -> bytes | None:
        get = self._client.blocking_key_value_get_bytes if wait else self._client.key_value_try_get_bytes
        args = (int(wait * 1000),) if wait else ()
        return self._call(get, self._prefix + key, *args, on={"NOT_FOUND": None, "DEADLINE_EXCEEDED": None})  # type: ignore[no-any-return]

    def _folder(self, folder: str) -> dict[int, bytes | None] | Any:
        entries = self._call(self._client.key_value_dir_get_bytes, self._prefix + folder)
        return {int(key.rpartition("/")[2]): value for key, value in entries}

    def _call(self, function: Callable[..., Any], *args: Any, on: dict[str, Any] | None = None) -> Any:
        """Call the service, with a deadline. `on` gives the results for error codes that are answers."""
        cause = "it stopped answering"
        if not self._unreachable:
            try:
                return self._threads.submit(function, *args).result(self._timeout + _POLL)
            except TimeoutError:
                cause = f"no answer came in {self._timeout:g} s"
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                if (code := cause.partition(":")[0]) in (on or {}):
                    return (on or {})[code]
        self._unreachable = True
        raise CoordinationError(
            f"Process 0, which runs jax.distributed's service, cannot be reached: {cause}.\n"
            "Restart the job; the last checkpoint that committed is whole."
        )


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False)
