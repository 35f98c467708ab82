"""The manager's decisions, which process 0 takes for all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jaxckpt.devices.team import join
from jaxckpt.options import Options

T = TypeVar("T")


def agree(options: Options, value: Any, decide: Callable[[Sequence[Any]], T]) -> T:
    """One round of `Team.agree`. Every process must call it, and a failure on one is raised on all."""
    with contextlib.closing(join(options, "manager")) as team:
        try:
            return team.agree(value, decide)
        except BaseException as error:
            team.fail(error)
            raise


def share(options: Options, decide: Callable[[], T]) -> T:
    """What `decide` returns on process 0."""
    return agree(options, None, lambda _: decide())
