"""A source whose arrays are plain bytes in files, as in safetensors and Flax msgpack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import Node
from jaxckpt.options import Options
from jaxckpt.sources.base import Source
from jaxckpt.sources.chunked import ChunkReader, StoredArray
from jaxckpt.sources.locations import Extent
from jaxckpt.storage.base import Store


def raw_source(
    format: str,
    store: Store,
    options: Options,
    root: Node,
    arrays: Sequence[ArrayInfo],
    extents: Sequence[Sequence[Extent]],
    metadata: Any = None,
) -> Source:
    """`extents` has each array's bytes, back to back. They have been compared with their files' sizes."""
    return Source(
        format=format,
        store=store,
        url=store.url,
        root=root,
        records=arrays,
        start_reader=lambda: ChunkReader(store, options, lambda i: raw_array(arrays[i], extents[i])),
        metadata=metadata,
    )


def raw_array(info: ArrayInfo, extents: Sequence[Extent]) -> StoredArray:
    chunk = tuple([max(n, 1) for n in info.shape])
    return StoredArray(info.shape, info.dtype.itemsize, chunk, False, lambda cell: extents)
