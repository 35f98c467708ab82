"""Changes a step's folder: its mark, its metrics, its removal. A crash at any point leaves it readable."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from jaxckpt.format import layout
from jaxckpt.manager.metrics import encode_metrics
from jaxckpt.manager.run import UNFINISHED, UNFINISHED_STAGED, Leftovers, look
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

_NOTE = b"A save or deletion of this step is running, or was cut short.\n"


def mark(store: Store, number: int) -> None:
    """Say, durably, that data with no manifest in this folder is no checkpoint."""
    store.child(str(number)).publish(UNFINISHED, _NOTE, staging=UNFINISHED_STAGED, replace=True)


def write_metrics(folder: Store, file: str, metrics: Mapping[str, float]) -> None:
    staging = f"{file.removesuffix('.json')}.{os.urandom(6).hex()}.tmp"
    folder.publish(file, encode_metrics(metrics), staging=staging, replace=True)


def tidy(store: Store, number: int) -> bool:
    """Remove every leftover of a step that nothing is saving to. False if some would not go."""
    return remove(store.child(str(number)), look(store, number).leftovers)


def remove(folder: Store, leftovers: Leftovers) -> bool:
    """Remove these leftovers, and no others, from a checkpoint's folder. False if an attempt would not go."""
    attempts, files, unmark = leftovers
    left: Sequence[str] = ()
    if attempts:
        folder.sync([layout.MANIFEST])  # or a loss of power could bring back a manifest with no data
        for attempt in attempts:
            commit.discard(folder, attempt)
        left = commit.dead_attempts(folder)
    # While data with no manifest remains, so must the mark, or it would pass for a damaged step.
    unmark = unmark and (not left or folder.exists(layout.MANIFEST))
    if unmark:
        folder.sync([layout.MANIFEST])  # the commit or the removal must outlast the mark
    if files or unmark:
        folder.delete([*files, *([UNFINISHED_STAGED, UNFINISHED] if unmark else []), "/"])
    return set(attempts).isdisjoint(left)


def delete_step(store: Store, number: int) -> bool:
    """Remove what jaxckpt wrote of a step. False if it is gone but left something for `tidy`."""
    mark(store, number)
    store.child(str(number)).delete([layout.MANIFEST])
    return tidy(store, number)
