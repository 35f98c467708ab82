"""Reads a step from this host's local files, and from the directory where those are missing or damaged."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format.manifest import Manifest
from jaxckpt.options import Options
from jaxckpt.sources.base import Source, unchecked
from jaxckpt.sources.chunked import ChunkReader
from jaxckpt.sources.own import own_source, stored_array
from jaxckpt.storage.base import Pending, Queue, Read, Store

_log = logging.getLogger("jaxckpt")


def local_source(
    store: Store,
    options: Options,
    manifest: Manifest,
    holders: Sequence[npt.NDArray[np.int32]] | None,
    *,
    run: Store,
    keys: Mapping[str, str],
    committed: bool,
) -> Source:
    """`store` is the step's folder in the directory, where it need not be `committed` yet.

    `keys` has, for each file that this process holds, its key below `run`.
    """
    own, stored = own_source(store, options, manifest), functools.partial(stored_array, manifest)
    return dataclasses.replace(
        own,
        holders=holders,
        start_reader=lambda: ChunkReader(
            store, options, stored, cast(Queue, _Queue(store, run, keys, committed))
        ),
        check_stored=unchecked,  # its files are on other hosts too
        check_largest=unchecked,
        check_current=own.check_current if committed else unchecked,
    )


class _Queue:
    """Tries the local files first."""

    def __init__(self, store: Store, run: Store, keys: Mapping[str, str], committed: bool) -> None:
        self._keys, self.committed = keys, committed
        self._local = run.queue()
        self.directory = store.queue()
        self.warned = False

    def read(self, jobs: Sequence[Read]) -> Pending[None]:
        keys = self._keys
        # One call for each, so that a failure says which job failed, and that it has let go of its memory.
        here = [(job, self._local.read([job._replace(key=keys[job.key])])) for job in jobs if job.key in keys]
        return _Reads(self, here, self.directory.read([job for job in jobs if job.key not in keys]))

    def close(self) -> None:
        self._local.close()
        self.directory.close()


class _Reads(NamedTuple):
    queue: _Queue
    here: list[tuple[Read, Pending[None]]]
    elsewhere: Pending[None]

    def result(self) -> None:
        failed = []
        for job, reading in self.here:
            try:
                reading.result()
            except (CorruptCheckpointError, StorageError) as error:
                if not self.queue.committed:
                    raise CorruptCheckpointError(error.problem, leaf=job.leaf, file=error.file) from error
                if not self.queue.warned:
                    self.queue.warned = True
                    _log.warning("Some local files fail, so the directory's are read. %s", error.problem)
                failed.append(job)
        if failed:
            self.queue.directory.read(failed).result()
        self.here.clear()
        self.elsewhere.result()
