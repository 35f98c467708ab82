"""The files of one tree as Orbax lays it out without OCDBT: a Zarr 2 folder for each leaf, and JSON."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import compression
from jaxckpt.format.arrays import ArrayInfo, Shape, Spec
from jaxckpt.format.dtypes import EXTENDED, is_numeric
from jaxckpt.format.nodes import SEQUENCES, WRAPPERS, ArrayRef, Branch, Node, Placeholder, revived
from jaxckpt.format.paths import joined, key_text
from jaxckpt.plan.writes import Grid
from jaxckpt.reporting.text import shortened
from jaxckpt.sources.names import ORBAX_AGGREGATE, ORBAX_STEP, ORBAX_SUCCESS, ORBAX_TREE, UNFINISHED
from jaxckpt.tree.flax import without_empty_states

_SHARDINGS, _STRINGS, _ARRAYS = "_sharding", "_strings.json", "array_metadatas"
_RESERVED = frozenset({
    ORBAX_AGGREGATE, ORBAX_STEP, ORBAX_SUCCESS, ORBAX_TREE, _SHARDINGS, _STRINGS, _ARRAYS, UNFINISHED,
    "manifest.ocdbt", "orbax.checkpoint", "manifest.msgpack",
})  # fmt: skip
# What a filesystem, a bucket or tensorstore does not take as a part of a path.
_BAD_PART = re.compile(r"\.{0,2}|.*\.__lock|.*[\x00-\x1f\x7f\ud800-\udfff].*", re.DOTALL)
_LONGEST_PART, _LONGEST_NAME = 255, 800
# tensorstore, through which Orbax reads, lacks these.
_NO_DTYPE = frozenset({"float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "uint2", "uint4"})
_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_ARRAY_TYPES = {"jax": "jax.Array", "numpy": "np.ndarray"}
_EMPTY_TYPES = {"list": "List", "tuple": "Tuple", "namedtuple": "None"}


class Entry(NamedTuple):
    """A leaf or an empty container."""

    path: str  # as jaxckpt shows it
    keys: tuple[str | int, ...]  # as Orbax has them: an int is a position in a sequence
    node: Node

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))


@dataclasses.dataclass
class Folder:
    """What is to be written: the arrays, which are streamed, and all other files."""

    infos: Sequence[ArrayInfo]
    grids: Sequence[Grid]
    compressed: bool
    arrays: dict[str, int] = dataclasses.field(default_factory=dict)  # by folder, positions in `infos`
    documents: dict[str, bytes] = dataclasses.field(default_factory=dict)
    functions: list[str] = dataclasses.field(default_factory=list)  # the paths that are written as None

    def add_json(self, key: str, value: Any) -> None:
        self.documents[key] = json.dumps(value).encode()

    def add_tree(
        self, prefix: str, entries: Sequence[Entry], metadata: Any = None, keys: bool = True
    ) -> None:
        """Add a tree whose files start with `prefix`. Without `keys`, a PRNG key is only its data."""
        described, shardings, listed = {}, {}, []
        strings: dict[str, Any] = {}
        for entry in entries:
            name, node = entry.name, entry.node
            kind = self._type_of(entry)
            if isinstance(node, ArrayRef):
                info, chunk = self.infos[node.array], self.grids[node.array].chunk_shape
                self.arrays[prefix + name] = node.array
                self.add_json(f"{prefix}{name}/.zarray", _zarray(info, chunk, self.compressed))
                if info.kind == "jax":
                    shardings[base64.urlsafe_b64encode(name.encode()).decode()] = _sharding(info.spec)
                    extra = {"random_key_impl": info.key_impl} if info.key_impl and keys else None
                    notes = {"write_shape": chunk, "chunk_shape": chunk, "ext_metadata": extra}
                    listed.append({"array_metadata": {"param_name": name, **notes}})
            elif isinstance(node, Branch):
                pass
            elif type(node.value) in _NUMBERS:
                value = np.array(node.value, _NUMBERS[type(node.value)])
                self.add_json(f"{prefix}{name}/.zarray", _zarray(ArrayInfo((), value.dtype), (), False))
                self.documents[f"{prefix}{name}/{chunk_name(())}"] = value.tobytes()
            elif kind == "string":
                *outer, last = name.split("/")  # Orbax uses the name as a JSON pointer
                inner = strings
                for part in outer:
                    inner = inner.setdefault(part, {})
                inner[last] = node.value
            described[str(tuple(map(str, entry.keys)))] = {
                "key_metadata": [{"key": str(k), "key_type": 1 if type(k) is int else 2} for k in entry.keys],
                "value_metadata": {"value_type": kind, "skip_deserialize": not _is_stored(node)},
            }
        for file, content in (
            (_SHARDINGS, shardings),
            (_STRINGS, strings),
            (f"{_ARRAYS}/process_0", listed and {_ARRAYS: listed}),
        ):
            if content:
                self.add_json(prefix + file, content)
        settings = {"use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
        self.add_json(
            prefix + ORBAX_TREE, {"tree_metadata": described, **settings, "custom_metadata": metadata}
        )

    def _type_of(self, entry: Entry) -> str:
        """Orbax's name for the type of a leaf."""
        node = entry.node
        if isinstance(node, Branch):
            return _EMPTY_TYPES.get(node.kind, "Dict")
        if isinstance(node, ArrayRef):
            info = self.infos[node.array]
            if not is_numeric(info.dtype) or info.dtype.name in _NO_DTYPE:
                raise unfit(entry.path, f"has the dtype {info.dtype}")
            return _scalar_type(info.dtype) if info.kind == "scalar" else _ARRAY_TYPES[info.kind]
        value = node.value
        if isinstance(value, Placeholder):
            self.functions.append(entry.path)
        if not _is_stored(node):
            return "None"
        if type(value) is str:
            if re.search("[\ud800-\udfff]", value):
                raise unfit(entry.path, "is text that is not valid Unicode")
            return "string"
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise unfit(entry.path, "is an integer of more than 64 bits")
        if type(value) not in _NUMBERS:
            raise unfit(entry.path, f"is of type {type(revived(value)).__name__}")
        return _scalar_type(np.dtype(_NUMBERS[type(value)]))


def _scalar_type(dtype: np.dtype[Any]) -> str:
    """Orbax turns a scalar into a bool, int or float, and fails on any other."""
    return "scalar" if dtype.kind in "biuf" and dtype.name not in EXTENDED else "np.ndarray"


def chunk_name(cell: Shape) -> str:
    return ".".join(map(str, cell)) or "0"


def entries_of(root: Node, path: str) -> list[Entry]:
    """The tree at `path` as JAX flattens it for Orbax. Refuses names that Orbax could not tell apart."""
    entries = list(_flatten(root, path, (), None))
    if not entries or not entries[0].keys:
        raise _misnamed(path, "is not a container with something in it, which is all that Orbax stores")
    stored: dict[str, Entry] = {}
    for entry in entries:
        if _is_stored(entry.node):
            _check_name(entry)
            if (other := stored.setdefault(entry.name, entry)) is not entry:
                raise _misnamed(
                    entry.path, f"and {_shown(other.path)} are both {_shown(entry.name)} to Orbax"
                )
    for name, entry in stored.items():
        while name := name.rpartition("/")[0]:
            if name in stored:
                raise _misnamed(entry.path, f"would be stored inside {_shown(stored[name].path)} by Orbax")
    return entries


def unfit(path: str, problem: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{_shown(path)} {problem}, which Orbax cannot hold.",
        remedy=f'Save it as another type, or leave it out with select="!{path}".',
        leaf=path,
    )


def _flatten(node: Node, path: str, keys: tuple[str | int, ...], ties: set[int] | None) -> Iterator[Entry]:
    """`ties` has the variables met so far in an NNX state, which lists each only under its first path."""
    if not isinstance(node, Branch) or not node.children:
        yield Entry(path, keys, node)
    elif node.kind in WRAPPERS:
        if ties is not None and "tie" in node.info:
            if node.info["tie"] in ties:
                return
            ties.add(node.info["tie"])
        yield from _flatten(
            node.children[0], path, keys if node.kind == "registered" else (*keys, "value"), ties
        )
    else:
        items = list(zip(node.keys, node.children))
        if node.kind == "state":
            node, ties = without_empty_states(node), set() if ties is None else ties
            items = sorted(zip(node.keys, node.children), key=lambda item: _order(item[0]))
            if not items:
                yield Entry(path, keys, node)
        numbered = node.kind in SEQUENCES or (node.kind == "object" and node.keys == (*range(len(items)),))
        seen = set()
        for key, child in items:
            below, theirs = joined(path, key_text(key)), key if numbered else str(revived(key))
            if theirs in seen:
                raise _misnamed(below, "is one of two keys that read the same, and Orbax keeps keys as text")
            seen.add(theirs)
            yield from _flatten(child, below, (*keys, theirs), ties)


def _order(key: Any) -> tuple[bool, Any]:
    return (False, key) if type(key) is int else (True, key_text(key))


def _is_stored(node: Node) -> bool:
    if isinstance(node, ArrayRef | Branch):
        return isinstance(node, ArrayRef)
    return node.value is not None and not isinstance(node.value, Placeholder)


def _check_name(entry: Entry) -> None:
    name = entry.name
    parts = name.split("/")
    if not isinstance(entry.node, ArrayRef | Branch) and type(entry.node.value) is str:
        if re.search("[~\ud800-\udfff]", name):
            raise _misnamed(entry.path, "is text with a name under which Orbax could not find it")
    elif parts[0] in _RESERVED:
        raise _misnamed(entry.path, f"would take the place of the checkpoint's own {parts[0]}")
    elif not all(map(is_folder_name, parts)) or len(name.encode()) > _LONGEST_NAME:
        raise _misnamed(entry.path, "has a name that is not a valid folder name, which Orbax needs")


def is_folder_name(name: str) -> bool:
    return "/" not in name and not _BAD_PART.fullmatch(name) and len(name.encode()) <= _LONGEST_PART


def _misnamed(path: str, problem: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"{_shown(path)} {problem}.",
        remedy="Give it another path with rename=.",
        leaf=path,
    )


def _shown(path: str) -> str:
    return f"`{shortened(path, 300)}`" if path else "The tree"


def _zarray(info: ArrayInfo, chunk: Shape, compressed: bool) -> dict[str, Any]:
    return {
        "zarr_format": 2,
        "shape": info.shape,
        "chunks": chunk,
        "dtype": info.dtype.name if info.dtype.name in EXTENDED else info.dtype.str,
        "compressor": {"id": "zstd", "level": compression.LEVEL} if compressed else None,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "dimension_separator": ".",
    }


def _sharding(spec: Spec | None) -> str:
    """The sharding that Orbax restores the array with if it is given no target.

    It is always a mesh, because Orbax's record for a single device names a platform, which is unknown here.
    """
    spec = spec if spec is not None and not spec.mesh.local else Spec()
    mesh = spec.mesh
    sharding: dict[str, Any] = {
        "sharding_type": "NamedSharding",
        "shape": mesh.sizes,
        "axis_names": mesh.names,
        "axis_types": [f"AxisType.{kind.capitalize()}" for kind in mesh.types],
        "partition_spec": spec.partition if mesh.names else (),
    }
    if not mesh.names or not mesh.whole:  # otherwise Orbax takes all the devices, whatever their numbers
        sharding["device_mesh"] = {"mesh": [{"id": i} for i in range(math.prod(mesh.sizes))]}
    return json.dumps(sharding)
