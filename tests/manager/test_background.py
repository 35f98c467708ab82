"""A manager's background work under Ctrl-C, after a fork, on SIGTERM, and as a run grows."""

import os
import shutil
import signal
from unittest import mock

import pytest

from jaxckpt import CheckpointManager
from tests.manager.runs import fill, tree
from tests.rig import finish, start_python

CTRL_C = """
    import faulthandler, random, sys, numpy as np, jaxckpt

    def press(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_name != "work":  # where Python handles signals
            left[0] -= 1
            if not left[0]:
                raise KeyboardInterrupt

    def work(step, count):
        left[0] = count
        sys.setprofile(press)
        try:
            manager.save(step, tree, metrics={"loss": 1})
            manager.save(step + 1, tree)
            manager.wait()
            manager.steps()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return count - left[0]

    sys.unraisablehook = lambda _: None
    tree, left, local = {"a": np.arange(8)}, [0], f"{sys.argv[1]}/local" if sys.argv[2] == "True" else None
    rules = {"local": local, "keep_last": 2, "on_commit": lambda *_: None}
    with jaxckpt.CheckpointManager(f"{sys.argv[1]}/run", **rules) as manager:
        places = min(work(0, 10**9), work(2, 10**9))
        counts = range(1, places) if sys.argv[3] == "True" else random.Random(0).sample(range(1, places), 60)
        for number, count in enumerate(counts, 2):
            faulthandler.dump_traceback_later(60, exit=True)
            work(3 * number, count)
            manager.save(3 * number + 2, tree)
            manager.wait()
            assert manager.steps()[-1] == 3 * number + 2 and not manager.saving
"""


@pytest.mark.parametrize("local", [False, True], ids=["plain", "local"])
def test_the_next_call_works_wherever_ctrl_c_lands(in_memory, local):
    finish(start_python(CTRL_C, in_memory, local, os.environ.get("JAXCKPT_SOAK") == "1"))


FORK = """
    import faulthandler, os, sys, jaxckpt
    from tests.manager.runs import held_commits, tree

    local = f"{sys.argv[1]}/local" if sys.argv[2] == "True" else None
    with jaxckpt.CheckpointManager(f"{sys.argv[1]}/run", local=local) as manager:
        manager.save(1, tree(1))
        manager.wait()
        with held_commits() as arrived:
            manager.save(2, tree(2))
            assert arrived.wait(60)
            if not os.fork():
                faulthandler.dump_traceback_later(60, exit=True)
                print(manager.steps(), manager.load(1, to="numpy")["x"][0], manager.saving, end=" ")
                try:
                    manager.load(2)
                except jaxckpt.CheckpointNotFoundError:
                    manager.wait()
                    manager.close()
                    print("closed", flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    print(manager.steps())
"""


@pytest.mark.parametrize("local", [False, True], ids=["plain", "local"])
def test_a_forked_child_reads_the_run_and_leaves_its_parents_work_alone(tmp_path, local):
    assert finish(start_python(FORK, tmp_path, local))[0] == "[1] 1 False closed\n[1, 2]\n"


SIGTERM = """
    import signal, sys, jaxckpt
    from tests.manager.runs import held_commits

    if sys.argv[2] == "ignored":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with jaxckpt.CheckpointManager(f"{sys.argv[1]}/a", save_every=100) as manager:
        with jaxckpt.CheckpointManager(f"{sys.argv[1]}/b"), held_commits():
            manager.save(100, {"step": 100})
            signal.raise_signal(signal.SIGTERM)
        print("the inner block has ended")
        if sys.argv[2] == "answered":
            manager.save(101, {"step": 101})
        if sys.argv[2] == "failed":
            raise KeyError("the loop's own")
    print("went on")
"""


@pytest.mark.parametrize("case", ["unanswered", "failed", "answered", "ignored"])
def test_a_sigterm_that_no_save_answers_ends_the_program_after_the_pending_save(tmp_path, case):
    child = start_python(SIGTERM, tmp_path, case)
    output, errors = child.communicate(timeout=180)
    ended = case in ("unanswered", "failed")
    assert child.returncode == -signal.SIGTERM * ended and ("the loop's own" in errors) == (case == "failed")
    assert output == "the inner block has ended\n" + "went on\n" * (not ended)
    assert 100 in CheckpointManager(tmp_path / "a").steps()


@pytest.mark.parametrize("rules", [{}, {"keep_best": 1, "best_by": "loss"}, {"slim": "x"}], ids=str)
def test_the_files_that_a_save_touches_do_not_grow_with_the_run(in_memory, rules):
    def touched(run, kept):
        fill(run, {0: 1.0, 1: 1.0}, **rules, keep_every=10)
        shutil.rmtree(run / "1")
        for step in range(1, kept):
            shutil.copytree(run / "0", run / str(10 * step), copy_function=os.link)
        with CheckpointManager(run, keep_last=2, keep_every=10, **rules) as manager:
            for step in range(10 * kept + 1, 10 * kept + 5):
                with (
                    mock.patch("os.scandir", wraps=os.scandir) as lists,
                    mock.patch("os.stat", wraps=os.stat) as looks,
                ):
                    manager.save(step, tree(step), metrics={"loss": 2})
                    manager.wait()
        assert len(manager.steps()) == kept + 2
        return lists.call_count + looks.call_count

    assert touched(in_memory / "long", 600) <= touched(in_memory / "short", 40)
