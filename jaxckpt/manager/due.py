"""Decides whether to save a step, by the schedule or for SIGTERM, with the same answer on every process."""

from __future__ import annotations

import functools
from typing import NamedTuple

from jaxckpt.manager.policy import Schedule
from jaxckpt.options import Options
from jaxckpt.processes.group import process, share
from jaxckpt.processes.preemption import notices


class Answer(NamedTuple):
    """It is kept, so that `should_save` and `save` agree."""

    step: int
    due: bool
    notices: int
    used: bool  # by `save`


class Decider:
    def __init__(self, schedule: Schedule, options: Options) -> None:
        self.preempted = False
        self._schedule, self._options = schedule, options
        self._answer: Answer | None = None
        self._answered = notices.count

    def ask(self, step: int, *, use: bool, idle: bool) -> Answer:
        """`idle` says that no save is pending."""
        answer, alone = self._answer, process(self._options)[1] == 1
        # A single process checks again a step that was not due. Several decide each step once, together.
        if answer is None or answer.step != step or (answer.used if use else alone and not answer.due):
            if not alone:
                notices.poll()
            due = self._schedule.due(step, None if alone else functools.partial(share, self._options), idle)
            count = notices.count
            answer = Answer(step, due or count > self._answered, count, use)
        self._answer = answer._replace(used=True) if use and not answer.used else answer
        return answer

    def started(self, answer: Answer) -> bool:
        """A save has begun. True if it is one for SIGTERM, so that `answered` must follow its commit."""
        self._schedule.saved()
        return answer.notices > self._answered

    def answered(self, answer: Answer) -> None:
        self._answered = notices.answered = answer.notices
        self.preempted = True

    def noticed(self) -> bool:
        """Whether a SIGTERM is known that no save of this manager has answered."""
        return notices.count > self._answered

    def requested(self) -> bool:
        """Whether SIGTERM has come. With several processes, each must ask as often as the others."""
        if process(self._options)[1] > 1:
            notices.poll()
        if self.noticed():
            self._answer = None  # which may be that this step is not due
        return self.preempted or self.noticed()
