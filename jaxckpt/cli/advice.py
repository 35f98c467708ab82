"""The library's errors as one line, with remedies that work from a shell."""

from __future__ import annotations

import re

from jaxckpt.text import printable

# Where a Python argument has no flag, its part of the remedy goes.
_REWORDINGS = (
    (r"Options\(memory_limit=(?:\.\.\.)?\)", "--memory-limit"),
    (r'(?<=with )(dtype|select|rename)=(?=")', r"--\1 "),
    (r"(?<=with )(dtype|select|rename)=", r"--\1"),
    (r"`(select|rename)`", r"--\1"),
    (r"Options\(storage=\)", "the endpoint"),
    (r", or (?:raise|lower) Options\((?:timeout|threads)=\)", ""),
    (r", and select= loads the other leaves", ", and `jaxckpt convert --select` copies the other leaves"),
    (r' or use CheckpointManager\(directory\)\.load\("latest"\)', ""),
)


def one_line(error: BaseException) -> str:
    text = "\n".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
    for python, shell in _REWORDINGS:
        text = re.sub(python, shell, text)
    return printable(" ".join(line.strip() for line in text.split("\n") if line.strip()))
