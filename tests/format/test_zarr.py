"""A checkpoint's large leaves are plain Zarr arrays, under names that are safe on any filesystem."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import Options
from jaxckpt.format.zarr_metadata import PATH, escape, node_paths
from tests.frozen.layouts import bell
from tests.rig import mesh_of, on, ramp
from tests.strategies import DTYPES, random_array, texts

HOSTILE = [
    "W",
    "w",
    "..",
    ".",
    "",
    "zarr.json",
    "ZARR.JSON",
    "x" * 5000,
    "x" * 5001,
    "é",
    "e\u0301",
    "日本" * 99,
]
HOSTILE += [
    "__a",
    "a.__lock",
    "NUL",
    "a\\b",
    "a b",
    "\0",
    "\ud800",
    "~",
    "~~1",
    "c.0",
    "w/x",
    "/",
    "d/" * 400,
]

STOCK_READERS = """
import json, pathlib, sys, warnings
sys.modules.update(jaxckpt=None, jax=None)
import importlib.metadata
importlib.metadata.entry_points = lambda **_: importlib.metadata.EntryPoints()  # nor its data types
import tensorstore, zarr

def with_zarr(array):
    return zarr.open_group(array.parent, mode="r")[array.name][...]

def with_tensorstore(array):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{array}/"}}
    return tensorstore.open(spec, read=True).result().read().result()

warnings.simplefilter("ignore")
top, found = pathlib.Path(sys.argv[1]), {}
for array in top.glob("*/data-*/arrays/*/"):
    for read in (with_zarr, with_tensorstore):
        try:
            value = read(array)
            same = value.tobytes() == (top / f"{array.name}.raw").read_bytes()
            result = f"{value.dtype.name} {value.shape}" if same else "wrong"
        except ValueError as error:
            result = str(error)
        found[f"{read.__name__} {array.parts[-4]} {array.name}"] = result
print(json.dumps(found))
"""
NUMPY_ONLY = {"text": "<U3", "bytes": "S3", "dates": "M8[ns]", "durations": "m8[5s]"}
TREE = {dtype.name: random_array(dtype, (263, 251), 0) for dtype in DTYPES}  # prime, so the edge is padded
TREE |= {name: ramp(263, 251, dtype=int).astype(dtype) for name, dtype in NUMPY_ONLY.items()}
TREE |= {"sharded": ramp(64, 64), "scalar": np.array(2.5), "weights": bell(2**16, np.float32)}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    top = tmp_path_factory.mktemp("stock")
    tree = TREE | {"sharded": on(mesh_of(x=4, y=2), TREE["sharded"], "x", "y")}
    for compression in (None, "zstd"):
        options = Options(compression=compression, pack_below=0, memory_limit=2**20)
        jaxckpt.save(top / str(compression), tree, options=options)
    for name, value in TREE.items():
        (top / f"{name}.raw").write_bytes(value.tobytes())
        [document] = top.glob(f"None/*/arrays/{name}/zarr.json")
        chunk = json.loads(document.read_text())["chunk_grid"]["configuration"]["chunk_shape"]
        assert value.shape != (263, 251) or 263 % chunk[0]
    return json.loads(subprocess.check_output([sys.executable, "-c", STOCK_READERS, top]))


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("reader", ["zarr", "tensorstore"])
def test_stock_readers_read_every_dtype_that_they_know(stock, reader, compression):
    known = {name for name, value in TREE.items() if value.dtype.type.__module__ == "numpy"}
    if reader == "tensorstore":
        known = known - set(NUMPY_ONLY) | {"bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"}
    for name, value in TREE.items():
        result = stock[f"with_{reader} {compression} {name}"]
        if result != f"{value.dtype.name} {value.shape}":
            assert name not in known, result
            assert "data type" in result.lower() or "data_type" in result, (name, result)
            assert "fill_value" not in result.partition("[")[0], (name, result)


def assert_safe(paths):
    folded = [path.lower() for path in paths]
    assert len(set(folded)) == len(paths)
    for path in paths:
        assert PATH.fullmatch(path) and len(path) <= 1000
        assert not any(other.startswith(f"{path.lower()}/") for other in folded)
        for name in path.lower().split("/"):
            assert name not in ("zarr.json", "nul")
            assert not name.startswith((".", "__")) and not name.endswith((".", ".__lock"))


@given(st.lists(st.lists(st.sampled_from(HOSTILE) | texts, max_size=3), max_size=12))
def test_any_keys_give_safe_and_distinct_names(leaves):
    assert_safe(node_paths(leaves))


def test_ordinary_keys_keep_their_names_and_others_follow_the_specification():
    assert node_paths([("params", "Dense_0", "kernel"), ("a/b", "c.1-2")]) == [
        "params/Dense_0/kernel",
        "a/b/c.1-2",
    ]
    keys = ["", "..", "é", "zarr.json", "__a", "a.__lock", "aux.b", "~"]
    names = ["~", "~2E~2E", "~C3~A9", "~7Aarr.json", "~5F_a", "a~2E__lock", "~61ux.b", "~7E"]
    assert [escape(key) for key in keys] == names


def test_hostile_keys_round_trip_and_stay_inside_the_checkpoint(tmp_path, engine):
    tree = {key: np.full(3, n) for n, key in enumerate(HOSTILE)}
    jaxckpt.save(tmp_path / "c", tree, options=Options(pack_below=0, engine=engine))
    jaxckpt.verify(tmp_path / "c")
    assert {key: value[0] for key, value in jaxckpt.load(tmp_path / "c").items()} == {
        key: n for n, key in enumerate(HOSTILE)
    }
    [arrays] = tmp_path.glob("c/data-*/arrays")
    paths = [
        chunk.parent.relative_to(arrays).as_posix() for chunk in tmp_path.rglob("c.0") if chunk.is_file()
    ]
    assert len(paths) == len(tree)
    assert_safe(paths)
