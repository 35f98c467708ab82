"""Reads a checkpoint that someone else may be overwriting."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from jaxckpt.options import Options
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import open_source
from jaxckpt.sources.own import ReplacedError
from jaxckpt.storage.locate import open_store

T = TypeVar("T")
_RESTARTS = 8


def read_latest(path: str | os.PathLike[str], options: Options, read: Callable[[Source], T]) -> T:
    """Open `path` and `read` it, starting again if an overwrite takes its files away."""
    store = open_store(path, options)
    for _ in range(_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return read(open_source(store, options))
    return read(open_source(store, options))
