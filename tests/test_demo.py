"""The demo runs, and resuming it changes nothing."""

import os
import re
import runpy
import subprocess
import sys

import jaxckpt
from tests.rig import ROOT
from tests.strategies import assert_same

DEMO = ROOT / "examples" / "demo.py"


def test_the_demo_trains_on_eight_devices_and_goes_on_with_two():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, DEMO], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    for words in ("on 8 devices", "on 2 devices", "bit-identical", "engine", "params/up/kernel landed"):
        assert words in done.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)


def test_resuming_on_the_same_devices_is_bit_identical_to_not_stopping(tmp_path):
    demo = runpy.run_path(str(DEMO))
    unbroken = demo["train"](demo["shard"](demo["init"]()), 12, tmp_path)
    resumed = demo["train"](jaxckpt.load(tmp_path / "10"), 2, tmp_path)
    assert_same(resumed, unbroken)
