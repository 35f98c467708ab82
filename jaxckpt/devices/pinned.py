"""The pinned host memory through which all of a process's saves and loads reach its GPUs.

XLA takes pinned memory from pools, one for each GPU, that double, never shrink, and stall training while they
grow. So this module decides on one size for them, a power of two, and keeps within it. The first part of each
is the ring, which chunks pass through. The rest, if a run's snapshots have called for more, holds those.
"""

from __future__ import annotations

import collections
import logging
import math
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.transfers import Values
from jaxckpt.options import Options
from jaxckpt.runtime import memory

_log = logging.getLogger("jaxckpt")
_RING = 2**30  # for up to four GPUs together
_LARGE_POOL = 2**32


class _Pool:
    """Our use of one GPU's pool."""

    def __init__(self) -> None:
        self.ceiling: float = math.inf  # what was in use when it ran out
        self._used = 0
        self._arrays: dict[int, tuple[Any, int]] = {}
        self._gone: list[Any] = []  # arrays are freed on any thread, so that takes no lock

    @property
    def used(self) -> int:
        while self._gone:
            self._used -= self._arrays.pop(id(self._gone.pop()))[1]
        return self._used

    def count(self, array: Any, nbytes: int) -> None:
        reference = weakref.ref(array, self._gone.append)
        self._arrays[id(reference)] = reference, nbytes
        self._used += nbytes


class _Pools:
    def __init__(self) -> None:
        self.of: dict[Device, _Pool] = {}  # the GPUs that this process has saved from or loaded to
        self.size = 0  # what snapshots have been allowed to grow each to
        self.overflowed = self.refused = False
        self.passing: set[object] = set()  # the transfers that are about to give memory back
        self.lock = threading.Lock()  # entered directly, since Ctrl-C can leave a Condition locked
        self.changed = threading.Condition(self.lock)


_pools = _Pools()


def expect(devices: Iterable[Device]) -> None:
    """Call before using a ring with these devices, so that the first of them does not take it all."""
    for device in devices:
        if device not in _pools.of and transfers.current.pins(device):
            _pools.of.setdefault(device, _Pool())


class Ring:
    """One call's view of the pinned memory, under its memory limit. Running out of it is never an error."""

    def __init__(self, options: Options, window: int) -> None:
        self._limit = memory.memory_limit(options)
        self.room = self._limit - 2 * window  # what streaming leaves for the pools and for snapshots

    @property
    def nbytes(self) -> int:
        """The size of the pools together, all of which counts against the limit."""
        return self._sizes()[1] * len(_pools.of)

    @property
    def width(self) -> int:
        """What can pass through one GPU's ring at once."""
        return int(min([_usable(self._sizes()[0]), *[pool.ceiling for pool in list(_pools.of.values())]]))

    def grow(self, wanted: int, others: int) -> None:
        """Call before a snapshot of `wanted` bytes, with the ordinary memory that other snapshots hold.

        If the last one overflowed, the pools may double, provided that this one then still fits the limit.
        """
        with _pools.lock:
            (ring, size), gpus = self._sizes(), len(_pools.of)
            ordinary = others + max(wanted - gpus * (_usable(2 * size) - _usable(ring)), 0)
            fits = 2 * size <= _largest_pool() and 2 * size * gpus + ordinary <= self.room
            if fits and _pools.overflowed and not _pools.refused:
                _pools.size = max(_pools.size, 2 * size)
            _pools.overflowed = False

    def pin(self, shards: Sequence[tuple[jax.Array, Device, int]]) -> dict[int, jax.Array]:
        """Start copies of the shards that may stay in pinned memory, and return them by position.

        Each shard comes with its device and bytes. Pass the result to `arrived` before using it.
        """
        with _pools.lock:
            ring, size = self._sizes()
            room = {device: _room(pool, size) - _usable(ring) for device, pool in _pools.of.items()}
            costs: dict[int, int] = {}
            for at, (_, device, nbytes) in enumerate(shards):
                if (cost := _cost(nbytes, size)) <= room[device]:
                    room[device] -= cost
                    costs[at] = cost
                else:
                    _pools.overflowed = True
            if not costs:
                return {}
            devices = [shards[at][1] for at in costs]
            try:
                return dict(zip(costs, _start([shards[at][0] for at in costs], devices, costs.values())))
            except transfers.FAILURES as error:
                _refused({d: max(_pools.of[d].used, _usable(ring)) for d in devices}, error)
                return {}

    def arrived(self, copies: Sequence[jax.Array]) -> bool:
        """Wait for copies that `pin` started. False if they failed, and their shards must go another way."""
        try:
            transfers.current.wait(copies)
        except transfers.FAILURES as error:
            with _pools.lock:  # which of them did not fit is not known, so the pools go back one doubling
                ring, size = self._sizes()
                _refused({copy.device: _usable(max(ring, size // 2)) for copy in copies}, error)
            return False
        return True

    def to_host(self, shards: Sequence[jax.Array], *, brief: bool) -> list[Values]:
        """The shards' values. They stay in pinned memory if there is room, or else move to ordinary memory.

        Values that are `brief`, since they are about to be written, may stay in the ring itself.
        """
        link, devices = transfers.current, [shard.device for shard in shards]
        if not link.pins(devices[0]):
            return link.to_host(shards)
        ring, size = self._sizes()
        costs = [_cost(shard.nbytes, size) for shard in shards]
        needs: collections.Counter[Device] = collections.Counter()
        for device, cost in zip(devices, costs):
            needs[device] += cost

        def spare() -> float:
            return min([_room(_pools.of[device], size) - cost for device, cost in needs.items()])

        holder, pinned = object(), None
        try:
            with _pools.lock:
                _pools.changed.wait_for(lambda: not _pools.passing or spare() >= 0)
                before = {device: _pools.of[device].used for device in needs}
                # Part of the ring is always left for passing through, so stalled storage stops no transfer.
                stays = spare() >= max(_usable(ring) // (4 if brief else 1), *costs)
                if spare() >= 0:
                    _pools.passing.add(holder)
                    _pools.overflowed |= not (stays or brief)
                    pinned = _start(shards, devices, costs)
            if pinned is not None:
                link.wait(pinned)
                return [v if stays or v.flags.owndata else host_copy(v) for v in map(link.view, pinned)]
        except transfers.FAILURES as error:
            values = link.to_host(shards)  # which raises if an array itself is at fault
            with _pools.lock:
                _refused(before, error)
            return values
        finally:
            del pinned
            with _pools.lock:
                _pools.passing.discard(holder)
                _pools.changed.notify_all()
        return link.to_host(shards)

    def slot(self, nbytes: int, device: Device) -> npt.NDArray[np.uint8]:
        """Memory to send to a device from, again and again. It is pinned if that helps and there is room."""
        link = transfers.current
        if link.pins(device) and not link.stages:
            with _pools.lock:
                (ring, size), pool = self._sizes(), _pools.of[device]
                if _room(pool, size) - nbytes >= _usable(ring) // 4:
                    try:
                        pool.count(slot := link.pinned_bytes(nbytes, device), nbytes)
                        return slot
                    except transfers.FAILURES as error:
                        _refused({device: pool.used}, error)
        return memory.allocate(nbytes)

    def _sizes(self) -> tuple[int, int]:
        """Of each GPU's ring, and of its whole pool."""
        gpus = max(len(_pools.of), 1)
        rings = min(_RING * (1 if gpus <= 4 else 2), self._limit // 4)
        ring = min(memory.power_of_two(rings // gpus), _largest_pool())
        return ring, max(min(_pools.size, memory.power_of_two(self.room // gpus)), ring)


def host_copy(view: Values) -> Values:
    """A row-major copy in ordinary memory, on huge pages if it is large."""
    copy = np.ndarray(view.shape, view.dtype, memory.allocate(view.nbytes))
    bits = f"V{view.itemsize}"  # NumPy holds the GIL while it copies ml_dtypes' types
    into, source = copy.view(bits), view.view(bits)
    if _is_transposed(view):
        # Narrow strips stay in the cache, which makes this five times quicker than one copy.
        width = max(16, 2**14 * view.shape[-1] // view.size)
        for at in range(0, view.shape[-1], width):
            into[..., at : at + width] = source[..., at : at + width]
    else:
        np.copyto(into, source)
    return copy


def row_major(view: Values) -> Values:
    return host_copy(view) if _is_transposed(view) else view


def _is_transposed(view: Values) -> bool:
    return not view.flags.c_contiguous and view.strides[-1] != view.itemsize


def _start(shards: Sequence[jax.Array], devices: Sequence[Device], costs: Iterable[int]) -> list[jax.Array]:
    pinned = transfers.current.to_pinned(shards, devices)
    for array, device, cost in zip(pinned, devices, costs):
        _pools.of[device].count(array, cost)
    return pinned


def _refused(used: Mapping[Device, int], error: Exception) -> None:
    """XLA waits for seconds before each refusal, so these pools are never again asked for more than that."""
    for device, nbytes in used.items():
        _pools.of[device].ceiling = min(_pools.of[device].ceiling, nbytes)
    if not _pools.refused:
        _pools.refused = True
        _log.warning("Pinned memory is not available, so transfers will be slower. %s", str(error))


def _largest_pool() -> int:
    return memory.power_of_two(transfers.current.pinned_limit() // 2)  # training's offloading shares it


def _room(pool: _Pool, size: int) -> float:
    return min(_usable(size), pool.ceiling) - pool.used


def _usable(size: int) -> int:
    """A pool is made of regions that double in size, and the end of each may be too short to use."""
    return size - size // (8 if size >= _LARGE_POOL else 4)


def _cost(nbytes: int, size: int) -> int:
    """The ends that a large array leaves would be more than `_usable` allows for, so it is rounded up."""
    return nbytes if nbytes <= size // 32 else memory.power_of_two(2 * nbytes - 1)
