"""Every use of JAX's private API.

The array functions are shortcuts, several times quicker for each shard. Each is tried once on a small array
before it is trusted. If a release of JAX has changed it, that is logged, and the public route is taken.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
import numpy.typing as npt
from jax.sharding import Sharding

from jaxckpt.devices import hardware

_log = logging.getLogger("jaxckpt")
_SAMPLE = np.arange(3, dtype=np.int32)
_Assemble = Callable[[tuple[int, ...], Sharding, Sequence[Any], Sequence[Any], bool, bool], jax.Array]


def shard_arrays(array: jax.Array) -> Sequence[jax.Array]:
    """One single-device array for each addressable device, in the sharding's order."""
    if _works(_probe_arrays):
        return array._arrays  # type: ignore[attr-defined, no-any-return]
    return [shard.data for shard in array.addressable_shards]


def host_value(shard: Any) -> npt.NDArray[Any]:
    """The value of a single-device or replicated array: a view of host memory, and a copy of any other."""
    if _works(_probe_value):
        return shard._single_device_array_to_np_array_did_copy()[0]  # type: ignore[no-any-return]
    return np.asarray(shard)


def borrow(array: Any, positions: Sequence[int]) -> Callable[[int], npt.NDArray[Any]]:
    """Hold these CPU shards as a view does, in a fraction of its time. The result views the nth of them."""
    if _works(_probe_capsules):
        return _Borrowed(array, positions).view
    arrays = shard_arrays(array)
    return [host_value(arrays[position]) for position in positions].__getitem__


def copy_all(shards: Sequence[jax.Array], places: Sequence[Sharding]) -> list[jax.Array]:
    """Start a copy of each single-device array to its place, which is in another memory of its device."""
    if _works(_probe_copy):
        return _batched_copy(shards, places)
    return jax.device_put(list(shards), list(places), may_alias=False)  # type: ignore[no-any-return]


def assemble(
    shape: tuple[int, ...],
    sharding: Sharding,
    devices: Sequence[Any],
    values: Sequence[Any],
    weak: bool,
    committed: bool,
) -> jax.Array:
    """An array from each addressable device's value, with no collective. Aligned memory is not copied."""
    make: _Assemble = _batched_put if _works(_probe_put) else _public_put
    return make(shape, sharding, devices, values, weak, committed)


class _Tensor(ctypes.Structure):
    """`DLTensor` in dlpack.h. NumPy's own reader refuses bfloat16 and float8."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Borrowed:
    """Shards held by DLPack capsules.

    XLA aborts if a buffer's last array goes before its capsule. So the capsules come from a twin of the array
    that cannot be deleted, even through `jax.live_arrays`, and that is let go of after them.
    """

    __slots__ = ("_form", "_held")

    def __init__(self, array: Any, positions: Sequence[int]) -> None:
        twin = array._rewrap_with_aval_and_sharding(array.aval, array.sharding)
        twin.delete = type(None)  # which does nothing
        shards, lend = twin._arrays, jaxlib._jax.buffer_to_dlpack_managed_tensor
        self._held = twin, [lend(shards[position]) for position in positions]  # a tuple frees its last first
        self._form: Any = None

    def view(self, n: int) -> npt.NDArray[Any]:
        tensor = _Tensor.from_address(_contents(self._held[1][n], b"dltensor"))
        if self._form is None:  # which all of them share
            dtype, shape = self._held[0].dtype, tensor.shape[: tensor.ndim]
            strides = [step * dtype.itemsize for step in tensor.strides[: tensor.ndim]]
            self._form = ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize), shape, dtype, strides
        kind, shape, dtype, strides = self._form
        memory = kind.from_address(tensor.data + tensor.byte_offset)
        memory.owner = self._held
        return np.ndarray(shape, dtype, memory, 0, strides)


@functools.cache
def _works(probe: Callable[[Any], bool]) -> bool:
    try:
        with jax.set_mesh(None), jax.transfer_guard("allow"), jax.core.eval_context():
            if probe(jax.device_put(_SAMPLE, jax.local_devices()[0])):
                return True
        cause = "It gave a wrong result."
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    _log.warning(
        "JAX %s has changed %s, so jaxckpt takes a slower route. %s", jax.__version__, probe.__doc__, cause
    )
    return False


def _probe_arrays(sample: Any) -> bool:
    """Array._arrays"""
    [shard] = sample._arrays
    return isinstance(shard, jax.Array) and np.array_equal(shard, _SAMPLE)


def _probe_value(sample: Any) -> bool:
    """Array._single_device_array_to_np_array_did_copy"""
    value = sample._single_device_array_to_np_array_did_copy()[0]
    return isinstance(value, np.ndarray) and np.array_equal(value, _SAMPLE)


def _probe_capsules(sample: Any) -> bool:
    """buffer_to_dlpack_managed_tensor"""
    on_cpu = jax.device_put(_SAMPLE, jax.local_devices(backend="cpu")[0])
    return np.array_equal(_Borrowed(on_cpu, [0]).view(0), _SAMPLE)


def _probe_copy(sample: Any) -> bool:
    """batched_copy_array_to_devices_with_sharding"""
    place = hardware.sharding_on(sample.device, "pinned_host")
    [copy] = _batched_copy([sample], [place])
    return bool(copy.sharding == place) and np.array_equal(copy, _SAMPLE)


def _probe_put(sample: Any) -> bool:
    """batched_device_put"""
    made = [
        _batched_put(sample.shape, sample.sharding, [sample.device], [value], flag, flag)
        for value in (_SAMPLE, sample)
        for flag in (False, True)
    ]
    return all(np.array_equal(x, _SAMPLE) and x.weak_type == x.committed == n % 2 for n, x in enumerate(made))


def _batched_copy(shards: Sequence[jax.Array], places: Sequence[Any]) -> list[jax.Array]:
    from jax._src.lib import xla_client  # type: ignore[attr-defined]

    devices = [place._internal_device_list for place in places]
    always = [xla_client.ArrayCopySemantics.ALWAYS_COPY] * len(shards)
    return xla_client.batched_copy_array_to_devices_with_sharding(shards, devices, places, always)  # type: ignore[no-any-return]


def _batched_put(
    shape: tuple[int, ...],
    sharding: Sharding,
    devices: Sequence[Any],
    values: Sequence[Any],
    weak: bool,
    committed: bool,
) -> jax.Array:
    aval, put = _aval_and_put(shape, values[0].dtype, weak, sharding, isinstance(values[0], np.ndarray))
    return put(aval, sharding, values, list(devices), committed)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _aval_and_put(
    shape: tuple[int, ...], dtype: np.dtype[Any], weak: bool, sharding: Sharding, from_numpy: bool
) -> tuple[Any, Any]:
    from jax._src import core
    from jax._src.interpreters import pxla
    from jax._src.lib import xla_client  # type: ignore[attr-defined]

    shaped: Any = core.ShapedArray
    aval = core.update_aval_with_sharding(shaped(shape, dtype, weak), sharding)
    return aval, xla_client.batched_device_put if from_numpy else pxla.batched_device_put


def _public_put(
    shape: tuple[int, ...],
    sharding: Sharding,
    devices: Sequence[Any],
    values: Sequence[Any],
    weak: bool,
    committed: bool,
) -> jax.Array:
    with jax.set_mesh(None), jax.default_device(None if committed else devices[0]), jax.enable_x64(True):
        if committed:
            places = [hardware.sharding_on(d, sharding.memory_kind) for d in devices]
            shards = jax.device_put(list(values), places)
            array = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        else:
            array = jax.device_put(np.asarray(values[0]))
        if weak:
            from jax.extend.core.primitives import convert_element_type_p

            array = convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array


def key_value_client() -> Any:
    """The client of `jax.distributed`'s key-value service, or None where it was not initialized."""
    if not jax.distributed.is_initialized():
        return None
    from jax._src.distributed import global_state

    return global_state.client


# Set in the key-value service once any process has had SIGTERM, whether or not a sync point has come since.
PREEMPTION_KEY = "RECEIVED_PREEMPTION_NOTICE"


def reached_preemption_point(count: int) -> bool:
    """True on every process at one `count`, soon after any gets SIGTERM. Each call must count one higher."""
    from jax._src.distributed import global_state

    service = global_state.preemption_sync_manager  # None if jax_enable_preemption_service is off
    return service is not None and bool(service.reached_sync_point(count))


def distributed_count() -> int:
    """The processes given to `jax.distributed.initialize`, or 1. It does not start the backend."""
    from jax._src.distributed import global_state

    return global_state.num_processes if jax.distributed.is_initialized() else 1


def backend_started() -> bool:
    """Whether JAX has its devices. It does not initialize the backend or wait for that."""
    from jax._src import xla_bridge

    return getattr(xla_bridge, "_default_backend", True) is not None
