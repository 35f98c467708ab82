"""The marker for a subtree that differs from process to process."""

from __future__ import annotations

import dataclasses
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PerProcess(Generic[T]):
    """A subtree that each process saves for itself and gets back, such as a data loader's position.

        save(path, {"model": model, "data": PerProcess(loader.get_state())})
        state = load(path, {"model": model, "data": PerProcess(...)})
        loader.set_state(state["data"].value)

    Loaded by another number of processes with no `like`, `value` is the list of every process's value.
    """

    value: T
