"""Compresses a chunk as a Blosc frame of byte planes, and decodes such a frame block by block.

Of a trained float, only the byte with the exponent compresses, and it has no repeats to find. So each block
is split into planes, one for each byte of an element, and zstd gets only the planes where it pays.
"Compressed chunks" in docs/format.md defines the frame.
"""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import zstandard

from jaxckpt.format.dtypes import FLOATS, NonFinite, dtype_name, has_nonfinite, itemsize_named

Bytes = npt.NDArray[np.uint8]
Codec = Literal["blosc", "zstd"]  # "zstd" is a plain frame for each chunk, as from release 1.1 and Orbax
_Coder = Callable[[memoryview], bytes | memoryview]
LEVEL = 1
GREATEST_RATIO = 2**15  # the densest zstd block is 4 bytes that stand for 128 KiB
LARGEST_BLOCK = 2**20

_HEADER = struct.Struct("<3sBIII")  # then the width, and the bytes of the chunk, of a block and of the frame
_KIND = bytes([2, 1, 0x81])  # the versions of Blosc's format and of zstd's, and flags for planes and zstd
_SIZE = struct.Struct("<I")
_SHORTEST_PLANE = 128  # Blosc does not split a block into shorter ones
_SPLIT_FROM = 2**12  # elements. With fewer, the planes' headers take what they save
_SAMPLED_FROM = 2**15  # elements. With fewer, a sample takes longer than a good choice saves
_SAMPLED_RUN = 256  # elements, of which 16 runs are the least that the engine's Huffman coder takes
# Steps of the golden ratio cover a chunk evenly, and fall in with no period of its rows.
_SAMPLED_AT = np.arange(16) * 0.6180339887 % 1


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.searching = zstandard.ZstdCompressor(level=LEVEL)
        hardly = zstandard.ZstdCompressionParameters(strategy=1, min_match=7, hash_log=6, window_log=17)
        self.hardly_searching = zstandard.ZstdCompressor(compression_params=hardly)
        self.decoder = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def numpy_split(block: Bytes, planes: Bytes, width: int, gap: int, pattern: NonFinite | None, /) -> bool:
    """Put the planes of `block` in `planes`, each after `gap` bytes, and say if any element matches."""
    block = block.copy()  # another thread may be changing it
    rows = planes[: len(block) + width * gap].reshape(width, -1)
    for byte in range(width):
        rows[byte, gap:] = block[byte::width]
    return has_nonfinite(block, pattern)


def numpy_join(planes: Sequence[Any], block: Bytes, /) -> None:
    for byte, plane in enumerate(planes):
        block[byte :: len(planes)] = np.frombuffer(plane, np.uint8)


def no_huffman(plane: memoryview, frame: memoryview, /) -> int:
    return 0


try:
    from jaxckpt._native import huffman, join, split
except ImportError:
    huffman, join, split = no_huffman, numpy_join, numpy_split  # type: ignore[assignment]


def plain_zstd(data: memoryview) -> bytes:
    return _contexts.searching.compress(data)


def _entropy_coded(plane: memoryview) -> memoryview | bytes:
    """A zstd frame with next to no search for repeats: on exponents, both faster and smaller."""
    length = huffman(plane, coded := np.empty(2 * len(plane), np.uint8).data)
    return coded[:length] if length else _contexts.hardly_searching.compress(plane)


def codec_for(compression: str | None) -> Codec | None:
    """What a save stores its chunks with, for a value of `Options.compression`."""
    return None if compression is None else "blosc"


def number_width(dtype: np.dtype[Any] | str) -> int:
    """The bytes of one number or character of an element. ml_dtypes' types may be given by name."""
    if isinstance(dtype, str):
        return itemsize_named(dtype) or 1
    return {"c": dtype.itemsize // 2, "U": 4, "S": 1}.get(dtype.kind, dtype.itemsize)


def compress(raw: Bytes, dtype: np.dtype[Any]) -> tuple[Bytes, bool]:
    """A chunk's frame, and whether it holds a NaN or an infinity, which is true even if `raw` is changing."""
    width, pattern = number_width(dtype), FLOATS.get(dtype_name(dtype) or "")
    if len(raw) >= width * _SPLIT_FROM:
        return _frame(raw, width, pattern)
    raw = raw.copy()
    return _frame(raw, 1, None)[0], has_nonfinite(raw, pattern)


def _frame(raw: Bytes, width: int, pattern: NonFinite | None) -> tuple[Bytes, bool]:
    # Blosc cannot split a last block that is short. With equal blocks, that is only a few elements.
    count = -(-len(raw) // LARGEST_BLOCK)
    size = len(raw) // width // count * width
    firsts = range(0, len(raw), size)
    starts = [_HEADER.size + 4 * len(firsts)]
    frame = np.empty(starts[0] + 4 * width * len(firsts) + len(raw), np.uint8)
    coders, nonfinite = _choose_coders(raw, width), False
    for first in firsts:
        block, rest = raw[first : first + size], frame[starts[-1] :]
        if len(block) == size:
            nonfinite |= split(block, rest, width, 4, pattern)
            starts.append(starts[-1] + _code(rest.data, size // width, coders))
        else:
            nonfinite |= split(block, rest[4:], width, 0, pattern)
            starts.append(starts[-1] + _code(rest.data, len(block), [None]))
    end = starts.pop()
    _HEADER.pack_into(frame.data, 0, _KIND, width, len(raw), size, end)
    struct.pack_into(f"<{len(starts)}I", frame.data, _HEADER.size, *starts)
    return frame[:end], nonfinite


def _code(streams: memoryview, size: int, coders: Sequence[_Coder | None]) -> int:
    """Compress planes of `size` bytes in place, each after room for its length. Returns their new end.

    A float's exponent is in its last plane, so the others stay where the split put them.
    """
    end = 0
    for byte, coder in enumerate(coders):
        start = byte * (4 + size)
        plane = streams[start + 4 : start + 4 + size]
        coded = coder(plane) if coder else plane
        stored = coded if len(coded) < size else plane
        if stored is not plane or start != end:
            streams[end + 4 : end + 4 + len(stored)] = stored
        _SIZE.pack_into(streams, end, len(stored))
        end += 4 + len(stored)
    return end


def _choose_coders(raw: Bytes, width: int) -> list[_Coder | None]:
    """For each plane, what does best on a sample. Integers, images and zeros compress in other planes too."""
    if len(raw) < width * _SAMPLED_FROM:
        return [*[plain_zstd] * (width - 1), _entropy_coded if width > 1 else plain_zstd]
    run = _SAMPLED_RUN * width
    runs = raw[: len(raw) // run * run].reshape(-1, run)
    sample = runs[(_SAMPLED_AT * len(runs)).astype(np.intp)].reshape(-1)
    split(sample, planes := np.empty_like(sample), width, 0, None)

    def choose(plane: memoryview) -> _Coder | None:
        if (searched := len(plain_zstd(plane))) > 0.97 * len(plane):
            return None
        return plain_zstd if searched < 0.9 * len(_entropy_coded(plane)) else _entropy_coded

    return [choose(plane.data) for plane in planes.reshape(width, -1)]


class Frame(NamedTuple):
    """The header of a frame. Its methods raise ValueError, with the cause, for one that is not valid."""

    width: int
    nbytes: int
    block_size: int
    starts: Sequence[int]  # where each block begins in the frame, and after them the frame's length

    @classmethod
    def read(cls, head: Bytes, nbytes: int, length: int) -> Frame:
        """From the first bytes of a frame of `length` bytes, which should decode to `nbytes`."""
        try:
            kind, width, decoded, size, stored = _HEADER.unpack_from(head.data)
            if kind != _KIND or width not in (1, 2, 4, 8) or (decoded, stored) != (nbytes, length):
                raise ValueError("its header does not agree with the manifest")
            least = max(min(nbytes, LARGEST_BLOCK // 2), width * _SHORTEST_PLANE * (width > 1))
            if not least <= size <= min(nbytes, LARGEST_BLOCK) or size % width or nbytes % width:
                raise ValueError(f"its blocks have {size:,} bytes")
            count = -(-nbytes // size)
            starts = [*struct.unpack_from(f"<{count}I", head.data, _HEADER.size), length]
        except struct.error:
            raise ValueError("its header is cut short") from None
        if starts[0] != _HEADER.size + 4 * count or starts != sorted(set(starts)):
            raise ValueError("its blocks are not in order")
        if max(stop - start for start, stop in itertools.pairwise(starts)) > size + 4 * width:
            raise ValueError("a block is too long")
        return cls(width, nbytes, size, starts)

    def decode(self, stored: Bytes, block: Bytes) -> None:
        """Fill `block`, which has the size of one block, from that block's stored bytes."""
        count = self.width if len(block) == self.block_size else 1
        size, rest = len(block) // count, stored.data
        streams: list[Any] = []
        for _ in range(count):
            length = int.from_bytes(rest[:4], "little")
            if len(rest) < 4 + length:
                raise ValueError("a block is cut short")
            stream, rest = rest[4 : 4 + length], rest[4 + length :]
            streams.append(stream if length == size else _decompressed(stream, size))
        if rest:
            raise ValueError("a block is too long")
        if count < self.width:
            streams = list(np.frombuffer(streams[0], np.uint8).reshape(self.width, -1))
        join(streams, block)


def _decompressed(stream: memoryview, size: int) -> bytes:
    try:
        if zstandard.frame_content_size(stream) != size:  # zstd would allocate whatever it declares
            raise ValueError("a plane has the wrong size")
        return _contexts.decoder.decompress(stream, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
