"""A crash, and an error, at every file operation of a save, retention, the sweep, a rewind and slimming."""

import contextlib
import errno

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from tests.reliability import checker
from tests.reliability.checker import contents, counts, options, rebuild, some, state
from tests.reliability.disk import replay
from tests.reliability.scenarios import FIRST, OVERWRITE, PLACE, SAVED
from tests.reliability.victim import CHANGES, EVERY_OP, Action, Fault, Op, note

NEED_SPACE = frozenset({Op.CREATE, Op.WRITE, Op.MKDIR, Op.LINK, Op.RENAME, Op.SYNC})
MAY_BLOCK = frozenset({Op.CREATE, Op.WRITE, Op.SYNC, Op.OPEN, Op.READ})
TRANSFERS = frozenset({Op.WRITE, Op.READ})
ERRORS = {
    "EIO": Fault(Action.FAIL, EVERY_OP, errno.EIO),
    "ENOSPC": Fault(Action.FAIL, NEED_SPACE, errno.ENOSPC),
    "EINTR": Fault(Action.FAIL, MAY_BLOCK, errno.EINTR),
    "short transfer": Fault(Action.SHORT, TRANSFERS),
    # A network filesystem can lose the reply to a request that it carried out.
    "EIO after taking effect": Fault(Action.FAIL_LATE, CHANGES - {Op.CREATE}, errno.EIO),
}


@contextlib.contextmanager
def blamed_on(run):
    try:
        yield
    except BaseException as error:
        error.add_note(f"The fault was {run.fired[0][:5]}, and the victim raised {run.error!r}.")
        raise


def each_point(victim, root, before, act, settings, fault, quick):
    """Run `act` on the contents `before`, once for each operation that `fault` can strike."""
    rebuild(root, before)
    clean = victim.run(act, root, settings, watch=root)
    clean.returned()
    assert replay(before, clean.events).intact() == contents(root), "some operation was not seen"
    for at in some(range(1, clean.count(fault.ops) + 1), quick):
        rebuild(root, before)
        run = victim.run(act, root, settings, watch=root, fault=fault._replace(at=at))
        assert run.fired, f"operation {at} never came"
        yield run


def test_a_crash_at_any_operation_leaves_whole_checkpoints(victim, root, engine, scenario):
    # One thread makes the count the same each time. A crash before a read is like one before the next change.
    settings = options(engine, threads=1)
    before = scenario.start(root, settings)
    for run in each_point(victim, root, before, scenario.act, settings, Fault(Action.KILL, CHANGES), 14):
        with blamed_on(run):
            assert run.killed
            scenario.check(root, run.notes)
        counts["crashes"] += 1


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_at_any_operation_is_loud_and_harmless(victim, root, engine, scenario, name):
    settings = options(engine, threads=1)
    before = scenario.start(root, settings)
    for lasting in (False, True):
        fault = ERRORS[name]._replace(lasting=lasting)
        for run in each_point(victim, root, before, scenario.act, settings, fault, 3):
            with blamed_on(run):
                check_error(root, before, scenario, fault, run)
            counts[f"errors: {name}"] += 1


def check_error(root, before, scenario, fault, run):
    if run.error is not None:
        assert isinstance(run.error, jaxckpt.StorageError)
        assert str(root) in str(run.error)
        assert fault.action != Action.SHORT
    files = {name for name, data in contents(root).items() if data is not None}
    step = scenario.check(root, run.notes)
    can_delete = not (fault.lasting and Op.UNLINK in fault.ops)
    if step != scenario.new and can_delete:
        assert not {name for name in files - set(before) if "data-" in name}, "a failed save kept its space"
    if SAVED in run.notes and run.fired[0].op in (Op.SYNC, Op.OPEN, Op.LINK, Op.RENAME):
        rebuild(root, replay(before, run.events).synced())
        scenario.check(root, run.notes)


@pytest.mark.parametrize("scenario", [FIRST, OVERWRITE], ids=lambda scenario: scenario.name)
def test_every_failed_sync_fails_the_save(victim, root, engine, scenario):
    settings = options(engine, threads=1)
    before = scenario.start(root, settings)
    fault = Fault(Action.FAIL, frozenset({Op.SYNC}), errno.EIO)
    for run in each_point(victim, root, before, scenario.act, settings, fault, 100):
        with blamed_on(run):
            assert isinstance(run.error, jaxckpt.StorageError)
        counts["errors: failed syncs"] += 1


def load_or_verify(root, settings):
    jaxckpt.verify(root / PLACE, options=settings)
    return checker.assert_state(jaxckpt.load(root / PLACE, options=settings))


@pytest.mark.parametrize("name", ["EIO", "EINTR", "short transfer"])
def test_an_error_while_reading_is_never_taken_for_damage_or_absence(victim, root, engine, name):
    settings = options(engine, threads=1)
    before = OVERWRITE.start(root, settings)
    for lasting in (False, True):
        fault = ERRORS[name]._replace(lasting=lasting)
        for run in each_point(victim, root, before, load_or_verify, settings, fault, 12):
            with blamed_on(run):
                assert run.result == 0 or (
                    isinstance(run.error, jaxckpt.StorageError) and name != "short transfer"
                )
                assert not run.count(CHANGES), "reading wrote something"
            counts["errors: while reading"] += 1


SHARDED = {"bias": (8,), "w": (8, 2**16)}  # each shard of `w` is large enough for direct I/O


def overwrite_sharded(root, settings):
    sharding = NamedSharding(jax.make_mesh((4, 2), ("data", "model")), PartitionSpec("data"))
    tree = state(1, SHARDED)
    tree |= {path: jax.device_put(tree[path], sharding) for path in SHARDED}
    handle = jaxckpt.save_async(root / PLACE, tree, overwrite=True, options=settings)
    tree["w"].delete()
    handle.wait()
    note(SAVED)


@pytest.mark.parametrize("action", [Action.KILL, Action.FAIL], ids=["crash", "full disk"])
def test_a_sharded_background_save_on_a_real_disk_is_harmless(own_victim, tmp_path, engine, action):
    settings = jaxckpt.Options(engine=engine, pack_below=1024)
    jaxckpt.save(tmp_path / PLACE, state(0, SHARDED), options=settings)
    # With many threads, only these come in the same number each time.
    fault = Fault(action, frozenset({Op.WRITE, Op.RENAME, Op.UNLINK}), errno.ENOSPC)
    for run in each_point(own_victim, tmp_path, contents(tmp_path), overwrite_sharded, settings, fault, 3):
        with blamed_on(run):
            assert run.killed or SAVED in run.notes or "disk is full" in str(run.error)
            checker.check(tmp_path / PLACE, {1} if SAVED in run.notes else {0, 1}, SHARDED)
        counts["crashes and errors in sharded background saves"] += 1
