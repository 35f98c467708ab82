"""Users' keys, paths and sizes as they appear in messages."""

from __future__ import annotations

from collections.abc import Sequence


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
