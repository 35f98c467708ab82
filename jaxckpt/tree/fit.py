"""Whether one saved leaf fits one leaf of `like`, and what must be done to it on the way."""

from __future__ import annotations

import cmath
import contextlib
import enum
import pathlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.casts import unfit
from jaxckpt.format.dtypes import EXTENDED, dtype_name, dtype_named, is_floating, is_numeric
from jaxckpt.format.nodes import EnumMember, Placeholder, ScalarType, recorded, revived
from jaxckpt.reporting.text import array_text
from jaxckpt.tree.containers import is_abstract, is_array
from jaxckpt.tree.messages import Difference, info_text, mismatch, shown, value_text
from jaxckpt.tree.static import placeholder

Array = npt.NDArray[Any]
NUMBERS = (bool, int, float, complex)


class LeafMismatch(Exception):
    """Its arguments are those of a Difference, after the path."""


def like_text(like: Any) -> str:
    if is_array(like):
        return array_text(like.dtype, like.shape)
    return value_text(placeholder(like) or recorded(like))


def fit_array(info: ArrayInfo, like: Any, cast: bool, resize: bool, verb: str = "saved") -> ArrayInfo:
    """The array to make of a saved one for the array `like`. Raises LeafMismatch."""
    shape, dtype = tuple(like.shape), like.dtype
    if info.key_impl is None and info.shape == shape and info.dtype is dtype:
        return info
    text = f"{verb} {info_text(info)}, wanted {like_text(like)}"
    if info.key_impl is not None or not isinstance(dtype, np.dtype):
        _check_key(info, dtype, text)
        stored = info.dtype
    elif (stored := _stored_dtype(dtype, text)) != info.dtype:
        if not _has_cast(info.dtype, stored):
            raise LeafMismatch(
                text, "No cast keeps such values: change `like`, or convert them with `transform`."
            )
        if not cast and (info.shape == shape or resize):
            raise LeafMismatch(text, "cast")
    if info.leaf_shape != shape:
        if len(info.leaf_shape) != len(shape) or not resize:
            raise LeafMismatch(text, _shape_fix(info.leaf_shape, shape))
        if is_abstract(like):
            raise LeafMismatch(
                text, "`resize` takes the rest of a leaf from `like`, so put a real array there."
            )
    return _cast(info, stored, like)._replace(shape=shape + info.shape[len(info.leaf_shape) :])


def typed_by(info: ArrayInfo, like: Any) -> ArrayInfo:
    """An array of raw bytes, which is all that NumPy's files keep of bfloat16, with the dtype of `like`."""
    dtype: Any = like.dtype if is_array(like) else None
    if not isinstance(dtype, np.dtype) or dtype.name not in EXTENDED or dtype.itemsize != info.dtype.itemsize:
        raise LeafMismatch(
            f"saved {info_text(info)}, with no dtype",
            "NumPy does not record types such as bfloat16. Put the saved dtype in `like`, or give it with "
            "`transform`, as in lambda x: x.view(jnp.bfloat16).",
        )
    return info._replace(dtype=dtype)


def fit_number(info: ArrayInfo, like: Any, verb: str = "saved") -> None:
    """Raise LeafMismatch unless a saved array can stand for the Python number `like`."""
    if info.shape or not is_numeric(info.dtype):
        text = f"{verb} {info_text(info)}, wanted {type(like).__name__}"
        raise LeafMismatch(text, _shape_fix(info.leaf_shape, ()) if info.leaf_shape else "")


def as_number(like: Any, array: Any) -> Any:
    """The number in `array`, of `like`'s type unless that would change it."""
    number = np.asarray(array).item()
    try:
        converted = type(like)(number)
    except (TypeError, ValueError, OverflowError):
        return number
    return converted if converted == number else number


def number_as_array(number: Any, like: Any, cast: bool) -> tuple[Array, ArrayInfo]:
    """A saved value as the 0-d array `like`. A float is rounded as JAX would; all else must be exact."""
    text = f"saved {value_text(number)}, wanted {like_text(like)}"
    if type(number) not in NUMBERS or not isinstance(like.dtype, np.dtype) or not is_numeric(like.dtype):
        raise LeafMismatch(text)
    if like.shape:
        raise LeafMismatch(text, _shape_fix((), tuple(like.shape)))
    dtype = _stored_dtype(like.dtype, text)
    too_narrow = LeafMismatch(
        f"{text}, which cannot hold it", "Give `like` a wider dtype there, or a Python number."
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            array = np.array(number, dtype)
        held = array.item()
        if held != number and not (held != held and number != number):
            inexact = isinstance(held, float | complex)
            saturated = inexact and unfit(np.array(number, type(held)), dtype) is not None
            if (
                not (cmath.isfinite(held) and cmath.isfinite(number))
                or saturated
                or abs(held - number) >= (abs(number) / 2 if inexact else 1)
            ):
                raise too_narrow
            if not cast and not (inexact and isinstance(number, float | complex)):
                raise LeafMismatch(f"{text}, which would round it", "cast")
    except (OverflowError, TypeError, ValueError):
        raise too_narrow from None
    if isinstance(like, np.ndarray | np.generic):
        return array, ArrayInfo((), dtype, "numpy" if isinstance(like, np.ndarray) else "scalar")
    return array, ArrayInfo((), dtype, "jax", weak=bool(getattr(like, "weak_type", False)))


def fit_value(saved: Any, like: Any) -> Any:
    """The saved value for a leaf of `like` that is not an array. Raises LeafMismatch."""
    named = placeholder(like)
    text = f"saved {value_text(saved)}, wanted {like_text(like)}"
    if isinstance(like, enum.Enum) and _family(saved) != "function":
        # Other formats hold a member's value.
        members = (m for m in type(like) if type(m.value) is type(saved) and m.value == saved)
        member = revived(saved, type(like)) if isinstance(saved, EnumMember) else next(members, None)
        if not isinstance(member, type(like)):
            raise LeafMismatch(f"saved {value_text(saved)}, which is not a member of {type(like).__name__}")
        return member
    if _family(saved) != _family(named or recorded(like)):
        raise LeafMismatch(text)
    return like if named else revived(saved)


def with_floats(info: ArrayInfo, dtype: np.dtype[Any] | None) -> ArrayInfo:
    """`info` after the argument `dtype`, which casts floating-point arrays only."""
    if dtype is None or dtype == info.dtype or not is_floating(info.dtype):
        return info
    return info._replace(dtype=dtype, weak=False, big_endian=False)


def check_floats(like: Any, dtype: np.dtype[Any], saved: np.dtype[Any] | None) -> None:
    """Raise LeafMismatch if the array `like` disagrees with the argument `dtype`."""
    if not isinstance(like.dtype, np.dtype) or native(like.dtype) == dtype:
        return
    if is_floating(like.dtype) or (saved is not None and is_floating(saved)):
        raise LeafMismatch(
            f"`dtype` is {dtype}, but `like` has {like_text(like)}",
            "Give `like` that dtype, or leave `dtype` out and pass cast=True.",
        )


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def converter(
    functions: Sequence[Callable[[Array], Any]],
    info: ArrayInfo,
    path: str,
    where: str,
    *,
    argument: str = "transform",
    like: Any = None,
    cast: bool = False,
    resize: bool = False,
    dtype: np.dtype[Any] | None = None,
) -> Callable[[Array], Array]:
    """Apply `functions`, then check that their result fits `like` (None for none). The loader casts it."""
    if is_array(like) and not resize:  # only its type is needed, and the caller may want its memory back
        import jax

        like = jax.ShapeDtypeStruct(like.shape, like.dtype)  # type: ignore[no-untyped-call]

    def convert(value: Array) -> Array:
        for function in functions:
            try:
                result = function(value)
            except Exception as error:
                error.add_note(
                    f"Raised by `{argument}` on {shown(path)}, {array_text(value.dtype, value.shape)}."
                )
                raise
            value = np.asarray(result)
            if dtype_name(value.dtype) is None or isinstance(result, str | bytes):
                raise MismatchError(
                    f"{where}: `{argument}` returned {type(result).__name__} for {shown(path)}, not an "
                    f"array.",
                    leaf=path,
                )
        if like is None:
            if info.key_impl and (value.dtype, value.shape[-1:]) != (info.dtype, info.shape[-1:]):
                raise MismatchError(
                    f"{where}: `{argument}` turned the PRNG key {shown(path)} into "
                    f"{array_text(value.dtype, value.shape)}, which is not valid key data.",
                    remedy="Leave the key out of it, or return uint32 arrays as they are.",
                    leaf=path,
                )
            return value
        found = with_floats(info._replace(shape=value.shape, dtype=native(value.dtype)), dtype)
        try:
            if is_array(like):
                fit_array(found, like, cast, resize, "transformed to")
            else:
                fit_number(found, like, "transformed to")
        except LeafMismatch as error:
            raise mismatch(where, [Difference(path, *error.args)]) from None
        return value

    return convert


def after_transform(info: ArrayInfo, like: Any) -> ArrayInfo:
    """The array that a `transform` of a saved one has to give for the array `like`. Raises LeafMismatch."""
    text = f"saved {info_text(info)}, wanted {like_text(like)}"
    if info.key_impl is not None or not isinstance(like.dtype, np.dtype):
        _check_key(info, like.dtype, text)
        return info._replace(shape=(*like.shape, info.shape[-1]))
    return _cast(info, _stored_dtype(like.dtype, text), like)._replace(shape=tuple(like.shape))


def _cast(info: ArrayInfo, stored: np.dtype[Any], like: Any) -> ArrayInfo:
    """`info` with the dtype `stored`. If that is a change, the byte order is `like`'s too."""
    return info if stored == info.dtype else info._replace(dtype=stored, big_endian=not like.dtype.isnative)


def _family(value: Any) -> object:
    if type(value) in NUMBERS:
        return "number"
    if isinstance(value, np.dtype | ScalarType):
        return "dtype"
    if isinstance(value, Placeholder):
        return "function"
    return "path" if isinstance(value, pathlib.PurePath) else type(value)


def _stored_dtype(dtype: np.dtype[Any], text: str) -> np.dtype[Any]:
    name = dtype_name(dtype)
    if name is None or (stored := dtype_named(name)) is None:
        raise LeafMismatch(f"{text}, which is not a dtype that a checkpoint can hold")
    return stored


def _has_cast(saved: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    if not is_numeric(saved) or not is_numeric(wanted):
        return saved.kind == wanted.kind and bool(np.can_cast(saved, wanted))
    return saved.kind != "c" or wanted.kind == "c"


def _shape_fix(saved: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if saved and saved[1:] == wanted:
        return (
            "A saved leaf has one more leading axis. If that is `pmap`'s device axis, call "
            '`flax.jax_utils.unreplicate` before saving, or load with transform={"**": lambda x: x[0]}.'
        )
    if wanted and wanted[1:] == saved:
        return (
            "A leaf of `like` has one more leading axis. If that is `pmap`'s device axis, load into "
            "`flax.jax_utils.unreplicate(like)` and replicate the result."
        )
    if len(saved) != len(wanted):
        return "To reshape a leaf as it loads, pass `transform`."
    if sorted(saved) == sorted(wanted):
        order = [wanted[:i].count(size) for i, size in enumerate(wanted)]  # equal sizes keep their order
        axes = tuple([j for j, s in enumerate(saved) if s == size][n] for size, n in zip(wanted, order))
        function = "np.transpose" if len(saved) == 2 else f"lambda x: x.transpose{axes}"
        check = "Some axes have the same size, so check their order. " if any(order) else ""
        return f"{check}To transpose a leaf as it loads, pass transform={{path: {function}}}."
    # Resizing keeps each value at its index, which scrambles a leaf whose axes were moved or regrouped.
    if len({old < new for old, new in zip(saved, wanted) if old != new}) > 1:
        return "If a leaf's axes were moved or regrouped, pass a `transform` that transposes or reshapes it."
    return "resize"


def _check_key(info: ArrayInfo, dtype: Any, text: str) -> None:
    if info.key_impl is None:
        fix = "For a raw key, put `jax.random.key_data(key)` in `like`, then call `jax.random.wrap_key_data`."
        raise LeafMismatch(text, fix if info.dtype == np.uint32 else "")
    if isinstance(dtype, np.dtype):
        fix = "A typed key was saved: put `jax.random.key(0)` in `like`, in place of `jax.random.PRNGKey(0)`."
        raise LeafMismatch(text, fix if dtype == np.uint32 else "")
    with contextlib.suppress(ValueError):  # this JAX does not know the saved kind
        if sys.modules["jax"].random.key_dtype(info.key_impl) == dtype:
            return
    raise LeafMismatch(text, f"Make the key in `like` with `jax.random.key(0, impl={info.key_impl!r})`.")
