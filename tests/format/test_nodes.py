"""The encoding of descriptions and metadata, leaf paths, and joining the parts of several processes."""

import copy
import enum
import random
import sys
import types

import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import limits
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.format.nodes import (
    ArrayRef,
    Branch,
    EnumMember,
    Value,
    imported_class,
    join_parts,
    own_parts,
    revived,
    without_parts,
)
from jaxckpt.format.paths import leaves
from jaxckpt.tree.containers import PerProcess
from jaxckpt.tree.describe import describe
from jaxckpt.tree.match import match
from tests import strategies
from tests.tree.trips import Saved

X = np.zeros(2)
LEAF = {"array": 0}


def paths(tree):
    return [leaf.path for leaf in leaves(describe(tree).root)]


def test_format_1_is_frozen():
    tree = {"w": X, 3: [None, 2**64, "\ud800"], (1, "a"): strategies.Pair(1j, strategies.Colour.RED)}
    colour = {"type": "enum", "class": "tests.strategies:Colour", "name": "RED", "value": "red"}
    assert encode_node(describe(tree).root) == {
        "kind": "dict",
        "keys": ["w", 3, {"type": "tuple", "items": [1, "a"]}],
        "children": [
            {"array": 0},
            {
                "kind": "list",
                "children": [
                    {"value": None},
                    {"value": {"type": "int", "bytes": b"\x01" + bytes(8)}},
                    {"value": {"type": "str", "bytes": b"\xed\xa0\x80"}},
                ],
            },
            {
                "kind": "namedtuple",
                "keys": ["first", "second"],
                "children": [{"value": {"type": "complex", "real": 0.0, "imag": 1.0}}, {"value": colour}],
                "info": {"class": "tests.strategies:Pair"},
            },
        ],
    }


@given(
    st.recursive(
        strategies.values,
        lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(strategies.keys, x),
        max_leaves=8,
    )
)
def test_metadata_keeps_its_types_and_bits(metadata):
    strategies.assert_same(decode_value(msgpack.unpackb(msgpack.packb(encode_value(metadata)))), metadata)


def test_scalars_in_metadata_become_python_numbers():
    found = decode_value(encode_value([np.float64(0.5), jnp.bfloat16(2), np.array(3), np.True_]))
    strategies.assert_same(found, [0.5, 2.0, 3, True])


def test_metadata_that_is_not_plain_is_refused_by_key():
    with pytest.raises(UnsupportedTypeError, match=r"metadata\['run'\]\[1\] is of type ndarray"):
        encode_value({"run": [0, X]})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UnsupportedTypeError, match="holds itself"):
        encode_value(cycle)


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        ([], "not a map"),
        ({"array": 1}, "names array 1, and there are 1"),
        ({"array": -1}, "names array -1"),
        ({"array": False}, "names array False"),
        ({"value": [1]}, "holds a list"),
        ({"value": msgpack.ExtType(1, b"")}, "in place of a map"),
        ({"value": {"type": "pickle"}}, "unknown type 'pickle'"),
        ({"value": {"type": "list"}}, "unknown type 'list'"),
        ({"value": {"type": "dtype", "name": "object", "form": "little"}}, "'object'.* unknown"),
        ({"value": {"type": "str", "bytes": b"\xff"}}, "can't decode"),
        ({"kind": "set\x1b", "children": []}, r"unknown kind 'set\\x1b'"),
        ({"kind": "dict", "children": [LEAF]}, "`keys`.* missing"),
        ({"kind": "dict", "keys": [], "children": [LEAF]}, "0 keys for 1"),
        ({"kind": "dict", "keys": [1, True], "children": [LEAF, LEAF]}, "same key twice"),
        ({"kind": "dict", "keys": [[]], "children": [LEAF]}, "a list for a key"),
        ({"kind": "box", "children": []}, "0 children"),
        ({"kind": "registered", "children": [LEAF]}, "lacks its name"),
        ({"kind": "box", "children": [LEAF], "info": {"class": "", "axes": 3}}, "3 for its axes"),
        (
            {"kind": "per_process", "children": [{"kind": "per_process", "children": [LEAF]}]},
            "inside another",
        ),
    ],
)
def test_an_invalid_description_is_refused_with_the_cause(encoded, cause):
    with pytest.raises(ValueError, match=cause):
        decode_node(encoded, 1)


def test_unknown_entries_are_ignored():
    node = decode_node({"kind": "list", "children": [{"array": 0, "new": 1}], "info": {"new": {}}}, 1)
    assert node == Branch("list", (0,), (ArrayRef(0),))


@pytest.mark.parametrize(
    ("limit", "value", "fits", "too_much"),
    [
        ("NESTING", 3, [[[1]]], [[[[1]]]]),
        ("LEAVES", 3, [1, [2, 3]], [1, [2, 3], ()]),
        ("MANIFEST_BYTES", 10, {"abcd": [1, 2]}, {"abcde": [1, 2]}),
    ],
)
def test_writer_and_reader_have_the_same_limits(monkeypatch, limit, value, fits, too_much):
    written = encode_node(describe(too_much).root)
    monkeypatch.setattr(limits, limit, value)
    assert Saved(fits).load() == fits
    with pytest.raises(UnsupportedTypeError):
        describe(too_much)
    with pytest.raises(ValueError, match="more than"):
        decode_node(written, 0)


def test_the_deepest_tree_with_the_deepest_key_round_trips():
    key = 0
    for _ in range(limits.NESTING):
        key = (key,)
    tree = {key: 1}
    for _ in range(limits.NESTING - 1):
        tree = {"a": tree}
    assert Saved(tree).load() == Saved(tree).load(tree) == tree


def test_a_mutated_description_is_refused_or_loads():
    from flax import linen, nnx

    param = nnx.Param(X, note=("a", 1))
    boxes = [linen.LogicallyPartitioned(X, ("a",), rules=(("a", "x"),)), nnx.State({"a": param, "b": param})]
    values = [strategies.Access.READ, np.float32, np.dtype("i2"), 2**70, 1j, len]
    saved = Saved({"boxes": boxes, (1, "k"): strategies.Pair(values, PerProcess(X))})
    valid, rng, loaded = encode_node(saved.root), random.Random(0), 0

    def places(x):
        for key in x if isinstance(x, dict) else range(len(x)):
            yield x, key
            if isinstance(x[key], dict | list):
                yield from places(x[key])

    pool = [None, -1, 0, 1.5, "", b"", [], {}, "list", *(x[key] for x, key in places(valid))]
    for _ in range(1500):
        encoded = copy.deepcopy(valid)
        holder, key = rng.choice(list(places(encoded)))
        holder[key] = rng.choice(pool)
        try:
            root = decode_node(encoded, len(saved.infos))
        except ValueError:
            continue
        matched = match(root, saved.infos, None, where="x")
        matched.build([X] * len(matched.wanted))
        loaded += 1
    assert 100 < loaded < 1400


def test_looking_for_a_class_imports_and_calls_nothing(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail(f"looked up {name}")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    assert imported_class("lazy:Thing", enum.Enum) is None
    assert imported_class("builtins:dict", enum.Enum) is None
    member = EnumMember("this:Thing", "A", 1)
    assert revived(member) is member
    assert "this" not in sys.modules


def test_paths_are_keys_as_a_person_would_type_them():
    tree = {
        "a": [X, None, {}],
        1: 0,
        None: 0,
        0.5: 0,
        ("b", 2): 0,
        strategies.Colour.RED: 0,
        1 << 20000: None,
    }
    assert paths(tree) == ["a/0", "1", "None", "0.5", "b/2", "RED"]
    assert paths(X) == [""]


def test_paths_that_read_the_same_get_distinct_names():
    assert paths({0: X, "0": X, "0#2": X, "a": {"b": X}, "a/b": X}) == ["0", "0#3", "0#2", "a/b", "a/b#2"]


def test_the_parts_of_processes_join_into_one_tree():
    own = [
        describe({"data": PerProcess({"seen": [X] * (p + 1)}), "w": X, "n": PerProcess(p)}, p)
        for p in range(3)
    ]
    assert [d.shared for d in own] == [1, 1, 1]
    assert own[1].keys == [("w",), ("data", "1", "seen", "0"), ("data", "1", "seen", "1")]
    assert len({msgpack.packb(encode_node(without_parts(d.root))) for d in own}) == 1
    root = join_parts(own[0].root, [own_parts(d.root) for d in own], 1, [0, 1, 3])
    found = {leaf.path: leaf.node for leaf in leaves(decode_node(encode_node(root), 7))}
    seen = [f"data/{p}/seen/{i}" for p in range(3) for i in range(p + 1)]
    assert [found[path].array for path in ["w", *seen]] == list(range(7))
    assert found["n/2"] == Value(2)
