"""The description of a tree: its nodes, and the leaves that are not arrays."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class ArrayRef(NamedTuple):
    """An array leaf, by its position in the checkpoint's list of arrays."""

    array: int


class Value(NamedTuple):
    """A leaf held in the description itself: None, a number, text, bytes, a dtype or a path."""

    value: Any


class Branch(NamedTuple):
    """A container. `kind` is "dict", "list", "tuple", ...; a sequence's keys are 0, 1, ..."""

    kind: str
    keys: tuple[Any, ...]
    children: tuple[Node, ...]
    info: Mapping[str, Any] = MappingProxyType({})


Node = ArrayRef | Value | Branch
