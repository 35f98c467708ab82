"""`jaxckpt diff`: the leaves that only one checkpoint has, and how far apart the others are."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgpack
import numpy as np

from jaxckpt.cli.report import Exit, Report
from jaxckpt.converting.contents import Contents, contents_of
from jaxckpt.converting.orbax_items import grain_files
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import is_numeric
from jaxckpt.format.json_values import json_value
from jaxckpt.format.node_codec import encode_node
from jaxckpt.format.nodes import ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import Leaf
from jaxckpt.inspecting import listing
from jaxckpt.inspecting.api import leaf_info
from jaxckpt.loading.read import Values, batch_bytes, values
from jaxckpt.options import Options
from jaxckpt.plan.boxes import slabs, volume, whole
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import Table, counted
from jaxckpt.runtime import memory
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import read_current
from jaxckpt.sources.names import GRAIN_STATE
from jaxckpt.sources.untrusted import Malformed, json_node, parse_json
from jaxckpt.tree.surgery import SavedLeaf, unboxed
from jaxckpt.tree.template import Occurrence

_AT_ONCE = 2**15  # elements; their widened copies stay in the CPU's cache


@dataclass
class _Difference:
    """How two arrays of one shape differ."""

    size: int
    changed: int = 0
    largest: float | None = None  # None for text and times


def run(arguments: argparse.Namespace, options: Options) -> Report:
    each = dataclasses.replace(options, memory_limit=max(memory.memory_limit(options) // 2, 1))

    def against(first: Source) -> Report:
        return read_current(arguments.second, each, lambda second: _diff(first, second, each))

    return read_current(arguments.first, each, against)


def _diff(first: Source, second: Source, options: Options) -> Report:
    sides = _aligned(first, second)
    ours, theirs = ({leaf.path: leaf.node for leaf in side.leaves} for side in sides)
    pairs = {
        path: (a.array, b.array)
        for path, a in ours.items()
        if isinstance(a, ArrayRef)
        and isinstance(b := theirs.get(path), ArrayRef)
        and _comparable(sides[0].arrays[a.array].info, sides[1].arrays[b.array].info)
    }
    gaps = dict(zip(pairs, _measure(*sides, list(pairs.values()), options)))
    arrays = [[array.info for array in side.arrays] for side in sides]
    infos = [
        {leaf.path: leaf_info(leaf, found) for leaf in side.leaves} for side, found in zip(sides, arrays)
    ]
    paths = list({**infos[0], **infos[1]})
    differences, rows = {}, []
    for path in paths:
        texts = [listing.type_text(side[path]) if path in side else None for side in infos]
        gap, a, b = gaps.get(path), ours.get(path), theirs.get(path)
        if isinstance(a, Value) and isinstance(b, Value):
            same = msgpack.packb(encode_node(a)) == msgpack.packb(encode_node(b))
        else:
            same = gap is not None and not gap.changed and texts[0] == texts[1]
        if same:
            continue
        differences[path] = {
            "first": texts[0],
            "second": texts[1],
            "changed": gap and gap.changed,
            "size": gap and gap.size,
            "largest": gap and json_value(gap.largest),
        }
        largest = f"{gap.largest:.3g}" if gap and gap.largest is not None else ""
        rows.append([path or listing.ROOT, _change(*texts), _changed_text(gap) if gap else "", largest])
    leaves = counted(len(paths), "leaf", "leaves")
    data = {"first": first.url, "second": second.url, "leaves": len(paths), "differences": differences}
    if not rows:
        return Report(data, [f"No difference in {leaves}."])
    table = Table(["leaf", "type", "changed", "largest"], rows, ["changed", "largest"])
    return Report(data, [table, f"{len(rows):,} of {leaves} differ{'s' * (len(rows) == 1)}."], Exit.FOUND)


def _aligned(first: Source, second: Source) -> tuple[Contents, Contents]:
    """Their contents, with the same paths for leaves that only their formats name differently.

    A step's one item has its name or not, whichever leaves more paths in common.
    """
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


def _change(first: str | None, second: str | None) -> str:
    if first is None or second is None:
        return f"only in {'first' if first else 'second'}: {first or second}"
    if first == second:
        return first
    (dtype, _, shape), (other, _, other_shape) = first.partition("["), second.partition("[")
    return f"{dtype} -> {other}" if first.endswith("]") and shape == other_shape else f"{first} -> {second}"


def _changed_text(gap: _Difference) -> str:
    """The elements that changed, never rounded to none or all."""
    if gap.changed in (0, gap.size):
        return "all" if gap.changed else "none"
    return f"{gap.changed:,}" if gap.changed < 1000 else f"{min(100 * gap.changed / gap.size, 99.9):.3g}%"


def _comparable(a: ArrayInfo, b: ArrayInfo) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or (is_numeric(a.dtype) and is_numeric(b.dtype)))


def _measure(
    first: Contents, second: Contents, pairs: Sequence[tuple[int, int]], options: Options
) -> list[_Difference]:
    """Stream both sides, a few slabs at a time."""
    gaps, boxes, operation = [], [], Operation("load", first.source.url)
    window = min(side.source.store.window for side in (first, second))
    for a, b in [(first.arrays[a], second.arrays[b]) for a, b in pairs]:
        gaps.append(_Difference(math.prod(a.info.shape), largest=0.0 if is_numeric(a.info.dtype) else None))
        most = max(batch_bytes(window) // max(a.info.dtype.itemsize, b.info.dtype.itemsize), 1)
        boxes += [(gaps[-1], a, b, box) for box in slabs(whole(a.info.shape), most)]
        operation.total += a.info.nbytes
    with (
        contextlib.closing(values(first.source, [(a, box) for _, a, _, box in boxes], window)) as ours,
        contextlib.closing(values(second.source, [(b, box) for _, _, b, box in boxes], window)) as theirs,
        progress_bar("Comparing", operation, options),
        np.errstate(all="ignore"),
    ):
        for (gap, _, _, box), x, y in zip(boxes, ours, theirs):
            for at in range(0, volume(box), _AT_ONCE):
                _add(gap, x.reshape(-1)[at : at + _AT_ONCE], y.reshape(-1)[at : at + _AT_ONCE])
            operation.advance(x.nbytes)
    return gaps


def _add(gap: _Difference, x: Values, y: Values) -> None:
    """Elements of one dtype differ if their bits do, and others if their values do."""
    if x.dtype == y.dtype:
        size = x.dtype.itemsize
        bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
        changed = x.view(bits) != y.view(bits)
        if not changed.any():
            return
    if gap.largest is not None:
        a, b = _widened(x), _widened(y)
        equal = (a == b) | ((a != a) & (b != b))
        changed = changed if x.dtype == y.dtype else ~equal
        if x.dtype == y.dtype and x.dtype.kind in "iu":
            # float64 would round away a small gap between large ones.
            apart = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        else:
            apart = np.where(equal, 0, np.abs(a - b))
        gap.largest = float(np.maximum(gap.largest, apart.max()))  # NaN against a number stays NaN
    gap.changed += int(np.count_nonzero(changed))


def _widened(x: Values) -> Values:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
