"""What a conversion writes: the tree and arrays after `rename`, `select`, `transform` and the cast."""

from __future__ import annotations

import errno
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import StorageError, UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import ArrayRef, Node
from jaxckpt.format.paths import Leaf, leaves
from jaxckpt.loading.taking import taken
from jaxckpt.reporting.text import some
from jaxckpt.sources.base import Source
from jaxckpt.storage.metrics import read_metrics
from jaxckpt.storage.side_files import SideFile
from jaxckpt.tree.fit import with_floats
from jaxckpt.tree.origins import Origin, saved_arrays
from jaxckpt.tree.patterns import Transform
from jaxckpt.tree.surgery import Rename


class Output(NamedTuple):
    """An array to write, and where its values come from."""

    path: str  # of its first leaf
    keys: Sequence[str]
    info: ArrayInfo
    origin: Origin


class Contents(NamedTuple):
    source: Source
    root: Node
    leaves: Sequence[Leaf]
    arrays: Sequence[Output]
    metadata: Any
    files: Mapping[str, SideFile]


def contents_of(
    source: Source,
    select: str | Iterable[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    dtype: np.dtype[Any] | None = None,
) -> Contents:
    root, made, unreadable = taken(source, select, rename, transform)
    if unreadable:
        raise unreadable[0]
    found = leaves(root)
    first = {leaf.node.array: leaf for leaf in reversed(found) if isinstance(leaf.node, ArrayRef)}
    arrays = [
        Output(first[index].path, first[index].keys, with_floats(info, dtype), origin)
        for index, (origin, info) in enumerate(made)
    ]
    if raw := [array.path for array in arrays if array.info.dtype.type is np.void]:
        raise UnsupportedTypeError(
            f"{source.url} has no dtype for {some(raw)}, since NumPy does not record types such as bfloat16.",
            remedy="Call jaxckpt.convert with a `transform` such as lambda x: x.view(jnp.bfloat16).",
            leaf=raw[0],
        )
    source.check_stored([(saved, array.path) for array in arrays for saved in saved_arrays(array.origin)])
    return Contents(source, root, found, arrays, source.metadata, source.files)


def metrics_of(source: Source) -> dict[str, float]:
    """The metrics of a step, which are copied so that retention still knows the best step."""
    if source.format not in ("jaxckpt", "orbax"):
        return {}
    try:
        return read_metrics(source.store, source.manifest.attempt if source.manifest else "orbax")
    except StorageError as error:
        # Without list permission, a bucket reports a missing file as access denied.
        if error.errno != errno.EACCES:
            raise
        logging.getLogger("jaxckpt").warning("The copy will have no metrics. %s", error.problem)
        return {}
