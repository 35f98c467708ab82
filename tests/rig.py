"""Meshes, counters and child processes, for tests of saving and loading."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt.storage.local import LocalStore

ROOT = Path(__file__).parent.parent
MIB = 2**20


def mesh_of(devices=None, kind=AxisType.Auto, **sizes):
    """`mesh_of(x=4, y=2)`, on the first devices or on those with these numbers."""
    numbers = range(math.prod(sizes.values())) if devices is None else devices
    chosen = np.array([jax.devices()[n] for n in numbers]).reshape(tuple(sizes.values()))
    return Mesh(chosen, tuple(sizes), axis_types=(kind,) * len(sizes))


def ramp(*shape, dtype=np.float32):
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def on(mesh, value, *spec, memory_kind=None):
    return jax.device_put(value, NamedSharding(mesh, P(*spec), memory_kind=memory_kind))


def abstract(mesh, shape, *spec, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def assert_holds(array, expected):
    """Every shard, replicas included, has exactly these bits."""
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    if isinstance(array, jax.Array):
        for shard in array.addressable_shards:
            assert np.asarray(shard.data).tobytes() == expected[(*shard.index, ...)].tobytes()
    else:
        assert array.tobytes() == expected.tobytes()


def until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class _Watched:
    def __init__(self, queue, before_read, before_write):
        self._queue, self._before_read, self._before_write = queue, before_read, before_write

    def __getattr__(self, name):
        return getattr(self._queue, name)

    def read(self, jobs):
        self._before_read(jobs)
        return self._queue.read(jobs)

    def write(self, jobs):
        self._before_write(jobs)
        return self._queue.write(jobs)


def watching(read=len, write=len):
    """Show each batch of jobs to these functions on its way to the real engine."""
    real = LocalStore.queue
    return mock.patch.object(LocalStore, "queue", lambda store: _Watched(real(store), read, write))


@contextlib.contextmanager
def recorded_reads():
    """A list of the (key, offset, length) that are read."""
    reads = []
    with watching(read=lambda jobs: reads.extend(job[:3] for job in jobs)):
        yield reads


@contextlib.contextmanager
def stalled_writes():
    """Saves that begin within this write nothing until it ends, or until the event is set."""
    go = threading.Event()
    with watching(write=lambda jobs: go.wait()):
        try:
            yield go
        finally:
            go.set()


def start_python(code, *arguments, devices=1, **streams):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **streams)


def finish(process):
    """The output and errors of a child that must succeed."""
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors
