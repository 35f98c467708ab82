"""Opens what `numpy.savez` and `savez_compressed` write as one flat dict, and names other zip files."""

from __future__ import annotations

import io
import struct
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, cast

import numpy as np

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import dtype_name, dtype_named
from jaxckpt.format.layout import MANIFEST
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, box_shape, slab_shape, slabs, volume, whole, within
from jaxckpt.runtime.workers import Workers, concurrently
from jaxckpt.sources import decoding
from jaxckpt.sources.base import All, Fill, Source
from jaxckpt.sources.locations import Extent, Fault, reporting_damage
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
_parsing_header = threading.Lock()  # NumPy uses `ast`, which is not thread-safe in some releases of Python
_HEAD = 2**14  # of a member: its own header, and the start of its content
_REQUEST = 2**22


class _File(io.RawIOBase):
    """The file that `store` is at. A long read is split into requests that run together."""

    def __init__(self, store: Store, size: int, options: Options) -> None:
        self._store, self._size, self._options, self._at = store, size, options, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, count: int = -1) -> bytes:
        stop = self._size if count < 0 else min(self._at + count, self._size)

        def part(start: int) -> bytes:
            return self._store.read("", start, min(start + _REQUEST, stop)) or b""

        data = b"".join(concurrently(part, range(self._at, stop, _REQUEST), self._options))
        self._at += len(data)
        return data


def _entries(store: Store, options: Options) -> list[tuple[zipfile.ZipInfo, int]]:
    """Each file of the archive, with the offset by which it must end, so that no two share bytes."""
    try:
        with zipfile.ZipFile(_File(store, size := store.size("") or 0, options)) as archive:
            found = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise Malformed(f"is a zip archive that is truncated or damaged ({error})") from None
    starts = sorted(entry.header_offset for entry in found)
    if len(set(starts)) < len(starts) or min(starts, default=0) < 0:
        raise Malformed("is a zip archive whose members overlap")
    ends = dict(zip(starts, [*starts[1:], size]))
    return [(entry, ends[entry.header_offset]) for entry in found if not entry.filename.endswith("/")]


class _Member(NamedTuple):
    entry: zipfile.ZipInfo
    stored: Extent


def _member_of(store: Store, entry: zipfile.ZipInfo, end: int) -> tuple[_Member, bytes]:
    """The member, and the first few thousand bytes of its content."""
    name, deflated = brief(entry.filename), entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & 1 or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        raise Unread(f"has {name} encrypted, or compressed by another method than deflate")
    head = store.read("", entry.header_offset, min(entry.header_offset + _HEAD, end)) or b""
    signature, name_length, extra_length = struct.unpack_from("<4s22xHH", head)
    skip = 30 + name_length + extra_length
    stored = Extent("", entry.header_offset + skip, entry.compress_size)
    possible = entry.file_size <= 1032 * stored.length if deflated else entry.file_size == stored.length
    if signature != b"PK\x03\x04" or stored.offset + stored.length > end or not possible:
        raise Malformed(f"does not hold the bytes that it lists for {name}")
    head = head[skip : skip + stored.length]
    try:
        head = zlib.decompressobj(-15).decompress(head, _HEAD) if deflated else head
    except zlib.error as error:
        raise Malformed(f"has {name}, which does not decompress ({error})") from None
    return _Member(entry, stored), head


class _Stream:
    """A member's content, read forwards. `zipfile` checks its CRC on reaching the end."""

    def __init__(self, store: Store, member: _Member, options: Options) -> None:
        # `ZipFile.open` would share one file, and hold its lock during every request.
        file = _File(store, member.stored.offset + member.stored.length, options)
        file.seek(member.stored.offset)
        self._content, self.at = zipfile.ZipExtFile(cast(Any, file), "r", member.entry), 0

    def read(self, count: int) -> bytes:
        try:
            data = self._content.read(count)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise Fault("", f"has a member that is cut short or wrong ({error})") from None
        if len(data) < count:
            raise Fault("", "has a member that ends early")
        self.at += count
        return data


class _Array(NamedTuple):
    info: ArrayInfo
    member: _Member
    start: int  # of its elements, in the member
    stored: np.dtype[Any]  # in the file's byte order
    fortran: bool


def open_npz(store: Store, options: Options) -> Source:
    """The arrays of the zip archive that `store` is at."""
    block = max(
        min(store.window // (_THREADS * _BLOCKS_HELD), 2**20 if store.cheap_requests else 2**25), 2**15
    )
    with parsing(store, ""):
        entries = _entries(store, options)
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
    member, head = _member_of(store, entry, end)
    name, file = brief(entry.filename), io.BytesIO(head)
    if (read_header := _HEADERS.get(np.lib.format.read_magic(file)[0])) is None:
        raise Unread(f"has {name} in a later version of the .npy format")
    try:
        with _parsing_header:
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
        self._paused: dict[int, _Stream] = {}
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
                        stream = _Stream(store, member, self._options)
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

    def _read(self, stream: _Stream, count: int) -> bytes:
        if self._closed:
            raise CancelledError
        return stream.read(count)
