"""A load maps little more than its size, in few mappings, and each leaf gives its memory back."""

import sys

import numpy as np
import pytest

import jaxckpt
from tests.rig import MIB, finish, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASURE = """
    import resource, sys, jaxckpt
    status = lambda name: int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) // 1024
    maps = lambda: len(open("/proc/self/maps").readlines())
    load = lambda **args: jaxckpt.load(sys.argv[1], to="numpy", **args)
    load(select="0")
    size, count = status("VmSize"), maps()
    tree = load()
    print(status("VmSize") - size, maps() - count)
    resident, kept = status("VmRSS"), tree[50]
    del tree
    print(resident - status("VmRSS"), kept.min(), kept.max())
    del kept
    resource.setrlimit(resource.RLIMIT_AS, ((status("VmSize") + 64) * 2**20, -1))
    try:
        load()
    except jaxckpt.CheckpointError as error:
        print(isinstance(error, MemoryError) and "ulimit -v" in error.remedy)
"""


def test_address_space_mappings_and_resident_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # or a thread may happen to reserve 64 MiB of its own
    jaxckpt.save(tmp_path, [np.full(MIB + 100, n, np.uint8) for n in range(128)])
    size, mappings, freed, low, high, explained = finish(start_python(MEASURE, tmp_path))[0].split()
    assert int(size) < 140 and int(mappings) < 16 and int(freed) > 110
    assert (low, high, explained) == ("50", "50", "True")
