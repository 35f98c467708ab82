"""Finds the steps to load: the latest that every process can, or each one of a run as it is saved."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SlimError,
    StorageError,
    UnsupportedTypeError,
)
from jaxckpt.format.manifest import TooNewError
from jaxckpt.manager import directory, divergence, record
from jaxckpt.manager.directory import Listing
from jaxckpt.manager.record import Rewind
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup, together
from jaxckpt.reporting.events import for_step
from jaxckpt.sources.base import Source
from jaxckpt.sources.names import (
    ORBAX_STEP,
    READ,
    children_of,
    format_of,
    format_of_file,
    is_orbax_temporary,
    step_of,
)
from jaxckpt.sources.untrusted import HEAD_BYTES, UnreadFormatError, file_kind
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.tree import stateful
from jaxckpt.tree.containers import is_abstract
from jaxckpt.tree.template import flatten

Load = Callable[[str, Source | None], Any]  # from the name of a step's folder, and the step if it is open

_log = logging.getLogger("jaxckpt")
# Names that other trainers give their steps, and names that only may be a step's. "gpt2" is neither.
_STEP_WORDS = r"(?:steps?|ckpts?|checkpoints?|chkpt|iter|iteration)"
_SUFFIX = r"(?:\.0)?(?:\.[a-z][a-z0-9]*)*/?"
_NAMED = re.compile(rf"(?:(?:[^.].*[-_.])?{_STEP_WORDS}[-_=]?)?([0-9]{{1,18}}){_SUFFIX}", re.IGNORECASE)
_NUMBERED = re.compile(
    rf"(?!\.|.*-of-)(?:.*[-_=]|model|state|weights|params|epoch)([0-9]{{1,18}})(?:\.[0-9]+)?{_SUFFIX}",
    re.IGNORECASE,
)
_MOST_PROBED = 32
_SHORTEST_PAUSE = 0.02
_NAP = 0.1


class Position(NamedTuple):
    """Where a run stands. Knowing it spares each save a request to the storage."""

    latest: int  # or -1
    foreign: Sequence[int]  # steps in other formats that were set aside, whose numbers cannot be saved again


class Local(NamedTuple):
    """What the local tier adds to the directory. Every process calls these functions."""

    waiting: Sequence[int]  # steps that only it has
    load_waiting: Callable[[ProcessGroup, str], Any]  # from the name of the step's folder
    load_committed: Callable[[ProcessGroup, str], Any]
    pass_over: Callable[[int], None]  # a waiting step is damaged


class Resumed(NamedTuple):
    tree: Any
    step: int | None
    position: Position
    fell_back: bool = False


def position(store: Store, listed: Listing, latest: int | None = None) -> Position:
    if latest is None:
        latest = next((step.number for step in directory.newest_first(store, listed)), -1)
    aside = listed.record.aside
    return Position(latest, [e.step for e in aside if e.origin in READ and e.step in listed.names])


def resume(store: Store, load: Load, local: Local | None, fallback: bool, options: Options) -> Resumed:
    """On every process: try steps from the latest down."""
    local = local or Local((), lambda *_: None, lambda _, name: load(name, None), lambda _: None)
    tried: dict[int, CheckpointError] = {}
    waiting = sorted(local.waiting)

    def choose(_: object) -> tuple[Position, list[int], tuple[int, str] | None]:
        # Looking again at those that failed tells damage from a step that a live run has deleted.
        listed, failed = directory.listing(store, group.check), list[int]()
        for step in directory.newest_first(store, listed, group.check):
            if step.number not in tried:
                return position(store, listed, [*failed, step.number][0]), failed, (step.number, step.name)
            failed.append(step.number)
        named = None if tried or waiting else _named_step(store)
        return position(store, listed, [*failed, -1][0]), failed, named

    while True:
        with together(options) as group:
            at, failed, found = group.agree(None, choose)
        at, damaged = Position(*at), {number: tried[number] for number in failed}
        is_local = bool(waiting) and (found is None or waiting[-1] >= found[0])
        if not is_local and found is None:
            if damaged:
                slim = next(
                    (error.remedy for error in damaged.values() if isinstance(error, SlimError)), None
                )
                remedy = slim or "Restore one, or start in a new directory."
                raise _damage(store, damaged, f"No earlier step loads. {remedy}")
            if tried:
                raise CheckpointNotFoundError(f"The steps in {store.url} were deleted while resuming.")
            return Resumed(None, None, at)
        number, name = (waiting[-1], str(waiting.pop())) if is_local or found is None else found
        try:
            with stateful.deferred() as changes, together(options) as group:  # it may still be rejected
                read = local.load_waiting if is_local else local.load_committed
                tree = load_step(store, number, name, functools.partial(read, group))
                group.agree(None, lambda _: None)
        except Exception as error:
            if not _is_damage(error) or not (is_local or at.latest >= 0):
                if not damaged or fallback:
                    raise
                raise _damage(store, damaged, f"Step {number} is next, but did not load either.") from error
            assert isinstance(error, CheckpointError)
            if is_local:
                local.pass_over(number)
                _log.warning(
                    "Step %d never reached %s, and its local files are damaged. %s",
                    number,
                    store.url,
                    error.problem,
                )
            else:
                tried[number] = type(error)(
                    error.problem, remedy=error.remedy
                )  # without the frames, which hold arrays
            continue
        if damaged and not fallback:
            raise _damage(store, damaged, f"The last good step is {number}. To take it, pass fallback=True.")
        if damaged:
            _log.warning("%s", _damage(store, damaged, f"Resuming from step {number} instead."))
        stateful.apply(changes)
        return Resumed(tree, number, at._replace(latest=max(at.latest, number)), bool(damaged))


def warn_if_diverged(store: Store, number: int, nonfinite: Sequence[str] | None, options: Options) -> None:
    if not nonfinite:
        return
    listed = directory.listing(store)

    def one(number: int) -> dict[int, Sequence[str] | None]:
        with contextlib.suppress(CorruptCheckpointError):
            step = directory.step_in(store, listed, number)
            if (
                step
                and step.attempt
                and not step.aside
                and (manifest := commit.current(store.child(step.name)))
            ):
                return {} if manifest.slim else {number: manifest.nonfinite}
        return {}

    def look(numbers: Sequence[int]) -> dict[int, Sequence[str] | None]:
        return {
            n: paths for found in directory.each(store, one, numbers, options) for n, paths in found.items()
        }

    divergence.warn(store.url, number, nonfinite, [n for n in reversed([*listed.names]) if n < number], look)


def first_state(store: Store, like: Any, init: Callable[[], Any] | None) -> Any:
    """What a run with no steps starts from."""
    if init is not None:
        return init()
    with contextlib.suppress(UnsupportedTypeError):  # `save` or `load` reports that
        if any(is_abstract(at.leaf.value) for at in flatten(like, "`like`", 0).occurrences):
            _log.warning(
                "%s has no steps, so resume returns `like`, whose abstract leaves have no values. To start "
                "a new run, pass init=, a function that builds the state. Otherwise check the path.",
                store.url,
            )
    return like


def load_step(store: Store, number: int, name: str, load: Callable[[str], Any]) -> Any:
    try:
        with for_step(number):
            return load(name)
    except CheckpointNotFoundError:
        if (step := directory.look(store, number, name).step) is not None and step.lost:
            raise directory.lost_error(store, step) from None
        raise


def _is_damage(error: Exception) -> bool:
    intact = isinstance(error, TooNewError | UnreadFormatError)
    return isinstance(error, CorruptCheckpointError | CheckpointNotFoundError) and not intact


def _damage(store: Store, damaged: Mapping[int, CheckpointError], remedy: str) -> CorruptCheckpointError:
    lines = [f"  step {number}: {error.problem}" for number, error in damaged.items()]
    more = [f"  and {len(lines) - 10} more"] if lines[10:] else []
    state = "slim" if isinstance(damaged[max(damaged)], SlimError) else "damaged"
    heading = f"The latest step in {store.url}, {max(damaged)}, is {state}:"
    return CorruptCheckpointError(heading, details=[*lines[:10], *more], remedy=remedy)


def _named_step(store: Store) -> tuple[int, str] | None:
    """In a run with no steps, the newest checkpoint with a name such as "step-400".

    It raises for one that cannot be read, or that only may be a step, since starting anew could lose a run.
    """
    names = [name for name in store.list(depth=1) or () if not is_orbax_temporary(name)]
    for pattern in (_NAMED, _NUMBERED):
        numbered = [(int(found[1]), name) for name in names if (found := pattern.fullmatch(name))]
        for number, entry in sorted(numbered, reverse=True)[:_MOST_PROBED]:
            if (checkpoint := _checkpoint_in(store, number, entry)) is None:
                continue
            name, readable = checkpoint
            if readable and pattern is _NAMED:
                return number, name
            raise CheckpointError(
                f"{store.url} has no steps, but {name} in it is a numbered checkpoint, so no run is begun.",
                remedy=f"To go on from it, load it yourself and save it as step {number}. To start anew, "
                "move it or use another directory.",
                file=store.where(name),
            )
    return None


def _checkpoint_in(store: Store, number: int, entry: str) -> tuple[str, bool] | None:
    """Its name, and whether it can be loaded as a step."""
    if entry == (name := entry.rstrip("/")):
        format = format_of_file(name) or file_kind(store.read(name, 0, HEAD_BYTES) or b"")
        readable = format in (*READ, "msgpack")
        return (name, readable) if readable or format_of_file(name) or format == "pickle" else None
    try:
        names = store.list(name, 2) or ()
    except StorageError as error:
        if error.errno != errno.EACCES:  # someone else's
            raise
        return None
    if ORBAX_STEP in names and not directory.other_format(store, number, name, names):
        return None  # Orbax has yet to commit it
    if step_of(name) is not None and (step := directory.look(store, number, name).step) is not None:
        return None if step.is_aside(record.read(store)) else (name, True)
    if format := format_of(names):
        return name, format in READ
    if "manifest.ocdbt" in names:
        return name, False
    children = children_of([name for name in names if not is_orbax_temporary(name)])
    return next(
        ((entry + child.rstrip("/"), False) for child, below in children.items() if format_of(below)), None
    )


def watch(
    store: Store, timeout: float | None, latest: bool, stopped: Callable[[], bool], options: Options
) -> Iterator[int]:
    """Each step above the last one yielded, or only the `latest`. Process 0 looks and keeps the time."""
    # Listing a bucket costs money, and the other processes must hear something within their timeout.
    longest = min(1.0 if store.cheap_requests else 10.0, options.timeout / 2)
    backlog: list[int] = []
    rewinds: Sequence[Rewind] = ()
    last = -1

    def above(last: int, group: ProcessGroup) -> list[int]:
        steps = directory.all_steps(store, options, last, group.check)
        return [number for number, step in steps.items() if not (step.lost or step.aside)]

    def poll(deadline: float, pause: float, group: ProcessGroup, _: object) -> tuple[int | None, bool]:
        """The next step if there is one, and whether to go on."""
        nonlocal last, rewinds
        if stopped():
            return None, False
        known, rewinds = rewinds, record.read(store, [record.FILE]).rewinds
        if back := [rewind.step for rewind in rewinds if rewind not in known and rewind.step < last]:
            last, backlog[:] = min(back), []  # the steps after it will be new ones
        late = time.monotonic() >= deadline
        while backlog:  # since they were listed, retention or a rewind may have taken some
            if (step := directory.find(store, backlog.pop())) and not step.is_aside(record.read(store)):
                return step.number, True
        if latest:
            steps = directory.newest_first(store, directory.listing(store, group.check))
            newest = [next((step.number for step in steps if not step.lost), last)]
            backlog.extend(number for number in newest if number > last)
        elif newest := above(last, group)[-1:]:
            # That listing may have passed an earlier step just before it committed.
            backlog.extend(number for number in reversed(above(last, group)) if number <= newest[0])
        if backlog:
            return backlog.pop(), True
        end = min(time.monotonic() + pause, deadline)
        while (left := end - time.monotonic()) > 0 and not stopped():
            time.sleep(min(left, _NAP))
        return None, not late

    while True:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        step, pause = None, _SHORTEST_PAUSE
        while step is None:
            with together(options) as group:
                step, going = group.agree(None, functools.partial(poll, deadline, pause, group))
            if not going:
                return
            pause = min(pause * 1.5, longest)
        yield step
        last = step
