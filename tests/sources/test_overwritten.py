"""A checkpoint in another format that is overwritten during a read gives one version."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import save_file

import jaxckpt
from tests.sources.test_remote import upload
from tests.sources.test_safetensors import write_shards

TIGHT = jaxckpt.Options(memory_limit=2**21)


def orbax(path, tree, ocdbt):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt)) as checkpointer:
        checkpointer.save(path, tree, force=True)


def shards(path, tree):
    path.mkdir(exist_ok=True)
    files = {key: f"{key}.safetensors" for key in tree}
    write_shards(path, "model.safetensors.index.json", {files[k]: {k: tree[k]} for k in tree}, files)


def npz(path, tree):
    with path.open("wb") as file:
        np.savez(file, **tree)


WRITERS = {
    "safetensors": lambda path, tree: save_file(tree, path),
    "shards": shards,
    "flax": lambda path, tree: path.write_bytes(serialization.to_bytes(tree)),
    "npz": npz,
    "orbax": lambda path, tree: orbax(path, tree, False),
    "ocdbt": lambda path, tree: orbax(path, tree, True),
}


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("how", ["load", "convert", "load from a bucket"])
def test_the_read_starts_again(tmp_path, request, format, how):
    url, done = request.getfixturevalue("s3").url if "bucket" in how else None, []

    def write(value):
        WRITERS[format](tmp_path / "c", {f"l{i}": np.full(2**18, value, np.int32) for i in range(4)})
        if url:
            upload(tmp_path, url)

    def overwrite_once(x):
        if x.any() and not done:
            done.append(write(2))
        return x

    write(1)
    arguments = {"transform": {"*": overwrite_once}, "options": TIGHT}
    if how == "convert":
        jaxckpt.convert(tmp_path / "c", tmp_path / "out", **arguments)
        loaded = jaxckpt.load(tmp_path / "out")
    else:
        loaded = jaxckpt.load(f"{url or tmp_path}/c", **arguments)
    assert done and np.unique(list(loaded.values())).tolist() == [2]


def test_an_open_zarr_view_raises(tmp_path):
    save_file({"w": np.ones(4)}, tmp_path / "old")
    save_file({"w": np.zeros(4)}, tmp_path / "new")
    view = jaxckpt.open_zarr(tmp_path / "old")
    shutil.move(tmp_path / "new", tmp_path / "old")
    with pytest.raises(jaxckpt.StorageError, match="overwritten"):
        view["w"][:]
