"""Writes a step to the hosts' local folders, with a second copy of each chunk that a second host holds.

The chunks fall into numbered portions. Portion p, for each process p, has those that only it holds. Each
later one has those that one process is to upload, and one other stores too. Both write the same files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt.format.nodes import own_parts
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import Folder, Saved
from jaxckpt.manager.steps import SMALL_FILES
from jaxckpt.plan.writes import Grid, Ints, Share, assign
from jaxckpt.reporting.text import size_text
from jaxckpt.saving.attempt import Output
from jaxckpt.saving.plan import SavePlan
from jaxckpt.saving.portion import write_portions
from jaxckpt.saving.save import Save
from jaxckpt.storage.base import Store
from jaxckpt.storage.failures import failure


class Begun(NamedTuple):
    """What process 0 tells the others before they write."""

    attempt: str
    largest_pack: int  # the least of any process, so that both copies of a portion have the same packs
    metrics: Mapping[str, float]
    has_files: bool


class _Placement(NamedTuple):
    """For the arrays that the processes share."""

    stored: Sequence[Share]  # all that this process writes
    portions: Mapping[int, Sequence[Share]]  # the same by portion, with its own first
    backups: Sequence[int]  # those of them that another process is to upload
    filled: Sequence[int]  # the portions of all processes that have chunks


def with_replicas(plan: SavePlan) -> SavePlan:
    """The plan of all that this process stores locally, for the snapshot."""
    if plan.process_count == 1:
        return plan
    return dataclasses.replace(plan, shares=[*_place(plan).stored, *plan.shares[plan.shared :]])


def write_locally(save: Save, run: Store, folder: Folder, begun: Begun, overwrite: bool) -> Saved:
    """`save.plan` is one `with_replicas`."""
    plan, store, free = save.plan, run.child(folder.name), run.free_space()
    if free is not None and not save.options.compression and free < plan.nbytes + SMALL_FILES:
        cause = f"It has {size_text(free)} free, and needs {size_text(plan.nbytes)}"
        raise failure(store.url, "write", cause, "", errno.ENOSPC)
    backups: Sequence[int] = ()
    plans, needed = [plan], {0}
    if plan.process_count > 1:
        _, portions, backups, filled = _place(plan)
        plans = [_plan_of(plan, number, shares, begun.largest_pack) for number, shares in portions.items()]
        needed = {*filled, *[0] * begun.has_files, *range(plan.process_count * bool(own_parts(plan.root)))}
    save.operation.emit("write")
    with contextlib.closing(Output(store, folder.attempt, save.operation)) as output:
        # Without a whole snapshot, a failure here would need the caller's arrays again.
        own, *replicas = write_portions(output, plans, save.staging, release=lambda: None)
        output.sync()
    chunks = {replica.process: replica.chunks for replica in replicas}
    saved = Saved(folder, own, begun.metrics, overwrite, chunks, backups, sorted(needed))
    folders.write(run, saved)
    return saved


def _plan_of(plan: SavePlan, number: int, shares: Sequence[Share], largest_pack: int) -> SavePlan:
    if number == plan.process:
        return dataclasses.replace(
            plan, shares=[*shares, *plan.shares[plan.shared :]], largest_pack=largest_pack
        )
    arrays = plan.arrays[: plan.shared]
    return dataclasses.replace(plan, arrays=arrays, shares=shares, process=number, largest_pack=largest_pack)


def _place(plan: SavePlan) -> _Placement:
    grids = tuple([array.grid for array in plan.arrays[: plan.shared]])
    return _placement(grids, plan.process, plan.process_count)


@functools.lru_cache(maxsize=2)  # a run saves the same grids again and again
def _placement(grids: tuple[Grid, ...], process: int, count: int) -> _Placement:
    opposite = functools.cache(functools.partial(_opposites, count=count))
    # For each chunk: its writer alone, or a larger number for its writer and the other that stores it.
    pairs = [
        np.where((other := opposite(grid)[grid.turns[1], writers]) == writers, 0, (other + 1) * count)
        + writers
        for grid, writers in zip(grids, assign(grids, count))
    ]
    used = np.unique(np.concatenate([np.empty(0, np.intp), *pairs])).tolist()
    number = {pair: count + n for n, pair in enumerate(pair for pair in used if pair >= count)}
    mine = [process, *[pair for pair in number if process in (pair % count, pair // count - 1)]]
    share = functools.cache(Share)

    def shares(wanted: Sequence[int]) -> list[Share]:
        chosen = np.zeros(count * (count + 1), bool)
        chosen[wanted] = True
        return [share(grid, tuple(np.flatnonzero(chosen[each]).tolist())) for grid, each in zip(grids, pairs)]

    return _Placement(
        shares(mine),
        {number.get(pair, pair): shares([pair]) for pair in mine},
        [number[pair] for pair in mine if pair % count != process],
        [number.get(pair, pair) for pair in used],
    )


def _opposites(grid: Grid, count: int) -> Ints:
    """For each of the grid's sets of holders and each process in it, the one halfway round the set."""
    table = np.zeros((len(grid.turns[0]), count), np.intp)
    for row, padded in zip(table, grid.turns[0]):
        holders = np.unique(padded)
        row[holders] = np.roll(holders, len(holders) // 2)
    return table
