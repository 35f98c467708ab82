"""At a restart: finds the steps in the hosts' local folders, and decides which still count."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format import layout
from jaxckpt.format.manifest import TooNewError
from jaxckpt.manager import directory
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import Folder, Saved
from jaxckpt.manager.local.run_file import find_run
from jaxckpt.manager.local.steps import LocalStep
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.text import some
from jaxckpt.saving.portion import decode_portion
from jaxckpt.sources.base import ANY_PROCESS
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import decode_metrics, encode_metrics

_log = logging.getLogger("jaxckpt")


class Found(NamedTuple):
    """A step of which the hosts have all or some portions. It is the same on every process."""

    number: int
    attempt: str
    holders: Sequence[int]  # for each portion, the process that is to read it, or `ANY_PROCESS` if none can
    committed: bool  # the directory has it. Otherwise it is whole, and has yet to be uploaded
    overwrite: bool


class Survey(NamedTuple):
    steps: Sequence[tuple[Found, LocalStep]]  # in the order of their saves
    existing: Sequence[int]  # the numbers in the directory
    top: int  # its highest step, or -1
    busy: bool  # another job on one of the hosts is uploading these steps


def on_this_host(run: Store) -> dict[Folder, Saved | None]:
    """The folders that this release wrote, each with its portion if that is finished."""
    found: dict[Folder, Saved | None] = {}
    try:
        for folder in folders.folders(run):
            with contextlib.suppress(folders.LaterRelease):
                found[folder] = folders.read(run, folder)
    except StorageError as error:
        _log.warning("Ignoring the local folder. %s", error.problem)
    return found


def survey(store: Store, run: Store, group: ProcessGroup) -> Survey:
    """Every process must call it."""
    here = on_this_host(run)
    finished = {folder: saved for folder, saved in here.items() if saved}
    firsts: dict[str, Any] = {}  # on process 0, by attempt

    def decide(inventories: Sequence[Any]) -> tuple[list[Found], list[int], int, bool]:
        seen: dict[tuple[str, int, int], dict[int, list[int]]] = collections.defaultdict(dict)
        for process, (inventory, _) in enumerate(inventories):
            for number, attempt, portion, count, first in inventory:
                seen[attempt, number, count].setdefault(portion, []).append(process)
                if first:
                    firsts[attempt] = first
        listed = directory.entries(store, group.check)
        history = _History(store, listed)
        steps = []
        for (attempt, number, count), portions in sorted(seen.items()):
            holders = [_holder(portion, portions.get(portion, ())) for portion in range(count)]
            overwrite = attempt in firsts and firsts[attempt][1]
            if step := history.place(Found(number, attempt, holders, False, overwrite)):
                steps.append(step)
        return steps, list(listed), history.top, any(busy for _, busy in inventories)

    inventory = [
        [*folder, saved.portion.process_count, None if folder.process else _first(saved)]
        for folder, saved in finished.items()
    ]
    agreed, existing, top, busy = group.agree([inventory, folders.is_uploading(run)], decide)
    steps = []
    for found in map(Found._make, agreed):
        metrics, _, first = firsts.get(found.attempt, (b"{}", False, None))
        step = LocalStep(
            found.number, found.attempt, decode_metrics(metrics), found.overwrite, found.overwrite
        )
        step.folders = [folder for folder in here if folder.attempt == found.attempt]
        step.held = [
            finished[folder]
            for folder in step.folders
            if folder in finished and found.holders[folder.process] == group.index
        ]
        step.first, step.found, step.admitted = first and decode_portion(first), True, True
        steps.append((found, step))
    return Survey(steps, existing, top, busy)


def _first(saved: Saved) -> list[Any]:
    """What process 0 needs of the portion that process 0 wrote, which another host may have now."""
    return [encode_metrics(saved.metrics), saved.overwrite, saved.portion.encode()]


def _holder(portion: int, processes: Sequence[int]) -> int:
    """Of the processes that see a portion, its writer is likeliest to need its bytes."""
    if portion in processes:
        return portion
    return processes[portion % len(processes)] if processes else ANY_PROCESS


class _History:
    """The directory, as process 0 sees it."""

    def __init__(self, store: Store, listed: Mapping[int, Sequence[str]]) -> None:
        self._store, self._listed, self._run = store, listed, find_run(store)
        self.top, self._latest = -1, None
        for step in directory.newest_first(store, listed):
            self.top = max(self.top, step.number)
            if not step.lost:
                self._latest = step
                break

    def place(self, found: Found) -> Found | None:
        """None for a step that the run has left behind, or that cannot be made whole."""
        number, began, latest = found.number, layout.attempt_started(found.attempt), self._latest
        there = directory.look_up(self._store, number, self._listed.get(number, ())).step
        whole = ANY_PROCESS not in found.holders
        if there and there.ours and self._has_copy(there.name, found.attempt):
            if whole and self._is_damaged(there.name):
                return found._replace(overwrite=True)  # its upload repairs the directory
            if layout.same_origin(there.attempt, found.attempt):
                return found._replace(committed=True)
        # Uploads go in order. So if the directory has a step that began later, this one was skipped, or the
        # run has gone on without it.
        superseded = latest and (number <= latest.number if latest.time is None else began < latest.time)
        deleted = (run := self._run) and (
            began < run.rolled_back or any(layout.same_origin(other, found.attempt) for other in run.deleted)
        )
        if superseded or deleted or (there and not found.overwrite):
            return None
        if not whole:
            missing = [str(p) for p, holder in enumerate(found.holders) if holder == ANY_PROCESS]
            _log.warning(
                "Step %d never reached %s, and no host has the local files of its process %s, so it is lost.",
                number, self._store.url, some(missing),
            )  # fmt: skip
            return None
        return found

    def _has_copy(self, name: str, attempt: str) -> bool:
        attempts = directory.attempts_in(self._store.list(name, 1) or ())
        return any(layout.same_origin(other, attempt) for other in attempts)

    def _is_damaged(self, name: str) -> bool:
        try:
            return commit.current(self._store.child(name)) is None
        except CorruptCheckpointError as error:
            return not isinstance(error, TooNewError)
