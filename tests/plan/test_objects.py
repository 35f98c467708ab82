"""The number of files that a save makes, and the warning when they are many."""

import logging

import numpy as np
import pytest

import jaxckpt
from bench.scale import PROCESSES, model
from jaxckpt import Options
from jaxckpt.format import layout
from jaxckpt.format.nodes import Value
from jaxckpt.plan import writes
from jaxckpt.plan.writes import count_objects, files, shares, warn_if_many
from jaxckpt.saving.plan import Array, plan_save
from jaxckpt.storage.locate import open_store

MIB = 2**20


@pytest.fixture(scope="module")
def grids():
    """A 70B model with Adam, in 8 replicas over 128 processes."""
    return model(replicas=8)[1]


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(writes, "_warned", False)


@pytest.mark.parametrize(
    ("pack_below", "largest_pack"), [(MIB, 16 * MIB), (16 * MIB, 64 * MIB), (2**30, 2**28)]
)
def test_the_estimate_is_near_what_the_plan_makes(grids, pack_below, largest_pack):
    packed = [grid.chunk_bytes < pack_below for grid in grids]
    planned = files(zip(range(len(grids)), shares(grids, 77, PROCESSES), packed), largest_pack)
    estimate = count_objects(grids, PROCESSES, pack_below, largest_pack)
    assert estimate == pytest.approx(PROCESSES * len(list(planned)), rel=0.1)


def test_many_files_are_warned_of_once_with_the_remedy(grids, caplog):
    with caplog.at_level(logging.WARNING, "jaxckpt"):
        warn_if_many(grids, PROCESSES, 16 * MIB, 64 * MIB)
        assert not caplog.messages
        for _ in range(2):
            warn_if_many(grids, PROCESSES, MIB, 16 * MIB)
    [message] = caplog.messages
    assert "about 156,470 files" in message
    assert "Options(pack_below=16 * 2**20) it would make about 11,012" in message


def test_the_replicated_70b_plan_makes_under_20_000_objects_in_a_bucket_when_packed(s3):
    options = Options(pack_below=16 * MIB, memory_limit=2**32)
    arrays = [Array([str(n)], info, grid) for n, (info, grid) in enumerate(zip(*model(replicas=8)))]
    store, attempt = open_store(s3.url, options), layout.new_attempt()
    for process in (0, 77):
        plan = plan_save(Value(None), None, arrays, len(arrays), store, options, process, PROCESSES)
        assert 5_000 < PROCESSES * (len(plan.keyed(attempt)) + len(plan.documents(attempt))) < 20_000


def test_a_save_warns_with_its_count(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writes, "MANY", 15)
    with caplog.at_level(logging.WARNING, "jaxckpt"):
        jaxckpt.save(tmp_path / "packed", [np.ones(3)] * 10)
        assert not caplog.messages
        jaxckpt.save(tmp_path / "apart", [np.ones(3)] * 10, options=Options(pack_below=0))
    [message] = caplog.messages
    assert "about 20 files" in message and "pack_below" in message
