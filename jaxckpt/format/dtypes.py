"""The dtypes that can be stored, their names in a manifest, and which of their values are not finite."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

STANDARD = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
# ml_dtypes' types. Those narrower than a byte are stored one to a byte, as NumPy holds them.
EXTENDED = (
    "bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn",
    "int1", "int2", "int4", "uint1", "uint2", "uint4",
)  # fmt: skip
# NumPy's own fixed-width text, bytes and times, by their NumPy type strings.
_NUMPY_ONLY = re.compile(
    r"(?:<U|\|S)[1-9][0-9]{0,6}|<[mM]8(?:\[(?:[1-9][0-9]{0,8})?(?:[YMWDhms]|[munpfa]s)\])?"
)
_AT_ONCE = 2**16  # elements, whose temporaries stay in the CPU's cache


class NonFinite(NamedTuple):
    """A number of `width` bytes is NaN or infinite if `bits & mask == value`. A complex value is two."""

    width: int
    mask: int
    value: int


# Every floating-point type. Those with None have only finite values.
FLOATS = {
    "float16": NonFinite(2, 0x7C00, 0x7C00),
    "bfloat16": NonFinite(2, 0x7F80, 0x7F80),
    **dict.fromkeys(["float32", "complex64"], NonFinite(4, 0xFF << 23, 0xFF << 23)),
    **dict.fromkeys(["float64", "complex128"], NonFinite(8, 0x7FF << 52, 0x7FF << 52)),
    "float8_e3m4": NonFinite(1, 0x70, 0x70),
    "float8_e4m3": NonFinite(1, 0x78, 0x78),
    "float8_e5m2": NonFinite(1, 0x7C, 0x7C),
    "float8_e4m3fn": NonFinite(1, 0x7F, 0x7F),
    "float8_e8m0fnu": NonFinite(1, 0xFF, 0xFF),
    **dict.fromkeys(["float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz"], NonFinite(1, 0xFF, 0x80)),
    **dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"], None),
}


def has_nonfinite(data: npt.NDArray[np.uint8], pattern: NonFinite | None, /) -> bool:
    """Whether these little-endian elements hold a NaN or an infinity."""
    if pattern is None:
        return False
    bits = data.view(f"<u{pattern.width}")
    runs = (bits[start : start + _AT_ONCE] for start in range(0, len(bits), _AT_ONCE))
    return any((run & pattern.mask == pattern.value).any() for run in runs)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """False for text, bytes and times, which only NumPy holds."""
    return dtype.kind not in "USmM"


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """The stored name of `dtype` in either byte order, or None if it cannot be stored."""
    if not is_numeric(dtype):
        name = dtype.newbyteorder("<").str
        return name if _NUMPY_ONLY.fullmatch(name) else None
    return dtype.name if dtype.name in STANDARD or dtype.name in EXTENDED else None


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any] | None:
    """The little-endian dtype of a stored name, or None if there is no such dtype."""
    if name in STANDARD or _NUMPY_ONLY.fullmatch(name):
        return np.dtype(name)
    if name in EXTENDED:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return None


@functools.lru_cache(maxsize=256)
def itemsize_named(name: str) -> int | None:
    """The item size for a stored name, or None if there is no such dtype. It does not import ml_dtypes."""
    if name in EXTENDED:
        return 2 if name == "bfloat16" else 1
    return None if (dtype := dtype_named(name)) is None else dtype.itemsize


def is_floating(dtype: np.dtype[Any]) -> bool:
    return "float" in (dtype_name(dtype) or "")


def floating_dtype(dtype: Any) -> np.dtype[Any]:
    """The `dtype=` argument, checked."""
    found = dtype_named(dtype) if isinstance(dtype, str) else None
    try:
        name = dtype_name(np.dtype(dtype) if found is None else found)
    except (TypeError, ValueError):
        name = None
    if name is None or "float" not in name or (found := dtype_named(name)) is None:
        raise ValueError(
            f'dtype must be a floating-point type such as "bfloat16" or "float32", not {dtype!r}.'
        )
    return found
