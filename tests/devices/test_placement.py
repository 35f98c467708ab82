"""Where a loaded leaf lands, rule by rule."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests.rig import abstract, assert_holds, mesh_of, on, ramp, recorded_reads

W = ramp(8, 16)
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`w` on a 4x2 mesh, `n` uncommitted, and `host` in NumPy."""
    path = tmp_path_factory.mktemp("placement")
    jaxckpt.save(path, {"w": on(mesh_of(x=4, y=2), W, "x", "y"), "n": jnp.int32(3), "host": np.arange(4)})
    return path


def load_w(path, like=None, **args):
    w = jaxckpt.load(path, None if like is None else {"w": like}, select="w", **args)["w"]
    assert_holds(w, W)
    return w


def round_trip(path, tree, **args):
    jaxckpt.save(path, tree)
    return jaxckpt.load(path, **args)


def test_to_numpy_gives_writable_host_arrays(saved):
    w = load_w(saved, abstract(mesh_of(x=8), W.shape, "x"), to="numpy")
    assert type(w) is np.ndarray and w.flags.writeable


def test_to_a_device_commits_every_array_that_jax_can_hold(saved):
    tree = jaxckpt.load(saved, to=jax.devices()[5])
    for name in "wn":
        assert tree[name].devices() == {jax.devices()[5]} and tree[name].committed
    assert_holds(tree["host"], np.arange(4))


def test_to_a_sharding_wins_over_like_and_the_ambient_mesh(saved):
    sharding = NamedSharding(mesh_of([6, 1, 3, 0], z=4), P(None, "z"))
    with jax.set_mesh(mesh_of(x=2)):
        assert load_w(saved, abstract(mesh_of(x=8), W.shape, "x"), to=sharding).sharding == sharding


def test_to_may_be_a_prefix_of_the_tree(tmp_path):
    tree = {"a": {"u": jnp.ones(8), "v": jnp.ones(8)}, "b": jnp.ones(8), "c": on(mesh_of(x=8), W, "x")}
    loaded = round_trip(tmp_path, tree, to={"a": jax.devices()[2], "b": "numpy", "c": mesh_of(x=2)})
    assert loaded["a"]["u"].devices() == loaded["a"]["v"].devices() == {jax.devices()[2]}
    assert type(loaded["b"]) is np.ndarray
    assert loaded["c"].sharding == NamedSharding(mesh_of(x=2), P("x"))


@pytest.mark.parametrize(
    ("sizes", "spec"),
    [
        ({"y": 4, "x": 2}, P("x", "y")),
        ({"y": 8}, P(None, "y")),
        ({"x": 3, "y": 2}, P(None, "y")),
        ({"other": 8}, P(None, None)),
    ],
)
@kinds
def test_a_mesh_maps_the_saved_spec_by_name_less_axes_that_do_not_fit(saved, sizes, spec, kind):
    mesh = mesh_of(kind=kind, **sizes)
    assert load_w(saved, to=mesh).sharding == NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        assert load_w(saved).sharding == NamedSharding(mesh, spec)
        assert load_w(saved, jax.ShapeDtypeStruct(W.shape, W.dtype)).sharding == NamedSharding(mesh, spec)


def test_a_mesh_takes_the_spec_of_like_before_the_saved_one(saved):
    w = load_w(saved, abstract(mesh_of(x=8), W.shape, None, "x"), to=mesh_of(x=2, y=2))
    assert w.sharding == NamedSharding(mesh_of(x=2, y=2), P(None, "x"))


def test_rules_map_the_logical_axes_of_like_or_else_the_saved_ones(tmp_path):
    mesh, rules = mesh_of(x=2, y=4), [("embed", "y"), ("mlp", "x"), ("heads", ("x", "y"))]
    jaxckpt.save(tmp_path, {"w": nn.LogicallyPartitioned(on(mesh_of(x=8), W, "x"), ("embed", "mlp"))})
    assert jaxckpt.load(tmp_path, to=mesh)["w"].value.sharding.spec == P("x")
    assert jaxckpt.load(tmp_path, to=mesh, rules=rules)["w"].value.sharding.spec == P("y", "x")
    like = {"w": nn.LogicallyPartitioned(jax.ShapeDtypeStruct(W.shape, W.dtype), (None, "heads"))}
    with jax.set_mesh(mesh):
        w = jaxckpt.load(tmp_path, like, rules=dict(rules))["w"].value
    assert w.sharding == NamedSharding(mesh, P(None, ("x", "y")))
    assert_holds(w, W)


def test_like_gives_its_sharding_even_under_another_mesh(saved):
    like = on(mesh_of([7, 2, 5, 0], a=2, b=2), np.zeros_like(W), "b", "a")
    with jax.set_mesh(mesh_of(x=8)):
        assert load_w(saved, like).sharding == like.sharding
    assert not np.asarray(like).any()


def test_an_uncommitted_like_stays_uncommitted_and_numpy_stays_numpy(saved):
    with jax.default_device(jax.devices()[3]):
        like = jnp.zeros(W.shape)
    w = load_w(saved, like)
    assert not w.committed and w.devices() == {jax.devices()[3]}
    assert type(load_w(saved, np.zeros_like(W))) is np.ndarray


def test_a_like_with_no_sharding_falls_through_to_the_saved_spec(saved):
    like = jax.eval_shape(lambda: jnp.zeros(W.shape))
    assert load_w(saved, like).sharding == NamedSharding(mesh_of(x=4, y=2), P("x", "y"))


@kinds
def test_an_abstract_mesh_keeps_its_spec_and_takes_devices_from_elsewhere(saved, kind):
    mesh = mesh_of(kind=kind, a=2, b=4)
    like = abstract(mesh.abstract_mesh, W.shape, "b", "a")
    assert load_w(saved, like).sharding == NamedSharding(mesh, P("b", "a"))
    backwards = mesh_of(range(7, -1, -1), kind, a=2, b=4)
    with jax.set_mesh(backwards):
        assert load_w(saved, like).sharding == NamedSharding(backwards, P("b", "a"))


@kinds
def test_eval_shape_under_a_mesh_gives_the_shardings_of_the_real_thing(tmp_path, kind):
    mesh = mesh_of(kind=kind, x=4, y=2)
    shard = jax.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint

    def init():
        return {"w": shard(jnp.asarray(W), P("x", "y")), "key": jax.random.key(1), "step": jnp.int32(0)}

    with jax.set_mesh(mesh):
        real, like = jax.jit(init)(), jax.eval_shape(init)
        inside = round_trip(tmp_path, real, like=like)
    for loaded in (inside, jaxckpt.load(tmp_path, like)):
        assert_holds(loaded["w"], W)
        for name, leaf in real.items():
            assert loaded[name].sharding.is_equivalent_to(leaf.sharding, leaf.ndim), name
            assert jax.typeof(loaded[name]) == jax.typeof(leaf)


@kinds
def test_nnx_eval_shape_under_a_mesh_shards_as_annotated(tmp_path, kind):
    def build(*axes):
        init = nnx.with_partitioning(nnx.initializers.normal(), axes)
        return nnx.Linear(8, 16, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(mesh_of(kind=kind, x=8)):
        model = build("x", None)
        jaxckpt.save(tmp_path, model)
    mesh = mesh_of(kind=kind, x=2, y=4)
    with jax.set_mesh(mesh):
        like = nnx.eval_shape(lambda: build("x", "y"))
        inside = jaxckpt.load(tmp_path, like)
    for loaded in (inside, jaxckpt.load(tmp_path, like)):
        kernel, bias = loaded.kernel.get_value(), loaded.bias.get_value()
        assert kernel.sharding == NamedSharding(mesh, P("x", "y"))
        assert_holds(kernel, np.asarray(model.kernel.get_value()))
        jax.jit(jnp.add)(kernel, bias)


def test_the_default_device_takes_only_what_was_on_one_device(saved):
    with jax.default_device(jax.devices()[6]):
        tree = jaxckpt.load(saved)
    assert tree["n"].devices() == {jax.devices()[6]} and not tree["n"].committed
    assert tree["w"].sharding.num_devices == 8


@kinds
def test_a_permuted_mesh_returns_in_make_mesh_order(tmp_path, kind):
    w = round_trip(tmp_path, on(mesh_of([3, 7, 0, 5, 1, 6, 2, 4], kind, x=2, y=4), W, ("y", "x")))
    assert w.sharding == NamedSharding(jax.make_mesh((2, 4), ("x", "y"), (kind, kind)), P(("y", "x")))
    assert_holds(w, W)


def test_meshes_on_part_of_the_devices_keep_their_shapes_and_stay_apart(tmp_path):
    actor, learner = mesh_of([6, 7], x=2), mesh_of([0, 1, 2, 3], x=2, y=2)
    tree = [on(actor, W, "x"), on(learner, W, "x", "y"), on(actor, W), jax.device_put(W, jax.devices()[5])]
    a, b, c, d = round_trip(tmp_path, tree)
    assert a.sharding.mesh == c.sharding.mesh
    assert (a.sharding.mesh.axis_sizes, b.sharding.mesh.axis_sizes) == ((2,), (2, 2))
    assert len(a.devices() | b.devices() | d.devices()) == 7 and d.committed


@pytest.mark.parametrize("with_like", [False, True])
@pytest.mark.parametrize("ambient", [False, True])
@kinds
def test_a_jitted_step_does_not_retrace_or_recompile_after_a_load(tmp_path, kind, ambient, with_like):
    mesh, traces = mesh_of(kind=kind, x=4, y=2), []

    @jax.jit
    def step(state):
        traces.append(None)
        return jax.tree.leaves(state)

    with jax.set_mesh(mesh if ambient else None):
        state = {
            "w": on(mesh, W, "x", None),
            "short": on(mesh, W, "x"),
            "offloaded": on(mesh, W, None, "y", memory_kind="pinned_host"),
            "weak": jnp.asarray(1.0),
            "weak rows": jnp.full((2, 3), 2),
            "strong": jnp.zeros(3),
            "key": jax.random.key(0),
            "keys": on(mesh, jax.random.split(jax.random.key(0, impl="rbg"), 8), "x"),
            "count": 3,
        }
        step(state)
        loaded = round_trip(tmp_path, state, like=state if with_like else None)
        step(loaded)
    for name in state.keys() - {"count"}:
        before, after = state[name], loaded[name]
        assert (after.sharding, after.committed) == (before.sharding, before.committed), name
        assert jax.typeof(after) == jax.typeof(before), name
    assert len(traces) == 1


def test_a_loaded_replicated_array_can_be_donated(tmp_path):
    w = round_trip(tmp_path, on(mesh_of(x=8), W))
    assert_holds(jax.jit(lambda x: x + 1, donate_argnums=0)(w), W + 1)


def test_pinned_host_survives_another_mesh_unless_like_says_otherwise(tmp_path):
    jaxckpt.save(tmp_path, {"w": on(mesh_of(x=8), W, "x", memory_kind="pinned_host")})
    assert load_w(tmp_path, to=mesh_of(x=2)).sharding.memory_kind == "pinned_host"
    assert load_w(tmp_path, to=jax.devices()[1]).sharding.memory_kind == "pinned_host"
    assert load_w(tmp_path, on(mesh_of(x=2), W, "x")).sharding.memory_kind == "device"


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64", "complex128"])
def test_wide_types_are_never_narrowed_in_silence(tmp_path, dtype):
    value = (ramp(8, dtype=dtype) + 2**40).astype(dtype)
    with jax.enable_x64(True):
        assert_holds(round_trip(tmp_path, {"wide": on(mesh_of(x=8), value, "x")})["wide"], value)
    with pytest.raises(jaxckpt.MismatchError, match=rf"(?s)wide is {dtype}\[8\].*x64.*to=\"numpy\""):
        jaxckpt.load(tmp_path)
    assert_holds(jaxckpt.load(tmp_path, to="numpy")["wide"], value)


def test_narrow_and_weak_types_stay_as_they_were_with_x64_on(tmp_path):
    jaxckpt.save(tmp_path, [jnp.ones(2), jnp.asarray(1)])
    with jax.enable_x64(True):
        ones, one = jaxckpt.load(tmp_path)
    assert (ones.dtype, one.dtype, one.weak_type) == (np.float32, np.int32, True)


def test_a_cast_leaf_is_not_weak(tmp_path):
    loaded = round_trip(tmp_path, jnp.asarray(0.5), like=jnp.zeros((), jnp.bfloat16), cast=True)
    assert jax.typeof(loaded) == jax.typeof(jnp.zeros((), jnp.bfloat16))


def test_an_unreduced_array_is_refused_before_anything_is_written(tmp_path):
    mesh = mesh_of(kind=AxisType.Explicit, x=2)
    with jax.set_mesh(mesh):
        a, b = on(mesh, W, None, "x"), on(mesh, W.T, "x")
        sums = jax.jit(lambda a, b: jnp.dot(a, b, out_sharding=P(unreduced={"x"})))(a, b)
    with pytest.raises(jaxckpt.UnsupportedTypeError, match=r"(?s)grads.*unreduced.*reshard"):
        jaxckpt.save(tmp_path / "c", {"grads": sums})
    assert not list(tmp_path.iterdir())


def test_nothing_loads_as_unreduced(saved):
    sums = NamedSharding(mesh_of(kind=AxisType.Explicit, x=2), P(unreduced={"x"}))
    with pytest.raises(jaxckpt.MismatchError, match="unreduced"):
        load_w(saved, to=sums)


def test_a_donated_array_still_serves_as_like(saved):
    like = on(mesh_of(x=2), W, "x")
    like.delete()
    assert load_w(saved, like).sharding == like.sharding


def test_a_python_number_takes_a_wide_array_with_x64_off(tmp_path):
    with jax.enable_x64(True):
        jaxckpt.save(tmp_path, [jnp.int64(2**40 + 1)])
    assert jaxckpt.load(tmp_path, [0]) == jaxckpt.load(tmp_path, [0], to=mesh_of(x=2)) == [2**40 + 1]


def test_logical_axes_follow_their_dimensions_into_a_stack(tmp_path):
    jaxckpt.save(tmp_path, [nn.LogicallyPartitioned(jnp.asarray(W), ("embed", "mlp"))] * 2)
    args = {"rename": lambda path: ("w", int(path)), "to": mesh_of(x=2), "rules": {"embed": "x"}}
    for like in (None, {"w": jax.ShapeDtypeStruct((2, *W.shape), W.dtype)}):
        [w] = jax.tree.leaves(jaxckpt.load(tmp_path, like, **args))
        assert w.sharding.spec == P(None, "x", None)


def test_a_sharding_with_no_axis_names_returns_as_spread_as_it_was(tmp_path):
    from jax._src.sharding_impls import GSPMDSharding

    tiles = NamedSharding(mesh_of(x=2, y=2, z=2), P("y", "x"))._to_xla_hlo_sharding(2)
    sharding = GSPMDSharding(jax.devices(), tiles)
    w = jax.make_array_from_callback(W.shape, sharding, W.__getitem__)
    jaxckpt.save(tmp_path, {"w": w})
    assert load_w(tmp_path).sharding.shard_shape(W.shape) == (4, 8)
    assert load_w(tmp_path, w).sharding == sharding


def test_an_array_with_another_layout_keeps_its_values(tmp_path):
    columns_first = Format(Layout((1, 0)), NamedSharding(mesh_of(x=2), P("x")))
    w = jax.jit(lambda x: x + 0, out_shardings=columns_first)(W)
    assert w.format.layout.major_to_minor == (1, 0)
    jaxckpt.save_async(tmp_path, {"w": w}).wait()
    assert load_w(tmp_path, w).sharding == load_w(tmp_path, to=mesh_of(x=2)).sharding == w.sharding


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        (lambda: {"to": "gpu"}, TypeError, "numpy"),
        (lambda: {"to": P("x")}, TypeError, "sharding"),
        (lambda: {"to": mesh_of(x=2).abstract_mesh}, TypeError, "Mesh"),
        (
            lambda: {"to": NamedSharding(mesh_of(x=3), P("x"))},
            jaxckpt.MismatchError,
            r"w is float32\[8, 16\]",
        ),
        (
            lambda: {"to": NamedSharding(mesh_of(x=2), P(None, None, "x"))},
            jaxckpt.MismatchError,
            "dimensions",
        ),
        (lambda: {"to": NamedSharding(mesh_of(x=2).abstract_mesh, P())}, jaxckpt.MismatchError, "abstract"),
        (lambda: {"rules": [("embed", "x")]}, ValueError, "to=mesh"),
        (lambda: {"to": mesh_of(x=2), "rules": ("embed", "x")}, TypeError, "pairs"),
        (lambda: {"to": mesh_of(x=2), "rules": 3}, TypeError, "pairs"),
        (lambda: {"to": mesh_of(x=2), "rules": {"embed": 0}}, TypeError, "pairs"),
    ],
)
def test_a_place_that_cannot_work_is_refused_before_any_read(saved, args, error, words):
    with recorded_reads() as reads, pytest.raises(error, match=words):
        load_w(saved, **args())
    assert not reads


def test_the_files_do_not_depend_on_which_devices_held_the_tree(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxckpt.format.layout.new_attempt", lambda: "0" * 24)

    def files(path, order):
        mesh = mesh_of(order[:4], x=2, y=2)
        tree = [on(mesh, ramp(1024, 1024), "x"), on(mesh, W, "y"), jax.device_put(W, jax.devices()[order[4]])]
        jaxckpt.save(path, tree)
        return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}

    first = files(tmp_path / "a", [0, 1, 2, 3, 4])
    assert first == files(tmp_path / "b", [7, 2, 5, 6, 1])
    assert not any(word in data.lower() for data in first.values() for word in (b"cpu", b"device"))
