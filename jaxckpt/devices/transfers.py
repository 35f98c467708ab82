"""Every operation that moves an accelerator's bytes or asks about its memory. The tests simulate this class.

A program runs on all of an array's local devices at once, so that it is compiled once for them all. It takes
their shards end to end as one array, under `shard_map`: each device works alone, and none talks to another.

XLA may widen narrow floats to move them, which changes the bits of their NaNs, so they move as integers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxckpt.devices import hardware, jax_internals
from jaxckpt.devices.hardware import Device
from jaxckpt.format.arrays import Shape
from jaxckpt.runtime.workers import Workers

T = TypeVar("T")
Values = npt.NDArray[Any]
Devices = tuple[Device, ...]
Shards = Sequence[jax.Array]  # of one shape and dtype, one on each of some devices
_SPLIT, _SAME = jax.P("device"), jax.P()  # type: ignore[no-untyped-call]
_making = threading.Lock()
FAILURES = (RuntimeError, ValueError)  # JAX raises either when memory runs out


class Sum(NamedTuple):
    """A compiled all-reduce, and the global array that it takes."""

    program: Callable[[jax.Array], jax.Array]
    shape: Shape
    sharding: Sharding


class Transfers:
    """Methods that return a JAX array are asynchronous, so their errors may surface only in `wait`."""

    # Before 0.11, JAX copies all that it sends into pinned memory of its own, even from pinned memory.
    stages = jax.__version_info__ < (0, 11)

    def pins(self, device: Device) -> bool:
        """Whether to use pinned memory. A TPU's is tiled, so NumPy would get a second copy of it."""
        return bool(device.platform == "gpu")

    def pinned_limit(self) -> int:
        """The size at which each GPU's pool of pinned memory stops growing."""
        with contextlib.suppress(KeyError, ValueError):  # XLA also ignores a value that is not an integer
            return int(os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"]) * 2**30
        return 64 * 2**30

    def free_memory(self, device: Device) -> int:
        """A device that does not say is taken to have room, until it refuses."""
        with contextlib.suppress(*FAILURES, KeyError, TypeError):
            stats = device.memory_stats()
            return int(stats["bytes_limit"] - stats["bytes_in_use"])
        return 2**62

    def wait(self, arrays: Sequence[jax.Array]) -> None:
        jax.block_until_ready(list(arrays))  # type: ignore[no-untyped-call]

    def copy(self, arrays: Sequence[Shards], devices: Devices) -> list[Shards]:
        """Copies of all these arrays' shards, by one program. None may be a scalar."""
        copies = _run(devices, lambda: program(copy_all, devices)([_joined(a, devices) for a in arrays]))
        return [jax_internals.shard_arrays(copy) for copy in copies]

    def slice(self, shards: Shards, devices: Devices, part: tuple[slice, ...]) -> Shards:
        """A copy of that part of each. One compilation serves all the parts of a shape."""
        start, shape = [s.start for s in part], tuple([s.stop - s.start for s in part])
        run = program(take_part, devices, shape)
        return jax_internals.shard_arrays(_run(devices, lambda: run(_joined(shards, devices), start)))

    def to_host(self, shards: Sequence[jax.Array]) -> list[Values]:
        """Copies in ordinary memory, or views of offloaded shards. Aliases keep JAX from caching them."""
        with _on(shards[0].device):
            aliases = [jax.make_array_from_single_device_arrays(s.shape, s.sharding, [s]) for s in shards]
            for alias in aliases:
                alias.copy_to_host_async()
            return [np.asarray(alias) for alias in aliases]

    def to_pinned(self, shards: Sequence[jax.Array], devices: Sequence[Device]) -> list[jax.Array]:
        """Copies in pinned memory, by one call. Each returns to its device's pool when it is gone."""
        places = {device: hardware.sharding_on(device, "pinned_host") for device in set(devices)}
        with _on(devices[0]):
            return jax_internals.copy_all(shards, [places[device] for device in devices])

    def view(self, pinned: jax.Array) -> Values:
        """A view of a result of `to_pinned`, which keeps it alive. A copy if it is packed or transposed."""
        with jax.transfer_guard("allow"):
            value = jax_internals.host_value(pinned)
        if not value.flags.owndata:
            weakref.finalize(value, id, pinned).atexit = False
        return value

    def pinned_bytes(self, nbytes: int, device: Device) -> npt.NDArray[np.uint8]:
        """Pinned memory to write into, which returns to the device's pool when the array is gone."""
        with _on(device):
            place = hardware.sharding_on(device, "pinned_host")
            owner = jax.device_put(np.zeros(nbytes, np.uint8), place, may_alias=False).block_until_ready()
            memory: Any = (ctypes.c_uint8 * nbytes).from_address(owner.unsafe_buffer_pointer())
        memory.owner = owner
        return np.frombuffer(memory, np.uint8)

    def to_devices(
        self,
        values: Sequence[Any],
        devices: Sequence[Device],
        shape: Shape,
        sharding: Sharding,
        weak: bool = False,
        committed: bool = True,
    ) -> jax.Array:
        """An array from each device's shard. `values` must not change until it is ready."""
        return jax_internals.assemble(shape, sharding, devices, values, weak, committed)

    def zeros(self, shape: Shape, dtype: np.dtype[Any], devices: Devices) -> Shards:
        return jax_internals.shard_arrays(_run(devices, program(zeros, devices, shape, dtype)))

    def update(
        self, shards: Shards, devices: Devices, parts: Shards, starts: Sequence[Shape]
    ) -> tuple[Shards, jax.Array]:
        """Write each device's part into its shard, which is donated.

        The second result is ready when the writes are done, and stays valid after the next donation.
        """
        arguments = shards, parts, [np.array(start, np.int64) for start in starts]
        run = program(put_part, devices)
        updated, done = _run(devices, lambda: run(*[_joined(each, devices) for each in arguments]))
        return jax_internals.shard_arrays(updated), done

    def reinterpret(self, shards: Shards, devices: Devices, dtype: np.dtype[Any]) -> Shards:
        """The same bits as another dtype. The shards are donated."""
        run = program(reinterpret, devices, dtype)
        return jax_internals.shard_arrays(_run(devices, lambda: run(_joined(shards, devices))))

    def prepare(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        devices: Devices,
        parts: Mapping[Shape, Devices],
        workers: Workers,
    ) -> list[Future[None]]:
        """Start compiling what puts such shards together. `parts` has the devices that get each shape."""

        def compile(function: Callable[..., Any], on: Devices, static: Any, *arrays: Any) -> Future[None]:
            return workers.submit(_compile, function, on, static, arrays)

        bits = carrier(dtype)
        compiling = [compile(zeros, devices, (shape, bits))]
        for part, some in parts.items():
            start = (len(shape),), np.dtype(np.int64)
            compiling.append(compile(put_part, some, (), (shape, bits), (part, bits), start))
        if bits != dtype:
            compiling.append(compile(reinterpret, devices, (dtype,), (shape, bits)))
        return compiling

    def sum(self, compiled: Sum, shards: Sequence[jax.Array]) -> list[jax.Array]:
        """This process's shards of an all-reduce. Every process that has a device in it must call this."""
        with _on(shards[0].device):
            array = jax.make_array_from_single_device_arrays(compiled.shape, compiled.sharding, list(shards))
            sums = {shard.device: shard for shard in jax_internals.shard_arrays(compiled.program(array))}
        return [sums[shard.device] for shard in shards]

    def relayout(self, shard: jax.Array, layout: Any) -> jax.Array:
        from jax.experimental.layout import Format

        return _run((shard.device,), lambda: jax.device_put(shard, Format(layout, shard.sharding)))  # type: ignore[no-any-return]


current = Transfers()


def carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype as which `dtype` passes through a program unchanged."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and jax.dtypes.itemsize_bits(dtype) in (8, 16)
    return np.dtype(f"u{dtype.itemsize}") if narrow else dtype


@functools.lru_cache(maxsize=32)
def compile_sum(devices: tuple[tuple[Device, ...], ...], words: int) -> Sum:
    """An all-reduce of `words` uint32s on each device, down the columns. Each process has one row."""
    mesh = Mesh(np.array(devices), ("process", "device"))
    untyped: Any = jax
    taken, given = untyped.P(("process", "device")), untyped.P("device")
    add = functools.partial(jax.lax.psum, axis_name="process")
    spec = untyped.ShapeDtypeStruct((mesh.size * words,), np.uint32, sharding=NamedSharding(mesh, taken))
    with _on(mesh.local_devices[0]):
        total = jax.shard_map(add, mesh=mesh, in_specs=taken, out_specs=given)
        return Sum(jax.jit(total).lower(spec).compile(), spec.shape, spec.sharding)


@contextlib.contextmanager
def _on(device: Device) -> Iterator[None]:
    """Overrides the caller's JAX settings that could block a transfer or change its bits."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(True),
        jax.default_device(device),
        jax.transfer_guard("allow"),
        jax.no_tracing(False),
        jax.disable_jit(False),
    ):
        yield


def _run(devices: Devices, call: Callable[[], T]) -> T:
    """Run a program that only moves values, with JAX's NaN and infinity checks off."""
    config: Any = jax.config
    if not config.jax_debug_nans and not config.jax_debug_infs:
        with _on(devices[0]):
            return call()

    def unchecked() -> T:
        with jax.debug_nans(False), jax.debug_infs(False), _on(devices[0]):
            return call()

    with contextlib.closing(Workers(1)) as aside:  # JAX would leave these checks off for the thread
        return aside.submit(unchecked).result()


@functools.lru_cache(maxsize=256)
def _in_a_row(devices: Devices) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("device",)), _SPLIT)


def _joined(shards: Sequence[Any], devices: Devices) -> jax.Array:
    rows, *rest = shards[0].shape
    return jax_internals.assemble(
        (rows * len(devices), *rest), _in_a_row(devices), devices, shards, False, True
    )


def argument(shape: Shape, dtype: np.dtype[Any], devices: Devices) -> Any:
    """What a program is given for a shard like this on each device."""
    spec: Any = jax.ShapeDtypeStruct
    return spec((shape[0] * len(devices), *shape[1:]), dtype, sharding=_in_a_row(devices))


@functools.lru_cache(maxsize=4096)
def _compile(function: Callable[..., Any], devices: Devices, static: Any, arrays: Any) -> None:
    with _on(devices[0]), contextlib.suppress(Exception):  # on failure, the first call compiles it
        program(function, devices, *static).lower(*[argument(s, d, devices) for s, d in arrays]).compile()


def program(function: Callable[..., Any], devices: Devices, *static: Any) -> Any:
    """One of `PROGRAMS`, with its last arguments given, for each of these devices to run on its shards."""
    with _making:  # or threads that ask at once would each get their own, and each compile it
        return _jitted(function, devices, static)


@functools.lru_cache(maxsize=4096)
def _jitted(function: Callable[..., Any], devices: Devices, static: tuple[Any, ...]) -> Any:
    row = _in_a_row(devices)

    def run(*arrays: Any) -> Any:
        specs = jax.tree.map(lambda array: _SPLIT if array.ndim else _SAME, arrays)
        each = jax.shard_map(mesh=row.mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False)
        return each(lambda *shards: function(*shards, *static))(*arrays)

    run.__name__ = function.__name__
    return jax.jit(run, out_shardings=row, donate_argnums=PROGRAMS[function])


def copy_all(shards: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(shard) for shard in shards]


def take_part(shard: jax.Array, start: Shape, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(shard.view(carrier(shard.dtype)), start, shape).view(shard.dtype)


def zeros(shape: Shape, dtype: np.dtype[Any]) -> jax.Array:
    return jnp.zeros(shape, dtype)


def put_part(shard: jax.Array, part: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.dynamic_update_slice(shard, part, list(start)), part[(slice(1),) * part.ndim]


def reinterpret(shard: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    return jax.lax.bitcast_convert_type(shard, dtype)


# Every program that moves shards, with the arguments that it is donated.
PROGRAMS: dict[Any, tuple[int, ...]] = {
    copy_all: (),
    take_part: (),
    zeros: (),
    put_part: (0,),
    reinterpret: (0,),
}
