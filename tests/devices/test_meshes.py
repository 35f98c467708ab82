"""Saved meshes on other numbers of devices."""

import json
import math
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxckpt
from jaxckpt.devices.meshes import apply_rules, names_in, resize, seat
from jaxckpt.format.arrays import MeshSpec
from tests.rig import finish, mesh_of, on, ramp, start_python

LOAD = """
    import json, sys
    import jax, jaxckpt, numpy as np

    trees = {name: jaxckpt.load(f"{sys.argv[1]}/{name}") for name in ("whole", "wide", "apart")}
    for array in jax.tree.leaves(trees):
        assert (np.asarray(array).ravel() == np.arange(array.size)).all()
    jax.jit(lambda tree: sum(x.sum() for x in jax.tree.leaves(tree)))(trees["whole"])

    def place(x):
        mesh = getattr(x.sharding, "mesh", None)
        return {
            "pieces": x.size // x.addressable_shards[0].data.size,
            "devices": sorted(d.id for d in x.devices()),
            "axes": mesh and mesh.axis_names,
            "explicit": mesh and mesh.explicit_axes,
        }

    print(json.dumps(jax.tree.map(place, trees)))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    back = [jax.device_put(np.ones(48), jax.NamedSharding(mesh, jax.P("x"))), jax.numpy.ones(2)]
    if jax.device_count() == 1:
        back.append(jax.device_put(np.ones(2), jax.devices()[0]))
    jaxckpt.save(f"{sys.argv[1]}/from {jax.device_count()}", back)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    mesh = mesh_of(data=4, model=2)
    whole = {
        "even": on(mesh, ramp(24, 12), "data", "model"),
        "twos": on(mesh, ramp(8, 16), "data", "model"),
        "flat": on(mesh_of(all=8), ramp(24), "all"),
        "step": jnp.int32(0),
    }
    jaxckpt.save(folder / "whole", whole)
    jaxckpt.save(folder / "wide", on(mesh_of(kind=AxisType.Explicit, x=1, y=8), ramp(64), "y"))
    jaxckpt.save(folder / "apart", [on(mesh_of([n, n + 1], x=2), ramp(4), "x") for n in (2, 6)])
    return folder


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_a_tree_spreads_over_the_devices_at_hand_and_comes_back(folder, count):
    places = json.loads(finish(start_python(LOAD, folder, devices=count))[0])
    whole, wide, (first, second) = places["whole"], places["wide"], places["apart"]
    assert whole["even"]["axes"] == ["data", "model"] and wide["explicit"] == ["x", "y"]
    assert whole["even"]["pieces"] == whole["flat"]["pieces"] == count
    assert whole["twos"]["pieces"] == wide["pieces"] == math.gcd(count, 8)
    assert first["pieces"] == second["pieces"] == min(count, 2)
    assert set(first["devices"]).isdisjoint(second["devices"]) == (count >= 4)

    back = jaxckpt.load(folder / f"from {count}")
    assert back[0].sharding.shard_shape((48,)) == (6,)
    assert jax.jit(lambda tree: sum(x.sum() for x in tree))(back) == (52 if count == 1 else 50)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=2, max_size=3),
    st.lists(st.sampled_from([1, 2, 3, 4, 5, 16]), min_size=3, max_size=3),
    st.integers(1, 100),
)
def test_an_array_is_spread_as_far_as_its_shape_divides(sizes, multiples, count):
    """The last axis is not used, so it can take the devices that the array cannot."""
    names = tuple("abc"[: len(sizes)])
    shape = tuple(size * multiple for size, multiple in zip(sizes[:-1], multiples))
    fitted = resize(MeshSpec(names, tuple(sizes)), count, Counter({(shape, names[:-1]): 1000}))
    assert math.prod(fitted) == count
    if count == math.prod(sizes):
        assert fitted == tuple(sizes)
    else:
        pieces = math.prod(size for size, extent in zip(fitted, shape) if extent % size == 0)
        assert pieces == math.gcd(math.prod(shape), count)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 20))
def test_partial_meshes_always_get_seats_and_overlap_only_when_they_must(sizes, available):
    meshes = [MeshSpec(("x",), (size,), group=group, whole=False) for group, size in enumerate(sizes)]
    seats = seat(meshes, available)
    taken = [device for first, size in seats.values() for device in range(first, first + size)]
    assert [seats[group].size for group in range(len(sizes))] == [min(size, available) for size in sizes]
    assert max(taken) < available
    assert (len(set(taken)) == len(taken)) == (len(taken) <= available)


LOGICAL = st.sampled_from(["batch", "embed", "mlp", "heads"])
MESH_AXES = st.sampled_from([None, "x", "y", "z", ("x", "y"), ("z", "x"), ["y", "z"]])


@settings(max_examples=300)
@given(st.lists(LOGICAL | st.none(), max_size=4, unique=True), st.lists(st.tuples(LOGICAL, MESH_AXES)))
def test_rules_agree_with_flax(names, rules):
    expected = nn.logical_to_mesh_axes(tuple(names), rules)
    found = [tuple(axis for axis in axes if axis in "xyz") for axes in apply_rules(names, rules)]
    assert found == [names_in(axes) for axes in expected]
