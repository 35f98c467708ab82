"""Each kind of bad input raises its own error, and nothing that was there is lost."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from tests.rig import MIB, assert_holds, ramp, recorded_reads

BIG = ramp(1024, 1024)


def files(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


@pytest.fixture
def path(tmp_path):
    jaxckpt.save(tmp_path / "c", {"layers": [jnp.ones(4)] * 12, "big": BIG, "tokens": 2**24 + 1})
    return tmp_path / "c"


@pytest.mark.parametrize("call", ["load", "inspect", "verify"])
def test_a_missing_path_is_named_and_not_made(tmp_path, call):
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="typo"):
        getattr(jaxckpt, call)(tmp_path / "typo")
    assert not files(tmp_path)


def test_an_existing_checkpoint_is_kept(path, engine):
    before = files(path)
    with pytest.raises(jaxckpt.CheckpointExistsError, match="overwrite=True"):
        jaxckpt.save(path, 1, options=Options(engine=engine))
    assert files(path) == before


@pytest.mark.parametrize("beside_ours", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "_CHECKPOINT_METADATA",
        "model.safetensors",
        "adapter_model.bin",
        "flax_model.msgpack",
        "zarr.json",
        "state/_METADATA",
    ],
)
def test_no_save_hides_another_formats_checkpoint_or_leaves_it_to_be_loaded(path, name, beside_ours):
    path = path if beside_ours else path.with_name("theirs")
    (path / name).parent.mkdir(exist_ok=True, parents=True)
    (path / name).write_text("old weights")
    before = files(path)
    with pytest.raises(jaxckpt.CheckpointExistsError, match="format, which jaxckpt does not overwrite"):
        jaxckpt.save(path, 1, overwrite=True)
    assert files(path) == before


def test_other_files_are_no_obstacle(path):
    for name in ("stats.npz", "loader.pt", "model.json"):
        (path / name).write_text("mine")
    jaxckpt.save(path, 1, overwrite=True)
    assert jaxckpt.load(path) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "w.zarr/", "w.NPZ", "w.pt"])
def test_a_suffix_that_names_another_format_is_refused(path, name):
    for call in (lambda to: jaxckpt.save(to, 1), lambda to: jaxckpt.copy(path, to)):
        with pytest.raises(ValueError, match=r"(?s)ends in \..*jaxckpt\.export"):
            call(f"{path.parent}/{name}")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_an_unsupported_leaf_is_refused_before_a_byte_is_written(path, call):
    before = files(path)
    with pytest.raises(jaxckpt.UnsupportedTypeError, match=r"(?s)data/reader.*register"):
        getattr(jaxckpt, call)(path, {"a": BIG, "data": {"reader": object()}}, overwrite=True)
    assert files(path) == before


def test_every_difference_from_like_is_listed_before_any_read(path):
    like = {"layers": [jnp.ones(4)] * 13, "big": BIG.T[:5], "tokens": jnp.float32(0)}
    with recorded_reads() as reads, pytest.raises(jaxckpt.MismatchError) as raised:
        jaxckpt.load(path, like)
    assert all(name in str(raised.value) for name in ("layers/12", "big", "tokens")) and not reads


def flip(file):
    data = bytearray(file.read_bytes())
    data[3 * MIB] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [flip, lambda f: f.write_bytes(f.read_bytes()[:MIB]), lambda f: f.unlink()]
)
def test_a_damaged_file_is_named_with_its_leaf(path, engine, damage):
    [chunk] = path.glob("*/arrays/big/c.*")
    damage(chunk)
    with pytest.raises(jaxckpt.CorruptCheckpointError, match=r"(?s)big.*c\.0\.0.*select="):
        jaxckpt.load(path, options=Options(engine=engine))
    assert jaxckpt.load(path, select="!big")["tokens"] == 2**24 + 1


def test_a_damaged_manifest_is_not_taken_for_no_checkpoint(path):
    (path / "manifest.msgpack").write_bytes(b"")
    with pytest.raises(jaxckpt.CorruptCheckpointError, match=r"manifest\.msgpack"):
        jaxckpt.load(path)


def test_a_copy_without_dotfiles_loads(tmp_path):
    jaxckpt.save(tmp_path / "a", {".hidden": BIG})
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    assert_holds(jaxckpt.load(tmp_path / "b")[".hidden"], BIG)


def test_running_out_of_room_leaves_the_old_checkpoint_and_frees_the_space(path, engine):
    resource = pytest.importorskip("resource")
    before, limits, options = files(path), resource.getrlimit(resource.RLIMIT_FSIZE), Options(engine=engine)
    tree = {"small": np.ones(3), "big": np.zeros(40 * MIB, np.uint8)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, limits[1]))
    try:
        with pytest.raises(jaxckpt.StorageError, match="arrays/big/c"):
            jaxckpt.save_async(path, tree, overwrite=True, options=options).wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(path) == before
    jaxckpt.save(path, 1, overwrite=True, options=options)


def test_what_a_dead_save_left_does_not_block_the_retry(path):
    (path / "manifest.msgpack").unlink()
    jaxckpt.save(path, BIG)
    assert_holds(jaxckpt.load(path), BIG)
