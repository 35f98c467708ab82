"""The work that faults interrupt. The test prepares and checks a folder, and the victim acts on it."""

from collections.abc import Callable
from typing import NamedTuple

import jaxckpt
from jaxckpt.format import layout
from jaxckpt.format.layout import UNFINISHED
from tests.reliability import checker
from tests.reliability.checker import state
from tests.reliability.victim import note

SAVED = "saved"  # the victim's note that a save has reported success
PLACE = "runs/gpt/ckpt"


class Scenario(NamedTuple):
    name: str
    prepare: Callable  # (root, options)
    act: Callable  # (root, options)
    check: Callable  # (root, notes), giving the newest step that is visible
    new: int  # the step that `act` saves

    def start(self, root, options):
        """Prepare `root`, and return its contents."""
        self.prepare(root, options)
        return checker.contents(root)


def _save(root, options, overwrite=False):
    jaxckpt.save(root / PLACE, state(1), overwrite=overwrite, options=options)
    note(SAVED)


def _check_first(root, notes):
    return checker.check(root / PLACE, {1} if SAVED in notes else {None, 1})


def _prepare_overwrite(root, options):
    jaxckpt.save(root / PLACE, state(0), options=options)
    (root / PLACE / "notes.txt").write_text("mine")


def _overwrite(root, options):
    _save(root, options, overwrite=True)


def _check_overwrite(root, notes):
    step = checker.check(root / PLACE, {1} if SAVED in notes else {0, 1})
    assert (root / PLACE / "notes.txt").read_text() == "mine"
    return step


def _prepare_run(root, options):
    with jaxckpt.CheckpointManager(root / "run", options=options) as manager:
        for step in (1, 2):
            manager.save(step, state(step), metrics={"loss": step})
    (root / "run/1/notes.txt").write_text("mine")


def _prepare_dead_attempts(root, options):
    """A run with what crashes leave: half of an overwrite of step 2, and half of a new step."""
    _prepare_run(root, options)
    for step in (2, 3):
        pack = root / f"run/{step}" / layout.pack_key(layout.new_attempt(), layout.pack_name(0, 0))
        pack.parent.mkdir(parents=True)
        pack.write_bytes(b"half")
    (root / "run/3" / UNFINISHED).touch()


def _save_step(root, options, keep_last):
    with jaxckpt.CheckpointManager(root / "run", keep_last=keep_last, options=options) as manager:
        manager.save(4, state(4), metrics={"loss": 4})
        manager.wait()
        note(SAVED)


def _retain(root, options):
    _save_step(root, options, keep_last=2)


def _sweep(root, options):
    _save_step(root, options, keep_last=None)


def _check_run(root, notes, may_lose):
    with jaxckpt.CheckpointManager(root / "run", options=checker.ONE_THREAD) as manager:
        steps = manager.steps()
        allowed = [[1, 2, 4], *[[2, 4]] * may_lose, *[[1, 2]] * (SAVED not in notes)]
        assert steps in allowed, f"the run holds steps {steps}, and should hold one of {allowed}"
        for step in steps:
            assert checker.visible(manager.path(step)) == step
            assert manager.metrics(step) == {"loss": step}
        tree, step = manager.resume(None)
        assert checker.assert_state(tree) == step == steps[-1]
        manager.save(5, {"step": 5})
    assert jaxckpt.load(root / "run/5", options=checker.ONE_THREAD) == {"step": 5}
    assert (root / "run/1/notes.txt").read_text() == "mine"
    # That save has swept up whatever the fault left.
    left = sorted(int(folder.parent.name) for folder in root.glob("run/*/data-*"))
    assert left == [*steps, 5], f"data is left in steps {left}"
    return step


def _prepare_three(root, options):
    with jaxckpt.CheckpointManager(root / "run", options=options) as manager:
        for step in (1, 2, 3):
            manager.save(step, state(step), metrics={"loss": step}, files={"note": str(step)})


def _rewind(root, options):
    jaxckpt.CheckpointManager(root / "run", options=options).rewind(1)
    note(SAVED)


def _check_rewind(root, notes):
    with jaxckpt.CheckpointManager(root / "run", options=checker.ONE_THREAD) as manager:
        assert [checker.visible(manager.path(step)) for step in (1, 2, 3)] == [1, 2, 3]
        tree, step = manager.resume(None)
        assert checker.assert_state(tree) == step and step in ({1} if SAVED in notes else {1, 3})
        assert manager.steps() == [1, 2, 3][:step]
        manager.rewind(2)
        assert manager.steps() == [1, 2]
    return step


SLIM = {"scale": checker.SHAPES["scale"], "w": checker.SHAPES["w"]}  # half of a pack, and two files


def _slim(root, options):
    with jaxckpt.CheckpointManager(
        root / "run", slim=["step", *SLIM], keep_every=2, options=options
    ) as manager:
        manager.save(4, state(4), metrics={"loss": 4}, files={"note": "4"})
        manager.wait()
        note(SAVED)


def _prepare_one(root, options):
    with jaxckpt.CheckpointManager(root / "run", options=options) as manager:
        manager.save(2, state(2), metrics={"loss": 2}, files={"note": "2"})


def _check_slim(root, notes):
    with jaxckpt.CheckpointManager(root / "run", slim=["step", *SLIM], options=checker.ONE_THREAD) as manager:
        steps = manager.steps()
        assert steps == [2, 4] or (steps == [2] and SAVED not in notes)
        for step in steps:
            listed = jaxckpt.inspect(manager.path(step))
            assert (
                checker.visible(manager.path(step), checker.SHAPES if "bias" in listed.leaves else SLIM)
                == step
            )
            assert manager.metrics(step) == {"loss": step} and list(listed.files) == ["note"]
        tree, step = manager.resume(None)
        assert checker.assert_state(tree) == step == steps[-1]
        manager.save(5, state(5))
    assert checker.visible(root / "run/2", SLIM) == 2
    assert sorted(int(folder.parent.name) for folder in root.glob("run/*/data-*")) == [*steps, 5]
    return step


FIRST = Scenario("first", lambda root, options: None, _save, _check_first, 1)
OVERWRITE = Scenario("overwrite", _prepare_overwrite, _overwrite, _check_overwrite, 1)
RETENTION = Scenario("retention", _prepare_run, _retain, lambda *args: _check_run(*args, may_lose=True), 4)
SWEEP = Scenario("sweep", _prepare_dead_attempts, _sweep, lambda *args: _check_run(*args, may_lose=False), 4)
REWIND = Scenario("rewind", _prepare_three, _rewind, _check_rewind, 1)
SLIMMING = Scenario("slimming", _prepare_one, _slim, _check_slim, 4)
SCENARIOS = (FIRST, OVERWRITE, RETENTION, SWEEP, REWIND, SLIMMING)
