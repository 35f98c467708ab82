"""Gives `zipfile` an archive in a store, and lets several of its members be read at once."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from typing import Any, NamedTuple, cast

from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.locations import Extent, Fault
from jaxckpt.sources.untrusted import Malformed, Unread, brief
from jaxckpt.storage.base import Store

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


def entries(store: Store, options: Options) -> list[tuple[zipfile.ZipInfo, int]]:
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


class Member(NamedTuple):
    entry: zipfile.ZipInfo
    stored: Extent


def member_of(store: Store, entry: zipfile.ZipInfo, end: int) -> tuple[Member, bytes]:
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
    return Member(entry, stored), head


class Stream:
    """A member's content, read forwards. `zipfile` checks its CRC on reaching the end."""

    def __init__(self, store: Store, member: Member, options: Options) -> None:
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
