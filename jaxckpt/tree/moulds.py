"""The form of a result: containers to rebuild, around slots that loading fills."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxckpt.format import limits
from jaxckpt.tree.containers import Container, Refused, is_array, split
from jaxckpt.tree.describe import stored_keys, unsupported


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """A leaf of the result. It stays `value` unless matching gives it something else."""

    value: Any = None
    wanted: int | None = None  # a position among the arrays that are read
    finish: Callable[[Any], Any] | None = None  # applied last
    subtree: Mould | Slot | None = None  # for `...`


@dataclasses.dataclass(eq=False, slots=True)
class Mould:
    """A container of the result. One that appears twice is built once."""

    container: Container
    children: list[Mould | Slot]
    keys: tuple[Any, ...] = ()
    texts: tuple[str, ...] = ()
    original: Any = None


class Place(NamedTuple):
    """A slot under one of its paths."""

    path: str
    exact: tuple[Any, ...]
    slot: Slot
    logical_axes: tuple[Any, ...] | None
    box: str | None  # the path of the box or variable that it is in


class Form(NamedTuple):
    root: Mould | Slot
    places: list[Place]
    per_process: list[str]  # the path of each PerProcess


def form_of(tree: Any, name: str, process: int, as_saved: Callable[[str, str], bool] | None = None) -> Form:
    """The form of `tree`, which errors call `name`.

    A registered object with no arrays in it is a single slot where `as_saved(path, registered name)`.
    """
    shared: dict[int, Mould] = {}

    def mould(x: Any, texts: tuple[str, ...], depth: int) -> Mould | Slot:
        if id(x) in shared:
            return shared[id(x)]
        try:
            if (container := split(x)) is None:
                return Slot(x)
            keys, key_texts = stored_keys((process,) if container.kind == "per_process" else container.keys)
        except Refused as refusal:
            raise unsupported(texts, str(refusal), name) from None
        if depth > limits.NESTING:
            raise unsupported(texts[:5], f"nests more than {limits.NESTING} deep, or holds itself.", name)
        made = Mould(container, [], keys, key_texts, x)
        if container.shared:
            shared[id(x)] = made
        paths = [(*texts, text) for text in key_texts] or [texts]
        made.children += [mould(child, path, depth + 1) for child, path in zip(container.children, paths)]
        if container.kind == "registered" and as_saved is not None and container.info:
            arrays = any(is_array(place.slot.value) for place in _places(made, []))
            if not arrays and as_saved("/".join(texts), container.info["name"]):
                return Slot(x, subtree=made)
        return made

    root = mould(tree, (), 0)
    per_process: list[str] = []
    return Form(root, _places(root, per_process), per_process)


def _places(root: Mould | Slot, per_process: list[str]) -> list[Place]:
    places: list[Place] = []
    on_the_way: set[Mould] = set()

    def visit(node: Mould | Slot, prefix: str, exact: tuple[Any, ...], axes: Any, box: str | None) -> None:
        if isinstance(node, Slot):
            if node.value is not None:
                places.append(Place(prefix[:-1], exact, node, axes, box))
        elif node not in on_the_way:
            on_the_way.add(node)
            kind, info = node.container.kind, node.container.info
            if kind == "per_process":
                per_process.append(prefix[:-1])
            if kind in ("box", "variable") and info:
                visit(node.children[0], prefix, exact, info.get("axes"), prefix[:-1])
            elif kind in ("registered", ""):
                visit(node.children[0], prefix, exact, None if kind else axes, box)
            for key, text, child in zip(node.keys, node.texts, node.children):
                visit(child, f"{prefix}{text}/", (*exact, key), None, box)
            on_the_way.remove(node)

    visit(root, "", (), None, None)
    return places


def filled(root: Mould | Slot, arrays: Sequence[Any]) -> Any:
    """The result, given the arrays that were read."""
    built: dict[Mould, Any] = {}

    def build(node: Mould | Slot) -> Any:
        if isinstance(node, Slot):
            if node.subtree is not None:
                return build(node.subtree)
            value = node.value if node.wanted is None else arrays[node.wanted]
            return value if node.finish is None else node.finish(value)
        if node not in built:
            container = node.container
            empty = () if container.empty is None else (built.setdefault(node, container.empty()),)
            built[node] = container.rebuild([build(child) for child in node.children], *empty)
        return built[node]

    return build(root)
