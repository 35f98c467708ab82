"""`rename` and `select`: the saved leaves under their new paths, and the description that they make."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.format import limits
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import SEQUENCES, WRAPPERS, ArrayRef, Branch, Node, Value, revived
from jaxckpt.format.paths import Leaf, below, enclosing, joined, key_text, leaves
from jaxckpt.tree.messages import shown
from jaxckpt.tree.origins import Origin
from jaxckpt.tree.parts import Assembler, Derived, Part, Probes, computed, unchanged
from jaxckpt.tree.patterns import Selection, Transform, check_prefixes, selection, transforms_of
from jaxckpt.tree.template import Occurrence

Target = str | tuple[str, int] | Part
Rename = Mapping[str, str | None] | Callable[[str], Target | Sequence[Target] | None]
_NOTHING = Branch("dict", (), ())


class SavedLeaf(NamedTuple):
    """A leaf under the path that `rename` gives it: one stored leaf, or what parts of some make."""

    path: str
    leaves: tuple[Leaf, ...]
    derived: Derived | None = None

    @property
    def origin(self) -> Origin | None:
        """None if it is a value."""
        if self.derived:
            return self.derived.origin
        node = self.leaves[0].node
        return node.array if isinstance(node, ArrayRef) else None

    def info(self, arrays: Sequence[ArrayInfo]) -> ArrayInfo:
        return self.derived.info if self.derived else arrays[self.leaves[0].node.array]  # type: ignore[union-attr]


def prefixes_of(rename: Rename | None) -> dict[str, str | None]:
    """The prefixes that `rename` moves or drops, if it is a dict."""
    if rename is None or callable(rename):
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise TypeError(
            f"`rename` takes a dict from old path prefixes to new ones, or a function, not {rename!r}. "
            "To use a Part, return it from a function."
        )
    return {old.rstrip("/"): new and new.rstrip("/") for old, new in rename.items()}


def renamed(
    stored: Sequence[Leaf], arrays: Sequence[ArrayInfo], rename: Rename | None, where: str
) -> dict[str, SavedLeaf]:
    if rename is None:
        return {leaf.path: SavedLeaf(leaf.path, (leaf,)) for leaf in stored}
    if prefixes := prefixes_of(rename):
        check_prefixes(prefixes, [leaf.path for leaf in stored], "rename", "saved leaf", where)
    move = rename if callable(rename) else functools.partial(by_prefix, prefixes)
    found: dict[str, list[tuple[Leaf, Part | None]]] = {}
    for leaf in stored:
        try:
            returned = move(leaf.path)
        except Exception as error:
            error.add_note(f"Raised by `rename` on {shown(leaf.path)}.")
            raise
        for target in _targets(returned, leaf.path):
            path, part = (target, None) if isinstance(target, str) else (target.path, target)
            found.setdefault(path, []).append((leaf, part))
    assembler = Assembler(arrays, where)
    return {path: _saved_leaf(path, pairs, assembler, where) for path, pairs in found.items()}


def _saved_leaf(
    path: str, pairs: list[tuple[Leaf, Part | None]], assembler: Assembler, where: str
) -> SavedLeaf:
    if len(pairs) == 1 and pairs[0][1] is None:
        return SavedLeaf(path, (pairs[0][0],))
    # The paths of a tied variable may all be sent to one place.
    distinct: dict[object, tuple[Leaf, Part]] = {}
    for number, (leaf, part) in enumerate(pairs):
        part = part or Part(path)
        key = (identity(leaf), repr(part.take), id(part.apply), repr(part.put))
        if distinct.setdefault(key, (leaf, part))[1] is not part and distinct[key][0] is leaf:
            distinct[number] = leaf, part
    parts = list(distinct.values())
    if parts[1:] and (whole := next((pair for pair in parts if pair[1].put is None), None)):
        first, second = parts[0], parts[1] if whole is parts[0] else whole
        raise MismatchError(
            f"{where}: `rename` sends both {shown(first[0].path)} and {shown(second[0].path)} to "
            f"{shown(path)}.",
            remedy="Give them different paths, or drop one by renaming it to None.",
            leaf=path,
        )
    saved = SavedLeaf(path, *assembler.assemble(path, parts))
    return saved._replace(derived=None) if isinstance(saved.origin, int) else saved


def unboxed(to_load: dict[str, SavedLeaf], occurrences: Sequence[Occurrence]) -> dict[str, SavedLeaf]:
    """Move leaves from where other formats put them to where `like` has them.

    Those give a box or variable a level of its own, `value`, and keep any key, such as a tuple, as its `str`.
    """
    moves: dict[str, str] = {}
    for at in occurrences:
        if at.path in to_load:
            continue
        names = ["/".join([str(revived(key)) for key in at.exact])]
        if at.box is not None:
            inner = below(at.path, at.box)
            box = names[0].removesuffix(inner).rstrip("/") if inner else names[0]
            for level in ("value", "raw_value"):  # the second is from Flax 0.8's NNX
                names += [joined(at.box, level, inner), joined(box, level, inner)]
        moves |= {name: at.path for name in names if name in to_load}
    if not moves:
        return to_load
    for at in occurrences:
        moves.pop(at.path, None)
    moved = (saved._replace(path=moves[path]) if path in moves else saved for path, saved in to_load.items())
    return {saved.path: saved for saved in moved}


def identity(leaf: Leaf) -> object:
    """Something that only the paths of one stored leaf have in common."""
    if isinstance(leaf.node, ArrayRef):
        return leaf.node.array
    tie = leaf.wrapper.info.get("tie") if leaf.wrapper else None
    return leaf.path if tie is None else (tie, leaf.process)


def selected(
    to_load: dict[str, SavedLeaf], select: Selection | None, where: str, wanted: Collection[str] = ()
) -> dict[str, SavedLeaf]:
    """The leaves that `select` covers. An exclusion may also name a path that is only `wanted`."""
    if select is None:
        return to_load
    select.included.check(to_load, "select", "saved leaf", where)
    select.excluded.check([*to_load, *wanted], "select", "leaf", where)
    kept = {path: saved for path, saved in to_load.items() if select.covers(path)}
    if not kept:
        raise MismatchError(f"{where}: `select` leaves nothing to load.")
    return kept


def by_prefix(prefixes: Mapping[str, str | None], path: str) -> str | None:
    """Where `prefixes` send `path`, or None if they drop it."""
    if (old := enclosing(path, prefixes)) is None:
        return path
    new = prefixes[old]
    return None if new is None else joined(new, below(path, old))


def _targets(returned: Any, path: str) -> Sequence[str | Part]:
    def is_layer(value: Any) -> bool:
        pair = isinstance(value, tuple) and len(value) == 2
        return pair and isinstance(value[0], str) and hasattr(value[1], "__index__")

    if returned is None or isinstance(returned, str):
        return () if returned is None else (returned,)
    targets = returned if isinstance(returned, list | tuple) and not is_layer(returned) else [returned]
    if not all(isinstance(target, str | Part) or is_layer(target) for target in targets):
        raise TypeError(
            f"`rename` returned {returned!r} for {shown(path)}. It must return None, or a path, a Part or "
            "(path, index), alone or in a list."
        )
    return [Part(t[0], put=operator.index(t[1])) if is_layer(t) else t for t in targets]


def take(
    root: Node,
    arrays: Sequence[ArrayInfo],
    *,
    select: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    where: str = "The checkpoint",
) -> tuple[Node, list[tuple[Origin, ArrayInfo]]]:
    """The new description, and its arrays."""
    stored = leaves(root)
    chosen = None if select is None else selection(select, "select")
    to_load = selected(renamed(stored, arrays, rename, where), chosen, where)
    with_arrays = {path: origin for path, saved in to_load.items() if (origin := saved.origin) is not None}
    functions_for, probes = transforms_of(transform, with_arrays, where), Probes()
    for path, origin in with_arrays.items():
        if functions := functions_for(path):
            saved = to_load[path]
            derived = saved.derived or unchanged(origin, saved.info(arrays))
            to_load[path] = saved._replace(
                derived=computed(derived, functions, "transform", path, where, probes)
            )
    numbers: dict[Any, int] = {}
    found: list[Any] = []

    def number(saved: SavedLeaf) -> int:
        if (at := numbers.setdefault(saved.origin, len(found))) == len(found):
            found.append((saved.origin, saved.info(arrays)))
        return at

    return rearranged(root, stored, to_load.values(), number, prefixes_of(rename), chosen, where), found


def rearranged(
    root: Node,
    stored: Sequence[Leaf],
    to_load: Iterable[SavedLeaf],
    number: Callable[[SavedLeaf], int],
    prefixes: Mapping[str, str | None],
    select: Selection | None,
    where: str,
) -> Node:
    """A description of `to_load`, whose arrays are numbered by `number`.

    Containers stay as they were saved where they can, and move whole with their prefix. A sequence or
    namedtuple that loses a child becomes a dict, so that the others keep their paths.
    """
    by_first_leaf: dict[str, list[SavedLeaf]] = {}
    for saved in to_load:
        by_first_leaf.setdefault(saved.leaves[0].path, []).append(saved)
    remaining = iter(stored)
    moved: list[tuple[str, Node]] = []
    kept = lost = 0

    def leaf_node(old: str, new: str | None) -> Node | None:
        nonlocal kept, lost
        leaf, node = next(remaining), None
        suffix = leaf.path[max(len(old) - 1, 0) :]  # tells apart two paths that read the same
        for saved in by_first_leaf.get(leaf.path, ()):
            if new is not None and saved.path == new[:-1] + suffix:
                node = moved_node(saved, number)
            else:
                moved.append((saved.path, moved_node(saved, number)))
        kept, lost = kept + (node is not None), lost + (node is None)
        return node

    def prune(node: Node, old: str, new: str | None) -> Node | None:
        """`old` and `new` are the node's paths, each with a slash after every key."""
        nonlocal kept, lost
        if _is_leaf(node):
            return leaf_node(old, new)
        if not isinstance(node, Branch) or not node.children:
            return node if new is not None and (select is None or select.covers(new[:-1])) else None
        kept_before, lost_before = kept, lost
        if node.kind in WRAPPERS:
            child = prune(node.children[0], old, new)
            if node.kind != "registered" and _is_leaf(node.children[0]):
                return child  # which comes in its box or variable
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
    return inserted(rest, moved, where)


def moved_node(saved: SavedLeaf, number: Callable[[SavedLeaf], int]) -> Node:
    """The node for a leaf, still in its box or variable."""
    leaf = saved.leaves[0]
    node = ArrayRef(number(saved)) if isinstance(leaf.node, ArrayRef) else leaf.node
    if leaf.wrapper is None:
        return node
    info = dict(leaf.wrapper.info)
    if saved.derived:
        if saved.leaves[1:]:  # otherwise the paths stay tied as far as they still have one array
            info.pop("tie", None)
        if "axes" in info:
            info["axes"] = saved.derived.map_axes(info["axes"])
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
    return Branch(_open_kind(node), keys, present, {k: v for k, v in node.info.items() if k == "left_out"})


def _open_kind(node: Branch) -> str:
    """The kind for `node` once its keys have changed."""
    return "dict" if node.kind in SEQUENCES or node.kind in ("namedtuple", "object") else node.kind


@dataclasses.dataclass
class _OpenBranch:
    """A mapping that is being added to."""

    kind: str
    keys: list[Any]
    children: list[Node | _OpenBranch]
    positions: dict[str, int]  # by the text of a key


def inserted(root: Node | None, moved: Iterable[tuple[str, Node]], where: str) -> Node:
    """`root` with each of `moved` put at its path, merging containers that meet."""

    def opened(node: Node | _OpenBranch, path: str) -> _OpenBranch:
        if isinstance(node, _OpenBranch):
            return node
        if _is_vacant(node):
            return _OpenBranch("dict", [], [], {})
        if not isinstance(node, Branch) or node.kind in WRAPPERS:
            raise MismatchError(
                f"{where}: `rename` puts a leaf at {shown(path)} and others below it.",
                remedy="Give it another path.",
                leaf=path,
            )
        positions = {key_text(key): i for i, key in enumerate(node.keys)}
        return _OpenBranch(_open_kind(node), list(node.keys), list(node.children), positions)

    def put(at: Node | _OpenBranch, keys: Sequence[Any], node: Node, path: str) -> Node | _OpenBranch:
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

    def closed(node: Node | _OpenBranch) -> Node:
        if not isinstance(node, _OpenBranch):
            return node
        return Branch(node.kind, tuple(node.keys), tuple([closed(child) for child in node.children]))

    tree: Node | _OpenBranch = root or _NOTHING
    for path, node in moved:
        # Past the limit on nesting, the rest of a path is one key.
        tree = put(tree, path.split("/", limits.NESTING // 2) if path else [], node, "")
    return closed(tree)


def _is_leaf(node: Node) -> bool:
    return isinstance(node, ArrayRef) or (isinstance(node, Value) and node.value is not None)


def _is_vacant(node: Node | _OpenBranch) -> bool:
    if isinstance(node, Branch):
        return not node.children
    return isinstance(node, Value) and node.value is None
