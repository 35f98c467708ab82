"""Opens what `numpy.savez` and `savez_compressed` write as one flat dict, and identifies other zips."""

from __future__ import annotations

import io
import threading
import tokenize
import zipfile
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import dtype_name, dtype_named
from jaxckpt.format.layout import MANIFEST
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, box_shape, slab_shape, slabs, volume, whole, within
from jaxckpt.runtime.workers import Workers, concurrently
from jaxckpt.sources import decoding, zips
from jaxckpt.sources.base import All, Fill, Source
from jaxckpt.sources.locations import reporting_damage
from jaxckpt.sources.names import ORBAX_STEP, ORBAX_TREE
from jaxckpt.sources.untrusted import (
    NEVER_OPENED,
    Malformed,
    Unread,
    brief,
    check_count,
    check_paths,
    checked_shape,
    other_format,
    parsing,
    unread,
)
from jaxckpt.storage.base import Pending, Store

_THREADS = 8
_BLOCKS_HELD = 8  # for a thread: stored, decoded and a slab, and those of a paused member
_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class _Array(NamedTuple):
    info: ArrayInfo
    member: zips.Member
    start: int  # of its elements, in the member
    stored: np.dtype[Any]  # in the file's byte order
    fortran: bool


def open_npz(store: Store, options: Options) -> Source:
    """The arrays of the zip archive that `store` is at."""
    block = max(
        min(store.window // (_THREADS * _BLOCKS_HELD), 2**20 if store.cheap_requests else 2**25), 2**15
    )
    with parsing(store, ""):
        entries = zips.entries(store, options)
        check_count(len(entries))
        _refuse_other_archive(store, [entry.filename for entry, _ in entries])
        names = tuple(entry.filename[: -len(".npy")] for entry, _ in entries)
        if len(set(names)) < len(names):
            raise Malformed("has two arrays of one name")
        root = Branch("dict", names, tuple(map(ArrayRef, range(len(names)))))
        check_paths(root)
        members = concurrently(lambda entry: _array(store, *entry), entries, options)
    return Source(
        format="npz",
        store=store,
        url=store.url,
        root=root,
        records=[array.info for array in members],
        start_reader=lambda: _Reader(store, members, block, options),
        chunking=lambda array: _chunking(members[array], block),
    )


def _refuse_other_archive(store: Store, names: Sequence[str]) -> None:
    if not (others := [name for name in names if not name.lower().endswith(".npy")]):
        return
    files = {name.rpartition("/")[2].lower() for name in others}
    for what, signs in (
        ("a jaxckpt", (MANIFEST,)),
        ("an Orbax", (ORBAX_STEP.lower(), ORBAX_TREE.lower())),
        ("a safetensors", (".safetensors",)),
        ("a Flax", (".msgpack",)),
    ):
        if any(file.endswith(signs) for file in files):
            raise unread(
                store, "", f"is a zip archive of {what} checkpoint", "Unpack it, and pass the folder."
            )
    if any(file.endswith(".pkl") for file in files):
        raise unread(
            store, "", "is a zip archive with a pickle inside, as PyTorch's torch.save writes", NEVER_OPENED
        )
    if any(file.startswith("model.weights.") for file in files):
        raise other_format(store, "", "Keras")
    raise unread(
        store, "", f"is a zip archive, but not an .npz file: it holds {brief(others[0])}",
        "If there is a checkpoint in it, unpack it and pass that.",
    )  # fmt: skip


def _array(store: Store, entry: zipfile.ZipInfo, end: int) -> _Array:
    member, head = zips.member_of(store, entry, end)
    name, file = brief(entry.filename), io.BytesIO(head)
    if (read_header := _HEADERS.get(np.lib.format.read_magic(file)[0])) is None:
        raise Unread(f"has {name} in a later version of the .npy format")
    try:
        shape, fortran, stored = read_header(file)
    except (SyntaxError, tokenize.TokenError):
        raise Malformed(f"has a malformed header in {name}") from None
    if stored.hasobject:
        raise unread(store, "", f"has Python objects in {name}, which NumPy stores as a pickle", NEVER_OPENED)
    raw = stored.type is np.void and not stored.names and stored.itemsize in (1, 2)  # such as bfloat16
    if (dtype := stored if raw else dtype_named(dtype_name(stored) or "")) is None:
        raise unread(
            store, "", f"gives {name} the dtype {brief(stored.str)}, which jaxckpt does not read",
            "Read it with numpy.load, and save its fields with jaxckpt.save.",
        )  # fmt: skip
    info = ArrayInfo(checked_shape(list(shape), dtype, name), dtype, big_endian=not stored.isnative)
    if file.tell() + info.nbytes != entry.file_size:
        raise Malformed(
            f"gives {name} {entry.file_size - file.tell():,} bytes, but its shape needs {info.nbytes:,}"
        )
    return _Array(info, member, file.tell(), stored, fortran)


def _chunking(array: _Array, block: int) -> tuple[Shape, bool] | None:
    """For Fortran order, contiguous runs of the file. Otherwise every slab would span the whole array."""
    info = array.info
    if not (array.fortran and info.nbytes):
        return None
    return slab_shape(info.shape[::-1], max(4 * block // info.dtype.itemsize, 1))[::-1], True


class _Reader:
    """A member can only be read forwards, so its fills run in order, each from where the last stopped."""

    def __init__(self, store: Store, members: Sequence[_Array], block: int, options: Options) -> None:
        self._store, self._members, self._block, self._options = store, members, block, options
        self._workers = Workers(min(options.threads or _THREADS, _THREADS))
        self._latest: dict[int, Future[None]] = {}  # by array
        self._paused: dict[int, zips.Stream] = {}
        self._lock = threading.RLock()
        self._closed = False

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        started = []
        with self._lock:
            for fill in fills:
                started.append(self._workers.submit(self._fill, fill, self._latest.get(fill.array)))
                self._latest[fill.array] = started[-1]
        return All(started)

    def close(self) -> None:
        self._closed = True
        self._workers.close()

    def _fill(self, fill: Fill, earlier: Future[None] | None) -> None:
        if earlier:
            earlier.exception()  # waits for it
        store, (info, member, start, stored, fortran) = self._store, self._members[fill.array]
        # From here on the axes are in the order of the file, and there is at least one.
        order = slice(None, None, -1 if fortran else 1)
        everything = whole(info.shape[order] or (1,))
        regions = [
            (box[order], memory.T if fortran else memory) if box else (everything, memory[None])
            for box, memory in fill.boxes
        ]
        if not (regions := decoding.overlaps(everything, regions)):
            return
        with self._lock:
            stream = self._paused.pop(fill.array, None)
        with reporting_damage(store, fill.leaf):
            for slab in slabs(decoding.band(everything, regions), max(self._block // stored.itemsize, 1)):
                if parts := decoding.overlaps(slab, regions):
                    at = start + decoding.position(slab, everything) * stored.itemsize
                    if stream is None or stream.at > at:
                        stream = zips.Stream(store, member, self._options)
                    while stream.at < at:
                        self._read(stream, min(at - stream.at, self._block))
                    data = self._read(stream, volume(slab) * stored.itemsize)
                    values = np.frombuffer(data, stored).reshape(box_shape(slab))
                    for part, view in parts:
                        view[...] = values[within(part, slab)]
        if stream and stream.at < member.entry.file_size:
            with self._lock:
                self._paused[fill.array] = stream
                if len(self._paused) > _THREADS:
                    del self._paused[next(iter(self._paused))]

    def _read(self, stream: zips.Stream, count: int) -> bytes:
        if self._closed:
            raise CancelledError
        return stream.read(count)
