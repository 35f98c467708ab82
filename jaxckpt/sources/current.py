"""Reads a checkpoint that someone else may be overwriting."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TypeVar

from jaxckpt.errors import CheckpointError
from jaxckpt.options import Options
from jaxckpt.sources.base import ReplacedError, Source
from jaxckpt.sources.detect import open_source
from jaxckpt.sources.hub import HubPath, download, hub_path
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

T = TypeVar("T")
_RESTARTS = 8


def read_current(path: str | os.PathLike[str], options: Options, read: Callable[[Source], T]) -> T:
    return read_store(locate(path, options), options, read)


def locate(path: str | os.PathLike[str], options: Options) -> Store | HubPath:
    """Where a checkpoint is to be read from. The storage is not touched."""
    is_hub = isinstance(path, str | os.PathLike) and str(path).lower().startswith("hf://")
    return hub_path(str(path)) if is_hub else open_store(path, options)


def read_store(
    place: Store | HubPath, options: Options, read: Callable[[Source], T], opened: Source | None = None
) -> T:
    """`read` the checkpoint, which may be `opened` already. Start again if it is overwritten meanwhile."""
    if isinstance(place, HubPath):
        return _read(opened or open_source(open_store(download(place, options), options), options), read)
    for _ in range(_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return _read(opened or open_source(place, options), read)
        opened = None
    return _read(open_source(place, options), read)


class _OutOfMemoryError(CheckpointError, MemoryError):
    pass


def _read(source: Source, read: Callable[[Source], T]) -> T:
    try:
        return read(source)
    except (MemoryError, OSError) as error:
        # If the manifest claims sizes that the files do not have, report damage and not a lack of memory.
        if getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM:
            source.check_largest()
        if isinstance(error, OSError | CheckpointError):
            raise
        raise _OutOfMemoryError(
            f"Ran out of memory or address space while reading {source.url}. {error}".strip(),
            remedy="Check `ulimit -v`, or lower Options(memory_limit=). "
            "In Python, you can load fewer leaves with select=.",
        ) from error
