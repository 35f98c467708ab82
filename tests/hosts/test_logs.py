"""What a process logs about the others."""

from unittest import mock

import jax

import jaxckpt
from jaxckpt.devices.jax_internals import key_value_client
from jaxckpt.reporting import logs
from tests.test_logs import warnings_as_they_come


def one_comes_late(path):
    if jax.process_index():
        key_value_client().blocking_key_value_get("warned", 60_000)
        return jaxckpt.save(path, {"x": 1}) and None
    with mock.patch.object(logs, "STALL_SECONDS", 0.2), warnings_as_they_come() as warned:
        handle = jaxckpt.save_async(path, {"x": 1})
        try:
            return warned("waiting for another process")
        finally:
            key_value_client().key_value_set("warned", "yes")
            handle.wait()


def test_a_stall_on_another_process(pair, tmp_path):
    assert "in its compare phase" in pair.run(one_comes_late, tmp_path)[0]
