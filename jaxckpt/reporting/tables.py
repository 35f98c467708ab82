"""Tables as plain text and as HTML. Control characters and markup in cells are escaped."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.reporting.text import printable

_WIDEST = 72  # a longer cell widens only its own row


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()  # the headings of the columns that are aligned to the right

    def tidied(self) -> Table:
        """With control characters spelled out, and without the columns that are empty."""
        used = [i for i in range(len(self.headings)) if any(row[i] for row in self.rows)]
        return Table(
            [printable(self.headings[i]) for i in used],
            [[printable(row[i]) for i in used] for row in self.rows],
            [printable(heading) for heading in self.numeric],
        )


def as_lines(table: Table) -> list[str]:
    headings, rows, numeric = table.tidied()
    columns = []
    for column in zip(headings, *rows):
        widths = [_width(cell) for cell in column]
        most = max([width for width in widths if width <= _WIDEST], default=0)
        pads = [" " * (most - width) for width in widths]
        pairs = zip(pads, column) if column[0] in numeric else zip(column, pads)
        columns.append(["".join(pair) for pair in pairs])
    return ["  ".join(cells).rstrip() for cells in zip(*columns)]


def as_html(table: Table, caption: Sequence[str]) -> str:
    headings, rows, numeric = table.tidied()
    styles = [f'style="text-align:{"right" if heading in numeric else "left"}"' for heading in headings]

    def row(tag: str, cells: Sequence[str]) -> str:
        inner = "".join(f"<{tag} {style}>{html.escape(cell)}</{tag}>" for style, cell in zip(styles, cells))
        return f"<tr>{inner}</tr>"

    # The classes keep Jupyter from reading a pair of dollar signs as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{'<br>'.join(html.escape(printable(line)) for line in caption)}</p>"
        '<div style="max-height:30em;overflow:auto"><table style="font-family:monospace">'
        f"<thead>{row('th', headings)}</thead><tbody>{''.join(row('td', cells) for cells in rows)}</tbody>"
        "</table></div></div>"
    )


def _width(text: str) -> int:
    """The columns that a terminal gives to `text`."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
