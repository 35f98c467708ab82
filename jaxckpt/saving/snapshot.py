"""Detaches arrays from their caller, as far as the memory limit allows."""

from __future__ import annotations

import os

from jaxckpt import collector
from jaxckpt.plan.writes import everything
from jaxckpt.saving.contents import Array, Contents
from jaxckpt.streaming import Allowance


class _Memory:
    """What all of this process's pending saves hold."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.snapshots = Allowance()
        self.windows = Allowance()


held = _Memory()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's saves
    os.register_at_fork(after_in_child=held.reset)


@collector.paused()
def take_snapshot(contents: Contents, room: int) -> bool:
    """Detach each array that fits in `room`, over all pending saves. True if they all did.

    A view of a CPU shard counts in full, as it becomes extra memory when its array is donated.
    """
    complete = True
    for array, share in zip(contents.arrays, contents.shares):
        needed = everything(array.grid) if array.compared else share
        assert array.supply is not None
        nbytes = len(needed.shards) * array.grid.shard_bytes
        in_part = array.supply.copies and array.info.kind == "jax" and needed.nbytes < nbytes
        nbytes = needed.nbytes if in_part else nbytes
        array.snapshot_bytes = nbytes  # first, so that `release` knows even if Ctrl-C comes next
        if held.snapshots.try_take(nbytes, room, id(array)) or not nbytes:
            array.supply.detach(needed.shards, needed.chunks if in_part else None)
        else:
            array.snapshot_bytes = None
            complete = False
    return complete


def release(array: Array) -> None:
    array.supply = None
    if array.snapshot_bytes:
        held.snapshots.give(holder=id(array))
        array.snapshot_bytes = 0
