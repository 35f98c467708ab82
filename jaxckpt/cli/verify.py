"""`jaxckpt verify`: one checkpoint, or every step of a run."""

from __future__ import annotations

import argparse

from jaxckpt.cli.report import Exit, Report, one_line
from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.manager.verify import NOT_DAMAGE, Verdict, verdicts
from jaxckpt.options import Options
from jaxckpt.reporting.text import counted, size_text
from jaxckpt.sources.current import locate


def run(arguments: argparse.Namespace, options: Options) -> Report:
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
