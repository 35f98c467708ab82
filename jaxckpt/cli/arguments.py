"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

_SIZES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_DURATIONS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]*)")
_EXIT_CODES = """exit codes:
  0  success                   4  a checkpoint cannot be read
  1  damaged, or different     5  the destination exists, or a leaf does not fit
  2  wrong arguments           6  the storage failed
  3  no checkpoint there"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="jaxckpt",
        description="List, check and convert jaxckpt, Orbax, Flax and safetensors checkpoints.\n"
        "A path is a local one, or an s3://, gs://, az:// or http(s):// URL.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="store_true", help="show the version and the engine in use")
    top.add_argument("--json", action="store_true", help="print JSON, for scripts")
    top.set_defaults(memory_limit=None, compression=None)
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str, *paths: str, streams: bool = False) -> argparse.ArgumentParser:
        description = f"{text[0].upper()}{text[1:]}."
        each: Any = commands.add_parser(name, help=text, description=description, allow_abbrev=False)
        for path in paths:
            each.add_argument(path, metavar=path.upper())
        each.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts"
        )
        if streams:
            each.add_argument(
                "--memory-limit",
                type=size,
                metavar="SIZE",
                help="such as 2GiB (default: half of what is free)",
            )
        return each  # type: ignore[no-any-return]

    ls = command("ls", "list a checkpoint's leaves, or a run's steps", "path")
    ls.add_argument("--all", action="store_true", help="give each leaf a row, even in repeated layers")
    verify = command("verify", "read and check every byte of a checkpoint or run", "path", streams=True)
    verify.add_argument(
        "--select", action="append", metavar="GLOB", help="leaves to check; ! excludes; repeatable"
    )
    command("diff", "compare two checkpoints, leaf by leaf", "first", "second", streams=True)

    convert = command(
        "convert", "rewrite a checkpoint, in any of the formats", "source", "destination", streams=True
    )
    convert.add_argument(
        "--format",
        choices=("jaxckpt", "zarr", "safetensors", "orbax"),
        help="what to write (default: by the suffix .zarr or .safetensors, else jaxckpt)",
    )
    convert.add_argument(
        "--select",
        action="append",
        metavar="GLOB",
        help="leaves to take, by their paths after --rename; ! excludes; repeatable",
    )
    convert.add_argument(
        "--rename",
        action="append",
        type=pair("OLD=NEW"),
        metavar="OLD=NEW",
        help="move a path prefix; repeatable",
    )
    convert.add_argument("--dtype", help="cast the floating-point arrays, such as to bfloat16")
    convert.add_argument(
        "--metadata",
        action="append",
        type=pair("KEY=VALUE"),
        metavar="KEY=VALUE",
        help="store this text in place of the source's metadata; repeatable",
    )
    convert.add_argument(
        "--file",
        action="append",
        metavar="[NAME=]PATH",
        help="add a local file or folder, by default under its own name; repeatable",
    )
    convert.add_argument(
        "--overwrite", action="store_true", help="replace a jaxckpt or safetensors checkpoint"
    )
    convert.add_argument("--compression", choices=("zstd",), help="compress the chunks")

    cp = command(
        "cp", "copy a checkpoint or a run as it is, and verify it", "source", "destination", streams=True
    )
    cp.epilog = "DESTINATION is the copy's own path, as in `jaxckpt cp run/400 backup/400`."
    cp.add_argument("--overwrite", action="store_true", help="replace a different checkpoint or step")

    rewind = command("rewind", "make a step its run's latest, and set the later ones aside", "run")
    rewind.add_argument("step", type=int, metavar="STEP")
    rewind.epilog = "Stop the job first. Nothing is deleted, and rewinding to a later step brings it back."
    command(
        "rm", "delete one step of a run", "path"
    ).epilog = "PATH is RUN/STEP, as in `jaxckpt rm runs/gpt/400`."

    clean = command("clean", "list what unfinished saves left in a checkpoint or run", "path")
    clean.add_argument("--delete", action="store_true", help="remove it too")
    clean.add_argument(
        "--older-than",
        type=duration,
        default="1d",
        metavar="AGE",
        help="keep younger attempts, which may be running saves; 0 keeps none (default: 1d)",
    )
    return top


def size(text: str) -> int:
    found = _QUANTITY.fullmatch(text.lower())
    if not found or found[2] not in _SIZES or float(found[1]) * _SIZES[found[2]] < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 2GB")
    return int(float(found[1]) * _SIZES[found[2]])


def duration(text: str) -> float:
    found = _QUANTITY.fullmatch("0s" if text == "0" else text)
    if not found or found[2] not in _DURATIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 90s, 30m, 2h or 7d")
    return float(found[1]) * _DURATIONS[found[2]]


def pair(form: str) -> Callable[[str], tuple[str, str]]:
    def parse(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")
        return name, value

    return parse
