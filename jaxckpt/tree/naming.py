"""Giving the leaves of `like` and `to` the names that the saved leaves go by."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from jaxckpt.format.paths import Leaf, below, distinct, joined, key_text
from jaxckpt.tree.entries import Entry
from jaxckpt.tree.moulds import Place


def named(places: list[Place], saved: Sequence[Leaf]) -> list[Place]:
    """Where paths read the same on either side, a place gets the name of the leaf with exactly its keys."""
    counts = collections.Counter(place.path for place in places)
    unclear = {"/".join(leaf.keys) for leaf in saved if "#" in leaf.path and leaf.path != "/".join(leaf.keys)}
    if len(counts) < len(places):
        unclear.update(path for path, count in counts.items() if count > 1)
    if not unclear:
        return places
    names = collections.defaultdict(list)
    for leaf in reversed(saved):
        if "/".join(leaf.keys) in unclear:
            names[_exactly(leaf.exact)].append(leaf.path)
    taken = [name for found in names.values() for name in found]
    result, strays = list(places), []
    for i, place in enumerate(places):
        if place.path in unclear:
            if found := names[_exactly(place.exact)]:
                result[i] = place._replace(path=found.pop())
            else:
                strays.append(i)
    taken += [path for path in counts if path not in unclear]
    for i, name in zip(strays, distinct([places[i].path for i in strays], taken)):
        result[i] = places[i]._replace(path=name)
    return result


def unboxed(entries: dict[str, Entry], places: Sequence[Place]) -> dict[str, Entry]:
    """Other formats give a box or variable a level of its own, `value`. Drop it where `like` has one."""
    moves = {}
    for place in places:
        if place.box is not None and place.path not in entries:
            longer = joined(place.box, "value", below(place.path, place.box))
            if longer in entries:
                moves[longer] = place.path
    if not moves:
        return entries
    for place in places:
        moves.pop(place.path, None)
    moved = (entry._replace(path=moves[path]) if path in moves else entry for path, entry in entries.items())
    return {entry.path: entry for entry in moved}


def _exactly(key: Any) -> Any:
    return tuple(map(_exactly, key)) if type(key) is tuple else (type(key), key_text(key))
