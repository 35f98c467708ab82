"""Reads jaxckpt's own format."""

from __future__ import annotations

import contextlib
import errno
import functools
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout, limits
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.chunks import OWN_FILE
from jaxckpt.format.manifest import Manifest, attempt_of, decode_manifest, unreadable
from jaxckpt.format.nodes import Node
from jaxckpt.format.paths import array_paths
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, grid_shape
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.sources.base import Fill, Reader
from jaxckpt.sources.chunked import ChunkReader, StoredArray, best_read_whole
from jaxckpt.sources.locations import Extent
from jaxckpt.sources.own_files import file_faults
from jaxckpt.storage.base import Pending, Store, damaged
from jaxckpt.storage.side_files import SideFile, checked_parts

_FIRST_READ = 2**26  # nearly every manifest fits, and so takes one request
_WORTH_A_LOOK = 2**30
_LARGEST_FEW = 16


class ReplacedError(StorageError):
    """The checkpoint was overwritten while it was being read, so the reader should start again.

    It is not a `CheckpointNotFoundError`, on which a caller might start training from scratch.
    """


def open_own(store: Store, options: Options) -> OwnSource | None:
    """The checkpoint in `store`, or None if it has no manifest."""
    data = store.read(layout.MANIFEST, 0, _FIRST_READ)
    where = store.where(layout.MANIFEST)
    if data is not None and len(data) == _FIRST_READ:
        if (store.size(layout.MANIFEST) or 0) > limits.MANIFEST_BYTES:
            raise unreadable(where, f"it is over the limit of {limits.MANIFEST_BYTES:,} bytes")
        data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES)
    with gc_paused():
        return None if data is None else OwnSource(store, options, decode_manifest(data, where))


@dataclass(frozen=True, eq=False)
class OwnSource:
    store: Store
    options: Options
    manifest: Manifest
    holders: Sequence[npt.NDArray[np.int32]] | None = None
    format = "jaxckpt"
    checksummed = True
    records_weak_types = True
    other_root = None
    absent = ()

    @property
    def url(self) -> str:
        return self.store.url

    @property
    def root(self) -> Node:
        return self.manifest.root

    @property
    def metadata(self) -> Any:
        return self.manifest.metadata

    @functools.cached_property
    def arrays(self) -> Sequence[ArrayInfo]:
        return [record.info for record in self.manifest.arrays]

    @property
    def files(self) -> Mapping[str, SideFile]:
        def parts(key: str, name: str) -> Iterator[bytes]:
            with self.still_current():
                yield from checked_parts(self.store, key, self.manifest.files[name])

        files = {}
        for name, record in self.manifest.files.items():
            key = layout.file_key(self.manifest.attempt, name)
            files[name] = SideFile(record.size, functools.partial(parts, key, name), self.store.where(key))
        return files

    def chunking(self, array: int) -> tuple[Shape, bool]:
        record, codec = self.manifest.arrays[array], "zstd" if self.manifest.compressed else None
        return record.chunk_shape, best_read_whole(codec, record.chunk_bytes, self.store.window)

    def stored(self, array: int) -> StoredArray:
        manifest = self.manifest
        info, record = self.arrays[array], manifest.arrays[array]
        chunk_shape, zarr = record.chunk_shape, record.zarr
        grid = grid_shape(info.shape, chunk_shape)

        def extents(cell: Shape) -> list[Extent]:
            number = 0
            for index, count in zip(cell, grid):
                number = number * count + index
            file, offset, length, crcs = manifest.chunks.row(manifest.first_row[array] + number)
            if file == OWN_FILE:
                key = layout.chunk_key(manifest.attempt, zarr or "", cell)
            else:
                key = layout.pack_key(manifest.attempt, manifest.packs[file - 1][0])
            return [Extent(key, offset, length, crcs)]

        return StoredArray(info.shape, info.dtype.itemsize, chunk_shape, manifest.compressed, extents, True)

    def check_stored(self, arrays: Sequence[tuple[int, str]]) -> None:
        # A destination takes memory only as verified bytes arrive, so a false size costs address space alone.
        # That can still run out, hence one look at the end of each very large array.
        for array, leaf in arrays:
            if self.arrays[array].nbytes > _WORTH_A_LOOK:
                self._look_at(array, leaf, 1)

    def check_largest(self) -> None:
        """After memory has run out: raise if the manifest's largest arrays are not all there."""
        for array, leaf in heapq.nlargest(
            _LARGEST_FEW, array_paths(self.root).items(), lambda item: self.arrays[item[0]].nbytes
        ):
            for part in (0, 0.5, 1) if self.arrays[array].nbytes else ():
                self._look_at(array, leaf, part)

    def _look_at(self, array: int, leaf: str, part: float) -> None:
        """Raise unless the chunk this `part` of the way through an array has a file of its size."""
        stored = self.stored(array)
        cell = tuple(int(part * (n - 1)) for n in grid_shape(stored.shape, stored.chunk_shape))
        [(key, offset, length, _)] = stored.extents(cell)
        size = self.store.size(key)
        if size is None or size < offset + length:
            self.check_current()
            raise damaged(self.store, key, leaf, "is missing" if size is None else "is cut short")

    def reader(self) -> Reader:
        return _Reader(self, self.chunk_reader())

    def chunk_reader(self) -> Reader:
        return ChunkReader(self.store, self.options, self.stored)

    def in_memory(self, array: int) -> tuple[()]:
        return ()

    def file_faults(self) -> list[str]:
        with self.still_current():
            faults = file_faults(self.store, self.manifest, self.options)
        if faults:
            self.check_current()
        return faults

    def check_current(self) -> None:
        """Raise if this checkpoint is gone, in which case a missing file is not damage."""
        data = self.store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES)
        if data is None:
            raise CheckpointNotFoundError(
                f"{self.url} was deleted while it was being read. Load a checkpoint that is kept."
            )
        if attempt_of(data) not in (self.manifest.attempt, None):
            raise ReplacedError(f"{self.url} was overwritten while it was being read. Read it again.")

    @contextlib.contextmanager
    def still_current(self) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError:
            self.check_current()
            raise
        except StorageError as error:
            if error.errno == errno.ESTALE:  # how NFS says that an open file was deleted
                self.check_current()
            raise


@dataclass
class _Reader:
    source: OwnSource
    chunks: Reader
    damaged: bool = False  # once that is certain, more faults need not each read the manifest again

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        return _Filling(self, self.chunks.fill(fills))

    def close(self) -> None:
        self.chunks.close()


@dataclass(frozen=True)
class _Filling:
    reader: _Reader
    reads: Pending[None]

    def result(self) -> None:
        try:
            with contextlib.nullcontext() if self.reader.damaged else self.reader.source.still_current():
                self.reads.result()
        except CorruptCheckpointError:
            self.reader.damaged = True
            raise
