"""Host memory beyond the tree stays under the limit. tracemalloc sees the copies of NumPy leaves."""

import contextlib
import gc
import threading
import tracemalloc

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.reporting import events
from jaxckpt.saving.pending import shared
from tests.rig import MIB, assert_holds, mesh_of, on, ramp, stalled_writes, watching

LIMIT = 16 * MIB


@contextlib.contextmanager
def peak_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def options(tmp_path, engine):
    jaxckpt.save(tmp_path / "imports", ramp(2), options=Options(engine=engine, compression="zstd"))
    return Options(engine=engine, memory_limit=LIMIT)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_leaf_larger_than_the_limit_is_written_before_the_call_returns(tmp_path, options, compression):
    value = ramp(3001, 4096)[:, ::-1]  # strided and prime, so that chunks are copied and padded
    expected, options = value.copy(), Options(**vars(options) | {"compression": compression})
    with peak_under(LIMIT):
        handle = jaxckpt.save_async(tmp_path / "c", value, options=options)
        value[...] = 0
        handle.wait()
    assert_holds(jaxckpt.load(tmp_path / "c"), expected)


def test_the_limit_holds_over_several_pending_saves(tmp_path, options):
    tree = [ramp(256, 1024) for _ in range(6)]
    with peak_under(LIMIT):
        handles = [jaxckpt.save_async(tmp_path / str(n), tree, options=options) for n in range(6)]
        for handle in handles:
            handle.wait()
    assert shared.snapshots.used == shared.windows.used == 0


def test_a_save_blocks_only_when_pending_ones_have_taken_the_room(tmp_path):
    tree, options = [on(mesh_of(x=8), ramp(256, 1024), "x") for _ in range(6)], Options(memory_limit=LIMIT)
    handles, go, writing = [], threading.Event(), threading.Event()
    second = threading.Thread(
        target=lambda: handles.append(jaxckpt.save_async(tmp_path / "second", tree, options=options))
    )
    with stalled_writes():
        handles.append(jaxckpt.save_async(tmp_path / "first", tree, options=options))
        assert shared.snapshots.used == 6 * MIB
        with events.listening(
            lambda event: (
                event.name == "begin" and "second" in event.operation.url and (writing.set(), go.wait())
            )
        ):
            second.start()
            writing.wait()
            used, returned = shared.snapshots.used, len(handles)
            go.set()
    second.join()
    assert (used, returned) == (8 * MIB, 1)
    assert [handle.wait().nbytes for handle in handles] == [6 * MIB] * 2


def test_a_failed_save_gives_its_room_back(tmp_path, options):
    def fail(jobs):
        if any("packs" in job.key for job in jobs):
            raise OSError("refused")

    with watching(write=fail), pytest.raises(OSError, match="refused"):
        jaxckpt.save_async(tmp_path / "c", [ramp(1024)] * 100, options=options).wait()
    assert shared.snapshots.used == shared.windows.used == 0


def test_memory_and_threads_do_not_grow_with_every_save(tmp_path, options):
    tree = [np.zeros(MIB, np.uint8), on(mesh_of(x=8), ramp(8, 8), "x")]
    gc.collect()
    threads, handles = set(threading.enumerate()), []
    with peak_under(6 * MIB):
        for _ in range(15):
            handles.append(jaxckpt.save_async(tmp_path / "c", tree, overwrite=True, options=options))
            handles[-1].wait()
    for thread in set(threading.enumerate()) - threads:  # the last saves' own may still be ending
        thread.join(60)
        assert not thread.is_alive()
