"""A bar for long work on a terminal, and silence otherwise."""

import os
import select
import sys
import threading

import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.reporting import progress
from tests.rig import watching

TREE = {"w": np.zeros(2**18, np.float32)}


@pytest.fixture
def terminal(monkeypatch):
    """A function that runs some work with a real terminal as stderr, and returns what it showed."""
    if not hasattr(os, "openpty"):
        pytest.skip("needs a pseudo-terminal")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen, line = os.openpty()

    def show(work, until=None):
        """With `until`, the engine gets no job before that text is on the screen."""
        shown, drawn = bytearray(), threading.Event()

        def watch():
            while not shown.endswith(b"\0"):
                if select.select([screen], [], [], 60)[0]:
                    shown.extend(os.read(screen, 4096))
                    if until and until.encode() not in shown:
                        continue
                drawn.set()

        def hold(jobs):
            if until:
                drawn.wait()

        watcher = threading.Thread(target=watch)
        watcher.start()
        with open(line, "w", encoding="utf-8", closefd=False) as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            try:
                with watching(read=hold, write=hold):
                    work()
            finally:
                print(end="\0", file=stream, flush=True)
                watcher.join()
        return shown[:-1].decode()

    yield show
    os.close(screen)
    os.close(line)


def test_long_work_draws_a_bar_and_restores_the_cursor(tmp_path, terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    path = tmp_path / "[red]\x1b]0;x"
    for label, work in [
        ("Saving", lambda: jaxckpt.save(path, TREE)),
        ("Saving", lambda: jaxckpt.save_async(path, TREE, overwrite=True).wait()),
        ("Loading", lambda: jaxckpt.load(path)),
    ]:
        shown = terminal(work, until=label)
        assert label in shown and "1.0/1.0 MiB" in shown and "\x1b[?25h" in shown
        assert "[red]" in shown and "\x1b]0;" not in shown


def test_quick_work_shows_nothing(tmp_path, terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 600)
    assert terminal(lambda: jaxckpt.save(tmp_path, TREE)) == ""


def test_the_bar_can_be_turned_off(tmp_path, terminal, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    assert terminal(lambda: jaxckpt.save(tmp_path, TREE, options=Options(progress=False))) == ""


def test_without_a_terminal_nothing_is_written_unless_asked_for(tmp_path, capfd, monkeypatch, engine):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    jaxckpt.save_async(tmp_path, TREE, options=Options(engine=engine)).wait()
    jaxckpt.load(tmp_path, options=Options(engine=engine))
    assert capfd.readouterr() == ("", "")
    jaxckpt.load(tmp_path, options=Options(engine=engine, progress=True))
    output, errors = capfd.readouterr()
    assert output == "" and "Loading" in errors


def test_a_process_with_no_stderr_can_save(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert jaxckpt.save(tmp_path, TREE).nbytes == 2**20
