"""Ctrl-C at any point of a save, load or wait leaves nothing half visible, and nothing held."""

import gc
import os
import signal
import sys
import threading
import time

import pytest

import jaxckpt
from jaxckpt.saving import pending
from tests.reliability import checker
from tests.reliability.checker import counts, options, rebuild, some, state
from tests.reliability.scenarios import OVERWRITE, PLACE, RETENTION
from tests.reliability.victim import Action, Fault, Op, release, wait_for_stall

PACKAGE = os.path.dirname(jaxckpt.__file__)
HOLD_THINGS = ("api.py", "save.py", "background.py", "pending.py", "staging.py", "streaming.py")


def save(path, settings):
    jaxckpt.save(path, state(1), overwrite=True, options=settings)


def save_and_wait(path, settings):
    jaxckpt.save_async(path, state(1), overwrite=True, options=settings).wait()


def save_blocked(path, settings):
    """`w` does not fit the limit, so `save_async` blocks while it is written."""
    save_and_wait(path, options(settings.engine, threads=1, memory_limit=2**17))


def load(path, settings):
    jaxckpt.load(path, options=settings)


@pytest.fixture(params=[save, save_and_wait, save_blocked, load], ids=lambda work: work.__name__)
def work(request):
    return request.param


def assert_nothing_is_held():
    """In the process that was interrupted, and while the exception is still alive, as in a notebook."""
    for thread in threading.enumerate():
        if thread.name == "jaxckpt save" and thread.is_alive():
            thread.join()
    assert not any(serial.pending for serial in pending.shared.serials), (
        "later saves to this path would wait for ever"
    )
    assert (pending.shared.snapshots.used, pending.shared.windows.used) == (0, 0)
    assert gc.isenabled()


def interrupt_at(place, work, path, settings):
    """Raise KeyboardInterrupt on first coming to `place`. Returns the places that were met, and any problem.

    Python runs signal handlers on entering a function and after a call into C.
    """
    met = {}

    def profile(frame, event, arg):
        code = frame.f_code
        if event in ("call", "c_return") and code.co_filename.startswith(PACKAGE):
            here = code.co_filename.removeprefix(PACKAGE), frame.f_lineno, frame.f_lasti, event
            met[here] = None
            if here == place:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work(path, settings)
    except KeyboardInterrupt:
        try:
            assert_nothing_is_held()
        except AssertionError as error:
            return list(met), f"{place}: {error}"
    finally:
        sys.setprofile(None)
    return list(met), None


def test_ctrl_c_at_any_point_of_the_code(victim, root, engine, work):
    settings = options(engine, threads=1)
    before = OVERWRITE.start(root, settings)
    victim.call(work, root / PLACE, settings)  # so that imports and caches are done with
    places, _ = victim.call(interrupt_at, None, work, root / PLACE, settings)
    holding = [place for place in places if place[0].endswith(HOLD_THINGS)]
    problems = []
    for place in dict.fromkeys(some(holding, 20) + some(places, 5)):
        rebuild(root, before)
        met, problem = victim.call(interrupt_at, place, work, root / PLACE, settings)
        if problem:
            problems.append(problem)
            victim.renew()
            victim.call(work, root / PLACE, settings)
        assert checker.visible(root / PLACE) in (0, 1)
        counts["interruptions"] += place in met
    assert not problems, "\n".join(problems)
    victim.call(save, root / PLACE, settings)
    checker.check(root / PLACE, {1})


def test_ctrl_c_at_any_point_of_a_manager(victim, root):
    settings = options("auto", threads=1)
    before = RETENTION.start(root, settings)
    places, _ = victim.call(interrupt_at, None, RETENTION.act, root, settings)
    for place in some([place for place in places if "manager" in place[0] or "api.py" in place[0]], 12):
        rebuild(root, before)
        met, problem = victim.call(interrupt_at, place, RETENTION.act, root, settings)
        assert not problem
        RETENTION.check(root, ())
        counts["interruptions"] += place in met


def interrupted(work, path, settings):
    dropped = []  # Python drops an exception that comes while a finalizer runs
    sys.unraisablehook = lambda unraisable: dropped.append(unraisable.exc_type)
    try:
        work(path, settings)
        time.sleep(0 if dropped else 10)  # the signal was sent, but not yet handled
    except KeyboardInterrupt:
        assert_nothing_is_held()
        return True
    finally:
        sys.unraisablehook = sys.__unraisablehook__
    return dropped == [KeyboardInterrupt]


def test_a_real_sigint_at_any_file_operation(victim, root, engine, work):
    settings = options(engine, threads=1)
    before = OVERWRITE.start(root, settings)
    clean = victim.run(work, root / PLACE, settings, watch=root)
    for at in some(range(1, len(clean.events) + 1), 5):
        rebuild(root, before)
        run = victim.run(
            interrupted, work, root / PLACE, settings, watch=root, fault=Fault(Action.INTERRUPT, at=at)
        )
        assert run.fired and run.returned()
        checker.check(root / PLACE, {0, 1})
        counts["interruptions"] += 1


MANY = {f"w{n}": (16, 1024) for n in range(200)}


def interrupt_a_stalled(name, path, settings):
    """Press Ctrl-C while the storage hangs, and let the storage go on only once Python has noticed."""

    noticed = threading.Event()

    def press():
        wait_for_stall()
        while not noticed.wait(0.02):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.5)  # for the work to be dropped
        release()

    def notice(_, frame):
        # Only a press that finds the caller waiting counts.
        if frame.f_code.co_name in ("result", "wait") and not seen:
            seen.append(True)
            noticed.set()
            raise KeyboardInterrupt

    tree, handle, seen = state(1, MANY), None, []
    presser = threading.Thread(target=press)
    before = signal.signal(signal.SIGINT, notice)
    try:
        with pytest.raises(KeyboardInterrupt):
            if name == "wait":
                handle = jaxckpt.save_async(path, tree, overwrite=True, options=settings)
            presser.start()
            if name == "load":
                jaxckpt.load(path, options=settings)
            elif name == "wait":
                handle.wait()
            else:
                getattr(jaxckpt, name)(path, tree, overwrite=True, options=settings)
        presser.join()
        if handle:
            handle.wait()
        assert_nothing_is_held()
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", ["save", "save_async", "wait", "load"])
def test_ctrl_c_is_noticed_while_storage_hangs_and_drops_the_rest_of_the_work(victim, root, engine, name):
    jaxckpt.save(root, state(0, MANY), options=options(engine))
    before = checker.contents(root)
    settings = options(engine, threads=1, memory_limit=2**30 if name == "wait" else 2**20)
    transfers = frozenset({Op.READ if name == "load" else Op.WRITE})
    run = victim.run(
        interrupt_a_stalled, name, root, settings, watch=root, fault=Fault(Action.STALL, transfers, at=5)
    )
    run.returned()
    if name == "wait":  # only the wait was interrupted, and the save went on
        checker.check(root, {1}, MANY)
    else:
        assert run.count(transfers) < len(MANY) / 2
        assert checker.contents(root) == before
    counts["interruptions"] += 1
