"""A run's steps as a table, for `jaxckpt ls` and for notebooks."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.format.manifest import TooNewError
from jaxckpt.manager.directory import Step, all_steps, read_metrics
from jaxckpt.options import Options
from jaxckpt.reporting.text import Table, as_html, counted, size_text, some
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import read_store
from jaxckpt.sources.untrusted import UnreadFormatError
from jaxckpt.storage.base import Store

_HTML_ROWS = 20  # each reads a manifest


def html(store: Store, saving: bool, options: Options) -> str:
    """The latest steps that are in the storage now, or why they cannot be listed."""
    try:
        steps = list(all_steps(store, options).values())
        entries = entries_of(store, steps[-_HTML_ROWS:], options)
    except CheckpointError as error:
        return as_html(table([]), str(error).splitlines())
    caption = f"{store.url}: {counted(len(steps), 'step')}"
    if len(steps) > len(entries):
        caption += f", of which these are the last {len(entries)}"
    return as_html(table(entries), [caption, *["A save is pending."] * saving])


def entries_of(store: Store, steps: Sequence[Step], options: Options) -> list[dict[str, Any]]:
    return concurrently(lambda step: _entry(store, step, options), steps, options)


def table(entries: Sequence[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))
    mixed = any(entry["format"] != "jaxckpt" for entry in entries)
    rows = [
        [
            str(entry["step"]),
            entry["format"] * mixed,
            _when(entry["time"]),
            "" if entry["stored_bytes"] is None else size_text(entry["stored_bytes"]),
            *(_number(entry["metrics"][name]) if name in entry["metrics"] else "" for name in names),
            ", ".join(["set aside"] * entry["set_aside"] + ["slim"] * entry["slim"]),
            some(entry["not_finite"] or [], 2),
            entry["problem"] or "",
        ]
        for entry in entries
    ]
    headings = ["step", "format", "saved", "stored", *names, "state", "not finite", "problem"]
    return Table(headings, rows, ["step", "stored", *names])


def _entry(store: Store, step: Step, options: Options) -> dict[str, Any]:
    """One bad step must not hide the others."""
    entry: dict[str, Any] = {
        "step": step.number,
        "path": store.where(step.name),
        "format": step.format,
        "time": step.time,
        "metrics": {},
        "stored_bytes": None,
        "set_aside": step.aside,
        "slim": False,
        "not_finite": None,
        "problem": None,
    }

    def describe(source: Source) -> None:
        entry["stored_bytes"] = source.stored_bytes()
        if source.manifest:
            entry.update(slim=source.manifest.slim, not_finite=source.manifest.nonfinite)

    try:
        entry["metrics"] = read_metrics(store, step)
    except CorruptCheckpointError:
        entry["problem"] = "metrics cannot be read"
    try:
        read_store(store.child(step.name), options, describe)
    except (TooNewError, UnreadFormatError):
        entry["problem"] = "this release does not read it"
    except CorruptCheckpointError:
        entry["problem"] = "manifest is damaged" if step.format == "jaxckpt" else "is damaged"
    except CheckpointNotFoundError:
        entry["problem"] = "unfinished, or lost its manifest" if step.lost else "was just deleted"
    return entry


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _when(time: float | None) -> str:
    with contextlib.suppress(OverflowError, OSError, ValueError):
        if time is not None:
            return f"{datetime.datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"
    return ""
