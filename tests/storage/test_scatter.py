import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxckpt.format.chunks import BLOCK
from jaxckpt.storage.base import Read
from jaxckpt.storage.python_queue import plan_requests, scatter


def ranges(spans, size, gap):
    jobs = [Read(key, start, stop - start, None, [], "leaf") for key, start, stop in spans]
    return [(each.key, each.start, each.stop, len(each.pieces)) for each in plan_requests(jobs, size, gap)]


def test_near_reads_of_one_file_merge():
    spans = [("a", 110, 120), ("b", 0, 5), ("a", 0, 100), ("a", 20, 30), ("a", 131, 140)]
    assert ranges(spans, BLOCK, 10) == [("a", 0, 120, 3), ("a", 131, 140, 1), ("b", 0, 5, 1)]


def test_long_reads_split_between_their_own_blocks():
    assert ranges([("a", 7, 7 + 3 * BLOCK)], 2 * BLOCK + 99, 0) == [
        ("a", 7, 7 + 2 * BLOCK, 1),
        ("a", 7 + 2 * BLOCK, 7 + 3 * BLOCK, 1),
    ]


def test_merging_stops_at_the_request_size():
    half = BLOCK // 2
    spans = [("a", n * half, (n + 1) * half) for n in range(3)]
    assert ranges(spans, 1, 0) == [("a", 0, BLOCK, 2), ("a", BLOCK, 3 * half, 1)]


@settings(max_examples=200)
@given(st.data())
def test_scattering_in_pieces_equals_slicing(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    source = (np.arange(np.prod(shape)) % 255 + 1).astype(np.uint8).reshape(shape)
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = tuple(slice(start, data.draw(st.integers(start, size))) for start, size in zip(starts, shape))
    cuts = sorted({0, source.size, *data.draw(st.lists(st.integers(0, source.size), max_size=5))})
    offset = int(np.ravel_multi_index(starts, shape))
    destination = np.zeros(source[box].shape, np.uint8)
    for low, high in itertools.pairwise(cuts):
        scatter(source.ravel()[low:high].copy(), destination, offset - low, source.strides[:-1])
    assert np.array_equal(destination, source[box])
