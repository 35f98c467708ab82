"""`jaxckpt ls`: a checkpoint as a tree of leaves, or a run as its steps."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxckpt.cli.report import Report
from jaxckpt.errors import CheckpointNotFoundError
from jaxckpt.format.json_values import json_value
from jaxckpt.inspecting import listing
from jaxckpt.inspecting.api import inspect
from jaxckpt.inspecting.listing import Checkpoint, LeafInfo
from jaxckpt.manager import overview
from jaxckpt.manager.directory import Step, steps_if_run
from jaxckpt.options import Options
from jaxckpt.reporting.text import Table, counted, size_text
from jaxckpt.sources.detect import locate
from jaxckpt.sources.hub import HubPath
from jaxckpt.storage.base import Store


@dataclass
class _TreeNode:
    """All that is at or below one path."""

    leaves: list[LeafInfo] = field(default_factory=list)  # several where layers share the path
    below: dict[str, _TreeNode] = field(default_factory=dict)
    nbytes: int = 0


def run(arguments: argparse.Namespace, options: Options) -> Report:
    try:
        return _leaves(arguments, options)
    except CheckpointNotFoundError:
        store = locate(arguments.path, options)
        if isinstance(store, HubPath) or not (steps := steps_if_run(store, options)):
            raise
    return _steps(store, list(steps.values()), options)


def _leaves(arguments: argparse.Namespace, options: Options) -> Report:
    checkpoint = inspect(arguments.path, options=options)
    if arguments.json:
        return Report(_as_data(checkpoint), [])
    groups = listing.groups(checkpoint, fold=not arguments.all)
    table = Table(listing.HEADINGS, _tree(groups, listing.meshes_of(checkpoint)), listing.NUMERIC)
    hint = ["Repeated layers share a row. --all lists every leaf."] * (len(groups) < len(checkpoint.leaves))
    return Report({}, [*listing.summary(checkpoint), table, *hint])


def _as_data(checkpoint: Checkpoint) -> dict[str, Any]:
    leaves = {
        path: {**vars(info), "dtype": listing.type_name(info), "value": json_value(info.value)}
        for path, info in checkpoint.leaves.items()
    }
    data = {"path": checkpoint.path, "format": checkpoint.format, "leaves": leaves}
    sizes = {"nbytes": checkpoint.nbytes, "stored_bytes": checkpoint.stored_bytes}
    files = {"files": checkpoint.files} if checkpoint.files else {}
    return {**data, "metadata": json_value(checkpoint.metadata), **sizes, **files}


def _tree(groups: Sequence[tuple[str, list[LeafInfo]]], meshes: list[str]) -> list[list[str]]:
    root = _TreeNode()
    for path, infos in groups:
        node, nbytes = root, sum(info.nbytes for info in infos)
        for key in path.split("/"):
            node = node.below.setdefault(key, _TreeNode())
            node.nbytes += nbytes
        node.leaves += infos
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    middle, last, through = ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
    rows = []
    waiting = [(key, node, "", "") for key, node in reversed(root.below.items())]
    while waiting:
        name, node, guide, indent = waiting.pop()
        while not node.leaves and len(node.below) == 1:  # a chain takes one row
            [(key, node)] = node.below.items()
            name += f"/{key}"
        leaf = node.leaves[0] if node.leaves else None
        cells = listing.cells(leaf, meshes) if leaf else ("", "", "")
        size = size_text(node.nbytes) if node.nbytes or (leaf and leaf.value is None) else ""
        name = name or ('""' if groups[1:] else listing.ROOT)
        rows.append([guide + name, *cells, listing.count_text(node.leaves), size])
        for n, (key, child) in enumerate(reversed(node.below.items())):
            waiting.append((key, child, indent + (middle if n else last), indent + (through if n else "   ")))
    return rows


def _steps(store: Store, steps: Sequence[Step], options: Options) -> Report:
    entries = overview.entries_of(store, steps, options)
    total = sum([entry["stored_bytes"] or 0 for entry in entries])
    return Report(
        {"path": store.url, "steps": json_value(entries), "stored_bytes": total},
        [f"{store.url}: {counted(len(steps), 'step')}, {size_text(total)} stored", overview.table(entries)],
    )
