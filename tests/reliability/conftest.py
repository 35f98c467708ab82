"""The victim, a quick folder to work in, and the table of counts that ends a run."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.needs import missing
from tests.reliability.checker import SOAK, counts
from tests.reliability.scenarios import SCENARIOS
from tests.reliability.victim import Victim


@pytest.fixture(scope="session")
def victim(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("faults are injected through Linux's LD_PRELOAD")
    if not shutil.which("cc"):
        missing("a C compiler", "install gcc or clang")
    victim = Victim(tmp_path_factory.mktemp("victim"))
    yield victim
    victim.close()


@pytest.fixture
def own_victim(victim):
    """A victim that no other test has used or will use."""
    victim.renew()
    yield victim
    victim.renew()


@pytest.fixture
def root():
    """An empty folder, in memory where there is such a place, since these tests sync thousands of files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder).resolve()


@pytest.fixture(params=SCENARIOS, ids=lambda scenario: scenario.name)
def scenario(request):
    return request.param


def pytest_collection_modifyitems(items):
    """Rewinding and slimming hardly involve the engine, so only a soak tries them on both."""

    def is_second_engine(item):
        ours = item.path.parent == Path(__file__).parent
        return ours and "tensorstore" in item.name and ("rewind" in item.name or "slimming" in item.name)

    items[:] = [item for item in items if SOAK or not is_second_engine(item)]


def pytest_terminal_summary(terminalreporter):
    if counts:
        terminalreporter.section("faults tried")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:>9,}  {name}")
