"""What the `Store` and `Queue` interfaces promise, on every backend."""

import contextlib
import gc
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.options import Options
from jaxckpt.storage.base import Copy, Read, Write
from jaxckpt.storage.locate import open_store
from tests.needs import need_native
from tests.storage.backends import checked_read, files_of, filled, noise, put, run

ODD_NAMES = ["a b", "100%", "%41", "x#y", "q?r=1&s", "a+b", "<é>'", "模型"]


def test_read_slices_and_tells_absence(holding):
    data = noise(100)
    store = holding({"dir/file": data})
    for start, stop in [(0, None), (0, 100), (10, 20), (90, 500), (5, None), (7, 7), (100, 101), (300, None)]:
        assert store.read("dir/file", start, stop) == data[start:stop]
    assert store.exists("dir/file")
    for key in ("nothing", "dir", "dir/file/below"):
        assert store.read(key) is store.read(key, 0, 4) is store.size(key) is None
        assert not store.exists(key)


# The GCS emulator cannot store an empty file.
@pytest.mark.parametrize(
    "holding",
    ["native", "tensorstore", "s3", "s3 tensorstore", "azure", "http", "http with headers"],
    indirect=True,
)
def test_an_empty_file_is_a_file(holding):
    store = holding({"empty": b""})
    assert store.read("empty") == store.read("empty", 0, 8) == b""
    assert (store.exists("empty"), store.size("empty")) == (True, 0)
    run(store, [checked_read("empty", b"")])
    with pytest.raises(CorruptCheckpointError, match="too short"):
        run(store, [checked_read("empty", b"x")])


def test_size(holding):
    sizes = [1, BLOCK, BLOCK + 1, 4 * BLOCK, 5_555_555]
    store = holding({str(size): bytes(size) for size in sizes})
    assert [store.size(str(size)) for size in sizes] == sizes


def test_a_location_may_be_one_file(holding):
    store = holding({"dir/model.safetensors": b"weights"}).child("dir/model.safetensors")
    job = checked_read("", b"eig", 1)
    run(store, [job])
    assert (store.size(""), store.read(""), filled(job)) == (7, b"weights", b"eig")
    assert store.where("") == store.url
    assert not store.list()


def test_names_are_text(holding):
    store = holding({f"{name}/{name}": name.encode() for name in ODD_NAMES})
    for name in ODD_NAMES:
        job = checked_read(name, name.encode())
        run(store.child(name), [job])
        assert store.child(name).read(name) == filled(job) == name.encode()
        assert store.list(name) in ([name], None)


def test_reads_are_scattered_across_blocks(holding):
    data = noise(9 * BLOCK + 123)
    store = holding({"file": b"head" + data})
    source = np.frombuffer(data, np.uint8)[: 9 * BLOCK].reshape(12, 256, 3072)
    inner = np.zeros((12, 300, 2000), np.uint8)
    tail = np.zeros(123, np.uint8)
    copies = [Copy(inner[1:, :255, 7:1007], 3072 + 5, source.strides[:2]), Copy(tail, 9 * BLOCK, ())]
    with contextlib.closing(store.queue()) as queue:
        queue.read([Read("file", 4, len(data), block_crcs(data), copies, "leaf")]).result()
        assert queue.moved == len(data)
    expected = np.zeros_like(inner)
    expected[1:, :255, 7:1007] = source[:11, 1:, 5:1005]
    assert np.array_equal(inner, expected)
    assert tail.tobytes() == data[-123:]


def test_many_small_reads_in_any_order(holding):
    data = noise(50_000)
    store = holding({"one": data, "two": data[::-1]})
    ranges = [(start, start + 150) for start in range(49_000, 0, -100)]
    jobs = [checked_read("one", data[a:b], a) for a, b in ranges] + [checked_read("two", data[::-1])]
    run(store, jobs)
    assert [filled(job) for job in jobs] == [*(data[a:b] for a, b in ranges), data[::-1]]


def test_damage_names_the_leaf_and_the_file(holding):
    data = noise(BLOCK + 200)
    flipped = bytearray(data)
    flipped[BLOCK + 150] ^= 1
    store = holding({"flipped": bytes(flipped), "short": data[:150], "whole": data})
    cases = [
        (
            [checked_read("flipped", data, leaf="w")],
            "flipped",
            "wrong checksum in the block at byte 1,048,576",
        ),
        ([checked_read("gone", data, leaf="w")], "gone", "is missing"),
        ([checked_read("short", data[500:600], 500, "w")], "short", "has 150 bytes, and needs 600"),
        (
            [checked_read("short", data[:100]), checked_read("short", data[100:200], 100, "w")],
            "short",
            "short",
        ),
        ([checked_read("flipped", data, leaf="w")._replace(copies=[])], "flipped", "checksum"),
    ]
    for jobs, key, problem in cases:
        with pytest.raises(CorruptCheckpointError, match=problem) as caught:
            run(store, [checked_read("whole", data[:10]), *jobs])
        assert f"Leaf w is damaged: {store.where(key)}" in str(caught.value)
    unchecked = checked_read("flipped", data)._replace(crcs=None)
    run(store, [unchecked])
    assert filled(unchecked) == flipped


def test_parts_are_written_back_to_back_with_their_own_crcs(store):
    big = np.frombuffer(noise(2 * BLOCK + 5), np.uint8)
    jobs = [Write("a/b/pack", [b"abc", big, b"", big[:9]]), Write("a/c", [big])]
    with contextlib.closing(store.queue()) as queue:
        assert queue.write([]).result() == []
        crcs = queue.write(jobs).result()
        assert queue.moved == 2 * len(big) + 12
    store.sync([job.key for job in jobs])
    assert crcs == [b"".join(map(block_crcs, job.parts)) for job in jobs]
    for job in jobs:
        assert store.read(job.key) == b"".join(job.parts)
    assert files_of(store) == ["a/b/pack", "a/c"]


@pytest.mark.parametrize("size", [100, 5 * BLOCK])
def test_a_finished_write_lets_go_of_its_parts(store, size):
    part = np.ones(size, np.uint8)
    alive = weakref.ref(part)
    gc.disable()
    try:
        with contextlib.closing(store.queue()) as queue:
            pending = queue.write([Write("file", [part])])
            del part
            pending.result()
            assert alive() is None
    finally:
        gc.enable()


def test_closing_ends_every_wait(store):
    queue = store.queue()
    batches = [queue.write([Write(f"{batch}/{n}", [b"x"]) for n in range(50)]) for batch in range(20)]
    queue.close()
    for index, batch in enumerate(batches):
        with contextlib.suppress(CancelledError):
            batch.result()
            assert len(store.list(str(index))) == 50


def test_listing(store):
    assert store.list() == []
    put(store, dict.fromkeys(["a/b/c", "a/d", "a-z", "ab/e", "top"], b"x"))
    assert store.list() == ["a-z", "a/", "a/b/", "a/b/c", "a/d", "ab/", "ab/e", "top"]
    assert store.list(depth=1) == ["a-z", "a/", "ab/", "top"]
    assert store.list(depth=2) == ["a-z", "a/", "a/b/", "a/d", "ab/", "ab/e", "top"]
    assert store.list("a") == store.child("a").list() == ["b/", "b/c", "d"]
    assert store.list("nothing") == []


def test_publish_creates_once_or_replaces(store):
    assert store.publish("key", b"first", staging="tmp/1", replace=False)
    assert not store.publish("key", b"second", staging="tmp/2", replace=False)
    assert store.read("key") == b"first"
    assert store.publish("key", b"third", staging="tmp/3", replace=True)
    assert store.publish("new", b"fourth", staging="tmp/4", replace=True)
    assert (store.read("key"), store.read("new"), files_of(store)) == (b"third", b"fourth", ["key", "new"])


@pytest.mark.parametrize("ordered", [True, False])
def test_delete_spares_folders_that_hold_something(store, ordered):
    put(store, dict.fromkeys(["a/x", "b/x", "b/y"], b"x"))
    store.delete(["a/x", "b/x", "missing", "a/", "b/", "missing/", "/"], ordered=ordered)
    assert store.list() == ["b/", "b/y"]


@pytest.mark.parametrize(("writer", "reader"), [("native", "tensorstore"), ("tensorstore", "native")])
def test_each_engine_reads_what_the_other_wrote(tmp_path, writer, reader):
    need_native()
    files = {f"dir/{size}": noise(size, size) for size in (1, 4096, BLOCK, 5 * BLOCK + 7)}
    crcs = put(open_store(tmp_path, Options(engine=writer)), files)
    jobs = [checked_read(*file)._replace(crcs=crc) for file, crc in zip(files.items(), crcs)]
    run(open_store(tmp_path, Options(engine=reader)), jobs)
    assert [filled(job) for job in jobs] == [(tmp_path / key).read_bytes() for key in files]
    assert [filled(job) for job in jobs] == list(files.values())
