"""The Zarr v3 side of the format: safe node names for leaves, and `zarr.json` documents."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.format import compression
from jaxckpt.format.dtypes import EXTENDED, dtype_name
from jaxckpt.format.layout import ZARR_JSON
from jaxckpt.format.limits import NESTING


def group_document(attributes: Mapping[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


GROUP = group_document({})

_NAME_LENGTH = 100
_PATH_LENGTH = 500
_NAME = r"[A-Za-z0-9_~-][A-Za-z0-9_.~-]{0,127}"
PATH = re.compile(rf"{_NAME}(?:/{_NAME})*")
# Beyond odd characters: a dot at either end, Zarr's reserved prefix and file, tensorstore's lock suffix, and
# the device names of Windows.
_UNSAFE = re.compile(
    r"[^A-Za-z0-9_.-]|^\.|\.\Z|^_(?=_)|\.(?=__lock\Z)|^(?=zarr\.json\Z|(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).",
    re.IGNORECASE | re.ASCII,
)
# What Zarr itself objects to, for names that never reach a filesystem.
_NOT_IN_ZARR = re.compile(r"[/\\~]|^\.(?=\.*\Z)|^_(?=_)|^z(?=arr\.json\Z)")


@functools.lru_cache(maxsize=4096)
def escape(key: str, on_disk: bool = True) -> str:
    """A key as a node's name. Each unsafe character becomes `~XX` for each of its UTF-8 bytes."""
    unsafe = _UNSAFE if on_disk else _NOT_IN_ZARR
    name = unsafe.sub(lambda m: "".join(f"~{b:02X}" for b in m[0].encode("utf-8", "surrogatepass")), key)
    return name or "~"


def process_group(process: int) -> str:
    """The group for a process's arrays under `PerProcess`. No key escapes to this name."""
    return f"~process{process}"


def node_paths(leaves: Iterable[Sequence[str]], on_disk: bool = True) -> list[str]:
    """A Zarr path for each leaf, given its keys. It reads like the leaf's path wherever that is safe.

    A name that is taken gets `~~` and a number. On disk, so does one that is too long, and case is ignored.
    """
    groups: dict[tuple[str, str], str] = {}
    taken: set[str] = set()
    fold = str.lower if on_disk else str

    def claim(parent: str, key: str) -> str:
        name = escape(key, on_disk)
        path = parent + name
        if (on_disk and len(name) > _NAME_LENGTH) or fold(path) in taken:
            path = f"{parent}{name[:_NAME_LENGTH]}~~{len(taken)}"
        taken.add(fold(path))
        return path

    paths = []
    for keys in leaves:
        *folders, last = "/".join(keys).split("/", NESTING)  # each level costs as much as its whole path
        parent = ""
        for key in folders:
            if on_disk and len(parent) > _PATH_LENGTH:
                break
            if (parent, key) not in groups:
                groups[parent, key] = claim(parent, key) + "/"
            parent = groups[parent, key]
        paths.append(claim(parent, last))
    return paths


def documents(arrays: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
    """Every `zarr.json` below the root group's, as (key, content), for (Zarr path, array document) pairs."""
    groups: set[str] = set()
    for path, document in arrays:
        yield f"{path}/{ZARR_JSON}", document
        while (path := path.rpartition("/")[0]) and path not in groups:
            groups.add(path)
            yield f"{path}/{ZARR_JSON}", GROUP


@functools.lru_cache(maxsize=1024)
def array_document(
    shape: tuple[int, ...],
    dtype: np.dtype[Any] | str,  # one of ml_dtypes' types may be given by its name
    chunk_shape: tuple[int, ...],
    codec: compression.Codec | None,
) -> bytes:
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if codec == "blosc":
        planes = {"shuffle": "shuffle", "typesize": compression.number_width(dtype)}
        blocks = {"cname": "zstd", "clevel": compression.LEVEL, "blocksize": compression.LARGEST_BLOCK}
        codecs.append({"name": "blosc", "configuration": blocks | planes})
    elif codec:
        codecs.append({"name": "zstd", "configuration": {"level": compression.LEVEL, "checksum": False}})
    data_type, fill_value = _data_type(dtype)
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": fill_value,
        "codecs": codecs,
        "attributes": {},
    }
    return json.dumps(document).encode()


def _data_type(dtype: np.dtype[Any] | str) -> tuple[Any, Any]:
    """Zarr's `data_type` and `fill_value`. Every chunk is written, so the fill value is never read."""
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    if isinstance(dtype, str) or name in EXTENDED:
        return name, 1.0 if name == "float8_e8m0fnu" else 0  # that type has no zero
    if dtype.kind in "US":
        name = "fixed_length_utf32" if dtype.kind == "U" else "null_terminated_bytes"
        return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}, ""
    if dtype.kind in "mM":
        unit, scale = np.datetime_data(dtype)
        return {
            "name": f"numpy.{dtype.type.__name__}",
            "configuration": {"unit": unit, "scale_factor": scale},
        }, 0
    return name, {"b": False, "c": [0.0, 0.0]}.get(dtype.kind, 0)
