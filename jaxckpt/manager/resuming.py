"""Finds the steps to load: the latest that every process can, or each one of a run as it is saved."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import (
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedTypeError,
)
from jaxckpt.format import layout
from jaxckpt.format.manifest import TooNewError
from jaxckpt.manager import directory
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup, together
from jaxckpt.reporting.events import for_step
from jaxckpt.sources.names import ORBAX_STEP, format_of, is_orbax_temporary, step_of
from jaxckpt.sources.untrusted import HEAD_BYTES, file_kind
from jaxckpt.storage.base import Store
from jaxckpt.tree import stateful
from jaxckpt.tree.containers import is_abstract
from jaxckpt.tree.template import flatten

_log = logging.getLogger("jaxckpt")
_NUMBERED = re.compile(r"(?!\.).*[0-9](?:/|\.msgpack|\.safetensors)?", re.IGNORECASE)
_MOST_PROBED = 32
_SHORTEST_PAUSE = 0.02
_NAP = 0.1


class Resumed(NamedTuple):
    tree: Any
    step: int | None
    existing: Collection[int]
    damaged: Collection[int]


def resume(store: Store, load: Callable[[str], Any], fallback: bool, group: ProcessGroup) -> Resumed:
    """Try steps from the latest down. `load` takes the name of a step's folder."""
    tried: dict[int, str] = {}

    def choose(_: object) -> tuple[list[int], list[int], tuple[int, str] | None]:
        # Looking again at those that failed tells damage from a step that a live run has deleted.
        listed = directory.entries(store, group.check)
        failed: list[int] = []
        for step in directory.newest_first(store, listed, group.check):
            if step.number not in tried:
                return list(listed), failed, (step.number, step.name)
            failed.append(step.number)
        return list(listed), failed, None

    while True:
        existing, failed, found = group.agree(None, choose)
        damaged = {number: tried[number] for number in failed}
        if found is None:
            if damaged:
                raise _damage(
                    store, damaged, "No earlier step loads. Restore one, or start in a new directory."
                )
            if tried:
                raise CheckpointNotFoundError(f"The steps in {store.url} were deleted while resuming.")
            return Resumed(None, None, existing, ())
        number, name = found
        try:
            with stateful.deferred() as changes:  # this step may still be rejected
                tree, why = load_everywhere(store, number, name, load, group)
        except Exception as error:
            if not damaged or fallback:
                raise
            raise _damage(store, damaged, f"Step {number} is next, but did not load either.") from error
        if why is not None:
            tried[number] = why
            continue
        if damaged and not fallback:
            raise _damage(store, damaged, f"The last good step is {number}. To take it, pass fallback=True.")
        if damaged:
            _log.warning("%s", _damage(store, damaged, f"Resuming from step {number} instead."))
        stateful.apply(changes)
        return Resumed(tree, number, existing, damaged.keys())


def first_state(store: Store, like: Any, init: Callable[[], Any] | None, process: int) -> Any:
    """What a run with no steps starts from."""
    # Only process 0 looks, or the others' filesystems would remember that the directory is missing.
    if not process and (name := _misnamed_step(store)) is not None:
        _log.warning(
            "%s has no steps, so a new run starts, though %s in it is a checkpoint. To go on from that, "
            "pass its path to jaxckpt.load, or convert it to a folder that is named by its step alone.",
            store.url, name,
        )  # fmt: skip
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


def _misnamed_step(store: Store) -> str | None:
    """In a run with no steps, a checkpoint numbered in another way, such as "ckpt_400" or "400/params"."""
    with contextlib.suppress(StorageError):
        names = [n for n in store.list(depth=1) or () if _NUMBERED.fullmatch(n) and not is_orbax_temporary(n)]
        for name in sorted(names, key=lambda name: (len(name), name), reverse=True)[:_MOST_PROBED]:
            if found := _checkpoint_in(store, name):
                return found
    return None


def _checkpoint_in(store: Store, entry: str) -> str | None:
    if entry == (name := entry.rstrip("/")):
        kind = file_kind(store.read(name, 0, HEAD_BYTES) or b"")
        return name if kind in ("msgpack", "safetensors") else None
    names = store.list(name, 2) or ()
    if found := format_of(names):
        return name if found != "orbax" or step_of(name) is None else None  # or Orbax has yet to commit it
    inner = (n.partition("/") for n in names if not is_orbax_temporary(n))
    return next((entry + item for item, _, file in inner if file in (layout.MANIFEST, ORBAX_STEP)), None)


def load_step(store: Store, number: int, name: str, load: Callable[[str], Any]) -> Any:
    try:
        with for_step(number):
            return load(name)
    except CheckpointNotFoundError:
        if (step := directory.look(store, number, name).step) is not None and step.lost:
            raise directory.lost_error(store, step) from None
        raise


def load_everywhere(
    store: Store, number: int, name: str, load: Callable[[str], Any], group: ProcessGroup
) -> tuple[Any, str | None]:
    """The tree, or the damage that any process found. Other failures are raised on all."""
    tree = report = failure = None
    try:
        tree = load_step(store, number, name, load)
    except Exception as error:
        if isinstance(error, CorruptCheckpointError | CheckpointNotFoundError) and not isinstance(
            error, TooNewError
        ):
            report = [False, error.problem]
        else:
            failure, report = error, [True, f"{type(error).__name__}: {error}"]
    fatal, why = group.agree(report, _gravest)
    if fatal:
        raise failure or CoordinationError(f"Step {number} could not be loaded. {why}")
    return (tree, None) if why is None else (None, why)


def _gravest(reports: Sequence[Any]) -> tuple[bool, str | None]:
    if not any(reports):
        return False, None
    index = max((i for i, report in enumerate(reports) if report), key=lambda i: reports[i][0])
    fatal, why = reports[index]
    return fatal, f"On process {index}: {why}" if len(reports) > 1 else why


def _damage(store: Store, damaged: dict[int, str], remedy: str) -> CorruptCheckpointError:
    lines = [f"  step {number}: {why}" for number, why in damaged.items()]
    more = [f"  and {len(lines) - 10} more"] if lines[10:] else []
    heading = f"The latest step in {store.url}, {max(damaged)}, is damaged:"
    return CorruptCheckpointError(heading, details=[*lines[:10], *more], remedy=remedy)


def watch(
    store: Store, timeout: float | None, stopped: Callable[[], bool], options: Options
) -> Iterator[int]:
    """Each step above the last one yielded. Process 0 looks and keeps the time, for all."""
    # Listing a bucket costs money, and the other processes must hear something within their timeout.
    longest = min(1.0 if store.cheap_requests else 10.0, options.timeout / 2)
    backlog: list[int] = []

    def above(last: int, group: ProcessGroup) -> list[int]:
        return [
            n for n, step in directory.all_steps(store, options, last, group.check).items() if not step.lost
        ]

    def poll(
        last: int, deadline: float, pause: float, group: ProcessGroup, _: object
    ) -> tuple[int | None, bool]:
        """The next step if there is one, and whether to go on."""
        if stopped():
            return None, False
        late = time.monotonic() >= deadline
        while backlog:  # retention may have taken some since they were listed
            if directory.find(store, number := backlog.pop()):
                return number, True
        if newest := above(last, group)[-1:]:
            # That listing may have passed an earlier step just before it committed.
            backlog.extend(number for number in reversed(above(last, group)) if number <= newest[0])
        if backlog:
            return backlog.pop(), True
        end = min(time.monotonic() + pause, deadline)
        while (left := end - time.monotonic()) > 0 and not stopped():
            time.sleep(min(left, _NAP))
        return None, not late

    last = -1
    while True:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        step, pause = None, _SHORTEST_PAUSE
        while step is None:
            with together(options) as group:
                step, going = group.agree(None, functools.partial(poll, last, deadline, pause, group))
            if not going:
                return
            pause = min(pause * 1.5, longest)
        yield step
        last = step
