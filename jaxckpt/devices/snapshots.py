"""Takes a snapshot of accelerators' shards: on the device if there is room, else on the host."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.shards import SMALL, DeviceShards, Values
from jaxckpt.devices.transfers import Slices
from jaxckpt.runtime.streaming import Budget, round_robin
from jaxckpt.runtime.workers import Workers, usable_cores

_log = logging.getLogger("jaxckpt")
# XLA waits 10 s for memory before it fails, so a step that needs a snapshot's memory is only delayed.
_DRAIN_SECONDS = 5
_DRAIN_RATE = 0.4e9  # bytes a second for each core, into host memory, as measured on a slow host
_HEAD_START = 0.25  # seconds that the writer gets before copies start moving to host memory
_FEWEST_STACKED, _MOST_STACKED, _LARGEST_STACK = 8, 128, 2**23
Key = tuple[int, int]  # the numbers of an array and of a chunk


class Chunk(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def shard(self) -> int: ...
    @property
    def slices(self) -> Slices: ...


class Shard(NamedTuple):
    """The chunks to copy from one shard. Each is keyed by its array's number and its own."""

    source: DeviceShards
    array: int
    data: jax.Array
    chunks: Sequence[Chunk]
    nbytes: int


class Group(NamedTuple):
    """Shards on one device that have one shape and dtype, and are cut alike."""

    device: Device
    host_room: bool  # whether the memory limit has room for them
    shards: Sequence[Shard]


class _Room:
    """How much of one device's memory snapshots hold, and may hold."""

    def __init__(self) -> None:
        self.held = Budget()
        self.most_held = self._training_peak = 0

    def limit(self, device: Device, mode: str) -> float:
        if mode == "host" or not hardware.is_accelerator(device):
            return 0
        stats = transfers.current.memory(device)
        if mode == "device":
            return stats.limit - stats.used + self.held.used if stats else float("inf")
        if stats is None or not transfers.current.pins(device):  # a TPU's peak excludes program memory
            return 0
        # The peak includes earlier snapshots and cannot be reset, so training's peak is an estimate.
        self._training_peak = max(
            self._training_peak, stats.peak - self.most_held, stats.used - self.held.used
        )
        return min((stats.limit - self._training_peak) // 2, stats.limit - stats.peak)


_rooms: dict[Device, _Room] = collections.defaultdict(_Room)
_drainer = Workers(1)


class _Copy:
    """A chunk, a shard or a stack of small shards. If it is on a device, its first reader moves it off."""

    __slots__ = ("lock", "nbytes", "room", "value")

    def __init__(self, value: Any, room: _Room | None = None) -> None:
        self.value, self.room, self.lock = value, room, threading.Lock()
        self.nbytes = math.prod(value.shape) * value.dtype.itemsize  # JAX's own `nbytes` is slow


class Snapshot:
    """One save's copies of accelerators' chunks."""

    def __init__(self, ring: Ring, threads: int) -> None:
        self._ring, self._threads = ring, threads
        self._rate = _DRAIN_RATE * min(usable_cores(), threads)
        self._chunks: dict[Key, tuple[_Copy, Any]] = {}  # with the chunk's index in the copy
        self._draining: dict[_Copy, None] = {}  # on a device, with room on the host
        self._closed = threading.Event()

    def divide(self, groups: Sequence[Group], mode: str) -> tuple[list[Group], list[Group]]:
        """Reserve device memory. Returns the shards to copy on their devices, and the rest."""
        limits = {device: _rooms[device].limit(device, mode) for device in {group.device for group in groups}}
        left = self._rate * _DRAIN_SECONDS if mode == "auto" else math.inf
        left -= sum(room.held.used for room in list(_rooms.values()))
        on_device, on_host = [], []
        for group in sorted(groups, key=lambda group: group.host_room):  # those without host room first
            room, limit, shards = _rooms[group.device], limits[group.device], group.shards
            sums = list(itertools.accumulate([shard.nbytes for shard in shards]))
            count = bisect.bisect_right(sums, min(left, limit - room.held.used))
            # A few small shards are not worth compiling a copy for.
            few = _is_small(shards[0]) and len(shards) < _FEWEST_STACKED and group.host_room
            if (
                count
                and not few
                and not _is_packed(shards[0])
                and room.held.try_take(sums[count - 1], limit, self)
            ):
                left -= sums[count - 1]
                room.most_held = max(room.most_held, room.held.used)
                on_device.append(group._replace(shards=shards[:count]))
                shards = shards[count:]
            if shards:
                on_host.append(group._replace(shards=shards))
        return on_device, on_host

    def take(self, on_device: Sequence[Group], on_host: Sequence[Group]) -> None:
        """Copy the shards and wait, because a copy can fail late and the caller may donate them next.

        A shard that fits neither on its device nor on the host is skipped.
        """
        with contextlib.closing(Workers(self._threads)) as workers:
            # Each group compiles its own program, so the groups run in parallel.
            copied = [workers.submit(self._copy_on_device, group) for group in on_device]
            jobs = [workers.submit(*job) for job in self._host_jobs(on_host)]
            refused = [group for group, done in zip(on_device, copied) if not done.result()]
            jobs += [workers.submit(*job) for job in self._host_jobs(refused)]
            for job in jobs:
                job.result()

    def start_draining(self) -> None:
        if self._draining:
            _drainer.submit(self._drain, time.monotonic() + _HEAD_START)

    def __contains__(self, key: Key) -> bool:
        return key in self._chunks

    def on_device(self, key: Key) -> Device | None:
        value = self._chunks[key][0].value
        return value.device if isinstance(value, jax.Array) else None

    def read(self, key: Key) -> Values:
        copy, index = self._chunks[key]
        return self._to_host(copy, brief=True)[index]  # type: ignore[no-any-return]

    def drop(self, key: Key) -> None:
        self._chunks.pop(key, None)

    def close(self) -> None:
        self._closed.set()
        self._chunks.clear()
        for copy in list(self._draining):
            with copy.lock:  # waits for a transfer in progress
                copy.value = copy.room = None
        self._draining.clear()
        for room in list(_rooms.values()):
            room.held.give(holder=self)

    def _copy_on_device(self, group: Group) -> bool:
        """Returns False if the device ran out of memory."""
        room, shards, link = _rooms[group.device], group.shards, transfers.current
        copies: list[_Copy] = []
        chunks: dict[Key, tuple[_Copy, Any]] = {}
        try:
            if _is_small(shards[0]):
                for run in _stacks(shards):
                    copies.append(_Copy(link.stack([shard.data for shard in run]), room))
                    chunks.update(_rows(copies[-1], run))
            else:
                parts = [[chunk.slices for chunk in shard.chunks] for shard in shards]
                for shard, values in zip(shards, link.cut([shard.data for shard in shards], parts)):
                    for chunk, value in zip(shard.chunks, values):
                        copies.append(_Copy(value, room))
                        chunks[shard.array, chunk.number] = copies[-1], ...
            link.wait([copy.value for copy in copies])
        except transfers.FAILURES as error:
            _log.info("Part of a snapshot did not fit on its device, and goes to the host. %s", str(error))
            room.held.give(sum(shard.nbytes for shard in shards), self)
            return False
        self._chunks.update(chunks)
        if group.host_room:
            self._draining.update(dict.fromkeys(copies))
        return True

    def _host_jobs(self, groups: Iterable[Group]) -> list[tuple[Any, ...]]:
        """Functions with their arguments, in an order that keeps every device's link busy."""
        jobs: dict[Device, list[tuple[Any, ...]]] = collections.defaultdict(list)
        for device, host_room, shards in groups:
            if not host_room:
                continue
            if _is_small(shards[0]):
                jobs[device] += [(self._copy_small, run) for run in _stacks(shards)]
                continue
            pins = transfers.current.pins(device)
            for shard in shards:
                if not pins and shard.nbytes == shard.data.nbytes:  # only the pinned ring needs chunks
                    jobs[device].append((self._copy_shard, shard))
                else:
                    jobs[device] += [(self._copy_chunk, shard, chunk) for chunk in shard.chunks]
        return round_robin(jobs.values())

    def _copy_chunk(self, shard: Shard, chunk: Chunk) -> None:
        value = shard.source.to_host(chunk.shard, chunk.slices, brief=False)
        self._chunks[shard.array, chunk.number] = _Copy(value), ...

    def _copy_shard(self, shard: Shard) -> None:
        copy = _Copy(self._ring.to_host(shard.data, brief=False))
        self._chunks.update({(shard.array, c.number): (copy, c.slices or ...) for c in shard.chunks})

    def _copy_small(self, run: Sequence[Shard]) -> None:
        if len(run) >= _FEWEST_STACKED and not _is_packed(run[0]):
            with contextlib.suppress(*transfers.FAILURES):
                stack = transfers.current.stack([shard.data for shard in run])
                return self._chunks.update(_rows(_Copy(self._ring.to_host(stack, brief=False)), run))
        for shard in run:
            self._copy_shard(shard)

    def _to_host(self, copy: _Copy, *, brief: bool) -> Values:
        with copy.lock:
            if (room := copy.room) is not None:
                copy.value, copy.room = self._ring.to_host(copy.value, brief=brief), None
                room.held.give(copy.nbytes, self)  # before the pop, or `close` could release it twice
                self._draining.pop(copy, None)
            return copy.value  # type: ignore[no-any-return]

    def _drain(self, start: float) -> None:
        """Move copies to host memory whenever the writer frees device memory more slowly than `_rate`."""
        total = sum(copy.nbytes for copy in list(self._draining))
        with contextlib.closing(Workers(self._threads)) as workers:
            while self._draining and not self._closed.wait(max(start - time.monotonic(), 0.01)):
                self._catch_up(total - self._rate * (time.monotonic() - start), workers)

    def _catch_up(self, allowed: float, workers: Workers) -> None:
        copies = list(self._draining)
        sums = itertools.accumulate(copy.nbytes for copy in copies)
        late = [copy for copy, held in zip(copies, sums) if held > allowed]
        for job in [workers.submit(self._spill, copy) for copy in late]:
            job.result()  # if this fails, the writer hits the same error and reports it

    def _spill(self, copy: _Copy) -> None:
        self._to_host(copy, brief=False)


def _is_small(shard: Shard) -> bool:
    return shard.nbytes <= SMALL and shard.chunks[0].slices is None


def _is_packed(shard: Shard) -> bool:
    """Whether it has a sub-byte dtype. XLA can abort the process when it compiles a stack of those."""
    return jax.dtypes.itemsize_bits(shard.data.dtype) < 8


def _stacks(shards: Sequence[Shard]) -> list[Sequence[Shard]]:
    count = min(_MOST_STACKED, _LARGEST_STACK // shards[0].nbytes)
    return [shards[at : at + count] for at in range(0, len(shards), count)]


def _rows(stack: _Copy, shards: Sequence[Shard]) -> dict[Key, tuple[_Copy, Any]]:
    return {(shard.array, shard.chunks[0].number): (stack, (row, ...)) for row, shard in enumerate(shards)}
