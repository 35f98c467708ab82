"""Distinguishes a checkpoint's files from the other files in its folder, such as `config.json`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.format.nodes import GRAIN_FILE
from jaxckpt.sources import names as known
from jaxckpt.sources.untrusted import Malformed, read_object
from jaxckpt.storage.base import Store

SINGLE, INDEX = known.SAFETENSORS_USUAL
# The files that mark a folder as complete. They are removed first and written last.
MARKERS = (known.ORBAX_SUCCESS, layout.ZARR_JSON, INDEX, SINGLE)
_ORBAX_TOP = (known.ORBAX_STEP, known.ORBAX_TREE, known.ORBAX_AGGREGATE, known.ORBAX_SUCCESS)
_ARRAY_FILE = re.compile(r"zarr\.json|\.zarray|c(\.[0-9]+)*|[0-9]+(\.[0-9]+)*")
_ORBAX_TREE_FILE = re.compile(
    r"_METADATA|_sharding|_strings\.json|checkpoint|manifest\.ocdbt|commit_success\.txt|"
    r"(d|array_metadatas|ocdbt\.process_[0-9]+)/.+"
)
_ORBAX_ITEM_FILES = ("metadata", "data.json", "metrics", "proto.pbtxt", known.ORBAX_SUCCESS)
_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")


def format_of_name(name: str) -> str | None:
    """The format of the checkpoint that a name at the top of a folder is part of, if any."""
    if name.rstrip("/") == layout.MANIFEST or layout.attempt_of_folder(name):
        return "jaxckpt"
    if name in (layout.ZARR_JSON, ".zgroup", ".zarray"):
        return "zarr"
    if name in _ORBAX_TOP:
        return "orbax"
    return "safetensors" if name.lower().endswith((".safetensors", ".safetensors.index.json")) else None


def weights_in(store: Store, format: str, keys: Sequence[str]) -> list[str]:
    """Those of a folder's files that an overwrite in `format` replaces."""
    if format == "safetensors":
        files = _entry(store, INDEX, "weight_map") if INDEX in keys else {}
        listed = {SINGLE, INDEX, *(name for name in files.values() if isinstance(name, str))}
        return [key for key in keys if (key in listed and format_of_name(key)) or _SHARD.fullmatch(key)]
    present = set(keys)
    if format == "zarr":
        return [key for key in keys if _in_hierarchy(key, present)]
    found = {known.ORBAX_STEP, known.ORBAX_SUCCESS}
    items = _entry(store, known.ORBAX_STEP, "item_handlers") if known.ORBAX_STEP in present else {}
    trees = [""] if present & {known.ORBAX_TREE, known.ORBAX_AGGREGATE} else []
    for key in keys:
        item, folder, name = key.partition("/")[0], key[: key.rfind("/") + 1], key.rpartition("/")[2]
        if folder and (item in items or (not items and trees[:1] != [""])):
            if name in (known.ORBAX_TREE, known.ORBAX_AGGREGATE):
                trees.append(folder)
            elif item in items and (name in _ORBAX_ITEM_FILES or GRAIN_FILE.fullmatch(name)):
                found.add(key)
    for tree in dict.fromkeys(trees):
        found.update(_orbax_tree(store, tree, present))
    return [key for key in keys if key in found]


def _in_hierarchy(key: str, present: Collection[str]) -> bool:
    """Whether it is a document or chunk of a Zarr node that the root leads to."""
    *folders, name = key.split("/")
    documents = ("/".join([*folders[:depth], layout.ZARR_JSON]) for depth in range(len(folders) + 1))
    is_own = name == layout.ZARR_JSON or (name.startswith("c") and _ARRAY_FILE.fullmatch(name))
    return bool(is_own) and all(document in present for document in documents)


def _orbax_tree(store: Store, tree: str, keys: Collection[str]) -> Iterator[str]:
    entries = _entry(store, tree + known.ORBAX_TREE, "tree_metadata").values()
    try:
        arrays = {".".join(str(key["key"]) for key in entry["key_metadata"]) for entry in entries}
    except (KeyError, TypeError):
        arrays = set()
    for key in keys:
        if key.startswith(tree):
            inner = key.removeprefix(tree)
            folder, _, name = inner.rpartition("/")
            chunks = re.sub(r"/c(/[0-9]+)+\Z", "", inner)  # Zarr 3's
            if (
                _ORBAX_TREE_FILE.fullmatch(inner)
                or (folder in arrays and _ARRAY_FILE.fullmatch(name))
                or (chunks != inner and chunks in arrays)
            ):
                yield key


def _entry(store: Store, key: str, name: str) -> dict[str, Any]:
    """One object in a JSON file. It is empty if the file is damaged, so that nothing is deleted."""
    try:
        found = (read_object(store, key) or {}).get(name)
    except (CorruptCheckpointError, Malformed):
        return {}
    return found if isinstance(found, dict) else {}
