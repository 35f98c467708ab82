"""Creates a file from parts that arrive one at a time, and that together may be larger than memory."""

from __future__ import annotations

from collections.abc import Iterable

from jaxckpt.storage.base import Bytes, Store


def largest_file(store: Store) -> int | None:
    return store.largest_file


def create(store: Store, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
    return store.create(key, parts, replace=replace)
