"""Damage, refusals by the system and malformed jobs each raise their own error."""

import errno
import os

import numpy as np
import pytest

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format.chunks import BLOCK
from jaxckpt.storage.base import Copy, Read, Write
from jaxckpt.storage.native import sync_folders
from tests.native.folder import noise, read_of

DATA = noise(9 * BLOCK + 10)


@pytest.mark.parametrize("at", [0, BLOCK - 1, 8 * BLOCK, len(DATA) - 1])
def test_a_flipped_bit_names_the_leaf_file_and_block(queue, tmp_path, at):
    damaged = DATA.copy()
    damaged[at] ^= 1
    (tmp_path / "file").write_bytes(damaged)
    job = read_of("file", DATA)
    for checked in (job, job._replace(copies=[])):
        with pytest.raises(CorruptCheckpointError, match=f"leaf/at/0 .*file .* byte {at - at % BLOCK:,}"):
            queue.read([checked]).result()
    queue.read([job._replace(crcs=None)]).result()
    assert np.array_equal(job.copies[0].destination, damaged)


def test_damage_among_small_reads_names_the_first_leaf_that_it_touches(queue, tmp_path):
    jobs = [read_of("pack", DATA[at : at + 4000], at) for at in range(0, 4_000_000, 4000)]
    (tmp_path / "pack").write_bytes(DATA[:1_202_000].tobytes() + bytes(3_000_000))
    with pytest.raises(CorruptCheckpointError, match=r"leaf/at/1200000 .*checksum"):
        queue.read(jobs).result()
    (tmp_path / "pack").write_bytes(DATA[:1_202_000])
    with pytest.raises(CorruptCheckpointError, match=r"leaf/at/1200000 .* 1,202,000 bytes.* 1,204,000"):
        queue.read(jobs).result()


def test_what_is_not_a_file_is_damage_and_does_not_block(open_queue, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "folder").mkdir()
    (tmp_path / "device").symlink_to(os.devnull)
    (tmp_path / "dangling").symlink_to("nowhere")
    queue = open_queue()
    for key in ("fifo", "folder", "device"):
        with pytest.raises(CorruptCheckpointError, match=f"{key} is not a regular file"):
            queue.read([read_of(key, b"x")]).result()
    for key in ("absent", "dangling", "fifo/below"):
        with pytest.raises(CorruptCheckpointError, match=f"{key} is missing"):
            queue.read([read_of(key, b"")]).result()


@pytest.mark.parametrize(("offset", "length"), [(0, 2**63 - 1), (2**63 - 1, 2**63 - 1), (2**63 - 1, 1)])
def test_a_range_far_past_the_end_is_a_short_file(open_queue, tmp_path, offset, length):
    (tmp_path / "file").write_bytes(b"abc")
    with pytest.raises(CorruptCheckpointError, match="it has 3 bytes"):
        open_queue().read([Read("file", offset, length, None, [], "leaf")]).result()


def test_refusals_keep_their_errno_and_leave_the_queue_working(open_queue, tmp_path):
    (tmp_path / "old").write_bytes(b"old")
    (tmp_path / "loop").symlink_to("loop")
    queue = open_queue()
    for pending, number, words in [
        (queue.write([Write("new", []), Write("old", [b"new"])]), errno.EEXIST, "write .*old"),
        (queue.write([Write("old/a/b", [])]), errno.ENOTDIR, "write .*old/a/b"),
        (queue.read([read_of("loop", b"x")]), errno.ELOOP, "read .*loop"),
    ]:
        with pytest.raises(StorageError, match=words) as raised:
            pending.result()
        assert raised.value.errno == number
    queue.read([read_of("old", b"old")]).result()


def test_a_folder_that_cannot_be_synced_is_named(tmp_path):
    with pytest.raises(StorageError, match=r"sync .*gone") as raised:
        sync_folders([str(tmp_path)] * 40 + [str(tmp_path / "gone")])
    assert raised.value.errno == errno.ENOENT


def grid():
    return np.zeros((4, 8), np.uint8)


@pytest.mark.parametrize(
    "change",
    [
        {"offset": -1},
        {"length": -1},
        {"crcs": b""},
        {"crcs": bytes(8)},
        {"key": "nul\0"},
        {"copies": [Copy(grid(), 69, (8,))]},
        {"copies": [Copy(grid(), 2**63 - 1, (8,))]},
        {"copies": [Copy(grid(), -1, (8,))]},
        {"copies": [Copy(grid(), 0, (31,))]},
        {"copies": [Copy(grid(), 0, (2**63 - 1,))]},
        {"copies": [Copy(grid(), 50, (-8,))]},
        {"copies": [Copy(grid(), 0, (7,))]},
        {"copies": [Copy(grid(), 0, (0,))]},
        {"copies": [Copy(grid(), 0, ())]},
        {"copies": [Copy(grid(), 0, (8, 1))]},
        {"copies": [Copy(grid()[:, ::2], 0, (8,))]},
        {"copies": [Copy(grid().view(np.uint16), 0, (8,))]},
        {"copies": [Copy(np.zeros((), np.uint8), 0, ())]},
        {"copies": [Copy(noise(8), 0, ())]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_malformed_read_is_refused_before_its_batch_starts(open_queue, tmp_path, change):
    (tmp_path / "file").write_bytes(DATA[:100])
    queue = open_queue(threads=1)
    first, second = read_of("file", DATA[:100]), read_of("file", DATA[:100])
    with pytest.raises(ValueError):
        queue.read([first, second._replace(**change)])
    queue.read([second]).result()
    assert not first.copies[0].destination.any()


def test_a_part_that_is_not_contiguous_is_refused_before_its_batch_starts(open_queue, tmp_path):
    queue = open_queue(threads=1)
    with pytest.raises(ValueError, match="contiguous"):
        queue.write([Write("first", [b"x"]), Write("second", [DATA[::2]])])
    queue.write([Write("later", [])]).result()
    assert os.listdir(tmp_path) == ["later"]
