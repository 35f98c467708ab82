"""The form of a tree as it was saved, for a load with no `like`. Nothing that a file names is imported."""

from __future__ import annotations

import collections
import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt.format.node_codec import revived_copy
from jaxckpt.format.nodes import WRAPPERS, ArrayRef, Branch, Node, Value
from jaxckpt.format.values import imported_class, revived
from jaxckpt.text import printable
from jaxckpt.tree.containers import Container
from jaxckpt.tree.moulds import Mould, Slot
from jaxckpt.tree.per_process import PerProcess
from jaxckpt.tree.registry import BY_NAME

Rebuild = Callable[[Sequence[Any]], Any]
Ties = dict[int, tuple[Node, Mould]]


def as_saved(
    root: Node, want: Callable[[int], int], plain: bool, process: tuple[int, int], ties: Ties
) -> Mould | Slot:
    """`want(array)` is called for each array of the result, and gives its position among those read."""
    unregistered: set[str] = set()

    def mould(node: Node, in_state: bool, ties: Ties) -> Mould | Slot:
        if isinstance(node, ArrayRef):
            return Slot(wanted=want(node.array))
        if isinstance(node, Value):
            return Slot(node.value, finish=revived)
        kind, info = node.kind, node.info
        if kind == "per_process":
            parts = node.children
            if len(parts) == process[1]:
                value = mould(parts[process[0]], False, {})
            else:
                value = _mould(list, [mould(part, False, {}) for part in parts])
            return value if plain else _mould(lambda c: PerProcess(c[0]), [value])
        if kind in WRAPPERS:
            tie = info.get("tie")
            if tie in ties and ties[tie][0] == node.children[0]:
                return ties[tie][1]
            child = mould(node.children[0], False, ties)
            if plain or (wrap := _wrapper(node)) is None:
                if kind == "registered" and not plain:
                    unregistered.add(info["name"])
                return child
            made = _mould(lambda c: wrap(c[0]), [child])
            if tie is not None:
                ties[tie] = node.children[0], made
            return made
        if kind == "state":
            node = _without_empty_states(node)
        children = [mould(child, in_state or kind == "state", ties) for child in node.children]
        return _mould(_container(node, plain or (in_state and kind == "state")), children)

    made = mould(root, False, ties)
    for name in sorted(unregistered):
        logging.getLogger("jaxckpt").warning(
            "No type is registered as '%s', so it is returned as the tree that its `encode` gave. "
            "Call jaxckpt.register before loading to get the object.",
            printable(name),
        )
    return made


def _mould(rebuild: Rebuild, children: list[Mould | Slot]) -> Mould:
    return Mould(Container("", (), (), rebuild), children)


def _without_empty_states(node: Branch) -> Branch:
    """A `State` lists no submodule that has no state."""
    kept = [(key, child) for key, child in zip(node.keys, node.children) if not _is_empty_state(child)]
    return Branch("state", tuple(key for key, _ in kept), tuple(child for _, child in kept))


def _is_empty_state(node: Node) -> bool:
    return isinstance(node, Branch) and node.kind == "state" and all(map(_is_empty_state, node.children))


def _container(node: Branch, plain: bool) -> Rebuild:
    if node.kind in ("list", "tuple"):
        return list if node.kind == "list" else tuple
    make: Callable[[Any], Any] = dict
    if plain:
        pass
    elif node.kind == "namedtuple" and (cls := _namedtuple(node.info["class"], node.keys)) is not None:
        return functools.partial(tuple.__new__, cls)
    elif node.kind == "ordered_dict":
        make = collections.OrderedDict
    elif node.kind == "frozen_dict" and (core := _flax("flax.core")):
        make = core.FrozenDict
    elif node.kind == "state" and (nnx := _flax("flax.nnx")):
        make = nnx.State
    return lambda children: make(zip([k if type(k) is str else revived(k) for k in node.keys], children))


def _namedtuple(name: str, fields: tuple[Any, ...]) -> Any:
    cls = imported_class(name, tuple)
    return cls if getattr(cls, "_fields", None) == fields else _look_alike(name, fields)


@functools.lru_cache(maxsize=1024)
def _look_alike(name: str, fields: tuple[Any, ...]) -> Any:
    """A namedtuple with this name and these fields, if Python allows one."""
    module, _, qualname = name.partition(":")
    try:
        cls: Any = collections.namedtuple(qualname.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
        cls.__qualname__ = qualname
    except (ValueError, SyntaxError):
        return None
    return cls if cls._fields == fields else None


def _wrapper(node: Branch) -> Callable[[Any], Any] | None:
    info = node.info
    if node.kind == "registered":
        return BY_NAME[info["name"]].decode if info["name"] in BY_NAME else None
    if node.kind == "variable":
        if (nnx := _flax("flax.nnx")) is None:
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
    if "axes" not in info or (linen := _flax("flax.linen")) is None:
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
def _flax(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None
