"""What `format="orbax"` writes is what Orbax restores, through each of its APIs."""

import collections
import enum
import json
import os

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.core import FrozenDict
from orbax.checkpoint import v1

import jaxckpt
from jaxckpt import Options, UnsupportedTypeError
from jaxckpt.cli.main import main
from jaxckpt.converting import chunks
from jaxckpt.converting.destination import Destination
from jaxckpt.format.dtypes import EXTENDED, STANDARD, dtype_named
from jaxckpt.storage.locate import open_store
from tests.rig import MIB, mesh_of, on, ramp
from tests.tree.test_stateful import Holder

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
Pair = collections.namedtuple("Pair", "first second")


@flax.struct.dataclass
class Record:
    weight: object
    label: str = flax.struct.field(pytree_node=False, default="static")


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs, use_bias=i < 1) for i in range(11)])
        self.dropout, self.stateless = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5)
        self.tied = self.layers[10].kernel = self.layers[2].kernel


def training_state():
    mesh = mesh_of(x=4, y=2)
    params = {
        "w": on(mesh, ramp(8, 6), "x", "y"),
        "mlp/~/linear": {"b": on(mesh_of(z=2), ramp(4, dtype=jnp.bfloat16), "z")},
    }
    return {
        "params": params,
        "opt": optax.adamw(0.1).init({"w": params["w"]}),
        "keys": [jax.random.key(1), on(mesh, jax.random.split(jax.random.key(2, impl="rbg"), 4), "x")],
        "host": ramp(3, dtype="i8"),
        "values": {"step": 7, "rate": 0.1, "done": True, "name": "rün", "a/b": "nested"},
        "classes": Pair(Record(jnp.ones(2)), FrozenDict({"box": nn.Partitioned(jnp.zeros(2), (None,))})),
        "numbered": {0: jnp.ones(1), 5: (jnp.ones(1), None)},
        "empty": [{}, [], (), None],
    }


def converted(folder, tree, name="out", **args):
    jaxckpt.save(folder / "in", tree, overwrite=True)
    jaxckpt.convert(folder / "in", folder / name, format="orbax", **args)
    return folder / name


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert type(a) is type(b)
        if isinstance(a, jax.Array):
            assert a.dtype == b.dtype
            assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
            if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def blank(x):
    return jax.device_put(jnp.zeros_like(x), x.sharding) if isinstance(x, jax.Array) else x


def described(path):
    entries = json.loads((path / "_METADATA").read_text())["tree_metadata"]
    return {name: (e["key_metadata"], e["value_metadata"]["value_type"]) for name, e in entries.items()}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A state, our conversion of it, and Orbax's own save."""
    folder, state = tmp_path_factory.mktemp("both"), training_state()
    ocp.PyTreeCheckpointer().save(folder / "theirs", state)
    return state, converted(folder, state), folder / "theirs"


READERS = {
    "standard": lambda path, target: ocp.StandardCheckpointer().restore(path, target),
    "pytree": lambda path, target: ocp.PyTreeCheckpointer().restore(
        path, target, restore_args=target and ocp.checkpoint_utils.construct_restore_args(target)
    ),
    "v1": v1.load,
    "jaxckpt": jaxckpt.load,
}
readers = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def test_the_tree_is_described_as_orbax_describes_it(both):
    assert described(both[1]) == described(both[2])


@readers
def test_with_no_target_it_restores_as_orbaxs_own_save_does(both, read):
    assert_same(read(both[1], None), read(both[2], None))


@readers
def test_it_restores_into_a_target_on_another_mesh(tmp_path, both, read):
    state, ours, _ = both
    if read is READERS["standard"]:  # which takes no text in a target
        ours = converted(tmp_path, state := {**state, "values": {"step": 7, "rate": 0.1, "done": True}})
    state = {**state, "params": {**state["params"], "w": on(mesh_of(a=2), ramp(8, 6), None, "a")}}
    target = jax.tree.map(blank, state)
    assert_same(read(ours, target), state)


def test_an_array_from_one_device_is_fit_for_use(both):
    x = READERS["standard"](both[1], None)["numbered"]["0"]
    other = jax.device_put(np.ones(1, "f4"), jax.devices()[0])
    assert jax.jit(jnp.add)(x, other).tolist() == (x + 1).tolist() == [2]
    assert jax.jit(jnp.add, donate_argnums=0)(x, other).tolist() == [2]
    assert jax.random.normal(READERS["v1"](both[1], None)["keys"][0]) == jax.random.normal(jax.random.key(1))


def test_numpy_can_be_asked_for(both):
    checkpointer = ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(both[1]).item_metadata.tree["params"]
    args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), {"params": tree})
    args = ocp.args.PyTreeRestore({"params": tree}, restore_args=args, partial_restore=True)
    assert_same(checkpointer.restore(both[1], args=args)["params"], jax.device_get(both[0]["params"]))


@pytest.mark.parametrize("saved", [lambda x: x, nnx.state], ids=["module", "state"])
def test_nnx_state_restores(tmp_path, saved):
    def pair(seed, view):
        model = Model(seed)
        return {
            "model": view(model),
            "opt": view(nnx.Optimizer(model.layers[0], optax.adam(1), wrt=nnx.Param)),
        }

    path = converted(tmp_path, pair(0, saved))
    for name in ("standard", "v1"):
        assert_same(READERS[name](path, pair(1, nnx.state)), pair(0, nnx.state))
    assert_same(nnx.state(jaxckpt.load(path, pair(1, lambda x: x))["model"]), nnx.state(Model(0)))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_each_dtype_is_restored_or_refused(tmp_path, compression):
    tree = {name: np.array([1, 2, 2, 1, 1], "f4").astype(dtype_named(name)) for name in STANDARD + EXTENDED}
    lacking = ["float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "uint2", "uint4"]
    for name in lacking:
        with pytest.raises(UnsupportedTypeError, match=f"`{name}` has the dtype {name}"):
            converted(tmp_path, {name: tree.pop(name)})
    tree |= {"no axes": np.array(2.5, "f2"), "no elements": np.ones((0, 3)), "chunks": ramp(701, 499)}
    path = converted(tmp_path, tree, options=Options(memory_limit=MIB, compression=compression))
    assert len(os.listdir(path / "chunks")) > 2
    for name in ("pytree", "jaxckpt"):
        assert_same(READERS[name](path, None), tree)


def test_scalars_metadata_and_functions(tmp_path, caplog):
    tree = {"numpy": np.float32(1.5), "complex": 1j, "activation": jax.nn.relu}
    tree |= {"flag": np.True_, "half": np.dtype(jnp.bfloat16).type(2)}
    jaxckpt.save(tmp_path / "in", tree, metadata={"run": "a"})
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "orbax"]) == 0
    for read in READERS.values():
        assert read(tmp_path / "out", None) == {**tree, "activation": None}
    assert ocp.StandardCheckpointer().metadata(tmp_path / "out").custom_metadata == {"run": "a"}
    assert jaxckpt.inspect(tmp_path / "out").metadata == {"run": "a"}
    jaxckpt.convert(tmp_path / "in", tmp_path / "again", format="orbax")
    assert "None in place of the functions at activation" in caplog.text


X = np.ones(2)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a.b": X, "a": {"b": X}}, "`a/b` and `a.b` are both `a.b`"),
        ({"a.0": "text", "a": [1]}, "are both `a.0`"),
        ({"k": {0: X, "0": X}}, "two keys that read the same"),
        ({"a": X, "a/0": X}, "`a/0` would be stored inside `a`"),
        ({"../up": X}, "not a valid folder name"),
        ({"/root": X}, "not a valid folder name"),
        ({"": X}, "not a valid folder name"),
        ({"é" * 128: 1}, "not a valid folder name"),
        ({"_METADATA": X}, "checkpoint's own _METADATA"),
        ({"checkpoint": X}, "checkpoint's own checkpoint"),
        ({"a~b": "text"}, "could not find it"),
        ({"raw": b"1"}, "of type bytes.*\n.*!raw"),
        ({"kind": enum.Enum("Kind", "A").A}, "of type"),
        ({"big": 2**63}, "more than 64 bits"),
        ({"names": np.array(["a"])}, "dtype <U1"),
        (X, "not a container"),
        ({}, "not a container"),
    ],
)
def test_what_orbax_would_confuse_or_cannot_hold_is_refused_first(tmp_path, tree, message):
    with pytest.raises(UnsupportedTypeError, match=message):
        converted(tmp_path, tree, "run/3")
    assert os.listdir(tmp_path) == ["in"]


def test_names_that_only_look_alike_are_kept_apart(tmp_path):
    tree = {"a.b": X, "a/b": X * 2, "a/c": {"d": X * 3}, "é #?%41": X * 4}
    assert_same(READERS["pytree"](converted(tmp_path, tree), None), tree)


def test_a_number_is_a_step_that_both_managers_restore_with_its_metrics(tmp_path):
    state, run = {"w": jnp.arange(4.0), "step": 3}, tmp_path / "back"
    with jaxckpt.CheckpointManager(tmp_path / "run") as manager:
        manager.save(3, state, metrics={"loss": 0.25})
    for place in ("back/4", "back/3/default", "gemma_2"):
        jaxckpt.convert(tmp_path / "run/3", tmp_path / place, format="orbax")
    assert sorted(os.listdir(run)) == ["3", "4"]
    with ocp.CheckpointManager(run) as theirs:
        assert (theirs.all_steps(), theirs.metrics(3)) == ([3, 4], {"loss": 0.25})
        assert_same(theirs.restore(3), state)
        assert_same(theirs.restore(3, args=ocp.args.StandardRestore(state)), state)
    with v1.training.Checkpointer(run) as theirs:
        assert theirs.latest.metrics == {"loss": 0.25}
        assert_same(theirs.load(), state)
        assert_same(theirs.load(3, state, checkpointable_name="default"), state)
    assert_same(v1.load(run / "3"), state)
    assert_same(READERS["standard"](run / "4/state", state), state)
    assert_same(READERS["standard"](tmp_path / "gemma_2", state), state)
    ours = jaxckpt.CheckpointManager(run)
    assert ours.metrics(3) == {"loss": 0.25}
    assert_same(ours.resume(state)[0], state)


@pytest.mark.parametrize("place", ["3", "3/default"])
def test_orbax_sees_no_step_until_it_is_whole(tmp_path, monkeypatch, place):
    run, commit = tmp_path / "run", Destination.commit

    def look(*args):
        assert not ocp.CheckpointManager(run).all_steps()
        assert os.listdir(run) and not jaxckpt.CheckpointManager(run).steps()
        monkeypatch.setattr(Destination, "commit", commit)
        raise KeyboardInterrupt

    monkeypatch.setattr(Destination, "commit", look)
    with pytest.raises(KeyboardInterrupt):
        converted(tmp_path, {"w": X}, f"run/{place}", files={"a/b": "c"})
    assert not os.listdir(run)
    converted(tmp_path, {"w": X}, f"run/{place}")
    assert ocp.CheckpointManager(run).all_steps() == [3]


def test_on_a_bucket_the_commit_file_comes_last(tmp_path, bucket, monkeypatch):
    store, staged = open_store(f"{bucket.url}/3", Options()), chunks.staged

    def look(*args):
        assert not store.exists("commit_success.txt")
        with pytest.raises(jaxckpt.CheckpointNotFoundError, match="unfinished"):
            jaxckpt.load(store.url)
        seen.append(True)
        return staged(*args)

    seen, state = [], {"w": jnp.arange(4.0), "name": "a"}
    jaxckpt.save(tmp_path / "in", state)
    monkeypatch.setattr(chunks, "staged", look)
    jaxckpt.convert(tmp_path / "in", f"{store.url}/default", format="orbax")
    assert seen
    assert_same(jaxckpt.load(store.url), state)
    for key in [key for key in store.list() if not key.endswith("/")]:
        (file := tmp_path / "run/3" / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(store.read(key))
    by_file = ocp.CheckpointManagerOptions(temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath)
    assert_same(ocp.CheckpointManager(tmp_path / "run", options=by_file).restore(3), state)
    handler, by_file = ocp.PyTreeCheckpointHandler(), by_file.temporary_path_class
    assert_same(
        ocp.Checkpointer(handler, temporary_path_class=by_file).restore(tmp_path / "run/3/default"), state
    )


def test_a_live_tree_is_exported_as_a_step_with_files(tmp_path):
    files, holder = {"config.json": "{}", "assets/norm.json": "[]"}, Holder({"at": 1})
    state = {"w": on(mesh_of(x=4), ramp(8), "x"), "key": jax.random.key(1)}
    tree = {**state, "data": jaxckpt.Stateful(holder)}
    jaxckpt.export(tmp_path / "3/default", tree, format="orbax", files=files, metadata={"v": 1})
    state["data"] = {"at": 1}
    with ocp.CheckpointManager(tmp_path) as theirs:
        assert_same(theirs.restore(3, args=ocp.args.StandardRestore()), state)
        assert theirs.metadata(3).custom_metadata == {"v": 1}
    assert_same(v1.load(tmp_path / "3"), state)
    assert_same(jaxckpt.load(tmp_path / "3", state), state)
    assert (tmp_path / "3/assets/norm.json").read_text() == "[]"
