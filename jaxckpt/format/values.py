"""Leaves and keys that are not arrays, and the records that represent enums, dtypes and functions."""

from __future__ import annotations

import dataclasses
import enum
import pathlib
import sys
from typing import Any, NoReturn

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.dtypes import dtype_name, dtype_named
from jaxckpt.format.limits import NESTING
from jaxckpt.reporting.text import printable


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
