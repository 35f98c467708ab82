"""Asks a reader for boxes of a leaf that may be stacked from several saved arrays, or cast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import castable
from jaxckpt.plan.boxes import Box, whole, within
from jaxckpt.sources.base import Fill

Values = npt.NDArray[Any]
Casts = list[tuple[Values, Values, str]]  # a destination, its value in another dtype, and the leaf


def request(
    saved: Sequence[ArrayInfo],
    sources: Sequence[int | Values],
    stacked: bool,
    leaf: str,
    regions: Sequence[tuple[Box, Values]],
    fills: list[Fill],
    casts: Casts,
) -> None:
    """Add to `fills` the reads that `regions` need, and to `casts` what is left to do once those are done.

    A source is a saved array's position, or a value that is in memory already.
    """
    layers: dict[int, list[tuple[Box, Values]]] = {}
    for box, view in regions:
        if stacked:
            for at, layer in enumerate(range(*box[0])):
                layers.setdefault(layer, []).append((box[1:], view[at, ...]))
        elif view.size:
            layers.setdefault(0, []).append((box, view))
    for layer, boxes in layers.items():
        source = sources[layer]
        if not isinstance(source, int):
            for box, view in boxes:
                casts.append((view, source[within(box, whole(source.shape))] if box else source, leaf))
            continue
        if boxes[0][1].dtype != saved[source].dtype:
            buffers = [(box, np.empty(view.shape, saved[source].dtype)) for box, view in boxes]
            casts += [(view, buffer, leaf) for (_, view), (_, buffer) in zip(boxes, buffers)]
            boxes = buffers
        fills.append(Fill(source, leaf, boxes))


def apply_casts(casts: Casts) -> None:
    while casts:
        view, value, leaf = casts.pop()
        view[...] = castable(value, view.dtype, leaf)
