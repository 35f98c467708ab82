"""Creates a file from parts that arrive one at a time, and that together may be larger than memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from jaxckpt.storage.base import Bytes, Store
from jaxckpt.storage.local import LocalStore, create_file, failing, sync_file

if TYPE_CHECKING:
    from jaxckpt.storage.remote.store import RemoteStore

_WRITE_BEHIND = 2**24


def largest_file(store: Store) -> int | None:
    """The most that `create` can take within the memory limit, or None if any size will do."""
    return None if isinstance(store, LocalStore) else cast("RemoteStore", store).largest_file


def create(store: Store, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
    """Make `key` hold `parts` in one atomic, durable step. False if the name is taken and not replaced."""
    if isinstance(store, LocalStore):
        return _create_local(store, store.where(key), parts, replace)
    return cast("RemoteStore", store).create(key, parts, replace=replace)


def _create_local(store: LocalStore, path: str, parts: Iterable[Bytes | bytes], replace: bool) -> bool:
    folder, name = os.path.split(path)
    staged = os.path.join(folder, f"{name[:40]}.{os.urandom(6).hex()}.partial")
    with failing(path, "write"):
        os.makedirs(folder, exist_ok=True)
        file = open(staged, "xb")  # noqa: SIM115 - an error from `parts` is not a failed write
    try:
        started = 0
        for part in parts:
            with failing(path, "write"):
                file.write(memoryview(part))  # type: ignore[arg-type]
                if (behind := file.tell() - started) >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                    # This starts the disk on these bytes, which it would otherwise leave until the sync.
                    os.posix_fadvise(file.fileno(), started, behind, os.POSIX_FADV_DONTNEED)
                    started += behind
        with failing(path, "write"):
            file.flush()
            sync_file(file.fileno())
            file.close()
            if replace:
                os.replace(staged, path)
            created = replace or create_file(staged, path)
    finally:
        with contextlib.suppress(OSError):
            file.close()
        with contextlib.suppress(OSError):
            os.unlink(staged)
    LocalStore(folder, store.engine, store.options).sync([name])
    return created
