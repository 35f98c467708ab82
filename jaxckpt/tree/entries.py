"""The saved leaves under the paths that `rename` gives them, and the check that each pattern names some."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import ArrayRef, Value
from jaxckpt.format.paths import Leaf, below, enclosing, joined
from jaxckpt.tree.differences import info_text, names_nothing, shown, value_text
from jaxckpt.tree.patterns import Glob, Selection

Rename = Mapping[str, str | None] | Callable[[str], str | tuple[str, int] | None]


class Entry(NamedTuple):
    """What is offered at one path: a saved leaf, or several arrays along a new leading axis."""

    path: str
    leaves: tuple[Leaf, ...]
    stacked: bool = False

    @property
    def sources(self) -> tuple[int, ...]:
        """Its arrays. There are none if it is a value."""
        return tuple([leaf.node.array for leaf in self.leaves if isinstance(leaf.node, ArrayRef)])


def info_of(sources: Sequence[int], stacked: bool, arrays: Sequence[ArrayInfo]) -> ArrayInfo:
    """The array that `sources` make."""
    info = arrays[sources[0]]
    if not stacked:
        return info
    spec = info.spec
    if spec is not None and spec.partition:
        spec = spec._replace(partition=(None, *spec.partition))
    kind = "numpy" if info.kind == "scalar" else info.kind
    return info._replace(shape=(len(sources), *info.shape), spec=spec, kind=kind)


def prefixes_of(rename: Rename | None) -> dict[str, str | None]:
    """The prefixes that `rename` moves or drops, if it is a dict."""
    if rename is None or callable(rename):
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise TypeError(
            f"`rename` takes a dict from old path prefixes to new ones, or a function, not {rename!r}."
        )
    return {old.rstrip("/"): new and new.rstrip("/") for old, new in rename.items()}


def renamed(
    saved: Sequence[Leaf], arrays: Sequence[ArrayInfo], rename: Rename | None, where: str
) -> dict[str, Entry]:
    if rename is None:
        return {leaf.path: Entry(leaf.path, (leaf,)) for leaf in saved}
    move = rename if callable(rename) else _by_prefix(prefixes_of(rename), saved, where)
    found: dict[str, dict[int | None, Leaf]] = {}
    for leaf in saved:
        if (target := move(leaf.path)) is None:
            continue
        path, index = _target(target, leaf.path)
        layers = found.setdefault(path, {})
        # A whole leaf clashes with anything else at its path, and a layer with a whole leaf or its twin.
        other = next(iter(layers.values()), None) if index is None else layers.get(index, layers.get(None))
        if other is None:
            layers[index] = leaf
        elif index not in layers or identity(other) != identity(leaf):
            raise MismatchError(
                f"{where}: `rename` sends both {shown(other.path)} and {shown(leaf.path)} to {shown(path)}. "
                "Give them different paths, or drop one by renaming it to None."
            )
    return {
        path: Entry(path, (layers[None],)) if None in layers else _stack(path, layers, arrays, where)
        for path, layers in found.items()
    }


def identity(leaf: Leaf) -> object:
    """Something that only the paths of one stored leaf have in common."""
    if isinstance(leaf.node, ArrayRef):
        return leaf.node.array
    tie = leaf.wrapper.info.get("tie") if leaf.wrapper else None
    return leaf.path if tie is None else (tie, leaf.process)


def selected(
    entries: dict[str, Entry], select: Selection | None, where: str, wanted: Collection[str] = ()
) -> dict[str, Entry]:
    """The entries that `select` covers. An exclusion may also name a path that is only `wanted`."""
    if select is None:
        return entries
    check_globs(select.included, entries, "select", "saved leaf", where)
    check_globs([glob for glob in select.excluded if glob.text], [*entries, *wanted], "select", "leaf", where)
    kept = {path: entry for path, entry in entries.items() if select.covers(path)}
    if not kept:
        raise MismatchError(f"{where}: `select` leaves nothing to load.")
    return kept


def check_globs(globs: Iterable[Glob], paths: Collection[str], argument: str, what: str, where: str) -> None:
    for glob in globs:
        if not any(map(glob.covers, paths)):
            raise names_nothing(where, argument, glob.text, what, paths)


def check_prefixes(
    prefixes: Iterable[str], paths: Collection[str], argument: str, what: str, where: str
) -> None:
    unused = dict.fromkeys(prefixes)
    for path in paths:
        while unused and (prefix := enclosing(path, unused)) is not None:
            del unused[prefix]
    if unused:
        raise names_nothing(where, argument, next(iter(unused)), what, paths)


def _by_prefix(
    prefixes: dict[str, str | None], saved: Sequence[Leaf], where: str
) -> Callable[[str], str | None]:
    check_prefixes(prefixes, [leaf.path for leaf in saved], "rename", "saved leaf", where)

    def move(path: str) -> str | None:
        if (old := enclosing(path, prefixes)) is None:
            return path
        new = prefixes[old]
        return None if new is None else joined(new, below(path, old))

    return move


def _target(target: Any, path: str) -> tuple[str, int | None]:
    if isinstance(target, str):
        return target, None
    if isinstance(target, tuple) and len(target) == 2:
        new, index = target
        if isinstance(new, str) and hasattr(index, "__index__"):
            return new, operator.index(index)
    raise TypeError(
        f"`rename` returned {target!r} for {shown(path)}. It must return a path, None or (path, index)."
    )


def _stack(path: str, layers: dict[Any, Leaf], arrays: Sequence[ArrayInfo], where: str) -> Entry:
    start = f"{where}: `rename` cannot stack {shown(path)}:"
    for index in range(len(layers)):
        if index not in layers:
            raise MismatchError(
                f"{start} it has {len(layers)} layers, numbered {min(layers)} to {max(layers)}, and none is "
                f"{index}. Number them from 0 with no gaps."
            )
    leaves = tuple(layers[index] for index in range(len(layers)))
    texts = [
        info_text(arrays[leaf.node.array]) if isinstance(leaf.node, ArrayRef) else value_text(leaf.node.value)
        for leaf in leaves
    ]
    for leaf, text in zip(leaves, texts):
        if text != texts[0] or (isinstance(leaf.node, Value) and leaf.node != leaves[0].node):
            raise MismatchError(
                f"{start} {shown(leaves[0].path)} is {texts[0]} and {shown(leaf.path)} is {text}. "
                "Layers must be arrays of one shape and dtype, or equal values."
            )
    return Entry(path, leaves, isinstance(leaves[0].node, ArrayRef))
