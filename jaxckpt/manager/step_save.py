"""What a manager does around the save of one step, as a listener to its events."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass

from jaxckpt.errors import CheckpointError, CheckpointExistsError, StorageError
from jaxckpt.manager import changes, directory
from jaxckpt.manager.directory import Step
from jaxckpt.manager.retention import Retention
from jaxckpt.reporting.events import Event, Operation
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE

_log = logging.getLogger("jaxckpt")
_SMALL_FILES = 2**20  # bytes that a save needs besides its arrays'


@dataclass
class StepSave:
    retention: Retention
    number: int
    overwrite: bool
    may_exist: bool  # under any name, as far as the manager knew
    process: tuple[int, int]
    _touched: bool = False
    _marked: bool = False
    _replaces: Step | None = None
    _attempt: str | None = None

    def __call__(self, event: Event) -> None:
        if event.name == "claim":
            self._before(event.operation)
        elif event.name == "claimed":
            self._attempt = event.detail
            # Until the attempt was there, another writer's sweep could take the mark for a leftover.
            folder = self.retention.store.child(str(self.number))
            if self._marked and not folder.exists(directory.UNFINISHED):
                changes.mark(folder)
        elif event.name == "ended" and event.detail is None:
            self.retention.committed(self.number, self._attempt)
        elif event.name == "ended":
            self._failed(event.detail)
        elif event.name == "finished":
            self.retention.retain()
            if event.detail is not None and self._attempt:
                self.retention.hook.run(self.number, event.detail, self.retention.retain_again)

    def _before(self, operation: Operation) -> None:
        retention, store, number = self.retention, self.retention.store, self.number
        folder = store.child(str(number))
        retention.sweep(operation.advance, number)
        free = store.free_space()
        if free is not None and free < operation.total * self.process[1] + _SMALL_FILES:
            retention.make_room(operation.advance)
        step = directory.look(store, number).step
        if step is not None and not self.overwrite:
            raise exists_error(store, step, by_another=True)
        retention.beginning(number)
        self._touched, self._replaces = True, step
        self._marked = step is None or step.format != "jaxckpt"
        if not self._marked:
            commit.refuse_too_new(folder)
        else:
            try:
                changes.mark(folder)
            except StorageError as error:  # a quota or a bucket says nothing until it is full
                if error.errno not in NO_SPACE or not retention.make_room(operation.advance):
                    raise
                changes.mark(folder)
        old = step or (directory.find(store, number) if self.may_exist else None)
        if old is not None and not _is_replaceable(old):
            _log.warning(
                "Overwriting step %d only hides the %s checkpoint at %s. Its files stay, and it is step %d "
                "again if the new one is deleted. To be rid of it, remove its files with another tool.",
                number, old.format, store.where(old.name), number,
            )  # fmt: skip

    def _failed(self, error: BaseException) -> None:
        name_step(error, self.number)
        if not self._touched:
            return
        if getattr(error, "errno", None) in NO_SPACE:
            self.retention.out_of_space()
        with contextlib.suppress(Exception):  # the next sweep gets it
            found = directory.look(self.retention.store, self.number)
            if found.step == self._replaces:
                self.retention.unsettled.discard(self.number)
            # An attempt that stayed may yet commit, and other processes may still be writing.
            if not found.leftovers.attempts and self.process[1] == 1:
                changes.tidy(self.retention.store, found)


def name_step(error: BaseException, number: int) -> None:
    """A save's error is raised by a later call, which may be about another step."""
    if not isinstance(error, CheckpointError):
        error.add_note(f"This is from the save of step {number}.")
    elif not error.problem.startswith(heading := f"The save of step {number} failed."):
        error.problem = f"{heading} {error.problem}"
        error.args = ("\n".join(filter(None, [error.problem, error.remedy])),)


def exists_error(store: Store, step: Step, *, by_another: bool = False) -> CheckpointExistsError:
    state = ", though it has lost its manifest" if step.lost else ""
    cause = " Another writer is using the directory, and got there first." if by_another else ""
    effect = "replace it" if _is_replaceable(step) else f"hide it (its {step.format} files would stay)"
    return CheckpointExistsError(
        f"Step {step.number} already exists at {store.where(step.name)}{state}.{cause}",
        remedy=f"Go on from the step after the one that was resumed, or pass overwrite=True to {effect}.",
        file=store.where(step.name),
    )


def _is_replaceable(step: Step) -> bool:
    """Whether a save of the same number takes its place. Any other stays, and is only hidden."""
    return step.format == "jaxckpt" and step.name == str(step.number)
