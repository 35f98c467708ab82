"""Reads a checkpoint that someone else may be overwriting."""

from __future__ import annotations

import contextlib
import errno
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


def read_current(path: str | os.PathLike[str], options: Options, read: Callable[[Source], T]) -> T:
    """Open `path` and `read` it, starting again if an overwrite takes its files away."""
    store = open_store(path, options)
    for _ in range(_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return _read(open_source(store, options), read)
    return _read(open_source(store, options), read)


def _read(source: Source, read: Callable[[Source], T]) -> T:
    try:
        return read(source)
    except (MemoryError, OSError) as error:
        # Address space for sizes that no file backs is damage, and more memory would not help.
        if getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM:
            source.check_largest()
        raise
