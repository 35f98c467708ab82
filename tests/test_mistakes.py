"""Slips that are easy to make are refused with their cause, and lose nothing."""

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest

import jaxckpt
from jaxckpt.storage.local import LocalStore
from tests.reliability.forgery import edited, packed


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_checkpoint_is_not_saved_on_top_of_a_run(tmp_path, overwrite):
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"w": 1})
    with pytest.raises(jaxckpt.CheckpointExistsError, match="steps of a run"):
        jaxckpt.save(tmp_path, {"w": 2}, overwrite=overwrite)
    jaxckpt.save(tmp_path / "final", {"w": 2})
    assert manager.steps() == [1]


def test_a_failed_save_leaves_the_folder_as_it_found_it(tmp_path, monkeypatch):
    def fail(*_):
        raise jaxckpt.StorageError("no sync")

    (tmp_path / "mine").mkdir()
    monkeypatch.setattr(LocalStore, "sync", fail)
    for name in ("mine", "new"):
        with pytest.raises(jaxckpt.StorageError):
            jaxckpt.save(tmp_path / name, np.ones(3))
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_a_step_saved_by_hand_with_leading_zeros_is_resumed_and_kept(tmp_path):
    jaxckpt.save(tmp_path / "000100", {"w": 1})
    with jaxckpt.CheckpointManager(tmp_path, keep_last=1) as manager:
        assert manager.resume({"w": 0}) == ({"w": 1}, 100)
        manager.save(101, {"w": 2})
    assert manager.steps() == [100, 101]


@pytest.mark.parametrize("which", ["latest", "best"])
def test_latest_or_best_as_a_folder_of_a_run_points_to_the_manager(tmp_path, which):
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match="Check the path"):
        jaxckpt.load(tmp_path / which)
    jaxckpt.save(tmp_path / "1", {"w": 1})
    with pytest.raises(jaxckpt.CheckpointNotFoundError, match=rf'CheckpointManager\(.*\)\.load\("{which}"\)'):
        jaxckpt.load(tmp_path / which)


def test_fallback_does_not_pass_a_step_from_a_later_release(tmp_path):
    for step in (1, 2):
        jaxckpt.save(tmp_path / str(step), {"w": step})
    manifest = tmp_path / "2/manifest.msgpack"
    manifest.write_bytes(packed(edited(msgpack.unpackb(manifest.read_bytes()), (("version",), 2))))
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Upgrade jaxckpt"):
        jaxckpt.CheckpointManager(tmp_path).resume({"w": 0}, fallback=True)


@pytest.mark.parametrize("transform", [None, {"tokens": np.copy}])
def test_a_cast_does_not_wrap_an_integer(tmp_path, transform):
    like = {"tokens": jnp.zeros(2, jnp.int32)}
    jaxckpt.save(tmp_path / "fits", {"tokens": np.array([-5, 2**31 - 1])})
    jaxckpt.save(tmp_path / "wraps", {"tokens": np.array([0, 2**40])})
    assert jaxckpt.load(tmp_path / "fits", like, cast=True, transform=transform)["tokens"][1] == 2**31 - 1
    with pytest.raises(jaxckpt.MismatchError, match="tokens holds 1099511627776, which does not fit int32"):
        jaxckpt.load(tmp_path / "wraps", like, cast=True, transform=transform)


def test_arguments_of_load_that_would_do_something_else(tmp_path):
    stats = jaxckpt.save(tmp_path, {"w": jnp.ones(3)})
    assert str(stats).startswith(f"Saved 12 B to {tmp_path} in ")
    with pytest.raises(TypeError, match="put the dtype there"):
        jaxckpt.load(tmp_path, {"w": jnp.ones(3)}, cast=jnp.bfloat16)
    with pytest.raises(TypeError, match="is the class dict"):
        jaxckpt.load(tmp_path, dict)
    with pytest.raises(ValueError, match="cannot run inside `jit`"):
        jax.eval_shape(lambda: jaxckpt.load(tmp_path))


def test_a_bare_array_that_eval_shape_hides_is_explained(tmp_path):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, wrap=lambda array: array):
            self.w = nnx.Param(jnp.ones(2))
            self.table = wrap(jnp.arange(2))
            self.masks = nnx.List([wrap(jnp.ones(2))])

    jaxckpt.save(tmp_path, {"model": Model()})
    with pytest.raises(jaxckpt.MismatchError, match=r"no place for model/table, model/masks/0\. .*nnx\.data"):
        jaxckpt.load(tmp_path, {"model": nnx.eval_shape(Model)})
    loaded = jaxckpt.load(tmp_path, {"model": nnx.eval_shape(lambda: Model(nnx.data))})
    assert loaded["model"].table.tolist() == [0, 1]


@pytest.mark.parametrize("to", [None, "numpy"])
def test_a_transform_of_everything_does_not_ruin_a_key(tmp_path, to):
    jaxckpt.save(tmp_path, {"w": jnp.ones((3, 2)), "rng": jax.random.split(jax.random.key(0), 3)})
    assert jaxckpt.load(tmp_path, to=to, transform={"**": lambda x: x[0]})["w"].shape == (2,)
    with pytest.raises(jaxckpt.MismatchError, match=r"turned the PRNG key rng into bfloat16\[3, 2\]"):
        jaxckpt.load(tmp_path, to=to, transform={"**": lambda x: x.astype(jnp.bfloat16)})
