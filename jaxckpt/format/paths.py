"""The leaves of a description, each under the path that a person would type."""

from __future__ import annotations

import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format.dtypes import dtype_name
from jaxckpt.format.limits import NESTING
from jaxckpt.format.nodes import WRAPPERS, ArrayRef, Branch, EnumMember, Node, ScalarType, Value


class Leaf(NamedTuple):
    path: str  # no other leaf of the tree has it
    keys: tuple[str, ...]  # the text of each key
    node: ArrayRef | Value
    logical_axes: tuple[Any, ...] | None = None
    exact: tuple[Any, ...] = ()  # the keys themselves
    wrapper: Branch | None = None  # the box or variable directly around it
    process: tuple[int, int] | None = None  # within a PerProcess: whose it is, and of how many


def key_text(key: Any) -> str:
    cls = type(key)
    if cls is str:
        return key  # type: ignore[no-any-return]
    if cls is int:
        return str(key) if key.bit_length() <= 1024 else hex(key)  # Python limits the length of decimals
    if cls is tuple:
        return "/".join([key_text(item) for item in key])
    if cls is EnumMember or cls is ScalarType:
        return str(key.name)
    if isinstance(key, np.dtype):
        return str(dtype_name(key))
    return str(key) if isinstance(key, pathlib.PurePath) else repr(key)


def leaves(root: Node) -> list[Leaf]:
    """In the tree's order. None and empty nodes are not leaves; a tied variable is under each path."""
    found: list[Leaf] = []

    def visit(
        node: Node,
        texts: tuple[str, ...],
        exact: tuple[Any, ...],
        wrapper: Branch | None,
        process: tuple[int, int] | None,
    ) -> None:
        if not isinstance(node, Branch):
            if isinstance(node, ArrayRef) or node.value is not None:
                axes = wrapper.info.get("axes") if wrapper else None
                found.append(Leaf("/".join(texts), texts, node, axes, exact, wrapper, process))
        elif node.kind in WRAPPERS:
            visit(node.children[0], texts, exact, None if node.kind == "registered" else node, process)
        else:
            parts = node.kind == "per_process"
            for key, child in zip(node.keys, node.children):
                owner = (key, len(node.keys)) if parts else process
                visit(child, (*texts, key if type(key) is str else key_text(key)), (*exact, key), None, owner)

    visit(root, (), (), None, None)
    paths = [leaf.path for leaf in found]
    if len(set(paths)) == len(paths):
        return found
    return [leaf._replace(path=path) for leaf, path in zip(found, distinct(paths))]


def distinct(paths: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """`paths`, with `#2`, `#3`, ... after each that repeats an earlier one or is `taken`."""
    counts = dict.fromkeys(taken, 1)
    used = {*paths, *counts}
    names = []
    for path in paths:
        name = path
        if path in counts:
            while name in used:
                counts[path] += 1
                name = f"{path}#{counts[path]}"
            used.add(name)
        else:
            counts[path] = 1
        names.append(name)
    return names


def enclosing(path: str, prefixes: Mapping[str, Any]) -> str | None:
    """The longest of `prefixes` that is `path` or lies above it. The root, "", lies above every path."""
    if path.count("/") > NESTING:  # cutting off one key at a time would copy and hash it too often
        inside = path + "/"
        return max((p for p in prefixes if not p or inside.startswith(p + "/")), key=len, default=None)
    while path not in prefixes:
        if not path:
            return None
        path = path[: max(path.rfind("/"), 0)]
    return path


def joined(*paths: str) -> str:
    """Paths end to end, where "" is the root."""
    return "/".join(filter(None, paths))


def below(path: str, prefix: str) -> str:
    """What is left of `path` below `prefix`, which encloses it."""
    return path[len(prefix) + 1 :] if prefix else path


def nodes_by_path(root: Node) -> dict[str, Node]:
    """The outermost node at each path."""
    nodes: dict[str, Node] = {}

    def visit(node: Node, path: str) -> None:
        nodes.setdefault(path, node)
        if isinstance(node, Branch):
            for text, child in zip(
                [""] if node.kind in WRAPPERS else map(key_text, node.keys), node.children
            ):
                visit(child, joined(path, text))

    visit(root, "")
    return nodes


def array_paths(root: Node) -> dict[int, str]:
    """The first path of each array, in the tree's order."""
    paths: dict[int, str] = {}
    for leaf in leaves(root):
        if isinstance(leaf.node, ArrayRef):
            paths.setdefault(leaf.node.array, leaf.path)
    return paths
