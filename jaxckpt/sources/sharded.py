"""Opens safetensors or Flax weights as Hugging Face lays them out: one file, or shards and their index."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.limits import expect, field
from jaxckpt.format.nodes import Branch, Node, renumbered
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import Source
from jaxckpt.sources.chunked import Scanned
from jaxckpt.sources.flax_msgpack import scan_flax
from jaxckpt.sources.names import format_of_file, is_index
from jaxckpt.sources.probing import ProbingStore
from jaxckpt.sources.safetensors import scan_safetensors
from jaxckpt.sources.untrusted import (
    Malformed,
    bad_file,
    brief,
    check_count,
    check_paths,
    inside,
    other_format,
    parsing,
    read_object,
)
from jaxckpt.storage.base import Store

_NUMBERED = re.compile(r"(.*-)([0-9]+)(-of-([0-9]{1,9})\..*)", re.DOTALL)
_MOST_UNLISTED = 64  # shards that are looked for although the index does not name them
_Path = tuple[Any, ...]


def open_weights(folder: ProbingStore, name: str, options: Options) -> Source:
    """The file or index `name`, which `folder` watches already."""
    store, format = cast(Store, folder), format_of_file(name) or "safetensors"
    if format not in ("safetensors", "flax"):
        raise other_format(store, name, format)

    def scan(file: str) -> Scanned:
        if not folder.is_watched(file):
            raise bad_file(store, file, "is missing, as after an interrupted download")
        return scan_flax(store, options, file) if format == "flax" else scan_safetensors(store, file)

    if not is_index(name):
        return scan(name).source(format, store, options)
    index = read_index(store, name)
    listed, unlisted = set(index.values()), same_series(index.values())
    folder.watch([*listed, *unlisted], options)
    files = sorted([*listed, *filter(folder.is_watched, unlisted)])
    shards = dict(zip(files, concurrently(scan, files, options)))
    with parsing(store, name):
        return _merged(shards, index).source(format, store, options)


def read_index(store: Store, key: str) -> dict[str, str]:
    """The file of each tensor."""
    with parsing(store, key):
        files = field(read_object(store, key) or {}, "weight_map", dict)
        check_count(len(files))
        for file in {expect(file, str, "a file's name") for file in files.values()}:
            inside(file)
    return files


def same_series(files: Iterable[str]) -> set[str]:
    """The other shards that a name such as `model-00001-of-00003.safetensors` implies."""
    listed = set(files)
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_NUMBERED.fullmatch, listed) if m}
    if sum(count for *_, count in series) > len(listed) + _MOST_UNLISTED:
        return set()
    names = (f"{start}{n + 1:0{width}}{end}" for start, width, end, count in series for n in range(count))
    return set(names) - listed


def _merged(shards: Mapping[str, Scanned], index: Mapping[str, str]) -> Scanned:
    """All that the shards hold, in the index's order. The index decides between two leaves of one name."""
    found: dict[str, tuple[_Path, Node, str]] = {}
    for file, shard in shards.items():
        for path, node in _flattened(shard.root, ()):
            name = "/".join(map(str, path))
            if name in found and name not in index:
                raise Malformed(f"does not say whether {brief(name)} is in {found[name][2]} or in {file}")
            if index.get(name, file) == file:
                found[name] = path, node, file
    if lacking := next((name for name in index if name not in found), None):
        raise Malformed(f"puts {brief(lacking)} in {index[lacking]}, which does not hold it")

    arrays: list[ArrayInfo] = []
    extents: list[Any] = []

    def add(shard: Scanned, array: int) -> int:
        arrays.append(shard.arrays[array])
        extents.append(shard.extents[array])
        return len(arrays) - 1

    top: dict[Any, Any] = {}
    for path, node, file in [found[name] for name in {**index, **found}]:
        parent = top
        for key in path[:-1]:
            parent = expect(parent.setdefault(key, {}), dict, f"what holds {brief(path)}")
        if path[-1] in parent:
            raise Malformed(f"has {brief(path)} both as a leaf and above other leaves")
        parent[path[-1]] = renumbered(node, functools.partial(add, shards[file]))
    check_paths(root := _branch(top))
    metadata = {name: value for shard in shards.values() for name, value in shard.metadata.items()}
    return Scanned(root, arrays, extents, metadata)


def _flattened(node: Node, path: _Path) -> Iterator[tuple[_Path, Node]]:
    if isinstance(node, Branch) and node.kind == "dict" and (node.keys or not path):
        for key, child in zip(node.keys, node.children):
            yield from _flattened(child, (*path, key))
    else:
        yield path, node


def _branch(tree: Any) -> Node:
    if not isinstance(tree, dict):
        return cast(Node, tree)
    return Branch("dict", tuple(tree), tuple(map(_branch, tree.values())))
