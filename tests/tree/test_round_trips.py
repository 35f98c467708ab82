"""Trees come back with their types and bits, and what would not is refused."""

import collections
import dataclasses
import enum
import fractions
import functools
import gc
import pathlib
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxckpt
from jaxckpt.errors import MismatchError, UnsupportedTypeError
from jaxckpt.format.node_codec import encode_node
from jaxckpt.format.nodes import join_parts, own_parts
from jaxckpt.tree.containers import PerProcess, register
from jaxckpt.tree.describe import describe
from jaxckpt.tree.surgery import take
from tests.strategies import Colour, Empty, Pair, assert_same, trees
from tests.tree.trips import Saved

X = np.arange(3.0)


def blank_and_reversed(x):
    """The same structure with other values, and each dict in the opposite order."""
    if isinstance(x, dict):
        return type(x)((key, blank_and_reversed(value)) for key, value in reversed(x.items()))
    if isinstance(x, list | tuple):
        return getattr(type(x), "_make", type(x))(map(blank_and_reversed, x))
    if isinstance(x, jax.Array | np.ndarray):
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else np.zeros_like(x)
    return type(x)() if type(x) in (int, float, str, bytes) else x


def reordered(x):
    if isinstance(x, dict):
        return type(x)((key, reordered(value)) for key, value in reversed(x.items()))
    return getattr(type(x), "_make", type(x))(map(reordered, x)) if isinstance(x, list | tuple) else x


@settings(max_examples=200)
@given(trees())
def test_any_tree_round_trips(tree):
    saved = Saved(tree)
    assert len(set(saved.paths)) == len(saved.paths)
    assert_same(saved.load(), tree)
    assert_same(saved.load(rename=lambda path: path), tree)
    assert_same(reordered(saved.load(blank_and_reversed(tree))), tree)
    assert repr(encode_node(take(saved.root, saved.infos)[0])) == repr(encode_node(saved.root))


@pytest.mark.parametrize(
    "tree",
    [
        X,
        None,
        {0: X, "0": X + 1, "1": X + 2, 10: X + 3, 9: X + 4},
        {"mlp/~/linear": {"w": X}, "mlp": {"~": {"linear": {"w": X + 1}}}},
        {"state": (Empty(), {}, [], (), None), "none": np.zeros((0, 3))},
        np.random.default_rng(0).bit_generator.state,
        {"huge": -(7**9000), "names": np.array(["a", "bc"]), "day": np.datetime64("2020-01-01")},
    ],
    ids=["bare", "none", "digits", "slashes", "empty", "generator", "unusual"],
)
def test_trees_that_other_libraries_lose(tree):
    assert_same(Saved(tree).load(), tree)
    assert_same(reordered(Saved(tree).load(blank_and_reversed(tree))), tree)


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int
    dtype: object = jnp.bfloat16
    colour: Colour = Colour.RED
    home: pathlib.Path = pathlib.Path("data")

    def __post_init__(self):
        object.__setattr__(self, "width", self.width * 2)


def test_a_plain_dataclass_is_a_node():
    config = Config(4, np.float32, Colour.GREEN, pathlib.Path("/x"))
    assert Saved(config).load(Config(0)) == config
    assert_same(Saved(config).load(), dataclasses.asdict(config))


def test_classes_that_are_not_importable_come_from_like_or_are_stood_in_for():
    Point = collections.namedtuple("Point", "x y")
    Point.__qualname__ = "gone.Point"

    class Mode(enum.Enum):
        FAST = 1
        SLOW = 2

    saved = Saved(Point(1, Mode.SLOW))
    point = saved.load()
    assert (type(point).__name__, point.x, point.y.name, point.y.value) == ("Point", 1, "SLOW", 2)
    assert_same(Saved(point).load(Point(0, Mode.FAST)), Point(1, Mode.SLOW))


def test_a_namedtuple_whose_fields_changed_is_not_filled_by_position(monkeypatch):
    saved = Saved(Pair(1, 2))
    monkeypatch.setattr("tests.strategies.Pair", collections.namedtuple("Pair", "second first"))
    assert saved.load()._asdict() == {"first": 1, "second": 2}


def test_plain_gives_only_dicts_lists_and_tuples():
    tree = collections.OrderedDict(a=Pair([1], (2,)), b=PerProcess(3))
    assert_same(Saved(tree).load(plain=True), {"a": {"first": [1], "second": (2,)}, "b": 3})


def test_a_function_comes_from_like_or_says_that_it_must():
    saved = Saved({"act": functools.partial(jax.nn.gelu, approximate=False), "w": X})
    assert saved.load({"act": abs, "w": X})["act"] is abs
    assert list(saved.load({"w": X})) == ["w"]
    assert Saved({"w": X}).load({"act": abs, "w": X})["act"] is abs
    placeholder = saved.load()["act"]
    assert "gelu: saved by name only" in repr(placeholder)
    with pytest.raises(UnsupportedTypeError, match="Load with a `like`"):
        placeholder(X)
    assert Saved(placeholder).load() == placeholder


def test_the_description_does_not_follow_later_changes():
    tree = {"a": [1], "b": {"c": 2}}
    description = describe(tree)
    before = repr(description.root)
    tree["a"].append(2)
    tree["b"].clear()
    assert repr(description.root) == before


def test_no_array_is_kept_alive_by_a_reference_cycle():
    gc.disable()
    try:
        tree = {"a": [X + 1], "b": X + 2, "c": PerProcess(X + 3)}
        like = {"a": ..., "b": X + 4, "c": PerProcess(X + 5), "new": X + 6}
        found = Saved(tree).load(like, partial=True)
        arrays = [tree["b"], tree["c"].value, like["b"], like["new"], found["a"][0], found["b"]]
        references = list(map(weakref.ref, arrays))
        del tree, like, found, arrays
        assert [reference() is None for reference in references] == [True] * 6
    finally:
        gc.enable()


def cycle():
    found = []
    found.append(found)
    return found


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        (object(), r"is of type object.*jaxckpt.register\(object"),
        ({1, 2}, "Convert it to list"),
        (collections.Counter(), "Convert it to dict"),
        (Config, "is the class Config"),
        (np.array([None]), "has dtype object"),
        (np.zeros(2, "i4,f4"), "cannot be stored"),
        (np.ma.masked_array([1]), "is a MaskedArray"),
        (np.zeros((1,) * 33), "33 dimensions"),
        (jax.ShapeDtypeStruct((), "float32"), "has no values"),
        (..., "only in `like`"),
        ({object(): 1}, "has a key of type object"),
        (cycle(), "holds itself"),
        (PerProcess([PerProcess(1)]), "inside another"),
    ],
)
def test_anything_else_is_refused_with_its_path_and_the_remedy(leaf, words):
    with pytest.raises(UnsupportedTypeError, match=rf"(?s)^`a\\x1b/0[/0]*` in the tree .*{words}"):
        describe({"a\x1b": [leaf]})


@pytest.mark.parametrize(
    ("tree", "metadata", "words"),
    [
        ({"blob": bytes(1001)}, None, "`blob` in the tree"),
        ({"text": "é" * 501}, None, "`text` in the tree"),
        ({"n": 1 << 8100}, None, "`n` in the tree"),
        ({"a": bytes(600), "b": bytes(600)}, None, "`b` in the tree"),
        ({"a": {"k" * 1001: 1}}, None, "`a` in the tree"),
        ({"a": 1}, {"notes": ["x" * 1001]}, "metadata takes"),
    ],
)
def test_values_too_large_for_the_manifest_are_refused_at_the_call(
    tmp_path, monkeypatch, tree, metadata, words
):
    monkeypatch.setattr("jaxckpt.format.limits.VALUE_BYTES", 1000)
    with pytest.raises(UnsupportedTypeError, match=rf"(?s){words}.* the limit is .* as arrays"):
        jaxckpt.save_async(tmp_path, tree, metadata=metadata)
    assert not list(tmp_path.iterdir())


def test_the_tree_and_the_metadata_share_the_manifests_room(monkeypatch):
    monkeypatch.setattr("jaxckpt.format.limits.VALUE_BYTES", 1000)
    describe({"blob": bytes(600)})
    with pytest.raises(UnsupportedTypeError, match="`blob`"):
        describe({"blob": bytes(600)}, metadata=bytes(600))


def test_a_tracer_is_refused():
    with pytest.raises(UnsupportedTypeError, match=r"(?s)`w` .* outside `jit`"):
        jax.eval_shape(lambda w: describe({"real": X, "w": w}), 1.0)


class Buffer:
    def __init__(self, items):
        self.items = items


register(
    Buffer, name="tests.buffer", encode=lambda b: {"items": b.items}, decode=lambda t: Buffer(t["items"])
)


def test_a_registered_type_adds_no_level_and_returns_as_itself():
    saved = Saved({"b": Buffer(X)})
    assert saved.paths == ["b/items"]
    assert_same(saved.load()["b"].items, X)
    assert_same(saved.load({"b": Buffer(X * 0)})["b"].items, X)
    assert_same(saved.load(plain=True), {"b": {"items": X}})
    with pytest.raises(MismatchError, match=r"b/items +saved float64\[3\], wanted float64\[2\]"):
        saved.load({"b": Buffer(X[:2])})


def test_a_registered_object_with_no_arrays_takes_whatever_was_saved():
    saved, like = Saved({"b": Buffer([1, 2, 3]), "n": 1}), {"b": Buffer([]), "n": 0}
    assert saved.load(like)["b"].items == [1, 2, 3]
    assert saved.load(like, select="n")["b"] is like["b"]
    with pytest.raises(MismatchError, match="a Buffer is loaded whole or not at all"):
        saved.load(like, select="!b/items/0")


def test_a_type_that_is_no_longer_registered_returns_encoded_with_a_warning(monkeypatch, caplog):
    saved = Saved(Buffer(1))
    monkeypatch.setattr("jaxckpt.tree.template.BY_NAME", {})
    assert saved.load() == {"items": 1}
    assert "'tests.buffer'" in caplog.text


def test_register_refuses_bad_arguments():
    with pytest.raises(ValueError, match=r"already stands for .*Buffer"):
        register(fractions.Fraction, name="tests.buffer", encode=str, decode=str)
    with pytest.raises(ValueError, match="built into"):
        register(dict, name="dict", encode=str, decode=str)
    with pytest.raises(TypeError, match="takes a class"):
        register(Buffer(1), name="b", encode=str, decode=str)


@pytest.fixture
def two_processes():
    own = [describe({"data": PerProcess({"at": X + p}), "step": 7}) for p in range(2)]
    saved = Saved([X, X + 1])
    saved.root = join_parts(own[0].root, [own_parts(d.root) for d in own], 0, [0, 1])
    return saved


@pytest.mark.parametrize("inner", [None, ..., {"at": X}])
def test_a_per_process_value_returns_to_its_owner_who_reads_no_other(two_processes, inner):
    like = inner and {"data": PerProcess(inner), "step": 0}
    assert [w.origin for w in two_processes.match(like, process=(1, 2)).wanted] == [1]
    assert_same(two_processes.load(like, process=(1, 2))["data"].value, {"at": X + 1})


def test_another_number_of_processes_gets_every_value_or_an_error(two_processes):
    for like in (None, {"data": ..., "step": 0}):
        assert_same(two_processes.load(like)["data"].value, [{"at": X}, {"at": X + 1}])
    for inner in (..., {"at": X}):
        like = {"data": PerProcess(inner), "step": 0}
        with pytest.raises(
            MismatchError, match=r"1 difference\):\n +data +saved by 2 processes, wanted by 3"
        ):
            two_processes.load(like, process=(2, 3))
        assert two_processes.load(like, select="!data", process=(2, 3))["step"] == 7
    with pytest.raises(MismatchError, match="needs one in `like` too"):
        two_processes.load({"data": {"at": X}, "step": 0})


def test_matching_needs_neither_jax_nor_flax():
    program = """
import sys
sys.modules["flax"] = None
import numpy as np
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.tree.describe import describe
from jaxckpt.tree.match import match

box = Branch("box", (), (ArrayRef(0),), {"class": "flax.core.meta:Partitioned", "axes": ("x",)})
variable = Branch("variable", (), (ArrayRef(0),), {"classes": []})
root = Branch("state", ("a", "b", "c"), (box, variable, describe({"n": 1}).root))
found = match(root, [ArrayInfo((), np.dtype("f4"))], None, where="x", to="numpy").build([5])
assert found == {"a": 5, "b": 5, "c": {"n": 1}}, found
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=pathlib.Path(__file__).parents[2])
