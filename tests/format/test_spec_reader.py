"""examples/read_checkpoint.py follows docs/format.md alone, so what it can read tests that page."""

import dataclasses
import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import msgpack
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import Options
from jaxckpt.format import nodes
from jaxckpt.format.dtypes import EXTENDED, STANDARD
from tests.rig import ROOT, mesh_of, on, ramp
from tests.strategies import fingerprint, random_array, trees

READER = ROOT / "examples/read_checkpoint.py"
read_checkpoint = runpy.run_path(str(READER))["read_checkpoint"]
SPEC = (ROOT / "docs/format.md").read_text(encoding="utf-8")

options = st.builds(
    Options, compression=st.sampled_from([None, "zstd"]), pack_below=st.sampled_from([0, 16, 2**20])
)


def flat(tree):
    if isinstance(tree, dict | list | tuple):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in flat(child)]
    return [] if tree is None else [tree]


def assert_reads(folder, tree):
    found = read_checkpoint(folder)
    assert list(found) == list(jaxckpt.inspect(folder).leaves)
    for value, saved in zip(found.values(), flat(tree), strict=True):
        if isinstance(saved, jax.Array) and not isinstance(saved.dtype, np.dtype):
            saved = jax.random.key_data(saved)
        if isinstance(saved, jax.Array | np.ndarray | np.generic):
            saved = np.asarray(saved)
            saved = saved if saved.dtype.isnative else saved.byteswap().view(saved.dtype.newbyteorder())
        elif type(saved) not in (bool, int, float, complex, str, bytes):
            assert value["type"] in ("enum", "dtype", "path")
            continue
        assert fingerprint(value) == fingerprint(saved)


@settings(max_examples=60)
@given(trees(), options)
@example({0: 1, "0": 2, "0#2": 3, 2**1024: 4, 1j: 5, np.dtype("f4"): 6, Path("a"): 7}, Options())
@example(
    [np.array(["é", "ab"]), np.array([b"x"]), np.array([3], "M8[ns]"), np.array([3], "m8[5s]")], Options()
)
def test_it_reads_any_tree(tree, options):
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(folder, tree, options=options)
        assert_reads(folder, tree)


@settings(max_examples=10)
@given(
    st.sampled_from([(), ("x",), (None, "y"), ("x", "y"), (("x", "y"),)]),
    st.sampled_from([(8, 2), (88, 502), (1048, 502)]),
    st.sampled_from([None, 2**20]),
    options,
)
def test_it_reads_shards_edge_chunks_and_blocks(spec, shape, limit, options):
    tree = [on(mesh_of(x=4, y=2), random_array("f4", shape, 0), *spec), random_array("f4", (601, 499), 1)]
    with tempfile.TemporaryDirectory() as folder:
        jaxckpt.save(folder, tree, options=dataclasses.replace(options, memory_limit=limit))
        assert_reads(folder, tree)


def test_boxes_and_variables_add_no_level(tmp_path):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    jaxckpt.save(tmp_path, {"box": nn.Partitioned(ramp(2), ("x",)), "model": model})
    found = read_checkpoint(tmp_path)
    assert set(found) == {"box", "model/bias", "model/kernel"}
    np.testing.assert_array_equal(found["model/kernel"], model.kernel[...])


@pytest.mark.parametrize("file", ["manifest.msgpack", "*/packs/*", "*/arrays/large/c.0"])
def test_it_sees_a_flipped_bit(tmp_path, file):
    jaxckpt.save(tmp_path, {"small": ramp(9), "large": ramp(2**18 + 9)})
    [path] = tmp_path.glob(file)
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(tmp_path)


def test_it_runs_with_neither_jaxckpt_nor_jax(tmp_path):
    jaxckpt.save(tmp_path, {"w": ramp(2, 3), "step": 4}, options=Options(compression="zstd"))
    code = (
        "import runpy, sys; sys.modules.update(jax=None, jaxckpt=None)\n"
        f"runpy.run_path({str(READER)!r}, run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert output.splitlines() == ["'w' float32[2, 3]", "'step' 4"]


def test_the_page_names_every_field_kind_and_dtype(tmp_path):
    tree = [
        on(mesh_of(x=8), ramp(8), "x"),
        jax.random.key(0),
        jax.numpy.asarray(1.0),
        ramp(2**18, dtype=">f4"),
    ]
    jaxckpt.save(tmp_path, tree)
    manifest = msgpack.unpackb((tmp_path / "manifest.msgpack").read_bytes())
    maps = [
        manifest["chunks"],
        *(m for name in ("arrays", "specs", "meshes", "packs") for m in manifest[name]),
    ]
    names = {*manifest, *(name for entry in maps for name in entry), *STANDARD, *EXTENDED}
    assert names | nodes.SEQUENCES | nodes.MAPPINGS | nodes.WRAPPERS <= set(re.findall(r"`(\w+)`", SPEC))


def test_the_pages_zarr_document_is_the_one_written(tmp_path):
    jaxckpt.save(tmp_path, {"w": on(mesh_of(x=4), np.zeros((4096, 1024), "f4"), "x")})
    [written] = tmp_path.glob("*/arrays/w/zarr.json")
    assert json.loads(written.read_text()) == json.loads(re.search(r"```json\n(.*?)```", SPEC, re.DOTALL)[1])
