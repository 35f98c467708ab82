"""Validates an Orbax array's Zarr metadata, and the tensorstore settings that T5X stores in its place."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import limits
from jaxckpt.format.dtypes import EXTENDED, STANDARD, dtype_named
from jaxckpt.format.limits import expect
from jaxckpt.format.nodes import Branch, Node, Value
from jaxckpt.plan.boxes import Shape, grid_shape
from jaxckpt.sources.decoding import EXPANSION
from jaxckpt.sources.locations import Location
from jaxckpt.sources.untrusted import Malformed, Unread, brief, checked_shape, inside

_FREE_ELEMENTS = 2**24  # a chunk may have this many, however few its array has
_NUMPY_TYPE = re.compile(r"[<|][biufc][0-9]{1,2}")
# These say where an array is, how it was made or how to cache it. Any other may change what is read.
_HARMLESS = {
    "driver", "kvstore", "path", "metadata", "dtype", "transform", "context", "cache_pool", "create", "open",
    "delete_existing", "data_copy_concurrency", "recheck_cached_data", "recheck_cached_metadata",
}  # fmt: skip
# T5X ignores the driver and the bucket, so that a checkpoint can be moved.
_FOLDER_DRIVERS = ("file", "gfile", "gcs")


class ZarrArray(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    chunk: Shape
    inner: Shape | None  # with Zarr 3's sharding codec, a chunk holds a grid of these, and then their index
    codec: str | None
    complete: bool  # every chunk was stored; otherwise an absent one is all zeros
    find: Callable[[Shape], Location | None]  # a chunk by its cell, with no I/O
    chunk_key: Callable[[Shape], str]  # for messages

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    def outer(self, cell: Shape) -> Shape:
        """The cell of the chunk that holds the inner chunk at `cell`."""
        if self.inner is None:
            return cell
        return tuple([i // n for i, n in zip(cell, grid_shape(self.chunk, self.inner))])


def parse_array(
    metadata: Any, leaf: str, prefix: str, lookup: Callable[[str], Location | None], *, complete: bool
) -> ZarrArray:
    """The array that `metadata` describes. `lookup` finds its keys, which lie below `prefix`."""
    version = expect(metadata, dict, f"the Zarr metadata of {leaf}").get("zarr_format")
    inner = None
    if version == 2:
        name = expect(metadata["dtype"], str, f"the dtype of {leaf}")
        name = np.dtype(name).name if _NUMPY_TYPE.fullmatch(name) else name
        chunk, separator, first = metadata["chunks"], metadata.get("dimension_separator", "."), []
        _require(metadata["order"] == "C" and not metadata.get("filters"), leaf, "filters or Fortran order")
        codec = None if metadata["compressor"] is None else metadata["compressor"]["id"]
    else:
        _require(version == 3, leaf, f"Zarr format {brief(version)}")
        name, grid, keys = metadata["data_type"], metadata["chunk_grid"], metadata["chunk_key_encoding"]
        _require(grid["name"] == "regular" and keys["name"] == "default", leaf, "an unusual chunk grid")
        chunk, first = grid["configuration"]["chunk_shape"], ["c"]
        separator = _configuration(keys).get("separator", "/")
        inner, codec = _codecs(metadata["codecs"], leaf)
    _require(codec in EXPANSION, leaf, f"the codec {brief(codec)}")
    _require(separator in (".", "/"), leaf, f"the key separator {brief(separator)}")
    dtype = dtype_named(name) if name in STANDARD or name in EXTENDED else None
    if dtype is None:
        raise Unread(f"gives {leaf} the dtype {brief(name)}")

    shape = checked_shape(metadata["shape"], dtype, leaf)
    chunk = _tile(chunk, shape, dtype, leaf)
    if math.prod(chunk) > max(_FREE_ELEMENTS, 16 * math.prod(shape)) and 0 not in shape:
        raise Malformed(f"gives {leaf} chunks of shape {list(chunk)}, far larger than the array")
    if inner is not None:
        inner = _tile(inner, chunk, dtype, leaf)
        _require(not any(n % part for n, part in zip(chunk, inner)), leaf, "uneven inner chunks")
    if math.prod(grid_shape(shape, inner or chunk)) > limits.CHUNKS:
        raise Malformed(f"gives {leaf} more than the limit of {limits.CHUNKS:,} chunks")

    # With no fill value, tensorstore stores chunks of zeros too.
    fill = metadata["fill_value"]
    complete = complete or fill is None
    _require(complete or fill in (0, [0, 0], "0x00"), leaf, f"the fill value {brief(fill)}")

    def key(cell: Shape) -> str:
        return str(separator).join([*first, *map(str, cell)]) or "0"

    return ZarrArray(
        shape, dtype, chunk, inner, codec, complete, lambda c: lookup(key(c)), lambda c: prefix + key(c)
    )


def _codecs(codecs: Any, leaf: str) -> tuple[Any, str | None]:
    """The inner chunk shape and the compression of a Zarr 3 array."""
    inner = None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = _configuration(codecs[0])
        inner, codecs, index = sharding["chunk_shape"], sharding["codecs"], sharding["index_codecs"]
        usual = [codec["name"] for codec in index] == ["bytes", "crc32c"] and _little_endian(index[0])
        _require(usual and sharding.get("index_location", "end") == "end", leaf, "an unusual chunk index")
        expect(inner, list, f"the inner chunk shape of {leaf}")
    names = [codec["name"] for codec in codecs]
    usual = names[:1] == ["bytes"] and len(names) <= 2 and _little_endian(codecs[0])
    _require(usual, leaf, f"the codecs {brief(codecs)}")
    return inner, names[1] if names[1:] else None


def _configuration(entry: Any) -> dict[str, Any]:
    return expect(expect(entry, dict, "a codec").get("configuration", {}), dict, "a codec's configuration")


def _little_endian(codec: Any) -> bool:
    return bool(_configuration(codec).get("endian", "little") == "little")


def _tile(tile: Any, shape: Shape, dtype: np.dtype[Any], leaf: str) -> Shape:
    extents = checked_shape(tile, dtype, f"the chunks of {leaf}")
    if len(extents) != len(shape) or 0 in extents:
        raise Malformed(f"gives {leaf} chunks of shape {brief(tile)}, which do not fit {list(shape)}")
    if math.prod(grid_shape(shape, extents)) > limits.CHUNKS:
        raise Malformed(f"gives {leaf} more than the limit of {limits.CHUNKS:,} chunks")
    return extents


def _require(holds: bool, leaf: str, feature: str) -> None:
    if not holds:
        raise Unread(f"stores {leaf} with {feature}")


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
