"""A chunk's values as the bytes that are stored, for a save and for a conversion to Zarr."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.format import compression
from jaxckpt.plan.boxes import Shape
from jaxckpt.storage.base import Bytes
from jaxckpt.workers import Workers


def raw(value: npt.NDArray[Any], chunk_shape: Shape, dtype: np.dtype[Any]) -> Bytes:
    """Little-endian C-order bytes, padded to a whole chunk. It copies only if `value` is not those."""
    if value.shape != chunk_shape:
        padded = np.zeros(chunk_shape, dtype)
        padded[tuple(map(slice, value.shape))] = value
        value = padded
    elif not (value.flags.c_contiguous and value.dtype.isnative):
        value = np.ascontiguousarray(value, dtype)
    return value.reshape(-1).view(np.uint8)


def stored(chunks: Sequence[Bytes], compressors: Workers | None) -> Sequence[Bytes | bytes]:
    """Raw chunks compressed side by side, or as they are if there are no compressors."""
    if compressors is None:
        return chunks
    return [job.result() for job in [compressors.submit(compression.compress, chunk) for chunk in chunks]]
