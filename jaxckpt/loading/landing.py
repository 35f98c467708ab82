"""Where one leaf's bytes are gathered on their way to becoming its array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy.typing as npt

from jaxckpt.devices import hardware
from jaxckpt.devices.parts import finished, put_part
from jaxckpt.devices.placement import Target
from jaxckpt.devices.shardings import shards_of
from jaxckpt.devices.to_device import to_array, to_key
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.loading.buffers import allocate
from jaxckpt.plan.boxes import Box, box_shape, volume, whole, within

Regions = list[tuple[Box, npt.NDArray[Any]]]


class Landing:
    """Host buffers, one for each distinct shard that this process needs.

    For NumPy, and for JAX on the CPU, they become the array. For an accelerator they are `staged`: copied to
    the devices and dropped. A staged leaf larger than `most` bytes goes over in parts.
    """

    def __init__(self, path: str, info: ArrayInfo, target: Target | None, most: int) -> None:
        self._path, self._info, self._target = path, info, target
        self.boxes: Sequence[Box] = (whole(info.shape),)
        self.staged = self.in_parts = False
        self._devices: Sequence[tuple[Any, Box]] = ()
        if target is not None:
            shards = shards_of(target.sharding, info.shape)
            self._devices = [(device, shards.boxes[n]) for device, n in zip(shards.devices, shards.held)]
            self.boxes = [shards.boxes[n] for n in sorted(set(shards.held))]
            if shards.devices and not hardware.shares_host_memory(shards.devices[0], info.dtype):
                self.staged = True
                self.in_parts = self.nbytes > most and not hardware.is_offloaded(
                    target.sharding, shards.devices[0]
                )
        self._buffers: dict[Box, npt.NDArray[Any]] = {}
        self._on_device: dict[Any, jax.Array] = {}
        self.copying: list[jax.Array] = []  # arrays whose host buffers are in use until they are ready

    @property
    def nbytes(self) -> int:
        return len(self.boxes) * volume(self.boxes[0]) * self._info.dtype.itemsize if self.boxes else 0

    def regions(self, parts: Sequence[tuple[Box, Box]]) -> Regions:
        """The memory for these (shard, part of it)."""
        if self.in_parts:
            return [(part, allocate(1, box_shape(part), self._info.dtype)[0]) for _, part in parts]
        if self.boxes and not self._buffers:
            buffers = allocate(len(self.boxes), box_shape(self.boxes[0]), self._info.dtype)
            self._buffers = dict(zip(self.boxes, buffers))
        return [
            (p, self._buffers[box] if p == box else self._buffers[box][within(p, box)]) for box, p in parts
        ]

    def filled(self, parts: Sequence[tuple[Box, Box]], regions: Regions) -> None:
        if not self.in_parts:
            return
        for shard in self._on_device.values():
            shard.block_until_ready()  # so that parts cannot pile up
        arrived = {box: region for (box, _), region in zip(parts, regions)}
        for device, box in self._devices:
            if box in arrived:
                part, value = arrived[box]
                start = tuple(s.start for s in within(part, box))
                self._on_device[device] = put_part(
                    self._on_device.get(device), box_shape(box), value, start, device
                )

    def result(self) -> Any:
        info, buffers = self._info, self._buffers
        self._buffers = {}
        if self._target is None:
            [value] = buffers.values()
            if info.big_endian:
                value = value.byteswap(inplace=True).view(info.dtype.newbyteorder(">"))
            return value[()] if info.kind == "scalar" else value
        values = [
            finished(self._on_device.pop(device), info.dtype) if self.in_parts else buffers[box]
            for device, box in self._devices
        ]
        array = to_array(values, info, self._target)
        if self.staged:
            self.copying.append(array)
        return to_key(array, info.key_impl, self._path) if info.key_impl else array
