"""A cast may round a value, but never turns it into another in silence."""

import contextlib
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import jaxckpt
from jaxckpt.errors import MismatchError
from jaxckpt.format.casts import castable
from jaxckpt.format.dtypes import EXTENDED, STANDARD, dtype_named

INTEGERS = [name for name in STANDARD + EXTENDED if "int" in name]
NARROW_FLOATS = ["float16", *(name for name in EXTENDED if name.startswith("float"))]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cast(values, source, target):
    dtype = dtype_named(target)
    return castable(np.array(values, dtype_named(source)), dtype, "w").astype(dtype).tolist()


def test_an_integer_is_kept_or_refused_between_every_pair_of_types():
    for source, target in itertools.product(INTEGERS, repeat=2):
        have, room = ml_dtypes.iinfo(source), ml_dtypes.iinfo(target)
        for n in {have.min, have.max, room.min - 1, room.min, room.max, room.max + 1}:
            if not have.min <= n <= have.max:
                continue
            if room.min <= n <= room.max:
                assert cast([0, n], source, target) == [0, n]
            else:
                with pytest.raises(MismatchError, match=f"w holds {n}.* does not fit {target}"):
                    cast([0, n], source, target)


@pytest.mark.parametrize("target", [*NARROW_FLOATS, "bfloat16", "float32"])
def test_a_float_is_rounded_but_never_overflows(target):
    most = float(ml_dtypes.finfo(target).max)
    assert cast([1, most * (1 + 1e-9)], "float64", target) == [1, most]
    for n in (most * 2, -most * 2):
        with pytest.raises(MismatchError, match=f"does not fit {target}"):
            cast([1, n], "float64", target)


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("target", [*NARROW_FLOATS, "bfloat16"])
def test_around_the_largest_value_a_cast_is_refused_unless_it_is_finite(source, target):
    most = min(float(ml_dtypes.finfo(target).max), float(ml_dtypes.finfo(source).max))
    for value in (most * (1 + np.arange(-8, 65) / 2.0 ** np.arange(7, 12)[:, None])).astype(source).flat:
        if np.isfinite(value):
            with contextlib.suppress(MismatchError):
                assert np.isfinite(cast([value], source, target)).all()


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([7e4, math.nan, -math.inf], "bfloat16", "float16"),
        ([np.finfo("float32").min], "float32", "bfloat16"),
        ([math.inf], "float32", "float8_e4m3fn"),
        ([math.nan], "float32", "float4_e2m1fn"),
        ([0.0], "float32", "float8_e8m0fnu"),
        ([1e300j], "complex128", "complex64"),
        ([0, 255], "uint8", "bool"),
        ([0, -1e9], "float32", "bool"),
        ([1, math.nan], "float32", "int32"),
        ([math.inf], "bfloat16", "int64"),
        ([2.0**31], "float32", "int32"),
        ([2.0**63], "float64", "int64"),
        ([-1.0], "float16", "uint8"),
        ([8.0], "float8_e5m2", "int4"),
        ([70_000], "int32", "float16"),
        (["9999-01-01"], "<M8[s]", "<M8[ns]"),
    ],
)
def test_a_value_that_the_new_dtype_lacks_is_refused(values, source, target):
    with pytest.raises(MismatchError, match="does not fit") as raised:
        cast(values, source, target)
    assert raised.value.leaf == "w"


def test_what_the_new_dtype_holds_passes(caplog):
    assert repr(cast([math.nan, -math.inf, 1e-30], "float32", "float16")) == "[nan, -inf, 0.0]"
    assert cast([-0.5, 255.5], "float32", "uint8") == [0, 255]
    assert cast([0, 1], "int4", "bool") == [False, True]
    assert cast([], "float32", "int4") == []
    assert cast([1.5], "float64", "complex64") == [1.5]
    assert not caplog.messages


@pytest.mark.parametrize(
    "arguments", [{}, {"transform": {"w": np.copy}}, {"resize": "w"}], ids=["cast", "transform", "resize"]
)
@pytest.mark.parametrize(
    ("value", "dtype"), [(np.int32(100), ml_dtypes.int4), (ml_dtypes.int4(-3), np.uint8)]
)
def test_no_route_of_a_load_wraps(tmp_path, value, dtype, arguments):
    jaxckpt.save(tmp_path, {"w": np.array([value])})
    with pytest.raises(MismatchError, match="does not fit"):
        jaxckpt.load(tmp_path, {"w": np.zeros(1 + ("resize" in arguments), dtype)}, cast=True, **arguments)


def test_no_route_turns_a_weight_into_infinity(tmp_path):
    tree = {"large": np.full(2**20, 1e5, "float32")}
    jaxckpt.save(tmp_path / "a", tree)
    for call in (
        lambda: jaxckpt.load(tmp_path / "a", dtype="float16"),
        lambda: jaxckpt.convert(tmp_path / "a", tmp_path / "b", dtype="float16"),
        lambda: jaxckpt.export(tmp_path / "b.safetensors", tree, dtype="float16"),
    ):
        with pytest.raises(MismatchError, match=r"large holds 100000\.0, which does not fit float16"):
            call()
    assert not [path for path in tmp_path.glob("b*") if path.is_file() or any(path.iterdir())]
