"""What `inspect` returns, and how it prints: a row for each leaf, below a summary."""

from __future__ import annotations

import enum
import itertools
import math
import pathlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxckpt.format.arrays import Partition
from jaxckpt.format.dtypes import EXTENDED, dtype_named
from jaxckpt.format.nodes import EnumMember, Placeholder
from jaxckpt.format.paths import key_text
from jaxckpt.reporting.text import (
    Table,
    array_text,
    as_html,
    as_lines,
    counted,
    printable,
    shortened,
    size_text,
    some,
)

HEADINGS = ("leaf", "type", "spec", "axes", "count", "size")
NUMERIC = ("count", "size")
ROOT = "(root)"
_FOLD_ABOVE = 40
_TEXT_ROWS, _HTML_ROWS = 100, 1000
_NUMBER = re.compile(r"(?<![A-Za-z0-9])(0|[1-9][0-9]{0,8})(?![A-Za-z0-9])")


class _DType:
    """A field that keeps ml_dtypes' types by name until it is read, so printing does not import them."""

    def __set__(self, info: LeafInfo, dtype: np.dtype[Any] | str) -> None:
        vars(info)["dtype"] = dtype

    def __get__(self, info: LeafInfo | None, owner: type) -> np.dtype[Any] | str:
        if info is None:
            raise AttributeError("dtype")  # which tells `dataclass` that there is no default
        dtype: np.dtype[Any] | str = vars(info)["dtype"]
        return np.dtype(dtype_named(dtype)) if isinstance(dtype, str) and dtype in EXTENDED else dtype


@dataclass(frozen=True, kw_only=True)
class LeafInfo:
    """One leaf of a checkpoint.

    Attributes:
        shape: The array's shape, or `()` for a leaf that is not an array.
        dtype: The array's NumPy dtype. For typed PRNG keys it is a name such as `"key<threefry2x32>"`, and
            for other leaves the name of the type, such as `"int"`.
        spec: The mesh axes that split each dimension, or None if it was not on a mesh.
        mesh: The size of each axis of its mesh, or None.
        logical_axes: Flax's logical axis names, or None.
        memory_kind: Such as `"pinned_host"`, or None for a device's own memory.
        nbytes: The array's bytes before compression, or 0.
        value: The leaf itself, if it is a number, text or the like, and None for an array.
        finite: Whether a floating-point or complex array is free of NaNs and infinities. None for other
            leaves, and where the checkpoint does not record it.
    """

    shape: tuple[int, ...] = ()
    dtype: _DType = _DType()
    spec: Partition | None = None
    mesh: Mapping[str, int] | None = None
    logical_axes: tuple[Any, ...] | None = None
    memory_kind: str | None = None
    nbytes: int = 0
    value: Any = None
    finite: bool | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Checkpoint:
    """What `inspect` returns. It prints as a table, in which a long checkpoint's layers share rows.

    Attributes:
        path: Its absolute path or URL.
        format: `"jaxckpt"`, `"orbax"`, `"flax"`, `"safetensors"` or `"npz"`.
        leaves: Each leaf by its path.
        metadata: What was saved as `metadata`, or None.
        nbytes: The bytes of all its arrays before compression. A tied variable counts once.
        stored_bytes: The size of its files, apart from a step's metrics. For a subtree it is that of the
            whole checkpoint. None for an Orbax folder on storage that cannot be listed.
        files: The path or URL of each file that was saved in `files`, by its name.
    """

    path: str
    format: str
    leaves: Mapping[str, LeafInfo]
    metadata: Any
    nbytes: int
    stored_bytes: int | None = None
    files: Mapping[str, str] = field(default_factory=dict)

    def abstract(self) -> Any:
        """The tree that `load` gives, with a `ShapeDtypeStruct` that has no sharding for each array.

        Each call makes a new one, which may be edited and passed as `like`.
        """
        if (build := vars(self).get("_abstract")) is None:  # not a field, so `asdict` leaves it out
            raise ValueError("Only a Checkpoint that `inspect` returned knows its tree.")
        return build()

    def __repr__(self) -> str:
        rows = as_lines(leaf_table(self, _TEXT_ROWS))
        return "\n".join([*map(printable, summary(self)), *rows])

    def _repr_html_(self) -> str:
        return as_html(leaf_table(self, _HTML_ROWS), summary(self))


def type_text(info: LeafInfo) -> str:
    """Such as `float32[768, 10]` or `int = 400`."""
    if info.value is None:
        return array_text(type_name(info), info.shape)
    return f"{info.dtype} = {shortened(_literal(info.value), 32)}"


def _literal(value: Any) -> str:
    if isinstance(value, Placeholder):
        return value.name
    if isinstance(value, EnumMember):
        return f"{value.enum.rpartition(':')[2]}.{value.name}"
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str | pathlib.PurePath):
        return repr(str(value))
    return key_text(value)


def cells(info: LeafInfo, meshes: list[str]) -> tuple[str, str, str]:
    """A leaf's type, spec and logical axes. The spec names its mesh only if there are several."""
    spec = []
    if info.spec is not None and info.mesh is not None:
        spec = [f"P({_names(info.spec)})", *([f"on {_mesh_text(info.mesh)}"] if meshes[1:] else [])]
    axes = "" if info.logical_axes is None else f"({_names(info.logical_axes)})"
    flag = ", not finite" * (info.finite is False)
    return type_text(info) + flag, " ".join([*spec, *filter(None, [info.memory_kind])]), axes


def meshes_of(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(_mesh_text(info.mesh) for info in checkpoint.leaves.values() if info.mesh))


def summary(checkpoint: Checkpoint) -> list[str]:
    leaves = counted(len(checkpoint.leaves), "leaf", "leaves")
    lines = [f"{checkpoint.path}: {checkpoint.format}, {leaves}, {size_text(checkpoint.nbytes)}"]
    if meshes := meshes_of(checkpoint):
        lines.append(f"mesh: {shortened('; '.join(meshes), 200)}")
    if checkpoint.metadata is not None:
        lines.append(f"metadata: {shortened(_literal(checkpoint.metadata), 200)}")
    if nonfinite := [path or ROOT for path, info in checkpoint.leaves.items() if info.finite is False]:
        lines.append(f"not finite: {some(nonfinite)}")
    if checkpoint.files:
        lines.append(f"files: {some([*checkpoint.files])}")
    return lines


def groups(checkpoint: Checkpoint, fold: bool = True) -> list[tuple[str, list[LeafInfo]]]:
    """Each row's path and leaves. In a long list, those that differ only by a layer's number share a row."""
    if not fold or len(checkpoint.leaves) <= _FOLD_ABOVE:
        return [(path, [info]) for path, info in checkpoint.leaves.items()]
    meshes = meshes_of(checkpoint)
    alike: dict[Any, list[tuple[list[str], LeafInfo]]] = {}
    for path, info in checkpoint.leaves.items():
        pieces = _NUMBER.split(path)
        alike.setdefault((tuple(pieces[::2]), cells(info, meshes)), []).append((pieces, info))
    return [group for members in alike.values() for group in _folded(members)]


def count_text(infos: Sequence[LeafInfo]) -> str:
    return f"{len(infos):,}" if infos[1:] else ""


def leaf_table(checkpoint: Checkpoint, most: int) -> Table:
    """At most `most` rows."""
    meshes, rows = meshes_of(checkpoint), []
    for path, infos in groups(checkpoint):
        size = size_text(sum(info.nbytes for info in infos)) if infos[0].value is None else ""
        rows.append([shortened(path, 200) or ROOT, *cells(infos[0], meshes), count_text(infos), size])
    if len(rows) > most:
        gap = [f"... {len(rows) - most + 1:,} more rows: see .leaves", *[""] * 5]
        rows = [*rows[: most // 2], gap, *rows[len(rows) - (most - 1) // 2 :]]
    return Table(HEADINGS, rows, NUMERIC)


def _folded(members: list[tuple[list[str], LeafInfo]]) -> list[tuple[str, list[LeafInfo]]]:
    """One path such as `layers/{0..11}/kernel`, if that stands for exactly these leaves. Else each path."""
    columns = [set(column) for column in zip(*(pieces for pieces, _ in members))]
    if math.prod(map(len, columns)) != len(members):
        return [("".join(pieces), [info]) for pieces, info in members]
    path = "".join(column.pop() if len(column) == 1 else _ranges(column) for column in columns)
    return [(path, [info for _, info in members])]


def _ranges(numbers: set[str]) -> str:
    runs = itertools.groupby(enumerate(sorted(map(int, numbers))), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return "{" + ",".join(f"{span[0]}..{span[-1]}" if span[1:] else str(span[0]) for span in spans) + "}"


def _names(axes: tuple[Any, ...]) -> str:
    return ", ".join(f"({_names(axis)})" if isinstance(axis, tuple) else str(axis) for axis in axes)


def _mesh_text(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in mesh.items())


def type_name(info: LeafInfo) -> str:
    """`str(info.dtype)`, without the import that reading the field may take."""
    return str(vars(info)["dtype"])
