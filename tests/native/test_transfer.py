"""Bytes reach files and come back, by every route through the engine."""

import os
import stat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.storage.base import Copy, Read, Write
from jaxckpt.storage.native import Direct, sync_folders
from tests.native.folder import noise, read_of

DATA = noise(9 * BLOCK + 4321)


def test_files_hold_their_parts_and_each_part_has_its_own_crcs(queue, tmp_path):
    sizes = [0, 1, 4095, 4096, 4097, BLOCK - 1, BLOCK, 2 * BLOCK, 2 * BLOCK + 1]
    jobs = [Write(f"a/b {size}/é", [DATA[3:][:size]]) for size in sizes]
    jobs.append(Write("mixed", [b"head", DATA[: 3 * BLOCK + 5], b"", DATA[7:BLOCK]]))
    jobs.append(Write("pack", [DATA[i : i + i % 301] for i in range(5000)]))
    jobs.append(Write("empty", []))
    crcs = queue.write(jobs).result()
    assert crcs == [b"".join(map(block_crcs, job.parts)) for job in jobs]
    for job in jobs:
        assert (tmp_path / job.key).read_bytes() == b"".join(job.parts)
    assert queue.moved == sum(len(part) for job in jobs for part in job.parts)


@pytest.mark.parametrize("cached", [True, False])
def test_ranges_come_back_at_any_alignment(queue, tmp_path, cached):
    queue.write([Write("file", [DATA])]).result()
    if cached:
        (tmp_path / "file").read_bytes()
    ranges = [(0, len(DATA)), (4096, 2 * BLOCK), (77, BLOCK + 1), (len(DATA) - 5, 5), (len(DATA), 0)]
    jobs = [read_of("file", DATA[at:][:size], at, past) for at, size in ranges for past in (0, 64)]
    queue.read(jobs).result()
    for job in jobs:
        assert np.array_equal(job.copies[0].destination, DATA[job.offset :][: job.length])
    assert queue.moved == len(DATA) + sum(job.length for job in jobs)


def test_small_reads_come_back_in_any_order_with_gaps_and_overlaps(queue, tmp_path):
    files = {"one": DATA[: 3 * BLOCK], "two": DATA[5 : 3 * BLOCK]}
    for key, data in files.items():
        (tmp_path / key).write_bytes(data)
    places = [("one", i * 4100, 4096) for i in range(600)]
    places += [("two" if i % 3 else "one", i * 100, 100) for i in range(50)]
    places += [("two", i * 7919 % 100_000, i % 5000) for i in range(0, 30_000, 97)]
    jobs = [read_of(key, files[key][at:][:size], at) for key, at, size in places]
    queue.read(jobs).result()
    for job in jobs:
        assert np.array_equal(job.copies[0].destination, files[job.key][job.offset :][: job.length])


@st.composite
def boxes(draw, shape):
    """A box of an array of `shape`, and a larger array, perhaps reversed, with a place for it."""
    source, place, room = [], [], []
    for size in shape:
        start = draw(st.just(0) | st.integers(0, size - 1))
        count = draw(st.just(size - start) | st.integers(0, size - start))
        before, after = draw(st.sampled_from([(0, 0), (0, 0), (1, 0), (0, 1)]))
        source.append(slice(start, start + count))
        place.append(slice(before, before + count))
        room.append(before + count + after)
    return tuple(source), tuple(place), room, len(shape) > 1 and draw(st.booleans())


@pytest.mark.parametrize("direct", [Direct.NEVER, Direct.WHERE_ALLOWED])
def test_scatter_matches_numpy(open_queue, tmp_path, direct):
    queue = open_queue(direct=direct)
    (tmp_path / "file").write_bytes(DATA)
    large = [(3, 3 * BLOCK + 7), (700, 2049), (5, 3, 150_001), (70_001, 5, 4), (2, 300, 3, 1024)]
    shapes = st.lists(st.integers(1, 9), min_size=1, max_size=5).map(tuple) | st.sampled_from(large)

    @settings(max_examples=150)
    @given(shapes, st.sampled_from([0, 13, 4096]), st.data())
    def check(shape, offset, data):
        stored = DATA[offset:][: np.prod(shape)]
        array = stored.reshape(shape)
        copies, pairs = [], []
        for source, place, room, reverse in data.draw(st.lists(boxes(shape), min_size=1, max_size=3)):
            found, expected = (np.zeros(room, np.uint8)[:: -1 if reverse else 1] for _ in range(2))
            expected[place] = array[source]
            start = sum(axis.start * stride for axis, stride in zip(source, array.strides))
            copies.append(Copy(found[place], start, array.strides[:-1]))
            pairs.append((found, expected))
        queue.read([Read("file", offset, len(stored), block_crcs(stored), copies, "leaf")]).result()
        for found, expected in pairs:
            assert np.array_equal(found, expected)

    check()


def test_the_empty_key_is_the_root_itself_and_symlinks_are_followed(open_queue, tmp_path):
    open_queue(tmp_path / "new" / "file").write([Write("", [b"bytes"])]).result()
    (tmp_path / "link").symlink_to("new/file")
    job = read_of("", b"bytes")
    open_queue(tmp_path / "link").read([job]).result()
    assert job.copies[0].destination.tobytes() == b"bytes"


def test_files_and_folders_follow_the_umask(open_queue, tmp_path):
    before = os.umask(0o007)
    try:
        open_queue().write([Write("folder/file", [b""])]).result()
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "folder").stat().st_mode) & 0o777 == 0o770
    assert stat.S_IMODE((tmp_path / "folder/file").stat().st_mode) == 0o660


def test_empty_batches_are_done_at_once(queue):
    assert queue.write([]).result() == []
    assert queue.read([]).result() is None
    sync_folders([])
