"""Taking any container apart, one level at a time, and putting it together again.

Optional libraries are looked for in `sys.modules`: a tree cannot hold objects of one that is not imported.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.node_codec import are_axes, plain_copy
from jaxckpt.format.values import BASIC, NOT_A_VALUE, Placeholder, class_name, recorded, recorded_key
from jaxckpt.tree.per_process import PerProcess
from jaxckpt.tree.registry import BY_CLASS


class Container(NamedTuple):
    kind: str  # a kind of branch, or "" for a wrapper that the description leaves out
    keys: Sequence[Any]  # none for a wrapper
    children: Sequence[Any]
    rebuild: Callable[..., Any]  # from new children, to a new container
    info: dict[str, Any] | None = None
    shared: bool = False  # it is one object wherever it appears
    # For one that may hold itself: makes an empty one, which `rebuild` takes as a second argument and fills.
    empty: Callable[[], Any] | None = None


class Refused(Exception):
    """A container cannot be taken apart. The message says why, to follow its path."""


def split(x: Any) -> Container | None:
    """The top level of `x`, or None for a leaf."""
    cls = type(x)
    if cls is dict:
        return _mapping("dict", x, dict)
    if cls is list or cls is tuple:
        return Container(cls.__name__, range(len(x)), x, cls)
    if cls in BASIC:
        return None
    if cls is _Held:
        return _only_state(x.container.keys, x.container.children, (), x.container.rebuild)
    if (entry := BY_CLASS.get(cls)) is not None:
        return Container(
            "registered", (), (entry.encode(x),), lambda c: entry.decode(c[0]), {"name": entry.name}
        )
    if is_array(x) or cls is Placeholder or recorded(x) is not NOT_A_VALUE:
        return None
    if cls is collections.OrderedDict:
        return _mapping("ordered_dict", x, cls)
    if cls is PerProcess:
        return Container("per_process", (0,), (x.value,), lambda c: PerProcess(c[0]))
    if isinstance(x, tuple) and hasattr(cls, "_fields"):
        rebuild = functools.partial(tuple.__new__, cls)
        return Container("namedtuple", cls._fields, x, rebuild, {"class": class_name(cls)})
    return _nnx(x) or _linen(x) or _equinox(x) or _pytree(x) or _dataclass(x)


def is_array(x: Any) -> bool:
    """Whether `x` is an array, a NumPy scalar or a ShapeDtypeStruct."""
    return _is_array_class(type(x))  # type: ignore[arg-type]


def is_abstract(x: Any) -> bool:
    return _is(x, "jax", "ShapeDtypeStruct")


def _holds_arrays(x: Any) -> bool:
    """Whether an object has arrays among its attributes: directly, in containers, or in callable layers."""
    seen = {id(x): x}  # each is kept alive, so that no other takes its id
    waiting = list(getattr(x, "__dict__", {}).values())
    while waiting:
        item = waiting.pop()
        if is_array(item):
            return True
        if type(item) in BASIC or isinstance(item, type) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
            continue
        try:
            container = split(item)
        except Refused:  # it is some library's state
            return True
        if container is not None:
            waiting += container.children
        elif callable(item):
            waiting += getattr(item, "__dict__", {}).values()
    return False


def placeholder(x: Any) -> Placeholder | None:
    """What stands for the leaf `x` if it is recorded by name only. The name is the same on every process."""
    if isinstance(x, Placeholder):
        return x
    if _is(x, "equinox.nn._shared", "SharedNode"):
        return Placeholder("equinox.nn.SharedNode")
    # A callable object with arrays in it is a model, whose weights a name would lose.
    if not callable(x) or isinstance(x, type) or _holds_arrays(x):
        return None
    while isinstance(x, functools.partial):
        x = x.func
    named = x if isinstance(getattr(x, "__qualname__", None), str) else type(x)
    return Placeholder(f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}")


@functools.lru_cache(maxsize=512)
def _is_array_class(cls: type) -> bool:
    jax = sys.modules.get("jax")
    if issubclass(cls, np.ndarray | np.generic):
        return True
    return jax is not None and issubclass(cls, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer)


def _is(x: Any, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(x, cls)


def _mapping(kind: str, items: Any, make: Callable[[Any], Any]) -> Container:
    keys = tuple(items)
    return Container(kind, keys, tuple(items.values()), lambda children: make(zip(keys, children)))


def _pytree(x: Any) -> Container | None:
    if (jax := sys.modules.get("jax")) is None:
        return None
    if _is(x, "jax", "Ref"):
        return Container("", (), (x[...],), lambda c: c[0] if is_abstract(c[0]) else jax.new_ref(c[0]))
    at_top = iter([False])
    entries, treedef = jax.tree_util.tree_flatten_with_path(x, is_leaf=lambda _: next(at_top, True))
    if entries and not entries[0][0]:
        return None
    keys = [_key_of(path[0]) for path, _ in entries]
    if len(set(keys)) < len(keys):
        keys = list(range(len(keys)))
    children = [child for _, child in entries]
    return Container("object", keys, children, treedef.unflatten, {"class": class_name(type(x))})


def _key_of(entry: Any) -> Any:
    for field in ("name", "key", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry) if recorded_key(entry) is NOT_A_VALUE else entry


def _dataclass(x: Any) -> Container | None:
    if isinstance(x, type) or not dataclasses.is_dataclass(x):
        return None
    keys = [field.name for field in dataclasses.fields(x) if hasattr(x, field.name)]

    def rebuild(children: Sequence[Any]) -> Any:
        new = copy.copy(x)  # not __init__, which would run __post_init__ on values that have been through it
        for key, child in zip(keys, children):
            object.__setattr__(new, key, child)
        return new

    return Container("object", keys, [getattr(x, k) for k in keys], rebuild, {"class": class_name(type(x))})


def _equinox(x: Any) -> Container | None:
    if not _is(x, "equinox.nn", "State"):
        return None
    try:
        children, markers = x.tree_flatten()
    except ValueError:
        raise Refused(
            "is an Equinox State that has been replaced. Use the one that `set` returned."
        ) from None
    if not all(isinstance(marker, str | int) for marker in markers):
        raise Refused(
            "is an Equinox State whose entries have no names. Make it with `eqx.nn.make_with_state`."
        )
    rebuild = functools.partial(type(x).tree_unflatten, markers)
    return Container("object", markers, children, rebuild, {"class": class_name(type(x))})


def _linen(x: Any) -> Container | None:
    if _is(x, "flax.core", "FrozenDict"):
        return _mapping("frozen_dict", dict(x.items()), type(x))
    if not _is(x, "flax.core.meta", "AxisMetadata"):
        return None
    box = _pytree(x)
    if box is None or len(box.children) != 1:
        return box
    info = {"class": class_name(type(x))}
    info |= _plain_entries({"axes": _axes(getattr(x, "names", None)), "rules": getattr(x, "rules", None)})
    return Container("box", (), box.children, box.rebuild, {k: v for k, v in info.items() if v is not None})


class _Held(NamedTuple):
    """A plain container inside an NNX object, where Flax counts only arrays and variables as state."""

    container: Container


# How a variable is held at run time, which is no part of its state.
_RUNTIME_METADATA = ("hijax", "ref")


def _nnx(x: Any) -> Container | None:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None
    if isinstance(x, nnx.Variable):
        return _variable(x, nnx)
    if isinstance(x, nnx.State):
        return _mapping("state", x.raw_mapping, type(x))
    if _is(x, "flax.nnx.statelib", "FlatState") and (flat := _pytree(x)) is not None:
        return flat._replace(keys=[tuple(path) for path in x.paths])  # as a pytree it has only positions
    if not isinstance(x, nnx.Pytree):
        return None
    # Walked by attribute, since flattening it as a pytree would untie its variables.
    attributes = dict(vars(x))
    tracing = {name: attributes.pop(name) for name in ("_pytree__state",) if name in attributes}
    marked = {name for name, data in dict(x._pytree__nodes).items() if data} if x._pytree__is_pytree else None
    names = [name for name in attributes if marked is None or name in marked]
    numbered = getattr(x, "_pytree__has_int_keys", False)
    keys = [int(name) if numbered and name.isdecimal() else name for name in names]

    def fill(children: Sequence[Any], new: Any) -> Any:
        fresh = sys.modules["jax"].tree.map(lambda leaf: leaf, tracing)
        vars(new).update(fresh | attributes | dict(zip(names, children)))
        return new

    held = _only_state(keys, [attributes[name] for name in names], () if marked is None else keys, fill)
    return held._replace(shared=True, empty=lambda: object.__new__(type(x)))


def _only_state(
    keys: Sequence[Any], children: Sequence[Any], marked: Sequence[Any], rebuild: Callable[..., Any]
) -> Container:
    """The children that `nnx.state` would list: arrays, variables, what may hold them, and `marked` data."""
    nnx, always = sys.modules["flax.nnx"], set(marked)
    kept = {}
    for i, (key, child) in enumerate(zip(keys, children)):
        if child is None:
            continue
        whole = type(child) in BY_CLASS or type(child) is PerProcess or _is(child, "jax", "Ref")
        if whole or isinstance(child, nnx.Variable | nnx.Pytree) or is_array(child):
            kept[i] = child
        elif (inner := split(child)) is not None and (inner.kind != "object" or _pytree(child) is not None):
            kept[i] = _Held(inner) if inner.keys or not inner.children else child
        elif key in always or child is ... or _is(child, "jax.sharding", "Sharding"):
            kept[i] = child

    def put_back(new: Sequence[Any], *empty: Any) -> Any:
        changed = dict(zip(kept, new))
        return rebuild([changed.get(i, child) for i, child in enumerate(children)], *empty)

    return Container("state", [keys[i] for i in kept], list(kept.values()), put_back)


def _variable(x: Any, nnx: Any) -> Container:
    cls, metadata = x.var_type, x.get_metadata()
    info: dict[str, Any] = {"classes": list(_variable_classes(cls, nnx.Variable))}
    stored = {name: value for name, value in metadata.items() if name not in _RUNTIME_METADATA}
    if stored.get("eager_sharding") is True:
        del stored["eager_sharding"]
    if (axes := _axes(stored.get("out_sharding"))) is not None:
        info["axes"] = stored["out_sharding"] = axes
    if stored := _plain_entries(stored):
        info["metadata"] = stored

    def rebuild(children: Sequence[Any]) -> Any:
        value, jax = children[0], sys.modules["jax"]
        if metadata.get("ref") and is_array(value) and not is_abstract(value):  # `like` was abstract
            value = jax.new_ref(value)
        return cls.from_metadata(value, metadata)

    return Container("variable", (), (x.get_raw_value(),), rebuild, info, shared=True)


@functools.lru_cache(maxsize=256)
def _variable_classes(cls: type, base: type) -> tuple[str, ...]:
    return tuple(class_name(c) for c in cls.__mro__ if issubclass(c, base) and c is not base)


def _axes(names: Any) -> tuple[Any, ...] | None:
    if not isinstance(names, tuple | list) and not _is(names, "jax.sharding", "PartitionSpec"):
        return None
    axes = tuple(tuple(name) if isinstance(name, list) else name for name in names)
    return axes if are_axes(axes) else None


def _plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """Copies of the entries that can be stored. Metadata may also hold meshes and functions."""
    kept = {}
    for name, value in entries.items():
        try:
            kept[name] = plain_copy(value, (name,))
        except UnsupportedTypeError:
            continue
    return kept
