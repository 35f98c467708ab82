"""A chunk's values as the bytes that are stored, for a save and for a conversion to Zarr."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.format import compression
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape
from jaxckpt.storage.base import Bytes
from jaxckpt.workers import Workers, usable_cores


def raw(value: npt.NDArray[Any], chunk_shape: Shape, dtype: np.dtype[Any]) -> Bytes:
    """Little-endian C-order bytes, padded to a whole chunk. It copies only if `value` is not those."""
    if value.shape != chunk_shape:
        padded = np.zeros(chunk_shape, dtype)
        padded[tuple(map(slice, value.shape))] = value
        value = padded
    elif not (value.flags.c_contiguous and value.dtype.isnative):
        value = np.ascontiguousarray(value, dtype)
    return value.reshape(-1).view(np.uint8)


def start_compressors(options: Options, threads: contextlib.ExitStack) -> Workers | None:
    """Compressors that end with `threads`, if `options` asks for compression."""
    if options.compression is None:
        return None
    return threads.enter_context(contextlib.closing(Workers(options.threads or min(usable_cores(), 32))))


def stored(chunks: Sequence[Bytes], compressors: Workers | None) -> Sequence[Bytes | bytes]:
    """Raw chunks compressed side by side, or as they are if there are no compressors."""
    if compressors is None:
        return chunks
    return [job.result() for job in [compressors.submit(compression.compress, chunk) for chunk in chunks]]
