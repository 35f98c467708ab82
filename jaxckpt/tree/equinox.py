"""Equinox's containers that are more than pytrees."""

from __future__ import annotations

import functools
from typing import Any

from jaxckpt.format.nodes import Placeholder, class_name
from jaxckpt.tree.containers import Container, Unsupported, is_instance


def split(x: Any) -> Container | None:
    """The top level of a `State`, keyed by its markers and not by position."""
    if not is_instance(x, "equinox.nn", "State"):
        return None
    try:
        children, markers = x.tree_flatten()
    except ValueError:
        problem = "is an Equinox State that has been replaced"
        raise Unsupported(problem, "Use the one that `set` returned.") from None
    if not all(isinstance(marker, str | int) for marker in markers):
        problem = "is an Equinox State whose entries have no names"
        raise Unsupported(problem, "Make it with `eqx.nn.make_with_state`.")
    rebuild = functools.partial(type(x).tree_unflatten, markers)
    return Container("object", markers, children, rebuild, {"class": class_name(type(x))})


def placeholder(x: Any) -> Placeholder | None:
    """The name for the marker that `eqx.nn.Shared` leaves in place of a shared layer."""
    return (
        Placeholder("equinox.nn.SharedNode") if is_instance(x, "equinox.nn._shared", "SharedNode") else None
    )
