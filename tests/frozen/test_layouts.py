"""One tree in each layout and compression, as releases 1.1 and 1.2 wrote it. Never regenerate the samples."""

import hashlib
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxckpt
from tests.frozen import later_trees, layouts, trees
from tests.strategies import assert_same

HERE = Path(__file__).parent
OLD = [HERE / "release-1.1.0" / name for name in ("plain", "packed", "zstd")]
EVERYTHING = [HERE / "release-1.1.0" / name for name in ("everything", "everything-zstd")]
BLOSC = [HERE / "format-1.2" / name for name in ("packed-blosc", "zarr-blosc")]


def digest(folders):
    found = hashlib.sha256()
    for folder in folders:
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        for name in sorted(files):
            found.update(name.encode() + (folder / name).read_bytes())
    return found.hexdigest()


def test_the_files_are_those_that_were_frozen():
    assert digest(OLD + EVERYTHING) == "24e468d34e1cb3d65845c7b99bcddafe68f4e2d6305af300d75b844150ee2d63"
    assert digest(BLOSC) == "c0a3bcb863ed853025ed1b2e5fa15055d4f7051f8cfe0c7fd524fd15d9087e18"


@pytest.mark.parametrize("folder", BLOSC, ids=lambda folder: folder.name)
def test_we_and_a_reader_written_from_the_specification_read_blosc_frames(folder, engine):
    options, saved = jaxckpt.Options(engine=engine), jax.device_get(layouts.tree())
    saved["blocks"] = layouts.blosc_blocks()
    jaxckpt.verify(folder, options=options)
    assert [jaxckpt.inspect(folder).leaves[name].finite for name in ("weights", "diverged")] == [True, False]
    read = runpy.run_path(str(HERE.parents[1] / "examples/read_checkpoint.py"))["read_checkpoint"]
    for found in (jaxckpt.load(folder, options=options), read(folder)):
        assert {k: np.asarray(v).tobytes() for k, v in found.items()} == {
            k: v.tobytes() for k, v in saved.items()
        }


@pytest.mark.parametrize("folder", OLD, ids=lambda folder: folder.name)
def test_they_verify_and_load(folder, engine):
    options = jaxckpt.Options(engine=engine)
    jaxckpt.verify(folder, options=options)
    assert_same(jax.device_get(jaxckpt.load(folder, options=options)), jax.device_get(layouts.tree()))


@pytest.mark.parametrize("folder", EVERYTHING, ids=lambda folder: folder.name)
def test_every_kind_of_leaf_and_the_side_files_open_whole(folder, engine):
    options = jaxckpt.Options(engine=engine)
    jaxckpt.verify(folder, options=options)
    loaded, saved = jaxckpt.load(folder, options=options), layouts.everything()
    assert repr(loaded["nodes"]) == repr(saved["nodes"])
    assert_same(loaded["arrays"], saved["arrays"])
    assert_same(loaded["loader"].value, saved["loader"].value)
    for name, expected in saved["sharded"].items():
        found, data = loaded["sharded"][name], jax.random.key_data if name == "key" else np.asarray
        assert (found.sharding, jax.typeof(found)) == (expected.sharding, jax.typeof(expected))
        assert data(found).tobytes() == data(expected).tobytes()
    if "zstd" in folder.name:
        assert_same(loaded["blocks"], trees.blocks())

    objects = jaxckpt.load(folder / "objects", trees.objects(0.0), options=options)
    assert objects["config"] == trees.Config(3, "name 3.0") and objects["module"].head[...].sum() == 18
    later_trees.check_own_flatten(folder / "own", "tag")

    listing = jaxckpt.inspect(folder)
    assert listing.metadata == trees.METADATA
    files = {name: x.encode() if isinstance(x, str) else x for name, x in later_trees.FILES.items()}
    assert {name: Path(path).read_bytes() for name, path in listing.files.items()} == files


def test_whether_old_arrays_are_finite_is_not_known_until_they_are_converted(tmp_path):
    assert {leaf.finite for leaf in jaxckpt.inspect(OLD[2]).leaves.values()} == {None}
    jaxckpt.convert(OLD[2], tmp_path / "new", format="jaxckpt")
    leaves = jaxckpt.inspect(tmp_path / "new").leaves
    assert [leaves[name].finite for name in ("weights", "diverged", "counts")] == [True, False, None]
