"""Forged manifests load or raise a CheckpointError, in bounded memory and time, and stay in their folder."""

import collections
import contextlib
import enum
import itertools
import os
import pathlib
import random
import sys
import time
import traceback

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.format import compression, layout, limits
from jaxckpt.format.chunks import BLOCK, block_crcs, table_of
from tests.reliability import checker
from tests.reliability.checker import SEED, SOAK, counts, state
from tests.reliability.forgery import edited, packed, read_fields, sealed, write_fields
from tests.reliability.victim import CHANGES

CPU_SECONDS = 10
ADDRESS_SPACE = 4 * 2**30  # beyond what the victim has mapped already
RESIDENT = 2**29

Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "TRAIN")

HOSTILE = [
    None, True, False, -1, 0, 1, 2, 3, 2**24, 2**31, 2**64 - 1, 0.5, "", "..", "/", "\0", "x" * 300, b"",
    b"\1" * 8, [], [0], [1], [2, 2], [0, 2**40], [2**24], [None], [[]], ["data", "data"], [["data", "model"]],
    [1] * 33, {},
]  # fmt: skip
# Values that are valid in some place, tried in every field of that name.
WORDS = {
    "dtype": ["bool", "int4", "uint1", "uint32", "float4_e2m1fn", "float6_e2m3fn", "float8_e8m0fnu",
              "bfloat16", "float16", "complex64", "float64", "<U1", "|S4", "<M8", "<m8[s]", "<U9999999", "O"],
    "kind": ["jax", "numpy", "scalar", "dict", "ordered_dict", "frozen_dict", "namedtuple", "object", "state",
             "list", "tuple", "per_process", "box", "variable", "registered"],
    "type": ["int", "complex", "str", "tuple", "dict", "path", "dtype", "enum", "named"],
    "class": ["canary:Bird", "os:system", "builtins:tuple", "builtins:type", "enum:Flag", "time:struct_time",
              "flax.core.meta:Partitioned", "flax.core.meta:AxisMetadata",
              "flax.linen.spmd:LogicallyPartitioned"],
    "classes": [["canary:Bird"], ["builtins:dict"], ["flax.nnx.variablelib:Variable"]],
    "key_impl": ["rbg", "threefry2x32", "canary"],
    "memory_kind": ["pinned_host", "unpinned_host", "device", "canary"],
    "types": [["explicit", "auto"], ["explicit", "explicit"], ["auto", "auto"]],
    "sizes": [[2**12, 2**12], [1, 1], [3, 5]],
    "compression": ["zstd"],
    "zarr": ["../../../outside", "/outside", "w"],
    "name": ["../../../outside", "canary.Bird"],
}  # fmt: skip
OPTIONAL = ("weak", "big_endian", "key_impl", "spec", "zarr")


def save_everything(path, options):
    """A tree with every kind of node, value and array record."""
    from flax import core, linen, nnx

    mesh = jax.make_mesh((2, 4), ("data", "model"))
    sharded = jax.device_put(np.ones((4, 64), np.float32), NamedSharding(mesh, PartitionSpec("data")))
    module = nnx.Module()
    module.a = module.b = nnx.Param(np.ones(2, np.float16), note="tied")
    tree = {
        "w": linen.LogicallyPartitioned(sharded, ("embed", None)),
        "small": Pair(
            jax.random.key(0), [jax.numpy.asarray(1.0), np.int32(3), np.ones(2, ">i4"), np.ones((0, 2))]
        ),
        "module": module,
        "own": jaxckpt.PerProcess(1),
        7: core.FrozenDict(values=(Mode.TRAIN, pathlib.Path("a"), np.dtype("int8"), 2**70, 1j, len, None)),
    }
    jaxckpt.save(path, tree, metadata={"run": (1, "a")}, options=options)


def places(node, at=()):
    """The keys that lead to each value in a manifest."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield (*at, key)
        yield from places(node[key], (*at, key))


def forgeries(fields, generator):
    """(description, manifest): each field made each hostile value, several fields at once, and raw bytes."""
    known = set(places(fields)) | {
        ("arrays", n, key) for n in range(len(fields["arrays"])) for key in OPTIONAL
    }
    known = sorted(known, key=str)
    apt = [(at, value) for at in known for value in WORDS.get(at[-1], ())]
    apt += [(at, value) for at in known if at[-1] in OPTIONAL for value in (True, 0, 1)]
    hostile = list(itertools.product(known, HOSTILE))
    plans = [[edit] for edit in checker.some(apt, 150) + checker.some(hostile, 200)]
    for _ in range(1000 if SOAK else 100):
        # Edits to one record are the ones that can contradict each other.
        first = generator.choice(apt)
        plans.append([first, *generator.choices([e for e in apt if e[0][:2] == first[0][:2]], k=2)])
    for edits in plans:
        yield repr(edits), packed(edited(fields, *edits))
    data = packed(fields)
    for _ in range(1000 if SOAK else 100):
        at, cut, new = (
            generator.randrange(len(data)),
            generator.randrange(3),
            generator.randbytes(generator.randrange(3)),
        )
        yield f"{cut} bytes at {at} made {new}", sealed(data[:at] + new + data[at + cut :])


def status(name):
    [line] = [
        line for line in pathlib.Path("/proc/self/status").read_text().splitlines() if line.startswith(name)
    ]
    return int(line.split()[1]) * 1024


def cap_memory():
    import resource

    jax.block_until_ready(jax.numpy.ones(1) + 1)  # the backend's threads take address space too
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + ADDRESS_SPACE, resource.RLIM_INFINITY))


def read_every_way(path, options):
    """What each reader ends with: None or a CheckpointError. Anything else is raised."""
    with contextlib.suppress(OSError):
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    began, resident, errors = time.process_time(), status("VmHWM"), []
    for read in (
        lambda: repr(jaxckpt.inspect(path, options=options)),
        lambda: jaxckpt.load(path, options=options),
        lambda: jaxckpt.load(path, to="numpy", plain=True, options=options),
        lambda: jaxckpt.verify(path, options=options),
    ):
        try:
            read()
            errors.append(None)
        except jaxckpt.CheckpointError as error:
            errors.append(error)
            if layout.MANIFEST in str(error):
                break
    assert time.process_time() - began < CPU_SECONDS
    assert status("VmHWM") - resident < RESIDENT
    return errors


def fuzz(folder, start):
    """Try up to 500 forgeries. Returns how many loaded, how many were refused, and the faults found."""
    global _forgeries
    path, options = folder / "ckpt", jaxckpt.Options(pack_below=256, threads=1)
    if start:
        (folder / "canary.py").write_text("class Bird: pass")
        sys.path.append(str(folder))
        save_everything(path, options)
        assert read_every_way(path, options) == [None] * 4
        cap_memory()
        _forgeries = forgeries(read_fields(path), random.Random(SEED))
    tally, faults = collections.Counter(), {}
    for description, data in itertools.islice(_forgeries, 500):
        (path / layout.MANIFEST).write_bytes(data)
        try:
            tally["refused" if any(read_every_way(path, options)) else "loaded"] += 1
        except Exception as error:
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "jaxckpt" in frame.filename
            ]
            faults.setdefault(f"{type(error).__name__} at {ours[-1:]}", f"{description}: {str(error)[:200]}")
    assert "canary" not in sys.modules
    return tally, faults


def test_a_fuzzed_manifest_loads_or_raises_a_checkpoint_error(own_victim, root):
    total, faults = collections.Counter(), {}
    while True:
        tally, found = own_victim.call(fuzz, root, not total)
        if not tally:
            break
        total, faults = total + tally, found | faults
    assert not faults, "\n".join(f"{place}\n    {case}" for place, case in faults.items())
    assert total["loaded"] > 20 and total["refused"] > 20
    counts["forged manifests"] += total.total()


def forge(path, arrays, rows, files, *, compressed=False, tree=None, **more):
    """A checkpoint of uint8 `arrays` (shape, chunk shape, other fields), with one Zarr folder for each."""
    attempt, crcs = layout.new_attempt(), b""
    for length, data in rows:
        crcs += block_crcs(data) if data else bytes(-(-length // BLOCK) * 4)
    records = [
        {"shape": shape, "chunk_shape": chunk, "dtype": "uint8", "kind": "numpy", "zarr": f"a{n}", **other}
        for n, (shape, chunk, other) in enumerate(arrays)
    ]
    path.mkdir()
    write_fields(path, {
        "format": "jaxckpt", "version": 1, "requires": [], "attempt": attempt, "meshes": [], "specs": [],
        "tree": tree or {"kind": "list", "children": [{"array": n} for n in range(len(arrays))]},
        "arrays": records, "compression": "zstd" if compressed else None, "packs": [],
        "chunks": table_of([(0, 0, length) for length, _ in rows], crcs).encode(), **more,
    })  # fmt: skip
    for name, data in files.items():
        file = path / layout.arrays_folder(attempt) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def frame(declared, actual):
    """A zstd frame of runs of zeros, whose header may lie (RFC 8878)."""
    runs = [min(2**17, actual - start) for start in range(0, actual, 2**17)]
    blocks = [(n << 3 | 2 | (i == len(runs) - 1)).to_bytes(3, "little") + b"\0" for i, n in enumerate(runs)]
    header = b"\x00\x50" if declared is None else b"\xc0\x50" + declared.to_bytes(8, "little")
    return b"\x28\xb5\x2f\xfd" + header + b"".join(blocks)


def one_frame(data, size=BLOCK, shape=None):
    return lambda path: forge(
        path, [(shape or [size], [size], {})], [(len(data), data)], {"a0/c.0": data}, compressed=True
    )


def on_mesh(sizes, copies=1):
    """Arrays on `copies` different meshes of these sizes."""
    mesh = {"sizes": sizes, "types": ["auto"] * len(sizes), "whole": False, "local": False, "on_host": False}
    meshes = [{**mesh, "names": [f"x{a}" for a in range(len(sizes))], "group": n} for n in range(copies)]
    specs = [{"mesh": n, "partition": ["x0"], "committed": True} for n in range(copies)]
    arrays = [([0], [1], {"kind": "jax", "spec": n}) for n in range(copies)]
    return lambda path: forge(path, arrays, [], {}, meshes=meshes, specs=specs)


GIB = 2**30
DENSEST = GIB // compression.GREATEST_RATIO
TERABYTE = [([1024 * GIB], [GIB], {})]
REFUSED = {
    "a terabyte with no files": lambda path: forge(path, TERABYTE, [(GIB, None)] * 1024, {}),
    "a terabyte with only its last chunk": lambda path: forge(
        path, TERABYTE, [(DENSEST, None)] * 1024, {"a0/c.1023": bytes(DENSEST)}, compressed=True
    ),
    "a thousand gigabytes with no files": lambda path: forge(
        path, [([GIB], [GIB], {})] * 1000, [(GIB, None)] * 1000, {}
    ),
    "a gigabyte chunk for one element": one_frame(frame(GIB, GIB), GIB, [1]),
    "a frame that holds less than it says": one_frame(frame(BLOCK, BLOCK - 1)),
    "a frame that holds more than it says": one_frame(frame(BLOCK, 200 * BLOCK)),
    "a frame that says a terabyte": one_frame(frame(1024 * GIB, BLOCK)),
    "a frame that says nothing": one_frame(frame(None, 200 * BLOCK)),
    "a frame that is cut short": one_frame(frame(BLOCK, BLOCK)[:-4]),
    "a second frame": one_frame(frame(BLOCK, BLOCK) + frame(None, 200 * BLOCK)),
    "a second frame that says a terabyte": one_frame(frame(BLOCK, BLOCK) + frame(1024 * GIB, BLOCK)),
    "a mesh over the limit": on_mesh([limits.MESH_DEVICES, 2]),
}  # fmt: skip
LOADED = {
    "an honest frame": one_frame(frame(BLOCK, BLOCK)),
    "an empty array with a huge axis": lambda path: forge(path, [([0, 2**49], [1, 1], {})], [], {}),
    "an empty JAX array with a huge axis": lambda path: forge(
        path, [([2**49, 0], [1, 1], {"kind": "jax"})], [], {}
    ),
    "the largest mesh": on_mesh([2**12, 2**12]),
    "a mesh of many axes": on_mesh([2] * 24 + [1] * 8),
    "many meshes": on_mesh([3, 5], 300),
    "many references to one array": lambda path: forge(
        path, [([BLOCK], [BLOCK], {})], [(BLOCK, bytes(BLOCK))], {"a0/c.0": bytes(BLOCK)},
        tree={"kind": "list", "children": [{"array": 0}] * 8000},
    ),
}  # fmt: skip


def test_a_manifest_cannot_claim_memory_or_time_that_its_data_does_not_back(own_victim, root, engine):
    own_victim.call(cap_memory)
    problems = {}
    for name, make in (REFUSED | LOADED).items():
        make(root / name)
        run = own_victim.run(read_every_way, root / name, jaxckpt.Options(engine=engine, threads=2))
        wanted = jaxckpt.CorruptCheckpointError if name in REFUSED else type(None)
        if run.error or not all(isinstance(end, wanted) for end in run.result[1:3] or run.result):
            problems[name] = run.error or run.result
    assert not problems, "\n".join(f"{name}: {end!r}" for name, end in problems.items())
    counts["forged manifests"] += len(REFUSED | LOADED)


def test_an_enormous_manifest_is_refused_unread(own_victim, root):
    own_victim.call(cap_memory)
    (root / layout.MANIFEST).touch()
    os.truncate(root / layout.MANIFEST, 64 * GIB)  # sparse
    [error] = own_victim.call(read_every_way, root, None)
    assert f"over the limit of {limits.MANIFEST_BYTES:,} bytes" in str(error)


def overwrite(path):
    jaxckpt.save(path, state(1), overwrite=True)


@pytest.mark.parametrize(
    "at", [("attempt",), ("arrays", 3, "zarr"), ("packs", 0, "name")], ids=lambda at: at[-1]
)
def test_no_name_in_a_manifest_leads_outside_the_checkpoint(victim, root, at):
    path = root / "ckpt"
    jaxckpt.save(root / "outside", state(0), options=checker.options("auto"))
    [outside] = root.glob("outside/data-*")
    for name in (
        f"/../../outside/{outside.name}",
        f"../../../outside/{outside.name}/arrays/w",
        f"{outside}/packs/0-0",
    ):
        jaxckpt.save(path, state(0), overwrite=True, options=checker.options("auto"))
        write_fields(path, edited(read_fields(path), (at, name)))
        reading = victim.run(read_every_way, path, None, watch=root)
        writing = victim.run(overwrite, path, watch=root)
        assert isinstance(reading.returned()[0], jaxckpt.CorruptCheckpointError)
        assert not reading.count(CHANGES) and writing.error is None
        assert not [event for event in reading.events + writing.events if "outside" in event.path]


@pytest.mark.parametrize("linked", ["", "arrays", "arrays/w", "packs/0-0"])
def test_no_link_in_a_checkpoint_leads_a_deletion_outside(root, linked):
    for number, delete in enumerate(
        [overwrite, lambda path: jaxckpt.CheckpointManager(path.parent).delete(1)]
    ):
        path, outside = root / f"run{number}/1", root / f"outside{number}"
        jaxckpt.save(path, state(0), options=checker.options("auto"))
        [data] = path.glob("data-*")
        outside.mkdir()
        (data / linked).rename(outside / "moved")
        (data / linked).symlink_to(outside / "moved")
        before = checker.contents(outside)
        assert checker.visible(path) == 0
        delete(path)
        assert checker.contents(outside) == before
