"""Writes an Orbax checkpoint, or a step of an Orbax run, and commits it as Orbax does on that storage."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxckpt.converting import destination
from jaxckpt.converting.chunks import grid_for, write_folder
from jaxckpt.converting.contents import Contents, metrics_of
from jaxckpt.converting.orbax_items import JSON_HANDLER, METRICS, TREE_HANDLER, add_items, handlers_beside
from jaxckpt.converting.orbax_tree import Folder, chunk_name, entries_of
from jaxckpt.format.json_values import json_value
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import some
from jaxckpt.saving.plan import chunk_target
from jaxckpt.sources.names import ORBAX_STEP, ORBAX_SUCCESS, step_of
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import failing
from jaxckpt.storage.locate import open_store

_log = logging.getLogger("jaxckpt")


@contextlib.contextmanager
def orbax_destination(
    store: Store, source: str, options: Options
) -> Iterator[tuple[Store, Callable[[Contents, Store, Options], None]]]:
    """The folder to write, and its writer. The path decides: `400` is a step, as is a new `400/item`."""
    url = store.url.rstrip("/")
    above, name = os.path.split(url)
    run, number = os.path.split(above)
    items, divide = None, False
    if step_of(name) is not None:
        found = handlers_beside([url, source.rstrip("/")], options)
        if found or name.isdecimal():  # "step_400" is a step only beside Orbax steps, unlike "400"
            items, divide = found, True
    elif number.isdecimal() and not run.endswith(":"):
        step = open_store(above, options)
        if not step.is_folder("") and not step.list(depth=1):
            store, items = step, {name: TREE_HANDLER}
    with _temporary_folder(store, options) as place:
        yield place, functools.partial(_write, url, items, divide)


def _write(
    url: str, items: dict[str, str] | None, divide: bool, contents: Contents, store: Store, options: Options
) -> None:
    infos = [array.info for array in contents.arrays]
    grids = [grid_for(array, chunk_target(options), options.pack_below) for array in contents.arrays]
    folder = Folder(infos, grids, options.compression is not None)
    metadata = json_value(contents.metadata)
    metadata = metadata if isinstance(metadata, dict | None) else {"metadata": metadata}
    handlers: Any = TREE_HANDLER
    if items is None:
        folder.add_tree("", entries_of(contents.root, ""), metadata)
    else:
        handlers = add_items(folder, contents.root, items, divide, metadata)
        if metrics := metrics_of(contents.source):
            handlers[METRICS] = JSON_HANDLER
            folder.add_json(f"{METRICS}/metrics", metrics)
    step = {"item_handlers": handlers, "custom_metadata": metadata or {}, "metrics": {}}
    step |= {
        "performance_metrics": {},
        "init_timestamp_nsecs": time.time_ns(),
        "commit_timestamp_nsecs": None,
    }
    arrays = {path: (contents.arrays[number], grids[number]) for path, number in folder.arrays.items()}

    with Operation("convert", url) as operation, destination.claimed(store, ORBAX_SUCCESS) as keys:
        keys.append(ORBAX_STEP)
        destination.create(store, ORBAX_STEP, [json.dumps(step).encode()])  # says that it is unfinished
        write_folder(
            contents.source, arrays, chunk_name, folder.documents, store, keys, options, operation, "zstd"
        )
        step["commit_timestamp_nsecs"] = time.time_ns()
        store.publish(ORBAX_STEP, json.dumps(step).encode(), staging=f"{ORBAX_STEP}.tmp", replace=True)
        # On a bucket, Orbax restores an item by its own path only if that has the file too.
        for key in [*(f"{item}/{ORBAX_SUCCESS}" for item in handlers if items is not None), ORBAX_SUCCESS]:
            keys.append(key)
            destination.create(store, key, [b"Written by jaxckpt.\n"])
    if folder.functions:
        _log.warning("%s has None in place of the functions at %s.", url, some(folder.functions))


@contextlib.contextmanager
def _temporary_folder(store: Store, options: Options) -> Iterator[Store]:
    """The folder to write. On a disk, Orbax treats any folder without this suffix as committed."""
    if not store.renames or os.path.lexists(store.url):
        yield store
        return
    staging = open_store(f"{store.url}.orbax-checkpoint-tmp", options)
    yield staging
    try:
        with failing(store.url, "write"):
            os.rename(staging.url, store.url)
    except BaseException:
        shutil.rmtree(staging.url, ignore_errors=True)
        destination.require_vacant(store, "orbax")
        raise
    above, name = os.path.split(store.url)
    open_store(above, options).sync([name])
