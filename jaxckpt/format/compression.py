"""The zstd codec for chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

LEVEL = 1
# The densest zstd block is 4 bytes that stand for 128 KiB.
GREATEST_RATIO = 2**15


def codec() -> Any:
    from numcodecs import Zstd

    return Zstd(level=LEVEL, checksum=False)


def compress(data: npt.NDArray[np.uint8]) -> bytes:
    return bytes(codec().encode(data))


def decompress(frame: npt.NDArray[np.uint8], nbytes: int) -> npt.NDArray[np.uint8]:
    """The `nbytes` that `frame` holds. Raises ValueError if it holds anything else."""
    if _content_size(frame[:18].tobytes()) != nbytes:
        raise ValueError(f"is not a zstd frame of {nbytes} bytes")
    out = np.empty(nbytes, np.uint8)
    try:
        codec().decode(frame, out)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"does not decompress ({error})") from None
    return out


def _content_size(header: bytes) -> int | None:
    """The size that a frame header declares (RFC 8878, section 3.1.1.1)."""
    if len(header) < 6 or header[:4] != b"\x28\xb5\x2f\xfd":
        return None
    single_segment = header[4] >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[header[4] & 3]
    width = (single_segment, 2, 4, 8)[header[4] >> 6]
    return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2) if width else None
