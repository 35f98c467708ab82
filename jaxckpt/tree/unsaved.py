"""What a load's result takes from elsewhere than the checkpoint: from `like`, or else from `init()`."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxckpt.format.nodes import WRAPPERS, Branch, Node, Placeholder, Value
from jaxckpt.format.paths import below, enclosing, joined, key_text
from jaxckpt.tree import static
from jaxckpt.tree.containers import Unsupported, is_abstract, is_array
from jaxckpt.tree.fit import LeafMismatch, like_text
from jaxckpt.tree.messages import Difference
from jaxckpt.tree.static import Checksums
from jaxckpt.tree.surgery import Rename, SavedLeaf, by_prefix, prefixes_of
from jaxckpt.tree.template import Flattened, Occurrence, SavedPaths, containers, flatten

_FIX = (
    "Callables, static fields and other attributes come from `like`, so build it with the same values. "
    "To keep those that it has, pass partial=True."
)


def holders(node: Node, path: str = "") -> Iterator[tuple[str, Checksums]]:
    """The path of each saved container or function that left something out, with the checksums of that."""
    if isinstance(node, Branch):
        if "left_out" in node.info:
            yield path, node.info["left_out"]
        for key, child in zip([""] if node.kind in WRAPPERS else node.keys, node.children):
            if type(child) is Branch or (type(child) is Value and type(child.value) is Placeholder):
                yield from holders(child, joined(path, key_text(key)))
    elif isinstance(node, Value) and isinstance(node.value, Placeholder) and node.value.left_out:
        yield path, dict(node.value.left_out)


def left_out_of(root: Node) -> Checksums:
    return {joined(path, name): checksum for path, found in holders(root) for name, checksum in found.items()}


def changed(
    root: Node,
    offered: Mapping[str, SavedLeaf],
    rename: Rename | None,
    like: Flattened,
    search: static.Search,
) -> list[Difference]:
    """What the save left out, and `like` has other values for. Call it before `like` is filled."""
    if not (saved := dict(holders(root))):
        return []
    functions = {at.path: at.leaf.value for at in like.occurrences if static.placeholder(at.leaf.value)}
    objects = {path: node for path, node in containers(like.root, "", set()) if node in like.originals}
    differences = []
    for old, path in _moves(saved, offered, rename):
        try:
            if path in functions:
                found = search.in_function(functions[path])
            elif (node := objects.get(path)) is not None:
                found = search.in_static(*like.originals[node])
            else:  # a dict or a `State` has no place for it, and so no other value
                continue
        except Unsupported as error:
            raise error.at([path] if path else [], "`like`") from None
        present = set(found.values())
        for name, checksum in saved[old].items():
            if name in found:
                if found[name] not in (checksum, static.UNKNOWN):
                    text = f"not saved, and has changed: it was {checksum}, and `like` has {found[name]}"
                    differences.append(Difference(joined(path, name), text, _FIX))
            elif present.isdisjoint((checksum, static.UNKNOWN)):  # or else its variable has a new name
                text = f"not saved, and not in `like`: it was {checksum}"
                differences.append(Difference(joined(path, name), text, _FIX))
    return differences


def _moves(
    saved: Mapping[str, Any], offered: Mapping[str, SavedLeaf], rename: Rename | None
) -> list[tuple[str, str]]:
    """The old and new paths of the holders. A function renames only leaves, so a holder follows its own."""
    if not callable(rename):
        prefixes = prefixes_of(rename)
        return [(old, new) for old in saved if (new := by_prefix(prefixes, old)) is not None]
    moves: dict[tuple[str, str], None] = {}
    for new, leaf in offered.items():
        path: str | None = leaf.leaves[0].path
        while path is not None and (old := enclosing(path, saved)) is not None:
            rest = below(leaf.leaves[0].path, old)
            if not rest or f"/{new}".endswith(f"/{rest}"):
                moves[old, new[: len(new) - len(rest)].rstrip("/")] = None
            path = old.rpartition("/")[0] if old else None
    return list(moves)


class Initial:
    """The leaves of `init()`, which is called when the first one is needed."""

    def __init__(self, init: Callable[[], Any], saved: SavedPaths) -> None:
        self._init, self._saved = init, saved

    @functools.cached_property
    def _leaves(self) -> dict[str, Any]:
        flat = flatten(self._init(), "the result of `init`", self._saved.process[0], self._saved)
        return {at.path: at.leaf.value for at in flat.occurrences}

    def release(self) -> None:
        """Let go of the rest of the state, which would double the memory that the load needs."""
        if "_leaves" in vars(self):
            del self._leaves
            gc.collect()  # a module that refers to itself would keep all of it on the devices

    def value(self, at: Occurrence) -> Any:
        """The array for an abstract leaf of `like`, with that leaf's sharding. Raises LeafMismatch."""
        like, jax = at.leaf.value, sys.modules["jax"]
        value: Any = self._leaves.get(at.path)
        if type(value) in (bool, int, float, complex):  # which `eval_shape` turns into an array
            value = jax.numpy.asarray(value)
        if not is_array(value) or is_abstract(value):
            raise LeafMismatch(
                "not loaded, and `init()` has no array there", "Make `init` build all of `like`."
            )
        if value.shape != like.shape or like.dtype not in (value.dtype, jax.typeof(value).dtype):
            text = f"not loaded, and `init()` gives {like_text(value)} for {like_text(like)}"
            raise LeafMismatch(text, "Make `like` with `jax.eval_shape(init)`.")
        sharding = like.sharding
        if sharding is None or isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return value
        return jax.device_put(value, like.format if like.format.layout else sharding)
