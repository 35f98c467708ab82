"""A step from before the state changed is migrated, and any other step is loaded as it is."""

import gc
import json
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import CorruptCheckpointError, MismatchError, Options, Stateful
from jaxckpt.loading.api import Resuming, load_from, migrations_of
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.storage.locate import open_store
from tests.cluster import Cluster
from tests.rig import mesh_of, on, ramp


def resume(path, like, migrate=None, init=None, options=Options(), **args):  # noqa: B008
    resuming = Resuming(migrations_of(migrate, like), init)
    return load_from(open_store(path, options), like, args, options, None, resuming)


def never():
    raise AssertionError("init was called")


def test_a_migration_is_used_only_for_a_step_that_does_not_fit(tmp_path):
    migrate = {"rename": {"old": "new"}, "transform": {"new": np.negative}}
    jaxckpt.save(tmp_path / "1", {"old": np.ones(2)})
    jaxckpt.save(tmp_path / "2", {"new": np.ones(2)})
    assert resume(tmp_path / "1", {"new": np.zeros(2)}, migrate, never)["new"].tolist() == [-1, -1]
    assert resume(tmp_path / "2", {"new": np.zeros(2)}, migrate, never)["new"].tolist() == [1, 1]


def test_migrations_are_tried_in_order_with_the_calls_own_arguments(tmp_path):
    jaxckpt.save(tmp_path, {"w": np.ones((2, 3)), "data": 1})
    migrate = [
        {"rename": {"absent": "w"}},
        {"transform": {"w": np.ravel}},  # which is found not to fit only once it has been read
        {"transform": {"w": np.transpose}},
        {"transform": {"w": never}},
    ]
    assert resume(tmp_path, {"w": np.zeros((3, 2))}, migrate, select="w")["w"].tolist() == [[1, 1]] * 3
    with pytest.raises(
        MismatchError, match=r"(?s)wanted float64\[3, 2\].*migrate\[0\].*absent.*migrate\[1\]"
    ):
        resume(tmp_path, {"w": np.zeros((3, 2))}, migrate[:2], select="w")


@pytest.mark.parametrize(
    ("like", "suggested"),
    [
        ({"new": {"w": np.zeros(2)}}, {"rename": {"old": "new"}}),
        ({"old": {"w": np.zeros(2, "float32")}}, {"cast": True}),
        ({"old": {"w": np.zeros(3)}}, {"resize": "old/w"}),
        ({"old": {"w": np.zeros(2)}, "more": 1}, {"partial": True}),
    ],
)
def test_a_mismatch_suggests_a_migration_that_works(tmp_path, like, suggested):
    jaxckpt.save(tmp_path, {"old": {"w": np.ones(2)}})
    with pytest.raises(MismatchError) as raised:
        resume(tmp_path, like)
    assert f"pass migrate={suggested}.".replace("'", '"') in raised.value.remedy
    assert raised.value.remedy.count("=") == raised.value.remedy.count("migrate=")
    resume(tmp_path, like, suggested)


def test_a_slim_step_that_lacks_what_is_asked_for_says_that_it_is_slim(tmp_path):
    state = {"params": np.ones(2), "adam": np.ones(2)}
    with jaxckpt.CheckpointManager(tmp_path, keep_every=1, slim="params") as manager:
        for step in (1, 2):
            manager.save(step, state)
    with pytest.raises(MismatchError, match=r'(?s)adam .*is slim.*a whole step.*select="!adam"') as raised:
        manager.load(1, state)
    assert raised.value.leaf == "adam"
    assert manager.load(1, state, select="!adam").keys() == state.keys()
    with pytest.raises(MismatchError, match=r"(?s)matches no saved leaf.*is slim"):
        jaxckpt.load_async(tmp_path / "1", select="adam").wait()
    with pytest.raises(MismatchError) as raised:
        manager.load(2, state | {"new": 1})
    assert "is slim" not in raised.value.remedy


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize(("rate", "momentum"), [(0.1, 0.9), (optax.constant_schedule(0.1), None)])
def test_another_optimizer_is_not_taken_for_a_renamed_one(tmp_path, in_module, rate, momentum):
    def create(tx):
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        params = nnx.to_pure_dict(nnx.state(model))
        return {
            "model": model,
            "opt": nnx.Optimizer(model, tx, wrt=nnx.Param) if in_module else tx.init(params),
        }

    jaxckpt.save(tmp_path, create(optax.adam(0.1)))
    like = create(optax.sgd(rate, momentum))
    with pytest.raises(MismatchError) as raised:
        resume(tmp_path, like)
    assert "rename" not in raised.value.remedy
    resume(tmp_path, like, json.loads(re.search(r'migrate=(\{"select".*\})', raised.value.remedy)[1]))


def test_a_new_optimizer_starts_from_init(tmp_path):
    def create(tx, seed):
        model = nnx.Linear(2, 3, rngs=nnx.Rngs(seed))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    def init():
        return create(optax.adagrad(0.1), 2)

    jaxckpt.save(tmp_path, old := create(optax.adam(0.1), 1))
    expected = jax.tree.leaves({**init(), "model": old["model"]})
    for migrate in ({"partial": True}, {"select": "model"}):
        found = resume(tmp_path, nnx.eval_shape(init), migrate, init)
        assert [x.tolist() for x in jax.tree.leaves(found)] == [x.tolist() for x in expected]
    with pytest.raises(MismatchError, match="abstract in `like`"):
        resume(tmp_path, nnx.eval_shape(init), {"partial": True})


def test_init_gives_the_rest_of_a_resized_leaf_and_takes_the_shardings_of_like(tmp_path):
    jaxckpt.save(tmp_path, {"w": jnp.ones(4)})
    spread, made = on(mesh_of(x=4), ramp(8), "x"), []

    def init():
        state = {"w": jnp.full(8, 7.0), "new": jnp.full(8, 9.0), "step": 0, "key": jax.random.key(3)}
        made.append(weakref.ref(state["w"]))
        return state

    struct = jax.ShapeDtypeStruct((8,), "float32", sharding=spread.sharding)
    like = jax.eval_shape(init) | {"w": struct, "new": struct}
    made.clear()
    found = resume(tmp_path, like, {"partial": True, "resize": "w"}, init)
    assert (found["w"].tolist(), found["new"].tolist()) == ([1] * 4 + [7] * 4, [9] * 8)
    assert found["w"].sharding == found["new"].sharding == spread.sharding
    assert found["step"] == 0 and found["key"] == jax.random.key(3)
    gc.collect()
    assert [alive() for alive in made] == [None]


def test_an_initial_state_that_refers_to_itself_is_freed_by_the_load(tmp_path):
    jaxckpt.save(tmp_path, {"w": jnp.ones(2)})
    made = []

    class Model(nnx.Module):
        def __init__(self):
            self.w, self.new, self.itself = nnx.Param(jnp.zeros(2)), nnx.Param(jnp.zeros(2)), self
            made.append(weakref.ref(self))

    with gc_paused():
        resume(
            tmp_path, {"w": jnp.ones(2), "new": jax.ShapeDtypeStruct((2,), "f4")}, {"partial": True}, Model
        )
        assert [alive() for alive in made] == [None]


@pytest.mark.parametrize("state", [{}, {"new": jnp.ones(3)}, {"new": jnp.ones(2, int)}])
def test_an_init_that_differs_from_like_is_refused(tmp_path, state):
    jaxckpt.save(tmp_path, {"step": 1})
    like = {"step": 0, "new": jax.ShapeDtypeStruct((2,), "float32")}
    with pytest.raises(MismatchError, match=r"new +not loaded, and `init\(\)`"):
        resume(tmp_path, like, {"partial": True}, lambda: state)


def test_a_function_that_raises_is_named_and_sets_no_state(tmp_path):
    jaxckpt.save(tmp_path, {"old": np.ones(2), "rng": Stateful(np.random.default_rng(1))})
    like = {"new": np.zeros(2), "rng": Stateful(np.random.default_rng(2))}
    with pytest.raises(ZeroDivisionError, match="`rename` on old"):
        resume(tmp_path, like, [{"rename": lambda _: 1 / 0}, {"partial": True}])
    assert like["rng"].obj.random() == np.random.default_rng(2).random()


def test_damage_is_not_a_reason_to_migrate(tmp_path):
    jaxckpt.save(tmp_path, {"w": np.ones(2), "step": 1})
    next(tmp_path.glob("data-*/packs/*")).write_bytes(bytes(16))
    with pytest.raises(CorruptCheckpointError):
        resume(tmp_path, {"w": np.zeros(2), "step": 0}, {"select": "step"})


@pytest.mark.parametrize(
    "migrate", [never, "partial", [None], {"old": "new"}, {"options": None}, {"cast": "x"}]
)
def test_a_wrong_migrate_is_refused_before_it_is_needed(migrate):
    with pytest.raises(TypeError, match=r"`migrate`|`cast`"):
        migrations_of(migrate, {})


def migrate_together(path):
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    init = jax.jit(
        lambda: {"w": jnp.zeros((8, 2)), "new": jnp.full(8, 3.0)},
        out_shardings=jax.NamedSharding(mesh, jax.P()),
    )
    migrate = [{"transform": {"w": f}, "partial": True} for f in (np.ravel, np.transpose)]
    found = [resume(path, init.eval_shape(), migrate, init, Options(share_reads=on)) for on in (False, True)]
    return [float(x.sum()) for tree in found for x in tree.values()]


def test_several_processes_migrate_alike(tmp_path):
    jaxckpt.save(tmp_path, {"w": jnp.ones((2, 8))})
    with Cluster(2) as cluster:
        assert cluster.run(migrate_together, tmp_path) == [[24, 16, 24, 16]] * 2


@pytest.mark.parametrize("local", [False, True])
def test_a_run_whose_optimizer_changed_resumes_at_every_restart(tmp_path, local):
    def init():
        return {"weights": jnp.zeros(2), "momentum": jnp.full(2, 5.0)}

    jaxckpt.save(tmp_path / "run/1", {"params": jnp.ones(2), "adam": jnp.ones(2)})
    migrate = {"rename": {"params": "weights"}, "partial": True}
    for step in (1, 2, 3):
        with jaxckpt.CheckpointManager(
            tmp_path / "run", local=tmp_path / "local" if local else None
        ) as manager:
            state, found = manager.resume(jax.eval_shape(init), init=init, migrate=migrate)
            assert (found, state["weights"][0], state["momentum"][0]) == (step, step, step + 4)
            manager.save(step + 1, jax.tree.map(lambda x: x + 1, state))
