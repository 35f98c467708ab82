"""Stored chunks: the checksums of their blocks, and the manifest's table of where each one is."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
import numpy.typing as npt

from jaxckpt.format.limits import field

BLOCK = 2**20
OWN_FILE = 0  # in the `file` column; n stands for the nth pack, counted from 1
_COLUMNS = {"file": "<u4", "offset": "<u8", "length": "<u4", "crc32c": "<u4"}
_UNSET = 2**32 - 1
_SLICE = 2**14  # rows to work on at once, in a table that may have tens of millions


def crc32c(data: bytes | memoryview | npt.NDArray[np.uint8], start: int = 0) -> int:
    """The CRC of `data`, after bytes whose CRC is `start`."""
    # The library takes `bytes` and NumPy arrays, but no other buffer.
    return int(
        google_crc32c.extend(start, data if isinstance(data, bytes) else np.frombuffer(data, np.uint8))
    )


def block_crcs(data: bytes | memoryview | npt.NDArray[np.uint8]) -> bytes:
    """One little-endian uint32 for each block of `data`. The last block may be short."""
    view = np.frombuffer(data, np.uint8)
    crcs = [crc32c(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK)]
    return struct.pack(f"<{len(crcs)}I", *crcs)


@dataclass(frozen=True, eq=False)
class ChunkTable:
    """A row for each chunk. `crc32c` has an entry for each block of each row in turn."""

    file: npt.NDArray[np.uint32]
    offset: npt.NDArray[np.uint64]
    length: npt.NDArray[np.uint32]
    crc32c: npt.NDArray[np.uint32]

    @functools.cached_property
    def first_block(self) -> npt.NDArray[np.int64]:
        """Where each row's checksums begin, and after them the number of blocks."""
        return _first_blocks(self.length)

    def row(self, index: int) -> tuple[int, int, int, bytes]:
        """One chunk's file, offset, length and block checksums."""
        crcs = self.crc32c[self.first_block.item(index) : self.first_block.item(index + 1)]
        return self.file.item(index), self.offset.item(index), self.length.item(index), crcs.tobytes()

    def fills(self, pack_sizes: Sequence[int]) -> bool:
        """Whether each byte of each pack is in exactly one chunk. `file` and `offset` must be in range."""
        packed = self.file != OWN_FILE
        if sum(pack_sizes) != int(self.length.sum(dtype=np.uint64, where=packed)):
            return False
        # With the packs laid end to end, each chunk must begin where another ends.
        bounds = np.cumsum([0, 0, *pack_sizes], dtype=np.int64)
        starts, ends = np.empty((2, np.count_nonzero(packed)), np.int64)
        done = 0
        for first in range(0, len(packed), _SLICE):
            rows = slice(first, first + _SLICE)
            chosen = slice(None) if packed[rows].all() else packed[rows]
            file, offset, length = (
                column[rows][chosen].astype(np.int64) for column in (self.file, self.offset, self.length)
            )
            here = slice(done, done := done + len(file))
            np.add(bounds[file], offset, out=starts[here])
            np.add(starts[here], length, out=ends[here])
            if (ends[here] > bounds[1:][file]).any():
                return False
        starts.sort()
        ends.sort()
        return np.array_equal(starts[1:], ends[:-1])

    def columns(self) -> dict[str, npt.NDArray[np.uint8]]:
        """The bytes of each column as they are stored, without a copy."""
        return {
            name: np.ascontiguousarray(getattr(self, name), dtype).view(np.uint8)
            for name, dtype in _COLUMNS.items()
        }

    def encode(self) -> dict[str, bytes]:
        return {name: column.tobytes() for name, column in self.columns().items()}


def decode_table(columns: dict[str, Any]) -> ChunkTable:
    """A view of the stored columns. Raises ValueError if their lengths disagree."""
    table = ChunkTable(*(np.frombuffer(field(columns, name, bytes), t) for name, t in _COLUMNS.items()))
    if not len(table.file) == len(table.offset) == len(table.length):
        raise ValueError("the chunk table's columns differ in length")
    if len(table.crc32c) != table.first_block[-1]:
        raise ValueError("the chunk table does not have one checksum for each block")
    return table


def table_of(rows: Sequence[tuple[int, int, int]], crcs: bytes) -> ChunkTable:
    """A table from (file, offset, length) rows and their block checksums."""
    file, offset, length = np.array(rows, np.uint64).reshape(-1, 3).T
    return ChunkTable(file.astype(np.uint32), offset, length.astype(np.uint32), np.frombuffer(crcs, "<u4"))


def interleave(count: int, pieces: Iterable[tuple[npt.NDArray[np.intp], ChunkTable]]) -> ChunkTable:
    """One table of `count` rows, from smaller tables that each come with the places of their rows."""
    file, offset, length = np.empty(count, np.uint32), np.empty(count, np.uint64), np.empty(count, np.uint32)
    origin = np.full(count, _UNSET, np.uint32)  # where each row's checksums are among those of all the pieces
    checksums, given, blocks = [np.empty(0, np.uint32)], 0, 0
    for rows, piece in pieces:
        file[rows], offset[rows], length[rows] = piece.file, piece.offset, piece.length
        origin[rows] = (piece.first_block[:-1] + blocks).astype(np.uint32)
        checksums.append(piece.crc32c)
        given, blocks = given + len(rows), blocks + len(piece.crc32c)
    if given != count or origin.max(initial=0) == _UNSET:
        raise AssertionError("the pieces do not hold each row exactly once")
    unordered, crc32c, done = np.concatenate(checksums), np.empty(blocks, np.uint32), 0
    for start in range(0, count, _SLICE):
        places, first = origin[start : start + _SLICE], _first_blocks(length[start : start + _SLICE])
        places = np.repeat(places - first[:-1], np.diff(first)) + np.arange(first[-1])
        crc32c[done : (done := done + len(places))] = unordered[places]
    return ChunkTable(file, offset, length, crc32c)


def _first_blocks(length: npt.NDArray[np.uint32]) -> npt.NDArray[np.int64]:
    first = np.zeros(len(length) + 1, np.int64)
    np.add(length, BLOCK - 1, out=first[1:], dtype=np.int64)
    first >>= BLOCK.bit_length() - 1
    return first.cumsum(out=first)
