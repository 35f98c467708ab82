"""Trees that any number of processes can build, and check, with no collective."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt


def mesh():
    return Mesh(np.array(jax.devices()).reshape(-1, 2), ("data", "model"))


def ramp(*shape, start=0, dtype=np.float32):
    return np.arange(start, start + math.prod(shape)).astype(dtype).reshape(shape)


def spread(value, *axes, on=None):
    sharding = NamedSharding(on or mesh(), P(*axes))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, dtype=value.dtype)


def state(step=7):
    return {
        "params": {
            "both": spread(ramp(24, 8, start=step), "data", "model"),
            "columns": spread(ramp(4, 24, start=step, dtype=jax.numpy.bfloat16), None, ("data", "model")),
            "rows": spread(ramp(24, 5, start=step), "model"),
            "everywhere": spread(ramp(3, 5, start=step)),
            "empty": spread(ramp(0, 4), None, "model"),
        },
        "keys": jax.random.wrap_key_data(spread(ramp(24, 2, dtype=np.uint32), "data")),
        "key": jax.random.key(step),
        "count": jax.numpy.asarray(step),
        "schedule": ramp(9, dtype=np.float64),
        "rate": np.float32(0.5),
        "step": step,
        "name": "run",
    }


def assert_same(found, wanted):
    """Both trees have the same structure, placement, and bits on this process's devices."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted)):
        assert type(a) is type(b)
        if not isinstance(b, jax.Array):
            np.testing.assert_array_equal(a, b, strict=True)
            continue
        assert (a.shape, a.dtype, a.committed) == (b.shape, b.dtype, b.committed)
        assert a.sharding.is_equivalent_to(b.sharding, b.ndim), (a.sharding, b.sharding)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        for ours, theirs in zip(a.addressable_shards, b.addressable_shards, strict=True):
            np.testing.assert_array_equal(ours.data, theirs.data)


def save_state(path, step=7, overwrite=False, **options):
    return jaxckpt.save(path, state(step), overwrite=overwrite, options=jaxckpt.Options(**options))


def check_state(path, step=7):
    assert_same(jaxckpt.load(path, like=state(0)), state(step))
