"""The parts of the benchmark. Each returns figures for each of its contenders, all from one run."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from bench import bucket, memory, scale, throughput, training
from bench.timing import Figures, isolated
from tests import servers

Results = dict[str, Figures]
OURS = ("native", "tensorstore")
EVERYONE = ("orbax", "uncompressed", "safetensors", "bare", *OURS)


class Setting(NamedTuple):
    disk: Path
    ram: Path
    repeats: int


def _one(function: Callable[..., Figures], **arguments: Any) -> Figures:
    print(
        f"  {function.__name__} {arguments.get('name', '')} {arguments.get('workload', '')}", file=sys.stderr
    )
    return isolated(function, arguments)[0]


def _race(
    workload: str,
    folder: Path,
    repeats: int,
    loads: Callable[[str], list[str]],
    names: Sequence[str] = EVERYONE,
) -> Results:
    common = {"workload": workload, "folder": folder, "repeats": repeats}
    return {name: _one(throughput.save_and_load, name=name, loads=loads(name), **common) for name in names}


def llm(s: Setting) -> Results:
    extra = {"bare": [], "orbax": ["reshard", "jaxckpt load"], "uncompressed": ["reshard", "jaxckpt load"]}
    return _race("llm", s.ram, s.repeats, lambda name: ["load", *extra.get(name, ["reshard"])])


def llm_disk(s: Setting) -> Results:
    return _race("llm", s.disk, s.repeats, lambda _: ["cold load"])


def many(s: Setting) -> Results:
    # These rounds are short, and so noisy, that the quick contenders get more of them.
    quick = _race("many", s.ram, 5 * s.repeats, lambda _: ["load"], ("safetensors", *OURS))
    return quick | _race("many", s.ram, s.repeats, lambda _: ["load"], ["orbax"])


def gpt2(s: Setting) -> Results:
    results = _race("gpt2", s.ram, s.repeats, lambda _: ["load"])
    return results | {
        "other devices": _one(throughput.real_weights, folder=s.ram / "real", repeats=s.repeats)
    }


def huge(s: Setting) -> Results:
    return _race("huge", s.ram, s.repeats, lambda _: ["load"])


def train(s: Setting) -> Results:
    names = ("orbax", "uncompressed", "native")
    return {name: _one(training.training_lost, name=name, folder=s.ram, repeats=s.repeats) for name in names}


def peaks(s: Setting) -> Results:
    results = {
        f"{name} {workload}": _one(
            memory.peaks, name=name, workload=workload, folder=s.disk / f"{name}-{workload}"
        )
        for name in OURS
        for workload in ("llm", "huge")
    }
    return results | {name: _one(memory.drift, name=name, folder=s.ram) for name in OURS}


def growth(s: Setting) -> Results:
    return {
        workload: _race(workload, s.ram / workload, s.repeats, lambda _: ["load"], ["native"])["native"]
        for workload in ("many", "many:10", "llm:0.4", "llm:4")
    }


def plans(s: Setting) -> Results:
    return {"sharded": _one(scale.plans, replicas=1), "8 replicas": _one(scale.plans, replicas=8)}


def inspect(s: Setting) -> Results:
    return {
        name: _one(throughput.cold_inspect, name=name, folder=s.ram, repeats=s.repeats)
        for name in ("orbax", "native")
    }


def hosts(s: Setting) -> Results:
    results = {}
    for name in ("orbax", "uncompressed", "native"):
        print(f"  4 processes {name}", file=sys.stderr)
        address = f"{servers.HOST}:{servers.free_port()}"
        cluster = {"coordinator_address": address, "coordinator_bind_address": address, "num_processes": 4}
        call = {"name": name, "workload": "llm", "folder": s.ram, "repeats": s.repeats, "loads": ["load"]}
        calls = [call | {"cluster": cluster | {"process_id": process}} for process in range(4)]
        results[name] = isolated(throughput.save_and_load, *calls, devices=2)[0]
    return results


def minio(s: Setting) -> Results:
    program = servers.find_minio()
    if program is None:
        print("  skipped: MinIO is not installed (`make minio`)", file=sys.stderr)
        return {}
    call = {"bucket": servers.BUCKET, "served": s.ram / "data" / servers.BUCKET, "repeats": s.repeats}
    with (
        servers.running_minio(program, s.ram) as url,
        mock.patch.dict(os.environ, servers.s3_environment(url)),
    ):
        return {name: _one(bucket.bucket_rates, name=name, **call) for name in ("raw", "jaxckpt")}


SECTIONS = {
    section.__name__: section
    for section in (llm, llm_disk, many, gpt2, huge, train, peaks, growth, plans, inspect, hosts, minio)
}
