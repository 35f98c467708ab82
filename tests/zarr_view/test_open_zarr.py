"""`open_zarr` gives a real, lazy, verified, read-only group."""

import asyncio
import importlib.metadata
import threading
import tomllib

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import jaxckpt
from jaxckpt import Options
from jaxckpt.format.dtypes import EXTENDED
from jaxckpt.zarr_view import dtypes
from tests.rig import MIB, ROOT, assert_holds, finish, mesh_of, on, ramp, recorded_reads, start_python
from tests.strategies import DTYPES, random_array


def arrays_of(group):
    return {name: node for name, node in group.members(max_depth=None) if isinstance(node, zarr.Array)}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_array_is_under_its_path(tmp_path, engine, compression):
    values = {f"types/{dtype.name}": random_array(dtype, (3, 5), 0) for dtype in DTYPES}
    values |= {
        "padded": ramp(601, 499),
        "none": ramp(0, 3),
        "text": np.array(["a", "é"]),
        "0d": np.array(2.5),
    }
    key = jax.random.key(3)
    tree = values | {"mesh": [on(mesh_of(x=4, y=2), ramp(8, 6), "x", "y")], "key": key, "step": 4}
    values |= {"mesh/0": ramp(8, 6), "key": np.asarray(jax.random.key_data(key))}
    options = Options(engine=engine, compression=compression, memory_limit=MIB, pack_below=1000)
    jaxckpt.save(tmp_path, tree, metadata={"lr": 0.5}, options=options)

    group = jaxckpt.open_zarr(tmp_path, options=options)
    assert type(group) is zarr.Group and set(arrays_of(group)) == set(values)
    for path, value in values.items():
        assert_holds(np.asarray(group[path][...]), value)
    assert_holds(group["mesh"]["0"][1:7:2, 2:5], ramp(8, 6)[1:7:2, 2:5])
    assert_holds(group["types/bfloat16"][1:, 2], values["types/bfloat16"][1:, 2])
    notes = {"values": {"step": 4}, "prng_keys": {"key": "threefry2x32"}, "metadata": {"lr": 0.5}}
    assert group.attrs["jaxckpt"] == notes
    assert "step" not in group and "padded/c.0.0" not in group


def test_only_names_that_zarr_forbids_change(tmp_path):
    kept = ["W", "w", "é 日本", "x" * 300, ".hidden", "c.0", "100%#?"]
    changed = ["..", ".", "", "zarr.json", "__a", "a\\b", "w/x", "a//b", "~2E"]
    jaxckpt.save(tmp_path, {key: np.full(2, n) for n, key in enumerate(kept + changed)})
    group = jaxckpt.open_zarr(tmp_path)
    paths = group.attrs["jaxckpt"]["paths"]
    assert list(paths) == changed and len(arrays_of(group)) == len(kept + changed)
    for n, key in enumerate(kept + changed):
        assert group[paths.get(key, key)][0] == n


def test_a_slice_reads_little_and_leaves_no_threads(tmp_path):
    jaxckpt.save(tmp_path, {"w": ramp(4096, 1024)})
    with recorded_reads() as reads:
        array = jaxckpt.open_zarr(tmp_path, options=Options(engine="tensorstore"))["w"]
        assert not reads
        before = {thread for thread in threading.enumerate() if thread.name == "jaxckpt"}
        assert_holds(array[2000], ramp(4096, 1024)[2000])
    assert 0 < sum(length for _, _, length in reads) <= 4 * MIB
    assert {thread for thread in threading.enumerate() if thread.name == "jaxckpt"} <= before


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(bytes(64)), lambda path: path.unlink()])
def test_damage_raises_and_is_never_read_as_zeros(tmp_path, harm):
    jaxckpt.save(tmp_path, {"w": on(mesh_of(x=2), ramp(32), "x")}, options=Options(pack_below=0))
    harm(*tmp_path.glob("*/arrays/w/c.1"))
    array = jaxckpt.open_zarr(tmp_path)["w"]
    assert_holds(array[:16], ramp(16))
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="Leaf w is damaged"):
        array[16:]


def test_an_overwrite_is_never_mixed_in(tmp_path):
    jaxckpt.save(tmp_path, {"w": ramp(4)})
    group = jaxckpt.open_zarr(tmp_path)
    jaxckpt.save(tmp_path, {"w": -ramp(4)}, overwrite=True)
    with pytest.raises(jaxckpt.CheckpointError, match="overwritten"):
        group["w"][:]


def test_it_is_read_only(tmp_path):
    jaxckpt.save(tmp_path, {"w": ramp(4)})
    group = jaxckpt.open_zarr(tmp_path)
    for change in (
        lambda: group["w"].__setitem__(0, 1),
        lambda: group.create_group("new"),
        lambda: group.attrs.update(a=1),
        lambda: group.__delitem__("w"),
    ):
        with pytest.raises(ValueError, match=r"read.only"):
            change()


def test_the_store_lists_and_serves_ranges(tmp_path):
    jaxckpt.save(tmp_path, {"a": {"w": on(mesh_of(x=2), ramp(8, dtype="u1"), "x")}})
    store = jaxckpt.open_zarr(tmp_path).store
    ranges = [RangeByteRequest(1, 3), OffsetByteRequest(3), SuffixByteRequest(2), SuffixByteRequest(9)]

    async def check():
        chunks = {"a/w/c.0", "a/w/c.1"}
        assert {key async for key in store.list()} == {"zarr.json", "a/zarr.json", "a/w/zarr.json", *chunks}
        assert {key async for key in store.list_prefix("a/w/c")} == chunks
        assert {name async for name in store.list_dir("a/w/")} == {"zarr.json", "c.0", "c.1"}
        assert [await store.exists(f"a/w/{name}") for name in ("c.1", "c.2", "c.0.0", "c")] == [1, 0, 0, 0]
        parts = await store.get_partial_values(default_buffer_prototype(), [("a/w/c.1", r) for r in ranges])
        assert [list(part.to_bytes()) for part in parts] == [[5, 6], [7], [6, 7], [4, 5, 6, 7]]

    asyncio.run(check())


def test_it_opens_other_formats(tmp_path):
    safetensors.numpy.save_file({"h.0/w": ramp(3, 4)}, tmp_path / "m.safetensors")
    assert_holds(jaxckpt.open_zarr(tmp_path / "m.safetensors")["h.0/w"][1:], ramp(3, 4)[1:])


def test_it_opens_a_bucket(bucket):
    jaxckpt.save(bucket.url, {"small": ramp(5), "large": on(mesh_of(x=2), ramp(1024, 512), "x")})
    group = jaxckpt.open_zarr(bucket.url)
    assert_holds(group["small"][:], ramp(5))
    assert_holds(group["large"][510:514], ramp(1024, 512)[510:514])


@pytest.mark.parametrize("fill", [0, 1.5, float("nan"), float("-inf")])
def test_the_registered_types_serve_other_arrays_too(tmp_path, fill):
    dtypes.register()
    zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype=ml_dtypes.bfloat16, fill_value=fill)[:2] = 3
    assert_holds(zarr.open_array(tmp_path)[:], np.array([3, 3, fill, fill], ml_dtypes.bfloat16))


def test_the_entry_points_name_every_type(tmp_path):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["zarr.data_type"]
    assert set(points) == set(EXTENDED)
    for name, value in points.items():
        assert importlib.metadata.EntryPoint(name, value, "zarr.data_type").load()._zarr_v3_name == name
    if tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 4):
        return  # it does not load them

    installed = tmp_path / "types-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: types\nVersion: 1\n")
    lines = ["[zarr.data_type]", *(f"{name} = {value}" for name, value in points.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    jaxckpt.save(tmp_path / "c", {"w": ramp(3, dtype=ml_dtypes.bfloat16)}, options=Options(pack_below=0))
    code = """
        import sys; sys.path.append(sys.argv[1])
        import zarr
        value = zarr.open_array(sys.argv[2], mode="r")[:]
        print(value.dtype, value.tolist(), "jax" in sys.modules)
    """
    output, _ = finish(start_python(code, tmp_path, *tmp_path.glob("c/*/arrays/w")))
    assert output == "bfloat16 [0.0, 1.0, 2.0] False\n"
