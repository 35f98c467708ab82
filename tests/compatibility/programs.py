"""Functions that run under either release, and so use only what both have."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxckpt
from tests.frozen import trees
from tests.strategies import assert_same

LOSSES = {1: 0.9, 2: 0.1, 3: 0.8, 4: 0.7, 5: 0.6, 6: 0.05, 7: 0.5, 8: 0.4, 9: 0.3}


def release():
    """The version, and the checkouts that the package and its native engine come from."""
    from jaxckpt import _native

    return jaxckpt.__version__, [Path(module.__file__).parents[1] for module in (jaxckpt, _native)]


def set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)


def call(name, *arguments, **keywords):
    return getattr(jaxckpt, name)(*arguments, **keywords)


def everything(value=3.0):
    """Every kind of node, array and spec in the format."""
    parts = {name: getattr(trees, name)() for name in ("nodes", "arrays", "sharded", "blocks")}
    return parts | {"objects": trees.objects(value)}


def save_everything(path, overwrite=False, **options):
    options = jaxckpt.Options(**options)
    jaxckpt.save(path, everything(), metadata=trees.METADATA, overwrite=overwrite, options=options)


def check_everything(path, **options):
    options = jaxckpt.Options(**options)
    jaxckpt.verify(path, options=options)
    assert jaxckpt.inspect(path).metadata == trees.METADATA
    loaded = jaxckpt.load(path, options=options)
    assert repr(loaded["nodes"]) == repr(trees.nodes())
    assert_same([loaded["arrays"], loaded["blocks"]], [trees.arrays(), trees.blocks()])
    for name, expected in trees.sharded().items():
        found = loaded["sharded"][name]
        assert (found.sharding, jax.typeof(found)) == (expected.sharding, jax.typeof(expected))
        assert_same(found, expected)
    objects = jaxckpt.load(path, {"objects": trees.objects(0.0)}, select="objects")["objects"]
    assert objects["config"] == trees.Config(3, "name 3.0") and objects["function"] is np.tanh
    assert objects["module"].head is objects["module"].embed and (objects["module"].head[...] == 3).all()
    assert objects["box"].names == ("data", None) and (objects["box"].value == 3).all()


def state(step):
    mesh = jax.make_mesh((8,), ("x",))
    w = jax.device_put(np.arange(16, dtype=np.float32) + step, jax.NamedSharding(mesh, jax.P("x")))
    return {"step": step, "w": w}


def train(directory, until, saving=None, **settings):
    """Resume, and save each step up to `until`. Returns the step resumed from, and the steps now kept."""
    with jaxckpt.CheckpointManager(directory, best_by="loss", **settings) as manager:
        found, last = manager.resume(state(0))
        assert_same(found, state(last or 0))
        for step in range((last or 0) + 1, until + 1):
            manager.save(step, state(step), metrics={"loss": LOSSES[step]}, **saving or {})
    return last, check_run(directory)


def check_run(directory):
    """Load each step and its metrics. Returns their numbers."""
    manager = jaxckpt.CheckpointManager(directory, best_by="loss")
    for step in manager.steps():
        assert_same(manager.load(step), state(step))
        assert manager.metrics(step)["loss"] == LOSSES[step]
    assert manager.best_step() == min(manager.steps(), key=LOSSES.get)
    return manager.steps()


def manage(directory, method, *arguments, **keywords):
    with jaxckpt.CheckpointManager(directory) as manager:
        return getattr(manager, method)(*arguments, **keywords)


def killed_before_commit(directory, step, remains):
    """Make `remains` what a job would leave of `directory` if it died with this step's data written."""
    link = os.link

    def copy_then_link(source, target, **keywords):
        if os.fspath(target).endswith(f"{step}/manifest.msgpack"):
            shutil.copytree(directory, remains)
        link(source, target, **keywords)

    with mock.patch.object(os, "link", copy_then_link):
        manage(directory, "save", step, state(step), metrics={"loss": LOSSES[step]})


def spread(step):
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
    w = jax.make_array_from_callback((8,), sharding, lambda index: np.arange(8, dtype=np.int32)[index] + step)
    return {"w": w, "table": np.full(3, step), "row": jaxckpt.PerProcess(step + jax.process_index())}


def strand(directory, folders):
    """Upload step 1, and end with step 2 only in each process's local folder."""
    manager = jaxckpt.CheckpointManager(directory, local=folders[jax.process_index()])
    manager.save(1, spread(1))
    manager.wait()
    with mock.patch.object(os, "link", side_effect=OSError(errno.EACCES, "refused")):
        manager.save(2, spread(2), metrics={"loss": 2}, files={"note": "text"})
        with contextlib.suppress(jaxckpt.CheckpointError):
            manager.close()


def resume_spread(directory, folders):
    with jaxckpt.CheckpointManager(directory, local=folders[jax.process_index()]) as manager:
        found, step = manager.resume(spread(0))
    assert found["row"].value == step + jax.process_index() and found["table"].tolist() == [step] * 3
    return step
