"""The description of a tree: its nodes, and the leaves that are not arrays."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

# Kinds of branch. "Nodes" in docs/format.md says what each means.
SEQUENCES = frozenset({"list", "tuple", "per_process"})  # their keys are 0, 1, ...
MAPPINGS = frozenset({"dict", "ordered_dict", "frozen_dict", "namedtuple", "object", "state"})
WRAPPERS = frozenset({"box", "variable", "registered"})  # one child and no key, so no level in a path


class ArrayRef(NamedTuple):
    """An array leaf, by its position in the checkpoint's list of arrays."""

    array: int


class Value(NamedTuple):
    """A leaf held in the description itself: None, a number, text, bytes, a dtype, a path, or one of the
    records in `values`."""

    value: Any


class Branch(NamedTuple):
    """A container. `kind` is "dict", "list", "tuple", ...; a sequence's keys are 0, 1, ..."""

    kind: str
    keys: tuple[Any, ...]
    children: tuple[Node, ...]
    info: Mapping[str, Any] = MappingProxyType({})


# Nodes are tuples, so `==` confuses ArrayRef(1), Value(1) and Value(True). Compare their packed encodings.
Node = ArrayRef | Value | Branch
