"""Going back: `rewind`, the last good step of a run that diverges, and a changed optimizer."""

import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt import CheckpointExistsError, CheckpointManager, CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.cli.main import main
from jaxckpt.format import layout
from tests.manager.runs import entries, fill, intercepted, snapshot, tree, value

LOSSES = {10: 3.0, 20: 2.0, 30: 2.5, 40: 0.1, 50: 9.0}


def test_the_later_steps_count_for_nothing_but_still_load(anywhere):
    fill(anywhere, LOSSES).rewind(30)
    with CheckpointManager(anywhere, keep_last=2, keep_best=1, best_by="loss") as manager:
        assert (manager.steps(), manager.latest_step(), manager.best_step()) == ([10, 20, 30], 30, 20)
        assert list(manager.watch(0)) == [10, 20, 30] and list(manager.watch(0, latest=True)) == [30]
        assert [value(manager.load(which)) for which in ("latest", "best", 50)] == [30, 20, 50]
        assert manager.resume(tree(0))[1] == 30 and manager.metrics(40) == {"loss": 0.1}
        manager.save(35, tree(35), metrics={"loss": 5})
        assert manager.steps() == [20, 30, 35]
        manager.save(40, tree(41), metrics={"loss": 6})
        assert (manager.steps(), value(manager.load(40)), value(manager.load(50))) == ([20, 35, 40], 41, 50)
        manager.delete(50)
        with pytest.raises(CheckpointNotFoundError):
            manager.load(50)


def test_rewinding_to_a_step_that_was_set_aside_brings_back_those_that_led_to_it(tmp_path):
    manager = fill(tmp_path, LOSSES)
    for step in (40, 20):
        manager.rewind(step)
    manager.rewind(50)
    assert manager.steps() == [10, 20, 30, 40, 50]
    manager.rewind(20)
    fill(tmp_path, [25, 45, 55]).rewind(45)
    manager.rewind(55)
    assert manager.steps() == [10, 20, 25, 45, 55]
    manager.delete(20)
    for step, steps in ((50, [10, 30, 40, 50]), (55, [10, 25, 45, 55]), (30, [10, 30])):
        manager.rewind(step)
        assert manager.steps() == steps


@pytest.mark.parametrize("latest", [False, True])
def test_watch_follows_a_run_that_goes_back(tmp_path, latest):
    manager = fill(tmp_path, [10, 20, 30])
    manager.rewind(20)
    fill(tmp_path, [30, 40])
    steps = CheckpointManager(tmp_path).watch(0, latest=latest)
    assert 40 in steps
    manager.rewind(20)
    fill(tmp_path, [25, 30])
    assert list(steps) == [25, 30][latest:]


def test_a_manager_that_is_entered_again_sees_what_was_saved_meanwhile(tmp_path):
    manager = fill(tmp_path, [10])
    fill(tmp_path, [50])
    with manager, pytest.raises(CheckpointExistsError, match="below the latest"):
        manager.save(20, tree(20))


def test_a_new_step_below_the_latest_is_refused_and_names_rewind(anywhere):
    fill(anywhere, [10, 20])
    with CheckpointManager(anywhere) as manager:
        for overwrite in (False, True):
            with pytest.raises(CheckpointExistsError, match=r"(?s)Step 11 is below .* 20.*manager\.rewind"):
                manager.save(11, tree(11), overwrite=overwrite)
        manager.rewind(10)
        manager.save(11, tree(11))
        manager.save(30, tree(30))
        with pytest.raises(CheckpointExistsError, match="Step 20 is below"):
            manager.save(20, tree(21))
        manager.delete(30)
        manager.save(12, tree(12))
    assert manager.steps() == [10, 11, 12]


def test_a_step_that_cannot_be_gone_back_to_changes_nothing(tmp_path):
    manager = fill(tmp_path, [1, 2, 3, 4])
    next(tmp_path.glob("3/*/packs/*")).unlink()
    (tmp_path / "1" / layout.MANIFEST).unlink()
    (tmp_path / "2" / layout.MANIFEST).write_bytes(b"cut")
    before = snapshot(tmp_path)
    for step, error in [
        (1, CorruptCheckpointError),
        (2, CorruptCheckpointError),
        (3, CorruptCheckpointError),
        (7, CheckpointNotFoundError),
    ]:
        with pytest.raises(error):
            manager.rewind(step)
    manager.rewind(4)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("prefix", [None, "checkpoint"])
def test_orbaxs_steps_are_set_aside_too_and_are_never_replaced(tmp_path, prefix):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(step_prefix=prefix)) as theirs:
        for step in (1, 3):
            theirs.save(step, args=ocp.args.StandardSave(tree(step)))
    before = snapshot(tmp_path)
    with CheckpointManager(tmp_path) as manager:
        manager.rewind(1)
        assert manager.resume(tree(0))[1] == 1 and value(manager.load(3)) == 3
        manager.save(2, tree(2))
        with pytest.raises(CheckpointExistsError, match="orbax files"):
            manager.save(3, tree(30))
        manager.save(4, tree(4))
    assert manager.steps() == [1, 2, 4] and before.items() <= snapshot(tmp_path).items()


@pytest.mark.parametrize("text", ["{", "[]", '{"aside": [1]}', '{"from a later release": 1}'])
def test_a_damaged_record_is_never_taken_for_none(tmp_path, text):
    fill(tmp_path, [1, 2]).rewind(1)
    (tmp_path / "run.jaxckpt").write_text(text)
    with pytest.raises(CorruptCheckpointError, match=r"run\.jaxckpt is damaged"):
        CheckpointManager(tmp_path).resume(tree(0))


def test_a_copy_follows_the_run_when_it_goes_back(tmp_path, anywhere):
    manager, copy = fill(tmp_path / "source", LOSSES), CheckpointManager(anywhere)
    jaxckpt.copy(tmp_path / "source", anywhere)
    manager.delete(30)
    manager.rewind(20)
    jaxckpt.copy(tmp_path / "source", anywhere)
    assert copy.steps() == [10, 20] and [value(copy.load(step)) for step in (30, 40)] == [30, 40]
    with CheckpointManager(tmp_path / "source") as manager:
        for step in (30, 40):
            manager.save(step, tree(step + 1))
    for place in (anywhere, tmp_path / "fresh"):
        jaxckpt.copy(tmp_path / "source", place)
        copy = CheckpointManager(place)
        assert [value(copy.load(step)) for step in copy.steps()] == [10, 20, 31, 41] and value(
            copy.load(50)
        ) == 50
    copy.rewind(10)  # a fork, which copying again does not undo
    jaxckpt.copy(tmp_path / "source", tmp_path / "fresh")
    assert copy.steps() == [10]


def diverging(bad, mask=-np.inf):
    """A mask, and four arrays of which the first `bad` hold a NaN."""
    return {"mask": np.array([0, mask]), **{f"w{n}": np.full(2, np.nan if n < bad else 1) for n in range(4)}}


@pytest.mark.parametrize("mask", [0, -np.inf], ids=["all finite", "with a mask"])
def test_a_run_that_diverges_keeps_its_last_good_step_and_says_so(anywhere, mask, caplog):
    with CheckpointManager(anywhere, keep_last=2) as manager:
        for step in (1, 2, 3):
            manager.save(step, diverging(0, mask))
        assert manager.steps() == [2, 3] and manager.resume(None)[1] == 3 and not caplog.text
        for step, bad in ((4, 1), (5, 3)):
            manager.save(step, diverging(bad, mask))
    with CheckpointManager(anywhere, keep_last=2) as manager:
        for step in (6, 7):
            manager.save(step, diverging(4, mask))
        assert manager.steps() == [3, 6, 7] and manager.resume(None)[1] == 7
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert [message.split()[1] for message in warnings] == ["4", "5", "6", "7", "7"]
        assert (
            "infinity in w0, w1, w2. The last good step is 3." in warnings[1] and "rewind(3)" in warnings[-1]
        )
        manager.save(8, diverging(0, mask))
        assert manager.steps() == [7, 8]


def test_a_step_that_does_not_say_whether_it_is_finite_outlasts_those_that_are_not(tmp_path):
    from tests.manager.test_unusual_runs import TESTS

    shutil.copytree(TESTS / "frozen/release-1.1.0/packed", tmp_path / "1")
    with CheckpointManager(tmp_path, keep_last=1) as manager:
        for step in (2, 3):
            manager.save(step, diverging(1, 0))
        assert manager.steps() == [1, 3]
        manager.save(4, diverging(0, 0))
    assert entries(tmp_path) == ["4"]


def test_a_long_run_with_a_mask_resumes_without_reading_every_manifest(in_memory):
    jaxckpt.save(in_memory / "0", diverging(0))
    for step in range(1, 300):
        shutil.copytree(in_memory / "0", in_memory / str(step))
    read = []
    with intercepted("read", lambda store, key: read.append(key)):
        assert CheckpointManager(in_memory).resume(None)[1] == 299
    assert read.count(layout.MANIFEST) < 20


def test_a_step_that_is_deleted_while_it_is_checked_is_not_called_damaged(tmp_path):
    manager, deleted = fill(tmp_path, LOSSES), []

    def delete(store, key):
        if key.startswith("data-") and not deleted:
            deleted.append(shutil.rmtree(tmp_path / "30"))

    with intercepted("list", delete), pytest.raises(CheckpointNotFoundError, match="no step 30"):
        manager.rewind(30)
    assert manager.latest_step() == 50


def test_migrate_can_stay_in_the_script(tmp_path, caplog):
    params = {"w": jnp.ones(3)}

    def train(optimizer, **arguments):
        def init():
            return {"params": params, "opt": optimizer.init(params)}

        with CheckpointManager(tmp_path) as manager:
            state, last = manager.resume(jax.eval_shape(init), init=init, **arguments)
            updates, state["opt"] = optimizer.update(params, state["opt"])
            state["params"] = optax.apply_updates(state["params"], updates)
            manager.save((last or 0) + 1, state)
        return state

    train(optax.sgd(0.5, momentum=0.9))
    with pytest.raises(jaxckpt.MismatchError, match="migrate="):
        train(optax.adam(0.1))
    for count in (1, 2):
        state = train(optax.adam(0.1), migrate={"select": "params"})
        assert state["opt"][0].count == count
    [warning] = caplog.messages
    assert warning.startswith("Migrated with {'select': 'params'}") and "opt/0/mu/w" in warning
    np.testing.assert_allclose(state["params"]["w"], 0.3, rtol=1e-4)


def test_the_commands(tmp_path, capsys):
    def command(*words):
        code = main([*map(str, words)])
        return code, "".join(capsys.readouterr())

    with CheckpointManager(tmp_path, slim="w*") as manager:
        for step, bad in ((1, 0), (2, 0), (3, 1)):
            manager.save(step, diverging(bad, 0))
    assert command("rewind", tmp_path, 7)[0] == 3 and "is a slim step" in command("rewind", tmp_path, 1)[1]
    assert command("rewind", tmp_path, 2) == (
        0,
        f"Step 2 is the latest in {tmp_path}. Set aside, and not deleted: 3.\n",
    )
    heading, _, first, second, third = command("ls", tmp_path)[1].splitlines()
    assert first.endswith("slim") and second.endswith("B") and third.split()[-3:] == ["set", "aside", "w0"]
    listed = json.loads(command("ls", tmp_path, "--json")[1])
    sizes = [sum(f.stat().st_size for f in (tmp_path / step).rglob("*") if f.is_file()) for step in "123"]
    assert [step["stored_bytes"] for step in listed["steps"]] == sizes and listed["stored_bytes"] == sum(
        sizes
    )
    assert "3 steps" in heading and heading.endswith("KiB stored")
    assert [
        command("rm", path)[0] for path in (tmp_path, tmp_path / "7", tmp_path / "03", f"{tmp_path}/3/")
    ] == [2, 3, 3, 0]
    assert entries(tmp_path) == ["1", "2", "run.jaxckpt"]
