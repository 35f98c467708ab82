"""The commands that call the library and report its result: `verify`, `convert`, `cp`, `rewind` and `rm`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxckpt.cli.report import Exit, Report, one_line
from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.manager import changes, directory
from jaxckpt.manager.verify import NOT_DAMAGE, Verdict, verdicts
from jaxckpt.options import Options
from jaxckpt.reporting.text import counted, size_text, some
from jaxckpt.sources.detect import locate
from jaxckpt.sources.names import step_of
from jaxckpt.storage.locate import open_store


def verify(arguments: argparse.Namespace, options: Options) -> Report:
    url = locate(arguments.path, options).url
    try:
        found = verdicts(arguments.path, arguments.select, options)
    except NOT_DAMAGE:
        raise
    except CorruptCheckpointError as error:  # too damaged to open
        found = [Verdict(url, [one_line(error)])]
    if found[0].step is None:
        return _report(found[0])
    reports = {verdict.step: _report(verdict) for verdict in found}
    damaged = [str(number) for number, report in reports.items() if report.code]
    count = counted(len(reports), "step")
    last = (
        f"Damage in {len(damaged):,} of {count}: {', '.join(damaged)}."
        if damaged
        else f"No damage in {count}."
    )
    entries = [{"step": number, **report.data} for number, report in reports.items()]
    return Report(
        {"path": url, "ok": not damaged, "steps": entries},
        [*(line for report in reports.values() for line in report.parts), last],
        Exit.FOUND if damaged else Exit.OK,
    )


def _report(verdict: Verdict) -> Report:
    data = {"path": verdict.url, "ok": not verdict.faults, "faults": verdict.faults}
    if verdict.faults:
        return Report(data, verdict.damage(), Exit.FOUND)
    read = f"{counted(verdict.arrays, 'array')}, {size_text(verdict.nbytes)}"
    line = f"{verdict.url} is intact: {read}, all checksums match."
    if not verdict.checksummed:
        line = f"{verdict.url} was read completely: {read}. The {verdict.format} format has no checksums."
    known = {"format": verdict.format, "nbytes": verdict.nbytes, "checksummed": verdict.checksummed}
    return Report({**data, **known}, [line])


def convert(arguments: argparse.Namespace, options: Options) -> Report:
    from jaxckpt.converting import convert as converting

    began = time.perf_counter()
    store = open_store(arguments.destination, options)
    format = converting.chosen_format(arguments.destination, arguments.format, "jaxckpt")
    converting.convert(
        arguments.source,
        arguments.destination,
        format=format,
        select=arguments.select,
        rename=_distinct(arguments.rename or (), "--rename names the same prefix"),
        dtype=arguments.dtype,
        metadata=_distinct(arguments.metadata or (), "--metadata has the same key"),
        files=_distinct([*map(_file, arguments.file or ())], "--file gives the same name"),
        overwrite=arguments.overwrite,
        options=options,
    )
    url, seconds = store.url, time.perf_counter() - began
    return Report(
        {"path": url, "format": format, "seconds": seconds}, [f"Wrote {url} ({format}) in {seconds:.1f} s."]
    )


def _distinct(pairs: Sequence[tuple[str, Any]], problem: str) -> dict[str, Any] | None:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{problem} twice.")
    return found or None


def _file(text: str) -> tuple[str, Path]:
    """A path such as `lr=0.1/config.json` has an equals sign of its own."""
    name, equals, path = text.partition("=")
    if not equals or os.path.exists(text):
        name, path = os.path.basename(os.path.abspath(text)), text
    if not os.path.exists(path):
        raise ValueError(f"--file names {path!r}, which does not exist.")
    return name, Path(path)


def cp(arguments: argparse.Namespace, options: Options) -> Report:
    from jaxckpt.copying.api import copy_counting

    began = time.perf_counter()
    copied, skipped = copy_counting(arguments.source, arguments.destination, arguments.overwrite, options)
    url, seconds = open_store(arguments.destination, options).url, time.perf_counter() - began
    there = f" {skipped:,} {'was' if skipped == 1 else 'were'} there already." if skipped else ""
    return Report(
        {"path": url, "copied": copied, "skipped": skipped, "seconds": seconds},
        [f"Copied {counted(copied, 'checkpoint')} to {url} in {seconds:.1f} s.{there}"],
    )


def rewind(arguments: argparse.Namespace, options: Options) -> Report:
    store = open_store(arguments.run, options)
    aside = changes.rewind(store, arguments.step, options)
    more = f" Set aside, and not deleted: {some([*map(str, aside)], 10)}." if aside else ""
    return Report(
        {"path": store.url, "step": arguments.step, "set_aside": aside},
        [f"Step {arguments.step} is the latest in {store.url}.{more}"],
    )


def rm(arguments: argparse.Namespace, options: Options) -> Report:
    folder = open_store(arguments.path, options)
    run, name = folder.above(), os.path.basename(folder.url.rstrip("/"))
    if (number := step_of(name)) is None:
        raise ValueError(
            f"{folder.url} is not a step. Give a run's directory and a number, as in runs/gpt/400."
        )
    if (step := directory.require(run, number, options)).name != name:
        raise CheckpointNotFoundError(f"{folder.url} is not a step. Step {number} is {run.where(step.name)}.")
    changes.delete_by_hand(run, step)
    return Report({"path": folder.url, "step": number}, [f"Deleted step {number} of {run.url}."])
