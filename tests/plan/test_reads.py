"""Read plans, run with NumPy in place of an engine, and with blocks of 16 bytes."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxckpt.plan import reads
from jaxckpt.plan.boxes import box_shape, cell_box, cells, whole, within

BLOCK = 16


@st.composite
def requests(draw):
    chunk = tuple(draw(st.lists(st.integers(1, 12), max_size=3)))
    shape = tuple(extent * draw(st.integers(1, 2)) for extent in chunk)
    sides = [
        st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted).map(tuple) for n in shape
    ]
    return shape, chunk, tuple(draw(st.lists(st.tuples(*sides), min_size=1, max_size=3)))


@settings(max_examples=400)
@given(requests(), st.sampled_from([1, 2, 8]), st.sampled_from([1, BLOCK]), st.sampled_from([1, 3, 100]))
def test_ranges_fill_the_boxes_reading_each_needed_block_once(request, itemsize, align, blocks):
    shape, chunk, boxes = request
    with mock.patch.object(reads, "BLOCK", BLOCK):
        plan = dict(reads.plan_reads.__wrapped__(chunk, itemsize, boxes, align, blocks * BLOCK))

    def part(array, box):
        return array[(*within(box, whole(shape)), ...)]

    array = np.random.default_rng(0).integers(1, 2 ** (8 * itemsize), shape, f"u{itemsize}")
    wanted = np.zeros(shape, bool)
    filled = [np.zeros(box_shape(box) or (1,), array.dtype) for box in boxes]
    for box in boxes:
        part(wanted, box)[...] = True
    for cell in cells(whole(shape), chunk):
        data, read = part(array, cell_box(cell, chunk)).tobytes(), []
        for start, stop, spans in plan.get(cell, ()):
            assert start % align == 0 and 0 < stop - start <= blocks * BLOCK
            read += range(start, stop)
            for box, slices, offset, strides in spans:
                view = filled[box].view(np.uint8)[slices]
                view[...] = np.ndarray(view.shape, np.uint8, data[start:stop], offset, strides)
        needed = np.flatnonzero(part(wanted, cell_box(cell, chunk)).ravel().repeat(itemsize))
        assert len(read) == len(set(read))
        assert {byte // BLOCK for byte in read} == set((needed // BLOCK).tolist())
    for box, found in zip(boxes, filled):
        assert found.tobytes() == part(array, box).tobytes()
