"""Decodes one stored chunk as a stream, so that a chunk of any size passes through small buffers.

Boxes here count bytes on their last axis, as in `plan.reads`.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import struct
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from jaxckpt.errors import CheckpointError
from jaxckpt.format.chunks import BLOCK
from jaxckpt.format.compression import GREATEST_RATIO
from jaxckpt.plan.boxes import Box, box_shape, c_strides, intersect, within
from jaxckpt.sources.locations import Extent, Fault, InMemory
from jaxckpt.storage.base import Bytes, Pending, Queue

Region = tuple[Box, Bytes]  # a box of an array, and the memory that holds that box
# The most that a stored byte can decode to, for each codec.
EXPANSION = {None: 1, "gzip": 1032, "zstd": GREATEST_RATIO, "blosc": GREATEST_RATIO}
_MARGIN = 2**16


class ReadAhead:
    """An extent as the file that a decompressor reads, with its next ranges requested ahead."""

    def __init__(self, queue: Queue, extent: Extent, leaf: str, request_size: int, depth: int) -> None:
        self.key, self.length = extent.key, extent.length
        self.goal = extent.length  # about how far it will be read
        self.depth = depth  # ranges held at once, the one being read included
        self._queue, self._extent, self._leaf, self._request_size = queue, extent, leaf, request_size
        self._requests: deque[tuple[Bytes, Pending[None]]] = deque()
        self._current = memoryview(b"")
        self._used = self._received = self._requested = 0

    @property
    def held(self) -> int:
        return len(self._current) + self._requested - self._received

    def read(self, count: int) -> memoryview:
        if self._used == len(self._current) and self._received < self.length:
            self._current = memoryview(b"")
            self._request_more()
            buffer, pending = self._requests.popleft()
            pending.result()
            self._current, self._used = buffer.data, 0
            self._received += len(buffer)
        data = self._current[self._used : self._used + count]
        self._used += len(data)
        return data

    def settle(self) -> None:
        """Wait for what is in flight, so that the queue releases its buffers. `read` raises any failure."""
        for _, pending in self._requests:
            with contextlib.suppress(CheckpointError):
                pending.result()

    def _request_more(self) -> None:
        # If the estimated goal was too low, the distance read beyond it doubles each time.
        goal = max(self.goal, 2 * self._received - self.goal) + _MARGIN
        goal = min(goal + -goal % BLOCK if self._extent.crcs else goal, self.length)
        while self._requested < goal and len(self._requests) < self.depth:
            start, stop = self._requested, min(self._requested + self._request_size, goal)
            read, buffer = self._extent.request(start, stop, self._leaf)
            self._requests.append((buffer, self._queue.read([read])))
            self._requested = stop


class Stream:
    """The `nbytes` that a chunk decodes to, read forwards."""

    def __init__(
        self, source: ReadAhead | InMemory, codec: str | None, nbytes: int, zstd: zstandard.ZstdDecompressor
    ) -> None:
        check_length(source.key, source.length, codec, nbytes)
        self.at, self.source, self.nbytes = 0, source, nbytes
        self._codec, self._zstd = codec, zstd
        stored: Any = source if isinstance(source, ReadAhead) else source.data
        self._file: Any
        if codec == "zstd":
            self._file = zstd.stream_reader(stored, read_size=BLOCK, read_across_frames=True)
        elif codec == "gzip":
            file: Any = _Copying(source) if stored is source else io.BytesIO(stored)
            self._file = gzip.GzipFile(fileobj=file, mode="rb")
        else:
            self._file = io.BytesIO(_blosc(source, nbytes) if codec else stored)

    @property
    def held(self) -> int:
        """The memory that it takes while it waits."""
        codec = self.nbytes if self._codec == "blosc" else self._zstd.memory_size()
        return codec + (self.source.held if isinstance(self.source, ReadAhead) else self.source.length)

    def skip_to(self, position: int) -> None:
        if position > self.at:
            scratch = np.empty(min(position - self.at, BLOCK), np.uint8)
            while self.at < position:
                self.read_into(scratch[: position - self.at])

    def read_into(self, into: Bytes) -> None:
        try:
            done = 0
            while done < len(into):
                count = self._file.readinto(into[done:])
                if not count:
                    raise Fault(self.source.key, "has a chunk that ends early")
                done += count
            self.at += done
            if self.at == self.nbytes and self._file.read(1):
                raise Fault(self.source.key, "has a chunk that is too long")
        except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise Fault(self.source.key, f"has a chunk that does not decompress ({error})") from None


class _Copying:
    """A `ReadAhead` for gzip, which needs `bytes`, and treats a short read as the end of the file."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self, count: int) -> bytes:
        data = bytes(self._source.read(count))
        while len(data) < count and (more := self._source.read(count - len(data))):
            data += more
        return data


def check_length(key: str, length: int, codec: str | None, nbytes: int) -> None:
    longest = {None: nbytes, "blosc": nbytes + 16}.get(codec, length)
    if nbytes > length * EXPANSION[codec] or length > longest:
        raise Fault(key, f"has a chunk of {length:,} bytes, which cannot decode to {nbytes:,}")


def _blosc(source: ReadAhead | InMemory, nbytes: int) -> bytes:
    """Blosc has no streaming form, and trusts the sizes in its header."""
    from numcodecs import blosc

    if isinstance(source, ReadAhead):
        data: bytes | memoryview = b"".join(iter(lambda: source.read(source.length), b""))
    else:
        data = source.data
    if len(data) < 16 or struct.unpack_from("<4xI4xI", data) != (nbytes, len(data)):
        raise Fault(source.key, "has a chunk of the wrong size")
    try:
        return bytes(blosc.decompress(data))
    except (RuntimeError, ValueError, SystemError) as error:
        raise Fault(source.key, f"has a chunk that does not decompress ({error})") from None


def band(chunk: Box, regions: Sequence[Region]) -> Box:
    """The smallest box that holds the chunk's part of every region and is contiguous in the chunk."""
    box = list(chunk)
    for axis, (low, high) in enumerate(chunk):
        start = max(min([wanted[axis][0] for wanted, _ in regions]), low)
        stop = min(max([wanted[axis][1] for wanted, _ in regions]), high)
        box[axis] = (start, stop)
        if stop - start > 1:
            break
    return tuple(box)


def position(box: Box, chunk: Box) -> int:
    """How many of the chunk's bytes come before `box`."""
    strides = c_strides(box_shape(chunk))
    return sum([(start - origin) * n for (start, _), (origin, _), n in zip(box, chunk, strides)])


def overlaps(box: Box, regions: Sequence[Region]) -> list[Region]:
    """The parts of `regions` that lie in `box`."""
    return [
        (part, memory if part == wanted else memory[within(part, wanted)])
        for wanted, memory in regions
        if (part := intersect(box, wanted)) is not None
    ]


def scatter(stream: Stream, slab: Box, chunk: Box, regions: Sequence[Region]) -> None:
    """Decode a slab of a chunk once: straight into a region, if one holds all of it in order."""
    if not (parts := overlaps(slab, regions)):
        return
    decoded = next((view for part, view in parts if part == slab and view.flags.c_contiguous), None)
    if decoded is None:
        decoded = np.empty(box_shape(slab), np.uint8)
    if slab != chunk:
        stream.skip_to(position(slab, chunk))
    stream.read_into(decoded.reshape(-1))
    for part, view in parts:
        if view is not decoded:
            view[...] = decoded[within(part, slab)]
