"""What the samples of each layout and compression were saved from."""

import jax
import ml_dtypes
import numpy as np
from jax.sharding import AxisType

import jaxckpt
from tests.frozen import trees


def bell(count, dtype):
    """Values that are spread as weights are, by arithmetic that no library's release can change."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) ** np.uint64(3) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed.view(np.int16).reshape(-1, 4).sum(axis=1) / 2**22).astype(dtype)


def tree():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices()[:2])
    weights = bell(2**13, ml_dtypes.bfloat16).reshape(64, -1)
    return {
        "weights": jax.device_put(weights, jax.NamedSharding(mesh, jax.P("data"))),
        "moments": bell(3001, np.float32),
        "diverged": np.array([1, np.nan, -np.inf], np.float32),
        "counts": np.arange(500, dtype=np.int64),
        "step": np.int32(7),
    }


def blosc_blocks():
    """One chunk of two Blosc blocks and a short third."""
    return np.arange(2**18 + 1, dtype=np.uint32) // 999


def everything():
    """Every kind of leaf that returns as itself. Its checkpoints also have `METADATA` and `FILES`."""
    return {
        "nodes": trees.nodes(),
        "arrays": trees.arrays(),
        "sharded": trees.sharded(),
        "loader": jaxckpt.PerProcess({"row": 10, "seen": np.arange(3)}),
    }
