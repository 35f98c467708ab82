"""Mutated files of the other formats are read or refused with a CheckpointError, in bounded memory.

With JAXCKPT_SOAK=1 each test tries fifty times as many.
"""

import json
import os
import random
import struct
import tracemalloc

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxckpt
from jaxckpt.loading.verify import find_faults
from jaxckpt.sources.orbax.ocdbt import MANIFEST
from tests.sources import handmade
from tests.sources.reading import opened, read_all, sample
from tests.sources.test_safetensors import TENSORS, split

ROUNDS = 3_000 if os.environ.get("JAXCKPT_SOAK") == "1" else 60
ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    2**20,
    2**31,
    2**64,
    10**30,
    1.5,
    float("inf"),
    "",
    "..",
    "/",
    "\0",
    "\ud800",
]
ODD += [
    "x" * 300,
    "string",
    "scalar",
    "jax.Array",
    "Dict",
    "uint32",
    "<U9",
    [],
    [0],
    [2**40],
    [[]],
    {},
    {"id": 1},
]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        start, stop, new = rng.choice(
            [
                (at, at + 1, bytes([rng.randrange(256)])),
                (at, at + 1, bytes([data[at - 1] ^ 1 << rng.randrange(8)]) if data else b""),
                (at, at + 4, b"\xff\xff\xff\x7f"),
                (at, at, data[other : other + 16]),
                (at, at + rng.randrange(9), b""),
                (at, len(data), b""),
            ]
        )
        data[start:stop] = new
    return bytes(data)


def mutate_json(value, rng):
    if isinstance(value, str) and value.startswith("{") and rng.random() < 0.9:  # JSON within JSON
        return json.dumps(mutate_json(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate(data, rng):
    """Mostly changes that get past a file's outer checks, so that what lies behind them is reached."""
    if rng.random() < 0.25:
        return mutate_bytes(data, rng)
    if data[:1] == b"{" and data[4:8] != bytes(4):
        return json.dumps(mutate_json(json.loads(data), rng)).encode()
    if data[4:9] == b"\0\0\0\0{":
        end = 8 + struct.unpack_from("<Q", data)[0]
        return handmade.safetensors_bytes(mutate_json(json.loads(data[8:end]), rng), data[end:])
    if data[:2] == b"\x0c\xdb":
        return handmade.ocdbt_seal(data[:4].hex(), mutate_bytes(handmade.ocdbt_body(data), rng))
    return mutate_bytes(data, rng)


def fuzz(path, seed, write=lambda file, data, rng: file.write_bytes(mutate(data, rng)), files=None):
    files = files or ([path] if path.is_file() else sorted(f for f in path.rglob("*") if f.is_file()))
    weights = [6 if file.name.startswith(("_", "checkpoint", "process", MANIFEST)) else 1 for file in files]
    read_all(path)
    refused = 0
    tracemalloc.start()
    try:
        for round in range(ROUNDS):
            rng = random.Random(f"{seed} {round}")
            (file,) = rng.choices(files, weights)
            original = file.read_bytes()
            write(file, original, rng)
            try:
                source = opened(path, threads=1)
                faults = find_faults(source, jaxckpt.Options())
                source.check_stored([(i, "leaf") for i in range(len(source.arrays))])
                if sum(info.nbytes for info in source.arrays) < 2**24:  # more can only be left-out zeros
                    jaxckpt.load(path, options=jaxckpt.Options(threads=1))
                refused += bool(faults)
            except jaxckpt.CheckpointError:
                refused += 1
            except Exception as error:
                error.add_note(f"round {round}, {file}: {file.read_bytes()[:3000]!r}")
                raise
            file.write_bytes(original)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > ROUNDS // 4 and peak < 2**27


def test_safetensors(tmp_path):
    split(tmp_path)
    fuzz(tmp_path, "safetensors")


def test_flax_msgpack(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 16)
    tree = TENSORS | {"h.0.attn.weight": np.ones((2, 5), np.float32), "more": [1j, np.int8(1), "text", {}]}
    (tmp_path / "file").write_bytes(serialization.to_bytes(tree))
    fuzz(tmp_path / "file", "flax")


@pytest.mark.parametrize("name", ["0.2.7_ocdbt", "0.5.3_agg"])
def test_old_orbax(name, tmp_path):
    fuzz(sample(name, tmp_path), name)


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_orbax(use_zarr3, tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y")), jax.P("x"))
    tree = {
        "w": jax.device_put(np.ones((4, 2), np.float32), sharding),
        "more": [jax.random.key(0), "text", 3],
    }
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=use_zarr3)
    ocp.Checkpointer(ocp.CompositeCheckpointHandler(state=handler, config=ocp.JsonCheckpointHandler())).save(
        tmp_path / "c",
        ocp.args.Composite(state=ocp.args.PyTreeSave(tree), config=ocp.args.JsonSave({"a": [1]})),
    )
    fuzz(tmp_path / "c", f"zarr3 {use_zarr3}")


@pytest.mark.parametrize("codec", ["gzip", "blosc", None])
def test_orbax_chunks(codec, tmp_path):
    handmade.orbax_array(tmp_path, np.arange(512) % 7, [512], codec=codec)
    fuzz(tmp_path, codec, files=[tmp_path / "w/0"])


def test_ocdbt_nodes_with_their_checksums_recomputed(tmp_path):
    path = sample("0.6.4_zarr3", tmp_path)
    (root,) = (path / "d").iterdir()

    def write(file, data, rng):
        handmade.ocdbt_database(path, mutate_bytes(handmade.ocdbt_body(data), rng))

    fuzz(path, "nodes", write, [root])
