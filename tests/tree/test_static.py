"""What a save leaves out: a callable with weights is refused, and other state must be the same in `like`."""

import collections
import dataclasses
import functools
import itertools
import logging
import operator
import sys
import threading
import types
import weakref
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, struct
from flax.training.train_state import TrainState
from jax.extend.core import jaxpr_as_fun

import jaxckpt
from jaxckpt.errors import CoordinationError, MismatchError, UnsupportedTypeError
from jaxckpt.tree.describe import describe
from jaxckpt.tree.static import check_unchanged, placeholder
from tests.cluster import Cluster
from tests.tree.trips import Saved


class Layer:
    def __init__(self, inner=None):
        self.inner, self.itself = inner, self

    def __call__(self, x):
        return x


class Base:
    __slots__ = ("__w", "unset")

    def __init__(self, w):
        self.__w = w

    def apply(self, x):
        return self.__w * x


class Slotted(Base):
    __slots__ = ()
    __call__ = Base.apply


def with_attribute(w):
    def function(x):
        return x

    function.w = w
    return function


def holding(holder, name, w):
    setattr(holder, name, w)
    return holder


HOLDERS = {
    "attribute": Layer,
    "nested": lambda w: Layer({"blocks": [Layer(types.SimpleNamespace(w=(w,)))]}),
    "deque": lambda w: Layer(collections.deque([{Base(w)}])),
    "deep": lambda w: functools.reduce(lambda inner, _: Layer(inner), range(2000), w),
    "variable": lambda w: Layer(nnx.Param(w)),
    "inherited slots": Slotted,
    "method": lambda w: Base(w).apply,
    "array's method": lambda w: w.dot,
    "partial": lambda w: functools.partial(jnp.multiply, w),
    "keyword": lambda w: functools.partial(dict, params={"w": w}),
    "nested partial": lambda w: functools.partial(map, functools.partial(jnp.multiply, w)),
    "jit": lambda w: jax.jit(functools.partial(jnp.multiply, w)),
    "grad of vmap": lambda w: jax.grad(jax.vmap(Layer(w))),
    "custom_jvp": lambda w: jax.custom_jvp(Base(w).apply),
    "function attribute": with_attribute,
    "methodcaller": lambda w: operator.methodcaller("dot", w),
    "dict view": lambda w: Layer({"w": w}.values()),
    "thread-local": lambda w: Layer(holding(threading.local(), "w", w)),
    "dunder": lambda w: holding(Layer(None), "__w__", w),
    "captured and owned": lambda w: Layer([lambda: w, [[w]]]),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("array", [np.ones, jnp.ones])
def test_a_callable_with_weights_is_refused(make, array):
    with pytest.raises(UnsupportedTypeError, match=r"`model` .* holds an array at `[.\[]") as raised:
        describe({"model": make(array(2))})
    assert raised.value.leaf == "model" and raised.value.remedy


def test_the_remedy_for_a_partial_works():
    with pytest.raises(UnsupportedTypeError, match=r"(?s)`\.args\[0\]`.*jax\.tree_util\.Partial"):
        describe(functools.partial(jnp.multiply, jnp.ones(2)))
    saved = Saved(jax.tree_util.Partial(jnp.multiply, jnp.full(2, 7.0)))
    assert saved.load(jax.tree_util.Partial(jnp.multiply, jnp.zeros(2)))(1.0).tolist() == [7, 7]


@dataclasses.dataclass
class Table:
    size: int

    def __post_init__(self):
        self.w = np.ones(self.size)


class Embedding(Table):
    def __call__(self, i):
        return self.w[i]


def test_a_callable_dataclass_with_weights_outside_its_fields_is_refused():
    with pytest.raises(UnsupportedTypeError, match=r"(?s)holds an array in `w`.*field\(init=False\)"):
        describe(Embedding(2))


def test_the_remedy_for_a_bound_linen_module_is_to_bind_it_again():
    with pytest.raises(UnsupportedTypeError, match="`bind` the module"):
        describe(linen.Dense(2, use_bias=False).bind({"params": {"kernel": jnp.ones((2, 2))}}))


def counter(count):
    def step():
        nonlocal count
        count += 1

    return step


@struct.dataclass
class Scaled:
    w: Any
    mean: Any = struct.field(pytree_node=False)


class Plain:
    def __init__(self, mean):
        self.mean = mean


class Frozen(eqx.Module):
    layer: Layer = eqx.field(static=True)

    def __call__(self, x):
        return self.layer(x)


def module_with(function):
    module = nnx.Module()
    module.function = function
    return module


def in_list(item):
    module = nnx.Module()
    module.items = nnx.data([item])
    return module


LEFT_OUT = {
    "closure": (lambda w: lambda x: w * x, "f/w"),
    "jit": (lambda w: jax.jit(lambda x: w * x), "/w"),
    "jaxpr": (lambda w: jaxpr_as_fun(jax.make_jaxpr(lambda x: w * x)(1.0)), "f/args/0/consts/0"),
    "default": (lambda w: lambda x, w=w: w * x, "f/__defaults__/0"),
    "keyword default": (lambda w: lambda x, *, w=w: w * x, "f/__kwdefaults__/w"),
    "captured scalar": (lambda w: (lambda mean: lambda x: x - mean)(w.mean()), "f/mean"),
    "captured key": (lambda w: (lambda key: lambda: key)(jax.random.key(int(w[0]))), "f/key"),
    "number": (lambda w: Layer(int(w[0])), "f/inner"),
    "number of a method": (lambda w: Base({"calls": int(w[0])}).apply, "f/__self__/_Base__w/calls"),
    "nonlocal": (lambda w: counter(int(w[0])), "f/count"),
    "generator": (lambda w: Layer(np.random.default_rng(int(w[0]))), "f/inner"),
    "not a field": (lambda w: holding(Table(2), "w", w), "f/w"),
    "static field": (lambda w: Scaled(1, w), "f/mean"),
    "static scalar": (lambda w: Scaled(1, w.mean()), "f/mean"),
    "static tuple": (lambda w: Scaled(1, (0, w)), "f/mean/1"),
    "static object": (lambda w: Scaled(1, Plain(w)), "f/mean/mean"),
    "static set": (lambda w: Scaled(1, frozenset(Plain(w + n) for n in range(9))), "f/mean/mean"),
    "static treedef": (lambda w: Scaled(1, jax.tree.structure(Scaled(1, Plain(w)))), "f/mean/0/mean"),
    "graphdef": (lambda w: Scaled(1, nnx.graphdef(module_with(Plain(w)))), "f/mean/function/mean"),
    "module's callable": (lambda w: module_with(Layer(w)), "f/function/inner"),
    "module's object": (lambda w: module_with(Plain(w)), "f/function/mean"),
    "module's dict": (lambda w: module_with({"blocks": [Layer(w)]}), "f/function/blocks/0/inner"),
    "module's closure": (lambda w: module_with(lambda: w), "f/function/w"),
    "module's pytree": (lambda w: in_list(Scaled(jnp.ones(2), Plain(w))), "f/items/0/mean/mean"),
    "module's list": (lambda w: in_list(Plain(w)), "f/items/0/mean"),
    "variable's metadata": (lambda w: nnx.Param(jnp.ones(2), mask=w), "f/mask"),
    "Partial": (lambda w: jax.tree_util.Partial(Layer(w)), "f/func/inner"),
    "Partial's closure": (lambda w: jax.tree_util.Partial(lambda: w), "f/func/w"),
    "apply_fn": (lambda w: TrainState(0, lambda: w, None, None, None), "f/apply_fn/w"),
    "Equinox": (lambda w: Frozen(Layer(w)), "f/layer/inner"),
}


@pytest.mark.parametrize(("make", "path"), LEFT_OUT.values(), ids=LEFT_OUT)
@pytest.mark.parametrize("full", [np.full, jnp.full])
def test_other_state_loads_if_it_is_constant_and_is_named_if_not(make, path, full, caplog):
    def tree(value):
        return {"f": make(full(2, value, "float32")), "step": value}

    saved = Saved(tree(5))
    assert saved.load({**tree(5), "step": 0})["step"] == 5
    assert not caplog.messages
    with pytest.raises(MismatchError, match=f"{path} +not saved, and has changed") as raised:
        saved.load(tree(0))
    for arguments in ({"select": "step"}, {"select": "!" + raised.value.leaf}, {"partial": True}):
        assert saved.load(tree(0), **arguments)["step"] == 5
    assert path in caplog.text
    check_unchanged(describe(tree(5)).left_out, describe(tree(5)).left_out)
    with pytest.raises(MismatchError, match=f"{path} changed since the last save"):
        check_unchanged(describe(tree(5)).left_out, describe(tree(6)).left_out)


def test_an_array_that_is_changed_in_place_is_noticed():
    tree = Scaled(1, np.zeros(2))
    before = describe(tree).left_out
    tree.mean[0] = 1
    with pytest.raises(MismatchError, match="mean changed"):
        check_unchanged(before, describe(tree).left_out)


def test_a_manager_refuses_a_step_whose_unsaved_array_has_changed(tmp_path):
    with jaxckpt.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, Scaled(step, np.ones(2)))
        with pytest.raises(MismatchError, match="mean changed since the last save"):
            manager.save(3, Scaled(3, np.zeros(2)))
        assert manager.steps() == [1, 2]


def test_only_the_values_count():
    table = np.arange(6, dtype="float32").reshape(2, 3)
    saved = Saved({"x": Scaled(1, table), "f": lambda: table})
    renamed = jnp.asarray(table)
    assert saved.load({"x": Scaled(0, np.asfortranarray(table)), "f": lambda: renamed})["x"].w == 1
    for other in (table.reshape(3, 2), table.view("int32"), None):
        with pytest.raises(MismatchError, match=r"x/mean +not saved, and"):
            saved.load({"x": Scaled(0, other), "f": lambda: table})


def test_a_like_with_no_values_there_or_no_place_for_them_loads():
    def create():
        return Scaled(jnp.ones(2), Plain(jnp.ones(2) * 2))

    saved = Saved(create())
    for like in (jax.eval_shape(create), {"w": jnp.zeros(2)}, None):
        assert jax.tree.leaves(saved.load(like))[0].tolist() == [1, 1]
    assert Saved({"w": jnp.ones(2)}).load(create()).mean.mean.tolist() == [2, 2]


@pytest.mark.parametrize("rename", [{"old": "new"}, lambda path: path.replace("old", "new")])
def test_the_check_follows_a_rename(rename):
    saved = Saved({"old": Scaled(1, np.ones(2))})
    assert saved.load({"new": Scaled(0, np.ones(2))}, rename=rename)["new"].w == 1
    with pytest.raises(MismatchError, match="new/mean"):
        saved.load({"new": Scaled(0, np.zeros(2))}, rename=rename)


def test_the_check_survives_a_conversion_and_holds_for_a_subtree(tmp_path):
    jaxckpt.save(tmp_path / "a", {"model": Scaled(np.ones(2), np.ones(2)), "step": 1})
    jaxckpt.convert(tmp_path / "a", tmp_path / "b", select="model")
    assert jaxckpt.load(tmp_path / "b/model", Scaled(np.zeros(2), np.ones(2))).w.tolist() == [1, 1]
    with pytest.raises(MismatchError, match="mean"):
        jaxckpt.load(tmp_path / "b/model", Scaled(np.zeros(2), np.zeros(2)))


def test_an_export_names_what_it_lacks(tmp_path, caplog):
    jaxckpt.export(tmp_path / "m.safetensors", {"model": Scaled(np.ones(2), np.ones(2))})
    assert "lacks model/mean" in caplog.text


def test_an_array_that_cannot_be_read_is_refused():
    class Remote:
        def __array__(self, *args, **kwargs):
            raise RuntimeError("it is elsewhere")

    with pytest.raises(UnsupportedTypeError, match=r"`x` .* Remote that NumPy cannot read .* at `mean`"):
        describe({"x": Scaled(1, Remote())})


def test_an_optimizers_learning_rate_may_change():
    old, new = (TrainState(n, None, None, optax.sgd(jnp.float32(n / 10)), None) for n in (1, 2))
    assert Saved(old).load(new).step == 1


def test_an_iterator_in_a_callable_is_refused():
    with pytest.raises(UnsupportedTypeError, match=r"`f` .* position of a count at `\.args\[0\]`"):
        describe({"f": functools.partial(next, itertools.count())})


def save_own(path):
    own = Scaled(1, np.full(2, jax.process_index()))
    with pytest.raises(CoordinationError, match="x/mean: the unsaved int64"):
        jaxckpt.save(path, {"x": own})
    jaxckpt.save(path, {"x": jaxckpt.PerProcess(own)})
    with pytest.raises(MismatchError, match=f"x/{jax.process_index()}/mean"):
        jaxckpt.load(path, {"x": jaxckpt.PerProcess(Scaled(0, np.full(2, 1 - jax.process_index())))})
    return jaxckpt.load(path, {"x": jaxckpt.PerProcess(own.replace(w=0))})["x"].value.w


def test_processes_that_leave_out_different_arrays_need_per_process(tmp_path):
    with Cluster(2) as cluster:
        assert cluster.run(save_own, tmp_path / "a") == [1, 1]


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float

    def apply(self, x):
        return self.scale * x


def test_ordinary_functions_and_states_are_saved_and_loaded_in_silence(caplog):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    dense, schedule = linen.Dense(2), optax.warmup_cosine_decay_schedule(0, 1, 2, 4)
    tx = optax.chain(optax.clip(1.0), optax.adamw(schedule), optax.MultiSteps(optax.sgd(0.1), 2))
    compiled = jax.jit(lambda x: x + 1, out_shardings=jax.NamedSharding(mesh, jax.P()))
    compiled(1)
    tree = {
        "activations": [getattr(jax.nn, name) for name in ("relu", "gelu", "silu", "softmax", "tanh")],
        "initializers": [linen.initializers.lecun_normal(), linen.initializers.zeros_init()],
        "wrapped": [compiled, compiled.lower(1).compile(), jax.vmap(jax.nn.relu), jax.checkpoint(jnp.add)],
        "partials": [functools.partial(max, 2, scale=np.sqrt(2)), functools.partial(dict, mesh=mesh)],
        "objects": [Layer(), Layer([jax.nn.relu, Layer, np, "name", logging.getLogger()]), Settings(2).apply],
        "builtins": [abs, np.add, "".join, functools.cache(abs), np.random.Generator.random],
        "borrowed": [Layer([weakref.proxy(Settings(1))]), functools.partial(print, file=sys.__stderr__)],
        "optax": [tx, schedule, TrainState(0, None, None, optax.sgd(jnp.float32(0.1)), None)],
        "linen": [dense, dense.apply, TrainState.create(apply_fn=dense.apply, params=jnp.ones(2), tx=tx)],
        "nnx": nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu),
        "equinox": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
    }
    assert Saved(tree).load(tree)["objects"] == tree["objects"]
    assert not caplog.messages


def test_a_checkpoint_with_only_the_name_of_a_model_is_refused():
    """Release 1.0.0 saved these."""
    like = {"model": Slotted(np.ones(2)), "step": 0}
    saved = Saved({"model": placeholder(like["model"]), "step": 3})
    with pytest.raises(MismatchError, match=r"model +saved by name only, without its weights"):
        saved.load(like)
    assert saved.load(like, partial=True) == saved.load(like, select="step") == {**like, "step": 3}


def test_weights_in_like_that_the_checkpoint_lacks_are_a_difference(caplog):
    saved, like = Saved({"step": 3}), {"model": Slotted(np.ones(2)), "step": 0}
    with pytest.raises(MismatchError, match=r"(?s)model +wanted, but not saved.*register"):
        saved.load(like)
    assert saved.load(like, select="step") == saved.load(like, partial=True) == {**like, "step": 3}
    assert "model   wanted, but not saved" in caplog.text


def test_a_keras_model_is_refused_and_the_remedy_works(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    def create(value):
        dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(value), name="dense")
        model = keras.Sequential([keras.Input((2,)), dense], name="model")
        model.compile(keras.optimizers.SGD(name="sgd"), "mse")
        return model

    model, fresh, x = create(7), create(0), np.ones((1, 2))
    with pytest.raises(UnsupportedTypeError, match=r"jaxckpt\.Stateful"):
        jaxckpt.save(tmp_path / "a", {"model": model})
    for part in (model.layers[0], model.weights[0], keras.optimizers.Adam(), keras.metrics.Mean()):
        with pytest.raises(UnsupportedTypeError, match="`value` of each Keras variable"):
            jaxckpt.save(tmp_path / "a", [part])
    for function in (model.predict, jax.jit(model), functools.partial(model, training=False)):
        with pytest.raises(UnsupportedTypeError, match="holds an array"):
            jaxckpt.save(tmp_path / "a", [function])
    jaxckpt.save(tmp_path / "a", jaxckpt.Stateful(model))
    jaxckpt.load(tmp_path / "a", jaxckpt.Stateful(fresh))
    assert fresh(x).tolist() == [[14, 14]]
