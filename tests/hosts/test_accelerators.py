"""Saves from several processes, each with simulated accelerators."""

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options, PerProcess
from jaxckpt.reporting import events
from tests.accelerator import accelerators
from tests.hosts.trees import ramp, spread

W = ramp(768, 1024)


def save(path, snapshot):
    """Returns the pinned memory that is still in use once this process has written its share."""
    tree = {
        "sharded": spread(W, ("data", "model")),
        "replicated": spread(W + 1, ()),
        "compared": [jax.device_put(W[:128] + n) for n in range(4)],
        "own": PerProcess(jax.device_put(W[0] + jax.process_index())),
    }
    held, options = [], Options(snapshot=snapshot, memory_limit=2**26)

    def look(event):
        if event.name == "sync":
            held.append(gpus.pool.used)

    with accelerators(2**30) as gpus, events.listening(look):
        handle = jaxckpt.save_async(path, tree, options=options)
        for leaf in (tree["sharded"], tree["replicated"], *tree["compared"], tree["own"].value):
            leaf.delete()
        handle.wait()
        loaded = jaxckpt.load(path, plain=True)
    for name, value in (("sharded", W), ("replicated", W + 1)):
        for shard in loaded[name].addressable_shards:
            np.testing.assert_array_equal(shard.data, value[shard.index])
    np.testing.assert_array_equal(loaded["compared"], [W[:128] + n for n in range(4)])
    np.testing.assert_array_equal(loaded["own"], W[0] + jax.process_index())
    return held


@pytest.mark.parametrize("snapshot", ["auto", "host"])
def test_every_kind_of_array_returns_and_no_snapshot_outlives_its_part_of_the_limit(pair, tmp_path, snapshot):
    assert pair.run(save, tmp_path, snapshot) == [[0], [0]]
