"""Changes a step's folder, in which other writers may be at work: its mark, its metrics, its removal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout
from jaxckpt.format.manifest import Manifest
from jaxckpt.manager import directory
from jaxckpt.manager.directory import UNFINISHED, UNFINISHED_STAGED, Folder, Progress, Step
from jaxckpt.manager.local.run_file import RUN_FILE, record_deletion
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE
from jaxckpt.storage.metrics import write_metrics

_SAVING = b"A save of this step is running, or was cut short.\n"
_DELETING = b"deleting\n"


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
    elif directory.attempts_in(names):
        return
    commit.sync_folder(folder)  # the commit or the removal must outlast the mark
    folder.delete([*(name for name in (UNFINISHED_STAGED, UNFINISHED) if name in names), "/"])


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
        return directory.look(store, step.number).step == (None if step.lost else step) and wanted()

    if step.lost:
        ready()
    elif folder.withdraw(layout.MANIFEST, staging=layout.withdrawn_manifest(step.attempt), ready=ready):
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


def delete_by_hand(store: Store, step: Step) -> bool:
    """`CheckpointManager.delete`. False if some files stay."""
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
    if store.exists(RUN_FILE):
        latest = next(directory.newest_first(store, directory.entries(store)), None)
        record_deletion(store, step.attempt, rollback=step == latest)

    def leaves_a_step() -> bool:
        """Whether another step stays, if there is one. Another writer's retention may be deleting it."""
        for other in directory.newest_first(store, directory.entries(store)):
            if other.number != step.number and not other.lost:
                if store.renames and other.ours and other.attempt:
                    cancel_deletion(store.child(other.name), other.attempt)
                found = directory.look(store, other.number, other.name)
                if found.step and (store.renames or not found.leftovers.marked):
                    return True
                doomed.append(other)
        return not doomed

    if (whole := delete_step(store, step, manifest, leaves_a_step)) is not None:
        return whole
    if doomed:
        sign = store.where(f"{doomed[0].name}/{UNFINISHED}")
        raise commit.OtherWriterError(
            f"Another writer is deleting step {doomed[0].number} of {store.url}, so step "
            f"{step.number} would be the last, and was kept.",
            remedy=f"Try again. If no other job is running, first remove {sign}.",
        )
    if directory.look(store, step.number).step:
        raise commit.other_writer(folder, "got in the way of this deletion, so the step was kept")
    return True


def update_metrics(store: Store, number: int, new: Mapping[str, float], options: Options) -> None:
    step, old = directory.current_metrics(store, number, options)
    if step.format == "flax":
        raise ValueError(f"Step {number} is a single Flax file, which has no place for metrics.")
    folder = store.child(step.name)
    try:
        write_metrics(folder, step.owner, {**old, **new})
    finally:
        if directory.look(store, number, step.name).step != step:
            folder.delete([layout.metrics_file(step.owner), "/"])
            raise CheckpointNotFoundError(
                f"Step {number} in {store.url} was deleted or overwritten just now.",
                file=folder.url,
            )


def _is_understood(folder: Store) -> bool:
    with contextlib.suppress(CorruptCheckpointError):
        commit.current(folder)
        return True
    return False
