"""The description of a tree: its nodes, the leaves that are not arrays, and each process's parts."""

from __future__ import annotations

import dataclasses
import enum
import pathlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.dtypes import dtype_name, dtype_named
from jaxckpt.format.limits import NESTING
from jaxckpt.reporting.text import printable

# Kinds of branch. "Nodes" in docs/format.md says what each means.
SEQUENCES = frozenset({"list", "tuple", "per_process"})  # their keys are 0, 1, ...
MAPPINGS = frozenset({"dict", "ordered_dict", "frozen_dict", "namedtuple", "object", "state"})
WRAPPERS = frozenset({"box", "variable", "registered"})  # one child and no key, so no level in a path

# In an Orbax step, Grain keeps each process's state in a file of this name, which is then a leaf's key.
GRAIN_FILE = re.compile(r"process_([0-9]+)-of-([0-9]+)\.json")


class ArrayRef(NamedTuple):
    """An array leaf, by its position in the checkpoint's list of arrays."""

    array: int


class Value(NamedTuple):
    """A leaf held in the description itself: None, a number, text, bytes, a dtype, a path, or one of the
    records below."""

    value: Any


class Branch(NamedTuple):
    """A container. `kind` is "dict", "list", "tuple", ...; a sequence's keys are 0, 1, ..."""

    kind: str
    keys: tuple[Any, ...]
    children: tuple[Node, ...]
    info: Mapping[str, Any] = MappingProxyType({})


# Nodes are tuples, so `==` confuses ArrayRef(1), Value(1) and Value(True). Compare their packed encodings.
Node = ArrayRef | Value | Branch


@dataclasses.dataclass(frozen=True)
class EnumMember:
    """A member of an enum, by name. It is returned as it is when the enum's class is not imported."""

    enum: str
    name: str
    value: Any = None  # if that is a number, text or bytes


@dataclasses.dataclass(frozen=True)
class ScalarType:
    """A dtype given as a class, such as `np.float32` or `jnp.bfloat16`."""

    name: str
    jax: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Placeholder:
    """Stands for a function or marker object, of which only the name was saved."""

    name: str
    left_out: tuple[tuple[str, str], ...] = ()  # the path and checksum of each piece of state in it

    def __repr__(self) -> str:
        return f"<{printable(self.name)}: saved by name only; load with `like` to get it back>"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedTypeError(
            f"{self.name} was saved by name only.", remedy="Load with a `like` that holds it."
        )


BASIC = frozenset({type(None), bool, int, float, complex, str, bytes})
PATHS = frozenset({pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath})
NOT_A_VALUE: Any = object()


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def imported_class(name: str, base: type) -> Any:
    """The subclass of `base` with this `class_name` if it is already imported, else None.

    It reads namespaces directly, since `getattr` on a lazy module would import what a file names.
    """
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), type(sys)):
        return None
    namespace = object.__getattribute__(found, "__dict__")
    for part in qualname.split("."):
        found = namespace.get(part)
        if not issubclass(type(found), type):
            return None
        namespace = vars(found)
    return found if issubclass(found, base) else None


def recorded(x: Any) -> Any:
    """`x` as a description holds it, which is immutable; or NOT_A_VALUE."""
    cls = type(x)
    if cls in BASIC or cls in PATHS or cls is EnumMember or cls is ScalarType:
        return x
    if isinstance(x, enum.Enum):
        return EnumMember(class_name(cls), x.name or "", x.value if type(x.value) in BASIC else None)
    if isinstance(x, np.dtype):
        return x if dtype_name(x) else NOT_A_VALUE
    if isinstance(x, type):
        of_jax = cls.__module__.startswith("jax.") and isinstance(getattr(x, "dtype", None), np.dtype)
        if of_jax or issubclass(x, np.generic):
            try:
                name = dtype_name(np.dtype(x))
            except TypeError:  # an abstract type such as np.floating
                return NOT_A_VALUE
            return ScalarType(name, of_jax) if name else NOT_A_VALUE
    return NOT_A_VALUE


def recorded_key(key: Any, depth: int = 0) -> Any:
    """As `recorded`, for a key: that may be a tuple too, and a NumPy scalar counts as its Python value."""
    if isinstance(key, tuple) and depth < NESTING:
        items = tuple(recorded_key(item, depth + 1) for item in key)
        return NOT_A_VALUE if any(item is NOT_A_VALUE for item in items) else items
    return recorded(key.item() if isinstance(key, np.generic) else key)


def revived(x: Any, enum_class: Any = None) -> Any:
    """The inverse of `recorded` and `recorded_key`, for the classes that are imported."""
    cls = type(x)
    if cls is tuple:
        return tuple(map(revived, x))
    if cls is ScalarType:
        dtype = dtype_named(x.name)
        assert dtype is not None
        return getattr(sys.modules.get("jax.numpy") if x.jax else None, x.name, dtype.type)
    if cls is EnumMember and (found := enum_class or imported_class(x.enum, enum.Enum)) is not None:
        members = found.__members__
        if x.name in members:
            return members[x.name]
        names = x.name.split("|") if x.name else []
        if issubclass(found, enum.Flag) and all(name in members for name in names):
            flags = found(0)
            for name in names:
                flags |= members[name]
            if names or not x.value:
                return flags
    return x


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    """`node` with another number for each array. `number` is called in the tree's order."""
    if isinstance(node, Branch):
        return node._replace(children=tuple([renumbered(child, number) for child in node.children]))
    return ArrayRef(number(node.array)) if isinstance(node, ArrayRef) else node


def own_parts(root: Node) -> list[Node]:
    """The subtree under each PerProcess of one process's description, in order."""
    if not isinstance(root, Branch):
        return []
    if root.kind == "per_process":
        return [root.children[0]]
    return [part for child in root.children if isinstance(child, Branch) for part in own_parts(child)]


def without_parts(root: Node) -> Node:
    """What all processes must agree on: the description with None under each PerProcess."""
    return with_parts(root, lambda: (Value(None),))


def join_parts(
    root: Node, parts_by_process: Sequence[Sequence[Node]], shared: int, offsets: Sequence[int]
) -> Node:
    """`root` with every process's `own_parts`. Process p's array `i >= shared` becomes `i + offsets[p]`."""

    def shifted(node: Node, offset: int) -> Node:
        return renumbered(node, lambda array: array + offset if array >= shared else array)

    places = zip(*parts_by_process, strict=True)
    return with_parts(root, lambda: tuple(map(shifted, next(places), offsets)))


def with_parts(node: Node, next_parts: Callable[[], tuple[Node, ...]]) -> Node:
    """`node` with the children of each PerProcess, in order, replaced by `next_parts()`."""
    if not isinstance(node, Branch):
        return node
    if node.kind == "per_process":
        parts = next_parts()
        return Branch("per_process", tuple(range(len(parts))), parts)
    return Branch(node.kind, node.keys, tuple([with_parts(c, next_parts) for c in node.children]), node.info)
