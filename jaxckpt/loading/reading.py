"""Streams the wanted arrays from a source to their places."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.devices import to_host
from jaxckpt.devices.fitting import fit_partition, names_in
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import shards_of
from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo, Spec
from jaxckpt.loading.landing import Landing, Regions
from jaxckpt.plan.boxes import Box, Shape, cell_box, cells, intersect, slabs, volume, whole, within
from jaxckpt.sources.base import Fill, Reader
from jaxckpt.sources.stacks import request
from jaxckpt.streaming import UNCOPIED_SHARE, Allowance, stream
from jaxckpt.text import printable
from jaxckpt.tree.wanted import Wanted


class _Pass(NamedTuple):
    """One slab of one leaf, over all of this process's shards at once, so that they share their reads."""

    leaf: int
    wanted: Wanted
    landing: Landing
    parts: list[tuple[Box, Box]]  # a shard, and its part in this slab
    nbytes: int
    cost: int
    last: bool


class Reading:
    def __init__(
        self, saved: Sequence[ArrayInfo], wanted: Sequence[Wanted], placement: Placement, window: int
    ) -> None:
        """Find each leaf's place, so that one that cannot land raises before any is read."""
        self._saved, self._wanted, self._placement, self._window = saved, wanted, placement, window
        self._landings = {n: self._landing(leaf) for n, leaf in enumerate(wanted) if leaf.convert is None}
        self._values: list[Any] = [None] * len(wanted)
        self._copying: list[jax.Array] = []
        self.total = sum([landing.nbytes for landing in self._landings.values()])
        self.total += sum(self._as_saved(leaf).nbytes for leaf in wanted if leaf.convert)
        self.done = 0

    def run(self, reader: Reader) -> list[Any]:
        """One finished leaf for each that is wanted."""

        def read(passes: Iterator[_Pass]) -> None:
            start = functools.partial(self._start, reader)
            with jax.transfer_guard("allow"):  # the guard is for transfers made by accident
                stream(passes, lambda p: p.cost, start, self._window, Allowance())

        read(p for n, landing in self._landings.items() for p in self._passes(n, self._wanted[n], landing))
        for number, leaf in enumerate(self._wanted):
            if leaf.convert is not None:  # one at a time, as each is whole in host memory
                plain = leaf._replace(info=self._as_saved(leaf), resized=False)
                read(self._passes(number, plain, Landing(leaf.path, plain.info, None, 0)))
                value = leaf.convert(self._values[number])
                dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
                weak = leaf.info.weak and dtype == plain.info.dtype
                info = leaf.info._replace(shape=value.shape, dtype=dtype, weak=weak)
                ready = leaf._replace(sources=(value,), stacked=False, resized=False, info=info)
                landing = self._landing(ready)
                self.done -= landing.nbytes
                read(self._passes(number, ready, landing))
                del value, ready
        self._await_copies()
        return self._values

    def _await_copies(self) -> None:
        while self._copying:
            self._copying.pop().block_until_ready()

    def _landing(self, leaf: Wanted) -> Landing:
        info = leaf.info
        if info.weak and info.dtype != self._as_saved(leaf).dtype:  # as with `astype`, a cast is not weak
            info = info._replace(weak=False)
        return Landing(leaf.path, info, self._placement.target(leaf), self._window // 2)

    def _as_saved(self, leaf: Wanted) -> ArrayInfo:
        first = leaf.sources[0]
        one = self._saved[first] if isinstance(first, int) else first
        return ArrayInfo((len(leaf.sources), *one.shape) if leaf.stacked else one.shape, one.dtype)

    def _passes(self, number: int, leaf: Wanted, landing: Landing) -> Iterator[_Pass]:
        itemsize, stored = leaf.info.dtype.itemsize, self._as_saved(leaf).dtype
        # Passing bytes for each element: staging for a device, and the saved form before a cast.
        passing = itemsize * (landing.staged + leaf.resized) + stored.itemsize * (stored != leaf.info.dtype)
        slabbed: list[list[tuple[Box, Box]]] = [[(box, box) for box in landing.boxes]]
        if landing.in_parts or landing.nbytes // itemsize * passing > self._window // 2:
            hull = tuple((min(a for a, _ in axis), max(b for _, b in axis)) for axis in zip(*landing.boxes))
            slabbed = [
                [(box, part) for box in landing.boxes if (part := intersect(box, slab)) is not None]
                for column in _columns(hull, self._as_saved(leaf).shape, leaf.info.spec)
                for slab in slabs(column, self._window // 4 // passing)
            ]
        for count, parts in enumerate(slabbed, 1):
            elements = sum([volume(part) for _, part in parts])
            cost = elements * passing or elements * itemsize // UNCOPIED_SHARE
            yield _Pass(number, leaf, landing, parts, elements * itemsize, cost, count == len(slabbed))

    def _start(self, reader: Reader, batch: list[_Pass]) -> Callable[[], None]:
        fills: list[Fill] = []
        started = []
        for one in batch:
            leaf = one.wanted
            regions = wanted = one.landing.regions(one.parts)
            if leaf.resized:
                _copy_like(leaf, regions)
                wanted = _overlap(regions, whole(self._as_saved(leaf).shape))
            started.append(
                (one, regions, request(self._saved, leaf.sources, leaf.stacked, leaf.path, wanted, fills))
            )
        pending = reader.fill(fills)

        def finish() -> None:
            pending.result()
            # The last batch's copies to devices ran while this one was read.
            self._await_copies()
            for one, regions, cast in started:
                cast()
                one.landing.filled(one.parts, regions)
                if one.last:
                    self._values[one.leaf] = one.landing.result()
                    self._copying += one.landing.copying
                self.done += one.nbytes

        return finish


def _columns(hull: Box, shape: Shape, spec: Spec | None) -> list[Box]:
    """`hull` cut where the saved shards meet on its later axes, so that a slab takes rows from few chunks."""
    tile = [stop for _, stop in hull]
    if spec is not None:
        sizes = dict(zip(spec.mesh.names, spec.mesh.sizes))
        for axis, axes in enumerate(fit_partition(spec.partition, shape, sizes)):
            if axis and axes and shape[axis]:
                tile[axis] = shape[axis] // math.prod(sizes[name] for name in names_in(axes))
    columns = [intersect(hull, cell_box(cell, tuple(tile))) for cell in cells(hull, tuple(tile))]
    return [column for column in columns if column is not None]


def _overlap(regions: Regions, bounds: Box) -> Regions:
    parts = [(intersect(box, bounds), box, view) for box, view in regions]
    return [
        (part, view if part == box else view[within(part, box)])
        for part, box, view in parts
        if part is not None
    ]


def _copy_like(leaf: Wanted, regions: Regions) -> None:
    """Fill `regions` from the array in `like`, using only its shards on this process."""
    like = jax.random.key_data(leaf.like) if leaf.info.key_impl else leaf.like
    if not isinstance(like, jax.Array):
        for box, view in regions:
            view[...] = like[within(box, whole(like.shape))]
        return
    shards = shards_of(like.sharding, like.shape)
    positions = shards.positions
    supply = to_host.route(like.sharding, like.dtype)(like, positions)
    missing = sum(view.size for _, view in regions)
    for shard in positions:
        for part, view in _overlap(regions, shards.boxes[shard]):
            view[...] = supply.fetch(shard, within(part, shards.boxes[shard]) or None)()
            missing -= view.size
    if missing:
        raise MismatchError(
            f"{printable(leaf.path)} cannot be resized: this process lacks part of it in `like`.\n"
            "Give that leaf of `like` the sharding that it is loaded to."
        )
