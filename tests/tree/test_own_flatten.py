"""A namedtuple or mapping that is registered with JAX is taken apart by its own flatten."""

import collections

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.example_libraries import optimizers

from jaxckpt import MismatchError
from tests.strategies import assert_same
from tests.tree.trips import Saved

X = np.arange(3.0)
Fields = collections.namedtuple("Fields", "w tag")


class Tagged(Fields):
    pass


class Frozen(flax.core.FrozenDict):
    def __init__(self, *items):
        super().__init__(*items) if len(items) == 1 else super().__init__(zip(Fields._fields, items))


class Plain(dict):
    def __init__(self, w, tag):
        super().__init__(w=w, tag=tag)


jax.tree_util.register_pytree_node(Tagged, lambda x: ((x.w,), x.tag), lambda tag, c: Tagged(*c, tag))
for cls in (Frozen, Plain):
    jax.tree_util.register_pytree_node(cls, lambda x: ((x["w"],), x["tag"]), lambda t, c, cls=cls: cls(*c, t))


def parts(x):
    return tuple(x) if isinstance(x, tuple) else (x["w"], x["tag"])


@pytest.mark.parametrize("cls", [Tagged, Frozen, Plain])
@pytest.mark.parametrize(("saved", "tag"), [("saved", "like"), (object(), object())], ids=["text", "object"])
def test_what_its_flatten_leaves_out_comes_from_like(cls, saved, tag):
    found = Saved({"x": cls(X, saved)}).load({"x": cls(X * 0, tag)})["x"]
    assert type(found) is cls
    assert parts(found)[0].tolist() == X.tolist() and parts(found)[1] is tag


def test_an_array_that_its_flatten_leaves_out_must_be_the_same_in_like():
    saved = Saved({"tagged": Tagged(X, X + 1)})
    assert saved.paths == ["tagged/0"]
    with pytest.raises(MismatchError, match=r"tagged/<static> +not saved, and has changed"):
        saved.load({"tagged": Tagged(X, X)})


@pytest.mark.parametrize("tag", ["saved", X + 1], ids=["text", "array"])
def test_what_release_1_stored_by_fields_loads_whole(tag):
    blank = "" if isinstance(tag, str) else X * 0
    saved = Saved({"old": Fields(X, tag), "frozen": flax.core.freeze({"w": X, "tag": tag})})
    like = {"new": Tagged(X * 0, blank), "frozen": Frozen(X * 0, blank)}
    found = saved.load(like, rename={"old": "new"})
    assert_same(found["new"], Tagged(X, tag))
    assert_same(parts(found["frozen"]), (X, tag))


def test_fields_are_not_taken_for_flattened_children_of_the_same_names():
    class Negated(collections.namedtuple("Negated", "w")):
        pass

    jax.tree_util.register_pytree_with_keys(
        Negated, lambda x: ([(jax.tree_util.GetAttrKey("w"), -x.w)], None), lambda _, c: Negated(-c[0])
    )
    for saved in (Negated(X), collections.namedtuple("Negated", "w")(X)):
        assert_same(Saved(saved).load(Negated(X * 0)).w, X)


@pytest.mark.parametrize("cls", [Fields, Tagged])
def test_inside_an_nnx_module(cls):
    def module(value):
        made = nnx.Module()
        made.x = nnx.data(value)
        return made

    assert_same(Saved(module(cls(X, "saved"))).load(module(Tagged(X * 0, "like"))).x, Tagged(X, "like"))


def test_an_example_library_optimizer_resumes():
    adam, params = optimizers.adam(0.1), {"w": jnp.ones(2), "b": [jnp.ones(())]}
    state = adam.update_fn(0, params, adam.init_fn(params))
    found = Saved(state).load(jax.eval_shape(adam.init_fn, params))
    assert_same(*[adam.params_fn(adam.update_fn(1, params, each)) for each in (found, state)])


def test_numpyro_inference_resumes():
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO

    def model():
        numpyro.sample("y", numpyro.distributions.Normal(numpyro.param("mean", 0.0)), obs=3.0)

    svi = SVI(model, lambda: None, numpyro.optim.Adam(0.1), Trace_ELBO())
    update = jax.jit(svi.update)
    state, _ = update(svi.init(jax.random.key(0)))
    found = Saved(state).load(svi.init(jax.random.key(1)))
    assert svi.get_params(update(found)[0]) == svi.get_params(update(state)[0]) != svi.get_params(state)
