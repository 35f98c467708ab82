"""Writes a safetensors file, or a folder of them with an index that comes last."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.converting.contents import Contents, Output
from jaxckpt.converting.destination import Destination, Parts
from jaxckpt.converting.vacancy import INDEX, SINGLE
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.json_values import notes
from jaxckpt.format.nodes import ArrayRef
from jaxckpt.loading import read
from jaxckpt.loading.read import Values
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import size_text, some
from jaxckpt.runtime.streaming import batched
from jaxckpt.sources.base import Source
from jaxckpt.sources.safetensors import DTYPES, HEADER_BYTES

_log = logging.getLogger("jaxckpt")
FILE_BYTES = 5 * 10**9  # a folder's files are split at this size
_CODES = {name: code for code, name in DTYPES.items()}
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_NOTES = "jaxckpt"


class _Tensor(NamedTuple):
    name: str
    info: ArrayInfo
    content: int | Sequence[Values]  # a position in `Contents.arrays`, or what is in memory, in order


def write_safetensors(contents: Contents, destination: Destination, options: Options) -> None:
    tensors, metadata = _flatten(contents)
    # An overwrite keeps the kind of file that readers start from, since it can replace only one.
    entry = os.path.basename(destination.url) if destination.one_file else destination.replaces
    groups = _split(tensors, destination, entry not in (None, INDEX))
    entry = entry or (INDEX if groups[1:] else SINGLE)
    shards = _shard_names(len(groups), destination.taken) if entry == INDEX else []
    headers = [_header(group, metadata) for group in groups]
    arrays = [contents.arrays[t.content] for group in groups for t in group if isinstance(t.content, int)]
    source, window = contents.source, contents.source.store.window
    operation = Operation("convert", destination.url)
    operation.total = sum(tensor.info.nbytes for tensor in tensors)

    with (
        operation,
        contextlib.closing(read.values(source, read.in_slabs(arrays, source, window), window)) as values,
        progress_bar(f"Writing {destination.url}", operation, options),
        destination.writing(shards),
    ):
        operation.emit("write")
        files = [_content(header, group, values, operation) for header, group in zip(headers, groups)]
        for name, content in zip(shards, files):
            destination.create(name, content)
        destination.commit(entry, [_index(shards, groups)] if shards else files[0])
    written = {tensor.name for tensor in tensors}
    if others := [leaf.path for leaf in contents.leaves if leaf.path not in written]:
        _log.warning(
            "%s has the leaves that are not arrays or numbers as JSON in its metadata, under %r: %s.",
            destination.url, _NOTES, some(others),
        )  # fmt: skip


def _flatten(contents: Contents) -> tuple[list[_Tensor], dict[str, str]]:
    """A tensor for each array and number, and the rest as the header's metadata."""
    tensors, rest = [], []
    for leaf in contents.leaves:
        if isinstance(leaf.node, ArrayRef):
            array = contents.arrays[leaf.node.array]
            tensors.append(
                _Tensor(leaf.path, array.info, _in_memory(array, contents.source) or leaf.node.array)
            )
            rest.append(leaf)
        elif (value := _number(leaf.node.value)) is not None:
            tensors.append(_Tensor(leaf.path, ArrayInfo((), value.dtype), [value]))
        else:
            rest.append(leaf)
    if unknown := [f"{t.name} ({t.info.dtype})" for t in tensors if t.info.dtype.name not in _CODES]:
        raise UnsupportedTypeError(
            f"safetensors has no type for {some(unknown)}.",
            remedy='Cast floating-point leaves with dtype=, leave the others out with select="!path", or '
            "write Zarr.",
        )
    if unfit := [t.name for t in tensors if t.name == "__metadata__" or not _is_text(t.name)]:
        raise UnsupportedTypeError(
            f"safetensors does not allow the name {some(unfit)}.",
            remedy="Give it another with rename=.",
        )
    own: Any = contents.metadata
    fits = isinstance(own, Mapping) and all(map(_is_text, [*own, *own.values()]))
    noted = notes(rest, [array.info for array in contents.arrays], None if fits else own)
    if fits and noted and _NOTES in own:
        noted["metadata"] = {_NOTES: own[_NOTES]}
    # Hugging Face's libraries refuse a header that names no format.
    named = own.get("format") if isinstance(own, Mapping) else None
    header = {"format": named if named and _is_text(named) else "pt", **(own if fits else {})}
    return tensors, header | ({_NOTES: json.dumps(noted)} if noted else {})


def _in_memory(array: Output, source: Source) -> Sequence[Values]:
    as_it_is = isinstance(array.origin, int) and source.arrays[array.origin].dtype == array.info.dtype
    return source.in_memory(array.origin) if as_it_is else ()  # type: ignore[arg-type]


def _number(value: Any) -> Values | None:
    if type(value) not in _NUMBERS or (type(value) is int and not -(2**63) <= value < 2**63):
        return None
    return np.array(value, _NUMBERS[type(value)])


def _is_text(value: Any) -> bool:
    """Whether it is a string that UTF-8 can hold."""
    return type(value) is str and value.encode(errors="replace").decode() == value


def _split(tensors: Sequence[_Tensor], destination: Destination, one_file: bool) -> list[list[_Tensor]]:
    """The tensors of each file. The widest elements go first, so that every tensor is aligned."""
    allowed = destination.folder.largest_file
    most = int(2**62 if one_file else min(FILE_BYTES, allowed))
    groups = list(batched(tensors, lambda tensor: tensor.info.nbytes, most))
    for group, nbytes in groups:
        if nbytes > allowed:
            what, remedy = f"Leaf {group[0].name}", ""
            if group[1:]:
                what, remedy = "The file", "give a new folder so that it can be split, "
            raise UnsupportedTypeError(
                f"{what} has {size_text(nbytes)}, and a file in {destination.url} can have "
                f"{size_text(allowed)}: it is uploaded in one request, within 5 GiB and a quarter of the "
                "memory limit.",
                remedy=f"Raise Options(memory_limit=), {remedy}or convert to a local path and upload that.",
            )
    return [sorted(group, key=lambda tensor: -tensor.info.dtype.itemsize) for group, _ in groups] or [[]]


def _shard_names(count: int, taken: set[str]) -> list[str]:
    """The usual names, unless the shards that are being replaced have some of them."""
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    stem = "model" if taken.isdisjoint(names) else f"model-{os.urandom(4).hex()}"
    return [name.replace("model", stem) for name in names]


def _index(names: Sequence[str], groups: Sequence[Sequence[_Tensor]]) -> bytes:
    index = {
        "metadata": {"total_size": sum(tensor.info.nbytes for group in groups for tensor in group)},
        "weight_map": {tensor.name: name for name, group in zip(names, groups) for tensor in group},
    }
    return json.dumps(index, indent=2).encode()


def _header(tensors: Sequence[_Tensor], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, info, _ in tensors:
        span = [offset, offset := offset + info.nbytes]
        entries[name] = {"dtype": _CODES[info.dtype.name], "shape": info.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_BYTES:
        raise UnsupportedTypeError(
            f"The names and other values would take {len(text):,} bytes, and safetensors allows "
            f"{HEADER_BYTES:,}.",
            remedy="Leave some leaves out with select=.",
        )
    return len(text).to_bytes(8, "little") + text


def _content(
    header: bytes, tensors: Sequence[_Tensor], values: Iterator[Values], operation: Operation
) -> Parts:
    yield header
    for _, info, content in tensors:
        left, ready = info.nbytes, values if isinstance(content, int) else iter(content)
        while left:
            data = next(ready).reshape(-1).view(np.uint8)
            left -= len(data)
            for at in range(0, len(data), read.LARGEST_BATCH):
                yield data[at : at + read.LARGEST_BATCH]
                operation.advance(min(len(data) - at, read.LARGEST_BATCH))
