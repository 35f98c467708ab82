"""The default memory limit and thread count, with the container's limits and the process's counted."""

import os
import shutil

import pytest

from jaxckpt import Options
from jaxckpt.runtime import host, memory
from tests.rig import finish, start_python

GIB = 2**30
HOST = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {32 * 2**20} kB\nHugePages_Total: 0\n"}


def v2(group, limit, used, cache=0):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": f"anon 1\ninactive_file {cache}"}
    return {f"sys/fs/cgroup/{group}/{name}": f"{text}\n" for name, text in files.items()}


def v1(limit, used, cache=0):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": f"total_inactive_file {cache}"}
    listing = {"proc/self/cgroup": "3:cpu:/docker/1\n2:memory:/docker/1\n"}
    return listing | {f"sys/fs/cgroup/memory/memory.{name}": f"{text}\n" for name, text in files.items()}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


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
    write(tmp_path, HOST | files)
    assert host.free_memory(tmp_path) == free * GIB


def test_a_host_without_proc_still_has_a_limit(tmp_path):
    assert host.free_memory(tmp_path) > 2**27


def test_the_default_is_half_of_what_is_free_and_the_window_stays_small(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 100 * GIB)
    monkeypatch.setattr(memory, "_free_memory", memory._free_memory.__wrapped__)
    assert memory.memory_limit(Options()) == 50 * GIB and memory.window(Options()) <= GIB
    assert memory.window(Options(memory_limit=GIB)) == GIB // 4


def quota_v1(quota):
    files = {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota, "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}
    return files | {"proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        (IN_POD | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000\n"}, None),
        (IN_POD | {"sys/fs/cgroup/pod/job/cpu.max": "250000 100000\n"}, 3),
        (IN_POD | {"sys/fs/cgroup/pod/job/cpu.max": "800 100", "sys/fs/cgroup/pod/cpu.max": "50 100"}, 1),
        (quota_v1("400000\n"), 4),
        (quota_v1("-1\n"), None),
    ],
)
def test_a_containers_cpu_quota_bounds_the_cores(tmp_path, monkeypatch, files, cores):
    write(tmp_path, files)
    quota = host.cpu_quota(tmp_path)
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96), raising=False)
    assert host.usable_cores() == (cores or 96)


ULIMIT = """
    import resource, sys, numpy as np, jaxckpt
    tree = [np.zeros(2**26, np.uint8) for _ in range(16)]
    jaxckpt.save(f"{sys.argv[1]}/first", np.ones(2**22))
    used = int(open("/proc/self/statm").read().split()[int(sys.argv[3])]) * resource.getpagesize()
    resource.setrlimit(getattr(resource, sys.argv[2]), (used + 900 * 2**20,) * 2)
    jaxckpt.save_async(f"{sys.argv[1]}/large", tree).wait()
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@pytest.mark.parametrize(("limit", "column"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_a_snapshot_stays_within_ulimit(tmp_path, limit, column):
    finish(start_python(ULIMIT, tmp_path, limit, column))
    shutil.rmtree(tmp_path / "large")
