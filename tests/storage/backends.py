"""Fixtures that give an empty store on each backend, and short ways to fill one."""

import contextlib
import dataclasses

import numpy as np
import pytest

from jaxckpt.format.chunks import block_crcs
from jaxckpt.options import Options
from jaxckpt.storage.base import Copy, Read, Write
from jaxckpt.storage.locate import open_store
from tests.needs import need_native

# A fixture of tests/servers.py, and an engine if not the default.
BUCKETS = ["s3", "s3 tensorstore", "gcs", "gcs obstore", "azure"]
SERVERS = ["web"]
WRITABLE = ["native", "tensorstore", *BUCKETS]


def open_remote(name, request):
    fixture, _, engine = name.partition(" ")
    return dataclasses.replace(request.getfixturevalue(fixture), engine=engine or "auto")


@pytest.fixture(params=BUCKETS)
def each_bucket(request):
    return open_remote(request.param, request)


@pytest.fixture(params=[*BUCKETS, *SERVERS])
def remote(request):
    return open_remote(request.param, request)


def open_backend(name, request):
    if name in BUCKETS:
        return open_remote(name, request).open(threads=8)
    if name == "native":
        need_native()
    return open_store(request.getfixturevalue("tmp_path") / "store", Options(engine=name))


@pytest.fixture(params=WRITABLE)
def store(request):
    return open_backend(request.param, request)


@pytest.fixture(params=[*WRITABLE, "http", "http with headers", "http without ranges"])
def holding(request):
    """A function from `{key: bytes}` to a store that holds those files."""
    if request.param in WRITABLE:
        writer = reader = open_backend(request.param, request)
    else:
        web = request.getfixturevalue("web")
        web.files.ranges = "without" not in request.param
        storage = {"headers": {"X-Team": "lab"}} if "headers" in request.param else {}
        writer, reader = open_store(web.files.root, Options()), web.open(threads=8, storage=storage)

    def fill(files):
        put(writer, files)
        return reader

    return fill


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def put(store, files):
    with contextlib.closing(store.queue()) as queue:
        return queue.write([Write(key, [data]) for key, data in files.items()]).result()


def run(store, jobs):
    with contextlib.closing(store.queue()) as queue:
        queue.read(jobs).result()


def checked_read(key, data, offset=0, leaf="leaf"):
    """A job that expects `data` at `offset`, and fills a new buffer."""
    return Read(key, offset, len(data), block_crcs(data), [Copy(np.zeros(len(data), np.uint8), 0, ())], leaf)


def filled(job):
    return job.copies[0].destination.tobytes()


def files_of(store):
    return [name for name in store.list() if not name.endswith("/")]
