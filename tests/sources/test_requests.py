"""How many requests the other formats take, how many are in flight at once, and storage that refuses some."""

import contextlib
import datetime
import errno
import functools
import shutil
import threading
import time

import numpy as np
import obstore
import pytest
from flax import serialization
from obstore.store import S3Store
from safetensors.numpy import save as safetensors_bytes

import jaxckpt
from jaxckpt import StorageError
from tests.sources.handmade import orbax_array
from tests.sources.reading import SAMPLES, assert_same, opened, read_all, read_boxes
from tests.sources.test_remote import upload
from tests.sources.test_safetensors import TENSORS, split


@contextlib.contextmanager
def waves(proxy, quiet):
    """Holds requests until none has come for `quiet` seconds, and gives the size of each such wave."""
    sizes, admit, lock = [0], proxy.admit, threading.Condition()

    def gathering(request):
        with lock:
            wave, sizes[-1] = len(sizes), sizes[-1] + 1
            mine = sizes[-1]
        time.sleep(quiet)
        with lock:
            if len(sizes) == wave and sizes[-1] == mine:
                sizes.append(0)
                lock.notify_all()
            lock.wait_for(lambda: len(sizes) > wave)
        return admit(request)

    proxy.admit = gathering
    try:
        yield sizes
    finally:
        proxy.admit = admit


def assert_round_trips(proxy, work, *, most=None, widest=(1, 1000)):
    """`work` takes at most `most` round trips, and the number of requests in the widest is in that range.

    A busy machine can split a wave but never join two, so a try that falls short is repeated more slowly.
    """
    for quiet in (0.1, 0.5, 2):
        proxy.requests.clear()
        with waves(proxy, quiet) as sizes:
            work()
        assert max(sizes) <= widest[1], sizes
        if max(sizes) >= widest[0] and (most is None or len(sizes) - 1 <= most):
            return
    pytest.fail(f"the round trips had {sizes[:-1]} requests")


@pytest.mark.parametrize("zarr3", [False, True])
def test_one_large_orbax_chunk_is_fetched_in_parallel_within_the_limit(zarr3, web):
    value = np.random.default_rng(0).integers(0, 2**31, 3 * 2**20, dtype=np.int32)
    orbax_array(web.files.root / "c", value, [len(value)], zarr3=zarr3, database={})

    def read(source):
        assert_same(read_boxes(source, 0, [((0, len(value)),)])[0], value)

    for limit, widest in ((2**27, (6, 16)), (2**24, (1, 1))):  # the requests are of 1 MiB
        source = opened(f"{web.url}/c", memory_limit=limit)
        assert_round_trips(web.proxy, functools.partial(read, source), widest=widest)
        assert sum(request.received for request in web.proxy.requests) < 1.01 * value.nbytes


@pytest.mark.parametrize("codec", ["zstd", None])
def test_the_start_of_a_large_orbax_chunk_is_fetched_alone(codec, web):
    value = np.random.default_rng(0).integers(0, 2**31, 2**21, dtype=np.int32)
    source = opened(f"{web.url}/{orbax_array(web.files.root / 'c', value, [2**21], codec=codec).name}")
    assert_same(read_boxes(source, 0, [((0, 2**18),)])[0], value[: 2**18])
    assert sum(request.received for request in web.proxy.requests) < value.nbytes / 3


def test_small_flax_arrays_share_requests(web):
    rng = np.random.default_rng(0)
    tree = {f"w{n}": rng.random(rng.integers(9_000, 18_000)) for n in range(150)}
    (web.files.root / "c").write_bytes(serialization.to_bytes(tree))
    assert_same(jaxckpt.load(f"{web.url}/c"), tree)
    assert len(web.proxy.requests) < 30


def test_the_headers_of_large_flax_arrays_are_fetched_in_parallel_and_the_arrays_are_not(s3, tmp_path):
    layer = {"kernel": np.zeros(2**21 + 8, np.uint8), "bias": np.zeros(999, np.uint8)}
    (tmp_path / "c").write_bytes(serialization.to_bytes({f"layer_{n}": layer for n in range(24)}))
    upload(tmp_path, s3.url)

    def inspect():
        assert len(jaxckpt.inspect(f"{s3.url}/c").leaves) == 48

    assert_round_trips(s3.proxy, inspect, most=14, widest=(8, 1000))
    assert sum(request.received for request in s3.proxy.requests) < 2**21


def refuse_all_but(proxy, allowed):
    admit = proxy.admit
    proxy.admit = lambda request: admit(request) or (None if allowed(request.path) else 403)


@pytest.mark.parametrize("encode", [safetensors_bytes, serialization.to_bytes])
def test_a_presigned_url_loads(encode, web):
    tree = {"w": np.arange(20_000)}
    (web.files.root / "c").write_bytes(encode(tree))
    refuse_all_but(web.proxy, lambda path: path == "/c?Signature=right")
    assert_same(jaxckpt.load(f"{web.url}/c?Signature=right"), tree)
    with pytest.raises(StorageError) as caught:
        jaxckpt.load(f"{web.url}/c?Signature=wrong")
    assert caught.value.errno == errno.EACCES


def test_a_bucket_without_list_permission_loads_and_its_refusals_are_not_absence(s3, tmp_path):
    for name in ("0.6.4_mgr", "0.5.3_noocdbt", "0.2.7_ocdbt"):
        shutil.copytree(SAMPLES / name, tmp_path / name)
    (tmp_path / "split").mkdir()
    split(tmp_path / "split")
    upload(tmp_path, s3.url)
    # S3 then refuses listings, and answers 403 for a key that it lacks.
    folder = s3.url.removeprefix("s3:/")
    keys = {f"{folder}/{file.relative_to(tmp_path)}" for file in tmp_path.rglob("*") if file.is_file()}
    refuse_all_but(s3.proxy, keys.__contains__)
    for name in (
        "0.6.4_mgr/3",
        "0.5.3_noocdbt",
        "0.2.7_ocdbt",
        "split",
        "split/model.safetensors.index.json",
    ):
        assert_same(read_all(f"{s3.url}/{name}"), read_all(tmp_path / name))

    keys -= {f"{folder}/0.5.3_noocdbt/p.w/1.0", f"{folder}/0.6.4_mgr/3/default/manifest.ocdbt"}
    keys -= {key for key in keys if "00002-of" in key}
    for name in ("absent", "0.5.3_noocdbt", "0.6.4_mgr/3", "split"):
        with pytest.raises(StorageError) as caught:
            read_all(f"{s3.url}/{name}")
        assert caught.value.errno == errno.EACCES


def test_a_mistyped_path_lists_only_the_names_beside_it(s3, tmp_path):
    for n in range(60):
        (file := tmp_path / f"baseline/100/data/{n}").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"x")
    upload(tmp_path, s3.url)
    s3.proxy.requests.clear()
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="Did you mean baseline"):
        opened(f"{s3.url}/baselin")
    assert len(s3.proxy.requests) <= 6 and max(request.received for request in s3.proxy.requests) < 2000


def test_opening_reads_each_small_file_once(s3, tmp_path):
    for name in ("0.6.4_mgr", "0.5.3_agg"):
        shutil.copytree(SAMPLES / name, tmp_path / name)
    (tmp_path / "split").mkdir()
    split(tmp_path / "split")
    (tmp_path / "flax").write_bytes(serialization.to_bytes(TENSORS))
    upload(tmp_path, s3.url)
    for name in ("0.6.4_mgr/3", "0.5.3_agg", "split/model.safetensors.index.json", "split", "flax"):
        s3.proxy.requests.clear()
        opened(f"{s3.url}/{name}")
        # A file's version is asked for with its first byte.
        paths = [request.path for request in s3.proxy.requests if request.received != 1]
        assert sorted(paths) == sorted(set(paths)), name


def test_an_orbax_steps_metadata_takes_few_round_trips(s3):
    upload(SAMPLES / "0.6.4_mgr/3", s3.url)
    assert_round_trips(s3.proxy, lambda: opened(s3.url), most=7)


def test_a_presigned_url_loads_from_minio(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_SESSION_TOKEN")  # an empty one would be signed too
    (tmp_path / "c").write_bytes(safetensors_bytes(tree := {"w": np.arange(20_000)}))
    upload(tmp_path, s3.url)
    bucket = S3Store.from_url(s3.url, endpoint=s3.proxy.url, client_options={"allow_http": True})
    assert_same(jaxckpt.load(obstore.sign(bucket, "GET", "c", datetime.timedelta(minutes=5))), tree)


def test_a_long_runs_directory_is_not_listed_step_by_step(s3, tmp_path):
    for step in range(60):
        (tmp_path / str(step)).mkdir()
        (tmp_path / f"{step}/manifest.msgpack").write_bytes(b"x")
    upload(tmp_path, s3.url)
    s3.proxy.requests.clear()
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match=r"steps are 0, 1, 2, .*51 more.* 59\."):
        opened(s3.url)
    assert len(s3.proxy.requests) <= 20
