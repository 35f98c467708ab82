"""Users' keys, paths and sizes as they appear in messages, and in tables of plain text or HTML."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_WIDEST = 72  # a longer cell widens only its own row


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it is safe to print on a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size_text(nbytes: float) -> str:
    """A size such as `12 B` or `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def array_text(dtype: object, shape: Sequence[int]) -> str:
    """An array's type, such as `float32[768, 10]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def counted(count: int, one: str, several: str = "") -> str:
    """Such as `1 step` or `2,000 leaves`."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def some(paths: Sequence[str], most: int = 5) -> str:
    """The first few of `paths`."""
    more = f" and {len(paths) - most:,} more" if paths[most:] else ""
    return ", ".join(printable(shortened(path, 200)) or '""' for path in paths[:most]) + more


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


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
    import html  # every program imports this module, and few show a table in a notebook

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
    from rich.cells import cell_len

    return cell_len(text)
