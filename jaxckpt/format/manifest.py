"""The manifest: the one file whose presence commits a checkpoint, and which describes all the others."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

from jaxckpt.errors import CorruptCheckpointError, UnsupportedTypeError
from jaxckpt.format import compression, layout, limits
from jaxckpt.format.arrays import ArrayRecord, decode_arrays, encode_arrays
from jaxckpt.format.chunks import BLOCK, OWN_FILE, ChunkTable, crc32c, decode_table
from jaxckpt.format.dtypes import FLOATS
from jaxckpt.format.limits import field
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.format.nodes import Node
from jaxckpt.format.paths import array_paths
from jaxckpt.version import __version__

VERSION = 1
_FEATURES = ("blosc", "slim")  # that `requires` may name
_LONGEST_PART = 255  # in bytes, as on most filesystems
_LONGEST_NAME = 512  # half of a bucket's limit, which the checkpoint's own path shares
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class TooNewError(CorruptCheckpointError):
    """A later release wrote the checkpoint. It is not damaged, so nothing may fall back past it."""


class FileRecord(NamedTuple):
    size: int
    crcs: bytes  # of each block


@dataclass(frozen=True, eq=False)
class Manifest:
    attempt: str
    root: Node
    metadata: Any
    arrays: Sequence[ArrayRecord]
    codec: compression.Codec | None
    packs: Sequence[tuple[str, int]]  # name and size
    chunks: ChunkTable  # the arrays in order, and each one's chunks in C order
    files: Mapping[str, FileRecord] = dataclasses.field(default_factory=dict)
    slim: bool = False  # a step that has only some of its leaves left

    @functools.cached_property
    def first_row(self) -> list[int]:
        """Where each array's rows begin in the chunk table, and after them the number of rows."""
        return [0, *itertools.accumulate(record.chunk_count for record in self.arrays)]

    @functools.cached_property
    def nonfinite(self) -> list[str] | None:
        """The path of each array that holds a NaN or an infinity, or None if its writer did not check."""
        flags = [record.finite for record in self.arrays if record.dtype in FLOATS]
        if None in flags:
            return None
        paths = {} if all(flags) else array_paths(self.root)
        return [path for array, path in paths.items() if self.arrays[array].finite is False]


def encode_manifest(manifest: Manifest) -> bytes:
    """One msgpack map. Its last four bytes, which are its last field, are the CRC32C of all before them."""
    _check_chunks(manifest)
    fields = {
        "format": "jaxckpt",
        "version": VERSION,
        "requires": ["blosc"] * (manifest.codec == "blosc") + ["slim"] * manifest.slim,
        "writer": f"jaxckpt {__version__}",
        "attempt": manifest.attempt,
        "tree": encode_node(manifest.root),
        "metadata": encode_value(manifest.metadata),
        **encode_arrays(manifest.arrays),
        "compression": manifest.codec,
        "packs": [{"name": name, "size": size} for name, size in manifest.packs],
    }
    if manifest.files:
        fields["files"] = encode_files(manifest.files)
    # The chunk table can be hundreds of megabytes, which msgpack would copy three times.
    pack = msgpack.Packer()
    pieces = [pack.pack_map_header(len(fields) + 2), *map(pack.pack, itertools.chain(*fields.items()))]
    columns = manifest.chunks.columns()
    pieces += [pack.pack("chunks"), pack.pack_map_header(len(columns))]
    for name, column in columns.items():
        pieces += [pack.pack(name), _bin_header(len(column)), column]
    pieces += [pack.pack("crc32c"), _bin_header(4)]
    size = sum(map(len, pieces)) + 4
    if size > limits.MANIFEST_BYTES:
        raise UnsupportedTypeError(
            f"The manifest would be {size:,} bytes, and the limit is {limits.MANIFEST_BYTES:,}. "
            "Keep large `bytes` and long lists of numbers in arrays."
        )
    crc = functools.reduce(lambda crc, piece: crc32c(piece, crc), pieces, 0)
    return b"".join([*pieces, crc.to_bytes(4, "little")])


def with_attempt(data: bytes, old: str, new: str) -> bytes:
    """An encoded manifest for another attempt. All else stays as it is, even fields of a later release."""
    before, after = (msgpack.packb("attempt") + msgpack.packb(attempt) for attempt in (old, new))
    body = data[:-4].replace(before, after, 1)
    return body + crc32c(body).to_bytes(4, "little")


def _bin_header(size: int) -> bytes:
    """What msgpack puts before `size` bytes."""
    code, width = (0xC4, 1) if size < 2**8 else (0xC5, 2) if size < 2**16 else (0xC6, 4)
    return bytes([code]) + size.to_bytes(width, "big")


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Validate an untrusted manifest. `where` names its file in errors."""
    try:
        fields = _unpack(data)
        _check_version(fields, where)
        arrays = decode_arrays(fields)
        if fields.get("compression") not in (None, "blosc", "zstd"):
            raise ValueError("the compression is unknown")
        manifest = Manifest(
            attempt=_attempt(fields),
            root=decode_node(fields.get("tree"), len(arrays)),
            metadata=decode_value(fields.get("metadata")),
            arrays=arrays,
            codec=fields.get("compression"),
            packs=[
                (field(pack, "name", str), field(pack, "size", int)) for pack in field(fields, "packs", list)
            ],
            chunks=decode_table(field(fields, "chunks", dict)),
            files=decode_files(field(fields, "files", list, [])),
            slim="slim" in fields["requires"],
        )
        _check_chunks(manifest)
    except ValueError as error:
        raise unreadable(where, str(error)) from None
    return manifest


def unreadable(where: str, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{where} cannot be read: {cause}.",
        remedy="Copy the checkpoint again from its origin, or use an earlier one.",
    )


def attempt_of(data: bytes) -> str | None:
    """The attempt that a manifest names, or None if it is damaged."""
    try:
        return _attempt(_unpack(data))
    except ValueError:
        return None


def _unpack(data: bytes) -> dict[str, Any]:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, and `git lfs pull` fetches the real file")
    if len(data) < 5 or crc32c(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("its checksum is wrong, so it was cut short or damaged")
    try:
        # Skipping allocates nothing, and proves that each list holds as many items as it claims.
        skipper = msgpack.Unpacker(max_buffer_size=len(data))
        skipper.feed(data)
        skipper.skip()
        fields: dict[str, Any] = msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"it is not valid msgpack ({type(error).__name__})") from None
    if field(fields, "format", str) != "jaxckpt":
        raise ValueError("it is not a jaxckpt manifest")
    return fields


def _attempt(fields: dict[str, Any]) -> str:
    attempt = field(fields, "attempt", str)
    if not layout.ATTEMPT.fullmatch(attempt):
        raise ValueError("the attempt id is not 24 hexadecimal digits")
    return attempt


def _check_version(fields: dict[str, Any], where: str) -> None:
    version = field(fields, "version", int)
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    if version > VERSION:
        needs = f"format version {version}"
    elif features := [name for name in field(fields, "requires", list) if name not in _FEATURES]:
        needs = "the feature " + ", ".join(map(limits.shown, features[:9]))
    else:
        return
    raise TooNewError(f"{where} needs {needs}, which jaxckpt {__version__} does not read. Upgrade jaxckpt.")


def _check_chunks(manifest: Manifest) -> None:
    """Every chunk has one row, of the right length, and no stored byte stands for two chunks."""
    table, rows = manifest.chunks, manifest.first_row[-1]
    if rows > limits.CHUNKS:
        raise ValueError(f"it has {rows:,} chunks, and the limit is {limits.CHUNKS:,}")
    if rows != len(table.file):
        raise ValueError(f"the arrays have {rows:,} chunks, and the chunk table {len(table.file):,}")
    records = [record for record in manifest.arrays if record.chunk_count]
    firsts = np.unique(manifest.first_row)[:-1]

    def extremes(column: Any) -> tuple[Any, Any]:
        """The least and the greatest value in each array's rows."""
        return np.minimum.reduceat(column, firsts), np.maximum.reduceat(column, firsts)

    raw = np.array([record.chunk_bytes for record in records], np.int64)
    least, most = (length.astype(np.int64) for length in extremes(table.length))
    if manifest.codec:
        possible = (least * compression.GREATEST_RATIO >= raw) & (most <= raw + raw // 128 + 1024)
    else:
        possible = (least == raw) & (most == raw)
    if not possible.all():
        raise ValueError("a chunk's length does not suit its shape")

    own = np.array([record.zarr is not None for record in records], bool)
    first_file, last_file = extremes(table.file)
    offset = np.maximum.reduceat(table.offset, firsts)
    if np.where(own, (last_file != OWN_FILE) | (offset != 0), first_file == OWN_FILE).any():
        raise ValueError("a chunk is not in the file that its array's record calls for")
    names = [name for name, _ in manifest.packs] + [f"/{r.zarr}" for r in manifest.arrays if r.zarr]
    if len(set(names)) != len(names):
        raise ValueError("two packs or two arrays have one name")
    if not all(
        layout.PACK.fullmatch(name) and 0 <= size <= limits.ARRAY_BYTES for name, size in manifest.packs
    ):
        raise ValueError("a pack's name or size is invalid")
    if rows and (last_file.max() > len(manifest.packs) or offset.max() > limits.ARRAY_BYTES):
        raise ValueError("a chunk lies outside the packs")
    if not table.fills([size for _, size in manifest.packs]):
        raise ValueError("a pack's size does not agree with its chunks")


def encode_files(files: Mapping[str, FileRecord]) -> list[dict[str, Any]]:
    return [{"name": name, "size": size, "crcs": crcs} for name, (size, crcs) in files.items()]


def decode_files(entries: list[Any]) -> dict[str, FileRecord]:
    check_names([field(entry, "name", str) for entry in entries])
    files = {e["name"]: FileRecord(field(e, "size", int), field(e, "crcs", bytes)) for e in entries}
    for name, (size, crcs) in files.items():
        if not 0 <= size <= limits.ARRAY_BYTES or len(crcs) != 4 * -(-size // BLOCK):
            raise ValueError(f"the size of the file {name!r} does not agree with its checksums")
    return files


def check_names(names: Iterable[str]) -> None:
    """Raise `ValueError` unless each name stays inside a folder, and all can be there on any storage."""
    files: dict[str, str] = {}
    for name in names:
        if problem := _name_problem(name):
            raise ValueError(f"the file name {name[:200]!r} {problem}")
        folded = unicodedata.normalize("NFC", name).casefold()
        if folded in files:
            raise ValueError(
                f"the file name {name!r} is there twice"
                if files[folded] == name
                else f"the file names {files[folded]!r} and {name!r} are the same name on some filesystems"
            )
        files[folded] = name
    for folder, name in files.items():
        while folder := folder.rpartition("/")[0]:
            if folder in files:
                raise ValueError(f"{files[folder]!r} is both a file and the folder of {name!r}")


def _name_problem(name: str) -> str | None:
    parts = name.split("/")
    if not name:
        return "is empty"
    if "\\" in name:
        return "has a backslash"
    if re.match(r"/|[A-Za-z]:", name):
        return "is absolute"
    if {"", ".", ".."} & set(parts):
        return "has a part that is empty, '.' or '..'"
    if _UNWRITABLE.search(name):
        return "has a control character, or is not valid Unicode"
    if len(name.encode()) > _LONGEST_NAME or any(len(part.encode()) > _LONGEST_PART for part in parts):
        return f"is over {_LONGEST_NAME} bytes, or has a part over {_LONGEST_PART}"
    if any(part.endswith(".__lock") for part in parts):
        return "has the suffix of tensorstore's locks"
    return None
