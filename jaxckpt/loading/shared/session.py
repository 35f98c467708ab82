"""Coordinates the processes of a shared load: they agree on a plan, and on the outcome.

A load takes at most five rounds of the key-value service, whatever its size. A process that fails reports
that in the next round, in place of its value, and all raise.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxckpt import errors
from jaxckpt.devices.pinned import Ring
from jaxckpt.errors import CheckpointError, CoordinationError
from jaxckpt.format.manifest import TooNewError
from jaxckpt.loading.shared.exchange import AllReduce, Exchange, PeerFailedError, SharedReader
from jaxckpt.loading.shared.needs import Needs, stored_as
from jaxckpt.loading.shared.routes import Need, Routes, as_box, rounds, route
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup, join
from jaxckpt.processes.service import pack
from jaxckpt.reporting.events import Operation
from jaxckpt.runtime import memory
from jaxckpt.sources.base import ReplacedError, Source

_LARGEST_FRAME = 2**26
# Devices hold a frame of zeros for each of up to four streams, and a round's input, sum and scratch space.
# At this ratio those take less than 10% of the memory that the state does.
_FRAMES_IN_STATE = 80
_LEAST_WORTHWHILE = 2**18  # with smaller frames, a load would consist of the collectives' latency
# The errors that other processes raise as the same class. The first that any process had is raised on all.
_KINDS: Sequence[type[CheckpointError]] = (
    CoordinationError,
    errors.MismatchError,
    errors.UnsupportedTypeError,
    errors.StorageError,
    TooNewError,
    errors.CorruptCheckpointError,
    errors.CheckpointNotFoundError,
    ReplacedError,
)


class _Report(NamedTuple):
    kind: int  # an index into `_KINDS`
    problem: str
    remedy: str = ""
    leaf: str | None = None
    file: str | None = None

    def error(self) -> CheckpointError:
        problem, *details = self.problem.split("\n")
        return _KINDS[self.kind](
            problem, details=details, remedy=self.remedy.split("\n"), leaf=self.leaf, file=self.file
        )


class _Offer(NamedTuple):
    """What each process says first."""

    url: str | None
    version: bytes  # of the checkpoint that it opened
    needs: bytes | None  # a digest, so that only one of the processes with the same needs sends them
    window: int
    frame: int


class Sharing:
    """One process's part in a shared load."""

    def __init__(self, group: ProcessGroup, operation: Operation) -> None:
        self._group, self._operation = group, operation
        self._exchange: Exchange | None = None
        self._ended = False  # the others know that this load has failed
        self._lost = False  # contact with the others

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """A block that ends the same way on every process: all go on, or all raise."""
        try:
            yield
            self._agree(None)
        except BaseException as error:
            cause = error if self._ended else self._fail(error)
            self._exchange = None
            if isinstance(cause, ReplacedError):  # all processes open the checkpoint again
                self._ended = self._lost
            if cause is error:
                raise
            raise cause from None

    @contextlib.contextmanager
    def reader(self, source: Source, needs: Needs, device_bytes: int, ring: Ring) -> Iterator[SharedReader]:
        """Plan with the other processes, and give the reader. Enter it within a `step`."""
        stored, index = functools.partial(stored_as, source), self._group.index
        plan, window = self._plan(source, needs.needs, device_bytes)
        pieces, ordered = rounds(plan, stored, index, window // 4)
        reader = SharedReader(source, needs, pieces, ordered, index, self._operation.advance)
        with contextlib.closing(reader):
            if plan.streams:
                reader.read_ahead()  # while the programs compile
                streams = {n: plan.streams[n] for n in sorted({each.stream for each in ordered})}
                links = {n: AllReduce(stream.members, stream.frame, ring) for n, stream in streams.items()}
                self._agree(None)
                reader.exchange = self._exchange = Exchange(ordered, links, self._wait)
                with self._contact():
                    self._exchange.connect()
            yield reader
            reader.reach(math.inf)
        self._exchange = None

    def _plan(self, source: Source, needs: Sequence[Need], device_bytes: int) -> tuple[Routes, int]:
        """The routes, and the smallest window of any process."""
        window = source.store.window
        frame = min(window // 8, _LARGEST_FRAME)
        if device_bytes:
            frame = min(frame, max(device_bytes // _FRAMES_IN_STATE, _LEAST_WORTHWHILE))
        url = self._operation.url if source.holders is None else None  # hosts' own folders may differ
        offer = _Offer(url, _version(source), _digest(needs) if needs else None, window, frame)
        alike: dict[int, int] = {}  # on process 0: the set of processes that each sender stands for

        def compare(values: Sequence[Any]) -> Any:
            offers = [_Offer(*value) for value in values]
            _check_same_checkpoint(offers)
            first: dict[bytes, int] = {}
            for process, each in enumerate(offers):
                if each.needs is not None:
                    sender = first.setdefault(each.needs, process)
                    alike[sender] = alike.get(sender, 0) | 1 << process
            return list(alike), min(each.window for each in offers), min(each.frame for each in offers)

        def decide(values: Sequence[Any]) -> Routes:
            sent = [(processes, _unpacked(values[sender])) for sender, processes in alike.items()]
            stored = functools.partial(stored_as, source)
            return route(sent, stored, self._group.count, memory.power_of_two(frame))

        senders, window, frame = self._agree(offer, compare)
        if not senders:
            return Routes([], [], []), window
        value = _packed(needs) if self._group.index in senders else None
        return Routes.from_lists(self._agree(value, decide)), window

    def _agree(self, value: Any, decide: Callable[[Sequence[Any]], Any] = lambda _: None) -> Any:
        report, result = self._round(None, value, decide)
        if report:
            raise report.error()
        return result

    def _round(
        self, report: _Report | None, value: Any, decide: Callable[[Sequence[Any]], Any]
    ) -> tuple[_Report | None, Any]:
        def judge(sent: Sequence[Any]) -> Any:
            if reports := [report for report, _ in sent if report]:
                return min(reports, key=lambda report: report[0]), None
            try:
                return None, decide([value for _, value in sent])
            except CheckpointError as error:
                return _report(error, None), None

        with self._contact():
            gravest, result = self._group.agree([report, value], judge)
        self._ended = bool(gravest)
        return _Report(*gravest) if gravest else None, result

    def _fail(self, error: BaseException) -> BaseException:
        """Tell the others. Returns the error to raise, which may be another process's."""
        if self._exchange:
            with self._contact():
                self._exchange.abort()
        own = None if isinstance(error, PeerFailedError) else _report(error, self._group.index)
        gravest, _ = self._round(own, None, lambda _: None)
        return gravest.error() if gravest and isinstance(error, PeerFailedError | ReplacedError) else error

    def _wait(self, job: Future[Any]) -> None:
        with self._contact(Exception):  # after Ctrl-C, the round can still be finished
            self._group.wait(job)
            job.result()

    @contextlib.contextmanager
    def _contact(self, fatal: type[BaseException] = BaseException) -> Iterator[None]:
        """A failure in this block leaves the processes out of step, so the group itself is failed."""
        try:
            yield
        except fatal as error:
            if not self._lost:
                self._ended = self._lost = True
                self._group.fail(error)
            raise

    def check(self) -> None:
        with self._contact(Exception):
            self._group.check()


@contextlib.contextmanager
def shared_load(options: Options, operation: Operation) -> Iterator[Sharing]:
    """Every process must enter this. A failure within it is raised on all."""
    with contextlib.closing(join(options, "load")) as group:
        sharing = Sharing(group, operation)
        group.moved = lambda: operation.moved
        operation.checks.append(sharing.check)
        try:
            with sharing.step():
                yield sharing
        finally:
            operation.checks.remove(sharing.check)


def _report(error: BaseException, process: int | None) -> _Report:
    kind = next((_KINDS.index(base) for base in type(error).__mro__ if base in _KINDS), None)
    if kind is None or not isinstance(error, CheckpointError):
        cause = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        return _Report(0, f"Process {process} failed with {cause}"[: 2**16])
    where = "" if process is None else f"On process {process}: "
    return _Report(kind, (where + error.problem)[: 2**16], error.remedy, error.leaf, error.file)


def _check_same_checkpoint(offers: Sequence[_Offer]) -> None:
    first = offers[0]
    for process, offer in enumerate(offers):
        if offer.url != first.url:
            raise CoordinationError(
                f"Process 0 loads {first.url!s}, but process {process} loads {offer.url!s}.",
                remedy="With share_reads=True every process must load the same path. Otherwise leave it off.",
            )
    for process, offer in enumerate(offers):
        if offer.version != first.version:
            raise (CoordinationError if first.url is None else ReplacedError)(
                f"Processes 0 and {process} found different checkpoints at "
                f"{first.url or 'their local folders'}.",
                remedy="Check that all processes see the same storage, and load it again.",
            )


def _version(source: Source) -> bytes:
    """Differs between two saves to one path, as far as the format can tell them apart."""
    if source.manifest is not None:
        return _digest(source.manifest.attempt)
    return _digest([(info.shape, info.dtype.name) for info in source.arrays])


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(pack(value), digest_size=16).digest()


def _packed(needs: Sequence[Need]) -> Any:
    """Most leaves have the same boxes as others, so each tuple of them is sent once."""
    numbers: dict[Any, int] = {}
    rows = [(*need[:3], numbers.setdefault(need.boxes, len(numbers))) for need in needs]
    return rows, list(numbers)


def _unpacked(value: Any) -> list[Need]:
    rows, table = value
    boxes = [tuple(map(as_box, some)) for some in table]
    return [Need(position, leaf, array, boxes[number]) for position, leaf, array, number in rows]
