"""A conversion stays within the memory limit, replaces nothing unasked, and appears whole or not at all."""

import errno
import itertools
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import tensorstore
import zarr

import jaxckpt
from jaxckpt import Options
from jaxckpt.converting import to_safetensors
from jaxckpt.storage.locate import open_store
from tests.rig import MIB, assert_holds, mesh_of, on, ramp, watching

TARGETS = [
    ("jaxckpt", "out"),
    ("zarr", "out"),
    ("orbax", "out"),
    ("safetensors", "out"),
    ("safetensors", "out.safetensors"),
]
targets = pytest.mark.parametrize(("format", "name"), TARGETS)
TREE = {"a": ramp(200, 256), "b": {"c": -ramp(200, 256)}, "z": ramp(200, 256) + 1}
TIGHT = Options(memory_limit=MIB, pack_below=0)


@pytest.fixture
def source(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(to_safetensors, "FILE_BYTES", 2**18)
    path = tmp_path_factory.mktemp("source")
    jaxckpt.save(path, TREE, options=TIGHT)
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large")
    # Its shards' extents are prime, so chunks that followed them would be far over the limit.
    jaxckpt.save(
        path / "in", {"w": on(mesh_of(x=2), ramp(2 * 1_000_003 * 3).reshape(3, -1) % 2048, None, "x")}
    )
    yield path / "in"
    shutil.rmtree(path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@targets
def test_a_leaf_larger_than_the_limit_streams(tmp_path, source, large, format, name, engine):
    options = Options(memory_limit=8 * MIB, engine=engine)
    jaxckpt.convert(source, tmp_path / "imports" / name, format=format, options=options)
    tracemalloc.start()
    try:
        jaxckpt.convert(large, tmp_path / name, format=format, dtype="float16", options=options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < options.memory_limit
    group = zarr.open_group(tmp_path / name) if format == "zarr" else jaxckpt.open_zarr(tmp_path / name)
    assert_holds(group["w"][0, :2000], ramp(2000, dtype="f2"))
    assert_holds(group["w"][2, -2000:], (np.arange(6_000_018 - 2000, 6_000_018) % 2048).astype("f2"))
    shutil.rmtree(tmp_path)


@targets
@pytest.mark.parametrize("occupant", ["file", "folder", "itself"])
def test_an_existing_destination_is_refused_and_untouched(tmp_path, source, format, name, occupant):
    if occupant == "itself":
        jaxckpt.convert(source, tmp_path / name, format=format)
    else:
        file = tmp_path / name / "other.safetensors" if occupant == "folder" else tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(jaxckpt.CheckpointExistsError, match="already exists"):
        jaxckpt.convert(source, tmp_path / name, format=format)
    assert contents(tmp_path) == before


@targets
def test_a_damaged_source_leaves_nothing(tmp_path, source, format, name):
    max(source.glob("*/arrays/z/c.*")).unlink()
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Leaf z"):
        jaxckpt.convert(source, tmp_path / name, format=format, options=TIGHT)
    assert contents(tmp_path) == {}


@targets
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failure_to_publish_any_file_leaves_nothing(tmp_path, source, format, name, error, monkeypatch):
    if format == "jaxckpt" and isinstance(error, KeyboardInterrupt):
        error = OSError(errno.EIO, "broken")  # an interrupted commit keeps its attempt, as in a save
    link = os.link
    for failing in itertools.count():
        calls = itertools.count()

        def faulty(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            link(*paths)

        monkeypatch.setattr(os, "link", faulty)
        try:
            jaxckpt.convert(source, tmp_path / name, format=format)
            break
        except (jaxckpt.StorageError, KeyboardInterrupt):
            assert contents(tmp_path) == {}
    assert failing == {"safetensors": 4 if name == "out" else 1}.get(format, 1)


@targets
def test_nothing_looks_whole_until_the_end(tmp_path, source, format, name):
    looks = []

    def look(jobs):
        with pytest.raises(jaxckpt.CheckpointNotFoundError):
            jaxckpt.inspect(tmp_path / name)
        looks.append(format != "jaxckpt" and (tmp_path / name).exists())

    with watching(read=look, write=look):
        jaxckpt.convert(source, tmp_path / name, format=format, options=TIGHT)
    assert len(looks) > 5 and not any(looks)
    assert os.listdir(tmp_path) == [name] and not [
        *tmp_path.rglob("*.partial"),
        *tmp_path.rglob(".unfinished*"),
    ]


def test_a_dead_attempt_does_not_block_a_retry(tmp_path, source):
    (tmp_path / f"data-{'0' * 24}").mkdir()
    (tmp_path / ".DS_Store").touch()
    jaxckpt.convert(source, tmp_path)
    jaxckpt.verify(tmp_path)


@targets
def test_a_source_that_is_overwritten_meanwhile_is_not_mixed(tmp_path, source, format, name):
    reads = itertools.count()

    def overwrite(jobs):
        if next(reads) == 5:
            jaxckpt.save(source, {"new": ramp(3)}, overwrite=True)

    with watching(read=overwrite):
        jaxckpt.convert(source, tmp_path / name, format=format, options=TIGHT)
    group = zarr.open_group(tmp_path / name) if format == "zarr" else jaxckpt.open_zarr(tmp_path / name)
    assert list(group) == ["new"]


def test_every_format_goes_to_a_bucket_and_back(tmp_path, bucket):
    jaxckpt.save(tmp_path / "in", TREE)
    jaxckpt.convert(tmp_path / "in", f"{bucket.url}/own")
    jaxckpt.convert(f"{bucket.url}/own", f"{bucket.url}/zarr", format="zarr")
    jaxckpt.convert(f"{bucket.url}/own", f"{bucket.url}/split", format="safetensors", options=TIGHT)
    jaxckpt.convert(f"{bucket.url}/split", f"{bucket.url}/one.safetensors", format="safetensors")
    store = open_store(bucket.url, Options())
    assert len(store.list("split")) == 4 and all(
        store.size(f"split/{n}") < MIB / 4 for n in store.list("split")
    )
    assert_holds(safetensors.numpy.load(store.read("one.safetensors"))["b/c"], TREE["b"]["c"])
    spec = {"driver": "gcs", "bucket": store.client.endpoint.bucket, "path": f"{store.path}/zarr/z/"}
    if bucket.url.startswith("s3"):
        spec |= {"driver": "s3", "endpoint": bucket.proxy.url, "aws_region": "us-east-1"}
        spec["aws_credentials"] = {"type": "environment"}
    array = tensorstore.open({"driver": "zarr3", "kvstore": spec}).result()
    assert_holds(array.read().result(), TREE["z"])
    for name in ("own", "zarr", "one.safetensors"):
        with pytest.raises(jaxckpt.CheckpointExistsError):
            jaxckpt.convert(tmp_path / "in", f"{bucket.url}/{name}", format="safetensors")


@pytest.mark.parametrize(
    ("name", "limit", "words"), [("m.safetensors", MIB, "give a new folder"), ("m", 9999, "Leaf a")]
)
def test_a_file_too_large_for_a_bucket_is_refused(source, s3, name, limit, words):
    with pytest.raises(jaxckpt.UnsupportedTypeError, match=words):
        jaxckpt.convert(source, f"{s3.url}/{name}", format="safetensors", options=Options(memory_limit=limit))
    assert open_store(s3.url, Options()).list() == []


def test_on_a_bucket_a_refusal_leaves_nothing_and_a_lost_reply_is_harmless(source, s3):
    s3.proxy.inject(403, methods=["PUT"], path="00003-of", times=1)
    with pytest.raises(jaxckpt.StorageError):
        jaxckpt.convert(source, s3.url, format="safetensors")
    assert open_store(s3.url, Options()).list() == []
    lost = s3.proxy.inject("lose reply", methods=["PUT"], path="index.json", times=1)
    jaxckpt.convert(source, s3.url, format="safetensors")
    assert lost.fired.is_set()
    assert_holds(jaxckpt.load(s3.url, to="numpy")["z"], TREE["z"])


def test_a_tree_that_no_reader_would_accept_is_refused(tmp_path):
    tree = ramp(2)
    for _ in range(90):
        tree = {"key": tree}
    jaxckpt.save(tmp_path / "in", tree)
    with pytest.raises(jaxckpt.UnsupportedTypeError, match="nests more than 100 deep"):
        jaxckpt.convert(tmp_path / "in", tmp_path / "out", rename={"": "/".join("a" * 20)})
    assert os.listdir(tmp_path) == ["in"]
