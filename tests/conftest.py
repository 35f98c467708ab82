"""Gives every test eight CPU devices, seeded property tests, and a fixture for each engine."""

import gc
import os
from pathlib import Path

if os.environ.get("JAXCKPT_GPU", "dry-run") == "dry-run":
    os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin in every new process

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.servers"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SLOWEST_FIRST = ("hosts", "reliability", "manager", "compatibility", "examples", "test_demo.py", "storage")


def pytest_collection_modifyitems(items):
    """Quick files go last, so that workers end together. A folder stays whole, to share its clusters."""
    slow = [Path(__file__).parent / name for name in SLOWEST_FIRST]
    items.sort(key=lambda item: [not item.path.is_relative_to(path) for path in slow])


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # so that later collections skip the libraries that are now loaded
    gc.set_threshold(20_000)


@pytest.fixture(params=["native", "tensorstore"])
def engine(request):
    if request.param == "native":
        from tests.needs import need_native

        need_native()
    return request.param
