"""Checks that values fit the dtype that they are cast to."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import MismatchError
from jaxckpt.format.dtypes import EXTENDED


def castable(value: npt.NDArray[Any], dtype: np.dtype[Any], leaf: str) -> npt.NDArray[Any]:
    """`value`, ready to be cast to `dtype`. Rounding is silent, and a value out of range raises."""
    if (outside := unfit(value, dtype)) is not None:
        raise MismatchError(
            f"{leaf or 'The array'} holds {outside}, which does not fit {dtype}.",
            remedy="Ask for a wider dtype there, or clip or convert the values with `transform`.",
            leaf=leaf,
        )
    # ml_dtypes cannot convert between every pair of its own types; float32 holds them all exactly.
    return value if np.can_cast(value.dtype, dtype, "unsafe") else value.astype(np.float32)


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
    info = ml_dtypes.finfo(dtype.name)  # type: ignore[no-untyped-call]
    most = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)
    with np.errstate(all="ignore"):
        kept = np.array([math.inf, math.nan], np.float32).astype(dtype).real.astype(np.float32)
    held = frozenset(name for name, n in zip(("inf", "nan"), kept.tolist()) if repr(n) == name)
    return -most if float(info.min) < 0 else 0, most, held
