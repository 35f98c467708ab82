"""The native engine's queue: passes jobs to the extension's threads, and words their failures."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxckpt.options import Options
from jaxckpt.reporting import events
from jaxckpt.runtime import memory
from jaxckpt.runtime.host import usable_cores
from jaxckpt.storage.base import Pending, Read, Store, Write, damaged
from jaxckpt.storage.failures import storage_error

if TYPE_CHECKING:
    from jaxckpt import _native

_SCRATCH = 2 * 2**20  # for each thread


class Direct(enum.IntEnum):
    """When to bypass the page cache: `enum direct` in native/files.h."""

    NEVER = 0
    WHERE_FASTER = 1
    WHERE_ALLOWED = 2


class _Problem(enum.IntEnum):
    """`enum problem` in native/pool.h."""

    CANCELLED = 1
    OS_ERROR = 2
    MISSING = 3
    NOT_A_FILE = 4
    TOO_SHORT = 5
    WRONG_CRC = 6


@functools.cache
def available() -> bool:
    """Whether the extension was built, and loads."""
    try:
        importlib.import_module("jaxckpt._native")
    except ImportError:
        return False
    return True


class NativeQueue:
    """The `Queue` of `store`, whose files are in the folder `root`."""

    def __init__(
        self, store: Store, root: str, options: Options, *, direct: Direct = Direct.WHERE_FASTER
    ) -> None:
        self._store = store
        threads = options.threads or min(_default_threads(), max(memory.window(options) // _SCRATCH, 2))
        self._queue = _start(root, threads, direct)
        events.count_moved(self)

    @property
    def moved(self) -> int:
        return self._queue.moved()

    def write(self, jobs: Sequence[Write]) -> Pending[list[bytes]]:
        store, keys = self._store, [job.key for job in jobs]

        def failure(problem: int, job: int, detail: int) -> Exception:
            return _os_failure(detail, store.where(keys[job]), "write")

        return _Batch(self._queue, self._queue.write(jobs), failure)

    def read(self, jobs: Sequence[Read]) -> Pending[None]:
        # Not the jobs themselves, which would keep their buffers alive.
        store, names = self._store, [(job.key, job.leaf, job.offset + job.length) for job in jobs]

        def failure(problem: int, job: int, detail: int) -> Exception:
            key, leaf, needed = names[job]
            if problem == _Problem.OS_ERROR:
                return _os_failure(detail, store.where(key), "read")
            words = {
                _Problem.MISSING: "is missing",
                _Problem.NOT_A_FILE: "is not a regular file",
                _Problem.TOO_SHORT: f"is too short: it has {detail:,} bytes, and needs {needed:,}",
                _Problem.WRONG_CRC: f"has a wrong checksum in the block at byte {detail:,}",
            }
            return damaged(store, key, leaf, words[_Problem(problem)])

        return _Batch(self._queue, self._queue.read(jobs), failure)

    def close(self) -> None:
        self._queue.close()


def sync_folders(paths: Sequence[str]) -> None:
    """Make the names in these folders durable. Syncs that run together share the filesystem's commits."""
    if not paths:
        return
    with contextlib.closing(_start("", min(len(paths), _default_threads()), Direct.NEVER)) as queue:
        problem, job, detail, _ = queue.wait(queue.sync(paths))
    if problem:
        raise _os_failure(detail, paths[job], "sync")


@dataclass(frozen=True)
class _Batch:
    queue: _native.Queue
    ticket: _native.Ticket
    failure: Callable[[int, int, int], Exception]

    def result(self) -> Any:
        problem, job, detail, value = self.queue.wait(self.ticket)
        if problem == _Problem.CANCELLED:
            raise CancelledError("The queue was closed before this work was done.")
        if problem:
            raise self.failure(problem, job, detail)
        return value


def _start(root: str, threads: int, direct: Direct) -> _native.Queue:
    from jaxckpt import _native

    try:
        return _native.Queue(root, threads, direct)
    except OSError as error:
        raise storage_error(error, root, "start threads for") from error


def _default_threads() -> int:
    # Threads mostly wait on storage, so there are more than cores. On two cores, 8 left a disk idle
    # while they checked blocks, and 16 cost no more CPU time. Larger hosts' storage wants a deeper queue.
    threads = min(max(2 * usable_cores(), 16), 32)
    # Each holds one file open, and the process may have several queues. -1 means no limit.
    descriptors = os.sysconf("SC_OPEN_MAX")
    return threads if descriptors < 0 else min(threads, max(descriptors // 16, 1))


def _os_failure(number: int, where: str, action: str) -> Exception:
    return storage_error(OSError(number, os.strerror(number)), where, action)
