"""Cuts a source's arrays into chunks, and gives them to the writer that saves use."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt.converting.contents import Output
from jaxckpt.converting.destination import Destination
from jaxckpt.format.arrays import ArrayInfo, Spec
from jaxckpt.format.compression import Codec
from jaxckpt.loading.read import Values, values
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, cell_box, grid_shape, intersect, whole
from jaxckpt.plan.writes import File, Grid, chunk_shape, everything
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.saving.staging import Staging
from jaxckpt.saving.write import Writer
from jaxckpt.sources.base import Source
from jaxckpt.storage.base import Write
from jaxckpt.tree.origins import computes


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
            folder.sync(
                [*files]
            )  # Zarr reads a missing chunk as zeros, so no array may show before its chunks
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
