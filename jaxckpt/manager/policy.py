"""What to keep and which step is best. It does no I/O."""

from __future__ import annotations

import math
import numbers
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jaxckpt.reporting.text import printable
from jaxckpt.storage.metrics import encode_metrics

KeepIf = Callable[[int, dict[str, float]], object]


def step_number(step: Any) -> int:
    """A caller's step as an `int`. NumPy and JAX integers pass."""
    try:
        if isinstance(step, bool):
            raise TypeError
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"A step must be an integer, not {step!r:.80}.") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"A step must be at least 0 and below 2**63, not {number}.")
    return number


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Python numbers, so that the caller may donate the scalars. Integers stay exact."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"loss": 0.5}}, not a {type(metrics).__name__}.')
    plain = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"The name of a metric must be a str, not {name!r}.")
        shape = getattr(value, "shape", None)
        number = value.item() if shape == () and hasattr(value, "item") else value
        if not isinstance(number, int | float):
            found = f"an array of shape {shape}" if shape else f"a {type(number).__name__}"
            raise TypeError(
                f"The metric {printable(name)} is {found}, and must be one real number.\n"
                "Reduce it to a scalar, or pass it in metadata=."
            )
        plain[name] = int(number) if isinstance(number, int) else float(number)
    encode_metrics(plain)  # which refuses more than could be read back
    return plain


def is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def is_duration(value: Any) -> bool:
    return isinstance(value, timedelta) and value > timedelta(0)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The manager's rules for what to keep, checked."""

    keep_last: int | None = None
    keep_every: int | timedelta | None = None
    keep_best: int | None = None
    best_by: str | None = None
    best_mode: str | None = None
    keep_if: KeepIf | None = None
    slim: Any = None  # becomes a tuple of globs

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            value, timed = getattr(self, name), name.endswith("every")
            if is_count(value):
                object.__setattr__(self, name, int(value))
            elif value is not None and not (timed and is_duration(value)):
                wanted = "an integer of at least 1" + " or a positive timedelta" * timed
                raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        if not isinstance(self.best_by, str | None):
            raise ValueError(f'best_by must be the name of a metric, such as "loss", not {self.best_by!r}.')
        if self.keep_best and self.best_by is None:
            raise ValueError('keep_best needs best_by, the name of a metric, such as best_by="loss".')
        if self.keep_if is not None and not callable(self.keep_if):
            raise ValueError(f"keep_if must be a function of the step and its metrics, not {self.keep_if!r}.")
        if self.best_mode not in (None, "min", "max"):
            raise ValueError(f'best_mode must be "min" or "max", not {self.best_mode!r}.')
        if (
            self.best_mode is None
            and self.best_by
            and not re.search("loss|error", self.best_by, re.IGNORECASE)
        ):
            raise ValueError(
                f'Say whether a low or a high {self.best_by!r} is best: pass best_mode="min" or "max".'
            )
        if self.slim is not None:
            globs = [self.slim] if isinstance(self.slim, str) else self.slim
            if not (isinstance(globs, list | tuple) and globs and all(isinstance(g, str) for g in globs)):
                raise ValueError(
                    f'slim must be a glob or a list of them, such as "params", not {self.slim!r}.'
                )
            object.__setattr__(self, "slim", tuple(globs))

    @property
    def keeps_all(self) -> bool:
        return not (self.keep_last or self.keep_every or self.keep_best or self.keep_if)

    @property
    def reads_metrics(self) -> bool:
        return bool(self.keep_best or self.keep_if)

    def ranked(self, scores: Mapping[int, float | None]) -> list[int]:
        """The steps that have a score other than NaN, best first. A tie goes to the earlier step."""
        sign = -1 if self.best_mode == "max" else 1
        scored = [(sign * s, step) for step, s in scores.items() if s is not None and s == s]
        return [step for _, step in sorted(scored)]

    def latest(self, steps: Collection[int]) -> list[int]:
        """Those that stay whole, newest first."""
        return sorted(steps, reverse=True)[: self.keep_last or 1]

    def best(self, steps: Collection[int], scores: Mapping[int, float | None]) -> list[int]:
        return (
            self.ranked({step: scores.get(step) for step in steps})[: self.keep_best]
            if self.keep_best
            else []
        )

    def unscored(self, scores: Mapping[int, float | None]) -> list[int]:
        """The steps after the newest that has a score. An evaluator may yet find one of them best."""
        newest = max((step for step, score in scores.items() if score is not None), default=-1)
        return [step for step in scores if step > newest] if self.keep_best else []

    def kept(self, times: Mapping[int, float | None], scores: Mapping[int, float | None]) -> Collection[int]:
        """Which steps to keep, given when each was saved, where that is known. `keep_if` may keep more."""
        return times.keys() if self.keeps_all else self.kept_for_good(times, scores).union(self.latest(times))

    def kept_for_good(
        self, times: Mapping[int, float | None], scores: Mapping[int, float | None]
    ) -> set[int]:
        """The steps that `keep_best` and `keep_every` keep, however many newer ones there are."""
        kept = set(self.best(times, scores))
        if isinstance(self.keep_every, timedelta):
            last = -math.inf
            for time, step in sorted((time, step) for step, time in times.items() if time is not None):
                if time - last >= self.keep_every.total_seconds():
                    kept.add(step)
                    last = time
        elif self.keep_every:
            kept.update([step for step in times if step % self.keep_every == 0])
        return kept
