"""`jaxckpt ls`: a checkpoint as a tree of leaves, or a run as its steps."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxckpt import listing
from jaxckpt.cli.report import Report
from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.format.json_values import json_value
from jaxckpt.inspection import Checkpoint, LeafInfo, inspect
from jaxckpt.manager.run import Step, read_metrics, scan, steps_of
from jaxckpt.options import Options
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store
from jaxckpt.tables import Table
from jaxckpt.text import counted, size_text
from jaxckpt.workers import concurrently


@dataclass
class _Fork:
    """All that is at or below one path."""

    leaf: LeafInfo | None = None
    below: dict[str, _Fork] = field(default_factory=dict)
    nbytes: int = 0


def run(arguments: argparse.Namespace, options: Options) -> Report:
    try:
        checkpoint = inspect(arguments.path, options=options)
    except CheckpointNotFoundError:
        store, steps = open_store(arguments.path, options), {}
        with contextlib.suppress(CheckpointError):  # not a run either, and the first error says why
            steps = steps_of(scan(store))
        if not steps:
            raise
        return _steps(store, list(steps.values()), options)
    if arguments.json:
        return Report(_as_data(checkpoint), [])
    return Report({}, [*listing.summary(checkpoint), Table(listing.HEADINGS, _tree(checkpoint), ["size"])])


def _as_data(checkpoint: Checkpoint) -> dict[str, Any]:
    leaves = {
        path: {**vars(info), "dtype": listing.type_name(info), "value": json_value(info.value)}
        for path, info in checkpoint.leaves.items()
    }
    return {**vars(checkpoint), "leaves": leaves, "metadata": json_value(checkpoint.metadata)}


def _tree(checkpoint: Checkpoint) -> list[list[str]]:
    root, meshes = _Fork(), listing.meshes_of(checkpoint)
    for path, info in checkpoint.leaves.items():
        fork = root
        for key in path.split("/"):
            fork = fork.below.setdefault(key, _Fork())
            fork.nbytes += info.nbytes
        fork.leaf = info
    unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    middle, last, through = ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
    rows = []
    waiting = [(key, fork, "", "") for key, fork in reversed(root.below.items())]
    while waiting:
        name, fork, guide, indent = waiting.pop()
        while fork.leaf is None and len(fork.below) == 1:  # a chain takes one row
            [(key, fork)] = fork.below.items()
            name += f"/{key}"
        cells = ("", "", "") if fork.leaf is None else listing.cells(fork.leaf, meshes)
        size = size_text(fork.nbytes) if fork.nbytes or (fork.leaf and fork.leaf.value is None) else ""
        name = name or ('""' if len(checkpoint.leaves) > 1 else listing.ROOT)
        rows.append([guide + name, *cells, size])
        for n, (key, child) in enumerate(reversed(fork.below.items())):
            waiting.append((key, child, indent + (middle if n else last), indent + (through if n else "   ")))
    return rows


def _steps(store: Store, steps: Sequence[Step], options: Options) -> Report:
    entries = concurrently(lambda step: _step(store, step), steps, options)
    names = list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))
    mixed = any(step.format != "jaxckpt" for step in steps)
    rows = [
        [
            str(step.number),
            step.format * mixed,
            _when(step.time),
            *(_number(entry["metrics"][name]) if name in entry["metrics"] else "" for name in names),
            entry["problem"] or "",
        ]
        for step, entry in zip(steps, entries)
    ]
    table = Table(["step", "format", "saved", *names, "problem"], rows, ["step", *names])
    return Report(
        {"path": store.url, "steps": json_value(entries)},
        [f"{store.url}: {counted(len(steps), 'step')}", table],
    )


def _step(store: Store, step: Step) -> dict[str, Any]:
    metrics, problem = {}, None
    try:
        metrics = read_metrics(store, step)
    except CorruptCheckpointError:  # one bad step must not hide the others
        problem = (
            "metrics cannot be read" if step.attempt or step.format != "jaxckpt" else "manifest is damaged"
        )
    return {
        "step": step.number,
        "path": store.where(step.name),
        "format": step.format,
        "time": step.time,
        "metrics": metrics,
        "problem": "unfinished, or lost its manifest" if step.lost else problem,
    }


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _when(time: float | None) -> str:
    with contextlib.suppress(OverflowError, OSError, ValueError):
        if time is not None:
            return f"{datetime.datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
    return ""
