"""Flax msgpack files, with the real library as the writer."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import CorruptCheckpointError, UnsupportedTypeError
from tests.sources.reading import assert_same, opened, read_all


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint_3"


def test_every_kind_of_leaf_loads_as_flax_restores_it(file, engine):
    tree = {
        "arrays": [np.arange(6).astype(d).reshape(2, 3) for d in ("bfloat16", "int4", "complex64", "bool")],
        "shapes": {
            "0-d": np.array(1.5),
            "empty": np.zeros((2, 0)),
            "long": np.arange(70_000, dtype=np.int16),
        },
        "scalar": np.float32(2.5),
        "numbers": [0, -1, -33, 200, 2**16, -(2**40), 2**64 - 1, 0.1, True, None, 1 + 2j],
        "text": ["", "é" * 20, "x" * 70_000, b"\0\1"],
        "empty": {"dict": {}, "list": []},
        "wide": {str(i): i for i in range(20)},
    }
    file.write_bytes(serialization.msgpack_serialize(tree))
    loaded = jaxckpt.load(file, options=jaxckpt.Options(engine=engine))
    assert_same(loaded, serialization.msgpack_restore(file.read_bytes()))
    assert type(loaded["scalar"]) is np.float32


def test_a_train_state_loads_into_its_own_classes(file):
    model = nn.Dense(4)
    params = model.init(jax.random.key(0), jnp.ones(3))["params"]
    like = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
    state = jax.jit(lambda s: s.apply_gradients(grads=s.params))(like)
    file.write_bytes(serialization.to_bytes(state))
    loaded = jaxckpt.load(file, like)
    assert jax.tree.structure(loaded) == jax.tree.structure(state) and loaded.step == 1
    assert_same(jax.tree.leaves(loaded)[1:], jax.tree.leaves(state)[1:])


def test_a_chunked_array_is_joined_and_resharded(file, monkeypatch, engine):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)  # twelve parts, which end in the middle of rows
    tree = {
        "a": np.ones(2, np.int32),
        "big": np.arange(288, dtype=np.float32).reshape(18, 16),
        "z": np.ones(3),
    }
    file.write_bytes(serialization.to_bytes(tree))
    assert b"__msgpack_chunked_array__" in file.read_bytes()
    assert_same(read_all(file, engine=engine), tree)
    columns = NamedSharding(jax.make_mesh((8,), ("x",)), P(None, "x"))
    big = jaxckpt.load(file, select="big", to=columns, options=jaxckpt.Options(engine=engine))["big"]
    assert big.sharding == columns
    assert_same(big, tree["big"])


def test_a_bare_array_and_an_early_namedtuple_load(file):
    file.write_bytes(serialization.to_bytes(np.arange(3)))
    assert_same(read_all(file), np.arange(3))
    early = {"name": "State", "fields": {"0": "mu", "1": "nu"}, "values": {"0": 1, "1": 2}}
    file.write_bytes(msgpack.packb({"old": early, "mine": {"name": "x", "fields": 1, "values": 2}}))
    assert read_all(file) == {"old": {"mu": 1, "nu": 2}, "mine": {"name": "x", "fields": 1, "values": 2}}


def test_a_file_cut_anywhere_is_called_truncated(file):
    data = serialization.to_bytes({"a": {"w": np.ones(3)}, "b": "text", "c": np.ones(1)})
    for size in range(1, len(data)):
        file.write_bytes(data[:size])
        with pytest.raises(CorruptCheckpointError, match="truncated"):
            opened(file)


def array(shape, dtype, data):
    return msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (msgpack.packb({"w": array([2**40], "float32", b"1234")}), "bytes that its shape needs"),
        (msgpack.packb({"w": array([1], "object", bytes(8))}), "'object', which jaxckpt does not read"),
        (msgpack.packb({"w": array([-1], "uint8", b"")}), "for the shape"),
        (msgpack.packb({"w": msgpack.ExtType(9, b"x")}), "extension type 9"),
        (
            msgpack.packb(
                {
                    "__msgpack_chunked_array__": True,
                    "shape": {"0": 9},
                    "chunks": {"0": array([1], "uint8", b"x")},
                }
            ),
            "do not make up their array",
        ),
        (b"\x91" * 10**5, "deeper than the limit"),
        (b"\xdd\xff\xff\xff\xff\0", "truncated"),
        (b"\x91\xdb\xff\xff\xff\xff", "truncated"),
        (b"\x82\xa1a\0\xa1a\1", "same key twice"),
        (b"\x81\xa1a\0\0", "after its tree"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_false_file_is_refused(data, cause, file):
    file.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match=cause):
        opened(file)


def test_an_array_kept_outside_the_file_is_not_taken_for_text(file):
    file.write_bytes(msgpack.packb({"w": "//GDAPlaceholder:params/w"}))
    with pytest.raises(UnsupportedTypeError, match="'params/w' outside the file"):
        opened(file)


def test_shards_load_as_one_tree(tmp_path):
    tree = {"net": {"a": np.ones(2, np.float32), "b": {"c": np.arange(3)}}, "step": 3}
    one, two = "flax_model-00001-of-00002.msgpack", "flax_model-00002-of-00002.msgpack"
    (tmp_path / one).write_bytes(serialization.to_bytes({"net": {"a": tree["net"]["a"]}}))
    (tmp_path / two).write_bytes(serialization.to_bytes({"net": {"b": tree["net"]["b"]}, "step": 3}))
    index = tmp_path / "flax_model.msgpack.index.json"
    index.write_text(json.dumps({"weight_map": {"net/a": one, "net/b/c": two}}))
    for path in (index, tmp_path):
        np.testing.assert_equal(jaxckpt.load(path), tree)
    (tmp_path / two).unlink()
    with pytest.raises(CorruptCheckpointError, match=f"{two} is missing"):
        jaxckpt.load(index)
