"""Which devices there are, and which of them are accelerators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

Device = Any


def is_accelerator(device: Device) -> bool:
    return bool(device.platform != "cpu")


def default_devices() -> list[Device]:
    """The accelerators of all processes, or the CPU devices if there are none."""
    devices = jax.devices()
    return [device for device in devices if is_accelerator(device)] or devices


def cpu_devices() -> list[Device]:
    """The CPU devices of all processes. There are none where `JAX_PLATFORMS` leaves the CPU out."""
    try:
        return [device for device in jax.devices("cpu") if not is_accelerator(device)]
    except RuntimeError:
        return []


def own(devices: list[Device]) -> list[Device]:
    """Those that this process can address."""
    process = jax.process_index()
    return [device for device in devices if device.process_index == process]


def shares_host_memory(device: Device, dtype: np.dtype[Any]) -> bool:
    """Whether a shard and a NumPy array can be the same bytes. Only XLA packs sub-byte types."""
    return not is_accelerator(device) and jax.dtypes.itemsize_bits(dtype) >= 8


def is_offloaded(sharding: jax.sharding.Sharding, device: Device) -> bool:
    """Whether `sharding` names some memory other than the device's own."""
    return sharding.memory_kind not in (None, device.default_memory().kind)


def is_row_major(array: Any) -> bool:
    """Whether its shards' axes lie in memory in their own order."""
    layout = array.format.layout if array.ndim > 1 else None
    return layout is None or bool(layout.major_to_minor == tuple(range(array.ndim)))


def sharding_on(device: Device, memory_kind: str | None) -> jax.sharding.Sharding:
    make: Any = jax.sharding.make_single_device_sharding
    return make(device, memory_kind=memory_kind)  # type: ignore[no-any-return]


def thread_settings() -> contextlib.AbstractContextManager[None]:
    """The calling thread's mesh, default device and x64 setting, for another thread to enter."""
    config: Any = jax.config
    mesh, device, x64 = jax.sharding.get_mesh(), config.jax_default_device, config.jax_enable_x64

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with jax.set_mesh(None if mesh.empty else mesh), jax.default_device(device), jax.enable_x64(x64):
            yield

    return entered()
