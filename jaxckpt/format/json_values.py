"""Leaves and metadata as JSON, for formats and programs that have no place for a tree's description."""

from __future__ import annotations

import base64
import enum
import math
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import EnumMember, Placeholder, ScalarType, Value, recorded, recorded_key
from jaxckpt.format.paths import Leaf, distinct, key_text


def json_value(x: Any) -> Any:
    """`x` in strict JSON. What JSON lacks becomes an object with one entry, whose name says what it is."""
    if isinstance(x, enum.Enum | type):
        x = recorded(x)
    if isinstance(x, dict):
        names = distinct([key_text(recorded_key(key)) for key in x])
        return dict(zip(names, map(json_value, x.values())))
    if isinstance(x, list | tuple):
        return [json_value(item) for item in x]
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": repr(x)}
    if isinstance(x, int) and x.bit_length() > 64:
        return {"int": hex(x)}
    if isinstance(x, complex):
        return {"complex": [json_value(x.real), json_value(x.imag)]}
    if isinstance(x, bytes):
        return {"base64": base64.b64encode(x).decode()}
    if isinstance(x, EnumMember):
        return {"enum": f"{x.enum}.{x.name}"}
    if isinstance(x, Placeholder):
        return {"named": x.name}
    if isinstance(x, np.dtype | ScalarType):
        return {"dtype": key_text(x)}
    return {"path": str(x)} if isinstance(x, pathlib.PurePath) else x


def notes(
    leaves: Iterable[Leaf], arrays: Sequence[ArrayInfo], metadata: Any, names: Iterable[tuple[str, str]] = ()
) -> dict[str, Any]:
    """What named arrays alone do not say: the other leaves, which arrays are PRNG keys, and the metadata.

    `names` pairs leaves' paths with their arrays' names, and those that differ are noted too.
    """
    values, keys = {}, {}
    for leaf in leaves:
        if isinstance(leaf.node, Value):
            values[leaf.path] = json_value(leaf.node.value)
        elif implementation := arrays[leaf.node.array].key_impl:
            keys[leaf.path] = implementation
    paths = {path: name for path, name in names if path != name}
    found = {name: note for name, note in (("values", values), ("prng_keys", keys), ("paths", paths)) if note}
    return found if metadata is None else {**found, "metadata": json_value(metadata)}
