"""The trees that are saved, as abstract arrays with shardings, and random values for them."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Tree = Any
_POOL = 2**25
_LLM = (9, 1024, 4096, 32000, 1024)


def llama_shapes(layers: int, width: int, hidden: int, vocabulary: int, kv_width: int) -> Tree:
    layer = {
        "attention": {
            "q": (width, width),
            "k": (width, kv_width),
            "v": (width, kv_width),
            "o": (width, width),
        },
        "mlp": {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)},
        "attention_norm": (width,),
        "mlp_norm": (width,),
    }
    ends = {"embed": (vocabulary, width), "norm": (width,), "head": (width, vocabulary)}
    return ends | {f"layer{n}": layer for n in range(layers)}


def make_mesh(rows: int, columns: int) -> Mesh:
    return jax.make_mesh((rows, columns), ("data", "model"), axis_types=(AxisType.Auto,) * 2)


def full_mesh() -> Mesh:
    """4x2 on eight devices."""
    count = jax.device_count()
    return make_mesh(count // 2, 2) if count % 2 == 0 else make_mesh(count, 1)


def abstract(name: str) -> Tree:
    """`llm`, `many`, `gpt2` or `huge`. `llm:4` has 4 times the bytes, and `many:10` the leaves."""
    name, _, factor = name.partition(":")
    scale, mesh = float(factor or 1), full_mesh()
    if name == "many":
        leaf = jax.ShapeDtypeStruct((1024,), jnp.float32, sharding=NamedSharding(mesh, P()))
        return {f"block{b}": {f"leaf{n}": leaf for n in range(20)} for b in range(round(100 * scale))}
    if name == "huge":
        one = jax.sharding.make_single_device_sharding(jax.devices()[0])
        return {"table": jax.ShapeDtypeStruct((round(2**17 * scale), 2**13), jnp.float32, sharding=one)}
    if name == "gpt2":
        return with_adam({key: value.shape for key, value in _gpt2().items()}, jnp.float32, mesh)
    shapes = llama_shapes(*_LLM)
    grown = jax.tree.map(lambda s: (round(s[0] * scale / 8) * 8, *s[1:]), shapes, is_leaf=_is_shape)
    return with_adam(grown, jnp.bfloat16, mesh)


def llm_tensors() -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each leaf of `llm`, with no use of a device."""
    leaves = jax.tree.leaves_with_path(llama_shapes(*_LLM), is_leaf=_is_shape)
    return {
        f"{part}.{jax.tree_util.keystr(path, simple=True, separator='.')}": (shape, dtype)
        for part, dtype in (("params", "bfloat16"), ("mu", "float32"), ("nu", "float32"))
        for path, shape in leaves
    }


def column_wise(tree: Tree) -> Tree:
    """The same arrays with their columns split over four devices."""
    mesh = make_mesh(1, min(4, jax.device_count()))

    def move(leaf: Any) -> Any:
        spec = P(None, "model") if leaf.ndim == 2 and leaf.shape[1] % mesh.size == 0 else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(move, tree)


def nbytes(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def fresh(name: str) -> Iterator[Tree]:
    """Trees of new arrays with new values, so that no contender gains from anything that JAX has cached."""
    pool = np.random.default_rng(0).standard_normal(_POOL, np.float32) * 0.02
    pools = {np.dtype(np.float32): pool, np.dtype(jnp.bfloat16): pool.astype(jnp.bfloat16)}
    real = _gpt2() if name == "gpt2" else {}
    like = abstract(name)

    def make(turn: int, path: Any, leaf: Any) -> jax.Array:
        def shard(index: Any) -> Any:
            if path[0].key == "params" and path[-1].key in real:
                return _unaligned(real[path[-1].key][index])
            shape = leaf.sharding.shard_shape(leaf.shape)
            # Replicas on other processes must hold the same values.
            start = zlib.crc32(repr((turn, path, [s.start or 0 for s in index])).encode())
            return _drawn(pools[leaf.dtype], start, shape)

        return jax.make_array_from_callback(leaf.shape, leaf.sharding, shard)

    for turn in itertools.count():
        yield jax.block_until_ready(jax.tree.map_with_path(functools.partial(make, turn), like))


def checksums(tree: Tree) -> list[int]:
    """A CRC of each leaf's value, whatever its sharding. Parts on other processes count as zeros."""

    def one(leaf: jax.Array) -> int:
        if isinstance(leaf, np.ndarray):
            value = leaf
        elif leaf.is_fully_replicated:
            value = np.asarray(leaf.addressable_data(0))
        else:
            value = np.zeros(leaf.shape, leaf.dtype)
            for shard in leaf.addressable_shards:
                value[shard.index] = shard.data
        return int(google_crc32c.value(np.ascontiguousarray(value).reshape(-1).view(np.uint8)))

    return [one(leaf) for leaf in jax.tree.leaves(tree)]


def with_adam(shapes: Tree, dtype: Any, mesh: Mesh) -> Tree:
    def leaves(dtype: Any) -> Tree:
        def leaf(shape: tuple[int, ...]) -> Any:
            axes = [name if n % size == 0 else None for n, (name, size) in zip(shape, mesh.shape.items())]
            if len(shape) == 2 and axes[0] is None:  # such as a vocabulary of 50,257
                axes[1] = ("data", "model")
            return jax.ShapeDtypeStruct(
                shape, dtype, sharding=NamedSharding(mesh, P(*axes[: 2 * (len(shape) == 2)]))
            )

        return jax.tree.map(leaf, shapes, is_leaf=_is_shape)

    return {"params": leaves(dtype), "mu": leaves(jnp.float32), "nu": leaves(jnp.float32)}


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple)


def _gpt2() -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    return {key: value for key, value in weights.items() if not key.endswith(".attn.bias")}  # that is a mask


def _drawn(pool: Any, start: int, shape: tuple[int, ...]) -> Any:
    out = _unaligned_empty(math.prod(shape), pool.dtype)
    step = len(pool) // 2
    for at in range(0, len(out), step):
        part = out[at : at + step]
        offset = (start + at // step * 7919) % step
        part[:] = pool[offset : offset + len(part)]
    return out.reshape(shape)


def _unaligned(value: Any) -> Any:
    out = _unaligned_empty(value.size, value.dtype).reshape(value.shape)
    out[...] = value
    return out


def _unaligned_empty(size: int, dtype: Any) -> Any:
    """JAX would adopt aligned memory. This it copies into its own buffer, like a training step's result."""
    memory = np.empty(size + 1, dtype)
    return memory[1:] if memory.ctypes.data % 16 == 0 else memory[:-1]
