"""Builds an array's shards on their devices from bytes that arrive in host memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy.typing as npt

from jaxckpt.devices import hardware
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.jax_internals import assemble
from jaxckpt.devices.placement import Target
from jaxckpt.devices.shardings import shards_of
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.text import printable

_update = jax.jit(
    lambda shard, part, start: jax.lax.dynamic_update_slice(shard, part, start), donate_argnums=0
)


def put_part(
    shard: jax.Array | None,
    shape: tuple[int, ...],
    part: npt.NDArray[Any],
    start: tuple[int, ...],
    device: Device,
) -> jax.Array:
    """Write `part` into a shard on its device, for shards too large to pass through the host at once."""
    with hardware.on_one_device():
        if shard is None:
            shard = jnp.empty(shape, part.dtype, device=device)
        return _update(shard, jax.device_put(part, device), start)  # type: ignore[no-any-return]


def to_array(values: list[Any], info: ArrayInfo, target: Target) -> jax.Array:
    """The array, given the value for each addressable device. Copies to the devices go on after it returns."""
    if not values:
        return jax.make_array_from_single_device_arrays(info.shape, target.sharding, [], dtype=info.dtype)
    devices = shards_of(target.sharding, info.shape).devices
    return assemble(info.shape, target.sharding, devices, values, weak=info.weak, committed=target.committed)


def to_key(data: jax.Array, impl: str, leaf: str) -> jax.Array:
    try:
        return jax.random.wrap_key_data(data, impl=impl)  # type: ignore[no-any-return]
    except (ValueError, TypeError) as error:
        raise UnsupportedTypeError(
            f"{printable(leaf)} is a PRNG key of the kind {impl!r}, which this JAX cannot make ({error}).\n"
            'Load it with to="numpy" to get its key data.'
        ) from None
