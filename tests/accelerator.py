"""Accelerators simulated on CPU devices, with the behaviour that was measured on an H100.

Every operation still runs the product's own JAX calls. Around them the simulation adds:

- a link for each device, with a rate;
- XLA's pool of pinned memory for each device, which is slow to grow, doubles, has a cap and never shrinks;
- device memory, with a limit and a peak;
- copies to a device that read their source as late as they may, so a slot reused early gives wrong bytes.
"""

import collections
import contextlib
import functools
import itertools
import math
import threading
import time
import weakref
from unittest import mock

import jax
import numpy as np

from jaxckpt.devices import hardware, pinned, snapshots, transfers
from jaxckpt.devices.jax_internals import shard_arrays
from jaxckpt.runtime import memory

GIB = 2**30


def exhausted(what):
    return jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: out of {what} memory")


class Pool:
    """The growth rule of XLA's BFC allocator."""

    def __init__(self, cap, rate):
        self.cap, self.rate = cap, rate
        self.free = []  # in each region
        self.size = self.refusals = 0
        self.live = {}
        self._next, self._lock = 2**21, threading.RLock()

    @property
    def used(self):
        return sum(list(self.live.values()))

    def take(self, nbytes, make):
        with self._lock:
            fitting = [region for region, free in enumerate(self.free) if free >= nbytes]
            region = min(fitting, key=self.free.__getitem__) if fitting else self._grow(nbytes)
            self.free[region] -= nbytes
        view = owner = make()
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self.live[address := view.ctypes.data] = nbytes
        weakref.finalize(owner, self._give, region, address, nbytes)
        return view

    def holds(self, value):
        return any(0 <= value.ctypes.data - start < size for start, size in list(self.live.items()))

    def _grow(self, nbytes):
        if self.size + nbytes > self.cap:
            self.refusals += 1
            raise exhausted("pinned")
        raised = nbytes > self._next
        while nbytes > self._next:
            self._next *= 2
        self.free.append(min(self._next, self.cap - self.size))
        self.size += self.free[-1]
        self._next *= 1 if raised else 2
        time.sleep(self.free[-1] / self.rate)
        return len(self.free) - 1

    def _give(self, region, address, nbytes):
        with self._lock:
            self.live.pop(address, None)
            self.free[region] += nbytes


class Pools(dict):
    """Each device's pool, and their totals."""

    size = property(lambda self: sum(pool.size for pool in self.values()))
    used = property(lambda self: sum(pool.used for pool in self.values()))
    refusals = property(lambda self: sum(pool.refusals for pool in self.values()))

    def holds(self, value):
        return any(pool.holds(value) for pool in self.values())


class _Later:
    """A shard under construction, whose updates have not run yet."""

    def __init__(self, part):
        self.dtype, self.device, self.value = part.dtype, part.device, None


class Simulated(transfers.Transfers):
    """`calls` counts each operation and `moved` its bytes. `hook(name, device)` runs as each begins.

    Operations named in `broken` raise. With `late_failures`, a lack of device memory shows only on use.
    """

    def __init__(
        self,
        *,
        gpu=True,
        limit=16 * GIB,
        pinned_limit=64 * GIB,
        pinned_cap=None,  # where the pool really stops, as when training has taken the rest
        link_rate=55e9,
        pin_rate=math.inf,
        broken=(),
        late_failures=False,
        hook=lambda name, device: None,
    ):
        self.gpu, self.limit, self.link_rate = gpu, limit, link_rate
        self.broken, self.late_failures, self.hook = set(broken), late_failures, hook
        self._pinned_limit = pinned_limit
        self.pool = Pools({device: Pool(pinned_cap or pinned_limit, pin_rate) for device in jax.devices()})
        self.calls, self.moved = collections.Counter(), collections.Counter()
        self.used, self.peak = collections.Counter(), collections.Counter()
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._busy_until = collections.Counter()
        self._streams = collections.defaultdict(collections.deque)  # each device's unfinished work, in order
        self._awaits, self._frees, self._failed = {}, {}, set()  # by the id of an array

    def train(self, used, peak):
        """Training holds `used` bytes more on every device, and has just run a step that took `peak`."""
        for device in jax.devices():
            self.peak[device] = max(self.peak[device], self.used[device] + peak)
            self.used[device] += used
            assert self.peak[device] <= self.limit, "training ran out of device memory"

    def pins(self, device):
        return self.gpu and hardware.is_accelerator(device)

    def pinned_limit(self):
        return self._pinned_limit

    def memory(self, device):
        if "memory" in self.broken or not hardware.is_accelerator(device):
            return super().memory(device)
        return transfers.DeviceMemory(self.limit, self.used[device], self.peak[device])

    def wait(self, arrays):
        for array in arrays:
            if id(array) in self._failed:
                raise exhausted("device")
            for device, number in self._awaits.get(id(array), ()):
                with self._lock:
                    while self._streams[device] and self._streams[device][0][0] <= number:
                        self._streams[device].popleft()[1]()
        super().wait([array for array in arrays if isinstance(array, jax.Array)])

    def cut(self, shards, parts):
        for shard in shards:
            self._begin("cut", shard.device, shard.nbytes)
        return [[self._allocated(copy) for copy in copies] for copies in super().cut(shards, parts)]

    def slice(self, shard, part):
        self._begin("slice", shard.device, 0)
        return self._allocated(super().slice(shard, part))

    def stack(self, shards):
        self._begin("stack", shards[0].device, 0)
        return self._allocated(super().stack(shards))

    def to_host(self, shard):
        self._cross("to_host", shard)
        return super().to_host(shard).copy()

    def to_pinned(self, shard):
        def copy():
            self._cross("to_pinned", shard)
            return transfers.Transfers.to_pinned(self, shard)

        if "to_pinned" in self.broken:
            raise exhausted("pinned")
        return self.pool[shard.device].take(shard.nbytes, copy)

    def pinned_bytes(self, nbytes, device):
        self._begin("pinned_bytes", device, nbytes)
        return self.pool[device].take(nbytes, lambda: transfers.Transfers.pinned_bytes(self, nbytes, device))

    def to_devices(self, values, devices, *rest):
        if not isinstance(values[0], np.ndarray):
            return self._allocated(super().to_devices([self._taken(v) for v in values], devices, *rest))
        for value, device in zip(values, devices):
            self._begin("from_pinned" if self.pool.holds(value) else "from_host", device, value.nbytes)
        # JAX on the CPU adopts these buffers, so filling them later fills the array.
        buffers = [np.ndarray(v.shape, v.dtype, memory.allocate(v.nbytes + 1)) for v in values]
        for buffer in buffers:
            buffer.reshape(-1).view(np.uint8)[:] = 1
        array = super().to_devices(buffers, devices, *rest)
        pointers = [shard.unsafe_buffer_pointer() for shard in shard_arrays(array)]
        if pointers != [buffer.ctypes.data for buffer in buffers]:  # as with the types that it packs
            return self._allocated(super().to_devices([v.copy() for v in values], devices, *rest))
        for buffer, value, device in zip(buffers, values, devices):
            self._later(
                array, device, functools.partial(_land, buffer, value, self._book(device, value.nbytes))
            )
        return self._allocated(array)

    def update(self, shard, shape, part, start):
        self._begin("update", part.device, 0)
        if shard is None:
            shard = self._allocated(_Later(part), math.prod(shape) * part.dtype.itemsize)

        def run():
            shard.value, done = transfers.Transfers.update(self, shard.value, shape, part, start)
            done.block_until_ready()

        done = _Later(part)
        self._later(shard, part.device, run)
        self._later(done, part.device, lambda: None)
        return shard, done

    def reinterpret(self, shard, dtype):
        return self._allocated(super().reinterpret(self._taken(shard), dtype))

    def sum(self, compiled, shards):
        self.wait(shards)
        for shard in shards:
            self._begin("sum", shard.device, shard.nbytes)
        return [self._allocated(shard) for shard in super().sum(compiled, shards)]

    def relayout(self, shard, layout):
        with self._lock:
            while self._streams[shard.device]:
                self._streams[shard.device].popleft()[1]()
        return super().relayout(shard, layout)

    def _begin(self, name, device, nbytes):
        if name in self.broken:
            raise jax.errors.JaxRuntimeError(f"UNIMPLEMENTED: {name}")
        self.hook(name, device)
        with self._lock:
            self.calls[name] += 1
            self.moved[name] += nbytes

    def _book(self, device, nbytes):
        """When a transfer that starts now will end."""
        with self._lock:
            start = max(self._busy_until[device], time.monotonic())
            self._busy_until[device] = start + nbytes / self.link_rate
            return self._busy_until[device]

    def _cross(self, name, shard):
        self.wait([shard])
        self._begin(name, shard.device, shard.nbytes)
        time.sleep(max(self._book(shard.device, shard.nbytes) - time.monotonic(), 0))

    def _later(self, array, device, work):
        with self._lock:
            if id(array) not in self._awaits:
                weakref.finalize(array, self._awaits.pop, id(array))
            self._awaits.setdefault(id(array), []).append((device, number := next(self._numbers)))
            self._streams[device].append((number, work))

    def _allocated(self, array, nbytes=None):
        devices = [array.device] if nbytes else array.sharding.addressable_devices
        nbytes = nbytes or math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        with self._lock:
            if any(self.used[device] + nbytes > self.limit for device in devices):
                if not self.late_failures:
                    raise exhausted("device")
                self._failed.add(id(array))
                weakref.finalize(array, self._failed.discard, id(array))
                return array
            for device in devices:
                self.used[device] += nbytes
                self.peak[device] = max(self.peak[device], self.used[device])
        self._frees[id(array)] = weakref.finalize(array, self._free, devices, nbytes)
        return array

    def _free(self, devices, nbytes):
        with self._lock:
            for device in devices:
                self.used[device] -= nbytes

    def _taken(self, shard):
        """The finished shard, whose memory passes to whatever is made of it."""
        self.wait([shard])
        self._frees.pop(id(shard), lambda: None)()
        return shard.value if isinstance(shard, _Later) else shard


def _land(buffer, value, when):
    time.sleep(max(when - time.monotonic(), 0))
    buffer.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(value).reshape(-1).view(np.uint8)


@contextlib.contextmanager
def accelerators(count=8, **settings):
    """Within this, the first `count` CPU devices are accelerators, as in a new process."""
    simulated = Simulated(**settings)
    with (
        mock.patch.object(hardware, "is_accelerator", lambda device: device.id < count),
        mock.patch.object(transfers, "current", simulated),
        mock.patch.object(pinned, "_pools", pinned._Pools()),
        mock.patch.dict(snapshots._rooms, clear=True),
    ):
        yield simulated
        for thread in threading.enumerate():
            if thread.name in ("jaxckpt save", "jaxckpt load"):
                thread.join(60)
