"""Resharding and surgery on sharded targets: the values, the bytes read, and the memory taken."""

import itertools
import mmap
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import Options
from jaxckpt.loading.transfer import Buffers
from tests.accelerator import accelerators
from tests.rig import MIB, abstract, assert_holds, mesh_of, on, ramp, recorded_reads

BIG = ramp(2048, 2048)
LAYERS = [ramp(192, 256) + n for n in range(4)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, mesh = tmp_path_factory.mktemp("parts"), mesh_of(x=4, y=2)
    layers = [on(mesh, layer, "x", "y") for layer in LAYERS]
    jaxckpt.save(path, {"big": on(mesh, BIG, "x"), "layers": layers, "bias": on(mesh, ramp(8), "x")})
    return path


@pytest.fixture(params=[(0, None), (0, 2**19), (8, None), (8, 2**19)], ids=str)
def load(request, saved):
    """Loads on either route, with and without a limit that cuts the leaves into slabs."""
    count, limit = request.param
    with accelerators(count):
        yield lambda like=None, **args: jaxckpt.load(saved, like, options=Options(memory_limit=limit), **args)


def first_layer(path):
    return "w" if path == "layers/0" else None


def stack(path):
    return ("w", int(path[-1])) if path.startswith("layers") else None


def test_cast(load):
    like = abstract(mesh_of(a=3, b=2), (192, 256), "a", "b", dtype=jnp.bfloat16)
    w = load({"w": like}, rename=first_layer, cast=True)["w"]
    assert w.sharding == like.sharding
    assert_holds(w, LAYERS[0].astype(jnp.bfloat16))


@pytest.mark.parametrize("shape", [(400, 256), (100, 300), (8, 8)])
@pytest.mark.parametrize("to", [None, "numpy"])
def test_resize_takes_the_rest_from_like(load, shape, to):
    expected = -ramp(*shape)
    like = on(mesh_of(a=4, b=2), expected.copy(), "a", "b")
    expected[:192, :256] = LAYERS[0][: shape[0], : shape[1]]
    assert_holds(load({"w": like}, rename=first_layer, resize="w", to=to)["w"], expected)
    assert_holds(like, -ramp(*shape))


@pytest.mark.parametrize("spec", [("a",), (None, "b", "a")])
def test_stacking(load, spec):
    like = abstract(mesh_of(a=2, b=3), (4, 192, 256), *spec)
    assert_holds(load({"w": like}, rename=stack)["w"], np.stack(LAYERS))


def test_a_stack_keeps_the_spec_of_its_layers(load):
    assert load(rename=stack)["w"].sharding.spec == P(None, "x", "y")


def test_stacking_casting_and_resizing_together(load):
    expected = np.full((6, 200, 128), -1, np.int32)
    like = on(mesh_of(a=2, b=2), expected.copy(), "a", "b")
    expected[:4, :192] = np.stack(LAYERS)[..., :128]
    assert_holds(load({"w": like}, rename=stack, resize="w", cast=True)["w"], expected)


def test_transform(load):
    like = abstract(mesh_of(a=8), (256, 192), "a", dtype=jnp.bfloat16)
    w = load({"w": like}, rename=first_layer, transform={"w": np.transpose}, cast=True)["w"]
    assert w.sharding == like.sharding
    assert_holds(w, LAYERS[0].T.astype(jnp.bfloat16))
    flat = load(rename=first_layer, transform={"w": np.ravel})["w"]
    assert flat.sharding.spec == P("x")
    assert_holds(flat, LAYERS[0].ravel())


def bytes_read(reads):
    """The total, once it is clear that no byte was read twice."""
    for (key, offset, length), (next_key, next_offset, _) in itertools.pairwise(sorted(reads)):
        assert key != next_key or offset + length <= next_offset
    return sum(length for _, _, length in reads)


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("spec", [(), (None, ("a", "b")), ("b",), ("a", "b")])
def test_resharding_reads_each_block_once_and_never_gathers_the_array(
    saved, monkeypatch, engine, spec, count
):
    sharding, shapes, real = NamedSharding(mesh_of(a=4, b=2), P(*spec)), set(), Buffers.allocate
    monkeypatch.setattr(
        Buffers, "allocate", lambda self, n, shape, dtype: shapes.add(shape) or real(self, n, shape, dtype)
    )
    with accelerators(count) as simulated, recorded_reads() as reads:
        big = jaxckpt.load(saved, select="big", to=sharding, options=Options(engine=engine))["big"]
    assert bytes_read(reads) == BIG.nbytes
    if count:
        assert simulated.moved["from_pinned"] == 8 * big.addressable_shards[0].data.nbytes
    else:
        assert shapes == {sharding.shard_shape(BIG.shape)}
    assert_holds(big, BIG)


def test_bytes_read_are_in_proportion_to_what_is_wanted(saved):
    for args, nbytes in [
        ({"select": "bias"}, 32),
        ({"select": "layers/2"}, LAYERS[2].nbytes),
        ({"rename": stack}, 4 * LAYERS[0].nbytes),
        ({"like": {"bias": ramp(8)}, "partial": True}, 32),
        ({"like": {"big": np.empty((600, 2048), np.float32)}, "select": "big", "resize": "big"}, 5 * MIB),
    ]:
        with recorded_reads() as reads:
            jaxckpt.load(saved, **args)
        assert bytes_read(reads) == nbytes, args


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_cast_streams_within_the_limit(tmp_path, engine, compression):
    options = Options(engine=engine, compression=compression, memory_limit=8 * MIB)
    jaxckpt.save(tmp_path, BIG, options=options)
    like = abstract(mesh_of(a=4), BIG.shape, None, "a", dtype=np.int32)
    tracemalloc.start()
    try:
        with recorded_reads() as reads:
            loaded = jaxckpt.load(tmp_path, like, cast=True, options=options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Where the result is mapped memory, it is not traced.
    assert peak < 8 * MIB + (0 if hasattr(mmap, "MADV_HUGEPAGE") else BIG.nbytes)
    assert sum(length for _, _, length in reads) <= BIG.nbytes
    assert_holds(loaded, BIG.astype(np.int32))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_slabs_follow_the_saved_shards_so_that_no_chunk_is_read_twice(tmp_path, compression):
    options = Options(compression=compression, memory_limit=32 * MIB)
    jaxckpt.save(tmp_path, on(mesh_of(x=8), BIG, None, "x"), options=options)
    with accelerators(), recorded_reads() as reads:
        loaded = jaxckpt.load(
            tmp_path, abstract(mesh_of(x=2), BIG.shape, "x"), options=Options(memory_limit=64 * MIB)
        )
    assert bytes_read(reads) <= BIG.nbytes
    assert_holds(loaded, BIG)


def test_a_transform_holds_one_leaf_at_a_time(tmp_path):
    seen = []

    def double(value):
        assert all(reference() is None for reference in seen)
        result = 2 * value
        seen.extend([weakref.ref(value), weakref.ref(result)])
        return result

    jaxckpt.save(tmp_path, [jax.device_put(layer) for layer in LAYERS])
    for found, layer in zip(jaxckpt.load(tmp_path, transform={"*": double}), LAYERS, strict=True):
        assert_holds(found, 2 * layer)


@pytest.mark.parametrize("transform", [None, {"x": np.copy}])
@pytest.mark.parametrize("saved_as", ["<f4", ">f4"])
@pytest.mark.parametrize("dtype", ["<f8", ">f8", jnp.bfloat16])
def test_a_cast_takes_the_byte_order_of_like(tmp_path, saved_as, dtype, transform):
    jaxckpt.save(tmp_path, {"x": np.arange(4, dtype=saved_as)})
    found = jaxckpt.load(tmp_path, {"x": np.zeros(4, dtype)}, cast=True, transform=transform)["x"]
    assert found.dtype == np.dtype(dtype)
    assert found.tobytes() == np.arange(4).astype(dtype).tobytes()
