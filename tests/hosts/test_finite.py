"""A NaN that one process writes counts for the whole array."""

import jax
import numpy as np

import jaxckpt


def save_with_a_nan_on_the_last_process(path):
    last = jax.process_index() == jax.process_count() - 1
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    good, own = np.ones(jax.local_device_count(), np.float32), np.array([np.nan if last else 1], np.float32)
    tree = {
        "good": jax.make_array_from_process_local_data(sharding, good),
        "bad": jax.make_array_from_process_local_data(sharding, good * own),
        "own": jaxckpt.PerProcess([good, own]),
    }
    jaxckpt.save(path, tree)


def test_each_process_reports_what_it_wrote(trio, tmp_path):
    trio.run(save_with_a_nan_on_the_last_process, tmp_path)
    leaves = jaxckpt.inspect(tmp_path).leaves
    assert {path for path, leaf in leaves.items() if leaf.finite is not True} == {"bad", "own/2/1"}
    assert leaves["bad"].finite is leaves["own/2/1"].finite is False
