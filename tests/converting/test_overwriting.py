"""Other formats appear in one step. A failure, a kill or a second writer leaves the old or the new."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import jaxckpt
from jaxckpt import CheckpointExistsError, Options
from jaxckpt.converting import to_safetensors
from jaxckpt.storage.locate import open_store
from tests.rig import assert_holds, ramp

OLD = {"a": ramp(64), "gone/w": ramp(64), "z": ramp(64)}
NEW = {"a": -ramp(64), "gone": -ramp(64), "y": -ramp(64)}
SMALL = {"a": ramp(3)}
MINE = {"config.json": "{}", "d/mine.csv": "mine", "tokenizer/0": "mine", "norm_stats.npz": ""}
FOLDERS = ["safetensors", "zarr", "orbax"]


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(to_safetensors, "FILE_BYTES", 256)


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3").url


def contents(url):
    """All the files, but what differs each time."""
    store = open_store(url, Options())
    return {
        key: key.endswith("_CHECKPOINT_METADATA") or store.read(key) for key in store.list() if key[-1] != "/"
    }


def add(url, files):
    for name, text in files.items():
        assert open_store(url, Options()).create(name, [text.encode()])


def holds(url, tree):
    found = jaxckpt.load(url, to="numpy")
    return found.keys() == tree.keys() and all(np.array_equal(found[key], tree[key]) for key in tree)


@pytest.mark.parametrize(("old", "new"), [(OLD, NEW), (OLD, SMALL), (SMALL, NEW)], ids=["n-n", "n-1", "1-n"])
def test_only_the_old_safetensors_are_replaced(place, old, new):
    add(place, MINE)
    jaxckpt.export(place, old)
    with pytest.raises(CheckpointExistsError, match="overwrite=True"):
        jaxckpt.export(place, new)
    jaxckpt.export(place, new, files={"config.json": "{}", "notes": "new"}, overwrite=True)
    found, tensors = contents(place), []
    for name in [name for name in found if name.endswith(".safetensors")]:
        tensors += safetensors.numpy.load(found.pop(name))
    assert holds(place, new) and sorted(tensors) == sorted(new)
    assert bool(found.pop("model.safetensors.index.json", None)) == (old is OLD)
    assert found == {name: text.encode() for name, text in {**MINE, "notes": "new"}.items()}


@pytest.mark.parametrize("format", FOLDERS)
def test_what_would_take_two_steps_is_refused(place, format):
    jaxckpt.export(place, OLD, format=format, files={"notes": "old"})
    before = contents(place)
    with pytest.raises(CheckpointExistsError, match="a new path"):
        files = {"notes": "new"} if format == "safetensors" else None
        jaxckpt.export(place, NEW, format=format, files=files, overwrite=True)
    assert contents(place) == before


@pytest.mark.parametrize(
    "name",
    [
        "adapter_model.safetensors", "adapter_model.bin", "diffusion_pytorch_model.safetensors",
        "model.fp16.safetensors", "pytorch_model.bin", "flax_model.msgpack", "tf_model.h5",
        "model-00007-of-00009.safetensors", "model.safetensors.index.json", "_METADATA", "manifest.msgpack",
    ],
)  # fmt: skip
def test_no_old_weights_stay_under_a_name_that_a_library_loads(tmp_path, name):
    jaxckpt.export(tmp_path, SMALL)
    add(tmp_path, {name: "old"})
    before = contents(tmp_path)
    with pytest.raises(CheckpointExistsError, match=name):
        jaxckpt.export(tmp_path, NEW, overwrite=True)
    assert contents(tmp_path) == before


def test_nothing_else_is_hidden_or_replaced(tmp_path):
    jaxckpt.save(tmp_path / "own", OLD)
    jaxckpt.save(tmp_path / "run/1", OLD)
    jaxckpt.export(tmp_path / "zarr", SMALL, format="zarr")
    jaxckpt.export(tmp_path / "shards", OLD)
    with ocp.CheckpointManager(tmp_path / "theirs") as theirs:
        theirs.save(1, args=ocp.args.StandardSave(SMALL))
    add(tmp_path, {"notes/a/c.0": "mine", "flax/checkpoint_3": "", "hf/3/model.safetensors": ""})
    before, cases = (
        contents(tmp_path),
        [("zarr", "jaxckpt"), ("notes", "zarr"), ("shards/model.safetensors", None)],
    )
    for name, format in [
        *cases,
        *itertools.product(["own", "run", "theirs", "theirs/1", "flax", "hf"], FOLDERS),
    ]:
        with pytest.raises(CheckpointExistsError):
            jaxckpt.export(tmp_path / name, NEW, format=format, overwrite=True)
    assert contents(tmp_path) == before


def test_a_source_names_no_file_beside_one_file_and_replaces_none(tmp_path):
    jaxckpt.save(tmp_path / "in", SMALL, files={".ssh/authorized_keys": "theirs", "train.py": "theirs"})
    add(home := tmp_path / "home", {"train.py": "mine"})
    with pytest.raises(CheckpointExistsError, match=r"train\.py"):
        jaxckpt.convert(tmp_path / "in", home, format="safetensors", overwrite=True)
    jaxckpt.convert(tmp_path / "in", home / "w.safetensors", files={"train.py": "asked"}, overwrite=True)
    assert sorted(os.listdir(home)) == ["train.py", "w.safetensors"]
    assert (home / "train.py").read_text() == "asked"


@pytest.mark.parametrize("format", FOLDERS)
def test_nothing_goes_through_a_link(tmp_path, format):
    add(tmp_path, {"outside/old": "mine", "out/.keep": ""})
    (tmp_path / "out/a").symlink_to(tmp_path / "outside")
    (tmp_path / "out/config.json").symlink_to(tmp_path / "outside/old")
    for files in [{"a/old": ""}, {"a/new/file": ""}, *[{}] * (format != "safetensors")]:
        with pytest.raises(CheckpointExistsError):
            jaxckpt.export(tmp_path / "out", SMALL, format=format, files=files, overwrite=True)
    jaxckpt.export(tmp_path / "out", {"b": ramp(1)}, format=format, files={"config.json": ""}, overwrite=True)
    assert contents(tmp_path / "outside") == {"old": b"mine"}


@pytest.mark.parametrize("name", ["jaxckpt", "w.safetensors", "safetensors"])
def test_a_checkpoint_is_converted_in_place(tmp_path, name):
    format = name.removeprefix("w.")
    jaxckpt.export(tmp_path / name, OLD, format=format)
    jaxckpt.convert(tmp_path / name, tmp_path / name, format=format, dtype="float16", overwrite=True)
    assert_holds(jaxckpt.load(tmp_path / name)["z"], ramp(64, dtype="f2"))
    assert os.listdir(tmp_path) == [name]


CASES = [
    *itertools.product(FOLDERS, ["new", "mine"]),
    ("safetensors", "old"),
    ("safetensors", "w.safetensors"),
]


def prepare(folder, format, name):
    (folder / "mine").mkdir(parents=True)
    if name not in ("new", "mine"):
        jaxckpt.export(folder / name, OLD, format=format)


@contextlib.contextmanager
def before_each_change(monkeypatch, function):
    with monkeypatch.context() as patch:
        for name in ("link", "replace", "rename", "unlink"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *a, name=name, real=real, **k: (function(name), real(*a, **k))[1])
        yield


@pytest.mark.parametrize(("format", "name"), CASES)
def test_a_failure_at_any_step_leaves_what_was_there(tmp_path, monkeypatch, format, name):
    prepare(tmp_path, format, name)
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for failing in itertools.count():
        calls = itertools.count()

        def fail(change, calls=calls, failing=failing):
            committed = (tmp_path / name / "commit_success.txt").exists()
            if change != "unlink" and not committed and next(calls) == failing:
                raise KeyboardInterrupt if failing % 2 else OSError(errno.ENOSPC, "full")

        try:
            with before_each_change(monkeypatch, fail):
                jaxckpt.export(tmp_path / name, NEW, format=format, files={"new/file": ""}, overwrite=True)
            break
        except (jaxckpt.StorageError, KeyboardInterrupt):
            assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    assert failing > 1


@pytest.mark.parametrize(("format", "name"), CASES)
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_blocks_nothing(tmp_path, monkeypatch, format, name):
    """What a kill would leave is copied before each change."""
    prepare(live := tmp_path / "live", format, name)
    jaxckpt.export(tmp_path / "expected", SMALL, format=format, files={"notes": ""})
    kills = []

    def copy(change):
        kills.append(shutil.copytree(live, tmp_path / str(len(kills))) / name)

    with before_each_change(monkeypatch, copy):
        jaxckpt.export(live / name, NEW, format=format, files={"notes": ""}, overwrite=True)
    assert len(kills) > 2
    for path in kills:
        if name not in ("new", "mine"):
            assert holds(path, OLD) or holds(path, NEW)
            jaxckpt.export(path, SMALL, overwrite=True)
            assert holds(path, SMALL) and len([*path.glob("model-*")]) == (name == "old")
        elif (path / "zarr.json").exists():
            assert contents(path).items() >= contents(live / name).items()
        else:
            with contextlib.suppress(jaxckpt.CheckpointNotFoundError):
                assert holds(path, NEW) and (path / "notes").exists()
                continue
            jaxckpt.export(path, SMALL, format=format, files={"notes": ""})
            found = {
                key: data for key, data in contents(path).items() if ".partial" not in key or "model" in key
            }
            assert found == contents(tmp_path / "expected")
            assert {*os.listdir(path.parent)} == {name, "mine"}


@pytest.mark.parametrize("format", FOLDERS)
def test_a_later_conversion_takes_over_from_one_that_seems_dead(tmp_path_factory, place, format):
    later, expected, calls = (
        {"a": ramp(64), "z": ramp(2)},
        tmp_path_factory.mktemp("expected"),
        itertools.count(),
    )
    jaxckpt.export(expected, later, format=format)

    def overtake(x):
        if x.any() and next(calls) == 2:
            jaxckpt.export(place, later, format=format)
        return x

    with pytest.raises((CheckpointExistsError, jaxckpt.StorageError)):
        jaxckpt.export(
            place, NEW, format=format, transform={"*": overtake}, options=Options(memory_limit=4096)
        )
    assert contents(place) == contents(expected)


@pytest.mark.parametrize("format", FOLDERS)
def test_on_a_bucket_what_a_dead_conversion_left_is_removed(tmp_path, s3, format):
    last = {
        "safetensors": "index.json",
        "zarr": f"{s3.url.rpartition('/')[2]}/zarr.json",
        "orbax": "success.txt",
    }
    s3.proxy.inject(403, methods=["PUT"], path=last[format], times=1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(jaxckpt.StorageError):
        patch.setattr(type(open_store(s3.url, Options())), "delete", lambda *_, **__: None)
        jaxckpt.export(s3.url, OLD, format=format)
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="unfinished"):
        jaxckpt.load(s3.url)
    for url in (s3.url, tmp_path):
        jaxckpt.export(url, NEW, format=format)
    assert contents(s3.url) == contents(tmp_path)


def test_on_each_bucket(tmp_path, bucket):
    for format in FOLDERS:
        for url in (f"{bucket.url}/{format}", tmp_path / format):
            add(url, {"config.json": "{}"})
            jaxckpt.export(url, NEW, format=format, files={"notes": "new"})
        assert contents(f"{bucket.url}/{format}") == contents(tmp_path / format)
    for name, tree in itertools.product(["w.safetensors", "safetensors"], [OLD, NEW]):
        jaxckpt.export(f"{bucket.url}/{name}", tree, overwrite=True)
        assert holds(f"{bucket.url}/{name}", tree)


def test_on_a_bucket_files_that_are_uploaded_in_parts_are_replaced(s3):
    value, options = ramp(3 * 2**20), Options(memory_limit=120 * 2**20)
    for tree in ({"w": value}, {"w": -value}):
        jaxckpt.export(s3.url, tree, overwrite=True, options=options)
    assert open_store(s3.url, options).list() == ["model.safetensors"]
    assert_holds(jaxckpt.load(s3.url, to="numpy")["w"], -value)


def test_on_a_bucket_a_refusal_leaves_the_old_files(s3):
    jaxckpt.export(s3.url, OLD)
    before = contents(s3.url)
    refusal = s3.proxy.inject(403, methods=["PUT"], path="model.safetensors.index.json", times=1)
    with pytest.raises(jaxckpt.StorageError):
        jaxckpt.export(s3.url, NEW, files={"notes": ""}, overwrite=True)
    assert refusal.fired.is_set() and contents(s3.url) == before


def test_on_a_bucket_a_late_upload_does_not_land_in_a_later_conversion(s3):
    held = s3.proxy.inject("hold", methods=["PUT"], path="/a/0", times=1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        earlier = pool.submit(jaxckpt.export, s3.url, OLD, format="orbax")
        try:
            assert held.fired.wait(60)
            jaxckpt.export(s3.url, {"a": NEW["a"]}, format="orbax")
        finally:
            s3.proxy.release()
        assert isinstance(earlier.exception(), CheckpointExistsError)
    assert holds(s3.url, {"a": NEW["a"]})
