"""What the caller may have meant by a `like` that does not fit. Only a failed load asks."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt.format.paths import enclosing, joined
from jaxckpt.text import printable, some
from jaxckpt.tree.moulds import Mould, Slot

_LIKE = "The second argument is `like`, a tree for the result to resemble."


def other_argument(like: Any, root: Mould | Slot) -> list[str]:
    """Advice for a `like` that has the form of `select`, `rename` or `transform`."""
    if isinstance(root, Slot) and callable(like):
        return [
            f"{_LIKE} Pass a function of paths as rename=function, one of arrays as "
            'transform={"**": function}, and one that builds the tree as `jax.eval_shape(function)`.'
        ]
    parts = root.children if isinstance(root, Mould) else [root]
    values = [part.value if isinstance(part, Slot) else None for part in parts]
    if values and all(type(value) is str for value in values):
        if type(like) in (str, list, tuple):
            return [f"{_LIKE} To load some paths only, pass select={_literal(like)}."]
        if type(like) is dict and all(type(key) is str for key in like):
            return [f"{_LIKE} To move paths, pass rename={_literal(like)}."]
    if values and type(like) is dict and all(map(callable, values)):
        return [f"{_LIKE} To apply functions to arrays, pass the dict as `transform`."]
    return []


def left_blank(root: Mould | Slot, surplus: Sequence[str]) -> list[str]:
    """Advice for a `like` that has None, `{}` or `[]` where something was saved."""
    blanks: dict[str, None] = {}
    for path, node in _moulds(root, "", set()):
        if node.container.kind == "dict":  # a None in a module, such as an absent bias, is meant
            for text, child in zip(node.texts, node.children):
                value = child.value if isinstance(child, Slot) else child.original
                if value is None or (type(value) in (dict, list) and not value):
                    blanks[joined(path, text)] = None
    paths = list(dict.fromkeys(blank for path in surplus if (blank := enclosing(path, blanks))))
    return [f"To load {some(paths)} as saved, put `...` there in `like`."] if paths else []


def left_traced(root: Mould | Slot, surplus: Sequence[str]) -> list[str]:
    """Advice for an abstract NNX module with a bare array, which Flax takes for static while it is traced."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    traced = {
        joined(path, name)
        for path, node in _moulds(root, "", set())
        if isinstance(node.original, nnx.Pytree)
        for name, value in vars(node.original).items()
        if isinstance(value, sys.modules["jax"].core.Tracer)
    }
    if not (paths := [path for path in surplus if path in traced]):
        return []
    return [
        f"Under `eval_shape`, Flax takes a bare array for static, so `like` has no place for {some(paths)}. "
        "Wrap it in `nnx.data(...)` in the module, or load into a live module."
    ]


def _moulds(node: Mould | Slot, path: str, seen: set[Mould]) -> Iterator[tuple[str, Mould]]:
    if isinstance(node, Mould) and node not in seen:
        seen.add(node)
        yield path, node
        for text, child in zip(node.texts, node.children):
            yield from _moulds(child, joined(path, text), seen)


def _literal(value: Any) -> str:
    return printable(json.dumps(value, ensure_ascii=False))
