"""Owns what a save holds in memory: its arrays, their snapshots, and their part of the memory limit."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from jaxckpt.loading.read import Values
from jaxckpt.options import Options
from jaxckpt.plan.writes import Chunk, File, Grid, Share, everything
from jaxckpt.runtime.streaming import round_robin
from jaxckpt.runtime.workers import usable_cores
from jaxckpt.saving import pending
from jaxckpt.saving.plan import SavePlan
from jaxckpt.storage.side_files import SideFile, in_memory

if TYPE_CHECKING:  # a conversion does without JAX
    from jaxckpt.devices.pinned import Ring
    from jaxckpt.devices.snapshots import Snapshot

_LARGEST_FILE_SNAPSHOT = 2**26


class ShardSource(Protocol):
    """The origin of one array's bytes."""

    @property
    def copies(self) -> bool:
        """Whether getting a chunk takes time and host memory."""

    @property
    def stable(self) -> bool:
        """Whether nobody else can change what it gives."""

    def fetch(self, shard: int, slices: tuple[slice, ...] | None) -> Callable[[], Values]:
        """Ask for part of a shard, or all of it, in the order of writing. Any thread may call the result."""


class Staging:
    """Gives the writer its chunks, and lets go of each array when the last of them is written.

    With `keep`, it lets go of nothing until `close`, so that `order` can be called again for a second write.
    """

    def __init__(
        self, grids: Sequence[Grid], sources: Sequence[ShardSource], ring: Ring | None = None
    ) -> None:
        self.grids, self._ring = grids, ring
        self.keep = False
        self._sources: list[Any] = list(sources)
        self._left = [0] * len(grids)  # chunks to write
        self._held: dict[int, int] = {}  # the arrays that have a snapshot, with its bytes
        self._compared: set[int] = set()
        self._on_devices: set[int] = set()
        self._snapshot: Snapshot | None = None  # of those
        self.side_files: dict[str, SideFile] = {}  # those of the plan's that are in memory

    def snapshot(self, plan: SavePlan, *, background: bool) -> bool:
        """Snapshot each array that fits the limit, over all pending saves. True if they all did.

        A save that blocks needs none, but takes one of its devices' small shards, which then move together.
        """
        from jaxckpt.devices.shards import SMALL, DeviceShards

        sources, ring = self._sources, self._ring
        assert ring is not None
        needed = [everything(a.grid) if a.compared else share for a, share in zip(plan.arrays, plan.shares)]
        self._compared = {i for i, array in enumerate(plan.arrays) if array.compared}
        self._on_devices = {i for i, source in enumerate(sources) if isinstance(source, DeviceShards)}
        for index in self._on_devices:
            sources[index].turn = index * (self.grids[index].shard_bytes > SMALL)
        chosen = [i for i in sorted(self._on_devices) if background or self.grids[i].shard_bytes <= SMALL]
        room = ring.room
        if self._on_devices:
            room -= ring.overhead(sum([needed[index].nbytes for index in chosen]))
        for index in range(len(sources)) if background else chosen:
            share, on_device = needed[index], index in self._on_devices
            # A view of a CPU shard counts in full, as it becomes extra memory when its array is donated.
            nbytes = share.nbytes if on_device else len(share.shards) * share.grid.shard_bytes
            if not nbytes or pending.shared.snapshots.try_take(nbytes, room, self):
                self._held[index] = nbytes
                if not on_device:
                    sources[index].snapshot(share.shards)
        if chosen:
            self._snapshot_devices(plan, {i: needed[i] for i in chosen}, ring, background)
        for name, file in plan.side_files.items() if background else ():
            if file.where is None:
                self.side_files[name] = file
            elif file.size <= _LARGEST_FILE_SNAPSHOT and pending.shared.snapshots.try_take(
                file.size, room, self
            ):
                self.side_files[name] = in_memory(b"".join(file.parts()))
        return len(self._held) == len(sources) and len(self.side_files) == len(plan.side_files)

    def order(self, files: Mapping[str, File]) -> tuple[dict[str, File], dict[str, File]]:
        """The files that the caller has to wait for, and the rest. In each, the devices take turns."""
        queues: tuple[dict[Any, list[str]], ...] = {}, {}
        self._left = [0] * len(self.grids)
        for key, file in files.items():
            for index, _ in file.chunks:
                self._left[index] += 1
            held = all(index in self._held for index, _ in file.chunks)
            queues[held].setdefault(self._device(*file.chunks[0]), []).append(key)
        for index, left in enumerate(self._left):
            if not left and not self.keep:
                self._release(index)
        urgent, later = ({key: files[key] for key in round_robin(some.values())} for some in queues)
        return urgent, later

    def copies(self, index: int, chunk: Chunk) -> bool:
        """Whether getting the chunk takes time and host memory."""
        if source := self._sources[index]:
            return source.copies  # type: ignore[no-any-return]
        return self._device(index, chunk) is not None

    def stable(self, index: int) -> bool:
        return self._sources[index] is None or self._sources[index].stable

    def fetch(self, index: int, chunk: Chunk) -> Callable[[], Values]:
        if source := self._sources[index]:
            return source.fetch(chunk.shard, chunk.slices)  # type: ignore[no-any-return]
        assert self._snapshot is not None
        return functools.partial(self._snapshot.read, (index, chunk.number))

    def written(self, file: File) -> None:
        for index, chunk in () if self.keep else file.chunks:
            if self._snapshot:
                self._snapshot.drop((index, chunk.number))
            self._left[index] -= 1
            if not self._left[index]:
                self._release(index)

    def close(self) -> None:
        self._sources.clear()
        self.side_files.clear()
        if self._snapshot:
            self._snapshot.close()
        pending.shared.snapshots.give(holder=self)

    def _snapshot_devices(
        self, plan: SavePlan, needed: dict[int, Share], ring: Ring, background: bool
    ) -> None:
        from jaxckpt.devices.snapshots import Group, Shard, Snapshot

        mode = plan.options.snapshot if background else "host"
        alike: dict[Any, dict[Any, list[Shard]]] = {}
        for index, share in needed.items():
            source, host_room, grid = self._sources[index], index in self._held, share.grid
            # A snapshot stays on its device for the whole write only with `snapshot="device"`.
            if host_room or (mode == "device" and index not in self._compared):
                kind = host_room, grid.shard_shape, grid.chunk_shape, plan.arrays[index].info.dtype
                on = alike.get(kind) or alike.setdefault(kind, collections.defaultdict(list))
                for number, chunks in share.by_shard.items():
                    data, device = source.locate(number)
                    nbytes = min(len(chunks) * grid.chunk_bytes, grid.shard_bytes)
                    on[device].append(Shard(source, index, data, chunks, nbytes))
        groups = [
            Group(device, kind[0], shards) for kind, on in alike.items() for device, shards in on.items()
        ]
        snapshot = self._snapshot = Snapshot(ring, transfer_threads(plan.options))
        on_device, on_host = snapshot.divide(groups, mode)
        if background:
            wanted = sum([shard.nbytes for group in on_host if group.host_room for shard in group.shards])
            ring.grow(wanted, pending.shared.snapshots.used - wanted)
        snapshot.take(on_device, on_host)
        snapshot.start_draining()
        for index, share in needed.items():
            if index in self._held or all((index, number) in snapshot for number in share.numbers):
                self._held.setdefault(index, 0)
                self._sources[index] = None

    def _device(self, index: int, chunk: Chunk) -> Any:
        """The device that a chunk has yet to leave, if any."""
        if index not in self._on_devices:
            return None
        if source := self._sources[index]:
            return source.locate(chunk.shard)[1]
        assert self._snapshot is not None
        return self._snapshot.on_device((index, chunk.number))

    def _release(self, index: int) -> None:
        self._sources[index] = None
        if self._snapshot and index in self._compared:  # its snapshot has the others' chunks too
            for number in range(self.grids[index].count):
                self._snapshot.drop((index, number))
        if nbytes := self._held.pop(index, 0):
            pending.shared.snapshots.give(nbytes, self)


def transfer_threads(options: Options) -> int:
    """Threads that wait for transfers and copy them. 16 keep a link busy without holding up training."""
    return options.threads or min(max(usable_cores(), 16), 32)
