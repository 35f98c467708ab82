"""The checks that the readers of other libraries' files share."""

from __future__ import annotations

import contextlib
import json
import math
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.format import limits
from jaxckpt.format.limits import expect
from jaxckpt.format.nodes import Branch, Node, Value
from jaxckpt.sources.names import READ, format_of_file
from jaxckpt.storage.base import Store

HEAD_BYTES = 64
_PATH_LENGTH = 4096
_ALL_PATHS, _EACH_PATH = 2**24, 512  # limit on all paths' characters: a base, plus this for each path
AGAIN = "Copy or download it again from its origin."
NEVER_OPENED = (
    "jaxckpt never opens pickles, because that can run any code. If you trust the file, load it with the "
    "library that wrote it, and save the result with jaxckpt.save or as safetensors."
)
FORMATS_READ = "jaxckpt reads its own checkpoints, Orbax's, Flax msgpack, safetensors and .npz files."
_RESAVE = "Load it with the library that wrote it, and save the result with jaxckpt.save or as safetensors."
_EQUINOX = (
    "Read it with numpy.load or eqx.tree_deserialise_leaves, and save the result with jaxckpt.save or as "
    "safetensors."
)
_STAND_INS = {
    "empty": ("is empty, as after an interrupted download", AGAIN),
    "lfs": ("is a Git LFS pointer, not the data", "Run `git lfs pull` in its repository."),
    "html": ("is a web page, probably an error or a login page saved in place of the data", AGAIN),
}


class UnreadFormatError(CorruptCheckpointError):
    """The file is of a kind that jaxckpt does not read. Nothing says that it is damaged."""


class Malformed(Exception):
    """What is wrong with a file, reading like "is truncated". `parsing` adds the file and the remedy."""


class Unread(Malformed):
    """A feature of a file that jaxckpt does not read, reading like "gives w the dtype F4"."""


def file_kind(head: bytes) -> str | None:
    """What a file is, by its first `HEAD_BYTES`."""
    if not head:
        return "empty"
    # First, because the length of a safetensors header can begin with any byte.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "pickle"
    if head.startswith((b"(dp0\n", b"(lp0\n", b"}q\0", b"]q\0", b"ccopy_reg\n", b"ccollections\n")):
        return "pickle"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "html"
    if head.lstrip().startswith(b"{"):
        return "json"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"\x89HDF"):
        return "HDF5"
    if head.startswith(b"GGUF"):
        return "GGUF"
    if head.startswith(b"\x89PNG"):
        return None
    # A map, a list, or one of Flax's arrays.
    if 0x80 <= head[0] <= 0x9F or 0xDC <= head[0] <= 0xDF or head[0] in (0xC7, 0xC8, 0xC9, 0xD7, 0xD8):
        return "msgpack"
    return None


def refuse_wrong_file(store: Store, key: str, head: bytes) -> None:
    """Raise if the file is a stand-in, such as a Git LFS pointer, or is in a format that is not read."""
    kind, named = file_kind(head), format_of_file(os.path.basename(store.where(key)))
    if cause := _STAND_INS.get(kind or ""):
        raise bad_file(store, key, *cause)
    if kind in ("npy", "json", None) and named == "Equinox":  # its leaves often follow a line of JSON
        raise unread(store, key, "is an Equinox .eqx file, whose leaves have no names", _EQUINOX)
    if kind == "pickle":
        raise unread(store, key, f"is a pickle{', as PyTorch writes' * (named == 'PyTorch')}", NEVER_OPENED)
    if kind == "npy":
        problem = (
            "is not in a known format, but in NumPy's .npy format, as one array or an Equinox .eqx file is"
        )
        raise unread(store, key, problem, _EQUINOX)
    if kind in ("HDF5", "GGUF") or (kind is None and named not in (None, *READ)):
        raise other_format(store, key, kind or named or "")


def other_format(store: Store, key: str, format: str) -> UnreadFormatError:
    remedy = NEVER_OPENED if format == "PyTorch" else _RESAVE
    return unread(store, key, f"is in the {format} format, which jaxckpt does not read", remedy)


def unread(store: Store, key: str, problem: str, remedy: str) -> UnreadFormatError:
    return UnreadFormatError(f"{store.where(key)} {problem}.", remedy=remedy, file=store.where(key))


def bad_file(store: Store, key: str, problem: str, remedy: str = AGAIN) -> CorruptCheckpointError:
    file = store.where(key)
    return CorruptCheckpointError(f"{file} {problem}.", remedy=remedy, file=file)


@contextlib.contextmanager
def parsing(store: Store, key: str) -> Iterator[None]:
    """Turn any parsing failure in the block into an error that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except Unread as error:
        raise unread(store, key, f"{error}, which jaxckpt does not read", _RESAVE) from None
    except Malformed as error:
        problem = str(error)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "  # `expect` words its own
        problem = f"is malformed ({kind}{str(error)[:200]})"
    else:
        return
    if (head := store.read(key, 0, HEAD_BYTES)) is not None:
        refuse_wrong_file(store, key, head)
    raise bad_file(store, key, problem)


def truncated(size: int, needed: int) -> Malformed:
    return Malformed(
        f"is truncated, as after an interrupted download: it has {size:,} bytes and needs at least {needed:,}"
    )


def brief(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."


def read_whole(store: Store, key: str) -> bytes | None:
    """A file of metadata, or None if there is none. Its size is asked for only if it is large."""
    data = store.read(key, 0, 2**24)
    if data is None or len(data) < 2**24:
        return data
    size = store.size(key) or 0
    if size > limits.MANIFEST_BYTES:
        with parsing(store, key):
            raise Malformed(f"has {size:,} bytes, over the limit of {limits.MANIFEST_BYTES:,} for metadata")
    return store.read(key, 0, size)


def read_object(store: Store, key: str) -> dict[str, Any] | None:
    """The JSON object in a file, or None if there is no such file."""
    data = read_whole(store, key)
    with parsing(store, key):
        return None if data is None else expect(parse_json(data), dict, "its content")


def parse_json(data: bytes | str) -> Any:
    try:
        return json.loads(data if isinstance(data, str) else data.decode())
    except ValueError as error:
        raise Malformed(f"is truncated or is not JSON ({error})") from None


def json_node(value: Any, depth: int = 0) -> Node:
    """A JSON value as a tree."""
    check_depth(depth)
    if isinstance(value, dict):
        return Branch("dict", tuple(value), tuple(json_node(v, depth + 1) for v in value.values()))
    if isinstance(value, list):
        return Branch("list", tuple(range(len(value))), tuple(json_node(v, depth + 1) for v in value))
    return Value(value)


def check_depth(depth: int) -> None:
    if depth > limits.NESTING:
        raise Malformed(f"nests deeper than the limit of {limits.NESTING} levels")


def check_count(leaves: int) -> None:
    if leaves > limits.LEAVES:
        raise Malformed(f"has more than the limit of {limits.LEAVES:,} leaves")


def check_paths(root: Node) -> None:
    """A long key is stored once, but is repeated in the path of all that is below it."""
    count, allowed = 0, _ALL_PATHS
    waiting = [(root, -1)]
    while waiting:
        node, length = waiting.pop()
        allowed += _EACH_PATH - length
        if length > _PATH_LENGTH:
            raise Malformed(f"has a path of {length:,} characters, over the limit of {_PATH_LENGTH:,}")
        if allowed < 0:
            raise Malformed(f"has many paths whose mean length is over the limit of {_EACH_PATH} characters")
        if isinstance(node, Branch):
            waiting += [(child, length + 1 + len(str(key))) for key, child in zip(node.keys, node.children)]
        else:
            count += 1
    check_count(count)


def checked_shape(shape: Any, dtype: np.dtype[Any], what: str) -> tuple[int, ...]:
    """`shape` as a tuple, if an array can have it."""
    if type(shape) is not list or not all(type(n) is int and n >= 0 for n in shape):
        raise Malformed(f"has {brief(shape)} for the shape of {what}")
    # Zeros count as ones, or a zero-size array could have extents that NumPy overflows on.
    if len(shape) > limits.RANK or math.prod([n or 1 for n in shape]) * dtype.itemsize > limits.ARRAY_BYTES:
        raise Malformed(
            f"gives {what} the shape {brief(shape)}, over the limit of {limits.RANK} axes "
            f"or {limits.ARRAY_BYTES:,} bytes"
        )
    return tuple(shape)


def inside(key: str) -> str:
    """`key`, which a file named, if it stays below the folder that it is relative to."""
    names = key.replace("\\", "/").split("/")
    if "\0" in key or key[1:3] in (":/", ":\\") or any(name in ("", ".", "..") for name in names):
        raise Malformed(f"names {brief(key)}, which is not a path inside the checkpoint")
    if len(key) > 2048 or any(len(name.encode()) > 255 for name in names):
        raise Malformed(f"names {brief(key)}, which is too long for a file")
    return key
