"""Crashes, errors and losses of power in a local write, an upload, their clean-ups, and `copy`."""

import dataclasses
import os
import shutil

import pytest

import jaxckpt
from jaxckpt import CheckpointManager
from jaxckpt.reporting import events
from tests.manager.runs import failing_commits
from tests.reliability import checker
from tests.reliability.checker import ONE_THREAD, SOAK, contents, counts, options, rebuild, some, state
from tests.reliability.disk import replay
from tests.reliability.scenarios import SAVED, Scenario
from tests.reliability.test_faults import ERRORS, blamed_on
from tests.reliability.test_power_loss import assert_missed, check_all, outcomes, record, syncs, telling
from tests.reliability.victim import CHANGES, Action, Fault, Op, note

WRITTEN = "written"  # the victim's note that the save has ended as far as training is concerned
OTHER_RUN = "local/run-other/7-000000000000000000000000-0/portion.msgpack"


def manager_of(root, settings, **more):
    # A short timeout ends the retries of an upload that keeps failing.
    settings = dataclasses.replace(settings, timeout=0.01)
    return CheckpointManager(root / "run", local=root / "local", keep_last=2, options=settings, **more)


def save(manager, step):
    manager.save(step, state(step), metrics={"loss": step}, files={"note": str(step)})


def prepare(root, settings):
    """Two steps, half of a local one, and another run's files."""
    with manager_of(root, settings) as manager:
        for step in (1, 2):
            save(manager, step)
            manager.wait()
    [folder] = root.glob("local/*/2-*")
    shutil.copytree(folder, half := folder.with_name(f"3{folder.name[1:]}"))
    (half / "portion.msgpack").unlink()
    (root / OTHER_RUN).parent.mkdir(parents=True)
    (root / OTHER_RUN).write_text("theirs")


def save_step(root, settings):
    def follow(event):
        if event.operation.kind == "save" and event.name == "ended" and event.detail is None:
            note(WRITTEN)

    with events.listening(follow), manager_of(root, settings) as manager:
        manager.resume(None, to="numpy")
        save(manager, 4)
        manager.wait()
        note(SAVED)


def prepare_cut_short(root, settings):
    """Step 4 is whole in the local folder, and half uploaded."""
    prepare(root, settings)
    with failing_commits(), pytest.raises(jaxckpt.StorageError), manager_of(root, settings) as manager:
        save(manager, 4)
    [data] = root.glob("local/*/4-*/data-*")
    shutil.copytree(
        data / "packs", root / "run/4" / f"{data.name[:-1]}{'01'[data.name[-1] == '0']}" / "packs"
    )
    (root / "run/4/unfinished.jaxckpt").touch()


def restart(root, settings):
    with manager_of(root, settings) as manager:
        if manager.resume(None, to="numpy")[1] == 4:
            manager.wait()
            if 4 in manager.steps():
                note(SAVED)


def assert_steps(manager, allowed):
    steps = manager.steps()
    assert steps in allowed, f"the run holds steps {steps}, and should hold one of {allowed}"
    for step in steps:
        assert checker.visible(manager.path(step)) == step and manager.metrics(step) == {"loss": step}
        assert list(jaxckpt.inspect(manager.path(step)).files) == ["note"]
    return steps


def check(root, notes):
    assert_steps(CheckpointManager(root / "run"), [[1, 2, 4], [2, 4], *[[1, 2]] * (SAVED not in notes)])
    with manager_of(root, ONE_THREAD) as manager:
        tree, step = manager.resume(None, to="numpy")
        assert checker.assert_state(tree) == step and step in ({4} if WRITTEN in notes else {2, 4})
        manager.wait()
        assert checker.visible(manager.path(step)) == step
        save(manager, 5)
    assert_steps(manager, [[step, 5]])
    # That job has swept up whatever the fault left, in both places.
    assert sorted(int(folder.parent.name) for folder in root.glob("run/*/data-*")) == [step, 5]
    files = {str(path.relative_to(root)) for path in root.glob("local/**/*") if path.is_file()}
    assert {name.split("/")[2][0] for name in files - {OTHER_RUN}} == {"5"} and OTHER_RUN in files
    return step


def prepare_source(root, settings):
    with CheckpointManager(root / "source", options=settings) as manager:
        for step in (2, 4):
            save(manager, step)


def copy_run(root, settings):
    jaxckpt.copy(root / "source", root / "run", options=settings)
    note(SAVED)


def check_copy(root, notes):
    manager = CheckpointManager(root / "run", options=ONE_THREAD)
    assert_steps(manager, [[2, 4], *[[4], []] * (SAVED not in notes)])
    jaxckpt.copy(root / "source", root / "run", options=ONE_THREAD)
    assert_steps(manager, [[2, 4]])
    assert [len(os.listdir(root / f"run/{step}")) for step in (2, 4)] == [3, 3]


def prepare_half_copied(root, settings):
    def interrupt(event):
        if event.name == "sync":
            raise KeyboardInterrupt

    prepare_source(root, settings)
    with events.listening(interrupt), pytest.raises(KeyboardInterrupt):
        jaxckpt.copy(root / "source", root / "run", options=settings)


SAVE = Scenario("save", prepare, save_step, check, 4)
RESTART = Scenario(
    "restart", prepare_cut_short, restart, lambda root, notes: check(root, {*notes, WRITTEN}), 4
)
COPY = Scenario("copy", prepare_half_copied, copy_run, check_copy, 4)


@pytest.fixture(params=[SAVE, RESTART, COPY], ids=lambda scenario: scenario.name)
def scenario(request):
    return request.param


@pytest.fixture(params=["native", "tensorstore"] if SOAK else ["auto"])
def engine(request):
    return request.param


def struck(victim, root, scenario, settings, faults, quick):
    """A run for each point at which each fault can strike. Uploads have threads, so the last may not come."""
    before = scenario.start(root, settings)
    clean = victim.run(scenario.act, root, settings, watch=root)
    clean.returned()
    assert replay(before, clean.events).intact() == contents(root), "some operation was not seen"
    fired = 0
    for fault in faults:
        for at in some(range(1, clean.count(fault.ops) + 1), quick):
            rebuild(root, before)
            run = victim.run(scenario.act, root, settings, watch=root, fault=fault._replace(at=at))
            if run.fired:
                fired += 1
                yield run
    assert fired >= quick // 2


def test_a_crash_at_any_operation_loses_no_step(victim, root, engine, scenario):
    for run in struck(victim, root, scenario, options(engine, threads=1), [Fault(Action.KILL, CHANGES)], 14):
        with blamed_on(run):
            scenario.check(root, run.notes)
        counts["crashes with a local tier or a copy"] += 1


def test_an_error_at_any_operation_is_reported_or_overcome(victim, root, engine, scenario):
    faults = [fault._replace(lasting=lasting) for fault in ERRORS.values() for lasting in (False, True)]
    for run in struck(victim, root, scenario, options(engine, threads=1), faults, 2):
        with blamed_on(run):
            assert run.error is None or isinstance(run.error, jaxckpt.StorageError)
            scenario.check(root, run.notes)
        counts["errors with a local tier or a copy"] += 1


def test_one_error_in_the_local_write_never_fails_the_save(victim, root, engine):
    faults = [ERRORS["ENOSPC"]._replace(ops=frozenset({Op.CREATE, Op.WRITE, Op.SYNC}))]
    local = 0
    for run in struck(victim, root, SAVE, options(engine, threads=1), faults, 20):
        if run.fired[0].path.startswith("local/"):
            with blamed_on(run):
                assert run.error is None and SAVED in run.notes
                SAVE.check(root, run.notes)
            local += 1
    assert local


def test_a_loss_of_power_at_any_point_loses_no_step(victim, root, engine, scenario):
    possible = outcomes(*record(victim, root, scenario, engine), tries=1)
    acknowledged = [outcome for outcome in possible if outcome[2].op == Op.NOTE]
    chosen = possible if SOAK else some(acknowledged, 8) + some(telling(possible), 16) + some(possible, 8)
    check_all(root, scenario, chosen)
    counts["losses of power with a local tier or a copy"] += len(chosen)


def test_leaving_out_the_syncs_of_the_local_write_is_caught(victim, root):
    before, log = record(victim, root, SAVE, "auto")
    written = next(n for n, event in enumerate(log) if event.op == Op.NOTE)
    [pack] = {
        event.path
        for event in log
        if event.path.startswith("local/") and "/4-" in event.path and "packs/" in event.path
    }
    assert_missed(root, SAVE, before, log[: written + 1], syncs(log, pack))
