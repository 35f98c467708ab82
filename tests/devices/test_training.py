"""What saves and loads cost a job that goes on training, on eight simulated accelerators."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jaxckpt
from jaxckpt import Options
from jaxckpt.devices import pinned
from jaxckpt.saving import write
from tests.accelerator import accelerators, compilations
from tests.rig import MIB, abstract, assert_holds, mesh_of, on, ramp, stalled_writes, until, watching

W = ramp(1024, 1024)


def state(count, devices=8, **settings):
    """Leaves of 4 MiB."""
    return [on(mesh_of(x=devices), W + n, "x", **settings) for n in range(count)]


def check(path, count):
    for n, leaf in zip(range(count), jaxckpt.load(path, to="numpy"), strict=True):
        assert_holds(leaf, W + n)


def test_by_default_no_device_memory_is_held_once_the_call_returns(tmp_path):
    with accelerators() as gpus, stalled_writes():
        jaxckpt.save_async(tmp_path, state(4))
        assert not any(gpus.used.values())
    check(tmp_path, 4)


def test_a_step_may_take_all_the_memory_for_the_first_time_right_after_a_save(tmp_path):
    """As a first evaluation does. The allocator does not wait, and no copy can start while the step runs."""
    with accelerators(limit=60 * MIB) as gpus:
        gpus.train(used=10 * MIB, peak=30 * MIB)
        with stalled_writes():
            jaxckpt.save_async(tmp_path, state(4))
            with gpus.computing():
                gpus.train(used=0, peak=50 * MIB)
    check(tmp_path, 4)


def test_a_snapshot_on_the_device_leaves_it_while_the_next_step_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(pinned, "_RING", 16 * MIB)
    tree, options = state(4), Options(snapshot="device")
    with accelerators() as gpus:
        for _ in range(3):
            jaxckpt.save_async(tmp_path, tree, overwrite=True, options=options).wait()
        with stalled_writes():
            jaxckpt.save_async(tmp_path, tree, overwrite=True, options=options)
            with gpus.computing():
                until(lambda: not any(gpus.used.values()))
    check(tmp_path, 4)


def test_each_gpu_has_its_own_cap_so_a_state_larger_than_one_ends_up_all_pinned(tmp_path, monkeypatch):
    monkeypatch.setattr(pinned, "_RING", 4 * MIB)
    tree, held = state(8), []
    with accelerators(pinned_limit=16 * MIB) as gpus:
        for _ in range(6):
            with stalled_writes():
                handle = jaxckpt.save_async(tmp_path, tree, overwrite=True)
                held.append(gpus.pool.used)
            handle.wait()
    assert held[-1] == 32 * MIB and not gpus.pool.refusals
    assert all(pool.size <= 8 * MIB for pool in gpus.pool.values())
    check(tmp_path, 8)


def test_once_the_pools_have_grown_a_save_blocks_on_a_few_calls(tmp_path):
    tree = [on(mesh_of(x=8), W[:8, : 1 + n % 7], "x") for n in range(100)] + state(4)
    with accelerators() as gpus:
        for _ in range(3):
            gpus.calls.clear()
            with stalled_writes():
                handle = jaxckpt.save_async(tmp_path, tree, overwrite=True)
                calls = gpus.calls.total()
            handle.wait()
    assert calls == 2  # one to start the copies, and one to wait for them


@pytest.mark.parametrize("gpu", [True, False], ids=["gpu", "tpu"])
def test_shards_in_another_axis_order_are_transposed_by_the_workers(tmp_path, monkeypatch, gpu):
    real_test, real_bytes, threads = pinned._is_transposed, write.raw_bytes, set()

    def is_transposed(view):
        if transposed := real_test(view):
            threads.add(threading.current_thread().name)
        return transposed

    def raw_bytes(value, shape):
        assert value.flags.c_contiguous
        return real_bytes(value, shape)

    monkeypatch.setattr(pinned, "_is_transposed", is_transposed)
    monkeypatch.setattr(write, "raw_bytes", raw_bytes)
    tree = [jax.device_put(x, Format(Layout((1, 0)), x.sharding)) if gpu else x for x in state(2)]
    with accelerators(gpu=gpu, transposed=not gpu):
        for _ in range(3):
            jaxckpt.save_async(tmp_path, tree, overwrite=True).wait()
            check(tmp_path, 2)
    assert threads == {"jaxckpt"}


def test_offloaded_shards_are_copied_side_by_side(tmp_path, monkeypatch):
    real, together = pinned.memory.allocate, threading.Barrier(2, timeout=60)

    def allocate(nbytes):
        together.wait()
        return real(nbytes)

    tree = state(2, devices=2, memory_kind="pinned_host")
    with accelerators(), stalled_writes(), monkeypatch.context() as patch:
        patch.setattr(pinned.memory, "allocate", allocate)
        jaxckpt.save_async(tmp_path, tree)
        for leaf in tree:
            leaf.delete()
    check(tmp_path, 2)


@pytest.mark.parametrize("mode", ["auto", "device", "blocking"])
def test_eight_devices_take_no_more_compilations_than_one(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("jaxckpt.saving.plan.CHUNK_TARGET", MIB // 8)
    monkeypatch.setattr("jaxckpt.loading.plan._PINNED_SLOT", MIB // 8)
    monkeypatch.setattr(pinned, "_RING", 4 * MIB)
    value, counts = ramp(1024, 1024 - len(mode), dtype=jnp.bfloat16), {}
    for devices in (1, 8):
        tree, path = [on(mesh_of(x=devices), value, "x")] * 4, tmp_path / str(devices)
        with accelerators(devices), compilations() as saving:
            if mode == "blocking":
                jaxckpt.save(path, tree)
            else:
                jaxckpt.save_async(path, tree, options=Options(snapshot=mode)).wait()
        with accelerators(devices), compilations() as loading:
            loaded = jaxckpt.load(path, tree)
        assert_holds(loaded[1], value)
        counts[devices] = len(saving), len(loading)
    assert 0 < counts[8][0] <= counts[1][0] and 0 < counts[8][1] <= counts[1][1]


def test_a_load_reads_while_it_compiles(tmp_path):
    value, reading, overlapped = ramp(96, 6008), threading.Event(), []
    jaxckpt.save(tmp_path, value, options=Options(memory_limit=2**20))
    like = abstract(mesh_of(x=2), value.shape, None, "x")
    with (
        accelerators(),
        watching(read=lambda jobs: reading.set()),
        compilations(lambda: overlapped.append(reading.wait(60))),
    ):
        loaded = jaxckpt.load(tmp_path, like, options=Options(memory_limit=2**21))
    assert overlapped and all(overlapped)
    assert_holds(loaded, value)


def test_a_load_has_slots_on_their_way_to_every_device(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.loading.plan._PINNED_SLOT", 2**16)
    monkeypatch.setattr("jaxckpt.runtime.memory._WINDOW", 2**20)
    tree, busy = [jax.device_put(W[:16] + n, jax.devices()[n % 8]) for n in range(64)], []
    jaxckpt.save(tmp_path, tree)
    with accelerators() as gpus, watching(read=lambda jobs: busy.append(gpus.receiving())):
        loaded = jaxckpt.load(tmp_path, tree)
    assert max(busy) == 8
    assert_holds(loaded[-1], np.asarray(tree[-1]))
