"""Buckets and servers that are slow, flaky, refusing or limited."""

import contextlib
import errno
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest

from jaxckpt.errors import StorageError
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.options import Options
from jaxckpt.storage.base import Write
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.python_queue import PythonQueue
from tests.servers import ACCESS_KEY, BUCKET, HOST, SECRET_KEY, Exchange, Server, free_port
from tests.storage.backends import checked_read, filled, noise, put, run


def at(url, **options):
    return open_store(url, Options(**options))


def reads(store):
    """Every way to ask whether something is there."""
    return [
        lambda: store.read("key"),
        lambda: store.size("key"),
        lambda: store.exists("key"),
        lambda: run(store, [checked_read("key", b"x")]),
        *([] if store.url.startswith("http") else [store.list]),
    ]


def assert_all_fail(calls, words, code=None):
    for call in calls:
        with pytest.raises(StorageError, match=words) as caught:
            call()
        assert caught.value.errno == code


@pytest.mark.parametrize("fault", [429, 501, 503, "reset", "lose reply", "cut"])
def test_passing_faults_are_retried(each_bucket, fault):
    store, data = each_bucket.open(), noise(1000)
    job = checked_read("key", data)
    for call in (lambda: put(store, {"key": data}), lambda: run(store, [job]), store.list):
        injected = each_bucket.proxy.inject(fault, times=1)
        result = call()
        assert injected.fired.is_set()
    assert (filled(job), result) == (data, ["key"])


def test_lasting_faults_end_after_the_retries_and_are_not_absence(remote):
    remote.proxy.inject(503)
    calls = reads(remote.open(storage={"retries": 1}))
    assert_all_fail(calls, "Could not (read|list) .*503")
    assert len(remote.proxy.requests) <= 2 * len(calls) + 2


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_is_outlasted_until_the_timeout_and_named(s3, status, monkeypatch):
    monkeypatch.setattr("jaxckpt.storage.remote.retries.RETRIES", 1)
    s3.proxy.inject(status, times=3)
    put(s3.open(), {"key": b"x"})
    s3.proxy.inject(status)
    assert_all_fail([lambda: put(s3.open(timeout=1), {"key": b"x"})], f"(?s){status}.*throttling")
    s3.proxy.release()
    s3.proxy.inject(500, times=3)
    assert_all_fail([lambda: s3.open().read("key")], "server failed")


def test_a_full_server_is_a_full_disk(each_bucket):
    each_bucket.proxy.inject(507)
    assert_all_fail(
        [lambda: put(each_bucket.open(storage={"retries": 1}), {"a": b"x"})], "full", errno.ENOSPC
    )


def test_a_refusal_is_not_absence(remote):
    remote.proxy.inject(403)
    assert_all_fail(reads(remote.open()), "Check the credentials", errno.EACCES)


def test_wrong_credentials_are_not_retried(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-password")
    store = at(s3.url)
    calls = [*reads(store), lambda: put(store, {"key": b"x"})]
    assert_all_fail(calls, "Check the credentials", errno.EACCES)
    assert len(s3.proxy.requests) == len(calls)


def test_a_missing_bucket_is_not_absence(each_bucket):
    store = each_bucket.open(each_bucket.url.replace(BUCKET, "no-such-bucket"))
    assert_all_fail([*reads(store), lambda: put(store, {"key": b"x"})], "name of the bucket")


def test_a_server_that_is_down_is_not_absence(s3):
    store = at(s3.url, storage={"endpoint": f"http://{HOST}:{free_port()}", "retries": 1})
    assert_all_fail([lambda: store.read("key"), store.list], "connect")


def test_credentials_come_from_a_profile_or_are_left_out(s3, monkeypatch, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(f"[lab]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-password")
    assert at(s3.url, storage={"profile": "lab"}).list() == []
    assert_all_fail([at(s3.url, storage={"anonymous": True}).list], "credentials", errno.EACCES)
    assert "Authorization" not in s3.proxy.requests[-1].headers


@pytest.mark.parametrize("fault", ["hold", 503])
def test_every_try_of_a_write_sends_the_bytes_that_were_checksummed(each_bucket, fault, monkeypatch):
    monkeypatch.setattr("jaxckpt.storage.remote.retries.Pace.patience", lambda *_: 0)
    monkeypatch.setattr("jaxckpt.storage.remote.retries.LEAST_PATIENCE", 0.5)
    first, buffer = each_bucket.proxy.inject(fault, times=1), np.zeros(1000, np.uint8)
    store = each_bucket.open()
    with contextlib.closing(store.queue()) as queue:
        pending = queue.write([Write("key", [buffer])])
        assert first.fired.wait(30)
        buffer += 1
        [crcs] = pending.result()
    assert crcs == block_crcs(store.read("key")) == block_crcs(bytes(1000))


def test_a_stalled_upload_of_stable_memory_is_cut_off_before_that_is_reused(s3):
    buffer, received = np.zeros(16 * BLOCK, np.uint8), b""
    with socket.create_server((HOST, 0)) as deaf:
        store = s3.open(timeout=2, storage={"endpoint": f"http://{HOST}:{deaf.getsockname()[1]}"})
        with contextlib.closing(store.queue()) as queue, pytest.raises(StorageError, match="timeout="):
            queue.write([Write("key", [buffer], stable=True)]).result()
        buffer[:] = 255
        with deaf.accept()[0] as connection, contextlib.suppress(ConnectionResetError):
            connection.settimeout(30)
            while data := connection.recv(BLOCK):
                received += data
    assert received and b"\xff" not in received


def test_a_silent_server_times_out(each_bucket):
    each_bucket.proxy.inject("hold")
    store = each_bucket.open(timeout=0.1)
    assert_all_fail([*reads(store), lambda: put(store, {"key": b"x"})], "timeout=", errno.ETIMEDOUT)


def test_the_timeout_counts_only_time_without_progress(s3):
    s3.proxy.delay = 0.1
    store = at(s3.url, timeout=1, threads=1)
    put(store, {str(n): b"x" for n in range(12)})
    assert len(store.list()) == 12


def test_closing_abandons_a_stalled_request(s3):
    held = s3.proxy.inject("hold")
    queue = at(s3.url).queue()
    assert s3.proxy.requests == []
    pending = queue.write([Write("key", [b"x"])])
    assert held.fired.wait(30)
    queue.close()
    with pytest.raises(CancelledError):
        pending.result()


def test_listings_and_deletions_longer_than_a_page(s3):
    store = at(s3.url)
    names = [f"{n:04}" for n in range(1010)]
    put(store, dict.fromkeys(names, b""))
    s3.proxy.requests.clear()
    assert store.list() == names
    assert len(s3.proxy.requests) == 2
    store.delete(names[1:], ordered=False)
    assert len(s3.proxy.requests) == 4
    assert store.list() == names[:1]


def test_reads_are_ranged_and_merged(each_bucket):
    store, data = each_bucket.open(), noise(4 * BLOCK)
    put(store, {"pack": data})
    each_bucket.proxy.requests.clear()
    starts = [*range(0, 100_000, 1000), 3 * BLOCK]
    jobs = [checked_read("pack", data[start : start + 900], start) for start in starts]
    run(store, jobs)
    assert [filled(job) for job in jobs] == [data[start : start + 900] for start in starts]
    assert sorted(request.received for request in each_bucket.proxy.requests) == [900, 99_900]


@pytest.mark.parametrize(("threads", "sizes"), [(1, [8, 8]), (8, [2] * 8)])
def test_the_last_reads_are_split_among_idle_threads(s3, threads, sizes):
    store, data = s3.open(threads=threads), noise(16 * BLOCK)
    put(store, {"file": data})
    job = checked_read("file", data)
    run(store, [job])
    assert filled(job) == data
    assert [request.received // BLOCK for request in s3.proxy.requests[1:]] == sizes


class Gauge:
    """A driver that notes the most requests that were ever in flight, once `expected` of them are."""

    request_size, gap, threads = BLOCK, 0, 8

    def __init__(self, expected):
        self.together = threading.Barrier(expected, timeout=30)
        self.flying, self.most = set(), 0

    def copies(self, nbytes):
        return True

    def put(self, key, parts):
        self.flying.add(key)
        self.together.wait()
        time.sleep(0.001)  # lets in any request that is wrongly admitted
        self.most = max(self.most, len(self.flying))
        self.flying.remove(key)

    def close(self):
        pass


@pytest.mark.parametrize(("limit", "expected"), [(2**30, 8), (96 * BLOCK, 2), (16 * BLOCK, 1)])
def test_requests_are_parallel_within_the_threads_and_the_window(tmp_path, limit, expected):
    driver, data = Gauge(expected), bytes(8 * BLOCK)
    with contextlib.closing(PythonQueue(at(tmp_path), driver, limit // 4)) as queue:
        queue.write([Write(str(n), [data]) for n in range(32)]).result()
    assert driver.most == expected


def test_uploads_in_flight_follow_the_options_and_the_host(s3, monkeypatch):
    monkeypatch.setattr("jaxckpt.storage.remote.endpoints.usable_cores", lambda: 96)
    assert s3.open(memory_limit=2**30).window == 2**28
    assert s3.open(memory_limit=2**36, threads=300).window >= 300 * 2**25
    store, together = s3.open(memory_limit=2**36), threading.Barrier(140, timeout=60)
    assert store.window >= 140 * 2**25
    monkeypatch.setattr(s3.proxy, "admit", lambda _: (together.wait(), 403)[1])
    assert_all_fail([lambda: put(store, dict.fromkeys(map(str, range(140)), b"x"))], "403", errno.EACCES)
    assert not together.broken


def test_a_file_larger_than_the_window_goes_in_parts(each_bucket):
    store, part = each_bucket.open(memory_limit=120 * BLOCK), noise(4 * BLOCK)

    def failing():
        yield from [part] * 3
        raise KeyError("of the source")

    def overtaken():
        yield from [part] * 3
        put(store, {"theirs": b"x"})

    with pytest.raises(KeyError, match="of the source"):
        store.create("file", failing())
    assert not store.create("theirs", overtaken())
    assert (store.list(), store.read("theirs")) == (["theirs"], b"x")
    if each_bucket.url.startswith("s3"):
        assert sum(request.method == "DELETE" for request in each_bucket.proxy.requests) == 2  # aborts
    each_bucket.proxy.inject(503, methods=("PUT",), times=1)
    assert store.create("file", [part] * 3)
    assert store.read("file") == part * 3 and store.largest_file > 2**35
    assert max(int(each.headers["Content-Length"] or 0) for each in each_bucket.proxy.requests) == 5 * BLOCK


def test_names_that_obstore_refuses_go_through_tensorstore(s3):
    store = s3.open(f"{s3.url}/a\tb")
    put(store, {"key": b"x"})
    assert (store.read("key"), store.list()) == (b"x", ["key"])


def test_a_forked_child_is_refused_and_an_exit_hook_is_served(s3):
    script = """
import atexit, os, sys
from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store
def store():
    return open_store(sys.argv[1], Options(timeout=20))
if sys.argv[2] == "exit":
    atexit.register(lambda: store().put("key", b"x"))
    sys.exit()
assert store().read("key") == b"x"
if not os.fork():
    try:
        store().read("key")
    except StorageError as error:
        os._exit("spawn" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
"""
    for case in ("exit", "fork"):
        subprocess.run([sys.executable, "-c", script, s3.url, case], check=True, timeout=120)


def test_an_exit_hook_returns_only_once_obstores_threads_have_left_python(s3):
    """One that is still there when the interpreter ends aborts the process."""
    script = """
import asyncio, atexit, os, sys, threading, time
from jaxckpt.options import Options
from jaxckpt.storage.base import Write
from jaxckpt.storage.locate import open_store
hand_over, inside, seen = asyncio.BaseEventLoop.call_soon_threadsafe, [], []
def slowly(*args, **keywords):
    if not threading.current_thread().name.startswith("Dummy"):  # Python's name for a foreign thread
        return hand_over(*args, **keywords)
    inside.append(1), seen.append(1)
    handle = hand_over(*args, **keywords)
    time.sleep(0.2)
    inside.pop()
    return handle
def hook():
    open_store(sys.argv[1], Options()).queue().write([Write("key", [b"x"])]).result()
    os._exit(bool(inside) or not seen)
asyncio.BaseEventLoop.call_soon_threadsafe = slowly
atexit.register(hook)
sys.exit(2)
"""
    subprocess.run([sys.executable, "-c", script, s3.url], check=True, timeout=120)


def test_a_reply_of_no_stated_length_is_read(monkeypatch):
    class Chunked(Exchange):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n")

    monkeypatch.setenv("no_proxy", HOST)
    with Server(Chunked) as server:
        assert (at(server.url).read("key"), at(server.url).size("key")) == (b"abc", 3)


def test_http_is_read_only_and_cannot_list(web):
    store = at(web.url)
    writes = [
        lambda: put(store, {"key": b"x"}),
        lambda: store.publish("key", b"x", staging="tmp", replace=True),
        lambda: store.delete(["key"]),
    ]
    assert_all_fail(writes, "read-only", errno.EROFS)
    assert store.list() is None
    assert web.proxy.requests == []


def test_http_sends_credentials_headers_and_the_query(web):
    (web.files.root / "key").write_bytes(b"x")
    url = web.url.replace("://", "://me:pass@") + "/?token=abc"
    assert at(url, storage={"headers": {"X-Team": "lab"}}).read("key") == b"x"
    (request,) = web.proxy.requests
    assert request.path == "/key?token=abc"
    assert (request.headers["Authorization"], request.headers["X-Team"]) == ("Basic bWU6cGFzcw==", "lab")


def test_a_server_that_ignores_ranges_is_not_asked_for_each(web):
    web.files.ranges = False
    data = noise(6 * BLOCK)
    (web.files.root / "file").write_bytes(data)
    jobs = [checked_read("file", data[start : start + 9], start) for start in range(0, len(data), BLOCK)]
    run(at(web.url), jobs)
    assert [filled(job) for job in jobs] == [data[job.offset :][:9] for job in jobs]
    assert len(web.proxy.requests) == 1
