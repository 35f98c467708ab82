"""Taking part of a checkpoint: rename, select, transform, partial, resize and `...`."""

import jax
import numpy as np
import pytest

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import MeshSpec, Spec
from jaxckpt.format.paths import leaves
from jaxckpt.tree.origins import saved_arrays
from jaxckpt.tree.patterns import glob
from jaxckpt.tree.surgery import take
from tests.strategies import Empty, Pair, assert_same
from tests.tree.trips import Saved

X = np.arange(3, dtype="float32")
W = np.arange(6, dtype="float32").reshape(2, 3)
ABSTRACT = jax.ShapeDtypeStruct((3,), "float32")
PARAMS = {"body": [{"kernel": W, "bias": X}, {"kernel": W + 1, "bias": None}], "head": {"kernel": W + 2}}
STATE = {"params": PARAMS, "opt": (Pair(X + 3, X + 4), Empty()), "step": 9}
SAVED = Saved(STATE)


def read(like=None, **arguments):
    return [wanted.path for wanted in SAVED.match(like, **arguments).wanted]


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("a", ["a", "a/b/c"], ["ab", "b/a"]),
        ("a/", ["a/b"], ["ab"]),
        ("*/k", ["a/k", "a/k/x"], ["k", "a/b/k"]),
        ("**/k", ["k", "a/b/k", "\n/k"], ["a/bk"]),
        ("a/**/k", ["a/k", "a/b/c/k"], ["ak"]),
        ("a/**", ["a", "a/b"], ["ab"]),
        ("**lora_*", ["x/y/lora_a"], ["x/lora"]),
        ("h.[0]?", ["h.[0]?"], ["hx0", "h.0x"]),
    ],
)
def test_globs(pattern, covered, not_covered):
    assert [path for path in covered + not_covered if glob(pattern)(path)] == covered


def test_select_reads_only_what_it_covers_and_keeps_whole_containers():
    assert read(select=["**/kernel", "!params/body/0"]) == ["params/body/1/kernel", "params/head/kernel"]
    assert_same(SAVED.load(select="!params"), {"opt": STATE["opt"], "step": 9})
    assert_same(SAVED.load(select="params"), {"params": PARAMS})


def test_a_sequence_that_loses_items_keeps_the_paths_of_the_others():
    assert_same(SAVED.load(select="params/body/1"), {"params": {"body": {1: PARAMS["body"][1]}}})
    assert_same(SAVED.load(select="opt/0/second"), {"opt": {0: {"second": X + 4}}})


def test_leaves_of_like_outside_select_stay_as_they_are():
    like = {"step": 0, "new": ABSTRACT, "params": ...}
    assert SAVED.load(like, select="step") == {"step": 9, "new": ABSTRACT, "params": ...}
    assert SAVED.load(like, select=["!new", "!opt"])["new"] is ABSTRACT


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"select": "parms"}, '"parms" in `select` matches no saved leaf.\nDid you mean "params"?'),
        ({"select": ["step", "kernel"]}, 'did you mean "**/kernel"?'),
        ({"select": "!zzz"}, "The paths start with: params, opt, step."),
        ({"select": []}, "leaves nothing to load"),
        ({"select": ["step", "!step"]}, "leaves nothing to load"),
        ({"rename": {"head": "x"}}, '"head" in `rename` matches no saved leaf.\nDid you mean "params/head"?'),
        ({"rename": {"param": "x"}}, "in `rename` matches no"),
        ({"transform": {"step": abs}}, "in `transform` matches no array"),
        ({"like": STATE, "resize": "embed"}, "in `resize` matches no"),
        ({"like": {"new": X}, "select": "new", "partial": True}, "matches no saved leaf"),
        ({"like": {"parms": PARAMS}, "partial": True}, 'rename={"params": "parms"}'),
        ({"rename": {"params/head": "params/body/0"}}, "both params/body/0/kernel and params/head/kernel"),
        ({"rename": {"step": "params"}}, "a leaf at params and others below it"),
    ],
)
def test_a_mistyped_argument_never_returns_the_untrained_model(arguments, words):
    with pytest.raises(MismatchError) as raised:
        SAVED.load(**arguments)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "arguments",
    [{"select": 3}, {"rename": ["a"]}, {"rename": {"step": 1}}, {"rename": lambda _: 1}, {"transform": abs}],
)
def test_an_argument_of_the_wrong_type_is_named(arguments):
    with pytest.raises(TypeError, match=f"`{next(iter(arguments))}`"):
        SAVED.load(**arguments)


def test_renamed_prefixes_move_whole_and_the_longest_wins():
    assert_same(SAVED.load(rename={"params": "", "": None}), PARAMS)
    assert_same(SAVED.load(rename={"": "old"}), {"old": STATE})
    moved = SAVED.load(rename={"params": "m", "params/head": "h", "opt": None})
    assert_same(moved, {"step": 9, "h": PARAMS["head"], "m": {"body": PARAMS["body"]}})


def test_prefixes_merge_and_select_sees_the_new_paths():
    saved = Saved({"base": {"l": {"w": W}}, "lora": {"l": {"a": X}}, "step": 1})
    assert_same(saved.load(rename={"base": "", "lora": ""}, select="l"), {"l": {"w": W, "a": X}})


def test_a_function_renames_drops_and_nests():
    found = Saved({"h.0.w": W, "h.0.mask": X}).load(
        rename=lambda p: None if "mask" in p else p.replace(".", "/")
    )
    assert_same(found, {"h": {"0": {"w": W}}})


def stack(path):
    index, _, rest = path.partition("/")
    return f"scan/{rest}", int(index)


def test_layers_stack_in_the_order_of_their_indices():
    saved = Saved({i: {"w": X + i, "eps": 0.5} for i in (2, 0, 1)})
    expected = {"scan": {"w": np.stack([X, X + 1, X + 2]), "eps": 0.5}}
    assert_same(saved.load(rename=stack), expected)
    assert_same(saved.load({"scan": {"w": np.zeros((3, 3), "f4"), "eps": 0.0}}, rename=stack), expected)
    saved.infos = [info._replace(spec=Spec(MeshSpec(("x",), (3,)), ("x",))) for info in saved.infos]
    assert saved.match(rename=stack).wanted[0].info.spec.partition == (None, "x")


@pytest.mark.parametrize(
    ("tree", "rename", "words"),
    [
        ({0: {"w": X}, 2: {"w": X}}, stack, r"no part fills scan/w\[1\]"),
        ([{"w": X}, {"w": W}], stack, r"0/w is float32\[3\] and 1/w is float32\[2, 3\]"),
        ([{"w": 1}, {"w": 2}], stack, "0/w is int 1 and 1/w is int 2"),
        ([X, X], lambda path: ("w", 0), "both 0 and 1"),
        ([X, X], lambda path: ("w", 0) if path == "0" else "w", "both 0 and 1"),
        ([X, X], lambda path: ("w", 0) if path == "1" else "w", "both 0 and 1"),
    ],
)
def test_layers_that_do_not_stack_are_named(tree, rename, words):
    with pytest.raises(MismatchError, match=words):
        Saved(tree).load(rename=rename)


def test_transforms_apply_in_order_before_shapes_are_compared():
    saved, transform = Saved({"w": W, "b": X}), {"w": np.transpose, "*": lambda x: x[:2]}
    expected = {"w": W.T[:2], "b": X[:2]}
    assert_same(saved.load(transform=transform), expected)
    assert_same(saved.load({k: v * 0 for k, v in expected.items()}, transform=transform), expected)


def test_what_a_transform_returns_is_checked_cast_and_resized():
    saved, transform = Saved({"w": W}), {"w": np.transpose}
    with pytest.raises(MismatchError, match=r"w +transformed to float32\[3, 2\], wanted float32\[2, 3\]"):
        saved.load({"w": W}, transform=transform)
    with pytest.raises(MismatchError, match="returned NoneType for w"):
        saved.load(transform={"w": lambda x: None})
    with pytest.raises(ValueError, match=r"`transform` on w, float32\[2, 3\]"):
        saved.load(transform={"w": lambda x: x.reshape(5)})
    like = {"w": np.full((4, 1), 9, "f2")}
    found = saved.load(like, transform=transform, cast=True, resize="w")
    assert_same(found, {"w": np.array([[0], [1], [2], [9]], "f2")})
    assert (like["w"] == 9).all()


def test_resize_takes_the_overlap_of_only_the_leaves_it_names():
    saved, like = Saved({"a": X, "b": X}), {"a": np.full(4, 9, "f4"), "b": X[:2]}
    assert_same(saved.load(like, resize="*"), {"a": np.array([0, 1, 2, 9], "f4"), "b": X[:2]})
    with pytest.raises(MismatchError, match=r"1 difference\):\n  b "):
        saved.load(like, resize="a")
    with pytest.raises(MismatchError, match="put a real array there"):
        Saved(X[:2]).load(ABSTRACT, resize="**")
    with pytest.raises(MismatchError, match="wanted float32"):
        Saved(W).load(X, resize="**")


def test_partial_loads_what_both_have_and_logs_the_rest(caplog):
    assert_same(SAVED.load({"step": 0, "new": X}, partial=True), {"step": 9, "new": X})
    assert "new" in caplog.text
    assert "params/head/kernel" in caplog.text
    with pytest.raises(MismatchError, match="abstract in `like`"):
        SAVED.load({"step": 0, "new": ABSTRACT}, partial=True)
    with pytest.raises(MismatchError, match=r"saved float32\[2, 3\], wanted float32\[3\]"):
        SAVED.load({"step": 0, "params/head/kernel": X}, partial=True)


def test_an_ellipsis_takes_its_subtree_as_saved():
    assert_same(SAVED.load({"params": ..., "opt": (..., ...), "step": 0}), STATE)
    assert_same(SAVED.load(...), STATE)
    assert_same(SAVED.load({"m": ...}, rename={"params": "m"}, select="m"), {"m": PARAMS})
    assert_same(Saved({"a/b": X, "a/c": 1}).load({"a": ...}), {"a": {"b": X, "c": 1}})
    assert_same(Saved({"a": X, "b": None}).load({"a": X, "b": ...}), {"a": X, "b": None})
    with pytest.raises(MismatchError, match=r"absent +wanted, but not saved"):
        Saved({"a": X}).load({"a": X, "absent": ...})


def test_take_gives_a_description_and_the_sources_of_its_arrays():
    root, sources = take(SAVED.root, SAVED.infos, select="**/kernel", rename={"params": ""})
    assert [(leaf.path, sources[leaf.node.array][0]) for leaf in leaves(root)] == [
        ("body/0/kernel", 0),
        ("body/1/kernel", 2),
        ("head/kernel", 3),
    ]
    saved = Saved({1: {"w": X}, 0: {"w": X}})
    assert [*saved_arrays(take(saved.root, saved.infos, rename=stack)[1][0][0])] == [1, 0]


@pytest.mark.parametrize("pattern", ["**/a/**/a/**/b", "**a**a**b", "**/*a*a*a*b"])
def test_a_path_of_very_many_keys_is_matched(pattern):
    """With backtracking, or a copy of the path for each key, this would take hours."""
    saved = Saved({"a/" * 200_000 + "a" * 200_000: X, "a/a/b": X + 1, "aaab": X + 2})
    found = saved.load(select=pattern, rename={"aaab": "a/a/aaab"}, to={"a": "numpy"})
    assert 0 < len(jax.tree.leaves(found)) < 3
