"""`.npz` files, with NumPy as the oracle, and the other archives that people pass."""

import gc
import io
import random
import shutil
import sys
import time
import tracemalloc
import zipfile
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CorruptCheckpointError, Options
from jaxckpt.storage.local import LocalStore

TIGHT = Options(memory_limit=2**22)
LARGE = np.random.default_rng(0).integers(0, 99, (8, 100, 320), np.int32)
ARRAYS = {
    "c": LARGE, "fortran": np.asfortranarray(LARGE), "big": np.asfortranarray(LARGE[:, :9].astype(">f4")),
    "scalar": np.array(1.5), "empty": np.zeros((0, 3)), "a/b": np.array([True, False]),
    "text": np.array(["é", "bc"]), "date": np.array(["2020"], "M8[D]"),
}  # fmt: skip
writers = pytest.mark.parametrize("write", [np.savez, np.savez_compressed])


@writers
def test_it_reads_as_numpy_does(tmp_path, write):
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 1000):
        write(path := tmp_path / "a.npz", **ARRAYS)
    assert b"PK\x06\x06" in path.read_bytes()[-200:] and jaxckpt.inspect(path).format == "npz"
    jaxckpt.verify(path, options=TIGHT)
    jaxckpt.convert(path, tmp_path / "c", options=TIGHT)
    for loaded in (jaxckpt.load(path), jaxckpt.load(path, options=TIGHT), jaxckpt.load(tmp_path / "c")):
        np.testing.assert_equal(loaded, ARRAYS)
        assert [a.dtype for a in loaded.values()] == [a.dtype for a in ARRAYS.values()]
    to = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y")), jax.P("x", None, "y"))
    for array in jaxckpt.load(path, select=["c", "fortran"], to=to, options=TIGHT).values():
        np.testing.assert_array_equal(array, LARGE)


@writers
@pytest.mark.parametrize("order", "CF")
def test_it_streams_within_the_limit_and_reads_little_twice(tmp_path, write, order):
    array = np.asarray(np.arange(2**22, dtype=np.int32).reshape(2048, -1) % 251, order=order)
    write(path := tmp_path / "a.npz", x=array)
    jaxckpt.verify(path)
    sizes, read = [], LocalStore.read

    def counting(*args):
        data = read(*args)
        sizes.append(len(data or b""))
        return data

    tracemalloc.start()
    try:
        with mock.patch.object(LocalStore, "read", counting):
            jaxckpt.verify(path, options=Options(memory_limit=2**23))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert sum(sizes) < 2 * array.nbytes


@writers
@pytest.mark.parametrize("name", ["c", "fortran"])
def test_a_flipped_bit_is_found_and_the_other_leaves_load(tmp_path, write, name):
    write(path := tmp_path / "a.npz", bad=ARRAYS[name], good=np.arange(3))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    for read in (jaxckpt.load, jaxckpt.verify):
        with pytest.raises(CorruptCheckpointError, match="Leaf bad is damaged"):
            read(path, options=TIGHT)
    assert jaxckpt.load(path, select="good")["good"].tolist() == [0, 1, 2]


@writers
def test_any_damage_gives_our_error_or_the_right_values(tmp_path, write):
    write(buffer := io.BytesIO(), a=np.arange(20), b=np.ones((2, 2)))
    chance, path = random.Random(0), tmp_path / "a.npz"
    for _ in range(150):
        data = bytearray(buffer.getvalue())
        data[chance.randrange(len(data))] ^= chance.randrange(1, 256)
        path.write_bytes(data[: chance.choice([None, None, None, chance.randrange(len(data))])])
        try:
            loaded = jaxckpt.load(path)
        except CorruptCheckpointError:
            continue
        assert all(value.tolist() in (list(range(20)), [[1, 1], [1, 1]]) for value in loaded.values())


def test_from_a_web_server(web):
    np.savez_compressed(web.files.root / "a.npz", **ARRAYS)
    np.testing.assert_equal(jaxckpt.load(f"{web.url}/a.npz"), ARRAYS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4])
def test_a_type_that_numpy_does_not_record_comes_from_like_or_transform(tmp_path, dtype):
    np.savez(path := tmp_path / "a.npz", w=np.arange(3).astype(dtype))
    view = {"w": lambda x: x.view(dtype)}
    jaxckpt.verify(path)
    jaxckpt.convert(path, tmp_path / "c", transform=view)
    for loaded in (
        jaxckpt.load(path, {"w": jnp.zeros(3, dtype)}),
        jaxckpt.load(path, transform=view),
        jaxckpt.load(tmp_path / "c"),
    ):
        assert (loaded["w"].dtype, loaded["w"].tolist()) == (dtype, [0, 1, 2])
    for like in (None, {"w": jnp.zeros(3, jnp.float16)}, {"w": jnp.zeros(3, jnp.uint8)}):
        with pytest.raises(jaxckpt.MismatchError, match="with no dtype"):
            jaxckpt.load(path, like, cast=like is not None)
    with pytest.raises(jaxckpt.UnsupportedTypeError, match="no dtype for w"):
        jaxckpt.convert(path, tmp_path / "untyped")


def test_what_is_not_read_is_named(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(tmp_path / "fields.npz", x=np.ones(2, "i1,i1"))
    np.save(tmp_path / "one.npy", np.ones(2))
    jaxckpt.save(tmp_path / "c", {"x": np.ones(2)})
    shutil.make_archive(tmp_path / "c", "zip", tmp_path, "c")
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", {"x": jnp.ones(2)})
    (tmp_path / "config.EQX").write_bytes(b'{"width": 2}\n' + (tmp_path / "model.eqx").read_bytes())
    for name, words in [
        ("objects.npz", "Python objects in 'x.npy'.*never opens pickles"),
        ("fields.npz", "'x.npy' the dtype .*fields"),
        ("one.npy", r"\.npy format"),
        ("c.zip", "zip archive of a jaxckpt checkpoint.*Unpack"),
        ("model.eqx", r"is an Equinox \.eqx file.*tree_deserialise_leaves"),
        ("config.EQX", r"is an Equinox \.eqx file"),
    ]:
        with pytest.raises(CorruptCheckpointError, match=f"(?s){words}"):
            jaxckpt.load(tmp_path / name)


def test_headers_are_parsed_though_collections_switch_threads(tmp_path):
    """Python 3.11.7 raises SystemError if one thread begins to parse while another is parsing."""
    np.savez(tmp_path / "many.npz", *[np.zeros((n, 2)) for n in range(40)])
    jaxckpt.inspect(tmp_path / "many.npz")
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: sys._getframe(1).f_code.co_name == "parse" and time.sleep(0.003))
    gc.set_threshold(3, 10**6)
    try:
        assert len(jaxckpt.inspect(tmp_path / "many.npz").leaves) == 40
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
