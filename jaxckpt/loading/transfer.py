"""Allocates the memory that slabs are read into, and builds the arrays on their devices."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.jax_internals import assemble, shard_arrays
from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.shardings import shards_of
from jaxckpt.devices.shards import reader_for
from jaxckpt.errors import MismatchError, UnsupportedTypeError
from jaxckpt.loading.buffers import Buffers, Slots
from jaxckpt.loading.plan import Destination, Item, LoadPlan, Slab, aligned
from jaxckpt.loading.read import Regions, Request, overlap
from jaxckpt.plan.boxes import box_shape, volume, whole, within
from jaxckpt.runtime import memory
from jaxckpt.storage.base import Bytes
from jaxckpt.tree.match import Wanted


class Transfer:
    """Call `allocate` and later `deliver` for each batch, in order, and then `results`."""

    def __init__(self, plan: LoadPlan, ring: Ring) -> None:
        self._plan, self._ring = plan, ring
        self._left = [destination.slabs for destination in plan.destinations]
        self._shards: dict[int, list[Any]] = {}  # under construction: for each box, or on each device
        self._results: list[Any] = [None] * len(plan.wanted)
        sizes = [0, 0]
        for destination in plan.destinations:
            sizes[destination.through_slots] += destination.nbytes + memory.XLA_ALIGNMENT * len(
                destination.boxes
            )
        self._buffers = Buffers(sizes[False])
        slot_bytes = min(plan.slot_bytes, 2 * memory.power_of_two(sizes[True]))
        self._slots = Slots(ring, slot_bytes, plan.window // plan.slot_bytes, plan.slot_devices)
        self._filling: collections.deque[Bytes | None] = collections.deque()  # each batch's slot
        transfers.current.prepare(plan.shards_in_parts())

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
            if not destination.through_slots:
                values = self._shards[number]
            elif self._left[number] or number in self._shards:
                values = self._shards.setdefault(number, [None] * len(destination.devices))
                sent += _send_parts(destination, slab, regions, values)
            else:
                values = [view for _, view in regions]
            if not self._left[number]:
                self._shards.pop(number, None)
                self._results[number] = _result(destination, values, leaf.path, sent)
        if (slot := self._filling.popleft()) is not None:
            self._slots.give(slot, sent)
        else:
            transfers.current.wait(sent)

    def results(self) -> list[Any]:
        self._slots.wait()
        return self._results


def _send_parts(destination: Destination, slab: Slab, regions: Regions, shards: list[Any]) -> list[jax.Array]:
    """Add a slab to the shards on their devices. Returns arrays that are ready once it has arrived."""
    link, arrived, sent = transfers.current, {n: region for (n, _), region in zip(slab.parts, regions)}, []
    for at, (device, n) in enumerate(zip(destination.devices, destination.held)):
        if n in arrived:
            (part, value), box = arrived[n], destination.boxes[n]
            value = value if part == box else value.view(transfers.carrier(value.dtype))
            done = link.to_devices([value], [device], value.shape, hardware.sharding_on(device, None))
            if part == box:
                shards[at] = done
            else:
                start = tuple(s.start for s in within(part, box))
                shards[at], done = link.update(shards[at], destination.shard_shape, done, start)
            sent.append(done)
    return sent


def _result(destination: Destination, values: list[Any], path: str, sent: list[jax.Array]) -> Any:
    """The leaf, from NumPy arrays for its boxes or shards on its devices. Adds pending copies to `sent`."""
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
        if isinstance(values[0], np.ndarray):
            values = [values[n] for n in destination.held]
        else:
            values[:] = [v if v.dtype == info.dtype else link.reinterpret(v, info.dtype) for v in values]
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
