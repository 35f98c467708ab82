"""Turns a tree into its description and its arrays, and refuses anything that could not be loaded again."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format import limits
from jaxckpt.format.dtypes import dtype_name
from jaxckpt.format.node_codec import plain_copy, stored_size
from jaxckpt.format.nodes import (
    BASIC,
    NOT_A_VALUE,
    SEQUENCES,
    WRAPPERS,
    ArrayRef,
    Branch,
    Node,
    Placeholder,
    Value,
    class_name,
    recorded,
    recorded_key,
    with_parts,
)
from jaxckpt.format.paths import joined, key_text
from jaxckpt.reporting.text import size_text
from jaxckpt.tree import flax, stateful, static
from jaxckpt.tree.containers import (
    BY_CLASS,
    Container,
    PerProcess,
    Unsupported,
    is_abstract,
    is_array,
    is_instance,
    own_flatten,
    split_dataclass,
    split_equinox_state,
    split_mapping,
    split_pytree,
)

Texts = tuple[str, ...]


class Description(NamedTuple):
    root: Node
    arrays: list[Any]  # the tree's own jax.Array, np.ndarray and np.generic leaves
    keys: list[Texts]  # for each array, the text of each key of its first path
    shared: int  # how many arrays are outside any PerProcess; those come first
    left_out: static.Checksums  # of the state that is not saved, which `root` records too


def describe(tree: Any, process: int = 0, metadata: Any = None) -> Description:
    """Raises UnsupportedTypeError, with the path and the remedy, for what cannot be saved.

    `process` is this process's index, which is a key in the paths under a PerProcess. `metadata` takes
    room in the same manifest.
    """
    walk = _Walk(process, stored_size(plain_copy(metadata)))
    root = walk.node(tree, (), 0, 0)
    shared = len(walk.arrays)
    if walk.parts:
        # These come last, so that all processes number the other arrays alike.
        parts, walk.in_part = iter(walk.parts), True

        def next_part() -> tuple[Node]:
            walk.seen.clear()
            return (walk.node(*next(parts)),)

        root = with_parts(root, next_part)
    return Description(root, walk.arrays, walk.keys, shared, walk.left_out)


def split(x: Any) -> Container | None:
    """The top level of `x`, or None for a leaf."""
    cls = type(x)
    if cls is dict:
        return split_mapping("dict", x, dict)
    if cls is list or cls is tuple:
        return Container(cls.__name__, range(len(x)), x, cls)
    if cls in BASIC:
        return None
    if (custom := BY_CLASS.get(cls)) is not None:
        return Container(
            "registered", (), (custom.encode(x),), lambda c: custom.decode(c[0]), {"name": custom.name}
        )
    if is_array(x) or cls is Placeholder or recorded(x) is not NOT_A_VALUE:
        return None
    if cls is collections.OrderedDict:
        return split_mapping("ordered_dict", x, cls)
    if cls is PerProcess:
        reshard = x.reshard
        return Container("per_process", (0,), (x.value,), lambda c: PerProcess(c[0], reshard))
    if cls is stateful.Stateful:
        return Container("", (), (stateful.state_of(x.obj),), lambda _: x)
    if isinstance(x, tuple) and hasattr(cls, "_fields"):
        rebuild = functools.partial(tuple.__new__, cls)
        return own_flatten(x, Container("namedtuple", cls._fields, x, rebuild, {"class": class_name(cls)}))
    return flax.split(x, split) or split_equinox_state(x) or split_pytree(x) or split_dataclass(x)


def stored_keys(keys: Sequence[Any]) -> tuple[tuple[Any, ...], Texts]:
    """A container's keys as a description holds them, and their texts."""
    if type(keys) is range:
        return tuple(keys), tuple(map(str, keys))
    for key in keys:
        if type(key) is not str:
            break
    else:
        return tuple(keys), tuple(keys)
    stored = tuple(map(recorded_key, keys))
    for key, record in zip(keys, stored):
        if record is NOT_A_VALUE:
            raise Unsupported(
                f"has a key of type {type(key).__name__}",
                "Keys may be text, numbers, bytes, None, enum members and tuples of those.",
            )
    if len(set(stored)) < len(stored):
        raise Unsupported("has two keys that would be stored alike", "Give one another name.")
    return stored, tuple(map(key_text, stored))


class _Walk:
    def __init__(self, process: int, size: int) -> None:
        self.process = process
        self.arrays: list[Any] = []
        self.keys: list[Texts] = []
        self.checked: set[type] = set()  # classes found to be concrete arrays
        self.open: dict[int, bool] = {}  # the current node's ancestors, and whether each may contain itself
        # Each entry keeps its object alive, so that no other takes its id.
        self.seen: dict[int, tuple[Any, Branch]] = {}
        self.parts: list[tuple[Any, Texts, int, int]] = []
        self.in_part = False
        self.ties = 0
        self.search = static.Search()
        self.left_out: static.Checksums = {}
        self.size = size  # of the values and keys in the manifest
        self.leaf_count, self.characters = 1, 0

    def node(self, x: Any, texts: Texts, depth: int, path_length: int) -> Node:
        if type(x) in self.checked:
            return self.array(x, texts)
        if id(x) in self.open:
            if self.open[id(x)]:
                return Branch("state", (), ())  # an ancestor, whose state is already being saved
            raise Unsupported("is a container that holds itself", "Remove the cycle.").at(texts)
        if id(x) in self.seen:
            return self.again(self.seen[id(x)][1], texts, depth, path_length)
        try:
            container = split(x)
            if container is None:
                return self.leaf(x, texts)
            return self.branch(x, container, texts, depth, path_length)
        except Unsupported as error:
            raise error.at(texts) from None

    def branch(self, x: Any, container: Container, texts: Texts, depth: int, path_length: int) -> Node:
        kind = container.kind
        if not kind:
            return self.node(container.children[0], texts, depth, path_length)
        self.count(len(container.children), texts, depth, path_length)
        if kind == "per_process":
            if self.in_part:
                raise Unsupported("is a PerProcess inside another", "Remove the inner one.")
            self.parts.append(
                (container.children[0], (*texts, str(self.process)), depth + 1, path_length + 8)
            )
            return Branch(kind, (0,), (Value(None),))
        keys, key_texts = stored_keys(container.keys)
        info = container.info
        if container.static and (checksums := self.search.in_static(x, container.static)):
            self.check_fields(x, container)
            info = {**(info or {}), "left_out": self.leave_out(checksums, texts)}
        self.store(keys if kind not in SEQUENCES else (), info)
        parts = len(self.parts)
        self.open[id(x)] = container.empty is not None
        if kind not in WRAPPERS:
            children = [
                self.node(child, (*texts, text), depth + 1, path_length + len(text) + 1)
                for text, child in zip(key_texts, container.children)
            ]
        else:
            children = [self.node(container.children[0], texts, depth + 1, path_length)]
        del self.open[id(x)]
        node = Branch(kind, keys, tuple(children), info) if info else Branch(kind, keys, tuple(children))
        if container.shared and parts == len(self.parts):
            self.seen[id(x)] = x, node
        return node

    def check_fields(self, x: Any, container: Container) -> None:
        """Refuse a callable dataclass that has weights outside its fields."""
        if container.kind != "object" or not callable(x) or not dataclasses.is_dataclass(x):
            return
        for key, value in container.static:
            if key is not None and (weights := self.search.weights(value)):
                remedy = "Declare it, as with `dataclasses.field(init=False)`."
                raise Unsupported(
                    f"holds an array{weights.place} in `{key}`, which is not a field and would not be saved",
                    static.remedy(x) if is_instance(x, "flax.linen", "Module") else remedy,
                )

    def leave_out(self, checksums: static.Checksums, texts: Texts) -> static.Checksums:
        """Note the checksums of what the node at `texts` leaves out. Returns those that are known."""
        known = {path: checksum for path, checksum in checksums.items() if checksum != static.UNKNOWN}
        self.left_out.update({joined(*texts, path): checksum for path, checksum in known.items()})
        return known

    def again(self, node: Node, texts: Texts, depth: int, path_length: int) -> Node:
        """Count a subtree that appears once more, and tie its variables."""
        if isinstance(node, Branch):
            self.count(len(node.children), texts, depth, path_length)
            if node.kind == "variable" and "tie" not in node.info:
                assert isinstance(node.info, dict)
                node.info["tie"], self.ties = self.ties, self.ties + 1
            for step, child in zip([len(key_text(key)) + 1 for key in node.keys] or [0], node.children):
                self.again(child, texts, depth + 1, path_length + step)
        return node

    def count(self, children: int, texts: Texts, depth: int, path_length: int) -> None:
        """Keep within what a reader accepts."""
        self.leaf_count += children - 1 if children else 0
        self.characters += path_length * children
        if depth >= limits.NESTING:
            raise Unsupported(f"nests more than {limits.NESTING} deep", "Flatten it.").at(texts[:5])
        if self.leaf_count > limits.LEAVES:
            problem = f"takes it past {limits.LEAVES:,} leaves"
            raise Unsupported(problem, "Hold long lists of numbers as arrays.").at(texts)
        if self.characters > limits.MANIFEST_BYTES:
            raise Unsupported("has paths too long to store", "Shorten its keys.").at(texts)

    def leaf(self, x: Any, texts: Texts) -> Node:
        if is_array(x):
            _check_concrete(x)
            self.checked.add(type(x))
            return self.array(x, texts)
        if (value := recorded(x)) is not NOT_A_VALUE:
            self.store(value)
            return Value(value)
        if (named := static.placeholder(x)) is None:
            raise unsupported_leaf(x)
        if weights := self.search.weights(x):
            problem = f"is of type {type(x).__name__} and holds an array{weights.place}"
            raise Unsupported(f"{problem}, but only its name would be saved", static.remedy(x))
        if checksums := self.search.in_function(x):
            named = Placeholder(named.name, tuple(self.leave_out(checksums, texts).items()))
        return Value(named)

    def store(self, *values: Any) -> None:
        self.size += stored_size(values)
        if self.size > limits.VALUE_BYTES:
            raise Unsupported(
                f"takes the values that are not arrays to {size_text(self.size)}, and the limit is "
                f"{size_text(limits.VALUE_BYTES)}",
                'Hold large bytes and text as arrays, as with `np.frombuffer(data, "uint8")`.',
            )

    def array(self, x: Any, texts: Texts) -> Node:
        dtype, rank = x.dtype, x.ndim
        if isinstance(dtype, np.dtype):
            known = dtype_name(dtype) is not None
        else:
            jax = sys.modules["jax"]
            known, rank = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key), rank + 1
        if not known:
            remedy = "Convert it with `astype`, or save its parts as separate leaves."
            raise Unsupported(f"has dtype {dtype!s}, which cannot be stored", remedy).at(texts)
        if rank > limits.RANK:
            raise Unsupported(f"has {rank} dimensions, and the limit is {limits.RANK}", "Reshape it.").at(
                texts
            )
        if isinstance(x, np.ndarray) and x.nbytes > limits.ARRAY_BYTES:
            raise Unsupported(f"has more than {limits.ARRAY_BYTES:,} bytes", "Split it.").at(texts)
        self.arrays.append(x)
        self.keys.append(texts)
        return ArrayRef(len(self.arrays) - 1)


def unsupported_leaf(x: Any) -> Unsupported:
    """Why a checkpoint cannot hold the leaf `x`, and what to do."""
    if x is ...:
        return Unsupported(
            "is `...`, which has a meaning only in `like`", "Load that subtree, or leave it out."
        )
    if isinstance(x, type):
        return Unsupported(
            f"is the class {x.__name__}, which a checkpoint cannot hold", "Use its name as text."
        )
    remedy = f"Convert it, or teach jaxckpt the type with `jaxckpt.register({type(x).__name__}, ...)`."
    if stateful.has_methods(x) or any(str(base.__module__).startswith("keras.") for base in type(x).__mro__):
        remedy = static.remedy(x)
    for base, plain in ((dict, "dict"), (list | set | frozenset | range, "list"), (bytearray, "bytes")):
        if isinstance(x, base):
            remedy = remedy.replace("Convert it", f"Convert it to {plain}")
    return Unsupported(f"is of type {type(x).__name__}, which a checkpoint cannot hold", remedy)


def _check_concrete(x: Any) -> None:
    cls = type(x)
    if is_abstract(x):
        raise Unsupported("is a ShapeDtypeStruct, which has no values", "Save the real array.")
    if (jax := sys.modules.get("jax")) is not None and isinstance(x, jax.core.Tracer):
        raise Unsupported(
            "is being traced, so it has no values yet", "Save outside `jit`, `grad` and `vmap`."
        )
    subclass = isinstance(x, np.ndarray) and cls not in (np.ndarray, np.memmap)
    if subclass and not cls.__module__.startswith("jax."):
        raise Unsupported(
            f"is a {cls.__name__}, and would come back as a plain array",
            "Save `np.asarray` of it (and any mask beside it), or teach jaxckpt the type with "
            f"`jaxckpt.register({cls.__name__}, ...)`.",
        )
