"""What each format gets, as its own library reads it."""

import json
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import zarr
from flax import nnx, serialization
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import Options
from jaxckpt.converting import to_safetensors
from jaxckpt.sources.safetensors import DTYPES as CODES
from jaxckpt.zarr_view import dtypes
from tests.rig import MIB, assert_holds, mesh_of, on, ramp, watching
from tests.sources.reading import sample
from tests.strategies import DTYPES, Colour, assert_same, random_array, trees

FORMATS = ["jaxckpt", "zarr", "safetensors"]


class Tied(nnx.Module):
    def __init__(self):
        self.embed = self.head = nnx.Param(jnp.arange(6.0))


def converted(folder, tree, format, name="out", metadata=None, **arguments):
    jaxckpt.save(folder / "in", tree, metadata=metadata)
    jaxckpt.convert(folder / "in", folder / name, format=format, **arguments)
    return folder / name


def read(path, format):
    """Arrays by name, by the format's own library."""
    if format == "safetensors":
        return {
            k: v for file in path.glob("*.safetensors") for k, v in safetensors.numpy.load_file(file).items()
        }
    if format == "zarr":
        dtypes.register()
    group = zarr.open_group(path, mode="r") if format == "zarr" else jaxckpt.open_zarr(path)
    members = group.members(max_depth=None)
    return {name: np.asarray(node[...]) for name, node in members if isinstance(node, zarr.Array)}


def assert_all(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        assert_holds(found[name], value)


def chunks_of(path, leaf):
    [document] = path.glob(f"data-*/arrays/{leaf}/zarr.json")
    return json.loads(document.read_text())["chunk_grid"]["configuration"]["chunk_shape"]


@settings(max_examples=25)
@given(trees(), st.sampled_from([None, "zstd"]), st.sampled_from([0, MIB]))
def test_any_tree_survives_a_conversion_to_jaxckpt(tree, compression, pack_below):
    with tempfile.TemporaryDirectory() as folder:
        options = Options(compression=compression, pack_below=pack_below)
        assert_same(jaxckpt.load(converted(Path(folder), tree, "jaxckpt", options=options)), tree)


def test_jaxckpt_keeps_specs_boxes_ties_and_metadata(tmp_path):
    kernel = on(mesh_of(x=4, y=2), ramp(64, 32), "y", "x")
    tree = {"box": nn.LogicallyPartitioned(kernel, ("embed", "mlp")), "tied": Tied()}
    path = converted(tmp_path, tree, "jaxckpt", metadata={"c": Colour.RED}, options=Options(pack_below=0))
    before, after = jaxckpt.inspect(tmp_path / "in"), jaxckpt.inspect(path)
    assert (after.leaves, after.metadata, after.nbytes) == (before.leaves, {"c": Colour.RED}, before.nbytes)
    assert chunks_of(path, "box") == [32, 8]
    box = jaxckpt.load(path)["box"]
    assert box.names == ("embed", "mlp") and box.value.sharding.spec == kernel.sharding.spec
    assert_holds(box.value, ramp(64, 32))


@pytest.mark.parametrize("format", FORMATS)
def test_arrays_of_any_layout_arrive_whole(tmp_path, format, engine):
    values = {
        "a/rows": ramp(512, 96),
        "a/columns": ramp(96, 512),
        "padded": ramp(263, 251),
        "none": ramp(0, 2),
    }
    values |= {"0d": np.array(3, "i2"), "flags": ramp(3) > 0}
    mesh = mesh_of(x=4, y=2)
    tree = values | {
        "a/rows": on(mesh, values["a/rows"], "x"),
        "a/columns": on(mesh, ramp(96, 512), "y", "x"),
    }
    compression = "zstd" if engine == "native" and format != "safetensors" else None
    options = Options(engine=engine, memory_limit=MIB, pack_below=2**15, compression=compression)
    assert_all(read(converted(tmp_path, tree, format, options=options), format), values)


@pytest.mark.parametrize("format", FORMATS)
def test_rename_stacks_select_drops_and_dtype_casts_only_floats(tmp_path, format):
    others = {"count": ramp(3, dtype="i4") + 2**24 + 1, "wave": ramp(2, dtype="c8"), "mask": ramp(2) > 0}
    tree = {
        "layers": [ramp(2, 3) / 3, ramp(2, 3) / 7],
        "half": ramp(2, dtype=ml_dtypes.bfloat16),
        "opt": ramp(1),
    }

    def rename(path):
        return ("stack", int(path[-1])) if path.startswith("layers") else path

    path = converted(tmp_path, tree | others, format, rename=rename, select="!opt", dtype="float16")
    cast = {"stack": np.stack(tree["layers"]).astype("f2"), "half": ramp(2, dtype="f2")}
    assert_all(read(path, format), cast | others)


@pytest.mark.parametrize("format", FORMATS)
def test_other_formats_convert(tmp_path, format):
    (tmp_path / "flax").write_bytes(serialization.to_bytes({"p": {"w": ramp(3, 2)}}))
    safetensors.numpy.save_file({"p/w": ramp(3, 2)}, tmp_path / "tensors")
    orbax = sample("0.6.4_default", tmp_path)
    expected = [ramp(3, 2), ramp(3, 2), jaxckpt.load(orbax, to="numpy")["p"]["w"]]
    for n, source in enumerate([tmp_path / "flax", tmp_path / "tensors", orbax]):
        jaxckpt.convert(source, tmp_path / f"out{n}", format=format, select="p/w")
        assert_all(read(tmp_path / f"out{n}", format), {"p/w": expected[n]})


@pytest.mark.parametrize("format", FORMATS)
def test_small_leaves_are_read_in_batches(tmp_path, format):
    jaxckpt.save(tmp_path / "in", [ramp(4)] * 100)
    batches = []
    with watching(read=batches.append):
        jaxckpt.convert(tmp_path / "in", tmp_path / "out", format=format)
    assert [len(batch) for batch in batches] == [100]


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_tree_converts(tmp_path, format):
    path = converted(tmp_path, {}, format)
    assert any(path.iterdir()) and read(path, format) == {}


ODD = {"name": "é", "raw": b"\0", "big": 2**70, "z": 1j, "colour": Colour.RED, "type": np.dtype("f4")}
ODD_JSON = {
    "name": "é",
    "raw": {"base64": "AA=="},
    "big": {"int": "0x400000000000000000"},
    "z": {"complex": [0.0, 1.0]},
    "colour": {"enum": "tests.strategies:Colour.RED"},
    "type": {"dtype": "float32"},
}
TIED = {"tied/embed": ramp(6), "tied/head": ramp(6), "key": np.array([0, 5], "u4")}


def test_zarr_keeps_every_dtype_and_notes_the_rest(tmp_path, caplog):
    arrays = {dtype.name: random_array(dtype, (2, 3), 0) for dtype in DTYPES}
    tree = arrays | ODD | {"tied": Tied(), "key": jax.random.key(5), "loss": float("nan"), "..": ramp(2)}
    path = converted(tmp_path, tree, "zarr", metadata={1: (2, 3)})
    assert_all(read(path, "zarr"), arrays | TIED | {"~2E~2E": ramp(2)})
    assert zarr.open_group(path, mode="r").attrs["jaxckpt"] == {
        "values": ODD_JSON | {"loss": {"float": "nan"}},
        "prng_keys": {"key": "threefry2x32"},
        "paths": {"..": "~2E~2E"},
        "metadata": {"1": [2, 3]},
    }
    assert "name, raw, big, z, colour and 2 more" in caplog.text and "other names" in caplog.text


def test_safetensors_has_numbers_as_tensors_and_notes_the_rest(tmp_path, caplog):
    numbers = {"step": 2**40 + 1, "lr": 0.1, "done": False}
    tree = ODD | numbers | {"tied": Tied(), "key": jax.random.key(5)}
    path = converted(tmp_path, tree, "safetensors", "m.safetensors", metadata={"epoch": 2})
    assert_all(safetensors.numpy.load_file(path), TIED | {name: np.array(n) for name, n in numbers.items()})
    with safetensors.safe_open(path, "numpy") as file:
        notes = json.loads(file.metadata()["jaxckpt"])
    assert notes == {"values": ODD_JSON, "prng_keys": {"key": "threefry2x32"}, "metadata": {"epoch": 2}}
    assert "name, raw, big, z, colour and 1 more" in caplog.text
    assert jaxckpt.load(path, {"step": 0, "lr": 0.0, "done": True}, select=list(numbers)) == numbers


def test_safetensors_gets_each_of_its_dtypes_aligned_and_text_metadata_as_it_is(tmp_path, caplog):
    tree = {code: random_array(getattr(ml_dtypes, name, name), (3,), 0) for code, name in CODES.items()}
    path = converted(tmp_path, tree, "safetensors", "m.safetensors", metadata={"format": "pt"})
    data = path.read_bytes()
    found = {name: (entry["dtype"], bytes(entry["data"])) for name, entry in safetensors.deserialize(data)}
    assert found == {code: (code, value.tobytes()) for code, value in tree.items()}
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert header.pop("__metadata__") == {"format": "pt"} and not caplog.text
    assert all(
        (start + entry["data_offsets"][0]) % tree[name].itemsize == 0 for name, entry in header.items()
    )


def test_a_large_folder_of_safetensors_is_split_and_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(to_safetensors, "FILE_BYTES", 100)
    tree = {"a": ramp(10), "b": ramp(10), "huge": ramp(99), "c": ramp(10)}
    path = converted(tmp_path, tree, "safetensors")
    files = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(file.name for file in path.iterdir()) == [*files, "model.safetensors.index.json"]
    assert json.loads((path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 516},
        "weight_map": {"a": files[0], "b": files[0], "huge": files[1], "c": files[2]},
    }
    assert_all(read(path, "safetensors"), tree)
    assert_all(jaxckpt.load(path, to="numpy"), tree)


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"q": ramp(2, dtype=ml_dtypes.int4), "c": ramp(2, dtype="c16")}, r"q \(int4\), c \(complex128\)"),
        ({"__metadata__": ramp(2)}, "the name __metadata__"),
        ({"\ud800": ramp(2)}, "rename="),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_before_writing(tmp_path, tree, words):
    with pytest.raises(jaxckpt.UnsupportedTypeError, match=words):
        converted(tmp_path, tree, "safetensors")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        {"format": "npz"},
        {"dtype": "int8"},
        {"dtype": "half-float"},
        {"format": "safetensors", "options": Options(compression="zstd")},
    ],
)
def test_wrong_arguments_are_refused_first(tmp_path, arguments):
    with pytest.raises(ValueError, match=r"must be|cannot be compressed"):
        jaxckpt.convert(tmp_path / "absent", tmp_path / "out", **arguments)


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_dtype_is_a_name_a_class_or_a_dtype(tmp_path, dtype):
    path = converted(tmp_path, [ramp(3, dtype=">f8"), 0.1], "jaxckpt", dtype=dtype)
    assert_same(jaxckpt.load(path), [ramp(3, dtype=ml_dtypes.bfloat16), 0.1])
