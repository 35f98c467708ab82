"""`Part`, and the array that parts make. Nothing is read: its shape and dtype are worked out beforehand."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo, Box, Shape
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.format.paths import Leaf
from jaxckpt.tree import fit
from jaxckpt.tree.messages import info_text, shown, value_text
from jaxckpt.tree.origins import Assembled, Computed, Index, Origin, Segment, box_of, kept_axes, view_of

Axes = tuple[int | None, ...]
_ALL = slice(None)
_MOST_CELLS = 2**24  # in the grid that the edges of a leaf's parts make
_SAME_SHAPE = "Its result's shape and dtype must not depend on the values."


@dataclass(frozen=True)
class Part:
    """What a `rename` function may return, alone or in a list: `new[put] = apply(saved[take])`.

        def split(path):  # one saved leaf feeds three
            return [Part(name, take=np.s_[:, n * 64 : (n + 1) * 64]) for n, name in enumerate("qkv")]

        def stack(path):  # several fill one, each transposed
            return Part("kernel", apply=np.transpose, put=int(path.removeprefix("layer_")))

    The parts of a leaf must fill it exactly. Only `take` is read, and memory holds one part at a time.

    Args:
        path: The new leaf.
        take: Integers and slices with no step, which index the saved leaf. By default, all of it.
        apply: A function of the NumPy value. It is first called on zeros, to learn what it returns.
        put: The same kind of index into the new leaf, counted from the start. By default, all of it.
    """

    path: str
    _: KW_ONLY
    take: Any = None
    apply: Callable[[Any], Any] | None = None
    put: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise TypeError(f"A Part's path is a string, not {self.path!r}.")
        if self.apply is not None and not callable(self.apply):
            raise TypeError(f"`apply` of the Part {shown(self.path)} is {self.apply!r}, not a function.")
        for name in ("take", "put"):
            try:
                _entries(getattr(self, name))
            except TypeError:
                raise TypeError(
                    f"`{name}` of the Part {shown(self.path)} is {getattr(self, name)!r}. It takes integers "
                    "and slices with no step, such as np.s_[0, :, 4:8]. Do anything else in `apply`."
                ) from None


class Derived(NamedTuple):
    """An array that is derived from saved ones by slicing, joining or a function."""

    origin: Origin
    info: ArrayInfo
    axes: Axes  # for each of its axes, the one that it was in the first saved leaf
    lossless: bool = False  # it holds all of each saved leaf, unchanged

    def map_axes(self, labels: Sequence[Any]) -> tuple[Any, ...]:
        """Map `labels`, one for each axis of the saved leaf, to the axes of this array."""
        return tuple([None if axis is None or axis >= len(labels) else labels[axis] for axis in self.axes])

    def then(self, origin: Origin, shape: Shape, dtype: np.dtype[Any], axes: Axes) -> Derived:
        """An array derived from this one. `axes` maps each new axis to an axis of this array."""
        info = self.info
        derived = Derived(origin, info, axes[: len(axes) - bool(info.key_impl)])
        spec = info.spec
        if spec is not None and spec.partition:
            partition = list(derived.map_axes(spec.partition))
            while partition and partition[-1] is None:
                partition.pop()
            spec = spec._replace(partition=tuple(partition))
        if dtype != info.dtype:
            info = info._replace(dtype=dtype, weak=False, big_endian=False)
        kind = "numpy" if info.kind == "scalar" and shape else info.kind
        return Derived(origin, info._replace(shape=shape, spec=spec, kind=kind), derived.map_axes(self.axes))


def unchanged(origin: Origin, info: ArrayInfo) -> Derived:
    return Derived(origin, info, tuple(range(len(info.leaf_shape))))


Probes = dict[Any, tuple[Shape, np.dtype[Any], Axes]]


def computed(
    derived: Derived,
    functions: Sequence[Callable[[Any], Any]],
    argument: str,
    path: str,
    where: str,
    known: Probes,
) -> Derived:
    """`functions` applied to `derived`. They are first tried on zeros, to learn the result's shape."""
    convert = fit.converter(functions, derived.info, path, where, argument=argument)
    identity = tuple(map(id, functions))
    key = (identity, derived.info.shape, derived.info.dtype, derived.info.key_impl)
    if key not in known:
        zeros = np.zeros(derived.info.shape, derived.info.dtype)  # which takes no memory until it is written
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = convert(zeros)
        except Exception as error:
            error.add_note(f"`{argument}` was given zeros, to learn the shape and dtype that it returns.")
            raise
        if zeros.size and not result.size and not _always_empty(functions, derived.info, result.shape):
            raise MismatchError(
                f"{where}: `{argument}` returned no elements for {shown(path)} when it was tried on zeros.",
                remedy=f"{_SAME_SHAPE} To empty a leaf, give `rename` a Part with take=np.s_[:0].",
                leaf=path,
            )
        known[key] = result.shape, fit.native(result.dtype), _source_axes(zeros, result)
    shape, dtype, axes = known[key]

    def function(value: npt.NDArray[Any]) -> npt.NDArray[Any]:
        value = convert(value)
        if (found := ArrayInfo(value.shape, fit.native(value.dtype))) != ArrayInfo(shape, dtype):
            raise MismatchError(
                f"{where}: `{argument}` returned {info_text(found)} for {shown(path)}, and "
                f"{info_text(ArrayInfo(shape, dtype))} when it was tried on zeros.",
                remedy=_SAME_SHAPE,
                leaf=path,
            )
        return value

    return derived.then(Computed(shape, dtype, derived.origin, function, identity), shape, dtype, axes)


def _always_empty(functions: Sequence[Callable[[Any], Any]], info: ArrayInfo, shape: Shape) -> bool:
    """Whether the functions give `shape` whatever the values, as they do if they can be traced with none.

    Nothing is read for an empty result, so it would never be compared with the real one.
    """
    try:
        import jax

        traced = jax.eval_shape(
            lambda x: functools.reduce(lambda value, function: function(value), functions, x),
            jax.ShapeDtypeStruct(info.shape, jax.dtypes.canonicalize_dtype(info.dtype)),  # type: ignore[no-untyped-call]
        )
    except Exception:
        return False
    return bool(traced.shape == shape)


def _source_axes(given: npt.NDArray[Any], result: npt.NDArray[Any]) -> Axes:
    """Guess which axis of `given` each axis of `result` came from, by size and then by stride."""
    free, axes = list(range(given.ndim)), list[int | None]()
    for size, stride in zip(result.shape, result.strides):
        alike = [axis for axis in free if given.shape[axis] == size]
        axes.append(next((axis for axis in alike if given.strides[axis] == stride), next(iter(alike), None)))
        free = [axis for axis in free if axis != axes[-1]]
    return tuple(axes)


class _Placed(NamedTuple):
    leaf: Leaf
    value: Derived  # `apply(saved[take])`
    put: Index
    open_ended: list[int]  # the axes on which `put` reaches the new leaf's end

    @property
    def text(self) -> str:
        node = self.leaf.node
        text = info_text(self.value.info) if isinstance(node, ArrayRef) else value_text(node.value)
        return f"{'' if self.value.lossless else 'the part of '}{shown(self.leaf.path)} is {text}"


class Assembler:
    """Makes the leaves of one `rename` from their parts."""

    def __init__(self, arrays: Sequence[ArrayInfo], where: str) -> None:
        self._arrays, self._where, self._path = arrays, where, ""
        self._probes: Probes = {}

    def assemble(
        self, path: str, parts: Sequence[tuple[Leaf, Part]]
    ) -> tuple[tuple[Leaf, ...], Derived | None]:
        """The saved leaves in order of position, and the array that they form (None for plain values)."""
        self._path = path
        placed = sorted([self._placed(*pair) for pair in parts], key=lambda part: box_of(part.put))
        first = placed[0]
        boxes = [box_of(part.put) for part in placed]
        shape = tuple([max(stop for _, stop in axis) for axis in zip(*boxes)])
        for part in placed:
            if len(part.put) != len(first.put) or _kind(part) != _kind(first):
                raise self._unlike(first, part)
        for part, box in zip(placed, boxes):
            for axis in part.open_ended:
                if box[axis][1] != shape[axis]:
                    longest = next(p for p, other in zip(placed, boxes) if other[axis][1] == shape[axis])
                    raise self._unlike(*([longest, part] if longest is first else [part, longest]))
        edges, owners = self._grid(placed, boxes, shape)
        leaves = tuple([part.leaf for part in placed])
        if not isinstance(first.leaf.node, ArrayRef):
            return leaves, None
        if len(placed) == 1 and shape == first.value.info.shape:
            return leaves, first.value
        dtype, kept = first.value.info.dtype, kept_axes(first.put)
        origin = Assembled(shape, dtype, tuple(map(_segment, placed)), edges, owners)
        axes = tuple([kept.index(axis) if axis in kept else None for axis in range(len(shape))])
        derived = first.value.then(origin, shape, dtype, axes)
        return leaves, derived._replace(lossless=all(part.value.lossless for part in placed))

    def _placed(self, leaf: Leaf, part: Part) -> _Placed:
        if isinstance(leaf.node, ArrayRef):
            value = unchanged(leaf.node.array, self._arrays[leaf.node.array])._replace(lossless=True)
        elif part.take is None and part.apply is None:
            value = Derived(-1, ArrayInfo((), np.dtype(bool)), (), lossless=True)
        else:
            problem = f"{shown(leaf.path)} is {value_text(leaf.node.value)}, not an array"
            raise self._error(problem, "Return a plain path for it.")
        if part.take is not None:
            value = self._taken(value, part.take, leaf)
        if part.apply is not None:
            value = computed(value, [part.apply], "apply", leaf.path, self._where, self._probes)

        entries, info = _entries(part.put), value.info
        slices = sum(isinstance(entry, slice) for entry in entries)
        sizes, put, open_ended = iter(info.shape), list[int | tuple[int, int]](), []
        start = f"{shown(leaf.path)} gives {info_text(info)}, and its `put` is {_text(entries)}"
        if slices > len(info.leaf_shape):
            raise self._error(start, "Give `put` one slice at most for each axis of the part.")
        for entry in _expanded(entries, len(info.leaf_shape) - slices) + [_ALL] * bool(info.key_impl):
            if min([entry] if isinstance(entry, int) else [entry.start or 0, entry.stop or 0]) < 0:
                raise self._error(start, "Count from the start, since the parts decide where the leaf ends.")
            if isinstance(entry, int):
                put.append(entry)
                continue
            span = (entry.start or 0, (entry.start or 0) + next(sizes))
            if entry.stop is None:
                open_ended.append(len(put))
            elif entry.stop != span[1]:
                raise self._error(start, "Make each slice as long as that axis of the part.")
            put.append(span)
        return _Placed(leaf, value, tuple(put), open_ended)

    def _taken(self, saved: Derived, index: Any, leaf: Leaf) -> Derived:
        entries, info = _entries(index), saved.info
        spare = len(info.leaf_shape) - sum(entry is not ... for entry in entries)
        problem = f"{shown(leaf.path)} is {info_text(info)}, which has no {_text(entries)} to take"
        if spare < 0:
            raise self._error(problem, "Give `take` fewer indexes.")
        take: list[int | tuple[int, int]] = []
        for entry, size in zip([*_expanded(entries, spare), _ALL], info.shape):
            try:
                at = range(size)[entry]
            except IndexError:
                raise self._error(problem, "Keep `take` within the leaf.") from None
            take.append(at if isinstance(at, int) else (at.start, at.start + len(at)))
        shape = tuple([at[1] - at[0] for at in take if not isinstance(at, int)])
        if shape == info.shape:
            return saved
        segments = (Segment(saved.origin, tuple(take), _whole(shape)),)
        owners = np.zeros([min(size, 1) for size in shape], np.intp)
        origin = Assembled(shape, info.dtype, segments, tuple([[0, size] for size in shape]), owners)
        return saved.then(origin, shape, info.dtype, tuple(kept_axes(tuple(take))))

    def _grid(
        self, placed: Sequence[_Placed], boxes: Sequence[Box], shape: Shape
    ) -> tuple[tuple[list[int], ...], npt.NDArray[np.intp]]:
        """Cut the leaf at every part's edges, and check that each cell is in exactly one part."""
        edges = tuple([sorted({0, *(end for span in axis for end in span)}) for axis in zip(*boxes)])
        if math.prod(grid := [len(axis) - 1 for axis in edges]) > max(_MOST_CELLS, len(boxes)):
            filled = sum([math.prod([stop - start for start, stop in box]) for box in boxes])
            if filled != math.prod(shape):
                problem = f"its {len(boxes):,} parts have {filled:,} elements for its {math.prod(shape):,}"
                raise self._error(problem, "Place the parts so that they fill it, with no gaps or overlaps.")
            problem = f"its parts' edges cut it into more than {_MOST_CELLS:,} pieces"
            raise self._error(problem, "Line the parts up, or join them in two conversions.")
        owners = np.full(grid, -1, np.intp)

        def place(cell: Sequence[int]) -> str:
            spans = [(axis[n], axis[n + 1]) for axis, n in zip(edges, cell)]
            entries = [
                _ALL if (a, b) == (0, size) else a if b == a + 1 else slice(a, b)
                for (a, b), size in zip(spans, shape)
            ]
            while entries and entries[-1] == _ALL:
                entries.pop()
            return shown(self._path) + (_text(entries) if entries else "")

        for number, box in enumerate(boxes):
            cells = [
                slice(*[bisect.bisect_left(axis, end) for end in span]) for axis, span in zip(edges, box)
            ]
            mine = view_of(owners, cells)
            if mine.max(initial=-1) >= 0:
                cell = [span.start + n for span, n in zip(cells, np.argwhere(mine >= 0)[0])]
                both = [shown(placed[n].leaf.path) for n in (owners[tuple(cell)], number)]
                raise MismatchError(
                    f"{self._where}: `rename` sends both {both[0]} and {both[1]} to {place(cell)}.",
                    remedy="Give them paths or places that do not overlap, or drop one by renaming it to "
                    "None.",
                    leaf=self._path,
                )
            mine[...] = number
        if owners.min(initial=0) < 0:
            gap = place(np.argwhere(owners < 0)[0])
            raise self._error(f"no part fills {gap}", "Number or place the parts from 0, with no gaps.")
        return edges, owners

    def _unlike(self, first: _Placed, other: _Placed) -> MismatchError:
        return self._error(
            f"{first.text} and {other.text}",
            "Parts must be arrays of one dtype whose shapes fit together, or equal values.",
        )

    def _error(self, problem: str, remedy: str) -> MismatchError:
        return MismatchError(
            f"{self._where}: `rename` cannot make {shown(self._path)}: {problem}.",
            remedy=remedy,
            leaf=self._path,
        )


def _kind(part: _Placed) -> object:
    """What the parts of one leaf have in common."""
    node, info = part.leaf.node, part.value.info
    return (info.dtype, info.key_impl) if isinstance(node, ArrayRef) else (type(node.value), node)


def _segment(part: _Placed) -> Segment:
    origin = part.value.origin
    if isinstance(origin, Assembled):  # by `take` alone
        return origin.segments[0]._replace(put=part.put)
    return Segment(origin, _whole(part.value.info.shape), part.put)


def _whole(shape: Shape) -> Index:
    return tuple([(0, size) for size in shape])


def _entries(index: Any) -> list[Any]:
    """A basic index as ints, slices of ints and `...`. Raises TypeError for any other."""

    def integer(value: Any) -> int:
        if isinstance(value, bool):  # NumPy would treat it as a mask
            raise TypeError
        return operator.index(value)

    entries: list[Any] = []
    for entry in () if index is None else index if isinstance(index, tuple) else (index,):
        if isinstance(entry, slice) and (entry.step is None or integer(entry.step) == 1):
            entries.append(
                slice(*[None if end is None else integer(end) for end in (entry.start, entry.stop)])
            )
        else:
            entries.append(entry if entry is ... and ... not in entries else integer(entry))
    return entries


def _expanded(entries: list[Any], count: int) -> list[Any]:
    """With `count` whole axes in place of the `...`, or at the end."""
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[_ALL] * count, *entries[at + 1 :]]


def _text(entries: Sequence[Any]) -> str:
    def one(entry: Any) -> str:
        if isinstance(entry, slice):
            return ":".join("" if end is None else str(end) for end in (entry.start, entry.stop))
        return "..." if entry is ... else str(entry)

    return f"[{', '.join(map(one, entries))}]"
