"""The serial queue: its order, and what it does under Ctrl-C, after a fork and at exit."""

import itertools
import sys
import threading

import pytest

from jaxckpt.runtime.background import Latch, Serial, Task
from jaxckpt.runtime.workers import Workers
from tests.rig import finish, start_python


def test_tasks_run_in_order_on_one_other_thread_and_keep_their_outcomes():
    serial, go, ran = Serial("test"), Latch(), []

    def work(number):
        ran.append((number, serial.inside, go.wait(60)))
        serial.wait()  # from inside, which must not wait for itself
        return 1 // number

    tasks = [Task(lambda n=n: work(n)) for n in range(4)]
    for task in tasks:
        serial.add(task)
    assert tasks[2].withdraw() and not tasks[3].wait(0.01) and serial.pending == 3 and not serial.inside
    go.set()
    serial.wait()
    assert ran == [(n, True, True) for n in (0, 1, 3)] and tasks[1].result() == 1 and not tasks[1].withdraw()
    with pytest.raises(ZeroDivisionError):
        tasks[0].result()


def interrupted_at(count, work):
    """Whether there was a `count`th place at which Python could run a signal handler, in any module."""
    left = [count]

    def press(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not interrupted_at.__code__:
            left[0] -= 1
            if not left[0]:
                raise KeyboardInterrupt

    sys.setprofile(press)
    try:
        work()
    except (KeyboardInterrupt, RuntimeError):  # the second is Condition's, which has then let go of its lock
        pass
    finally:
        sys.setprofile(None)
    return left[0] <= 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_next_task_runs_wherever_ctrl_c_lands():
    serial = Serial("interrupted")
    for count in itertools.count(1):
        if not interrupted_at(count, lambda: (serial.submit(int), serial.wait())):
            break
        serial.add(task := Task(int))
        assert task.wait(30)
        for thread in threading.enumerate():
            if thread.name == "interrupted" and thread.is_alive():
                thread.join(30)
                assert not thread.is_alive()
    assert count > 20


def test_a_worker_can_finish_a_future_wherever_ctrl_c_lands_in_the_wait_for_it():
    workers = Workers(1)
    for count in range(1, 20):
        go = Latch()
        future = workers.submit(go.wait, 0.01)
        interrupted_at(count, future.result)
        assert workers.submit(int).result(30) == 0
    workers.close()


def test_a_forked_child_raises_for_its_parents_work_and_work_at_exit_is_done():
    code = """
        import atexit, os, jaxckpt
        from jaxckpt.runtime.background import Latch, Serial, Task
        serial, go = Serial("test"), Latch()
        serial.add(Task(go.wait, "The work"))
        if not os.fork():
            try:
                serial.wait()
            except jaxckpt.CheckpointError as error:
                print(error.problem, flush=True)
            os._exit(0)
        os.wait()
        serial.submit(lambda: print("pending"))
        atexit.register(serial.submit, lambda: print("late"))
        go.set()
    """
    assert finish(start_python(code))[0].splitlines() == [
        "The work began before a fork, and goes on only in the parent.",
        "pending",
        "late",
    ]
