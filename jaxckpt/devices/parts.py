"""Cuts parts from a shard, and builds one from parts, on its device: for shards too large to move at once.

XLA may widen narrow floats to move them, which changes the bits of their NaNs, so they move as integers.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import hardware
from jaxckpt.devices.hardware import Device
from jaxckpt.format.arrays import Shape


def take_part(shard: jax.Array, slices: tuple[slice, ...]) -> jax.Array:
    with hardware.on_one_device():
        return _slice(shard, [s.start for s in slices], tuple([s.stop - s.start for s in slices]))  # type: ignore[no-any-return]


def put_part(
    shard: jax.Array | None, shape: Shape, part: npt.NDArray[Any], start: Shape, device: Device
) -> jax.Array:
    """Write `part` into a shard under construction, which is None at first and ends in `finished`."""
    part = part.view(_carrier(part.dtype))
    with hardware.on_one_device():
        if shard is None:
            with jax.default_device(device):
                shard = jnp.empty(shape, part.dtype)
        return _update(shard, jax.device_put(part, device), start)  # type: ignore[no-any-return]


def finished(shard: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    with hardware.on_one_device():
        return shard if shard.dtype == dtype else _reinterpret(shard, dtype)


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    narrow = jnp.issubdtype(dtype, jnp.floating) and jax.dtypes.itemsize_bits(dtype) in (8, 16)
    return np.dtype(f"u{dtype.itemsize}") if narrow else dtype


@functools.partial(jax.jit, static_argnums=2)  # one compilation serves all the chunks of a shape
def _slice(shard: jax.Array, start: Shape, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(shard.view(_carrier(shard.dtype)), start, shape).view(shard.dtype)


_update = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
_reinterpret = jax.jit(jax.lax.bitcast_convert_type, static_argnums=1, donate_argnums=0)
