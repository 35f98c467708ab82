"""Opens a safetensors file, or the several files that an index lists, as one flat dict."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import dtype_named
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import Source
from jaxckpt.sources.locations import Extent
from jaxckpt.sources.probing import FIRST_READ
from jaxckpt.sources.raw import raw_source
from jaxckpt.sources.untrusted import (
    Malformed,
    bad_file,
    brief,
    check_count,
    check_paths,
    checked_shape,
    expect,
    inside,
    parsing,
    read_object,
    truncated,
)
from jaxckpt.storage.base import Store

HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "BOOL": "bool", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E8M0": "float8_e8m0fnu",
    "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip


class _Header(NamedTuple):
    tensors: dict[str, tuple[ArrayInfo, Extent]]
    metadata: dict[str, Any]


def open_safetensors(store: Store, key: str, options: Options) -> Source:
    """The tensors of the file or index at `key`."""
    tensors, metadata = (
        _indexed(store, key, options) if key.lower().endswith(".json") else _header(store, key)
    )
    root = Branch("dict", tuple(tensors), tuple(map(ArrayRef, range(len(tensors)))))
    with parsing(store, key):
        check_paths(root)
    arrays = [info for info, _ in tensors.values()]
    extents = [[extent] for _, extent in tensors.values()]
    return raw_source("safetensors", store, options, root, arrays, extents, metadata or None)


def _indexed(store: Store, key: str, options: Options) -> _Header:
    with parsing(store, key):
        files = expect((read_object(store, key) or {}).get("weight_map"), dict, "weight_map")
        check_count(len(files))
        names = sorted({inside(expect(file, str, "a file's name")) for file in files.values()})
        headers = dict(zip(names, concurrently(lambda name: _header(store, name), names, options)))
        for name, file in files.items():
            if name not in headers[file].tensors:
                raise Malformed(f"puts {brief(name)} in {file}, which does not hold it")
    return _Header(
        {name: headers[file].tensors[name] for name, file in files.items()},
        {name: value for header in headers.values() for name, value in header.metadata.items()},
    )


def _header(store: Store, key: str) -> _Header:
    head = store.read(key, 0, FIRST_READ)
    if head is None or (size := store.size(key)) is None:
        raise bad_file(store, key, "is missing, as after an interrupted download")
    with parsing(store, key):
        length = int.from_bytes(head[:8], "little")
        if length > HEADER_BYTES:
            raise Malformed(f"is not safetensors, or has a header over the limit of {HEADER_BYTES:,} bytes")
        data = 8 + length
        if data > size:
            raise truncated(size, data)
        text = head[8:data] + ((data > len(head) and store.read(key, len(head), data)) or b"")
        entries = expect(json.loads(text.decode(), object_pairs_hook=_distinct), dict, "its header")
        metadata = expect(entries.pop("__metadata__", None) or {}, dict, "__metadata__")
        for value in metadata.values():
            expect(value, str, "an entry of __metadata__")
        check_count(len(entries))
        tensors = {name: _tensor(brief(name), entry, key, data) for name, entry in entries.items()}

        # Tensors fill the file exactly, so no byte belongs to two of them.
        end = data
        for offset, length in sorted((extent.offset, extent.length) for _, extent in tensors.values()):
            if offset != end:
                raise Malformed(f"has tensors that overlap or leave a gap at byte {min(offset, end):,}")
            end += length
        if end > size:
            raise truncated(size, end)
        if end < size:
            raise Malformed(f"has {size - end:,} bytes after its last tensor")
    return _Header(tensors, metadata)


def _tensor(name: str, entry: Any, key: str, data: int) -> tuple[ArrayInfo, Extent]:
    code = expect(expect(entry, dict, name).get("dtype"), str, f"the dtype of {name}")
    dtype = dtype_named(DTYPES.get(code, ""))
    if dtype is None:
        raise Malformed(f"gives {name} the dtype {brief(code)}, which jaxckpt does not read")
    info = ArrayInfo(checked_shape(entry.get("shape"), dtype, name), dtype)
    start, stop = [expect(n, int, f"an offset of {name}") for n in entry["data_offsets"]]
    if stop - start != info.nbytes:
        raise Malformed(f"gives {name} {stop - start:,} bytes, but its shape needs {info.nbytes:,}")
    return info, Extent(key, data + start, info.nbytes)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise Malformed("has the same key twice in its header")
    return found
