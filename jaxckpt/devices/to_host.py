"""Gets shards' bytes into host memory, and keeps them there when their array may be donated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import dlpack, hardware
from jaxckpt.devices.jax_internals import host_values, shard_arrays, shard_capsules, shard_values
from jaxckpt.devices.parts import take_part

Slices = tuple[slice, ...] | None  # a part of a shard, or None for all of it
Arrival = Callable[[], npt.NDArray[Any]]  # waits for a copy, and returns it


class Piece(Protocol):
    @property
    def shard(self) -> int: ...
    @property
    def slices(self) -> Slices: ...


class HostShards:
    """Shards that are host memory already. A snapshot is a view, as JAX will not donate a viewed buffer."""

    copies = False

    def __init__(self, array: jax.Array, positions: Mapping[int, int]) -> None:
        self._array: Any = array
        self._positions = positions
        self._dtype = array.dtype
        self._held: dict[int, Any] = {}  # a view, or a capsule that becomes one on the save's thread

    def detach(self, shards: Sequence[int], pieces: Sequence[Piece] | None) -> None:
        capsules = len(shards) > 1 and shard_capsules(self._array, [self._positions[n] for n in shards])
        self._held = dict(zip(shards, capsules or self._views(shards)))
        self._array = None

    def fetch(self, shard: int, slices: Slices) -> Arrival:
        value = self._held[shard] if self._array is None else self._views([shard])[0]
        if not isinstance(value, np.ndarray):
            value = self._held[shard] = dlpack.view_of(value, self._dtype)
        return lambda: value if slices is None else value[slices]

    def _views(self, shards: Sequence[int]) -> list[npt.NDArray[Any]]:
        return shard_values(self._array, [self._positions[shard] for shard in shards]) if shards else []


class OffloadedShards(HostShards):
    """An accelerator's shards in host memory. A view would fail their donation, so a snapshot is a copy."""

    def detach(self, shards: Sequence[int], pieces: Sequence[Piece] | None) -> None:
        self._held = {shard: view.copy() for shard, view in zip(shards, self._views(shards))}
        self._array = None

    def _views(self, shards: Sequence[int]) -> list[npt.NDArray[Any]]:
        with jax.transfer_guard("allow"):
            return super()._views(shards)


class DeviceShards:
    """Shards that must be copied out. Copies go to pinned memory, and run while the caller does other things.

    `np.asarray` on the shard itself would go through pageable memory, and JAX would keep the copy for as
    long as the array lives.
    """

    copies = True

    def __init__(self, array: jax.Array, positions: Mapping[int, int]) -> None:
        self._array: Any = array
        self._positions = positions
        self._held: dict[Any, jax.Array] = {}

    def detach(self, shards: Sequence[int], pieces: Sequence[Piece] | None) -> None:
        """Start copying whole `shards`, or only `pieces` of them. A later donation waits for the copies."""
        if pieces is None:
            self._held = {shard: self._start(shard, None) for shard in shards}
        else:
            for piece in pieces:
                copy = self._held[_key(piece.shard, piece.slices)] = self._start(piece.shard, piece.slices)
                if piece.slices is not None:
                    copy.block_until_ready()  # each slice takes device memory until it has left
        self._array, self.copies = None, False

    def fetch(self, shard: int, slices: Slices) -> Arrival:
        if self._array is not None:
            copy, slices = self._start(shard, slices), None
        elif shard in self._held:
            copy = self._held[shard]
        else:
            copy, slices = self._held[_key(shard, slices)], None

        def arrival() -> npt.NDArray[Any]:
            with jax.transfer_guard("allow"):
                return host_values([copy])[0][... if slices is None else slices]

        return arrival

    def _start(self, shard: int, slices: Slices) -> jax.Array:
        part = shard_arrays(self._array)[self._positions[shard]]
        [device] = part.devices()
        pinned = any(memory.kind == "pinned_host" for memory in device.addressable_memories())
        if slices is not None:
            part = take_part(part, slices)
        with hardware.on_one_device():
            place = hardware.sharding_on(device, "pinned_host" if pinned else None)
            copy: jax.Array = jax.device_put(part, place, may_alias=False)
            if not pinned:
                copy.copy_to_host_async()
        return copy


def _key(shard: int, slices: Slices) -> Any:
    return shard if slices is None else (shard, *(s.start for s in slices))


Shards = HostShards | DeviceShards


def route(sharding: jax.sharding.Sharding, dtype: np.dtype[Any]) -> type[Shards]:
    """How the bytes of an array reach the host."""
    device = next(iter(sharding.addressable_devices), None)
    if device is None or hardware.shares_host_memory(device, dtype):
        return HostShards
    return OffloadedShards if hardware.is_offloaded(sharding, device) else DeviceShards
