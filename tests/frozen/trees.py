"""The trees that `format-1/` was saved from. Checkpoints name this module's classes, so it cannot move."""

import collections
import dataclasses
import enum
import pathlib
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import nnx
from flax.core import FrozenDict
from jax.sharding import AxisType

import jaxckpt

STANDARD = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
)
EXTENDED = (
    "bfloat16 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn "
    "int1 int2 int4 uint1 uint2 uint4"
)
METADATA = {"note": "format 1", "tuple": (1, 2.5), 3: [None, b"x"]}


class Colour(enum.Enum):
    RED = 1


class Moments(NamedTuple):
    mu: object
    nu: object


@dataclasses.dataclass
class Config:
    width: int
    name: str


@dataclasses.dataclass
class Interval:
    ends: tuple


jaxckpt.register(Interval, name="frozen interval", encode=lambda x: x.ends, decode=Interval)


class Tied(nnx.Module):
    def __init__(self, value):
        self.embed = nnx.Param(jnp.full((2, 3), value), note="tied")
        self.head = self.embed
        self.mean = nnx.BatchStat(jnp.full(2, value + 1))


def nodes():
    """Every kind of node and value that returns as itself."""
    return {
        "values": [None, True, -7, 2**64 - 1, -(2**100), 0.1, float("inf"), 1 + 2j, "é", "\udc80", b"\0\xff"],
        "types": (np.dtype("<f4"), np.dtype(">i2"), np.float16, jnp.bfloat16, Colour.RED),
        "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("d:/e")],
        "keys": {0: 1, "0": 2, None: 3, (1, "a"): 4, 0.5: 5, b"k": 6, Colour.RED: 7, True: 8},
        "empty": [{}, [], ()],
        "ordered": collections.OrderedDict(z=1, a=2),
        "frozen": FrozenDict(a=1),
        "moments": Moments(1.5, 2.5),
        "registered": Interval((1, 5)),
    }


def objects(value):
    """Nodes that need their library or a `like` to return as themselves."""
    return {
        "config": Config(int(value), f"name {value}"),
        "function": np.tanh,
        "box": nn.Partitioned(jnp.full((2, 2), value), ("data", None)),
        "logical": nn.LogicallyPartitioned(jnp.full(2, value), ("embed",), rules=(("embed", "model"),)),
        "module": Tied(value),
    }


def with_bits(bits, dtype):
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def arrays():
    """Every dtype and kind of array, and keys that are not safe file names."""
    ramp = np.arange(6).reshape(2, 3)
    return {
        **{name: (ramp + 1).astype(name) for name in STANDARD.split()},
        **{name: with_bits(ramp % 2, np.dtype(getattr(ml_dtypes, name))) for name in EXTENDED.split()},
        **{name: ramp.astype(name) for name in ("U3", "S3", "M8[ns]", "m8[10s]", ">i4")},
        "scalar": np.float32(2.5),
        "no axes": np.array(7),
        "no elements": np.zeros((0, 3), np.float32),
        "padded": np.arange(16411 * 2, dtype=np.uint16).reshape(-1, 2) % 7,
        "names": {
            key: np.array([n]) for n, key in enumerate(["W", "w", "..", "", "zarr.json", "é", "k" * 200])
        },
    }


def sharded():
    """Every part of a spec that eight CPU devices can give."""
    auto = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    stage = jax.make_mesh((2,), ("stage",), axis_types=(AxisType.Explicit,), devices=jax.devices()[:2])
    ramp = jnp.arange(32.0).reshape(8, 4)
    return {
        "both": jax.device_put(ramp.astype(jnp.bfloat16), jax.NamedSharding(auto, jax.P("data", "model"))),
        "joined": jax.device_put(ramp, jax.NamedSharding(auto, jax.P(("data", "model")))),
        "pinned": jax.device_put(ramp, jax.NamedSharding(auto, jax.P(), memory_kind="pinned_host")),
        "stage": jax.device_put(ramp, jax.NamedSharding(stage, jax.P("stage"))),
        "weak": jnp.asarray(1.0),
        "key": jax.random.wrap_key_data(jnp.array([1, 2], jnp.uint32), impl="threefry2x32"),
    }


def blocks():
    """One chunk of two blocks."""
    return (np.arange(2**20 + 5) % 251).astype(np.uint8)
