"""Decodes one stored chunk as a stream, so that a chunk of any size passes through small buffers."""

from __future__ import annotations

import gzip
import io
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import zstandard

from jaxckpt.format.checksums import crc32c
from jaxckpt.plan.boxes import Box, Shape, box_shape, c_strides, intersect, within
from jaxckpt.sources.orbax.stored import Fault, Stored
from jaxckpt.sources.orbax.zarr_arrays import EXPANSION
from jaxckpt.storage.base import Bytes, Store

Target = tuple[Box, npt.NDArray[Any]]  # a box of an array, and the memory that holds that box
STREAMED = ("zstd", "gzip")
_ABSENT = (2**64 - 1, 2**64 - 1)


class _File:
    """A stored value as the file that decompressors read."""

    def __init__(self, store: Store, stored: Stored, piece: int) -> None:
        self.at = 0
        self._store, self._stored, self._piece = store, stored, piece
        self._buffer = b""
        self._buffer_at = 0

    def read(self, count: int) -> bytes:
        if not self._buffer_at <= self.at < self._buffer_at + len(self._buffer):
            self._buffer = self._stored.read_part(self._store, self.at, self.at + self._piece)
            self._buffer_at = self.at
        data = self._buffer[self.at - self._buffer_at : self.at - self._buffer_at + count]
        self.at += len(data)
        return data

    def readinto(self, into: Bytes) -> int:
        """Read no more than is asked, which suits bytes that need no decoding."""
        data = self._stored.read_part(self._store, self.at, self.at + len(into))
        into[: len(data)] = np.frombuffer(data, np.uint8)
        self.at += len(data)
        return len(data)


class Stream:
    """The `nbytes` that a value decodes to, read forwards. It holds a piece and the codec's window."""

    def __init__(
        self,
        store: Store,
        stored: Stored,
        codec: str | None,
        nbytes: int,
        piece: int,
        zstd: zstandard.ZstdDecompressor,
    ) -> None:
        self.at, self.zstd = 0, zstd
        self._key, self._nbytes, self._piece = stored.key, nbytes, piece
        too_short = not stored.whole_file and nbytes > stored.length * EXPANSION[codec]
        if too_short or (codec is None and stored.length > nbytes):
            raise Fault(self._key, f"has a chunk of {stored.length:,} bytes, which cannot be its {nbytes:,}")
        file: Any = _File(store, stored, piece)
        self._file = file
        if codec == "zstd":
            self._file = zstd.stream_reader(
                file if stored.data is None else stored.data, read_size=piece, read_across_frames=True
            )
        elif codec == "gzip":
            self._file = gzip.GzipFile(fileobj=file, mode="rb")
        elif codec == "blosc":
            self._file = io.BytesIO(_blosc(store, stored, nbytes))

    def skip_to(self, position: int) -> None:
        if isinstance(self._file, _File):
            self._file.at = self.at = position
        elif position > self.at:
            scratch = np.empty(min(position - self.at, self._piece), np.uint8)
            while self.at < position:
                self.read_into(scratch[: position - self.at])

    def read_into(self, into: Bytes) -> None:
        try:
            done = 0
            while done < len(into):
                count = self._file.readinto(into[done:])
                if not count:
                    raise Fault(self._key, "has a chunk that ends early")
                done += count
            self.at += done
            if self.at == self._nbytes and self._file.read(1):
                raise Fault(self._key, "has a chunk that is too long")
        except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise Fault(self._key, f"has a chunk that does not decompress ({error})") from None


def _blosc(store: Store, stored: Stored, nbytes: int) -> bytes:
    """Blosc has no streaming form, and trusts the sizes in its header."""
    from numcodecs import blosc

    if not 16 <= stored.length <= nbytes + 16 or (
        struct.unpack("<4xI4xI", stored.part(0, 16).read(store)) != (nbytes, stored.length)
    ):
        raise Fault(stored.key, "has a chunk of the wrong size")
    try:
        return bytes(blosc.decompress(stored.read(store)))
    except (RuntimeError, ValueError, SystemError) as error:
        raise Fault(stored.key, f"has a chunk that does not decompress ({error})") from None


def inner_chunk_index(store: Store, stored: Stored, grid: Shape) -> npt.NDArray[np.uint64]:
    """The offset and length of each inner chunk, from the end of a chunk of Zarr 3's sharding codec."""
    size = 16 * math.prod(grid) + 4
    if size > stored.length:
        raise Fault(stored.key, "has a chunk that is truncated")
    index = stored.part(stored.length - size, stored.length).read(store)
    if crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise Fault(stored.key, "has a chunk that is truncated, or whose index fails its checksum")
    return np.frombuffer(index[:-4], "<u8").reshape(*grid, 2)


def inner_chunk(stored: Stored, entry: npt.NDArray[np.uint64]) -> Stored | None:
    offset, length = entry.tolist()
    if (offset, length) == _ABSENT:
        return None
    if offset + length > stored.length:
        raise Fault(stored.key, "has a chunk whose index points outside it")
    return stored.part(offset, offset + length)


def band(chunk: Box, targets: Sequence[Target]) -> Box:
    """The smallest box that holds the chunk's part of every target and is contiguous in the chunk."""
    box = list(chunk)
    for axis, (low, high) in enumerate(chunk):
        start = max(min([target[axis][0] for target, _ in targets]), low)
        stop = min(max([target[axis][1] for target, _ in targets]), high)
        box[axis] = (start, stop)
        if stop - start > 1:
            break
    return tuple(box)


def position(box: Box, chunk: Box) -> int:
    """How many of the chunk's elements come before `box`."""
    strides = c_strides(box_shape(chunk))
    return sum([(start - origin) * n for (start, _), (origin, _), n in zip(box, chunk, strides)])


def view_of(memory: npt.NDArray[Any], held: Box, part: Box) -> npt.NDArray[Any]:
    """`part`, in memory that holds the box `held`."""
    return memory[within(part, held)] if held else memory


def scatter(stream: Stream, piece: Box, chunk: Box, targets: Sequence[Target]) -> None:
    """Decode a piece of a chunk once: straight into a target, if one holds all of it in order."""
    parts = [
        (part, view_of(memory, box, part))
        for box, memory in targets
        if (part := intersect(piece, box)) is not None
    ]
    if not parts:
        return
    decoded = next((view for part, view in parts if part == piece and view.flags.c_contiguous), None)
    if decoded is None:
        decoded = np.empty(box_shape(piece), parts[0][1].dtype)
    stream.skip_to(position(piece, chunk) * decoded.itemsize)
    stream.read_into(decoded.reshape(-1).view(np.uint8))
    for part, view in parts:
        if view is not decoded:
            view[...] = view_of(decoded, piece, part)
