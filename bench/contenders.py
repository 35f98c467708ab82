"""The checkpointers under test, behind one interface."""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import jax
import numpy as np

from bench.timing import sync
from bench.workloads import Tree


class Contender(NamedTuple):
    # Returns when training could go on, with the function that waits for the rest.
    save: Callable[[Path, Tree], Callable[[], Any]]
    load: Callable[[Path, Tree], Tree]


def contender(name: str, **options: Any) -> Contender:
    if name in ("native", "tensorstore"):
        return _jaxckpt(engine=name, **options)
    if name == "device copy":
        return _uncompressed(copy_device_arrays_for_async_transfer=True)
    others = {"orbax": _orbax, "uncompressed": _uncompressed, "safetensors": _safetensors, "bare": _bare}
    return others[name]()


def _jaxckpt(**settings: Any) -> Contender:
    import jaxckpt

    options = jaxckpt.Options(progress=False, **settings)
    return Contender(
        lambda path, tree: jaxckpt.save_async(path, tree, options=options).wait,
        lambda path, like: jaxckpt.load(path, like, options=options),
    )


def _orbax() -> Contender:
    import orbax.checkpoint as ocp

    checkpointer = ocp.StandardCheckpointer()

    def save(path: Path, tree: Tree) -> Callable[[], Any]:
        checkpointer.save(path, tree)
        return checkpointer.wait_until_finished

    return Contender(save, checkpointer.restore)


def _uncompressed(**settings: Any) -> Contender:
    import orbax.checkpoint as ocp

    checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False, **settings))

    def save(path: Path, tree: Tree) -> Callable[[], Any]:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree))
        return checkpointer.wait_until_finished

    def load(path: Path, like: Tree) -> Tree:
        shardings = ocp.checkpoint_utils.construct_restore_args(like)
        return checkpointer.restore(path, args=ocp.args.PyTreeRestore(like, restore_args=shardings))

    return Contender(save, load)


def _safetensors() -> Contender:
    from safetensors import safe_open
    from safetensors.numpy import save_file

    def save(path: Path, tree: Tree) -> Callable[[], Any]:
        path.mkdir()
        save_file({str(n): np.asarray(leaf) for n, leaf in enumerate(jax.tree.leaves(tree))}, path / "model")
        sync(path / "model")
        sync(path)
        return lambda: None

    def load(path: Path, like: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        with safe_open(path / "model", "numpy") as file:
            values = [file.get_tensor(str(n)) for n in range(len(leaves))]
        return structure.unflatten(jax.device_put(values, [leaf.sharding for leaf in leaves]))

    return Contender(save, load)


def _bare() -> Contender:
    """The practical limit: eight threads, a file for each shard, a CRC and `fsync`, and no metadata."""
    pool = ThreadPoolExecutor(8)
    crcs: dict[Path, int] = {}

    def name(path: Path, number: int, index: Any) -> Path:
        return path / "-".join([str(number), *(str(s.start or 0) for s in index)])

    def write(file: Path, value: Any) -> None:
        data = value.reshape(-1).view(np.uint8)
        crcs[file] = google_crc32c.value(data)
        with open(file, "wb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())

    def save(path: Path, tree: Tree) -> Callable[[], Any]:
        path.mkdir()
        shards = [
            (name(path, number, shard.index), np.asarray(shard.data))
            for number, leaf in enumerate(jax.tree.leaves(tree))
            for shard in leaf.addressable_shards
            if shard.replica_id == 0
        ]
        jobs = [pool.submit(write, *shard) for shard in shards]
        return lambda: ([job.result() for job in jobs], sync(path))

    def read(file: Path, leaf: Any) -> Any:
        memory = mmap.mmap(-1, file.stat().st_size, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(memory, np.uint8)
        with open(file, "rb") as source:
            source.readinto(data)
        if google_crc32c.value(data) != crcs[file]:
            raise ValueError(f"{file} is damaged")
        return data.view(leaf.dtype).reshape(leaf.sharding.shard_shape(leaf.shape))

    def load(path: Path, like: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        jobs = {
            file: pool.submit(read, file, leaf)
            for number, leaf in enumerate(leaves)
            for file in {
                name(path, number, i) for i in leaf.sharding.devices_indices_map(leaf.shape).values()
            }
        }

        def build(number: int, leaf: Any) -> jax.Array:
            return jax.make_array_from_callback(
                leaf.shape, leaf.sharding, lambda i: jobs[name(path, number, i)].result()
            )

        return structure.unflatten([build(number, leaf) for number, leaf in enumerate(leaves)])

    return Contender(save, load)


def direct_reads(path: Path) -> mmap.mmap:
    """The limit of a cold load: 8 threads read every file into new memory, uncached and unchecked."""
    sizes = {file: file.stat().st_size for file in path.rglob("*") if file.is_file()}
    starts = [0, *itertools.accumulate(size + -size % mmap.PAGESIZE for size in sizes.values())]
    memory = mmap.mmap(-1, starts[-1], mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)

    def read(file: Path, start: int, stop: int) -> None:
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        try:
            if os.preadv(descriptor, [memoryview(memory)[start:stop]], 0) != sizes[file]:
                raise ValueError(f"{file} was read in part")
        finally:
            os.close(descriptor)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, sizes, starts, starts[1:]))
    return memory
