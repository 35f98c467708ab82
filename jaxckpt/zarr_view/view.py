"""`open_zarr`, and its Zarr store, which makes documents and chunks on demand from a verified reader."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from jaxckpt.errors import entry_point
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.json_values import notes
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.format.paths import leaves
from jaxckpt.options import Options, or_default
from jaxckpt.plan.boxes import Shape, cell_box, cells, grid_shape, intersect, whole, within
from jaxckpt.plan.writes import chunk_shape
from jaxckpt.sources.base import Fill, Reader, Source
from jaxckpt.sources.detect import read_current
from jaxckpt.storage.base import Bytes
from jaxckpt.zarr_view import dtypes

_CHUNK_BYTES = 4 * 2**20  # the most that a small slice has to read
_CHUNK_NAME = re.compile(r"c(?:\.(?:0|[1-9][0-9]{0,18}))*")


@entry_point
def open_zarr(path: str | os.PathLike[str], *, options: Options | None = None) -> zarr.Group:
    """The checkpoint at `path` as a read-only Zarr group, with every array under its leaf's path.

        group = jaxckpt.open_zarr("runs/gpt/400")
        rows = group["params/embed"][:10]  # reads and checks only the part that holds them

    A PRNG key shows as its uint32 data. `group.attrs["jaxckpt"]` has the leaves that are not arrays, the
    metadata, and the name of any array whose path Zarr does not allow.
    """
    dtypes.register()
    view = read_current(path, or_default(options), View)
    return zarr.open_group(view, mode="r", zarr_format=3, use_consolidated=False)


class _Array(NamedTuple):
    leaf: str
    position: int  # in the source
    shape: Shape
    chunk_shape: Shape


class View(Store):
    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, source: Source) -> None:
        super().__init__(read_only=True)
        self._source = source
        every = leaves(source.root)
        found = [(leaf, leaf.node.array) for leaf in every if isinstance(leaf.node, ArrayRef)]
        paths = zarr_metadata.node_paths((leaf.keys for leaf, _ in found), on_disk=False)
        self._arrays = {
            path: _Array(leaf.path, position, source.arrays[position].shape, _chunk_shape(source, position))
            for path, (leaf, position) in zip(paths, found)
        }
        names = [(array.leaf, path) for path, array in self._arrays.items()]
        noted = notes(every, source.arrays, source.metadata, names)
        described = [
            (path, zarr_metadata.array_document(shape, source.arrays[position].dtype, chunk, None))
            for path, (_, position, shape, chunk) in self._arrays.items()
        ]
        self._documents = dict(zarr_metadata.documents(described))
        self._documents[layout.ZARR_JSON] = zarr_metadata.group_document(noted and {"jaxckpt": noted})
        self._lock = threading.Lock()
        self._reader: Reader | None = None
        self._reads = 0

    def __eq__(self, other: object) -> bool:
        return other is self

    def __repr__(self) -> str:
        return self._source.url

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key in self._documents:
            data = np.frombuffer(self._documents[key], np.uint8)
        elif chunk := self._chunk_at(key):
            data = await self._read(*chunk)
        else:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(len(data) - byte_range.suffix, 0) :]
        return prototype.buffer.from_bytes(data.data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*[self.get(key, prototype, part) for key, part in key_ranges])

    async def exists(self, key: str) -> bool:
        return key in self._documents or self._chunk_at(key) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._documents:
            if key.startswith(prefix):
                yield key
        for path in self._arrays:
            if path.startswith(prefix) or prefix.startswith(f"{path}/"):
                for name in self._chunk_names(path):
                    if (key := f"{path}/{name}").startswith(prefix):
                        yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        path = prefix.rstrip("/")
        for name in [*self._children.get(path, ()), *self._chunk_names(path)]:
            yield name

    @functools.cached_property
    def _children(self) -> dict[str, dict[str, None]]:
        children: dict[str, dict[str, None]] = {}
        for key in self._documents:
            while key:
                key, _, name = key.rpartition("/")
                children.setdefault(key, {})[name] = None
        return children

    def _chunk_names(self, path: str) -> Iterable[str]:
        array = self._arrays.get(path)
        return map(layout.chunk_name, cells(whole(array.shape), array.chunk_shape)) if array else ()

    def _chunk_at(self, key: str) -> tuple[_Array, Shape] | None:
        path, _, name = key.rpartition("/")
        if (array := self._arrays.get(path)) is None or not _CHUNK_NAME.fullmatch(name):
            return None
        cell, grid = tuple(map(int, name.split(".")[1:])), grid_shape(array.shape, array.chunk_shape)
        return (array, cell) if len(cell) == len(grid) and all(map(int.__lt__, cell, grid)) else None

    async def _read(self, array: _Array, cell: Shape) -> Bytes:
        chunk = np.zeros(array.chunk_shape, self._source.arrays[array.position].dtype)
        padded = cell_box(cell, array.chunk_shape)
        box = intersect(padded, whole(array.shape)) or ()
        part: Any = (*within(box, padded), ...)
        with self._reading() as reader:
            # Started here and not on a thread, so that the parts of a compressed chunk stay in order.
            pending = reader.fill([Fill(array.position, array.leaf, [(box, chunk[part])])])
            await asyncio.to_thread(pending.result)
        return chunk.reshape(-1).view(np.uint8)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reader]:
        """Reads that overlap share a reader. Nobody closes a group, so an idle one must hold no threads."""
        with self._lock:
            reader = self._reader = self._reader or self._source.reader()
            self._reads += 1
        try:
            yield reader
        finally:
            with self._lock:
                self._reads -= 1
                if not self._reads:
                    self._reader = None
                    reader.close()


def _chunk_shape(source: Source, position: int) -> Shape:
    """Parts of the stored chunks, unless those have to be decompressed whole."""
    shape, dtype = source.arrays[position][:2]
    if (chunking := source.chunking(position)) is None:
        return chunk_shape(shape, shape, dtype.itemsize)
    stored, read_whole = chunking
    return stored if read_whole else chunk_shape(shape, stored, dtype.itemsize, _CHUNK_BYTES)
