"""Turns results into Markdown tables, checks them against the targets, and draws the chart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

NAMES = {
    "orbax": "Orbax",
    "uncompressed": "Orbax uncompressed",
    "safetensors": "safetensors",
    "bare": "bare loop",
    "tensorstore": "jaxckpt tensorstore",
    "native": "jaxckpt native",
}


class Row(NamedTuple):
    label: str
    section: str
    figure: str
    targets: dict[str, float]  # how many times faster than each contender the native engine should be


ROWS = (
    Row("llm save", "llm", "save", {"orbax": 4.5, "uncompressed": 2.5, "safetensors": 1.5}),
    Row("llm time blocked", "llm", "blocked", {"uncompressed": 10}),
    Row("llm load", "llm", "load", {"orbax": 6, "uncompressed": 3.5, "safetensors": 1.8}),
    Row("llm reshard", "llm", "reshard", {"uncompressed": 2.5, "safetensors": 1.5}),
    Row("llm save, disk", "llm_disk", "save", {"bare": 0.9}),
    Row("llm save, disk, CPU seconds", "llm_disk", "save cpu", {"uncompressed": 3}),
    Row("llm load, disk, cache dropped", "llm_disk", "cold load", dict.fromkeys(list(NAMES)[:4], 1)),
    Row("many save", "many", "save", {"orbax": 50}),
    Row("many load", "many", "load", {"orbax": 15, "safetensors": 1}),
    Row("distilgpt2 save", "gpt2", "save", {}),
    Row("distilgpt2 load", "gpt2", "load", {}),
    Row("4 GiB array save", "huge", "save", {}),
    Row("4 GiB array load", "huge", "load", {}),
    Row("training lost to one save", "train", "lost", {"orbax": 3}),
    Row("`inspect` in a new interpreter", "inspect", "inspect", {"orbax": 5}),
    Row("llm save, 4 processes", "hosts", "save", {"orbax": 2}),
    Row("llm load, 4 processes", "hosts", "load", {"orbax": 2}),
)


def markdown(results: dict[str, Any]) -> str:
    tables = [
        (["Seconds", *NAMES.values()], _seconds(results)),
        (["Figure", "Measured", "Target", ""], [*_speedups(results), *_others(results)]),
    ]
    sections: dict[int, list[str]] = {}
    for section, repeats in results.get("repeats", {}).items():
        sections.setdefault(repeats, []).append(section)
    rounds = "; ".join(f"{repeats} for {', '.join(names)}" for repeats, names in sections.items())
    lines = [results["machine"], f"Medians of this many rounds: {rounds}.", ""]
    for header, rows in tables:
        lines += [_line(header), _line(["---"] * len(header)), *map(_line, rows), ""]
    return "\n".join(lines)


def _seconds(results: dict[str, Any]) -> Iterable[list[str]]:
    for row in ROWS:
        values = [results.get(row.section, {}).get(name, {}).get(row.figure) for name in NAMES]
        if best := min(filter(None, values), default=None):
            yield [
                row.label,
                *("" if v is None else f"**{v:.3g}**" if v == best else f"{v:.3g}" for v in values),
            ]


def _speedups(results: dict[str, Any]) -> Iterable[list[str]]:
    for row in ROWS:
        for name, least in row.targets.items() if row.section in results else ():
            ratio = results[row.section][name][row.figure] / results[row.section]["native"][row.figure]
            yield _checked(f"{row.label}, against {NAMES[name]}", ratio, "x", least=least)


def _others(results: dict[str, Any]) -> list[list[str]]:
    rows = []
    absent = contextlib.suppress(KeyError)  # a section that was not run
    with absent:
        r = results["llm"]
        for figure in ("save", "load"):
            ratio = r["uncompressed"][figure] / r["tensorstore"][figure]
            rows.append(
                _checked(f"llm {figure}, tensorstore engine against Orbax uncompressed", ratio, "x", least=1)
            )
        for name in ("orbax", "uncompressed"):
            ratio = r[name]["load"] / r[name]["jaxckpt load"]
            rows.append(
                _checked(f"loading the files of {NAMES[name]}, against Orbax itself", ratio, "x", least=1)
            )
    with absent:
        r = results["minio"]
        for figure in ("save", "load"):
            ratio = r["raw"][figure] / r["jaxckpt"][figure]
            rows.append(
                _checked(f"MinIO {figure} rate, against raw tensorstore requests", ratio, "x", least=0.8)
            )
    with absent:
        r = results["gpt2"]["other devices"]
        rows += [
            _checked(f"distilgpt2 {figure}", r[figure], " s") for figure in ("load on 2", "load as NumPy")
        ]
    with absent:
        r = results["peaks"]
        for engine in ("native", "tensorstore"):
            for workload, label in (("llm", "llm"), ("huge", "4 GiB array")):
                for figure in ("save", "load"):
                    peak = r[f"{engine} {workload}"][f"{figure} MiB"]
                    rows.append(
                        _checked(
                            f"memory beyond the tree: {label} {figure}, {engine}", peak, " MiB", most=192
                        )
                    )
            rows.append(
                _checked(f"memory growth over 100 saves, {engine}", r[engine]["growth MiB"], " MiB", most=16)
            )
    with absent:
        r = results["growth"]
        for what, small, large in (("leaves", "many", "many:10"), ("bytes", "llm:0.4", "llm:4")):
            for figure in ("save", "load"):
                ratio = r[large][figure] / r[small][figure]
                rows.append(_checked(f"{figure} time for ten times the {what}", ratio, "x", most=12))
    with absent:
        for layout, r in results["plans"].items():
            for label, figure, unit, most in (
                ("planning a save", "plan save", " s", 2),
                ("planning a load", "plan load", " s", 2),
                ("opening the manifest", "open manifest", " s", 1),
                ("manifest size", "manifest MiB", " MiB", None),
                ("spread of writers' bytes", "imbalance %", "%", 10),
                ("files", "files", "", None),
            ):
                rows.append(_checked(f"70B, {layout}: {label}", r[figure], unit, most=most))
    return rows


def _checked(
    label: str, value: float, unit: str, least: float | None = None, most: float | None = None
) -> list[str]:
    shown = f"{value:,.0f}{unit}" if abs(value) >= 100 else f"{round(value, 3):.3g}{unit}"
    if least is not None:
        return [label, shown, f"at least {least:g}{unit}", "met" if value >= least else "**missed**"]
    if most is not None:
        return [label, shown, f"at most {most:g}{unit}", "met" if value <= most else "**missed**"]
    return [label, shown, "", ""]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    wanted = ("llm save", "llm time blocked", "llm load", "llm save, disk", "many save", "many load")
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, label in zip(figure.subplots(2, 3).flat, wanted):
        row = next(row for row in ROWS if row.label == label)
        names = [name for name in NAMES if name in results.get(row.section, {})]
        values = [results[row.section][name][row.figure] for name in names]
        colours = [{"native": "#1565c0", "tensorstore": "#7fb2e8"}.get(name, "#b0b0b0") for name in names]
        axes.bar_label(
            axes.barh([NAMES[name] for name in names], values, color=colours), fmt="%.3g", padding=3
        )
        axes.set_title(f"{label} (seconds)", fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
