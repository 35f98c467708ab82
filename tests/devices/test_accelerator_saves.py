"""Saves from simulated accelerators: where snapshots go, what overlaps, and how much memory they take."""

import collections
import contextlib
import dataclasses
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.devices import pinned, shards, transfers
from jaxckpt.format import compression
from jaxckpt.plan.writes import Share
from jaxckpt.processes.group import join
from jaxckpt.runtime import memory
from jaxckpt.saving.describe import describe_save
from jaxckpt.storage.locate import open_store
from tests.accelerator import GIB, accelerators
from tests.rig import MIB, assert_holds, mesh_of, on, ramp, stalled_writes, until, watching

W = ramp(1024, 1024)
PATIENCE = 60


def state(count=4, *spec, devices=2):
    """Leaves of 4 MiB."""
    return [on(mesh_of(x=devices), W + n, *(spec or ("x",))) for n in range(count)]


def save_and_delete(path, tree, **options):
    handle = jaxckpt.save_async(path, tree, overwrite=True, options=Options(**options))
    for leaf in jax.tree.leaves(tree):
        leaf.delete()
    return handle


def check(path, count=4):
    loaded = jaxckpt.load(path, to="numpy")
    assert len(loaded) == count
    for n, leaf in enumerate(loaded):
        assert_holds(leaf, W + n)


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(pinned, "_RING", 8 * MIB)  # for up to four GPUs together


def test_cpu_shards_are_not_copied(tmp_path):
    with accelerators(0) as gpus:
        jaxckpt.save_async(tmp_path, state()).wait()
    assert not gpus.calls


def test_on_the_device_the_call_runs_one_program_and_each_byte_then_crosses_once(tmp_path):
    with accelerators() as gpus:
        with stalled_writes():
            handle = save_and_delete(tmp_path, state(), snapshot="device")
            assert gpus.calls["copy"] == 1 and sum(gpus.used.values()) == 16 * MIB
        handle.wait()
        assert gpus.moved == {"copy": 16 * MIB, "to_pinned": 16 * MIB}
        assert gpus.pool.used == sum(gpus.used.values()) == 0
    check(tmp_path)


def test_a_snapshot_passes_through_the_ring_while_hung_writes_hold_all_of_it_they_may(tmp_path, small_ring):
    go = threading.Event()
    with accelerators() as gpus, watching(write=lambda jobs: "/c." in jobs[0].key and go.wait(PATIENCE)):
        try:
            save_and_delete(tmp_path / "hung", state(8), snapshot="device", threads=4)
            until(lambda: gpus.calls["to_pinned"] >= 4)
            save_and_delete(tmp_path / "next", state(8))
            assert gpus.pool.size <= 16 * MIB and not gpus.calls["to_host"]
        finally:
            go.set()
    check(tmp_path / "hung", 8)
    check(tmp_path / "next", 8)


@pytest.mark.parametrize(("mode", "on_device"), [("auto", 0), ("device", 12), ("host", 0)])
def test_the_mode_sets_how_much_of_each_device_a_snapshot_takes(tmp_path, mode, on_device):
    with accelerators(limit=32 * MIB) as gpus:
        gpus.train(used=20 * MIB, peak=24 * MIB)
        with stalled_writes():
            save_and_delete(tmp_path, state(8), snapshot=mode)
            assert gpus.moved["copy"] == 2 * on_device * MIB
            assert gpus.moved["to_pinned"] == (32 - 2 * on_device) * MIB
    check(tmp_path, 8)


def test_pending_saves_share_the_room_on_a_device(tmp_path):
    with accelerators(limit=8 * MIB) as gpus, stalled_writes():
        for n in range(3):
            save_and_delete(tmp_path / str(n), state(3), snapshot="device")
        assert max(gpus.peak.values()) == 8 * MIB
    for n in range(3):
        check(tmp_path / str(n), 3)


def test_when_asked_a_snapshot_on_the_device_needs_no_room_on_the_host(tmp_path):
    with accelerators() as gpus, stalled_writes():
        save_and_delete(tmp_path, state(8), snapshot="device", memory_limit=8 * MIB)
        assert gpus.moved["copy"] == 32 * MIB
    check(tmp_path, 8)


def test_host_snapshots_pin_one_doubling_at_a_time_until_they_are_all_pinned(tmp_path, small_ring):
    sizes, held = [], []
    with accelerators() as gpus:
        for _ in range(6):
            with stalled_writes():
                handle = save_and_delete(tmp_path, state(10), snapshot="host")
                held.append(gpus.pool.used // MIB)
            handle.wait()
            sizes.append(gpus.pool.size // MIB)
    assert held == [0, 4, 16, 40, 40, 40]
    assert all(size <= most for size, most in zip(sizes, [8, 16, 32, 64, 64, 64]))
    check(tmp_path, 10)


@pytest.mark.parametrize("limit", [24 * MIB, 64 * MIB, 100 * MIB])
def test_pinned_and_ordinary_memory_together_stay_within_the_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(memory, "map_huge_pages", lambda nbytes: None)  # so that tracemalloc sees it
    monkeypatch.setattr(memory, "_WINDOW", 8 * MIB)
    tree, options = state(12), Options(memory_limit=limit, snapshot="host")
    with accelerators() as gpus:
        jaxckpt.save(tmp_path, tree, options=options)
        tracemalloc.start()
        try:
            for _ in range(5):
                tracemalloc.reset_peak()
                jaxckpt.save_async(tmp_path, tree, overwrite=True, options=options).wait()
                assert gpus.pool.size + tracemalloc.get_traced_memory()[1] <= limit
        finally:
            tracemalloc.stop()
    assert gpus.pool.size
    check(tmp_path, 12)


def test_a_state_larger_than_the_pools_leaves_half_of_each_to_training(tmp_path):
    with accelerators(pinned_limit=16 * MIB) as gpus:
        for _ in range(3):
            save_and_delete(tmp_path, state(8), snapshot="host").wait()
    assert 0 < max(pool.size for pool in gpus.pool.values()) <= 8 * MIB and not gpus.pool.refusals
    check(tmp_path, 8)


@pytest.mark.parametrize("mode", ["auto", "device"])
def test_a_pool_that_training_has_used_up_is_no_error_and_is_not_asked_again(tmp_path, caplog, mode):
    refusals = []
    with accelerators(pinned_cap=1) as gpus:
        for threads in (1, 4, 4):
            save_and_delete(tmp_path, state(2), snapshot=mode, threads=threads).wait()
            assert_holds(jaxckpt.load(tmp_path)[1], W + 1)
            refusals.append(gpus.pool.refusals)
    assert refusals == [2] * 3  # one from each GPU
    assert caplog.text.count("Pinned memory is not available") == 1


def test_a_pool_that_has_refused_a_second_chunk_takes_one_at_a_time(tmp_path):
    holding, refused = threading.Event(), threading.Event()

    def hold(name, device):
        if name == "to_pinned":
            holding.set()
            refused.wait(PATIENCE)

    with accelerators(pinned_cap=6 * MIB, hook=hold) as gpus:
        first = save_and_delete(tmp_path / "first", state(1, devices=1), snapshot="device")
        try:
            assert holding.wait(PATIENCE)
            jaxckpt.save(tmp_path / "second", state(1, devices=1))
        finally:
            refused.set()
        first.wait()
        assert (gpus.pool.refusals, gpus.calls["to_pinned"], gpus.calls["to_host"]) == (1, 1, 1)
        save_and_delete(tmp_path / "later", state(8, devices=1), threads=8).wait()
        assert (gpus.pool.refusals, gpus.calls["to_pinned"], gpus.calls["to_host"]) == (1, 9, 1)
    for name, count in (("first", 1), ("second", 1), ("later", 8)):
        check(tmp_path / name, count)


@pytest.mark.parametrize("mode", ["auto", "device"])
@pytest.mark.parametrize(
    "trouble",
    [
        {"broken": ["copy"]},
        {"broken": ["copy", "slice"]},
        {"broken": ["to_pinned", "pinned_bytes"]},
        {"broken": ["memory"]},
        {"broken": ["memory"], "limit": MIB},
        {"broken": ["memory"], "limit": MIB, "late_failures": True},
        {"broken": ["memory"], "limit": 0, "late_failures": True},
    ],
    ids=str,
)
def test_whatever_a_device_refuses_the_save_falls_back(tmp_path, trouble, mode):
    small = [jnp.full(4, n) for n in range(20)]
    with accelerators(**trouble):
        save_and_delete(tmp_path, [state(2), small], snapshot=mode, memory_limit=16 * MIB).wait()
    large, small = jaxckpt.load(tmp_path, to="numpy")
    assert_holds(np.stack(large), np.stack([W, W + 1]))
    assert [leaf.tolist() for leaf in small] == [[n] * 4 for n in range(20)]


@pytest.mark.parametrize("mode", ["auto", "device"])
@pytest.mark.parametrize("late", [False, True])
def test_a_pool_that_runs_out_as_it_grows_is_no_error_and_is_not_asked_again(
    tmp_path, small_ring, mode, late
):
    troubles = []
    with accelerators(pinned_cap=8 * MIB, late_failures=late) as gpus:
        for _ in range(7):
            with stalled_writes():
                handle = save_and_delete(tmp_path, state(8), snapshot=mode)
            handle.wait()
            check(tmp_path, 8)
            troubles.append((gpus.pool.refusals, gpus.calls["to_host"]))
    assert gpus.pool.refusals and troubles[-3] == troubles[-1]


def test_a_process_that_writes_part_of_a_shard_moves_only_that(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.saving.plan.CHUNK_TARGET", MIB)
    with accelerators() as gpus:
        store = open_store(tmp_path, Options())
        plan, staging = describe_save(state(1, None), None, None, store, join(Options()), Options())
        share = Share(plan.arrays[0].grid, (1, 3))
        with contextlib.closing(staging):
            assert staging.snapshot(dataclasses.replace(plan, shares=[share]), background=True)
            for chunk in share.chunks:
                assert_holds(staging.fetch(0, chunk)(), W[chunk.slices])
    assert gpus.moved["to_pinned"] == 2 * MIB


def test_slices_take_no_more_than_half_of_what_a_full_device_has_left(tmp_path):
    with accelerators(limit=4 * MIB, link_rate=1e9) as gpus:
        jaxckpt.save(tmp_path, state(2, devices=1), options=Options(memory_limit=16 * MIB))
    assert 0 < max(gpus.peak.values()) <= 2 * MIB and not gpus.calls["to_host"]
    check(tmp_path, 2)


def test_a_tpu_pins_nothing_and_runs_no_program_for_a_save(tmp_path):
    with accelerators(gpu=False) as tpus:
        jaxckpt.save(tmp_path, state(), options=Options(memory_limit=GIB // 16))
        with stalled_writes():
            handle = save_and_delete(tmp_path, state(), memory_limit=GIB // 32)
            assert tpus.moved == {"to_host": 2 * 16 * MIB}
        handle.wait()
        assert_holds(jaxckpt.load(tmp_path)[3], W + 3)
    assert tpus.pool.size == 0
    check(tmp_path)


@pytest.mark.parametrize("mode", ["auto", "blocking"])
def test_small_leaves_move_together(tmp_path, mode):
    tree = [jax.device_put(np.full(1024, n, np.float32)) for n in range(512)]
    with accelerators() as gpus:
        if mode == "blocking":
            jaxckpt.save(tmp_path, tree)
        else:
            save_and_delete(tmp_path, tree, snapshot=mode).wait()
    assert gpus.calls == {"to_pinned": 1, "wait": 1}
    assert [leaf[-1] for leaf in jaxckpt.load(tmp_path, to="numpy")] == list(range(512))


def test_replicas_share_the_copying_between_their_devices(tmp_path):
    seen = collections.Counter()
    with accelerators(hook=lambda name, device: seen.update([(name, device.id)])):
        save_and_delete(tmp_path, state(8, None, devices=4)).wait()
    assert seen == {("to_pinned", device): 2 for device in range(4)}


@pytest.mark.parametrize("mode", ["auto", "device", "blocking"])
def test_every_devices_link_is_busy_at_once(tmp_path, mode):
    """Each shard has many chunks, and a transfer ends only when one is under way on all eight devices."""
    together, devices = threading.Barrier(8, timeout=PATIENCE), []

    def meet(name, device):
        if name == "to_pinned":
            devices.append(device.id)
            together.wait()

    tree, options = on(mesh_of(x=8), ramp(4096, 1024), "x"), {"memory_limit": 2**30, "threads": 8}
    with accelerators(hook=meet), pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxckpt.saving.plan.CHUNK_TARGET", MIB // 2)
        if mode == "blocking":
            jaxckpt.save(tmp_path, tree, options=Options(pack_below=0, **options))
        else:
            save_and_delete(tmp_path, tree, snapshot=mode, pack_below=0, **options).wait()
    assert len(devices) == 32 and set(devices[:8]) == set(range(8))


def test_a_transfer_a_compression_and_a_write_are_under_way_at_once(tmp_path, monkeypatch):
    """The first write, the second compression and the third transfer each wait for the other two."""
    together, counts, lock = threading.Barrier(3, timeout=PATIENCE), collections.Counter(), threading.Lock()

    def meet(stage, nth):
        with lock:
            counts[stage] += 1
            mine = counts[stage] == nth
        if mine:
            together.wait()

    real = compression.compress
    monkeypatch.setattr(compression, "compress", lambda *args: (meet("compress", 2), real(*args))[1])
    with (
        accelerators(hook=lambda name, device: meet(name, 3)),
        watching(write=lambda jobs: jobs and "/c." in jobs[0].key and meet("write", 1)),
    ):
        jaxckpt.save(tmp_path, state(), options=Options(compression="zstd"))
    assert counts == {"to_pinned": 8, "compress": 8, "write": 8}
    check(tmp_path)


def test_what_the_devices_have_no_room_for_goes_to_the_host(tmp_path):
    """The limit has room for two of the six, and the devices for four."""
    with accelerators(limit=8 * MIB) as gpus, stalled_writes():
        save_and_delete(tmp_path, state(6), snapshot="device", memory_limit=32 * MIB)
        assert gpus.moved["copy"] == 16 * MIB
    check(tmp_path, 6)


def test_a_device_with_no_room_for_a_slice_is_asked_once_and_its_shard_crosses_once(tmp_path):
    with accelerators(limit=0) as gpus:
        jaxckpt.save(tmp_path, state(1), options=Options(memory_limit=4 * MIB, pack_below=0))
    assert gpus.calls == {"slice": 2, "to_host": 2}
    check(tmp_path, 1)


def test_small_shards_of_one_shape_that_are_cut_differently_keep_their_values(tmp_path):
    """A prime extent is cut only where it can be padded, which a sharded one cannot."""
    values = [ramp(2 * 20011)] * 8 + [ramp(20011)] * 8
    tree = [on(mesh_of(x=2), v, "x") for v in values[:8]] + [jax.device_put(v) for v in values[8:]]
    with accelerators():
        save_and_delete(tmp_path, tree, snapshot="device", memory_limit=MIB).wait()
    for found, value in zip(jaxckpt.load(tmp_path, to="numpy"), values, strict=True):
        assert_holds(found, value)


def test_a_save_that_fails_gives_back_its_device_and_pinned_memory(tmp_path):
    def fail(jobs):
        raise OSError("full")

    with accelerators() as gpus, watching(write=fail):
        for mode in ("device", "auto") * 2:
            with pytest.raises(OSError, match="full"):
                save_and_delete(tmp_path, state(), snapshot=mode).wait()
            until(lambda: not gpus.pool.used and not any(gpus.used.values()))


@pytest.mark.parametrize(("text", "gib"), [("2", 2), ("", 64), ("1.5", 64), ("64GB", 64)])
def test_the_pools_cap_is_read_as_xla_reads_it(monkeypatch, text, gib):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", text)
    assert transfers.Transfers().pinned_limit() == gib * GIB


def test_the_gpus_pools_together_stay_within_the_ring(tmp_path, monkeypatch):
    """Each GPU in turn has a burst of chunks, which alone could fill the ring."""
    monkeypatch.setattr(pinned, "_RING", 32 * MIB)
    monkeypatch.setattr("jaxckpt.saving.plan.CHUNK_TARGET", MIB // 2)
    everywhere = on(mesh_of(x=4), ramp(4), "x")
    with accelerators() as gpus:
        for device in jax.devices()[:4]:
            tree = [everywhere, *[jax.device_put(W, device) for _ in range(3)]]
            jaxckpt.save(tmp_path, tree, overwrite=True, options=Options(pack_below=0))
    assert 0 < gpus.pool.size <= 32 * MIB
    assert_holds(jaxckpt.load(tmp_path, to="numpy")[1], W)


def test_an_arrays_shards_are_listed_before_any_worker_asks_for_them(tmp_path, monkeypatch):
    """JAX makes that list at first use, and another thread can see it half made."""
    first, real = {}, shards.shard_arrays

    def listing(array):
        first.setdefault(id(array), threading.current_thread().name)
        return real(array)

    monkeypatch.setattr(shards, "shard_arrays", listing)
    with accelerators():
        jaxckpt.save(tmp_path, state(3, devices=8))  # in one pack
    assert list(first.values()) == ["jaxckpt save"] * 3
