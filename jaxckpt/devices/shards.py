"""Reads the chunks of a live array into host memory, wherever its shards are."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.jax_internals import host_value, shard_arrays
from jaxckpt.devices.pinned import Ring, expect, host_copy
from jaxckpt.devices.shardings import shards_of
from jaxckpt.devices.transfers import Slices
from jaxckpt.runtime.streaming import Budget

Values = npt.NDArray[Any]
SMALL = 2**18  # up to this size, a transfer's latency outweighs its bytes
_sliced: dict[Device, Budget] = collections.defaultdict(Budget)


class NumPyShards:
    """A NumPy array, which is one shard."""

    def __init__(self, array: Values) -> None:
        self._array = array
        self.copies = not (array.flags.c_contiguous and array.dtype.isnative)
        self.stable = False

    def fetch(self, shard: int, slices: Slices) -> Callable[[], Values]:
        value = self._array if slices is None else self._array[slices]
        return lambda: value

    def snapshot(self, shards: Sequence[int]) -> None:
        self._array = np.array(self._array, self._array.dtype.newbyteorder("="), order="C")
        self.copies, self.stable = False, True


class HostShards:
    """Shards in host memory. A snapshot is a view, since JAX does not donate a buffer that has one."""

    copies = False
    stable = False  # `device_put` may have adopted a NumPy array that its owner goes on writing

    def __init__(self, array: jax.Array, replicas: Mapping[int, Sequence[int]]) -> None:
        self._array: Any = array
        self._replicas = replicas
        self._views: dict[int, Values] = {}

    def fetch(self, shard: int, slices: Slices) -> Callable[[], Values]:
        value = self._views[shard] if self._array is None else self._view([shard])[0]
        return lambda: value if slices is None else value[slices]

    def snapshot(self, shards: Sequence[int]) -> None:
        self._views = dict(zip(shards, self._view(shards)))
        self._array = None

    def _view(self, shards: Sequence[int]) -> list[Values]:
        if shards and self._array.is_fully_replicated:
            return [host_value(self._array)]  # avoids creating an array for each replica
        arrays = shard_arrays(self._array)
        return [host_value(arrays[self._replicas[shard][0]]) for shard in shards]


class OffloadedShards(HostShards):
    """An accelerator's shards in host memory. A view would fail their donation, so a snapshot is a copy."""

    def snapshot(self, shards: Sequence[int]) -> None:
        super().snapshot(shards)
        self._views = {shard: host_copy(view) for shard, view in self._views.items()}
        self.stable = True

    def _view(self, shards: Sequence[int]) -> list[Values]:
        with jax.transfer_guard("allow"):
            return super()._view(shards)


class DeviceShards:
    """Shards that must be copied out. `devices.snapshots` takes their snapshots, many arrays at once."""

    copies = stable = True

    def __init__(
        self, array: jax.Array, replicas: Mapping[int, Sequence[int]], devices: Sequence[Device], ring: Ring
    ) -> None:
        self._array, self._replicas, self._devices, self._ring = array, replicas, devices, ring
        self.turn = 0  # selects the replica to read, to spread arrays over the devices
        self._whole: dict[int, Values] = {}  # the shards whose devices had no room for a slice

    def locate(self, shard: int) -> tuple[jax.Array, Device]:
        positions = self._replicas[shard]
        position = positions[(self.turn + shard) % len(positions)]
        return shard_arrays(self._array)[position], self._devices[position]

    def fetch(self, shard: int, slices: Slices) -> Callable[[], Values]:
        shard_arrays(self._array)  # JAX builds this list lazily, which is not thread-safe
        return functools.partial(self.to_host, shard, slices, brief=True)

    def to_host(self, shard: int, slices: Slices, *, brief: bool) -> Values:
        data, device = self.locate(shard)
        if slices is None:
            return self._ring.to_host(data, brief=brief)
        # A slice holds device memory until it reaches the host, so slices may use half of what is free.
        sliced, stats = _sliced[device], transfers.current.memory(device)
        nbytes = data.dtype.itemsize * math.prod([s.stop - s.start for s in slices])
        holder = object()
        try:
            sliced.take(nbytes, (stats.limit - stats.used) // 2 if stats else 2**62, holder)
            if shard not in self._whole:  # not retried: XLA waits for seconds before an allocation fails
                return self._ring.to_host(transfers.current.slice(data, slices), brief=brief)
        except transfers.FAILURES:
            with _without_room:
                if shard not in self._whole:
                    self._whole[shard] = transfers.current.to_host(data)
        finally:
            sliced.give(holder=holder)
        return self._whole[shard][slices].copy()


_without_room = threading.Lock()
Reader = Callable[[jax.Array], HostShards | DeviceShards]


def reader_for(array: jax.Array, ring: Ring) -> Reader:
    """How to read the arrays that have this one's shape, dtype and sharding."""
    sharding, shards = array.sharding, shards_of(array.sharding, array.shape)
    replicas, device = shards.replicas, next(iter(shards.devices), None)

    def copied(array: jax.Array) -> DeviceShards:
        return DeviceShards(array, replicas, shards.devices, ring)

    def by_layout(array: jax.Array) -> HostShards | DeviceShards:
        # NumPy gets a view only of a row-major shard, and a copy of all of any other.
        row_major = array.format.layout.major_to_minor == tuple(range(array.ndim))  # type: ignore[attr-defined]
        return HostShards(array, replicas) if row_major else copied(array)

    if device is None or hardware.shares_host_memory(device, array.dtype):
        large = device is not None and array.ndim > 1 and np.prod(shards.shape) * array.itemsize > SMALL
        return by_layout if large else functools.partial(HostShards, replicas=replicas)
    if hardware.is_offloaded(sharding, device):
        return functools.partial(OffloadedShards, replicas=replicas)
    expect(shards.devices)
    return copied
