"""Flax's containers: Linen's boxes, and NNX's modules, states and variables."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.node_codec import are_axes, plain_copy, revived_copy
from jaxckpt.format.nodes import Branch, Node, class_name, imported_class
from jaxckpt.tree.containers import (
    BY_CLASS,
    Container,
    PerProcess,
    Rebuild,
    is_abstract,
    is_array,
    is_instance,
    may_hold_arrays,
    named_static,
    own_flatten,
    split_mapping,
    split_pytree,
)

Split = Callable[[Any], Container | None]


def split(x: Any, split_any: Split) -> Container | None:
    """The top level of `x`, if it is Flax's. `split_any` takes apart whatever a module holds."""
    if type(x) is _InModule:
        inner = x.container
        state = _only_state(inner.keys, inner.children, (), inner.rebuild, split_any)
        by_fields = inner.by_fields and split(_InModule(inner.by_fields), split_any)
        return state._replace(by_fields=by_fields, static=[*state.static, *x.static])
    return _nnx(x, split_any) or _linen(x)


def _linen(x: Any) -> Container | None:
    if is_instance(x, "flax.core", "FrozenDict"):
        items = split_mapping("frozen_dict", dict(x.items()), type(x))
        return items if type(x) is sys.modules["flax.core"].FrozenDict else own_flatten(x, items)
    if not is_instance(x, "flax.core.meta", "AxisMetadata"):
        return None
    box = split_pytree(x)
    if box is None or len(box.children) != 1:
        return box
    info = {"class": class_name(type(x))}
    info |= _storable({"axes": _axes(getattr(x, "names", None)), "rules": getattr(x, "rules", None)})
    return box._replace(kind="box", keys=(), info={k: v for k, v in info.items() if v is not None})


@dataclasses.dataclass
class _InModule:
    """A plain container inside an NNX object, where Flax counts only arrays and variables as state."""

    container: Container
    static: Sequence[tuple[Any, Any]] = ()


# How a variable is held at run time, which is not part of its state.
_RUNTIME_METADATA = ("hijax", "ref")


def _nnx(x: Any, split_any: Split) -> Container | None:
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None
    if isinstance(x, nnx.Variable):
        return _variable(x, nnx)
    if isinstance(x, nnx.State):
        return split_mapping("state", x.raw_mapping, type(x))
    if is_instance(x, "flax.nnx.statelib", "FlatState") and (flat := split_pytree(x)) is not None:
        return flat._replace(keys=[tuple(path) for path in x.paths])  # as a pytree it has only positions
    if not isinstance(x, nnx.Pytree):
        return None
    # Walked by attribute, since flattening it as a pytree would untie its variables.
    cls, attributes = type(x), dict(vars(x))
    tracing = {name: attributes.pop(name) for name in ("_pytree__state",) if name in attributes}
    marked = {name for name, data in dict(x._pytree__nodes).items() if data} if x._pytree__is_pytree else None
    names = [name for name in attributes if marked is None or name in marked]
    numbered = getattr(x, "_pytree__has_int_keys", False)
    keys = [int(name) if numbered and name.isdecimal() else name for name in names]

    children, others = [attributes[name] for name in names], attributes | dict.fromkeys(names)

    def fill(children: Sequence[Any], new: Any) -> Any:
        fresh = sys.modules["jax"].tree.map(lambda leaf: leaf, tracing)
        vars(new).update(fresh | others | dict(zip(names, children)))
        return new

    state = _only_state(keys, children, () if marked is None else keys, fill, split_any)
    # Flax's own attributes only mark which of the others are data.
    static = [*state.static, *may_hold_arrays(o for o in others.items() if o[0] != "_pytree__nodes")]
    return state._replace(shared=True, empty=lambda: object.__new__(cls), static=static)


def _only_state(
    keys: Sequence[Any], children: Sequence[Any], marked: Sequence[Any], rebuild: Rebuild, split_any: Split
) -> Container:
    """The children that `nnx.state` would list: arrays, variables, what may hold them, and `marked` data."""
    nnx, always = sys.modules["flax.nnx"], set(marked)
    kept = {}
    for i, (key, child) in enumerate(zip(keys, children)):
        if child is None:
            continue
        whole = type(child) in BY_CLASS or type(child) is PerProcess or is_instance(child, "jax", "Ref")
        if whole or isinstance(child, nnx.Variable | nnx.Pytree) or is_array(child):
            kept[i] = child
        elif (inner := split_any(child)) is not None and (
            inner.kind != "object" or split_pytree(child) is not None
        ):
            kept[i] = (
                _InModule(inner, named_static(child, inner.static))
                if inner.keys or not inner.children
                else child
            )
        elif key in always or child is ... or is_instance(child, "jax.sharding", "Sharding"):
            kept[i] = child

    positions, static = list(kept), [None if i in kept else child for i, child in enumerate(children)]

    def put_back(new: Sequence[Any], *empty: Any) -> Any:
        changed = dict(zip(positions, new))
        return rebuild([changed.get(i, child) for i, child in enumerate(static)], *empty)

    left_out = may_hold_arrays(zip(keys, static))
    return Container("state", [keys[i] for i in kept], list(kept.values()), put_back, static=left_out)


def _variable(x: Any, nnx: Any) -> Container:
    cls, metadata = x.var_type, x.get_metadata()
    info: dict[str, Any] = {"classes": list(_variable_classes(cls, nnx.Variable))}
    stored = {name: value for name, value in metadata.items() if name not in _RUNTIME_METADATA}
    if stored.get("eager_sharding") is True:
        del stored["eager_sharding"]
    if (axes := _axes(stored.get("out_sharding"))) is not None:
        info["axes"] = stored["out_sharding"] = axes
    if storable := _storable(stored):
        info["metadata"] = storable
    static = [item for item in stored.items() if item[0] not in storable] if stored else ()

    def rebuild(children: Sequence[Any]) -> Any:
        value, jax = children[0], sys.modules["jax"]
        if metadata.get("ref") and is_array(value) and not is_abstract(value):  # `like` was abstract
            value = jax.new_ref(value)
        return cls.from_metadata(value, metadata)

    return Container("variable", (), (x.get_raw_value(),), rebuild, info, shared=True, static=static)


@functools.lru_cache(maxsize=256)
def _variable_classes(cls: type, base: type) -> tuple[str, ...]:
    return tuple(class_name(c) for c in cls.__mro__ if issubclass(c, base) and c is not base)


def _axes(names: Any) -> tuple[Any, ...] | None:
    if not isinstance(names, tuple | list) and not is_instance(names, "jax.sharding", "PartitionSpec"):
        return None
    axes = tuple(tuple(name) if isinstance(name, list) else name for name in names)
    return axes if are_axes(axes) else None


def _storable(entries: dict[str, Any]) -> dict[str, Any]:
    """Copies of the entries that can be stored. Metadata may also hold meshes and functions."""
    kept = {}
    for name, value in entries.items():
        try:
            kept[name] = plain_copy(value, (name,))
        except UnsupportedTypeError:
            continue
    return kept


def mapping_class(kind: str) -> Any:
    """The class for a saved "frozen_dict" or "state", or `dict` if Flax is not installed."""
    module, name = ("flax.core", "FrozenDict") if kind == "frozen_dict" else ("flax.nnx", "State")
    return getattr(_imported(module), name, dict)


def wrapper(node: Branch) -> Callable[[Any], Any] | None:
    """A function that wraps a value in the saved variable or box, or None if Flax is not installed."""
    info = node.info
    if node.kind == "variable":
        if (nnx := _imported("flax.nnx")) is None:
            return None
        cls = next(filter(None, (_variable_class(name, nnx) for name in info["classes"])), nnx.Variable)
        metadata = {
            "eager_sharding": True,
            **revived_copy(info.get("metadata", {})),
            "hijax": False,
            "ref": False,
        }
        # Not the constructor, which would shard the value again and needs a mesh for that.
        return lambda value: nnx.Variable.from_metadata.__func__(cls, value, metadata)
    if "axes" not in info or (linen := _imported("flax.linen")) is None:
        return None
    if info["class"].endswith(":LogicallyPartitioned"):
        return lambda value: linen.LogicallyPartitioned(
            value, info["axes"], rules=revived_copy(info.get("rules"))
        )
    return lambda value: linen.Partitioned(value, info["axes"])


def _variable_class(name: str, nnx: Any) -> Any:
    cls = imported_class(name, nnx.Variable)
    if cls is None and name.startswith("flax."):  # Flax moves its classes between modules
        return imported_class("flax.nnx:" + name.partition(":")[2], nnx.Variable)
    return cls


@functools.cache
def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def without_empty_states(node: Branch) -> Branch:
    """`node` without its stateless submodules, which a `State` leaves out."""
    kept = [(key, child) for key, child in zip(node.keys, node.children) if not _is_empty_state(child)]
    return Branch("state", tuple(key for key, _ in kept), tuple(child for _, child in kept))


def _is_empty_state(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "state" and all(map(_is_empty_state, node.children))
