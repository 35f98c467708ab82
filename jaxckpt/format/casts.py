"""Checks that values fit the dtype that they are cast to."""

from __future__ import annotations

import functools
import logging
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import MismatchError
from jaxckpt.format.dtypes import EXTENDED


def castable(value: npt.NDArray[Any], dtype: np.dtype[Any], leaf: str) -> npt.NDArray[Any]:
    """`value`, ready to be cast to `dtype`. Rounding is silent; values out of range warn or raise."""
    outside = unfit(value, dtype)
    if outside is not None and all("float" in d.name or d.kind == "c" for d in (value.dtype, dtype)):
        _warn_of_overflow(leaf, dtype)  # a mask's -1e9 may be meant to become -inf
    elif outside is not None and dtype.kind == "b":
        _warn_of_overflow(leaf, dtype)  # and its 255 to become True
    elif outside is not None:
        raise MismatchError(
            f"{leaf or 'The array'} holds {outside}, which does not fit {dtype}.",
            remedy="Ask for a wider dtype there, or clip the values with `transform`.",
            leaf=leaf,
        )
    # ml_dtypes cannot convert between every pair of its own types; float32 holds them all exactly.
    return value if np.can_cast(value.dtype, dtype, "unsafe") else value.astype(np.float32)


@functools.lru_cache(maxsize=4096)  # a large leaf is cast in many parts
def _warn_of_overflow(leaf: str, dtype: np.dtype[Any]) -> None:
    logging.getLogger("jaxckpt").warning(
        "%s holds values that %s cannot represent, which become %s. Ask for a wider dtype.",
        leaf or "The array",
        dtype,
        "True" if dtype.kind == "b" else "infinite, NaN or clipped",
    )


def unfit(value: npt.NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """One of the values that are outside the range of `dtype`, or None."""
    if not value.size or dtype.kind in "US":
        return None
    if dtype.kind in "mM":  # a finer unit has a shorter range
        try:
            lost = value[value.astype(dtype).astype(value.dtype).view("i8") != value.view("i8")]
        except OverflowError:  # older releases of NumPy wrap around
            return value.flat[np.abs(value.view("i8")).argmax()]
        return lost[0] if lost.size else None
    if value.dtype.kind == "c":
        return unfit(value.real, dtype) or unfit(value.imag, dtype)
    (low, high, specials), (least, most, held) = _range(value.dtype), _range(dtype)
    if least <= low and high <= most and specials <= held:
        return None
    for part in np.nditer(
        value, ["external_loop", "buffered"], casting="unsafe", buffersize=2**18,
        op_dtypes=[np.float32 if value.dtype.name in EXTENDED else value.dtype],  # which reduces far faster
    ):  # fmt: skip
        numbers = np.asarray(part)
        ends = [numbers.min().item(), numbers.max().item()]
        if not all(map(math.isfinite, ends)):
            finite = numbers[np.isfinite(numbers)]
            ends = np.unique(numbers[~np.isfinite(numbers)]).tolist()
            ends += [finite.min().item(), finite.max().item()] if finite.size else []
        for n in ends:
            if not (least < n < most if math.isfinite(n) else repr(abs(n)) in held):
                return int(n) if "int" in value.dtype.name else n
    return None


@functools.lru_cache(maxsize=64)
def _range(dtype: np.dtype[Any]) -> tuple[float, float, frozenset[str]]:
    """The open interval of the numbers that round into `dtype`, and which of "inf" and "nan" it holds."""
    import ml_dtypes

    if dtype.kind == "b":
        return -1, 2, frozenset()
    if "int" in dtype.name:
        room = ml_dtypes.iinfo(dtype.name)  # type: ignore[no-untyped-call]
        return int(room.min) - 1, int(room.max) + 1, frozenset()
    # bfloat16 has float32's exponents, so that commonest of casts needs no pass over the values.
    info = ml_dtypes.finfo(np.float32 if dtype.name == "bfloat16" else dtype.name)  # type: ignore[no-untyped-call]
    most = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    with np.errstate(all="ignore"):
        kept = np.array([math.inf, math.nan], np.float32).astype(dtype).real.astype(np.float32)
    held = frozenset(name for name, n in zip(("inf", "nan"), kept.tolist()) if repr(n) == name)
    return -most if float(info.min) < 0 else 0, most, held
