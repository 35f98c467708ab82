"""Writes a step into the run's directory, for a save or an upload: make way, commit, and follow up."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping

from jaxckpt.errors import CheckpointError, CheckpointExistsError
from jaxckpt.format import layout
from jaxckpt.manager import changes, directory, record
from jaxckpt.manager.directory import Step
from jaxckpt.manager.retention import Retention
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.runtime.background import Serial
from jaxckpt.saving import pending
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.save import SaveStats
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

OnCommit = Callable[[int, SaveStats], object]

_log = logging.getLogger("jaxckpt")
SMALL_FILES = 2**20  # bytes that a save needs besides its arrays'


class StepWriter:
    def __init__(self, retention: Retention, on_commit: OnCommit | None, options: Options) -> None:
        self.store, self.retention, self.on_commit, self._options = (
            retention.store,
            retention,
            on_commit,
            options,
        )
        self.hooks = Serial(pending.THREAD)
        self._hook_failures: collections.deque[BaseException] = collections.deque()

    @contextlib.contextmanager
    def attempt(
        self,
        number: int,
        group: ProcessGroup,
        operation: Operation,
        overwrite: bool,
        metrics: Mapping[str, float],
        origin: str | None = None,
    ) -> Iterator[Attempt]:
        """The transaction for a step. Once the block has committed it, `committed` must follow."""
        retention, folder = self.retention, self.store.child(str(number))
        make_room = functools.partial(retention.make_room, operation.advance)
        operation.emit("begin")
        if group.index:
            with Attempt(folder, group, operation, self._options) as attempt:
                yield attempt
            return
        retention.sweep(operation.advance)
        free = self.store.free_space()
        if free is not None and free < operation.total * group.count + SMALL_FILES:
            make_room()
        with retention.saving(number, operation.advance) as step:
            if step:
                self._check_replaceable(step, overwrite, origin)
            attempt = Attempt(
                folder, group, operation, self._options, overwrite=bool(step) or overwrite, metrics=metrics,
                origin=origin,
            )  # fmt: skip
            with changes.marked(attempt, make_room):
                yield attempt

    def committed(self, number: int, attempt: Attempt, stats: SaveStats) -> None:
        """On every process. Process 0 goes on to `on_commit` and retention, in the background."""
        if hooked := attempt.manifest and self.on_commit:
            self.retention.held.append(number)
        self.retention.committed(number, attempt.manifest)
        if hooked:
            self.hooks.submit(functools.partial(self._call, hooked, number, stats))

    def raise_hook_failure(self) -> None:
        """Raise the earliest exception of `on_commit` that has not been raised. Later ones were logged."""
        if self._hook_failures and not self.hooks.inside:
            failures, self._hook_failures = self._hook_failures, collections.deque()
            raise failures[0]

    def _check_replaceable(self, step: Step, overwrite: bool, origin: str | None) -> None:
        # A copy is there if another job uploaded the step, or an earlier try whose reply was lost.
        copy = origin is not None and step.origin == layout.origin(origin)
        if not (step.replaceable and (overwrite or copy or step.is_aside(record.read(self.store)))):
            raise exists_error(self.store, step, by_another=True)
        commit.refuse_too_new(self.store.child(step.name))

    def _call(self, on_commit: OnCommit, number: int, stats: SaveStats) -> None:
        try:
            on_commit(number, stats)
        except BaseException as error:
            _log.warning("on_commit failed for step %d, which is saved. %r", number, error)
            error.add_note(f"This is from on_commit for step {number}, which is saved.")
            self._hook_failures.append(error)
        self.retention.held.remove(number)
        self.retention.request()


def check_new(store: Store, number: int, overwrite: bool, waiting: Collection[int]) -> int:
    """Raise unless the step may be saved, and return the latest. Those `waiting` have yet to be uploaded."""
    listing = directory.listing(store)
    step = directory.step_in(store, listing, number)
    newest = next(directory.newest_first(store, listing), None)
    latest = max([newest.number if newest else -1, *waiting])
    if step and not (step.replaceable and (overwrite or step.aside)):
        raise exists_error(store, step)
    if number in waiting and not overwrite:
        raise exists_error(store, Step(number, str(number), "jaxckpt"))
    if number < latest and number not in waiting and (step is None or step.aside):
        raise CheckpointExistsError(
            f"Step {number} is below the latest step in {store.url}, which is {latest}, so `resume` would "
            "never return it.",
            remedy="Go on from the step that `resume` returns. To go back, first call manager.rewind(step) "
            "with the step to go on from. To start again, use a new directory.",
            file=store.url,
        )
    return latest


@contextlib.contextmanager
def naming(number: int) -> Iterator[None]:
    """A save's error is raised by a later call, which may be about another step."""
    try:
        yield
    except CheckpointError as error:
        if not error.problem.startswith(heading := f"The save of step {number} failed."):
            error.problem = f"{heading} {error.problem}"
            error.args = ("\n".join(filter(None, [error.problem, error.remedy])),)
        raise
    except BaseException as error:
        error.add_note(f"This is from the save of step {number}.")
        raise


def exists_error(store: Store, step: Step, *, by_another: bool = False) -> CheckpointExistsError:
    state = ", though it has lost its manifest" if step.lost else ""
    cause = " Another writer is using the directory, and got there first." if by_another else ""
    remedy = (
        "Go on from the step after the one that was resumed. To go back to an earlier step, first call "
        "manager.rewind(step). To replace only this one, pass overwrite=True."
        if step.replaceable
        else f"jaxckpt overwrites only what it wrote. Save another step, or first move these {step.format} "
        "files away with another tool."
    )
    where = store.where(step.name)
    return CheckpointExistsError(
        f"Step {step.number} already exists at {where}{state}.{cause}", remedy=remedy, file=where
    )
