"""Reads the chunks of a live array, or of its snapshot, into host memory, wherever its shards are."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device, shards_of
from jaxckpt.devices.jax_internals import borrow, host_value, shard_arrays
from jaxckpt.devices.pinned import Ring, expect, host_copy, row_major
from jaxckpt.devices.transfers import Values
from jaxckpt.format.arrays import Shape
from jaxckpt.runtime.streaming import Budget

Slices = tuple[slice, ...] | None  # a part of a shard, or None for all of it
Replicas = Mapping[int, Sequence[int]]  # for each shard, the positions of the devices that have it
SMALL = 2**18  # up to this size, a transfer's latency outweighs its bytes
_sliced = Budget()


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

    __slots__ = ("_array", "_replicas", "_small", "_transposed", "_views")
    stable = False  # `device_put` may have adopted a NumPy array that its owner goes on writing

    def __init__(self, replicas: Replicas, small: bool, array: jax.Array) -> None:
        self._array: Any = array
        self._replicas, self._small = replicas, small
        self._views: tuple[Sequence[int], Callable[[int], Values]] | None = None  # shards, and the nth's view
        self._transposed = False if small else None  # a small one is not worth a worker

    @property
    def copies(self) -> bool:
        if self._transposed is None:
            self._transposed = not (self._views or self._hold(list(self._replicas)))[1](0).flags.c_contiguous
        return self._transposed

    def fetch(self, shard: int, slices: Slices) -> Callable[[], Values]:
        shards, view = self._views or self._hold(list(self._replicas))
        value = view(shards.index(shard))
        value = value if slices is None else value[slices]
        return functools.partial(row_major, value) if self.copies else lambda: value

    def snapshot(self, shards: Sequence[int]) -> None:
        if shards:
            self._hold(shards)
        self._array = None

    def _hold(self, shards: Sequence[int]) -> tuple[Sequence[int], Callable[[int], Values]]:
        if len(replicas := self._replicas) == 1 and self._small and self._array.is_fully_replicated:
            self._views = shards, [host_value(self._array)].__getitem__  # makes no array for each replica
        else:
            self._views = shards, borrow(self._array, [replicas[shard][0] for shard in shards])
        return self._views


class DeviceShards:
    """Shards that must be copied out. `devices.snapshots` takes their snapshots, many arrays at once."""

    stable = True

    def __init__(self, replicas: Replicas, devices: tuple[Device, ...], ring: Ring, array: jax.Array) -> None:
        self._array, self._replicas, self.devices, self._ring = array, replicas, devices, ring
        self._data: Sequence[jax.Array] | None = None
        self._positions = {shard: positions[0] for shard, positions in replicas.items()}
        # The parts that are on the host, by shard and corner. Those in pinned memory may have no view yet.
        self._copied: dict[tuple[int, Shape | None], Any] = {}
        self._whole: dict[int, Values] = {}  # the shards that could not be sliced where they are
        self._lock = threading.Lock()
        self.leaving: Future[None] | None = None  # copies to the host that nobody has waited for

    @property
    def data(self) -> Sequence[jax.Array]:
        """Its shard on each of `devices`, or none once a snapshot has them all."""
        if self._data is None:
            self._data = shard_arrays(self._array)
        return self._data

    @property
    def copies(self) -> bool:
        return bool(self.data) or self._transposed

    @functools.cached_property
    def _transposed(self) -> bool:
        return not all(self._view(key).flags.c_contiguous for key in self._copied)

    def spread(self, shards: Sequence[int], nbytes: int, loads: MutableMapping[Device, int]) -> None:
        """Read each of these shards from the replica whose device has the least to send so far."""
        for shard in shards:
            if len(positions := self._replicas[shard]) > 1:
                self._positions[shard] = min(positions, key=lambda at: loads[self.devices[at]])
            loads[self.device(shard)] += nbytes

    def device(self, shard: int) -> Device:
        return self.devices[self._positions[shard]]

    def shard(self, shard: int) -> jax.Array:
        return self.data[self._positions[shard]]

    def keep(self, shard: int, slices: Slices, value: Values | jax.Array) -> None:
        self._copied[shard, _corner(slices)] = value

    def replace(self, data: Sequence[jax.Array]) -> None:
        """Let go of the array, for copies on its devices, or for none if every needed part has been kept."""
        self._data, self._whole = data, {}
        self.__dict__.pop("_array", None)

    def fetch(self, shard: int, slices: Slices) -> Callable[[], Values]:
        self.data  # noqa: B018 (JAX builds this list lazily, which is not thread-safe)
        return functools.partial(self._read, shard, slices)

    def to_host(self, shard: int, slices: Slices, *, brief: bool) -> Values:
        if slices is None:
            return self._ring.to_host([self.shard(shard)], brief=brief)[0]
        # A slice holds device memory until it reaches the host, so slices may use half of what is free.
        link, holder = transfers.current, object()
        nbytes = self.data[0].dtype.itemsize * math.prod([s.stop - s.start for s in slices])
        try:
            _sliced.take(nbytes, link.free_memory(self.device(shard)) // 2, holder)
            if shard not in self._whole:  # not retried: XLA waits for seconds before an allocation fails
                at = self._positions[shard]
                return self._ring.to_host([link.slice(self.data, self.devices, slices)[at]], brief=brief)[0]
        except transfers.FAILURES:
            with self._lock:
                if shard not in self._whole:
                    [self._whole[shard]] = link.to_host([self.shard(shard)])
        finally:
            _sliced.give(holder=holder)
        return host_copy(self._whole[shard][slices])

    def _read(self, shard: int, slices: Slices) -> Values:
        if self.leaving:
            self.leaving.result()
        if (shard, None) in self._copied:
            value = self._view((shard, None))[slices or ...]
        elif (value := self._copied.get((shard, _corner(slices)))) is None:  # type: ignore[assignment]
            value = self.to_host(shard, slices, brief=True)
        return row_major(value)

    def _view(self, key: tuple[int, Shape | None]) -> Values:
        if not isinstance(value := self._copied[key], np.ndarray):
            value = self._copied[key] = transfers.current.view(value)
        return value  # type: ignore[no-any-return]


class OffloadedShards(DeviceShards):
    """An accelerator's shards in host memory. A view would fail their donation, so a snapshot is a copy."""

    def to_host(self, shard: int, slices: Slices, *, brief: bool) -> Values:
        if slices is None:
            value = transfers.current.to_host([self.shard(shard)])[0]
        else:
            with self._lock:  # where there can be no view, one copy serves all of the shard's chunks
                if shard not in self._whole:
                    [self._whole[shard]] = transfers.current.to_host([self.shard(shard)])
            value = self._whole[shard][slices]
        return value if brief or value.flags.owndata else host_copy(value)


Reader = Callable[[jax.Array], HostShards | DeviceShards]


def reader_for(array: jax.Array, ring: Ring) -> Reader:
    """How to read the arrays that have this one's shape, dtype and sharding."""
    shards = shards_of(array.sharding, array.shape)
    replicas, device = shards.replicas, next(iter(shards.devices), None)
    if device is None or hardware.shares_host_memory(device, array.dtype):
        return functools.partial(HostShards, replicas, math.prod(shards.shape) * array.itemsize <= SMALL)
    if hardware.is_offloaded(array.sharding, device):
        return functools.partial(OffloadedShards, replicas, shards.devices, ring)
    expect(shards.devices)
    return functools.partial(DeviceShards, replicas, shards.devices, ring)


def _corner(slices: Slices) -> Shape | None:
    return None if slices is None else tuple([s.start for s in slices])
