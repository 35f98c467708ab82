"""The commands that change a run: `jaxckpt cp`, `jaxckpt rewind` and `jaxckpt rm`."""

from __future__ import annotations

import argparse
import os
import time

from jaxckpt.cli.report import Report
from jaxckpt.errors import CheckpointNotFoundError
from jaxckpt.manager import changes, directory
from jaxckpt.options import Options
from jaxckpt.reporting.text import counted, some
from jaxckpt.sources.names import step_of
from jaxckpt.storage.locate import open_store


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
