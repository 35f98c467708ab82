"""The processes that act together in a save or in a manager's decision. Alone, a process is a group of one.

Device collectives would race with the training step, so several processes talk through `jax.distributed`'s
key-value service. Below `jaxckpt/<channel>/<number>/`:

    <round>/from/<process>   what each process sends to process 0
    <round>/count            how many have sent
    <round>/all              set by the last of them, so that process 0 waits for one key and lists once
    <round>/reply            process 0's answer
    parts/...                the pieces of values that are too long for those keys
    beat/<process>           changes while the process makes progress, or waits for one that does
    outcome                  "commit" or the first failure, whichever the service took first
    left                     how many processes have stopped writing after a failure
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

from jaxckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    MismatchError,
    SlimError,
)
from jaxckpt.format.manifest import TooNewError
from jaxckpt.options import Options
from jaxckpt.processes.service import Heartbeat, Keys, pack, unpack
from jaxckpt.reporting import events
from jaxckpt.reporting.text import some
from jaxckpt.runtime.workers import Workers, has_ended
from jaxckpt.sources.untrusted import UnreadFormatError

T = TypeVar("T")

_COMMIT = b"commit"
_WITHDRAWN = b"withdrawn"  # set in place of a value after a failure, to wake those that wait for it
# These are about the checkpoint, not the process that found them, so every process raises the same kind.
_SHARED = {
    error.__name__: error
    for error in (
        CheckpointExistsError,
        CheckpointNotFoundError,
        CoordinationError,
        TooNewError,
        UnreadFormatError,
        SlimError,
        CorruptCheckpointError,
        MismatchError,
    )
}


class ProcessGroup:
    """A group of one. `DistributedGroup` extends it to several.

    Leaving its `with` block closes it. If any process leaves with an error, all raise the first.
    """

    index = 0
    count = 1

    def __init__(self) -> None:
        self.moved: Callable[[], int] = lambda: 0  # tells a slow process from a stalled one
        self._cancelled: BaseException | None = None
        self._sealed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.closing(self):
            if error is not None:
                self.fail(error)
        # A process that fails removes the attempt, which makes others fail for misleading reasons.
        cause = self.cause() if isinstance(error, Exception) else None
        if cause and (type(cause) not in (type(error), CoordinationError) or str(error) not in str(cause)):
            raise cause from error

    def agree(self, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
        """Process 0 calls `decide` with the value of each process, and all return its result.

        Values and results are plain data that msgpack can carry.
        """
        self.check()
        return decide([value])

    def check(self) -> None:
        """Raise if the work should stop. A call counts as progress, which keeps the others waiting."""
        self.poll()

    def poll(self) -> None:
        """Like `check`, for a process that is only waiting."""
        if self._cancelled:
            raise self._cancelled

    def wait(self, work: Future[Any]) -> None:
        """Wait for work that depends on the other processes, for as long as they make progress."""
        has_ended(work, None)

    def cancel(self, error: BaseException) -> None:
        """From another thread: make the next `check` raise such an error."""
        self._cancelled = copy.copy(error)

    def seal(self) -> None:
        """On process 0, just before committing: raise if any process has given up, and let none do so now."""
        self.check()
        self._sealed = True

    def fail(self, error: BaseException) -> bool:
        """Tell the others. True if the attempt can never commit, and so may be removed."""
        return not self._sealed

    def cause(self) -> CheckpointError | None:
        """After `fail`: the error for another process's failure, if that came first."""
        return None

    def leave(self) -> bool:
        """After `fail`, once this process has stopped writing. True if it is one that removes the attempt."""
        return True

    def close(self) -> None:
        pass


class _Failure(NamedTuple):
    process: int
    kind: str
    problem: str
    remedy: str
    leaf: str | None
    file: str | None
    sealed: bool  # process 0 was committing, and has dealt with the files

    @classmethod
    def of(cls, error: BaseException, process: int, sealed: bool) -> _Failure:
        kind = next((name for name, shared in _SHARED.items() if isinstance(error, shared)), None)
        ours = error if isinstance(error, CheckpointError) else CheckpointError(error)
        name = kind or type(error).__name__
        return cls(process, name, ours.problem[: 2**16], ours.remedy, ours.leaf, ours.file, sealed)

    def error(self) -> CheckpointError:
        problem, *details = self.problem.split("\n")
        kind = _SHARED.get(self.kind)
        if kind is None:
            problem = f"Process {self.process} failed with {self.kind}{problem and ': '}{problem}"
        elif self.process and kind is not CoordinationError:
            problem = f"On process {self.process}: {problem}"
        remedy = self.remedy.split("\n")
        return (kind or CoordinationError)(
            problem, details=details, remedy=remedy, leaf=self.leaf, file=self.file
        )


class _Channel:
    """Numbers the groups of one kind, and knows which are still open."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.open: set[int] = set()
        self.cleared = 0


_lock = threading.Lock()
_channels: dict[str, _Channel] = collections.defaultdict(_Channel)


class DistributedGroup(ProcessGroup):
    def __init__(self, client: Any, index: int, count: int, channel: str, timeout: float) -> None:
        super().__init__()
        self.index, self.count, self._timeout = index, count, timeout
        # One service answers every process, so a larger group asks less often.
        self._interval = min(max(count / 500, 0.05), 2, timeout / 10)
        with _lock:
            self._channel = _channels[channel]
            self._number = next(self._channel.numbers)
            self._channel.open.add(self._number)
        self._groups = Keys(client, f"jaxckpt/{channel}/", timeout, self._interval)
        self._keys = Keys(client, f"jaxckpt/{channel}/{self._number}/", timeout, self._interval)
        self._rounds = itertools.count()
        self._ticks = 0
        self._looked = time.monotonic()
        self._failure: _Failure | None = None
        self._awaited: tuple[str, Future[bytes]] | None = None
        self._removable: bool | None = None  # once this process has failed
        self._closed = False
        self._period = min(timeout / 20, 5)
        self._heartbeat = Heartbeat(
            self._keys, f"beat/{index}", lambda: [self.moved(), self._ticks], self._period
        )

    def agree(self, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
        number, keys = next(self._rounds), self._keys
        self._tick()
        with _lock:
            oldest = min(self._channel.open)
        if self.index:
            keys.offer(str(number), self.index, self.count, [oldest, value], self._tick)
            [reply] = keys.values([(f"{number}/reply", self._await(f"{number}/reply"))], self._tick)
            return reply  # type: ignore[no-any-return]
        self._await(f"{number}/all")
        others = keys.offered(str(number), self.count, self._tick)
        self._look_for_failure()
        oldest = min(oldest, *(oldest for oldest, _ in others))
        result = decide([unpack(pack(value)), *(value for _, value in others)])
        if not keys.send(f"{number}/reply", result, self._tick):
            self._look_for_failure()
        self._clear_before(oldest)
        return result

    def check(self) -> None:
        self._tick()
        self.poll()

    def poll(self) -> None:
        super().poll()
        if self._failure or time.monotonic() - self._looked >= self._interval:
            self._look_for_failure()

    @events.waiting("another process")
    def wait(self, work: Future[Any]) -> None:
        beats: dict[int, tuple[bytes | None, float]] = {}
        clock, last = self._keys.clock(), 0.0
        while not has_ended(work, self._interval):
            self.check()
            if (now := next(clock)) - last >= self._period:
                self._check_progress(beats, last := now)

    def seal(self) -> None:
        super().poll()
        if not self._keys.set("outcome", _COMMIT):
            self._look_for_failure()
        self._sealed = True

    def fail(self, error: BaseException) -> bool:
        if self._removable is None:
            self._removable = self._fail(error)
        return self._removable

    def _fail(self, error: BaseException) -> bool:
        failure = _Failure.of(error, self.index, self._sealed)
        # It is sent even to a service that stopped answering, and arrives if process 0 was only frozen.
        report = self._keys.start(self._report, pack(failure), self._sealed, self._awaited)
        with contextlib.suppress(CoordinationError):
            self._record(self._keys.result(report))
        if self._failure:
            return not self._failure.sealed
        if self.index == 0:
            return not self._sealed
        error.add_note("Process 0 may still commit this checkpoint, which is then whole.")
        return False

    def cause(self) -> CheckpointError | None:
        failure = self._failure
        return failure.error() if failure and failure.process != self.index else None

    def leave(self) -> bool:
        # If all listed and removed the attempt, the work would grow with the square of their number.
        with contextlib.suppress(CoordinationError):
            return self._keys.increment("left") == self.count or self.index == 0 or self.cause() is None
        return True

    def close(self) -> None:
        if self._closed:
            return
        if self._awaited:
            self.fail(CheckpointError("It stopped waiting."))
        # A call that returns while the interpreter shuts down aborts the process, so none is left running.
        with contextlib.suppress(CoordinationError):
            self._heartbeat.stop()
            if self._awaited and not self._awaited[1].cancel() and self._failure:
                self._keys.result(self._awaited[1])
        with _lock:
            self._channel.open.discard(self._number)
        self._closed = True

    def _tick(self) -> None:
        self._ticks += 1

    def _report(self, failure: bytes, sealed: bool, awaited: tuple[str, Any] | None) -> bytes | None:
        """Offer a failure as the outcome, and return the outcome. If that is a failure, end the wait."""
        self._keys.set_now("outcome", failure, overwrite=sealed)
        outcome = self._keys.get_now("outcome")
        if awaited and outcome != _COMMIT:
            self._keys.set_now(awaited[0], _WITHDRAWN)
        return outcome

    def _record(self, outcome: bytes | None) -> None:
        if self._failure is None and outcome is not None and outcome != _COMMIT:
            self._failure = _Failure(*unpack(outcome))

    def _look_for_failure(self) -> None:
        self._looked = time.monotonic()
        if self._failure is None:
            self._record(self._keys.get("outcome"))
        if self._failure:
            raise self._failure.error()

    @events.waiting("another process")
    def _await(self, key: str) -> bytes:
        """Wait for a key, for as long as the processes that it depends on make progress."""
        keys = self._keys
        beats: dict[int, tuple[bytes | None, float]] = {}
        clock, last = keys.clock(), 0.0
        watch = keys.watch(key)
        self._awaited = key, watch
        while not has_ended(watch, self._interval):
            if not watch.running() and keys.get(key) is not None and watch.cancel():  # no thread was free
                watch = keys.start(keys.get_now, key)
                break
            self.check()
            if (now := next(clock)) - last >= self._period:
                self._check_progress(beats, last := now)
        self._awaited = None
        value: bytes = keys.result(watch)
        if value == _WITHDRAWN:
            self._look_for_failure()
        return value

    def _check_progress(self, beats: dict[int, tuple[bytes | None, float]], now: float) -> None:
        """`beats` has each process's last beat, and when that was first seen."""
        current = {0: self._keys.get("beat/0")} if self.index else self._keys.folder("beat")
        stalled = []
        for process in [0] if self.index else range(1, self.count):
            beat, since = beats.get(process, (None, 0))
            if current.get(process) != beat:
                beats[process] = current.get(process), now
            elif now - since > self._timeout:
                stalled.append(process)
        if stalled:
            raise _stalled(stalled, any(process in beats for process in stalled), self._timeout)

    def _clear_before(self, number: int) -> None:
        """Drop the keys of groups that every process has finished with, or the service grows for ever."""
        with _lock:
            finished = range(self._channel.cleared, number)
            self._channel.cleared = max(self._channel.cleared, number)
        with contextlib.suppress(CoordinationError):
            for old in finished:
                self._groups.delete(str(old))


def _stalled(processes: list[int], arrived: bool, timeout: float) -> CoordinationError:
    who = f"Process{'es' if processes[1:] else ''} {some([*map(str, processes)], 20)}"
    if arrived:
        return CoordinationError(
            f"{who} made no progress for {timeout:g} s.",
            remedy="It may have died, or its storage may hang. To wait longer, pass Options(timeout=...).",
        )
    return CoordinationError(
        f"{who} did not arrive within {timeout:g} s.",
        remedy="Check that every process is alive and makes the same calls in the same order. For one "
        "process to save alone, pass Options(collective=False); to wait longer, Options(timeout=...).",
    )


def process(options: Options) -> tuple[int, int]:
    """This process's index, and the number of processes that act together."""
    jax = sys.modules.get("jax")
    if not (options.collective and jax is not None and jax.distributed.is_initialized()):
        return 0, 1
    from jaxckpt.devices import jax_internals

    if jax_internals.distributed_count() > 1 and not jax_internals.backend_started():
        # Starting it waits for every process, by JAX's clock, so another thread does that.
        starter = Workers(1)
        if not has_ended(starter.submit(jax.devices), options.timeout):
            raise CoordinationError(
                f"JAX's backend did not start within {options.timeout:g} s. It waits for every process to "
                "start its own.",
                remedy="Check that every process is alive and gets this far. If the devices are only slow to "
                "start, call jax.devices() first, or pass Options(timeout=...).",
            )
        starter.close()
    return jax.process_index(), jax.process_count()


def join(options: Options, channel: str = "save") -> ProcessGroup:
    """The group for one piece of collective work. Processes match the calls on a channel by order."""
    index, count = process(options)
    if not options.collective or (jax := sys.modules.get("jax")) is None:
        return ProcessGroup()
    from jaxckpt.devices import jax_internals

    if count > 1:
        return DistributedGroup(jax_internals.key_value_client(), index, count, channel, options.timeout)
    if channel == "save" and jax_internals.backend_started() and (hosts := jax.process_count()) > 1:
        raise CoordinationError(
            f"JAX has {hosts} processes, which cannot save together without jax.distributed.",
            remedy="Call jax.distributed.initialize() first. For this process to save alone, to a path that "
            "no other uses, pass Options(collective=False).",
        )
    return ProcessGroup()


@contextlib.contextmanager
def together(options: Options, channel: str = "manager") -> Iterator[ProcessGroup]:
    """A group for work that every process enters, such as resuming. A failure on one is raised on all.

    The others wait for this process while it calls `check`, or an operation begun in the block advances.
    """
    with join(options, channel) as group, events.checking(group.check):
        yield group


def agree(options: Options, value: Any, decide: Callable[[Sequence[Any]], T], channel: str = "manager") -> T:
    """One round of `ProcessGroup.agree`, in a group of its own. Every process must call it."""
    with together(options, channel) as group:
        return group.agree(value, decide)


def share(options: Options, decide: Callable[[], T]) -> T:
    """What `decide` returns on process 0."""
    return agree(options, None, lambda _: decide())
