"""Opens a step that is spread over the hosts' local folders. Every process must take part."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CoordinationError, CorruptCheckpointError
from jaxckpt.format import layout, limits
from jaxckpt.format.chunks import OWN_FILE
from jaxckpt.format.manifest import Manifest, attempt_of, decode_manifest
from jaxckpt.manager.local.source import local_source
from jaxckpt.manager.local.steps import LocalStep, in_order
from jaxckpt.manager.local.survey import Found
from jaxckpt.options import Options
from jaxckpt.plan.boxes import grid_shape
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving import copies
from jaxckpt.saving.portion import Portion
from jaxckpt.sources.base import ANY_PROCESS, Source
from jaxckpt.storage.base import Store


def open_local(
    store: Store, run: Store, found: Found, step: LocalStep, options: Options, group: ProcessGroup
) -> Source | None:
    """`store` is the step's folder in the directory. None if that has lost the step since the survey."""
    where, failures = store.where(layout.MANIFEST), list[Exception]()

    def describe(values: Sequence[Any]) -> tuple[bytes, bytes] | None:
        if found.committed:
            data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES) or b""
            if not layout.same_origin(attempt_of(data), found.attempt):
                return None
        else:
            assert step.first is not None
            data, _ = step.first.manifest(found.attempt, in_order([reports for reports, _ in values]))
        try:
            holders = _holders(decode_manifest(data, where), found, [chunks for _, chunks in values])
        except CorruptCheckpointError:  # which an ordinary load reports
            return None
        return zlib.compress(data, 1), zlib.compress(holders.tobytes(), 1)

    def answer(values: Sequence[Any]) -> tuple[bytes, bytes] | str | None:
        """The caller goes on using the group after a failure, so the round must end on every process."""
        try:
            return describe(values)
        except Exception as error:
            failures.append(error)
            return f"Process 0 failed with {type(error).__name__}: {error}"

    portions = [saved.portion for saved in step.held]
    reports = [] if found.committed else step.reports()
    agreed = group.agree([reports, [item for portion in portions for item in _own_files(portion)]], answer)
    if isinstance(agreed, str):
        raise failures.pop() if failures else CoordinationError(agreed)
    if agreed is None:
        return None
    with gc_paused():
        manifest = decode_manifest(zlib.decompress(agreed[0]), where)
    rows, first = np.frombuffer(zlib.decompress(agreed[1]), np.int32), manifest.first_row
    grids = [
        rows[start:stop].reshape(grid_shape(record.shape, record.chunk_shape))
        for record, (start, stop) in zip(manifest.arrays, itertools.pairwise(first))
    ]
    keys = {
        layout.in_attempt(file.key, manifest.attempt): f"{saved.folder.name}/{file.key}"
        for saved in step.held
        for file in copies.files_of_portion(saved.portion, found.attempt)
    }
    holders = grids if group.count > 1 else None
    return local_source(store, options, manifest, holders, run=run, keys=keys, committed=found.committed)


def _own_files(portion: Portion) -> list[tuple[str, bytes]]:
    """For each array with a file for each chunk: its Zarr path, and the numbers of the portion's chunks."""
    places = portion.places[np.argsort(portion.places[:, 0], kind="stable")]
    arrays, starts = np.unique(places[:, 0], return_index=True)
    numbers = zip(arrays.tolist(), np.split(places[:, 1], starts[1:]))
    return [(zarr, each.tobytes()) for array, each in numbers if (zarr := portion.records[array].zarr)]


def _holders(manifest: Manifest, found: Found, own_files: Sequence[Any]) -> npt.NDArray[np.int32]:
    """For each row of the chunk table, the process that has its file."""
    of_packs = [found.holders[layout.pack_process(name)] for name, _ in manifest.packs]
    holders = np.insert(np.array(of_packs, np.int32), OWN_FILE, ANY_PROCESS)[manifest.chunks.file]
    first = {record.zarr: row for record, row in zip(manifest.arrays, manifest.first_row)}
    for process, arrays in enumerate(own_files):
        for zarr, numbers in arrays:
            holders[first[zarr] + np.frombuffer(numbers, "<u4").astype(np.intp)] = process
    return holders
