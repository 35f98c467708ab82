"""Where the bytes of one key lie, in a file of its own or in an OCDBT database, and how to read them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt.storage.base import Store, damaged


class Fault(Exception):
    """A file does not hold what it should. The caller knows which leaf that damages."""

    def __init__(self, key: str, problem: str) -> None:
        self.key, self.problem = key, problem


@contextlib.contextmanager
def blaming(store: Store, leaf: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise damaged(store, fault.key, leaf, fault.problem) from None


class Stored(NamedTuple):
    """A value: `data` if its bytes are at hand, else `spans` of the file at `key`, else that whole file."""

    key: str
    spans: tuple[tuple[int, int], ...] | None = None  # offsets and lengths
    data: bytes | None = None

    @property
    def whole_file(self) -> bool:
        return self.data is None and self.spans is None

    @property
    def length(self) -> int:
        """The size of a value that is not a whole file."""
        return len(self.data) if self.data is not None else sum([n for _, n in self.spans or ()])

    def located(self, store: Store, small: int = 0) -> Stored | None:
        """This value with a known length, or None if it is absent. A file under `small` bytes is read now."""
        if not self.whole_file:
            return self
        if small:
            data = store.read(self.key, 0, small)
            if data is None or len(data) < small:
                return None if data is None else Stored(self.key, data=data)
        size = store.size(self.key)
        return None if size is None else Stored(self.key, ((0, size),))

    def part(self, start: int, stop: int) -> Stored:
        if self.data is not None:
            return Stored(self.key, data=self.data[start:stop])
        spans = []
        for offset, length in self.spans or ():
            if max(start, 0) < min(stop, length):
                spans.append((offset + max(start, 0), min(stop, length) - max(start, 0)))
            start, stop = start - length, stop - length
        return Stored(self.key, tuple(spans))

    def read_part(self, store: Store, start: int, stop: int) -> bytes:
        """These bytes of the value, cut short at its end."""
        if not self.whole_file:
            return self.part(start, stop).read(store)
        if (data := store.read(self.key, start, stop)) is None:
            raise Fault(self.key, "is missing")
        return data

    def read(self, store: Store) -> bytes:
        if self.data is not None:
            return self.data
        parts = []
        for offset, length in self.spans or ():
            data = store.read(self.key, offset, offset + length)
            if data is None or len(data) < length:
                raise Fault(self.key, "is missing" if data is None else "is truncated")
            parts.append(data)
        return b"".join(parts)
