"""A checkpoint fits `like` exactly, or one error lists the differences and the fix."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from jaxckpt.errors import MismatchError, UnsupportedTypeError
from tests.strategies import Colour, Pair, assert_same
from tests.tree.trips import Saved

X = np.arange(3, dtype="float32")


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def error_of(tree, like, **arguments):
    with pytest.raises(MismatchError) as raised:
        Saved(tree).load(like, **arguments)
    return str(raised.value)


def test_every_difference_is_in_one_error():
    tree = {"params": {"body": X, "head": {"kernel": zeros(4, 50), "bias": zeros(2), "old": X}}}
    like = {"params": {"body": X, "head": {"kernel": zeros(4, 10), "bias": zeros(2, dtype="f2"), "scale": X}}}
    assert error_of(tree, like).splitlines() == [
        "runs/7 does not fit `like` (4 differences):",
        "  params/head/kernel   saved float32[4, 50], wanted float32[4, 10]",
        "  params/head/bias     saved float32[2], wanted float16[2]",
        "  params/head/scale    wanted, but not saved",
        "  params/head/old      saved, but not in `like`",
        'To load the overlap and keep the rest from `like`, pass resize="params/head/kernel".',
        "To convert to `like`'s dtypes, pass cast=True.",
        'To load everything else, pass select="!params/head".',
    ]


def layers(count, **more):
    return {"layers": [{"w": X + i, "b": X - i} for i in range(count)], **more}


@pytest.mark.parametrize(
    ("tree", "like", "advice"),
    [
        (layers(12), layers(16), 'select=["!layers/12", "!layers/13", "!layers/14", "!layers/15"]'),
        (layers(16), layers(2), "partial=True"),
        ({"params": layers(3)}, layers(3), 'rename={"params": ""}'),
        (layers(3), {"model": layers(3)}, 'rename={"": "model"}'),
        ({"enc": layers(300), "n": 1}, {"encoder": layers(300), "n": 1}, 'rename={"enc": "encoder"}'),
        ({"a": {"kernel": X, "b": X}}, {"a": {"kernal": X, "b": X}}, 'rename={"a/kernel": "a/kernal"}'),
        ({"m": {"a": layers(2)}, "n": 1}, {"m": {"z": layers(2)}, "n": 1}, 'rename={"m/a": "m/z"}'),
        ({"h.0.w": X}, {"h": [{"w": X}]}, 'rename=lambda path: path.replace(".", "/")'),
        ({"w": {"value": X}}, {"w": X}, 'rename=lambda path: path.removesuffix("/value")'),
        ({"w": zeros(8, 3), "step": zeros(8)}, {"w": X, "step": 0}, 'transform={"**": lambda x: x[0]}'),
        ({"w": X}, {"w": zeros(5)}, 'resize="w"'),
        ({"w": X}, {"w": X.astype("f2")}, "cast=True"),
    ],
)
def test_the_suggested_fix_works(tree, like, advice):
    assert advice in error_of(tree, like)
    assert jax.tree.structure(Saved(tree).load(like, **eval(f"dict({advice})"))) == jax.tree.structure(like)


@pytest.mark.parametrize("axes", [(1, 0), (2, 0, 1), (1, 0, 2), (0, 2, 1), (3, 2, 0, 1)])
def test_moved_axes_get_the_transpose_and_no_resize(axes):
    saved = np.random.default_rng(0).random((4, 3, 2, 5)[: len(axes)])
    like = np.zeros_like(saved.transpose(axes))
    message = error_of({"w": saved}, {"w": like})
    assert "resize" not in message
    transform = eval(re.search(r"transform=(\{.*\})", message)[1], {"path": "w", "np": np})
    assert np.array_equal(
        Saved({"w": saved}).load({"w": like}, transform=transform)["w"], saved.transpose(axes)
    )


@pytest.mark.parametrize(
    ("saved", "like", "offered"),
    [
        ((2, 6), (3, 4), False),
        ((50, 4), (4, 60), False),
        ((3, 3, 2), (2, 3, 3), False),
        ((4, 8), (8, 16), True),
    ],
)
def test_resize_is_offered_only_where_a_leaf_grows_or_shrinks(saved, like, offered):
    assert ("resize=" in error_of({"w": zeros(*saved)}, {"w": zeros(*like)})) == offered


@pytest.mark.parametrize(
    ("like", "advice"),
    [
        ("params", 'select="params"'),
        (["params", "step"], 'select=["params", "step"]'),
        ({"params": "model"}, 'rename={"params": "model"}'),
        (lambda path: path, "rename=function"),
        (np.transpose, 'transform={"**": function}'),
        ({"**/w": np.transpose}, "as `transform`"),
    ],
)
def test_another_argument_in_the_place_of_like_is_named(like, advice):
    assert advice in error_of({"params": {"w": X}, "step": 1}, like)


def test_text_in_like_is_not_taken_for_another_argument_where_some_of_it_was_saved():
    assert Saved("params").load("") == "params"
    assert "second argument" not in error_of({"name": "a", "step": 1}, {"name": ""})


@pytest.mark.parametrize("blank", [{}, [], None])
def test_a_blank_in_like_suggests_an_ellipsis(blank):
    tree = {"w": X, "run": {"config": {"depth": 2, "name": "a"}}}
    message = error_of(tree, {"w": X, "run": {"config": blank}, "unused": blank})
    assert "To load run/config as saved, put `...` there in `like`." in message and "partial=True" in message
    assert "`...`" not in error_of(Pair(X, X), Pair(X, blank))


def test_partial_keeps_the_value_of_like_where_none_was_saved(caplog):
    tree, like = {"step": 3, "best": None}, {"step": 0, "best": 0.5}
    assert "partial=True" in error_of(tree, like)
    assert Saved(tree).load(like, partial=True) == {"step": 3, "best": 0.5}
    assert "best   wanted, but saved as None" in caplog.text


@pytest.mark.parametrize(
    ("saved", "like", "words"),
    [
        (zeros(8, 3), X, "unreplicate"),
        (X, zeros(8, 3), "unreplicate(like)"),
        (zeros(2, 3), zeros(3, 2), "np.transpose"),
        (zeros(1), zeros(), "saved float32[1], wanted float32[]"),
        (zeros(2, dtype="uint32"), jax.random.key(0), "wrap_key_data"),
        (jax.random.key(0), zeros(2, dtype="uint32"), "in place of `jax.random.PRNGKey(0)`"),
        (jax.random.key(0, impl="rbg"), jax.random.key(0), "impl='rbg'"),
        ("relu", 0, "saved str 'relu', wanted int 0"),
        (X, "text", "saved float32[3], wanted str 'text'"),
        (X, abs, "wanted the function builtins.abs"),
        (abs, X, "saved the function builtins.abs"),
        (1.0, X, "saved float 1.0, wanted float32[3]"),
        (None, X, "wanted, but saved as None"),
        (None, 0.5, "wanted, but saved as None"),
        (X, None, "saved, but not in `like`"),
        ("blue", Colour.RED, "not a member of Colour"),
        (2**31, zeros(dtype="int32"), "cannot hold it"),
        (-1, zeros(dtype="uint8"), "cannot hold it"),
        (9, zeros(dtype=jnp.int4), "cannot hold it"),
        (-3, zeros(dtype=jnp.uint4), "cannot hold it"),
        (8.0, zeros(dtype=jnp.float4_e2m1fn), "cannot hold it"),
        (2, zeros(dtype=bool), "cannot hold it"),
        (1e300, zeros(), "cannot hold it"),
        (1e-300, zeros(), "cannot hold it"),
        (1j, zeros(), "cannot hold it"),
        (float("nan"), zeros(dtype="int32"), "cannot hold it"),
        (2**24 + 1, zeros(), "would round it"),
        (0.5, zeros(dtype="int32"), "would round it"),
    ],
)
def test_a_leaf_that_does_not_fit_is_named_with_both_sides(saved, like, words):
    message = error_of({"leaf": saved}, {"leaf": like})
    assert "\n  leaf   " in message
    assert words in message


@pytest.mark.parametrize(
    ("saved", "like", "expected"),
    [
        (jnp.int32(2**24 + 1), 0, 2**24 + 1),
        (np.int64(2**53 + 1), 0.0, 2**53 + 1),
        (np.int32(5), 0.0, 5.0),
        (np.float32(0.5), 0, 0.5),
        (np.float32("inf"), 0, float("inf")),
        (np.array(True), False, True),
        (7, np.int16(0), np.int16(7)),
        (0.1, zeros(), np.array(0.1, "float32")),
        (float("-inf"), zeros(), np.array("-inf", "float32")),
        (7, jax.ShapeDtypeStruct((), "int32"), jnp.int32(7)),
        (0.5, 0, 0.5),
        ("red", Colour.GREEN, Colour.RED),
    ],
)
def test_numbers_and_0d_arrays_match_without_losing_value(saved, like, expected):
    assert_same(Saved([saved]).load([like]), [expected])


def test_leaves_match_by_the_text_of_their_keys_and_never_by_position():
    forms = [
        {"a": Pair(X, [X + 1, X + 2])},
        {"a": {"second": {"1": X + 2, "0": X + 1}, "first": X}, "nothing": (None, {})},
        {"a/second/1": X + 2, "a/second/0": X + 1, "a/first": X},
        {("a", "first"): X, ("a", "second", 0): X + 1, ("a", "second", 1): X + 2},
    ]
    for tree in forms:
        for other in forms:
            like = jax.tree.map(np.zeros_like, other)
            assert_same(Saved(tree).load(like), jax.tree.map(lambda x: x, other))
            assert not any(leaf.any() for leaf in jax.tree.leaves(like))


def test_paths_that_read_the_same_match_by_their_exact_keys():
    both = {0: 1, "0": 2}
    assert Saved(both).load({"0": 0}, partial=True) == {"0": 2}
    assert Saved({"0": 2}).load({0: 0, "0": 0}, partial=True) == {0: 0, "0": 2}
    assert re.search("0 +saved, but not in", error_of(both, {"0": 0}))
    assert re.search("0#2 +wanted, but not saved", error_of({"0": 2}, both))


def test_either_byte_order_fits():
    assert Saved(X).load(X.astype(">f4")).tolist() == Saved(X.astype(">f4")).load(X).tolist() == [0, 1, 2]


def test_cast_keeps_to_conversions_that_keep_the_values():
    assert_same(Saved(X).load(zeros(3, dtype=jnp.bfloat16), cast=True), X.astype(jnp.bfloat16))
    assert "No cast" in error_of(X * 1j, X, cast=True)
    assert "No cast" in error_of(np.array("long"), np.array("x"), cast=True)
    with pytest.raises(ValueError, match="needs a `like`"):
        Saved(X).load(cast=True)


def test_a_like_that_holds_something_else_is_refused():
    with pytest.raises(UnsupportedTypeError, match="`w` in `like` is of type object"):
        Saved({"w": X}).load({"w": object()})
    with pytest.raises(UnsupportedTypeError, match="say where it goes with `to`"):
        Saved({"w": X}).load({"w": jax.device_put(X).sharding})


def test_control_characters_in_keys_are_spelled_out():
    message = error_of({"a\x1b[2J": X, "b": X}, {"a\x1b[2K": X, "b": X})
    assert "a\\x1b[2J" in message
    assert "\x1b" not in message


def test_a_very_long_error_keeps_its_count_and_advice():
    message = error_of({"params": layers(500)}, layers(500))
    assert "(2000 differences)" in message
    assert len(message.splitlines()) < 210


def test_to_is_one_target_or_a_prefix_of_the_tree():
    device = jax.devices()[1]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    saved = Saved({"a": [X, X], "b": {"c": X}, "d": X, "n": 1})
    layout = Format(Layout((0,)), jax.NamedSharding(mesh, jax.P()))
    assert [w.to for w in saved.match(to={"b": layout}).wanted] == [None, None, layout, None]
    for target in ("numpy", device, mesh, layout.sharding, layout):
        assert [w.to for w in saved.match(to=target).wanted] == [target] * 4
    found = saved.match(to={"a": (device, None), "b": mesh, "n": "numpy"}).wanted
    assert [(w.path, w.to) for w in found] == [("a/0", device), ("a/1", None), ("b/c", mesh), ("d", None)]
    with pytest.raises(MismatchError, match=r'"b/cc" in `to` matches no leaf.\nDid you mean "b/c"'):
        saved.match(to={"b": {"cc": device}})
