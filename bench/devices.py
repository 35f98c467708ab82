"""Background saves beside a training step that donates its state, and loads, on an accelerator.

The state has the shapes of Llama-3.2-1B with Adam: 11.5 GiB in 438 leaves, sharded over the local devices.
"""

from __future__ import annotations

import gc
import itertools
import mmap
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import workloads
from bench.contenders import contender
from bench.timing import Figures, timed
from bench.workloads import Tree

_STEPS = 2  # between looks at whether a save has ended
_SHRINK = 16  # each axis of a simulated state, so that it has 1/256 of the bytes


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
    """One save in each round, the first in a fresh process, and a checked load in the first `loads`.

    Training goes on until the save has ended, and the stall is all the time that the save adds to it.
    """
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
        with ThreadPoolExecutor(1) as waiter:
            ended, count = waiter.submit(_time_after, wait), 0
            while not (count and ended.done()):
                state, count = steps(state), count + 1
        figures = {"stall": max(time.perf_counter() - began - count * alone, 1e-3)}
        figures |= {"save": ended.result() - began, "kept GiB": (_resident() - before) / 2**30}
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
    from jaxckpt.runtime.host import usable_cores

    subject = contender(name, compression="zstd")
    noise = np.random.default_rng(0).standard_normal(2**23, np.float32)
    tree = [noise + n for n in range(min(8 * usable_cores(), 128))]
    for turn in itertools.count():
        path = Path(folder, f"zstd-{name}{turn}")
        began, cpu = time.perf_counter(), time.process_time()
        subject.save(path, tree)()
        yield {"cores": (time.process_time() - cpu) / (time.perf_counter() - began), "of": usable_cores()}
        shutil.rmtree(path)


def sharded_leaves(folder: str) -> Iterator[Figures]:
    """Python's share: Llama-8B's 873 leaves with Adam, a few KiB each, and all sharded over the CPU devices.

    The `unit` is the least that any checkpointer does, which is to ask JAX for each shard's bytes.
    """
    sharding = jax.NamedSharding(workloads.make_mesh(jax.device_count(), 1), jax.P("data"))
    like = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((64,) * a.ndim, a.dtype, sharding=sharding), _llama_8b(32, _SHRINK)
    )
    subject, state = contender("native"), random_state(like)
    step = jax.jit(lambda tree: jax.tree.map(lambda a: a + 1, tree))
    for turn in itertools.count():
        figures: Figures = {}
        leaves = jax.tree.leaves(jax.block_until_ready(step(state)))
        gc.collect()
        with timed(figures, "unit"):
            views = [np.asarray(shard.data) for leaf in leaves for shard in leaf.addressable_shards]
        del views, leaves
        state, path = jax.block_until_ready(step(state)), Path(folder, f"sharded{turn}")
        gc.collect()
        with timed(figures, "save"):
            with timed(figures, "blocked"):
                wait = subject.save(path, state)
            wait()
        gc.collect()
        with timed(figures, "load"):
            loaded = jax.block_until_ready(subject.load(path, like))
        if not turn and workloads.checksums(loaded) != workloads.checksums(state):
            raise AssertionError("the load is wrong")
        del loaded
        shutil.rmtree(path)
        yield figures


def simulated(folder: str, layers: int) -> Iterator[Figures]:
    """What each save, and the first load, of Llama-8B with Adam ask of simulated H100s. It only counts.

    The state, the devices and all of jaxckpt's own sizes have 1/256 of their bytes, and are reported in full.
    """
    import jaxckpt
    from tests.accelerator import accelerators, compilations, scaled_down
    from tests.rig import stalled_writes

    like, scale = _llama_8b(layers, _SHRINK), _SHRINK**2
    state, path, total = random_state(like), Path(folder, "simulated"), workloads.nbytes(like)
    options = jaxckpt.Options(memory_limit=2**39 // scale, pack_below=2**20 // scale, progress=False)
    with scaled_down(scale), accelerators(limit=2**37 // scale, pinned_limit=2**36 // scale) as gpus:
        for turn in itertools.count():
            gpus.calls.clear()
            with stalled_writes(), compilations() as compiled:
                handle = jaxckpt.save_async(path, state, options=options)
                figures = {
                    "GB": total * scale / 1e9,
                    "device GB": sum(gpus.used.values()) * scale / 1e9,
                    "calls": gpus.calls.total(),
                    "compilations": len(compiled),
                    "pinned %": 100 * gpus.pool.used / total,
                    "pools GiB": gpus.pool.size * scale / 2**30,
                }
            handle.wait()
            if not turn:
                with compilations() as compiled:
                    loaded = jaxckpt.load(path, like, options=options)
                figures["load compilations"] = len(compiled)
                if workloads.checksums(loaded) != workloads.checksums(state):
                    raise AssertionError("the load is wrong")
                del loaded
                gc.collect()
            shutil.rmtree(path)
            yield figures


def _llama_8b(layers: int, shrink: int) -> Tree:
    shapes = workloads.llama_shapes(layers, *[n // shrink for n in (4096, 14336, 128256, 1024)])
    return workloads.with_adam(shapes, jnp.bfloat16, workloads.make_mesh(jax.device_count(), 1))


def _time_after(wait: Callable[[], Any]) -> float:
    wait()
    return time.perf_counter()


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
