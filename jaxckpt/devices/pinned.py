"""The pinned host memory through which all of a process's saves and loads reach its GPUs.

XLA takes pinned memory for pools, one for each GPU, that double, never shrink, and stall training while they
grow. So this module decides on a size for them all, a power of two, gives each GPU in use an equal part, and
keeps within that. The first part is the ring, which chunks pass through. The rest, if a run's snapshots have
called for more, holds those.
"""

from __future__ import annotations

import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.options import Options
from jaxckpt.runtime import memory

_log = logging.getLogger("jaxckpt")
_RING = 2**30  # for up to four GPUs
_GAPS = 2**29  # what is lost between the allocations in a large pool


class _Pool:
    """Our use of one GPU's pool."""

    def __init__(self) -> None:
        self.ceiling: float = math.inf  # what was in use when it ran out
        self.lock = threading.Lock()  # entered directly, since Ctrl-C can leave a Condition locked
        self.changed = threading.Condition(self.lock)
        self.passing: dict[object, int] = {}
        self._kept = 0
        self._gone: list[int] = []  # finalizers run anywhere, so they take no lock

    @property
    def kept(self) -> int:
        while self._gone:
            self._kept -= self._gone.pop()
        return self._kept

    def keep(self, view: npt.NDArray[Any], nbytes: int) -> None:
        while isinstance(view.base, np.ndarray):
            view = view.base
        weakref.finalize(view, self._gone.append, nbytes)
        self._kept += nbytes


class _Pools:
    def __init__(self) -> None:
        self.size = 0  # what snapshots have been allowed to grow them to, together
        self.warned = threading.Lock()  # taken once and kept
        self.of: dict[Device, _Pool] = {}  # the GPUs that this process has saved from or loaded to


_pools = _Pools()


def expect(devices: Iterable[Device]) -> None:
    """Call before using a ring with these devices, so that the first of them does not take it all."""
    for device in devices:
        if device not in _pools.of and transfers.current.pins(device):
            _pools.of.setdefault(device, _Pool())


class Ring:
    """One call's share of the pinned memory, under its memory limit. Running out of it is never an error."""

    def __init__(self, options: Options, window: int) -> None:
        self._limit = memory.memory_limit(options)
        self.room = self._limit - 2 * window  # what streaming leaves for the pool and for snapshots

    @functools.cached_property
    def pool(self) -> int:
        """The size of XLA's pools that this call may use, all of which counts against its limit."""
        return max(min(_pools.size, memory.power_of_two(self.room)), self._ring)

    @functools.cached_property
    def _ring(self) -> int:
        gpus = [
            device for device in hardware.own(hardware.default_devices()) if transfers.current.pins(device)
        ]
        wanted = _RING * min(-(-len(gpus) // 4), 2)
        return min(wanted, memory.power_of_two(self._limit // 4), _largest_pool())

    def overhead(self, wanted: int) -> int:
        """What the pool takes of the limit, less the part that can hold `wanted` bytes of snapshots."""
        return self.pool - min(wanted, self._share(self.pool))

    def grow(self, wanted: int, others: int) -> None:
        """Call before a snapshot of `wanted` bytes to the host, with the bytes that other snapshots hold.

        The first pins only the ring. Each later one may double the pool, if that stays within the limit.
        """
        doubled = 2 * self.pool
        room = self.room - others - max(wanted - self._share(doubled), 0)
        if _pools.size and wanted > _usable(self.pool) and doubled <= min(_largest_pool(), room):
            self.pool = doubled
        _pools.size = max(_pools.size, self.pool if wanted > _usable(self._ring) else 0)

    def _share(self, pool: int) -> int:
        return _usable(pool) - _usable(self._ring)

    def to_host(self, shard: jax.Array, *, brief: bool) -> npt.NDArray[Any]:
        """A shard's value. It stays in pinned memory if there is room, and else moves on to ordinary memory.

        A value that is `brief`, since it is about to be written, may stay in the ring itself.
        """

        def plain() -> npt.NDArray[Any]:
            return transfers.current.to_host(shard)

        if not transfers.current.pins(shard.device):
            return plain()
        pool = _pools.of[shard.device]
        return self._take(
            pool, shard.nbytes, lambda: transfers.current.to_pinned(shard), plain, brief, host_copy
        )

    def slot(self, nbytes: int, device: Device) -> npt.NDArray[np.uint8]:
        """Memory to send to a device from, again and again. It is pinned if there is room."""

        def plain(*_: Any) -> npt.NDArray[np.uint8]:
            return memory.allocate(nbytes)

        if not transfers.current.pins(device):
            return plain()
        with (pool := _pools.of[device]).lock:
            fits = self._may_keep(pool, nbytes, brief=True)
        pinned = functools.partial(transfers.current.pinned_bytes, nbytes, device)
        return self._take(pool, nbytes, pinned, plain, True, plain) if fits else plain()

    def _may_keep(self, pool: _Pool, nbytes: int, *, brief: bool) -> bool:
        # Part of the ring is always left for passing through, so that stalled storage stops no transfer.
        ring = _usable_by_each(self._ring)
        return pool.kept + nbytes <= self._capacity(pool) - (ring // 4 if brief else ring)

    def _capacity(self, pool: _Pool) -> float:
        return min(_usable_by_each(self.pool), pool.ceiling)

    def _take(
        self,
        pool: _Pool,
        nbytes: int,
        pinned: Callable[[], npt.NDArray[Any]],
        plain: Callable[[], npt.NDArray[Any]],
        brief: bool,
        otherwise: Callable[[npt.NDArray[Any]], npt.NDArray[Any]],
    ) -> npt.NDArray[Any]:
        def used() -> int:
            return pool.kept + sum(pool.passing.values())

        holder = object()
        try:
            with pool.lock:
                pool.changed.wait_for(lambda: not pool.passing or used() + nbytes <= self._capacity(pool))
                if (before := used()) + nbytes <= self._capacity(pool):
                    pool.passing[holder] = nbytes
            if holder not in pool.passing:
                return plain()
            try:
                view = pinned()
            except transfers.FAILURES as error:
                value = plain()  # which raises if the array itself is at fault
                with pool.lock:  # XLA waits for seconds before each refusal, so it is not asked again
                    pool.ceiling = min(pool.ceiling, before)
                if _pools.warned.acquire(blocking=False):
                    _log.warning("Pinned memory is not available, so transfers will be slower. %s", error)
                return value
            with pool.lock:
                if self._may_keep(pool, nbytes, brief=brief):
                    pool.keep(view, pool.passing.pop(holder))
                    return view
            value = otherwise(view)
            del view
            return value
        finally:
            with pool.lock:
                pool.passing.pop(holder, None)
                pool.changed.notify_all()


def host_copy(view: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """A copy in ordinary memory, on huge pages if it is large."""
    copy = np.ndarray(view.shape, view.dtype, memory.allocate(view.nbytes))
    bits = f"V{view.dtype.itemsize}"  # NumPy holds the GIL while it copies ml_dtypes' types
    np.copyto(copy.view(bits), view.view(bits))
    return copy


def _largest_pool() -> int:
    return memory.power_of_two(transfers.current.pinned_limit() // 2)  # training's offloading shares them


def _usable(size: int) -> int:
    return _usable_by_each(size) * len(_pools.of)


def _usable_by_each(size: int) -> int:
    """What one GPU can allocate when the pools take `size` together."""
    pool = memory.power_of_two(size // max(len(_pools.of), 1))
    return pool - min(pool // 4, _GAPS)
