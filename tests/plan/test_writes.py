"""Chunk grids, and who writes what."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxckpt.plan.boxes import cell_box, slabs, volume, whole, within
from jaxckpt.plan.writes import CHUNK_TARGET, Grid, assign, chunk_shape, everything, files, shares


def axes(extents):
    """For each axis, the extent of a shard and the number of shards."""
    return st.lists(st.tuples(st.sampled_from(extents), st.sampled_from([1, 1, 2, 3])), max_size=3)


def grid_of(axes, itemsize, target, holders=lambda shard: (0,)):
    shard, shape = tuple(n for n, _ in axes), tuple(n * parts for n, parts in axes)
    held = tuple(map(holders, range(math.prod(parts for _, parts in axes))))
    return Grid(shape, shard, chunk_shape(shape, shard, itemsize, target), itemsize, held)


@settings(max_examples=300)
@given(axes([0, 1, 7, 4096, 50257, 65537, 2**20, 2 * 1000003, 2**31 - 1]), st.sampled_from([1, 2, 16]))
def test_chunks_never_cross_shards_or_pass_a_gibibyte(axes, itemsize):
    grid = grid_of(axes, itemsize, CHUNK_TARGET)
    assert grid.chunk_bytes <= 2**30 and all(extent >= 1 for extent in grid.chunk_shape)
    assert all(n % extent == 0 or parts == 1 for (n, parts), extent in zip(axes, grid.chunk_shape))
    if all(parts == 1 or n & (n - 1) == 0 for n, parts in axes):
        assert grid.chunk_bytes <= CHUNK_TARGET


@settings(max_examples=200)
@given(axes([0, 1, 2, 5, 6, 13]), st.sampled_from([4, 20, 100, 4000]))
def test_each_chunk_is_the_part_of_its_shard_that_its_cell_names(axes, target):
    grid = grid_of(axes, 4, target)
    array = np.arange(math.prod(grid.shape)).reshape(grid.shape)
    shard_cells = list(itertools.product(*(range(parts) for _, parts in axes)))
    seen = []
    for chunk in everything(grid).chunks:
        shard = array[(*within(cell_box(shard_cells[chunk.shard], grid.shard_shape), whole(grid.shape)), ...)]
        part = shard.copy()[chunk.slices or ...]
        assert np.array_equal(part, array[within(cell_box(chunk.cell, grid.chunk_shape), whole(grid.shape))])
        assert not grid.is_in_place or (part.flags.c_contiguous and part.shape == grid.chunk_shape)
        seen += part.ravel().tolist()
    assert sorted(seen) == list(range(array.size))


@given(st.lists(st.tuples(axes([0, 1, 4, 13]), st.sampled_from([1, 2, 4])), max_size=6))
def test_each_chunk_has_one_writer_which_holds_it(arrays):
    grids = tuple(
        grid_of(axes, 4, 64, lambda shard, copies=copies: tuple(range(shard % (4 // copies), 4, 4 // copies)))
        for axes, copies in arrays
    )
    for index, grid in enumerate(grids):
        written = [(process, c) for process in range(4) for c in shares(grids, process, 4)[index].chunks]
        assert sorted(chunk.number for _, chunk in written) == list(range(grid.count))
        assert all(process in grid.holders[chunk.shard] for process, chunk in written)


@given(st.lists(axes([1, 4, 13, 32]), min_size=1, max_size=20), st.integers(2, 9))
def test_replicas_share_the_writing_to_within_a_chunk(arrays, count):
    grids = [grid_of(axes, 4, 1024, lambda shard: tuple(range(count))) for axes in arrays]
    loads = sum(np.bincount(w, minlength=count) * g.chunk_bytes for g, w in zip(grids, assign(grids, count)))
    assert loads.max() - loads.min() <= max(grid.chunk_bytes for grid in grids)


@given(st.lists(st.tuples(axes([0, 1, 4, 13]), st.booleans()), max_size=8), st.integers(1, 500))
def test_files_hold_each_chunk_once_and_packs_stay_small(arrays, largest):
    grids = [grid_of(axes, 4, 64) for axes, _ in arrays]
    planned = list(files([(n, everything(g), arrays[n][1]) for n, g in enumerate(grids)], largest))
    placed = [(array, chunk.number) for file in planned for array, chunk in file.chunks]
    assert sorted(placed) == [(n, number) for n, grid in enumerate(grids) for number in range(grid.count)]
    for packed, chunks in planned:
        assert all(arrays[array][1] == packed for array, _ in chunks)
        assert len(chunks) == 1 or (packed and sum(grids[a].chunk_bytes for a, _ in chunks) <= largest)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3), st.integers(0, 50))
def test_slabs_cover_a_box_in_order(sides, elements):
    box, array = tuple((a, a + n) for a, n in sides), np.arange(9 ** len(sides)).reshape((9,) * len(sides))
    parts = list(slabs(box, elements))
    found = [value for part in parts for value in array[within(part, whole(array.shape))].ravel()]
    assert found == list(array[within(box, whole(array.shape))].ravel())
    assert all(1 <= volume(part) <= max(elements, 1) for part in parts)
