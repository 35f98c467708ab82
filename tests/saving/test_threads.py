"""Waiting saves hold no threads, and large chunks are compressed side by side."""

import os
import threading

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.format import compression
from jaxckpt.reporting import events
from tests.rig import MIB, stalled_writes


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts the engine's threads too")
@pytest.mark.parametrize("paths", [1, 100])
def test_threads_do_not_grow_with_the_saves_that_wait(tmp_path, paths):
    jaxckpt.save(tmp_path / "first", np.zeros(2))  # JAX starts its own threads at its first use
    before, options = len(os.listdir("/proc/self/task")), Options(threads=4)
    with stalled_writes():
        handles = [
            jaxckpt.save_async(tmp_path / str(n % paths), np.full(2, n), overwrite=True, options=options)
            for n in range(100)
        ]
        assert len(os.listdir("/proc/self/task")) - before <= min(paths, 8) * 5 + 1  # and the watcher
    for handle in handles:
        handle.wait()
    assert jaxckpt.load(tmp_path / str(99 % paths)).tolist() == [99, 99]


def test_a_save_that_waits_for_its_path_holds_up_no_other(tmp_path):
    began = threading.Event()
    with stalled_writes(), events.listening(lambda e: e.name == "claim" and began.set()):
        handles = [jaxckpt.save_async(tmp_path / "slow", n, overwrite=True) for n in range(20)]
        began.wait(60)
        began.clear()
        handles.append(jaxckpt.save_async(tmp_path / "other", 0))
        assert began.wait(60)
    for handle in handles:
        handle.wait()


@pytest.mark.parametrize("format", ["save", "zarr"])
def test_full_sized_chunks_are_compressed_by_as_many_threads_as_there_are(tmp_path, monkeypatch, format):
    together, real = threading.Barrier(4, timeout=60), compression.compress
    value, options = np.zeros(128 * MIB, np.uint8), Options(compression="zstd", threads=4)
    jaxckpt.save(tmp_path / "in", value, options=options)
    monkeypatch.setattr(compression, "compress", lambda *args: (together.wait(), real(*args))[1])
    if format == "save":
        jaxckpt.save(tmp_path / "out", value, options=options)
    else:
        jaxckpt.convert(tmp_path / "in", tmp_path / "out", format=format, options=options)
    assert len([*(tmp_path / "out").rglob("c.*")]) == 4
