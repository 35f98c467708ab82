"""Sums a buffer over a set of processes, through their devices' interconnect."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.pinned import Ring, expect
from jaxckpt.runtime.memory import power_of_two

_WORD = np.dtype(np.uint32)  # adding zeros to unsigned integers changes no bit
_MOST_DEVICES = 64


class AllReduce:
    """The sum of `nbytes`, a power of two, over `processes`. Making one compiles it.

    The buffer is split into equal `parts`, one for each of a process's devices, so that all links are used.
    """

    def __init__(self, processes: Sequence[int], nbytes: int, ring: Ring) -> None:
        found: dict[int, list[Device]] = collections.defaultdict(list)
        for device in hardware.default_devices():
            found[device.process_index].append(device)
        self.parts = power_of_two(min(_MOST_DEVICES, *[len(found[process]) for process in processes]))
        self.part_bytes = nbytes // self.parts
        self._devices, self._ring = found[jax.process_index()][: self.parts], ring
        expect(self._devices)
        grid = tuple([tuple(found[process][: self.parts]) for process in processes])
        self._program = transfers.compile_sum(grid, self.part_bytes // _WORD.itemsize)
        zeros = np.zeros(self.part_bytes, np.uint8)
        self._zeros = [self._put(zeros, device) for device in self._devices]
        transfers.current.wait(self._zeros)

    def start(self, parts: Sequence[npt.NDArray[np.uint8] | None]) -> Sequence[jax.Array]:
        """Start the collective. None stands for a part of zeros. The others must not change afterwards."""
        with jax.transfer_guard("allow"):
            shards = [
                zeros if part is None else self._put(part, device)
                for part, zeros, device in zip(parts, self._zeros, self._devices)
            ]
        return transfers.current.sum(self._program, shards)

    def fetch(self, part: jax.Array) -> npt.NDArray[np.uint8]:
        """The bytes of one part of the sum. Any thread may call this."""
        return self._ring.to_host(part, brief=True).view(np.uint8)

    def _put(self, part: npt.NDArray[np.uint8], device: Device) -> jax.Array:
        words = part.view(_WORD)
        return transfers.current.to_devices(
            [words], [device], words.shape, hardware.sharding_on(device, None)
        )
