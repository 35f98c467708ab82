"""What retention knows of a run's steps, and when it looks again."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format.manifest import Manifest
from jaxckpt.manager import directory
from jaxckpt.manager.directory import Folder, Listing, Step
from jaxckpt.manager.policy import Policy
from jaxckpt.manager.record import Record
from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS
from jaxckpt.saving import copies
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
_STEPS_FOR_EACH_PASS = 256  # a run of n steps is listed once in n / 256 passes


class Known(NamedTuple):
    """A step as it was last seen."""

    step: Step
    scored: bool  # it had metrics
    score: float | None = None
    metrics: Mapping[str, float] = {}
    unreadable: bool = False  # its metrics are, so it may be the best


class _Summary(NamedTuple):
    nonfinite: Sequence[str] | None
    slim: bool


class KnownSteps:
    """One thread makes passes, while another may note a save."""

    def __init__(self, store: Store, policy: Policy, options: Options) -> None:
        self._store, self._policy, self._options = store, policy, options
        self.record = Record()
        self.ticks = 0  # changes as work goes on
        # These are by attempt, and so never outdated.
        self.incomplete: set[str] = set()
        self.unslimmable: set[str] = set()
        self._complete: set[str] = set()
        self._summaries: dict[str, _Summary | None] = {}  # None if the manifest is not understood

        self._names: dict[int, Sequence[str]] = {}
        self._steps: dict[int, Known] = {}
        self._unseen: set[int] = set()
        self._seen_in: dict[int, int] = {}  # the pass in which each step was last looked at
        self._pass = self._listing_due = 0

    def tick(self) -> None:
        self.ticks += 1

    def note(self, found: Folder) -> None:
        """A step that the sweep has seen."""
        if found.step and not (found.step.lost or found.step.aside):
            self._steps[found.number] = Known(found.step, found.scored)
            if found.scored and self._policy.reads_metrics:
                self._unseen.add(found.number)

    def saved(self, number: int, manifest: Manifest | None) -> None:
        if manifest:
            self._complete.add(manifest.attempt)
            self._summaries[manifest.attempt] = _Summary(manifest.nonfinite, False)
        self._names[number] = [f"{number}/"]
        self.forget(number)

    def forget(self, number: int, *, gone: bool = False) -> None:
        """This process has changed a step, or deleted it."""
        self._unseen.add(number)
        if gone and (seen := self._steps.pop(number, None)):
            self._unseen.discard(number)
            self._complete.discard(seen.step.owner)
            self._summaries.pop(seen.step.owner, None)
            self._seen_in.pop(number, None)

    def outdated(self) -> None:
        """The run's record has changed."""
        self._listing_due = 0

    def begin_pass(self, relist: bool) -> None:
        self._pass += 1
        if relist or self._pass >= self._listing_due:
            before = set(self._steps)
            names, self.record = directory.listing(self._store, self.tick)
            self._names.update(names)
            self._unseen.update(names.keys() - before)
            for number in before - names.keys():
                self.forget(number, gone=True)
            self._listing_due = self._pass + len(names) // _STEPS_FOR_EACH_PASS
        unseen = set(self._unseen)
        self._unseen -= unseen
        try:
            self.refreshed(unseen)
        except BaseException:
            self._unseen |= unseen
            raise

    def visible(self) -> dict[int, Known]:
        steps, record = dict(self._steps), self.record
        return (
            {n: seen for n, seen in steps.items() if not seen.step.is_aside(record)}
            if record.aside
            else steps
        )

    def without_incomplete(self, steps: Mapping[int, Known]) -> Mapping[int, Known]:
        if not self.incomplete:
            return steps
        return {number: seen for number, seen in steps.items() if seen.step.owner not in self.incomplete}

    def may_change(self, seen: Known) -> bool:
        understood = self._summaries.get(seen.step.owner, True) is not None
        return seen.step.ours and understood and not seen.unreadable

    def refreshed(self, numbers: Collection[int]) -> bool:
        """Look at those that this pass has not looked at. True if all are as they were."""
        stale = sorted({number for number in numbers if self._seen_in.get(number) != self._pass})
        same = True
        for number, seen in zip(stale, directory.each(self._store, self._see, stale, self._options)):
            same &= repr(seen) == repr(self._steps.get(number))
            self._seen_in[number] = self._pass
            if seen:
                self._steps[number] = seen
            else:
                self._steps.pop(number, None)
        return same

    def due_for_scores(self, steps: Mapping[int, Known]) -> list[int]:
        """One round of requests, for metrics that other programs have set: first for steps with no score."""
        if len(steps) <= REQUESTS:
            return list(steps)
        unscored = [number for number, seen in steps.items() if seen.score is None]
        if sum([self._seen_in.get(number) == self._pass for number in unscored]) >= REQUESTS:
            return []
        return heapq.nsmallest(REQUESTS, unscored, key=lambda number: (self._seen_in.get(number, 0), number))

    def scored(self, step: Step) -> Known:
        try:
            metrics = directory.read_metrics(self._store, step)
        except CorruptCheckpointError as error:
            _log.warning("Keeping step %d, which may be the best. %s", step.number, error)
            return Known(step, True, unreadable=True)
        return Known(step, bool(metrics), metrics.get(self._policy.best_by or ""), metrics)

    def is_complete(self, step: Step) -> bool:
        """Whether it has all its files. Once this has been false, it is in `incomplete`."""
        if step.format == "jaxckpt" and step.owner not in self._complete:
            self.tick()
            manifest = self.manifest(step)
            if not (manifest and copies.is_complete(self._store.child(step.name), manifest)):
                self.incomplete.add(step.owner)
                _log.warning("Step %d is incomplete or cannot be read, so it replaces no other.", step.number)
                return False
            self._complete.add(step.owner)
        return True

    def manifest(self, step: Step) -> Manifest | None:
        """None if the step has gone, or must stay as it is."""
        try:
            return commit.current(self._store.child(step.name))
        except CorruptCheckpointError as error:
            self._summaries[step.owner] = None
            _log.warning("Keeping step %d, whose manifest is not understood. %s", step.number, error.problem)
            return None

    def nonfinite(self, numbers: Sequence[int]) -> dict[int, Sequence[str] | None]:
        """A `divergence.Look`."""
        return {n: summary.nonfinite for n, summary in self._summarised(numbers).items() if not summary.slim}

    def to_slim(self, numbers: Collection[int]) -> set[int]:
        """Those that are not slim, and could be."""
        steps = [seen for number in numbers if (seen := self._steps.get(number)) and self.may_change(seen)]
        open_ = [seen.step.number for seen in steps if seen.step.owner not in self.unslimmable]
        return {number for number, summary in self._summarised(open_).items() if not summary.slim}

    def _summarised(self, numbers: Sequence[int]) -> dict[int, _Summary]:
        def read(step: Step) -> None:
            self.tick()
            if manifest := self.manifest(step):
                self._summaries[step.owner] = _Summary(manifest.nonfinite, manifest.slim)

        steps = [seen.step for n in numbers if (seen := self._steps.get(n)) and seen.step.attempt]
        unread = [s for s in steps if s.owner not in self._summaries]
        directory.each(self._store, read, unread, self._options)
        return {step.number: summary for step in steps if (summary := self._summaries.get(step.owner))}

    def _see(self, number: int) -> Known | None:
        """A step as it is now. While its metrics file is there, reading that is enough."""
        self.tick()
        ranked, before = self._policy.reads_metrics, self._steps.get(number)
        if ranked and before and before.scored and (now := self.scored(before.step)).scored:
            return now
        listed = Listing({number: self._names.get(number, [f"{number}/"])}, Record())
        found = directory.look_up(self._store, listed, number)
        if found.step is None or found.step.lost:
            return None
        return self.scored(found.step) if ranked and found.scored else Known(found.step, found.scored)
