"""Checkpoints written by release 1.0, which every later release must load. Never regenerate them."""

import hashlib
import json
import math
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import msgpack
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt.format import dtypes, nodes
from tests.frozen import trees
from tests.strategies import assert_same

FOLDER = Path(__file__).parent / "format-1"
LAYOUTS = ["packed", "packed-zstd", "zarr", "zarr-zstd"]
MANIFESTS = sorted(FOLDER.rglob("manifest.msgpack"))


def test_the_files_are_those_that_were_frozen():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*") if path.is_file()):
        digest.update(name.encode() + (FOLDER / name).read_bytes())
    assert digest.hexdigest() == "a50d3289c8f84f3731419850631f66cfae86bc8b6cc407e79fa75d5c348f3d5f"


def test_they_cover_every_kind_of_node_and_dtype_of_format_1():
    def values(x, field):
        if isinstance(x, dict) and field in x:
            yield x[field]
        for child in x.values() if isinstance(x, dict) else x if isinstance(x, list) else ():
            yield from values(child, field)

    manifests = [msgpack.unpackb(path.read_bytes()) for path in MANIFESTS]
    assert set(values(manifests, "kind")) >= nodes.SEQUENCES | nodes.MAPPINGS | nodes.WRAPPERS
    assert set(values(manifests, "dtype")) >= {*dtypes.STANDARD, *dtypes.EXTENDED}
    assert len(set(values(manifests, "type"))) == 9


def test_all_verify(engine):
    assert len(MANIFESTS) == 10
    for manifest in MANIFESTS:
        jaxckpt.verify(manifest.parent, options=jaxckpt.Options(engine=engine))


def test_nodes_and_values():
    loaded = jaxckpt.load(FOLDER / "nodes")
    assert loaded == trees.nodes() and repr(loaded) == repr(trees.nodes())
    assert jaxckpt.inspect(FOLDER / "nodes").metadata == trees.METADATA


def test_objects():
    loaded = jaxckpt.load(FOLDER / "objects", trees.objects(0.0))
    assert loaded["config"] == trees.Config(3, "name 3.0") and loaded["function"] is np.tanh
    assert loaded["module"].head is loaded["module"].embed and (loaded["module"].head[...] == 3).all()

    loaded = jaxckpt.load(FOLDER / "objects")
    box, logical, state = loaded["box"], loaded["logical"], loaded["module"]
    assert loaded["config"] == {"width": 3, "name": "name 3.0"}
    assert (type(box), box.names, box.value.tolist()) == (nn.Partitioned, ("data", None), [[3, 3], [3, 3]])
    assert (type(logical), logical.rules) == (nn.LogicallyPartitioned, (("embed", "model"),))
    assert type(state["mean"]) is nnx.BatchStat and state["mean"][...].tolist() == [4, 4]
    assert state["head"] is state["embed"] and state["embed"].note == "tied"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_and_specs(layout, engine):
    loaded = jaxckpt.load(FOLDER / layout, options=jaxckpt.Options(engine=engine))
    assert_same(loaded["arrays"], trees.arrays())
    for name, expected in trees.sharded().items():
        found = loaded["sharded"][name]
        assert (found.sharding, jax.typeof(found)) == (expected.sharding, jax.typeof(expected))
        assert found.committed == expected.committed
        data = jax.random.key_data if name == "key" else np.asarray
        assert data(found).tobytes() == data(expected).tobytes()


def test_a_chunk_of_several_blocks(engine):
    assert_same(jaxckpt.load(FOLDER / "blocks", options=jaxckpt.Options(engine=engine)), trees.blocks())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reader_written_from_the_specification_finds_the_expected_values(layout):
    read = runpy.run_path(str(FOLDER.parents[2] / "examples/read_checkpoint.py"))["read_checkpoint"]
    found = {
        path: {
            "dtype": value.dtype.str if value.dtype.kind in "USmM" else value.dtype.name,
            "shape": list(value.shape),
            "sha256": hashlib.sha256(value.tobytes()).hexdigest(),
        }
        for path, value in read(FOLDER / layout).items()
    }
    assert found == json.loads((FOLDER / "expected.json").read_text())


def test_a_checkpoint_from_two_processes():
    loaded = jaxckpt.load(FOLDER / "processes")
    assert loaded["w"].tolist() == list(range(8)) and loaded["w"].sharding.num_devices == 8
    assert loaded["step"] == 5
    assert_same(loaded["loader"].value, [{"row": 10 * n, "seen": np.arange(n + 1)} for n in range(2)])


def test_a_managers_directory():
    manager = jaxckpt.CheckpointManager(FOLDER / "run", best_by="loss")
    assert (manager.steps(), manager.best_step()) == ([20, 30], 20)
    assert manager.metrics(20) == {"loss": 0.25, "accuracy": 0.75} and math.isnan(manager.metrics(30)["loss"])
    state, step = manager.resume(None)
    assert (state["w"].tolist(), step) == ([30, 30], 30)
