"""A step's metrics: from the caller's scalars to plain numbers, and to and from strict JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from jaxckpt.text import printable

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Python numbers, so that the caller may donate the scalars. Integers stay exact."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"loss": 0.5}}, not a {type(metrics).__name__}.')
    plain = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"The name of a metric must be a str, not {name!r}.")
        shape = getattr(value, "shape", None)
        number = value.item() if shape == () and hasattr(value, "item") else value
        if not isinstance(number, int | float):
            found = f"an array of shape {shape}" if shape else f"a {type(number).__name__}"
            raise TypeError(
                f"The metric {printable(name)} is {found}, and must be one real number.\n"
                "Reduce it to a scalar, or pass it in metadata=."
            )
        plain[name] = int(number) if isinstance(number, int) else float(number)
    return plain


def encode_metrics(metrics: Mapping[str, float]) -> bytes:
    # JSON has no NaN or infinity, so Python's spellings of them go in quotes.
    strict = {
        name: value if isinstance(value, int) or math.isfinite(value) else json.dumps(value)
        for name, value in metrics.items()
    }
    return json.dumps(strict, indent=2).encode() + b"\n"


def decode_metrics(data: bytes, *, only_numbers: bool = True) -> dict[str, float]:
    """Raises `ValueError` for anything else. Without `only_numbers`, other values are left out."""
    try:
        fields = json.loads(data)
    except RecursionError:
        fields = None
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
