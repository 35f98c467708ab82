"""Lists the boxes of saved arrays that a load will read, before it reads any."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.devices.hardware import shards_of
from jaxckpt.devices.placement import Target
from jaxckpt.loading.read import as_saved, box_in_origin
from jaxckpt.loading.shared.routes import Need, Stored, cell_slices
from jaxckpt.plan.boxes import Box, Shape, intersect, volume, whole
from jaxckpt.sources.base import ANY_PROCESS, Source
from jaxckpt.tree.origins import Assembled, Computed, Origin, Wanted, computes


class Needs(NamedTuple):
    needs: list[Need]
    repeated: set[int]  # the positions of the leaves that may read a box more than once


def stored_as(source: Source, array: int) -> Stored:
    info, chunking, holders = source.arrays[array], source.chunking(array), source.holders
    # Without chunks, a checksum covers the whole array.
    chunk = chunking[0] if chunking else info.shape if source.checksummed else None
    return Stored(info, chunk, None if holders is None else holders[array])


def list_needs(source: Source, leaves: Sequence[tuple[Wanted, Target | None]], process: int) -> Needs:
    """What this process reads for `leaves`, which are in the order of loading. No target means all of it.

    Shards whose chunks only this process needs and can read are left out, so that they cost no planning.
    """
    found = Needs([], set())
    for position, (leaf, target) in enumerate(leaves):
        shape = as_saved(leaf.origin, source.arrays).shape
        boxes: tuple[Box, ...] = (whole(shape),)
        if target is not None:
            boxes, exclusive = _own_boxes(target, leaf.info.shape, shape)
            if (
                exclusive
                and isinstance(leaf.origin, int)
                and _reads_alone(source, leaf.origin, boxes, process)
            ):
                continue
        arrays: dict[int, list[Box]] = collections.defaultdict(list)
        for array, box in _saved_boxes(leaf.origin, boxes, source):
            arrays[array].append(box)
        found.needs.extend([Need(position, leaf.path, array, tuple(some)) for array, some in arrays.items()])
        if computes(leaf.origin) and (leaf.convert is not None or not _computed_once(leaf.origin)):
            found.repeated.add(position)
    return found


@functools.lru_cache(maxsize=1024)
def _own_boxes(target: Target, shape: Shape, saved: Shape) -> tuple[tuple[Box, ...], bool]:
    """The saved parts of this process's shards, and whether the sharding gives them to no other process."""
    shards = shards_of(target.sharding, shape)
    own = sorted(set(shards.held))
    parts = [intersect(shards.boxes[shard], whole(saved)) for shard in own]
    exclusive = not target.sharding.is_fully_addressable and all(len(shards.holders[n]) == 1 for n in own)
    return tuple([part for part in parts if part is not None]), exclusive


def _reads_alone(source: Source, array: int, boxes: tuple[Box, ...], process: int) -> bool:
    """Whether the boxes consist of whole chunks, none of which another process holds."""
    info, chunk, holders = stored_as(source, array)
    tile = (1, *info.shape[1:]) if chunk is None else chunk
    held = [] if holders is None else [holders[cell_slices(box, tile)] for box in boxes]
    return _aligned(boxes, info.shape, tile) and all(
        ((h == process) | (h == ANY_PROCESS)).all() for h in held
    )


@functools.lru_cache(maxsize=1024)
def _aligned(boxes: tuple[Box, ...], shape: Shape, chunk: Shape) -> bool:
    return all(
        edge % extent == 0 or edge == size
        for box in boxes
        for edges, size, extent in zip(box, shape, chunk)
        for edge in edges
    )


def _saved_boxes(origin: Origin, boxes: Sequence[Box], source: Source) -> Iterator[tuple[int, Box]]:
    if not (boxes := [box for box in boxes if volume(box)]):
        return
    if isinstance(origin, int):
        yield from ((origin, box) for box in boxes)
    elif isinstance(origin, Computed):
        yield from _saved_boxes(origin.origin, [whole(as_saved(origin.origin, source.arrays).shape)], source)
    elif isinstance(origin, Assembled):
        shares: dict[int, list[Box]] = collections.defaultdict(list)
        for box in boxes:
            for number in origin.touching(box):
                shares[number].append(box_in_origin(origin.segments[number], box)[0])
        for number in sorted(shares):
            yield from _saved_boxes(origin.segments[number].origin, shares[number], source)


def _computed_once(origin: Origin) -> bool:
    """Whether the plan's order of slabs runs each function once. It follows only the outermost parts."""
    parts = [segment.origin for segment in origin.segments] if isinstance(origin, Assembled) else [origin]
    computed = [part for part in parts if computes(part)]
    return len(set(map(id, computed))) == len(computed) and all(
        isinstance(part, Computed) and not computes(part.origin) for part in computed
    )
