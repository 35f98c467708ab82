"""How much host memory a call may use."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path

from jaxckpt.options import Options

_WINDOW = 512 * 2**20
_SMALLEST_WINDOW = 2**16  # with less, a leaf would move a few elements at a time
_WHEN_UNKNOWN = 8 * 2**30


def memory_limit(options: Options) -> int:
    """The bytes that this process may use beyond the tree."""
    return options.memory_limit or _default_limit(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _default_limit(second: int) -> int:
    """Looked up once a second at most, since a save asks several times while training waits."""
    return max(free_memory() // 2, 2**24)


def window(options: Options) -> int:
    """The bytes that one stage of streaming may hold.

    There are two stages, the pipeline's buffers and the engine's, so streaming takes half of the limit.
    """
    return max(min(memory_limit(options) // 4, _WINDOW), _SMALLEST_WINDOW)


def free_memory(root: Path = Path("/")) -> int:
    """What the host has free, or what the container has left if that is less."""
    return min([_host_free(root), *_containers_free(root)])


def _host_free(root: Path) -> int:
    with contextlib.suppress(OSError, KeyError, ValueError):
        return _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return _WHEN_UNKNOWN


def _containers_free(root: Path) -> list[int]:
    """The room under each cgroup limit above this process. Inactive page cache counts as room."""
    free = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, limit, used, cache = "", "memory.max", "memory.current", "inactive_file"
            elif "memory" in controllers.split(","):
                mount, limit, used = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
                cache = "total_inactive_file"
            else:
                continue
            inner = Path(group.lstrip("/"))
            for level in (inner, *inner.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
                    room = int((folder / limit).read_text())
                    if room < 2**62:
                        room -= int((folder / used).read_text())
                        free.append(max(room + _table(folder / "memory.stat").get(cache, 0), 0))
    return free


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
