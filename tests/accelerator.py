"""Accelerators simulated on CPU devices, with behaviour measured on an H100 or read in XLA's source.

Every operation still runs the product's own JAX calls. Around them the simulation adds:

- a link for each device, with a rate;
- XLA's pool of pinned memory for each device, which is slow to grow, doubles, has a cap and never shrinks;
- device memory, with a limit, a peak, and an allocator that does not wait for memory to be freed;
- a compute stream: a copy into pinned memory waits for the step that was running when it was issued;
- shards that reach the host in another axis order;
- copies to a device that read their source as late as they may, so a slot reused early gives wrong bytes.
"""

import collections
import contextlib
import functools
import importlib
import itertools
import math
import threading
import time
import weakref
from unittest import mock

import jax
import numpy as np
from jax.experimental.layout import Format

from jaxckpt.devices import hardware, pinned, transfers
from jaxckpt.devices.jax_internals import shard_arrays
from jaxckpt.runtime import memory

GIB = 2**30
_FIRST_REGION = 2**21


def exhausted(what):
    return jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: out of {what} memory")


class Pool:
    """The growth rule of XLA's BFC allocator."""

    def __init__(self, cap, rate):
        self.cap, self.rate = cap, rate
        self.free = []  # in each region
        self.size = self.refusals = 0
        self.slots = {}  # their sizes, by address
        self._next, self._lock = _FIRST_REGION, threading.RLock()

    @property
    def used(self):
        return self.size - sum(self.free)

    def take(self, nbytes):
        """Returns a function that gives it back."""
        with self._lock:
            fitting = [region for region, free in enumerate(self.free) if free >= nbytes]
            region = min(fitting, key=self.free.__getitem__) if fitting else self._grow(nbytes)
            self.free[region] -= nbytes
        return functools.partial(self._give, region, nbytes)

    def holds(self, value):
        return any(0 <= value.ctypes.data - start < size for start, size in list(self.slots.items()))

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

    def _give(self, region, nbytes):
        with self._lock:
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

    def __init__(self, device, value=None):
        self.device, self.value = device, value


class Simulated(transfers.Transfers):
    """`calls` counts each operation and `moved` its bytes. `hook(name, device)` runs as each begins,
    or for a copy to pinned memory, as it is waited for.

    Operations named in `broken` raise. With `late_failures`, a lack of memory shows only on use.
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
        transposed=False,  # whether `to_host` gives the axes in reverse order, as a TPU may
        stages=False,  # as JAX 0.10 does
        hook=lambda name, device: None,
    ):
        self.gpu, self.limit, self.link_rate = gpu, limit, link_rate
        self.broken, self.late_failures, self.hook = set(broken), late_failures, hook
        self._pinned_limit, self.transposed, self.stages = pinned_limit, transposed, stages
        self._idle = threading.Event()
        self._idle.set()
        self.pool = Pools({device: Pool(pinned_cap or pinned_limit, pin_rate) for device in jax.devices()})
        self.calls, self.moved = collections.Counter(), collections.Counter()
        self.used, self.peak = collections.Counter(), collections.Counter()
        self._lock, self._numbers = threading.RLock(), itertools.count()
        self._busy_until = collections.Counter()
        self._streams = collections.defaultdict(collections.deque)  # each device's unfinished work, in order
        self._awaits, self._frees, self._failed = {}, {}, set()  # by the id of an array
        self._crossing = {}  # the same, for copies into pinned memory

    def train(self, used, peak):
        """Training holds `used` bytes more on every device, and has just run a step that took `peak`."""
        for device in jax.devices():
            self.peak[device] = max(self.peak[device], self.used[device] + peak)
            self.used[device] += used
            assert self.peak[device] <= self.limit, "training ran out of device memory"

    @contextlib.contextmanager
    def computing(self):
        """Within this, a step is running on every device."""
        self._idle = ended = threading.Event()
        try:
            yield
        finally:
            ended.set()

    def receiving(self):
        """How many devices have copies on their way to them."""
        return sum(map(bool, self._streams.values()))

    def pins(self, device):
        return self.gpu and hardware.is_accelerator(device)

    def pinned_limit(self):
        return self._pinned_limit

    def free_memory(self, device):
        if "memory" in self.broken or not hardware.is_accelerator(device):
            return super().free_memory(device)
        return self.limit - self.used[device]

    def wait(self, arrays):
        self.calls["wait"] += 1
        self._wait(arrays)

    def copy(self, arrays, devices):
        self._begin("copy", devices[0], sum(shard.nbytes for shards in arrays for shard in shards))
        return [[self._allocated(_own(s)) for s in shards] for shards in super().copy(arrays, devices)]

    def slice(self, shards, devices, part):
        self._begin("slice", devices[0], 0)
        return [self._allocated(_own(shard)) for shard in super().slice(shards, devices, part)]

    def to_host(self, shards):
        if self.gpu and shards[0].sharding.memory_kind == "pinned_host":
            return super().to_host(shards)
        self._wait(shards)
        self._begin("to_host", shards[0].device, sum(shard.nbytes for shard in shards))
        _sleep_until(max(self._book(shard.device, shard.nbytes) for shard in shards))
        return [value.copy("F" if self.transposed else "C") for value in super().to_host(shards)]

    def to_pinned(self, shards, devices):
        if "to_pinned" in self.broken:
            raise exhausted("pinned")
        copies = super().to_pinned(shards, devices)
        copies = [c if hardware.is_row_major(s) else _laid_out_as(s, c) for c, s in zip(copies, shards)]
        for copy, device in zip(copies, devices):
            try:
                weakref.finalize(copy, self.pool[device].take(copy.nbytes))
            except jax.errors.JaxRuntimeError:
                if not self.late_failures:
                    raise
                self._fail(copy)
        for copy, shard, device in zip(copies, shards, devices):
            # The shard's memory is held until its copy has crossed.
            self._crossing[id(copy)] = shard, self._idle, self._book(device, shard.nbytes)
            weakref.finalize(copy, self._crossing.pop, id(copy), None)
        with self._lock:
            self.calls["to_pinned"] += 1
            self.moved["to_pinned"] += sum(shard.nbytes for shard in shards)
        return copies

    def pinned_bytes(self, nbytes, device):
        self._begin("pinned_bytes", device, nbytes)
        pool, array = self.pool[device], super().pinned_bytes(nbytes, device)
        weakref.finalize(array, pool.take(nbytes))
        pool.slots[address := array.ctypes.data] = nbytes
        weakref.finalize(array, pool.slots.pop, address, None)
        return array

    def view(self, shard):
        assert id(shard) not in self._crossing, "a copy was read before it was waited for"
        return super().view(shard)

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
            staged = self.pool[device].take(value.nbytes) if self.stages else lambda: None
            when = self._book(device, value.nbytes)
            self._later([array], [device], functools.partial(_land, buffer, value, when, staged))
        return self._allocated(array)

    def zeros(self, shape, dtype, devices):
        shards = super().zeros(shape, dtype, devices)
        return [self._allocated(_Later(shard.device, shard), shard.nbytes) for shard in shards]

    def update(self, shards, devices, parts, starts):
        self._begin("update", devices[0], 0)

        def run():
            values, done = transfers.Transfers.update(self, [s.value for s in shards], devices, parts, starts)
            done.block_until_ready()
            for shard, value in zip(shards, values):
                shard.value = value

        done = _Later(devices[0])
        self._later([*shards, done], devices, run)
        return shards, done

    def reinterpret(self, shards, devices, dtype):
        taken = [self._taken(shard) for shard in shards]
        return [self._allocated(_own(shard)) for shard in super().reinterpret(taken, devices, dtype)]

    def sum(self, compiled, shards):
        self._wait(shards)
        for shard in shards:
            self._begin("sum", shard.device, shard.nbytes)
        return [self._allocated(shard) for shard in super().sum(compiled, shards)]

    def relayout(self, shard, layout):
        self._run_until(shard.device, math.inf)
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

    def _wait(self, arrays):
        for array in arrays:
            if crossing := self._crossing.get(id(array)):
                shard, idle, when = crossing
                self._wait([shard])
                idle.wait()
                self.hook("to_pinned", shard.device)
                _sleep_until(when)
                self._crossing.pop(id(array), None)
            if id(array) in self._failed:
                raise exhausted("device or pinned")
            for device, number in self._awaits.get(id(array), ()):
                self._run_until(device, number)
        super().wait([array for array in arrays if isinstance(array, jax.Array)])

    def _later(self, arrays, devices, work):
        """Queue one piece of work on all these devices. The arrays are ready once it has run."""

        def run():
            for device in devices:
                self._run_until(device, number - 1)
            for device in devices:
                self._streams[device].popleft()
            work()

        with self._lock:
            number = next(self._numbers)
            for array in arrays:
                if id(array) not in self._awaits:
                    weakref.finalize(array, self._awaits.pop, id(array))
                self._awaits.setdefault(id(array), []).append((devices[0], number))
            for device in devices:
                self._streams[device].append((number, run))

    def _run_until(self, device, number):
        with self._lock:
            while self._streams[device] and self._streams[device][0][0] <= number:
                self._streams[device][0][1]()

    def _allocated(self, array, nbytes=None):
        devices = [array.device] if nbytes else array.sharding.addressable_devices
        nbytes = nbytes or math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        with self._lock:
            if any(self.used[device] + nbytes > self.limit for device in devices):
                if not self.late_failures:
                    raise exhausted("device")
                return self._fail(array)
            for device in devices:
                self.used[device] += nbytes
                self.peak[device] = max(self.peak[device], self.used[device])
        self._frees[id(array)] = weakref.finalize(array, self._free, devices, nbytes)
        return array

    def _fail(self, array):
        self._failed.add(id(array))
        weakref.finalize(array, self._failed.discard, id(array))
        return array

    def _free(self, devices, nbytes):
        with self._lock:
            for device in devices:
                self.used[device] -= nbytes

    def _taken(self, shard):
        """The finished shard, whose memory passes to whatever is made of it."""
        self._wait([shard])
        self._frees.pop(id(shard), lambda: None)()
        return shard.value if isinstance(shard, _Later) else shard


def _own(shard):
    """An array of its own, which no array of several shards keeps alive."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def _laid_out_as(shard, copy):
    """A GPU copies the bytes as they lie, where the CPU backend puts them in row-major order."""
    place = hardware.sharding_on(shard.device, None)
    return jax.device_put(jax.device_put(copy, place), Format(shard.format.layout, place))


def _sleep_until(when):
    if (seconds := when - time.monotonic()) > 0:
        time.sleep(seconds)


def _land(buffer, value, when, landed):
    _sleep_until(when)
    buffer.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    landed()


@contextlib.contextmanager
def scaled_down(factor):
    """Divides every size that shapes a save or a load, so that a small state behaves like a large one."""
    sizes = {
        "tests.accelerator": ["_FIRST_REGION"],
        "jaxckpt.devices.pinned": ["_RING", "_LARGE_POOL"],
        "jaxckpt.devices.shards": ["SMALL"],
        "jaxckpt.devices.snapshots": ["_SMALLEST_BATCH", "_PASSING"],
        "jaxckpt.loading.plan": ["_PINNED_SLOT", "_PLAIN_SLOT"],
        "jaxckpt.runtime.memory": ["_WINDOW"],
        "jaxckpt.saving.plan": ["CHUNK_TARGET"],
    }
    with contextlib.ExitStack() as stack:
        for path, names in sizes.items():
            module = importlib.import_module(path)
            stack.enter_context(
                mock.patch.multiple(module, **{n: getattr(module, n) // factor for n in names})
            )
        yield


@contextlib.contextmanager
def compilations(each=lambda: None):
    """A list of the threads that compile, one for each program."""
    threads = []

    def note(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            threads.append(threading.current_thread())
            each()

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield threads
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@contextlib.contextmanager
def accelerators(count=8, **settings):
    """Within this, the first `count` CPU devices are accelerators, as in a new process."""
    simulated = Simulated(**settings)
    with (
        mock.patch.object(hardware, "is_accelerator", lambda device: device.id < count),
        mock.patch.object(transfers, "current", simulated),
        mock.patch.object(pinned, "_pools", pinned._Pools()),
    ):
        yield simulated
        for thread in threading.enumerate():
            if thread.name in ("jaxckpt save", "jaxckpt load"):
                thread.join(60)
