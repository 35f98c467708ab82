"""Runs each contender in a process of its own, and has them take turns.

A shared machine's speed drifts from minute to minute. Contenders that alternate round by round all feel that
alike, which keeps it out of their ratios.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from bench.release import ROOT
from bench.timing import Figures, trim_if_short


class Entry(NamedTuple):
    """One contender. `function` yields the figures of one round after another."""

    function: Callable[..., Iterator[Figures]]
    calls: Sequence[Mapping[str, Any]]  # its arguments, for each of the processes that it runs in together
    rounds: int
    warm_up: bool = True
    devices: int = 8
    source: Path = ROOT  # where it imports jaxckpt from
    python: Path = Path(sys.executable)


def take_turns(entries: Mapping[str, Entry]) -> dict[str, list[Figures]]:
    """The figures of each entry's rounds, from its first process, without the warm-up."""
    if len(entries) > 1 and device_kind() != "cpu":  # an accelerator serves one process at a time
        return {name: take_turns({name: entry})[name] for name, entry in entries.items()}
    rounds: dict[str, list[Figures]] = {name: [] for name in entries}
    with contextlib.ExitStack() as stack:
        teams = {}
        for turn in range(max(entry.rounds + entry.warm_up for entry in entries.values())):
            for name, entry in entries.items():
                if turn >= entry.rounds + entry.warm_up:
                    continue
                if name not in teams:
                    print(f"  {name}", file=sys.stderr)
                    teams[name] = [stack.enter_context(_started(entry, call)) for call in entry.calls]
                for process in teams[name]:
                    process.begin_round()
                figures = [process.figures() for process in teams[name]]
                if turn >= entry.warm_up:
                    rounds[name].append(figures[0])
    return rounds


@functools.cache
def device_kind() -> str:
    """Asked of another process, since this one must not hold on to an accelerator."""
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()


class _Process(NamedTuple):
    call: str
    turns: IO[str]
    answers: IO[str]
    log: IO[str]

    def begin_round(self) -> None:
        print(file=self.turns, flush=True)

    def figures(self) -> Figures:
        if line := self.answers.readline():
            return json.loads(line)
        self.log.seek(0)
        raise RuntimeError(f"{self.call} failed:\n{self.log.read()[-4000:]}")


@contextlib.contextmanager
def _started(entry: Entry, arguments: Mapping[str, Any]) -> Iterator[_Process]:
    call = json.dumps([entry.function.__module__, entry.function.__name__, arguments], default=str)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [entry.python, "-P", "-m", __name__, call],
            env={
                "JAX_NUM_CPU_DEVICES": str(entry.devices),
                **os.environ,
                "PYTHONPATH": f"{entry.source}:{ROOT}",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            assert process.stdin and process.stdout
            yield _Process(call, process.stdin, process.stdout, log)
        finally:
            process.kill()


def _serve(module: str, name: str, arguments: dict[str, Any]) -> None:
    # The pipe stays open until the process ends, by when the log has any traceback.
    with os.fdopen(os.dup(1), "w", closefd=False) as answers:
        os.dup2(2, 1)  # what the contender prints goes to the log
        rounds = getattr(importlib.import_module(module), name)(**arguments)
        for _ in sys.stdin:
            figures = next(rounds)
            trim_if_short()
            print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
