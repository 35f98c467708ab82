"""The zstd codec for chunks."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import zstandard

LEVEL = 1
# The densest zstd block is 4 bytes that stand for 128 KiB.
GREATEST_RATIO = 2**15


def compress(data: npt.NDArray[np.uint8]) -> bytes:
    return zstandard.ZstdCompressor(level=LEVEL).compress(data.data)


def decompress(frame: npt.NDArray[np.uint8], nbytes: int) -> bytes:
    """The `nbytes` that `frame` holds. Raises ValueError if it holds anything else."""
    try:
        if zstandard.frame_content_size(frame.data) != nbytes:
            raise ValueError(f"is not a zstd frame of {nbytes} bytes")
        return zstandard.ZstdDecompressor().decompress(frame.data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(f"does not decompress ({error})") from None
