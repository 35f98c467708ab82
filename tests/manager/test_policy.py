import json
import math
from datetime import timedelta

import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import CheckpointManager
from jaxckpt.manager.due import Schedule
from jaxckpt.manager.policy import Policy, plain_metrics, step_number
from jaxckpt.storage.metrics import decode_metrics, encode_metrics

LOSSES = {10: 5.0, 20: 1.0, 30: math.nan, 40: 2.0, 50: None, 60: 9.0}


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [10, 20, 30, 40, 50, 60]),
        ({"keep_last": 2}, [50, 60]),
        ({"keep_every": 20}, [20, 40, 60]),
        ({"keep_every": 25}, [50, 60]),
        ({"keep_every": timedelta(minutes=25)}, [10, 40, 60]),
        ({"keep_best": 2}, [20, 40, 60]),
        ({"keep_best": 2, "best_mode": "max"}, [10, 60]),
        ({"keep_best": 9}, [10, 20, 40, 60]),
        ({"keep_best": 1, "keep_last": 2, "keep_every": 30}, [20, 30, 50, 60]),
    ],
)
def test_a_step_is_kept_if_any_rule_keeps_it(rules, kept):
    times = {step: step * 60.0 for step in LOSSES}
    assert sorted(Policy(best_by="loss", **rules).kept(times, LOSSES)) == kept


def test_ties_go_to_the_earlier_step_and_infinities_rank():
    scores = {3: 1.0, 1: 1.0, 2: math.inf, 4: -math.inf, 5: math.nan}
    assert Policy().ranked(scores) == [4, 1, 3, 2]
    assert Policy(best_mode="max").ranked(scores) == [2, 1, 3, 4]


def test_deleting_as_the_run_goes_keeps_the_same_timed_steps_as_deleting_at_its_end():
    policy = Policy(keep_every=timedelta(seconds=10))
    times = dict(enumerate(np.random.default_rng(0).exponential(4, 200).cumsum()))
    living = {}
    for step, time in times.items():
        living[step] = time
        living = {kept: times[kept] for kept in policy.kept(living, {})}
    assert set(living) == set(policy.kept(times, {}))


@pytest.mark.parametrize(
    "rules",
    [
        {"save_every": 0},
        {"save_every": None},
        {"save_every": 2.5},
        {"save_every": timedelta(0)},
        {"keep_last": 0},
        {"keep_last": True},
        {"keep_last": timedelta(hours=1)},
        {"keep_every": -1},
        {"keep_best": 2},
        {"best_by": min},
        {"best_mode": "lowest"},
    ],
)
def test_a_bad_rule_is_named(rules):
    with pytest.raises(ValueError, match=next(iter(rules))):
        CheckpointManager("unused", **rules)


def test_steps_are_whole_numbers_from_zero():
    assert [step_number(s) for s in (0, np.int64(3), jnp.int32(4))] == [0, 3, 4]
    for bad in (2.5, 2.0, "3", None, True, jnp.float32(1), jnp.arange(2)):
        with pytest.raises(TypeError, match="A step must be an integer"):
            step_number(bad)
    with pytest.raises(ValueError, match="at least 0"):
        step_number(-1)


def timed_run(paces, interval, *, shared):
    """The times of the saves, and the number of round trips."""
    now, trips, saves = 0.0, [], []
    schedule = Schedule(timedelta(seconds=interval), lambda: now)

    def share(decide):
        trips.append(now)
        return decide()

    for step, pace in enumerate(paces):
        now += pace
        if schedule.due(step, share if shared else None):
            schedule.saved()
            saves.append(now)
    return saves, len(trips)


def test_a_timed_schedule_counts_from_the_last_save():
    assert timed_run([4] * 10, 10, shared=False) == ([12, 24, 36], 0)


@pytest.mark.parametrize(
    "paces",
    [[0.01] * 100_000, [1e-4] * 30 + [0.1] * 10_000, [0.01] * 30_000 + [0.015] * 50_000],
    ids=["steady", "running ahead at first", "slowing down"],
)
def test_several_processes_rarely_consult_the_clock_and_still_save_on_time(paces):
    saves, trips = timed_run(paces, 100, shared=True)
    gaps = np.diff([0, *saves])
    assert len(gaps) >= 9
    assert 100 <= gaps.min() <= gaps.max() < 105
    assert trips < 120


def test_metrics_are_strict_json_and_return_exactly():
    given = {"a": jnp.bfloat16(0.5), "b": np.float32("nan"), "c": -math.inf, "tokens": np.int64(2**53 + 1)}
    data = encode_metrics(plain_metrics(given))
    assert json.loads(data) == {"a": 0.5, "b": "NaN", "c": "-Infinity", "tokens": 2**53 + 1}
    assert repr(decode_metrics(data)) == repr({"a": 0.5, "b": math.nan, "c": -math.inf, "tokens": 2**53 + 1})


@pytest.mark.parametrize("bad", [{"a": np.ones(2)}, {"a": "low"}, {"a": None}, {"a": 1j}, {1: 2.0}, 0.5])
def test_a_metric_that_is_no_named_number_is_refused(bad):
    with pytest.raises(TypeError, match="metric"):
        plain_metrics(bad)
