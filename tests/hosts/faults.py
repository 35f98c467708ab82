"""Makes a process fail or block in a chosen phase of a save. A save's folder is named for its phase."""

import contextlib
import errno
import functools
import threading
from pathlib import Path
from unittest import mock

import jax

import jaxckpt
from jaxckpt.saving import attempt
from jaxckpt.saving.writer import Writer
from jaxckpt.storage.local import LocalStore
from tests.hosts.trees import state

EVERYONES = ["compare", "begin", "write", "sync"]
LEADERS = ["merge", "publish"]  # process 0 alone has these

_patches = contextlib.ExitStack()
_thread = threading.local()
_handles = {}
_released = threading.Event()


def phases(victim):
    return EVERYONES + (LEADERS if victim == 0 else [])


def inject(fault):
    """Call `fault(phase)` once in each save, as it enters the phase that its folder is named for."""

    def before(owner, name, action):
        original = getattr(owner, name)

        def patched(*args, **kwargs):
            action(*args)
            return original(*args, **kwargs)

        _patches.enter_context(mock.patch.object(owner, name, patched))

    def enter(phase, *_):
        if getattr(_thread, "phase", None) == phase:
            _thread.phase = None
            fault(phase)

    before(attempt.Attempt, "run", lambda self, *_: setattr(_thread, "phase", Path(self.store.url).name))
    for phase, owner, name in [
        ("compare", attempt, "check_agreement"),
        ("begin", LocalStore, "exists") if jax.process_index() else ("begin", attempt.Attempt, "_begin"),
        ("write", Writer, "_start"),
        ("sync", LocalStore, "sync"),
        ("merge", attempt, "merge"),
        ("publish", LocalStore, "publish"),
    ]:
        before(owner, name, functools.partial(enter, phase))


def heal():
    _released.set()
    _patches.close()


def start(folder, names, overwrite=False, **options):
    tree = state(8)
    for name in names:
        _handles[name] = jaxckpt.save_async(
            folder / name, tree, overwrite=overwrite, options=jaxckpt.Options(**options)
        )


def start_failing(folder, victim):
    def full_disk(phase):
        raise jaxckpt.StorageError(errno.ENOSPC, f"No space left in {phase}")

    if jax.process_index() == victim:
        inject(full_disk)
    start(folder, phases(victim), overwrite=True)


def block():
    """Block saves until `heal`. Returns a semaphore that each releases as it blocks."""
    blocked = threading.Semaphore(0)
    _released.clear()
    inject(lambda phase: (blocked.release(), _released.wait()))
    return blocked


def start_blocked(folder, victim, timeout):
    """Start a save for each phase. The victim returns once it is blocked in all of them."""
    if jax.process_index() == victim:
        blocked = block()
    start(folder, phases(victim), timeout=timeout)
    if jax.process_index() == victim:
        assert all(blocked.acquire(timeout=30) for _ in phases(victim))
    else:
        start(folder, ["arrive"], timeout=timeout)


def finish():
    """The `SaveStats` or the error of each save that was started."""
    outcomes = {}
    while _handles:
        name, handle = _handles.popitem()
        try:
            outcomes[name] = handle.wait()
        except jaxckpt.CheckpointError as error:
            outcomes[name] = error
    return outcomes
