"""Reads a checkpoint that someone else may be overwriting."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TypeVar

from jaxckpt.errors import CheckpointNotFoundError
from jaxckpt.format import layout
from jaxckpt.options import Options
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import open_source
from jaxckpt.sources.own import OwnSource, ReplacedError
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store
from jaxckpt.text import printable

T = TypeVar("T")
_RESTARTS = 8


def read_current(path: str | os.PathLike[str], options: Options, read: Callable[[Source], T]) -> T:
    """Open `path` and `read` it, starting again if an overwrite takes its files away."""
    store = open_store(path, options)
    for _ in range(_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return _read(_open(store, options), read)
    return _read(_open(store, options), read)


def _open(store: Store, options: Options) -> Source:
    try:
        return open_source(store, options)
    except CheckpointNotFoundError:
        # A checkpoint's data folder is Zarr too, and there the first error names the folder to pass.
        if any(map(layout.attempt_of_folder, store.url.split("/"))) or not store.exists(layout.ZARR_JSON):
            raise
    raise CheckpointNotFoundError(
        f"{printable(store.url)} is plain Zarr, which jaxckpt writes for other programs and does not read.\n"
        'Open it in Python with zarr.open(path, mode="r"), or use the checkpoint that it was converted from.'
    )


def _read(source: Source, read: Callable[[Source], T]) -> T:
    try:
        return read(source)
    except (MemoryError, OSError) as error:
        # Address space for sizes that no file backs is damage, and more memory would not help.
        if isinstance(source, OwnSource) and getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM:
            source.check_largest()
        raise
