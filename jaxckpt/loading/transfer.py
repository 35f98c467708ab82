"""Allocates the memory that slabs are read into, and builds the arrays on their devices."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device, shards_of
from jaxckpt.devices.jax_internals import assemble, shard_arrays
from jaxckpt.devices.pinned import Ring, expect
from jaxckpt.devices.shards import reader_for
from jaxckpt.errors import MismatchError, UnsupportedTypeError
from jaxckpt.loading.plan import Destination, Item, LoadPlan, Slab, aligned
from jaxckpt.loading.read import Regions, Request, overlap
from jaxckpt.plan.boxes import Shape, box_shape, volume, whole, within
from jaxckpt.runtime import memory
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.workers import Workers
from jaxckpt.storage.base import Bytes
from jaxckpt.tree.origins import Wanted

_MOST_WAITING = 4  # parts on one device that wait for the other devices' parts
_WORTH_MAPPING = 2**20
_MAPPING = 2**28
_SHARED = 2**16  # a buffer for tiny leaves; small, because any one of them keeps it alive


class Transfer:
    """Call `allocate` and later `deliver` for each batch, in order, then `results`, and `close`."""

    def __init__(self, plan: LoadPlan, ring: Ring) -> None:
        self._plan, self._ring = plan, ring
        self._left = [destination.slabs for destination in plan.destinations]
        self._shards: dict[int, list[Any]] = {}  # under construction in host memory, for each box
        self._joining: dict[int, _Joining] = {}  # and on the devices
        self._results: list[Any] = [None] * len(plan.wanted)
        sizes = [0, 0]
        for destination in plan.destinations:
            sizes[destination.through_slots] += destination.nbytes + memory.XLA_ALIGNMENT * len(
                destination.boxes
            )
        self._buffers = Buffers(sizes[False])
        slot_bytes = min(plan.slot_bytes, 2 * memory.power_of_two(sizes[True]))
        self._slots = Slots(ring, slot_bytes, plan.sending, plan.slot_devices)
        self._filling: collections.deque[Bytes | None] = collections.deque()  # each batch's slot
        self._compilers = Workers(usable_cores())
        kinds = {id(place): place for place in plan.destinations if place.parts}
        prepare = functools.partial(transfers.current.prepare, workers=self._compilers)
        self._programs = {
            kind: prepare(p.shard_shape, p.info.dtype, _joined_on(p), p.parts) for kind, p in kinds.items()
        }

    def allocate(self, batch: Sequence[Item]) -> list[Request]:
        requests, slot, used = [], None, 0
        for number, slab in batch:
            leaf, destination = self._plan.wanted[number], self._plan.destinations[number]
            dtype, regions = destination.info.dtype, []
            if destination.through_slots:
                slot = self._slots.take() if slot is None else slot
                for _, part in slab.parts:
                    nbytes = aligned(volume(part) * dtype.itemsize)
                    fits = used + nbytes <= len(slot)  # only alignment padding can make this false
                    buffer = slot[used:] if fits else memory.allocate(nbytes)
                    regions.append((part, np.ndarray(box_shape(part), dtype, buffer)))
                    used += nbytes * fits
            else:
                boxes, buffers = destination.boxes, self._shards.get(number)
                if buffers is None:
                    buffers = self._buffers.allocate(len(boxes), destination.shard_shape, dtype)
                    self._shards[number] = buffers
                for n, part in slab.parts:
                    regions.append(
                        (part, buffers[n] if part == boxes[n] else buffers[n][within(part, boxes[n])])
                    )
            if leaf.resized:
                _copy_like(leaf, regions, self._ring)
            requests.append(Request(leaf, regions))
        self._filling.append(slot)
        return requests

    def deliver(self, batch: Sequence[Item], requests: Sequence[Request]) -> None:
        sent: list[jax.Array] = []
        for (number, slab), (leaf, regions) in zip(batch, requests):
            destination = self._plan.destinations[number]
            self._left[number] -= 1
            if destination.through_slots and destination.slabs > 1:
                if number not in self._joining:
                    self._joining[number] = _Joining(destination, self._programs.get(id(destination), []))
                sent += self._joining[number].add(slab, regions)
            if self._left[number]:
                continue
            if number in self._joining:
                values = self._joining.pop(number).finish()
            else:
                values = self._shards.pop(number, []) or [view for _, view in regions]
                values = [values[n] for n in destination.held] if destination.target else values
            self._results[number] = _result(destination, values, leaf.path, sent)
        if (slot := self._filling.popleft()) is not None:
            self._slots.give(slot, sent)
        else:
            transfers.current.wait(sent)

    def results(self) -> list[Any]:
        self._slots.wait()
        return self._results

    def close(self) -> None:
        self._compilers.close()


class Buffers:
    """Hands out aligned, uninitialised arrays, which JAX on the CPU adopts without a copy.

    Leaves share mappings, since a process's mappings are limited. A freed leaf releases its own pages.
    """

    def __init__(self, total: int) -> None:
        self._left = total
        self._small: Bytes = np.empty(0, np.uint8)
        self._used = 0
        self._mapping: mmap.mmap | None = None
        self._mapped = 0

    def allocate(self, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[npt.NDArray[Any]]:
        """`count` arrays. They share memory, since one leaf's shards are freed together."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return [np.empty(shape, dtype)] * count
        step = nbytes + -nbytes % (mmap.PAGESIZE if nbytes >= _WORTH_MAPPING else memory.XLA_ALIGNMENT)
        if step * count > _SHARED // 8:
            buffer, start = self._large(step * count), 0
        else:
            if self._used + step * count > len(self._small):
                self._small, self._used = memory.allocate(_SHARED), 0
            buffer, start = self._small, self._used
            self._used += step * count
        self._left -= nbytes * count
        return [np.ndarray(shape, dtype, buffer, start + step * number) for number in range(count)]

    def _large(self, nbytes: int) -> Bytes:
        if not _WORTH_MAPPING <= nbytes < _MAPPING // 8:
            return memory.allocate(nbytes)
        nbytes += -nbytes % mmap.PAGESIZE
        if self._mapping is None or self._mapped + nbytes > len(self._mapping):
            size = min(max(self._left + self._left // 128, nbytes), _MAPPING)
            self._mapping, self._mapped = memory.map_huge_pages(size), 0
            if self._mapping is None:
                return memory.allocate(nbytes)
        buffer = np.frombuffer(self._mapping, np.uint8, nbytes, self._mapped)
        weakref.finalize(
            buffer, self._mapping.madvise, mmap.MADV_DONTNEED, self._mapped, nbytes
        ).atexit = False
        self._mapped += nbytes
        return buffer


class Slots:
    """Buffers that are filled, sent to the devices, and filled again. Up to `sending` are on their way."""

    def __init__(self, ring: Ring, nbytes: int, sending: int, devices: Sequence[Device]) -> None:
        expect(devices)
        self._ring, self._nbytes, self._most = ring, nbytes, sending
        if devices and transfers.current.pins(devices[0]) and transfers.current.stages:
            self._most = min(sending, ring.width // max(nbytes, 1) - 1)  # JAX's own copies must fit the ring
        self._lenders = itertools.cycle(devices)  # slots come from each GPU's pinned pool in turn
        self._free: list[Bytes] = []
        self._sending: collections.deque[tuple[Bytes, Sequence[jax.Array]]] = collections.deque()

    def take(self) -> Bytes:
        return self._free.pop() if self._free else self._ring.slot(self._nbytes, next(self._lenders))

    def give(self, slot: Bytes, arrays: Sequence[jax.Array]) -> None:
        """`slot` is free once `arrays` are ready."""
        self._sending.append((slot, arrays))
        self.wait(max(self._most, 0))

    def wait(self, left: int = 0) -> None:
        while len(self._sending) > left:
            slot, arrays = self._sending.popleft()
            transfers.current.wait(arrays)
            self._free.append(slot)


class _Joining:
    """A leaf's shards, put together on their devices from parts.

    A part waits on its device until the others have one of its shape, so that one program adds them all.
    """

    def __init__(self, place: Destination, programs: Sequence[Future[None]]) -> None:
        self._place, self._shards = place, dict[Device, jax.Array]()
        self._waiting: dict[Shape, dict[Device, list[tuple[jax.Array, Shape]]]] = {
            shape: {device: [] for device in devices} for shape, devices in place.parts.items()
        }
        for program in programs:
            program.result()
        if devices := _joined_on(place):
            zeros = transfers.current.zeros(place.shard_shape, transfers.carrier(place.info.dtype), devices)
            self._shards.update(zip(devices, zeros))

    def add(self, slab: Slab, regions: Regions) -> list[jax.Array]:
        """Returns arrays that are ready once the slab has arrived."""
        place, arrived, sent = self._place, {n: region for (n, _), region in zip(slab.parts, regions)}, []
        for device, n in zip(place.devices, place.held):
            if n in arrived:
                (part, value), box = arrived[n], place.boxes[n]
                value = value if part == box else value.view(transfers.carrier(value.dtype))
                there = hardware.sharding_on(device, None)
                array = transfers.current.to_devices([value], [device], value.shape, there)
                if part == box:
                    self._shards[device] = array
                    sent.append(array)
                else:
                    start = tuple([s.start for s in within(part, box)])
                    self._waiting[value.shape][device].append((array, start))
        for queues in self._waiting.values():
            while all(queues.values()) or max(map(len, queues.values())) > _MOST_WAITING:
                sent.append(self._update(queues))
            sent += [array for queue in queues.values() for array, _ in queue]
        return sent

    def finish(self) -> list[Any]:
        """The shard on each of the destination's devices."""
        for queues in self._waiting.values():
            while any(queues.values()):
                self._update(queues)
        dtype, devices = self._place.info.dtype, _joined_on(self._place)
        if devices and transfers.carrier(dtype) != dtype:
            shards = [self._shards.pop(device) for device in devices]
            self._shards.update(zip(devices, transfers.current.reinterpret(shards, devices, dtype)))
        return [self._shards.pop(device) for device in self._place.devices]

    def _update(self, queues: dict[Device, list[tuple[jax.Array, Shape]]]) -> jax.Array:
        devices = tuple([device for device, queue in queues.items() if queue])
        parts, starts = zip(*[queues[device].pop(0) for device in devices])
        shards, done = transfers.current.update([self._shards[d] for d in devices], devices, parts, starts)
        self._shards.update(zip(devices, shards))
        return done


def _joined_on(place: Destination) -> tuple[Device, ...]:
    return tuple([device for device in place.devices if any(device in some for some in place.parts.values())])


def _result(destination: Destination, values: list[Any], path: str, sent: list[jax.Array]) -> Any:
    """The leaf, from each device's shard there or in host memory. Adds pending copies to `sent`."""
    info, target, devices, link = destination.info, destination.target, destination.devices, transfers.current
    if target is None:
        [value] = values
        if info.big_endian:
            value = value.byteswap(inplace=True).view(info.dtype.newbyteorder(">"))
        return value[()] if info.kind == "scalar" else value
    array: jax.Array
    if not devices:
        array = jax.make_array_from_single_device_arrays(info.shape, target.sharding, [], dtype=info.dtype)
    else:
        if destination.copied:
            array = link.to_devices(values, devices, info.shape, target.sharding, info.weak, target.committed)
        else:
            array = assemble(info.shape, target.sharding, devices, values, info.weak, target.committed)
        if target.layout is not None and not _has_layout(array, target.layout):
            shards = [link.relayout(shard, target.layout) for shard in shard_arrays(array)]
            link.wait(shards)  # so that at most one leaf has two copies on its devices
            array = assemble(info.shape, target.sharding, devices, shards, info.weak, target.committed)
        if destination.copied:
            sent.append(array)
    return _key(array, info.key_impl, path) if info.key_impl else array


def _has_layout(array: Any, wanted: Any) -> bool:
    found = array.format.layout
    return bool(found.major_to_minor == wanted.major_to_minor and wanted.tiling in (None, found.tiling))


def _key(data: jax.Array, impl: str, leaf: str) -> jax.Array:
    try:
        return jax.random.wrap_key_data(data, impl=impl)  # type: ignore[no-any-return]
    except (ValueError, TypeError) as error:
        raise UnsupportedTypeError(
            f"{leaf} is a PRNG key of the kind {impl!r}, which this JAX cannot make ({error}).",
            remedy='Load it with to="numpy" to get its key data.',
            leaf=leaf,
        ) from None


def _copy_like(leaf: Wanted, regions: Regions, ring: Ring) -> None:
    """Fill `regions` from the array in `like`, using only its shards on this process."""
    like = jax.random.key_data(leaf.like) if leaf.info.key_impl else leaf.like
    if not isinstance(like, jax.Array):
        for box, view in regions:
            view[...] = like[within(box, whole(like.shape))]
        return
    shards, reader = shards_of(like.sharding, like.shape), reader_for(like, ring)(like)
    missing = sum(view.size for _, view in regions)
    for shard in shards.replicas:
        for part, view in overlap(regions, shards.boxes[shard]):
            view[...] = reader.fetch(shard, within(part, shards.boxes[shard]) or None)()
            missing -= view.size
    if missing:
        raise MismatchError(
            f"{leaf.path} cannot be resized: this process lacks part of it in `like`.",
            remedy="Give that leaf of `like` the sharding that it is loaded to.",
            leaf=leaf.path,
        )
