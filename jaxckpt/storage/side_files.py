"""Reads a file that is kept beside a tree, a part at a time, from wherever it is."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.format.manifest import FileRecord
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import failing

_LARGEST_READ = 2**24


class SideFile(NamedTuple):
    size: int
    parts: Callable[[], Iterator[bytes]]  # its bytes in order. Each part but the last is whole blocks
    where: str | None = None  # its path or URL, unless it is in memory


def in_memory(data: bytes) -> SideFile:
    return SideFile(len(data), lambda: (data[at : at + BLOCK] for at in range(0, len(data), BLOCK)))


def on_disk(path: str, status: os.stat_result) -> SideFile:
    """A user's file. Reading it raises unless it is still as it was at `status`."""
    return SideFile(status.st_size, functools.partial(_unchanged_parts, path, status), path)


def _unchanged_parts(path: str, then: os.stat_result) -> Iterator[bytes]:
    left = then.st_size
    with failing(path, "read"), open(path, "rb") as file:
        while left and len(part := file.read(min(left, BLOCK))) == min(left, BLOCK):
            left -= len(part)
            yield part
        whole, now = not left and not file.read(1), os.fstat(file.fileno())
    if not whole or (now.st_ino, now.st_mtime_ns) != (then.st_ino, then.st_mtime_ns):
        raise StorageError(
            f"{path} changed while it was being saved.",
            remedy="Finish writing it before the save, or pass its bytes in `files`.",
            file=path,
        )


def checked_parts(store: Store, key: str, record: FileRecord) -> Iterator[bytes]:
    """The bytes of a checkpoint's file. Each part is checked before it is given."""
    step = max(min(store.window // 4, _LARGEST_READ) // BLOCK, 1) * BLOCK
    if (size := store.size(key)) != record.size:
        problem = "is missing" if size is None else f"has {size:,} bytes, and should have {record.size:,}"
        raise _damaged(store, key, problem)
    for start in range(0, record.size, step):
        part = store.read(key, start, min(start + step, record.size)) or b""
        if block_crcs(part) != record.crcs[4 * start // BLOCK : 4 * (start + step) // BLOCK]:
            raise _damaged(store, key, "has a wrong checksum")
        yield part


def _damaged(store: Store, key: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"A file saved with the tree is damaged: {store.where(key)} {problem}.",
        remedy="Copy the checkpoint again from its origin, or use an earlier one. Its tree may still load.",
        file=store.where(key),
    )
