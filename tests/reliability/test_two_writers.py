"""One writer is frozen at each of its operations, while another runs from start to end."""

import argparse
import contextlib
import os
import tempfile
import threading
import uuid
from collections.abc import Callable
from typing import NamedTuple

import pytest

import jaxckpt
from jaxckpt.cli import clean
from jaxckpt.format import layout
from jaxckpt.format.layout import UNFINISHED
from jaxckpt.storage import commit
from jaxckpt.storage.locate import open_store
from tests.reliability import checker
from tests.reliability.checker import contents, counts, options, rebuild, some
from tests.reliability.victim import EVERY_OP, Action, Fault, Op
from tests.servers import Proxy, s3_environment

SHAPES = {"bias": (8,), "w": (32, 16)}  # one packed leaf, and one in a file of its own
# To be frozen before one of these is to be frozen before the operation that follows it.
SEEN_BY_OTHERS = EVERY_OP - {Op.CLOSE, Op.READ, Op.DIRECT, Op.LOCK}


class Save(NamedTuple):
    """A plain save, of the state `value`, to the folder of step `step`."""

    step: int
    value: int
    overwrite: bool = False

    def __call__(self, run, settings):
        tree = checker.state(self.value, SHAPES)
        jaxckpt.save(f"{run}/{self.step}", tree, overwrite=self.overwrite, options=settings)


class Train(NamedTuple):
    """A job that deletes the steps in `undo`, and then saves one step."""

    step: int
    value: int
    overwrite: bool = False
    undo: tuple = ()
    tier: bool = False

    def __call__(self, run, settings):
        with (
            tempfile.TemporaryDirectory() if self.tier else contextlib.nullcontext() as local,
            jaxckpt.CheckpointManager(run, keep_last=1, options=settings, local=local) as manager,
        ):
            for step in set(self.undo).intersection(manager.steps() if self.undo else ()):
                manager.delete(step)
            tree = checker.state(self.value, SHAPES)
            manager.save(self.step, tree, metrics={"value": self.value}, overwrite=self.overwrite)


class Slim(NamedTuple):
    """A job that saves one step, keeps all, and slims the others."""

    step: int
    value: int
    overwrite: bool = False

    def __call__(self, run, settings):
        with jaxckpt.CheckpointManager(run, slim=["step", "w"], options=settings) as manager:
            manager.save(self.step, checker.state(self.value, SHAPES), metrics={"value": self.value})


class Rewind(NamedTuple):
    target: int

    def __call__(self, run, settings):
        jaxckpt.CheckpointManager(run, options=settings).rewind(self.target)


class Score(NamedTuple):
    scored: int

    def __call__(self, run, settings):
        jaxckpt.CheckpointManager(run, options=settings).set_metrics(self.scored, {"score": 1})


class Copy(NamedTuple):
    """A copy of the checkpoint that `prepare` put beside the steps."""

    step: int
    job: int
    overwrite: bool = False
    value: int = 7

    def __call__(self, run, settings):
        jaxckpt.copy(f"{run}/source", f"{run}/{self.step}", options=settings)


class Delete(NamedTuple):
    deleted: int

    def __call__(self, run, settings):
        manager = jaxckpt.CheckpointManager(run, options=settings)
        if self.deleted in manager.steps():
            manager.delete(self.deleted)


def clean_all(run, settings):
    clean.run(argparse.Namespace(path=run, older_than=0, delete=True), settings)


class Race(NamedTuple):
    name: str
    steps: tuple  # that the run has at first, each with its number as its value
    one: Callable
    other: Callable


RACES = [
    Race("first save", (100,), Save(200, 1), Save(200, 2)),
    Race("overwrite", (100,), Save(100, 1, True), Save(100, 2, True)),
    Race("sweep", (100,), Train(200, 1), Train(110, 2)),
    Race("one step", (100,), Train(200, 1), Train(200, 2)),
    Race("retention", (90, 100), Train(100, 1, True), Train(90, 2, True)),
    Race("overwritten step", (100,), Train(100, 1, True), Train(100, 2, True)),
    Race("deletion of the new step", (100,), Train(200, 1), Delete(200)),
    Race("deletion of the overwritten step", (90, 100), Save(100, 1, True), Delete(100)),
    Race("deletion and retention", (90, 100), Delete(100), Train(100, 1, True)),
    Race("going back", (100,), Train(200, 1), Train(100, 2, True, undo=(200,))),
    Race("clean and a new step", (100,), Train(200, 1), clean_all),
    Race("clean and an overwrite", (100,), Save(100, 1, True), clean_all),
    Race("uploads", (100,), Train(200, 1, tier=True), Train(110, 2, tier=True)),
    Race("one copy twice", (100,), Copy(200, 1), Copy(200, 2)),
    Race("a copy and the sweep", (100,), Copy(200, 1), Train(110, 2)),
    Race("rewind and retention", (90, 100), Rewind(90), Train(200, 1)),
    Race("rewind and slimming", (90, 100), Rewind(90), Slim(200, 1)),
    Race("two rewinds", (80, 90, 100), Rewind(80), Rewind(90)),
    Race("slimming and an overwrite", (100,), Slim(200, 1), Save(100, 2, True)),
    Race("slimming and a deletion", (90, 100), Slim(200, 1), Delete(90)),
    Race("slimming and a score", (100,), Slim(200, 1), Score(100)),
]
ORDERS = [
    pytest.param(race, frozen, other, id=f"{race.name}, {which}")
    for race in RACES
    for which, frozen, other in [("one", race.one, race.other), ("other", race.other, race.one)]
    if which == "one" or type(frozen) is not type(other) or frozen[::2] != other[::2]  # or they are alike
]


def prepare(root, race):
    """The race's steps, and what a crash left of one more."""
    with jaxckpt.CheckpointManager(root, options=options("auto")) as manager:
        for step in race.steps:
            manager.save(step, checker.state(step, SHAPES), metrics={"value": step})
    if isinstance(race.one, Copy):
        jaxckpt.save(root / "source", checker.state(race.one.value, SHAPES), options=options("auto"))
    pack = root / "105" / layout.pack_key(layout.new_attempt(), "0-0")
    pack.parent.mkdir(parents=True)
    pack.write_bytes(b"half")
    (root / "105" / UNFINISHED).write_text("a mark")
    return contents(root)


def outcome(writer, run, settings, environment=None):
    """The writer's error, or None."""
    os.environ.update(environment or {})
    try:
        writer(run, settings)
    except jaxckpt.CheckpointError as error:
        return error
    return None


def values(run):
    """The value of each step that is visible. Each must be whole or slim, and have its own metrics."""
    manager, found = jaxckpt.CheckpointManager(run, options=checker.ONE_THREAD), {}
    for step in manager.steps():
        tree = manager.load(step, to="numpy")
        slim = commit.current(open_store(manager.path(step), checker.ONE_THREAD)).slim
        found[step] = checker.assert_state(tree, {"w": SHAPES["w"]} if slim else SHAPES)
        assert manager.metrics(step) in ({}, {"value": found[step]}, {"value": found[step], "score": 1})
    return found


def check(run, errors, first, during):
    """`errors` has each writer's outcome, and the others what the run held as the freeze began and ended."""
    found = values(run)
    assert jaxckpt.CheckpointManager(run).resume(None, to="numpy")[1] == max(found, default=None)
    deleted = {w.deleted for w in errors if isinstance(w, Delete)}.union(
        *(getattr(w, "undo", ()) for w in errors)
    )
    for earlier, later in [(first, during), (during, found)]:
        assert later or earlier.keys() <= deleted, (
            "nothing is left, and not because the last step was deleted"
        )
    assert not all(errors.values()), "both writers lost"
    for writer, error in errors.items():
        [rival] = errors.keys() - {writer}
        if isinstance(error, jaxckpt.CheckpointExistsError):
            below = "below the latest" in str(error)
            assert errors[rival] is None and (
                rival.step > writer.step if below else rival.step == writer.step
            )
        elif isinstance(error, jaxckpt.CheckpointNotFoundError):
            assert deleted or (isinstance(writer, Rewind) and isinstance(rival, Train))
        elif error:
            assert "Another writer" in str(error) or (isinstance(rival, Slim) and "slim" in str(error)), error
        elif isinstance(writer, Rewind):
            assert 100 not in found and max(found) in (writer.target, rival[0])
        elif isinstance(writer, Score):
            assert jaxckpt.CheckpointManager(run).metrics(writer.scored)["score"] == 1, "a metric was lost"
        elif isinstance(writer, Delete):
            assert writer.deleted not in found or not isinstance(rival, Slim), "a deleted step came back"
        elif isinstance(rival, Rewind):
            assert checker.visible(f"{run}/{writer.step}", SHAPES) == writer.value, f"{writer} was lost"
        elif isinstance(writer, Save | Train | Slim | Copy) and found.get(writer.step) != writer.value:
            replaced = writer.step in found and found[writer.step] == getattr(rival, "value", None)
            passed = isinstance(rival, Train) and not errors[rival] and max(found) > writer.step
            assert (replaced and rival.overwrite) or passed or writer.step in deleted, f"{writer} was lost"


def race_once(victim, run, frozen, other, settings, *, stopped, thaw=None, environment=None, **fault):
    errors, first, during, begun = {}, {}, {}, []

    def meanwhile():
        try:
            if victim.reaches(stopped):
                first.update(values(run))
                if isinstance(frozen, Delete):
                    begun.append(open_store(run, settings).exists(f"{frozen.deleted}/{UNFINISHED}"))
                errors[other] = outcome(other, run, settings)
                during.update(values(run))
        finally:
            if thaw:
                thaw()

    result = victim.run(outcome, frozen, run, settings, environment, meanwhile=meanwhile, **fault)
    if not errors:
        return False
    errors[frozen] = result.returned()
    try:
        check(run, errors, first, during)
        assert not any(begun) or values(run), "retention counted on a step that was being deleted"
    except BaseException as error:
        error.add_note(
            f"Frozen at {[event[:5] for event in result.fired]}. Errors: {errors}. Meanwhile: {during}."
        )
        raise
    return True


@pytest.mark.parametrize(("race", "frozen", "other"), ORDERS)
def test_a_writer_frozen_at_any_file_operation_harms_nothing(victim, root, engine, race, frozen, other):
    settings, before = options(engine, threads=1), prepare(root, race)
    alone = victim.run(frozen, str(root), settings, watch=root)
    alone.returned()
    for at in some(range(1, alone.count(SEEN_BY_OTHERS) + 1), 4):
        rebuild(root, before)
        fault = Fault(Action.FREEZE, SEEN_BY_OTHERS, at=at)
        assert race_once(
            victim, str(root), frozen, other, settings, stopped=victim.frozen, watch=root, fault=fault
        )
        counts["writers frozen on a disk"] += 1


class Freezer(Proxy):
    """Holds every request from the `at`th on. Each has left its writer, who can no longer take it back."""

    def arm(self, at):
        self.requests, self.at, self.released = [], at, threading.Event()

    def admit(self, request):
        super().admit(request)
        return "hold" if self.frozen() else None

    def frozen(self):
        return len(self.requests) >= self.at


@pytest.mark.parametrize(("race", "frozen", "other"), ORDERS)
def test_a_writer_frozen_at_any_request_harms_nothing(victim, root, minio, s3, race, frozen, other):
    settings, before = options("auto", threads=2), prepare(root, race)

    def new_run():
        store = open_store(f"{s3.url}/{uuid.uuid4().hex}", settings)
        for name, data in before.items():
            if data is not None:
                store.put(name, data)
        return store.url

    with Freezer(minio) as freezer:
        environment = s3_environment(freezer.url)
        freezer.arm(float("inf"))
        assert victim.call(outcome, frozen, new_run(), settings, environment) is None
        for at in some(range(1, len(freezer.requests) + 1), 1):
            run = new_run()
            freezer.arm(at)
            counts["writers frozen on a bucket"] += race_once(
                victim, run, frozen, other, settings,
                stopped=freezer.frozen, thaw=freezer.release, environment=environment,
            )  # fmt: skip
