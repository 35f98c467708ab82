"""`load_async` reads while its caller goes on, under the settings of the call."""

import contextlib
import gc
import queue
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import Options
from tests.accelerator import accelerators
from tests.rig import abstract, assert_holds, mesh_of, on, ramp, watching

W = ramp(64, 64)


@contextlib.contextmanager
def stalled_reads():
    go = threading.Event()
    with watching(read=lambda jobs: go.wait(60)):
        try:
            yield
        finally:
            go.set()


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
def test_like_may_be_deleted_or_dropped_while_it_reads(tmp_path, count):
    jaxckpt.save(tmp_path, {"a": W, "b": W + 1, "step": 3})
    like = {"a": on(mesh_of(x=4), -W, "x"), "b": on(mesh_of(x=2), -W, None, "x"), "step": 0}
    sharding, dropped = like["a"].sharding, weakref.ref(like["b"])
    with accelerators(count), stalled_reads():
        handle = jaxckpt.load_async(tmp_path, like)
        like["a"].delete()
        del like
        assert dropped() is None and not handle.done() and "running" in repr(handle)
        with pytest.raises(TimeoutError, match="still running"):
            handle.wait(0.01)
    tree = handle.wait()
    assert handle.done() and handle.wait() is tree and (tree["step"], tree["a"].sharding) == (3, sharding)
    assert_holds(tree["b"], W + 1)


def test_it_takes_the_mesh_device_and_x64_setting_of_the_call(tmp_path):
    with jax.enable_x64(True):
        jaxckpt.save(tmp_path, {"w": on(mesh_of(x=8), W, "x"), "wide": jnp.full(2, 2**40)})
    mesh, device = mesh_of([5, 1], x=2), jax.devices()[3]
    with stalled_reads(), jax.enable_x64(True):
        with jax.set_mesh(mesh):
            on_mesh = jaxckpt.load_async(tmp_path, transform={"w": np.transpose})
        with jax.default_device(device):
            on_device = jaxckpt.load_async(tmp_path, select="wide", transform={"wide": np.copy})
    assert on_mesh.wait()["w"].sharding.mesh == mesh and on_device.wait()["wide"].devices() == {device}
    assert np.asarray(on_mesh.wait()["wide"]).tolist() == [2**40] * 2


def test_a_module_is_built_by_the_thread_that_waits(tmp_path):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(1))
    jaxckpt.save(tmp_path, model)
    loaded = jaxckpt.load_async(tmp_path, nnx.eval_shape(lambda: nnx.Linear(2, 3, rngs=nnx.Rngs(0)))).wait()
    loaded.bias[...] += 1
    assert_holds(loaded.kernel[...], np.asarray(model.kernel[...]))


def test_a_fault_of_the_checkpoint_raises_in_wait_and_one_of_the_call_at_once(tmp_path):
    jaxckpt.save(tmp_path / "c", W)
    handles = {
        jaxckpt.CheckpointNotFoundError: jaxckpt.load_async(tmp_path / "none"),
        jaxckpt.MismatchError: jaxckpt.load_async(tmp_path / "c", ramp(3)),
    }
    next(tmp_path.glob("c/*/packs/*")).write_bytes(bytes(W.nbytes))
    handles[jaxckpt.CorruptCheckpointError] = jaxckpt.load_async(tmp_path / "c")
    for kind, handle in handles.items():
        for _ in range(2):
            with pytest.raises(kind):
                handle.wait()
        assert "failed" in repr(handle)
    with pytest.raises(TypeError, match="selct"):
        jaxckpt.load_async(tmp_path / "c", selct="w")


def test_an_overwrite_meanwhile_is_never_mixed_in(tmp_path):
    jaxckpt.save(tmp_path, [W, 1])
    with stalled_reads():
        restarted = jaxckpt.load_async(tmp_path, [abstract(mesh_of(x=2), W.shape), 0])
        with_arrays = jaxckpt.load_async(tmp_path, [jnp.asarray(W), 0])
        jaxckpt.save(tmp_path, [-W, 2], overwrite=True)
    assert restarted.wait()[1] == 2
    assert_holds(restarted.wait()[0], -W)
    with pytest.raises(jaxckpt.StorageError, match="overwritten while it was being read"):
        with_arrays.wait()


def test_dropping_the_handle_stops_the_reading(tmp_path):
    jaxckpt.save(tmp_path, [ramp(256, 256) for _ in range(64)])
    reads, readers, go = [], queue.SimpleQueue(), threading.Event()

    def hold(jobs):
        readers.put(threading.current_thread())
        go.wait(60)
        reads.extend(jobs)

    with watching(read=hold):
        handle = jaxckpt.load_async(tmp_path, options=Options(memory_limit=2**19))
        thread = readers.get(timeout=60)
        del handle
        gc.collect()
        go.set()
        thread.join()
    assert 0 < len(reads) < 16


FORK = """
import os, signal, sys, threading, numpy as np, jaxckpt
jaxckpt.save(path := sys.argv[1], {"w": np.ones(4)})
inside, go = threading.Event(), threading.Event()
parents = jaxckpt.load_async(path, transform={"w": lambda x: (inside.set(), go.wait(), x)[-1]})
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    try:
        parents.wait()
    except jaxckpt.CheckpointError as error:
        print("before a fork" in str(error), jaxckpt.load(path)["w"].sum(), flush=True)
    print(jaxckpt.load_async(path).wait()["w"].sum(), flush=True)
    os._exit(0)
go.set()
print(os.waitpid(child, 0)[1], parents.wait()["w"].sum())
"""


def test_a_forked_child_loads_but_does_not_wait_for_its_parents_load(tmp_path):
    done = subprocess.run([sys.executable, "-c", FORK, tmp_path], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "4.0", "4.0", "0", "4.0"]
