"""Whichever way its bytes leave and reach the GPU, an array comes back the same."""

import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jaxckpt
from jaxckpt import Options
from tests.rig import MIB, ROOT, assert_holds, mesh_of, ramp
from tests.strategies import random_array

DTYPES = (
    "bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64", "float8_e4m3fn",
    "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2",
)  # fmt: skip
WAYS = {
    "on the device": Options(snapshot="device"),
    "cut on the device": Options(snapshot="device", memory_limit=4 * MIB),
    "on the host": Options(),
    "with no room": Options(memory_limit=4 * MIB),
}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def options(request):
    return request.param


def column_major(value, device):
    return jax.device_put(value, Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(device)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_survives(tmp_path, gpu, dtype, options):
    shapes = [(), (0, 3), (3001, 1031), *[(7,)] * 9]
    tree = jax.device_put([random_array(jnp.dtype(dtype), shape, n) for n, shape in enumerate(shapes)], gpu)
    jaxckpt.save_async(tmp_path, tree, options=options).wait()
    for to in (None, "numpy"):
        for found, saved in zip(jaxckpt.load(tmp_path, to=to, options=options), tree, strict=True):
            assert_holds(found, np.asarray(saved))


def test_a_replay_buffer_stays_on_the_cpu_beside_a_network_on_the_gpu(tmp_path, gpu):
    import flashbax

    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        frame = {"obs": jnp.ones((84, 84, 4), jnp.uint8), "reward": jnp.float32(1)}
        buffer = flashbax.make_flat_buffer(10_000, 1000, 512)
        frames = buffer.add(buffer.init(frame), frame)
    tree = {"buffer": frames, "net": jnp.ones((64, 64)), "key": jax.random.key(3)}
    jaxckpt.save_async(tmp_path, tree).wait()
    for like in (None, tree):
        loaded = jaxckpt.load(tmp_path, like)
        assert {device for leaf in jax.tree.leaves(loaded["buffer"]) for device in leaf.devices()} == {cpu}
        assert loaded["net"].devices() == loaded["key"].devices() == {gpu}
    code = "import sys, jaxckpt; assert jaxckpt.load(sys.argv[1], select='net')['net'].sum() == 64 * 64"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, check=True)


def test_the_next_step_may_donate_the_state_at_once(tmp_path, gpu, options):
    step = jax.jit(lambda tree: [leaf + 1 for leaf in tree], donate_argnums=0)
    size = 32 * MIB if gpu.platform == "gpu" else MIB // 4
    tree, handles = [jnp.zeros(size, jnp.int32) for _ in range(4)], []
    for number in range(6):
        handles.append(jaxckpt.save_async(tmp_path / str(number), tree, options=options))
        donated, tree = tree, step(tree)
        assert donated[0].is_deleted() or gpu.platform == "cpu"
    for number, handle in enumerate(handles):
        assert all((leaf == number).all() for leaf in jaxckpt.load(handle.wait().path, to="numpy"))


@pytest.mark.parametrize("snapshot", ["auto", "device"])
def test_training_goes_on_until_each_save_ends_and_resumes_on_other_devices(tmp_path, gpu, snapshot):
    """The devices are never idle, so a copy that waits for the compute stream has to wait here too."""
    count, width = jax.device_count(), 8192 if gpu.platform == "gpu" else 128
    rows = jax.NamedSharding(mesh_of(x=count), jax.P("x"))
    state = [jnp.zeros((width, width), jnp.int32, device=rows) for _ in range(8)]
    step = jax.jit(lambda tree: [leaf + 1 for leaf in tree], donate_argnums=0)
    operand = jnp.full((width, width), 1e-3, jnp.bfloat16)
    work = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ x), x))
    steps, queued, saved = 0, operand, []
    for _ in range(5):  # the pinned pools grow meanwhile
        handle = jaxckpt.save_async(tmp_path / str(steps), state, options=Options(snapshot=snapshot))
        saved.append(steps)
        deadline = time.monotonic() + 120
        while steps == saved[-1] or not handle.done():
            state, steps = step(state), steps + 1
            running, queued = queued, work(operand)
            running.block_until_ready()
            assert time.monotonic() < deadline
        handle.wait()
    columns = jax.NamedSharding(mesh_of(x=max(count // 2, 1)), jax.P(None, "x"))
    for number in saved:
        for leaf in jaxckpt.load(tmp_path / str(number), to=columns):
            assert leaf.sharding == columns and (leaf == number).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
def test_offloaded_state_returns_to_pinned_memory(tmp_path, gpu, dtype, options):
    mesh, value = jax.make_mesh((1,), ("x",)), random_array(jnp.dtype(dtype), (2048, 1024), 0)
    pinned = jax.NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    jaxckpt.save_async(tmp_path, jax.device_put(jax.device_put(value, gpu), pinned), options=options).wait()
    assert_holds(jaxckpt.load(tmp_path, to="numpy"), value)
    loaded = jaxckpt.load(tmp_path, to=mesh, options=options)
    assert loaded.sharding.memory_kind == "pinned_host"
    assert_holds(jax.device_put(loaded, pinned.with_memory_kind("device")), value)


@pytest.mark.parametrize("background", [False, True])
def test_a_column_major_array_keeps_its_values_and_its_layout(tmp_path, gpu, options, background):
    value = ramp(1536, 2048, dtype=np.int32)
    array = column_major(value, gpu)
    if background:
        jaxckpt.save_async(tmp_path, array, options=options).wait()
    else:
        jaxckpt.save(tmp_path, array, options=options)
    assert_holds(jaxckpt.load(tmp_path, to="numpy"), value)
    loaded = jaxckpt.load(tmp_path, array, options=options)
    assert loaded.format.layout == array.format.layout
    assert_holds(loaded, value)


def test_keys_and_weak_types_cause_no_new_trace(tmp_path):
    traces = []
    step = jax.jit(lambda tree: traces.append(1) or tree)
    tree = step({"keys": jax.random.split(jax.random.key(0), 3), "rate": jnp.asarray(0.1), "w": jnp.ones(4)})
    jaxckpt.save(tmp_path, tree)
    for loaded in (jaxckpt.load(tmp_path), jaxckpt.load(tmp_path, tree), jaxckpt.load_async(tmp_path).wait()):
        step(loaded)
    assert len(traces) == 1


def test_a_state_on_every_gpu_loads_on_one_with_no_fallback_taken(tmp_path, gpu, caplog):
    mesh, value = jax.make_mesh((jax.device_count(),), ("x",)), ramp(1024 * jax.device_count(), 1024)
    tree = [jax.device_put(value, jax.NamedSharding(mesh, spec)) for spec in (jax.P("x"), jax.P())]
    jaxckpt.save_async(tmp_path, tree).wait()
    for loaded in jaxckpt.load(tmp_path, to=gpu):
        assert_holds(loaded, value)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
