"""Every operation that moves an accelerator's bytes or asks about its memory. The tests simulate this class.

XLA may widen narrow floats to move them, which changes the bits of their NaNs, so they move as integers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh, NamedSharding, Sharding

from jaxckpt.devices import hardware, jax_internals
from jaxckpt.devices.hardware import Device
from jaxckpt.format.arrays import Box, Shape
from jaxckpt.runtime.workers import Workers, usable_cores

T = TypeVar("T")
Slices = tuple[slice, ...] | None  # a part of a shard, or None for all of it
FAILURES = (RuntimeError, ValueError)  # JAX raises either when memory runs out


class DeviceMemory(NamedTuple):
    limit: int
    used: int
    peak: int


class Sum(NamedTuple):
    """A compiled all-reduce, and the global array that it takes."""

    program: Callable[[jax.Array], jax.Array]
    shape: Shape
    sharding: Sharding


class Transfers:
    """Methods that return a JAX array are asynchronous, so their errors may surface only in `wait`."""

    def pins(self, device: Device) -> bool:
        """Whether to use pinned memory. A TPU's is tiled, so NumPy would get a second copy of it."""
        return bool(device.platform == "gpu")

    def pinned_limit(self) -> int:
        """The size at which XLA's pool of pinned memory stops growing."""
        with contextlib.suppress(KeyError, ValueError):  # XLA also ignores a value that is not an integer
            return int(os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"]) * 2**30
        return 64 * 2**30

    def memory(self, device: Device) -> DeviceMemory | None:
        with contextlib.suppress(*FAILURES, KeyError, TypeError):
            stats = device.memory_stats()
            return DeviceMemory(stats["bytes_limit"], stats["bytes_in_use"], stats["peak_bytes_in_use"])
        return None

    def wait(self, arrays: Sequence[jax.Array]) -> None:
        for array in arrays:
            array.block_until_ready()

    def cut(self, shards: Sequence[jax.Array], parts: Sequence[Sequence[Slices]]) -> list[list[jax.Array]]:
        """Copies of each shard's parts, by one program for each. They are all on one device."""
        boxes = [tuple(map(_box, some)) for some in parts]
        return _run(shards[0].device, lambda: [*map(_cut, shards, boxes)])

    def slice(self, shard: jax.Array, part: tuple[slice, ...]) -> jax.Array:
        """A copy of one part. One compilation serves all the parts of a shape."""
        return _run(  # type: ignore[no-any-return]
            shard.device, _slice, shard, [s.start for s in part], tuple([s.stop - s.start for s in part])
        )

    def stack(self, shards: Sequence[jax.Array]) -> jax.Array:
        return _run(shards[0].device, _stack, shards)  # type: ignore[no-any-return]

    def to_host(self, shard: jax.Array) -> npt.NDArray[Any]:
        """The value in ordinary memory. It is fetched through an alias, or JAX would cache it on `shard`."""
        with _on(shard.device):
            alias = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
            alias.copy_to_host_async()
            return np.asarray(alias)

    def to_pinned(self, shard: jax.Array) -> npt.NDArray[Any]:
        """The value as a view of pinned memory, which returns to XLA's pool when the view is gone."""
        with _on(shard.device):
            place = hardware.sharding_on(shard.device, "pinned_host")
            return jax_internals.host_value(jax.device_put(shard, place, may_alias=False))

    def pinned_bytes(self, nbytes: int, device: Device) -> npt.NDArray[np.uint8]:
        """Pinned memory to write into, which returns to XLA's pool when the array is gone."""
        with _on(device):
            owner = jax.device_put(_zeros(nbytes), hardware.sharding_on(device, "pinned_host"))
            owner.block_until_ready()
            memory: Any = (ctypes.c_uint8 * nbytes).from_address(owner.unsafe_buffer_pointer())
        memory.owner = owner
        return np.frombuffer(memory, np.uint8)

    def to_devices(
        self,
        values: Sequence[npt.NDArray[Any]],
        devices: Sequence[Device],
        shape: Shape,
        sharding: Sharding,
        weak: bool = False,
        committed: bool = True,
    ) -> jax.Array:
        """An array from each device's shard. `values` must not change until it is ready."""
        return jax_internals.assemble(shape, sharding, devices, values, weak, committed)

    def update(
        self, shard: jax.Array | None, shape: Shape, part: jax.Array, start: Shape
    ) -> tuple[jax.Array, jax.Array]:
        """Write `part` into a shard under construction, which is None at first and is donated.

        The second result is ready when the write is done, and stays valid after the next donation.
        """
        if shard is None:
            return _run(part.device, _begin, part, start, shape)  # type: ignore[no-any-return]
        return _run(part.device, _update, shard, part, start)  # type: ignore[no-any-return]

    def prepare(self, shards: Iterable[tuple[Device, Shape, np.dtype[Any], Sequence[Shape]]]) -> None:
        """Compile `update` and `reinterpret` for these shards, each given with its parts' shapes.

        XLA compiles separately for each device, and doing that serially can take longer than the load.
        """
        calls: dict[tuple[Any, ...], None] = {}
        for device, shape, dtype, parts in shards:
            place, start = hardware.sharding_on(device, None), (0,) * len(shape)
            spec: Any = functools.partial(jax.ShapeDtypeStruct, dtype=carrier(dtype), sharding=place)
            calls[device, _begin, spec(parts[0]), start, shape] = None
            for part in set(parts[1:]):
                calls[device, _update, spec(shape), spec(part), start] = None
            if carrier(dtype) != dtype:
                calls[device, _reinterpret, spec(shape), dtype] = None
        with contextlib.closing(Workers(usable_cores())) as workers:
            for job in [workers.submit(_compile, *call) for call in calls]:
                job.result()

    def reinterpret(self, shard: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
        """The same bits as another dtype. `shard` is donated."""
        return _run(shard.device, _reinterpret, shard, dtype)  # type: ignore[no-any-return]

    def sum(self, compiled: Sum, shards: Sequence[jax.Array]) -> list[jax.Array]:
        """This process's shards of an all-reduce. Every process that has a device in it must call this."""
        with _on(shards[0].device):
            array = jax.make_array_from_single_device_arrays(compiled.shape, compiled.sharding, list(shards))
            sums = {shard.device: shard for shard in jax_internals.shard_arrays(compiled.program(array))}
        return [sums[shard.device] for shard in shards]

    def relayout(self, shard: jax.Array, layout: Any) -> jax.Array:
        from jax.experimental.layout import Format

        return _run(shard.device, jax.device_put, shard, Format(layout, shard.sharding))  # type: ignore[no-any-return]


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


def _run(device: Device, program: Callable[..., T], *args: Any) -> T:
    """Run a program that only moves values, with JAX's NaN and infinity checks off."""
    config: Any = jax.config
    if not config.jax_debug_nans and not config.jax_debug_infs:
        with _on(device):
            return program(*args)

    def unchecked() -> T:
        with jax.debug_nans(False), jax.debug_infs(False), _on(device):
            return program(*args)

    with contextlib.closing(Workers(1)) as aside:  # JAX would leave these checks off for the thread
        return aside.submit(unchecked).result()


def _box(part: Slices) -> Box:
    return tuple([(s.start, s.stop) for s in part]) if part else ()


@functools.lru_cache(maxsize=4096)
def _compile(device: Device, program: Any, *args: Any) -> None:
    with _on(device), contextlib.suppress(Exception):  # on failure, the first call compiles it
        program.lower(*args).compile()


@functools.partial(jax.jit, static_argnums=0)
def _zeros(nbytes: int) -> jax.Array:
    return jnp.zeros(nbytes, np.uint8)


@functools.partial(jax.jit, static_argnums=1)
def _cut(shard: jax.Array, boxes: tuple[Box, ...]) -> list[jax.Array]:
    bits = shard.view(carrier(shard.dtype))
    return [jnp.copy(jax.lax.slice(bits, *zip(*box)).view(shard.dtype) if box else shard) for box in boxes]


@functools.partial(jax.jit, static_argnums=2)
def _slice(shard: jax.Array, start: Shape, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(shard.view(carrier(shard.dtype)), start, shape).view(shard.dtype)


@jax.jit
def _stack(shards: Sequence[jax.Array]) -> jax.Array:
    dtype = shards[0].dtype
    return jnp.stack([shard.view(carrier(dtype)) for shard in shards]).view(dtype)


@functools.partial(jax.jit, static_argnums=2)
def _begin(part: jax.Array, start: Shape, shape: Shape) -> tuple[jax.Array, jax.Array]:
    return jax.lax.dynamic_update_slice(jnp.zeros(shape, part.dtype), part, start), part[(0,) * part.ndim]


@functools.partial(jax.jit, donate_argnums=0)
def _update(shard: jax.Array, part: jax.Array, start: Shape) -> tuple[jax.Array, jax.Array]:
    return jax.lax.dynamic_update_slice(shard, part, start), part[(0,) * part.ndim]


_reinterpret = jax.jit(jax.lax.bitcast_convert_type, static_argnums=1, donate_argnums=0)
