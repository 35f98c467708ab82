"""safetensors files and indexes, with the real library as the writer."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import jaxckpt
from jaxckpt import CorruptCheckpointError
from jaxckpt.loading.verify import find_faults
from tests.sources.handmade import safetensors_bytes
from tests.sources.reading import assert_same, opened, read_all

TENSORS = {
    "h.0.attn.weight": np.arange(64, dtype=np.float32).reshape(8, 8),
    "h.0/odd key": np.arange(5).astype(ml_dtypes.bfloat16),
    "scalar": np.array(3, np.int64),
    "empty": np.zeros((0, 3), np.float16),
    "mask": np.array([True, False]),
}


def split(folder):
    files = {name: f"model-{1 + i % 2:05}-of-00002.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file({k: v for k, v in TENSORS.items() if files[k] == file}, folder / file, {"format": "np"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def test_a_file_loads_as_a_flat_dict_with_its_keys_as_they_are(tmp_path, engine):
    save_file(TENSORS, tmp_path / "model.safetensors", {"format": "np"})
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert_same(jaxckpt.load(path, options=jaxckpt.Options(engine=engine)), TENSORS)
    assert jaxckpt.inspect(tmp_path).metadata == {"format": "np"}


def test_every_dtype_that_the_library_writes_is_read(tmp_path):
    names = "int8 int16 int32 uint8 uint16 uint32 uint64 float64 complex64 float8_e4m3fn float8_e5m2"
    tensors = {name: np.arange(6).astype(name) for name in names.split()}
    save_file(tensors, tmp_path / "all")
    assert_same(read_all(tmp_path / "all"), tensors)


def test_an_index_joins_its_files(tmp_path):
    split(tmp_path)
    assert_same(read_all(tmp_path), TENSORS)
    assert_same(read_all(tmp_path / "model.safetensors.index.json"), TENSORS)


def test_the_hub_caches_links_are_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    split(blobs)
    for i, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{i}")
        file.rename(blobs / str(i))
    assert_same(jaxckpt.load(snapshot), TENSORS)
    assert_same(read_all(snapshot / "model.safetensors.index.json"), TENSORS)


def test_tensors_are_renamed_selected_cast_and_sharded(tmp_path):
    split(tmp_path)
    columns = NamedSharding(jax.make_mesh((8,), ("x",)), P(None, "x"))
    like = {"h": [{"attn": {"weight": jax.ShapeDtypeStruct((8, 8), "bfloat16", sharding=columns)}}]}
    tree = jaxckpt.load(tmp_path, like, rename=lambda p: p.replace(".", "/"), select="h/0/attn", cast=True)
    assert tree["h"][0]["attn"]["weight"].sharding == columns
    assert_same(tree["h"][0]["attn"]["weight"], TENSORS["h.0.attn.weight"].astype("bfloat16"))


def test_a_missing_file_of_an_index_is_named(tmp_path):
    split(tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"00002-of-00002\.safetensors is missing"):
        opened(tmp_path)


@pytest.mark.parametrize("file", ["../outside", "a/../../outside", "..\\outside", "{}/outside", "C:/x", ""])
def test_an_index_cannot_lead_outside_its_folder(file, tmp_path):
    save_file({"w": np.ones(1)}, tmp_path / "outside")
    (tmp_path / "model/a").mkdir(parents=True)
    index = {"weight_map": {"w": file.format(tmp_path)}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CorruptCheckpointError, match="not a path inside the checkpoint"):
        opened(tmp_path / "model")


def tensor(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": tensor([8], 0, 8), "b": tensor([8], 0, 8)}, "overlap"),
        ({"a": tensor([4], 4, 8)}, "gap"),
        ({"a": tensor([4], 0, 4)}, "4 bytes after its last tensor"),
        ({"a": tensor([16], -8, 8)}, "overlap"),
        ({"a": tensor([9], 0, 8)}, "its shape needs 9"),
        ({"a": tensor([2**40], 0, 2**40)}, "truncated"),
        ({"a": tensor([0, 2**62], 0, 0)}, "over the limit"),
        ({"a": tensor([-2, -4], 0, 8)}, "for the shape"),
        ({"a": tensor([16], 0, 8, "F4")}, "'F4', which jaxckpt does not read"),
        ({"a": tensor([8], 0, 8, 3)}, r"is malformed \(the dtype of 'a' is 3, and should be of type str\)"),
        (b'{"a": 1, "a": 2}', "same key twice"),
        (b'{"a": ' + b"[" * 10**5, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_false_header_is_refused(header, cause, tmp_path):
    (tmp_path / "file").write_bytes(safetensors_bytes(header, bytes(8)))
    with pytest.raises(CorruptCheckpointError, match=cause):
        opened(tmp_path / "file")


def test_a_file_that_shrank_after_it_was_opened_is_not_called_damaged(tmp_path):
    save_file({"a": np.ones(4), "b": np.ones(4)}, tmp_path / "file")
    source = opened(tmp_path / "file")
    assert not source.checksummed and find_faults(source, jaxckpt.Options()) == []
    (tmp_path / "file").write_bytes((tmp_path / "file").read_bytes()[:-1])
    with pytest.raises(jaxckpt.StorageError, match="overwritten"):
        find_faults(source, jaxckpt.Options())


def write_shards(folder, index, shards, weight_map):
    for name, tensors in shards.items():
        save_file({key: np.array(value) for key, value in tensors.items()}, folder / name)
    (folder / index).write_text(json.dumps({"weight_map": weight_map}))


def test_what_the_index_omits_is_loaded_and_it_decides_between_two_of_a_name(tmp_path):
    one, two, three = (f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))
    shards = {one: {"a": 1, "b": -1}, two: {"a": -1, "b": 2, "extra": 3}, three: {"draft": 4}}
    write_shards(tmp_path, "model.safetensors.index.json", shards, {"b": two, "a": one})
    assert list(jaxckpt.load(tmp_path).items()) == [("b", 2), ("a", 1), ("extra", 3), ("draft", 4)]
    write_shards(tmp_path, "model.safetensors.index.json", shards, {"extra": two, "a": one})
    with pytest.raises(CorruptCheckpointError, match="does not say whether 'b' is in"):
        jaxckpt.load(tmp_path)


@pytest.mark.parametrize("name", ["model.fp16-0000{}-of-00002", "model-0000{}-of-00002.fp16"])
def test_a_variant_loads_by_its_index_or_its_folder(tmp_path, name):
    one, two = (name.format(n) + ".safetensors" for n in (1, 2))
    index = "model.safetensors.index.fp16.json"
    write_shards(tmp_path, index, {one: {"a": 1}, two: {"b": 2}}, {"a": one, "b": two})
    assert jaxckpt.load(tmp_path) == jaxckpt.load(tmp_path / index) == {"a": 1, "b": 2}
    save_file({"a": np.array(5)}, tmp_path / "diffusion_pytorch_model.safetensors")
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="several"):
        jaxckpt.load(tmp_path)
