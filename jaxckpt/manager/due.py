"""Decides whether to save a step, by the schedule or for SIGTERM, with the same answer on every process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from jaxckpt.manager.policy import is_count, is_duration
from jaxckpt.options import Options
from jaxckpt.processes.group import process, share
from jaxckpt.processes.preemption import notices

Due = int | timedelta | Callable[[int], object] | Literal["continuous"]

_LONGEST_STRIDE = 30.0  # seconds, which bounds how late a save is when steps slow down


class Schedule:
    """Says whether a step is due. Every process asks once for each step, and all get the same answer.

    `share` returns the result of a function that only process 0 runs. As that costs a round trip, a timed
    schedule also agrees on how many steps to let pass before it looks at the clock again.
    """

    def __init__(self, every: Due | Sequence[Due], clock: Callable[[], float]) -> None:
        forms: Any = list(every) if isinstance(every, list | tuple) else [every]
        self._counts = [int(form) for form in forms if is_count(form)]
        self._functions = [form for form in forms if callable(form)]
        intervals = [form.total_seconds() for form in forms if is_duration(form)]
        self._interval = min(intervals, default=None)
        self._continuous = [form for form in forms if isinstance(form, str) and form == "continuous"]
        if not forms or len(self._counts + self._functions + intervals + self._continuous) != len(forms):
            raise ValueError(
                'save_every must be an integer of at least 1, a positive timedelta, "continuous", a function '
                f"of the step, or a list of those, not {every!r}."
            )
        self._clock = clock
        self._saved = self._looked = clock()
        self._stride = self._left = 1

    def due(
        self, step: int, share: Callable[[Callable[[], Any]], Any] | None = None, idle: bool = True
    ) -> bool:
        """`idle` says that no save is pending."""
        if any(step % count == 0 for count in self._counts) or any(due(step) for due in self._functions):
            return True
        interval = self._interval

        def judge() -> bool:
            late = interval is not None and self._clock() - self._saved >= interval
            return late or (idle and bool(self._continuous))

        if share is None:
            return judge()
        if self._continuous or interval is None:
            return bool(self._continuous and share(judge))
        self._left -= 1
        if self._left > 0:
            return False
        due, self._stride = share(lambda: self._look(interval))
        self._left = self._stride
        return bool(due)

    def saved(self) -> None:
        self._saved = self._clock()

    def _look(self, interval: float) -> tuple[bool, int]:
        now = self._clock()
        pace = max((now - self._looked) / self._stride, 1e-9)
        self._looked = now
        remaining = self._saved + interval - now
        ahead = min(max((interval if remaining <= 0 else remaining) / 2, interval / 50), _LONGEST_STRIDE)
        # The stride grows by doubling, since JAX runs ahead of the devices and makes early steps look quick.
        return remaining <= 0, max(1, min(int(ahead / pace), 2 * self._stride))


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
