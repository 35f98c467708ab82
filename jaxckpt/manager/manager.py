"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex, TypeVar, Unpack, overload

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, entry_point
from jaxckpt.loading.api import LoadArgs, Resuming, load_from, migrations_of
from jaxckpt.manager import changes, directory, overview, resuming
from jaxckpt.manager.background import Background, same_tiers
from jaxckpt.manager.due import Answer, Decider, Due, Schedule
from jaxckpt.manager.local.tier import Resumed, local_store
from jaxckpt.manager.policy import KeepIf, Policy, plain_metrics, step_number
from jaxckpt.manager.steps import OnCommit
from jaxckpt.options import Options, or_default
from jaxckpt.processes.group import agree, process, together
from jaxckpt.processes.preemption import notices
from jaxckpt.reporting.events import Operation, for_step
from jaxckpt.saving.files import Files
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import read_store
from jaxckpt.storage.locate import open_store

T = TypeVar("T")
Which = SupportsIndex | Literal["latest", "best"]

_log = logging.getLogger("jaxckpt")


@entry_point
class CheckpointManager:
    """Saves a training run as numbered steps in `directory`, deletes old ones, and resumes.

        with jaxckpt.CheckpointManager("runs/gpt", save_every=100, keep_last=3) as manager:
            state, last = manager.resume(state)
            for step in range((last or 0) + 1, 10_001):
                state = train_step(state)
                manager.save(step, state)
                if manager.preempted:
                    break

    A step is kept if any `keep_*` rule keeps it, and all are if none is set. So is the last good step: the
    newest of those with the fewest arrays that hold a NaN or an infinity. With several processes, each
    must call `save`, `resume`, `rewind`, `watch`, and `load` of "latest" or "best", and with `local`,
    `wait`. Any may call the rest.

    Args:
        directory: A folder or URL. Nothing is written there before the first save.
        save_every: Save the steps that are multiples of this, or once this much time has passed, or those
            for which this function is true, or with "continuous" whenever no save is pending. A list of
            those saves when any of them would.
        keep_last: Keep this many of the latest steps.
        keep_every: Keep the steps that are multiples of this, or steps this far apart in time.
        keep_best: Keep this many steps with the best value of the metric `best_by`.
        best_by: The name of a metric. A step without it, or with NaN, is never best.
        best_mode: Whether the lowest ("min") or the highest ("max") value is best. It is needed unless the
            metric's name has "loss" or "error" in it.
        options: See `Options`.
        keep_if: Keep the steps for which `keep_if(step, metrics)` is true, or raises.
        on_commit: Process 0 calls `on_commit(step, stats)` in the background for each step that commits, in
            order, and before the step can be deleted. Its exception is raised as a failed save is.
        local: A fast folder on each host, which need not be shared. Steps are saved there and uploaded to
            `directory` in the background, and `resume` reads from both. A step that a newer one overtakes
            is not uploaded, unless a rule other than `keep_last` keeps it, or no rule is set.
        slim: Globs, as for `select`. A step that is kept is reduced to those leaves in the background, unless
            it is the latest, one of `keep_last`, or the last good step.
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
        best_mode: Literal["min", "max"] | None = None,
        options: Options | None = None,
        keep_if: KeepIf | None = None,
        on_commit: OnCommit | None = None,
        local: str | os.PathLike[str] | None = None,
        slim: str | Sequence[str] | None = None,
    ) -> None:
        self._policy = Policy(
            keep_last=keep_last, keep_every=keep_every, keep_best=keep_best, best_by=best_by,
            best_mode=best_mode, keep_if=keep_if, slim=slim,
        )  # fmt: skip
        if on_commit is not None and not callable(on_commit):
            raise ValueError(
                f"on_commit must be a function of the step and its SaveStats, not {on_commit!r}."
            )
        self._options = or_default(options)
        self._directory, self._store = directory, open_store(directory, self._options)
        self._decider = Decider(Schedule(save_every, time.monotonic), self._options)
        self._new_background = functools.partial(
            Background, self._store, self._policy, on_commit, local_store(local, self._options), self._options
        )
        self._work = self._new_background()
        self._closed = False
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
            overwrite: Replace the step and its metrics if it exists.
        """
        background, number = self._background, step_number(step)
        if background.writer.hooks.inside:
            raise ValueError("on_commit cannot save a step of the manager that called it.")
        with for_step(number), background.lock:
            answer = self._ask(number, use=True)
            if not (answer.due or force):
                return False
            background.save(number, tree, lambda: self._checked(metrics), metadata, files, bool(overwrite))
            if not notices.has_listener(self) and process(Options())[1] == 1:
                self._warn_once(
                    "This CheckpointManager is saving outside a `with` block, so it will not answer SIGTERM. "
                    "Use `with jaxckpt.CheckpointManager(...) as manager:`."
                )
            if self._decider.started(answer):
                background.finish_saves()  # so that `preempted` turns true at the same step on every process
                self._decider.answered(answer)
            return True

    def should_save(self, step: SupportsIndex) -> bool:
        """What `save(step, ...)` will return without `force`. Use it to compute metrics only when needed."""
        with self._background.lock:
            return self._ask(step_number(step), use=False).due

    @property
    def preempted(self) -> bool:
        """Whether a save has committed in answer to SIGTERM, so that the loop should end."""
        return self._decider.preempted

    @property
    def preemption_requested(self) -> bool:
        """Whether SIGTERM has come, for a trainer that calls `save` only when a step is due. Save at once.

        With several processes, each must read it once in every step. It turns true at the same one on all.
        """
        return self._decider.requested()

    @property
    def saving(self) -> bool:
        """Whether a save or an upload is pending. It does not block."""
        return self._background.saving

    def resume(
        self,
        like: T,
        *,
        init: Callable[[], T] | None = None,
        fallback: bool = False,
        migrate: LoadArgs | Sequence[LoadArgs] | None = None,
        **load_args: Unpack[LoadArgs],
    ) -> tuple[T, int | None]:
        """The latest step's tree and number, or `(init() if init else like, None)` if none ever committed.

        A damaged latest step raises `CorruptCheckpointError`, which names the last good one. `fallback=True`
        takes that one with a warning, and the next `save` rewinds to it. `load_args` go to `load`.

        `migrate` is a dict of more such arguments, or a list of them to try in order, for a step that does
        not fit `like` otherwise. Abstract leaves that they leave out come from `init`.
        """
        if init is not None and not callable(init):  # checked now, though only a new run calls it
            raise TypeError(
                f"init must be a function that builds the state, not a {type(init).__name__}. "
                "A state that is already built goes in `like`, with no init."
            )
        background, nonfinite = self._background, list[Sequence[str] | None]()

        def admit(source: Source) -> None:
            if source.manifest and source.manifest.slim:
                raise changes.slim_error(source.store)
            nonfinite.append(source.manifest.nonfinite if source.manifest else None)

        options, read = self._loader(like, load_args, Resuming(migrations_of(migrate, like), init, admit))
        ours = options.collective == self._options.collective  # otherwise the other processes may not be here
        tier = background.tier if ours else None
        background.settle(upload="all")
        with Operation("resume", self._store.url) as operation:
            operation.emit("read")
            agree(options, tier is not None, same_tiers)
            found = resuming.resume(
                self._store, read, tier.for_resume(read, options) if tier else None, fallback, options
            )
            operation.step = found.step
        if ours:
            background.position, background.fell_back_to = (
                found.position,
                found.step if found.fell_back else None,
            )
        if found.step is None:
            return resuming.first_state(self._store, like, init), None
        if not process(options)[0]:
            with contextlib.suppress(CheckpointError):  # the other processes have gone on
                resuming.warn_if_diverged(self._store, found.step, nonfinite[-1], options)
        return found.tree, found.step

    def rewind(self, step: SupportsIndex) -> None:
        """Make `step` the run's latest, so that `resume` returns it. Nothing is deleted.

            manager.rewind(30)
            state, last = manager.resume(state)

        The later steps are set aside: they load by number, but count for nothing else, and saving one's
        number replaces it. Rewinding to one brings it back. With several processes, each must call it.
        """
        background, number = self._background, step_number(step)
        if background.writer.hooks.inside:
            raise ValueError("on_commit cannot rewind the manager that called it.")
        with background.lock:
            background.rewind(number)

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
            resumed = (tier := self._background.tier) and tier.resumed
            if resumed and step == "latest" and (chosen is None or resumed.number >= chosen[0]):
                self._uploaded(resumed.number)  # which raises while it is only in `local`
            if chosen is None:
                raise directory.not_found(self._store, step, self._options)
            number, name = chosen
        else:
            name = self._name(number := self._uploaded(step))
        return resuming.load_step(self._store, number, name, lambda name: read(name, None))

    def steps(self) -> list[int]:
        """The committed steps in ascending order. It first waits for a pending save, but not for uploads."""
        self._background.settle(retention=True)
        # Only process 0 deletes, so the others leave out what it is about to.
        going = self._background.retention.surplus(relist=True).going if process(self._options)[0] else ()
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
        if (resumed := self._only_local(step)) is not None:
            return dict(resumed.metrics)
        return directory.current_metrics(self._store, self._uploaded(step), self._options)[1]

    def metadata(self, step: SupportsIndex) -> Any:
        """What a step was given as `metadata`. No array is read."""
        if (resumed := self._only_local(step)) is not None:
            return resumed.metadata
        name = self._name(number := self._uploaded(step))
        read = lambda name: read_store(self._store.child(name), self._options, lambda source: source.metadata)  # noqa: E731
        return resuming.load_step(self._store, number, name, read)

    def set_metrics(self, step: SupportsIndex, metrics: Mapping[str, Any]) -> None:
        """Add to a step's metrics, replacing those of the same name. The trainer's retention sees them."""
        number = self._uploaded(step)
        try:
            changes.update_metrics(self._store, number, plain_metrics(metrics), self._options)
        finally:
            self._background.retention.known.forget(number)

    def path(self, step: SupportsIndex) -> str:
        """The path or URL at which a step is, or would be, saved."""
        self._background.settle(upload=(number := step_number(step)))
        if self._is_web:  # as it was given, with any signature
            base, mark, query = str(self._directory).partition("?")
            return f"{base.rstrip('/')}/{number}{mark}{query}"
        found = directory.find(self._store, number)
        return self._store.where(found.name if found else str(number))

    def delete(self, step: SupportsIndex) -> None:
        """Delete a step now, even one that is set aside. With several processes, call it on one."""
        number = self._uploaded(step)
        self._background.settle(retention=True)
        found = directory.require(self._store, number, self._options)
        self._background.retention.known.forget(number)
        changes.delete_by_hand(self._store, found)

    def watch(self, timeout: float | None = None, *, latest: bool = False) -> Iterator[int]:
        """Yield the steps that exist, and then each later one as it commits, in ascending order.

        It ends after `timeout` seconds with no new step, or on SIGTERM inside the `with`. With `latest`, it
        skips to the newest step each time, for an evaluator that is slower than the trainer.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}.")
        self._background.settle()
        return resuming.watch(self._store, timeout, latest, self._decider.noticed, self._options)

    def wait(self) -> None:
        """Wait for the pending save, uploads, `on_commit` and retention. Raises if a save or hook failed.

        With `local`, it first uploads the steps that an earlier job left, so every process must call it.
        """
        tier = self._background.tier
        self._background.wait(
            take_over=bool(tier and (tier.left_waiting or not tier.surveyed or self._background.alone))
        )

    def close(self) -> None:
        """`wait`, and stop listening for SIGTERM. A closed manager still reads, but does not save."""
        self._close(None)

    def __enter__(self) -> Self:
        if self._closed:
            self._background.forget_position()
        self._closed = False
        notices.listen(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._store.url!r}>"

    def _repr_html_(self) -> str:
        return overview.html(self._store, self.saving, self._options)

    @property
    def _background(self) -> Background:
        if self._work.process_id != os.getpid():  # what was pending at a fork goes on only in the parent
            self._work = self._new_background()
        return self._work

    @property
    def _is_web(self) -> bool:
        return self._store.url.startswith(("http://", "https://"))

    def _close(self, error: BaseException | None) -> None:
        """`error` is the one that ends the `with` block, which the other processes may not have."""
        self._closed, background, failure = True, self._background, error
        try:
            background.wait(take_over=bool(background.tier and background.tier.left_waiting and not error))
        except Exception as raised:
            if error is None:
                failure = raised
                raise
            _log.error("The last save to %s failed: %s", self._store.url, raised)
            error.add_note(f"The last save failed too, with {type(raised).__name__}: {raised}")
        finally:
            if background.tier:
                background.tier.let_go()
            notices.stop_listening(self, self._options, failure)

    def _ask(self, number: int, *, use: bool) -> Answer:
        if self._closed:
            raise ValueError("This CheckpointManager is closed. Save inside its `with` block.")
        if (background := self._background).alone:
            background.raise_known_failure()
        return self._decider.ask(number, use=use, idle=background.idle)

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

    def _only_local(self, step: SupportsIndex) -> Resumed | None:
        return tier.only_local(step_number(step)) if (tier := self._background.tier) else None

    def _uploaded(self, step: SupportsIndex) -> int:
        """The number of a step, once any save and upload of it have ended."""
        self._background.settle(upload=(number := step_number(step)))
        if self._only_local(number) or self._background.is_stranded(number):
            raise CheckpointNotFoundError(
                f"Step {number} is only in the hosts' local folders, and not yet in {self._store.url}.",
                remedy="To upload it, call `wait` on every process.",
            )
        return number

    def _name(self, number: int) -> str:
        return str(number) if self._is_web else directory.require(self._store, number, self._options).name

    def _choose(self, which: str, progress: directory.Progress = None) -> tuple[int, str] | None:
        if which == "best":
            step = directory.best(self._store, self._policy, self._options, progress)
        else:
            listed = directory.listing(self._store, progress)
            step = next(directory.newest_first(self._store, listed, progress), None)
        return step and (step.number, step.name)

    def _need_best_by(self) -> None:
        if self._policy.best_by is None:
            raise ValueError('To know the best step, name a metric: CheckpointManager(..., best_by="loss").')

    def _loader(
        self, like: Any, args: LoadArgs, resume: Resuming | None = None
    ) -> tuple[Options, resuming.Load]:
        if unknown := sorted(args.keys() - LoadArgs.__optional_keys__):  # a new run would hide a typo
            raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
        options, store = or_default(args.pop("options", None) or self._options), self._store
        if options is not self._options:
            store = open_store(self._directory if "://" in store.url else store.url, options)

        def load(name: str, opened: Source | None) -> Any:
            return load_from(store.child(name), like, args, options, opened, resume)

        return options, load
