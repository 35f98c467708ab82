"""`jaxckpt verify`: one checkpoint, or every step of a run."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from jaxckpt.cli.report import Exit, Report, one_line
from jaxckpt.cli.runs import checkpoint_or_run
from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.loading.verify import find_faults
from jaxckpt.manager.directory import Step, find, read_metrics
from jaxckpt.options import Options
from jaxckpt.reporting.text import counted, size_text
from jaxckpt.sources.base import Source
from jaxckpt.sources.current import locate, read_current
from jaxckpt.storage.base import Store


def run(arguments: argparse.Namespace, options: Options) -> Report:
    return checkpoint_or_run(arguments.path, options, lambda: _checkpoint(arguments.path, options), _steps)


def _steps(store: Store, steps: Sequence[Step], options: Options) -> Report:
    reports = {step.number: report for step in steps if (report := _step(store, step, options))}
    damaged = [str(number) for number, report in reports.items() if report.code]
    count = counted(len(reports), "step")
    verdict = (
        f"Damage in {len(damaged):,} of {count}: {', '.join(damaged)}."
        if damaged
        else f"No damage in {count}."
    )
    entries = [{"step": number, **report.data} for number, report in reports.items()]
    return Report(
        {"path": store.url, "ok": not damaged, "steps": entries},
        [*(line for report in reports.values() for line in report.parts), verdict],
        Exit.FOUND if damaged else Exit.OK,
    )


def _step(store: Store, step: Step, options: Options) -> Report | None:
    """None if a live run has deleted the step since it was listed."""
    url = store.where(step.name)
    try:
        report = _checkpoint(url, options)
        if not report.code:
            read_metrics(store, step)
    except (CheckpointNotFoundError, CorruptCheckpointError) as error:
        return _damaged(url, [one_line(error)]) if find(store, step.number) else None
    return report


def _checkpoint(path: str, options: Options) -> Report:
    try:
        return read_current(path, options, lambda source: _verify(source, options))
    except CorruptCheckpointError as error:  # too damaged to open
        return _damaged(locate(path, options).url, [one_line(error)])


def _verify(source: Source, options: Options) -> Report:
    if faults := find_faults(source, options):
        return _damaged(source.url, faults)
    nbytes = sum(info.nbytes for info in source.arrays)
    data = {"format": source.format, "nbytes": nbytes, "checksummed": source.checksummed}
    read = f"{counted(len(source.arrays), 'array')}, {size_text(nbytes)}"
    line = f"{source.url} is intact: {read}, all checksums match."
    if not source.checksummed:
        line = f"{source.url} was read completely: {read}. The {source.format} format has no checksums."
    return Report({"path": source.url, "ok": True, "faults": [], **data}, [line])


def _damaged(url: str, faults: list[str]) -> Report:
    lines = [f"{url} is damaged ({counted(len(faults), 'fault')}):", *(f"  {fault}" for fault in faults)]
    return Report({"path": url, "ok": False, "faults": faults}, lines, Exit.FOUND)
