"""The result of matching: which arrays to read, and how they become the caller's tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy.typing as npt

from jaxckpt.format.arrays import ArrayInfo


class Wanted(NamedTuple):
    """One array of the result."""

    path: str
    # Saved arrays by position, or the value itself for a saved Python number. Several only when stacked.
    sources: tuple[int | npt.NDArray[Any], ...]
    stacked: bool  # the sources lie along a new leading axis
    # The array to produce: its shape and dtype after stacking, `resize` and `cast`, and the rest as saved.
    # With a `convert`, shape and dtype are known only from what that returns.
    info: ArrayInfo
    like: Any = None  # the array or ShapeDtypeStruct at this place in `like`
    to: Any = None  # this leaf's share of `to=`: None, "numpy", a device, a sharding or a mesh
    logical_axes: tuple[Any, ...] | None = None  # `like`'s, else the saved ones
    resized: bool = False  # only the overlap is read, and the rest comes from `like`
    # From the whole saved (and stacked) value to the whole result: `transform`, then the checks, `cast` and
    # `resize` that had to wait for it.
    convert: Callable[[npt.NDArray[Any]], npt.NDArray[Any]] | None = None


class Match(NamedTuple):
    wanted: Sequence[Wanted]
    build: Callable[[Sequence[Any]], Any]  # from one finished leaf for each of `wanted`, to the tree
