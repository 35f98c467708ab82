"""Changes a run in which other writers may be at work: a step's mark, its metrics, its removal, a rewind."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from jaxckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    SlimError,
    StorageError,
)
from jaxckpt.format import layout
from jaxckpt.format.layout import UNFINISHED
from jaxckpt.format.manifest import Manifest
from jaxckpt.manager import directory, record
from jaxckpt.manager.directory import MARKS, Folder, Progress, Step
from jaxckpt.manager.record import Aside, Record, Rewind
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.saving import copies, pending
from jaxckpt.saving.attempt import Attempt
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE
from jaxckpt.storage.metrics import add_metrics

T = TypeVar("T")

_log = logging.getLogger("jaxckpt")
_SAVING = b"A save of this step is running, or was cut short.\n"
_DELETING = b"deleting\n"
_REMEMBERED = 32  # deletions by hand


@contextlib.contextmanager
def marked(attempt: Attempt, make_room: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """On process 0: enter an attempt at a step, under a mark unless the step is there already."""
    folder = attempt.store
    new = not folder.exists(layout.MANIFEST)
    try:
        with pending.writing(folder.url):
            try:
                if new:
                    mark(folder)
            except StorageError as error:  # a quota or a bucket says nothing until it is full
                if error.errno not in NO_SPACE or not make_room():
                    raise
                mark(folder)
            with attempt:
                # Until the attempt was there, another writer's sweep could take the mark for a leftover.
                if new and not folder.exists(UNFINISHED):
                    mark(folder)
                yield
    finally:
        # After a failure other processes may still be writing. A mark that stays does no harm, and is swept.
        if attempt.manifest or attempt.group.count == 1:
            with contextlib.suppress(StorageError, CorruptCheckpointError):
                if new or folder.exists(UNFINISHED):
                    unmark(folder, attempt.id if attempt.manifest else commit.winner(folder))


def mark(folder: Store, note: bytes = _SAVING) -> None:
    """Record durably that data without a manifest in this folder is unfinished, not damaged."""
    folder.put(UNFINISHED, note)
    commit.sync_folder(folder)


def unmark(folder: Store, attempt: str | None, *, own: bool = False) -> None:
    """Remove the mark of the step that `attempt` committed, or of an absent one unless it still has data.

    Another writer's deletion is cancelled first. On a bucket it cannot be, so its mark stays as a warning.
    """
    if attempt is not None:
        cancel_deletion(folder, attempt)
    names = folder.list(depth=1) or ()
    if layout.MANIFEST in names:
        if not (own or folder.renames) and folder.read(UNFINISHED) == _DELETING:
            return
    elif commit.attempts_in(names):
        return
    commit.sync_folder(folder)  # the commit or the removal must outlast the mark
    folder.delete([*(name for name in MARKS if name in names), "/"])


def cancel_deletion(folder: Store, attempt: str) -> None:
    """On a filesystem, stop another writer that is about to remove the manifest."""
    folder.delete([layout.withdrawal_folder(attempt) + "/"])


def tidy(store: Store, found: Folder, progress: Progress = None) -> bool:
    """Remove a step's leftovers, and stop whatever is saving them. False if some would not go."""
    folder, (attempts, marked) = store.child(found.name), found.leftovers
    alive = found.step and found.step.attempt
    if not any(found.leftovers) or not _is_understood(folder):
        return True
    fates = [commit.remove(folder, a, attempts[a], progress) for a in commit.unused(folder, attempts)]
    if marked:
        unmark(folder, alive)
    elif not alive:
        folder.delete(["/"])
    return "failed" not in fates and "committing" not in fates


def delete_step(
    store: Store, step: Step, manifest: Manifest | None, wanted: Callable[[], bool], progress: Progress = None
) -> bool | None:
    """Remove what jaxckpt wrote of a step. False if some files stay, and None if the step does.

    `wanted` can still cancel it. It is called after marking, so of two writers that each count on the
    step that the other is deleting, at least one sees the other's mark.
    """
    operation = Operation("delete", store.where(step.name))
    operation.step = step.number
    operation.total = sum([record.info.nbytes for record in manifest.arrays]) if manifest else 0

    def advance() -> None:
        operation.advance()
        if progress:
            progress()

    with operation:
        operation.emit("remove")
        if (whole := _delete_step(store, step, wanted, advance)) is None:
            operation.emit("dropped")
        return whole


def _delete_step(store: Store, step: Step, wanted: Callable[[], bool], progress: Progress) -> bool | None:
    folder = store.child(step.name)

    marked = False

    def ready() -> bool:
        nonlocal marked
        try:
            mark(folder, _DELETING)
            marked = True
        except StorageError as error:
            if error.errno not in NO_SPACE:  # deletion must still work on a full disk
                raise
        now = directory.look(store, step.number).step
        return now == (None if step.lost else step._replace(aside=False)) and wanted()

    if step.lost:
        ready()
    elif commit.withdraw(folder, step.attempt, ready):
        try:
            commit.sync_folder(folder)  # or a loss of power could bring back a manifest with no data
        except StorageError as error:
            if marked or error.errno not in NO_SPACE:  # with no mark, no later sweep would remove the data
                raise
        if step.attempt:
            commit.discard(folder, step.attempt, keep_folder=True, progress=progress)
    else:
        if (found := directory.look(store, step.number)).leftovers.marked:
            unmark(folder, found.step and found.step.attempt, own=True)
        return None
    return tidy(store, directory.look(store, step.number, marked=True))


def delete_by_hand(store: Store, step: Step) -> None:
    """`CheckpointManager.delete`."""
    folder = store.child(step.name)
    if not step.ours:
        own = step.format == "jaxckpt"
        what = "a symbolic link or a folder named by hand" if own else f"in the {step.format} format"
        raise CheckpointError(
            f"{folder.url} is {what}, and jaxckpt deletes only what it wrote.",
            remedy="Remove it with another tool.",
            file=folder.url,
        )
    manifest = commit.refuse_too_new(folder)
    doomed: list[Step] = []
    listed = directory.listing(store)
    undo = _record_deletion(store, step, listed) if listed.record.id else lambda: None

    def leaves_a_step() -> bool:
        """Whether another step stays, if there is one. Another writer's retention may be deleting it."""
        for other in directory.newest_first(store, directory.listing(store)):
            if other.number != step.number and not other.lost:
                if store.renames and other.ours and other.attempt:
                    cancel_deletion(store.child(other.name), other.attempt)
                found = directory.look(store, other.number, other.name)
                if found.step and (store.renames or not found.leftovers.marked):
                    return True
                doomed.append(other)
        return not doomed

    if (whole := delete_step(store, step, manifest, leaves_a_step)) is not None:
        if not whole:
            _log.warning("Step %d is deleted, but some files stay in %s.", step.number, folder.url)
        return
    if doomed or directory.look(store, step.number).step:
        undo()
        if doomed:
            effect = f"step {step.number} would be the last, and was kept"
            raise _busy(store, doomed[0], "deleting", UNFINISHED, effect)
        raise commit.other_writer(folder, "got in the way of this deletion, so the step was kept")


def _busy(store: Store, step: Step, doing: str, sign: str, effect: str) -> commit.OtherWriterError:
    return commit.OtherWriterError(
        f"Another writer is {doing} step {step.number} of {store.url}, so {effect}.",
        remedy=f"Try again. If no other job is running, first remove {store.child(step.name).where(sign)}.",
    )


def _record_deletion(store: Store, step: Step, listed: directory.Listing) -> Callable[[], object]:
    """Keep a step from coming back out of `local`, and after the latest any later step that is only there.

    The result takes that back.
    """
    rewinds = [Rewind(step.number, time.time())] * (step == next(directory.newest_first(store, listed), None))

    def change(old: Record) -> Record:
        deleted = [*old.deleted, step.origin][-_REMEMBERED:]
        return dataclasses.replace(old, deleted=deleted, rewinds=_with(old.rewinds, rewinds))

    def undo(now: Record) -> Record:
        deleted = [origin for origin in now.deleted if origin != step.origin]
        return dataclasses.replace(now, deleted=deleted, rewinds=[r for r in now.rewinds if r not in rewinds])

    record.update(store, change)
    return lambda: record.update(store, undo)


def rewind(store: Store, number: int, options: Options, progress: Progress = None) -> list[int]:
    """Make a step the latest. Returns the steps that this sets aside."""
    step = _whole_step(store, number, options)
    before, later = set_aside_after(store, number, options, progress)
    # Retention marks a step and then reads the record, so it or this sees the other.
    try:
        if step.ours:
            _stop_retention(store, step, progress)
        if _whole_step(store, number, options).origin != step.origin:
            raise commit.other_writer(store, f"replaced step {number} just now")
    except (CheckpointNotFoundError, CorruptCheckpointError, commit.OtherWriterError):
        record.update(store, lambda now: dataclasses.replace(now, aside=before.aside, rewinds=before.rewinds))
        raise
    return later


def _stop_retention(store: Store, step: Step, progress: Progress) -> None:
    """Stop a deletion or slimming of the step. On a bucket its last request may have left, so this raises."""
    folder, found = store.child(step.name), directory.look(store, step.number)
    effect = "the run cannot go back to it"
    if found.leftovers.marked and not store.renames and folder.read(UNFINISHED) == _DELETING:
        raise _busy(store, step, "deleting", UNFINISHED, effect)
    tidy(store, found, progress)
    for attempt in found.leftovers.attempts:
        if layout.same_origin(step.attempt, attempt) and commit.may_commit(folder, attempt):
            raise _busy(store, step, "slimming", layout.staged_manifest(attempt), effect)


def set_aside_after(
    store: Store, number: int, options: Options, progress: Progress = None
) -> tuple[Record, list[int]]:
    """Change the record for a rewind. Returns the record as it was, and the steps that are set aside."""
    listed = directory.listing(store, progress)
    before, step = listed.record, directory.step_in(store, listed, number)  # which may be only in `local`
    back = before.line_of(number, step.origin) if step else []
    # The run forked at the last step that stays. All that has followed it since is set aside.
    fork = back[-1][2:] if back else (number, step.origin if step else None)
    later = [
        step for step in directory.all_steps(store, options, fork[0], progress).values() if not step.aside
    ]
    keys = [(step.number, step.origin) for step in later]
    aside = [Aside(*key, *previous) for key, previous in zip(keys, [fork, *keys])]
    rewinds = [Rewind(fork[0], time.time())]

    def change(old: Record) -> Record:
        staying = [entry for entry in old.aside if entry not in back]
        return dataclasses.replace(old, aside=_with(staying, aside), rewinds=_with(old.rewinds, rewinds))

    if later or before != Record():
        record.update(store, change)
    return before, [step.number for step in later]


def _with(old: Sequence[T], new: Collection[T]) -> list[T]:
    return list(dict.fromkeys([*old, *new]))


def _whole_step(store: Store, number: int, options: Options) -> Step:
    step = directory.require(store, number, options)
    if step.lost:
        raise directory.lost_error(store, step)
    manifest = commit.current(store.child(step.name)) if step.format == "jaxckpt" else None
    if manifest and manifest.slim:
        raise slim_error(store.child(step.name))
    if step.format == "jaxckpt" and not (manifest and copies.is_complete(store.child(step.name), manifest)):
        if directory.find(store, number) != step:  # it was deleted or slimmed meanwhile
            return _whole_step(store, number, options)
        raise CorruptCheckpointError(
            f"Step {number} in {store.url} has files that are missing or cut short.",
            remedy="Take another step. `jaxckpt verify` lists the damage.",
            file=store.where(step.name),
        )
    return step


def slim_error(folder: Store) -> SlimError:
    return SlimError(
        f"{folder.url} is a slim step, so training cannot go on from it.",
        remedy="Take a whole step; `jaxckpt ls` marks the slim ones. To start a new run from this "
        "one's leaves, load it with partial=True.",
        file=folder.url,
    )


def update_metrics(store: Store, number: int, new: Mapping[str, float], options: Options) -> None:
    step, _ = directory.current_metrics(store, number, options)
    if step.format == "flax":
        raise ValueError(f"Step {number} is a single Flax file, which has no place for metrics.")
    folder = store.child(step.name)
    while True:
        add_metrics(folder, step.owner, new)
        if (now := directory.look(store, number, step.name).step) == step:
            return
        if now is None or now.lost or now.origin != step.origin:
            folder.delete([layout.metrics_file(step.owner), "/"])
            raise CheckpointNotFoundError(
                f"Step {number} in {store.url} was deleted or overwritten just now.", file=folder.url
            )
        step = now  # it was slimmed or repaired, and the old file goes with the next sweep


def _is_understood(folder: Store) -> bool:
    with contextlib.suppress(CorruptCheckpointError):
        commit.current(folder)
        return True
    return False
