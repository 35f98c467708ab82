"""A source whose arrays are plain bytes in files, as in safetensors and Flax msgpack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import Node
from jaxckpt.options import Options
from jaxckpt.sources.base import Source
from jaxckpt.sources.chunked import ChunkReader, StoredArray
from jaxckpt.sources.locations import Extent
from jaxckpt.storage.base import Store


class Scanned(NamedTuple):
    """What the headers of a file say. The extents have been compared with its size."""

    root: Node
    arrays: Sequence[ArrayInfo]
    extents: Sequence[Sequence[Extent]]  # each array's bytes, back to back
    metadata: Mapping[str, str] = {}


def raw_source(format: str, store: Store, options: Options, scanned: Scanned) -> Source:
    root, arrays, extents, metadata = scanned
    return Source(
        format=format,
        store=store,
        url=store.url,
        root=root,
        records=arrays,
        start_reader=lambda: ChunkReader(store, options, lambda i: raw_array(arrays[i], extents[i])),
        metadata=metadata or None,
    )


def raw_array(info: ArrayInfo, extents: Sequence[Extent]) -> StoredArray:
    chunk = tuple([max(n, 1) for n in info.shape])
    return StoredArray(info.shape, info.dtype.itemsize, chunk, None, lambda cell: extents)
