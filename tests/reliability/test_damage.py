"""Damaged files give the right bytes or an error that names the leaf and the file, never other bytes."""

import random
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.format.manifest import decode_manifest
from jaxckpt.sources.own import open_own, stored_array
from jaxckpt.storage.locate import open_store
from tests.reliability import checker
from tests.reliability.checker import SEED, SOAK, assert_leaf, counts, some, state

# Two packed leaves, two in a chunk for each shard, and one whose chunk has several blocks.
SHAPES = {"bias": (16,), "scale": (16,), "w": (8, 256), "opt/mu": (8, 256), "embed": (BLOCK // 4 + 64, 1)}
SHARDED = ("w", "opt/mu")


class Saved(NamedTuple):
    path: Path
    other_step: Path
    options: jaxckpt.Options
    owners: dict  # for each data file, (start, stop, leaf) for each of its chunks


def sharding(*partition):
    return NamedSharding(jax.make_mesh((2, 4), ("data", "model")), PartitionSpec(*partition))


def save(path, step, options):
    tree = state(step, SHAPES)
    jaxckpt.save(
        path, tree | {p: jax.device_put(tree[p], sharding("data")) for p in SHARDED}, options=options
    )


@pytest.fixture(params=[None, "zstd"], ids=["raw", "zstd"])
def saved(request, root, engine):
    options = jaxckpt.Options(engine=engine, pack_below=1024, compression=request.param, threads=2)
    for step in (1, 2):
        save(root / str(step), step, options)
    source, owners = open_own(open_store(root / "1", options), options), {}
    names = [path for path, info in jaxckpt.inspect(root / "1").leaves.items() if info.shape]
    for array, name in enumerate(names):
        for cell in [(0, 0), (1, 0)] if name in SHARDED else [(0,) * len(SHAPES[name])]:
            [(key, offset, length, _)] = stored_array(source.manifest, array).extents(cell)
            owners.setdefault(root / "1" / key, []).append((offset, offset + length, name))
    assert len(owners) == 6
    return Saved(root / "1", root / "2", options, owners)


def hurt_leaves(saved, originals):
    """The leaves whose stored bytes are no longer there."""
    return {
        name
        for file, data in originals.items()
        for start, stop, name in saved.owners[file]
        if not file.is_file() or file.read_bytes()[start:stop] != data[start:stop]
    }


def assert_caught(saved, originals):
    """Check every kind of load and `verify` after damage to the files in `originals`, then repair them."""
    hurt, wanted = hurt_leaves(saved, originals), state(1, SHAPES)
    resharded = {
        path: jax.ShapeDtypeStruct(
            shape, np.uint32, sharding=sharding(None, "model") if path in SHARDED else sharding("model")
        )
        for path, shape in SHAPES.items()
    }
    loads = [
        {"to": "numpy"},
        {"like": resharded, "partial": True},
        *({"select": path} for path in sorted(hurt)),
        {
            "select": ["**", *(f"!{path}" for path in hurt)],
            "like": {p: ... for p in SHAPES if p not in hurt},
            "partial": True,
        },
    ]
    for arguments in loads:
        if hurt and "!" not in str(arguments.get("select")):
            with pytest.raises(CorruptCheckpointError) as caught:
                jaxckpt.load(saved.path, **arguments, options=saved.options)
            assert any(f"Leaf {path} " in str(caught.value) for path in hurt)
            assert any(str(file) in str(caught.value) for file in originals)
        else:
            tree = jaxckpt.load(saved.path, **arguments, options=saved.options)
            for path in set(SHAPES) - hurt:
                assert_leaf(tree[path], wanted[path], path)
    with pytest.raises(CorruptCheckpointError) as caught:
        jaxckpt.verify(saved.path, options=saved.options)
    for name in [*map(str, originals), *(f"Leaf {path} " for path in hurt)]:
        assert name in str(caught.value)
    for file, data in originals.items():
        if file.is_dir():
            file.rmdir()
        file.write_bytes(data)


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def test_a_flipped_bit_in_the_data_is_caught(saved):
    generator = random.Random(SEED)
    for file in saved.owners:
        data = file.read_bytes()
        bits = [0, 8 * len(data) - 1, *(generator.randrange(8 * len(data)) for _ in range(20))]
        for bit in bits if SOAK else bits[1:3]:
            file.write_bytes(flipped(data, bit))
            assert_caught(saved, {file: data})
            counts["flipped bits in data"] += 1
    checker.check(saved.path, {1}, SHAPES)


def from_other_step(file, saved):
    [folder] = saved.other_step.glob("data-*")
    shutil.copyfile(folder.joinpath(*file.relative_to(saved.path).parts[1:]), file)


HARMS = {
    "emptied": lambda file, data, saved: file.write_bytes(b""),
    "halved": lambda file, data, saved: file.write_bytes(data[: len(data) // 2]),
    "a byte short": lambda file, data, saved: file.write_bytes(data[:-1]),
    "extended": lambda file, data, saved: file.write_bytes(data + b"\0"),
    "shifted": lambda file, data, saved: file.write_bytes(b"\0" + data),
    "zeroed": lambda file, data, saved: file.write_bytes(bytes(len(data))),
    "deleted": lambda file, data, saved: file.unlink(),
    "made a folder": lambda file, data, saved: (file.unlink(), file.mkdir()),
    "from another step": lambda file, data, saved: from_other_step(file, saved),
}


def test_a_damaged_or_substituted_file_is_caught(saved):
    files = list(saved.owners)
    for number, harm in enumerate(HARMS.values()):
        for file in files if SOAK else [files[0], files[1 + number % 5]]:
            data = file.read_bytes()
            harm(file, data, saved)
            assert_caught(saved, {file: data})
            counts["damaged files"] += 1


def test_swapped_files_are_caught(saved):
    for one, other in some([(a, b) for a in saved.owners for b in saved.owners if a < b], 4):
        originals = {one: one.read_bytes(), other: other.read_bytes()}
        one.write_bytes(originals[other])
        other.write_bytes(originals[one])
        assert_caught(saved, originals)
        counts["damaged files"] += 1


def test_verify_lists_all_the_damage_zarr_metadata_included(saved):
    documents = sorted(saved.path.rglob("zarr.json"))
    for number, file in enumerate(documents):
        data = file.read_bytes()
        file.unlink()
        if number % 3:
            file.write_bytes(data[:-1] if number % 3 == 1 else data.replace(b": 3", b": 2"))
    checker.assert_state(jaxckpt.load(saved.path, options=saved.options), SHAPES)
    for file in saved.owners:
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(CorruptCheckpointError) as caught:
        jaxckpt.verify(saved.path, options=saved.options)
    for name in [*map(str, [*documents, *saved.owners]), *(f"Leaf {path} " for path in SHAPES)]:
        assert name in str(caught.value)


def test_without_the_checksum_comparison_the_checker_fails(root, engine, monkeypatch):
    options = checker.options(engine)
    jaxckpt.save(root, state(1), options=options)
    [file] = root.rglob("w/c.1.0")
    file.write_bytes(flipped(file.read_bytes(), 100))
    monkeypatch.setattr(
        "jaxckpt.sources.own.Extent", lambda key, offset, length, crcs: (key, offset, length, None)
    )
    with pytest.raises(AssertionError, match="w was loaded with the wrong bytes"):
        checker.assert_state(jaxckpt.load(root, options=options))


def test_the_manifest_holds_a_checksum_for_every_block(saved):
    table = decode_manifest((saved.path / layout.MANIFEST).read_bytes(), "").chunks
    stored = [file.read_bytes()[a:b] for file, chunks in saved.owners.items() for a, b, _ in chunks]
    assert sorted(map(block_crcs, stored)) == sorted(table.row(n)[3] for n in range(len(table.file)))


def test_every_flipped_byte_and_every_cut_of_the_manifest_is_caught(root):
    save(root, 1, jaxckpt.Options(pack_below=1024))
    file = root / layout.MANIFEST
    data = file.read_bytes()
    bits = range(8 * len(data)) if SOAK else [8 * byte + byte % 8 for byte in range(len(data))]
    damaged = [*(flipped(data, bit) for bit in bits), *some((data[:n] for n in range(len(data))), 100)]
    for changed in [*damaged, b"", data + b"\0", data + data, bytes(len(data))]:
        file.write_bytes(changed)
        with pytest.raises(CorruptCheckpointError, match=layout.MANIFEST):
            jaxckpt.load(root)
        counts["damaged manifests"] += 1


MANIFEST_HARMS = {
    "emptied": lambda file: file.write_bytes(b""),
    "flipped": lambda file: file.write_bytes(flipped(file.read_bytes(), 999)),
    "from another step": lambda file: shutil.copyfile(file.parents[1] / "1" / file.name, file),
    "deleted": lambda file: file.unlink(),
    "made a folder": lambda file: (file.unlink(), file.mkdir()),
    "a link to nothing": lambda file: (file.unlink(), file.symlink_to("nothing")),
}


@pytest.mark.parametrize("harm", MANIFEST_HARMS)
def test_a_damaged_manifest_is_never_taken_for_no_checkpoint(root, harm):
    with jaxckpt.CheckpointManager(root) as manager:
        for step in (1, 2):
            manager.save(step, state(step))
    MANIFEST_HARMS[harm](root / "2" / layout.MANIFEST)
    [data] = root.glob("2/data-*")
    before = checker.contents(data)

    if harm != "deleted":  # alone, that cannot be told from a save that never finished
        for read in (jaxckpt.load, jaxckpt.verify):
            with pytest.raises(CorruptCheckpointError):
                read(root / "2")
        with pytest.raises(jaxckpt.CheckpointExistsError):
            jaxckpt.save(root / "2", state(2))
    with jaxckpt.CheckpointManager(root) as manager:
        with pytest.raises(CorruptCheckpointError):
            manager.resume(None)
        tree, step = manager.resume(None, fallback=True)
        assert checker.assert_state(tree) == step == 1
        manager.save(3, state(3))
    assert checker.contents(data) == before, "the sweep took data that a good copy of the manifest would name"
