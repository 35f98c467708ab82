"""Forks, threads, readers beside writers, tight limits, and filesystems that lack things."""

import errno
import os
import stat
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from jaxckpt.format import layout
from tests.reliability import checker
from tests.reliability.checker import SOAK, assert_state, counts, options, state
from tests.reliability.victim import Action, Fault, Op, release, wait_for_stall

NOBODY = 65534


def round_trip(path, settings, step=1, shapes=checker.SHAPES):
    jaxckpt.save(path, state(step, shapes), overwrite=True, options=settings)
    jaxckpt.verify(path, options=settings)
    assert assert_state(jaxckpt.load(path, options=settings), shapes) == step


def in_fork(function):
    """Run `function` in a forked child, and return its exit code."""
    with warnings.catch_warnings(action="ignore"):  # Python warns of a fork beside threads
        pid = os.fork()
    if not pid:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_after_a_save(root, settings):
    round_trip(root / "parent", settings)
    assert subprocess.run([sys.executable, "-S", "-c", ""], check=False).returncode == 0
    assert in_fork(lambda: None) == 0

    def child():
        if settings.engine == "native":
            round_trip(root / "child", settings)
        else:  # it would abort the process
            with pytest.raises(jaxckpt.StorageError, match="after a fork"):
                round_trip(root / "child", settings)

    assert in_fork(child) == 0
    round_trip(root / "parent", settings, 2)


def test_fork_and_subprocesses_work_after_a_save(own_victim, root, engine):
    own_victim.call(fork_after_a_save, root, options(engine))
    checker.check(root / "child", {1} if engine == "native" else {None})
    checker.check(root / "parent", {2})


def fork_during_a_save(root, settings):
    handle = jaxckpt.save_async(root / "parent", state(1), options=settings)
    wait_for_stall()

    def child():
        with pytest.raises(jaxckpt.CheckpointError, match="fork"):
            handle.wait(10)
        if settings.engine == "native":
            round_trip(root / "child", settings)

    assert in_fork(child) == 0
    assert subprocess.run([sys.executable, "-S", "-c", ""], check=False).returncode == 0
    assert not handle.done()
    release()
    handle.wait()


def test_a_fork_leaves_a_pending_save_to_the_parent(own_victim, root, engine):
    fault = Fault(Action.STALL, frozenset({Op.WRITE}), at=3)
    own_victim.run(fork_during_a_save, root, options(engine), watch=root, fault=fault).returned()
    checker.check(root / "parent", {1})


def test_many_threads_save_and_load_at_once(root, engine):
    settings, rounds = options(engine, threads=2), 25 if SOAK else 2
    jaxckpt.save(root / "shared", state(0), options=settings)
    together = threading.Barrier(8)

    def work(thread):
        together.wait()
        won = 0
        for number in range(rounds):
            step = 1000 * thread + number
            round_trip(root / f"own/{thread}", settings, step)
            jaxckpt.save_async(root / "shared", state(step), overwrite=True, options=settings).wait()
            try:
                jaxckpt.save(root / f"raced/{number}", state(step), options=settings)
                won += 1
            except jaxckpt.CheckpointExistsError:
                assert_state(jaxckpt.load(root / f"raced/{number}", options=settings))
        return won

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(work, range(8))) == rounds
    assert len(list(root.glob("shared/data-*"))) == 1
    checker.check(root / "shared", {1000 * thread + rounds - 1 for thread in range(8)})


def read_while_overwritten(path, settings):
    """Stop a reader at one of its operations, overwrite the checkpoint, and let it go on."""
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(verify_and_load, path, settings)
        wait_for_stall()
        # Another metadata's length gives the manifest another size.
        jaxckpt.save(path, state(1), overwrite=True, metadata="longer" * 9, options=settings)
        release()
        return reader.result()


def test_a_reader_overtaken_at_any_operation_gets_one_whole_checkpoint(victim, root, engine):
    settings = options(engine, threads=1)
    jaxckpt.save(root, state(0), options=settings)
    before = checker.contents(root)
    total = len(victim.run(verify_and_load, root, settings, watch=root).events)
    for at in checker.some(range(1, total + 1), 15):
        checker.rebuild(root, before)
        run = victim.run(read_while_overwritten, root, settings, watch=root, fault=Fault(Action.STALL, at=at))
        assert run.fired and run.returned() in (0, 1)
        counts["reads overtaken by an overwrite"] += 1


def verify_and_load(path, settings):
    jaxckpt.verify(path, options=settings)
    return assert_state(jaxckpt.load(path, options=settings))


def test_a_reader_that_is_always_overtaken_does_not_report_absence(root, engine):
    settings = options(engine)
    jaxckpt.save(root, state(0), options=settings)

    def overwrite(path):
        if path == "w":
            jaxckpt.save(root, state(1), overwrite=True, options=settings)
        return path

    with pytest.raises(jaxckpt.StorageError, match="overwritten") as caught:
        jaxckpt.load(root, rename=overwrite, options=settings)
    assert not isinstance(caught.value, FileNotFoundError)


def with_few_files(root, engine):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    settings = jaxckpt.Options(engine=engine, pack_below=0)
    shapes = {f"w{n}": (4,) for n in range(300)}
    round_trip(root / "first", settings)
    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: round_trip(root / str(n), settings, n, shapes), range(2)))
    return len(os.listdir("/proc/self/fd")) - before


def test_256_open_files_are_enough_and_none_leaks(own_victim, root, engine):
    assert own_victim.call(with_few_files, root, engine) == 0


def in_read_only_folder(root, settings):
    round_trip(root / "ckpt", settings)  # which also imports all that is needed, while the code can be read
    for path in [root, *root.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    if os.getuid() == 0:  # permissions do not bind root
        os.setuid(NOBODY)
    assert verify_and_load(root / "ckpt", settings) == 1
    for name in ("ckpt", "new"):
        with pytest.raises(jaxckpt.StorageError, match="Check the owner and permissions"):
            jaxckpt.save(root / name, state(2), overwrite=True, options=settings)


def test_a_read_only_folder_loads_and_refuses_saves(own_victim, root, engine):
    try:
        own_victim.call(in_read_only_folder, root, options(engine))
    finally:
        for path in [root, *root.rglob("*")]:
            path.chmod(0o755)
    checker.check(root / "ckpt", {1})


LARGE = {"bias": (8,), "w": (2**17 + 1,)}  # enough for direct I/O


def save_twice(path, settings):
    jaxckpt.save(path, state(0, LARGE), options=settings)
    with pytest.raises(jaxckpt.CheckpointExistsError):
        jaxckpt.save(path, state(1, LARGE), options=settings)
    round_trip(path, settings, 1, LARGE)


@pytest.mark.parametrize("number", [errno.EPERM, errno.EOPNOTSUPP, errno.EINVAL], ids=errno.errorcode.get)
def test_a_filesystem_needs_no_hard_links_locks_or_direct_io(victim, tmp_path, engine, number):
    fault = Fault(Action.FAIL, frozenset({Op.LINK, Op.LOCK, Op.DIRECT}), number, lasting=True)
    run = victim.run(
        save_twice, tmp_path, jaxckpt.Options(engine=engine, pack_below=1024), watch=tmp_path, fault=fault
    )
    run.returned()
    assert Op.LINK in {event.op for event in run.fired} and not run.count({Op.LOCK})
    checker.check(tmp_path, {1}, LARGE)


def test_a_symlinked_path_stays_a_link_and_its_target_is_synced(victim, root, engine):
    (root / "disk/runs/ckpt").mkdir(parents=True)
    (root / "link").symlink_to("disk/runs/ckpt")
    for step in (0, 1):
        run = victim.run(round_trip, root / "link", options(engine), step, watch=root)
        run.returned()
        assert {"disk", "disk/runs"} <= {event.path for event in run.events if event.op == Op.SYNC}
    assert (root / "link").is_symlink() and len(list(root.glob("disk/runs/ckpt/data-*"))) == 1
    checker.check(root / "disk/runs/ckpt", {1})


def with_umask(root, settings, umask):
    before = os.umask(umask)
    try:
        with jaxckpt.CheckpointManager(root / "run", options=settings) as manager:
            manager.save(1, state(1), metrics={"loss": 1})
    finally:
        os.umask(before)


@pytest.mark.parametrize("umask", [0o002, 0o077], ids=oct)
def test_files_and_folders_follow_the_umask(victim, root, engine, umask):
    victim.call(with_umask, root, options(engine), umask)
    assert (root / "run/1" / layout.MANIFEST).exists()
    for path in root.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path
