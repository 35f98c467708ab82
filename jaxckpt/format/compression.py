"""The zstd codec for chunks."""

from __future__ import annotations

from typing import Literal

import numpy as np
import numpy.typing as npt
import zstandard

Codec = Literal["zstd"]
LEVEL = 1
# The densest zstd block is 4 bytes that stand for 128 KiB.
GREATEST_RATIO = 2**15


def codec_for(compression: str | None) -> Codec | None:
    """What a save stores its chunks with, for a value of `Options.compression`."""
    return None if compression is None else "zstd"


def compress(data: npt.NDArray[np.uint8]) -> bytes:
    return zstandard.ZstdCompressor(level=LEVEL).compress(data.data)
