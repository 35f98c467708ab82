"""Looks after the directory for a manager that saves: the sweep, and the deletion of old steps.

All of it runs on process 0, on the threads of saves, so it needs no new thread when the interpreter exits.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.manager import changes, directory
from jaxckpt.manager.directory import Progress, Step
from jaxckpt.manager.hook import Hook
from jaxckpt.manager.policy import Policy
from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS
from jaxckpt.saving.pending import PathLock
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
_MOST_CHECKED = 5  # of the latest steps, and of the best, since a check lists every file


class _Known(NamedTuple):
    """A step as it was last seen."""

    step: Step
    scored: bool  # it had metrics
    score: float | None = None
    unreadable: bool = False  # so it may be the best
    metrics: Mapping[str, float] = {}


_Steps = Mapping[int, _Known]


class Surplus(NamedTuple):
    steps: _Steps  # to delete
    latest: int = -1  # the highest whole step, which must exist while they are deleted


class Retention:
    def __init__(self, store: Store, policy: Policy, options: Options, hook: Hook) -> None:
        self.store, self.policy, self._options, self.hook = store, policy, options, hook
        self._asking: set[int] = set()  # the threads that are inside `keep_if`
        self._rule_failed: set[int] = set()  # the steps for which `keep_if` has raised
        # Retention neither deletes these nor counts them as kept steps.
        self.damaged: set[int] = set()
        self.unsettled: set[int] = set()  # being saved, or failed with a commit in doubt
        self._known: dict[int, _Known] = {}
        self._whole: dict[str, bool] = {}  # by attempt
        self._spared: set[Step] = set()  # their manifests are not understood
        self._untidy: set[int] = set()
        self._last_saved: int | None = None
        self._highest: int | None = -1  # None once the warning about saving below it has been given
        self._ticks = 0
        self._follower: Progress = None  # a save that is waiting for room
        self._changed = threading.Condition()
        self._swept = self._wanted = self._running = self._short_of_space = False

    @property
    def asking(self) -> bool:
        """Whether this thread is inside `keep_if`, where a wait for the manager would never end."""
        return threading.get_ident() in self._asking

    def wait(self, progress: Progress = None) -> None:
        """Until retention has caught up with every save that has ended. It passes retention's progress on."""
        while True:
            ticks = self._ticks
            with self._changed:
                if self._changed.wait_for(lambda: not (self._wanted or self._running), 0.1):
                    return
            if progress and ticks != self._ticks:
                progress()

    def sweep(self, progress: Callable[[], None], saving: int) -> None:
        """Once: remove what crashes left. It precedes the first save, which may need the space."""
        if self._swept:
            return
        for found in directory.scan(self.store, self._options, progress=progress):
            if found.step and not found.step.lost:
                self._known[found.number], self._highest = _Known(found.step, found.scored), found.number
            if any(found.leftovers):
                progress()
                self._try(
                    found.number,
                    partial(self._tidy, found.number, None, progress),
                    lock=found.number != saving,
                )
        self._swept = True

    def beginning(self, number: int) -> None:
        """A save of this step is about to write."""
        self.unsettled.add(number)
        if self._highest is None or number >= self._highest:
            return
        steps = directory.newest_first(self.store, directory.entries(self.store))
        self._highest = next((s.number for s in steps if s.number not in self.damaged), -1)
        if number < self._highest:
            _log.warning(
                "Saving step %d below the latest step in %s, which is %d, so `resume` will still take %d. If "
                "the run has gone back, call `delete` on each later step.",
                number, self.store.url, self._highest, self._highest,
            )  # fmt: skip
            self._highest = None

    def committed(self, number: int, attempt: str | None) -> None:
        """A save has succeeded. Only process 0 knows its attempt."""
        self.forget(number)
        if attempt:
            self.hook.add(number)
            self._whole[attempt] = True
            self._try(number, partial(self._tidy, number, attempt))
        with self._changed:
            self.damaged.discard(number)
            self.unsettled.discard(number)
            self._last_saved, self._wanted = number, attempt is not None
            self._highest = None if self._highest is None else max(self._highest, number)

    def forget(self, number: int) -> None:
        """This process has changed a step."""
        self._known.pop(number, None)

    def retain_again(self) -> None:
        """`on_commit` has finished with a step."""
        with self._changed:
            self._wanted = True
        self.retain()

    def out_of_space(self) -> None:
        """Have `retain` apply the rules to the steps that are there, with no new one."""
        with self._changed:
            self._wanted = self._short_of_space = True

    def make_room(self, progress: Callable[[], None]) -> bool:
        """Before a save that may not fit, delete what no rule keeps. False if there are no rules."""
        self.out_of_space()
        self.retain(progress)
        self.wait(progress)
        return not self.policy.keeps_all

    def retain(self, progress: Progress = None) -> None:
        """Delete old steps. If another save's thread is at it, that one repeats its pass instead."""
        while True:
            with self._changed:
                if self._running or not self._wanted:
                    return
                self._wanted, self._running, self._follower = False, True, progress
            try:
                for number in sorted(self._untidy - self.unsettled):
                    self._try(number, partial(self._tidy, number))
                steps, latest = self.surplus()
                directory.each(self.store, partial(self._delete, latest), list(steps.values()), self._options)
            except Exception as error:
                _log.warning("Old steps were not deleted; the next save will try again. %s", error)
            finally:
                with self._changed:
                    self._running, self._follower = False, None
                    self._changed.notify_all()

    def surplus(self) -> Surplus:
        """The steps that no rule keeps.

        A bucket is asked again only about the steps that decide this, and about those with no score. Outdated
        knowledge of the rest can only make it keep more.
        """
        policy = self.policy
        if policy.keeps_all or (self._last_saved is None and not self._short_of_space):
            return Surplus({})
        listed = directory.entries(self.store)
        known = {} if self.store.cheap_requests else {n: k for n, k in [*self._known.items()] if n in listed}
        fresh: set[int] = set()

        def refresh(numbers: Collection[int]) -> bool:
            stale = sorted(set(numbers) - fresh)
            fresh.update(stale)
            again = directory.each(
                self.store, lambda n: self._see(n, listed[n], known.get(n)), stale, self._options
            )
            for number, seen in zip(stale, again):
                known.pop(number, None)
                if seen:
                    known[number] = seen
            return bool(stale)

        refresh(listed.keys() - known.keys())
        while True:
            with self._changed:  # after the listing, so that a save that is in it is known here
                doubted, last_saved = self.damaged | self.unsettled, self._last_saved
            sound = {number: seen for number, seen in known.items() if number not in doubted}
            whole = {n: seen for n, seen in sound.items() if self._whole.get(seen.step.owner, True)}
            scores = {number: seen.score for number, seen in sound.items()}
            unprotected = self._given_up(sound, whole, {}) - {last_saved}
            going = (unprotected & self._given_up(sound, whole, scores)) - self.hook.steps
            going = {number for number in sorted(going) if not self._is_asked_for(sound[number])}
            deciding = [*going, *policy.leading(whole, scores)] if going else []
            if unprotected and policy.keep_best:  # recheck every step if one round of requests is enough
                deciding += [number for number in sound if scores[number] is None or len(sound) <= REQUESTS]
            checked = policy.leading(whole, scores, _MOST_CHECKED) if going else ()
            if not refresh(deciding) and all(self._is_whole(whole[number].step) for number in checked):
                break
        self._known = known
        return Surplus({n: known[n] for n in sorted(going)}, max(whole)) if whole else Surplus({})

    def would_keep(self, coming: Sequence[tuple[int, str, Mapping[str, float]]]) -> set[int]:
        """Which of these (step, attempt, metrics) a rule other than `keep_last` would keep. It does no I/O.

        What is not known of the directory can only make it keep more.
        """
        policy = self.policy
        new = {
            number: _Known(
                Step(number, "", "jaxckpt", attempt), True, metrics.get(policy.best_by or ""), False, metrics
            )
            for number, attempt, metrics in coming
        }
        if policy.keeps_all:
            return set(new)
        steps = {n: seen for n, seen in [*self._known.items()] if n not in self.damaged} | new
        kept = policy.kept_for_good(
            {n: s.step.time for n, s in steps.items()}, {n: s.score for n, s in steps.items()}
        )
        return {number for number, seen in new.items() if number in kept or self._is_asked_for(seen)}

    def _given_up(self, sound: _Steps, whole: _Steps, scores: Mapping[int, float | None]) -> set[int]:
        """The steps that may be deleted, whether or not those that are not whole are counted."""
        numbers = {n for n, seen in sound.items() if seen.step.ours and not seen.unreadable}
        for steps in (sound, whole):
            times = {number: seen.step.time for number, seen in steps.items()}
            numbers.difference_update(self.policy.kept(times, scores))
        return {number for number in numbers if sound[number].step not in self._spared}

    def _see(self, number: int, names: Sequence[str], before: _Known | None) -> _Known | None:
        """A step as it is now. While its metrics file is there, reading that is enough."""
        self._tick()
        ranked = self.policy.reads_metrics
        if ranked and before and before.scored and (now := self._score(before.step)).scored:
            return now
        found = directory.look_up(self.store, number, names)
        if found.step is None or found.step.lost:
            return None
        return self._score(found.step) if ranked and found.scored else _Known(found.step, found.scored)

    def _tick(self) -> None:
        self._ticks += 1
        if follower := self._follower:
            follower()

    def _score(self, step: Step) -> _Known:
        try:
            metrics = directory.read_metrics(self.store, step)
        except CorruptCheckpointError as error:
            _log.warning("Keeping step %d, which may be the best. %s", step.number, error)
            return _Known(step, True, unreadable=True)
        return _Known(step, bool(metrics), metrics.get(self.policy.best_by or ""), metrics=metrics)

    def _is_asked_for(self, seen: _Known) -> bool:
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

    def _is_whole(self, step: Step) -> bool:
        if step.format == "jaxckpt" and step.owner not in self._whole:
            self._whole[step.owner] = commit.is_whole(self.store.child(step.name))
            if not self._whole[step.owner]:
                _log.warning("Step %d is incomplete or cannot be read, so it replaces no other.", step.number)
        return self._whole.get(step.owner, True)

    def _delete(self, latest: int, seen: _Known) -> None:
        store, step, number = self.store, seen.step, seen.step.number

        def wanted() -> bool:
            """Deleting is slow. Meanwhile the step may have got a score, or the latest may have gone."""
            if self.policy.reads_metrics:
                now = self._score(step)
                changed = repr(now.metrics) != repr(seen.metrics)
                if (
                    now.unreadable
                    or repr(now.score) != repr(seen.score)
                    or (changed and self._is_asked_for(now))
                ):
                    return False
            found = directory.look(store, latest)
            there = found.step or directory.find(store, latest)
            return there is not None and not there.lost and not found.leftovers.marked

        def delete() -> None:
            try:
                manifest = commit.current(store.child(step.name))
            except CorruptCheckpointError as error:
                self._spared.add(step)
                _log.warning("Keeping step %d, whose manifest is not understood. %s", number, error.problem)
                return
            self.forget(number)
            self._untidy.add(number)
            if changes.delete_step(store, step, manifest, wanted, self._tick) is not False:
                self._untidy.discard(number)
                self._whole.pop(step.owner, None)

        self._tick()
        self._try(number, delete)

    def _tidy(self, number: int, saved: str | None = None, progress: Progress = None) -> None:
        """`saved` is the attempt that this manager has just committed there."""
        self._untidy.add(number)
        found = directory.look(self.store, number)
        if saved and found.step and found.step.attempt == saved and not found.leftovers.attempts:
            if not (self.policy.keep_if and found.scored):  # which must never see a step without its metrics
                self._known[number] = _Known(found.step, found.scored)
            if found.leftovers.marked:  # the usual end of a save, with no need to read the manifest
                changes.unmark(self.store.child(found.name), saved)
        elif not changes.tidy(self.store, found, progress):
            return
        self._untidy.discard(number)

    def _try(self, number: int, action: Callable[[], object], *, lock: bool = True) -> None:
        """Act on a folder unless a save of this process is in it. A failure is no reason to stop training."""

        def refuse() -> None:
            raise _Busy

        held = PathLock(self.store.where(str(number)))
        try:
            if lock:
                held.acquire(refuse)
            action()
        except _Busy:
            pass
        except Exception as error:
            _log.warning("Could not clean up step %d; the next save will try again. %s", number, error)
        finally:
            held.release()


class _Busy(Exception):
    pass
