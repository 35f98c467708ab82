"""`inspect`: lists what a checkpoint holds, without using a device or reading an array."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import entry_point
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord
from jaxckpt.format.dtypes import EXTENDED
from jaxckpt.format.nodes import Branch, EnumMember, Node, Placeholder, ScalarType, Value, revived
from jaxckpt.format.paths import Leaf, leaves
from jaxckpt.inspecting.listing import Checkpoint, LeafInfo
from jaxckpt.options import Options, or_default
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import read_current

_TYPE_NAMES = {
    Placeholder: "placeholder",
    EnumMember: "enum",
    ScalarType: "dtype",
    np.dtype: "dtype",
    PurePath: "path",
}


@entry_point
def inspect(path: str | os.PathLike[str], *, options: Options | None = None) -> Checkpoint:
    """List the leaves of the checkpoint at `path`, with their shapes, dtypes and specs.

    print(jaxckpt.inspect("runs/gpt/400"))
    """
    settings = or_default(options)
    return read_current(path, settings, lambda source: _summary(source, settings.collective))


def _summary(source: Source, collective: bool) -> Checkpoint:
    arrays = source.records
    checkpoint = Checkpoint(
        path=source.url,
        format=source.format,
        leaves={leaf.path: leaf_info(leaf, arrays) for leaf in leaves(source.root)},
        metadata=source.metadata,
        nbytes=sum([info.nbytes for info in arrays]),
        stored_bytes=source.stored_bytes(),
        files={name: file.where for name, file in source.files.items() if file.where},
    )
    vars(checkpoint)["_abstract"] = _Abstract(source.root, arrays, source.url, collective)
    return checkpoint


class _Abstract(NamedTuple):
    """Builds the tree as a load does. JAX is imported only then."""

    root: Node
    arrays: Sequence[ArrayInfo | ArrayRecord]
    url: str
    collective: bool

    def __call__(self) -> Any:
        from jaxckpt.devices.placement import struct_of
        from jaxckpt.processes.group import process
        from jaxckpt.tree.match import match

        arrays = [array if isinstance(array, ArrayInfo) else array.info for array in self.arrays]
        whose = process(Options(collective=self.collective))
        wanted, build = match(self.root, arrays, None, where=self.url, process=whose)
        return build([struct_of(leaf.info) for leaf in wanted])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Abstract, (_picklable(self.root), *self[1:])


def _picklable(node: Node) -> Node:
    if not isinstance(node, Branch):
        return node
    return node._replace(children=tuple(map(_picklable, node.children)), info=dict(node.info))


def leaf_info(leaf: Leaf, arrays: Sequence[ArrayInfo | ArrayRecord]) -> LeafInfo:
    if isinstance(leaf.node, Value):
        value = leaf.node.value
        names = (name for cls, name in _TYPE_NAMES.items() if isinstance(value, cls))
        return LeafInfo(dtype=next(names, type(value).__name__), value=revived(value))
    return array_info(arrays[leaf.node.array], leaf.logical_axes)


def array_info(info: ArrayInfo | ArrayRecord, logical_axes: tuple[Any, ...] | None) -> LeafInfo:
    spec = info.spec if info.spec and info.spec.mesh.names else None
    dtype = np.dtype(info.dtype) if isinstance(info.dtype, str) and info.dtype not in EXTENDED else info.dtype
    return LeafInfo(
        shape=info.shape[:-1] if info.key_impl else info.shape,
        dtype=f"key<{info.key_impl}>" if info.key_impl else dtype,
        spec=spec.partition if spec else None,
        mesh=dict(zip(spec.mesh.names, spec.mesh.sizes)) if spec else None,
        logical_axes=logical_axes,
        memory_kind=info.spec.memory_kind if info.spec else None,
        nbytes=info.nbytes,
        finite=info.finite,
    )
