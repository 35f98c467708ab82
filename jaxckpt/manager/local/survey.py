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
from jaxckpt.manager.directory import Listing
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import Folder, LocalStep, Saved
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.text import some
from jaxckpt.saving.portion import decode_portion
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import decode_metrics, encode_metrics

_log = logging.getLogger("jaxckpt")


class Found(NamedTuple):
    """A step of which the hosts have all or some portions. It is the same on every process."""

    number: int
    attempt: str
    holders: Mapping[int, int]  # for each portion that some host has, the process that is to read it
    committed: bool  # the directory has it. Otherwise it is whole, and has yet to be uploaded
    overwrite: bool


class _First(NamedTuple):
    """What process 0 needs of the folder that process 0 wrote, which another host may have now."""

    metrics: bytes
    overwrite: bool
    needed: Sequence[int]
    portion: bytes


def _on_this_host(run: Store) -> dict[Folder, Saved | None]:
    """The folders that this release wrote, each with its description if it is finished."""
    found: dict[Folder, Saved | None] = {}
    try:
        for folder in folders.folders(run):
            with contextlib.suppress(folders.LaterRelease):
                found[folder] = folders.read(run, folder)
    except StorageError as error:
        if folders.is_shortage(error):
            raise
        _log.warning("Ignoring the local folder. %s", error.problem)
    return found


def survey(
    store: Store, run: Store, group: ProcessGroup, *, warn: bool
) -> tuple[list[tuple[Found, LocalStep]], list[Folder]]:
    """On every process: the steps that count, in the order of their saves, and all this host's folders."""
    here = _on_this_host(run)
    finished = {folder: saved for folder, saved in here.items() if saved}
    firsts: dict[str, _First] = {}  # on process 0, by attempt

    def decide(inventories: Sequence[Any]) -> list[Found]:
        # For each portion, the processes that see it, with how much better another would be.
        seen: dict[tuple[str, int], dict[int, list[tuple[int, int]]]] = collections.defaultdict(dict)
        for process, inventory in enumerate(inventories):
            for number, attempt, writer, portions, backups, first in inventory:
                for portion in portions:
                    rank = 2 * (portion in backups) + (writer != process)  # a writer is likeliest to need it
                    seen[attempt, number].setdefault(portion, []).append((rank, process))
                if first and not (writer and attempt in firsts):
                    firsts[attempt] = _First(*first)
        history = _History(store, directory.listing(store, group.check), warn)
        steps: dict[tuple[int, bool], Found] = {}
        for (attempt, number), portions in sorted(seen.items()):
            holders = {portion: _holder(portion, ranked) for portion, ranked in portions.items()}
            first = firsts.get(attempt)
            missing = sorted(set(first.needed) - holders.keys()) if first else [0]
            if step := history.place(
                Found(number, attempt, holders, False, bool(first and first.overwrite)), missing
            ):
                # Jobs on different hosts may each have left an attempt of one step. The last one counts.
                steps.pop((number, step.committed), None)
                steps[number, step.committed] = step
        return list(steps.values())

    inventory = [
        [*folder, [*saved.portions], saved.backups, _first(saved)] for folder, saved in finished.items()
    ]
    steps = []
    for found in map(Found._make, group.agree(inventory, decide)):
        ours = [folder for folder in here if folder.attempt == found.attempt]
        held = {
            number: (folder, portion)
            for folder in ours
            for number, portion in (finished[folder].portions if folder in finished else {}).items()
            if found.holders[number] == group.index
        }
        first = firsts.get(found.attempt)
        step = LocalStep(
            found.number, found.attempt, decode_metrics(first.metrics) if first else {}, found.overwrite,
            ours, list(held.values()), first and decode_portion(first.portion), found=True,
        )  # fmt: skip
        steps.append((found, step))
    return steps, list(here)


def _first(saved: Saved) -> _First | None:
    """If process 0's portion has nothing of its own, the one halfway round can stand in for it."""
    process, count = saved.folder.process, saved.portion.process_count
    if process and (process != count // 2 or 0 in saved.needed):
        return None
    return _First(encode_metrics(saved.metrics), saved.overwrite, saved.needed, saved.portion.encode())


def _holder(portion: int, ranked: Sequence[tuple[int, int]]) -> int:
    best = [process for rank, process in ranked if rank == min(ranked)[0]]
    return best[portion % len(best)]


class _History:
    """The directory, as process 0 sees it."""

    def __init__(self, store: Store, listed: Listing, warn: bool) -> None:
        self._store, self._listed, self._warn = store, listed, warn
        self._latest = next((step for step in directory.newest_first(store, listed) if not step.lost), None)

    def place(self, found: Found, missing: Sequence[int]) -> Found | None:
        """None for a step that the run has left behind, or that cannot be made whole."""
        number, began, latest = found.number, layout.attempt_started(found.attempt), self._latest
        there = directory.step_in(self._store, self._listed, number)
        if there and there.ours and self._has_copy(there.name, found.attempt):
            if there.aside and there.origin == layout.origin(found.attempt):
                return None
            if not missing and self._is_damaged(there.name):
                return found._replace(overwrite=True)  # its upload repairs the directory
            if layout.same_origin(there.attempt, found.attempt):
                return found._replace(committed=True)
        # Uploads go in order. So if the directory has a step that began later, this one was skipped, or the
        # run has gone on without it.
        superseded = latest and (number <= latest.number if latest.time is None else began < latest.time)
        taken = there and not (there.replaceable and (there.aside or found.overwrite))
        if superseded or taken or self._listed.record.leaves_behind(number, found.attempt):
            return None
        if missing and self._warn:
            _log.warning(
                "Step %d never reached %s, and no host has its local portion %s, so it is lost.",
                number, self._store.url, some([*map(str, missing)]),
            )  # fmt: skip
        return None if missing else found

    def _has_copy(self, name: str, attempt: str) -> bool:
        attempts = commit.attempts_in(self._store.list(name, 1) or ())
        return any(layout.same_origin(other, attempt) for other in attempts)

    def _is_damaged(self, name: str) -> bool:
        try:
            return commit.current(self._store.child(name)) is None
        except CorruptCheckpointError as error:
            return not isinstance(error, TooNewError)
