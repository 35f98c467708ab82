"""Buffers, threads and descriptors last as long as they must, through closing, Ctrl-C, fork and exit."""

import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.storage.base import Copy, Read, Write
from tests.native.folder import noise

PRELUDE = """
import os, resource, signal, sys, threading
from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.storage.base import Read, Write
from jaxckpt.storage.native import NativeQueue, sync_folders
from tests.native.folder import Folder, read_of

root = sys.argv[1]
endless = [Read("sparse", 0, 2**33, None, [], "leaf")] * 200
def open_queue(**options):
    return NativeQueue(Folder(root), root, Options(**options))
"""


@pytest.fixture
def endless(tmp_path):
    """Reads that would take minutes."""
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2**33)
    return [Read("sparse", 0, 2**33, None, [], "leaf")] * 200


@pytest.fixture
def run(tmp_path, endless):
    def run(script):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), str(tmp_path)]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().split()

    return run


def test_buffers_are_held_until_the_result_is_taken_and_no_longer(open_queue):
    queue = open_queue()
    part, destination = noise(100), np.zeros(100, np.uint8)
    references = [weakref.ref(part), weakref.ref(destination)]
    write = queue.write([Write("file", [part])])
    read = queue.read([Read("absent", 0, 100, None, [Copy(destination, 0, ())], "leaf")])
    del part, destination
    assert all(reference() is not None for reference in references)
    assert write.result() == write.result()
    with pytest.raises(CorruptCheckpointError):
        read.result()
    assert all(reference() is None for reference in references)


def test_batches_run_in_order_even_if_the_caller_drops_them(open_queue, tmp_path):
    queue = open_queue(threads=1)
    for index in range(5):
        queue.write([Write(str(index), [noise(2**20, index)])])
    queue.write([Write("last", [])]).result()
    for index in range(5):
        assert (tmp_path / str(index)).read_bytes() == noise(2**20, index).tobytes()


def test_closing_drops_unfinished_work_and_wakes_whoever_waits(open_queue, tmp_path, endless):
    queue = open_queue(threads=2)
    finished = queue.write([Write("early", [])])
    running = queue.read(endless)
    part = noise(100)
    reference = weakref.ref(part)
    waiting = queue.write([Write("never", [part])])
    del part
    assert finished.result() == [b""]
    closers = [threading.Thread(target=queue.close) for _ in range(2)]
    for closer in closers:
        closer.start()
    with pytest.raises(CancelledError):
        running.result()
    for closer in closers:
        closer.join()
    assert reference() is None
    for pending in (waiting, queue.write([Write("late", [])])):
        with pytest.raises(CancelledError):
            pending.result()
    assert finished.result() == [b""]
    assert sorted(os.listdir(tmp_path)) == ["early", "sparse"]


def test_a_failure_ends_the_rest_of_its_batch(open_queue, endless):
    with pytest.raises(CorruptCheckpointError, match="absent is missing"):
        open_queue().read([Read("absent", 0, 1, None, [], "leaf"), *endless]).result()


def test_ctrl_c_interrupts_a_wait_and_exit_does_not_wait_for_the_rest(run):
    assert run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        queue = open_queue(threads=1)
        pending = queue.read(endless)
        def interrupt():
            while queue.moved < 2**24:
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        try:
            threading.Thread(target=interrupt).start()
            pending.result()
        except KeyboardInterrupt:
            print("interrupted")
        threading.Thread(target=open_queue(threads=1).read(endless).result, daemon=True).start()
    """) == ["interrupted"]


def test_a_forked_child_can_drop_a_busy_queue_and_start_its_own(run):
    assert (
        run("""
        queue = open_queue(threads=2)
        pending = queue.read(endless)
        for index in range(4):
            if os.fork() == 0:
                try:
                    pending.result()
                except RuntimeError as error:
                    print("forked" in str(error), flush=True)
                if index % 2:
                    queue.close()
                del queue, pending
                open_queue().write([Write(f"child{index}", [b"x"])]).result()
                sys.exit(0)
            assert os.wait()[1] == 0
        queue.close()
        open_queue().read([read_of(f"child{index}", b"x") for index in range(4)]).result()
    """)
        == ["True"] * 4
    )


def test_several_queues_work_with_few_descriptors_and_running_out_says_so(run):
    assert run("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        queues = [open_queue() for _ in range(6)]
        keys = [[f"{queue}/{index}" for index in range(70)] for queue in range(6)]
        for pending in [q.write([Write(key, [b"x"]) for key in own]) for q, own in zip(queues, keys)]:
            pending.result()
        for pending in [q.read([read_of(key, b"x") for key in own]) for q, own in zip(queues, keys)]:
            pending.result()
        sync_folders([root] * 100)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))
        try:
            queues[0].read([read_of("0/0", b"x")]).result()
        except StorageError as error:
            print("ulimit" in str(error))
    """) == ["True"]
