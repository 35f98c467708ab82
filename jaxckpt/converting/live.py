"""A tree in memory or on devices as a `Source`, so that `export` is a conversion like any other."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.devices.hardware import shards_of
from jaxckpt.devices.jax_internals import shard_arrays
from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.shards import SMALL, NumPyShards, reader_for
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo, MeshSpec
from jaxckpt.loading.read import Values, batch_bytes
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Box, intersect, slabs, whole, within
from jaxckpt.runtime.streaming import Budget
from jaxckpt.runtime.workers import Workers
from jaxckpt.saving.describe import array_info, require_alive
from jaxckpt.saving.staging import ShardSource, transfer_threads
from jaxckpt.sources.base import All, Fill, Source
from jaxckpt.storage.base import Store
from jaxckpt.tree.describe import describe
from jaxckpt.tree.origins import view_of

_Copy = tuple[int, tuple[slice, ...] | None, Values]  # a shard, a part of it, and where that goes


def live_source(tree: Any, metadata: Any, store: Store, options: Options) -> Source:
    """`store` is the destination's, whose window the reading follows."""
    live = _Tree(tree, metadata, store.window, options)
    return Source(
        format="memory",
        store=store,
        url="The tree",
        root=live.root,
        records=live.arrays,
        start_reader=lambda: _Reader(live, transfer_threads(options)),
        in_memory=live.in_memory,
        check_stored=live.check_stored,
    )


class _Tree:
    def __init__(self, tree: Any, metadata: Any, window: int, options: Options) -> None:
        self.window, self._ring = window, Ring(options, window)
        self.root, self._values, keys, _, _ = describe(tree, 0, metadata)
        groups: dict[Any, MeshSpec] = {}
        self.arrays: list[ArrayInfo] = []
        for value, texts in zip(self._values, keys):
            if isinstance(value, jax.Array):
                require_alive(value, texts)
            self.arrays.append(array_info(value, texts, groups))

    def check_stored(self, arrays: Sequence[tuple[int, str]]) -> None:
        for array, path in arrays:
            if isinstance(value := self._values[array], jax.Array):
                shards = shards_of(value.sharding, value.shape)
                if len(shards.replicas) < len(shards.boxes):
                    raise UnsupportedTypeError(
                        f"Cannot export {path or 'the array'}: it has shards that only other processes hold.",
                        remedy="Save the tree from every process, then convert that checkpoint on one.",
                        leaf=path,
                    )

    def in_memory(self, array: int) -> Sequence[Values]:
        shards, boxes = self.shards(array)
        rows = whole(self.arrays[array].shape)[1:]
        if shards.copies or any(box[1:] != rows for box in boxes):
            return ()
        views = [shards.fetch(shard, None)() for shard in range(len(boxes))]
        return views if all(view.flags.c_contiguous for view in views) else ()

    def shards(self, array: int) -> tuple[ShardSource, Sequence[Box]]:
        """What reads an array, and the box of each of its shards."""
        value = self._values[array]
        if not isinstance(value, jax.Array):
            return NumPyShards(np.asarray(value)), [whole(value.shape)]
        data = jax.random.key_data(value) if self.arrays[array].key_impl else value
        shard_arrays(data)  # JAX makes this list at first use, when another thread could see it half made
        return reader_for(data, self._ring)(data), shards_of(data.sharding, data.shape).boxes


class _Reader:
    """Copies on several threads, so that devices' links, and the writing, all work at once."""

    def __init__(self, source: _Tree, threads: int) -> None:
        self._workers, self._passing, self._window = Workers(threads), Budget(), source.window // 2
        # A device with no room for a slice sends a whole shard, which its reader keeps for the next slices.
        self._shards = functools.lru_cache(maxsize=1)(source.shards)

    def fill(self, fills: Sequence[Fill]) -> All:
        started = []
        for array, _, regions in fills:
            shards, boxes = self._shards(array)
            for box, view in regions:
                for slab in slabs(box, max(batch_bytes(self._window) // view.itemsize, 1)):
                    copies = [
                        (
                            shard,
                            None if part == held else within(part, held),
                            view_of(view, within(part, box)),
                        )
                        for shard, held in enumerate(boxes)
                        if (part := intersect(slab, held)) is not None
                    ]
                    if shards.copies:
                        started += [self._workers.submit(self._transfer, shards, copy) for copy in copies]
                    elif view.nbytes > SMALL:
                        started.append(self._workers.submit(_copy, shards, copies))
                    else:
                        _copy(shards, copies)
        return All(started)

    def close(self) -> None:
        self._workers.close()

    def _transfer(self, shards: ShardSource, copy: _Copy) -> None:
        """Count the temporary host copy of a device's data against the window."""
        self._passing.take(nbytes := copy[2].nbytes, self._window)
        try:
            with jax.transfer_guard("allow"):
                _copy(shards, [copy])
        finally:
            self._passing.give(nbytes)


def _copy(shards: ShardSource, copies: Sequence[_Copy]) -> None:
    for shard, slices, view in copies:
        value = shards.fetch(shard, slices)()
        if value.dtype == view.dtype:  # as bytes, since NumPy holds the GIL while it copies ml_dtypes' types
            view, value = view.view(f"V{view.itemsize}"), value.view(f"V{view.itemsize}")
        np.copyto(view, value)
