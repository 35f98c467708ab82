"""Runs a subcommand, and turns whatever goes wrong into one line and an exit code."""

from __future__ import annotations

import argparse
import importlib
import io
import json
import logging
import os
import sys
from collections.abc import Sequence

from jaxckpt.cli.arguments import parser
from jaxckpt.cli.report import Exit, Report, one_line, show
from jaxckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
)
from jaxckpt.options import Options
from jaxckpt.version import __version__

# The first that fits counts.
_EXITS = (
    (CheckpointNotFoundError, Exit.NOT_FOUND),
    (CorruptCheckpointError, Exit.UNREADABLE),
    (CheckpointExistsError, Exit.REFUSED),
    (OSError, Exit.STORAGE),
    (CheckpointError, Exit.REFUSED),
    (MemoryError, Exit.REFUSED),
    (ValueError, Exit.USAGE),
)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a key need not fit the terminal's encoding
    log, warnings = logging.getLogger("jaxckpt"), logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("jaxckpt: %(message)s"))
    log.addHandler(warnings)
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except OSError as error:  # of standard output, which Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return Exit.CLOSED_PIPE
        print(f"jaxckpt: Could not write the output: {error.strerror}.", file=sys.stderr)
        return Exit.STORAGE
    finally:
        log.removeHandler(warnings)


def _run(argv: Sequence[str]) -> int:
    try:
        arguments = parser().parse_args(argv)
        report = _version() if arguments.version else _command(arguments)
    except tuple(kind for kind, _ in _EXITS) as error:
        message = one_line(error)
        print(f"jaxckpt: {message}", file=sys.stderr)
        if "--json" in argv:
            print(json.dumps({"error": type(error).__name__, "message": message}))
        return next(code for kind, code in _EXITS if isinstance(error, kind))
    show(report, arguments.json)
    return report.code


def _command(arguments: argparse.Namespace) -> Report:
    if arguments.command is None:
        raise ValueError(
            "Give a command: ls, verify, diff, convert, cp, rewind, rm or clean. See `jaxckpt --help`."
        )
    options = Options(memory_limit=arguments.memory_limit, compression=arguments.compression)
    command = arguments.command
    module, function = (command, "run") if command in ("ls", "diff", "clean") else ("commands", command)
    report: Report = getattr(importlib.import_module(f"jaxckpt.cli.{module}"), function)(arguments, options)
    return report


def _version() -> Report:
    from jaxckpt.format.manifest import VERSION
    from jaxckpt.storage.locate import open_store

    engine = open_store(os.sep, Options()).engine
    data = {"version": __version__, "format_version": VERSION, "engine": engine}
    return Report(data, [f"jaxckpt {__version__} (format {VERSION}, {engine} engine)"])
