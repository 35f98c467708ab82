"""A request that hangs is sent again soon, and requests that are only slow are not."""

import time

import numpy as np
import pytest

import jaxckpt
from jaxckpt.format.chunks import BLOCK
from jaxckpt.storage.remote import retries
from tests.storage.backends import checked_read, filled, noise, put, run

USUAL_PATIENCE = retries.LEAST_PATIENCE


def test_each_kind_of_request_is_sent_again(each_bucket, monkeypatch):
    monkeypatch.setattr(retries, "LEAST_PATIENCE", 0.1)
    store, job = each_bucket.open(), checked_read("array", b"data")
    calls = [
        lambda: put(store, {"array": b"data"}),
        lambda: run(store, [job]),
        lambda: store.put("small", b"x"),
        lambda: store.duplicate([("small", "copy")], lambda: None),
        lambda: store.delete(["small"]),
        lambda: store.read("copy"),
        store.list,
    ]
    results = []
    for call in calls:
        held = each_bucket.proxy.inject("hold", times=1)
        results.append(call())
        assert held.fired.is_set()
    assert (filled(job), results[-2:]) == (b"data", [b"x", ["array", "copy"]])


def test_a_web_servers_request_is_sent_again_as_often_as_it_hangs(web, monkeypatch):
    monkeypatch.setattr(retries, "LEAST_PATIENCE", 0.05)
    (web.files.root / "key").write_bytes(b"x")
    web.proxy.inject("hold", times=3)
    assert web.open().read("key", 0, 5) == b"x" and len(web.proxy.requests) >= 4


def test_a_part_of_a_large_file_is_sent_again(bucket, monkeypatch):
    monkeypatch.setattr(retries, "LEAST_PATIENCE", 0.1)
    store, data = bucket.open(memory_limit=120 * BLOCK), noise(6 * BLOCK)
    held = bucket.proxy.inject("hold", methods=("PUT",), times=1)
    assert store.create("file", [data])
    assert held.fired.is_set() and store.read("file") == data


@pytest.mark.parametrize("path", ["/arrays/0/", "manifest.msgpack"])
def test_a_save_outlasts_a_hung_request_with_the_usual_settings(s3, monkeypatch, path):
    monkeypatch.setattr(retries, "LEAST_PATIENCE", USUAL_PATIENCE)
    held, began = s3.proxy.inject("hold", methods=("PUT",), path=path, times=1), time.monotonic()
    jaxckpt.save(s3.url, [np.full(BLOCK, n, np.uint8) for n in range(8)])
    assert held.fired.is_set() and time.monotonic() - began < 60  # of the 300 s that half the timeout is
    jaxckpt.verify(s3.url)


def test_a_link_that_turns_slow_gets_few_copies(s3, monkeypatch):
    store, files = s3.open(threads=16), dict.fromkeys(map(str, range(48)), b"x")
    put(store, files)
    monkeypatch.setattr(retries, "LEAST_PATIENCE", 0.05)
    s3.proxy.requests.clear()
    s3.proxy.delay = 0.7
    put(store, files)
    assert len(s3.proxy.requests) <= len(files) + 12


def test_patience_follows_the_usual_time_for_the_kind_and_size():
    pace = retries.Pace()
    pace.recent["write"] += [(8 * BLOCK, 4.0)] * 9 + [(8 * BLOCK, 300.0), (2**16, 0.01)]
    assert [pace.patience("write", size) for size in (2**16, 4 * BLOCK, 16 * BLOCK)] == [2, 12, 24]
    pace.flying = dict.fromkeys(range(32), 32 * BLOCK)
    assert pace.patience("read", 8 * BLOCK) == 2 + 128  # none has been timed, and the link may be slow


def test_a_managers_later_save_opens_no_connection(s3):
    with jaxckpt.CheckpointManager(s3.url, keep_last=1, options=jaxckpt.Options(threads=1)) as manager:
        for step in range(5):
            known = {request.port for request in s3.proxy.requests}
            manager.save(step, {"w": np.ones(BLOCK)})
            manager.wait()
    assert {request.port for request in s3.proxy.requests} == known
