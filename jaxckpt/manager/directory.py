"""Reads a run's directory: its steps, their metrics, and what crashes left. It writes nothing.

It lists the directory one level deep, and then only the folders that a question needs. So on a bucket the
cost follows the number of steps at most, and never the number of files.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout
from jaxckpt.manager import record
from jaxckpt.manager.policy import Policy
from jaxckpt.manager.record import Record
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.names import FLAX_STEP, ORBAX_STEP, ORBAX_SUCCESS, ORBAX_TREE, folder_format, step_of
from jaxckpt.storage import metrics
from jaxckpt.storage.base import Store
from jaxckpt.storage.commit import attempts_in, winner

T = TypeVar("T")
U = TypeVar("U")
Progress = Callable[[], None] | None

MARKS = (f"{layout.UNFINISHED}.tmp", layout.UNFINISHED)  # a crash of release 1.0.0 could leave the first


class Step(NamedTuple):
    """A step that was committed."""

    number: int
    name: str  # of its folder
    format: str  # "jaxckpt", "orbax", "safetensors" or "flax"
    attempt: str | None = None  # None in another format, or where damage hides it
    ours: bool = False  # whether a manager may delete it
    lost: bool = False  # its data is there, but not the file that commits it
    remains: str | None = None  # where damage hides its attempt: the newest that has a folder
    aside: bool = False  # known only for a step that was found through a `Listing`

    @property
    def time(self) -> float | None:
        """When its save began, in Unix seconds."""
        return layout.attempt_started(self.attempt) if self.attempt else None

    @property
    def owner(self) -> str:
        """What its metrics file is named for."""
        return self.attempt or self.format

    @property
    def origin(self) -> str:
        """What tells it from other saves of its number. Copying, slimming and damage do not change it."""
        return layout.origin(known) if (known := self.attempt or self.remains) else self.format

    @property
    def replaceable(self) -> bool:
        """Whether a save of the same number would take its place, and not merely hide it."""
        return self.format == "jaxckpt" and self.name == str(self.number)

    def is_aside(self, record: Record) -> bool:
        return (self.number, self.origin) in record.set_aside


class Listing(NamedTuple):
    names: Mapping[int, Sequence[str]]  # those that may be steps, ascending, with the plain name first
    record: Record


class Leftovers(NamedTuple):
    """What jaxckpt wrote in a step's folder that no checkpoint needs. A running save looks the same."""

    attempts: Mapping[str, Sequence[str]] = {}  # each with the names of its metrics files
    marked: bool = False  # the folder holds `layout.UNFINISHED`


class Folder(NamedTuple):
    """An entry of the directory that is named like a step."""

    number: int
    name: str
    step: Step | None
    leftovers: Leftovers = Leftovers()
    scored: bool = True  # false if the step is known to have no metrics


def listing(store: Store, progress: Progress = None) -> Listing:
    """A missing directory is empty; an unreadable one raises."""
    names = store.entries(depth=1, progress=progress)
    _refuse_other_places(store, names)
    numbered = [(number, name) for name in names or () if (number := step_of(name)) is not None]
    found: dict[int, list[str]] = {}
    for number, name in sorted(numbered, key=lambda pair: (pair[0], pair[1].rstrip("/") != str(pair[0]))):
        found.setdefault(number, []).append(name)
    return Listing(found, record.read(store, names or ()))


def each(store: Store, function: Callable[[T], U], items: Sequence[T], options: Options) -> list[U]:
    """`function` of each item: in parallel, where requests take long enough for that to pay."""
    return (
        [function(item) for item in items] if store.cheap_requests else concurrently(function, items, options)
    )


def look_up(store: Store, listed: Listing, number: int) -> Folder:
    """Of the folders for one step number, the first that holds a step."""
    found = []
    for entry in listed.names.get(number, ()):
        if entry != (name := entry.rstrip("/")):
            found.append(look(store, number, name))
        elif FLAX_STEP.fullmatch(name):
            found.append(Folder(number, name, Step(number, name, "flax")))
        elif name == str(number) and store.is_link(name) and not store.exists(name):
            found.append(Folder(number, name, Step(number, name, "jaxckpt", lost=True)))
        if found and found[-1].step:
            break
    plain = next(
        (folder for folder in found if folder.name == str(number)), Folder(number, str(number), None)
    )
    if not found or (step := found[-1].step) is None:
        return plain
    aside = bool(listed.record.aside) and step.is_aside(listed.record)
    return plain._replace(step=step._replace(aside=True) if aside else step, scored=found[-1].scored)


def step_in(store: Store, listed: Listing, number: int) -> Step | None:
    return look_up(store, listed, number).step


def scan(store: Store, options: Options, above: int = -1, progress: Progress = None) -> list[Folder]:
    """For each number, its step and the leftovers in its plainly named folder."""

    def one(number: int) -> Folder:
        if progress:
            progress()
        return look_up(store, listed, number)

    earlier = None
    while True:
        listed = listing(store, progress)
        folders = each(store, one, [number for number in listed.names if number > above], options)
        # A live run can commit one step and delete another while it is listed, so "none" must be seen twice.
        if not folders or folders == earlier or any(f.step and not f.step.aside for f in folders):
            return folders
        earlier = folders


def all_steps(store: Store, options: Options, above: int = -1, progress: Progress = None) -> dict[int, Step]:
    """Every step in ascending order, even those that are lost or set aside."""
    return {folder.number: folder.step for folder in scan(store, options, above, progress) if folder.step}


def steps_if_run(store: Store, options: Options) -> dict[int, Step]:
    """`all_steps`, for a path that holds no checkpoint. Empty if it is not a run either."""
    try:
        return all_steps(store, options)
    except CheckpointError as error:
        if isinstance(error, CorruptCheckpointError):  # the run's record
            raise
        if getattr(error, "errno", None) not in (None, errno.EACCES):  # the storage failed
            raise
        return {}


def committed(store: Store, options: Options, progress: Progress = None) -> dict[int, Step]:
    """The steps that count. It raises if there are some and all have lost their manifests."""
    steps = {n: step for n, step in all_steps(store, options, progress=progress).items() if not step.aside}
    whole = {number: step for number, step in steps.items() if not step.lost}
    if steps and not whole:
        _refuse_lost(store, max(steps))
    return whole


def newest_first(store: Store, listed: Listing, progress: Progress = None) -> Iterator[Step]:
    """The steps that are not set aside, lost ones too. Each is looked at only when it is asked for."""
    earlier, seen = None, False
    while listed.names:
        for number in reversed(list(listed.names)):
            if progress:
                progress()
            if (step := step_in(store, listed, number)) and not step.aside:
                seen = True
                yield step
        if seen or listed == earlier:  # as in `scan`
            return
        earlier, listed = listed, listing(store, progress)


def latest(store: Store) -> Step | None:
    """The highest of `committed`."""
    lost = None
    for step in newest_first(store, listing(store)):
        if not step.lost:
            return step
        lost = lost or step
    if lost:
        _refuse_lost(store, lost.number)
    return None


def best(store: Store, policy: Policy, options: Options, progress: Progress = None) -> Step | None:
    def score(step: Step) -> float | None:
        if progress:
            progress()
        return read_metrics(store, step).get(policy.best_by or "")

    steps = committed(store, options, progress)
    ranked = policy.ranked(dict(zip(steps, each(store, score, list(steps.values()), options))))
    return steps[ranked[0]] if ranked else None


def find(store: Store, number: int) -> Step | None:
    """A step, even one that is lost or set aside. Only Orbax's other names need the directory's listing."""
    return look(store, number).step or step_in(store, listing(store), number)


def require(store: Store, number: int, options: Options) -> Step:
    if (step := find(store, number)) is None:
        raise not_found(store, number, options)
    return step


def look(store: Store, number: int, name: str | None = None, *, marked: bool = False) -> Folder:
    """One folder, by default the plainly named one. With `marked`, as it would be with the mark."""
    name = name or str(number)
    names = store.list(name, 1) or ()
    other = None if layout.MANIFEST in names else other_format(store, number, name, names)
    plain = name == str(number)
    # Only Orbax's steps have prefixes, and "export_400" is the user's own. So is "0400", but it is a step.
    if not plain and not (name.isdecimal() and layout.MANIFEST in names):
        return Folder(number, name, other if other and other.format == "orbax" else None)

    attempts, ours, alive = attempts_in(names), plain and not store.is_link(name), None
    remains = max(attempts, default=None)
    marked = marked or any(mark in names for mark in MARKS)
    if layout.MANIFEST in names:
        alive = attempts[0] if len(attempts) == 1 else winner(store.child(name))
        step: Step | None = Step(number, name, "jaxckpt", alive, ours)
        if alive is None:  # any attempt could be the one that a good copy of the manifest names
            return Folder(number, name, Step(number, name, "jaxckpt", None, ours, False, remains))
    elif attempts and not marked:
        return Folder(number, name, Step(number, name, "jaxckpt", None, ours, True, remains))
    else:
        step = other
    files: dict[str, list[str]] = {attempt: [] for attempt in attempts}
    for file in names:
        if attempt := layout.attempt_of_metrics(file):
            files.setdefault(attempt, []).append(file)
    scored = alive is None or bool(files.pop(alive, None))
    return Folder(number, name, step, Leftovers(files, marked) if ours else Leftovers(), scored)


def read_metrics(store: Store, step: Step) -> dict[str, float]:
    """The metrics of a step of the run at `store`: empty if it has none."""
    if step.format == "jaxckpt" and step.attempt is None:
        raise CorruptCheckpointError(
            f"The manifest in {store.where(step.name)} is missing or damaged, so the metrics "
            f"of step {step.number} are not known.",
            remedy="Copy the step again from its origin, or delete it.",
            file=store.where(f"{step.name}/{layout.MANIFEST}"),
        )
    return metrics.read_metrics(store.child(step.name), step.owner)


def current_metrics(store: Store, number: int, options: Options) -> tuple[Step, dict[str, float]]:
    step = require(store, number, options)
    # No file may also mean that the step was overwritten or deleted just now.
    while not (found := read_metrics(store, step)) and (again := require(store, number, options)) != step:
        step = again
    return step, found


def not_found(store: Store, wanted: int | str, options: Options) -> CheckpointNotFoundError:
    steps = [
        str(number) for number, step in all_steps(store, options).items() if not (step.lost or step.aside)
    ]
    shown = ", ".join(steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-6:]])
    what = f"step {wanted}" if isinstance(wanted, int) else f"{wanted} step"
    cause = " None has the metric that best_by names." if wanted == "best" and steps else ""
    return CheckpointNotFoundError(
        f"There is no {what} in {store.url}. "
        + (f"Its steps are {shown}.{cause}" if steps else "It has no steps; check the path."),
        file=store.url,
    )


def lost_error(store: Store, step: Step) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{store.where(step.name)} has lost its manifest: it holds data, and no sign of a save or "
        "deletion that was cut short.",
        remedy="If it is a copy, copy all of it again. Otherwise delete the step.",
        file=store.where(f"{step.name}/{layout.MANIFEST}"),
    )


def _refuse_lost(store: Store, number: int) -> None:
    # A listing is not atomic, so it can catch a first save between two of its files.
    if (step := find(store, number)) is not None and step.lost:
        raise lost_error(store, step)


def other_format(store: Store, number: int, name: str, names: Sequence[str]) -> Step | None:
    if not folder_format(names) and sum(entry.endswith("/") for entry in names) > len(attempts_in(names)):
        names = store.list(name, 2) or ()  # old Orbax steps show only in their items
    # On a bucket Orbax writes in place, and marks the end in these two ways.
    if ORBAX_STEP in names and ORBAX_SUCCESS not in names:
        notes = metrics.parse_json(store.read(f"{name}/{ORBAX_STEP}", 0, metrics.LARGEST_JSON))
        if isinstance(notes, dict) and notes.get("commit_timestamp_nsecs", 0) is None:
            return None
    if found := folder_format(names):
        return Step(number, name, found)
    if any("ocdbt.process_" in entry for entry in names):
        return Step(number, name, "orbax", lost=True)
    return None


def _refuse_other_places(store: Store, names: Mapping[str, object] | None) -> None:
    """Raise for whatever would otherwise look like a run with no steps."""
    at = store.url
    if names is None:
        raise StorageError(
            f"{at} cannot be listed, so its steps are not known.",
            remedy="Load a step by its number.",
            file=store.url,
        )
    if {layout.MANIFEST, ORBAX_STEP, ORBAX_TREE}.intersection(names):
        raise CheckpointError(
            f"{at} is one checkpoint, not a run.",
            remedy="Pass the folder above it, or use jaxckpt.load.",
            file=store.url,
        )
    if not names and os.path.isabs(path := store.url):
        while not os.path.lexists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        if not os.path.isdir(path):
            what = "a file" if os.path.exists(path) else "a link to nothing"
            raise StorageError(
                f"{at} cannot hold steps: {path} is {what}.", remedy="Check the path.", file=path
            )
