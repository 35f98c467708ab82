"""`jaxckpt convert`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxckpt.cli.report import Report
from jaxckpt.converting.convert import chosen_format, convert
from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store


def run(arguments: argparse.Namespace, options: Options) -> Report:
    began = time.perf_counter()
    store = open_store(arguments.destination, options)
    format = chosen_format(arguments.destination, arguments.format, "jaxckpt")
    convert(
        arguments.source,
        arguments.destination,
        format=format,
        select=arguments.select,
        rename=_distinct(arguments.rename or (), "--rename names the same prefix"),
        dtype=arguments.dtype,
        metadata=_distinct(arguments.metadata or (), "--metadata has the same key"),
        files=_distinct([*map(_file, arguments.file or ())], "--file gives the same name"),
        overwrite=arguments.overwrite,
        options=options,
    )
    url, seconds = store.url, time.perf_counter() - began
    return Report(
        {"path": url, "format": format, "seconds": seconds}, [f"Wrote {url} ({format}) in {seconds:.1f} s."]
    )


def _distinct(pairs: Sequence[tuple[str, Any]], problem: str) -> dict[str, Any] | None:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{problem} twice.")
    return found or None


def _file(text: str) -> tuple[str, Path]:
    """A path such as `lr=0.1/config.json` has an equals sign of its own."""
    name, equals, path = text.partition("=")
    if not equals or os.path.exists(text):
        name, path = os.path.basename(os.path.abspath(text)), text
    if not os.path.exists(path):
        raise ValueError(f"--file names {path!r}, which does not exist.")
    return name, Path(path)
