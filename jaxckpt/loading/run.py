"""One load from one source: match and place its leaves, then plan, read and transfer them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.placement import Placement
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.loading.plan import LoadPlan
from jaxckpt.loading.read import Computations, as_saved, schedule
from jaxckpt.loading.shared.needs import Needs, list_needs
from jaxckpt.loading.shared.session import Sharing
from jaxckpt.loading.transfer import Transfer
from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation, waiting
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.sources.base import Reader, Source
from jaxckpt.tree.fit import native, with_floats
from jaxckpt.tree.origins import Wanted, saved_arrays


class Load:
    """The constructor places every leaf, so a leaf that cannot be placed raises before anything is read."""

    def __init__(
        self,
        source: Source,
        wanted: Sequence[Wanted],
        rules: Any,
        options: Options,
        operation: Operation,
        sharing: Sharing | None = None,
    ) -> None:
        self._source, self._operation, self._window = source, operation, source.store.window
        self._ring, self._count = Ring(options, self._window), len(wanted)
        source.check_stored([(n, leaf.path) for leaf in wanted for n in saved_arrays(leaf.origin)])
        self._transformed = {n: leaf for n, leaf in enumerate(wanted) if leaf.convert is not None}
        self._sharing, self._needs = sharing, Needs([], set())
        with gc_paused():
            placement = Placement(wanted, rules)
            self._plain = [n for n, leaf in enumerate(wanted) if leaf.convert is None]
            leaves = [wanted[n] for n in self._plain]
            targets = [*map(placement.target, leaves)]
            if sharing:
                in_full = [(leaf, None) for leaf in self._transformed.values()]
                self._needs = list_needs(source, [*zip(leaves, targets), *in_full], jax.process_index())
            shared = {need.position for need in self._needs.needs}
            self._plan = LoadPlan(source, leaves, targets, self._window, shared, self._ring.room)
        self.fills_arrays = any(issubclass(kind, jax.Array) for kind in {type(leaf.like) for leaf in wanted})
        self._placement = placement if self._transformed else None
        operation.total = sum([destination.nbytes for destination in self._plan.destinations])
        operation.total += sum(self._saved(leaf).nbytes for leaf in self._transformed.values())

    def run(self) -> list[Any]:
        """One finished leaf for each that is wanted."""
        self._operation.done = 0
        self._operation.emit("read")
        with jax.transfer_guard("allow"):  # the user's guard is meant for accidental transfers
            if self._sharing is None:
                with contextlib.closing(self._source.reader()) as reader:
                    return self._leaves(reader, lambda position: None)
            on_devices = sum([place.nbytes for place in self._plan.destinations if place.through_slots])
            with self._sharing.reader(self._source, self._needs, on_devices, self._ring) as shared:
                return self._leaves(shared, shared.reach)

    def _leaves(self, reader: Reader, reach: Callable[[int], None]) -> list[Any]:
        """`reach` is told the position, in the order of loading, of each leaf that is about to be read."""
        results = dict(zip(self._plain, self._read(self._plan, reader, reach)))
        for number, leaf in self._transformed.items():  # one at a time, as each is whole in host memory
            reach(len(results))
            results[number] = self._transform(leaf, reader)
        return [results[number] for number in range(self._count)]

    def _read(
        self, plan: LoadPlan, reader: Reader, reach: Callable[[int], None], *, counted: bool = True
    ) -> list[Any]:
        with contextlib.closing(Transfer(plan, self._ring)) as transfer:
            for batch in schedule(self._source, reader, plan.batches(), transfer.allocate, plan.read_window):
                reach(batch.items[0][0])
                batch.wait()
                with waiting("the devices"), gc_paused():
                    transfer.deliver(batch.items, batch.requests)
                self._operation.advance(counted * sum([slab.nbytes for _, slab in batch.items]))
            with waiting("the devices"):
                return transfer.results()

    def _transform(self, leaf: Wanted, reader: Reader) -> Any:
        """Read the whole leaf and apply `transform`, then cast, resize and place the result."""
        assert leaf.convert is not None and self._placement is not None
        saved = self._saved(leaf)
        computations = Computations(self._source, reader, self._window)
        value = computations.whole(leaf.origin, leaf.path, self._operation.advance)
        with waiting("a `transform` function"):
            value = leaf.convert(value)
        info = leaf.info
        if leaf.like is None:
            info = with_floats(info._replace(shape=value.shape, dtype=native(value.dtype)), leaf.dtype)
        info = info._replace(weak=info.weak and info.dtype == saved.dtype)
        ready = leaf._replace(origin=value, info=info, resized=info.shape != value.shape)
        plan = LoadPlan(self._source, [ready], [self._placement.target(ready)], self._window)
        return self._read(plan, reader, lambda position: None, counted=False)[0]

    def _saved(self, leaf: Wanted) -> ArrayInfo:
        saved = as_saved(leaf.origin, self._source.arrays)
        return ArrayInfo(saved.shape, saved.dtype)
