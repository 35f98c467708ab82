"""What a load reads and where it goes, as immutable data."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device, shards_of
from jaxckpt.devices.placement import Target
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.loading.read import as_saved, batch_bytes, buffered_bytes
from jaxckpt.plan.boxes import Box, Shape, box_shape, intersect, slabs, tiles, volume, whole
from jaxckpt.runtime import memory
from jaxckpt.runtime.streaming import UNCOPIED_SHARE, batched, round_robin
from jaxckpt.sources.base import Source
from jaxckpt.tree.origins import Assembled, Origin, Wanted, box_of, computes, kept_axes

_PINNED_SLOT = 2**25
_PLAIN_SLOT = 2**28  # larger, so that fewer shards are put together from parts
_LANES = 12


class Slab(NamedTuple):
    """Part of a leaf, over all of this process's shards at once, so that they share their reads."""

    parts: Sequence[tuple[int, Box]]  # which of the destination's boxes, and a part of that
    nbytes: int
    cost: int


class Destination(NamedTuple):
    """The distinct shards that this process needs of an array. Similar leaves share one.

    Host buffers become the array for NumPy and the CPU. An accelerator's bytes go `through_slots`.
    """

    info: ArrayInfo
    target: Target | None
    boxes: Sequence[Box]
    shard_shape: Shape
    devices: Sequence[Device] = ()
    held: Sequence[int] = ()  # for each device, which of `boxes`
    copied: bool = False  # the devices take a copy of what is read
    through_slots: bool = False
    lanes: Sequence[Sequence[Slab]] = ()  # each is read in order, and they are independent
    alone: bool = False  # its lanes are read one after another, not interleaved with other leaves'
    slabs: int = 0
    nbytes: int = 0
    # Where shards are put together on their devices: for each shape of part, the devices that get one.
    parts: Mapping[Shape, tuple[Device, ...]] = {}


Item = tuple[int, Slab]  # with its leaf's position


class LoadPlan:
    """The leaves at the positions in `in_order` are read one at a time, each in the order of its chunks.

    `room` is the memory beyond the windows, with which a TPU's shards can move whole.
    """

    def __init__(
        self,
        source: Source,
        wanted: Sequence[Wanted],
        targets: Sequence[Target | None],
        window: int,
        in_order: Container[int] = (),
        room: int = 0,
    ) -> None:
        self._source, self.window = source, window
        devices = (
            d for t in {id(t): t for t in targets}.values() if t for d in t.sharding.addressable_devices
        )
        links = len({device for device in devices if transfers.current.pins(device)})
        self.slot_bytes = min(memory.power_of_two(window // 4), _PINNED_SLOT if links else _PLAIN_SLOT)
        self._largest_uncut = self.slot_bytes if links else max(self.slot_bytes, room // 4)
        self._known: dict[Any, Destination] = {}
        self._lanes = _LANES
        self.destinations = [
            self._destination(leaf, target, n in in_order)
            for n, (leaf, target) in enumerate(zip(wanted, targets))
        ]
        sent_to = [device for d in self._known.values() if d.through_slots for device in d.devices]
        self.slot_devices = [d for d in dict.fromkeys(sent_to) if transfers.current.pins(d)] or sent_to[:1]
        self.through_slots = bool(sent_to)
        uncut = [d.lanes[0][0].cost for d in self._known.values() if d.through_slots and d.slabs == 1]
        if not links and (largest := max(uncut, default=0)) > self.slot_bytes:
            self.slot_bytes, self.window = largest, max(window, 4 * largest)
        # The slots that may be on their way to the devices, beside those that are being filled.
        slots = self.window // self.slot_bytes
        self.sending = min(max(slots // 4, 2 * (links - 1)), slots)
        empty = (jax.ShapeDtypeStruct, type(None))  # other `like` leaves are dropped, to free their memory
        self.wanted = [w if w.resized or type(w.like) in empty else w._replace(like=None) for w in wanted]

    @property
    def read_window(self) -> int:
        """A quarter of the window is left for the slots that are on their way to the devices."""
        return self.window * 3 // 4 if self.through_slots else self.window

    def batches(self) -> Iterator[tuple[list[Item], int]]:
        """Slabs to read together, with their cost. Those of one batch fit one slot."""
        most = self.slot_bytes if self.through_slots else batch_bytes(self.window)
        for batch, cost in batched(self._items(), lambda item: item[1].cost, most):
            yield batch, max(cost, most * self.through_slots)

    def _items(self) -> Iterator[Item]:
        """Interleaves several lanes, which keeps all devices' links, and several decompressors, busy."""
        active: collections.deque[tuple[int, Iterator[Slab]]] = collections.deque()

        def run(least: int) -> Iterator[Item]:
            while len(active) >= least:
                number, lane = active.popleft()
                if (slab := next(lane, None)) is not None:
                    yield number, slab
                    active.append((number, lane))

        for number, destination in enumerate(self.destinations):
            abreast = min(len(destination.boxes), self._lanes) if destination.parts else 1
            for count, lane in enumerate(destination.lanes, 1):
                if len(lane) == 1 or destination.alone:
                    for slab in lane:
                        yield number, slab
                else:
                    active.append((number, iter(lane)))
                    if count % abreast == 0:  # a leaf's shards start together, and so stay in step
                        yield from run(self._lanes)
        yield from run(1)

    def _destination(self, leaf: Wanted, target: Target | None, in_order: bool) -> Destination:
        origin, arrays = leaf.origin, self._source.arrays
        saved, is_made = as_saved(origin, arrays), type(origin) is not int
        apart = _parts(origin, saved.shape, leaf.info.shape) if is_made and computes(origin) else ()
        buffered = is_made and buffered_bytes(leaf, arrays)
        key = (leaf.info, saved.shape, saved.dtype, target, buffered, apart, in_order)
        # The stored chunks matter only to a leaf that is cut into slabs, and are slow to look up.
        if known := self._known.get(key) or self._known.get((key, chunk := self._chunk(origin))):
            return known
        cast = leaf.info.dtype != saved.dtype
        place = _place(leaf.info._replace(weak=leaf.info.weak and not cast), target)  # as with `astype`
        itemsize = leaf.info.dtype.itemsize
        # Temporary bytes for each element: a copy for the device, and the saved form before a cast.
        passing = itemsize * (place.copied + leaf.resized) + buffered_bytes(leaf, arrays)
        most = self.slot_bytes if place.through_slots else self.window // 4
        uncut = self._largest_uncut if place.through_slots else most

        def slab(parts: Sequence[tuple[int, Box]]) -> Slab:
            sizes = [volume(part) for _, part in parts]
            cost = sum([aligned(size * passing) for size in sizes]) or sum(sizes) * itemsize // UNCOPIED_SHARE
            return Slab(parts, sum(sizes) * itemsize, cost)

        lanes: dict[Any, list[Slab]] = {None: [slab(list(enumerate(place.boxes)))]}
        alone = bool(apart and lanes[None][0].nbytes)
        if cut := alone or (passing and lanes[None][0].cost > uncut):
            lanes.clear()
            hull = tuple((min(a for a, _ in axis), max(b for _, b in axis)) for axis in zip(*place.boxes))
            elements = most // (passing or itemsize)
            # Without stored chunks, cut at the edges of row shards, so that fewer shards arrive in parts.
            in_rows = place.through_slots and place.shard_shape[1:] == leaf.info.shape[1:]
            grid = chunk or (place.shard_shape if in_rows else leaf.info.shape)
            cuts = tiles(hull, grid, elements)
            if (
                place.through_slots
                and not in_order
                and all(c and s % c == 0 for s, c in zip(place.shard_shape, grid))
            ):
                cuts = _alike(place, grid, elements)
            if alone:
                needed = [box for part in apart if (box := intersect(part, hull)) is not None]
                cuts = (((), tile) for box in needed for tile in slabs(box, elements))
            for cell, tile in cuts:
                parts = [
                    (n, p) for n, box in enumerate(place.boxes) if (p := intersect(box, tile)) is not None
                ]
                if parts:
                    lane = None if in_order else parts[0][0] if cell is None else cell
                    lanes.setdefault(lane, []).append(slab(parts))
                if cell and chunk:  # each lane may hold a decompressor's memory
                    self._lanes = min(max(self.window // _PINNED_SLOT, 1), _LANES)
        sizes = [one.nbytes for lane in lanes.values() for one in lane]
        alone = alone or in_order
        place = place._replace(lanes=list(lanes.values()), alone=alone, slabs=len(sizes), nbytes=sum(sizes))
        if place.through_slots and len(sizes) > 1:
            place = _in_parts(place)
        return self._known.setdefault((key, chunk) if cut else key, place)

    def _chunk(self, origin: Origin) -> Shape | None:
        """The shape of its stored chunks. For parts, that of the first, along the new array's axes."""
        if isinstance(origin, int):
            return chunking[0] if (chunking := self._source.chunking(origin)) else None
        if not isinstance(origin, Assembled) or not (chunk := self._chunk(origin.segments[0].origin)):
            return None
        _, take, put = origin.segments[0]
        extents = dict(zip(kept_axes(put), [chunk[axis] for axis in kept_axes(take)]))
        return tuple([extents.get(axis, 1) for axis in range(len(put))])


def _parts(origin: Origin, saved: Shape, shape: Shape) -> tuple[Box, ...]:
    """Boxes that cover a leaf of `shape`: one for each part, and some for what `resize` adds."""
    puts = [box_of(s.put) for s in origin.segments] if isinstance(origin, Assembled) else [whole(saved)]
    added = [(*whole(saved[:n]), (saved[n], shape[n]), *whole(shape[n + 1 :])) for n in range(len(shape))]
    return (*puts, *added)


def _alike(place: Destination, chunk: Shape, elements: int) -> Iterator[tuple[Shape | None, Box]]:
    """As `tiles`, for shards that share no chunk. All are cut alike, so that the same programs serve them."""
    for n, box in enumerate(place.boxes):
        for cell, tile in tiles(whole(place.shard_shape), chunk, elements):
            moved = tuple([(at + start, at + stop) for (at, _), (start, stop) in zip(box, tile)])
            yield cell and (n, *cell), moved


def _in_parts(place: Destination) -> Destination:
    """Lets the shards take turns, so that one program can add a part to each, and lists their parts."""
    lanes: dict[int, list[Sequence[Slab]]] = {}
    shapes: dict[Shape, set[int]] = {}
    for lane in place.lanes:
        lanes.setdefault(lane[0].parts[0][0], []).append(lane)
        for n, part in [part for slab in lane for part in slab.parts]:
            if part != place.boxes[n]:
                shapes.setdefault(box_shape(part), set()).add(n)
    parts = {
        shape: tuple([device for device, n in zip(place.devices, place.held) if n in boxes])
        for shape, boxes in shapes.items()
    }
    return place._replace(lanes=place.lanes if place.alone else round_robin(lanes.values()), parts=parts)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % memory.XLA_ALIGNMENT


def _place(info: ArrayInfo, target: Target | None) -> Destination:
    if target is None:
        return Destination(info, None, [whole(info.shape)], info.shape)
    shards = shards_of(target.sharding, info.shape)
    numbers = {shard: number for number, shard in enumerate(sorted(set(shards.held)))}
    boxes, held = [shards.boxes[shard] for shard in numbers], [numbers[shard] for shard in shards.held]
    copied = bool(boxes) and not hardware.shares_host_memory(shards.devices[0], info.dtype)
    through_slots = copied and not hardware.is_offloaded(target.sharding, shards.devices[0])
    return Destination(info, target, boxes, shards.shape, shards.devices, held, copied, through_slots)
