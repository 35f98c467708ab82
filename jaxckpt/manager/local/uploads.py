"""The queue of local steps, and the loop that uploads them one at a time.

Every process keeps the same queue and runs the same loop. Process 0 makes each decision, and the others apply
it: after a save, which steps to skip; after an upload, whether to try again; and which step is next.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from jaxckpt.errors import CheckpointError, CoordinationError, StorageError
from jaxckpt.format import layout
from jaxckpt.manager import directory
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.steps import LocalStep, Upload
from jaxckpt.manager.retention import Retention
from jaxckpt.manager.step_save import StepSave
from jaxckpt.options import Options
from jaxckpt.processes.group import join, process
from jaxckpt.reporting.events import Event, Operation
from jaxckpt.reporting.text import printable
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.handle import SaveStats
from jaxckpt.saving.pending import in_background
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE
from jaxckpt.storage.metrics import with_metrics

_log = logging.getLogger("jaxckpt")
_MOST_WAITING = 2  # steps that cannot be skipped, besides those of `keep_best`
_LONGEST_PAUSE = 30.0
_LASTING = {errno.EACCES, errno.EPERM, errno.EROFS, *NO_SPACE}

# What becomes of a step after an upload. "stop" leaves it in the queue, until a later save starts the loop.
# "skip" is for a step whose local files failed, when a newer one makes it unnecessary. "drop" is an error.
Result = Literal["done", "retry", "stop", "skip", "drop"]


class Admission(NamedTuple):
    """Process 0's decision once every process has written a step, or failed to."""

    whole: bool
    skipped: Sequence[str]  # attempts
    awaited: str | None  # the next save waits until this one has left the queue
    start: bool  # the loop is not running
    failures: int  # so far. Each process raises them at the same call


class Uploads:
    def __init__(self, retention: Retention, run: Store, channel: str, options: Options) -> None:
        self.run, self._retention, self._channel, self._options = run, retention, channel, options
        self._changed = threading.Condition()
        self._steps: dict[str, LocalStep] = {}  # all that have files here, by attempt
        self._queue: list[LocalStep] = []
        self._newest: LocalStep | None = None  # the last that every process finished
        self._awaited: str | None = None
        self._running = False  # as process 0 sees it
        self._loops = 0  # started on this process, and not ended
        self._one_loop = threading.Lock()
        self._removing = threading.Lock()
        self._failures: list[BaseException] = []
        self._announced = self._raised = 0

    def offer(self, step: LocalStep) -> None:
        """Before process 0 hears of this process's portion, after which it may choose to upload it."""
        with self._changed:
            self._steps[step.attempt] = step
            self._queue.append(step)

    def withdraw(self, step: LocalStep) -> None:
        """The save failed."""
        with self._changed:
            self._leave([step.attempt])
        self._remove_unused()

    def decide(self, step: LocalStep, whole: bool) -> Admission:
        """On process 0."""
        with self._changed:
            queue = list(self._queue)
        kept = self._retention.would_keep([(s.number, s.attempt, s.metrics) for s in queue])
        with self._changed:
            # If a skipped step replaces one in the directory, the old one would stay in its place.
            for each in self._queue:
                each.kept = each.number in kept or each.may_exist
            needed = [s for s in self._queue if s.tries or s.kept]
            skipped = [s.attempt for s in self._queue if s not in needed and s.number < step.number and whole]
            self._leave(skipped)
            step.whole, step.admitted, self._newest = whole, True, step if whole else self._newest
            waiting = len(self._queue) - (step not in needed)
            full = waiting > _MOST_WAITING + (self._retention.policy.keep_best or 0)
            start, self._running = not self._running, True
            awaited = self._queue[0].attempt if full else None
            return Admission(whole, skipped, awaited, start, len(self._failures))

    def admit(self, step: LocalStep, decision: Admission) -> None:
        """On every process. For a step that is not whole, it returns once the step is in the directory."""
        with self._changed:
            self._leave(decision.skipped)
            step.whole, step.admitted = decision.whole, True
            self._awaited, self._announced = decision.awaited, decision.failures
            if decision.whole:
                self._newest = step
            self._loops += decision.start
            self._changed.notify_all()
        if decision.start and decision.whole:
            in_background(self._loop)
        self._remove_unused()
        if decision.whole:
            return
        if decision.start:
            self._loop()
        # No other save can start the loop meanwhile, so this wait ends the same way on every process.
        self._wait_for(lambda: step not in self._queue or not self._loops)
        if not step.uploaded:
            self.withdraw(step)
            if step.error is None:  # the loop stopped at an earlier step
                self._raised = len(self._failures)
            raise step.error or self._failures[-1]

    def adopt(self, resumed: LocalStep | None, waiting: Sequence[LocalStep], *, start: bool) -> None:
        """On every process, after a resume: keep the step that it took, and upload those in `waiting`.

        Without `start` that waits for a save, so that a job which only reads leaves them to the trainer.
        """
        with self._changed:
            self._newest, self._queue, self._awaited = resumed, list(waiting), None
            self._steps = {step.attempt: step for step in [*waiting, resumed] if step}
        if waiting and start:
            self._start()

    def holds(self, attempt: str) -> bool:
        return attempt in self._steps

    def make_room(self) -> None:
        """Before a save, on every process: raise a failure that all know of, and wait for room."""
        self._wait_for(lambda: len(self._failures) >= self._announced or not self._loops)
        self.raise_failure(self._announced)

        def has_room() -> bool:
            return all(step.attempt != self._awaited for step in self._queue)

        while self._wait_for(lambda: has_room() or not self._loops) and not has_room():
            self.raise_failure()
            self._start()

    def wait(self, number: int | None = None) -> None:
        """Until this step, or all, have been uploaded or have failed."""
        self._wait_for(
            lambda: not self._loops or (number is not None and all(s.number != number for s in self._queue))
        )

    def finish(self) -> None:
        """Wait for all uploads, and raise unless they arrived.

        Alone, a process first starts them again after a failure. Several might not all be making this call.
        """
        with self._changed:
            again = self._queue and not self._loops and 0 < len(self._failures) <= self._raised
        if again and process(self._options)[1] == 1:
            self._start()
        self.wait()
        self.raise_failure()
        if self._queue and self._failures and not self._loops:
            raise self._failures[-1]

    def raise_failure(self, most: int | None = None) -> None:
        """Raise the last of the first `most` failures, unless it has been raised. The rest were logged."""
        with self._changed:
            known = len(self._failures[:most])
            if known <= self._raised:
                return
            self._raised = known
        raise self._failures[known - 1]

    def _start(self) -> None:
        with self._changed:
            self._running = True
            self._loops += 1
        in_background(self._loop)

    def _loop(self) -> None:
        step: LocalStep | None = None
        try:
            with self._one_loop, folders.uploading(self.run):
                while step := self._next(step):
                    self._upload(step)
        except BaseException as error:  # the processes have lost touch
            _log.warning("Uploads to %s have stopped. %s", self._retention.store.url, error)
            with self._changed:
                self._running = False
                self._failures.append((step and step.error) or error)
        finally:
            with self._changed:
                self._loops -= 1
                self._changed.notify_all()

    def _next(self, last: LocalStep | None) -> LocalStep | None:
        """Settle the last upload with the other processes, and agree on the next."""

        def choose(results: Sequence[Result | None]) -> tuple[Result | None, str | None]:
            result = None if last is None else self._judge(last, results)
            with self._changed:
                gone = last if result in ("done", "skip", "drop") else None
                step = next((s for s in self._queue if s.admitted and s is not gone), None)
                if step is None or result == "stop":
                    step, self._running = None, False
                else:
                    step.tries += 1  # from here on it cannot be skipped
                self._settle(last, result)
                return result, None if step is None else step.attempt

        with contextlib.closing(join(self._options, self._channel)) as group:
            result, attempt = group.agree(last and self._result(last), choose)
        with self._changed:
            step = None if attempt is None else self._steps[attempt]
            if group.index:
                self._settle(last, result)
                if step:
                    step.tries += 1
                    self._changed.wait_for(lambda: step.admitted, self._options.timeout)
        self._remove_unused()
        if step and result == "retry":
            time.sleep(min(2.0 ** min(step.tries, 10) / 4, _LONGEST_PAUSE, self._options.timeout / 10))
        return step

    def _result(self, step: LocalStep) -> Result | None:
        """What this process's own error calls for. None if it only heard of another's."""
        error = step.error
        if error is None:
            return "done"
        if isinstance(error, CheckpointError) and (error.file or "").startswith(self.run.url):
            return "skip"
        if isinstance(error, StorageError) and not isinstance(error, CoordinationError):
            return "stop" if error.errno in _LASTING else "retry"
        return None if type(error) is CoordinationError else "drop"

    def _judge(self, step: LocalStep, results: Sequence[Result | None]) -> Result:
        if results[0] == "done":
            return "done"
        if "drop" in results or not step.whole:  # the failed write has released part of the snapshot
            return "drop"
        if "skip" in results:
            replaced = self._newest is not None and self._newest.number > step.number
            return "skip" if replaced and not step.kept else "drop"
        late = time.monotonic() - step.progressed >= self._options.timeout
        return "stop" if late or "stop" in results else "retry"

    def _settle(self, step: LocalStep | None, result: Result | None) -> None:
        if step is None:
            return
        error = step.error or CoordinationError(
            f"The upload of step {step.number} failed on another process."
        )
        if result == "retry":
            _log.warning("The upload of step %d will be tried again.", step.number)
        elif result == "stop":
            step.tries = 1
            step.progressed = 0.0
            error.add_note(f"The step is still in {printable(self.run.url)}, where `resume` finds it.")
            self._failures.append(error)
        else:
            self._leave([step.attempt])
            step.uploaded = result == "done"
            if step.uploaded and not step.whole:
                self._newest = None  # it is older, and takes space that is short
            if result == "drop" and step.whole and not step.found:
                self._failures.append(error)

    def _upload(self, step: LocalStep) -> None:
        retention, options = self._retention, self._options
        store = retention.store.child(str(step.number))
        around = StepSave(retention, step.number, step.overwrite, step.may_exist, process(options))
        first_try = not step.progressed

        def follow(event: Event) -> None:
            if first_try and event.name in ("queue", "progress") and event.detail != 0:
                step.progressed = time.monotonic()
            elif event.name == "claim":
                # Another job may have uploaded it, or an earlier try whose reply was lost.
                there = directory.look(retention.store, step.number).step
                if there and layout.same_origin(there.attempt, step.attempt):
                    around.overwrite = attempt.overwrite = True

        operation = Operation("upload", store.url, [follow, around, with_metrics(store, step.metrics)])
        operation.step, operation.background, step.error, stats = step.number, True, None, None
        attempt = Attempt(
            store, Upload(step, self.run, options), join(options, self._channel), step.overwrite, operation
        )
        try:
            operation.emit("queue")
            operation.emit("returned")  # it blocks nobody
            nbytes = attempt.run()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            problem = error.problem if isinstance(error, CheckpointError) else repr(error)
            _log.warning("The upload of step %d to %s failed. %s", step.number, store.url, problem)
            step.error = error
        else:
            seconds = time.perf_counter() - step.began
            blocked = min(step.blocked, seconds)
            stats = SaveStats(
                path=store.url,
                nbytes=nbytes,
                blocked_seconds=blocked,
                total_seconds=seconds,
                engine=store.engine,
            )
        operation.emit("ended", step.error)
        # On another thread, so that retention and `on_commit` do not delay the next upload.
        in_background(lambda: operation.emit("finished", stats))

    def _leave(self, attempts: Sequence[str]) -> None:
        self._queue = [step for step in self._queue if step.attempt not in attempts]
        self._changed.notify_all()

    def _remove_unused(self) -> None:
        with self._removing:  # so that a save does not end while another thread is still making room
            with self._changed:
                unused = [s for s in self._steps.values() if s not in self._queue and s is not self._newest]
                for step in unused:
                    del self._steps[step.attempt]
            folders.remove(self.run, [folder for step in unused for folder in step.folders])

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        with self._changed:
            return self._changed.wait_for(condition)
