"""Deciding, before any read, which saved arrays a load needs and how they become the caller's tree."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import Leaf, below, enclosing, leaves, nodes_by_path
from jaxckpt.format.values import NOT_A_VALUE, Placeholder, recorded
from jaxckpt.tree import fitting, intent
from jaxckpt.tree.arguments import Transform, resizable_of, targets_of, transforms_of
from jaxckpt.tree.containers import is_abstract, is_array, placeholder
from jaxckpt.tree.describe import cannot_hold, unsupported
from jaxckpt.tree.differences import (
    MISSING,
    SAVED_NONE,
    SURPLUS,
    Difference,
    info_text,
    listed,
    mismatch,
    shown,
)
from jaxckpt.tree.entries import Entry, Rename, identity, info_of, prefixes_of, renamed, selected
from jaxckpt.tree.fitting import Misfit
from jaxckpt.tree.moulds import Place, Slot, filled, form_of
from jaxckpt.tree.naming import named, unboxed
from jaxckpt.tree.patterns import Glob, Selection, selection
from jaxckpt.tree.rearranging import alone, arranged, grafted
from jaxckpt.tree.restore import Ties, as_saved
from jaxckpt.tree.wanted import Match, Wanted


def match(
    root: Node,
    arrays: Sequence[ArrayInfo],
    like: Any,
    *,
    where: str,
    to: Any = None,
    select: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    partial: bool = False,
    cast: bool = False,
    resize: str | Iterable[str] | None = None,
    plain: bool = False,
    process: tuple[int, int] = (0, 1),
    weak_from_like: bool = False,  # for a format that does not record weak types
) -> Match:
    """Match the description `root` with `like`, or with itself if `like` is None. Raises MismatchError."""
    if like is None and (cast or resize):
        raise ValueError(f"`{'cast' if cast else 'resize'}` makes leaves fit `like`, so it needs a `like`.")
    chosen = None if select is None else selection(select, "select")
    saved = leaves(root)
    saved_nodes = functools.cache(lambda: nodes_by_path(root))

    def is_registered(path: str, name: str) -> bool:
        return _registered_name(saved_nodes().get(path)) == name

    form = form_of(... if like is None else like, "`like`", process[0], is_registered)
    places = form.places if like is None else named(form.places, saved)
    paths = [place.path for place in places]
    offered = unboxed(renamed(saved, arrays, rename, where), places)
    entries = selected(offered, chosen, where, paths)
    job = _Matching(
        where,
        arrays,
        targets_of(to, saved, [*offered, *paths], process[0], where),
        transforms_of(transform, entries, where),
        resizable_of(resize, paths, where),
        cast,
    )
    entries, other_counts = job.own(entries, form.per_process, process)

    slots: dict[Slot, list[Place]] = {}
    for place in places:
        outside = chosen is not None and not chosen.covers(place.path)
        if other_counts and enclosing(place.path, other_counts) is not None:
            continue
        if _takes_subtree(place.slot):
            job.subtrees[place.path] = place.slot, outside
        elif not outside:
            slots.setdefault(place.slot, []).append(place)
    for slot, its_places in slots.items():
        job.fill(slot, its_places, entries)
    rest = [entry for path, entry in entries.items() if path not in job.claimed]
    if job.subtrees:
        rest = job.fill_subtrees(rest, root, saved, prefixes_of(rename), chosen, plain, process)
    if differences := job.differences(rest, partial, saved_nodes if rename is None else dict):
        agreed = job.claimed.keys() - {difference.path for difference in differences}
        given = [pattern.text for pattern in (*chosen.included, *chosen.excluded)] if chosen else []
        advice = [] if job.claimed else intent.other_argument(like, form.root)
        surplus = [difference.path for difference in differences if difference.text == SURPLUS]
        advice += intent.left_blank(form.root, surplus) + intent.left_traced(form.root, surplus)
        raise mismatch(where, differences, agreed, given, advice)
    # The job lingers in reference cycles, which must not keep `like`'s arrays in device memory.
    wanted, job.wanted, job.unfilled, job.subtrees = job.wanted, [], [], {}
    if weak_from_like:
        wanted = [_weakened(leaf) if getattr(leaf.like, "weak_type", False) else leaf for leaf in wanted]
    return Match(wanted, functools.partial(filled, form.root))


@dataclasses.dataclass
class _Matching:
    where: str
    arrays: Sequence[ArrayInfo]
    targets: dict[str, Any]  # `to`, by path prefix
    transforms: list[tuple[Glob, Callable[[Any], Any]]]
    resizable: Selection | None
    cast: bool
    wanted: list[Wanted] = dataclasses.field(default_factory=list)
    claimed: dict[str, Entry] = dataclasses.field(default_factory=dict)
    # The slots that take all that is saved below them, and whether `select` leaves each out.
    subtrees: dict[str, tuple[Slot, bool]] = dataclasses.field(default_factory=dict)
    misfits: list[Difference] = dataclasses.field(default_factory=list)
    unfilled: list[Place] = dataclasses.field(default_factory=list)

    def own(
        self, entries: dict[str, Entry], per_process: Sequence[str], process: tuple[int, int]
    ) -> tuple[dict[str, Entry], dict[str, int]]:
        """Drop other processes' leaves under each PerProcess of `like`, and note those of another count."""
        if not per_process:
            return entries, {}
        marked, kept, other_counts = dict.fromkeys(per_process), {}, {}
        for path, entry in entries.items():
            owner, prefix = entry.leaves[0].process, enclosing(path, marked)
            if owner is not None and prefix is not None and owner[1] != process[1]:
                other_counts[prefix] = owner[1]
            elif owner is None or prefix is None or owner[0] == process[0]:
                kept[path] = entry
        fix = "To get the list of every process's value, put `...` in `like` in place of the PerProcess."
        for path, count in other_counts.items():
            text = f"saved by {count} process{'es' * (count != 1)}, wanted by {process[1]}"
            self.misfits.append(Difference(path, text, fix))
        return kept, other_counts

    def fill(self, slot: Slot, places: Sequence[Place], entries: dict[str, Entry]) -> None:
        """Find the source of one leaf of `like`. A tied one has several places, and any will do."""
        like, place = slot.value, places[0]
        array = is_array(like)
        function = not array and placeholder(like) is not None
        if not array and not function and recorded(like) is NOT_A_VALUE:
            fault = cannot_hold(like)
            if type(like).__module__.startswith("jax"):
                fault = f"is a {type(like).__name__}. Put an array there, and say where it goes with `to`."
            raise unsupported([place.path] if place.path else [], fault, "`like`")
        found = [entries[place.path] for place in places if place.path in entries]
        if not found:
            if not function:
                self.unfilled.append(place)
            return
        entry = found[0]
        if found[1:]:  # a `transform` of any of its paths applies
            entry = next((other for other in found if self.functions(other.path)), entry)
        for other in found:
            self.claimed[other.path] = other
        try:
            for other in found:
                if other is not entry and (apart := self.apart(entry, other)):
                    text = f"{apart} apart from {shown(entry.path)}, but tied to it in `like`"
                    self.misfits.append(Difference(other.path, text))
            node = entry.leaves[0].node
            if isinstance(node, ArrayRef):
                slot.wanted = self.want(entry, like, places)
                slot.finish = None if array else functools.partial(fitting.as_number, like)
            elif array:
                value, info = fitting.number_as_array(node.value, like, self.cast)
                slot.wanted = len(self.wanted)
                self.wanted.append(Wanted(place.path, (value,), False, info, like, self.target(places)))
            else:
                slot.value = fitting.fit_value(node.value, like)
        except Misfit as misfit:
            self.misfits.append(Difference(entry.path, *misfit.args))

    def apart(self, entry: Entry, other: Entry) -> str | None:
        """Why `other` would give another value than `entry`, if it would."""
        if not _same_source(entry, other):
            return "saved"
        return None if self.functions(other.path) in ([], self.functions(entry.path)) else "transformed"

    def want(self, entry: Entry, like: Any, places: Sequence[Place | Entry]) -> int:
        """Ask for the arrays of `entry`, for the leaf `like` or for none. Raises Misfit."""
        path, sources = entry.path, entry.sources
        saved = info = info_of(sources, entry.stacked, self.arrays)
        functions = self.functions(path)
        resize = self.resizable is not None and any(self.resizable.covers(place.path) for place in places)
        to, array = self.target(places), is_array(like)
        if array and functions:
            info = fitting.awaited(saved, like)
        elif array:
            info = fitting.fit_array(saved, like, self.cast, resize)
        elif type(like) in fitting.NUMBERS:
            to = "numpy"
            if not functions:
                fitting.fit_number(saved, like)
        elif like is not None:
            raise Misfit(f"saved {info_text(saved)}, wanted {fitting.like_text(like)}")
        axes = places[0].logical_axes if isinstance(places[0], Place) else None
        convert = None
        if functions:  # the saved axis names may no longer apply
            convert = fitting.converter(functions, saved, like, self.cast, resize, path, self.where)
        elif axes is None and (saved_axes := entry.leaves[0].logical_axes) is not None:
            axes = (None, *saved_axes) if entry.stacked else saved_axes
        resized = convert is None and info.shape != saved.shape
        self.wanted.append(
            Wanted(path, sources, entry.stacked, info, like if array else None, to, axes, resized, convert)
        )
        return len(self.wanted) - 1

    def functions(self, path: str) -> list[Callable[[Any], Any]]:
        return [function for pattern, function in self.transforms if pattern.covers(path)]

    def target(self, places: Sequence[Place | Entry]) -> Any:
        if self.targets:
            for place in places:
                if (prefix := enclosing(place.path, self.targets)) is not None:
                    return self.targets[prefix]
        return None

    def fill_subtrees(
        self,
        entries: Sequence[Entry],
        root: Node,
        saved: Sequence[Leaf],
        prefixes: Mapping[str, str | None],
        select: Selection | None,
        plain: bool,
        process: tuple[int, int],
    ) -> list[Entry]:
        """Give each `...` what is saved below it. Returns the entries that are below none."""
        groups: dict[str | None, list[Entry]] = {path: [] for path in (None, *self.subtrees)}
        whole = list(self.subtrees) == [""]
        for entry in entries:
            groups["" if whole else enclosing(entry.path, self.subtrees)].append(entry)
        rest = groups.pop(None)
        taken = [entry for group in groups.values() for entry in group]
        self.claimed.update({entry.path: entry for entry in taken})

        numbers: dict[Any, int] = {}
        numbered: list[list[Entry]] = []  # for each array of the result, the entries that share it

        def number(entry: Entry) -> int:
            key: Any = entry.sources, entry.stacked
            if self.transforms:
                key = key, *map(id, self.functions(entry.path))
            if (i := numbers.setdefault(key, len(numbered))) == len(numbered):
                numbered.append([])
            numbered[i].append(entry)
            return i

        @functools.cache
        def want(array: int) -> int:
            return self.want(numbered[array][0], None, numbered[array])

        tree = arranged(root, saved, taken, number, prefixes, select, self.where)
        nodes = {"": tree} if whole else nodes_by_path(tree)
        saved_nodes = functools.cache(lambda: nodes_by_path(root))
        ties: Ties = {}
        for path, (slot, outside) in self.subtrees.items():
            group, node, is_object = groups[path], nodes.get(path), slot.value is not ...
            if group and (node is None or (not whole and len(leaves(node)) != len(group))):
                # The path ends within a key, as in a flat dict.
                node = grafted(None, [(below(e.path, path), alone(e, number)) for e in group], self.where)
            if node is None and not outside and (empty := saved_nodes().get(path)) and not leaves(empty):
                node = empty
            if node is None:
                slot.subtree = None
                if not outside:
                    self.unfilled.append(Place(path, (), slot, None, None))
            elif is_object and _registered_name(node) is None:
                text = f"a {type(slot.value).__name__} is loaded whole or not at all"
                self.misfits.append(Difference(path, text))
            else:
                slot.subtree = as_saved(node, want, plain and not is_object, process, ties)
        return rest

    def differences(
        self, rest: Sequence[Entry], partial: bool, saved_nodes: Callable[[], Mapping[str, Node]]
    ) -> list[Difference]:
        """All that stop the load. If there are none, those that `partial` allows are logged."""
        if rest:
            used = {identity(leaf) for entry in self.claimed.values() for leaf in entry.leaves}
            rest = [entry for entry in rest if not _is_spare(entry, used)]
        differences, allowed = list(self.misfits), list[Difference]()
        lenient = partial and bool(self.claimed)
        for place in self.unfilled:
            node = saved_nodes().get(place.path)
            text = SAVED_NONE if isinstance(node, Value) and node.value is None else MISSING
            if lenient and (is_abstract(place.slot.value) or place.slot.value is ...):
                fix = "`partial` keeps `like`'s own value for a leaf that is not saved: put a real one there."
                differences.append(Difference(place.path, f"{text}, and abstract in `like`", fix))
            else:
                (allowed if lenient else differences).append(Difference(place.path, text))
        for entry in rest:
            fix = "What was saved in a PerProcess needs one in `like` too." if entry.leaves[0].process else ""
            (allowed if lenient else differences).append(Difference(entry.path, SURPLUS, fix))
        if allowed and not differences:
            lines = "\n".join(listed(allowed))
            logging.getLogger("jaxckpt").warning("%s is loaded in part. Left out:\n%s", self.where, lines)
        return differences


def _weakened(leaf: Wanted) -> Wanted:
    return leaf._replace(info=leaf.info._replace(weak=True))


def _takes_subtree(slot: Slot) -> bool:
    return slot.value is ... or slot.subtree is not None


def _same_source(a: Entry, b: Entry) -> bool:
    first, second = a.leaves[0].node, b.leaves[0].node
    if isinstance(first, Value) and isinstance(second, Value):
        return repr(first) == repr(second)
    return (a.sources, a.stacked) == (b.sources, b.stacked)


def _is_spare(entry: Entry, used: set[object]) -> bool:
    """Whether nothing is lost by not loading `entry`: it is only a name, or was loaded by another path."""
    node = entry.leaves[0].node
    if isinstance(node, Value) and isinstance(node.value, Placeholder):
        return True
    return all(identity(leaf) in used for leaf in entry.leaves)


def _registered_name(node: Node | None) -> str | None:
    return node.info["name"] if isinstance(node, Branch) and node.kind == "registered" else None
