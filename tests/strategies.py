"""Hypothesis strategies for arbitrary trees, and an exact comparison of two."""

import collections
import enum
import pathlib
import struct

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jaxckpt.format.dtypes import EXTENDED, STANDARD, dtype_named


class Colour(enum.Enum):
    RED = "red"
    GREEN = (0, 1, 0)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


Pair = collections.namedtuple("Pair", "first second")
Empty = collections.namedtuple("Empty", "")

DTYPES = [dtype for name in STANDARD + EXTENDED if (dtype := dtype_named(name)) is not None]
AWKWARD = [
    "",
    "0",
    "1",
    "0#2",
    "a",
    "A",
    "a/b",
    "b",
    "/",
    ".",
    "..",
    "value",
    "zarr.json",
    "*",
    "\ud800",
    "é\x1b",
]

texts = st.sampled_from(AWKWARD) | st.text(st.sampled_from("ab/#0 \n\0é日\udfff"), max_size=6)
integers = st.integers(-2, 2) | st.integers(-(2**130), 2**130) | st.sampled_from([2**63, 2**64, -(2**63) - 1])
floats = st.floats() | st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("d", bits)[0])
members = st.sampled_from([*Colour, Access(0), Access.READ, Access.READ | Access.WRITE])
_single_keys = texts | integers | st.none() | st.booleans() | floats | st.binary(max_size=2) | members
keys = st.one_of(texts, _single_keys, st.lists(_single_keys, max_size=2).map(tuple))
values = st.one_of(
    st.none(),
    st.booleans(),
    integers,
    floats,
    st.builds(complex, floats, floats),
    texts,
    st.binary(max_size=4),
    members,
    st.sampled_from([*DTYPES, np.dtype(">f4"), np.float32, jnp.bfloat16, jnp.bool_]),
    st.sampled_from([pathlib.Path("/a/b"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("c:/a")]),
)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 7]), max_size=3).map(tuple)


def random_array(dtype, shape, seed):
    """Random bits, as far as `dtype` has room for them."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if (
        dtype == np.bool_
        or dtype.name.startswith(("float4", "float6"))
        or dtype.name.endswith(("int1", "int2", "int4"))
    ):
        return np.asarray(rng.integers(0, 16 if dtype != np.bool_ else 2, shape)).astype(dtype)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


_seeds = st.integers(0, 2**16)
numpy_arrays = st.builds(random_array, st.sampled_from([*DTYPES, ">i4", ">f8"]), shapes, _seeds)
numpy_scalars = st.builds(random_array, st.sampled_from(DTYPES), st.just(()), _seeds).map(lambda x: x[()])
jax_arrays = st.builds(
    random_array, st.sampled_from(["float32", "int32", "uint8", "bool", jnp.bfloat16]), shapes, _seeds
).map(jax.device_put)
prng_keys = st.builds(jax.random.key, _seeds, impl=st.sampled_from(["threefry2x32", "rbg"]))
arrays = st.one_of(numpy_arrays, numpy_scalars, jax_arrays, prng_keys)


def trees(leaves=arrays | values, max_leaves=12):
    def containers(children):
        mappings = st.dictionaries(keys, children, max_size=4)
        return st.one_of(
            mappings,
            mappings.map(collections.OrderedDict),
            st.lists(children, max_size=3),
            st.lists(children, max_size=3).map(tuple),
            st.builds(Pair, children, children),
        )

    return st.recursive(leaves | st.just(Empty()), containers, max_leaves=max_leaves)


def fingerprint(x):
    """Equal for two trees only if their types, key order and bits all are."""
    if isinstance(x, dict):
        return type(x), [(fingerprint(key), fingerprint(value)) for key, value in x.items()]
    if isinstance(x, list | tuple):
        return type(x), [fingerprint(item) for item in x]
    if isinstance(x, jax.Array) and not isinstance(x.dtype, np.dtype):
        return str(x.dtype), fingerprint(jax.random.key_data(x))
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return type(x), x.dtype, x.shape, np.asarray(x).tobytes()
    if isinstance(x, float | complex):
        return type(x), struct.pack("dd", x.real, x.imag)
    return type(x), x


def assert_same(found, expected):
    assert fingerprint(found) == fingerprint(expected)
