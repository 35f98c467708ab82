"""Compiles every program that moves shards with the real compiler, for eight H100s. That needs no GPU."""

import json
import os
import subprocess
import sys

import jax
import pytest

from jaxckpt.devices import transfers
from tests.needs import missing
from tests.rig import MIB, ROOT

COMPILER = ROOT / ".tools" / f"cuda-{jax.__version__}"
KINDS = {  # a shard's shape and dtype, and the shape of a part
    "plain": ((4096, 14336), "float32", (512, 14336)),
    "narrow": ((4096, 14336), "bfloat16", (1024, 14336)),
    "float8": ((4096, 14336), "float8_e4m3fn", (2048, 14336)),
    "scanned": ((32, 4096, 14336), "bfloat16", (1, 1024, 14336)),
    "columns": ((128256, 512), "bfloat16", (128256, 128)),
    "thin": ((2**26, 3), "float16", (2**22, 3)),
    "sub-byte": ((8192, 14336), "int4", (2048, 14336)),
    "over 2 GiB": ((128256, 8192), "float32", (1024, 8192)),
    "over 2**32 elements": ((2**32 + 2**25,), "int8", (2**25,)),
}


@pytest.fixture(scope="module")
def compiled():
    if not (COMPILER / "installed").exists():
        missing("the CUDA compiler", "run `make cuda-compiler`")
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(COMPILER)]),
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    }
    command = [sys.executable, "-m", "tests.devices.h100", json.dumps(KINDS)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("kind", KINDS)
def test_no_program_needs_temporary_memory_or_another_device(compiled, kind):
    programs = compiled[kind]
    assert programs.keys() | {"reinterpret"} == {function.__name__ for function in transfers.PROGRAMS}
    assert {name: found["collectives"] for name, found in programs.items() if found["collectives"]} == {}
    assert {name: found["temporary"] for name, found in programs.items() if found["temporary"] > MIB} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_under_construction_is_changed_in_place(compiled, kind):
    for name in compiled[kind].keys() & {"put_part", "reinterpret"}:
        assert compiled[kind][name]["new"] < MIB, name


def test_a_shared_loads_sum_is_one_collective(compiled):
    assert compiled["sum"]["collectives"] == ["all-reduce"] and compiled["sum"]["temporary"] < MIB


def test_the_compiler_reports_temporary_memory_where_there_is_some(compiled):
    assert compiled["control"]["temporary"] >= 64 * MIB
