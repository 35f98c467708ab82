"""Orbax steps that lack an item, or whose one item is wanted under its name."""

import functools
import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from orbax.checkpoint import v1

import jaxckpt
from jaxckpt import CorruptCheckpointError, MismatchError
from tests.sources.reading import assert_same

TREE = {"w": np.ones(2)}


@pytest.fixture
def published(web):
    """A step whose optimizer was removed."""
    path = web.files.root / "c"
    v1.save_checkpointables(path, dict.fromkeys(["params", "optimizer"], TREE))
    shutil.rmtree(path / "optimizer")
    return path


def test_the_rest_loads_with_a_warning_unless_the_absent_item_is_wanted(published, web, caplog, tmp_path):
    for path in (published, f"{web.url}/c"):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "jaxckpt"):
            assert_same(jaxckpt.load(path), {"params": TREE})
        assert "lists optimizer, of which there is no file" in caplog.text
    both = {"params": TREE, "optimizer": TREE}
    for arguments in ({"select": "params"}, {"select": "!optimizer"}, {"like": {"params": TREE}}):
        assert_same(jaxckpt.load(published, **arguments), {"params": TREE})
    for arguments in ({"select": "optimizer"}, {"like": both}, {"like": both | {"optimizer": ...}}):
        with pytest.raises(MismatchError, match="optimizer"):
            jaxckpt.load(published, **arguments)


def test_convert_and_verify_raise_unless_the_absent_item_is_left_out(published, tmp_path):
    convert = functools.partial(jaxckpt.convert, published, tmp_path / "ours", overwrite=True)
    for call in (convert, functools.partial(jaxckpt.verify, published)):
        for select in (None, "*", "**/w", "*/w", "optimizer", "!params"):
            with pytest.raises(CorruptCheckpointError, match="lists optimizer, of which there is no file"):
                call(select=select)
        for select in ("params", "p*/w", "!optimizer", ["**/w", "!optimizer"]):
            call(select=select)
    with pytest.raises(CorruptCheckpointError, match='select="!optimizer"'):
        convert(rename={"": "all"}, select="all")
    convert(rename={"optimizer": None})
    assert_same(jaxckpt.load(tmp_path / "ours"), {"params": TREE})


@pytest.mark.parametrize("below", ["", "state", "state/inner", "inner"])
def test_a_leaf_from_a_custom_handler_is_not_dropped_or_called_damage(tmp_path, below):
    v1.save(path := tmp_path / "c", {"inner": TREE})
    described = json.loads((file := path / "state/_METADATA").read_text())
    keys = [{"key": key, "key_type": 2} for key in ("inner", "odd")]
    described["tree_metadata"]["odd"] = {"key_metadata": keys, "value_metadata": {"value_type": "Point"}}
    file.write_text(json.dumps(described))
    for call in (jaxckpt.verify, functools.partial(jaxckpt.convert, destination=tmp_path / "out")):
        with pytest.raises(CorruptCheckpointError, match="custom Orbax handler") as caught:
            call(path / below)
        assert "damaged" not in str(caught.value)
        call(path / below, select=f"!{caught.value.leaf}")
    assert len(jaxckpt.inspect(tmp_path / "out").leaves) == 1


@pytest.mark.parametrize("format", ["orbax", "flax"])
def test_keys_that_were_stored_as_text_fit_their_like(tmp_path, format):
    def make(value):
        return {"mass": {("mu", "tau"): jnp.full(2, value), ("e", 1): jnp.full(1, value)}, "by": {0.5: value}}

    if format == "orbax":
        ocp.PyTreeCheckpointer().save(tmp_path / "c", {**make(1.0), "box": {(1, 2): nnx.Param(jnp.ones(1))}})
        assert (
            jaxckpt.load(tmp_path / "c", {"box": {(1, 2): nnx.Param(jnp.zeros(1))}}, select="box")["box"][
                1, 2
            ][0]
            == 1
        )
    else:
        (tmp_path / "c").write_bytes(serialization.to_bytes(make(1.0)))
    np.testing.assert_equal(
        jax.device_get(jaxckpt.load(tmp_path / "c", make(0.0), select=["mass", "by"])),
        jax.device_get(make(1.0)),
    )


def test_an_incomplete_item_or_none_at_all_is_damage(published, web):
    (published / "params/_METADATA").unlink()
    for path in (published, f"{web.url}/c"):
        with pytest.raises(CorruptCheckpointError, match=r"params._METADATA is missing"):
            jaxckpt.load(path)
    shutil.rmtree(published / "params")
    with pytest.raises(CorruptCheckpointError, match="lists optimizer, params, of which there is no file"):
        jaxckpt.load(published)


def test_a_step_that_lists_googles_descriptor_still_loads_into_its_tree(tmp_path):
    v1.save(tmp_path / "c", TREE)
    step = json.loads((file := tmp_path / "c/_CHECKPOINT_METADATA").read_text())
    step["item_handlers"]["descriptor"] = "orbax.checkpoint.DescriptorHandler"
    file.write_text(json.dumps(step))
    assert_same(jaxckpt.load(tmp_path / "c"), {"state": TREE})
    assert_same(jaxckpt.load(tmp_path / "c", {"w": np.zeros(2)}), TREE)
    for select in (None, "!descriptor"):
        jaxckpt.verify(tmp_path / "c", select=select)


def test_one_resume_call_fits_a_one_item_run_and_the_steps_after_it(tmp_path):
    with ocp.CheckpointManager(tmp_path) as theirs:
        theirs.save(5, args=ocp.args.Composite(items=ocp.args.PyTreeSave(TREE)))
    for expected in (5, 6):
        with jaxckpt.CheckpointManager(tmp_path) as manager:
            state, step = manager.resume({"items": {"w": np.zeros(2)}})
            manager.save(step + 1, state)
        assert step == expected
        assert_same(state, {"items": TREE})


def test_the_items_name_is_optional_whatever_the_tree_holds(tmp_path):
    tree = {"params": TREE, "step": 3}
    blank = {"params": {"w": np.zeros(2)}, "step": 0}
    for name in ("params", "state"):
        v1.save_checkpointables(path := tmp_path / name, {name: tree})
        assert_same(jaxckpt.load(path, blank), tree)
        assert_same(jaxckpt.load(path, {name: blank}), {name: tree})
        assert_same(jaxckpt.load(path, {name: blank}, rename={"": name}), {name: tree})
        assert_same(jaxckpt.load(path, select=f"{name}/step"), {name: {"step": 3}})
    assert_same(jaxckpt.load(path, {"state": ...}), {"state": tree})
    # The bare tree has a `step` too, which must not pass for a partial fit.
    assert_same(jaxckpt.load(path, {"state": blank, "step": 9}, partial=True), {"state": tree, "step": 9})
    with pytest.raises(MismatchError, match=r"state/params/w +saved float64\[2\]"):
        jaxckpt.load(path, {"state": blank | {"params": {"w": np.zeros(5)}}})


def test_flax_0_8s_state_loads_into_a_module(tmp_path):
    saved = {"kernel": {"raw_value": jnp.full((2, 3), 7.0)}, "bias": {"raw_value": jnp.ones(3)}}
    ocp.PyTreeCheckpointer().save(tmp_path / "c", saved)
    model = jaxckpt.load(tmp_path / "c", nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    assert model(jnp.ones(2)).tolist() == [15, 15, 15]
