"""In a real Jupyter kernel: the progress bar, a manager's steps, and short tracebacks."""

import inspect
import logging
import os
import pickle
import re
import sys
import textwrap
import traceback

import numpy as np
import pytest
from jupyter_client import KernelManager

import jaxckpt
from tests.rig import ROOT, stalled_writes, until, watching

TREE = {"w": np.zeros(2**18, np.float32)}


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """A function that runs a cell, and returns what it showed by kind of message."""
    folder = tmp_path_factory.mktemp("notebook")
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(folder / "kernel.json"))
    kernel.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.start_kernel(cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)})
    client = kernel.client()

    def run(code):
        shown = {}

        def keep(message):
            if message["msg_type"] not in ("status", "execute_input"):
                shown.setdefault(message["msg_type"], []).append(message["content"])

        client.execute_interactive(textwrap.dedent(code), output_hook=keep, timeout=120)
        return shown

    try:
        client.start_channels()
        client.wait_for_ready(120)
        assert not run("import sys; sys.modules['ipywidgets'] = None; import time, jaxckpt, numpy as np")
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_bar_redraws_one_line_without_ipywidgets(cell):
    shown = cell("""
        jaxckpt.save("bar", {"w": np.zeros(2**18, np.float32)})
        import rich.progress  # or the bar's own import could take longer than the load
        slowly = {"w": lambda w: time.sleep(1) or w}
        jaxckpt.load("bar", transform=slowly, options=jaxckpt.Options(progress=True));
    """)
    assert list(shown) == ["stream"]
    *drawn, last = "".join(part["text"] for part in shown["stream"]).split("\r")
    assert drawn and all(line.startswith("Loading") and line.isprintable() for line in drawn)
    assert "1.0/1.0 MiB" in last and last.count("\n") == 1


def test_a_manager_shows_its_steps(cell):
    shown = cell("""
        with jaxckpt.CheckpointManager("<run>") as manager:
            for step in (1, 2):
                manager.save(step, {"w": np.ones(3)}, metrics={"<b>loss": step / 4})
        manager
    """)
    page = shown["execute_result"][0]["data"]["text/html"]
    assert "&lt;run&gt;: 2 steps" in page and "&lt;b&gt;loss" in page
    assert re.findall(r">(\d|0\.\d+)</td>", page) == ["1", "0.25", "2", "0.5"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("jaxckpt.load('mistakes/1', {'w': np.ones(4)})", "does not fit"),
        ("jaxckpt.load_async('mistakes/1', {'w': np.ones(4)}).wait()", "does not fit"),
        ("jaxckpt.CheckpointManager('mistakes').resume({'v': np.ones(3)})", "does not fit"),
        ("jaxckpt.save('mistakes/1', {'w': np.ones(3)})", "overwrite"),
        ("jaxckpt.save('other', {'w': object()})", "`w`"),
        ("jaxckpt.inspect('nowhere')", "nowhere"),
        ("jaxckpt.load('mistakes/1', select=3)", "takes a glob"),
        ("jaxckpt.load_async('mistakes/1', to='cpu').wait()", "to= gives"),
        ("jaxckpt.CheckpointManager('mistakes').resume({'w': np.ones(3)}, to='cpu')", "to= gives"),
        ("jaxckpt.CheckpointManager('mistakes').save(9, {}, metrics={'loss': np.ones(3)})", "loss"),
    ],
)
def test_a_mistake_shows_the_cell_and_the_message(cell, mistake, message):
    cell("jaxckpt.save('mistakes/1', {'w': np.ones(3)}, overwrite=True)")
    text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(cell(mistake)["error"][0]["traceback"]))
    assert message in text and ".py" not in text and len(text.splitlines()) < 20, text


def test_the_table_neither_waits_for_a_save_nor_takes_its_failure(tmp_path):
    with jaxckpt.CheckpointManager(tmp_path / "run") as manager:
        assert "0 steps" in manager._repr_html_() and not (tmp_path / "run").exists()
        with stalled_writes():
            manager.save(1, TREE)
            assert "0 steps<br>A save is pending." in manager._repr_html_()
        manager.wait()
        with watching(write=lambda jobs: 1 / 0):
            manager.save(2, TREE)
            until(lambda: not manager.saving)
        assert "1 step" in manager._repr_html_()
        with pytest.raises(ZeroDivisionError):
            manager.wait()


def test_the_table_has_only_the_last_steps_of_a_long_run(tmp_path):
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        for step in range(100, 122):
            manager.save(step, {"step": step})
    page = manager._repr_html_()
    assert "22 steps" in page and re.findall(r">(1\d\d)</td>", page) == [*map(str, range(102, 122))]


def test_the_table_says_why_a_run_cannot_be_listed(tmp_path):
    jaxckpt.save(tmp_path, TREE)
    manager = jaxckpt.CheckpointManager(tmp_path)
    with pytest.raises(jaxckpt.CheckpointError) as raised:
        manager.steps()
    assert raised.value.problem[:40] in manager._repr_html_()


def test_only_our_frames_are_dropped_and_debug_logging_keeps_them(tmp_path, caplog):
    def init():
        return jaxckpt.load(tmp_path / "nowhere")

    def frames():
        with pytest.raises(jaxckpt.CheckpointNotFoundError) as raised:
            jaxckpt.CheckpointManager(tmp_path).resume(TREE, init=init)
        return [frame.name for frame in traceback.extract_tb(raised.tb)]

    assert frames() == ["frames", "init"]
    with caplog.at_level(logging.DEBUG, "jaxckpt"):
        assert {"resume", "init", "load"} < set(frames())


def test_a_bug_keeps_its_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.saving.write.batched", None)
    with pytest.raises(TypeError, match="not callable") as raised:
        jaxckpt.save(tmp_path, TREE)
    assert "batches" in [frame.name for frame in traceback.extract_tb(raised.tb)]


def test_an_error_that_the_caller_was_handling_keeps_its_frames(tmp_path):
    with pytest.raises(jaxckpt.CheckpointNotFoundError):
        try:
            jaxckpt.Options(engine="neither")
        except ValueError as error:
            first, before = error, traceback.extract_tb(error.__traceback__)
            jaxckpt.load(tmp_path)
    assert len(before) > 1 and traceback.extract_tb(first.__traceback__) == before


@pytest.mark.parametrize("function", [jaxckpt.load, jaxckpt.CheckpointManager.resume])
def test_entry_points_look_as_they_were_written(function):
    assert "like" in inspect.signature(function).parameters
    assert function.__doc__ and function.__doc__ == function.__wrapped__.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
