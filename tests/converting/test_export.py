"""`export` is `convert` with a live tree as the source, and both take `transform`, `metadata` and `files`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import zarr
from flax import nnx

import jaxckpt
from jaxckpt import Options, Part
from jaxckpt.converting import live
from tests.accelerator import accelerators
from tests.rig import MIB, assert_holds, mesh_of, on, ramp

W = ramp(256, 384)


def header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def state():
    mesh = mesh_of(x=4, y=2)
    return {
        "both": on(mesh, W, "x", "y"),
        "rows": on(mesh, W.astype(jnp.bfloat16), "x"),
        "replicated": on(mesh, W),
        "offloaded": on(mesh, W, None, "y", memory_kind="pinned_host"),
        "numpy": {"plain": W, "columns": W.T, "big endian": W.astype(">f4"), "scalar": np.int16(3)},
        "scalar": jnp.array(2.5),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.split(jax.random.key(1), 3),
        "step": 7,
    }


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
def test_an_export_is_the_conversion_of_a_save(tmp_path, count):
    options = Options(memory_limit=MIB)
    with accelerators(count), jax.transfer_guard_device_to_host("disallow"):
        tree = state()
        jaxckpt.save(tmp_path / "saved", tree)
        jaxckpt.export(tmp_path / "live.safetensors", tree, options=options)
        jaxckpt.export(tmp_path / "own", tree, format="jaxckpt", options=options)
    for name in ("saved", "own"):
        jaxckpt.convert(tmp_path / name, tmp_path / f"{name}.safetensors", format="safetensors")
        assert (tmp_path / f"{name}.safetensors").read_bytes() == (tmp_path / "live.safetensors").read_bytes()
    assert jaxckpt.inspect(tmp_path / "own").leaves == jaxckpt.inspect(tmp_path / "saved").leaves
    assert_holds(safetensors.numpy.load_file(tmp_path / "live.safetensors")["both"], W)


@pytest.mark.parametrize("format", ["safetensors", "zarr", "jaxckpt", "orbax"])
def test_a_module_is_renamed_transformed_and_cast_and_left_as_it_was(tmp_path, format):
    model = nnx.Linear(6, 4, rngs=nnx.Rngs(0))
    kernel = np.array(model.kernel[...])

    def negate(value):
        value *= -1
        return value

    def rename(path):
        return [Part(f"w{n}", take=np.s_[:, 2 * n : 2 * n + 2]) for n in (0, 1)] if path == "kernel" else path

    transform = {"w1": np.transpose, "w*": negate}
    jaxckpt.export(
        tmp_path, model, format=format, rename=rename, select="!bias", transform=transform, dtype="f2"
    )
    found = zarr.open_group(tmp_path, mode="r") if format == "zarr" else jaxckpt.open_zarr(tmp_path)
    found = {name: found[name]["value"] if format == "orbax" else found[name] for name in found}
    assert sorted(found) == ["w0", "w1"]
    assert_holds(found["w0"][:], -kernel[:, :2].astype("f2"))
    assert_holds(found["w1"][:], -kernel[:, 2:].T.astype("f2"))
    assert_holds(model.kernel[...], kernel)


def test_a_tie_outlasts_a_transform_of_all_its_paths(tmp_path):
    model = nnx.Dict(a=(tied := nnx.Param(jnp.ones((2, 3)))), b=tied)
    for glob, stays in (("*", True), ("a", False)):
        jaxckpt.export(tmp_path, model, format="jaxckpt", transform={glob: np.transpose}, overwrite=True)
        found = jaxckpt.load(tmp_path)
        assert (found["a"] is found["b"]) == stays and found["a"].shape == (3, 2)


def test_many_threads_may_read_an_array_that_was_never_looked_at(tmp_path):
    whole = on(mesh_of(x=4, y=2), ramp(512, 1024), "x", "y")
    jaxckpt.export(tmp_path, [whole + n for n in range(16)])
    assert_holds(jaxckpt.load(tmp_path, select="15")["15"], ramp(512, 1024) + 15)


@pytest.mark.parametrize("count", [0, 8], ids=["cpu", "accelerator"])
def test_an_array_larger_than_the_limit_streams(tmp_path, count):
    value, options = ramp(2048, 2048), Options(memory_limit=4 * MIB)
    with accelerators(count):
        tree = {"w": on(mesh_of(x=2), value, None, "x")}
        jaxckpt.export(tmp_path / "imports", {"w": tree["w"][:1]})
        tracemalloc.start()
        try:
            jaxckpt.export(tmp_path / "out", tree, options=options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < options.memory_limit
    assert_holds(safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["w"], value)


def test_rows_in_host_memory_are_written_with_no_copy(tmp_path, monkeypatch):
    monkeypatch.delattr(live, "_copy")
    jaxckpt.export(tmp_path, {name: state()[name] for name in ("rows", "replicated")} | {"numpy": W})
    assert_holds(jaxckpt.load(tmp_path)["rows"], W.astype(jnp.bfloat16))


def test_a_donated_array_is_named(tmp_path):
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(jaxckpt.UnsupportedTypeError, match="deleted or donated") as raised:
        jaxckpt.export(tmp_path / "out", {"w": gone})
    assert raised.value.leaf == "w" and not any(tmp_path.iterdir())


def test_headers_say_pt_unless_the_metadata_names_a_format(tmp_path):
    path = tmp_path / "w.safetensors"
    for metadata, expected in [
        (None, {"format": "pt"}),
        ({"run": "7"}, {"format": "pt", "run": "7"}),
        (
            {"format": "mlx", "step": 7},
            {"format": "mlx", "jaxckpt": '{"metadata": {"format": "mlx", "step": 7}}'},
        ),
        ({"format": "flax"}, {"format": "flax"}),
    ]:
        jaxckpt.export(path, {"w": W}, metadata=metadata, overwrite=True)
        assert header(path) == expected
    jaxckpt.convert(path, tmp_path / "kept")
    jaxckpt.convert(path, tmp_path / "new", metadata={"step": 8})
    assert jaxckpt.inspect(tmp_path / "kept").metadata == {"format": "flax"}
    assert jaxckpt.inspect(tmp_path / "new").metadata == {"step": 8}


@pytest.mark.parametrize(
    ("format", "name"), [("safetensors", ""), ("safetensors", "w.safetensors"), ("zarr", ""), ("orbax", "")]
)
def test_files_lie_beside_the_weights_and_those_already_there(tmp_path, format, name):
    jaxckpt.save(tmp_path / "in", {"w": W}, files={"kept.txt": "kept", "vocab/a.txt": "old"})
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("mine")
    (out / "same.txt").write_text("same")
    with pytest.raises(jaxckpt.CheckpointExistsError, match=r"config\.json already exists"):
        jaxckpt.convert(tmp_path / "in", out / name, format=format, files={"config.json": "{}"})
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "same.txt"]
    jaxckpt.convert(
        tmp_path / "in", out / name, format=format, files={"vocab/a.txt": b"new", "same.txt": "same"}
    )
    assert [(out / file).read_text() for file in ("config.json", "vocab/a.txt")] == ["mine", "new"]
    assert not (out / "kept.txt").exists() if name else (out / "kept.txt").read_text() == "kept"
    found = zarr.open_group(out, mode="r") if format == "zarr" else jaxckpt.load(out / name)
    assert_holds(np.asarray(found["w"][:]), W)


def test_the_suffix_chooses_the_format(tmp_path):
    jaxckpt.export(tmp_path / "a.zarr", {"w": W})
    assert_holds(zarr.open_group(tmp_path / "a.zarr", mode="r")["w"][:], W)
    jaxckpt.save(tmp_path / "c", {"w": W})
    jaxckpt.convert(tmp_path / "c", tmp_path / "b.safetensors")
    assert (tmp_path / "b.safetensors").is_file()
    for name, format in [
        ("x.zarr", "orbax"),
        ("x.safetensors", "jaxckpt"),
        ("x.npz", None),
        ("x.pt", "zarr"),
    ]:
        with pytest.raises(ValueError, match=name[1:]):
            jaxckpt.convert(tmp_path / "c", tmp_path / name, format=format)
    assert not [*tmp_path.glob("x*")]


def test_our_own_format_commits_the_files(tmp_path):
    jaxckpt.export(tmp_path / "a", {"w": W}, format="jaxckpt", files={"a.txt": "a"})
    jaxckpt.convert(tmp_path / "a", tmp_path / "b", files={"b.txt": "b"})
    jaxckpt.verify(tmp_path / "b")
    assert sorted(jaxckpt.inspect(tmp_path / "b").files) == ["a.txt", "b.txt"]


@pytest.mark.parametrize("name", ["../config.json", "model.safetensors", "zarr.json"])
def test_a_file_cannot_lead_outside_or_pass_for_weights(tmp_path, name):
    with pytest.raises(ValueError, match="name"):
        jaxckpt.export(tmp_path / "out", {"w": W}, files={"fine.txt": "", name: ""})
    assert not any(tmp_path.iterdir())


def test_suffixes_match_in_any_case(tmp_path, caplog):
    jaxckpt.export(tmp_path / "W.SafeTensors", {"w": W})
    assert (tmp_path / "W.SafeTensors").is_file() and not caplog.records
    assert_holds(jaxckpt.load(tmp_path)["w"], W)


class Tied(nnx.Module):
    def __init__(self, value):
        self.embed = nnx.Param(jnp.full((3, 2), value))
        self.head = self.embed


@pytest.mark.parametrize("format", ["safetensors", "orbax"])
def test_a_tied_model_loads_its_own_export_and_no_weights_that_differ(tmp_path, format):
    jaxckpt.export(tmp_path / "tied", Tied(1.0), format=format)
    model = jaxckpt.load(tmp_path / "tied", Tied(0.0))
    assert model.head is model.embed and (model.head[...] == 1).all()
    apart = {"embed": jnp.ones((3, 2)), "head": jnp.ones((3, 2)).at[2, 1].set(2)}
    jaxckpt.export(tmp_path / "apart", apart, format=format)
    with pytest.raises(jaxckpt.MismatchError, match="saved apart"):
        jaxckpt.load(tmp_path / "apart", Tied(0.0))
