"""What `inspect` returns, as text and as HTML."""

import html.parser
import pathlib
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.converting import to_safetensors
from tests.rig import mesh_of, on, ramp
from tests.sources.test_remote import upload
from tests.strategies import Colour


def inspected(folder, tree, **arguments):
    jaxckpt.save(folder / "c", tree, **arguments)
    return jaxckpt.inspect(folder / "c")


def rows(checkpoint):
    return [" ".join(line.split()) for line in str(checkpoint).splitlines()]


def test_it_prints_as_an_aligned_table(tmp_path):
    kernel = nn.LogicallyPartitioned(on(mesh_of(x=4, y=2), ramp(64, 8), ("x", "y"), None), ("embed", None))
    checkpoint = inspected(tmp_path, {"kernel": kernel, "日本": ramp(3), "step": 7}, metadata={"lr": 0.5})
    assert str(checkpoint) == repr(checkpoint)
    assert str(checkpoint).splitlines() == [
        f"{tmp_path / 'c'}: jaxckpt, 3 leaves, 2.0 KiB",
        "mesh: x=4 y=2",
        "metadata: {'lr': 0.5}",
        "leaf    type            spec             axes              size",
        "kernel  float32[64, 8]  P((x, y), None)  (embed, None)  2.0 KiB",
        "日本    float32[3]                                         12 B",
        "step    int = 7",
    ]


def test_a_spec_names_its_mesh_when_there_are_several(tmp_path):
    tree = {"a": on(mesh_of(x=8), ramp(8), "x"), "b": on(mesh_of(y=2), ramp(8), memory_kind="pinned_host")}
    assert rows(inspected(tmp_path, tree))[-2:] == [
        "a float32[8] P(x) on x=8 32 B",
        "b float32[8] P() on y=2 pinned_host 32 B",
    ]


def test_leaves_that_are_not_arrays_show_their_values(tmp_path):
    tree = [len, Colour.RED, jnp.bfloat16, pathlib.Path("/a"), False, "x" * 99, 2**20000, jax.random.key(0)]
    checkpoint = inspected(tmp_path, tree)
    found = rows(checkpoint)[2:]
    assert found[0].startswith("0 placeholder = ") and found[0].endswith("len")
    assert found[1:] == [
        "1 enum = Colour.RED",
        "2 dtype = bfloat16",
        "3 path = '/a'",
        "4 bool = False",
        f"5 str = '{'x' * 28}...",
        f"6 int = 0x1{'0' * 26}...",
        "7 key<threefry2x32>[] 8 B",
    ]
    assert checkpoint.leaves["1"].value is Colour.RED


def test_a_bare_array_and_an_empty_tree_print(tmp_path):
    assert rows(inspected(tmp_path / "a", ramp(2)))[-1] == "(root) float32[2] 8 B"
    assert rows(inspected(tmp_path / "b", {})) == [f"{tmp_path / 'b/c'}: jaxckpt, 0 leaves, 0 B"]


def test_layers_share_a_row_only_when_the_row_stands_for_exactly_them(tmp_path):
    tree = {f"layer_{n}": {"w": ramp(3 if n == 5 else 2), "experts": [ramp(1)] * 4} for n in range(12)}
    tree["ragged"] = [[ramp(1)], [ramp(1), ramp(1)]]
    assert rows(inspected(tmp_path, tree))[2:] == [
        "layer_{0..4,6..11}/w float32[2] 11 88 B",
        "layer_{0..11}/experts/{0..3} float32[1] 48 192 B",
        "layer_5/w float32[3] 12 B",
        "ragged/0/0 float32[1] 4 B",
        "ragged/1/0 float32[1] 4 B",
        "ragged/1/1 float32[1] 4 B",
    ]


def test_a_long_table_keeps_both_ends_and_counts_the_rest(tmp_path):
    checkpoint = inspected(tmp_path, {f"k{n}": np.int8(1) for n in range(300)})
    found = rows(checkpoint)[2:]
    assert len(found) == 100 and len(checkpoint.leaves) == 300
    assert (found[0], found[-1]) == ("k0 int8[] 1 B", "k299 int8[] 1 B")
    assert found[50] == "... 201 more rows: see .leaves"


def test_keys_values_and_metadata_stay_text(tmp_path):
    tag, control = "<script>alert(1)</script>", "\x1b[2J\n\ud800"
    checkpoint = inspected(tmp_path, {tag: ramp(1), control: "<b>&"}, metadata={tag: control})
    assert len(str(checkpoint).splitlines()) == 5
    assert all(line.isprintable() for line in str(checkpoint).splitlines())
    tags, texts, page = set(), [], html.parser.HTMLParser()
    page.handle_starttag, page.handle_data = lambda name, _: tags.add(name), texts.append
    page.feed(checkpoint._repr_html_().encode().decode())
    assert tags == {"div", "p", "br", "table", "thead", "tbody", "tr", "th", "td"}
    assert {tag, r"\x1b[2J\n\ud800", "str = '<b>&'"} <= set(texts)


LATE_IMPORT = """
import sys, jaxckpt
found = jaxckpt.inspect(sys.argv[1])
assert "bfloat16[3]" in str(found) and "int4[2]" in str(found) and found.nbytes == 8
assert "ml_dtypes" not in sys.modules
assert found.leaves["w"].dtype == sys.modules["ml_dtypes"].bfloat16
"""
LATE_USE = """
import sys, jaxckpt
jaxckpt.convert(sys.argv[1], sys.argv[1] + "/copy")
assert jaxckpt.open_zarr(sys.argv[1] + "/copy")["w"][:].tolist() == [1, 1, 1]
"""


@pytest.mark.parametrize(
    "script", [LATE_IMPORT, LATE_USE, "import sys, jaxckpt; jaxckpt.verify(sys.argv[1])"]
)
def test_ml_dtypes_is_imported_only_once_a_dtype_is_needed(tmp_path, script):
    tree = {"w": jnp.ones(3, jnp.bfloat16), "q": jnp.ones(2, jnp.int4)}
    jaxckpt.save(tmp_path, tree, options=jaxckpt.Options(pack_below=0))
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("kind", ["plain", "unpacked", "zstd", "orbax", "safetensors", "shards", "npz"])
def test_stored_bytes_is_the_size_of_the_files(tmp_path, s3, monkeypatch, kind):
    tree, path = {"a": {"w": ramp(2**19)}, "b": jnp.ones(3, jnp.bfloat16)}, tmp_path / "c"
    options = {"plain": {}, "unpacked": {"pack_below": 0}, "zstd": {"compression": "zstd"}}
    if kind in options:
        jaxckpt.save(path, tree, files={"é/f": "text"}, options=jaxckpt.Options(**options[kind]))
    elif kind == "npz":
        np.savez_compressed(path := tmp_path / "c.npz", w=ramp(999))
    else:
        monkeypatch.setattr(to_safetensors, "FILE_BYTES", 99 if kind == "shards" else 2**30)
        jaxckpt.export(path, tree, format="orbax" if kind == "orbax" else "safetensors")
    upload(tmp_path, s3.url)
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert [jaxckpt.inspect(at).stored_bytes for at in (path, f"{s3.url}/{path.name}")] == [size, size]
