"""Scans a Flax msgpack file for its tree and for where each array lies, skipping the arrays' bytes."""

from __future__ import annotations

import struct
from collections import deque
from typing import Any

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import limits
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.dtypes import dtype_named
from jaxckpt.format.limits import expect
from jaxckpt.format.nodes import ArrayRef, Branch, Node, Value
from jaxckpt.options import Options
from jaxckpt.runtime.workers import REQUESTS, concurrently
from jaxckpt.sources.chunked import Scanned
from jaxckpt.sources.locations import Extent
from jaxckpt.sources.probing import FIRST_READ
from jaxckpt.sources.untrusted import (
    Malformed,
    Unread,
    brief,
    check_count,
    check_depth,
    check_paths,
    checked_shape,
    parsing,
    truncated,
)
from jaxckpt.storage.base import Store

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # extension types; the last is Orbax's
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")  # Orbax's, followed by the name of a Zarr array
_TENSORSTORE_DRIVERS = (
    "zarr",
    "zarr2",
    "zarr3",
    "n5",
    "neuroglancer_precomputed",
    "cast",
    "stack",
    "downsample",
)

# msgpack's type bytes that are followed by a number: the value itself, or a length.
_FOLLOWED = {
    first + i: (kind, struct.Struct(">" + code))
    for first, kind, codes in (
        (0xC4, "bytes", "BHI"),
        (0xC7, "ext", "BHI"),
        (0xCA, "value", "fdBHIQbhiq"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    )
    for i, code in enumerate(codes)
}
# The type bytes that contain that number themselves.
_IMMEDIATE: dict[int, tuple[str, Any]] = {
    **{n % 256: ("value", n) for n in range(-32, 128)},
    **{0x80 + n: ("map", n) for n in range(16)},
    **{0x90 + n: ("list", n) for n in range(16)},
    **{0xA0 + n: ("text", n) for n in range(32)},
    **{0xD4 + n: ("ext", 2**n) for n in range(5)},
    0xC0: ("value", None),
    0xC2: ("value", False),
    0xC3: ("value", True),
}
_SMALL_ARRAY = 2**21  # reading through one costs less than a request to skip it
_REQUEST = 2**23
_SLACK = 2**12  # around a guess, for the header and for keys of other lengths
_HISTORY = 64  # arrays


def scan_flax(store: Store, options: Options, key: str = "") -> Scanned:
    """The msgpack file at `key`. Old Orbax trees keep their small leaves in one too."""
    scan = _Scan(store, key, options)
    with parsing(store, key):
        root = scan.node(0)
        if scan.at != scan.size:
            raise Malformed(f"is not Flax msgpack: it has {scan.size - scan.at:,} bytes after its tree")
        check_paths(root)
    return Scanned(root, scan.arrays, scan.extents)


def is_reference(node: Node) -> bool:
    """Whether it stands for an array that is stored elsewhere: by name, or as tensorstore's settings."""
    if not isinstance(node, Branch):
        return (
            isinstance(node, Value) and isinstance(node.value, str) and node.value.startswith(_PLACEHOLDERS)
        )
    if node.kind != "dict" or "driver" not in node.keys:
        return False
    fields = dict(zip(node.keys, node.children))
    driver, kvstore = fields["driver"], fields.get("kvstore")
    if not isinstance(driver, Value):
        return False
    if isinstance(kvstore, Branch) and "driver" in kvstore.keys:
        return True
    if isinstance(kvstore, Value) and str(kvstore.value).startswith(("file://", "gs://", "s3://", "http")):
        return True
    return driver.value in _TENSORSTORE_DRIVERS and bool(fields.keys() & {"kvstore", "base", "layers"})


def has_references(node: Node) -> bool:
    return is_reference(node) or (isinstance(node, Branch) and any(map(has_references, node.children)))


class _Scan:
    """A position in the file, and the arrays passed so far."""

    def __init__(self, store: Store, key: str, options: Options) -> None:
        self._file = _Headers(store, key, options)
        self.size = self._file.size
        self.at = 0
        self.arrays: list[ArrayInfo] = []
        self.extents: list[list[Extent]] = []
        self._store, self._key = store, key
        self._buffer, self._buffer_at = b"", 0
        self._leaves = self._taken = 0

    def node(self, depth: int) -> Node:
        check_depth(depth)
        kind, n = self._token()
        if kind == "map" and n:
            return self._map(n, depth)
        if kind == "list" and n:
            children = tuple([self.node(depth + 1) for _ in range(n)])
            return Branch("list", tuple(range(n)), children)
        self._leaves += 1
        check_count(self._leaves)
        if kind in ("map", "list"):
            return Branch("dict" if kind == "map" else "list", (), ())
        if kind == "ext":
            return self._extension(n, depth)
        value = self._value(kind, n)
        if kind == "text" and value.startswith("//GDAPlaceholder:"):
            file = self._store.where(self._key)
            raise UnsupportedTypeError(
                f"{file} keeps {brief(value[17:])} outside the file, in a `_gda` folder.",
                remedy="Restore it with Flax once, and save the result with jaxckpt.",
                leaf=value[17:],
                file=file,
            )
        return Value(value)

    def _map(self, count: int, depth: int) -> Node:
        first_array = len(self.arrays)
        entries = {self._value(*self._token()): self.node(depth + 1) for _ in range(count)}
        if len(entries) != count:
            raise Malformed(f"has the same key twice before byte {self.at:,}")
        if _CHUNKED in entries:
            return self._join(entries, first_array)
        if entries.keys() == {"name", "fields", "values"}:
            entries = _old_namedtuple(entries)
        return Branch("dict", tuple(entries), tuple(entries.values()))

    def _join(self, entries: dict[Any, Node], first_array: int) -> Node:
        """One array in place of the flat parts that Flax splits a large one into."""
        sizes, parts = _numbered(entries.get("shape")), _numbered(entries.get("chunks"))
        if sizes is None or not parts or len(parts) != len(self.arrays) - first_array:
            raise Malformed(f"has a chunked array with no shape or no chunks before byte {self.at:,}")
        order = [expect(part, ArrayRef, "a chunk").array for part in parts]
        dtype = self.arrays[order[0]].dtype
        shape = [expect(size, Value, "an extent").value for size in sizes]
        info = ArrayInfo(checked_shape(shape, dtype, "a chunked array"), dtype)
        extents = [extent for array in order for extent in self.extents[array]]
        if any(self.arrays[i].dtype != dtype for i in order) or sum(e.length for e in extents) != info.nbytes:
            raise Malformed(f"has chunks that do not make up their array before byte {self.at:,}")
        self.arrays[first_array:], self.extents[first_array:] = [info], [extents]
        return ArrayRef(first_array)

    def _extension(self, length: int, depth: int) -> Node:
        code = self._take(1)[0]
        end = self.at + length
        self._need(end)
        node: Node
        if code in (_ARRAY, _SCALAR):
            node = self._array(scalar=code == _SCALAR)
        elif code == _COMPLEX and self._token() == ("list", 2):
            node = Value(complex(*[expect(self._token()[1], float, "a complex number") for _ in range(2)]))
        elif code == _TUPLE:
            node = expect(self.node(depth + 1), Branch, "a tuple")
            node = Branch("tuple", tuple(range(len(node.children))), node.children)
        else:
            raise Malformed(f"is not Flax msgpack: it has extension type {code} at byte {self.at:,}")
        if self.at != end:
            raise Malformed(f"has a value that does not end where it should, at byte {end:,}")
        return node

    def _array(self, *, scalar: bool) -> Node:
        what = f"the array at byte {self.at:,}"
        triple, (kind, rank) = self._token(), self._token()
        if triple != ("list", 3) or kind != "list" or rank > (0 if scalar else limits.RANK):
            raise Malformed(f"has no valid shape for {what}")
        shape = [self._value(*self._token()) for _ in range(rank)]
        name = self._value(*self._token())
        name = name.decode() if isinstance(name, bytes) else expect(name, str, f"the dtype of {what}")
        dtype = dtype_named(name.replace("datetime64", "<M8").replace("timedelta64", "<m8"))
        if dtype is None:
            raise Unread(f"gives {what} the dtype {brief(name)}")
        info = ArrayInfo(checked_shape(shape, dtype, what), dtype, "scalar" if scalar else "numpy")
        if self._token() not in (("bytes", info.nbytes), ("text", info.nbytes)):
            raise Malformed(f"does not give {what} the {info.nbytes:,} bytes that its shape needs")
        self.arrays.append(info)
        self.extents.append([Extent(self._key, self.at, info.nbytes)])
        self.at += info.nbytes
        self._file.passed(info.nbytes, self.at)
        return ArrayRef(len(self.arrays) - 1)

    def _value(self, kind: str, n: Any) -> Any:
        if kind == "value":
            return n
        if kind not in ("text", "bytes"):
            raise Malformed(f"has a container before byte {self.at:,}, where a plain value belongs")
        return self._take(n).decode() if kind == "text" else self._take(n)

    def _token(self) -> tuple[str, Any]:
        """The next item's kind, and its value or length."""
        first = self._take(1)[0]
        if first in _IMMEDIATE:
            return _IMMEDIATE[first]
        if first not in _FOLLOWED:
            raise Malformed(f"is not msgpack at byte {self.at - 1:,}")
        kind, number = _FOLLOWED[first]
        return kind, number.unpack(self._take(number.size))[0]

    def _take(self, count: int) -> bytes:
        start, stop = self.at, self.at + count
        self._taken += count
        if stop > self._buffer_at + len(self._buffer):
            self._need(stop)
            if self._taken > limits.MANIFEST_BYTES:
                raise Malformed(f"has over the limit of {limits.MANIFEST_BYTES:,} bytes outside its arrays")
            self._buffer = b""
            self._buffer_at, self._buffer = self._file.covering(start, stop)
            if self._buffer_at + len(self._buffer) < stop:
                raise truncated(self._buffer_at + len(self._buffer), stop)
        self.at = stop
        return self._buffer[start - self._buffer_at : stop - self._buffer_at]

    def _need(self, size: int) -> None:
        if size > self.size:
            raise truncated(self.size, size)


def _numbered(node: Node | None) -> list[Node] | None:
    """The children of a map keyed "0", "1", ..., which is how Flax writes a sequence."""
    if not isinstance(node, Branch):
        return None
    children = dict(zip(node.keys, node.children))
    keys = [str(i) for i in range(len(children))]
    return [children[key] for key in keys] if children.keys() == set(keys) else None


def _old_namedtuple(entries: dict[Any, Node]) -> dict[Any, Node]:
    """A namedtuple as early Flax wrote it, by field name. Any other map with those keys stays as it is."""
    fields, values = _numbered(entries["fields"]), _numbered(entries["values"])
    if fields is None or values is None or not isinstance(entries["name"], Value):
        return entries
    names = [field.value for field in fields if isinstance(field, Value) and isinstance(field.value, str)]
    return dict(zip(names, values)) if len(set(names)) == len(fields) == len(values) else entries


class _Headers:
    """Fetches the headers ahead of the scan.

    The file has no index: only each array's header tells where the next one is. On remote storage that would
    be one request after another, so the arrays passed so far are used to guess what will be needed.
    """

    def __init__(self, store: Store, key: str, options: Options) -> None:
        self._store, self._key, self._options = store, key, options
        self._fetched = deque([(0, store.read(key, 0, FIRST_READ) or b"")])
        self.size = store.size(key) or 0
        self._sizes: list[int] = []
        self._ends: list[int] = []
        self._small_since = 0  # the end of the last large array

    def passed(self, nbytes: int, end: int) -> None:
        """Note an array's size, and where it ends."""
        self._sizes.append(nbytes)
        self._ends.append(end)
        if nbytes > _SMALL_ARRAY:
            self._small_since = end

    def covering(self, start: int, stop: int) -> tuple[int, bytes]:
        """An offset and the bytes from there, which include this range unless the file has shrunk."""
        while self._fetched:
            offset, data = self._fetched.popleft()
            if offset <= start and stop <= offset + len(data):
                return offset, data
        ranges = [(start, max(stop, start + FIRST_READ))]
        if not self._store.cheap_requests and len(self._sizes) >= 4:
            small = max(self._sizes[-_HISTORY:]) <= _SMALL_ARRAY
            ranges = self._read_through(*ranges[0]) if small else self._guesses(*ranges[0])
        ranges = [(low, min(high, self.size)) for low, high in ranges if low < self.size]
        replies = concurrently(lambda each: self._store.read(self._key, *each) or b"", ranges, self._options)
        self._fetched.extend((low, reply) for (low, _), reply in zip(ranges, replies))
        return self._fetched.popleft()

    def _read_through(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Ranges that read small arrays with their headers. They grow with the run of small arrays so far."""
        ahead = min(3 * (start - self._small_since), self._store.window // 2)
        size = min(max(ahead // 4, 2 * _SMALL_ARRAY), _REQUEST, ahead)
        if size <= stop - start:
            return [(start, stop)]
        return [(at, at + size + _SLACK) for at in range(start, start + ahead, size)]

    def _guesses(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where the next headers are if the arrays go on repeating, as the layers of a model do."""
        sizes = self._sizes

        def repeated(period: int) -> int:
            most = min(len(sizes) - period, _HISTORY)
            return next((n for n in range(most) if sizes[-1 - n] != sizes[-1 - n - period]), most)

        period = max(range(1, min(len(sizes), 2 * _HISTORY)), key=repeated)
        steps = [self._ends[n] - self._ends[n - 1] for n in range(-period, 0)]
        ranges, at = [(start, stop)], self._ends[-1]
        for n in range(4 * repeated(period)):
            at += steps[n % period]
            if at - _SLACK <= ranges[-1][1]:
                ranges[-1] = ranges[-1][0], max(at + _SLACK, ranges[-1][1])
            elif len(ranges) < REQUESTS:
                ranges.append((at - _SLACK, at + _SLACK))
        return ranges
