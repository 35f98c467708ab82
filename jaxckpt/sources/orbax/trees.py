"""Reads one Orbax tree folder: its structure, its strings and scalars, and its arrays' descriptions."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import logging
import re
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.limits import expect, field
from jaxckpt.format.nodes import ArrayRef, Branch, Node, Value
from jaxckpt.options import Options
from jaxckpt.plan.boxes import whole
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import Fill
from jaxckpt.sources.chunked import Scanned, StoredArray, raw_array
from jaxckpt.sources.flax_msgpack import is_reference, scan_flax
from jaxckpt.sources.locations import Extent, InMemory, Location, WholeFile, read_now, reporting_damage
from jaxckpt.sources.names import ORBAX_AGGREGATE, ORBAX_TREE
from jaxckpt.sources.orbax import ocdbt
from jaxckpt.sources.orbax.reader import OrbaxReader
from jaxckpt.sources.orbax.shardings import Shardings
from jaxckpt.sources.orbax.zarr_arrays import ZarrArray, as_described, folder_named, parse_array, settings_of
from jaxckpt.sources.untrusted import (
    Malformed,
    UnreadFormatError,
    brief,
    check_count,
    check_depth,
    inside,
    parse_json,
    parsing,
    read_object,
)
from jaxckpt.storage.base import Store, damaged

_log = logging.getLogger("jaxckpt")

KEY_WORDS = {"threefry2x32": 2, "rbg": 4, "unsafe_rbg": 4}
_EMPTY: dict[str, Node] = {
    "None": Value(None),
    "Dict": Branch("dict", (), ()),
    "List": Branch("list", (), ()),
    "Tuple": Branch("tuple", (), ()),
    "NamedTuple": Branch("tuple", (), ()),
}
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_PYTHON_NUMBERS = ("bool", "int64", "float64", "complex128")
_ZARR_METADATA_BYTES = 2**16

Path = tuple[str | int, ...]


@dataclasses.dataclass
class StepArrays:
    """The arrays of all the items of a step, as they are found."""

    store: Store
    options: Options
    infos: list[ArrayInfo] = dataclasses.field(default_factory=list)
    arrays: list[ZarrArray | StoredArray] = dataclasses.field(default_factory=list)
    shardings: Shardings = dataclasses.field(default_factory=Shardings)
    metadata: Any = None
    absent: dict[str, CheckpointError | None] = dataclasses.field(
        default_factory=dict
    )  # by path from the step

    def leave_out(self, path: str, reason: str, kind: type[CheckpointError] = UnreadFormatError) -> None:
        problem = f"{self.store.url} lists {path}, {reason}."
        _log.warning("%s The rest can be read.", problem)
        self.absent[path] = kind(problem, leaf=path)

    def add(self, info: ArrayInfo, array: ZarrArray | StoredArray) -> ArrayRef:
        self.infos.append(info)
        self.arrays.append(array)
        return ArrayRef(len(self.arrays) - 1)


class _Leaf(NamedTuple):
    """A leaf that is kept apart from the tree's structure."""

    path: str
    name: str  # its keys joined with dots, the name under which Orbax stores it
    kind: str


def read_tree(found: StepArrays, folder: str) -> Node | None:
    """The tree in `folder` ("" or ending with `/`), or None if there is none."""
    store, key = found.store, folder + ORBAX_TREE
    metadata = read_object(store, key)
    if metadata is None:
        key = folder + ORBAX_AGGREGATE
        if not store.exists(key):
            return None
    tree = _Tree(found, folder, metadata or {})
    with parsing(store, key):
        outline = tree.from_aggregate(tree.aggregate().root, ()) if metadata is None else tree.from_metadata()
        return tree.finish(outline)


def read_references(found: StepArrays, key: str, aggregate: Scanned) -> Node:
    """The tree of the msgpack file at `key`, which has been scanned, with the arrays that it refers to."""
    tree = _Tree(found, "", {}, (key, aggregate))
    with parsing(found.store, key):
        return tree.finish(tree.from_aggregate(aggregate.root, ()))


def read_array_item(found: StepArrays, folder: str) -> Node | None:
    """What Orbax's handler for single arrays wrote in `folder`, or None if it wrote nothing there."""
    if not found.store.exists(f"{folder}checkpoint/.zarray"):
        return None
    if (node := read_tree(found, folder)) is not None:
        return node.children[0] if isinstance(node, Branch) and node.keys == ("checkpoint",) else node
    tree = _Tree(found, folder, {})  # older releases wrote the array alone
    kind = "jax.Array" if found.store.exists(folder + "_sharding") else "np.ndarray"
    return tree.finish(tree.leaf((), "checkpoint", kind))


class _Tree:
    """First builds an outline of dicts, lists and `_Leaf`s, and then opens all those leaves at once."""

    def __init__(
        self,
        found: StepArrays,
        folder: str,
        metadata: dict[str, Any],
        scanned: tuple[str, Scanned] | None = None,
    ) -> None:
        self._found, self._store, self._folder, self._metadata = found, found.store, folder, metadata
        self._leaves: dict[str, _Leaf] = {}
        self._aggregate_key = scanned[0] if scanned else folder + ORBAX_AGGREGATE
        self._aggregate: Scanned | None = scanned[1] if scanned else None
        self._aggregated_paths: set[tuple[str, ...]] = set()
        self._settings: dict[_Leaf, dict[str, Any]] = {}
        self._children: dict[int, dict[str, Node]] = {}
        self._databases: dict[str, dict[bytes, Extent | InMemory] | None] = {}

    def from_metadata(self) -> Any:
        entries = field(self._metadata, "tree_metadata", dict)
        check_count(len(entries))
        if self._metadata.get("custom_metadata") and self._found.metadata is None:
            self._found.metadata = self._metadata["custom_metadata"]
        top: dict[Any, Any] = {}
        for entry in entries.values():
            path = tuple(map(_key, field(entry, "key_metadata", list)))
            check_depth(len(path))
            value = field(entry, "value_metadata", dict)
            kind = field(value, "value_type", str)
            if kind in _EMPTY:
                _insert(top, path, _EMPTY[kind])
            elif value.get("skip_deserialize"):
                _insert(top, path, self.from_aggregate(self._aggregated(path), path))
            else:
                _insert(top, path, self.leaf(path, ".".join(map(str, path)), kind))
        return top.get(None, {})

    def aggregate(self) -> Scanned:
        if self._aggregate is None:
            key = self._aggregate_key
            if not self._store.exists(key):
                raise Malformed(f"keeps leaves in the file {ORBAX_AGGREGATE!r} beside it, which is missing")
            self._aggregate = scan_flax(self._store, self._found.options, key)
        return self._aggregate

    def from_aggregate(self, node: Node, path: Path) -> Any:
        if isinstance(node, ArrayRef):
            info, extents = self.aggregate().arrays[node.array], self.aggregate().extents[node.array]
            return self._found.add(
                info, raw_array(info, [e._replace(key=self._aggregate_key) for e in extents])
            )
        if isinstance(node, Value):
            return (
                self.leaf(path, node.value.partition("://")[2], "np.ndarray") if is_reference(node) else node
            )
        if is_reference(node):
            settings, file = settings_of(node), self._store.where(self._aggregate_key)
            leaf = self.leaf(path, folder_named(settings, "/".join(map(str, path)), file), "np.ndarray")
            self._settings[leaf] = settings
            return leaf
        children = [self.from_aggregate(c, (*path, key)) for key, c in zip(node.keys, node.children)]
        return node._replace(children=tuple(children))

    def leaf(self, path: Path, name: str, kind: str) -> _Leaf:
        leaf = _Leaf(self._folder + "/".join(map(str, path)), name, kind)
        if (other := self._leaves.setdefault(name, leaf)) is not leaf:
            raise Malformed(f"stores both {brief(other.path)} and {brief(leaf.path)} under {brief(name)}")
        return leaf

    def finish(self, outline: Any) -> Node:
        nodes = self._strings([leaf for leaf in self._leaves.values() if leaf.kind == "string"])
        arrays = self._open([leaf for leaf in self._leaves.values() if leaf.kind != "string"])
        for leaf, settings in self._settings.items():
            version = self._child(self.aggregate().root, "version")
            arrays[leaf] = as_described(arrays[leaf], settings, version, leaf.path)
        numbers = {
            leaf: array
            for leaf, array in arrays.items()
            if leaf.kind == "scalar" and not array.shape and array.dtype.name in _PYTHON_NUMBERS
        }
        nodes |= self._numbers(numbers)
        infos = self._describe({leaf: array for leaf, array in arrays.items() if leaf not in numbers})
        nodes |= {leaf: self._found.add(info, arrays[leaf]) for leaf, info in infos.items()}
        if (root := _node(outline, nodes)) is None:
            raise Malformed("has one leaf, which a custom Orbax handler wrote")
        return root

    def _aggregated(self, path: Path) -> Node:
        if (texts := tuple(map(str, path))) in self._aggregated_paths:
            raise Malformed(f"lists {brief(path)} twice")
        self._aggregated_paths.add(texts)
        node = self.aggregate().root
        for key in path:
            if (child := self._child(node, str(key))) is None:
                raise Malformed(f"lists {brief(path)}, which the file {ORBAX_AGGREGATE!r} lacks")
            node = child
        return node

    def _child(self, node: Node, key: str) -> Node | None:
        if isinstance(node, Branch) and id(node) not in self._children:
            self._children[id(node)] = dict(zip(map(str, node.keys), node.children))
        return self._children.get(id(node), {}).get(key)

    def _strings(self, leaves: list[_Leaf]) -> dict[_Leaf, Node]:
        key = self._folder + "_strings.json"
        strings = read_object(self._store, key) if leaves else None
        nodes: dict[_Leaf, Node] = {}
        for leaf in leaves:
            value: Any = strings
            for part in leaf.name.split("/"):  # Orbax uses the name as a JSON pointer
                value = (
                    value.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
                )
            if not isinstance(value, str):
                raise damaged(self._store, key, leaf.path, "is missing, or does not hold it")
            nodes[leaf] = Value(value)
        return nodes

    def _open(self, leaves: list[_Leaf]) -> dict[_Leaf, ZarrArray]:
        if not leaves:
            return {}
        if self._database("") is None and self._metadata.get("use_ocdbt"):
            raise damaged(self._store, self._folder + ocdbt.MANIFEST, leaves[0].path, "is missing")
        if self._database("") is None:
            arrays = concurrently(self._array, leaves, self._found.options)
        else:  # the index holds small values itself
            arrays = [self._array(leaf) for leaf in leaves]
        return {leaf: array for leaf, array in zip(leaves, arrays) if array is not None}

    def _database(self, below: str) -> dict[bytes, Extent | InMemory] | None:
        if below not in self._databases:
            self._databases[below] = ocdbt.read_index(self._store, self._folder + below, self._found.options)
        return self._databases[below]

    def _array(self, leaf: _Leaf) -> ZarrArray | None:
        file = "zarr.json" if self._metadata.get("use_zarr3") else ".zarray"
        below, name = "", leaf.name
        database = self._database("")
        if not self._metadata and "/" in name:
            # Orbax 0.2 made a database of its own for a name such as "layer/w".
            outer, _, last = inside(name).rpartition("/")
            if (own := self._database(outer + "/")) is not None:
                below, name, database = outer + "/", last, own
        if name and database is None:
            inside(name.removesuffix("/"))
        prefix = name.removesuffix("/") + "/" if name else ""
        where = self._folder + below + prefix

        def lookup(key: str) -> Location | None:
            return WholeFile(where + key) if database is None else database.get((prefix + key).encode())

        location = lookup(file)
        if isinstance(location, WholeFile):
            location = location.located(self._store, _ZARR_METADATA_BYTES)
        if location is None and leaf.kind not in _ARRAYS:
            self._found.leave_out(leaf.path, f"which a custom Orbax handler wrote, as {brief(leaf.kind)}")
            return None
        if location is None:
            key = where + file if database is None else self._folder + below + ocdbt.MANIFEST
            raise damaged(
                self._store, key, leaf.path, "is missing" if database is None else "does not list it"
            )
        complete = bool(self._metadata.get("store_array_data_equal_to_fill_value"))
        with parsing(self._store, location.key), reporting_damage(self._store, leaf.path):
            text = read_now(self._store, location.part(0, min(location.length, _ZARR_METADATA_BYTES)))
            return parse_array(parse_json(text), brief(leaf.path), where, lookup, complete=complete)

    def _numbers(self, arrays: dict[_Leaf, ZarrArray]) -> dict[_Leaf, Node]:
        """Python numbers belong to a tree's description, but Orbax stores them as arrays."""
        if not arrays:
            return {}
        values = {leaf: np.empty((), array.dtype) for leaf, array in arrays.items()}
        fills = [Fill(i, leaf.path, [(whole(()), value)]) for i, (leaf, value) in enumerate(values.items())]
        reader = OrbaxReader(self._store, list(arrays.values()), self._found.options)
        try:
            reader.fill(fills).result()
        finally:
            reader.close()
        return {leaf: Value(value.item()) for leaf, value in values.items()}

    def _describe(self, arrays: dict[_Leaf, ZarrArray]) -> dict[_Leaf, ArrayInfo]:
        on_devices = {leaf.name: array for leaf, array in arrays.items() if leaf.kind == "jax.Array"}
        impls = self._key_impls({n: a for n, a in on_devices.items() if a.dtype == np.uint32 and a.shape})
        key = self._folder + "_sharding"
        shardings = (read_object(self._store, key) if on_devices else None) or {}
        infos = {}
        with parsing(self._store, key):
            for leaf, array in arrays.items():
                info = ArrayInfo(array.shape, array.dtype)
                if leaf.kind == "scalar" and not array.shape:
                    info = info._replace(kind="scalar")
                elif leaf.kind == "jax.Array":
                    info = info._replace(kind="jax", key_impl=impls.get(leaf.name))
                    # The first releases with this file did not encode its keys.
                    encoded = base64.urlsafe_b64encode(leaf.name.encode()).decode()
                    if (text := shardings.get(encoded, shardings.get(leaf.name))) is not None:
                        spec = self._found.shardings.spec(
                            expect(text, str, "a sharding"), len(info.leaf_shape)
                        )
                        info = info._replace(spec=spec)
                infos[leaf] = info
        return infos

    def _key_impls(self, candidates: dict[str, ZarrArray]) -> dict[str, str]:
        """Which of these arrays are PRNG keys. Each process lists those that it wrote."""
        impls = {}
        for process in itertools.count():
            key = f"{self._folder}array_metadatas/process_{process}"
            if not candidates or (listing := read_object(self._store, key)) is None:
                break
            with parsing(self._store, key):
                before = len(candidates)
                for entry in listing["array_metadatas"]:
                    notes = field(entry, "array_metadata", dict)
                    name, extra = notes["param_name"], notes.get("ext_metadata") or {}
                    array = candidates.pop(name, None)
                    if array and (impl := expect(extra, dict, "ext_metadata").get("random_key_impl")):
                        impls[name] = _key_impl(expect(impl, str, "a PRNG implementation"), name, array)
            # A server that cannot list might answer to every name.
            if process >= 2**12 and len(candidates) == before:
                break
        return impls


def _key_impl(text: str, name: str, array: ZarrArray) -> str:
    # Under older JAX this was the repr of an object, with the name in quotes.
    found = re.fullmatch(r"(?:PRNGSpec\()?'?(\w{1,64})'?\)?", text)
    if not found or KEY_WORDS.get(found[1], array.shape[-1]) != array.shape[-1]:
        raise Malformed(f"calls {brief(name)} a PRNG key of type {brief(text)}, which it cannot be")
    return found[1]


def _key(entry: Any) -> str | int:
    key = entry["key"]
    if type(key) not in (str, int) or entry["key_type"] not in (1, 2):
        raise Malformed(f"has {brief(entry)} for a key")
    return int(key) if entry["key_type"] == 1 else str(key)


def _insert(top: dict[Any, Any], path: Path, leaf: Any) -> None:
    """Put a leaf in nested dicts, whose root is `top[None]`. A partial save leaves empty nodes behind."""
    parent: Any = top
    last: str | int | None = None
    for key in path:
        if last not in parent or _is_empty(parent[last]):
            parent[last] = {}
        parent, last = parent[last], key
        if not isinstance(parent, dict):
            raise Malformed(f"lists {brief(path)} below another leaf")
    if last not in parent or _is_empty(parent[last]):
        parent[last] = leaf
    elif not _is_empty(leaf):
        raise Malformed(f"lists {brief(path)} twice")


def _is_empty(outline: Any) -> bool:
    return any(outline is empty for empty in _EMPTY.values())


def _node(outline: Any, nodes: dict[_Leaf, Node]) -> Node | None:
    """The outline with its leaves in place. None is a leaf that was left out."""
    if isinstance(outline, _Leaf):
        return nodes.get(outline)
    if isinstance(outline, Branch):
        children = [_node(child, nodes) or Value(None) for child in outline.children]
        return outline._replace(children=tuple(children))
    if not isinstance(outline, dict):
        return outline  # type: ignore[no-any-return]
    found = {key: node for key, child in outline.items() if (node := _node(child, nodes)) is not None}
    if found and found.keys() == set(range(len(found))):
        return Branch("list", tuple(range(len(found))), tuple(found[i] for i in range(len(found))))
    return Branch("dict", tuple(found), tuple(found.values()))
