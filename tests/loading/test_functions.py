"""The functions that a load takes: `to`, `reshard`, `transform` and `apply`, and many globs for them."""

import dataclasses
import functools
import re

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import MismatchError, Options, Part, PerProcess, Stateful
from jaxckpt.tree import patterns
from tests.cluster import Cluster
from tests.rig import mesh_of, on, ramp
from tests.tree.trips import Saved


def test_to_is_asked_about_each_array_under_its_new_path(tmp_path):
    mesh, asked = mesh_of(x=4), {}
    w = on(mesh_of(x=2), ramp(8, 4), "x")
    jaxckpt.save(tmp_path, {"old": {"w": w, "b": jnp.ones(4), "host": w}, "usual": w, "step": 3})
    targets = {"new/w": jax.NamedSharding(mesh, jax.P(None, "x")), "new/b": mesh, "new/host": "numpy"}

    def to(path, info):
        asked[path] = info
        return targets.get(path)

    found = jaxckpt.load(tmp_path, to=to, rename={"old": "new"})
    assert asked == {
        path.replace("old", "new"): info
        for path, info in jaxckpt.inspect(tmp_path).leaves.items()
        if info.shape
    }
    assert found["new"]["w"].sharding == targets["new/w"] and found["new"]["b"].sharding.mesh == mesh
    assert type(found["new"]["host"]) is np.ndarray
    assert found["usual"].sharding == jaxckpt.load(tmp_path)["usual"].sharding
    np.testing.assert_array_equal(found["new"]["w"], w)


def test_to_may_be_any_callable_or_hold_one_and_a_module_is_still_a_tree(tmp_path):
    @dataclasses.dataclass
    class Large:
        least: int

        def __call__(self, path, info):
            return "numpy" if info.nbytes >= self.least else None

    jaxckpt.save(tmp_path, {"model": (model := nnx.Linear(8, 2, rngs=nnx.Rngs(0)))})
    for to in (Large(64), functools.partial(Large(64)), {"model": lambda *leaf: Large(64)(*leaf)}):
        found = jaxckpt.load_async(tmp_path, to=to, plain=True).wait()["model"]
        assert type(found["kernel"]) is np.ndarray and isinstance(found["bias"], jax.Array)
    last = jax.devices()[-1]
    assert jaxckpt.load(tmp_path / "model", model, to=jax.tree.map(lambda _: last, model)).bias.device == last


def test_a_to_that_raises_or_returns_nonsense_is_named(tmp_path):
    jaxckpt.save(tmp_path, {"w": jnp.ones(2)})
    with pytest.raises(ZeroDivisionError, match="Raised by `to` on w"):
        jaxckpt.load(tmp_path, to=lambda path, info: 1 / 0)
    with pytest.raises(TypeError, match=r"to= gives P.* for w"):
        jaxckpt.load(tmp_path, to=lambda path, info: jax.P("x"))


@pytest.mark.parametrize("function", [jnp.asarray, np.asarray, jax.device_put, lambda x: x, lambda *x: x])
def test_a_function_of_arrays_in_to_is_told_how_it_is_called(tmp_path, function):
    jaxckpt.save(tmp_path, {"w": jnp.ones(2)})
    with pytest.raises((TypeError, ValueError), match=r"is called as to\(path, LeafInfo\)"):
        jaxckpt.load(tmp_path, to=function)


def test_an_abstract_like_keeps_its_reduced_axes(tmp_path):
    spec = jax.P("x", reduced={"y"})
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        jaxckpt.save(tmp_path, live := jax.reshard(jnp.ones(4), spec))
        like = jax.eval_shape(lambda: jax.reshard(jnp.ones(4), spec))
        assert jax.typeof(jaxckpt.load(tmp_path, like)) == jax.typeof(live)
    for found in (jaxckpt.load(tmp_path, like), jaxckpt.load(tmp_path, live, to=mesh)):
        assert found.sharding.spec == spec
    assert jaxckpt.load(tmp_path, like, to=mesh_of(x=2)).sharding.spec == jax.P("x")


def batches():
    return iter(grain.MapDataset.range(100).to_iter_dataset(grain.ReadOptions(0, 0)))


def save_own(path):
    index, data = jax.process_index(), batches()
    for _ in range(index + 3):
        next(data)
    own = {"seen": np.arange(index + 1), "rng": Stateful(np.random.default_rng(index))}
    jaxckpt.save(path, {"own": PerProcess(own), "data": PerProcess(Stateful(data)), "w": jnp.ones(2)})


def load_own(path, fails=None, options=None, **args):
    def last(values):
        return values[-1 - jax.process_index()] if jax.process_index() != fails else 1 / 0

    own, data = (
        {"seen": np.full(jax.process_index() + 1, 7), "rng": Stateful(rng := np.random.default_rng(9))},
        batches(),
    )
    like = {"own": PerProcess(own, last), "data": PerProcess(Stateful(data), last), "w": jnp.zeros(2)}
    if fails is not None:
        with pytest.raises(Exception, match="division by zero"):
            jaxckpt.load(path, like, options=options)
        return rng.random() == np.random.default_rng(9).random() and next(data) == 0
    found = jaxckpt.load(path, like, **args)["own"]
    assert found.reshard is last and found.value["rng"] is own["rng"]
    return found.value["seen"].tolist(), rng.random(), next(data)


def test_reshard_gives_each_process_its_value_when_their_number_has_changed(tmp_path):
    first, second, unset = (np.random.default_rng(seed).random() for seed in (0, 1, 9))
    save_own(tmp_path / "one")
    with Cluster(2) as cluster:
        cluster.run(save_own, tmp_path / "two")
        assert cluster.run(load_own, tmp_path / "two", None, None) == [([0], first, 3), ([0, 1], second, 4)]
        assert cluster.run(load_own, tmp_path / "one", 1, Options(share_reads=True)) == [True, True]
    for plain in (False, True):
        assert load_own(tmp_path / "two", plain=plain) == ([0, 1], second, 4)
    assert load_own(tmp_path / "two", select="w") == ([7], unset, 0)
    assert load_own(tmp_path / "two", fails=0)

    like = {"new": PerProcess(None, lambda values: np.concatenate([value["seen"] for value in values]))}
    for rename in ({"own": "new"}, lambda path: path.replace("own", "new")):
        assert jaxckpt.load(tmp_path / "two", like, rename=rename, select="new")["new"].value.tolist() == [
            0,
            0,
            1,
        ]
    with pytest.raises(ZeroDivisionError, match="`reshard` of the PerProcess at `own`"):
        jaxckpt.load(tmp_path / "two", {"own": PerProcess(0, lambda _: 1 / 0)}, select="own")
    with pytest.raises(MismatchError, match=r"(?s)saved by 2 processes, wanted by 1.*`reshard`"):
        jaxckpt.load(tmp_path / "two", {"own": PerProcess(0)}, select="own")
    with pytest.raises(TypeError, match="`reshard` takes a function"):
        PerProcess(0, reshard=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x[x == 3],
        lambda x: x[x < 3],
        lambda x: x[: x.argmax()],
        np.trim_zeros,
        np.unique,
        np.flatnonzero,
        lambda x: x if x.any() else x.astype(int),
    ],
)
def test_a_result_that_depends_on_the_values_is_refused_on_every_route(tmp_path, function):
    jaxckpt.save(tmp_path / "a", tree := {"w": np.arange(1.0, 5.0)})
    for call in (
        lambda: jaxckpt.convert(tmp_path / "a", tmp_path / "b", transform={"w": function}),
        lambda: jaxckpt.export(tmp_path / "b.safetensors", tree, transform={"w": function}),
        lambda: jaxckpt.load(tmp_path / "a", rename=lambda path: Part(path, apply=function)),
    ):
        with pytest.raises(MismatchError, match="must not depend on the values"):
            call()
    np.testing.assert_array_equal(
        jaxckpt.load(tmp_path / "a", transform={"w": function})["w"], function(tree["w"])
    )


def test_a_function_may_empty_a_leaf_whatever_its_values(tmp_path):
    jaxckpt.save(tmp_path / "a", {"w": np.ones((4, 2))})
    jaxckpt.convert(tmp_path / "a", tmp_path / "b", transform={"w": lambda x: x[:0]})
    assert jaxckpt.load(tmp_path / "b")["w"].shape == (0, 2)


def test_parts_on_a_diagonal_are_refused_without_a_grid():
    saved = Saved([np.ones(())] * 2000)
    with pytest.raises(MismatchError, match="2,000 parts have 2,000 elements for its 8,000,000,000"):
        saved.load(rename=lambda path: Part("cube", put=(int(path),) * 3))


@given(
    globs=st.lists(st.text("ab/*", max_size=6), min_size=9, max_size=30),
    paths=st.lists(st.text("ab/", max_size=7), max_size=10),
)
def test_many_globs_cover_what_each_does_alone(globs, paths):
    many = patterns.Globs(globs)
    for path in paths:
        assert many.covering(path) == [n for n, text in enumerate(globs) if patterns.glob(text)(path)]


@pytest.mark.parametrize("form", ["model/{}/w", "**/{}/w", "model/{}/*", "*/{}/**"])
def test_with_a_glob_for_each_leaf_a_path_meets_few(form, monkeypatch):
    tried, glob = [], patterns.glob
    monkeypatch.setattr(patterns, "glob", lambda text: lambda path: tried.append(path) or glob(text)(path))
    tree = {"model": {f"layer.{n}": {"w": np.ones(1)} for n in range(300)}}
    globs = [form.format(name) for name in tree["model"]]
    found = Saved(tree).load(select=globs, transform=dict.fromkeys(globs, np.negative))
    assert all(leaf == -1 for leaf in jax.tree.leaves(found))
    assert len(tried) < 30 * len(globs)


@pytest.mark.parametrize(("like", "new"), [(lambda x: x, ""), (lambda x: {"model": x, "step": 0}, "model")])
def test_the_rename_hint_lists_every_subtree_that_fits(like, new):
    layers = {"dense": {"w": 1, "b": 2}, "head": {"w": 3}}
    saved = Saved(
        {
            "ema": layers,
            "params": layers,
            "adam": {"mu": layers},
            "part": {"dense": layers["dense"]},
            "step": 1,
        }
    )
    with pytest.raises(MismatchError) as raised:
        saved.load(like(layers))
    hints = re.findall(r'rename=\{"(.*)": "(.*)"\}', raised.value.remedy)
    assert hints == [("ema", new), ("params", new), ("adam/mu", new)]
