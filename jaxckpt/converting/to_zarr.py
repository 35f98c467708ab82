"""Writes an ordinary Zarr v3 group: chunks, then the documents that show them, and the root's last."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxckpt import memory
from jaxckpt.converting import destination
from jaxckpt.converting.feed import Feed, Piece, feeding
from jaxckpt.converting.taken import Taken, tiling
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.json_values import notes
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, cell_box, cells, intersect, volume, whole
from jaxckpt.progress import progress_bar
from jaxckpt.saving import encoding
from jaxckpt.saving.contents import chunk_target
from jaxckpt.storage.base import Bytes, Queue, Store, Write
from jaxckpt.streaming import Allowance, stream
from jaxckpt.text import printable, some

_log = logging.getLogger("jaxckpt")


class _File(NamedTuple):
    key: str
    position: int  # in the feed
    shape: Shape
    nbytes: int


def write_zarr(taken: Taken, store: Store, options: Options) -> None:
    found = [(leaf, leaf.node.array) for leaf in taken.leaves if isinstance(leaf.node, ArrayRef)]
    paths = zarr_metadata.node_paths(leaf.keys for leaf, _ in found)
    compressed, target = options.compression is not None, chunk_target(options)
    pieces: list[Piece] = []
    files, arrays = [], []
    for (_, array), path in zip(found, paths):
        info = taken.arrays[array].info
        _, chunk = tiling(info, target, options.pack_below)  # Zarr has no packs to put small shards in
        arrays.append((path, zarr_metadata.array_document(info.shape, info.dtype, chunk, compressed)))
        for cell in cells(whole(info.shape), chunk):
            key = f"{path}/{layout.chunk_name(cell)}"
            files.append(_File(key, len(pieces), chunk, math.prod(chunk) * info.dtype.itemsize))
            pieces.append(Piece(array, intersect(cell_box(cell, chunk), whole(info.shape)) or ()))
    names = [(leaf.path, path) for (leaf, _), path in zip(found, paths)]
    noted = notes(taken.leaves, [array.info for array in taken.arrays], taken.source.metadata, names)
    documents = [Write(key, [content]) for key, content in zarr_metadata.documents(arrays)]
    total = sum(volume(box) * taken.arrays[array].info.dtype.itemsize for array, box in pieces)

    with destination.claimed(store, layout.ZARR_JSON) as keys:
        keys += [file.key for file in files]
        with (
            feeding(taken, pieces, options) as feed,
            contextlib.closing(store.queue()) as queue,
            progress_bar(f"Writing {store.url}", total, lambda: feed.done, options),
        ):
            _write_chunks(files, feed, queue, options)
            store.sync(keys)  # Zarr reads a missing chunk as zeros, so no array may show before its chunks
            keys += [document.key for document in documents]
            queue.write(documents).result()
        store.sync([document.key for document in documents])
        keys.append(layout.ZARR_JSON)
        destination.create(
            store, layout.ZARR_JSON, [zarr_metadata.group_document(noted and {"jaxckpt": noted})]
        )
    for name, what in (("values", "are not arrays"), ("paths", "needed other names")):
        if name in noted:
            _log.warning(
                "%s lists the leaves that %s in attrs['jaxckpt'][%r]: %s.",
                printable(store.url), what, name, some(list(noted[name])),
            )  # fmt: skip


def _write_chunks(files: Sequence[_File], feed: Feed, queue: Queue, options: Options) -> None:
    compressed = options.compression is not None

    def raw(file: _File) -> Bytes:
        value = feed.take(file.position)
        return encoding.raw(value, file.shape, value.dtype)

    with contextlib.ExitStack() as threads:
        compressors = encoding.start_compressors(options, threads)

        def start(batch: list[_File]) -> Callable[[], None]:
            parts = encoding.stored([*map(raw, batch)], compressors)
            pending = queue.write([Write(file.key, [part]) for file, part in zip(batch, parts)])

            def finish() -> None:
                pending.result()

            return finish

        stream(files, lambda file: file.nbytes * (1 + compressed), start, memory.window(options), Allowance())
