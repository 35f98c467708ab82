"""Checks results against the figures that we aim for. These are printed, and never published."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median

from bench import peers
from bench.release import PREVIOUS
from bench.sections import Results
from bench.tables import FASTER_LOAD, NAMES, is_dry_run, values

HEADER = ["Figure", "Measured", "Round by round", "Target", ""]
_SPEEDUPS = {  # how many times faster than each contender the native engine should be
    ("llm", "save"): {"orbax": 4.5, "uncompressed": 2.5, "safetensors": 1.5},
    ("llm", "blocked"): {"uncompressed": 10},
    ("llm", "load"): {"orbax": 6, "uncompressed": 3.5, "safetensors": 1.8},
    ("llm", "reshard"): {"uncompressed": 2.5, "safetensors": 1.5},
    ("peers", "save"): dict.fromkeys(["ztensor", "dcp"], 1.3),
    ("peers", "load"): dict.fromkeys(peers.NAMES, 1.9),
    ("llm_disk", "save"): {"bare": 0.9},
    ("llm_disk", "save cpu"): {"uncompressed": 3},
    ("llm_disk", "cold load"): {"orbax": 1, "uncompressed": 1, "safetensors": 1, "bare": 1},
    ("export", "export"): {"safetensors": 1},
    ("many", "save"): {"orbax": 50},
    ("many", "load"): {"orbax": 15, "safetensors": 1},
    ("train", "lost"): {"orbax": 3},
    ("inspect", "inspect"): {"orbax": 5},
    ("hosts", "save"): {"orbax": 2},
    ("hosts", "load"): {"orbax": 2},
}
_AGAINST_RELEASE = {"save": 1.02, **dict.fromkeys(["blocked", "load", "reshard", "cold load", "lost"], 1.1)}


def checks(results: dict[str, Results]) -> list[list[str]]:
    return [
        *_speedups(results),
        *_release(results),
        *_compression(results),
        *_others(results),
        *_devices(results),
        *_accelerator(results),
    ]


def _speedups(results: dict[str, Results]) -> Iterable[list[str]]:
    for (section, figure), targets in _SPEEDUPS.items():
        for name, least in targets.items() if section in results else ():
            theirs, ours = (values(results[section], n, figure) for n in (name, "native"))
            yield _ratio(f"{section} {figure}, against {NAMES[name]}", theirs, ours, least=least)


def _release(results: dict[str, Results]) -> Iterable[list[str]]:
    for name in (r := results.get("release", {})):
        for figure, most in _AGAINST_RELEASE.items():
            if (before := f"{name} {PREVIOUS}") in r and figure in r[name][0]:
                times = values(r, name, figure), values(r, before, figure)
                yield _ratio(f"{name}: {figure} time, against {PREVIOUS}'s", *times, most=most)


def _compression(results: dict[str, Results]) -> Iterable[list[str]]:
    for model, least in (("SmolLM2", 32), ("GPT-2", 15.5)) if (r := results.get("compression")) else ():
        yield _checked(f"bytes saved of {model}", 100 - r["native"][0][f"{model} stored"], "%", least=least)
        for figure in (f"{model} compress", f"{model} decompress"):
            for name in r.keys() & {"zstd", "zipnn"}:
                times = values(r, "native", figure), values(r, name, figure)
                yield _ratio(
                    f"{figure} CPU, against {NAMES[name]}", *times, most=0.5 if name == "zstd" else 1
                )
    for figure in ("save", "load") if (r := results.get("compressed_link")) else ():
        times = (values(r, "jaxckpt", f"{name} {figure}") for name in ("plain", "zstd"))
        yield _ratio(f"{figure} on a slow link, compressed against not", *times, least=1.2)


def _others(results: dict[str, Results]) -> Iterable[list[str]]:
    for name in ("ztensor", "runai") if (r := results.get("peers")) else ():
        times = values(r, name, FASTER_LOAD), values(r, "native", "load")
        yield _ratio(f"peers load, against {NAMES[name]} with a copy into huge pages", *times, least=1)
    if r := results.get("cold"):
        times = (values(r, "native", figure) for figure in ("direct reads", "cold load"))
        yield _ratio("cold load's rate, against direct reads with no checksum", *times, least=0.9)
    if r := results.get("slim"):
        sizes = (values(r, "run", name) for name in ("orbax", "native"))
        yield _ratio("bytes of 20 steps: Orbax's, against slim and compressed", *sizes, least=5)
    if r := results.get("many_steps"):
        times = (values(r, kept, "save") for kept in ("20,000", "20"))
        yield _ratio("a manager's save among 20,000 steps, against 20", *times)
    if r := results.get("finite"):
        times = (values(r, "llm", name) for name in ("with", "without"))
        yield _ratio("llm save, time with the finite check against without", *times, most=1.05)
    if r := results.get("engines"):
        for figure in ("save", "load"):
            label = f"llm {figure}, tensorstore engine against Orbax uncompressed"
            yield _ratio(label, values(r, "uncompressed", figure), values(r, "tensorstore", figure), least=1)
    if r := results.get("orbax_files"):
        for name in ("orbax", "uncompressed"):
            label = f"loading the files of {NAMES[name]}, against Orbax itself"
            yield _ratio(label, values(r, name, "load"), values(r, name, "jaxckpt load"), least=1)
    if r := results.get("minio"):
        for scheme in ("http", "https"):
            for figure in ("save", "load"):
                old, new = (values(r, f"{name} {scheme}", f"{figure} cpu") for name in (PREVIOUS, "jaxckpt"))
                label = f"MinIO {figure} over {scheme}"
                each = median(new) / values(r, f"jaxckpt {scheme}", "GiB")[0]
                yield _checked(f"{label}: client CPU for each GiB", each, " s")
                yield _ratio(f"the same, against {PREVIOUS}'s", new, old, most=1.1)
            ours, theirs = (values(r, f"{name} {scheme}", "load cpu") for name in ("jaxckpt", "tensorstore"))
            yield _ratio("the same, against the tensorstore engine's", ours, theirs, most=1.1)
    if r := results.get("local_tier"):
        ours, plain = r["local"][0]["checkpoints"], r["without"][0]["checkpoints"]
        yield _checked("checkpoints with local, against none", ours / max(plain, 1), "x", least=5)
        restarts = (values(r, name, "restart") for name in ("without", "local"))
        yield _ratio("restart with local, against none", *restarts, least=5)
    if r := results.get("shared_reads"):
        shared = values(r, "shared", "load")
        yield _ratio(
            "share_reads, against none", values(r, "unshared", "load") * len(shared), shared, least=3
        )
        yield _ratio("share_reads, against Orbax's load-and-broadcast", values(r, "orbax", "load"), shared)
    if r := results.get("slow_link"):
        for figure in ("save", "load", "Orbax load"):
            raw, ours = (values(r, "jaxckpt", name) for name in (f"raw {figure}", figure))
            yield _ratio(f"{figure} rate on a slow link, against raw requests", raw, ours, least=0.9)
        for figure in ("save", "load"):
            hung, whole = (values(r, "jaxckpt", name) for name in (f"hanging {figure}", figure))
            yield _ratio(f"{figure} time with 1% of requests hanging, against none", hung, whole, most=1.5)
        opened = max(values(r, "manager", "connections"))
        yield _checked("connections that a manager's later save opens", opened, "", most=0)
    if r := results.get("export"):
        peak = max(values(r, "native", "export MiB"))
        yield _checked("memory beyond the tree: llm export", peak, " MiB", most=256)
    if r := results.get("gpt2"):
        for figure in ("load on 2", "load as NumPy"):
            yield _checked(f"distilgpt2 {figure}", median(values(r, "other devices", figure)), " s")
    if r := results.get("peaks"):
        for engine in ("native", "tensorstore"):
            for workload, label in (("llm", "llm"), ("huge", "4 GiB array")):
                for figure in ("save", "load"):
                    [peak] = values(r, f"{engine} {workload}", f"{figure} MiB")
                    yield _checked(
                        f"memory beyond the tree: {label} {figure}, {engine}", peak, " MiB", most=192
                    )
            [drift] = values(r, engine, "growth MiB")
            yield _checked(f"memory growth over 100 saves, {engine}", drift, " MiB", most=16)
    for workload in (r := results.get("logs", {})):
        on, off = (values(r, workload, name) for name in ("with", "without"))
        yield _ratio(f"{workload} save, time with logs and metrics against without", on, off, most=1.02)
    if r := results.get("growth"):
        for what, small, large in (("leaves", "many", "many:10"), ("bytes", "llm:0.4", "llm:4")):
            for figure in ("save", "load"):
                label = f"{figure} time for ten times the {what}"
                yield _ratio(label, values(r, large, figure), values(r, small, figure), most=12)
    if r := results.get("thousands"):
        for label, figure, unit in (
            ("bytes fetched", "MiB", " MiB"),
            ("gather", "gather cpu", " CPU s"),
            ("merge", "merge cpu", " CPU s"),
            ("merge's memory", "merge MiB", " MiB"),
        ):
            few, some, many = (values(r, "jaxckpt", f"{figure} {hosts}") for hosts in (256, 1024, 4096))
            yield _checked(f"4,096 hosts: process 0's {label}", median(many), unit)
            most = 4.1 if unit == " MiB" else 4.8
            yield _ratio("the same, for 1,024 hosts against 256", some, few, most=most)
            yield _ratio("the same, for 4,096 hosts against 1,024", many, some, most=most)
    for layout, [figures] in results.get("plans", {}).items():
        for label, figure, unit, most in (
            ("planning a save", "plan save", " s", 2),
            ("planning a load", "plan load", " s", 2),
            ("opening the manifest", "open manifest", " s", 1),
            ("manifest size", "manifest MiB", " MiB", None),
            ("spread of writers' bytes", "imbalance %", "%", 10),
            ("files", "files", "", None),
            ("objects in a bucket with pack_below=16 MiB", "packed objects", "", 20_000),
        ):
            yield _checked(f"70B, {layout}: {label}", figures[figure], unit, most=most)


def _devices(results: dict[str, Results]) -> Iterable[list[str]]:
    for figure, most in (
        (("blocked", 1), ("save", 2.5), ("load", 1.7)) if (r := results.get("sharded")) else ()
    ):
        times = values(r, "native", figure), values(r, "native", "unit")
        yield _ratio(f"873 sharded leaves: {figure} time, against viewing each shard", *times, most=most)
    if r := results.get("simulated"):
        yield _checked("simulated: device memory held", max(values(r, "8 GPUs", "device GB")), " GB", most=0)
        for figure in ("compilations", "load compilations"):
            one, eight = (r[name][0][figure] for name in ("1 GPU", "8 GPUs"))
            yield _checked(f"simulated: first {figure} on 8 GPUs", eight, "", most=one)
        yield _checked("simulated: calls that block a later save", r["8 GPUs"][-1]["calls"], "", most=99)
        yield _checked("simulated: pinned by the tenth save", r["larger"][-1]["pinned %"], "%", least=100)


def _accelerator(results: dict[str, Results]) -> Iterable[list[str]]:
    if not (r := results.get("accelerator")):
        return
    zstd = r["zstd"][-1]
    yield _checked(f"cores that zstd keeps busy, of {zstd['of']}", zstd["cores"], "", least=0.8 * zstd["of"])
    if is_dry_run(r):
        return

    def later(name: str, figure: str) -> float:
        return median(values(r, name, figure)[1:][-3:])  # once the pools have grown

    stalls = {name: values(r, name, "stall") for name in r if "stall" in r[name][0]}
    for name, each in stalls.items():
        yield [f"stall, save by save: {name}", ", ".join(f"{s:.3g}" for s in each) + " s", "", "", ""]
    for label, theirs, ours, least in (
        (
            "first load, against uncompressed Orbax",
            r["uncompressed"][0]["load"],
            r["native"][0]["load"],
            None,
        ),
        ("load, against uncompressed Orbax", r["uncompressed"][1]["load"], r["native"][1]["load"], 3),
        ("first stall, against Orbax", stalls["orbax"][0], stalls["native"][0], None),
        (
            "later stall, against uncompressed Orbax",
            later("uncompressed", "stall"),
            later("native", "stall"),
            1.3,
        ),
        (
            "later stall on the device, against Orbax with its device copy",
            stalls["device copy"][1],
            later("on the device", "stall"),
            None,
        ),
        ("later save, against uncompressed Orbax", later("uncompressed", "save"), later("native", "save"), 2),
    ):
        yield _checked(f"accelerator: {label}", theirs / ours, "x", least=least)
    yield _checked("accelerator: host memory kept", r["native"][-1]["kept GiB"], " GiB")


def _ratio(label: str, above: Sequence[float], below: Sequence[float], **target: float) -> list[str]:
    """The ratio of the medians, and the range of the ratio over the rounds."""
    each = [a / b for a, b in zip(above, below)]
    spread = f"{min(each):.3g} to {max(each):.3g}"
    return _checked(label, median(above) / median(below), "x", spread, **target)


def _checked(
    label: str,
    value: float,
    unit: str,
    spread: str = "",
    least: float | None = None,
    most: float | None = None,
) -> list[str]:
    cells = [label, f"{value:,.0f}{unit}" if abs(value) >= 100 else f"{round(value, 3):.3g}{unit}", spread]
    if least is not None:
        return [*cells, f"at least {least:g}{unit}", "met" if value >= least else "**missed**"]
    if most is not None:
        return [*cells, f"at most {most:g}{unit}", "met" if value <= most else "**missed**"]
    return [*cells, "", ""]
