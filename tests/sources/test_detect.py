"""Formats are told by content, and a path that is no checkpoint gets its cause."""

import itertools
import pickle
import re
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from flax import serialization
from safetensors.numpy import save as safetensors_bytes

import jaxckpt
from jaxckpt import CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.sources.names import folder_format, step_of
from tests.sources.reading import SAMPLES, assert_same, opened, read_all, sample

TREE = {"w": np.arange(600, dtype=np.float32)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 352824413\n"


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["data-0/", "manifest.msgpack", "model.safetensors"], "jaxckpt"),
        ([".DS_Store", "_METADATA"], "orbax"),
        (["checkpoint"], "orbax"),
        (["_CHECKPOINT_METADATA", "config/", "config/metadata"], "orbax"),
        (["default/", "default/_METADATA"], "orbax"),
        (["config.json", "model.safetensors"], "safetensors"),
        (["model-00001-of-00002.safetensors", "model.safetensors.index.json"], "safetensors"),
        (["model-00001-of-00002.safetensors"], None),
        (["._model.safetensors", ".DS_Store", "notes.txt"], None),
        (["3/", "3/_METADATA", "checkpoint_4/", "checkpoint_4/checkpoint"], None),
        (["best/", "best/_CHECKPOINT_METADATA", "best/_METADATA"], None),
        (["state.orbax-checkpoint-tmp/", "state.orbax-checkpoint-tmp/_METADATA"], None),
        (["checkpoint/", "checkpoint/manifest.msgpack"], None),
        (["checkpoint", "model.ckpt.data-00000-of-00001", "model.ckpt.index"], None),
        ([], None),
    ],
)
def test_a_listing_shows_the_format(names, found):
    assert folder_format(names) == found


def test_a_name_shows_the_step():
    steps = {"3": 3, "0003": 3, "0": 0, "checkpoint_3": 3, "my_run_12/": 12}
    others = [
        "3.orbax-checkpoint-tmp",
        "3.orbax-checkpoint-tmp-17",
        "3.partial_save",
        "-3",
        "3.5",
        "v3",
        "٣",
        "",
    ]
    assert {name: step_of(name) for name in [*steps, *others]} == steps | dict.fromkeys(others)


def test_a_files_name_does_not_matter(tmp_path):
    (tmp_path / "a.msgpack").write_bytes(safetensors_bytes(TREE))
    (tmp_path / "b.safetensors").write_bytes(serialization.to_bytes(TREE))
    (tmp_path / "c.json").write_bytes(safetensors_bytes(TREE))
    for name, format in (("a.msgpack", "safetensors"), ("b.safetensors", "flax"), ("c.json", "safetensors")):
        assert opened(tmp_path / name).format == format
        assert_same(read_all(tmp_path / name), TREE)


@pytest.mark.parametrize("name", ["0.6.4_default", "0.5.3_mgr/3"])
def test_stray_files_change_nothing(name, tmp_path):
    path = sample(name, tmp_path)
    (path / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "._METADATA", "README.md", ".ipynb_checkpoints/metadata"):
        (path / stray).write_bytes(b"\0stray")
    assert_same(read_all(path), read_all(SAMPLES / name))


def test_a_run_directory_lists_its_committed_steps(tmp_path):
    for step in (100, 20):
        jaxckpt.save(tmp_path / str(step), TREE)
    (tmp_path / "300" / f"data-{'0' * 24}").mkdir(parents=True)
    with pytest.raises(CheckpointNotFoundError, match=r"(?s)run directory.*steps are 20, 100\..*100\. In Py"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["0.5.3_mgr", "0.6.4_mgr"])
def test_an_orbax_run_directory_lists_its_steps(name):
    with pytest.raises(CheckpointNotFoundError, match=r"run directory.*steps are 3\."):
        opened(SAMPLES / name)


def test_a_folder_of_flax_steps_lists_them(tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(TREE))
    with pytest.raises(CheckpointNotFoundError, match=r"(?s)steps are 9, 10\..*checkpoint_10\.$"):
        opened(tmp_path)


def test_a_folder_above_checkpoints_names_them(tmp_path):
    jaxckpt.save(tmp_path / "final", TREE)
    with pytest.raises(CheckpointNotFoundError, match="holds some: final"):
        opened(tmp_path)


def test_an_unfinished_save_says_so(tmp_path):
    jaxckpt.save(tmp_path / "ours", TREE)
    (tmp_path / "ours/manifest.msgpack").unlink()
    sample("0.6.4_default", tmp_path).rename(tmp_path / "7.orbax-checkpoint-tmp-0")
    in_place = sample("0.6.4_default", tmp_path)
    (in_place / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    (tmp_path / "split").mkdir()
    (tmp_path / "split/model-00001-of-00002.safetensors").write_bytes(safetensors_bytes(TREE))
    for name in ("ours", "7.orbax-checkpoint-tmp-0", "7", in_place.name, "split"):
        with pytest.raises(CheckpointNotFoundError, match="unfinished save"):
            opened(tmp_path / name)
    (in_place / "commit_success.txt").touch()
    assert opened(in_place).format == "orbax"


def test_a_part_of_a_checkpoint_points_to_the_whole(tmp_path):
    jaxckpt.save(tmp_path / "ours", TREE)
    (data,) = (tmp_path / "ours").glob("data-*")
    for part in (tmp_path / "ours/manifest.msgpack", data, data / "packs"):
        with pytest.raises(CheckpointNotFoundError, match=r"(?s)only a part.*ours\.$"):
            opened(part)
    for part in ("_METADATA", "ocdbt.process_0"):
        with pytest.raises(CheckpointNotFoundError, match=r"(?s)only a part.*4_default\.$"):
            opened(SAMPLES / "0.6.4_default" / part)


def test_a_missing_path_suggests_near_names(tmp_path):
    for name in ("baseline", "100", "200", "300", "900"):
        (tmp_path / name).mkdir()
    with pytest.raises(CheckpointNotFoundError, match=r"Did you mean baseline\?"):
        opened(tmp_path / "baselin")
    with pytest.raises(CheckpointNotFoundError, match=r"Did you mean 200 or 300 or 100\?"):
        opened(tmp_path / "210")
    with pytest.raises(CheckpointNotFoundError, match="it is empty"):
        opened(tmp_path / "baseline")
    with pytest.raises(CheckpointNotFoundError, match=r"no\\x1bwhere\.\nCheck the path"):
        opened(tmp_path / "absent/no\x1bwhere")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS, "Git LFS pointer"),
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (safetensors_bytes(TREE)[:-1], "truncated"),
        (safetensors_bytes(TREE)[:20], "truncated"),
    ],
    ids=["lfs", "empty", "page", "cut in data", "cut in header"],
)
def test_a_bad_download_says_what_it_is(content, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(CorruptCheckpointError, match=rf"model\.safetensors .*{cause}"):
            opened(path)


@pytest.mark.parametrize("file", ["_METADATA", "manifest.ocdbt", "d/c02a161c50dd33337816b78d69f2e8f8"])
def test_an_lfs_pointer_in_an_orbax_checkpoint_says_so(file, tmp_path):
    path = sample("0.6.4_default", tmp_path)
    (path / file).write_bytes(LFS)
    with pytest.raises(CorruptCheckpointError, match=f"{file} is a Git LFS pointer"):
        opened(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", [0, 2, 5, "zip"])
def test_a_pickle_is_named_and_never_opened(protocol, tmp_path):
    path, trap = tmp_path / "pytorch_model.bin", {"w": Trap(tmp_path / "sprung")}
    if protocol == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(trap))
    else:
        path.write_bytes(pickle.dumps(trap, protocol))
    for given in (path, tmp_path):
        with pytest.raises(CorruptCheckpointError, match="never opens pickles"):
            opened(given)
    assert not (tmp_path / "sprung").exists()


def unread_files(folder):
    with h5py.File(folder / "tf_model.h5", "w") as file:
        file["w"] = TREE["w"]
    with zipfile.ZipFile(folder / "net.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(folder / "tf_model.h5", "model.weights.h5")
    with zipfile.ZipFile(folder / "pytorch_model-00001-of-00001.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    index = '{"weight_map": {"w": "pytorch_model-00001-of-00001.bin"}}'
    (folder / "pytorch_model.bin.index.json").write_text(index)
    (folder / "net.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    (folder / "net.onnx").write_bytes(b"\x08\x09\x12\x07pytorch")
    (folder / "step_100").mkdir()
    (folder / "step_100/.metadata").write_bytes(pickle.dumps({}))
    shutil.copy(folder / "pytorch_model-00001-of-00001.bin", folder / "step_100/__0_0.distcp")
    return {
        "tf_model.h5": "HDF5", "net.keras": "Keras", "pytorch_model-00001-of-00001.bin": "PyTorch",
        "pytorch_model.bin.index.json": "PyTorch", "net.gguf": "GGUF", "net.onnx": "ONNX", "step_100": "DCP",
    }  # fmt: skip


def test_a_format_that_is_not_read_is_named_and_not_called_damaged(tmp_path_factory, tmp_path):
    for name, format in unread_files(tmp_path).items():
        alone = tmp_path_factory.mktemp("alone")
        (shutil.copytree if (tmp_path / name).is_dir() else shutil.copy)(tmp_path / name, alone / name)
        for path, read in itertools.product((tmp_path / name, alone), (jaxckpt.load, jaxckpt.verify)):
            with pytest.raises(CorruptCheckpointError, match=format) as caught:
                read(path)
            assert not re.search("damaged|unfinished|download", str(caught.value))


def test_an_export_beside_the_steps_does_not_hide_their_run(tmp_path):
    jaxckpt.save(tmp_path / "1", TREE)
    jaxckpt.convert(tmp_path / "1", tmp_path / "model.safetensors", format="safetensors")
    with pytest.raises(CheckpointNotFoundError, match="run directory"):
        opened(tmp_path)


def test_an_unknown_file_lists_the_formats(tmp_path):
    np.save(tmp_path / "w.npy", TREE["w"])
    with pytest.raises(CorruptCheckpointError, match=r"(?s)not in a known format.*safetensors"):
        opened(tmp_path / "w.npy")
    with pytest.raises(CheckpointNotFoundError, match=r"which holds w\.npy"):
        opened(tmp_path)


def test_reading_imports_none_of_the_libraries_that_wrote_the_files(tmp_path):
    (tmp_path / "a").write_bytes(safetensors_bytes(TREE))
    (tmp_path / "b").write_bytes(serialization.to_bytes(TREE))
    script = (
        "import sys, jaxckpt\n"
        "for path in sys.argv[1:]:\n"
        "    assert jaxckpt.inspect(path).leaves\n"
        "    jaxckpt.verify(path)\n"
        "assert not {'jax', 'flax', 'orbax', 'safetensors'} & sys.modules.keys()\n"
    )
    paths = [tmp_path / "a", tmp_path / "b", SAMPLES / "0.6.4_zarr3"]
    subprocess.run([sys.executable, "-c", script, *paths], check=True, cwd=SAMPLES.parents[3])
