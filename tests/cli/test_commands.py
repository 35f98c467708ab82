"""`ls`, `verify`, `diff` and `convert`, and how they fail."""

import tracemalloc
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import zarr

import jaxckpt
from jaxckpt import Options
from tests.manager.runs import fill, flip_a_bit, intercepted
from tests.rig import MIB, assert_holds, mesh_of, on, ramp
from tests.sources.reading import sample


def test_ls_draws_a_tree_with_totals(cli):
    jaxckpt.save("c", {"a": {"b": {"w": ramp(2), "x": [ramp(1), ramp(3)]}}, "a/b/w/v": ramp(1), "": 1})
    assert cli("ls", "c").rows[2:] == [
        "a/b 28 B",
        "├─ w float32[2] 12 B",
        "│ └─ v float32[1] 4 B",
        "└─ x 16 B",
        "├─ 0 float32[1] 4 B",
        "└─ 1 float32[3] 12 B",
        '"" int = 1',
    ]


def test_ls_folds_repeated_layers_unless_asked_for_all(cli):
    layers = [{"w": ramp(2), "mlp": {"b": ramp(1)}} for _ in range(30)]
    jaxckpt.save("c", {"layers": layers, "head": ramp(4)})
    assert cli("ls", "c").rows[1:] == [
        "leaf type count size",
        "layers/{0..29} 360 B",
        "├─ w float32[2] 30 240 B",
        "└─ mlp/b float32[1] 30 120 B",
        "head float32[4] 16 B",
        "Repeated layers share a row. --all lists every leaf.",
    ]
    whole = cli("ls", "c", "--all").out
    assert whole.count("float32") == len(cli("ls", "c", "--json").data["leaves"]) == 61
    assert "--all" not in whole and "count" not in whole


def test_plain_zarr_is_named_for_what_it_is(cli):
    jaxckpt.save("c", [ramp(1), ramp(2)])  # whose arrays are named like steps
    assert cli("convert", "c", "out.zarr").code == 0
    for command in ("ls out.zarr", "verify out.zarr", "diff c out.zarr"):
        result = cli(*command.split())
        assert result.code == 3 and "is plain Zarr" in result.err and "zarr.open(" in result.err
    assert "only a part of a checkpoint" in cli("ls", next(Path("c").glob("data-*/arrays"))).err


def test_ls_gives_strict_json(cli, tmp_path):
    tree = {"w": on(mesh_of(x=4, y=2), ramp(8, 2), ("x", "y")), "loss": float("inf")}
    jaxckpt.save("c", tree, metadata={"id": b"a"})
    data = cli("ls", "c", "--json").data
    assert data == cli("--json", "ls", "c").data
    leaves = data.pop("leaves")
    assert data == {
        "path": str(tmp_path / "c"),
        "format": "jaxckpt",
        "metadata": {"id": {"base64": "YQ=="}},
        "nbytes": 64,
        "stored_bytes": jaxckpt.inspect("c").stored_bytes,
    }
    assert leaves["loss"]["value"] == {"float": "inf"}
    assert leaves["w"] == {
        "shape": [8, 2], "dtype": "float32", "spec": [["x", "y"]], "mesh": {"x": 4, "y": 2},
        "logical_axes": None, "memory_kind": None, "nbytes": 64, "value": None, "finite": True,
    }  # fmt: skip


def test_ls_lists_a_runs_steps_even_damaged_ones(cli):
    with jaxckpt.CheckpointManager("run") as manager:
        for step, metrics in {
            1: {"loss": 0.5},
            2: {"loss": np.nan, "step": 12345678},
            3: {"a": 1},
            10: {},
        }.items():
            manager.save(step, ramp(1), metrics=metrics)
    next(Path("run/3").glob("metrics*")).write_text("{")
    Path("run/10/manifest.msgpack").unlink()
    steps = cli("ls", "run", "--json").data["steps"]
    assert [(step["step"], step["metrics"], step["problem"]) for step in steps] == [
        (1, {"loss": 0.5}, None),
        (2, {"loss": {"float": "nan"}, "step": 12345678}, None),
        (3, {}, "metrics cannot be read"),
        (10, {}, "unfinished, or lost its manifest"),
    ]
    rows = cli("ls", "run").rows
    assert rows[1] == "step saved stored loss step problem" and rows[3].endswith("nan 12345678")


def test_ls_lists_orbax_runs_and_steps(cli, tmp_path):
    run = sample("0.6.4_mgr", tmp_path)
    assert cli("ls", run).rows[1:] == ["step format stored l", "3 orbax 1.2 KiB 1"]
    assert ": orbax, " in cli("ls", run / "3").out


def test_verify_lists_all_the_damage(cli):
    jaxckpt.save("c", {"a": ramp(2), "b": ramp(2), "c": ramp(2)}, options=Options(pack_below=0))
    assert cli("verify", "c", "--json").data["ok"] and cli("verify", "c").code == 0
    next(Path("c").glob("*/arrays/a/c.0")).unlink()
    next(Path("c").glob("*/arrays/c/c.0")).write_bytes(bytes(8))
    result = cli("verify", "c")
    assert result.code == 1 and [row[:6] for row in result.rows[1:]] == ["Leaf a", "Leaf c"]
    Path("c/manifest.msgpack").write_bytes(b"cut short")
    result = cli("verify", "c", "--json")
    assert result.code == 1 and not result.data["ok"] and "checksum" in result.data["faults"][0]


def test_verify_checks_every_step_of_a_run(cli):
    fill("run", dict.fromkeys(range(1, 6), 0.5))
    result = cli("verify", "run")
    assert (result.code, result.out.count("is intact"), result.rows[-1]) == (0, 5, "No damage in 5 steps.")
    flip_a_bit("run/1")
    next(Path("run/3").glob("metrics*")).write_text("{")
    Path("run/4/manifest.msgpack").unlink()
    Path("run/6").symlink_to("nowhere")
    result = cli("verify", "run")
    assert (result.code, result.rows[-1]) == (1, "Damage in 4 of 6 steps: 1, 3, 4, 6.")
    data = cli("verify", "run", "--json").data
    assert not data["ok"] and [step["step"] for step in data["steps"] if step["ok"]] == [2, 5]
    assert "metrics" in data["steps"][2]["faults"][0]


def test_verify_says_as_resume_does_that_a_step_has_lost_its_manifest(cli):
    fill("run", [1, 2])
    Path("run/2/manifest.msgpack").unlink()
    with jaxckpt.CheckpointManager("run") as manager, pytest.raises(jaxckpt.CorruptCheckpointError) as caught:
        manager.resume(None)
    for text in (str(caught.value), cli("verify", "run").out, cli("verify", "run/2").err):
        assert "run/2 has lost its manifest" in text and "still running" not in text
    Path("run/2/unfinished.jaxckpt").touch()
    assert "run/2 is an unfinished save" in cli("verify", "run/2").err


def test_verify_passes_over_a_step_that_a_live_run_deletes(cli):
    manager, doomed = fill("run", [1, 2]), [2]

    def delete(store, key):
        if store.url.endswith("run/1") and doomed:
            manager.delete(doomed.pop())

    with intercepted("read", delete):
        result = cli("verify", "run")
    assert (result.code, result.rows[-1]) == (0, "No damage in 1 step.")


def test_the_function_verifies_a_run_too(cli):
    fill("run", [1, 2, 3])
    jaxckpt.verify("run")
    flip_a_bit("run/1"), Path("run/3/manifest.msgpack").write_bytes(b"")
    with pytest.raises(
        jaxckpt.CorruptCheckpointError, match=r"(?s)run/1 is damaged.*run/3 is damaged"
    ) as caught:
        jaxckpt.verify("run")
    assert "run/2" not in str(caught.value)


def test_a_file_of_another_kind_is_not_called_damaged(cli):
    Path("model.gguf").write_bytes(b"GGUF\3\0\0\0")
    result = cli("verify", "model.gguf")
    assert (result.code, result.out) == (4, "") and "GGUF" in result.err and "damaged" not in result.err


def test_advice_is_for_a_shell(cli):
    fill("run", [1, 2])
    assert cli("diff", "run", "run/1").err.endswith("run/2.\n")
    flip_a_bit("run/1")
    assert "With --select, `jaxckpt convert` or a load" in cli("convert", "run/1", "out").err


def test_verify_says_when_there_are_no_checksums(cli):
    safetensors.numpy.save_file({"w": ramp(2)}, "m.safetensors")
    result = cli("verify", "m.safetensors")
    assert result.code == 0 and "no checksums" in result.out


def test_diff_sees_through_layouts_and_formats(cli):
    value = ramp(64, 64)
    value[3, 3] = np.nan
    jaxckpt.save("a", {"p": {"w": on(mesh_of(x=8), value, None, "x")}}, options=Options(compression="zstd"))
    safetensors.numpy.save_file({"p/w": value}, "b")
    assert cli("diff", "a", "b") == (0, "No difference in 1 leaf.\n", "")


def test_diff_reports_structure_and_the_largest_gap(cli):
    pairs = {
        "same": (float("nan"), float("nan")),
        "empty": (ramp(0), ramp(0)),
        "gap": (ramp(4), ramp(4) - np.float32([0, 0.5, -2, 0])),
        "cast": (np.float32([1, 1 + 2**-10]), np.ones(2, ml_dtypes.bfloat16)),
        "nan": (np.float32([1, np.inf]), np.float32([np.nan, np.inf])),
        "zero": (np.float32(0), np.float32(-0.0)),
        "long": (np.int64([2**62, -5]), np.int64([2**62 + 1, -5])),
        "byte": (np.int8([-128]), np.int8([127])),
        "wave": (np.complex128([3j]), np.complex128([4])),
        "text": (np.array(["abc", "b"]), np.array(["abc", "c"])),
        "shape": (ramp(2), ramp(3)),
        "key": (jax.random.key(0), np.zeros(2, "u4")),
        "flag": (1, True),
    }
    jaxckpt.save("a", {name: pair[0] for name, pair in pairs.items()} | {"old": ramp(1)})
    jaxckpt.save("b", {name: pair[1] for name, pair in pairs.items()} | {"new": "x"})
    result = cli("diff", "a", "b")
    assert result.code == 1 and result.rows == [
        "leaf type changed largest",
        "gap float32[4] 2 2",
        "cast float32 -> bfloat16 1 0.000977",
        "nan float32[2] 1 nan",
        "zero float32[] all 0",
        "long int64[2] 1 1",
        "byte int8[1] all 255",
        "wave complex128[1] all 5",
        "text <U3[2] 1",
        "shape float32[2] -> float32[3]",
        "key key<threefry2x32>[] -> uint32[2] none 0",
        "flag int = 1 -> bool = True",
        "old only in first: float32[1]",
        "new only in second: str = 'x'",
        "13 of 15 leaves differ.",
    ]
    differences = cli("diff", "a", "b", "--json").data["differences"]
    assert differences["gap"] == {
        "first": "float32[4]",
        "second": "float32[4]",
        "changed": 2,
        "size": 4,
        "largest": 2,
    }
    assert differences["nan"]["largest"] == {"float": "nan"} and differences["old"]["second"] is None


def test_diff_streams(cli):
    value = np.zeros(3 * MIB, "f4")
    jaxckpt.save("a", value)
    value[[5, -1]] = 1, -7
    jaxckpt.save("b", value)
    cli("diff", "a", "a")
    tracemalloc.start()
    try:
        result = cli("diff", "a", "b", "--memory-limit", "4MiB")
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
    assert result.rows[1] == "(root) float32[3145728] 2 7"


def test_convert_takes_its_format_from_the_suffix_and_passes_its_flags_on(cli):
    jaxckpt.save("c", {"params": {"a": ramp(3), "b": ramp(2)}, "opt": ramp(1), "name": "x"})
    flags = (
        "--rename params=p --select p --select !p/b --select name --dtype float16 --compression zstd --json"
    )
    result = cli("convert", "c", "out.zarr", *flags.split())
    assert result.data["format"] == "zarr" and result.err.startswith("jaxckpt: ") and "name" in result.err
    group = zarr.open_group("out.zarr", mode="r")
    assert list(group) == ["p"] and list(group["p"]) == ["a"] and group["p/a"].compressors
    assert_holds(group["p/a"][:], ramp(3, dtype="f2"))
    assert cli("convert", "c", "copy").code == cli("diff", "c", "copy").code == 0


def test_convert_takes_metadata_files_and_overwrite(cli):
    jaxckpt.save("c", {"w": ramp(1)})
    Path("lr=1").mkdir()
    Path("lr=1/config.json").write_text("{}")
    command = [
        "convert",
        "c",
        "hf",
        "--format",
        "safetensors",
        "--file",
        "lr=1/config.json",
        "--file",
        "a/b=lr=1",
        "--metadata",
        "a=b=c",
    ]
    assert cli(*command).code == 0
    assert jaxckpt.inspect("hf").metadata == {"format": "pt", "a": "b=c"}
    assert Path("hf/config.json").read_text() == Path("hf/a/b/config.json").read_text() == "{}"
    assert "Pass --overwrite" in cli(*command).err
    assert cli(*command, "--overwrite").code == 0
    assert cli(*command, "--file", "absent").code == 2


def test_a_suffix_counts_in_any_case(cli):
    jaxckpt.save("c", {"w": ramp(1)})
    assert [cli("convert", "c", name).err for name in ("a.SafeTensors", "b.ZARR")] == [""] * 2
    assert Path("a.SafeTensors").is_file() and Path("b.ZARR/zarr.json").is_file()


def test_a_name_that_promises_another_format_is_refused(cli):
    jaxckpt.save("c", {"w": ramp(1)})
    assert cli("convert", "c", "out.npz").code == 2 and not Path("out.npz").exists()
    assert [cli("convert", "c", name).err for name in ("a.ckpt", "gpt-1.5b", "a.safetensors")] == [""] * 3
    assert cli("convert", "c", "out.npz", "--format", "jaxckpt").code == 2


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("", 2, "Give a command"),
        ("list", 2, "invalid choice"),
        ("ls", 2, "jaxckpt ls --help"),
        ("ls ftp://a", 2, "does not know ftp://"),
        ("verify c --memory-limit lots", 2, "not a size"),
        ("clean c --older-than 5", 2, "not an age"),
        ("convert c d --rename a", 2, "OLD=NEW"),
        ("convert c d --rename q=a --rename q=b", 2, "twice"),
        ("convert c d --dtype int8", 2, "floating-point"),
        ("convert c d.pt", 2, "does not write .pt files"),
        ("ls cc", 3, "Did you mean c?"),
        ("ls a\x1b[2J\nb", 3, r"a\x1b[2J\nb"),
        ("diff c absent", 3, "no checkpoint"),
        ("clean absent", 3, "no folder"),
        ("ls notes", 4, "not in a known format"),
        ("convert c c", 5, "already exists"),
        ("convert c d --select nothing", 5, "matches no saved leaf"),
        ("convert c d.safetensors", 5, 'with --dtype, leave the others out with --select "!path"'),
        ("convert c notes/d", 6, "Could not create d/"),
    ],
)
def test_an_error_is_one_line_with_its_exit_code(cli, command, code, words):
    jaxckpt.save("c", {"q": ramp(2, dtype=ml_dtypes.int4)})
    Path("notes").write_text("some text")
    arguments = command.split(" ") if command else []
    result = cli(*arguments)
    assert (result.code, result.out) == (code, "")
    assert result.err.startswith("jaxckpt: ") and result.err[:-1].isprintable() and words in result.err
    assert words in cli(*arguments, "--json").data["message"]


def test_the_commands_work_on_a_bucket(cli, s3):
    jaxckpt.save("c", {"w": ramp(3)})
    assert cli("convert", "c", f"{s3.url}/7").code == 0
    assert cli("ls", s3.url, "--json").data["steps"][0]["path"] == f"{s3.url}/7"
    assert cli("verify", f"{s3.url}/7").code == cli("diff", "c", f"{s3.url}/7").code == 0
