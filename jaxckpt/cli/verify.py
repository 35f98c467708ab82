"""`jaxckpt verify`."""

from __future__ import annotations

import argparse

from jaxckpt.cli.report import Exit, Report
from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.options import Options
from jaxckpt.sources.base import Source
from jaxckpt.sources.current import read_current
from jaxckpt.storage.locate import open_store
from jaxckpt.text import counted, size_text
from jaxckpt.verification import find_faults


def run(arguments: argparse.Namespace, options: Options) -> Report:
    try:
        return read_current(arguments.path, options, lambda source: _verify(source, options))
    except CorruptCheckpointError as error:  # too damaged to open
        return _damaged(open_store(arguments.path, options).url, [" ".join(str(error).split("\n"))])


def _verify(source: Source, options: Options) -> Report:
    if faults := find_faults(source, options):
        return _damaged(source.url, faults)
    nbytes = sum(info.nbytes for info in source.arrays)
    data = {"format": source.format, "nbytes": nbytes, "checksummed": source.checksummed}
    read = f"{counted(len(source.arrays), 'array')}, {size_text(nbytes)}"
    line = f"{source.url} is intact: {read}, all checksums match."
    if not source.checksummed:
        line = f"{source.url} reads to its end: {read}. The {source.format} format has no checksums to check."
    return Report({"path": source.url, "ok": True, "faults": [], **data}, [line])


def _damaged(url: str, faults: list[str]) -> Report:
    lines = [f"{url} is damaged ({counted(len(faults), 'fault')}):", *(f"  {fault}" for fault in faults)]
    return Report({"path": url, "ok": False, "faults": faults}, lines, Exit.FOUND)
