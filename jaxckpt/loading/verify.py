"""Reads and checks every byte of one checkpoint, and lists all its faults."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.paths import array_paths
from jaxckpt.loading.read import fresh_memory, in_batches, schedule
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Box, Shape, cell_box, cells, intersect, slabs, tiles, volume, whole
from jaxckpt.plan.writes import CHUNK_TARGET
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import Source
from jaxckpt.storage.side_files import SideFile

_SMALL_FILE = 2**16  # many of these are read at once
_Damage = dict[tuple[int, Shape], str]  # what is wrong, by array and chunk


def find_faults(source: Source, options: Options, only: Iterable[int] | None = None) -> list[str]:
    """Read everything, or `only` some arrays and the side files. Returns a line for each fault."""
    faults: list[str] = []
    window, paths = source.store.window, array_paths(source.root)
    arrays = range(len(source.arrays)) if only is None else only
    backed = _backed(source, [(array, paths.get(array, "?")) for array in arrays], faults)
    leaves = [_stored(source, array, path) for array, path in backed]
    operation = Operation("verify", source.url)
    operation.total = sum(leaf.info.nbytes for leaf in leaves)
    with operation, progress_bar(f"Verifying {source.url}", operation, options):
        operation.emit("read")
        damage: _Damage = {}
        boxes = ((leaf, box) for leaf in leaves for box in leaf.boxes(min(window // 4, CHUNK_TARGET), damage))
        again = _read(source, in_batches(source, boxes, window), damage, operation)
        # A batch reports only its first failure, so each chunk of one that failed is read again alone.
        _read(source, (b for part in again for b in in_batches(source, [part], window)), damage, operation)
        faults += [damage[chunk] for chunk in sorted(damage)]
        faults += source.file_faults() if only is None else []
        faults += _side_file_faults([*source.files.values()], operation, options)
    return list(dict.fromkeys(faults))


def _side_file_faults(files: list[SideFile], operation: Operation, options: Options) -> list[str]:
    def fault(file: SideFile) -> str | None:
        try:
            for _ in file.parts():
                operation.advance()
        except CorruptCheckpointError as error:
            return error.problem
        return None

    small = concurrently(fault, [file for file in files if file.size <= _SMALL_FILE], options)
    return [*filter(None, small + [fault(file) for file in files if file.size > _SMALL_FILE])]


class _Stored(NamedTuple):
    """An array with the padding of its last chunks, which is stored and checksummed too."""

    path: str
    info: ArrayInfo
    origin: int
    chunk_shape: Shape

    def boxes(self, nbytes: int, damage: _Damage) -> Iterator[Box]:
        """Boxes of up to `nbytes`. The rest of a chunk is left out once it is found in `damage`."""
        chunk, elements = self.chunk_shape, nbytes // self.info.dtype.itemsize
        padded = whole(tuple([n + -n % extent for n, extent in zip(self.info.shape, chunk)]))
        if math.prod(chunk) <= elements:
            yield from (box for _, box in tiles(padded, chunk, elements))
            return
        for cell in cells(padded, chunk):
            for box in slabs(cell_box(cell, chunk), elements):
                if (self.origin, cell) in damage:
                    break
                yield box


def _stored(source: Source, array: int, path: str) -> _Stored:
    info, chunking = source.arrays[array], source.chunking(array)
    return _Stored(path, info, array, tuple([max(n, 1) for n in (chunking[0] if chunking else info.shape)]))


def _backed(source: Source, arrays: list[tuple[int, str]], faults: list[str]) -> list[tuple[int, str]]:
    """The arrays for which enough bytes are stored. Each of the others is added to `faults`."""
    try:
        source.check_stored(arrays)
    except CorruptCheckpointError as error:
        if half := len(arrays) // 2:
            return _backed(source, arrays[:half], faults) + _backed(source, arrays[half:], faults)
        faults.append(error.problem)
        return []
    return arrays


def _read(
    source: Source, batches: Iterable[tuple[list[Any], int]], damage: _Damage, operation: Operation
) -> list[tuple[_Stored, Box]]:
    """Note each failure of a single chunk in `damage`. Returns the chunks of other batches that failed."""
    again, window, failing = [], source.store.window // 2, False
    # Reading ahead in a missing chunk is wasted, so a failure stops read-ahead until the next success.
    paced = ((batch, max(cost, window * failing)) for batch, cost in batches)
    with contextlib.closing(source.reader()) as reader:
        for batch in schedule(source, reader, paced, fresh_memory, window):
            try:
                batch.wait()
                failing = False
            except CorruptCheckpointError as error:
                failing = True
                parts = [
                    (leaf, box, cell) for leaf, box in batch.items for cell in cells(box, leaf.chunk_shape)
                ]
                if parts[1:]:
                    again += [
                        (leaf, intersect(b, cell_box(c, leaf.chunk_shape)) or ()) for leaf, b, c in parts
                    ]
                else:
                    damage.setdefault((parts[0][0].origin, parts[0][2]), error.problem)
            nbytes = sum([volume(box) * leaf.info.dtype.itemsize for leaf, box in batch.items])
            operation.advance(min(nbytes, operation.total - operation.done))
    return again
