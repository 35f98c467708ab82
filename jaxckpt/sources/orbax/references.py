"""Reads the tensorstore settings that T5X and the first Orbax releases store in place of an array."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.dtypes import dtype_named
from jaxckpt.format.nodes import Branch, Node, Value
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.sources.untrusted import Malformed, brief, inside

# These say where an array is, how it was made or how to cache it. Any other may change what is read.
_HARMLESS = {
    "driver", "kvstore", "path", "metadata", "dtype", "transform", "context", "cache_pool", "create", "open",
    "delete_existing", "data_copy_concurrency", "recheck_cached_data", "recheck_cached_metadata",
}  # fmt: skip
# T5X ignores the driver and the bucket, so that a checkpoint can be moved.
_FOLDER_DRIVERS = ("file", "gfile", "gcs")


def settings_of(node: Node) -> Any:
    """The node as plain dicts and lists."""
    if not isinstance(node, Branch):
        return node.value if isinstance(node, Value) else node
    children = [settings_of(child) for child in node.children]
    return dict(zip(node.keys, children)) if node.kind == "dict" else children


def folder_named(settings: dict[str, Any], leaf: str, file: str) -> str:
    """The Zarr folder beside `file` that holds the array. Raises if the settings mean anything else."""
    kvstore = settings.get("kvstore")
    if settings["driver"] != "zarr":
        feature = f"the driver {brief(settings['driver'])}"
    elif not isinstance(kvstore, dict) or kvstore.get("driver") not in _FOLDER_DRIVERS:
        feature = f"the storage {brief(kvstore)}"
    elif unknown := settings.keys() - _HARMLESS:
        feature = f"the setting {brief(min(unknown, key=str))}"
    elif "transform" in settings and _whole_shape(settings["transform"]) is None:
        feature = f"the index transform {brief(settings['transform'])}"
    else:
        # Before tensorstore 0.1.14, the path was beside the storage's settings.
        return inside(
            "/".join([part.rstrip("/") for part in (kvstore.get("path"), settings.get("path")) if part])
        )
    raise UnsupportedTypeError(
        f"{file} keeps {leaf} elsewhere, with {feature}, which jaxckpt does not read.",
        remedy="Restore it with the library that wrote it, and save the result with jaxckpt.",
        leaf=leaf,
        file=file,
    )


def as_described(array: ZarrArray, settings: dict[str, Any], version: Node | None, leaf: str) -> ZarrArray:
    """`array`, if it is the one that the settings describe. `version` is that field of the tree."""
    metadata = settings.get("metadata") or {}
    shapes = [metadata.get("shape"), _whole_shape(settings.get("transform"))]
    names = [name for name in (metadata.get("dtype"), settings.get("dtype")) if name is not None]
    if any(shape not in (None, list(array.shape)) for shape in shapes) or any(
        name not in (array.dtype.name, array.dtype.str) for name in names
    ):
        raise Malformed(f"describes {brief(leaf)} with another shape or dtype than its Zarr folder has")
    # T5X's version 2 stored the bits of bfloat16 as uint16.
    if array.dtype == np.uint16 and isinstance(version, Value) and version.value == 2:
        return array._replace(dtype=np.dtype(dtype_named("bfloat16")))
    return array


def _whole_shape(transform: Any) -> list[int] | None:
    """The shape that an index transform takes whole and in order, or None if it does anything else."""
    if transform == {"input_rank": 0}:
        return []
    if not isinstance(transform, dict) or transform.keys() != {"input_inclusive_min", "input_exclusive_max"}:
        return None
    # A bound in brackets is one that a resize may move.
    low, high = [
        [n[0] if isinstance(n, list) else n for n in transform[f"input_{end}"]]
        for end in ("inclusive_min", "exclusive_max")
    ]
    return None if any(low) else high
