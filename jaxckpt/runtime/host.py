"""The cores and memory that this process may use, within its container's limits and its own."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_WHEN_UNKNOWN = 8 * 2**30


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that the container gets, rounded up."""
    quotas = []
    for folder, unified in _cgroups(root, "cpu"):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


def free_memory(root: Path = Path("/")) -> int:
    """What the host has free, or what the container has left if that is less."""
    return min([_host_free(root), *_containers_free(root)])


def free_address_space() -> int:
    """What `ulimit -v` and `ulimit -d` leave."""
    free = sys.maxsize
    with contextlib.suppress(ImportError, OSError):  # only Linux says how much is in use
        import resource

        for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                pages = int(Path("/proc/self/statm").read_text().split()[column])
                free = min(free, limit - pages * resource.getpagesize())
    return free


def _host_free(root: Path) -> int:
    with contextlib.suppress(OSError, KeyError, ValueError):
        return _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return _WHEN_UNKNOWN


def _containers_free(root: Path) -> list[int]:
    """The room under each limit above this process. Inactive page cache counts as room."""
    free = []
    for folder, unified in _cgroups(root, "memory"):
        limit, used, cache = (
            ("memory.max", "memory.current", "inactive_file")
            if unified
            else ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        )
        with contextlib.suppress(OSError, ValueError):  # without a limit, the file says "max"
            room = int((folder / limit).read_text())
            if room < 2**62:
                room -= int((folder / used).read_text())
                free.append(max(room + _table(folder / "memory.stat").get(cache, 0), 0))
    return free


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and of each above it, and whether it is of version 2."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, inner = controller if controllers else "", Path(group.lstrip("/"))
                for level in (inner, *inner.parents):
                    yield root / "sys/fs/cgroup" / mount / level, not controllers


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
