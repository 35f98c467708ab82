"""The accelerator route, run on CPU devices that are taken for accelerators."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxckpt
from jaxckpt import Options
from jaxckpt.devices import jax_internals, to_host
from jaxckpt.loading.buffers import Buffers
from tests.rig import MIB, accelerators, assert_holds, mesh_of, on, ramp, stalled_writes, watching
from tests.strategies import random_array


@pytest.fixture
def copies(monkeypatch):
    """For each copy out of a device: its memory kind, its size and a weak reference to it."""
    made, real = [], to_host.DeviceShards._start

    def start(*args):
        copy = real(*args)
        made.append((copy.sharding.memory_kind, copy.nbytes, weakref.ref(copy)))
        return copy

    monkeypatch.setattr(to_host.DeviceShards, "_start", start)
    return made


def alive(copies):
    return sum(nbytes for _, nbytes, reference in copies if reference() is not None)


def test_cpu_shards_are_not_copied(tmp_path, copies):
    jaxckpt.save_async(tmp_path, on(mesh_of(x=8), ramp(8, 8), "x")).wait()
    assert not copies


def test_each_byte_is_copied_once_to_pinned_memory_and_released_as_it_is_written(tmp_path, copies):
    value, held = ramp(1024, 1024), []
    tree = [on(mesh_of(x=4, y=2), value + n, "x") for n in range(8)]
    with accelerators(), watching(write=lambda jobs: held.append(alive(copies))):
        jaxckpt.save_async(tmp_path, tree, options=Options(memory_limit=8 * MIB, pack_below=0)).wait()
    assert {kind for kind, _, _ in copies} == {"pinned_host"}
    assert sum(nbytes for _, nbytes, _ in copies) == 32 * MIB
    assert 4 * MIB <= max(held) <= 8 * MIB and not alive(copies)
    for n, loaded in enumerate(jaxckpt.load(tmp_path)):
        assert_holds(loaded, value + n)


def test_a_blocking_save_copies_a_large_shard_a_window_at_a_time(tmp_path, copies):
    value, held = ramp(2048, 2048), []
    with accelerators(), watching(write=lambda jobs: held.append(alive(copies))):
        jaxckpt.save(tmp_path, jnp.asarray(value), options=Options(memory_limit=8 * MIB))
    assert len(copies) == 32 and max(held) <= 2 * MIB
    assert_holds(jaxckpt.load(tmp_path), value)


def test_every_copy_has_started_when_save_async_returns(tmp_path, copies):
    w = on(mesh_of(x=8), ramp(64, 64), "x")
    with accelerators(), stalled_writes():
        handle = jaxckpt.save_async(tmp_path, w)
        assert len(copies) == 8
        w.delete()
    handle.wait()
    assert_holds(jaxckpt.load(tmp_path), ramp(64, 64))


@pytest.mark.parametrize("spec", [(), ("x",), (None, "x")])
def test_a_shard_larger_than_the_window_loads_in_parts(tmp_path, monkeypatch, spec):
    value, buffers, held, real = ramp(2048, 1024), [], [], Buffers.allocate

    def allocate(*args):
        made = real(*args)
        buffers.extend((None, buffer.nbytes, weakref.ref(buffer)) for buffer in made)
        gc.collect(0)
        held.append(alive(buffers))
        return made

    monkeypatch.setattr(Buffers, "allocate", allocate)
    like = on(mesh_of(x=2), value, *spec)
    jaxckpt.save(tmp_path, value)
    with accelerators():
        loaded = jaxckpt.load(tmp_path, like, options=Options(memory_limit=4 * MIB))
    assert loaded.sharding == like.sharding and max(held) <= 2 * MIB
    assert_holds(loaded, value)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e5m2", "complex64", "int4", "bool"]
)
def test_moving_parts_of_a_shard_changes_no_bit(tmp_path, dtype):
    value, options = random_array(jnp.dtype(dtype), (512, 257), 0), Options(memory_limit=2**18)
    with accelerators():
        jaxckpt.save(tmp_path, jax.device_put(value), options=options)
        loaded = jaxckpt.load(tmp_path, options=options)
    assert not loaded.committed
    assert_holds(loaded, value)


def test_the_route_ignores_the_callers_mesh_and_transfer_guard(tmp_path):
    mesh, value, options = mesh_of(kind=AxisType.Explicit, x=2), ramp(512, 256), Options(memory_limit=2**18)
    tree = [on(mesh, value, "x"), on(mesh, ramp(2)), jax.random.key(0)]
    with accelerators(), jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        jaxckpt.save_async(tmp_path, tree, options=options).wait()
        loaded = jaxckpt.load(tmp_path, tree, options=options)
    assert_holds(loaded[0], value)


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
def test_the_public_fallbacks_give_the_same_as_the_shortcuts(tmp_path, monkeypatch, count):
    mesh, options = mesh_of([5, 2, 7, 0], AxisType.Explicit, x=2, y=2), Options(memory_limit=2**18)
    with jax.default_device(jax.devices()[3]):
        elsewhere = jnp.arange(3)
    with jax.enable_x64(True):
        wide = jnp.asarray(2.0**60 + 2**10)
    tree = [
        on(mesh, ramp(256, 64), "y"),
        on(mesh, ramp(4, 4), "y", "x", memory_kind="pinned_host"),
        on(mesh, jnp.full(4, 2.0), "x"),
        on(mesh, ramp(0, 4), None, "x"),
        jnp.asarray(1),
        jnp.ones((256, 64)),
        elsewhere,
        jax.device_put(ramp(3, dtype=jnp.int4), jax.devices()[1]),
    ]

    def facts(path, tree):
        with accelerators(count):
            jaxckpt.save_async(path, tree, options=options).wait()
            loaded = jaxckpt.load(path, tree, options=options)
        return [(jax.typeof(x), x.sharding, x.committed, np.asarray(x).tobytes()) for x in loaded]

    class Public:
        """An array with only its public attributes."""

        def __init__(self, array):
            self.addressable_shards, self.__array__ = array.addressable_shards, array.__array__

    def both(path):
        with jax.set_mesh(mesh):
            narrow = facts(path / "narrow", tree)
        with jax.enable_x64(True):
            return narrow + facts(path / "wide", [wide])

    quick = both(tmp_path / "quick")
    assert jax_internals._put is not None
    monkeypatch.setattr(jax_internals, "_put", None)
    shard_arrays, host_values = jax_internals.shard_arrays, jax_internals.host_values
    for module in (to_host, jax_internals):
        monkeypatch.setattr(module, "shard_arrays", lambda array: shard_arrays(Public(array)))
        monkeypatch.setattr(module, "host_values", lambda xs: host_values([*map(Public, xs)]))
    assert both(tmp_path / "public") == quick
