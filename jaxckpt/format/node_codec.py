"""Descriptions of trees, and users' metadata, to and from what msgpack holds.

"Values", "Nodes" and "Limits" in docs/format.md define the encoding.
"""

from __future__ import annotations

import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import limits
from jaxckpt.format.dtypes import dtype_name, dtype_named
from jaxckpt.format.limits import field, shown
from jaxckpt.format.nodes import (
    BASIC,
    MAPPINGS,
    NOT_A_VALUE,
    SEQUENCES,
    WRAPPERS,
    ArrayRef,
    Branch,
    EnumMember,
    Node,
    Placeholder,
    ScalarType,
    Value,
    recorded,
    recorded_key,
    revived,
)
from jaxckpt.format.paths import key_text
from jaxckpt.reporting.text import size_text

_ITSELF = frozenset({type(None), bool, int, float, str, bytes})
_PATH_FORMS: dict[str, type] = {
    "native": pathlib.Path,
    "posix": pathlib.PurePosixPath,
    "windows": pathlib.PureWindowsPath,
}


def encode_node(node: Node) -> object:
    if isinstance(node, ArrayRef):
        return {"array": node.array}
    if isinstance(node, Value):
        return {"value": _encode(node.value)}
    encoded: dict[str, object] = {"kind": node.kind}
    if node.kind in MAPPINGS:
        encoded["keys"] = [_encode(key) for key in node.keys]
    encoded["children"] = [encode_node(child) for child in node.children]
    if node.info:
        encoded["info"] = {name: _encode(value) for name, value in node.info.items()}
    return encoded


def decode_node(obj: object, array_count: int) -> Node:
    """The node that `obj` encodes. Raises ValueError with the cause if it is not a valid one."""
    ends, characters = 1, 0

    def decode(obj: Any, depth: int, reach: int, in_part: bool) -> Node:
        nonlocal ends, characters
        if type(obj) is not dict:
            raise ValueError(f"a node of the tree is {shown(obj)}, not a map")
        if "array" in obj:
            index = obj["array"]
            if type(index) is not int or not 0 <= index < array_count:
                raise ValueError(f"the tree names array {shown(index)}, and there are {array_count}")
            return ArrayRef(index)
        if "value" in obj:
            value = _decode(obj["value"], 0)
            if type(value) in (list, tuple, dict):
                raise ValueError(f"a leaf of the tree holds a {type(value).__name__}")
            return Value(value)
        if depth >= limits.NESTING:
            raise ValueError(f"the tree nests more than {limits.NESTING} deep")
        kind, children = field(obj, "kind", str), field(obj, "children", list)
        ends += max(len(children) - 1, 0)
        characters += reach * len(children)
        if ends > limits.LEAVES:
            raise ValueError(f"the tree has more than {limits.LEAVES} leaves")
        if characters > limits.MANIFEST_BYTES:
            raise ValueError(f"the tree's paths come to more than {limits.MANIFEST_BYTES} characters")
        if kind == "per_process":
            if in_part or not children:
                raise ValueError("a per_process node is empty, or inside another")
            in_part = True
        keys = _keys_of(obj, kind, len(children))
        steps = [len(key_text(key)) + 1 for key in keys] or [0]
        nodes = tuple([decode(c, depth + 1, reach + step, in_part) for c, step in zip(children, steps)])
        info = _info_of(obj, kind)
        return Branch(kind, keys, nodes, info) if info else Branch(kind, keys, nodes)

    return decode(obj, 0, 0, False)


def encode_value(x: object) -> object:
    """A user's `metadata`, encoded. Raises UnsupportedTypeError if it is not plain."""
    copy = plain_copy(x)
    if (size := stored_size(copy)) > limits.VALUE_BYTES:
        raise UnsupportedTypeError(
            f"metadata takes {size_text(size)}, and the limit is {size_text(limits.VALUE_BYTES)}.",
            remedy="Put large data in the tree, as arrays.",
        )
    return _encode(copy)


def stored_size(x: Any) -> int:
    """The least number of bytes that a plain value takes in a manifest."""
    cls = type(x)
    if cls is str:
        return len(x if x.isascii() else x.encode("utf-8", "surrogatepass"))
    if cls is tuple or cls is list:
        return sum(map(stored_size, x))
    if cls is dict:
        return sum(map(stored_size, x.items()))
    return len(x) if cls is bytes else x.bit_length() // 8 if cls is int else 0


def decode_value(obj: object) -> Any:
    """The inverse of `encode_value`. Raises ValueError with the cause if `obj` is not a valid value."""
    return revived_copy(_decode(obj, 0))


def plain_copy(x: Any, keys: tuple[Any, ...] = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with their values as a description holds them."""
    if type(x) in BASIC:
        return x
    if isinstance(x, Mapping | list | tuple):
        if len(keys) >= limits.NESTING:
            raise _not_plain(keys[:3], f"nests more than {limits.NESTING} deep, or holds itself")
        if not isinstance(x, Mapping):
            items = [plain_copy(item, (*keys, i)) for i, item in enumerate(x)]
            return items if isinstance(x, list) else tuple(items)
        copy = {}
        for key, item in x.items():
            if (stored := recorded_key(key, len(keys) + 1)) is NOT_A_VALUE:
                raise _not_plain(keys, f"has a key of type {type(key).__name__}")
            copy[stored] = plain_copy(item, (*keys, stored))
        return copy
    scalar = getattr(x, "shape", None) == () and isinstance(getattr(x, "dtype", None), np.dtype)
    value = recorded(x.item() if scalar and hasattr(x, "item") else x)
    if value is NOT_A_VALUE:
        raise _not_plain(keys, f"is of type {type(x).__name__}")
    return value


def revived_copy(x: Any) -> Any:
    """The inverse of `plain_copy`."""
    if type(x) is dict:
        return {revived(key): revived_copy(item) for key, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)([revived_copy(item) for item in x])
    return revived(x)


def are_axes(axes: object) -> bool:
    """Whether `axes` has the form of logical axis names."""
    return type(axes) is tuple and all(
        axis is None or type(axis) is str or (type(axis) is tuple and all(type(a) is str for a in axis))
        for axis in axes
    )


def _not_plain(keys: tuple[Any, ...], fault: str) -> UnsupportedTypeError:
    place = "".join(f"[{key_text(key)!r}]" if type(key) is not int else f"[{key_text(key)}]" for key in keys)
    return UnsupportedTypeError(
        f"metadata{place} {fault}.",
        remedy="Metadata holds numbers, text, bytes, None, paths, dtypes and enum members, in dicts, lists "
        "and tuples; arrays belong in the tree.",
    )


def _encode(x: Any) -> object:
    cls = type(x)
    if cls is str:
        if not x.isascii():
            try:
                x.encode()
            except UnicodeEncodeError:
                return {"type": "str", "bytes": x.encode("utf-8", "surrogatepass")}
        return x
    if cls is int and not -(2**63) <= x < 2**64:
        return {"type": "int", "bytes": x.to_bytes(x.bit_length() // 8 + 1, "big", signed=True)}
    if cls in _ITSELF:
        return x
    if cls is list:
        return [_encode(item) for item in x]
    if cls is tuple:
        return {"type": "tuple", "items": [_encode(item) for item in x]}
    if cls is dict:
        return {"type": "dict", "keys": [_encode(k) for k in x], "values": [_encode(v) for v in x.values()]}
    if cls is complex:
        return {"type": "complex", "real": x.real, "imag": x.imag}
    if cls is EnumMember:
        return {"type": "enum", "class": _encode(x.enum), "name": _encode(x.name), "value": _encode(x.value)}
    if cls is Placeholder:
        left_out = {"left_out": _encode(dict(x.left_out))} if x.left_out else {}
        return {"type": "named", "name": _encode(x.name), **left_out}
    if cls is ScalarType:
        return {"type": "dtype", "name": x.name, "form": "jax" if x.jax else "numpy"}
    if isinstance(x, np.dtype):
        return {"type": "dtype", "name": dtype_name(x), "form": "big" if x.byteorder == ">" else "little"}
    for form, path_class in _PATH_FORMS.items():
        if isinstance(x, path_class):
            return {"type": "path", "text": _encode(str(x)), "form": form}
    raise UnsupportedTypeError(f"A value of type {cls.__name__} cannot be stored.")


def _decode(obj: Any, depth: int) -> Any:
    if type(obj) in _ITSELF:
        return obj
    tag = None if type(obj) is list else field(obj, "type", str)
    if tag is not None and tag not in ("tuple", "dict"):
        return _decode_scalar(obj, tag, depth)
    if depth >= limits.NESTING:
        raise ValueError(f"a value nests more than {limits.NESTING} deep")
    if tag is None:
        return [_decode(item, depth + 1) for item in obj]
    if tag == "tuple":
        return tuple([_decode(item, depth + 1) for item in field(obj, "items", list)])
    values = field(obj, "values", list)
    keys = _decode_keys(obj, len(values), depth + 1)
    return {key: _decode(value, depth + 1) for key, value in zip(keys, values)}


def _decode_scalar(obj: Any, tag: str, depth: int = 0) -> Any:
    if tag == "int":
        return int.from_bytes(field(obj, "bytes", bytes), "big", signed=True)
    if tag == "str":
        return field(obj, "bytes", bytes).decode("utf-8", "surrogatepass")
    if tag == "complex":
        return complex(field(obj, "real", float), field(obj, "imag", float))
    if tag == "named":
        left_out = _decode(obj["left_out"], depth) if "left_out" in obj else {}
        if not _are_checksums(left_out):
            raise ValueError(f"a function has {shown(obj['left_out'])} for its left_out")
        return Placeholder(_text(obj, "name"), tuple(left_out.items()))
    if tag == "enum":
        value = obj.get("value")
        if type(value) is dict and value.get("type") in ("int", "str", "complex"):
            value = _decode_scalar(value, value["type"])
        if type(value) not in BASIC:
            raise ValueError(f"an enum member's value is {shown(value)}")
        return EnumMember(_text(obj, "class"), _text(obj, "name"), value)
    if tag == "path":
        if (form := field(obj, "form", str)) not in _PATH_FORMS:
            raise ValueError(f"a path has the unknown form {shown(form)}")
        return _PATH_FORMS[form](_text(obj, "text"))
    if tag == "dtype":
        name, form = field(obj, "name", str), field(obj, "form", str)
        dtype = dtype_named(name)
        if dtype is None or form not in ("little", "big", "numpy", "jax"):
            raise ValueError(f"the dtype {shown(name)} of form {shown(form)} is unknown")
        if form in ("numpy", "jax"):
            return ScalarType(name, form == "jax")
        return dtype.newbyteorder(">") if form == "big" else dtype
    raise ValueError(f"a value has the unknown type {shown(tag)}")


def _decode_keys(obj: Any, count: int, depth: int) -> tuple[Any, ...]:
    keys = tuple([key if type(key) is str else _decode(key, depth) for key in field(obj, "keys", list)])
    if len(keys) != count:
        raise ValueError(f"a mapping has {len(keys)} keys for {count} entries")
    for key in keys:
        if type(key) is not str and recorded_key(key) is NOT_A_VALUE:
            raise ValueError(f"a mapping has {shown(key)} for a key")
    if len(set(keys)) != count:
        raise ValueError("a mapping has the same key twice")
    return keys


def _keys_of(obj: Any, kind: str, count: int) -> tuple[Any, ...]:
    if kind in MAPPINGS:
        return _decode_keys(obj, count, 0)
    if kind in SEQUENCES:
        return tuple(range(count))
    if kind not in WRAPPERS:
        raise ValueError(f"a node of the tree has the unknown kind {shown(kind)}")
    if count != 1:
        raise ValueError(f"a {kind} node has {count} children, not one")
    return ()


def _are_checksums(x: Any) -> bool:
    return type(x) is dict and all(type(path) is type(checksum) is str for path, checksum in x.items())


_INFO_CHECKS: dict[str, Callable[[Any], bool]] = {
    "class": lambda x: type(x) is str,
    "name": lambda x: type(x) is str,
    "classes": lambda x: type(x) is list and all(type(name) is str for name in x),
    "axes": are_axes,
    "rules": lambda x: True,
    "metadata": lambda x: type(x) is dict and all(type(key) is str for key in x),
    "left_out": _are_checksums,
    "own_flatten": lambda x: type(x) is bool,
    "tie": lambda x: type(x) is int,
}
_INFO_NEEDED = {"namedtuple": "class", "object": "class", "box": "class", "variable": "classes",
                "registered": "name"}  # fmt: skip


def _info_of(obj: Any, kind: str) -> dict[str, Any]:
    info = {}
    for name, encoded in field(obj, "info", dict, {}).items():
        if name in _INFO_CHECKS:
            info[name] = _decode(encoded, 0)
            if not _INFO_CHECKS[name](info[name]):
                raise ValueError(f"a {kind} node has {shown(encoded)} for its {name}")
    if kind in _INFO_NEEDED and _INFO_NEEDED[kind] not in info:
        raise ValueError(f"a {kind} node lacks its {_INFO_NEEDED[kind]}")
    return info


def _text(obj: Any, name: str) -> str:
    found = obj.get(name)
    text: str = _decode_scalar(found, "str") if type(found) is dict else field(obj, name, str)
    return text
