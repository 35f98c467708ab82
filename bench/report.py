"""Turns results into Markdown, and puts the tables and the chart in the manual."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import NamedTuple

from bench import targets
from bench.sections import Results
from bench.tables import NAMES, TABLES, Table, is_dry_run, medians


class Measured(NamedTuple):
    """What one section found."""

    results: Results
    setting: str  # the release, the machine and the libraries


def printed(sections: dict[str, Measured]) -> str:
    parts = [f"## {name}\n\n{_captioned(name, measured)}" for name, measured in sections.items()]
    if rows := targets.checks({name: measured.results for name, measured in sections.items()}):
        parts.append(f"## Targets\n\n{_markdown([targets.HEADER, *rows])}")
    return "\n".join(parts)


def rewrite(page: Path, sections: dict[str, Measured]) -> None:
    """Replace what is between `<!-- bench NAME -->` and `<!-- end -->` for these sections, and no more."""
    text = page.read_text()
    for name, measured in sections.items():
        if is_dry_run(measured.results):
            print(f"{name} was a dry run, so its table is left as it is.", file=sys.stderr)
        elif region := re.search(rf"(?s)<!-- bench {name} -->\n((?:(?!<!--).)*)<!-- end -->", text):
            text = text[: region.start(1)] + _captioned(name, measured) + text[region.end(1) :]
        else:
            print(f"{page.name} has no `<!-- bench {name} -->` and `<!-- end -->` to fill.", file=sys.stderr)
    page.write_text(text)
    picture = page.with_suffix(".png")
    if picture.name in text and {"llm", "many"} <= sections.keys():
        _chart(sections, picture)


def _captioned(name: str, measured: Measured) -> str:
    return f"{_markdown(TABLES[name](measured.results))}\n{measured.setting}\n"


def _markdown(table: Table) -> str:
    header, *rows = ("| " + " | ".join(cells) + " |\n" for cells in table)
    return header + "|---" * len(table[0]) + "|\n" + "".join(rows)


def _chart(sections: dict[str, Measured], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [("llm", figure) for figure in ("save", "blocked", "load", "reshard")]
    panels += [("many", "save"), ("many", "load")]
    chart = Figure(figsize=(10, 4), layout="constrained")
    for axes, (section, figure) in zip(chart.subplots(2, 3).flat, panels):
        found = medians(sections[section].results, figure)
        colours = ["#1565c0" if name == "native" else "#b0b0b0" for name in found]
        bars = axes.barh([NAMES[name] for name in found], list(found.values()), color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(f"{section} {figure} (seconds)", fontsize=10, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
