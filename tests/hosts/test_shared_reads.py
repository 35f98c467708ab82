"""Loads in which the processes share their reads: by `share_reads`, or because chunks have holders."""

import contextlib
import dataclasses
import functools
import itertools
import math
import shutil
import threading
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import (
    CoordinationError,
    CorruptCheckpointError,
    MismatchError,
    Options,
    Part,
    PerProcess,
)
from jaxckpt.devices import transfers
from jaxckpt.format.dtypes import EXTENDED, STANDARD, dtype_named
from jaxckpt.loading.api import load_from
from jaxckpt.plan.boxes import cells, grid_shape
from jaxckpt.reporting import events
from jaxckpt.sources.base import ANY_PROCESS
from jaxckpt.sources.detect import open_source
from jaxckpt.storage.locate import open_store
from tests.accelerator import accelerators
from tests.cluster import Cluster
from tests.hosts.trees import ramp, spread
from tests.rig import MIB, assert_holds, recorded_reads, watching

SHARED = Options(share_reads=True, timeout=60)
TIGHT = dataclasses.replace(SHARED, memory_limit=16 * MIB)
W, X = ramp(1024, 1024), -ramp(512, 1024)
ALL = ("replica", "data", "model")
LAYOUTS = {
    "replicated": (),
    "replicas of shards": (("data", "model"),),
    "columns": (None, ALL),
    "both axes": ("data", "model"),
    "sharded": (ALL,),
}


@pytest.fixture(scope="module")
def four():
    with Cluster(4, devices=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def saved(four, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    four.run(save_all, folder)
    (folder / "safetensors").mkdir()
    safetensors.numpy.save_file({"w": W, "x": X}, folder / "safetensors/model.safetensors")
    jaxckpt.convert(folder / "raw", folder / "orbax", format="orbax")
    return folder


def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 2, 2), ALL)


def weights(*spec):
    return {"w": spread(W, *spec, on=mesh()), "x": spread(X, *spec, on=mesh())}


def abstract(shape, *spec, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh(), P(*spec)))


def like_weights(*spec):
    return {"w": abstract(W.shape, *spec), "x": abstract(X.shape, *spec)}


def small_leaves(process):
    return {
        "scalars": [np.int32(n) for n in range(300)],
        "count": jnp.asarray(7),
        "empty": ramp(0, 3),
        "own": PerProcess({"buffer": ramp(300, 256, start=process), "position": np.int64(process)}),
    }


def save_all(folder):
    jaxckpt.save(folder / "raw", weights(ALL))
    jaxckpt.save(folder / "zstd", weights(("data", "model")), options=Options(compression="zstd"))
    jaxckpt.save(folder / "small", small_leaves(jax.process_index()))


@contextlib.contextmanager
def collectives():
    """A list with the number of devices in each collective. They must all start on this thread."""
    found, real, thread = [], transfers.Transfers.sum, threading.get_ident()

    def record(self, compiled, shards):
        assert threading.get_ident() == thread
        found.append(compiled.sharding.num_devices)
        return real(self, compiled, shards)

    with mock.patch.object(transfers.Transfers, "sum", record):
        yield found


def load_weights(path, spec, options=SHARED, load=jaxckpt.load):
    """Returns the bytes that this process read, and its collectives."""
    with recorded_reads() as reads, collectives() as sums:
        tree = load(path, like_weights(*spec), options=options)
    assert_holds(tree["w"], W)
    assert_holds(tree["x"], X)
    return sum(length for _, _, length in reads), sums


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("name", ["raw", "zstd", "orbax", "safetensors"])
def test_the_checkpoint_is_read_once_whatever_the_sharding(four, saved, name):
    for layout in ("replicated", "replicas of shards", "columns"):
        reads = [nbytes for nbytes, _ in four.run(load_weights, saved / name, LAYOUTS[layout])]
        assert 0.9 * size(saved / name) < sum(reads) < 1.1 * size(saved / name), layout
        if name == "raw":
            assert max(reads) < 1.5 * min(reads), layout


def test_only_the_processes_that_need_a_chunk_exchange_it(four, saved):
    for layout, devices in [("replicated", {8}), ("replicas of shards", {4}), ("sharded", set())]:
        assert [set(sums) for _, sums in four.run(load_weights, saved / "raw", LAYOUTS[layout])] == [
            devices
        ] * 4


def reads_before_the_first_collective(path):
    counts, real = [], transfers.Transfers.sum

    def record(*args):
        counts.append(len(reads))
        return real(*args)

    with recorded_reads() as reads, mock.patch.object(transfers.Transfers, "sum", record):
        jaxckpt.load(path, to="numpy", options=SHARED)
    return counts[0]


def test_all_processes_read_ahead_even_if_each_has_one_large_chunk(four, tmp_path):
    jaxckpt.save(tmp_path, [np.zeros(9 * MIB, np.uint8) for _ in range(4)])
    assert all(four.run(reads_before_the_first_collective, tmp_path))


def test_with_collective_off_a_process_reads_alone(four, saved):
    options = dataclasses.replace(SHARED, collective=False)
    assert four.run(load_weights, saved / "raw", (), options, on=[2]) == [(W.nbytes + X.nbytes, [])]


def test_one_process_reads_as_usual(saved):
    with collectives() as sums:
        assert_holds(jaxckpt.load(saved / "raw", options=SHARED)["w"], W)
    assert not sums


def load_with_handle(path, like, options):
    handle = jaxckpt.load_async(path, like, options=options)
    assert handle.done()
    return handle.wait()


def test_load_async_shares_its_reads_before_it_returns(four, saved):
    results = four.run(load_weights, saved / "raw", (), load=load_with_handle)
    assert sum(nbytes for nbytes, _ in results) == W.nbytes + X.nbytes


def bit_patterns():
    found = {}
    for name in (*STANDARD, *EXTENDED):
        if (dtype := dtype_named(name)) is not None:
            bits = 1 if name == "bool" else min(jax.dtypes.itemsize_bits(dtype), 8)
            data = np.random.default_rng(0).integers(0, 2**bits, 4096 * dtype.itemsize, np.uint8)
            data[: 8 * dtype.itemsize] = 2**bits - 1  # NaNs with a payload
            found[name] = data.view(dtype).reshape(64, 64)
    return found


def load_bit_patterns(path):
    expected = bit_patterns()
    on_devices = ["bool", "int4", "bfloat16", "float8_e4m3fn", "float32", "complex64"]
    to = dict.fromkeys(expected, "numpy") | dict.fromkeys(on_devices, NamedSharding(mesh(), P("model")))
    with recorded_reads() as reads, jax.set_mesh(mesh()), jax.transfer_guard("disallow"):
        found = jaxckpt.load(path, to=to, options=SHARED)
    for name, value in expected.items():
        assert_holds(found[name], value)
    return sum(length for _, _, length in reads)


def test_every_dtype_arrives_bit_for_bit(four, tmp_path):
    jaxckpt.save(tmp_path, tree := bit_patterns())
    assert sum(four.run(load_bit_patterns, tmp_path)) == sum(value.nbytes for value in tree.values())


def held(source, holder):
    """A source whose reader refuses the chunks that `holder(array, chunk)` gives to another process."""
    holders = []
    for array, info in enumerate(source.arrays):
        grid = grid_shape(info.shape, source.chunking(array)[0])
        holders.append(np.array([holder(array, n) for n in range(math.prod(grid))], np.int32).reshape(grid))

    def reader():
        real = source.start_reader()

        def fill(fills):
            for array, leaf, boxes in fills:
                for cell in itertools.chain(*[cells(box, source.chunking(array)[0]) for box, _ in boxes]):
                    assert holders[array][cell] in (ANY_PROCESS, jax.process_index()), (leaf, cell)
            return real.fill(fills)

        return mock.Mock(fill=fill, close=real.close)

    return dataclasses.replace(source, holders=holders, start_reader=reader)


HOLDERS = {
    "as saved": lambda array, chunk: chunk // 2,
    "swapped": lambda array, chunk: chunk // 2 ^ 1,
    "one host": lambda array, chunk: 3,
    "some lost": lambda array, chunk: (array + chunk) % 5 - 1,
}


def load_held(holders, path, like=None, options=None, **args):
    """`holders` is a key of `HOLDERS`, or None for `share_reads`."""
    if holders is None:
        return jaxckpt.load(path, like, options=options, **args)
    options = dataclasses.replace(options, share_reads=False)
    store = open_store(path, options)
    return load_from(store, like, args, options, held(open_source(store, options), HOLDERS[holders]))


@pytest.mark.parametrize("holders", HOLDERS)
def test_each_chunk_is_read_once_by_its_holder(four, saved, holders):
    for layout in ("replicated", "both axes", "sharded"):
        results = four.run(
            load_weights, saved / "raw", LAYOUTS[layout], load=functools.partial(load_held, holders)
        )
        assert sum(nbytes for nbytes, _ in results) == W.nbytes + X.nbytes, layout
        assert all(not sums for _, sums in results) == ((holders, layout) == ("as saved", "sharded"))


def load_small(path, holders):
    expected = small_leaves(jax.process_index())
    with collectives() as sums:
        found = load_held(holders, path, expected | {"own": PerProcess(...)}, SHARED)
    expected["own"], found["own"] = expected["own"].value, found["own"].value
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        assert_holds(ours, np.asarray(theirs))
    return len(sums)


@pytest.mark.parametrize("holders", [None, "one host", "some lost"])
def test_small_and_per_process_leaves_take_few_collectives(four, saved, holders):
    assert max(four.run(load_small, saved / "small", holders)) <= 8


def load_edited(path, holders):
    """Returns the bytes that were read for the two loads that use each saved byte once."""
    options = dataclasses.replace(SHARED, memory_limit=32 * MIB)
    load, joined = functools.partial(load_held, holders, path, options=options), np.vstack([W, X]).T

    def join(name):
        return Part("j", apply=np.transpose, put=np.s_[:, :1024] if name == "w" else np.s_[:, 1024:])

    def reuse(name):
        parts = [Part("row", take=700), "tied", "again", Part("cut", take=np.s_[99:600, 5:9])]
        return parts if name == "w" else None

    with recorded_reads() as reads:
        like = {"w": abstract(W.shape, "model", dtype=jnp.bfloat16), "x": abstract(X.T.shape, "data")}
        found = load(like, cast=True, transform={"x": np.transpose})
        assert_holds(found["w"], W.astype(jnp.bfloat16))
        assert_holds(found["x"], X.T)
        assert_holds(load({"j": abstract(joined.shape, "model")}, rename=join)["j"], joined)
    assert_holds(load({"j": abstract(joined.shape)}, rename=join, transform={"j": abs})["j"], abs(joined))
    found = load(rename=reuse, to="numpy")
    for name, value in {"row": W[700], "tied": W, "again": W, "cut": W[99:600, 5:9]}.items():
        assert_holds(found[name], value)
    grown = np.ones((1024, 768), np.float32)
    found = load({"x": spread(grown.copy(), ALL, on=mesh())}, select="x", resize="x")
    grown[:512] = X[:, :768]
    assert_holds(found["x"], grown)
    name = "wx"[jax.process_index() % 2]
    assert_holds(load(select=name, to="numpy")[name], {"w": W, "x": X}[name])
    return sum(length for _, _, length in reads)


@pytest.mark.parametrize("holders", [None, "some lost"])
def test_casts_transforms_and_renames_are_shared_too(four, saved, holders):
    assert sum(four.run(load_edited, saved / "raw", holders)) == 2 * (W.nbytes + X.nbytes)


def device_peak(path):
    """With slots of 1 MiB, each leaf is put together on its devices from two slabs."""
    with accelerators(2**30) as gpus:
        tree = jaxckpt.load(path, to=NamedSharding(mesh(), P()), options=TIGHT)
    assert gpus.calls["sum"] and gpus.calls["update"]
    for n, leaf in enumerate(tree):
        assert_holds(leaf, X + n)
    with accelerators(2**30) as alone:
        jaxckpt.load(path, to=NamedSharding(mesh(), P()), options=Options(memory_limit=TIGHT.memory_limit))
    return max(gpus.peak.values()) - max(alone.peak.values())


def host_peak(path):
    """Each part is reduced to a row, so that the memory traced is the load's own."""
    tracemalloc.start()
    try:
        with mock.patch("jaxckpt.runtime.memory.HUGE_PAGE", math.inf):  # mappings are not traced
            jaxckpt.load(
                path,
                to="numpy",
                rename=lambda name: Part("rows", apply=lambda x: x[0].copy(), put=int(name)),
                options=TIGHT,
            )
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_device_and_host_memory_are_bounded(four, tmp_path):
    jaxckpt.save(tmp_path, [X + n for n in range(8)])
    assert max(four.run(device_peak, tmp_path)) <= 0.1 * 8 * X.nbytes
    assert max(four.run(host_peak, tmp_path)) < 6 * X.nbytes


def damage(folder):
    file = max((file for file in folder.rglob("*") if file.is_file()), key=lambda f: (f.stat().st_size, f))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("layout", ["replicated", "replicas of shards", "sharded"])
def test_a_damaged_chunk_raises_on_every_process(four, saved, tmp_path, layout):
    damage(shutil.copytree(saved / "raw", tmp_path / "copy"))
    errors = four.outcomes(load_weights, tmp_path / "copy", LAYOUTS[layout], TIGHT)
    assert [type(error) for error in errors] == [CorruptCheckpointError] * 4
    assert len({(error.leaf, error.file) for error in errors}) == 1 and errors[0].leaf in ("w", "x")
    four.run(load_weights, saved / "raw", LAYOUTS[layout])


def resume(run):
    with jaxckpt.CheckpointManager(run, options=SHARED) as manager:
        tree, step = manager.resume(like_weights(), fallback=True)
    assert_holds(tree["w"], W)
    return step


def test_resume_falls_back_past_a_damaged_step(four, saved, tmp_path):
    shutil.copytree(saved / "raw", tmp_path / "1")
    damage(shutil.copytree(saved / "raw", tmp_path / "2"))
    assert four.run(resume, tmp_path) == [1] * 4


def load_with_fault(folder, fault, victim):
    path, args = folder / "raw", {}
    # The two leaves are shared by different pairs of processes, so a failure must cross between streams.
    like = {"w": abstract(W.shape, "data"), "x": abstract(X.shape, "replica")}
    progress = itertools.count()

    def interrupt(event):
        if event.name == "progress" and next(progress) == 3:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if jax.process_index() == victim:
            match fault:
                case "mismatch":
                    like["w"] = abstract((8, 8))
                case "missing":
                    path = folder / "nothing"
                case "other path":
                    path = folder / "zstd"
                case "transform":
                    args["transform"] = {"w": lambda value: 1 // 0}
                case "interrupt":
                    stack.enter_context(events.listening(interrupt))
                case "compile":
                    stack.enter_context(mock.patch.object(transfers, "compile_sum", side_effect=RuntimeError))
        jaxckpt.load(path, like, options=TIGHT, **args)


@pytest.mark.parametrize(
    ("fault", "victim", "own", "others", "text"),
    [
        ("mismatch", 2, MismatchError, MismatchError, "On process 2: "),
        ("missing", 0, jaxckpt.CheckpointNotFoundError, jaxckpt.CheckpointNotFoundError, "On process 0: "),
        ("other path", 3, CoordinationError, CoordinationError, "every process must load the same path"),
        ("transform", 1, ZeroDivisionError, CoordinationError, "Process 1 failed with ZeroDivisionError"),
        ("interrupt", 0, KeyboardInterrupt, CoordinationError, "Process 0 failed with KeyboardInterrupt"),
        ("compile", 3, RuntimeError, CoordinationError, "Process 3 failed with RuntimeError"),
    ],
)
def test_a_failure_on_one_process_is_raised_on_all(four, saved, fault, victim, own, others, text):
    errors = four.outcomes(load_with_fault, saved, fault, victim)
    assert type(errors.pop(victim)) is own
    assert all(type(error) is others and text in str(error) for error in errors), errors
    four.run(load_weights, saved / "raw", ("data",), TIGHT)


def load_during_overwrite(path):
    done = []

    def overwrite(jobs):
        if jax.process_index() == 1 and not done:
            done.append(True)
            jaxckpt.save(path, {"w": W, "x": X}, overwrite=True, options=Options(collective=False))

    with watching(read=overwrite):
        tree = jaxckpt.load(path, like_weights(), options=TIGHT)
    assert_holds(tree["w"], W)
    assert_holds(tree["x"], X)


def test_after_an_overwrite_all_processes_load_the_new_checkpoint(four, tmp_path):
    jaxckpt.save(tmp_path, {"w": spread(W + 1, "data"), "x": X + 1})
    four.run(load_during_overwrite, tmp_path)


def load_with_hung_process(path):
    """Process 2 blocks before one of its collectives, until the cluster is closed."""
    rounds, real = itertools.count(), transfers.Transfers.sum

    def hang(self, compiled, shards):
        if jax.process_index() == 2 and next(rounds) == 2:
            threading.Event().wait()
        return real(self, compiled, shards)

    with mock.patch.object(transfers.Transfers, "sum", hang):
        jaxckpt.load(path, like_weights(), options=dataclasses.replace(TIGHT, timeout=3))


def test_a_process_that_hangs_makes_the_others_time_out(four, saved):
    """It leaves a collective unfinished, so it is the last to use the cluster."""
    four.start(load_with_hung_process, saved / "raw")
    for error in four.collect(on=[0, 1, 3], deadline=50):
        assert isinstance(error, CoordinationError) and " 3 s." in str(error)
