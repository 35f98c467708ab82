"""Writes an Orbax checkpoint, or a step of an Orbax run, and commits it as Orbax does on that storage."""

from __future__ import annotations

import functools
import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxckpt.converting.chunks import folder_of_arrays, grid_for
from jaxckpt.converting.contents import Contents, metrics_of
from jaxckpt.converting.destination import Destination
from jaxckpt.converting.orbax_items import (
    JSON_HANDLER,
    METRICS,
    TREE_HANDLER,
    add_items,
    handlers_beside,
    items_of,
)
from jaxckpt.converting.orbax_tree import Folder, chunk_name, entries_of
from jaxckpt.format.json_values import json_value
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import some
from jaxckpt.saving.plan import chunk_target
from jaxckpt.sources.names import ORBAX_STEP, ORBAX_SUCCESS, UNFINISHED, step_of
from jaxckpt.sources.untrusted import read_object
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
_SUCCESS = b"Written by jaxckpt.\n"


class _Layout(NamedTuple):
    """What the destination is: one tree, a step, or an item to add to a step."""

    is_step: bool = False
    item: str | None = None  # the one item that is written, if the path names it
    beside: Mapping[str, str] = {}  # the handlers of the run's other steps
    step: Store | None = None  # the step that exists already


def orbax_destination(
    store: Store, source: Store, options: Options
) -> tuple[Store, Callable[[Contents, Destination, Options], None]]:
    """The folder to write, and its writer. The path decides: `400` is a step, and `400/name` its item."""
    above, name, layout = store.above(), os.path.basename(store.url), _Layout()
    if step_of(name) is not None:
        beside = handlers_beside([store, source], options)
        if beside or name.isdecimal():  # "step_400" is a step only beside Orbax steps, unlike "400"
            layout = _Layout(True, beside=beside)
    elif os.path.basename(above.url).isdecimal() and above.above().url != above.url:
        names = above.list(depth=1) or ()
        if not names or (UNFINISHED in names and ORBAX_SUCCESS not in names):
            store, layout = above, _Layout(True, name)
        elif isinstance((read_object(above, ORBAX_STEP) or {}).get("item_handlers"), dict):
            layout = _Layout(item=name, step=above)
    return store, functools.partial(_write, layout)


def _write(layout: _Layout, contents: Contents, destination: Destination, options: Options) -> None:
    infos = [array.info for array in contents.arrays]
    grids = [grid_for(array, chunk_target(options), options.pack_below) for array in contents.arrays]
    folder = Folder(infos, grids, options.compression is not None)
    metadata = json_value(contents.metadata)
    metadata = metadata if isinstance(metadata, dict | None) else {"metadata": metadata}
    handlers: Any = TREE_HANDLER
    if layout.is_step or layout.item:
        handlers = add_items(folder, items_of(contents.root, layout.item, layout.beside), metadata)
    else:
        folder.add_tree("", entries_of(contents.root, ""), metadata)
    if layout.is_step:
        if metrics := metrics_of(contents.source):
            handlers[METRICS] = JSON_HANDLER
            folder.add_json(f"{METRICS}/metrics", metrics)
        # On a bucket, Orbax restores an item by its own path only if that has the file too.
        folder.documents |= {f"{item}/{ORBAX_SUCCESS}": _SUCCESS for item in handlers}
    step: dict[str, Any] = {"item_handlers": handlers, "custom_metadata": metadata or {}, "metrics": {}}
    step |= {
        "performance_metrics": {},
        "init_timestamp_nsecs": time.time_ns(),
        "commit_timestamp_nsecs": None,  # which says that it is unfinished, so this file goes first
    }
    prefix = f"{layout.item}/" if layout.step else ""
    documents = {} if layout.step else {ORBAX_STEP: json.dumps(step).encode()}
    documents |= {key.removeprefix(prefix): content for key, content in folder.documents.items()}
    arrays = {path.removeprefix(prefix): (contents.arrays[n], grids[n]) for path, n in folder.arrays.items()}

    with Operation("convert", destination.url) as operation:
        with folder_of_arrays(
            contents.source, arrays, chunk_name, documents, destination, options, operation, "zstd"
        ):
            destination.commit(ORBAX_SUCCESS, [_SUCCESS])
            if not layout.step:
                _describe(destination.folder, step | {"commit_timestamp_nsecs": time.time_ns()})
        if layout.step:
            step = read_object(layout.step, ORBAX_STEP) or {}
            _describe(layout.step, step | {"item_handlers": {**step["item_handlers"], **handlers}})
    if folder.functions:
        _log.warning("%s has None in place of the functions at %s.", destination.url, some(folder.functions))


def _describe(folder: Store, step: Mapping[str, Any]) -> None:
    folder.create(ORBAX_STEP, [json.dumps(step).encode()], replace=True)
