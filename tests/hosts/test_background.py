"""Background saves beside a running training loop, and at exit."""

import re
import subprocess
import sys
import threading

import jax
import numpy as np

import jaxckpt
from tests.cluster import ROOT, Cluster
from tests.hosts import faults
from tests.hosts.trees import check_state, ramp, spread

STEPS = 12


def advance(w):
    return (w + w.max(axis=0) + w[::-1]) % 1000


def train(folder):
    """Process 1 holds back the first saves until training is over. The rest run beside the steps."""
    step = jax.jit(advance, donate_argnums=0)
    w = spread(ramp(24, 512), ("data", "model"))
    assert "all-reduce" in step.lower(w).compile().as_text()
    if jax.process_index() == 1:
        faults.block()
    handles = []
    for number in range(STEPS):
        path = folder / str(number) / ("write" if number < 3 else "free")
        handles.append(jaxckpt.save_async(path, {"w": w, "step": number}))
        w = step(w)
    w.block_until_ready()
    pending = [not handle.done() for handle in handles[:3]]
    w.sum().block_until_ready()  # so that every process has looked before any save goes on
    faults.heal()
    for handle in handles:
        handle.wait()
    return pending


def test_a_loop_with_collectives_and_donation_runs_through_pending_saves(trio, tmp_path):
    assert trio.run(train, tmp_path) == [[True] * 3] * 3
    w = ramp(24, 512)
    for number in range(STEPS):
        [path] = (tmp_path / str(number)).iterdir()
        loaded = jaxckpt.load(path, to="numpy")
        assert loaded["step"] == number
        np.testing.assert_array_equal(loaded["w"], w)
        w = advance(w)


def save_after_the_main_thread(folder):
    faults.inject(lambda phase: threading.main_thread().join())
    faults.start(folder, ["compare"])
    faults.start(folder, ["write"], engine="tensorstore", compression="zstd")


def test_pending_saves_commit_at_exit(tmp_path):
    with Cluster(2, devices=2) as cluster:
        cluster.run(save_after_the_main_thread, tmp_path)
        assert cluster.exit() == [0, 0], cluster.log(0) + cluster.log(1)
    check_state(tmp_path / "compare", 8)
    check_state(tmp_path / "write", 8)


def test_the_example_resumes_on_another_number_of_processes(tmp_path):
    command = [sys.executable, ROOT / "examples/many_hosts.py", tmp_path / "run", "--processes", "2", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    [saved] = re.findall(r"2 processes saved step 20 with loss (\S+)", done.stdout)
    [loaded] = re.findall(r"1 process loaded step 20 with loss (\S+)", done.stdout)
    [final] = re.findall(r"1 process saved step 40 with loss (\S+)", done.stdout)
    assert np.isclose(float(saved), float(loaded), rtol=1e-3) and float(final) < float(saved)
    assert (tmp_path / "run/run.jaxckpt").exists()
    assert jaxckpt.load(tmp_path / "run/20")["loader"].value == [{"batches": 20, "seed": n} for n in range(2)]
