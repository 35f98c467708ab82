"""A Stateful is saved as its state, and gets a saved one only from a load that has wholly succeeded."""

import collections
import dataclasses
import itertools

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CorruptCheckpointError, MismatchError, PerProcess, Stateful, UnsupportedTypeError
from tests.cluster import Cluster
from tests.rig import mesh_of, on, ramp


def dataset(seed=0):
    return grain.MapDataset.range(100).shuffle(seed).to_iter_dataset(grain.ReadOptions(0, 0)).map(int)


def loader(seed=0):
    sampler = grain.samplers.IndexSampler(100, shuffle=True, seed=seed)
    return grain.DataLoader(
        data_source=list(range(100)), sampler=sampler, read_options=grain.ReadOptions(0, 0)
    )


def mixed(seed=0):
    parts = [
        grain.MapDataset.range(i * 9, i * 9 + 9).to_iter_dataset(grain.ReadOptions(0, 0)) for i in range(4)
    ]
    return grain.experimental.WindowShuffleIterDataset(grain.IterDataset.mix(parts), window_size=4, seed=seed)


def take(iterator, count=5):
    return list(itertools.islice(iterator, count))


class Holder:
    def __init__(self, state):
        self.state, self.calls = state, 0

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state, self.calls = state, self.calls + 1


def damage(step):
    (pack,) = step.glob("data-*/packs/0-0")
    pack.write_bytes(bytes(pack.stat().st_size))


@pytest.mark.parametrize("source", [dataset, loader, mixed])
def test_a_grain_iterator_goes_on_from_where_it_was_at_the_call(tmp_path, source):
    iterator, fresh = iter(source()), iter(source())
    take(iterator)
    state = iterator.get_state()
    handle = jaxckpt.save_async(tmp_path, {"data": Stateful(iterator), "w": jnp.ones(2)})
    following = take(iterator)
    handle.wait()
    like = {"data": Stateful(fresh), "w": jnp.zeros(2)}
    assert jaxckpt.load(tmp_path, like)["data"] is like["data"]
    assert take(fresh) == following
    assert jaxckpt.load(tmp_path)["data"] == state


@pytest.mark.parametrize("kind", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_a_numpy_generator_goes_on_alike(tmp_path, kind):
    rng, fresh = (np.random.Generator(getattr(np.random, kind)(seed)) for seed in (1, 2))
    rng.integers(9, dtype="uint32")  # which leaves half of a draw for the next
    jaxckpt.save(tmp_path / "a", {"rng": Stateful(rng)})
    jaxckpt.load(tmp_path / "a", {"rng": Stateful(fresh)})
    assert (
        fresh.integers(2**32, size=9, dtype="uint32").tolist()
        == rng.integers(2**32, size=9, dtype="uint32").tolist()
    )
    with pytest.raises(ValueError, match="Stateful at `rng`"):
        jaxckpt.load(tmp_path / "a", {"rng": Stateful(np.random.Generator(np.random.PCG64DXSM()))})
    with pytest.raises(UnsupportedTypeError, match=r"jaxckpt\.Stateful"):
        jaxckpt.save(tmp_path / "b", {"rng": rng})


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (Stateful(np.random.Generator(np.random.MT19937())), "Make it as `np.random.Generator(MT19937())`"),
        ({"seed": 1}, "something other than a Generator"),
        (7, "something other than a Generator"),
    ],
)
def test_a_generator_of_another_kind_is_named_before_any_state_is_set(tmp_path, saved, words):
    jaxckpt.save(tmp_path / "1", {"first": Stateful(Holder(1)), "rng": saved})
    like = {"first": Stateful(first := Holder(0)), "rng": Stateful(np.random.default_rng())}
    with pytest.raises(MismatchError) as raised:
        jaxckpt.load(tmp_path / "1", like)
    assert "The Stateful at `rng` is a Generator of PCG64" in str(raised.value) and words in str(raised.value)
    assert (raised.value.leaf, first.calls) == ("rng", 0)
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        assert manager.resume(like, migrate={"select": "!rng"}) == (like, 1)
    assert first.state == 1


class Sampler:
    """It has the methods of PyTorch's objects, and like them gives out its own containers."""

    def __init__(self, *seen):
        self.state = collections.OrderedDict(seen=list(seen))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state["seen"][:] = state["seen"]
        assert min(self.state["seen"], default=0) >= 0


def test_state_dict_is_used_and_an_object_that_fails_half_way_is_put_back(tmp_path):
    jaxckpt.save(tmp_path, [Stateful(Sampler(1, 2)), Stateful(Sampler(-1))])
    like = [Stateful(Sampler()), Stateful(Sampler(7))]
    with pytest.raises(AssertionError, match="Stateful at `1`"):
        jaxckpt.load(tmp_path, like)
    assert [each.obj.state["seen"] for each in like] == [[], [7]]
    assert jaxckpt.load(tmp_path, like, select="0")[0].obj.state["seen"] == [1, 2]


def test_it_is_stored_exactly_as_the_plain_state_is(tmp_path):
    from jaxckpt.tree.describe import describe

    state = {"next": 3, "seen": [1, None], "buffer": np.ones(2)}
    assert describe([Stateful(Holder(state))]).root == describe([state]).root


@pytest.mark.parametrize("state", [{"buffer": np.ones(3), "open": [1, 2], "last": None}, {}, None, b"raw"])
def test_plain_state_may_have_changed_its_shape(tmp_path, state):
    jaxckpt.save(tmp_path, [Stateful(Holder(state))])
    jaxckpt.load(tmp_path, [Stateful(fresh := Holder({"buffer": np.ones(0), "open": [], "last": 1}))])
    np.testing.assert_equal(fresh.state, state)


def test_jax_arrays_and_classes_follow_the_objects_own_state(tmp_path):
    Moments = dataclasses.make_dataclass("Moments", ["mean"])
    jaxckpt.save(tmp_path, Stateful(Holder(Moments(jnp.asarray(ramp(8))))))
    spread = on(mesh_of(x=4), ramp(8) * 0, "x")
    jaxckpt.load(tmp_path, Stateful(fresh := Holder(Moments(spread))))
    assert (fresh.state.mean.sharding, fresh.state.mean.tolist()) == (spread.sharding, ramp(8).tolist())
    with pytest.raises(MismatchError, match="mean"):
        jaxckpt.load(tmp_path, Stateful(Holder(Moments(jnp.zeros(3)))))


def test_load_async_sets_it_in_wait_and_once(tmp_path):
    jaxckpt.save(tmp_path, [Stateful(Holder(1))])
    handle = jaxckpt.load_async(tmp_path, [Stateful(fresh := Holder(0))])
    handle._reading.result()
    assert fresh.calls == 0
    assert handle.wait() is handle.wait()
    assert (fresh.state, fresh.calls) == (1, 1)


def test_what_is_left_out_or_not_saved_is_not_set(tmp_path):
    jaxckpt.save(tmp_path, {"old": Stateful(Holder({"at": 1})), "w": 1})
    fresh = Holder({"at": 0})
    with pytest.raises(MismatchError, match=r"new/at +wanted, but not saved"):
        jaxckpt.load(tmp_path, {"new": Stateful(fresh), "w": 0})
    assert jaxckpt.load(tmp_path, {"new": Stateful(fresh), "w": 0}, partial=True)["new"].obj is fresh
    assert jaxckpt.load(tmp_path, {"old": Stateful(fresh), "w": 0}, select="w")["old"].obj is fresh
    assert fresh.calls == 0
    jaxckpt.load(tmp_path, {"new": Stateful(fresh), "w": 0}, rename={"old": "new"})
    assert fresh.state == {"at": 1}


def test_a_tree_that_cannot_be_built_sets_nothing(tmp_path):
    Broken = dataclasses.make_dataclass("Broken", [])
    jaxckpt.register(Broken, name="broken", encode=lambda _: 1, decode=lambda _: 1 / 0)
    jaxckpt.save(tmp_path, [Stateful(Holder(1)), Broken()])
    with pytest.raises(ZeroDivisionError):
        jaxckpt.load(tmp_path, [Stateful(fresh := Holder(0)), Broken()])
    assert fresh.calls == 0


def test_an_object_that_refuses_its_state_is_named_and_the_others_get_theirs_back(tmp_path):
    jaxckpt.save(tmp_path, {"a": Stateful(Holder(1)), "data": Stateful(iter(loader(1)))})
    with pytest.raises(ValueError, match="Stateful at `data`"):
        jaxckpt.load(tmp_path, {"a": Stateful(fresh := Holder(0)), "data": Stateful(iter(loader(2)))})
    assert fresh.state == 0


def test_resume_sets_only_the_state_of_the_step_that_it_returns(tmp_path):
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, {"data": Stateful(Holder(step)), "w": np.ones(4)})
    damage(tmp_path / "2")
    like = {"data": Stateful(fresh := Holder(0)), "w": np.zeros(4)}
    with pytest.raises(CorruptCheckpointError):
        jaxckpt.load(tmp_path / "2", like)
    with pytest.raises(CorruptCheckpointError, match="last good step is 1"):
        jaxckpt.CheckpointManager(tmp_path).resume(like)
    assert fresh.calls == 0
    assert jaxckpt.CheckpointManager(tmp_path).resume(like, fallback=True)[1] == 1
    assert (fresh.state, fresh.calls) == (1, 1)


def test_an_object_without_the_methods_is_refused_and_one_with_them_is_told_of_stateful(tmp_path):
    for wrong in (iter([1]), Holder, type("Half", (), {"get_state": dict})()):
        with pytest.raises(UnsupportedTypeError, match="`get_state` and `set_state`"):
            Stateful(wrong)
    with pytest.raises(UnsupportedTypeError, match="Wrap the iterator"):
        Stateful(dataset())
    with pytest.raises(UnsupportedTypeError, match=r"(?s)`data`.*jaxckpt\.Stateful"):
        jaxckpt.save(tmp_path / "a", {"data": iter(dataset())})
    assert not list(tmp_path.iterdir())


def save_steps(run):
    iterator, following = iter(dataset(jax.process_index())), {}
    with jaxckpt.CheckpointManager(run) as manager:
        for step in (1, 2):
            take(iterator, 1 + jax.process_index())
            manager.save(step, {"data": PerProcess(Stateful(iterator)), "own": PerProcess(np.ones(4))})
            following[step] = take(iterator)
    return following


def resume(run):
    iterator = iter(dataset(jax.process_index()))
    like = {"data": PerProcess(Stateful(iterator)), "own": PerProcess(np.zeros(4))}
    try:
        step = jaxckpt.CheckpointManager(run).resume(like)[1]
    except CorruptCheckpointError:
        step = None
    return step, take(iterator)


def load_grains(step):
    iterator = iter(dataset(jax.process_index()))
    jaxckpt.load(step, {"data": PerProcess(Stateful(iterator)), "own": ...})
    return take(iterator)


def test_each_process_gets_its_own_state_and_none_that_of_a_step_damaged_elsewhere(tmp_path):
    run, back = tmp_path / "run", tmp_path / "back"
    with Cluster(2) as cluster:
        following = cluster.run(save_steps, run)
        assert cluster.run(resume, run) == [(2, own[2]) for own in following]

        # As Orbax and Grain keep it, in a file for each process.
        (back / "0").mkdir(parents=True)
        handlers = '{"item_handlers": {"data": "grain.CheckpointHandler", "own": null}}'
        (back / "0/_CHECKPOINT_METADATA").write_text(handlers)
        jaxckpt.convert(run / "2", back / "2", format="orbax")
        assert (back / "2/data/process_1-of-2.json").exists()
        assert cluster.run(load_grains, back / "2") == [own[2] for own in following]
        with pytest.raises(MismatchError, match=r"no process_0-of-1\.json\. Grain saved it from 2"):
            load_grains(back / "2")
        like = {"data": PerProcess(Stateful(last := iter(dataset(1))), lambda states: states[-1]), "own": ...}
        jaxckpt.load(back / "2", like)
        assert take(last) == following[1][2]

        damage(run / "2")  # only process 0 reads that
        assert cluster.run(resume, run) == [(None, take(iter(dataset(seed)))) for seed in (0, 1)]


def test_a_generator_does_not_spawn_the_same_children_again(tmp_path):
    rng, fresh = np.random.default_rng(), np.random.default_rng()
    rng.spawn(2)
    jaxckpt.save(tmp_path, Stateful(rng))
    jaxckpt.load(tmp_path, Stateful(fresh))
    assert fresh.spawn(1)[0].random() == rng.spawn(1)[0].random() and fresh.random() == rng.random()
