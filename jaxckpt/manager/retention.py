"""Looks after the directory for a manager that saves: the sweep, and deleting and slimming old steps.

It runs on process 0. What it has seen of a step is kept from pass to pass, so that a pass costs little in a
long run. The steps that a decision rests on are always looked at again, and outdated knowledge of the others
can only make it keep more.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jaxckpt.errors import CheckpointError, CorruptCheckpointError, MismatchError, StorageError
from jaxckpt.format.manifest import Manifest
from jaxckpt.manager import changes, directory, divergence, record
from jaxckpt.manager.directory import Progress, Step
from jaxckpt.manager.known import Known, KnownSteps
from jaxckpt.manager.policy import Policy
from jaxckpt.manager.slim import slim_step
from jaxckpt.options import Options
from jaxckpt.reporting.events import checking, for_step
from jaxckpt.runtime.background import Serial
from jaxckpt.saving import pending
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import NO_SPACE

_log = logging.getLogger("jaxckpt")
_MOST_CHECKED = 5  # of the latest steps, and of the best, since a check lists every file
_Steps = Mapping[int, Known]


class Surplus(NamedTuple):
    going: _Steps
    slimming: _Steps
    latest: int  # the highest whole step, which must exist while they are changed


class Retention:
    def __init__(self, store: Store, policy: Policy, options: Options) -> None:
        self.store, self.policy, self._options = store, policy, options
        self.known = KnownSteps(store, policy, options)
        self.held: list[int] = []  # the steps that `on_commit` has not finished with
        self.supplied = False  # whether this manager's own saves give the metric `best_by`
        self.paused = False
        self._passes = Serial(pending.THREAD)
        self._asking: set[int] = set()  # the threads that are inside `keep_if`
        self._rule_failed: set[int] = set()  # the steps for which `keep_if` has raised
        self._unsettled: set[int] = (
            set()
        )  # being saved, or failed with a commit in doubt. They replace no other
        self._untidy: set[int] = set()
        self._last_saved: int | None = None
        self._swept = self._requested = self._active = False

    @property
    def asking(self) -> bool:
        """Whether this thread is inside `keep_if`, where a wait for the manager would never end."""
        return threading.get_ident() in self._asking

    def wait(self, progress: Progress = None) -> None:
        """Until every pass that was requested has ended. It passes retention's progress on."""
        seen = self.known.ticks

        def report() -> None:
            nonlocal seen
            if progress and seen != (seen := self.known.ticks):
                progress()

        self._passes.wait(until=report)

    def sweep(self, progress: Callable[[], None]) -> None:
        """Once: remove what crashes left. It precedes the first save, which may need the space."""
        if self._swept:
            return
        for found in directory.scan(self.store, self._options, progress=progress):
            self.known.note(found)
            if any(found.leftovers):
                progress()
                self._try(found.number, partial(self._tidy, found.number, progress))
        self._swept = True

    @contextlib.contextmanager
    def saving(self, number: int, progress: Progress) -> Iterator[Step | None]:
        """Around the save of a step, whose folder retention then leaves alone. Gives what is there."""
        self._unsettled.add(number)
        found = directory.look(self.store, number)
        if found.step or any(found.leftovers):
            self.wait(progress)  # a pass that began earlier may be at work there
            found = directory.look(self.store, number)
        try:
            yield found.step
        except BaseException as error:
            with contextlib.suppress(Exception):
                if directory.look(self.store, number).step == found.step:
                    self._unsettled.discard(number)
                    self._untidy.add(number)
            if isinstance(error, StorageError) and error.errno in NO_SPACE:
                self._active = True
                self.request()
            raise
        if found.step or found.leftovers.attempts:  # such as the data of a step that was damaged
            self._try(number, partial(self._tidy, number))

    def committed(self, number: int, manifest: Manifest | None) -> None:
        """A save has succeeded. Only process 0 has its manifest."""
        self.known.saved(number, manifest)
        self._last_saved, self._active = number, True
        self._unsettled.discard(number)
        if manifest:
            if manifest.nonfinite:
                self._passes.submit(partial(self._warn, number, manifest.nonfinite))
            self.request()

    def request(self) -> None:
        """Have a pass begin after this call."""
        if not self._requested:
            self._requested = True
            self._passes.submit(self._pass)

    def make_room(self, progress: Callable[[], None]) -> bool:
        """Before a save that may not fit, delete what no rule keeps. False if there are no rules."""
        self._active = True
        self.request()
        self.wait(progress)
        return not self.policy.keeps_all

    def surplus(self, *, relist: bool = False) -> Surplus:
        """The steps that no rule keeps, and those to slim."""
        policy, known = self.policy, self.known
        if not self._active or (policy.keeps_all and not policy.slim):
            return Surplus({}, {}, -1)
        known.begin_pass(relist)
        while True:
            # The steps are read first, so that a save that is among them is known to be unsettled.
            sound, unsettled, spared = known.visible(), set(self._unsettled), {self._last_saved, *self.held}
            for number in unsettled:
                sound.pop(number, None)
            whole = known.without_incomplete(sound)
            scores = {number: seen.score for number, seen in sound.items()} if policy.keep_best else {}
            going = set(sound).difference(spared, *[self._kept(s, scores) for s in _distinct(sound, whole)])
            going = {
                n for n in sorted(going) if known.may_change(sound[n]) and not self._is_asked_for(sound[n])
            }
            latest, slimming, leading = policy.latest(whole), set[int](), set[int]()
            if policy.slim:
                slimming = known.to_slim(set(whole).difference(spared, going, latest))
            if at_risk := going | slimming:
                good = divergence.protected(sorted(whole, reverse=True), known.nonfinite, at_risk)
                going, slimming = going - good, slimming - good
                leading = {*latest[:_MOST_CHECKED], *policy.best(whole, scores)[:_MOST_CHECKED], *good}
            deciding = [*going, *slimming, *latest, *policy.best(whole, scores), *leading] if at_risk else []
            deciding += known.due_for_scores(sound) if policy.reads_metrics else []
            if known.refreshed(deciding) and all(known.is_complete(whole[number].step) for number in leading):
                break
        if not whole:
            return Surplus({}, {}, -1)
        return Surplus(
            {n: sound[n] for n in sorted(going)}, {n: sound[n] for n in sorted(slimming)}, latest[0]
        )

    def would_keep(self, coming: Sequence[tuple[int, str, Mapping[str, float]]]) -> set[int]:
        """Which of these (step, attempt, metrics) a rule other than `keep_last` would keep, with no I/O."""
        policy = self.policy
        new = {
            number: Known(
                Step(number, "", "jaxckpt", attempt), True, metrics.get(policy.best_by or ""), metrics
            )
            for number, attempt, metrics in coming
        }
        if policy.keeps_all:
            return set(new)
        steps = {**self.known.visible(), **new}
        scores = {number: seen.score for number, seen in steps.items()}
        kept = policy.kept_for_good({number: seen.step.time for number, seen in steps.items()}, scores)
        kept.update(() if self.supplied else policy.unscored(scores))
        return {number for number, seen in new.items() if number in kept or self._is_asked_for(seen)}

    def _kept(self, steps: _Steps, scores: Mapping[int, float | None]) -> Iterator[int]:
        timed = not isinstance(self.policy.keep_every, int | None)
        times = {n: seen.step.time for n, seen in steps.items()} if timed else dict.fromkeys(steps)
        return itertools.chain(
            self.policy.kept(times, scores), () if self.supplied else self.policy.unscored(scores)
        )

    def _is_asked_for(self, seen: Known) -> bool:
        """Whether `keep_if` keeps a step."""
        number, keep_if = seen.step.number, self.policy.keep_if
        self._asking.add(thread := threading.get_ident())
        try:
            return keep_if is not None and bool(keep_if(number, dict(seen.metrics)))
        except Exception as error:
            if number not in self._rule_failed:
                self._rule_failed.add(number)
                _log.warning("Keeping step %d, since keep_if raised %r", number, error)
            return True
        finally:
            self._asking.discard(thread)

    def _pass(self) -> None:
        self._requested = False
        if self.paused:
            return
        try:
            for number in sorted(self._untidy - self._unsettled):
                self._try(number, partial(self._tidy, number))
            # A step that changed as it was being deleted may have put another out of the best.
            for _ in range(3):
                going, slimming, latest = self.surplus()
                deleted = directory.each(
                    self.store, partial(self._delete, latest), [*going.values()], self._options
                )
                if all(deleted):
                    break
            for seen in slimming.values():
                self._try(seen.step.number, partial(self._slim, latest, seen.step))
        except Exception as error:
            _log.warning("Old steps were not deleted; the next save will try again. %s", error)

    def _warn(self, number: int, nonfinite: Sequence[str]) -> None:
        with contextlib.suppress(CheckpointError):
            self.known.begin_pass(relist=False)
            earlier = sorted((other for other in self.known.visible() if other < number), reverse=True)
            divergence.warn(self.store.url, number, nonfinite, earlier, self.known.nonfinite)

    def _still_holds(self, latest: int) -> bool:
        """Changing a step is slow. Meanwhile the run may have been rewound, or the latest may have gone."""
        found = directory.look(self.store, latest)
        there = found.step or directory.find(self.store, latest)
        if record.read(self.store, [record.FILE]).set_aside != self.known.record.set_aside:
            self.known.outdated()
            return False
        return there is not None and not there.lost and not found.leftovers.marked

    def _delete(self, latest: int, seen: Known) -> bool:
        """False if the step stays because things have changed."""
        step, number, outcome = seen.step, seen.step.number, [True]

        def wanted() -> bool:
            if self.policy.reads_metrics:
                now = self.known.scored(step)
                changed = repr(now.metrics) != repr(seen.metrics)
                if (
                    now.unreadable
                    or repr(now.score) != repr(seen.score)
                    or (changed and self._is_asked_for(now))
                ):
                    return False
            return self._still_holds(latest)

        def delete() -> None:
            if manifest := self.known.manifest(step):
                self._untidy.add(number)
                gone = changes.delete_step(self.store, step, manifest, wanted, self.known.tick)
                self.known.forget(number, gone=gone is not None)
                outcome[0] = gone is not None
                if gone is not False:
                    self._untidy.discard(number)

        self._try(number, delete)
        return outcome[0]

    def _slim(self, latest: int, step: Step) -> None:
        if manifest := self.known.manifest(step):
            self.known.forget(step.number)
            wanted = partial(self._still_holds, latest)
            try:
                with for_step(step.number), checking(self.known.tick):
                    slim_step(self.store.child(step.name), manifest, self.policy.slim, wanted, self._options)
            except (MismatchError, CorruptCheckpointError) as error:
                self.known.unslimmable.add(step.owner)
                _log.warning(
                    "Step %d stays as it is, since it cannot be slimmed. %s", step.number, error.problem
                )

    def _tidy(self, number: int, progress: Progress = None) -> None:
        self._untidy.add(number)
        if changes.tidy(self.store, directory.look(self.store, number), progress):
            self._untidy.discard(number)

    def _try(self, number: int, action: Callable[[], object]) -> None:
        """Act on a folder unless a save of this process is in it. A failure is no reason to stop training."""
        self.known.tick()
        try:
            if not pending.is_writing(self.store.where(str(number))):
                action()
        except Exception as error:
            _log.warning("Could not clean up step %d; the next save will try again. %s", number, error)


def _distinct(sound: _Steps, whole: _Steps) -> list[_Steps]:
    """A step goes only if it would whether or not the incomplete ones are counted."""
    return [sound] if len(sound) == len(whole) else [sound, whole]
