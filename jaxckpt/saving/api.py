"""`save` and `save_async`."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt.options import Options, or_default
from jaxckpt.processes.group import ProcessGroup, join
from jaxckpt.reporting.events import Listener, Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.describe import describe_save
from jaxckpt.saving.files import Files
from jaxckpt.saving.handle import Outcome, SaveHandle, SaveStats
from jaxckpt.saving.payload import TreePayload
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

MakeAttempt = Callable[[Store, TreePayload, ProcessGroup, bool, Operation], Attempt]


def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    files: Files | None = None,
    options: Options | None = None,
) -> SaveStats:
    """Save `tree` at `path`, and return once it is durable.

        jaxckpt.save("runs/gpt/final", {"params": params, "opt": opt_state, "step": 400})

    With several processes, each makes the same call. If the save fails, what was at `path` is still there.

    Args:
        path: A folder, or a `file://`, `s3://`, `gs://` or `az://` URL.
        tree: A pytree of arrays and plain values, or a Flax or Equinox object.
        overwrite: Replace a checkpoint that is already at `path`, in one atomic step.
        metadata: Plain values to keep beside the tree, which `inspect` returns.
        files: Files to commit with the tree, by relative name: `bytes`, text, or the `pathlib.Path` of a file
            or folder. `inspect(path).files` says where each is. With several processes they are process 0's.
        options: See `Options`.
    """
    began = time.perf_counter()
    attempt, payload = _prepare(path, tree, overwrite, metadata, files, or_default(options))
    try:
        with attempt.operation, _bar(attempt):
            _stage(attempt, payload, background=False)
            nbytes = attempt.run()
    except BaseException as error:
        attempt.abandon(error)
        raise
    seconds = time.perf_counter() - began
    return _stats(attempt, nbytes, seconds, seconds)


def save_async(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    files: Files | None = None,
    options: Options | None = None,
) -> SaveHandle:
    """Start saving `tree` in the background. The arguments are those of `save`.

        handle = jaxckpt.save_async("runs/gpt/400", state)
        state = train_step(state, batch)  # may donate `state`
        handle.wait()

    Once it returns, any array or file may be donated, deleted or overwritten. It blocks while it writes what
    does not fit in `Options.memory_limit`, or a file over 64 MiB. A tree that cannot be saved raises here,
    and any other failure in `wait`. A pending save finishes before the interpreter exits.
    """
    return start_save(path, tree, overwrite, metadata, files, or_default(options))


def start_save(
    path: str | os.PathLike[str],
    tree: Any,
    overwrite: bool,
    metadata: Any,
    files: Files | None,
    options: Options,
    listeners: Sequence[Listener] = (),
    make_attempt: MakeAttempt = Attempt,
) -> SaveHandle:
    """`save_async`, with listeners."""
    began = time.perf_counter()
    attempt, payload = _prepare(path, tree, overwrite, metadata, files, options, listeners, make_attempt)
    attempt.operation.background = True
    outcome = Outcome(attempt.store.url)
    handle = SaveHandle(outcome, lambda: _bar(attempt))
    returned = threading.Event()
    blocked, complete = math.inf, False

    def run() -> None:
        # Starting now would compete for the GIL with the caller, which is about to return.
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
            attempt.operation.emit("ended", result if isinstance(result, BaseException) else None)
        finally:
            outcome.end(result)
        attempt.operation.emit("finished", None if isinstance(result, BaseException) else result())

    if not threading.main_thread().is_alive():  # as in an `atexit` hook, after which nothing joins a thread
        run()
        return handle
    try:
        complete = _stage(attempt, payload, background=True)
        attempt.operation.emit("staged")
        attempt.lock.run_later(run)
        if not complete:
            with _bar(attempt):
                payload.released.wait()
        blocked = time.perf_counter() - began
        attempt.operation.emit("returned")
        returned.set()
    except BaseException as error:
        outcome.collected = True
        attempt.operation.emit("dropped")
        if attempt.lock.withdraw():
            attempt.abandon(error)
        else:
            attempt.group.cancel()
        returned.set()
        raise
    return handle


@gc_paused()
def _prepare(
    path: str | os.PathLike[str],
    tree: Any,
    overwrite: bool,
    metadata: Any,
    files: Files | None,
    options: Options,
    listeners: Sequence[Listener] = (),
    make_attempt: MakeAttempt = Attempt,
) -> tuple[Attempt, TreePayload]:
    """Describe the tree and plan its files."""
    operation = None
    group = join(options)  # first, so that the others hear at once if this process refuses its tree
    try:
        store = open_store(path, options)
        if store.url.lower().endswith(".safetensors") and not group.index:
            logging.getLogger("jaxckpt").warning(
                "%s will be a folder in jaxckpt's own format. For a safetensors file, call jaxckpt.export.",
                store.url,
            )
        operation = Operation("save", store.url, listeners)
        operation.emit("describe")
        payload = TreePayload(*describe_save(tree, metadata, files, store, group, options))
        return make_attempt(store, payload, group, bool(overwrite), operation), payload
    except BaseException as error:
        group.fail(error)
        group.close()
        if operation:
            operation.emit("dropped")
        raise


def _stage(attempt: Attempt, payload: TreePayload, *, background: bool) -> bool:
    attempt.operation.emit("stage")
    with gc_paused():
        return payload.staging.snapshot(payload.plan, background=background)


def _bar(attempt: Attempt) -> contextlib.AbstractContextManager[None]:
    return progress_bar(f"Saving {attempt.store.url}", attempt.operation, attempt.payload.options)


def _stats(attempt: Attempt, nbytes: int, blocked: float, total: float) -> SaveStats:
    store = attempt.store
    return SaveStats(
        path=store.url, nbytes=nbytes, blocked_seconds=blocked, total_seconds=total, engine=store.engine
    )
