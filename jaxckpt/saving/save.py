"""`save` and `save_async`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from jaxckpt import memory
from jaxckpt.options import Options, or_default
from jaxckpt.progress import progress_bar
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.contents import Contents
from jaxckpt.saving.handle import Outcome, SaveHandle, SaveStats
from jaxckpt.saving.snapshot import take_snapshot
from jaxckpt.saving.survey import survey
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store
from jaxckpt.team import Team, join


class Escort(Protocol):
    """Work around a background save, on the save's own thread, so that it too finishes at exit."""

    def before(self, check: Callable[[], None]) -> None:
        """On process 0, before anything is written. `check` is `Team.check`."""

    def begun(self, attempt: str) -> None:
        """On process 0, once the attempt has its id. A failure here or in `before` fails the save."""

    def ended(self, committed: bool) -> None:
        """Before anyone who waits for the save is woken. It must not raise."""

    def after(self) -> None:
        """Once they have been."""


def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    options: Options | None = None,
) -> SaveStats:
    """Save `tree` at `path`, and return once it is durable.

        jaxckpt.save("runs/gpt/final", {"params": params, "opt": opt_state, "step": 400})

    With several processes, each makes the same call. If the save fails, what was at `path` is still there.

    Args:
        path: A folder, or a `file://`, `s3://` or `gs://` URL.
        tree: A pytree of arrays and plain values, or a Flax or Equinox object.
        overwrite: Replace a checkpoint that is already at `path`, in one atomic step.
        metadata: Plain values to keep beside the tree, which `inspect` returns.
        options: See `Options`.
    """
    began = time.perf_counter()
    attempt = _prepare(path, tree, overwrite, metadata, or_default(options))
    with _bar(attempt):
        nbytes = attempt.run()
    seconds = time.perf_counter() - began
    return _stats(attempt, nbytes, seconds, seconds)


def save_async(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    options: Options | None = None,
) -> SaveHandle:
    """Start saving `tree` in the background. The arguments are those of `save`.

        handle = jaxckpt.save_async("runs/gpt/400", state)
        state = train_step(state, batch)  # may donate `state`
        handle.wait()

    Once it returns, any array may be donated, deleted or overwritten. It blocks while it writes what does
    not fit in `Options.memory_limit`. A tree that cannot be saved raises here, and any other failure in
    `wait`. A pending save finishes before the interpreter exits.
    """
    return start_save(path, tree, overwrite, metadata, or_default(options))


def start_save(
    path: str | os.PathLike[str],
    tree: Any,
    overwrite: bool,
    metadata: Any,
    options: Options,
    escort: Escort | None = None,
) -> SaveHandle:
    """`save_async`, with room for an escort."""
    began = time.perf_counter()
    attempt = _prepare(path, tree, overwrite, metadata, options, escort)
    outcome = Outcome(attempt.store.url)
    handle = SaveHandle(outcome, lambda: _bar(attempt))
    returned = threading.Event()
    blocked = 0.0

    def run() -> None:
        # Work that begins at once would take the GIL from a caller that is about to leave.
        if complete:
            returned.wait()
        result: Callable[[], SaveStats] | BaseException
        try:
            nbytes = attempt.run()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold buffers
            result = error
        else:
            seconds = time.perf_counter() - began
            result = lambda: _stats(attempt, nbytes, min(blocked, seconds), seconds)  # noqa: E731
        try:
            if escort:
                escort.ended(not isinstance(result, BaseException))
        finally:
            outcome.end(result)
        if escort:
            escort.after()

    thread = threading.Thread(target=run, name="jaxckpt save", daemon=False)  # so that exit waits for it
    try:
        attempt.turn.join()
        complete = take_snapshot(attempt.contents, memory.memory_limit(attempt.options) - 2 * attempt.window)
        thread.start()
        if not complete:
            with _bar(attempt):
                attempt.released.wait()
        blocked = time.perf_counter() - began
        returned.set()
    except BaseException as error:
        outcome.collected = True
        if thread.ident is None:
            attempt.abandon(error)
        else:
            attempt.team.cancel()
        returned.set()
        raise
    return handle


class _Escorted(Attempt):
    def __init__(
        self, store: Store, contents: Contents, team: Team, overwrite: bool, options: Options, escort: Escort
    ) -> None:
        super().__init__(store, contents, team, overwrite, options)
        self._escort = escort

    def _begin(self) -> str:
        self._escort.before(self.team.check)
        attempt = super()._begin()
        self._escort.begun(attempt)
        return attempt


def _prepare(
    path: str | os.PathLike[str],
    tree: Any,
    overwrite: bool,
    metadata: Any,
    options: Options,
    escort: Escort | None = None,
) -> Attempt:
    team = join(options)  # first, so that the others hear at once if this process refuses its tree
    try:
        store = open_store(path, options)
        parts = store, survey(tree, metadata, team, options), team, bool(overwrite), options
        return _Escorted(*parts, escort) if escort else Attempt(*parts)
    except BaseException as error:
        team.fail(error)
        team.close()
        raise


def _bar(attempt: Attempt) -> contextlib.AbstractContextManager[None]:
    return progress_bar(f"Saving {attempt.store.url}", attempt.total, attempt.done, attempt.options)


def _stats(attempt: Attempt, nbytes: int, blocked: float, total: float) -> SaveStats:
    store = attempt.store
    return SaveStats(
        path=store.url, nbytes=nbytes, blocked_seconds=blocked, total_seconds=total, engine=store.engine
    )
