"""Real Tunix and MaxText runs move to jaxckpt and back, unchanged. `make test-trainers` runs this.

It is apart from the other tests because each trainer needs an environment of its own.
"""

import json
import os
import re
import subprocess
from signal import SIGKILL, SIGTERM
from typing import NamedTuple

import pytest

import jaxckpt
from jaxckpt.cli.main import main
from tests.rig import ROOT

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples/trainers")]),
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "DECOUPLE_GCLOUD": "TRUE",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "OTEL_SDK_DISABLED": "true",
}


class Job(NamedTuple):
    steps: list[int]  # that it began
    state: dict | None  # at its end, if it got there
    output: str


def train(trainer, run, *, adapter, status=0, last=13, **orders):
    folder = run.parent.parent
    steps, state = folder / "steps.txt", folder / "state.json"
    steps.write_text("")
    state.write_text("null")
    orders |= {"run": run, "adapter": adapter, "last": last, "steps_file": steps, "state_file": state}
    done = subprocess.run(
        [
            ROOT / ".tools" / trainer / "bin/python",
            ROOT / f"tests/examples/trainers/{trainer}_job.py",
            json.dumps(orders, default=str),
        ],
        # Nothing is inherited, so that no job finds anyone's credentials.
        env=ENVIRONMENT | {"HOME": str(folder), "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    with (folder / "output.txt").open("a") as file:
        print("====", orders, done.stdout, sep="\n", file=file)
    assert done.returncode == status, done.stdout[-6000:]
    return Job([*map(int, steps.read_text().split())], json.loads(state.read_text()), done.stdout)


def warnings(job):
    """The kinds of warning in a job's output, from absl, logging and `warnings`, without paths or numbers."""
    lines = re.findall(r"(?m)(?:^[WE]\d{4} .*?\] |^(?:WARNING|ERROR):|\w+Warning: )(.*)", job.output)
    return {re.sub(r"\S*/\S*|\d+", "", line) for line in lines}


def formats(run):
    steps = jaxckpt.CheckpointManager(run).steps()
    return {step: jaxckpt.inspect(run / str(step)).format for step in steps}


@pytest.mark.parametrize(
    ("trainer", "orders", "preempted"),
    [("maxtext", {}, 0), ("tunix", {}, 128 + SIGTERM), ("tunix", {"lora": True}, 128 + SIGTERM)],
    ids=["maxtext", "tunix", "tunix-lora"],
)
def test_a_run_that_moves_to_jaxckpt_and_back_ends_as_an_unbroken_one(tmp_path, trainer, orders, preempted):
    whole, run, back = (tmp_path / name / "checkpoints" for name in ("whole", "run", "back"))
    unbroken = train(trainer, whole, adapter=False, **orders)
    started = train(trainer, run, adapter=False, last=3, **orders)
    assert started.state != unbroken.state
    theirs = formats(run)
    assert theirs[3] == "orbax"

    job = train(trainer, run, adapter=True, signal=SIGTERM, signal_at=5, status=preempted, **orders)
    assert (job.steps, formats(run)) == ([4, 5], theirs | {5: "jaxckpt"})  # which was not due
    job = train(trainer, run, adapter=True, signal=SIGKILL, signal_at=8, status=-SIGKILL, **orders)
    assert (job.steps, max(formats(run))) == ([6, 7, 8], 6)
    job = train(trainer, run, adapter=True, last=10, **orders)
    assert (job.steps, formats(run)) == ([7, 8, 9, 10], theirs | {9: "jaxckpt", 10: "jaxckpt"})

    assert main(["convert", str(run / "10"), str(back / "10"), "--format", "orbax"]) == 0
    job = train(trainer, back, adapter=False, **orders)
    assert job.steps == [11, 12, 13]
    assert job.state == unbroken.state
    assert warnings(job) <= warnings(unbroken)


def test_maxtext_takes_its_parameters_from_a_step_of_either_format(tmp_path):
    run = tmp_path / "run/checkpoints"
    trained = train("maxtext", run, adapter=True, last=2, settings=["async_checkpointing=false"])
    jaxckpt.convert(run / "2", tmp_path / "orbax/2", format="orbax")
    for name, step in {"ours": run / "2", "theirs": tmp_path / "orbax/2"}.items():
        settings = [f"load_parameters_path={step}/items"]
        job = train(
            "maxtext", tmp_path / name / "checkpoints", adapter=True, start_from=step, settings=settings
        )
        weights = {path: bits for path, bits in job.state.items() if "rngs" not in path}
        assert weights and all(trained.state[f"['model']{path}"] == bits for path, bits in weights.items())


def test_tunix_resumes_a_step_with_no_optimizer_but_not_one_with_another(tmp_path):
    states = []
    for first, second in ((False, False), (False, True), (True, True)):
        run = tmp_path / f"{first}-{second}/checkpoints"
        train("tunix", run, adapter=first, only_weights=True)
        states.append(train("tunix", run, adapter=second, last=2).state)
    assert states[0] == states[1] == states[2]
    assert "MismatchError" in train("tunix", run, adapter=True, optimizer="lion", status=1).output


def test_tunix_keeps_its_default_schedule(tmp_path):
    train("tunix", run := tmp_path / "run/checkpoints", adapter=True, last=2, policies={})
    assert formats(run) == {2: "jaxckpt"}  # the last step, since three minutes have not passed
