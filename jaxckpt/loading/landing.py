"""Where one leaf's bytes are gathered on their way to becoming its array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy.typing as npt

from jaxckpt.devices import hardware
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.parts import finished, put_part
from jaxckpt.devices.placement import Target
from jaxckpt.devices.shardings import shards_of
from jaxckpt.devices.to_device import to_array, to_key
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.loading.buffers import Buffers
from jaxckpt.plan.boxes import Box, Shape, box_shape, volume, whole, within

Regions = list[tuple[Box, npt.NDArray[Any]]]
Parts = Sequence[tuple[int, Box]]  # which of a site's boxes, and a part of that


class Site(NamedTuple):
    """The distinct shards that this process needs of an array. Leaves that land alike share one.

    For NumPy, and for JAX on the CPU, their host buffers become the array. For an accelerator they are
    `staged`: copied to the devices and dropped, and `in_parts` if they are too large to hold at once.
    """

    info: ArrayInfo
    target: Target | None
    boxes: Sequence[Box]
    shard_shape: Shape
    nbytes: int
    devices: Sequence[Device] = ()
    held: Sequence[int] = ()  # for each device, which of `boxes`
    staged: bool = False
    in_parts: bool = False


def site_for(info: ArrayInfo, target: Target | None, most: int) -> Site:
    if target is None:
        return Site(info, None, [whole(info.shape)], info.shape, info.nbytes)
    shards = shards_of(target.sharding, info.shape)
    numbers = {shard: number for number, shard in enumerate(sorted(set(shards.held)))}
    boxes = [shards.boxes[shard] for shard in numbers]
    nbytes = sum(map(volume, boxes)) * info.dtype.itemsize
    staged = bool(boxes) and not hardware.shares_host_memory(shards.devices[0], info.dtype)
    in_parts = staged and nbytes > most and not hardware.is_offloaded(target.sharding, shards.devices[0])
    held = [numbers[shard] for shard in shards.held]
    return Site(info, target, boxes, shards.shape, nbytes, shards.devices, held, staged, in_parts)


class Landing:
    __slots__ = ("_buffers", "_on_device", "site")

    def __init__(self, site: Site) -> None:
        self.site = site
        self._buffers: Sequence[npt.NDArray[Any]] = ()
        self._on_device: list[Any] = [None] * len(site.devices) if site.in_parts else []

    def regions(self, parts: Parts, memory: Buffers) -> Regions:
        """The memory for these parts."""
        site = self.site
        if site.in_parts:
            return [(part, memory.allocate(1, box_shape(part), site.info.dtype)[0]) for _, part in parts]
        buffers = self._buffers = self._buffers or memory.allocate(
            len(site.boxes), site.shard_shape, site.info.dtype
        )
        return [
            (part, buffers[n] if part == site.boxes[n] else buffers[n][within(part, site.boxes[n])])
            for n, part in parts
        ]

    def filled(self, parts: Parts, regions: Regions) -> None:
        site = self.site
        if not site.in_parts:
            return
        jax.block_until_ready(self._on_device)  # type: ignore[no-untyped-call]  # so that parts cannot pile up
        arrived = {n: region for (n, _), region in zip(parts, regions)}
        for at, (device, n) in enumerate(zip(site.devices, site.held)):
            if n in arrived:
                part, value = arrived[n]
                start = tuple(s.start for s in within(part, site.boxes[n]))
                self._on_device[at] = put_part(self._on_device[at], site.shard_shape, value, start, device)

    def result(self, path: str, copying: list[jax.Array]) -> Any:
        """The leaf. If its host buffers are in use until it is ready, its array is added to `copying`."""
        site, info, buffers = self.site, self.site.info, self._buffers
        self._buffers = ()
        if site.target is None:
            [value] = buffers
            if info.big_endian:
                value = value.byteswap(inplace=True).view(info.dtype.newbyteorder(">"))
            return value[()] if info.kind == "scalar" else value
        if site.in_parts:
            values: list[Any] = [finished(self._on_device.pop(0), info.dtype) for _ in site.devices]
        else:
            values = [buffers[n] for n in site.held]
        array = to_array(values, site.devices, info, site.target)
        if site.staged:
            copying.append(array)
        return to_key(array, info.key_impl, path) if info.key_impl else array
