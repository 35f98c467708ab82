"""When JAX changes a private function, that is logged once and the public route gives the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxckpt
from jaxckpt import Options
from jaxckpt.devices import jax_internals
from tests.accelerator import accelerators
from tests.rig import mesh_of, on, ramp

PROBES = ("_probe_arrays", "_probe_value", "_probe_capsules", "_probe_copy", "_probe_put")


@pytest.fixture(autouse=True)
def probed_afresh():
    yield
    jax_internals._works.cache_clear()
    jax_internals._aval_and_put.cache_clear()


def test_this_jax_has_every_shortcut():
    assert all(jax_internals._works(getattr(jax_internals, probe)) for probe in PROBES)


def test_a_changed_signature_is_logged_once_and_loads_go_on(tmp_path, monkeypatch, caplog):
    jaxckpt.save(tmp_path, [jnp.arange(4), jnp.arange(5)])
    jax_internals._works.cache_clear()
    monkeypatch.setattr(jax_internals, "_aval_and_put", lambda *_: (None, lambda aval, sharding: None))
    assert jaxckpt.load(tmp_path)[1].tolist() == list(range(5))
    monkeypatch.undo()
    [record] = caplog.records
    assert "batched_device_put" in record.getMessage() and "TypeError" in record.getMessage()


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
def test_the_public_routes_give_the_same_as_the_shortcuts(tmp_path, monkeypatch, count):
    mesh, options = mesh_of([5, 2, 7, 0], AxisType.Explicit, x=2, y=2), Options(memory_limit=2**18)
    with jax.default_device(jax.devices()[3]):
        elsewhere = jnp.arange(3)
    with jax.enable_x64(True):
        wide = jnp.asarray(2.0**60 + 2**10)
    tree = [
        on(mesh, ramp(256, 64), "y"),
        on(mesh, ramp(4, 4), "y", "x", memory_kind="pinned_host"),
        on(mesh, jnp.full(4, 2.0), "x"),
        on(mesh, ramp(0, 4), None, "x"),
        jnp.asarray(1),
        jnp.ones((256, 64)),
        elsewhere,
        jax.device_put(ramp(3, dtype=jnp.int4), jax.devices()[1]),
    ]

    def facts(path, tree):
        with accelerators(count):
            jaxckpt.save_async(path, tree, options=options).wait()
            loaded = jaxckpt.load(path, tree, options=options)
        return [(jax.typeof(x), x.sharding, x.committed, np.asarray(x).tobytes()) for x in loaded]

    def both(path):
        with jax.set_mesh(mesh):
            narrow = facts(path / "narrow", tree)
        with jax.enable_x64(True):
            return narrow + facts(path / "wide", [wide])

    quick = both(tmp_path / "quick")
    for probe in PROBES:
        monkeypatch.setattr(jax_internals, probe, lambda sample: False)
    assert both(tmp_path / "public") == quick
