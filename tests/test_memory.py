"""The default memory limit: half of what is free, container limits counted."""

import pytest

from jaxckpt import Options
from jaxckpt.runtime import memory

GIB = 2**30
HOST = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {32 * 2**20} kB\nHugePages_Total: 0\n"}


def v2(group, limit, used, cache=0):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": f"anon 1\ninactive_file {cache}"}
    return {f"sys/fs/cgroup/{group}/{name}": f"{text}\n" for name, text in files.items()}


def v1(limit, used, cache=0):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": f"total_inactive_file {cache}"}
    listing = {"proc/self/cgroup": "3:cpu:/docker/1\n2:memory:/docker/1\n"}
    return listing | {f"sys/fs/cgroup/memory/memory.{name}": f"{text}\n" for name, text in files.items()}


IN_POD = {"proc/self/cgroup": "0::/pod/job\n"}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 32),
        (IN_POD | v2("pod/job", "max", GIB), 32),
        (IN_POD | v2("pod/job", 100 * GIB, GIB), 32),
        (IN_POD | v2("pod/job", 8 * GIB, 7 * GIB, cache=2 * GIB), 3),
        (IN_POD | v2("pod/job", 8 * GIB, GIB) | v2("pod", 10 * GIB, 8 * GIB), 2),
        (IN_POD | v2("pod/job", GIB, 2 * GIB), 0),
        (v1(8 * GIB, 4 * GIB, cache=GIB), 5),
        (v1(2**63 - 4096, GIB), 32),
        ({"proc/self/cgroup": "nonsense"}, 32),
    ],
)
def test_free_memory_is_the_least_of_the_hosts_and_each_containers(tmp_path, files, free):
    for name, text in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_memory(tmp_path) == free * GIB


def test_a_host_without_proc_still_has_a_limit(tmp_path):
    assert memory.free_memory(tmp_path) > 2**27


def test_the_default_is_half_of_what_is_free_and_the_window_stays_small(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 100 * GIB)
    monkeypatch.setattr(memory, "_default_limit", memory._default_limit.__wrapped__)
    assert memory.memory_limit(Options()) == 50 * GIB and memory.window(Options()) <= GIB
    assert memory.window(Options(memory_limit=GIB)) == GIB // 4
