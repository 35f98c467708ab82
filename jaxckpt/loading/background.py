"""`load_async`, and the handle that it returns."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar, Unpack, overload

from jaxckpt.devices import hardware
from jaxckpt.errors import CheckpointError, StorageError, entry_point
from jaxckpt.loading.api import Build, LoadArgs, check_arguments, is_shared, load_from, prepare
from jaxckpt.loading.run import Load
from jaxckpt.options import Options, or_default
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import printable
from jaxckpt.runtime.background import Task, start_thread
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import locate, read_store

T = TypeVar("T")
_DROPPED = object()


@entry_point
class LoadHandle(Generic[T]):
    """A load that is running in the background. Dropping the handle stops it."""

    def __init__(self, operation: Operation, reading: Task[Callable[[], T]], options: Options) -> None:
        self._operation, self._reading, self._options = operation, reading, options
        self._lock = threading.Lock()
        self._tree: list[Any] = []
        alive = weakref.ref(self)

        def stop_if_dropped() -> None:
            if alive() is None:
                raise CancelledError

        operation.checks.append(stop_if_dropped)

    def done(self) -> bool:
        """Whether the load has ended, in success or failure."""
        return self._reading.done

    def wait(self, timeout: float | None = None) -> T:
        """The tree, once it is loaded, or raise what made the load fail. Each call gives the same tree.

        After `timeout` seconds it raises `TimeoutError`, and the load goes on.
        """
        if not self._reading.wait(0):
            with progress_bar(f"Loading {self._operation.url}", self._operation, self._options):
                if not self._reading.wait(timeout):
                    url = printable(self._operation.url)
                    raise TimeoutError(f"The load of {url} is still running after {timeout:g} s.")
        with self._lock:
            self._tree = self._tree or [self._reading.result()()]  # builds the tree on the caller's thread
        return self._tree[0]  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        state = "running" if not self.done() else "failed" if self._reading.error else "done"
        return f"<LoadHandle {self._operation.url!r} {state}>"


@overload
def load_async(
    path: str | os.PathLike[str], like: None = None, **load_args: Unpack[LoadArgs]
) -> LoadHandle[Any]: ...
@overload
def load_async(path: str | os.PathLike[str], like: T, **load_args: Unpack[LoadArgs]) -> LoadHandle[T]: ...
@entry_point
def load_async(
    path: str | os.PathLike[str], like: Any = None, **load_args: Unpack[LoadArgs]
) -> LoadHandle[Any]:
    """Start loading in the background. The arguments are those of `load`.

        handle = jaxckpt.load_async("runs/gpt/400", like=state)
        step = jax.jit(train_step).lower(state, batch).compile()
        state = handle.wait()

    It reads the checkpoint's description before it returns, and takes this thread's mesh, default device and
    x64 setting. `like` may then be deleted, except where `select`, `partial` or `resize` keep its values.
    A checkpoint that is missing, damaged or does not fit raises in `wait`.

    With `Options(share_reads=True)` and several processes, it finishes the load before it returns, because
    collectives on a background thread would race with the caller's own.
    """
    check_arguments(like, load_args)
    settings = or_default(load_args.pop("options", None))
    store = locate(path, settings)
    operation = Operation("load", store.url)
    operation.background = True
    prepared: list[tuple[Load, Build]] = []

    def plan(source: Source) -> Source:
        prepared.append(prepare(source, like, load_args, settings, operation))
        return source

    def read(source: Source) -> Callable[[], Any]:
        if not prepared:  # the checkpoint was overwritten, and `source` is the new one
            if like is _DROPPED:
                raise StorageError(
                    f"{store.url} was overwritten while it was being read.", remedy="Load it again."
                )
            plan(source)
        loading, build = prepared.pop()
        return functools.partial(build, loading.run())

    def run() -> Callable[[], Any]:
        with operation, thread_settings:
            return read_store(store, settings, read, opened)

    def fail(error: CheckpointError) -> Callable[[], Any]:
        raise error

    def finished(work: Callable[[], Callable[[], Any]]) -> LoadHandle[Any]:
        (done := Task(work)).run()
        return LoadHandle(operation, done, settings)

    if is_shared(settings):
        try:
            tree = load_from(store, like, load_args, settings)
        except CheckpointError as error:
            return finished(functools.partial(fail, error))
        return finished(lambda: lambda: tree)
    try:
        operation.emit("open")
        with operation.running():
            opened = read_store(store, settings, plan)
    except CheckpointError as error:
        operation.__exit__(None, error, None)
        return finished(functools.partial(fail, error))
    except BaseException:
        operation.emit("dropped")
        raise
    operation.emit("returned")
    if prepared[0][0].fills_arrays:
        like = _DROPPED  # so that the caller can free its arrays during the load
    thread_settings, reading = hardware.thread_settings(), Task(run, f"The load of {store.url}")
    handle = LoadHandle(operation, reading, settings)
    if not start_thread(reading.run, "jaxckpt load"):
        reading.run()
    return handle
