"""Takes a snapshot of accelerators' arrays.

Whole shards go to pinned memory in a few calls, as far as each GPU's pool has room. Threads take the rest
through the ring into ordinary memory. Only if it is asked for does a copy stay on the devices.
"""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.shards import DeviceShards, OffloadedShards, Slices
from jaxckpt.runtime.streaming import batched, round_robin
from jaxckpt.runtime.workers import Workers

_log = logging.getLogger("jaxckpt")
_BATCHES = 16  # so that the links start while later copies are being issued, and a refusal costs only a part
_SMALLEST_BATCH = 2**28
_PASSING = 2**25  # the most that one thread takes through the ring at once


class Chunk(Protocol):
    @property
    def slices(self) -> Slices: ...


class Need(NamedTuple):
    """The chunks that this process needs of an array, by shard."""

    number: int
    source: DeviceShards
    chunks: Mapping[int, Sequence[Chunk]]
    dtype: np.dtype[Any]
    shard_bytes: int
    chunk_bytes: int

    def is_whole(self, shard: int) -> bool:
        return len(self.chunks[shard]) * self.chunk_bytes >= self.shard_bytes


_Shard = tuple[Need, int]
_Pinning = list[tuple[list[_Shard], list[jax.Array]]]  # batches of shards, with their copies under way


class Snapshot:
    """One save's copying. What it copies is left with each array's `DeviceShards`."""

    def __init__(self, needs: Sequence[Need], ring: Ring, threads: int) -> None:
        self._needs, self._ring, self._threads = needs, ring, threads
        self._left = {need.number: set(need.chunks) for need in needs}  # the shards that are not on the host
        self._waiter = Workers(1)

    def take(self, reserve: Callable[[int, int], bool], *, on_devices: bool) -> None:
        """Copy the arrays and wait, because a copy can fail late and the caller may donate them next.

        `reserve` is asked for the ordinary memory that each array needs. If it refuses, the array is skipped.
        """
        copied = self._copy_on_devices() if on_devices else []
        for need in copied:
            reserve(need.number, 0)
        staying = {need.number for need in copied}
        others = [need for need in self._needs if need.number not in staying]
        self._collect(self._pin(others))
        # A copy into new pinned memory waits for every step that is queued, so these must start now.
        leaving = self._pin(copied)
        self._pass([need for need in others if reserve(need.number, self._bytes_left(need))])
        if leaving:
            done = self._waiter.submit(self._collect, leaving)
            for need in copied:
                need.source.leaving = done
        self._needs = ()

    def close(self) -> None:
        self._waiter.close()

    def _copy_on_devices(self) -> list[Need]:
        """The arrays that there was room for. One program copies all those on the same devices."""
        link, free = transfers.current, dict[Device, int]()
        groups: dict[tuple[Device, ...], list[Need]] = {}
        for need in self._needs:
            devices = need.source.devices
            on_device = hardware.is_accelerator(devices[0]) and type(need.source) is DeviceShards
            if on_device and need.chunks and need.source.data[0].ndim:
                free |= {device: link.free_memory(device) for device in devices if device not in free}
                if all(free[device] >= need.shard_bytes for device in devices):
                    free |= {device: free[device] - need.shard_bytes for device in devices}
                    groups.setdefault(devices, []).append(need)
        copied = []
        for devices, needs in groups.items():
            try:
                copies = link.copy([need.source.data for need in needs], devices)
                link.wait([shard for shards in copies for shard in shards])
            except transfers.FAILURES as error:
                _log.info("A snapshot did not fit on its devices, and goes to the host. %s", str(error))
                continue
            for need, shards in zip(needs, copies):
                need.source.replace(shards)
            copied += needs
        return copied

    def _pin(self, needs: Sequence[Need]) -> _Pinning:
        """Start the copies that can stay in pinned memory. The largest go first, which leaves fewest gaps."""
        needs = sorted([need for need in needs if _can_stay_pinned(need)], key=lambda need: -need.shard_bytes)
        shards = [(need, shard) for need in needs for shard in need.chunks if need.is_whole(shard)]
        most = max(sum([need.shard_bytes for need, _ in shards]) // _BATCHES, _SMALLEST_BATCH)
        started = []
        for batch, _ in batched(shards, lambda shard: shard[0].shard_bytes, most):
            wanted = [(need.source.shard(n), need.source.device(n), need.shard_bytes) for need, n in batch]
            if copies := self._ring.pin(wanted):
                started.append(([batch[at] for at in copies], list(copies.values())))
        return started

    def _collect(self, pinning: _Pinning) -> None:
        while pinning:
            shards, copies = pinning.pop(0)
            for (need, shard), copy in zip(shards, copies if self._ring.arrived(copies) else ()):
                need.source.keep(shard, None, copy)
                (left := self._left[need.number]).remove(shard)
                if not left:
                    need.source.replace(())

    def _bytes_left(self, need: Need) -> int:
        sizes = [len(need.chunks[shard]) * need.chunk_bytes for shard in self._left[need.number]]
        return sum([min(size, need.shard_bytes) for size in sizes])

    def _pass(self, needs: Sequence[Need]) -> None:
        """Move what is left of these arrays to the host, in an order that keeps every device's link busy."""
        jobs: dict[Device, list[tuple[Any, ...]]] = collections.defaultdict(list)
        together: dict[Device, list[_Shard]] = collections.defaultdict(list)
        for need in needs:
            source = need.source
            for shard in self._left[need.number]:
                device, parts = source.device(shard), [chunk.slices for chunk in need.chunks[shard]]
                if need.is_whole(shard) and not transfers.current.pins(device):  # only the ring needs chunks
                    parts = [None]
                if parts == [None] and type(source) is DeviceShards:
                    together[device].append((need, shard))
                else:
                    jobs[device] += [(_move_part, source, shard, slices) for slices in parts]
        most = min(_PASSING, self._ring.width // 4)
        for device, shards in together.items():
            jobs[device] += [(self._move, b) for b, _ in batched(shards, lambda s: s[0].shard_bytes, most)]
        with contextlib.closing(Workers(self._threads)) as workers:
            for job in [workers.submit(*job) for job in round_robin(jobs.values())]:
                job.result()
        for need in needs:
            need.source.replace(())

    def _move(self, shards: Sequence[_Shard]) -> None:
        values = self._ring.to_host([need.source.shard(shard) for need, shard in shards], brief=False)
        for (need, shard), value in zip(shards, values):
            need.source.keep(shard, None, value)


def _move_part(source: DeviceShards, shard: int, slices: Slices) -> None:
    source.keep(shard, slices, source.to_host(shard, slices, brief=False))


def _can_stay_pinned(need: Need) -> bool:
    """Whether its pinned bytes would be those that are written. XLA packs sub-byte types."""
    return (
        type(need.source) is not OffloadedShards
        and transfers.current.pins(need.source.devices[0])
        and jax.dtypes.itemsize_bits(need.dtype) >= 8
        and hardware.is_row_major(need.source.data[0])
    )
