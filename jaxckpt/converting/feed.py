"""Reads pieces of arrays in batches, a batch ahead of whoever takes them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt import memory
from jaxckpt.converting.taken import Taken
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Box, box_shape, slabs, volume, whole
from jaxckpt.sources.base import Fill, Reader
from jaxckpt.sources.stacks import Casts, apply_casts, request
from jaxckpt.storage.base import Pending
from jaxckpt.streaming import batched

Values = npt.NDArray[Any]
_BOOKKEEPING = 1024  # what a piece costs beyond its bytes
_SMALLEST_BATCH = 2**16


class Piece(NamedTuple):
    array: int  # its position in `Taken.arrays`
    box: Box


class _Batch(NamedTuple):
    values: dict[int, Values]
    reads: Pending[None]
    casts: Casts
    ready: bool = False


class Feed:
    """Gives the values of `pieces` by position. Any order works, and their own reads each once."""

    def __init__(self, taken: Taken, reader: Reader, pieces: Sequence[Piece], options: Options) -> None:
        self._taken, self._reader, self._pieces = taken, reader, pieces
        costs = [volume(box) * element_cost(taken, array) + _BOOKKEEPING for array, box in pieces]
        self._batches = [
            run for run, _ in batched(range(len(pieces)), costs.__getitem__, batch_bytes(options))
        ]
        self._batch_of = [number for number, run in enumerate(self._batches) for _ in run]
        self._started: dict[int, _Batch] = {}
        self.done = 0  # bytes taken

    def take(self, position: int) -> Values:
        """The value of a piece, which is taken only once."""
        number = self._batch_of[position]
        for passed in self._started.keys() - {number, number + 1}:
            self._started.pop(passed).reads.result()
        for wanted in range(number, min(number + 2, len(self._batches))):
            if wanted not in self._started:
                self._started[wanted] = self._start(self._batches[wanted])
            if wanted == number and not self._started[number].ready:
                batch = self._started[number]
                batch.reads.result()
                apply_casts(batch.casts)
                self._started[number] = batch._replace(ready=True)
        value = self._started[number].values.pop(position)
        self.done += value.nbytes
        return value

    def __iter__(self) -> Iterator[Values]:
        return map(self.take, range(len(self._pieces)))

    def _start(self, positions: Sequence[int]) -> _Batch:
        values = {}
        regions: dict[int, list[tuple[Box, Values]]] = {}
        for position in positions:
            array, box = self._pieces[position]
            values[position] = np.empty(box_shape(box), self._taken.arrays[array].info.dtype)
            regions.setdefault(array, []).append((box, values[position]))
        fills: list[Fill] = []
        casts: Casts = []
        for array, boxes in regions.items():
            path, _, _, sources, stacked = self._taken.arrays[array]
            request(self._taken.source.arrays, sources, stacked, path, boxes, fills, casts)
        return _Batch(values, self._reader.fill(fills), casts)


@contextlib.contextmanager
def feeding(taken: Taken, pieces: Sequence[Piece], options: Options) -> Iterator[Feed]:
    with contextlib.closing(taken.source.reader()) as reader:
        yield Feed(taken, reader, pieces, options)


def batch_bytes(options: Options) -> int:
    """Two batches are held at a time, which leaves the rest of the limit to the reader and the writer."""
    return max(memory.window(options) // 4, _SMALLEST_BATCH)


def element_cost(taken: Taken, array: int) -> int:
    """The bytes that one element takes while it is read and cast."""
    output = taken.arrays[array]
    saved, wanted = taken.source.arrays[output.sources[0]].dtype, output.info.dtype
    return wanted.itemsize + (saved.itemsize if saved != wanted else 0)


def in_order(taken: Taken, arrays: Iterable[int], options: Options) -> list[Piece]:
    """Pieces that give the elements of these arrays one after another, each in C order."""
    most = batch_bytes(options)
    return [
        Piece(array, box)
        for array in arrays
        for box in slabs(whole(taken.arrays[array].info.shape), max(most // element_cost(taken, array), 1))
    ]
