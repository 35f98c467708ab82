"""Divides a tree into the items of an Orbax step, following the existing Orbax steps of its run."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from jaxckpt.converting.destination import UNFINISHED
from jaxckpt.converting.orbax_tree import Entry, Folder, entries_of, is_folder_name
from jaxckpt.errors import StorageError, UnsupportedTypeError
from jaxckpt.format.nodes import GRAIN_FILE, MAPPINGS, SEQUENCES, WRAPPERS, ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import key_text
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.names import ORBAX_STEP, ORBAX_SUCCESS, is_orbax_temporary, step_of
from jaxckpt.sources.untrusted import read_object
from jaxckpt.storage.locate import open_store

_HANDLERS = "orbax.checkpoint._src.handlers"
TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
JSON_HANDLER = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"
METRICS = "metrics"
_TREES = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")
_JSON_FILES = {"JsonCheckpointHandler": "metadata", "JsonHandler": "data.json"}
_AT_ONCE = 32


def handlers_beside(steps: Iterable[str], options: Options) -> dict[str, str]:
    """The handler of each item in the latest Orbax step that lies beside one of the URLs `steps`."""
    for url in steps:
        folder, name = os.path.split(url)
        if step_of(name) is None:
            continue
        run = open_store(folder, options)
        try:
            names = [name for name in run.list(depth=1) or () if name.endswith("/")]
        except StorageError as error:
            if error.errno != errno.EACCES:  # a step may be open to someone who cannot list its run
                raise
            continue
        ordered = sorted(((n, name) for name in names if (n := step_of(name)) is not None), reverse=True)
        for start in range(0, len(ordered), _AT_ONCE):
            keys = [name + ORBAX_STEP for _, name in ordered[start : start + _AT_ONCE]]
            for key, there in zip(keys, concurrently(run.exists, keys, options)):
                if there and isinstance(found := (read_object(run, key) or {}).get("item_handlers"), dict):
                    return {item: str(found[item] or TREE_HANDLER) for item in found if item != METRICS}
    return {}


def add_items(
    folder: Folder, root: Node, handlers: Mapping[str, str], divide: bool, metadata: Any
) -> dict[str, str]:
    """Add `root` as items, and return the handler of each. This undoes what reading such a step does."""
    items = [(next(iter(handlers)) if len(handlers) == 1 else "default", "", root)]
    if divide and isinstance(root, Branch) and _names_items(root, handlers):
        items = [(key_text(key), key_text(key), child) for key, child in zip(root.keys, root.children)]
    used: dict[str, str] = {}
    for name, path, node in items:
        taken = name in (METRICS, ORBAX_STEP, ORBAX_SUCCESS, UNFINISHED, *used)
        if taken or not is_folder_name(name) or is_orbax_temporary(name):
            raise _unfit(path, f"cannot be an item named {name!r}")
        is_tree = not path or (isinstance(node, Branch) and node.children)
        used[name] = handlers.get(name, TREE_HANDLER if is_tree else JSON_HANDLER)
        _add_item(folder, name, used[name], node, path, metadata)
    return used


def _names_items(root: Branch, handlers: Mapping[str, str]) -> bool:
    """Whether the top keys are the items' names. A step with one item is usually loaded without its name."""
    if root.kind not in MAPPINGS or handlers.keys().isdisjoint(root.keys):
        return False
    return len(handlers) > 1 or (len(root.keys) == 1 and "default" not in handlers)


def _add_item(folder: Folder, name: str, handler: str, node: Node, path: str, metadata: Any) -> None:
    kind = handler.rpartition(".")[2]
    if kind in _TREES:
        folder.add_tree(f"{name}/", entries_of(node, path), metadata)
    elif kind in _JSON_FILES:
        folder.add_json(f"{name}/{_JSON_FILES[kind]}", _json(node, path))
    elif kind == "ArrayCheckpointHandler" and not isinstance(node, Branch):
        folder.add_tree(f"{name}/", [Entry(path, ("checkpoint",), node)])
    elif kind == "JaxRandomKeyCheckpointHandler" and isinstance(node, ArrayRef):
        typed = folder.infos[node.array].key_impl is not None
        folder.add_tree(f"{name}/jax_random_key/", [Entry(path, ("checkpoint",), node)], keys=False)
        folder.add_json(f"{name}/jax_random_key_metadata/metadata", {"typed": typed})
    elif kind in ("ProtoCheckpointHandler", "ProtoHandler") and isinstance(node, Value):
        folder.documents[f"{name}/proto.pbtxt"] = _text(node, path)
    elif "grain" in handler.split(".") or kind == "StatefulCheckpointableHandler":
        folder.documents |= {f"{name}/{file}": _text(state, path) for file, state in _grain_states(node)}
    else:
        raise _unfit(path, f"cannot be written as {handler} wrote the item {name!r} of this run")


def _grain_states(node: Node) -> Iterable[tuple[str, Node]]:
    """Each process's file. A state that was loaded and saved with no `Stateful` still has those names."""
    if isinstance(node, Branch) and node.keys and all(GRAIN_FILE.fullmatch(str(key)) for key in node.keys):
        return zip(node.keys, node.children)
    states = node.children if isinstance(node, Branch) and node.kind == "per_process" else [node]
    return [(f"process_{i}-of-{len(states)}.json", state) for i, state in enumerate(states)]


def _text(node: Node, path: str) -> bytes:
    if isinstance(node, Value) and isinstance(node.value, str | bytes):
        return node.value.encode() if isinstance(node.value, str) else node.value
    return json.dumps(_json(node, path)).encode()


def _json(node: Node, path: str) -> Any:
    if isinstance(node, Branch):
        children = [_json(child, path) for child in node.children]
        if node.kind in WRAPPERS:
            return children[0]
        if node.kind in SEQUENCES:
            return children
        if len(found := dict(zip(map(key_text, node.keys), children))) == len(children):
            return found
    elif isinstance(node, Value) and isinstance(node.value, int | float | str | None):
        return node.value
    raise _unfit(path, "would be a JSON item, but holds an array or something else that JSON lacks")


def _unfit(path: str, problem: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{f'`{path}`' if path else 'The tree'} {problem}.",
        remedy="Leave it out with select=, or write the whole tree as one item, to STEP/NAME.",
        leaf=path,
    )
