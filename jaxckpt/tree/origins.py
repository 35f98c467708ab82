"""What matching hands to reading: the arrays that are wanted, and where their values come from.

An origin is a saved array, a value in memory, parts of others, or a function of one.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayInfo, Box, Shape

Values = npt.NDArray[Any]
Origin: TypeAlias = "int | Values | Assembled | Computed"  # an int is a saved array's position
Index = tuple[int | tuple[int, int], ...]  # for every axis, a position or (start, stop)


class Segment(NamedTuple):
    """`new[put] = origin[take]`. The ranges of the two indexes pair up in order."""

    origin: Origin
    take: Index
    put: Index


@dataclass(frozen=True)
class Assembled:
    """An array that its segments fill exactly."""

    shape: Shape
    dtype: np.dtype[Any]
    segments: tuple[Segment, ...]
    # The segments' edges on each axis make a grid. `owners` has the segment of each of its cells.
    edges: tuple[list[int], ...] = field(compare=False)
    owners: npt.NDArray[np.intp] = field(compare=False)

    def touching(self, box: Box) -> list[int]:
        """The positions of the segments that have elements in `box`."""
        cells = [
            slice(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
            for edges, (start, stop) in zip(self.edges, box)
        ]
        return list(dict.fromkeys(view_of(self.owners, cells).ravel().tolist()))

    @functools.cached_property
    def computes(self) -> bool:
        return any(computes(segment.origin) for segment in self.segments)

    @functools.cached_property
    def strided(self) -> bool:
        """Whether some segment gains or loses a last axis, and so cannot be read straight into place."""
        return any(isinstance(i[-1], int) for _, take, put in self.segments for i in (take, put) if i)


@dataclass(frozen=True)
class Computed:
    """A function of the whole of another array. The whole result stays in memory while it is needed."""

    shape: Shape
    dtype: np.dtype[Any]
    origin: Origin
    function: Callable[[Values], Values] = field(compare=False)
    identity: tuple[int, ...]  # of the caller's functions, which need not be hashable


class Wanted(NamedTuple):
    """One array of the result."""

    path: str
    origin: Origin
    # The array to produce: its shape and dtype after `rename`, `resize` and casts, and the rest as saved.
    # With a `convert`, shape and dtype are known only from what that returns.
    info: ArrayInfo
    like: Any = None  # the array or ShapeDtypeStruct at this place in `like`
    to: Any = None  # this leaf's share of `to=`: None, "numpy", a device, a sharding, a Format or a mesh
    logical_axes: tuple[Any, ...] | None = None  # `like`'s, else the saved ones
    resized: bool = False  # only the overlap is read, and the rest comes from `like`
    # From the whole value of `origin` to what is cast and resized: `transform`, and its checks.
    convert: Callable[[Values], Values] | None = None
    dtype: np.dtype[Any] | None = None  # what a floating-point result of `convert` is cast to


def computes(origin: Origin) -> bool:
    """Whether a function makes any of its values."""
    return origin.computes if isinstance(origin, Assembled) else isinstance(origin, Computed)


def saved_arrays(origin: Origin) -> Iterator[int]:
    if isinstance(origin, int):
        yield origin
    elif isinstance(origin, Computed):
        yield from saved_arrays(origin.origin)
    elif isinstance(origin, Assembled):
        for segment in origin.segments:
            yield from saved_arrays(segment.origin)


def box_of(index: Index) -> Box:
    return tuple([(at, at + 1) if isinstance(at, int) else at for at in index])


def kept_axes(index: Index) -> list[int]:
    return [axis for axis, at in enumerate(index) if not isinstance(at, int)]


def view_of(array: Values, slices: Sequence[slice]) -> Values:
    """`array[slices]`, which is a view even of a 0-d array."""
    return array[tuple(slices)] if slices else array
