"""Loads onto simulated accelerators, whose copies read their slots as late as they may."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxckpt
from jaxckpt import Options
from jaxckpt.loading import transfer
from tests.accelerator import accelerators, compilations
from tests.rig import MIB, abstract, assert_holds, mesh_of, on, ramp, watching
from tests.strategies import random_array

W = ramp(2048, 1024)
TIGHT = Options(memory_limit=4 * MIB)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    jaxckpt.save(path, {"w": on(mesh_of(x=8), W, "x")})
    return path


@pytest.mark.parametrize("gpu", [True, False], ids=["gpu", "tpu"])
@pytest.mark.parametrize("spec", [(), ("x",), (None, "x")])
def test_a_shard_larger_than_a_slot_loads_in_parts_within_the_limits(saved, spec, gpu):
    like = abstract(mesh_of(x=2), W.shape, *spec)
    with accelerators(gpu=gpu) as devices:
        loaded = jaxckpt.load(saved, {"w": like}, options=Options(memory_limit=16 * MIB))["w"]
    shard = loaded.addressable_shards[0].data.nbytes
    assert loaded.sharding == like.sharding and shard <= max(devices.peak.values()) <= shard + 4 * MIB
    assert devices.pool.size <= 4 * MIB and bool(devices.moved["from_pinned"]) == gpu
    assert_holds(loaded, W)


@pytest.mark.parametrize("devices", [[5, 2, 7, 0], [1, 0, 2, 3, 4, 6]])
@pytest.mark.parametrize("spec", [("y",), ("x", "y"), (("y", "x"),), (None, "y")])
def test_parts_reach_their_places_when_the_devices_get_them_out_of_step(tmp_path, devices, spec):
    """The chunks do not line up with the shards, so one program adds parts at different places."""
    value, mesh = ramp(960, 64), mesh_of(devices, x=len(devices) // 2, y=2)
    jaxckpt.save(tmp_path, on(mesh_of(x=5), value, "x"))
    with accelerators():
        loaded = jaxckpt.load(
            tmp_path, abstract(mesh, value.shape, *spec), options=Options(memory_limit=2**17)
        )
    assert_holds(loaded, value)


def test_the_copies_that_an_older_jax_makes_of_what_it_sends_stay_within_the_ring(saved):
    with accelerators(stages=True) as gpus:
        like = {"w": abstract(mesh_of(x=2), W.shape)}
        assert_holds(jaxckpt.load(saved, like, options=Options(memory_limit=32 * MIB))["w"], W)
    assert not gpus.calls["pinned_bytes"] and 0 < gpus.pool.size <= 8 * MIB


def test_a_tpu_gets_whole_shards_if_the_limit_has_room(saved, monkeypatch):
    monkeypatch.setattr("jaxckpt.runtime.memory._WINDOW", MIB)
    with accelerators(gpu=False) as tpus:
        like = {"w": abstract(mesh_of(x=2), W.shape, None, "x")}
        assert_holds(jaxckpt.load(saved, like, options=Options(memory_limit=64 * MIB))["w"], W)
    assert tpus.calls["from_host"] == 2 and not tpus.calls["update"]


def test_slots_are_few_pinned_and_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.loading.plan._PINNED_SLOT", 2**17)
    monkeypatch.setattr("jaxckpt.runtime.memory._WINDOW", 2**21)
    jaxckpt.save(tmp_path, W, options=Options(memory_limit=2**21))
    with accelerators() as gpus:
        assert_holds(jaxckpt.load(tmp_path, to=jax.devices()[1]), W)
    assert (
        gpus.calls["pinned_bytes"] == 16 and gpus.calls["from_pinned"] == 64 and not gpus.calls["from_host"]
    )


def test_the_simulation_shows_a_slot_that_is_used_again_too_early(saved, monkeypatch):
    real = transfer.Slots.give
    monkeypatch.setattr(transfer.Slots, "give", lambda self, slot, arrays: real(self, slot, []))
    with accelerators():
        assert not np.array_equal(jaxckpt.load(saved, to=jax.devices()[0], options=TIGHT)["w"], W)


def test_reads_overlap_copies_that_are_under_way_to_every_device(saved):
    def busy(jobs):
        seen.append(sum(map(bool, gpus._streams.values())))

    seen, like = [], abstract(mesh_of(x=8), W.shape, None, "x")
    with accelerators() as gpus, watching(read=busy):
        assert_holds(jaxckpt.load(saved, {"w": like}, options=Options(memory_limit=16 * MIB))["w"], W)
    assert max(seen) == 8


def test_large_shards_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.loading.plan._PINNED_SLOT", 2**19)
    jaxckpt.save(tmp_path, on(mesh_of(x=4), W, "x"), options=Options(memory_limit=8 * MIB))
    order = []
    with accelerators(hook=lambda name, device: name == "from_pinned" and order.append(device.id)):
        assert_holds(jaxckpt.load(tmp_path, abstract(mesh_of(x=4), W.shape, "x")), W)
    assert order == [0, 1, 2, 3] * 4


def test_small_leaves_share_one_slot(tmp_path):
    jaxckpt.save(tmp_path, [np.full(1024, n, np.float32) for n in range(300)])
    with accelerators() as gpus:
        loaded = jaxckpt.load(tmp_path, to=jax.devices()[0])
    assert gpus.calls["pinned_bytes"] == 1 and gpus.pool.size <= 2 * MIB and not gpus.calls["from_host"]
    assert [np.asarray(leaf)[-1] for leaf in loaded] == list(range(300))


@pytest.mark.parametrize("format", ["jaxckpt", "zstd", "safetensors", "flax", "orbax"])
def test_every_format_loads_through_the_ring(tmp_path, saved, format):
    path = tmp_path / "c"
    if format == "orbax":
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, {"w": on(mesh_of(x=2), W, "x")})
    elif format == "flax":
        from flax import serialization

        path.write_bytes(serialization.to_bytes({"w": W}))
    elif format == "zstd":
        jaxckpt.save(path, {"w": W}, options=Options(compression="zstd"))
    else:
        jaxckpt.convert(saved, path, format=format)
    like = {"w": abstract(mesh_of(x=2), W.shape, None, "x")}
    with accelerators() as gpus:
        assert_holds(jaxckpt.load(path, like, options=Options(memory_limit=16 * MIB))["w"], W)
    assert gpus.moved["from_pinned"] > 0 and gpus.moved["from_pinned"] + gpus.moved["from_host"] == W.nbytes


@pytest.mark.parametrize("mode", ["blocking", "device", "host"])
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e5m2", "complex64", "int4", "int2", "bool"]
)
def test_cutting_stacking_and_joining_change_no_bit(tmp_path, dtype, mode):
    values = [
        random_array(jnp.dtype(dtype), shape, n) for n, shape in enumerate([(512, 257), (), *[(3,)] * 8])
    ]
    tree, options = jax.device_put(values), Options(memory_limit=2**18)
    with accelerators():
        if mode == "blocking":
            jaxckpt.save(tmp_path, tree, options=options)
        else:
            jaxckpt.save_async(tmp_path, tree, options=Options(memory_limit=2**22, snapshot=mode)).wait()
        loaded = jaxckpt.load(tmp_path, options=options)
    for found, value in zip(loaded, values, strict=True):
        assert not found.committed
        assert_holds(found, value)


def test_the_route_ignores_the_callers_mesh_and_transfer_guard(tmp_path):
    mesh, value, options = mesh_of(kind=AxisType.Explicit, x=2), ramp(512, 256), Options(memory_limit=2**18)
    tree = [on(mesh, value, "x"), on(mesh, ramp(2)), jax.random.key(0)]
    with accelerators(), jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        jaxckpt.save_async(tmp_path, tree, options=options).wait()
        loaded = jaxckpt.load(tmp_path, tree, options=options)
    assert_holds(loaded[0], value)


def test_a_sharded_state_is_saved_in_the_background_and_goes_on_training_on_other_devices(tmp_path):
    import optax

    optimizer, x = optax.adam(0.01), ramp(4, 512) / 2048

    @jax.jit(donate_argnums=0)
    def step(state):
        gradient = jax.tree.map(lambda w: w * x[0, :, None] + 1, state["params"])
        updates, opt = optimizer.update(gradient, state["opt"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}

    params = {"w": on(mesh_of(x=4, y=2), ramp(512, 2048) / 2**20, "x", "y")}
    state = step({"params": params, "opt": optimizer.init(params)})
    with accelerators() as gpus, jaxckpt.CheckpointManager(tmp_path, save_every=2) as manager:
        for number in range(1, 6):
            state = step(state)
            manager.save(number, state)
        resumed, last = manager.resume(state, to=mesh_of([6, 3], x=2))
    assert last == 4 and resumed["params"]["w"].devices() == {jax.devices()[6], jax.devices()[3]}
    assert gpus.moved["to_pinned"] >= 2 * 12 * MIB and not gpus.calls["to_host"] + gpus.calls["from_host"]
    for found, expected in zip(jax.tree.leaves(step(resumed)), jax.tree.leaves(state), strict=True):
        assert_holds(found, np.asarray(expected))


@pytest.mark.parametrize("flag", ["jax_debug_nans", "jax_debug_infs", "jax_no_tracing"])
def test_the_route_ignores_the_programs_debugging_flags_and_leaves_them_on(tmp_path, flag):
    with ThreadPoolExecutor(1) as fresh:  # a library that an earlier test ran may have left them off here
        fresh.submit(save_and_load_under, tmp_path, flag).result()


def save_and_load_under(tmp_path, flag):
    value = np.resize(np.array([np.nan, np.inf], jnp.bfloat16), (300 + len(flag), 500 + ord(flag[-2])))
    array, negate = jax.device_put(value), jax.jit(lambda a: -a)
    negate(array), negate(array)
    jax.config.update(flag, True)
    try:
        with accelerators() as gpus:
            jaxckpt.save_async(tmp_path, array, options=Options(snapshot="device", memory_limit=2**21)).wait()
            loaded = jaxckpt.load(tmp_path, options=Options(memory_limit=2**19))
        with pytest.raises((FloatingPointError, RuntimeError)):
            negate(array), negate(ramp(3))
    finally:
        jax.config.update(flag, False)
    assert gpus.calls["copy"] and gpus.calls["slice"] and gpus.calls["update"] and not gpus.calls["to_host"]
    assert_holds(loaded, value)


def test_the_programs_that_join_parts_are_few_and_compiled_side_by_side_for_all_devices(tmp_path):
    value = ramp(96, 6004).astype(jnp.bfloat16)
    jaxckpt.save(tmp_path, value, options=Options(memory_limit=2**20))
    like = abstract(mesh_of(x=2), value.shape, None, "x", dtype=value.dtype)
    with accelerators(), compilations() as compiled:
        loaded = jaxckpt.load(tmp_path, like, options=Options(memory_limit=2**21))
    assert len(compiled) == 3 and threading.current_thread() not in compiled
    assert_holds(loaded, value)


def test_rows_of_a_source_with_no_chunks_are_cut_where_the_shards_are(tmp_path):
    value = ramp(4 * 25, 1024)
    jaxckpt.export(tmp_path / "w.safetensors", {"w": value})
    like = {"w": abstract(mesh_of(x=4), value.shape, "x")}
    with accelerators() as gpus:
        loaded = jaxckpt.load(tmp_path / "w.safetensors", like, options=Options(memory_limit=2**21))
    assert not gpus.calls["update"]
    assert_holds(loaded["w"], value)


def test_each_gpus_pool_lends_its_share_of_the_slots(saved, monkeypatch):
    monkeypatch.setattr("jaxckpt.loading.plan._PINNED_SLOT", 2**19)
    lenders = []
    with accelerators(hook=lambda name, device: name == "pinned_bytes" and lenders.append(device.id)):
        assert_holds(jaxckpt.load(saved, {"w": abstract(mesh_of(x=4), W.shape, "x")})["w"], W)
    assert lenders == [0, 1, 2, 3] * 4
