"""Owns what a save holds in memory: its arrays, their snapshots, and their part of the memory limit."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from jaxckpt.loading.read import Values
from jaxckpt.options import Options
from jaxckpt.plan.writes import Chunk, File, Grid, Share, everything
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.streaming import round_robin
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
        self._held: dict[int, int] = {}  # the arrays that have a snapshot, with its bytes in ordinary memory
        self._on_devices: set[int] = set()
        self._snapshot: Snapshot | None = None  # of those
        self.side_files: dict[str, SideFile] = {}  # those of the plan's that are in memory

    def snapshot(self, plan: SavePlan, *, background: bool) -> bool:
        """Snapshot each array that fits the limit, over all pending saves. True if they all did.

        A save that blocks needs none, but takes one of the shards that move better together or whole.
        """
        from jaxckpt.devices.shards import DeviceShards

        sources, ring, budget = self._sources, self._ring, pending.shared.snapshots
        assert ring is not None
        needed = [everything(a.grid) if a.compared else share for a, share in zip(plan.arrays, plan.shares)]
        self._on_devices = {i for i, source in enumerate(sources) if isinstance(source, DeviceShards)}
        on_host = [i for i in range(len(sources)) if i not in self._on_devices] if background else []
        # A CPU shard that is borrowed counts in full, as it becomes extra memory when its array is donated.
        sizes = [needed[index].shard_bytes for index in on_host]
        if self._on_devices and background:
            ring.grow(sum([needed[index].nbytes for index in self._on_devices]), budget.used + sum(sizes))
        room = ring.room - ring.nbytes * bool(self._on_devices)

        def reserve(index: int, nbytes: int) -> bool:
            if fits := not nbytes or budget.try_take(nbytes, room, self):
                self._held[index] = nbytes
            return fits

        if budget.try_take(sum(sizes), room, self):  # as nearly always, and quicker than one at a time
            self._held.update(zip(on_host, sizes))
        for index, nbytes in zip(on_host, sizes):
            if index in self._held or reserve(index, nbytes):
                sources[index].snapshot(needed[index].shards)
        if self._on_devices:
            self._snapshot_devices(plan, needed, reserve, background)
        for name, file in plan.side_files.items() if background else ():
            if file.where is None:
                self.side_files[name] = file
            elif file.size <= _LARGEST_FILE_SNAPSHOT and budget.try_take(file.size, room, self):
                self.side_files[name] = in_memory(b"".join(file.parts()))
        return len(self._held) == len(sources) and len(self.side_files) == len(plan.side_files)

    def order(self, files: Mapping[str, File]) -> tuple[dict[str, File], dict[str, File]]:
        """The files that the caller has to wait for, and the rest. In each, the devices take turns."""
        queues: tuple[dict[Any, list[str]], ...] = {}, {}
        self._left = [0] * len(self.grids)
        for key, file in files.items():
            for index, count in (counts := file.counts).items():
                self._left[index] += count
            held = counts.keys() <= self._held.keys()
            queues[held].setdefault(self._device(*file.chunks[0]), []).append(key)
        self._release([index for index, left in enumerate(self._left) if not left and not self.keep])
        urgent, later = ({key: files[key] for key in round_robin(some.values())} for some in queues)
        return urgent, later

    def copies(self, index: int) -> bool:
        """Whether getting its chunks takes time and host memory."""
        return self._sources[index].copies  # type: ignore[no-any-return]

    def stable(self, index: int) -> bool:
        return self._sources[index].stable  # type: ignore[no-any-return]

    def fetch(self, index: int, chunk: Chunk) -> Callable[[], Values]:
        return self._sources[index].fetch(chunk.shard, chunk.slices)  # type: ignore[no-any-return]

    def written(self, file: File) -> None:
        counts = {} if self.keep else file.counts
        for index, count in counts.items():
            self._left[index] -= count
        self._release([index for index in counts if not self._left[index]])

    def close(self) -> None:
        self._sources.clear()
        self.side_files.clear()
        if self._snapshot:
            self._snapshot.close()
        pending.shared.snapshots.give(holder=self)

    def _snapshot_devices(
        self, plan: SavePlan, needed: Sequence[Share], reserve: Callable[[int, int], bool], background: bool
    ) -> None:
        from jaxckpt.devices import transfers
        from jaxckpt.devices.shards import SMALL
        from jaxckpt.devices.snapshots import Need, Snapshot

        assert self._ring is not None
        needs, loads = [], collections.defaultdict[Any, int](int)
        for index in sorted(self._on_devices):
            source, share, grid = self._sources[index], needed[index], self.grids[index]
            source.spread(share.shards, share.nbytes // max(len(share.shards), 1), loads)
            if background or grid.shard_bytes <= SMALL or not transfers.current.pins(source.devices[0]):
                dtype = plan.arrays[index].info.dtype
                needs.append(Need(index, source, share.by_shard, dtype, grid.shard_bytes, grid.chunk_bytes))
        self._snapshot = Snapshot(needs, self._ring, transfer_threads(plan.options))
        self._snapshot.take(reserve, on_devices=background and plan.options.snapshot == "device")

    def _device(self, index: int, chunk: Chunk) -> Any:
        """The device that a chunk has yet to leave, if any."""
        source = self._sources[index]
        return source.device(chunk.shard) if index in self._on_devices and source.data else None

    def _release(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._sources[index] = None
        if nbytes := sum([self._held.pop(index, 0) for index in indices]):
            pending.shared.snapshots.give(nbytes, self)


def transfer_threads(options: Options) -> int:
    """Threads that wait for transfers and copy them. 16 keep a link busy without holding up training."""
    return options.threads or min(max(usable_cores(), 16), 32)
