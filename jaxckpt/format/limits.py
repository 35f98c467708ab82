"""What a reader accepts, and so what a writer may produce: the limits, and the types of fields."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")
_REQUIRED: Any = object()

# All are far above real models' needs.
MANIFEST_BYTES = 2**30
VALUE_BYTES = MANIFEST_BYTES - 2**20  # for a writer: of leaves, keys and metadata, with room for the rest
NESTING = 100
LEAVES = 2_000_000
RANK = 32
ARRAY_BYTES = 2**50
CHUNKS = 2**25
CHUNK_BYTES = 2**30
MESH_DEVICES = 2**24


def expect(value: Any, kind: type[T], what: str) -> T:
    """A value parsed from a file in any format, checked for its type. Raises ValueError."""
    if type(value) is not kind:
        found = "missing" if value is None else shown(value)
        raise ValueError(f"{what} is {found}, and should be of type {kind.__name__}")
    return value


def field(record: Any, name: str, kind: type[T], default: Any = _REQUIRED) -> T:
    """`expect` for a field of a map. Nil counts as absent."""
    if type(record) is not dict:
        raise ValueError(f"found {shown(record)} in place of a map with `{name}`")
    value = record.get(name)
    if value is None and default is not _REQUIRED:
        value = default
    elif type(value) is not kind:  # naming every field of a large manifest would be slow
        return expect(value, kind, f"`{name}`")
    return value


def shown(x: object) -> str:
    """An untrusted value, short enough for a message."""
    if type(x) is str:
        return repr(x[:60])
    return repr(x) if x is None or type(x) in (bool, int, float) else f"a {type(x).__name__}"
