"""A snapshot of CPU shards outlives whatever the caller does to the array."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from jaxckpt.devices.hardware import shards_of
from jaxckpt.devices.shards import reader_for

SHARDING = jax.NamedSharding(jax.make_mesh((4, 2), ("a", "b")), jax.P("a", "b"))
FATES = {
    "deleted": lambda x: x.delete(),
    "donated": lambda x: jax.jit(lambda x: x * x, donate_argnums=0)(x).block_until_ready(),
    "all that is live deleted": lambda x: [
        array.delete() for array in jax.live_arrays() if array.shape in (x.shape, (68 // 4, 66 // 2))
    ],
    "shards deleted": lambda x: [shard.data.delete() for shard in x.addressable_shards],
}


def snapshot_of(array):
    shards = shards_of(array.sharding, array.shape)
    source = reader_for(array, None)(array)
    source.snapshot(range(8))
    return source, shards.boxes


def assert_holds(source, boxes, values):
    for shard, box in enumerate(boxes):
        for _ in range(2):
            found = source.fetch(shard, None)()
            assert found.dtype == values.dtype
            assert found.tobytes() == values[tuple(slice(*ends) for ends in box)].tobytes()


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize(
    "dtype", [bool, jnp.int8, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float32, jnp.complex64]
)
def test_it_survives(fate, dtype):
    values = (np.arange(68 * 66).reshape(68, 66) % 7).astype(dtype)
    array = jnp.copy(jax.device_put(values, SHARDING))
    source, boxes = snapshot_of(array)
    unused, _ = snapshot_of(array)
    FATES[fate](array)
    del array, unused
    gc.collect()
    assert_holds(source, boxes, values)


def test_it_reads_a_column_major_layout():
    values = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
    array = jax.device_put(jax.device_put(values, SHARDING), Format(Layout((1, 0)), SHARDING))
    assert_holds(*snapshot_of(array), values)
