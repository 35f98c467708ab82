"""A save records which floating-point arrays hold a NaN or an infinity, alike on every route."""

import importlib
import json

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.cli.main import main
from jaxckpt.format import dtypes
from jaxckpt.format.chunks import block_crcs
from jaxckpt.format.manifest import decode_manifest
from jaxckpt.storage.python_queue import numpy_check_part
from tests.accelerator import accelerators
from tests.needs import need_native
from tests.rig import mesh_of, on

MIB = 2**20
NAMES = [name for name in (*dtypes.STANDARD, *dtypes.EXTENDED) if "float" in name or "complex" in name]


def flags(path, **options):
    return {name: leaf.finite for name, leaf in jaxckpt.inspect(path, **options).leaves.items()}


def is_finite(array):
    with np.errstate(all="ignore"):
        return np.isfinite(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))


def every_pattern(name):
    """Each value of the top 16 bits, which decide, over low bits that are all clear or all set."""
    dtype = dtypes.dtype_named(name)
    width = dtype.itemsize // (1 + (dtype.kind == "c"))
    if width == 1:
        return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    low = 8 * width - 16
    top = np.arange(2**16, dtype=f"u{width}") << low
    return np.stack([top, top | (1 << low) - 1], axis=1).reshape(-1).view(dtype)


@pytest.fixture(params=["native", "numpy"])
def check_part(request):
    if request.param == "numpy":
        return numpy_check_part
    need_native()
    return importlib.import_module("jaxckpt._native").check_part


@pytest.mark.parametrize("size", [0, 4, 2**14 + 4, MIB, 2 * MIB + 516])
def test_a_part_is_checksummed_and_searched_with_or_without_a_copy(check_part, size):
    part, pattern = np.arange(size // 4, dtype=np.float32), dtypes.FLOATS["float32"]
    for found in (False, bool(size)):
        part[size // 8 :][:found] = np.inf
        data, copy = part.view(np.uint8), np.zeros(size, np.uint8)
        assert check_part(data, pattern) == check_part(data, pattern, copy) == (block_crcs(data), found)
        assert np.array_equal(copy, data) and not check_part(data, None)[1]


@pytest.mark.parametrize("name", NAMES)
def test_the_search_agrees_with_numpy_at_any_position_and_alignment(name, check_part):
    def search(data, pattern):
        return check_part(data, pattern)[1]

    values = every_pattern(name)
    good, bad, pattern = values[is_finite(values)], values[~is_finite(values)], dtypes.FLOATS[name]
    assert not search(good.view(np.uint8), pattern) and not search(good[:0].view(np.uint8), pattern)
    for n in range(len(bad)):
        count = 1 + n % 301
        array = np.empty(count * values.itemsize + 8, np.uint8)[n % 8 :][: count * values.itemsize]
        array.view(values.dtype)[:] = np.resize(good[-count:], count)
        assert not search(array, pattern)
        array.view(values.dtype)[-1 - n * 7 % count] = bad[n]
        assert search(array, pattern)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_type_gives_the_same_answer_on_every_engine(tmp_path, engine, compression):
    tree, expected = {"odd": np.arange(3, dtype=np.int8), "rate": float("nan")}, {"odd": None, "rate": None}
    for name in NAMES:
        values = every_pattern(name)
        good, bad = values[is_finite(values)], values[~is_finite(values)]
        arrays = {"good": good, "empty": good[:0], "first": np.concatenate([bad[:1], good[:999]])}
        tree[name] = arrays | {"last": np.concatenate([good[:998], bad[-1:]]), "only": bad[:1]}
        expected |= {f"{name}/{key}": bool(is_finite(array).all()) for key, array in tree[name].items()}
    tree["swapped"] = {"good": np.array([1.9960938], ">f4"), "bad": np.array([np.inf], ">f4")}
    tree["imaginary"], tree["scalar"] = np.array([complex(1, np.nan)], np.complex64), np.float16("inf")
    expected |= {"swapped/good": True, "swapped/bad": False, "imaginary": False, "scalar": False}
    jaxckpt.save(tmp_path, tree, options=Options(engine=engine, compression=compression))
    assert flags(tmp_path) == expected


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_one_element_is_found_where_a_buffer_or_a_block_ends(tmp_path, engine, compression):
    # The odd bytes come first in the pack, so the engine's buffers end inside an element.
    places = [0, MIB // 32 - 1, MIB // 8 - 1, MIB // 8, MIB // 4 - 1, MIB // 4, MIB // 4 + 8]
    options = Options(engine=engine, compression=compression, pack_below=4 * MIB)
    for place in places:
        array = np.full(places[-1] + 1, np.finfo(np.float64).max)
        tree = {"a": np.full(1, 255, np.uint8), "b": array, "c": array.copy()}
        array[place] = np.nan
        jaxckpt.save(tmp_path, tree, options=options, overwrite=True)
        assert flags(tmp_path) == {"a": None, "b": False, "c": True}
        assert jaxckpt.load(tmp_path)["b"].tobytes() == array.tobytes()


@pytest.mark.parametrize("name", ["float8_e5m2", "bfloat16", "float32"])
def test_one_element_is_found_anywhere_in_the_lines_that_the_engine_copies_together(tmp_path, engine, name):
    values = every_pattern(name)
    good = np.resize(values[is_finite(values)], 24 * 2**10 // values.itemsize)
    places = [stream * 2**12 + 64 + at for stream in range(6) for at in range(0, 64, values.itemsize)]
    tree = {str(place): good.copy() for place in places}
    for place, array in zip(places, tree.values()):
        array[place // values.itemsize] = values[~is_finite(values)][0]
    jaxckpt.save(tmp_path, tree | {"good": good}, options=Options(engine=engine))
    assert flags(tmp_path) == dict.fromkeys(tree, False) | {"good": True}


def diverged():
    weights = np.ones((64, 512), ml_dtypes.bfloat16)
    bad = weights.copy()
    bad[37, 400] = np.nan
    return {"good": on(mesh_of(x=8), weights, "x"), "bad": on(mesh_of(x=8), bad, "x")}


def test_one_shard_of_an_accelerator_counts_for_its_array(tmp_path):
    with accelerators():
        jaxckpt.save_async(tmp_path, diverged()).wait()
    assert flags(tmp_path) == {"good": True, "bad": False}
    assert decode_manifest((tmp_path / "manifest.msgpack").read_bytes(), "").nonfinite == ["bad"]


def test_a_conversion_records_what_it_writes(tmp_path):
    np.savez(tmp_path / "in.npz", good=np.ones(3), bad=np.array([np.nan]))
    assert flags(tmp_path / "in.npz") == {"good": None, "bad": None}
    jaxckpt.convert(tmp_path / "in.npz", tmp_path / "a", format="jaxckpt")
    assert flags(tmp_path / "a") == {"good": True, "bad": False}
    jaxckpt.convert(tmp_path / "a", tmp_path / "b", format="jaxckpt", dtype="bfloat16")
    jaxckpt.copy(tmp_path / "b", tmp_path / "c")
    assert flags(tmp_path / "c") == {"good": True, "bad": False}


def test_ls_names_them_and_keeps_them_out_of_folded_rows(tmp_path, capsys):
    jaxckpt.save(tmp_path, {"layers": [jax.numpy.full(2, np.nan if n == 49 else 0.0) for n in range(50)]})
    main(["ls", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert "not finite: layers/49" in lines
    assert ["not finite" in line for line in lines if "float32" in line] == [False, True]
    main(["ls", "--json", str(tmp_path)])
    leaves = json.loads(capsys.readouterr().out)["leaves"]
    assert [leaves[f"layers/{n}"]["finite"] for n in (48, 49)] == [True, False]
