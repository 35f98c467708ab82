"""Which devices there are, and how a sharding uses them: as plain geometry, and as a logical spec."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, Sharding

from jaxckpt.format.arrays import Box, MeshSpec, Partition, Shape, Spec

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


def is_offloaded(sharding: Sharding, device: Device) -> bool:
    """Whether `sharding` names some memory other than the device's own."""
    return sharding.memory_kind not in (None, device.default_memory().kind)


def is_row_major(array: Any) -> bool:
    """Whether its shards' axes lie in memory in their own order."""
    layout = array.format.layout if array.ndim > 1 else None
    return layout is None or bool(layout.major_to_minor == tuple(range(array.ndim)))


def sharding_on(device: Device, memory_kind: str | None) -> Sharding:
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


class Shards(NamedTuple):
    """The distinct shards of an array, in C order."""

    shape: Shape
    boxes: tuple[Box, ...]
    holders: tuple[tuple[int, ...], ...]  # the processes that have each
    devices: tuple[Device, ...]  # the addressable ones, in the sharding's order
    held: tuple[int, ...]  # the shard on each of those

    @property
    def replicas(self) -> dict[int, list[int]]:
        """For each shard that this process has, its positions in `devices`."""
        replicas: dict[int, list[int]] = {}
        for position, shard in enumerate(self.held):
            replicas.setdefault(shard, []).append(position)
        return replicas


@functools.lru_cache(maxsize=1024)
def shards_of(sharding: Sharding, shape: Shape) -> Shards:
    box_of: dict[Device, Box] = {
        device: tuple([s.indices(n)[:2] for s, n in zip(index, shape)])
        for device, index in sharding.devices_indices_map(shape).items()
    }
    holders: dict[Box, set[int]] = {box: set() for box in sorted(set(box_of.values()))}
    for device, box in box_of.items():
        holders[box].add(device.process_index)
    number = {box: n for n, box in enumerate(holders)}
    addressable = sharding.addressable_devices
    devices = tuple(device for device in box_of if device in addressable)
    return Shards(
        sharding.shard_shape(shape),
        tuple(holders),
        tuple(tuple(sorted(processes)) for processes in holders.values()),
        devices,
        tuple(number[box_of[device]] for device in devices),
    )


def partition_of(sharding: NamedSharding) -> Partition:
    def text(axes: Any) -> str | tuple[str, ...] | None:
        if axes is None or axes is jax.sharding.PartitionSpec.UNCONSTRAINED:
            return None
        return tuple(map(str, axes)) if isinstance(axes, tuple) else str(axes)

    return tuple(map(text, getattr(sharding.spec, "partitions", sharding.spec)))


def axes_of(mesh: Any) -> MeshSpec:
    """The axes of a concrete or abstract mesh."""
    types = tuple("explicit" if kind == AxisType.Explicit else "auto" for kind in mesh.axis_types)
    return MeshSpec(tuple(map(str, mesh.axis_names)), tuple(mesh.axis_sizes), types)


def logical_spec(sharding: Sharding, shape: Shape, committed: bool, groups: dict[Any, MeshSpec]) -> Spec:
    """The spec of an array. `groups` remembers the sets of devices seen so far in its tree."""
    if isinstance(sharding, NamedSharding):
        axes, partition = axes_of(sharding.mesh), partition_of(sharding)
    elif sharding.num_devices == 1:
        axes, partition = MeshSpec(), ()
    else:  # other shardings have no axis names, so names are generated
        splits = [n // part if part else 1 for n, part in zip(shape, sharding.shard_shape(shape))]
        partition = tuple(f"axis{axis}" for axis in range(len(shape)))
        replicas = sharding.num_devices // len(shards_of(sharding, shape).boxes)
        names = ("replica", *map(str, partition))
        axes = MeshSpec(names, (replicas, *splits), ("auto",) * len(names))
    devices = frozenset(sharding.device_set)
    device = next(iter(sharding.addressable_devices or devices))
    if devices not in groups:
        pool = default_devices()
        on_host = is_accelerator(pool[0]) and not is_accelerator(device)
        pool = cpu_devices() if on_host else pool
        local = sharding.is_fully_addressable and jax.process_count() > 1
        whole = len(devices) == len(own(pool) if local else pool)
        groups[devices] = MeshSpec(group=len(groups), whole=whole, local=local, on_host=on_host)
    mesh = groups[devices]._replace(names=axes.names, sizes=axes.sizes, types=axes.types)
    offloaded = bool(sharding.addressable_devices) and is_offloaded(sharding, device)
    return Spec(mesh, partition, sharding.memory_kind if offloaded else None, committed)
