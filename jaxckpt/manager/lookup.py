"""Answers questions about a run's steps from its directory, and says why when a step is not there."""

from __future__ import annotations

from collections.abc import Mapping

from jaxckpt.errors import CheckpointNotFoundError
from jaxckpt.manager import cleaning, run
from jaxckpt.manager.policy import Policy
from jaxckpt.manager.resuming import lost_error
from jaxckpt.manager.run import Step
from jaxckpt.options import Options
from jaxckpt.storage.base import Store, is_local
from jaxckpt.text import printable
from jaxckpt.workers import concurrently


def find(store: Store, number: int) -> Step | None:
    """A step, even a lost one. Only Orbax's other names need the whole listing."""
    return run.look(store, number).step or run.steps_of(run.scan(store)).get(number)


def require(store: Store, number: int) -> Step:
    if (step := find(store, number)) is None:
        raise not_found(store, number)
    return step


def not_found(store: Store, wanted: int | str) -> CheckpointNotFoundError:
    steps = [str(number) for number in run.list_steps(store)]
    shown = ", ".join(steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-6:]])
    what = f"step {wanted}" if isinstance(wanted, int) else f"{wanted} step"
    cause = " None has the metric that best_by names." if wanted == "best" and steps else ""
    return CheckpointNotFoundError(
        f"There is no {what} in {printable(store.url)}. "
        + (f"Its steps are {shown}.{cause}" if steps else "It has no steps; check the path.")
    )


def committed(store: Store) -> dict[int, Step]:
    """`run.list_steps`, but a run whose every step is lost does not pass for an empty one."""
    steps = run.steps_of(run.scan(store))
    whole = {number: step for number, step in steps.items() if not step.lost}
    # A listing is not atomic, so it can catch a first save between two of its files.
    if steps and not whole and (step := find(store, max(steps))) is not None and step.lost:
        raise lost_error(store, step)
    return whole


def best(store: Store, policy: Policy, options: Options) -> Step | None:
    steps = committed(store)

    def score(step: Step) -> float | None:
        return run.read_metrics(store, step).get(policy.best_by or "")

    listed = list(steps.values())
    scores = map(score, listed) if is_local(store) else concurrently(score, listed, options)
    ranked = policy.ranked(dict(zip(steps, scores)))
    return steps[ranked[0]] if ranked else None


def metrics(store: Store, number: int) -> tuple[Step, dict[str, float]]:
    step = require(store, number)
    # No file may also mean that the step was overwritten or deleted just now.
    while not (found := run.read_metrics(store, step)) and (again := require(store, number)) != step:
        step = again
    return step, found


def update_metrics(store: Store, number: int, new: Mapping[str, float]) -> None:
    step, old = metrics(store, number)
    if step.format == "flax":
        raise ValueError(f"Step {number} is a single Flax file, which has no place for metrics.")
    folder = store.child(step.name)
    try:
        cleaning.write_metrics(folder, step.metrics_file, {**old, **new})
    finally:
        if run.look(store, number, step.name).step != step:
            folder.delete([step.metrics_file, "/"])
            raise CheckpointNotFoundError(
                f"Step {number} in {printable(store.url)} was deleted or overwritten just now."
            )
