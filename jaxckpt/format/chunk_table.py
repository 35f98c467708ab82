"""The manifest's chunk table: where each chunk is, and the checksums of its blocks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.format.checksums import BLOCK

OWN_FILE = 0  # in the `file` column; n stands for the nth pack, counted from 1
_COLUMNS = {"file": "<u4", "offset": "<u8", "length": "<u4", "crc32c": "<u4"}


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
        return np.concatenate([[0], np.cumsum(-(-self.length.astype(np.int64) // BLOCK))])

    def row(self, index: int) -> tuple[int, int, int, bytes]:
        """One chunk's file, offset, length and block checksums."""
        crcs = self.crc32c[self.first_block.item(index) : self.first_block.item(index + 1)]
        return self.file.item(index), self.offset.item(index), self.length.item(index), crcs.tobytes()

    def reordered(self, order: npt.NDArray[np.intp]) -> ChunkTable:
        counts = np.diff(self.first_block)[order]
        shift = self.first_block[order] - (np.cumsum(counts) - counts)
        blocks = np.repeat(shift, counts) + np.arange(counts.sum())
        return ChunkTable(self.file[order], self.offset[order], self.length[order], self.crc32c[blocks])

    def encode(self) -> dict[str, bytes]:
        return {
            name: getattr(self, name).astype(dtype, copy=False).tobytes() for name, dtype in _COLUMNS.items()
        }


def decode_table(columns: dict[str, Any]) -> ChunkTable:
    """A view of the stored columns. Raises ValueError if their lengths disagree."""
    if not all(isinstance(columns.get(name), bytes) for name in _COLUMNS):
        raise ValueError("the chunk table lacks a column")
    table = ChunkTable(*(np.frombuffer(columns[name], dtype) for name, dtype in _COLUMNS.items()))
    if not len(table.file) == len(table.offset) == len(table.length):
        raise ValueError("the chunk table's columns differ in length")
    if len(table.crc32c) != table.first_block[-1]:
        raise ValueError("the chunk table does not have one checksum for each block")
    return table


def table_of(rows: Sequence[tuple[int, int, int]], crcs: bytes) -> ChunkTable:
    """A table from (file, offset, length) rows and their block checksums."""
    file, offset, length = np.array(rows, np.uint64).reshape(-1, 3).T
    return ChunkTable(file.astype(np.uint32), offset, length.astype(np.uint32), np.frombuffer(crcs, "<u4"))


def concatenate(tables: Sequence[ChunkTable]) -> ChunkTable:
    return ChunkTable(*(np.concatenate([getattr(table, name) for table in tables]) for name in _COLUMNS))
