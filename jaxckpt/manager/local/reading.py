"""Reads a step from the hosts' local folders, and from the directory where those are missing or damaged."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.chunks import OWN_FILE
from jaxckpt.format.manifest import Manifest, attempt_of, decode_manifest
from jaxckpt.manager.local.folders import LocalStep, is_shortage
from jaxckpt.manager.local.survey import Found
from jaxckpt.options import Options
from jaxckpt.plan.boxes import grid_shape
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving import copies
from jaxckpt.saving.portion import Portion
from jaxckpt.sources.base import ANY_PROCESS, Later, Source, unchecked
from jaxckpt.sources.chunked import ChunkReader
from jaxckpt.sources.own import own_source, stored_array
from jaxckpt.storage.base import Pending, Queue, Read, Store

_log = logging.getLogger("jaxckpt")


def open_local(
    store: Store, run: Store, found: Found, step: LocalStep, options: Options, group: ProcessGroup
) -> tuple[Source | None, Mapping[str, float]]:
    """On every process: the step and its metrics. `store` is its folder in the directory.

    There is no source if the directory's step has changed since the survey, or is to be loaded the usual way.
    """
    where = store.where(layout.MANIFEST)

    def describe(values: Sequence[Any]) -> tuple[bytes, bytes, Mapping[str, float]] | None:
        if found.committed:
            data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES) or b""
            if not layout.same_origin(attempt_of(data), found.attempt):
                return None
        else:
            _, data = step.manifest(found.attempt, [reports for reports, _ in values])
        try:
            manifest = decode_manifest(data, where)
        except CorruptCheckpointError:  # which an ordinary load reports
            return None
        if manifest.slim:
            return None
        holders = _holders(manifest, found, [chunks for _, chunks in values])
        return zlib.compress(data, 1), zlib.compress(holders.tobytes(), 1), step.metrics

    own_files = [item for _, portion in step.held for item in _own_files(portion)]
    if (agreed := group.agree([[] if found.committed else step.reports(), own_files], describe)) is None:
        return None, {}
    with gc_paused():
        manifest = decode_manifest(zlib.decompress(agreed[0]), where)
    rows, first = np.frombuffer(zlib.decompress(agreed[1]), np.int32), manifest.first_row
    holders = [
        rows[start:stop].reshape(grid_shape(record.shape, record.chunk_shape))
        for record, (start, stop) in zip(
            manifest.arrays if group.count > 1 else (), itertools.pairwise(first)
        )
    ]
    keys = {
        layout.in_attempt(file.key, manifest.attempt): f"{folder.name}/{file.key}"
        for folder, portion in step.held
        for file in copies.files_of_portion(portion, found.attempt)
    }
    own, stored = own_source(store, options, manifest), functools.partial(stored_array, manifest)
    source = dataclasses.replace(
        own,
        holders=holders if group.count > 1 else None,
        start_reader=lambda: ChunkReader(
            store, options, stored, cast(Queue, _Queue(store, run, keys, found.committed))
        ),
        check_stored=unchecked,  # its files are on other hosts too
        check_largest=unchecked,
        check_current=own.check_current if found.committed else unchecked,
    )
    return source, agreed[2]


class _Queue:
    """Tries the local files first. `keys` has, for each file that this process holds, its key below `run`."""

    def __init__(self, store: Store, run: Store, keys: Mapping[str, str], committed: bool) -> None:
        self._keys, self._committed = keys, committed
        self._local, self._directory = run.queue(), store.queue()
        self._warned = False

    def read(self, jobs: Sequence[Read]) -> Pending[None]:
        keys, by_file = self._keys, dict[str, list[Read]]()
        for job in jobs:
            if job.key in keys:
                by_file.setdefault(keys[job.key], []).append(job)
        # One call for each file, so that a failure says which, and that its reads have ended.
        here = [
            (some, self._local.read([job._replace(key=key) for job in some])) for key, some in by_file.items()
        ]
        elsewhere = self._directory.read([job for job in jobs if job.key not in keys])
        return Later(functools.partial(self._finish, here, elsewhere))

    def close(self) -> None:
        self._local.close()
        self._directory.close()

    def _finish(self, here: list[tuple[list[Read], Pending[None]]], elsewhere: Pending[None]) -> None:
        failed = []
        for jobs, reading in here:
            try:
                reading.result()
            except (CorruptCheckpointError, StorageError) as error:
                if not self._committed:
                    if is_shortage(error):
                        raise
                    raise CorruptCheckpointError(error.problem, leaf=error.leaf, file=error.file) from error
                if not self._warned:
                    self._warned = True
                    _log.warning("Some local files fail, so the directory's are read. %s", error.problem)
                failed += jobs
        if failed:
            self._directory.read(failed).result()
        here.clear()
        elsewhere.result()


def _own_files(portion: Portion) -> list[tuple[str, bytes]]:
    """For each array with a file for each chunk: its Zarr path, and the numbers of the portion's chunks."""
    places = portion.places[np.argsort(portion.places[:, 0], kind="stable")]
    arrays, starts = np.unique(places[:, 0], return_index=True)
    numbers = zip(arrays.tolist(), np.split(places[:, 1], starts[1:]))
    return [(zarr, each.tobytes()) for array, each in numbers if (zarr := portion.records[array].zarr)]


def _holders(manifest: Manifest, found: Found, own_files: Sequence[Any]) -> npt.NDArray[np.int32]:
    """For each row of the chunk table, the process that has its file."""
    of_packs = [found.holders.get(layout.pack_process(name), ANY_PROCESS) for name, _ in manifest.packs]
    holders = np.insert(np.array(of_packs, np.int32), OWN_FILE, ANY_PROCESS)[manifest.chunks.file]
    first = {record.zarr: row for record, row in zip(manifest.arrays, manifest.first_row)}
    for process, arrays in enumerate(own_files):
        for zarr, numbers in arrays:
            holders[first[zarr] + np.frombuffer(numbers, "<u4").astype(np.intp)] = process
    return holders
