"""Reads the header of a safetensors file, which describes one flat dict."""

from __future__ import annotations

import json
from typing import Any

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import dtype_named
from jaxckpt.format.limits import expect
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.sources.chunked import Scanned
from jaxckpt.sources.locations import Extent
from jaxckpt.sources.probing import FIRST_READ
from jaxckpt.sources.untrusted import (
    Malformed,
    Unread,
    bad_file,
    brief,
    check_count,
    check_paths,
    checked_shape,
    parsing,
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


def scan_safetensors(store: Store, key: str) -> Scanned:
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
        root = Branch("dict", tuple(tensors), tuple(map(ArrayRef, range(len(tensors)))))
        check_paths(root)
    arrays, extents = [info for info, _ in tensors.values()], [[extent] for _, extent in tensors.values()]
    return Scanned(root, arrays, extents, metadata)


def _tensor(name: str, entry: Any, key: str, data: int) -> tuple[ArrayInfo, Extent]:
    code = expect(expect(entry, dict, name).get("dtype"), str, f"the dtype of {name}")
    dtype = dtype_named(DTYPES.get(code, ""))
    if dtype is None:
        raise Unread(f"gives {name} the dtype {brief(code)}")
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
