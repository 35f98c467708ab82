"""What a path below a checkpoint opens, such as `run/400/params`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

from jaxckpt.format.nodes import WRAPPERS, Branch, Node, renumbered
from jaxckpt.format.paths import key_text
from jaxckpt.sources.base import Fill, Reader, Source
from jaxckpt.storage.base import Pending


def subtree(source: Source, path: str, url: str) -> Source | None:
    """The part of `source` at `path`, or None if it has nothing there."""
    other = source.other_root
    if (node := _descend(source.root, path)) is None:
        if not isinstance(other, Branch) or (node := _descend(other, path)) is None:
            return None
        named = other.children[0] is source.root  # one root is the other under the name of its item
        path = path.partition("/")[2] if named else f"{cast(Branch, source.root).keys[0]}/{path}"
    prefix = path and f"{path}/"
    absent = {at.removeprefix(prefix): error for at, error in source.absent.items() if at.startswith(prefix)}
    return dataclasses.replace(_part_of(source, node, url), absent=absent)


def _descend(node: Node, path: str) -> Node | None:
    if not isinstance(node, Branch):
        return None
    if node.kind in WRAPPERS:
        return _descend(node.children[0], path)
    children = [(key_text(key), child) for key, child in zip(node.keys, node.children)]
    for text, child in children:
        if text == path:
            return child
        if path.startswith(f"{text}/") and (found := _descend(child, path[len(text) + 1 :])) is not None:
            return found
    # A flat dict, as in safetensors, has whole paths for its keys.
    below = {text[len(path) + 1 :]: child for text, child in children if text.startswith(f"{path}/")}
    return Branch("dict", tuple(below), tuple(below.values())) if below else None


def _part_of(whole: Source, node: Node, url: str) -> Source:
    """A source with only some of another's arrays, numbered anew. It keeps the metadata and the files."""
    numbers: dict[int, int] = {}
    root = renumbered(node, lambda array: numbers.setdefault(array, len(numbers)))
    saved = list(numbers)
    return dataclasses.replace(
        whole,
        url=url,
        root=root,
        records=[whole.records[array] for array in saved],
        start_reader=lambda: _Reader(whole.start_reader(), saved),
        manifest=None,
        other_root=None,
        chunking=lambda array: whole.chunking(saved[array]),
        check_stored=lambda arrays: whole.check_stored([(saved[array], leaf) for array, leaf in arrays]),
        file_faults=list,  # the checks of the whole checkpoint also cover other leaves
    )


class _Reader(NamedTuple):
    whole: Reader
    saved: Sequence[int]

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        return self.whole.fill([fill._replace(array=self.saved[fill.array]) for fill in fills])

    def close(self) -> None:
        self.whole.close()
