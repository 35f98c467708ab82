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
    original: Any = None  # held so that no other object takes its id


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
    return _listed(_Moulding(name, process, as_saved, {}).mould(tree, (), 0))


def filled(root: Mould | Slot, arrays: Sequence[Any]) -> Any:
    """The result, given the arrays that were read."""
    return _build(root, arrays, {})


# No walk here is a recursive closure: that is a reference cycle, which would keep arrays in device memory
# until the next garbage collection.
class _Moulding(NamedTuple):
    name: str
    process: int
    as_saved: Callable[[str, str], bool] | None
    shared: dict[int, Mould]

    def mould(self, x: Any, texts: tuple[str, ...], depth: int) -> Mould | Slot:
        if id(x) in self.shared:
            return self.shared[id(x)]
        try:
            if (container := split(x)) is None:
                return Slot(x)
            kind = container.kind
            keys, key_texts = stored_keys((self.process,) if kind == "per_process" else container.keys)
        except Refused as refusal:
            raise unsupported(texts, str(refusal), self.name) from None
        if depth > limits.NESTING:
            fault = f"nests more than {limits.NESTING} deep, or holds itself."
            raise unsupported(texts[:5], fault, self.name)
        made = Mould(container, [], keys, key_texts, x)
        if container.shared:
            self.shared[id(x)] = made
        paths = [(*texts, text) for text in key_texts] or [texts]
        made.children += [self.mould(c, path, depth + 1) for c, path in zip(container.children, paths)]
        if kind == "registered" and self.as_saved is not None and container.info:
            arrays = any(is_array(place.slot.value) for place in _listed(made).places)
            if not arrays and self.as_saved("/".join(texts), container.info["name"]):
                return Slot(x, subtree=made)
        return made


def _listed(root: Mould | Slot) -> Form:
    form = Form(root, [], [])
    _list(root, "", (), None, None, form, set())
    return form


def _list(
    node: Mould | Slot,
    prefix: str,
    exact: tuple[Any, ...],
    axes: tuple[Any, ...] | None,
    box: str | None,
    form: Form,
    on_the_way: set[Mould],
) -> None:
    if isinstance(node, Slot):
        if node.value is not None:
            form.places.append(Place(prefix[:-1], exact, node, axes, box))
    elif node not in on_the_way:
        on_the_way.add(node)
        kind, info = node.container.kind, node.container.info
        if kind == "per_process":
            form.per_process.append(prefix[:-1])
        if kind in ("box", "variable") and info:
            _list(node.children[0], prefix, exact, info.get("axes"), prefix[:-1], form, on_the_way)
        elif kind in ("registered", ""):
            _list(node.children[0], prefix, exact, None if kind else axes, box, form, on_the_way)
        for key, text, child in zip(node.keys, node.texts, node.children):
            _list(child, f"{prefix}{text}/", (*exact, key), None, box, form, on_the_way)
        on_the_way.remove(node)


def _build(node: Mould | Slot, arrays: Sequence[Any], built: dict[Mould, Any]) -> Any:
    if isinstance(node, Slot):
        if node.subtree is not None:
            return _build(node.subtree, arrays, built)
        value = node.value if node.wanted is None else arrays[node.wanted]
        return value if node.finish is None else node.finish(value)
    if node not in built:
        container = node.container
        empty = () if container.empty is None else (built.setdefault(node, container.empty()),)
        built[node] = container.rebuild([_build(child, arrays, built) for child in node.children], *empty)
    return built[node]
