"""Writes an ordinary Zarr v3 group: the chunks, then their metadata, and the root's metadata last."""

from __future__ import annotations

import logging

from jaxckpt.converting.chunks import folder_of_arrays, grid_for
from jaxckpt.converting.contents import Contents
from jaxckpt.converting.destination import Destination
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.compression import codec_for
from jaxckpt.format.json_values import notes
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import some
from jaxckpt.saving.plan import chunk_target

_log = logging.getLogger("jaxckpt")


def write_zarr(contents: Contents, destination: Destination, options: Options) -> None:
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
