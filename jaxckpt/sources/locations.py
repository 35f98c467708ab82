"""Where some stored bytes lie."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxckpt.format.chunks import BLOCK
from jaxckpt.storage.base import Bytes, Copy, Read, Store, damaged


class Extent(NamedTuple):
    """A byte range of a file, with the checksums of its blocks if the format has them."""

    key: str
    offset: int
    length: int
    crcs: bytes | None = None

    def part(self, start: int, stop: int) -> Extent:
        return Extent(self.key, self.offset + start, stop - start)

    def request(self, start: int, stop: int, leaf: str) -> tuple[Read, Bytes]:
        """A read of these bytes into a new buffer, and that buffer. With checksums, they are whole blocks."""
        buffer = np.empty(min(stop, self.length) - start, np.uint8)
        crcs = self.crcs and self.crcs[start // BLOCK * 4 : -(-stop // BLOCK) * 4]
        return Read(self.key, self.offset + start, len(buffer), crcs, [Copy(buffer, 0, ())], leaf), buffer


class InMemory(NamedTuple):
    """Bytes that have been read from the file at `key`."""

    key: str
    data: bytes | memoryview

    @property
    def length(self) -> int:
        return len(self.data)

    def part(self, start: int, stop: int) -> InMemory:
        return InMemory(self.key, self.data[start:stop])


class WholeFile(NamedTuple):
    """A file whose size is not known yet, nor whether it exists."""

    key: str

    def located(self, store: Store, small: int = 0) -> Extent | InMemory | None:
        """None if it is absent. A file under `small` bytes is read now, which saves asking for its size."""
        if small:
            data = store.read(self.key, 0, small)
            if data is None or len(data) < small:
                return None if data is None else InMemory(self.key, data)
        size = store.size(self.key)
        return None if size is None else Extent(self.key, 0, size)


Location = Extent | InMemory | WholeFile


class Fault(Exception):
    """A file does not hold what it should. The caller knows which leaf that damages."""

    def __init__(self, key: str, problem: str) -> None:
        self.key, self.problem = key, problem


@contextlib.contextmanager
def reporting_damage(store: Store, leaf: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise damaged(store, fault.key, leaf, fault.problem) from None


def read_now(store: Store, location: Extent | InMemory) -> bytes:
    """The bytes of a small piece of metadata."""
    if isinstance(location, InMemory):
        return bytes(location.data)
    data = store.read(location.key, location.offset, location.offset + location.length)
    if data is None or len(data) < location.length:
        raise Fault(location.key, "is missing" if data is None else "is truncated")
    return data
