"""A checkpoint's metrics: plain numbers by name, in a file of strict JSON beside its manifest."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Mapping

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.reporting.text import size_text
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ORBAX_METRICS = "metrics/metrics"
LARGEST_JSON = 2**24


def read_metrics(folder: Store, owner: str) -> dict[str, float]:
    """The metrics of the checkpoint in `folder`. `owner` is its attempt, or the name of its other format."""
    metrics: dict[str, float] = {}
    for file in [_ORBAX_METRICS] * (owner == "orbax") + [layout.metrics_file(owner)]:
        data = folder.read(file, 0, LARGEST_JSON)
        try:
            if data is not None:
                metrics |= decode_metrics(data, only_numbers=file != _ORBAX_METRICS)
        except ValueError as error:
            if file == _ORBAX_METRICS and isinstance(parse_json(data), list | int | float):
                continue  # Orbax takes any tree as metrics, but only named ones can be ranked
            raise _unreadable(folder, file, error) from None
    return metrics


def write_metrics(folder: Store, owner: str, metrics: Mapping[str, float]) -> None:
    file = layout.metrics_file(owner)
    staging = f"{file.removesuffix('.json')}.{os.urandom(6).hex()}.tmp"
    folder.publish(file, encode_metrics(metrics), staging=staging, replace=True)


def add_metrics(folder: Store, owner: str, new: Mapping[str, float]) -> None:
    """Replace those of the same names, and keep the others, even any that are being added meanwhile."""
    file = layout.metrics_file(owner)

    def merged(old: bytes | None) -> bytes:
        try:
            metrics = {} if old is None else decode_metrics(old)
        except ValueError as error:
            raise _unreadable(folder, file, error) from None
        return encode_metrics({**metrics, **new})

    commit.update(folder, file, merged)


def _unreadable(folder: Store, file: str, error: ValueError) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"The metrics in {folder.where(file)} cannot be read: {error!s}.",
        remedy="Repair or remove that file. The checkpoint does not depend on it.",
        file=folder.where(file),
    )


def parse_json(data: bytes | None) -> object:
    """The value, or None if it is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(data or b"")
    return None


def encode_metrics(metrics: Mapping[str, float]) -> bytes:
    # JSON has no NaN or infinity, so Python's spellings of them go in quotes.
    strict = {
        name: value if isinstance(value, int) or math.isfinite(value) else json.dumps(value)
        for name, value in metrics.items()
    }
    data = json.dumps(strict, indent=2).encode() + b"\n"
    if len(data) > LARGEST_JSON:
        raise ValueError(
            f"The metrics would take {size_text(len(data))}, and the limit is {size_text(LARGEST_JSON)}.\n"
            "Keep the rest in the tree, or in files=."
        )
    return data


def decode_metrics(data: bytes, *, only_numbers: bool = True) -> dict[str, float]:
    """Raises `ValueError` for anything else. Without `only_numbers`, other values are left out."""
    fields = parse_json(data)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    metrics = {}
    for name, value in fields.items():
        number = _NOT_FINITE.get(value) if isinstance(value, str) else value
        if isinstance(number, int | float):
            metrics[name] = number
        elif only_numbers:
            raise ValueError(f"{name} is not a number")
    return metrics
