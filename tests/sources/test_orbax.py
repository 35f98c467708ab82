"""Checkpoints written by the installed Orbax, and by its old releases."""

import logging
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

import jaxckpt
from jaxckpt.cli.main import main
from tests.sources.reading import SAMPLES, assert_same, opened, read_all


def mesh(shape=(4, 2), kind=AxisType.Auto):
    return jax.make_mesh(shape, ("x", "y"), axis_types=(kind, kind))


def sharded(value, *spec):
    return jax.device_put(value, NamedSharding(mesh(), P(*spec)))


@pytest.fixture(scope="module")
def state():
    return {
        "params": {
            "w": sharded(np.arange(8 * 600, dtype=np.float32).reshape(8, 600) ** 1.5, "x", "y"),
            "zeros": sharded(np.zeros((8, 4), np.float32), ("x", "y")),
            "mlp/~/linear": {"b": jnp.arange(4, dtype=jnp.bfloat16)},
        },
        "narrow": [jnp.array([-2, 3], jnp.int4), jnp.array([0.5], jnp.float8_e4m3fn), jnp.array(True)],
        "host": np.arange(3, dtype=np.complex128),
        "step": 7,
        "rate": 0.5,
        "flag": True,
        "name/of": "héllo",
        "none": None,
        "empty": {"dict": {}, "list": []},
    }


def save(path, tree, **handler):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler)).save(path, tree)
    return path


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_every_layout_loads_with_its_types_and_shardings(use_ocdbt, use_zarr3, state, tmp_path):
    path = save(tmp_path / "c", state, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    loaded = jaxckpt.load(path)
    assert_same(loaded, state)
    assert isinstance(loaded["host"], np.ndarray) and isinstance(loaded["narrow"][0], jax.Array)
    for name in ("w", "zeros"):
        assert loaded["params"][name].sharding == state["params"][name].sharding
    jax.jit(lambda tree: tree)(loaded["params"])  # leaves from one device and from the mesh go together
    jaxckpt.verify(path)


def test_the_v1_api_loads_with_its_metadata_and_its_items(state, tmp_path):
    v1.save(tmp_path / "one", state, custom_metadata={"run": "a"})
    assert_same(jaxckpt.load(tmp_path / "one"), state)
    assert jaxckpt.inspect(tmp_path / "one").metadata == {"run": "a"}
    items = {"params": {"w": np.ones(2)}, "data": {"position": 3}}
    v1.save_checkpointables(tmp_path / "two", items)
    assert_same(jaxckpt.load(tmp_path / "two"), items)


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_the_other_compressions_load(use_zarr3, state, tmp_path):
    from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import BasePyTreeCheckpointHandler
    from orbax.checkpoint._src.serialization import types

    tree = {"w": state["params"]["w"]}
    for spec in (types.NoCompression(), types.BloscCompression()):
        handler = BasePyTreeCheckpointHandler(use_zarr3=use_zarr3, compression_spec=spec)
        path = save(tmp_path / spec.algorithm, tree, use_zarr3=use_zarr3, handler_impl=handler)
        assert opened(path).chunking(0)[1] == (spec.algorithm != "none")  # which is read whole
        assert_same(read_all(path), tree)


def test_a_step_with_one_item_is_that_tree_and_with_several_a_dict(tmp_path):
    tree, config, key = {"w": np.ones(2)}, {"layers": [1, 2], "name": "a"}, jax.random.key(3)
    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], enable_async_checkpointing=False)
    with ocp.CheckpointManager(tmp_path / "one", options=options) as manager:
        manager.save(1, args=ocp.args.StandardSave(tree), metrics={"loss": 1.0})
    assert_same(jaxckpt.load(tmp_path / "one/1"), tree)

    generator = np.random.RandomState(0).get_state(legacy=False)
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(tree),
        config=ocp.args.JsonSave(config),
        array=ocp.args.ArraySave(jnp.arange(3)),
        key=ocp.args.JaxRandomKeySave(key),
        generator=ocp.args.NumpyRandomKeySave(generator),
    )
    with ocp.CheckpointManager(tmp_path / "several", options=options) as manager:
        manager.save(1, args=items, metrics={"loss": 1.0})
    loaded = jaxckpt.load(tmp_path / "several/1")
    assert loaded.pop("key") == key
    assert_same(loaded, {"state": tree, "config": config, "array": jnp.arange(3), "generator": generator})
    assert_same(jaxckpt.load(tmp_path / "several/1/state"), tree)
    assert_same(jaxckpt.load(tmp_path / "several/1", tree, rename={"state": ""}, select="w"), tree)

    (tmp_path / "several/1/state/_METADATA").unlink()
    with pytest.raises(jaxckpt.CorruptCheckpointError, match=r"state._METADATA is missing"):
        jaxckpt.load(tmp_path / "several/1")


def test_prng_keys_return_typed_and_numpy_scalars_keep_their_dtype(tmp_path):
    tree = {
        "one": jax.random.key(1),
        "many": sharded(jax.random.split(jax.random.key(2, impl="rbg"), 8), "x"),
        "raw": jax.random.PRNGKey(3),
        "scalar": np.float32(0.1),
    }
    loaded = jaxckpt.load(save(tmp_path / "c", tree))
    for name, value in tree.items():
        assert loaded[name].dtype == value.dtype and (loaded[name] == value).all()
    assert loaded["many"].sharding.spec == P("x") and type(loaded["scalar"]) is np.float32


def test_nnx_state_loads_into_a_module_and_its_optimizer(tmp_path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    saved = make(0)
    saved["optimizer"].update(saved["model"], nnx.state(saved["model"], nnx.Param))
    path = save(tmp_path / "c", {name: nnx.state(value) for name, value in saved.items()})
    loaded = jaxckpt.load(path, nnx.eval_shape(lambda: make(1)))
    assert_same(loaded["model"](jnp.ones(4)), saved["model"](jnp.ones(4)))
    assert_same(*[jax.tree.leaves(nnx.state(tree["optimizer"])) for tree in (loaded, saved)])


def test_nnx_state_converts_with_or_without_its_value_level(tmp_path):
    def make(seed):  # attention has a real submodule called `value`
        return nnx.Sequential(nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(seed)))

    state = nnx.state(make(0))
    pure = nnx.to_pure_dict(state)
    theirs = save(tmp_path / "theirs", state)
    # The level cannot be dropped on reading, since Orbax describes real dicts in the same words.
    dicts = save(tmp_path / "dicts", jax.tree.map(lambda x: {"value": x}, pure))
    assert (theirs / "_METADATA").read_text() == (dicts / "_METADATA").read_text()

    jaxckpt.convert(theirs, tmp_path / "kept")
    jaxckpt.convert(theirs, tmp_path / "dropped", rename=lambda path: path.removesuffix("/value"))
    for name in ("kept", "dropped"):
        loaded = jaxckpt.load(tmp_path / name, nnx.eval_shape(lambda: make(1)))
        assert_same(nnx.to_pure_dict(nnx.state(loaded)), pure)
    with pytest.raises(jaxckpt.MismatchError, match=r'rename=lambda path: path.removesuffix\("/value"\)'):
        jaxckpt.load(tmp_path / "kept", pure)
    jaxckpt.save(tmp_path / "ours", make(0))
    assert main(["diff", str(tmp_path / "dropped"), str(tmp_path / "ours")]) == 0


@pytest.mark.parametrize("abstract", [False, True])
def test_weak_types_come_from_like_where_the_format_has_none(tmp_path, abstract):
    tree = {"step": jnp.asarray(3), "rate": jnp.full(2, 0.5), "count": jnp.int32(3)}
    like = jax.eval_shape(lambda: tree) if abstract else tree
    (tmp_path / "flax").write_bytes(serialization.to_bytes(tree))
    traces = []
    step = jax.jit(lambda tree: traces.append(1))
    step(tree)
    for path in (save(tmp_path / "orbax", tree), tmp_path / "flax"):
        step(loaded := jaxckpt.load(path, like))
        assert len(traces) == 1 and loaded["step"] == 3

    jaxckpt.save(tmp_path / "own", tree | {"step": jnp.int32(3)})
    assert not jaxckpt.load(tmp_path / "own", like)["step"].weak_type


def test_like_to_select_and_rename_apply(state, tmp_path):
    path, w = save(tmp_path / "c", state), state["params"]["w"]
    other = mesh((2, 4))
    assert jaxckpt.load(path, select="params/w", to=other)["params"]["w"].sharding == NamedSharding(
        other, P("x", "y")
    )
    assert isinstance(jaxckpt.load(path, to="numpy")["params"]["w"], np.ndarray)
    columns = NamedSharding(other, P(None, ("x", "y")))
    like = {"kernel": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=columns)}
    loaded = jaxckpt.load(path, like, rename={"params/w": "kernel"}, select="kernel")
    assert loaded["kernel"].sharding == columns
    assert_same(loaded, {"kernel": w})


def test_rules_place_an_orbax_array_by_the_logical_axes_of_like(tmp_path):
    boxed = {"w": nn.LogicallyPartitioned(jnp.arange(64.0).reshape(8, 8), ("input", "embed"))}
    loaded = jaxckpt.load(save(tmp_path / "c", boxed), boxed, to=mesh(), rules=[("embed", "x")])
    assert loaded["w"].value.sharding.spec == P(None, "x")
    assert_same(loaded["w"].value, boxed["w"].value)


def test_axis_types_and_meshes_on_part_of_the_devices_become_logical_specs(tmp_path):
    halves = [
        jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices()[i : i + 4]) for i in (0, 4)
    ]
    tree = [jax.device_put(np.arange(8.0, dtype=np.float32), NamedSharding(half, P("x"))) for half in halves]
    first, second = [info.spec.mesh for info in opened(save(tmp_path / "c", tree)).arrays]
    assert first.types == ("explicit",) and not first.whole and first.group != second.group


def test_a_leaf_of_a_custom_handler_is_left_out_with_a_warning(tmp_path, caplog):
    path = save(tmp_path / "c", {"w": np.ones(2), "mine": "text"})
    (path / "_METADATA").write_text((path / "_METADATA").read_text().replace('"string"', '"Point"'))
    with caplog.at_level(logging.WARNING, "jaxckpt"):
        assert_same(read_all(path), {"w": np.ones(2)})
    assert "mine" in caplog.text and "Point" in caplog.text


WRITE_ON_64 = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
mesh = jax.make_mesh((1, 64), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
w = np.arange(4 * 128, dtype=np.float32).reshape(4, 128)
w = jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, "model")))
ocp.PyTreeCheckpointer().save(sys.argv[1], {"w": w})
"""
LOAD_ON_2 = """
import sys, jaxckpt, numpy as np
assert jaxckpt.inspect(sys.argv[1]).leaves["w"].mesh == {"data": 1, "model": 64} and "jax" not in sys.modules
w = jaxckpt.load(sys.argv[1])["w"]
assert [shard.data.shape for shard in w.addressable_shards] == [(4, 64)] * 2
assert np.array_equal(w, np.arange(4 * 128).reshape(4, 128))
assert type(jaxckpt.load(sys.argv[1], to="numpy")["w"]) is np.ndarray
"""


def test_a_checkpoint_from_a_1_by_64_mesh_lists_with_no_devices_and_loads_on_two(tmp_path):
    for script, devices in ((WRITE_ON_64, "64"), (LOAD_ON_2, "2")):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": devices}
        command = [sys.executable, "-c", script, tmp_path / "c"]
        subprocess.run(command, check=True, env=environment, cwd=SAMPLES.parents[3])


@pytest.mark.parametrize("name", sorted(p.name for p in SAMPLES.iterdir() if not p.name.endswith("mgr")))
def test_old_releases_load(name):
    wanted = {
        "p": {
            "w": np.arange(32, dtype=np.float32).reshape(8, 4),
            "z": np.zeros((8, 4), np.float32),
            "bf": np.arange(4).astype(jnp.bfloat16),
        },
        "np": np.arange(3),
        **{"step": 7, "lr": 0.5, "flag": True, "s": "hello"},
        "lst": [np.ones(2, np.float32), None],
        "tup": [np.ones(1, np.int32)],
        "nt": {"mu": np.float32([1]), "nu": np.float32([2])},
        "hk/lin": {"b": np.ones(2, np.float32)},
        **{"ed": {}, "el": [], "none": None, "ent": None},
    }
    if name.endswith("agg"):
        del wanted["p"]["w"], wanted["p"]["z"]
    elif name.startswith("0.2"):  # it had no strings, and did not record which arrays were Python numbers
        del wanted["s"]
        wanted |= {key: np.array(wanted[key]) for key in ("step", "lr", "flag")}
    loaded = jaxckpt.load(SAMPLES / name)
    assert_same(loaded, wanted)
    if not name.startswith("0.2") and not name.endswith("agg"):
        assert loaded["p"]["z"].sharding.spec == P(("x", "y"))
    jaxckpt.verify(SAMPLES / name)


@pytest.mark.parametrize("name", ["0.5.3_mgr", "0.6.4_mgr"])
def test_old_managers_steps_load(name):
    assert_same(jaxckpt.load(SAMPLES / name / "3"), {"w": np.ones(2, np.float32)})
