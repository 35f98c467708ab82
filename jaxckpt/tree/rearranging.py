"""The description that is left after `rename` and `select`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.format import limits
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import SEQUENCES, WRAPPERS, ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import Leaf, key_text, leaves
from jaxckpt.tree.differences import shown
from jaxckpt.tree.entries import Entry, Rename, prefixes_of, renamed, selected
from jaxckpt.tree.patterns import Selection, selection

Sources = tuple[tuple[int, ...], bool]
_NOTHING = Branch("dict", (), ())


def take(
    root: Node,
    arrays: Sequence[ArrayInfo],
    *,
    select: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    where: str = "The checkpoint",
) -> tuple[Node, list[Sources]]:
    """The new description, and for each of its arrays `(saved arrays, whether they are stacked)`."""
    saved = leaves(root)
    chosen = None if select is None else selection(select, "select")
    entries = selected(renamed(saved, arrays, rename, where), chosen, where)
    numbers: dict[Sources, int] = {}

    def number(entry: Entry) -> int:
        return numbers.setdefault((entry.sources, entry.stacked), len(numbers))

    return arranged(root, saved, entries.values(), number, prefixes_of(rename), chosen, where), list(numbers)


def arranged(
    root: Node,
    saved: Sequence[Leaf],
    entries: Iterable[Entry],
    number: Callable[[Entry], int],
    prefixes: Mapping[str, str | None],
    select: Selection | None,
    where: str,
) -> Node:
    """A description of `entries`, whose arrays are numbered by `number`.

    Containers stay as they were saved where they can, and move whole with their prefix. A sequence or
    namedtuple that loses an item becomes a dict, so that the others keep their paths.
    """
    by_first_leaf = {entry.leaves[0].path: entry for entry in entries}
    remaining = iter(saved)
    moved: list[tuple[str, Node]] = []
    kept = lost = 0

    def leaf_node(old: str, new: str | None) -> Node | None:
        nonlocal kept, lost
        leaf = next(remaining)
        if (entry := by_first_leaf.get(leaf.path)) is not None:
            suffix = leaf.path[max(len(old) - 1, 0) :]  # tells apart two paths that read the same
            if new is not None and not entry.stacked and entry.path == new[:-1] + suffix:
                kept += 1
                return ArrayRef(number(entry)) if isinstance(leaf.node, ArrayRef) else leaf.node
            moved.append((entry.path, alone(entry, number)))
        lost += 1
        return None

    def prune(node: Node, old: str, new: str | None) -> Node | None:
        """`old` and `new` are the node's paths, each with a slash after every key."""
        nonlocal kept, lost
        if not isinstance(node, Branch) and (isinstance(node, ArrayRef) or node.value is not None):
            return leaf_node(old, new)
        if not isinstance(node, Branch) or not node.children:
            return node if new is not None and (select is None or select.covers(new[:-1])) else None
        kept_before, lost_before = kept, lost
        if node.kind in WRAPPERS:
            child = prune(node.children[0], old, new)
            if child is None or (node.kind == "registered" and lost > lost_before):
                return child
            return Branch(node.kind, (), (child,), node.info)
        children = []
        for key, child in zip(node.keys, node.children):
            step = key_text(key) + "/"
            if prefixes and (old + step)[:-1] in prefixes:
                children.append(detach(child, old + step))
            else:
                children.append(prune(child, old + step, None if new is None else new + step))
        if not any(children) or (kept == kept_before and lost > lost_before):
            return None
        return _with_children(node, children)

    def detach(node: Node, old: str) -> Node | None:
        nonlocal kept, lost
        target, counts = prefixes[old[:-1]], (kept, lost + 1)
        if (subtree := prune(node, old, target and target + "/")) is not None and target is not None:
            moved.append((target, subtree))
        kept, lost = counts
        return None

    rest = detach(root, "") if "" in prefixes else prune(root, "", "")
    return grafted(rest, moved, where)


def alone(entry: Entry, number: Callable[[Entry], int]) -> Node:
    """The node for an entry that leaves its container, still in its box or variable."""
    leaf = entry.leaves[0]
    node = ArrayRef(number(entry)) if isinstance(leaf.node, ArrayRef) else leaf.node
    if leaf.wrapper is None:
        return node
    info = dict(leaf.wrapper.info)
    if entry.stacked:
        info.pop("tie", None)
        if "axes" in info:
            info["axes"] = (None, *info["axes"])
            if "out_sharding" in info.get("metadata", ()):
                info["metadata"] = {**info["metadata"], "out_sharding": info["axes"]}
    return Branch(leaf.wrapper.kind, (), (node,), info)


def _with_children(node: Branch, children: Sequence[Node | None]) -> Branch:
    if node.kind == "per_process":
        return node._replace(children=tuple(child or Value(None) for child in children))
    present = tuple([child for child in children if child is not None])
    if len(present) == len(children):
        return Branch(node.kind, node.keys, present, node.info)
    keys = tuple([key for key, child in zip(node.keys, children) if child is not None])
    return Branch(_open_kind(node), keys, present)


def _open_kind(node: Branch) -> str:
    """The kind for `node` once its keys have changed."""
    return "dict" if node.kind in SEQUENCES or node.kind in ("namedtuple", "object") else node.kind


@dataclasses.dataclass
class _Growing:
    """A mapping that is being added to."""

    kind: str
    keys: list[Any]
    children: list[Node | _Growing]
    positions: dict[str, int]  # by the text of a key


def grafted(root: Node | None, moved: Iterable[tuple[str, Node]], where: str) -> Node:
    """`root` with each of `moved` put at its path, merging containers that meet."""

    def opened(node: Node | _Growing, path: str) -> _Growing:
        if isinstance(node, _Growing):
            return node
        if _is_vacant(node):
            return _Growing("dict", [], [], {})
        if not isinstance(node, Branch) or node.kind in WRAPPERS:
            raise MismatchError(
                f"{where}: `rename` puts a leaf at {shown(path)} and others below it. Give it another path."
            )
        positions = {key_text(key): i for i, key in enumerate(node.keys)}
        return _Growing(_open_kind(node), list(node.keys), list(node.children), positions)

    def put(at: Node | _Growing, keys: Sequence[Any], node: Node, path: str) -> Node | _Growing:
        if not keys:
            if _is_vacant(node) and at is not _NOTHING:
                return at
            if _is_vacant(at):
                return node
            arriving = opened(node, path)
            for key, child in zip(arriving.keys, arriving.children):
                at = put(at, [key], closed(child), path)
            return at
        into, text = opened(at, path), key_text(keys[0])
        if text not in into.positions:
            into.positions[text] = len(into.keys)
            into.keys.append(keys[0])
            into.children.append(_NOTHING)
        i = into.positions[text]
        into.children[i] = put(into.children[i], keys[1:], node, f"{path}/{text}" if path else text)
        return into

    def closed(node: Node | _Growing) -> Node:
        if not isinstance(node, _Growing):
            return node
        return Branch(node.kind, tuple(node.keys), tuple([closed(child) for child in node.children]))

    tree: Node | _Growing = root or _NOTHING
    for path, node in moved:
        # Past the limit on nesting, the rest of a path is one key.
        tree = put(tree, path.split("/", limits.NESTING // 2) if path else [], node, "")
    return closed(tree)


def _is_vacant(node: Node | _Growing) -> bool:
    if isinstance(node, Branch):
        return not node.children
    return isinstance(node, Value) and node.value is None
