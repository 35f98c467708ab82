"""Logs, metrics, profiler spans and stall warnings."""

import contextlib
import logging
import queue
import re
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.reporting import events, logs
from jaxckpt.saving import write

TREE = {"w": np.ones(1024, np.float32)}


def lines(caplog):
    found = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    return [re.sub(r" \d+\.\d{3} s", "", line) for line in found]


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "jaxckpt watcher"]


@contextlib.contextmanager
def warnings_as_they_come():
    """Gives a function that waits for a warning with these words."""
    records, log = queue.SimpleQueue(), logging.getLogger("jaxckpt")
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.put

    def await_warning(words):
        while not re.search(words, message := records.get(timeout=30).getMessage()):
            pass
        return message

    log.addHandler(handler)
    try:
        yield await_warning
    finally:
        log.removeHandler(handler)


@pytest.fixture
def warned(monkeypatch):
    monkeypatch.setattr(logs, "STALL_SECONDS", 0.2)
    with warnings_as_they_come() as await_warning:
        yield await_warning


def test_one_line_for_each_commit_deletion_load_and_resume(tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxckpt")
    with jaxckpt.CheckpointManager(tmp_path, save_every=2, keep_last=1) as manager:
        manager.resume(TREE)
        for step in (1, 2, 3, 4):
            manager.save(step, TREE)
    manager.resume(TREE)
    phases = "blocked, wait, describe, stage, queue, compare, begin, write, sync, merge, commit"
    assert lines(caplog) == [
        f"Found no step to resume from at {tmp_path}",
        f"Saved step 2 at {tmp_path}/2: 4.0 KiB in ({phases})",
        f"Saved step 4 at {tmp_path}/4: 4.0 KiB in ({phases})",
        f"Deleted step 2 at {tmp_path}/2: 4.0 KiB in (remove)",
        f"Loaded step 4 at {tmp_path}/4: 4.0 KiB in (blocked, open, read)",
        f"Resumed from step 4 at {tmp_path}: 4.0 KiB in (blocked, read)",
    ]


def test_the_durations_go_to_jax_monitoring_whose_failure_is_not_the_saves(tmp_path, caplog):
    seen = {}

    def record(name, value, **_):
        seen[name] = value

    def refuse(name, value, **_):
        if name.startswith("/jaxckpt/"):
            raise RuntimeError("no")

    jax.monitoring.register_event_duration_secs_listener(record)
    jax.monitoring.register_scalar_listener(record)
    jax.monitoring.register_scalar_listener(refuse)
    try:
        returned = threading.Event()
        with events.listening(lambda e: e.name == "write" and returned.wait(30) and time.sleep(0.05)):
            handle = jaxckpt.save_async(tmp_path, TREE)
            returned.set()
            handle.wait()
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
        jax.monitoring.unregister_scalar_listener(record)
        jax.monitoring.unregister_scalar_listener(refuse)
    save = {name.removeprefix("/jaxckpt/save/"): seen[name] for name in seen if "jaxckpt" in name}
    assert save.pop("bytes") == 4096 and save["write"] >= 0.05
    total, blocked = save.pop("total"), save.pop("blocked")
    assert blocked <= total - 0.05 and sum(save.values()) == pytest.approx(total)
    assert "listener raised" in caplog.text


def test_the_phases_are_in_a_profiler_trace(tmp_path):
    with jax.profiler.trace(tmp_path / "trace"), jaxckpt.CheckpointManager(tmp_path / "run") as manager:
        manager.save(7, {"w": jnp.ones(8)})
        manager.load(7)
    [file] = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    spans = {e.name: dict(e.stats) for plane in planes for line in plane.lines for e in line.events}
    for name in ("save/describe", "save/stage", "save/queue", "save/write", "save/commit", "load/read"):
        assert spans[f"jaxckpt/{name}"]["step"] == 7


def test_a_background_failure_is_logged_before_anyone_waits(tmp_path, warned):
    jaxckpt.save(tmp_path, TREE)
    handle = jaxckpt.save_async(tmp_path, TREE)
    assert "already exists" in warned("The background save of .* failed")
    with pytest.raises(jaxckpt.CheckpointExistsError):
        handle.wait()


def test_stalls_on_the_storage_and_behind_an_earlier_save(s3, warned):
    s3.proxy.inject("hold", methods=["PUT"], path="packs/")
    handles = [jaxckpt.save_async(s3.url, TREE, overwrite=True) for _ in range(2)]
    try:
        warned("no progress for .* waiting for the storage, in its write phase")
        warned("waiting for an earlier save")
        assert len(watchers()) == 1
    finally:
        s3.proxy.release()
        for handle in handles:
            handle.wait()


def test_a_stall_on_the_devices(tmp_path, warned, monkeypatch):
    raw_bytes = write.raw_bytes
    monkeypatch.setattr(write, "raw_bytes", lambda *args: warned("for the devices") and raw_bytes(*args))
    jaxckpt.save(tmp_path, TREE)


def test_bytes_that_an_engine_moves_are_progress(caplog, warned):
    class Engine:
        looks = 0

        @property
        def moved(self):
            self.looks += 1
            return min(self.looks, 100)  # over three times the patience

    engine = Engine()
    with events.Operation("load", "somewhere") as operation:
        events.count_moved(engine)
        operation.emit("read")
        warned("load of somewhere")
        assert engine.looks > 100


def test_real_engines_count_for_their_operation(tmp_path, engine):
    moved, options = {}, jaxckpt.Options(engine=engine)

    def look(event):
        if event.name == "progress":
            moved[event.operation.kind] = event.operation.moved

    with events.listening(look):
        jaxckpt.save(tmp_path, TREE, options=options)
        jaxckpt.load(tmp_path, options=options)
    assert moved["save"] >= 4096 and moved["load"] >= 4096


def test_no_thread_is_left_after_work_that_ends_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "STALL_SECONDS", 1e6)  # or the watcher would soon notice, and end by itself
    jaxckpt.save(tmp_path, TREE)
    for refused in (
        lambda: jaxckpt.save_async(tmp_path, {"x": threading.Lock()}),
        lambda: jaxckpt.load_async(tmp_path, dtype="int8"),
        lambda: jaxckpt.load(tmp_path / "none"),
    ):
        with pytest.raises((TypeError, ValueError, FileNotFoundError)):
            refused()
        for thread in watchers():
            thread.join(30)
        assert not watchers()


def test_a_forked_child_has_its_own_watcher_and_jax_is_not_imported():
    program = """if True:
        import logging, os, sys, threading
        from jaxckpt.reporting import events
        from jaxckpt.reporting import logs
        logs.STALL_SECONDS, warned, handler = 0.05, threading.Event(), logging.Handler()
        handler.emit = lambda record: "child" in record.getMessage() and warned.set()
        logging.getLogger("jaxckpt").addHandler(handler)
        with events.Operation("verify", "parent") as parent:
            parent.emit("read")
            if not os.fork():
                with events.Operation("verify", "child") as child:
                    child.emit("read")
                    os._exit(not warned.wait(30))
            assert os.wait()[1] == 0
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join(30)
        assert "jax" not in sys.modules and threading.active_count() == 1
    """
    subprocess.run([sys.executable, "-c", program], check=True)
