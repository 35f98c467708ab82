"""Opens an Orbax checkpoint: one tree, or a step that holds several items."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.format.limits import expect
from jaxckpt.format.nodes import ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import array_paths
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape
from jaxckpt.reporting.text import some
from jaxckpt.sources.base import Source
from jaxckpt.sources.chunked import Scanned, best_read_whole
from jaxckpt.sources.names import (
    GRAIN_STATE,
    ORBAX_AGGREGATE,
    ORBAX_STEP,
    ORBAX_SUCCESS,
    ORBAX_TREE,
    is_orbax_temporary,
)
from jaxckpt.sources.orbax import ocdbt
from jaxckpt.sources.orbax.reader import OrbaxReader, check_stored, has_many_tiny_chunks
from jaxckpt.sources.orbax.trees import StepArrays, read_array_item, read_references, read_tree
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray
from jaxckpt.sources.untrusted import (
    Malformed,
    bad_file,
    brief,
    check_paths,
    inside,
    json_node,
    parse_json,
    parsing,
    read_object,
    read_whole,
)
from jaxckpt.storage.base import Store

_TREE_FILES = (ORBAX_TREE, ORBAX_AGGREGATE, ocdbt.MANIFEST, "_sharding")
_ITEM_FILES = (
    *_TREE_FILES, "metadata", "data.json", "proto.pbtxt", "checkpoint/.zarray", "array_metadatas/process_0",
    "jax_random_key_metadata/metadata", "np_random_key_metadata/metadata", ORBAX_SUCCESS,
)  # fmt: skip
_COPY_AGAIN = "If it is a copy, copy all of it again from its origin."
_DESCRIPTOR = "descriptor"  # an item that Google adds to its steps, and does not publish


def open_orbax(store: Store, names: Sequence[str] | None, options: Options) -> Source:
    """The checkpoint in a folder whose `Store.list(depth=2)` is `names`."""
    step = read_object(store, ORBAX_STEP) or {}
    # Buckets have no rename, so there Orbax writes in place, and marks the end in these two ways.
    if step.get("commit_timestamp_nsecs", 0) is None and not store.exists(ORBAX_SUCCESS):
        raise CheckpointNotFoundError(
            f"{store.url} is an unfinished save: Orbax has not committed it. The save is still "
            "running, or was cut short.",
            remedy="Wait for it, or use an earlier checkpoint.",
        )
    found = StepArrays(store, options, metadata=step.get("custom_metadata") or None)
    handlers = step.get("item_handlers")
    files: dict[str, list[str]] = {}
    for name in names or ():
        folder, slash, file = name.partition("/")
        files.setdefault(folder + slash, []).append(file)
    absent: list[str] = []
    with parsing(store, ORBAX_STEP):
        if isinstance(handlers, str):
            items = {"": _item(found, "", handlers, names or ())}
        elif not handlers and (tree := read_tree(found, "")) is not None:
            items = {"": tree}
        else:
            items = {}
            for name, handler in _items(store, handlers or {}, names).items():
                if handlers and _is_absent(store, name, None if names is None else files):
                    absent.append(name)
                else:
                    items[name] = _item(found, name + "/", handler, files.get(name + "/", ()))
    nodes = {name: node for name, node in items.items() if node is not None}
    if not nodes:
        raise CorruptCheckpointError(
            f"{store.url} is an Orbax checkpoint with no {ORBAX_TREE} and no item that jaxckpt "
            "reads." + (f" It lists {some(absent)}, of which there is no file." if absent else ""),
            remedy=_COPY_AGAIN,
            file=store.where(f"{absent[0]}/{ORBAX_TREE}" if absent else ORBAX_TREE),
        )
    for name in absent:
        if name == _DESCRIPTOR:
            found.absent[name] = None
        else:
            found.leave_out(name, "of which there is no file", CorruptCheckpointError)
    by_name, first = Branch("dict", tuple(nodes), (*nodes.values(),)), next(iter(nodes.values()))
    if len(items) == 1 and not absent:
        return _source(found, first, None if "" in items else by_name, f"{next(iter(items))}/")
    # Removing an item leaves the paths of the others as they were.
    return _source(found, by_name, first if len(items) == 1 and absent == [_DESCRIPTOR] else None)


def open_references(folder: Store, name: str, scanned: Scanned, options: Options) -> Source:
    """The msgpack file `name`, with the arrays that it keeps in Zarr folders beside it."""
    found = StepArrays(folder, options)
    return _source(found, read_references(found, name, scanned), None)


def _source(found: StepArrays, root: Node, other_root: Node | None, item: str = "") -> Source:
    """`item` is what `root` lacks of the paths in `found`."""
    with parsing(found.store, ""):
        check_paths(root)
    store, options, stored = found.store, found.options, found.arrays

    def check(arrays: Sequence[tuple[int, str]]) -> None:
        wanted = [(stored[i], leaf) for i, leaf in dict(arrays).items()]
        check_stored(store, [(a, leaf) for a, leaf in wanted if isinstance(a, ZarrArray)], options)

    def chunking(number: int) -> tuple[Shape, bool] | None:
        if not isinstance(array := stored[number], ZarrArray):
            return None
        tile = array.inner or array.chunk
        return tile, best_read_whole(array.codec, math.prod(tile) * array.dtype.itemsize, store.window)

    source = Source(
        format="orbax",
        store=store,
        url=store.url,
        root=root,
        records=[info._replace(spec=found.shardings.finished(info.spec)) for info in found.infos],
        start_reader=lambda: OrbaxReader(store, stored, options),
        metadata=found.metadata,
        other_root=other_root,
        absent={path.removeprefix(item): error for path, error in found.absent.items()},
        chunking=chunking,
        check_stored=check,
    )
    # Every caller would otherwise have to guard against a plan with millions of chunks that are not there.
    if costly := {
        i for i, a in enumerate(found.arrays) if isinstance(a, ZarrArray) and has_many_tiny_chunks(a)
    }:
        source.check_stored([(i, leaf) for i, leaf in array_paths(root).items() if i in costly])
    return source


def _items(store: Store, handlers: Any, names: Sequence[str] | None) -> dict[str, str]:
    """Each item's name and handler. Old steps do not list them, so there the files decide."""
    items = {
        inside(name): expect(handler or "", str, "a handler")
        for name, handler in expect(handlers, dict, "item_handlers").items()
    }
    signs = (
        _TREE_FILES
        if items
        else (*_TREE_FILES, "metadata", "checkpoint/", "jax_random_key/", "np_random_key/")
    )
    for name in names if names is not None else () if items else [f"default/{ORBAX_TREE}"]:
        item, _, file = name.partition("/")
        if (file in signs or GRAIN_STATE.fullmatch(file)) and item[0] != "." and not is_orbax_temporary(item):
            items.setdefault(item, "")
    if "metrics" in items and store.exists("metrics/metrics"):  # the manager's, not the user's
        del items["metrics"]
    return dict(sorted(items.items()))


def _is_absent(store: Store, item: str, listed: Container[str] | None) -> bool:
    """Whether nothing of an item is there. Where the storage cannot list, that is none of the usual files."""
    if listed is not None:
        return item.partition("/")[0] + "/" not in listed
    return not any(store.exists(f"{item}/{file}") for file in _ITEM_FILES)


def _item(found: StepArrays, folder: str, handler: str, files: Sequence[str]) -> Node | None:
    """Read an item, whose kind is detected from its `files`. None if a custom handler wrote it."""
    store = found.store
    # A tree whose one key is "checkpoint" has the same files as a single array.
    maybe_array = (read_array_item,) if not handler or handler.endswith("ArrayCheckpointHandler") else ()
    for read in (*maybe_array, read_tree, _json, _random_key):
        if (node := read(found, folder)) is not None:
            return node
    # Data loaders' states and protos are kept as the text that their libraries parse.
    if texts := [file for file in files if GRAIN_STATE.fullmatch(file)]:
        return Branch("dict", tuple(texts), tuple(_text(store, folder + file) for file in texts))
    if store.exists(folder + "proto.pbtxt"):
        return _text(store, folder + "proto.pbtxt")
    if handler.startswith("orbax.") or not handler:
        problem = "is missing, and the folder holds no other kind of item that jaxckpt reads"
        raise bad_file(store, folder + ORBAX_TREE, problem, _COPY_AGAIN)
    found.leave_out(folder.rstrip("/"), f"which the handler {brief(handler)} wrote")
    return None


def _json(found: StepArrays, folder: str) -> Node | None:
    for key in (folder + "metadata", folder + "data.json"):
        if (data := read_whole(found.store, key)) is not None:
            with parsing(found.store, key):
                return json_node(parse_json(data))
    return None


def _random_key(found: StepArrays, folder: str) -> Node | None:
    if read_object(found.store, folder + "np_random_key_metadata/metadata") is not None:
        node = read_tree(found, folder + "np_random_key/")
        return node._replace(kind="tuple") if isinstance(node, Branch) and node.kind == "list" else node
    key = folder + "jax_random_key_metadata/metadata"
    if (notes := read_object(found.store, key)) is None:
        return None
    node = read_array_item(found, folder + "jax_random_key/")
    if isinstance(node, ArrayRef) and notes.get("typed"):
        info = found.infos[node.array]
        with parsing(found.store, key):
            if info.dtype != np.uint32 or info.shape[-1:] not in ((2,), (4,)):
                raise Malformed("calls an array a PRNG key, which it cannot be")
        # The implementation is not recorded, so it is inferred from the size of a key.
        spec = info.spec and info.spec._replace(partition=info.spec.partition[: len(info.shape) - 1])
        impl = "threefry2x32" if info.shape[-1] == 2 else "rbg"
        found.infos[node.array] = info._replace(kind="jax", spec=spec, key_impl=impl)
    return node


def _text(store: Store, key: str) -> Node:
    with parsing(store, key):
        return Value((read_whole(store, key) or b"").decode())
