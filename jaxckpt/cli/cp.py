"""`jaxckpt cp`."""

from __future__ import annotations

import argparse
import time

from jaxckpt.cli.report import Report
from jaxckpt.copying.api import copy_counting
from jaxckpt.options import Options
from jaxckpt.reporting.text import counted
from jaxckpt.storage.locate import open_store


def run(arguments: argparse.Namespace, options: Options) -> Report:
    began = time.perf_counter()
    copied, skipped = copy_counting(arguments.source, arguments.destination, arguments.overwrite, options)
    url, seconds = open_store(arguments.destination, options).url, time.perf_counter() - began
    there = f" {skipped:,} {'was' if skipped == 1 else 'were'} there already." if skipped else ""
    return Report(
        {"path": url, "copied": copied, "skipped": skipped, "seconds": seconds},
        [f"Copied {counted(copied, 'checkpoint')} to {url} in {seconds:.1f} s.{there}"],
    )
