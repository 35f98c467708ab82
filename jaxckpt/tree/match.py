"""Deciding, before any read, which saved arrays a load needs and how they become the caller's tree."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import NOT_A_VALUE, ArrayRef, Branch, Node, Placeholder, Value, recorded
from jaxckpt.format.paths import Leaf, below, enclosing, leaves, nodes_by_path
from jaxckpt.reporting.text import counted
from jaxckpt.tree import fit, static, unsaved
from jaxckpt.tree.containers import Unsupported, is_abstract, is_array, split_pytree
from jaxckpt.tree.describe import unsupported_leaf
from jaxckpt.tree.fit import LeafMismatch
from jaxckpt.tree.messages import Difference, info_text, like_advice, listed, mismatch, shown
from jaxckpt.tree.origins import Origin, Wanted
from jaxckpt.tree.patterns import (
    Selection,
    Transform,
    check_prefixes,
    resizable_of,
    selection,
    transforms_of,
)
from jaxckpt.tree.surgery import (
    Rename,
    SavedLeaf,
    identity,
    inserted,
    moved_node,
    prefixes_of,
    rearranged,
    renamed,
    selected,
    unboxed,
)
from jaxckpt.tree.template import (
    Occurrence,
    SavedPaths,
    TemplateLeaf,
    Ties,
    build,
    flatten,
    from_saved,
    named,
)

Equal = Callable[[Origin, Origin, str], bool]  # reads two arrays of a leaf, and compares them


class Match(NamedTuple):
    wanted: Sequence[Wanted]
    # From one finished leaf for each of `wanted`, to the tree. Of `like` it holds only what the result keeps.
    build: Callable[[Sequence[Any]], Any]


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
    dtype: np.dtype[Any] | None = None,
    plain: bool = False,
    process: tuple[int, int] = (0, 1),
    absent: Iterable[str] = (),  # paths that `select` may exclude, though nothing is saved there
    equal: Equal | None = None,  # for a format that does not record ties
    init: Callable[[], Any] | None = None,  # gives values to the abstract leaves that are not loaded
    resuming: bool = False,
) -> Match:
    """Match the description `root` with `like`, or with itself if `like` is None. Raises MismatchError."""
    if like is None and (cast or resize):
        raise ValueError(f"`{'cast' if cast else 'resize'}` makes leaves fit `like`, so it needs a `like`.")
    chosen = None if select is None else selection(select, "select")
    stored = leaves(root)
    offered = renamed(stored, arrays, rename, where)
    index = SavedPaths(root, offered, process, resuming)
    flat = flatten(... if like is None else like, "`like`", process[0], index)
    occurrences = flat.occurrences if like is None else named(flat.occurrences, stored)
    paths = [at.path for at in occurrences]
    offered = unboxed(offered, occurrences)
    search = static.Search()
    changed = [] if like is None else unsaved.changed(root, offered, rename, flat, search)
    left_out = unsaved.left_out_of(root) if chosen and chosen.excluded.texts else ()
    to_load = selected(offered, chosen, where, [*paths, *absent, *left_out, *[d.path for d in changed]])
    matcher = _Matcher(
        where,
        arrays,
        index,
        _targets(to, index, stored, [*offered, *paths], where),
        transforms_of(
            transform,
            [path for path, saved in to_load.items() if transform and saved.origin is not None],
            where,
        ),
        resizable_of(resize, paths, where),
        cast,
        dtype,
        equal,
        search,
        init and unsaved.Initial(init, index),
        [difference for difference in changed if chosen is None or chosen.covers(difference.path)],
    )
    to_load, other_counts = matcher.own(to_load, flat.per_process)

    tied: dict[TemplateLeaf, list[Occurrence]] = {}
    subtrees: dict[str, Occurrence] = {}  # the leaves that take all that is saved below them
    for at in occurrences:
        if other_counts and enclosing(at.path, other_counts) is not None:
            continue
        if at.leaf.value is ... or at.leaf.subtree is not None:
            subtrees[at.path] = at
        elif chosen is None or chosen.covers(at.path):
            tied.setdefault(at.leaf, []).append(at)
    for leaf, same in tied.items():
        matcher.fill(leaf, same, to_load)
    rest = [saved for path, saved in to_load.items() if path not in matcher.claimed]
    if subtrees:
        rest = matcher.fill_subtrees(subtrees, rest, stored, prefixes_of(rename), chosen, plain)
    differences, allowed = matcher.differences(rest, partial, rename is not None)
    if differences := differences or matcher.initialize(occurrences):
        agreed = matcher.claimed.keys() - {difference.path for difference in differences}
        given = chosen.texts if chosen else []
        advice = like_advice(like, flat, differences, bool(matcher.claimed))
        raise mismatch(where, differences, agreed, given, advice)
    if allowed:
        lines = listed(allowed)
        logging.getLogger("jaxckpt").warning(
            "%s is loaded in part. Left out:" + "\n%s" * len(lines), where, *lines
        )
    # Reference cycles keep the matcher alive, and it must not keep `like`'s arrays in device memory.
    wanted, matcher.wanted, matcher.unfilled = matcher.wanted, [], []
    return Match(wanted, functools.partial(build, flat.root))


@dataclasses.dataclass
class _Matcher:
    where: str
    arrays: Sequence[ArrayInfo]
    index: SavedPaths
    targets: dict[str, Any]  # `to`, by path prefix
    functions: Callable[[str], list[Callable[[Any], Any]]]  # those of `transform` for a path
    resizable: Selection | None
    cast: bool
    dtype: np.dtype[Any] | None
    equal: Equal | None
    search: static.Search
    initial: unsaved.Initial | None
    never_saved: list[Difference]  # what the result would take from `like`, with other values
    wanted: list[Wanted] = dataclasses.field(default_factory=list)
    claimed: dict[str, SavedLeaf] = dataclasses.field(default_factory=dict)
    mismatches: list[Difference] = dataclasses.field(default_factory=list)
    unfilled: list[Occurrence] = dataclasses.field(default_factory=list)

    def own(
        self, to_load: dict[str, SavedLeaf], per_process: Sequence[str]
    ) -> tuple[dict[str, SavedLeaf], dict[str, int]]:
        """Drop other processes' leaves under each PerProcess of `like`.

        The second result has each PerProcess that a different number of processes saved, with that number.
        """
        if not per_process:
            return to_load, {}
        process = self.index.process
        marked, kept, other_counts = dict.fromkeys(per_process), {}, {}
        for path, saved in to_load.items():
            owner, prefix = saved.leaves[0].process, enclosing(path, marked)
            if owner is not None and prefix is not None and owner[1] != process[1]:
                other_counts[prefix] = owner[1]
            elif owner is None or prefix is None or owner[0] == process[0]:
                kept[path] = saved
        fix = (
            "Give the PerProcess in `like` a `reshard` function, from the list of the saved values to this "
            "process's. Or put `...` in its place, to get that list."
        )
        for path, count in other_counts.items():
            text = f"saved by {counted(count, 'process', 'processes')}, wanted by {process[1]}"
            self.mismatches.append(Difference(path, text, fix))
        return kept, other_counts

    def fill(
        self, leaf: TemplateLeaf, occurrences: Sequence[Occurrence], to_load: dict[str, SavedLeaf]
    ) -> None:
        """Find the source of one leaf of `like`. A tied one has several occurrences, and any will do."""
        like, at = leaf.value, occurrences[0]
        array = is_array(like)
        function = not array and static.placeholder(like) is not None
        if not array and not function and recorded(like) is NOT_A_VALUE:
            refusal = unsupported_leaf(like)
            if type(like).__module__.startswith("jax"):
                remedy = "Put an array there, and say where it goes with `to`."
                refusal = Unsupported(f"is a {type(like).__name__}", remedy)
            raise refusal.at([at.path] if at.path else [], "`like`")
        found = [to_load[at.path] for at in occurrences if at.path in to_load]
        if not found:
            if not function or self.search.weights(like):
                self.unfilled.append(at)
            return
        saved = found[0]
        if found[1:]:  # a `transform` of any of its paths applies
            saved = next((other for other in found if self.functions(other.path)), saved)
        for other in found:
            self.claimed[other.path] = other
        try:
            for other in found:
                if other is not saved and (conflict := self.conflict(saved, other)):
                    text = f"{conflict} apart from {shown(saved.path)}, but tied to it in `like`"
                    self.mismatches.append(Difference(other.path, text))
            node = saved.leaves[0].node
            if isinstance(node, ArrayRef):
                leaf.wanted = self.want(saved, like, occurrences)
                leaf.value, leaf.finish = None, None if array else functools.partial(fit.as_number, like)
            elif array:
                value, info = fit.number_as_array(node.value, like, self.cast)
                leaf.value, leaf.wanted = None, len(self.wanted)
                self.wanted.append(Wanted(at.path, value, info, like, self.target(occurrences)))
            else:
                leaf.value = fit.fit_value(node.value, like)
                if function and self.search.weights(like):
                    text = "saved by name only, without its weights"
                    fix = "To keep the weights of `like`, pass partial=True."
                    self.never_saved.append(Difference(at.path, text, fix))
        except LeafMismatch as error:
            self.mismatches.append(Difference(saved.path, *error.args))

    def conflict(self, saved: SavedLeaf, other: SavedLeaf) -> str | None:
        """Why `other` would give another value than `saved`, if it would."""
        first, second = saved.origin, other.origin
        if not _same_source(saved, other) and not (
            self.equal and first is not None and second is not None and self.equal(first, second, other.path)
        ):
            return "saved"
        return None if self.functions(other.path) in ([], self.functions(saved.path)) else "transformed"

    def want(self, saved: SavedLeaf, like: Any, occurrences: Sequence[Occurrence | SavedLeaf]) -> int:
        """Ask for the arrays of `saved`, for the leaf `like` or for none. Raises LeafMismatch."""
        path, origin, stored = saved.path, saved.origin, saved.info(self.arrays)
        assert origin is not None
        functions = self.functions(path)
        if stored.dtype.type is np.void and not functions:
            stored = fit.typed_by(stored, like)
        dtype = None if type(like) in fit.NUMBERS else self.dtype
        info = stored if functions else fit.with_floats(stored, dtype)
        resize = self.resizable is not None and any(self.resizable.covers(at.path) for at in occurrences)
        to, array = self.target(occurrences), is_array(like)
        if resize and self.initial and is_abstract(like) and (functions or like.shape != stored.leaf_shape):
            assert isinstance(occurrences[0], Occurrence)
            like = self.initial.value(occurrences[0])
        if array and dtype is not None:
            fit.check_floats(like, dtype, None if functions else stored.dtype)
        if array and functions:
            info = fit.after_transform(stored, like)
        elif array:
            info = fit.fit_array(info, like, self.cast, resize, "saved" if info is stored else "cast to")
        elif type(like) in fit.NUMBERS:
            to = "numpy"
            if not functions:
                fit.fit_number(stored, like)
        elif like is not None:
            raise LeafMismatch(f"saved {info_text(stored)}, wanted {fit.like_text(like)}")
        axes = occurrences[0].logical_axes if isinstance(occurrences[0], Occurrence) else None
        convert = None
        if functions:  # the saved axis names may no longer apply
            convert = fit.converter(
                functions, stored, path, self.where, like=like, cast=self.cast, resize=resize, dtype=dtype
            )
        elif axes is None and (saved_axes := saved.leaves[0].logical_axes) is not None:
            axes = saved.derived.map_axes(saved_axes) if saved.derived else saved_axes
        resized = convert is None and info.shape != stored.shape
        self.wanted.append(
            Wanted(path, origin, info, like if array else None, to, axes, resized, convert, dtype)
        )
        return len(self.wanted) - 1

    def target(self, occurrences: Sequence[Occurrence | SavedLeaf]) -> Any:
        if self.targets:
            for at in occurrences:
                if (prefix := enclosing(at.path, self.targets)) is not None:
                    return self.targets[prefix]
        return None

    def fill_subtrees(
        self,
        subtrees: Mapping[str, Occurrence],
        to_load: Sequence[SavedLeaf],
        stored: Sequence[Leaf],
        prefixes: Mapping[str, str | None],
        select: Selection | None,
        plain: bool,
    ) -> list[SavedLeaf]:
        """Give each `...` what is saved below it. Returns the leaves that are not below any `...`."""
        groups: dict[str | None, list[SavedLeaf]] = {path: [] for path in (None, *subtrees)}
        whole = list(subtrees) == [""]
        for saved in to_load:
            groups["" if whole else enclosing(saved.path, subtrees)].append(saved)
        rest = groups.pop(None)
        taken = [saved for group in groups.values() for saved in group]
        self.claimed.update({saved.path: saved for saved in taken})

        numbers: dict[Any, int] = {}
        numbered: list[list[SavedLeaf]] = []  # for each array of the result, the leaves that share it

        def number(saved: SavedLeaf) -> int:
            key = saved.origin, *map(id, self.functions(saved.path))
            if (i := numbers.setdefault(key, len(numbered))) == len(numbered):
                numbered.append([])
            numbered[i].append(saved)
            return i

        @functools.cache
        def want(array: int) -> int:
            try:
                return self.want(numbered[array][0], None, numbered[array])
            except LeafMismatch as error:
                self.mismatches.append(Difference(numbered[array][0].path, *error.args))
                return 0

        tree = rearranged(self.index.root, stored, taken, number, prefixes, select, self.where)
        nodes = {"": tree} if whole else nodes_by_path(tree)
        ties: Ties = {}
        for path, at in subtrees.items():
            leaf, outside = at.leaf, select is not None and not select.covers(path)
            group, node, is_object = groups[path], nodes.get(path), leaf.value is not ...
            if group and (node is None or (not whole and len(leaves(node)) != len(group))):
                # The path ends within a key, as in a flat dict.
                node = inserted(
                    None, [(below(e.path, path), moved_node(e, number)) for e in group], self.where
                )
            if node is None and not outside and (empty := self.index.nodes.get(path)) and not leaves(empty):
                node = empty
            if node is None:
                leaf.subtree = None
                if not outside:
                    self.unfilled.append(at)
            elif is_object and not (isinstance(node, Branch) and node.kind == "registered"):
                text = f"a {type(leaf.value).__name__} is loaded whole or not at all"
                self.mismatches.append(Difference(path, text))
            else:
                leaf.subtree = from_saved(node, want, plain and not is_object, self.index.process, ties)
                leaf.value = None
        return rest

    def differences(
        self, rest: Sequence[SavedLeaf], partial: bool, is_renamed: bool
    ) -> tuple[list[Difference], list[Difference]]:
        """The differences that fail the load, and those that `partial` allows."""
        if rest:
            whole = [saved for saved in self.claimed.values() if not saved.derived or saved.derived.lossless]
            used = {identity(leaf) for saved in whole for leaf in saved.leaves}
            used |= {saved.origin for saved in self.claimed.values()}
            rest = [saved for saved in rest if not _is_redundant(saved, used)]
        differences, allowed = list(self.mismatches), list[Difference]()
        lenient = partial and bool(self.claimed)
        (allowed if lenient else differences).extend(self.never_saved)
        for at in self.unfilled:
            node = None if is_renamed else self.index.nodes.get(at.path)
            as_none = isinstance(node, Value) and node.value is None
            text = "wanted, but saved as None" if as_none else "wanted, but not saved"
            if lenient and ((is_abstract(at.leaf.value) and not self.initial) or at.leaf.value is ...):
                fix = "`partial` keeps `like`'s own value for a leaf that is not saved: put a real one there."
                differences.append(Difference(at.path, f"{text}, and abstract in `like`", fix, "like"))
            else:
                fix = static.remedy(at.leaf.value) if static.placeholder(at.leaf.value) else ""
                (allowed if lenient else differences).append(Difference(at.path, text, fix, "like"))
        for saved in rest:
            fix = "What was saved in a PerProcess needs one in `like` too." if saved.leaves[0].process else ""
            (allowed if lenient else differences).append(
                Difference(saved.path, "saved, but not in `like`", fix, "checkpoint")
            )
        return differences, allowed

    def initialize(self, occurrences: Sequence[Occurrence]) -> list[Difference]:
        """Take the leaves of `like` that are still abstract from `init`. Returns what does not fit."""
        if self.initial is None:
            return []
        differences = []
        for at in occurrences:
            if is_abstract(at.leaf.value):
                try:
                    at.leaf.value = self.initial.value(at)
                except LeafMismatch as error:
                    differences.append(Difference(at.path, *error.args))
        self.initial.release()
        return differences


def _same_source(a: SavedLeaf, b: SavedLeaf) -> bool:
    first, second = a.leaves[0].node, b.leaves[0].node
    if isinstance(first, Value) and isinstance(second, Value):
        return repr(first) == repr(second)
    return a.origin == b.origin


def _is_redundant(saved: SavedLeaf, used: set[object]) -> bool:
    """Whether nothing is lost by not loading `saved`: it is only a name, or was loaded by another path."""
    node = saved.leaves[0].node
    if isinstance(node, Value) and isinstance(node.value, Placeholder):
        return True
    if saved.derived and (saved.origin in used or not saved.derived.lossless):
        return saved.origin in used
    return all(identity(leaf) in used for leaf in saved.leaves)


def _targets(
    to: Any, index: SavedPaths, stored: Sequence[Leaf], paths: Sequence[str], where: str
) -> dict[str, Any]:
    """`to`, by path prefix. A module is callable too, but it is a tree."""
    if callable(to) and split_pytree(to) is None:
        return {"": to}
    flat = flatten(to, "`to`", index.process[0], index)
    if isinstance(flat.root, TemplateLeaf):
        return {} if flat.root.value is None else {"": flat.root.value}
    targets = {at.path: at.leaf.value for at in named(flat.occurrences, stored)}
    check_prefixes(targets, paths, "to", "leaf", where)
    return targets
