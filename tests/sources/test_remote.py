"""The other formats on buckets and web servers, by ranged reads."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import save_file

import jaxckpt
from jaxckpt.options import Options
from jaxckpt.storage.base import Write
from jaxckpt.storage.locate import open_store
from tests.sources.handmade import orbax_array
from tests.sources.reading import SAMPLES, assert_same, opened, read_all
from tests.sources.test_safetensors import TENSORS, split


def upload(folder, url):
    files = [file for file in folder.rglob("*") if file.is_file()]
    queue = open_store(url, Options()).queue()
    try:
        queue.write(
            [Write(file.relative_to(folder).as_posix(), [file.read_bytes()]) for file in files]
        ).result()
    finally:
        queue.close()


@pytest.mark.parametrize(
    "name", ["0.2.7_ocdbt", "0.5.3_noocdbt", "0.6.4_zarr3", "0.5.3_mgr/3", "0.6.4_mgr/3"]
)
def test_orbax_loads_from_a_server_that_cannot_list(name, web):
    shutil.copytree(SAMPLES / name, web.files.root / "c")
    assert_same(read_all(f"{web.url}/c"), read_all(SAMPLES / name))


def test_an_index_and_its_files_load_from_a_server(web):
    (web.files.root / "a 100%").mkdir()
    split(web.files.root / "a 100%")
    for path in ("", "/model.safetensors.index.json"):
        assert_same(jaxckpt.load(f"{web.url}/a%20100%25{path}"), TENSORS)
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="no checkpoint at"):
        opened(f"{web.url}/absent")


def test_every_format_loads_from_a_bucket(bucket, tmp_path):
    value = np.random.default_rng(0).random((4, 2**14))
    shutil.copytree(SAMPLES / "0.6.4_mgr", tmp_path / "run")
    orbax_array(tmp_path / "files", value, [2, 2**14])
    (tmp_path / "split").mkdir()
    split(tmp_path / "split")
    (tmp_path / "flax").write_bytes(serialization.to_bytes(TENSORS))
    upload(tmp_path, bucket.url)
    for name in ("run/3", "files", "split", "flax"):
        assert_same(read_all(f"{bucket.url}/{name}", memory_limit=2**20), read_all(tmp_path / name))
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="steps are 3"):
        opened(f"{bucket.url}/run")


@pytest.mark.parametrize("format", ["safetensors", "flax", "orbax"])
def test_only_the_selected_leaves_are_downloaded(format, web):
    rng = np.random.default_rng(0)
    tree = {"a": rng.random(2**19), "b": rng.random(1000), "c": rng.random(2**19)}
    path = web.files.root / "c"
    if format == "safetensors":
        save_file(tree, path)
    elif format == "flax":
        path.write_bytes(serialization.to_bytes(tree))
    else:
        ocp.PyTreeCheckpointer().save(path, tree)
    assert_same(jaxckpt.load(f"{web.url}/c", select="b"), {"b": tree["b"]})
    assert sum(request.received for request in web.proxy.requests) < tree["a"].nbytes


def test_many_small_orbax_chunks_share_requests(web):
    value = np.random.default_rng(0).random((300, 512))
    orbax_array(web.files.root / "c", value, [1, 512], database={})
    assert_same(read_all(f"{web.url}/c"), {"w": value})
    assert len(web.proxy.requests) < 60
