"""Runs the benchmark, and prints its tables. The default sections take about 20 minutes on two cores."""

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
from bench.report import Measured
from bench.sections import SECTIONS, Results, Setting, default_sections
from jaxckpt import __version__

_PAGE = Path(__file__).parent.parent / "docs/performance.md"


def main() -> None:
    args = _arguments()
    saved = json.loads(args.results.read_text()) if args.results.exists() else {}
    if args.saved:
        sections = {name: Measured(**saved[name]) for name in args.only or SECTIONS if name in saved}
    else:
        sections = {}
        for name in SECTIONS if args.all else args.only or default_sections():
            if results := _run(name, args):
                sections[name] = Measured(results, _setting(results))
                saved[name] = sections[name]._asdict()
                args.results.parent.mkdir(parents=True, exist_ok=True)
                args.results.write_text(json.dumps(saved, indent=1))
    print(report.printed(sections))
    if args.docs:
        report.rewrite(_PAGE, sections)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "directory", nargs="?", default="build", help="where to test the disk (default: build)"
    )
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk with 9 GiB free (default: /dev/shm)")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="run every section, which takes over an hour")
    choice.add_argument("--only", nargs="+", choices=SECTIONS, metavar="NAME", help="of: %(choices)s")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds after the warm-up (default: 3)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/bench.json"),
        help="where each section's latest figures are kept (default: %(default)s)",
    )
    parser.add_argument("--saved", action="store_true", help="run nothing, and report the kept figures")
    parser.add_argument("--docs", action="store_true", help="put these tables in docs/performance.md")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.saved and not args.results.exists():
        parser.error(f"{args.results} does not exist")
    return args


def _run(name: str, args: argparse.Namespace) -> Results:
    print(name, file=sys.stderr)
    began = time.monotonic()
    os.makedirs(args.directory, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=args.directory) as disk,
        tempfile.TemporaryDirectory(dir=args.ram) as ram,
    ):
        results = SECTIONS[name](Setting(Path(disk).absolute(), Path(ram).absolute(), args.repeats))
    print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return results


def _setting(results: Results) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    if device_kind() != "cpu":
        machine = f"{device_kind()}, {machine}"
    libraries = {"jax": "JAX", **({"orbax-checkpoint": "Orbax"} if "orbax" in results else {})}
    versions = ", ".join(f"{label} {importlib.metadata.version(name)}" for name, label in libraries.items())
    fewest, most = (pick(map(len, results.values())) for pick in (min, max))
    rounds = f"{fewest} to {most} rounds" if fewest < most else f"{most} round{'s' * (most > 1)}"
    return f"Release {__version__} on {machine}, {versions}; {rounds}."


if __name__ == "__main__":
    main()
