import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointManager, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format import layout
from tests.manager.runs import (
    PATIENCE,
    entries,
    fill,
    flip_a_bit,
    held_commits,
    intercepted,
    snapshot,
    tree,
    value,
)

SAMPLES = Path(__file__).parent.parent / "sources/samples/orbax"
DAMAGE = {
    "flipped bit": flip_a_bit,
    "cut manifest": lambda step: os.truncate(step / layout.MANIFEST, 20),
    "lost manifest": lambda step: (step / layout.MANIFEST).unlink(),
    "lost data": lambda step: shutil.rmtree(next(step.glob("data-*"))),
}


@pytest.fixture(params=DAMAGE)
def damage(request):
    return DAMAGE[request.param]


def test_a_new_run_warns_only_if_it_returns_abstract_leaves(tmp_path, caplog):
    from flax import nnx

    manager, like = CheckpointManager(tmp_path), {0: 1, "w": jax.ShapeDtypeStruct((2,), jnp.float32)}
    assert manager.resume(like, init=lambda: 7) == (7, None)
    for concrete in (tree(0), None, {"unsavable": {object(): 1}}):
        assert manager.resume(concrete)[0] is concrete
    assert not caplog.text
    for abstract in (like, nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)))):
        caplog.clear()
        assert manager.resume(abstract) == (abstract, None) and "pass init=" in caplog.text


def put_a_checkpoint(path):
    from flax import serialization

    if path.suffix in (".eqx", ".pt", ".ocdbt"):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"stand-in")
    elif path.suffix in (".msgpack", ".0"):
        path.write_bytes(serialization.to_bytes(tree(3)))
    elif path.suffix == ".safetensors":
        jaxckpt.export(path, tree(3))
    else:
        jaxckpt.save(path, tree(3))


@pytest.fixture
def cluttered(tmp_path):
    """A directory with much in it, and no step."""
    for name in ("pretrained", "gpt2"):
        jaxckpt.save(tmp_path / name, tree(1))
    shutil.copytree(tmp_path / "pretrained", tmp_path / "step_2.orbax-checkpoint-tmp-0")
    (tmp_path / "events.out.tfevents.1.0").write_bytes(b"\x18" + bytes(40))
    for name in ("samples_1", "step-9"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.png").write_bytes(b"\x89PNG")
    (tmp_path / "step_12.json").write_text("{}")
    (tmp_path / "log_7.txt").write_text("loss 1")
    assert CheckpointManager(tmp_path).resume("like") == ("like", None)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    ["step_3", "step-0003", "gpt-ckpt3", "global_step3", "checkpoint_3.0", "3.msgpack", "step_3.safetensors"],
)
def test_a_run_goes_on_from_a_step_that_is_named_in_another_way(cluttered, name):
    jaxckpt.save(cluttered / "step-2", tree(2))
    put_a_checkpoint(cluttered / name)
    with CheckpointManager(cluttered, keep_last=1) as manager:
        state, step = manager.resume(tree(0))
        assert (value(state), step) == (3, 3)
        manager.save(4, tree(4))
    assert manager.resume(tree(0))[1] == 4 and (cluttered / name).exists()


@pytest.mark.parametrize(
    "name",
    ["3/params", "model3.msgpack", "policy_3", "checkpoint_3.eqx", "epoch3.pt", "step-3/manifest.ocdbt"],
)
def test_no_run_begins_beside_a_numbered_checkpoint_that_cannot_be_taken_for_a_step(cluttered, name):
    put_a_checkpoint(cluttered / name)
    with pytest.raises(jaxckpt.CheckpointError, match=name.removesuffix("/manifest.ocdbt")) as caught:
        CheckpointManager(cluttered).resume(tree(0), fallback=True)
    assert "damaged" not in str(caught.value)


def test_init_must_be_a_function_even_when_it_is_not_needed(tmp_path):
    with pytest.raises(TypeError, match="init must be a function"):
        fill(tmp_path, [1]).resume(tree(0), init=tree(0))


def test_damage_raises_and_names_the_last_good_step(tmp_path, damage, caplog):
    manager = fill(tmp_path, [1, 2, 3])
    damage(tmp_path / "3"), damage(tmp_path / "2")
    with pytest.raises(
        CorruptCheckpointError, match=r"(?s)3, is damaged.*last good step is 1.*fallback=True"
    ):
        manager.resume(tree(0))
    with pytest.raises(CorruptCheckpointError):
        manager.load("latest")
    state, step = manager.resume(tree(0), fallback=True)
    assert (value(state), step) == (1, 1)
    assert "Resuming from step 1" in caplog.text


def test_damage_is_never_taken_for_a_new_run(tmp_path, damage):
    manager = fill(tmp_path, [1])
    damage(tmp_path / "1")
    for fallback in (False, True):
        with pytest.raises(CorruptCheckpointError, match="No earlier step loads"):
            manager.resume(tree(0), fallback=fallback)
    with pytest.raises(jaxckpt.CheckpointExistsError):
        fill(tmp_path, [1])
    manager.delete(1)
    assert entries(tmp_path) == []


def test_after_a_fallback_damaged_steps_displace_nothing_and_are_replaced(tmp_path, damage):
    fill(tmp_path, [10, 20])
    damage(tmp_path / "20")
    with CheckpointManager(tmp_path, keep_last=2) as manager:
        before = snapshot(tmp_path)
        manager.resume(tree(0), fallback=True)
        manager.wait()
        assert snapshot(tmp_path) == before
        manager.save(15, tree(15))
        manager.wait()
        assert entries(tmp_path) == ["10", "15", "20", "run.jaxckpt"]
        assert CheckpointManager(tmp_path).resume(tree(0))[1] == 15
        manager.save(20, tree(21))
        assert (manager.steps(), value(manager.load(20))) == ([15, 20], 21)
    assert len(entries(tmp_path / "20")) == 2


def test_a_first_save_that_was_cut_short_is_a_new_run(tmp_path):
    with CheckpointManager(tmp_path / "live") as manager, held_commits() as arrived:
        manager.save(1, tree(1), metrics={"loss": 1})
        assert arrived.wait(PATIENCE)
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    assert CheckpointManager(tmp_path / "crashed").resume("like") == ("like", None)


def test_a_mismatch_is_no_reason_to_fall_back(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, {"y": 1})
        manager.save(2, tree(2))
        with pytest.raises(jaxckpt.MismatchError):
            manager.resume({"y": 0}, fallback=True)
        assert value({"x": manager.resume({"y": np.zeros(4)}, rename={"x": "y"}, cast=True)[0]["y"]}) == 2


@pytest.mark.parametrize(("method", "key"), [("list", "1"), ("read", layout.MANIFEST)])
def test_resume_follows_a_live_run_that_deletes_the_step_it_found(tmp_path, method, key):
    manager, once = fill(tmp_path, [1]), [True]

    def move_on(store, found):
        if found == key and once and once.pop():
            fill(tmp_path, [2], keep_last=1)

    with intercepted(method, move_on):
        assert manager.resume(tree(0))[1] == 2


def test_a_step_deleted_under_a_reader_is_not_found(tmp_path):
    manager = fill(tmp_path, [1])
    with pytest.raises(CheckpointNotFoundError, match="deleted"):
        manager.load(1, rename=lambda path: (manager.steps() and manager.delete(1)) or path)


def every_question(manager):
    return [manager.steps, manager.latest_step, lambda: manager.resume(None), lambda: list(manager.watch(0))]


def test_a_place_that_cannot_hold_a_run_is_not_an_empty_one(tmp_path):
    (tmp_path / "file").write_text("")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    jaxckpt.save(tmp_path / "one", tree(1))
    for name, text in [("file", "a file"), ("unmounted/run", "link to nothing"), ("one", "one checkpoint")]:
        for question in every_question(CheckpointManager(tmp_path / name)):
            with pytest.raises(jaxckpt.CheckpointError, match=text):
                question()


@pytest.mark.parametrize("closed", ["", "1", "lost+found"])
def test_an_unreadable_directory_raises(tmp_path, monkeypatch, closed):
    manager, scandir = fill(tmp_path, [1]), os.scandir
    (tmp_path / "lost+found").mkdir()

    def refusing(path):  # permissions do not stop root
        if Path(path) == tmp_path / closed:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    if closed == "lost+found":
        assert manager.steps() == [1]
        return
    for question in every_question(manager):
        with pytest.raises(StorageError, match="Permission denied"):
            question()


def test_a_bucket_that_refuses_is_not_an_empty_run(s3):
    s3.proxy.inject(403)
    for question in every_question(CheckpointManager(s3.url)):
        with pytest.raises(StorageError):
            question()


def test_a_web_server_gives_steps_by_number_only(web):
    fill(web.files.root / "a run", [1])
    manager = CheckpointManager(f"{web.url}/a%20run/")
    assert value(manager.load(1)) == 1
    with pytest.raises(StorageError, match="cannot be listed"):
        manager.resume(None)


def test_listing_ten_thousand_steps_reads_no_file(in_memory):
    data = layout.data_folder(layout.new_attempt())
    for step in range(10_000):
        os.makedirs(f"{in_memory}/{step}/{data}")
        os.close(os.open(f"{in_memory}/{step}/{layout.MANIFEST}", os.O_CREAT))
    (in_memory / "77" / layout.metrics_file(data[5:])).write_text('{"loss": 1}')
    manager, read = CheckpointManager(in_memory, best_by="loss"), []
    with intercepted("read", lambda _, key: read.append(key)):
        assert (manager.steps(), read) == (list(range(10_000)), [])
        assert manager.best_step() == 77
    assert all(key.startswith("metrics-") for key in read)


@pytest.mark.parametrize("naming", [{}, {"step_prefix": "checkpoint", "step_format_fixed_length": 4}])
def test_a_run_begun_with_orbax_goes_on_and_keeps_its_steps(tmp_path, naming):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], best_mode="min", **naming)
    with ocp.CheckpointManager(tmp_path, options=options) as theirs:
        for step, loss in ((1, 0.1), (2, 0.5)):
            theirs.save(step, args=ocp.args.StandardSave({"x": jnp.full(4, step)}), metrics={"loss": loss})
    (tmp_path / "9.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "8").mkdir()
    (tmp_path / "8/_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    before = snapshot(tmp_path)

    with CheckpointManager(tmp_path, keep_best=1, best_by="loss") as manager:
        state, step = manager.resume({"x": jnp.zeros(4, jnp.int32)})
        assert (value(state), step, manager.metrics(2)) == (2, 2, {"loss": 0.5})
        for overwrite in (False, True):
            with pytest.raises(jaxckpt.CheckpointExistsError, match="move these orbax files"):
                manager.save(2, state, overwrite=overwrite)
        for step in (3, 4):
            manager.save(step, tree(step), metrics={"loss": 0.3})
        assert (manager.steps(), value(manager.load("best")), value(manager.load(2))) == ([1, 2, 4], 1, 2)
        with pytest.raises(jaxckpt.CheckpointError, match="orbax format"):
            manager.delete(1)
        manager.set_metrics(2, {"accuracy": 1})
        assert manager.metrics(2) == {"loss": 0.5, "accuracy": 1}
    assert before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize("sample", ["0.5.3_mgr", "0.6.4_mgr"])
def test_runs_of_older_orbax_releases_resume(sample):
    manager = CheckpointManager(SAMPLES / sample, best_by="l", best_mode="min")
    assert (manager.resume(None)[1], manager.metrics(3), manager.best_step()) == (3, {"l": 1.0}, 3)


def test_flaxs_numbered_files_are_steps(tmp_path):
    from flax import serialization

    (tmp_path / "checkpoint_5").write_bytes(serialization.to_bytes(tree(5)))
    state, step = CheckpointManager(tmp_path).resume(tree(0))
    assert (value(state), step, fill(tmp_path, [6, 7], keep_last=1).steps()) == (5, 5, [5, 7])
