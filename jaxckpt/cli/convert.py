"""`jaxckpt convert`."""

from __future__ import annotations

import argparse
import time
from typing import Any

from jaxckpt.cli.report import Report
from jaxckpt.converting.convert import convert
from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store


def run(arguments: argparse.Namespace, options: Options) -> Report:
    began = time.perf_counter()
    url = open_store(arguments.destination, options).url
    suffixed = (name for name in ("zarr", "safetensors") if url.endswith(f".{name}"))
    format: Any = arguments.format or next(suffixed, "jaxckpt")
    rename = dict(arguments.rename or ())
    if len(rename) < len(arguments.rename or ()):
        raise ValueError("--rename names the same prefix twice.")
    convert(
        arguments.source,
        arguments.destination,
        format=format,
        select=arguments.select,
        rename=rename or None,
        dtype=arguments.dtype,
        options=options,
    )
    seconds = time.perf_counter() - began
    return Report(
        {"path": url, "format": format, "seconds": seconds}, [f"Wrote {url} ({format}) in {seconds:.1f} s."]
    )
