"""The result of a subcommand, and how it is printed for a script, a pipe or a terminal."""

from __future__ import annotations

import enum
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.reporting.text import Table, as_lines, printable

_MOST_DRAWN = 1000  # rows; rich takes about a millisecond for each
_WRAPPED = {"type": "cyan", "spec": "green", "axes": "magenta", "problem": "red", "state": ""}
_NARROWEST = 16
_ARGUMENT = re.compile(
    r'(?<= )(?:Options\((memory_limit)=\.*\)|(overwrite|select|rename|dtype)=(?:True|(?=("))|(?=[ ,.]|$)))'
)


class Exit(enum.IntEnum):
    OK = 0
    FOUND = 1  # damage by `verify`, or a difference by `diff`
    USAGE = 2
    NOT_FOUND = 3
    UNREADABLE = 4
    REFUSED = 5
    STORAGE = 6
    INTERRUPTED = 130  # these two are what a shell reports for SIGINT and SIGPIPE
    CLOSED_PIPE = 141


class Report(NamedTuple):
    data: dict[str, Any]  # for --json
    parts: Sequence[str | Table]  # for people
    code: Exit = Exit.OK


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, indent=2 if sys.stdout.isatty() else None, allow_nan=False))
        return
    for part in report.parts:
        if isinstance(part, str):
            print(printable(part))
        elif not (sys.stdout.isatty() and 0 < len(part.rows) <= _MOST_DRAWN and _print_fitted(part.tidied())):
            for line in as_lines(part):  # one whole line for each row, as grep wants
                print(line)


def _print_fitted(table: Table) -> bool:
    """Fit the table to the terminal by wrapping its long columns, and print it. False if it cannot fit."""
    import rich.console
    import rich.table
    from rich.text import Text

    console = rich.console.Console()
    # Cells are `Text`, in which rich sees no markup.
    cells = [[Text(cell) for cell in row] for row in (table.headings, *table.rows)]
    needed = -2
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for heading, column in zip(table.headings, zip(*cells)):
        width, style = max(cell.cell_len for cell in column), _WRAPPED.get(heading)
        numeric = heading in table.numeric
        rigid = numeric or style is None
        needed += 2 + (width if rigid else min(width, _NARROWEST))
        justify: Any = "right" if numeric else "left"
        drawn.add_column(column[0], justify=justify, no_wrap=rigid, overflow="fold", style=style or "")
    if needed > console.width:
        return False
    for row in cells[1:]:
        drawn.add_row(*row)
    console.print(drawn)
    return True


def one_line(error: BaseException) -> str:
    """An error, with a remedy that works from a shell."""
    parts = [error.problem, _for_shell(error.remedy)] if isinstance(error, CheckpointError) else [str(error)]
    text = " ".join([*parts, *getattr(error, "__notes__", ())]).replace("\n", " ").strip()
    return printable(text or type(error).__name__)


def _for_shell(remedy: str) -> str:
    """A remedy with flags for Python's arguments, and without what is only for Python callers."""
    remedy = remedy.partition(" In Python, ")[0]
    remedy = re.sub(r"(?<= )jaxckpt\.(convert|verify)\b", r"`jaxckpt \1`", remedy)
    return _ARGUMENT.sub(lambda m: f"--{(m[1] or m[2]).replace('_', '-')}{' ' * bool(m[3])}", remedy)
