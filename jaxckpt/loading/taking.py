"""What `convert`, `diff` and `verify` take from a source, which must not silently lack an item or leaf."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import Node, Value
from jaxckpt.format.paths import leaves
from jaxckpt.sources.base import Source
from jaxckpt.tree.origins import Origin
from jaxckpt.tree.patterns import Transform, selection
from jaxckpt.tree.surgery import Rename, inserted, take


class Taken(NamedTuple):
    root: Node
    arrays: list[tuple[Origin, ArrayInfo]]
    unreadable: list[CheckpointError]  # for each item or leaf that is wanted, but cannot be read


def taken(
    source: Source,
    select: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
) -> Taken:
    if not source.absent:
        root, arrays = take(
            source.root, source.arrays, select=select, rename=rename, transform=transform, where=source.url
        )
        return Taken(root, arrays, [])
    errors = {path: error for path, error in source.absent.items() if error}
    globs = [select] if isinstance(select, str) else [*(select or ())]
    globs = [text for text in globs if text not in {f"!{path}" for path in source.absent.keys() - errors}]
    # Each error stands in for its leaf, to see whether `rename` and `select` keep it.
    root = inserted(source.root, [(path, Value(error)) for path, error in errors.items()], source.url)
    root, arrays, _ = taken(
        dataclasses.replace(source, root=root, absent={}), globs or None, rename, transform
    )
    kept = {id(leaf.node.value) for leaf in leaves(root) if isinstance(leaf.node, Value)}
    unreadable = [
        type(error)(error.problem, remedy=f'To do without it, pass select="!{path}".', leaf=path)
        for path, error in errors.items()
        if id(error) in kept or _reach(globs, path)
    ]
    return Taken(root, arrays, unreadable)


def _reach(globs: list[str], path: str) -> bool:
    """Whether they could select something below `path`, as `**/kernel` could."""
    excluding = [text for text in globs if text.startswith("!")]
    if excluding and not selection(excluding, "select").covers(path):
        return False

    def reaches(text: str) -> bool:
        for part, key in zip(text.split("/"), path.split("/")):
            if "**" in part or not selection(part, "select").covers(key):
                return "**" in part
        return True

    return any(reaches(text) for text in globs if text not in excluding)
