"""Background saves beside a training step that donates its state, and loads, on an accelerator.

The state has the shapes of Llama-3.2-1B with Adam: 11.5 GiB in 438 leaves, sharded over the local devices.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import workloads
from bench.contenders import contender
from bench.timing import Figures
from bench.workloads import Tree

_STEPS = 2  # a stall is what a save adds to this many


def llama(width: int, layers: int) -> Tree:
    shapes = workloads.llama_shapes(layers, width, 4 * width, width * 128256 // 2048 // 8 * 8, width // 4)
    del shapes["head"]  # tied to the embedding
    return workloads.with_adam(shapes, jnp.bfloat16, workloads.make_mesh(jax.local_device_count(), 1))


def random_state(like: Tree) -> Tree:
    """It is made on the devices, where random numbers are quick."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), len(jax.tree.leaves(like))))
    makers: dict[Any, Callable[[Any], jax.Array]] = {}

    def make(leaf: Any) -> jax.Array:
        def draw(key: jax.Array) -> jax.Array:
            return (0.02 * jax.random.normal(key, leaf.shape)).astype(leaf.dtype)

        return makers.setdefault(leaf, jax.jit(draw, out_shardings=leaf.sharding))(next(keys))

    return jax.block_until_ready(jax.tree.map(make, like))


def training(name: str, folder: str, loads: int, **options: Any) -> Iterator[Figures]:
    """One save in each round, the first in a fresh process, and a checked load in the first `loads`."""
    real = jax.default_backend() != "cpu"  # otherwise a dry run
    like = llama(2048, 16) if real else llama(128, 2)
    subject, state = contender(name, **options), random_state(like)
    operand = jnp.full((8192 if real else 64,) * 2, 1e-3, jnp.bfloat16)
    update = jax.jit(lambda tree: jax.tree.map(lambda a: a * 0.99 + 0.001, tree), donate_argnums=0)
    multiply = jax.jit(
        lambda x, w: jax.lax.fori_loop(0, 120, lambda _, y: jnp.tanh(y @ x), x + 0 * w[0])[0, 0]
    )

    def steps(state: Tree) -> Tree:
        for _ in range(_STEPS):
            state = update(state)
            float(multiply(operand, state["params"]["norm"]))  # like a loss, it is read on the host
        return jax.block_until_ready(state)

    state = steps(state)
    began = time.perf_counter()
    state = steps(state)
    alone = time.perf_counter() - began
    _sums(state)
    before = _resident()
    for turn in itertools.count():
        path, expected = Path(folder, f"{name}{turn}"), _sums(state)
        began = time.perf_counter()
        wait = subject.save(path, state)
        state = steps(state)
        figures = {"stall": max(time.perf_counter() - began - alone, 1e-3)}
        wait()
        figures |= {"save": time.perf_counter() - began, "kept GiB": (_resident() - before) / 2**30}
        figures["dry run"] = not real
        if turn < loads:
            began = time.perf_counter()
            loaded = jax.block_until_ready(subject.load(path, like))
            figures["load"] = time.perf_counter() - began
            if _sums(loaded) != expected:
                raise AssertionError(f"{name}'s load is wrong")
            del loaded
        shutil.rmtree(path)
        yield figures


def small_leaves(name: str, folder: str) -> Iterator[Figures]:
    subject = contender(name)
    for turn in itertools.count():
        tree = jax.block_until_ready(jax.device_put([np.full(1024, turn + n, "f4") for n in range(2000)]))
        path, began = Path(folder, f"small-{name}{turn}"), time.perf_counter()
        wait = subject.save(path, tree)
        blocked = time.perf_counter() - began
        wait()
        shutil.rmtree(path)
        yield {"blocked": blocked}


def compression(name: str, folder: str) -> Iterator[Figures]:
    """The cores that a zstd save of 32 MiB chunks keeps busy."""
    from jaxckpt.runtime.workers import usable_cores

    subject = contender(name, compression="zstd")
    noise = np.random.default_rng(0).standard_normal(2**23, np.float32)
    tree = [noise + n for n in range(min(8 * usable_cores(), 128))]
    for turn in itertools.count():
        path = Path(folder, f"zstd-{name}{turn}")
        began, cpu = time.perf_counter(), time.process_time()
        subject.save(path, tree)()
        yield {"cores": (time.process_time() - cpu) / (time.perf_counter() - began), "of": usable_cores()}
        shutil.rmtree(path)


def simulated(folder: str, snapshot: str) -> Iterator[Figures]:
    """What each save asks of a simulated GPU, with a model of half the width. It only counts."""
    import jaxckpt
    from tests.accelerator import accelerators
    from tests.rig import stalled_writes

    state = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding), llama(1024, 16))
    options = jaxckpt.Options(snapshot=snapshot, memory_limit=2**34, progress=False)
    with accelerators(1, limit=60 * 2**30) as gpu, contextlib.chdir(folder):
        gpu.train(used=workloads.nbytes(state), peak=workloads.nbytes(state))
        while True:
            pool, moved = gpu.pool.size, gpu.moved.copy()
            with stalled_writes() if snapshot == "host" else contextlib.nullcontext():
                handle = jaxckpt.save_async("c", state, options=options)
                copied, pinned = gpu.moved - moved, gpu.pool.used
            handle.wait()
            shutil.rmtree("c")
            figures = {
                "state": workloads.nbytes(state),
                "copied on the device": copied["cut"],
                "left pinned": pinned * (snapshot == "host"),
                "newly pinned": gpu.pool.size - pool,
                "pool": gpu.pool.size,
            }
            yield {name: nbytes / 2**30 for name, nbytes in figures.items()}


@jax.jit
def _sum(leaf: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(leaf, f"uint{8 * leaf.dtype.itemsize}").astype(jnp.uint32)
    weights = sum(
        jax.lax.broadcasted_iota(jnp.uint32, leaf.shape, n) * (2 + 8190 * n) for n in range(leaf.ndim)
    )
    return (bits * (weights + 1)).sum()


def _sums(tree: Tree) -> list[int]:
    """A sum of each leaf's bits that depends on their places, worked out on the devices."""
    return [int(total) for total in jax.device_get([*map(_sum, jax.tree.leaves(tree))])]


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
