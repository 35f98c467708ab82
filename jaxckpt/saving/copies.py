"""Copies the stored files of an attempt into another, checking each block."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.format.arrays import ArrayRecord
from jaxckpt.format.chunks import BLOCK, OWN_FILE, ChunkTable, decode_table
from jaxckpt.format.manifest import FileRecord, Manifest
from jaxckpt.format.nodes import Node
from jaxckpt.format.paths import array_paths
from jaxckpt.plan.boxes import grid_shape
from jaxckpt.reporting.events import Operation
from jaxckpt.runtime import memory
from jaxckpt.runtime.streaming import batched, stream
from jaxckpt.saving.attempt import Output
from jaxckpt.saving.files import check_sizes, write_files
from jaxckpt.saving.portion import Portion
from jaxckpt.storage.base import Bytes, Copy, Pending, Read, Store, Write
from jaxckpt.storage.side_files import SideFile, checked_parts

_LARGEST_BATCH = 2**24
_LONGEST_READ = 8 * BLOCK
_BOOKKEEPING = 2**12  # what a file costs beyond its bytes


class StoredFile(NamedTuple):
    """A chunk's file or a pack."""

    key: str
    size: int
    reads: Sequence[Read]  # its bytes in order, with no copies yet


class Stored(NamedTuple):
    """The files of one attempt in `store`, or some of them."""

    store: Store
    attempt: str
    data: Sequence[StoredFile]
    documents: Mapping[str, bytes]  # the `zarr.json` files, by key
    files: Mapping[str, FileRecord]

    @property
    def nbytes(self) -> int:
        return sum([file.size for file in self.data] + [record.size for record in self.files.values()])

    @property
    def root_group(self) -> bytes:
        return self.documents[layout.root_group(self.attempt)]

    def without(self, keys: Collection[str]) -> Stored:
        return self._replace(data=[file for file in self.data if file.key not in keys])

    def side_files(self) -> dict[str, SideFile]:
        keys = {name: layout.file_key(self.attempt, name) for name in self.files}
        return {
            name: SideFile(
                record.size,
                functools.partial(checked_parts, self.store, keys[name], record),
                self.store.where(keys[name]),
            )
            for name, record in self.files.items()
        }


def files_of_manifest(manifest: Manifest, only: Collection[int] | None = None) -> list[StoredFile]:
    """With `only`, each file has just the chunks of those arrays, back to back."""
    first = np.array(manifest.first_row)
    arrays = np.repeat(np.arange(len(manifest.arrays)), np.diff(first))
    places = np.stack([arrays, np.arange(first[-1]) - first[arrays]], axis=1)
    packs = [name for name, _ in manifest.packs]
    return _files(manifest.attempt, manifest.root, manifest.arrays, places, manifest.chunks, packs, only)


def files_of_portion(portion: Portion, attempt: str) -> list[StoredFile]:
    packs = [layout.pack_name(portion.process, n) for n in range(len(portion.chunks["packs"]))]
    table = decode_table(portion.chunks["table"])
    return _files(attempt, portion.root, portion.records, portion.places, table, packs)


def _files(
    attempt: str,
    root: Node,
    records: Sequence[ArrayRecord],
    places: npt.NDArray[np.integer],
    table: ChunkTable,
    packs: Sequence[str],
    only: Collection[int] | None = None,
) -> list[StoredFile]:
    """`places` has the array and the chunk's number for each row of `table`."""
    leaves = array_paths(root)
    reads: dict[str, list[Read]] = {}
    for row in np.lexsort((table.offset, table.file)).tolist():
        (array, number), (file, offset, length, crcs) = places[row].tolist(), table.row(row)
        if only is not None and array not in only:
            continue
        if file == OWN_FILE:
            record = records[array]
            cell = np.unravel_index(number, grid_shape(record.shape, record.chunk_shape))
            key = layout.chunk_key(attempt, record.zarr or "", [*map(int, cell)])
        else:
            key = layout.pack_key(attempt, packs[file - 1])
        for at in range(0, length, _LONGEST_READ):
            size, blocks = (
                min(length - at, _LONGEST_READ),
                crcs[at // BLOCK * 4 :][: _LONGEST_READ // BLOCK * 4],
            )
            reads.setdefault(key, []).append(Read(key, offset + at, size, blocks, (), leaves.get(array, "?")))
    return [StoredFile(key, sum([job.length for job in each]), each) for key, each in reads.items()]


def copy_files(stored: Stored, output: Output) -> None:
    """Nothing is written before it has passed its checksums."""
    store, queue, attempt, operation = output.store, output.queue, output.attempt, output.operation
    side_files = stored.side_files()
    check_sizes(side_files, store)
    root = layout.root_group(stored.attempt)  # which the attempt began with
    documents = [Write(layout.in_attempt(k, attempt), [d]) for k, d in stored.documents.items() if k != root]
    output.keys += [job.key for job in documents] + [layout.in_attempt(f.key, attempt) for f in stored.data]
    described = queue.write(documents)
    with contextlib.closing(stored.store.queue()) as source:

        def read(batch: list[StoredFile]) -> tuple[list[StoredFile], list[Bytes], Pending[None]]:
            buffers = [memory.allocate(file.size) for file in batch]
            jobs = [
                job._replace(copies=[Copy(buffer[end - job.length : end], 0, ())])
                for file, buffer in zip(batch, buffers)
                for job, end in zip(file.reads, itertools.accumulate(job.length for job in file.reads))
            ]
            return batch, buffers, source.read(jobs)

        def checked() -> Iterator[tuple[list[Write], int]]:
            # Each stage has a window of its own, so that a slow upload never holds up a save.
            batches = batched(stored.data, _cost, min(store.window // 4, _LARGEST_BATCH))
            for batch, buffers, reading in stream(batches, read, stored.store.window // 2):
                reading.result()
                operation.advance()
                keys = [layout.in_attempt(file.key, attempt) for file in batch]
                yield (
                    [Write(key, [buffer], True) for key, buffer in zip(keys, buffers)],
                    sum(map(_cost, batch)),
                )

        def write(jobs: list[Write]) -> tuple[Pending[list[bytes]], int]:
            return queue.write(jobs), sum([len(job.parts[0]) for job in jobs])

        for writing, nbytes in stream(checked(), write, store.window):
            writing.result()
            operation.advance(nbytes)
    write_files(output, side_files)
    described.result()


def duplicate(files: Sequence[StoredFile], earlier: str, output: Output) -> set[str]:
    """Link the files of an `earlier` attempt beside this one, or have the server copy them, where it can.

    Returns the keys of those `files`. The attempts stay apart, as either may be removed at any time.
    """
    pairs = [(layout.in_attempt(f.key, earlier), layout.in_attempt(f.key, output.attempt)) for f in files]
    taken = list(itertools.compress(files, output.store.duplicate(pairs, output.operation.advance)))
    output.keys += [layout.in_attempt(file.key, output.attempt) for file in taken]
    output.operation.advance(sum([file.size for file in taken]))
    return {file.key for file in taken}


def intact(store: Store, earlier: str, files: Iterable[StoredFile], operation: Operation) -> list[StoredFile]:
    """Those of `files` that an `earlier` copy has whole."""
    has = _sizes(store, earlier)
    with contextlib.closing(store.queue()) as queue:

        def check(file: StoredFile) -> tuple[StoredFile, Pending[None]]:
            key = layout.in_attempt(file.key, earlier)
            return file, queue.read([job._replace(key=key) for job in file.reads])

        whole = []
        for file, checking in stream(
            ((f, _cost(f)) for f in files if has(f.key, f.size)), check, store.window
        ):
            with contextlib.suppress(CorruptCheckpointError):
                checking.result()
                whole.append(file)
            operation.advance()
    return whole


def is_complete(store: Store, manifest: Manifest) -> bool:
    """Whether each data file and side file that `manifest` names is there, with the right size."""
    has = _sizes(store, manifest.attempt)
    return all(has(file.key, file.size) for file in files_of_manifest(manifest)) and all(
        has(layout.file_key(manifest.attempt, name), record.size) for name, record in manifest.files.items()
    )


def _sizes(store: Store, attempt: str) -> Callable[[str, int], bool]:
    """Lists an attempt. The result says whether it has a file, given by its key in any attempt, of a size."""
    folder = layout.data_folder(attempt)
    sizes = {f"{folder}/{name}": entry.size for name, entry in (store.entries(folder) or {}).items()}

    def has(key: str, size: int) -> bool:
        key = layout.in_attempt(key, attempt)
        return key in sizes and (sizes[key] or store.size(key)) == size

    return has


def _cost(file: StoredFile) -> int:
    return file.size + _BOOKKEEPING
