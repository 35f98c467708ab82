"""Reads the index of an OCDBT database: which key's bytes lie where.

The format is at https://google.github.io/tensorstore/kvstore/ocdbt/. tensorstore's driver is unsuitable for
untrusted files: it cannot check a reference before following it, and it only returns whole values, which in
Orbax checkpoints are up to 2 GiB.
"""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

import zstandard

from jaxckpt.format import limits
from jaxckpt.format.chunks import crc32c
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.locations import Extent, Fault, InMemory, read_now
from jaxckpt.sources.untrusted import Malformed, Unread, inside, parsing, read_whole
from jaxckpt.storage.base import Store

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_NUMBERED = re.compile(r"manifest\.[0-9a-f]{16}")
# An index may unpack to this much, and then to so many times its stored size.
_FREE_BYTES, _RATIO = 2**26, 1024
_NUMBER_BYTES = 32  # charged for each number, which costs memory however few bytes it took


class _NodeRef(NamedTuple):
    key: str
    base: bytes  # what the node's own file names are relative to
    offset: int
    length: int
    height: int
    prefix: bytes  # of all the keys below it


def read_index(store: Store, folder: str, options: Options) -> dict[bytes, Extent | InMemory] | None:
    """Every key in the database at `folder` ("" or ending with `/`), or None if there is no database."""
    manifest = read_whole(store, folder + MANIFEST)
    if manifest is None:
        return None
    index = _Index(store, folder)
    level = index.roots(folder + MANIFEST, manifest)
    while level:
        with parsing(store, folder + MANIFEST):
            index.claim([(ref.key, ref.offset, ref.length) for ref in level])
        nodes = concurrently(index.fetch, level, options)
        level = [child for ref, data in zip(level, nodes) for child in index.enter(ref, data)]
    with parsing(store, folder + MANIFEST):
        _check_apart([v[:3] for v in index.values.values() if isinstance(v, Extent)])
    return index.values


class _Index:
    """The keys found so far, and how much more may be unpacked."""

    def __init__(self, store: Store, folder: str) -> None:
        self.values: dict[bytes, Extent | InMemory] = {}
        self._store, self._folder = store, folder
        self._nodes: list[tuple[str, int, int]] = []
        self._stored = self._spent = 0
        self._body, self._at = b"", 0

    def roots(self, key: str, data: bytes) -> list[_NodeRef]:
        """The root of the newest version, unless that is empty."""
        with parsing(self._store, key):
            self._unpack(data, _MANIFEST_MAGIC)
            self._take(16)  # the database's id
            numbered, _, _ = self._numbers(3)
            self._take(1)
            self._take(4 * self._number())  # a compression level, if there is compression
            if numbered:
                # On storage with no atomic replace, each version has a manifest of its own.
                names = filter(_NUMBERED.fullmatch, self._store.list(self._folder.rstrip("/"), 1) or ())
                newest = self._folder + max(names, default=MANIFEST)
                if newest == key or not key.endswith(MANIFEST):
                    raise Malformed(
                        "refers to numbered manifests, which are missing or cannot be listed here"
                    )
                return self.roots(newest, read_whole(self._store, newest) or b"")
            files = self._files(b"")
            count = self._number()
            self._numbers(count)  # generations, ascending
            height = self._take(count)[-1]
            file, offset, length, keys = [self._numbers(count)[-1] for _ in range(4)]
            return [_NodeRef(*self._path(files[file]), offset, length, height, b"")] if keys else []

    def claim(self, spans: list[tuple[str, int, int]]) -> None:
        """Check nodes before they are read, so that none is reached twice or is too large."""
        self._nodes += spans
        _check_apart(self._nodes)
        if sum(length for _, _, length in self._nodes) > limits.MANIFEST_BYTES:
            raise Malformed(f"has an index over the limit of {limits.MANIFEST_BYTES:,} bytes")

    def fetch(self, ref: _NodeRef) -> bytes:
        with parsing(self._store, ref.key):
            try:
                return read_now(self._store, Extent(ref.key, ref.offset, ref.length))
            except Fault as fault:
                raise Malformed(fault.problem) from None

    def enter(self, ref: _NodeRef, data: bytes) -> list[_NodeRef]:
        """Note a leaf node's values, or return an interior node's children."""
        with parsing(self._store, ref.key):
            self._unpack(data, _NODE_MAGIC)
            if self._take(1)[0] != ref.height:
                raise Malformed("has an index node at the wrong height")
            files = self._files(ref.base)
            count = self._number()
            shared, own = self._numbers(max(count - 1, 0)), self._numbers(count)
            common = self._numbers(count) if ref.height else []
            keys = self._strings(shared, own)
            self._spend(len(ref.prefix) * count)
            if ref.height:
                ids, offsets, lengths = [self._numbers(count) for _ in range(3)]
                return [
                    _NodeRef(*self._path(files[i]), offset, length, ref.height - 1, ref.prefix + key[:n])
                    for i, offset, length, key, n in zip(ids, offsets, lengths, keys, common)
                ]
            lengths, elsewhere = self._numbers(count), self._numbers(count)
            ids, offsets = [self._numbers(count - elsewhere.count(0)) for _ in range(2)]
            paths = {i: self._path(files[i])[0] for i in set(ids)}
            places = zip(ids, offsets)
            for key, length, indirect in zip(keys, lengths, elsewhere):
                if indirect:
                    file, offset = next(places)
                    self.values[ref.prefix + key] = Extent(paths[file], offset, length)
                else:
                    self.values[ref.prefix + key] = InMemory(ref.key, self._take(length))
            return []

    def _unpack(self, data: bytes, magic: bytes) -> None:
        if data[:4] != magic or len(data) < 18 or int.from_bytes(data[4:12], "little") != len(data):
            raise Malformed("is truncated, or is not part of an OCDBT database")
        if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise Malformed("fails its checksum")
        if data[12] != 0 or data[13] > 1:
            raise Unread("is in a later version of OCDBT")
        self._stored += len(data)
        self._body, self._at = data[14:-4], 0
        if data[13]:
            parts = []
            try:
                stream = zstandard.ZstdDecompressor().stream_reader(self._body, read_across_frames=True)
                while part := stream.read(2**20):
                    self._spend(len(part))
                    parts.append(part)
            except zstandard.ZstdError as error:
                raise Malformed(f"does not decompress ({error})") from None
            self._body = b"".join(parts)

    def _files(self, base: bytes) -> list[tuple[bytes, bytes]]:
        """A table of files: each one's path, and the base that it passes on."""
        count = self._number()
        shared, own, bases = self._numbers(max(count - 1, 0)), self._numbers(count), self._numbers(count)
        self._spend(2 * len(base) * count)
        return [(base + path, base + path[:n]) for path, n in zip(self._strings(shared, own), bases)]

    def _path(self, file: tuple[bytes, bytes]) -> tuple[str, bytes]:
        self._spend(len(file[0]))
        return self._folder + inside(file[0].decode()), file[1]

    def _strings(self, shared: list[int], own: list[int]) -> list[bytes]:
        """Sorted strings, each stored as what it adds to a prefix of the one before."""
        self._spend(sum(shared))
        strings, last = [], b""
        for keep, add in zip([0, *shared], own):
            last = last[:keep] + self._take(add)
            strings.append(last)
        return strings

    def _numbers(self, count: int) -> list[int]:
        self._spend(count * _NUMBER_BYTES)
        return [self._number() for _ in range(count)]

    def _number(self) -> int:
        number = 0
        for shift in range(0, 63, 7):
            byte = self._body[self._at]
            self._at += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        # Only the root of an empty version has one this long, and it is never followed.
        return number | self._take(1)[0] << 63

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._body):
            raise Malformed("has an index node that ends early")
        return self._body[self._at - count : self._at]

    def _spend(self, nbytes: int) -> None:
        self._spent += nbytes
        allowed = min(_FREE_BYTES + _RATIO * self._stored, 4 * limits.MANIFEST_BYTES)
        if self._spent > allowed:
            raise Malformed(f"has an index that unpacks to over the limit of {allowed:,} bytes")


def _check_apart(spans: list[tuple[str, int, int]]) -> None:
    """Refuse overlapping ranges, which would let a small file claim to hold any number of arrays."""
    if any(offset + length > limits.ARRAY_BYTES for _, offset, length in spans):
        raise Malformed("has an index that points far past the end of any file")
    for (key, offset, length), (next_key, next_offset, _) in itertools.pairwise(sorted(spans)):
        if key == next_key and offset + max(length, 1) > next_offset:
            raise Malformed(f"has an index that points twice at byte {next_offset:,} of {key}")
