"""The steps that wait in the local folders, and the loop that uploads them one at a time.

Every process has the same steps and runs the same loop. Process 0 makes each decision, and the others apply
it: after a save, which steps to skip; after an upload, whether to try again; and which step is next.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from jaxckpt.errors import CheckpointError, CoordinationError, CorruptCheckpointError, StorageError
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import LocalStep
from jaxckpt.manager.steps import StepWriter, naming
from jaxckpt.options import Options
from jaxckpt.processes.group import join
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import printable
from jaxckpt.runtime.background import Serial, Task
from jaxckpt.saving import copies, pending
from jaxckpt.saving.save import stats_of
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE

T = TypeVar("T")

_log = logging.getLogger("jaxckpt")
_MOST_WAITING = 2  # steps that cannot be skipped, besides those of `keep_best`
_LONGEST_PAUSE = 30.0
_LASTING = {errno.EACCES, errno.EPERM, errno.EROFS, *NO_SPACE}

# What becomes of a step after an upload. "stop" leaves it waiting, until the loop is started again.
# "skip" is for a step whose local files failed, when a newer one makes it unnecessary. "drop" is an error.
Result = Literal["done", "retry", "stop", "skip", "drop"]


class Admission(NamedTuple):
    """Process 0's decision once every process has written a step, or failed to."""

    whole: bool
    skipped: Sequence[str]  # attempts
    awaited: str | None  # the next save waits until this one has gone
    start: bool  # the loop is not running
    failures: int  # so far. Each process raises them at the same call


class _Place(NamedTuple):
    """A waiting step, as process 0 knows it."""

    step: LocalStep
    nonfinite: int = 0
    kept: bool = True  # it may not be skipped


class Uploads:
    def __init__(self, writer: StepWriter, run: Store, channel: str, options: Options) -> None:
        self.run, self._writer, self._channel, self._options = run, writer, channel, options
        self._loops = Serial(pending.THREAD)
        self._lock, self._removing = threading.RLock(), threading.RLock()
        self._stored: dict[str, LocalStep] = {}  # by attempt: all that have files here
        self._waiting: set[str] = set()
        self._newest: str | None = None  # the last that every process wrote, which stays for `resume`
        self._saving: str | None = None  # written here, but perhaps not everywhere
        self._awaited: str | None = None
        self._failures: list[BaseException] = []
        self._announced = self._raised = 0
        # On process 0:
        self._queue: dict[str, _Place] = {}
        self._begun: str | None = None
        self._running = False

    @property
    def busy(self) -> bool:
        return bool(self._loops.pending)

    @property
    def numbers(self) -> list[int]:
        """The steps that have yet to be uploaded."""
        with self._lock:
            return [self._stored[attempt].number for attempt in self._waiting]

    def upload(self, step: LocalStep) -> None:
        """One try, with the other processes."""
        stored, folder = step.stored(self.run), self._writer.store.child(str(step.number))
        operation = Operation("upload", folder.url)
        operation.step, operation.background = step.number, True
        operation.total = sum([each.nbytes for each in stored])
        with (
            naming(step.number),
            operation,
            contextlib.closing(pending.Progress(operation)) as progress,
            join(self._options, self._channel) as group,
        ):
            group.moved, operation.checks = progress.moved, [group.check]
            with self._writer.attempt(
                step.number, group, operation, step.overwrite, step.metrics, origin=step.attempt
            ) as attempt:
                for each in stored:
                    copies.copy_files(each, attempt.output)
                attempt.commit(step.reports(), step.manifest)
        self._writer.committed(step.number, attempt, stats_of(folder, operation, step.began, step.blocked))

    def adopt(self, waiting: Sequence[LocalStep], newest: LocalStep | None) -> None:
        """On every process, while the loop is not running: take over what an earlier job left."""
        with self._lock:
            self._stored = {step.attempt: step for step in [*waiting, newest] if step}
            self._queue = {step.attempt: _Place(step) for step in waiting}
            self._waiting, self._awaited = set(self._queue), None
            self._newest = newest.attempt if newest else None
        if waiting:
            self._loops.submit(self._loop)

    def offer(self, step: LocalStep) -> None:
        """Before process 0 hears of this process's portions, after which it may choose to upload them."""
        with self._lock:
            self._stored[step.attempt], self._saving = step, step.attempt
            self._waiting.add(step.attempt)

    def decide(self, step: LocalStep, nonfinite: int | None) -> Admission:
        """On process 0. `nonfinite` counts such arrays in the step, or is None if the step is not whole."""
        new = {} if nonfinite is None else {step.attempt: _Place(step, nonfinite)}
        steps = [place.step for place in [*self._queue.copy().values(), *new.values()]]
        wanted = self._writer.retention.would_keep([(s.number, s.attempt, s.metrics) for s in steps])
        with self._lock:
            queue = self._queue | new
            counted = [attempt for attempt, place in queue.items() if not place.step.found]
            good = min(reversed(counted), key=lambda attempt: queue[attempt].nonfinite, default=None)
            for attempt, place in queue.items():
                # If a skipped step replaces one in the directory, the old one would stay in its place. One
                # that an earlier job left may be the last good step.
                kept = place.step.number in wanted or place.step.overwrite or place.step.found
                queue[attempt] = place._replace(kept=kept or (attempt == good != step.attempt))
            skipped = [
                attempt
                for attempt, place in queue.items()
                if new and not place.kept and attempt != self._begun and place.step.number < step.number
            ]
            self._queue = queue = {
                attempt: place for attempt, place in queue.items() if attempt not in skipped
            }
            unskippable = sum([place.kept or attempt != step.attempt for attempt, place in queue.items()])
            full = unskippable > _MOST_WAITING + (self._writer.retention.policy.keep_best or 0)
            start = bool(queue) and not self._running
            self._running |= start
            return Admission(
                bool(new), skipped, next(iter(queue)) if full else None, start, len(self._failures)
            )

    def admit(self, step: LocalStep, decision: Admission) -> None:
        """On every process."""
        with self._lock:
            self._awaited, self._announced, self._saving = decision.awaited, decision.failures, None
            self._newest = step.attempt if decision.whole else self._newest
        self._leave(decision.skipped if decision.whole else [step.attempt])
        if decision.start:
            self._loops.submit(self._loop)

    def withdraw(self, step: LocalStep) -> None:
        """The save failed."""
        self._saving = None
        self._leave([step.attempt])

    def overtaken(self) -> None:
        """A newer step went straight to the directory, so the last local one only takes space."""
        self._newest = None
        self._leave([])

    def make_room(self) -> None:
        """Before a save, on every process: raise a failure that all know of, and wait for room."""
        self._loops.wait(until=lambda: len(self._failures) >= self._announced)
        self.raise_failure(self._announced)
        while self._awaited in self._waiting:
            self._loops.wait(until=lambda: self._awaited not in self._waiting)
            if self._awaited in self._waiting:
                self.raise_failure()
                self._loops.submit(self._loop)

    def wait(self, number: int | None = None) -> None:
        """Until this step, or all, have been uploaded or have failed."""
        self._loops.wait(until=lambda: number is not None and number not in self.numbers)

    def finish(self, *, restart: bool) -> None:
        """Wait for all uploads, and raise unless they arrived.

        With `restart`, which needs every process, those that stopped at a failure are first tried again.
        """
        if restart and self._waiting and not self.busy and len(self._failures) <= self._raised:
            self._loops.submit(self._loop)
        self.wait()
        self.raise_failure()
        if self._waiting and self._failures:
            raise self._failures[-1]

    def raise_failure(self, most: int | None = None) -> None:
        """Raise the last of the first `most` failures, unless it has been raised. The rest were logged."""
        with self._lock:
            if (known := len(self._failures[:most])) > self._raised:
                self._raised = known
                raise self._failures[known - 1]

    def _loop(self) -> None:
        try:
            while (attempt := self._agree(None, self._choose)) and self._deliver(self._stored[attempt]):
                pass
        except BaseException as error:  # the processes have lost touch
            _log.warning("Uploads to %s have stopped. %s", self._writer.store.url, error)
            self._running = False
            self._failures.append(error)

    def _choose(self, _: object) -> str | None:
        with self._lock:
            self._begun = next(iter(self._queue), None)
            self._running = self._begun is not None
            return self._begun

    def _deliver(self, step: LocalStep) -> bool:
        """Upload a step until that succeeds or is given up. False if the loop is to stop."""
        deadline = None
        for tries in itertools.count(1):
            (task := Task(lambda: self.upload(step))).run()
            if error := task.error:
                problem = error.problem if isinstance(error, CheckpointError) else repr(error)
                _log.warning(
                    "The upload of step %d to %s failed. %s", step.number, self._writer.store.url, problem
                )
            deadline = deadline or time.monotonic() + self._options.timeout
            late = time.monotonic() >= deadline
            result = self._agree(self._result(error), functools.partial(self._judge, step, late))
            if result != "retry":
                break
            _log.warning("The upload of step %d will be tried again.", step.number)
            time.sleep(min(2.0 ** min(tries, 10) / 4, _LONGEST_PAUSE, self._options.timeout / 10))
        error = error or CoordinationError(f"The upload of step {step.number} failed on another process.")
        if result == "stop":
            error.add_note(f"The step is still in {printable(self.run.url)}, where `resume` finds it.")
            self._failures.append(error)
            return False
        if result == "drop" and not step.found:
            self._failures.append(self._explained(error))
        self._leave([step.attempt])
        return True

    def _is_local(self, error: BaseException) -> bool:
        return isinstance(error, CheckpointError) and (error.file or "").startswith(self.run.url + os.sep)

    def _explained(self, error: BaseException) -> BaseException:
        if not isinstance(error, CorruptCheckpointError) or not self._is_local(error):
            return error
        remedy = "This step cannot be uploaded. Check the disk, and keep other programs out of `local`."
        return CorruptCheckpointError(error.problem, remedy=remedy, leaf=error.leaf, file=error.file)

    def _result(self, error: BaseException | None) -> Result | None:
        """What this process's own error calls for. None if it only heard of another's."""
        if error is None:
            return "done"
        if self._is_local(error) and not folders.is_shortage(error):
            return "skip"
        if isinstance(error, StorageError):
            return "stop" if error.errno in _LASTING else "retry"
        return None if type(error) is CoordinationError else "drop"

    def _judge(self, step: LocalStep, late: bool, results: Sequence[Result | None]) -> Result:
        with self._lock:
            result: Result = "stop" if late or "stop" in results else "retry"
            if results[0] == "done":
                result = "done"
            elif "skip" in results:
                replaced = any(place.step.number > step.number for place in self._queue.values())
                result = "skip" if replaced and not self._queue[step.attempt].kept else "drop"
            elif "drop" in results:
                result = "drop"
            if result == "stop":
                self._running = False
            elif result != "retry":
                del self._queue[step.attempt]
            return result

    def _agree(self, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
        with join(self._options, self._channel) as group:
            return group.agree(value, decide)

    def _leave(self, attempts: Sequence[str]) -> None:
        """These wait no longer. The files go of every step that is no longer needed."""
        with self._removing:  # so that a save does not end while another thread is still making room
            with self._lock:
                needed = self._waiting.difference(attempts) | {self._newest, self._saving}
                unused = [step for attempt, step in self._stored.items() if attempt not in needed]
            folders.remove(self.run, [folder for step in unused for folder in step.folders])
            with self._lock:
                self._waiting.difference_update(attempts)
                for step in unused:
                    del self._stored[step.attempt]
