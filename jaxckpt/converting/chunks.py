"""Writes formats made of chunks with the writer that saves use: ours, Zarr, and Orbax's arrays."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt.converting.contents import Contents, Output, metrics_of
from jaxckpt.converting.destination import Destination
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.arrays import ArrayInfo, Spec
from jaxckpt.format.compression import Codec, codec_for
from jaxckpt.format.json_values import notes
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.loading.read import Values, values
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, cell_box, grid_shape, intersect, whole
from jaxckpt.plan.writes import File, Grid, chunk_shape, everything
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import some
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.plan import Array, chunk_target, plan_save
from jaxckpt.saving.portion import write_portion
from jaxckpt.saving.staging import Staging
from jaxckpt.saving.write import Writer
from jaxckpt.sources.base import Source
from jaxckpt.storage.base import Store, Write
from jaxckpt.tree.origins import computes

_log = logging.getLogger("jaxckpt")


def write_jaxckpt(contents: Contents, store: Store, overwrite: bool, options: Options) -> None:
    """Our own format, through the same `Attempt` as a save."""
    _check_readable(contents)
    metadata = decode_value(encode_value(contents.metadata))
    target = chunk_target(options)
    arrays = [Array(array.keys, array.info, grid_for(array, target)) for array in contents.arrays]
    plan = plan_save(contents.root, metadata, arrays, len(arrays), store, options, files=contents.files)
    metrics = metrics_of(contents.source)
    with (
        staged(contents.source, contents.arrays, [array.grid for array in arrays], plan.files) as staging,
        Operation("convert", store.url) as operation,
    ):
        operation.total = plan.nbytes
        attempt = Attempt(store, ProcessGroup(), operation, options, overwrite=overwrite, metrics=metrics)
        with progress_bar(f"Writing {store.url}", operation, options), attempt:
            portion = write_portion(attempt.output, plan, staging)
            attempt.commit(portion.report(), portion.manifest)


def _check_readable(contents: Contents) -> None:
    """`rename` can take a tree past the format's limits, which for a save are checked as it is described."""
    try:
        decode_node(encode_node(contents.root), len(contents.arrays))
    except ValueError as error:
        raise UnsupportedTypeError(
            f"The result could not be read back: {error}.",
            remedy="Give it shorter paths with rename=.",
        ) from None


def write_zarr(contents: Contents, destination: Destination, options: Options) -> None:
    """An ordinary Zarr v3 group: the chunks, then their metadata, and the root's metadata last."""
    found = [
        (leaf, contents.arrays[leaf.node.array])
        for leaf in contents.leaves
        if isinstance(leaf.node, ArrayRef)
    ]
    paths = zarr_metadata.node_paths(leaf.keys for leaf, _ in found)
    codec, outputs = codec_for(options.compression), [array for _, array in found]
    # Zarr has no packs to put small shards in.
    grids = [grid_for(array, chunk_target(options), options.pack_below) for array in outputs]
    arrays = [
        (path, zarr_metadata.array_document(grid.shape, array.info.dtype, grid.chunk_shape, codec))
        for path, array, grid in zip(paths, outputs, grids)
    ]
    names = [(leaf.path, path) for (leaf, _), path in zip(found, paths)]
    noted = notes(contents.leaves, [array.info for array in contents.arrays], contents.metadata, names)
    documents = dict(zarr_metadata.documents(arrays))
    folders = dict(zip(paths, zip(outputs, grids)))

    with (
        Operation("convert", destination.url) as operation,
        folder_of_arrays(
            contents.source, folders, layout.chunk_name, documents, destination, options, operation
        ),
    ):
        destination.commit(layout.ZARR_JSON, [zarr_metadata.group_document(noted and {"jaxckpt": noted})])
    for name, what in (("values", "are not arrays"), ("paths", "needed other names")):
        if name in noted:
            _log.warning(
                "%s lists the leaves that %s in attrs['jaxckpt'][%r]: %s.",
                destination.url, what, name, some(list(noted[name])),
            )  # fmt: skip


class _InOrder(NamedTuple):
    """The `ShardSource` of every array: the writer asks for chunks in the order in which they are read."""

    chunks: Iterator[Values]
    copies: bool = True
    stable: bool = True

    def fetch(self, shard: int, slices: tuple[slice, ...] | None) -> Callable[[], Values]:
        return [next(self.chunks)].pop


@contextlib.contextmanager
def staged(
    source: Source, arrays: Sequence[Output], grids: Sequence[Grid], files: Iterable[File]
) -> Iterator[Staging]:
    """For writing `files` in order. Reading takes half a window, which leaves the rest to the writer."""
    boxes = (
        (arrays[n], intersect(cell_box(chunk.cell, grids[n].chunk_shape), whole(grids[n].shape)) or ())
        for file in files
        for n, chunk in file.chunks
    )
    with (
        contextlib.closing(values(source, boxes, source.store.window // 2)) as chunks,
        contextlib.closing(Staging(grids, [_InOrder(chunks)] * len(grids))) as staging,
    ):
        yield staging


@contextlib.contextmanager
def folder_of_arrays(
    source: Source,
    arrays: Mapping[str, tuple[Output, Grid]],
    chunk_name: Callable[[Shape], str],
    documents: Mapping[str, bytes],
    destination: Destination,
    options: Options,
    operation: Operation,
    codec: Codec = "blosc",
) -> Iterator[None]:
    """Write each array as a folder of chunks, and then `documents`, the first alone. The block commits."""
    operation.emit("write")
    outputs, grids = [array for array, _ in arrays.values()], [grid for _, grid in arrays.values()]
    files = {
        f"{path}/{chunk_name(chunk.cell)}": File(False, [(number, chunk)])
        for number, path in enumerate(arrays)
        for chunk in everything(grids[number]).chunks
    }
    operation.total = sum(everything(grid).nbytes for grid in grids)
    with destination.writing([*files, *documents]):
        folder = destination.folder
        window = folder.window if folder.renames else folder.window // 3  # an upload makes two copies
        with (
            staged(source, outputs, grids, files.values()) as staging,
            contextlib.closing(destination.queue()) as queue,
            contextlib.closing(Writer(staging, queue, window, options, operation, codec=codec)) as writer,
            progress_bar(f"Writing {operation.url}", operation, options),
        ):
            writer.write(staging.order(files)[0])
            # Zarr reads a missing chunk as zeros, so no array may show before its chunks.
            folder.sync([*files])
            jobs = [Write(key, [content]) for key, content in documents.items()]
            for batch in filter(None, (jobs[:1], jobs[1:])):
                queue.write(batch).result()
        folder.sync([*documents])
        yield


def grid_for(array: Output, target: int, least: int = 0) -> Grid:
    """It follows the array's spec, as in a save, unless chunks would be over `target` or under `least`."""
    # Writing shard by shard would compute each part many times.
    return _grid(array.info._replace(spec=None) if computes(array.origin) else array.info, target, least)


@functools.lru_cache(maxsize=1024)
def _grid(info: ArrayInfo, target: int, least: int) -> Grid:
    shape, itemsize = info.shape, info.dtype.itemsize
    if info.spec is not None and 0 not in shape:
        shard = _shard_shape(shape, info.spec)
        chunk = chunk_shape(shape, shard, itemsize, target)
        if least <= math.prod(chunk) * itemsize <= target:
            return Grid(shape, shard, chunk, itemsize, ((0,),) * math.prod(grid_shape(shape, shard)))
    return Grid(shape, shape, chunk_shape(shape, shape, itemsize, target), itemsize, ((0,),))


def _shard_shape(shape: Shape, spec: Spec) -> Shape:
    sizes = dict(zip(spec.mesh.names, spec.mesh.sizes))
    shard = list(shape)
    for axis, names in enumerate(spec.partition):
        ways = math.prod(sizes[name] for name in ((names,) if isinstance(names, str) else names or ()))
        if shape[axis] % ways == 0:
            shard[axis] //= ways
    return tuple(shard)
