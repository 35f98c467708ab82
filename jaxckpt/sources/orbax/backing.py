"""Checks, before memory is allocated for Orbax arrays, that enough is stored to fill it."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Sequence

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, c_strides, grid_shape
from jaxckpt.reporting.text import size_text
from jaxckpt.runtime import memory
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.decoding import EXPANSION
from jaxckpt.sources.locations import Extent, Location, WholeFile
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.storage.base import Store, damaged

_FEW_CHUNKS = 2**12
_TINY_CHUNK = 2**12  # takes more memory to plan than to hold
_ABSENT_CHUNKS = 2**16  # for each array, and in all if they are tiny; otherwise 16 times that in all


def has_many_tiny_chunks(array: ZarrArray) -> bool:
    """Whether merely going through its chunks could cost far more than its files suggest."""
    tile = array.inner or array.chunk
    tiny = math.prod(tile) * array.dtype.itemsize < _TINY_CHUNK
    return tiny and math.prod(grid_shape(array.shape, tile)) > _FEW_CHUNKS


def check_stored(store: Store, arrays: Sequence[tuple[ZarrArray, str]], options: Options) -> None:
    """Raise unless these arrays are stored, apart from as many left-out zeros as memory can take."""
    extents: list[tuple[Extent, str]] = []
    absent_in_all, counting = 0, threading.Lock()

    def length(location: Location | None, enough: int, leaf: str) -> int | None:
        """The length of a chunk, or `enough` if it has that much, or None if it is absent."""
        if isinstance(location, WholeFile):
            last = store.read(location.key, enough - 1, enough)
            return None if last is None else enough if last else store.size(location.key)
        if isinstance(location, Extent):
            extents.append((location, leaf))
        return None if location is None else location.length

    def unstored(array: ZarrArray, leaf: str) -> int:
        """How many bytes were left out as zeros. Raises unless the chunks could decode to all the others."""
        nonlocal absent_in_all
        grid, expansion = grid_shape(array.shape, array.chunk), EXPANSION[array.codec]
        # With few chunks, stop once enough bytes are found: the read itself soon finds any other damage.
        inner = math.prod(grid_shape(array.chunk, array.inner or array.chunk))
        few = math.prod(grid) * inner <= _FEW_CHUNKS or array.chunk_bytes // inner >= 2**20
        index = 16 * inner if array.inner else 0
        weight = 16 if array.chunk_bytes // inner < _TINY_CHUNK else 1
        lacking, absent = math.prod(array.shape) * array.dtype.itemsize, 0
        for cell in _cells(grid):
            enough = max(-(-lacking // expansion) if array.codec else min(lacking, array.chunk_bytes), 1)
            if (found := length(array.find(cell), max(enough, index), leaf)) is not None:
                if found < index:
                    raise damaged(store, array.chunk_key(cell), leaf, "is too short for its index")
                lacking -= found * expansion
            elif array.complete:
                raise damaged(store, array.chunk_key(cell), leaf, "is missing")
            else:
                absent += inner
                with counting:
                    absent_in_all += inner * weight
                if absent > _ABSENT_CHUNKS or absent_in_all > 16 * _ABSENT_CHUNKS:
                    problem = "is missing, with more chunks than can have been zeros"
                    raise damaged(store, array.chunk_key(cell), leaf, problem)
            if few and lacking <= 0:
                break
        if lacking > 0 and array.complete:
            raise damaged(
                store, array.chunk_key((0,) * len(grid)), leaf, "is too short for the array's shape"
            )
        return max(lacking, 0)

    def reach(extent: Extent, leaf: str) -> None:
        end = extent.offset + extent.length
        if not (last := store.read(extent.key, max(end - 1, 0), end)):
            raise damaged(store, extent.key, leaf, "is missing" if last is None else "is truncated")

    parts = [arrays[start::REQUESTS] for start in range(min(REQUESTS, len(arrays)))]
    found = concurrently(lambda part: [(unstored(*each), each[1]) for each in part], parts, options)
    # If a file reaches the end of its last extent, it holds all the others too.
    farthest = {extent.key: (extent, leaf) for extent, leaf in sorted(extents)}
    concurrently(lambda pair: reach(*pair), list(farthest.values()), options)

    zeros = list(itertools.chain(*found))
    total = sum(nbytes for nbytes, _ in zeros)
    if total and total > (room := max(memory.memory_limit(options), memory.free_memory() // 2)):
        raise CorruptCheckpointError(
            f"{store.url} stores nothing for {size_text(total)} of its arrays, most of it in "
            f"{max(zeros)[1]}. Old Orbax releases left out zeros, but the limit for that is "
            f"{size_text(room)}.",
            remedy="If you trust the checkpoint, raise Options(memory_limit=) above that size.",
            leaf=max(zeros)[1],
        )


def _cells(grid: Shape) -> Iterator[Shape]:
    """Every cell in C order. `itertools.product` would first build a tuple as long as each axis."""
    strides = c_strides(grid)
    return (tuple([n // step % size for step, size in zip(strides, grid)]) for n in range(math.prod(grid)))
