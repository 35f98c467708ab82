"""Gives two checkpoints' leaves the same paths where only their formats name them differently."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, cast

from jaxckpt.converting.contents import Contents, contents_of
from jaxckpt.converting.orbax_items import grain_files
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.nodes import ArrayRef, Branch, Node
from jaxckpt.format.paths import Leaf
from jaxckpt.sources.base import Source
from jaxckpt.sources.names import GRAIN_STATE
from jaxckpt.sources.untrusted import Malformed, json_node, parse_json
from jaxckpt.tree.surgery import SavedLeaf, unboxed
from jaxckpt.tree.template import Occurrence


def aligned(first: Source, second: Source) -> tuple[Contents, Contents]:
    """Their contents. A step's one item has its name or not, whichever leaves more paths in common."""
    roots = ([root for root in (each.root, each.other_root) if root is not None] for each in (first, second))
    pairs = []
    for pair in itertools.product(*roots):
        a, b = (
            contents_of(dataclasses.replace(source, root=root))
            for source, root in zip((first, second), _with_grain_as_json(*pair))
        )
        a, b = _named_as(a, b), _named_as(b, a)
        pairs.append((_without_repeats(a, b), _without_repeats(b, a)))
    return max(pairs, key=lambda pair: len(_paths(pair[0].leaves) & _paths(pair[1].leaves)))


def _with_grain_as_json(*roots: Node) -> Sequence[Node]:
    """Orbax has a data iterator's state as files of text, and a `Stateful` has it as values."""
    if not all(isinstance(root, Branch) and root.kind == "dict" for root in roots):
        return roots
    tops = [dict(zip(root.keys, root.children)) for root in cast(Sequence[Branch], roots)]
    for name in tops[0].keys() & tops[1].keys():
        nodes = [top[name] for top in tops]
        if any(isinstance(n, Branch) and n.keys and GRAIN_STATE.fullmatch(str(n.keys[0])) for n in nodes):
            with contextlib.suppress(UnsupportedTypeError, Malformed):
                tops[0][name], tops[1][name] = [
                    json_node({file: parse_json(text) for file, text in grain_files(node, name).items()})
                    for node in nodes
                ]
    return [Branch("dict", tuple(top), tuple(top.values())) for top in tops]


def _named_as(ours: Contents, theirs: Contents) -> Contents:
    """As a load would rename it, with the other for `like`."""
    if ours.source.format == "jaxckpt":
        return ours
    like = [
        Occurrence(leaf.path, leaf.exact, cast(Any, None), None, leaf.path if leaf.wrapper else None)
        for leaf in theirs.leaves
    ]
    moved = unboxed({leaf.path: SavedLeaf(leaf.path, (leaf,)) for leaf in ours.leaves}, like)
    return ours._replace(leaves=[saved.leaves[0]._replace(path=path) for path, saved in moved.items()])


def _without_repeats(ours: Contents, theirs: Contents) -> Contents:
    """Other formats may have a tied variable under only one of its paths."""
    if theirs.source.format == "jaxckpt":
        return ours
    paths = _paths(theirs.leaves)
    compared = {leaf.node for leaf in ours.leaves if leaf.path in paths and isinstance(leaf.node, ArrayRef)}
    repeats = _paths(
        [leaf for leaf in ours.leaves if isinstance(leaf.node, ArrayRef) and leaf.node in compared]
    )
    return ours._replace(
        leaves=[leaf for leaf in ours.leaves if leaf.path in paths or leaf.path not in repeats]
    )


def _paths(leaves: Sequence[Leaf]) -> set[str]:
    return {leaf.path for leaf in leaves}
