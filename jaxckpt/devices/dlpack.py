"""NumPy views of DLPack capsules, for any dtype."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

_UNSIGNED = 1  # kDLUInt
_CPU = 1  # kDLCPU


class _Tensor(ctypes.Structure):
    """The start of dlpack.h's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Offer(NamedTuple):
    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


def view_of(capsule: Any, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """The host memory that `capsule` holds. The view takes the capsule over, so this works once."""
    if dtype.itemsize > 2:
        return np.from_dlpack(_Offer(capsule))
    # NumPy refuses bfloat16 and float8, so it is told that they are integers.
    _tensor_in(capsule, b"dltensor").contents.type_code = _UNSIGNED
    return np.from_dlpack(_Offer(capsule)).view(dtype)
