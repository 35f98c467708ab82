"""Divides a tree into the items of an Orbax step, as its run's Orbax steps or its trainer would."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxckpt.converting.orbax_tree import Entry, Folder, entries_of, is_folder_name
from jaxckpt.errors import StorageError, UnsupportedTypeError
from jaxckpt.format.nodes import MAPPINGS, SEQUENCES, WRAPPERS, ArrayRef, Branch, Node, Value
from jaxckpt.format.paths import key_text
from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.names import (
    GRAIN_STATE,
    ORBAX_STEP,
    ORBAX_SUCCESS,
    UNFINISHED,
    is_orbax_temporary,
    step_of,
)
from jaxckpt.sources.untrusted import read_object
from jaxckpt.storage.base import Store

_HANDLERS = "orbax.checkpoint._src.handlers"
TREE_HANDLER = f"{_HANDLERS}.standard_checkpoint_handler.StandardCheckpointHandler"
JSON_HANDLER = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"
METRICS = "metrics"
_TREES = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler")
_JSON_FILES = {"JsonCheckpointHandler": "metadata", "JsonHandler": "data.json"}
_V1_HANDLERS = "orbax.checkpoint.experimental.v1._src.handlers"
_STATEFUL_HANDLER = f"{_V1_HANDLERS}.stateful_checkpointable_handler.StatefulCheckpointableHandler"
# The items that Tunix and MaxText save, the one that is always there first.
_TRAINERS = (
    {"model_params": TREE_HANDLER, "optimizer_state": TREE_HANDLER},
    {"items": TREE_HANDLER, "iter": _STATEFUL_HANDLER},
)
_V1_ITEM = "state"  # what the manager of Orbax's v1 API loads


class Item(NamedTuple):
    name: str
    handler: str
    path: str  # in the tree
    node: Node


def handlers_beside(steps: Iterable[Store], options: Options) -> dict[str, str]:
    """The handler of each item in the latest Orbax step that lies beside one of `steps`."""
    for step in steps:
        if step_of(os.path.basename(step.url)) is None:
            continue
        run = step.above()
        try:
            names = [name for name in run.list(depth=1) or () if name.endswith("/")]
        except StorageError as error:
            if error.errno != errno.EACCES:  # a step may be open to someone who cannot list its run
                raise
            continue
        ordered = sorted(((n, name) for name in names if (n := step_of(name)) is not None), reverse=True)
        for start in range(0, len(ordered), REQUESTS):
            keys = [name + ORBAX_STEP for _, name in ordered[start : start + REQUESTS]]
            for key, there in zip(keys, concurrently(run.exists, keys, options)):
                if there and isinstance(found := (read_object(run, key) or {}).get("item_handlers"), dict):
                    return {item: str(found[item] or TREE_HANDLER) for item in found if item != METRICS}
    return {}


def items_of(root: Node, name: str | None, beside: Mapping[str, str]) -> list[Item]:
    """`root` as the one item `name`, or else divided so as to undo what reading such a step does."""
    if name is not None:
        return [Item(name, next((t[name] for t in _TRAINERS if name in t), TREE_HANDLER), "", root)]
    keys = set(root.keys) if isinstance(root, Branch) and root.kind in MAPPINGS else set()
    for trainer in _TRAINERS:
        main = next(iter(trainer))
        if main in keys and keys <= trainer.keys() and (main in beside or not beside):
            beside = {**trainer, **beside}
    if not (isinstance(root, Branch) and _names_items(root, beside)):
        name = next(iter(beside)) if len(beside) == 1 else "default" if "default" in beside else _V1_ITEM
        return [Item(name, beside.get(name, TREE_HANDLER), "", root)]
    items = []
    for key, child in zip(map(key_text, root.keys), root.children):
        usual = TREE_HANDLER if isinstance(child, Branch) and child.children else JSON_HANDLER
        items.append(Item(key, beside.get(key, usual), key, child))
    return items


def add_items(folder: Folder, items: Iterable[Item], metadata: Any) -> dict[str, str]:
    """Returns the handler of each."""
    used: dict[str, str] = {}
    for name, handler, path, node in items:
        taken = name in (METRICS, ORBAX_STEP, ORBAX_SUCCESS, UNFINISHED, *used)
        if taken or not is_folder_name(name) or is_orbax_temporary(name):
            raise _unfit(path, f"cannot be an item named {name!r}")
        used[name] = handler
        _add_item(folder, name, handler, node, path, metadata)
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
        folder.documents |= {f"{name}/{file}": text for file, text in grain_files(node, path).items()}
    else:
        raise _unfit(path, f"cannot be written as {handler} wrote the item {name!r} of this run")


def grain_files(node: Node, path: str) -> dict[str, bytes]:
    """Each process's file. A state that was loaded and saved with no `Stateful` still has those names."""
    if isinstance(node, Branch) and node.keys and all(GRAIN_STATE.fullmatch(str(key)) for key in node.keys):
        return {file: _text(state, path) for file, state in zip(node.keys, node.children)}
    states = node.children if isinstance(node, Branch) and node.kind == "per_process" else [node]
    return {f"process_{i}-of-{len(states)}.json": _text(state, path) for i, state in enumerate(states)}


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
