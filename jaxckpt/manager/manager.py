"""`CheckpointManager`."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeVar, Unpack, overload

from jaxckpt.errors import CoordinationError
from jaxckpt.loading.api import LoadArgs, load_from
from jaxckpt.manager import changes, directory, resuming
from jaxckpt.manager.background import Background
from jaxckpt.manager.hook import Hook, OnCommit
from jaxckpt.manager.local.tier import Load, LocalTier
from jaxckpt.manager.policy import Due, KeepIf, Policy, Schedule, plain_metrics, step_number
from jaxckpt.manager.retention import Retention
from jaxckpt.manager.step_save import exists_error
from jaxckpt.options import Options, or_default
from jaxckpt.processes.group import process, share, together
from jaxckpt.processes.preemption import Notices, listen
from jaxckpt.reporting.events import Operation, for_step
from jaxckpt.saving.api import start_save
from jaxckpt.saving.files import Files
from jaxckpt.sources.base import Source
from jaxckpt.storage.locate import open_store

T = TypeVar("T")
Which = SupportsIndex | Literal["latest", "best"]

_log = logging.getLogger("jaxckpt")


class _Answer(NamedTuple):
    """Whether to save a step, kept so that `should_save` and `save` agree."""

    step: int
    due: bool
    notices: int
    used: bool


class CheckpointManager:
    """Saves a training run as numbered steps in `directory`, deletes old ones, and resumes.

        with jaxckpt.CheckpointManager("runs/gpt", save_every=100, keep_last=3) as manager:
            state, last = manager.resume(state)
            for step in range((last or 0) + 1, 10_001):
                state = train_step(state)
                manager.save(step, state)
                if manager.preempted:
                    break

    A step is kept if any `keep_*` rule keeps it, and all are if none is set. With several processes, each
    must call `save`, `resume`, `watch`, and `load` of "latest" or "best". Any one may call the rest.

    Args:
        directory: A folder or URL. Nothing is written there before the first save.
        save_every: Save the steps that are multiples of this, or once this much time has passed, or those
            for which this function is true, or with "continuous" whenever no save is pending. A list of
            those saves when any of them would.
        keep_last: Keep this many of the latest steps.
        keep_every: Keep the steps that are multiples of this, or steps this far apart in time.
        keep_best: Keep this many steps with the best value of the metric `best_by`.
        best_by: The name of a metric. A step without it, or with NaN, is never best.
        best_mode: Whether the lowest ("min") or the highest ("max") value is best.
        options: See `Options`.
        keep_if: Keep the steps for which `keep_if(step, metrics)` is true, or raises.
        on_commit: Process 0 calls `on_commit(step, stats)` in the background for each step that commits, in
            order, and before the step can be deleted. Its exception is raised as a failed save is.
        local: A fast folder on each host, which need not be shared. Steps are saved there and uploaded to
            `directory` in the background, and `resume` reads from both. A step that a newer one overtakes
            is not uploaded, unless a rule other than `keep_last` keeps it, or no rule is set.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        save_every: Due | Sequence[Due] = 1,
        keep_last: int | None = None,
        keep_every: int | timedelta | None = None,
        keep_best: int | None = None,
        best_by: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        options: Options | None = None,
        keep_if: KeepIf | None = None,
        on_commit: OnCommit | None = None,
        local: str | os.PathLike[str] | None = None,
    ) -> None:
        self._policy = Policy(
            keep_last=keep_last, keep_every=keep_every, keep_best=keep_best, best_by=best_by,
            best_mode=best_mode, keep_if=keep_if,
        )  # fmt: skip
        self._options = or_default(options)
        self._store = open_store(directory, self._options)
        web = self._store.url.startswith(("http://", "https://"))
        self._web = str(directory).rstrip("/") if web else None  # as given, since `Store.url` is unescaped
        self._schedule = Schedule(save_every, time.monotonic)
        self._hook = Hook(on_commit)
        self._hooked: bool | None = None  # whether process 0 has one
        self._retention = Retention(self._store, self._policy, self._options, self._hook)
        self._tier = None if local is None else LocalTier(local, self._retention, self._options)
        self._background = Background(self._retention, self._tier, self._options)
        self._lock = threading.RLock()
        self._answer: _Answer | None = None
        self._seen: set[int] | None = None  # the same on every process, so they all take the same branch
        self._answered = Notices.count
        self._stop_listening: Callable[[], None] | None = None
        self._preempted = self._closed = False
        self._said: set[str] = set()

    def save(
        self,
        step: SupportsIndex,
        tree: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Any = None,
        files: Files | None = None,
        force: bool = False,
        overwrite: bool = False,
    ) -> bool:
        """Start saving `tree` if the step is due, and return whether it was. Call it on every step.

        It waits for the save before it. Afterwards the tree and the metrics may be donated. After SIGTERM the
        step is saved whatever the interval, and the call returns once it has committed.

        Args:
            metrics: Python, NumPy or JAX scalars by name. They are read only if the step is saved.
            metadata: Plain values that `inspect` returns.
            files: Files to commit with the step, as in `jaxckpt.save`. They too are read only if it is saved.
            force: Save even if the step is not due.
            overwrite: Replace the step and its metrics if it exists. One in another format is only hidden.
        """
        if self._hook.calling:
            raise ValueError("on_commit cannot save a step of the manager that called it.")
        number = step_number(step)
        with for_step(number), self._lock:
            answer = self._ask(number, use=True)
            if not (answer.due or force):
                return False
            plain = self._checked(metrics)
            self._background.collect()
            overwrite = overwrite or number in self._retention.damaged
            seen = self._existing()
            self._raise_hook_failure()
            if number in seen and not overwrite:
                self._refuse_existing(number)
            url = self._url(str(number))
            save = functools.partial(start_save, url, tree, overwrite, metadata, files, self._options)
            self._background.start(save, number, plain, overwrite, number in seen)
            seen.add(number)
            self._schedule.saved()
            if not self._stop_listening and process(Options())[1] == 1:
                self._warn_once(
                    "This CheckpointManager is saving outside a `with` block, so it will not answer SIGTERM. "
                    "Use `with jaxckpt.CheckpointManager(...) as manager:`."
                )
            if answer.notices > self._answered:
                # So that `preempted` turns true at the same step on every process.
                self._background.finish_saves()
                self._answered, self._preempted = answer.notices, True
            return True

    def should_save(self, step: SupportsIndex) -> bool:
        """What `save(step, ...)` will return without `force`. Use it to compute metrics only when needed."""
        with self._lock:
            return self._ask(step_number(step), use=False).due

    @property
    def preempted(self) -> bool:
        """Whether a save has committed in answer to SIGTERM, so that the loop should end."""
        return self._preempted

    def resume(
        self,
        like: T,
        *,
        init: Callable[[], T] | None = None,
        fallback: bool = False,
        **load_args: Unpack[LoadArgs],
    ) -> tuple[T, int | None]:
        """The latest step's tree and number, or `(init() if init else like, None)` if none ever committed.

        A damaged latest step raises `CorruptCheckpointError`, which names the last good one. `fallback=True`
        takes that one with a warning, and lets `save` replace the damaged steps. `load_args` go to `load`.
        """
        if init is not None and not callable(init):  # checked now, though only a new run calls it
            raise TypeError(
                f"init must be a function that builds the state, not a {type(init).__name__}. "
                "A state that is already built goes in `like`, with no init."
            )
        options, read = self._loader(like, load_args)
        self._background.settle(upload="all")
        with Operation("resume", self._store.url) as operation, together(options) as group:
            operation.emit("read")
            tier = self._tier if options.collective == self._options.collective else None
            group.agree(tier is not None, _same_tiers)
            if tier:
                found = tier.resume(read, fallback, options, group)
            else:
                found = resuming.resume(self._store, lambda name: read(name, None), fallback, group)
            operation.step = found.step
        if options.collective == self._options.collective:
            self._seen = {*(self._seen or ()), *found.existing}
        self._retention.damaged.update(found.damaged)
        if found.step is None:
            return resuming.first_state(self._store, like, init, group.index), None
        return found.tree, found.step

    @overload
    def load(self, step: Which, like: None = None, **load_args: Unpack[LoadArgs]) -> Any: ...
    @overload
    def load(self, step: Which, like: T, **load_args: Unpack[LoadArgs]) -> T: ...
    def load(self, step: Which, like: Any = None, **load_args: Unpack[LoadArgs]) -> Any:
        """Load a step by its number, or the "latest" or "best" one. The rest is as in `jaxckpt.load`."""
        options, read = self._loader(like, load_args)
        if isinstance(step, str):
            if step not in ("latest", "best"):
                raise ValueError(f'step must be an integer, "latest" or "best", not {step!r}.')
            if step == "best":
                self._need_best_by()
            self._background.settle(upload="all")
            with together(options) as group:
                chosen = group.agree(None, lambda _: self._choose(step, group.check))
            if chosen is None:
                raise directory.not_found(self._store, step, self._options)
            number, name = chosen
        else:
            number = step_number(step)
            self._background.settle(upload=number)
            name = str(number) if self._web else directory.require(self._store, number, self._options).name
        return resuming.load_step(self._store, number, name, lambda name: read(name, None))

    def steps(self) -> list[int]:
        """The committed steps in ascending order. It first waits for a pending save, but not for uploads."""
        self._background.settle(retention=True)
        # Only process 0 deletes, so the others leave out what it is about to.
        going = self._retention.surplus().steps if process(self._options)[0] else ()
        return [number for number in directory.committed(self._store, self._options) if number not in going]

    def latest_step(self) -> int | None:
        """The highest committed step, or None if there is none."""
        self._background.settle()
        step = directory.latest(self._store)
        return step and step.number

    def best_step(self) -> int | None:
        """The step with the best value of `best_by`, or None if no step has one."""
        self._need_best_by()
        self._background.settle()
        chosen = self._choose("best")
        return chosen and chosen[0]

    def metrics(self, step: SupportsIndex) -> dict[str, float]:
        """A step's metrics, which are empty if it was given none."""
        self._background.settle(upload=(number := step_number(step)))
        return directory.current_metrics(self._store, number, self._options)[1]

    def set_metrics(self, step: SupportsIndex, metrics: Mapping[str, Any]) -> None:
        """Add to a step's metrics, replacing those of the same name. The trainer's retention sees them."""
        self._background.settle(upload=(number := step_number(step)))
        try:
            changes.update_metrics(self._store, number, plain_metrics(metrics), self._options)
        finally:
            self._retention.forget(number)

    def path(self, step: SupportsIndex) -> str:
        """The path or URL at which a step is, or would be, saved."""
        number = step_number(step)
        self._background.settle(upload=number)
        found = None if self._web else directory.find(self._store, number)
        return self._url(found.name if found else str(number))

    def delete(self, step: SupportsIndex) -> None:
        """Delete a step now. With several processes, call it on one."""
        number = step_number(step)
        self._background.settle(upload=number, retention=True)
        found = directory.require(self._store, number, self._options)
        self._retention.forget(number)
        if not changes.delete_by_hand(self._store, found):
            _log.warning("Step %d is deleted, but some files stay in %s.", number, self._url(found.name))

    def watch(self, timeout: float | None = None) -> Iterator[int]:
        """Yield the steps that exist, and then each later one as it commits, in ascending order.

        It ends after `timeout` seconds with no new step, or on SIGTERM inside the `with`.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}.")
        self._background.settle()
        return resuming.watch(self._store, timeout, lambda: Notices.count > self._answered, self._options)

    def wait(self) -> None:
        """Wait for the pending save, uploads, `on_commit` and deletions. Raises if a save or hook failed."""
        self._background.wait()

    def close(self) -> None:
        """`wait`, and stop listening for SIGTERM. A closed manager still reads, but does not save."""
        self._closed = True
        try:
            self.wait()
        finally:
            if self._stop_listening:
                self._stop_listening()
                self._stop_listening = None

    def __enter__(self) -> Self:
        self._closed = False
        self._stop_listening = self._stop_listening or listen()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            _log.error("The last save to %s failed: %s", self._store.url, failure)
            error.add_note(f"The last save failed too, with {type(failure).__name__}: {failure}")

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._store.url!r}>"

    def _ask(self, number: int, *, use: bool) -> _Answer:
        if self._closed:
            raise ValueError("This CheckpointManager is closed. Save inside its `with` block.")
        alone = process(self._options)[1] == 1
        if alone:
            self._background.raise_known_failure()
        answer = self._answer
        # A single process checks again a step that was not due. Several decide each step once, together.
        if answer is None or answer.step != number or (answer.used if use else alone and not answer.due):
            if not alone:
                Notices.poll()
            idle = self._background.idle
            due = self._schedule.due(number, None if alone else functools.partial(share, self._options), idle)
            notices = Notices.count
            answer = _Answer(number, due or notices > self._answered, notices, use)
        self._answer = answer._replace(used=True) if use and not answer.used else answer
        return answer

    def _checked(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        plain, name = plain_metrics(metrics), self._policy.best_by
        if plain and name is not None and name not in plain:
            self._warn_once(
                "best_by is %r, but a step has only the metrics %s. It cannot be best until "
                "set_metrics adds that one.",
                name,
                list(plain),
            )
        return plain

    def _warn_once(self, message: str, *values: object) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning(message, *values)

    def _existing(self) -> set[int]:
        """Every step that may exist. Knowing them spares each save a request to the storage."""
        if self._seen is None:

            def look(tiers: Sequence[bool]) -> tuple[list[int], bool]:
                _same_tiers(tiers)
                return [*directory.entries(self._store, group.check)], bool(self._hook.function)

            with together(self._options) as group:
                steps, self._hooked = group.agree(self._tier is not None, look)
            self._seen = set(steps)
        return self._seen

    def _refuse_existing(self, number: int) -> None:
        def look(_: object) -> None:
            self._retention.wait(group.check)  # it may be deleting this very step
            if step := directory.find(self._store, number):
                raise exists_error(self._store, step)

        self._background.settle(upload=number)
        with together(self._options) as group:
            group.agree(None, look)

    def _raise_hook_failure(self) -> None:
        """On every process, so that they stay in step. It takes a round trip only if there is a hook."""

        def look() -> bool:
            self._hook.raise_failure()
            return self._hook.function is not None

        if self._hooked is not False:
            self._hooked = share(self._options, look)

    def _choose(self, which: str, progress: directory.Progress = None) -> tuple[int, str] | None:
        if which == "best":
            step = directory.best(self._store, self._policy, self._options, progress)
        else:
            step = next(
                directory.newest_first(self._store, directory.entries(self._store, progress), progress), None
            )
        return step and (step.number, step.name)

    def _need_best_by(self) -> None:
        if self._policy.best_by is None:
            raise ValueError('To know the best step, name a metric: CheckpointManager(..., best_by="loss").')

    def _loader(self, like: Any, args: LoadArgs) -> tuple[Options, Load]:
        if unknown := sorted(args.keys() - LoadArgs.__optional_keys__):  # a new run would hide a typo
            raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
        options = or_default(args.pop("options", None) or self._options)

        def load(name: str, opened: Source | None) -> Any:
            return load_from(open_store(self._url(name), options), like, args, options, opened)

        return options, load

    def _url(self, name: str) -> str:
        return f"{self._web}/{name}" if self._web else self._store.where(name)


def _same_tiers(has_local: Sequence[bool]) -> None:
    if len(set(has_local)) > 1:
        raise CoordinationError(
            f"The manager of process {has_local.index(True)} has `local`, and that of process "
            f"{has_local.index(False)} does not.",
            remedy="Pass it on every process, or on none. The folders may differ.",
        )
