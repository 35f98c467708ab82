"""One small table for each section's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from statistics import median

from bench.compression import MODELS
from bench.release import PREVIOUS
from bench.sections import Results

Table = list[list[str]]  # the first row is the header
NAMES = {
    "orbax": "Orbax",
    "uncompressed": "Orbax uncompressed",
    "device copy": "Orbax with device copy",
    "safetensors": "safetensors",
    "ztensor": "ztensor",
    "dcp": "PyTorch DCP",
    "fastsafetensors": "fastsafetensors",
    "runai": "Run:ai streamer",
    "bare": "bare loop",
    "zstd": "plain zstd",
    "zipnn": "ZipNN",
    "tensorstore": "jaxckpt, tensorstore engine",
    "native": "jaxckpt",
    "on the device": 'jaxckpt, `snapshot="device"`',
}
FASTER_LOAD = "load into huge pages"
_SAVE_AND_LOAD = {"save": "Save", "load": "Load"}


def values(r: Results, name: str, figure: str) -> list[float]:
    return [figures[figure] for figures in r[name]]


def medians(r: Results, figure: str) -> dict[str, float]:
    return {name: median(values(r, name, figure)) for name in NAMES if name in r and figure in r[name][0]}


def is_dry_run(r: Results) -> bool:
    """Whether these are the accelerator section's figures from a CPU, which mean nothing."""
    return any(figures.get("dry run") for figures in r.get("native", ()))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def _median(r: Results, name: str, figure: str) -> str:
    return number(median(values(r, name, figure)))


def _ratio(above: Sequence[float], below: Sequence[float]) -> str:
    return f"{median(above) / median(below):.2f}"


def race(title: str, labels: dict[str, str], r: Results) -> Table:
    """A row for each figure and a column for each contender, with the lowest in bold."""
    names = [name for name in NAMES if name in r]
    table = [[title, *[NAMES[name] for name in names]]]
    for figure, label in labels.items():
        found = medians(r, figure)
        cells = {name: number(value) for name, value in found.items()}
        best = min(found, key=found.__getitem__)
        cells[best] = f"**{cells[best]}**"
        table.append([label, *[cells.get(name, "") for name in names]])
    return table


def _peers(r: Results) -> Table:
    """A library that fills the caller's memory itself has the same figure in both rows of loads."""
    filled = {name: [{FASTER_LOAD: each["load"], **each} for each in rounds] for name, rounds in r.items()}
    return race("llm, seconds", _SAVE_AND_LOAD | {FASTER_LOAD: "Load, copied into huge pages"}, filled)


def grid(title: str, labels: dict[str, str], r: Results) -> Table:
    """A row for each entry that has these figures, and a column for each figure."""
    names = [name for name in r if labels.keys() <= r[name][0].keys()]
    rows = [[NAMES.get(name, name), *[_median(r, name, figure) for figure in labels]] for name in names]
    return [[title, *labels.values()], *rows]


def _release(r: Results) -> Table:
    columns = {"Save": ("save", "lost"), "Save, CPU": ("save cpu",), "Blocked": ("blocked",)}
    columns |= {"Load": ("load", "cold load"), "Reshard": ("reshard",)}
    table = [[f"Time as a multiple of {PREVIOUS}'s", *columns]]
    for name in [name for name in r if f"{name} {PREVIOUS}" in r]:
        ratios = {f: _ratio(values(r, name, f), values(r, f"{name} {PREVIOUS}", f)) for f in r[name][0]}
        table.append([name, *["".join(ratios.get(f, "") for f in some) for some in columns.values()]])
    return table


def _cold(r: Results) -> Table:
    ours, direct = (values(r, "native", figure) for figure in ("cold load", "direct reads"))
    return [
        ["llm from a disk", "Cold load, seconds", "Direct reads, seconds", "Share of their rate"],
        ["jaxckpt", number(median(ours)), number(median(direct)), _ratio(direct, ours)],
    ]


def _slim(r: Results) -> Table:
    return [
        ["20 steps of fine-tuning distilgpt2", "Orbax", "jaxckpt, compressed, with `slim`"],
        ["GiB stored", _median(r, "run", "orbax"), _median(r, "run", "native")],
    ]


def _compressed_link(r: Results) -> Table:
    rows = [
        [label, *[_median(r, "jaxckpt", f"{name} {figure}") for figure in _SAVE_AND_LOAD]]
        for name, label in (("plain", "Not compressed"), ("zstd", "Compressed"))
    ]
    return [["llm on a slow link, seconds", *_SAVE_AND_LOAD.values()], *rows]


def _accelerator(r: Results) -> Table:
    table = [["Seconds", "First stall", "Later stall", "Later save", "Load", "Host GiB kept"]]
    for name in [name for name in NAMES if name in r and "stall" in r[name][0]]:
        first, *later = r[name]
        loads = [figures["load"] for figures in r[name] if "load" in figures]
        cells = [first["stall"], *[median([each[f] for each in later[-3:]]) for f in ("stall", "save")]]
        load = number(loads[-1]) if loads else ""
        table.append([NAMES[name], *map(number, cells), load, number(later[-1]["kept GiB"])])
    return table


def _peaks(r: Results) -> Table:
    table = [
        ["MiB beyond the tree", "llm save", "llm load", "4 GiB save", "4 GiB load", "Growth in 100 saves"]
    ]
    for name in ("native", "tensorstore"):
        peaks = [_median(r, f"{name} {w}", f"{f} MiB") for w in ("llm", "huge") for f in ("save", "load")]
        table.append([NAMES[name], *peaks, _median(r, name, "growth MiB")])
    return table


def _with(feature: str, r: Results) -> Table:
    ratios = [_ratio(values(r, name, "with"), values(r, name, "without")) for name in r]
    return [["Save time", *r], [f"With {feature}, as a multiple", *ratios]]


def _growth(r: Results) -> Table:
    rows = [
        [what, *[_ratio(values(r, large, f), values(r, small, f)) for f in _SAVE_AND_LOAD]]
        for what, small, large in (("leaves", "many", "many:10"), ("bytes", "llm:0.4", "llm:4"))
    ]
    return [["Time as a multiple, for ten times the", *_SAVE_AND_LOAD.values()], *rows]


def _thousands(r: Results) -> Table:
    labels = {"MiB": "MiB fetched", "gather cpu": "Gather CPU s", "merge cpu": "Merge CPU s"}
    labels["merge MiB"] = "Merge MiB"
    rows = [[f"{n:,}", *[_median(r, "jaxckpt", f"{f} {n}") for f in labels]] for n in (256, 1024, 4096)]
    return [["Process 0's work, by hosts", *labels.values()], *rows]


def _slow_link(r: Results) -> Table:
    labels = {**_SAVE_AND_LOAD, "Orbax load": "Load of Orbax's files"}
    rates = [_ratio(values(r, "jaxckpt", f"raw {f}"), values(r, "jaxckpt", f)) for f in labels]
    return [["On a slow link", *labels.values()], ["Rate as a share of raw requests'", *rates]]


def _local_tier(r: Results) -> Table:
    labels = {
        "checkpoints": "Checkpoints",
        "in the bucket": "Of those, in the bucket",
        "steps": "Training steps",
    }
    labels["restart"] = "Restart, seconds"
    rows = [[label, *[_median(r, name, f) for name in ("without", "local")]] for f, label in labels.items()]
    size, seconds, rate = (_median(r, "local", f) for f in ("MiB", "seconds", "MB/s"))
    return [
        [f"4 hosts train {size} MiB once for {seconds} s, link of {rate} MB/s", "No `local`", "`local`"],
        *rows,
    ]


def _shared_reads(r: Results) -> Table:
    labels = {"unshared": "jaxckpt", "shared": "`share_reads=True`", "orbax": "Orbax load-and-broadcast"}
    rows = [[label, number(r[name][0]["load"]), _median(r, name, "load")] for name, label in labels.items()]
    return [[f"4 replicas load {_median(r, 'shared', 'MiB')} MiB, seconds", "First load", "Median"], *rows]


def _simulated(r: Results) -> Table:
    rows = {
        "State, GB": ("GB", 0),
        "Device memory held when the call returns, GB": ("device GB", -1),
        "Compilations at the first save": ("compilations", 0),
        "Compilations at the first load": ("load compilations", 0),
        "Transfers, programs and waits that block the tenth save": ("calls", -1),
        "Share of it that goes straight to pinned memory, %": ("pinned %", -1),
        "Pinned pools, GiB": ("pools GiB", -1),
    }
    cells = [[label, *[number(r[name][at][f]) for name in r]] for label, (f, at) in rows.items()]
    return [["Llama-8B with Adam, simulated", "1 GPU", "8 GPUs", "8 GPUs, 44 layers"], *cells]


def _sharded(r: Results) -> Table:
    labels = {"blocked": "Time blocked", **_SAVE_AND_LOAD}
    ratios = [_ratio(values(r, "native", figure), values(r, "native", "unit")) for figure in labels]
    return [
        ["873 small leaves on 8 devices", *labels.values()],
        ["As a multiple of viewing each shard", *ratios],
    ]


_COMPRESSION = {
    f"{model} {figure}": f"{model}, {dtype}: {label}" if figure == "stored" else label
    for model, (_, dtype) in MODELS.items()
    for figure, label in (
        ("stored", "bytes stored, %"),
        ("compress", "CPU seconds to compress 1 GiB"),
        ("decompress", "and to decompress it"),
    )
}
_PLANS = {
    "plan save": "Plan a save, s",
    "plan load": "Plan a load, s",
    "open manifest": "Open the manifest, s",
    "manifest MiB": "Manifest MiB",
    "files": "Files",
}
TABLES: dict[str, Callable[[Results], Table]] = {
    "llm": functools.partial(
        race,
        "llm, seconds",
        {"save": "Save", "blocked": "Time blocked", "load": "Load", "reshard": "Reshard"},
    ),
    "many": functools.partial(race, "2,000 small leaves, seconds", _SAVE_AND_LOAD),
    "peers": _peers,
    "peers_disk": functools.partial(
        race, "llm on a disk, seconds", {"save": "Save", "cold load": "Cold load"}
    ),
    "cold": _cold,
    "compression": functools.partial(race, "One thread", _COMPRESSION),
    "compressed_link": _compressed_link,
    "slim": _slim,
    "many_steps": functools.partial(
        grid, "Steps kept", {"save": "`save` and `wait`, ms", "save cpu": "CPU, ms"}
    ),
    "release": _release,
    "accelerator": _accelerator,
    "engines": functools.partial(race, "llm, seconds", _SAVE_AND_LOAD),
    "orbax_files": functools.partial(
        grid, "Seconds to load files of", {"load": "With Orbax", "jaxckpt load": "With jaxckpt"}
    ),
    "llm_disk": functools.partial(
        race, "llm on a disk, seconds", {"save": "Save", "save cpu": "Save, CPU", "cold load": "Cold load"}
    ),
    "export": functools.partial(
        grid, "llm to safetensors", {"export": "Seconds", "export MiB": "MiB beyond the tree"}
    ),
    "logs": functools.partial(_with, "logs and metrics"),
    "finite": functools.partial(_with, "the finite check"),
    "gpt2": functools.partial(race, "distilgpt2, seconds", _SAVE_AND_LOAD),
    "huge": functools.partial(race, "One 4 GiB array, seconds", _SAVE_AND_LOAD),
    "train": functools.partial(race, "Seconds", {"lost": "Training lost to one save"}),
    "peaks": _peaks,
    "growth": _growth,
    "plans": functools.partial(grid, "70B", _PLANS),
    "inspect": functools.partial(race, "Seconds", {"inspect": "`inspect` in a new interpreter"}),
    "hosts": functools.partial(race, "llm in 4 processes, seconds", _SAVE_AND_LOAD),
    "thousands": _thousands,
    "minio": functools.partial(
        grid, "Client CPU seconds for 1 GiB", {"save cpu": "Save", "load cpu": "Load"}
    ),
    "slow_link": _slow_link,
    "shared_reads": _shared_reads,
    "local_tier": _local_tier,
    "simulated": _simulated,
    "sharded": _sharded,
}
