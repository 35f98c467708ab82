"""Makes a process fail or block in a chosen phase of a save. A save's folder is named for its phase."""

import contextlib
import errno
import threading
from pathlib import Path

import jax

import jaxckpt
from jaxckpt.reporting import events
from tests.hosts.trees import state

EVERYONES = ["compare", "begin", "write", "sync"]
LEADERS = ["merge", "commit"]  # process 0 alone has these

_patches = contextlib.ExitStack()
_handles = {}
_released = threading.Event()


def phases(victim):
    return EVERYONES + (LEADERS if victim == 0 else [])


def inject(fault):
    """Call `fault(phase)` once in each save, as it enters the phase that its folder is named for."""

    def listen(event):
        if event.operation.kind == "save" and event.name == Path(event.operation.url).name:
            fault(event.name)

    _patches.enter_context(events.listening(listen))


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
