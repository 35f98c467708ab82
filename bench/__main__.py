"""Runs the benchmark, and prints its tables."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

from bench import report
from bench.processes import device_kind
from bench.sections import SECTIONS, Setting

_PAGE = Path(__file__).parent.parent / "docs/performance.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "directory", nargs="?", default="build", help="where to test the disk (default: build)"
    )
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 9 GiB free (default: /dev/shm)")
    parser.add_argument(
        "--only", nargs="*", choices=SECTIONS, help="run these, and keep the other saved results"
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds after the warm-up (default: 5)")
    parser.add_argument(
        "--results", type=Path, default=Path("build/bench.json"), help="where to keep the figures"
    )
    parser.add_argument("--docs", action="store_true", help="put the tables and chart in docs/performance.md")
    args = parser.parse_args()

    os.makedirs(args.directory, exist_ok=True)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.results.read_text()) if args.only is not None and args.results.exists() else {}
    results["machine"] = _machine()
    for name in SECTIONS if args.only is None else args.only:
        print(time.strftime("%H:%M:%S"), name, file=sys.stderr)
        with (
            tempfile.TemporaryDirectory(dir=args.directory) as disk,
            tempfile.TemporaryDirectory(dir=args.ram) as ram,
        ):
            results[name] = SECTIONS[name](Setting(Path(disk).absolute(), Path(ram).absolute(), args.repeats))
        results.setdefault("repeats", {})[name] = args.repeats
        args.results.write_text(json.dumps(results, indent=1))

    tables = report.markdown(results)
    print(tables)
    if args.docs:
        _PAGE.write_text(
            re.sub(
                r"(?s)(<!-- results -->\n).*(<!-- end -->)", lambda m: m[1] + tables + m[2], _PAGE.read_text()
            )
        )
        report.chart(results, _PAGE.with_suffix(".png"))


def _machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ("jax", "orbax-checkpoint", "safetensors", "tensorstore")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"Measured on {os.cpu_count()} cores ({processor[1] if processor else platform.machine()}) "
        f"with {memory:.0f} GiB of memory and {device_kind()} devices. "
        f"Python {platform.python_version()}, {versions}."
    )


if __name__ == "__main__":
    main()
