"""The parts of the benchmark. Each returns the figures of every round, for each of its contenders."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import (
    bucket,
    coordination,
    devices,
    exporting,
    long_run,
    memory,
    scale,
    sharing,
    throughput,
    tier,
    training,
    workloads,
)
from bench import compression as codecs
from bench import peers as libraries
from bench.processes import Entry, device_kind, take_turns
from bench.release import PREVIOUS, build_release, in_history
from bench.timing import Figures
from tests import servers

Results = dict[str, list[Figures]]
OURS = ("native", "tensorstore")
EVERYONE = ("orbax", "uncompressed", "safetensors", "bare", *OURS)


class Setting(NamedTuple):
    disk: Path
    ram: Path
    repeats: int


def _entry(function: Callable[..., Iterator[Figures]], rounds: int, **arguments: Any) -> Entry:
    return Entry(function, [arguments], rounds)


def _once(label: str, function: Callable[..., Iterator[Figures]], **arguments: Any) -> Results:
    return take_turns({label: Entry(function, [arguments], 1, warm_up=False)})


def _racer(
    name: str, workload: str, folder: Path, rounds: int, loads: Sequence[str] = ("load",), **options: Any
) -> Entry:
    call = {"name": name, "workload": workload, "folder": folder, "loads": loads}
    return _entry(throughput.save_and_load, rounds, **call, **options)


def _before(entry: Entry, source: Path) -> Entry:
    """The same work by the previous release, in a folder of its own."""
    calls = [{**call, "folder": call["folder"] / "before"} for call in entry.calls]
    return entry._replace(calls=calls, source=source)


def llm(s: Setting) -> Results:
    names = ("orbax", "uncompressed", "safetensors", "native")
    return take_turns({name: _racer(name, "llm", s.ram, s.repeats, ["load", "reshard"]) for name in names})


def _beside_peers(folder: Path, rounds: int, load: str) -> Results:
    if not _has_peers():
        return {}
    call = {"shapes": workloads.llm_tensors(), "folder": folder, "load": load}
    entries = {name: _peer(libraries.save_and_load, rounds, name=name, **call) for name in libraries.NAMES}
    return take_turns(entries | {n: _racer(n, "llm", folder, rounds, [load]) for n in ("bare", "native")})


def _peer(function: Callable[..., Iterator[Figures]], rounds: int, **arguments: Any) -> Entry:
    return _entry(function, rounds, **arguments)._replace(python=libraries.PYTHON)


def peers(s: Setting) -> Results:
    return _beside_peers(s.ram, s.repeats, "load")


def peers_disk(s: Setting) -> Results:
    return _beside_peers(s.disk, s.repeats, "cold load")


def cold(s: Setting) -> Results:
    return take_turns(
        {"native": _racer("native", "llm", s.disk, 2 * s.repeats, ["cold load", "direct reads"])}
    )


def compression(s: Setting) -> Results:
    files, rounds = codecs.weights_files(), 2 * s.repeats
    entries = {name: _entry(codecs.codecs, rounds, name=name, files=files) for name in ("zstd", "native")}
    if _has_peers():
        entries["zipnn"] = _peer(codecs.codecs, rounds, name="zipnn", files=files)
    return take_turns(entries)


def compressed_link(s: Setting) -> Results:
    return bucket.compressed_link(s.ram, 1) if _has_minio() else {}


def slim(s: Setting) -> Results:
    return take_turns({"run": Entry(long_run.kept_bytes, [{"folder": s.disk}], 1, warm_up=False, devices=1)})


def many_steps(s: Setting) -> Results:
    return take_turns(
        {f"{n:,}": _entry(long_run.saves_among, s.repeats, kept=n, folder=s.ram) for n in (20, 20_000)}
    )


def engines(s: Setting) -> Results:
    return take_turns(
        {name: _racer(name, "llm", s.ram, s.repeats) for name in ("uncompressed", "bare", *OURS)}
    )


def orbax_files(s: Setting) -> Results:
    loads = ["load", "jaxckpt load"]
    return take_turns({n: _racer(n, "llm", s.ram, s.repeats, loads) for n in ("orbax", "uncompressed")})


def llm_disk(s: Setting) -> Results:
    return take_turns({name: _racer(name, "llm", s.disk, s.repeats, ["cold load"]) for name in EVERYONE})


def export(s: Setting) -> Results:
    call = {"workload": "llm", "folder": s.disk}
    names = ("safetensors", "native")
    return take_turns({n: _entry(exporting.to_safetensors, s.repeats, name=n, **call) for n in names})


def many(s: Setting) -> Results:
    # These rounds are short, and so noisy, that the quick contenders get more of them.
    rounds = {"orbax": s.repeats, "safetensors": 3 * s.repeats, "native": 3 * s.repeats}
    return take_turns({name: _racer(name, "many", s.ram, count) for name, count in rounds.items()})


def _with_and_without(s: Setting, feature: str, rounds: dict[str, int]) -> Results:
    results: Results = {}
    for workload, count in rounds.items():
        call = {"feature": feature, "workload": workload, "folder": s.ram / workload}
        results |= take_turns({workload: _entry(throughput.with_and_without, count * s.repeats, **call)})
    return results


def logs(s: Setting) -> Results:
    return _with_and_without(s, "logs", {"llm": 2, "many": 12})


def finite(s: Setting) -> Results:
    return _with_and_without(s, "finite", {"llm": 3})


def gpt2(s: Setting) -> Results:
    elsewhere = {"other devices": _entry(throughput.real_weights, s.repeats, folder=s.ram / "real")}
    return take_turns({name: _racer(name, "gpt2", s.ram, s.repeats) for name in EVERYONE} | elsewhere)


def huge(s: Setting) -> Results:
    return take_turns({name: _racer(name, "huge", s.ram, s.repeats) for name in EVERYONE})


def train(s: Setting) -> Results:
    names = ("orbax", "uncompressed", "native")
    return take_turns({n: _entry(training.training_lost, s.repeats, name=n, folder=s.ram) for n in names})


def peaks(s: Setting) -> Results:
    results: Results = {}
    for name in OURS:
        for workload in ("llm", "huge"):
            folder = s.disk / f"{name}-{workload}"
            results |= _once(f"{name} {workload}", memory.peaks, name=name, workload=workload, folder=folder)
        results |= _once(name, memory.drift, name=name, folder=s.ram)
    return results


def growth(s: Setting) -> Results:
    results: Results = {}
    for pair in (("many", "many:10"), ("llm:0.4", "llm:4")):
        results |= take_turns({size: _racer("native", size, s.ram / size, s.repeats) for size in pair})
    return results


def plans(s: Setting) -> Results:
    return _once("sharded", scale.plans, replicas=1) | _once("8 replicas", scale.plans, replicas=8)


def inspect(s: Setting) -> Results:
    names = ("orbax", "native")
    return take_turns({n: _entry(throughput.cold_inspect, s.repeats, name=n, folder=s.ram) for n in names})


def hosts(s: Setting) -> Results:
    def team(name: str) -> Entry:
        address = f"{servers.HOST}:{servers.free_port()}"
        cluster = {"coordinator_address": address, "coordinator_bind_address": address, "num_processes": 4}
        alone = _racer(name, "llm", s.ram, s.repeats)
        calls = [{**alone.calls[0], "cluster": cluster | {"process_id": process}} for process in range(4)]
        return alone._replace(calls=calls, devices=2)

    return take_turns({name: team(name) for name in ("orbax", "uncompressed", "native")})


def accelerator(s: Setting) -> Results:
    """On the CPU it is a dry run with a tiny state. Each contender's first round is in a new process."""

    def entry(function: Callable[..., Iterator[Figures]], rounds: int, name: str, **arguments: Any) -> Entry:
        return Entry(
            function, [{"name": name, "folder": s.ram, **arguments}], rounds, warm_up=False, devices=1
        )

    training, small = devices.training, devices.small_leaves
    entries = {
        "orbax": entry(training, 3, "orbax", loads=0),
        "uncompressed": entry(training, 3, "uncompressed", loads=2),
        "device copy": entry(training, 2, "device copy", loads=0),
        "native": entry(training, 10, "native", loads=2),
        "on the device": entry(training, 10, "native", loads=1, snapshot="device"),
        "small": entry(small, 5, "native"),
        "zstd": entry(devices.compression, 2, "native"),
    }
    return {name: take_turns({name: one})[name] for name, one in entries.items()}


def simulated(s: Setting) -> Results:
    results: Results = {}
    for name, count, layers, saves in (("1 GPU", 1, 32, 10), ("8 GPUs", 8, 32, 10), ("larger", 8, 44, 10)):
        call = {"folder": s.ram, "layers": layers}
        results |= take_turns({name: Entry(devices.simulated, [call], saves, warm_up=False, devices=count)})
    return results


def sharded(s: Setting) -> Results:
    return take_turns({"native": _entry(devices.sharded_leaves, 5 * s.repeats, folder=s.ram)})


def release(s: Setting) -> Results:
    """Each path against the previous release. Beyond `llm` itself, half a GiB keeps the rounds short."""
    if not _has_history():
        return {}
    old, results = build_release(s.disk), {}
    state, rounds = "llm:0.25", 2 * s.repeats
    for label, entry in {
        "llm": _racer("native", "llm", s.ram / "whole", rounds, ["load", "reshard"]),
        "many": _racer("native", "many", s.ram / "small", 4 * rounds),
        "llm, compressed": _racer("native", state, s.ram / "zstd", rounds, compression="zstd"),
        "llm, tensorstore engine": _racer("tensorstore", state, s.ram / "llm", rounds),
        "many, tensorstore engine": _racer("tensorstore", "many", s.ram / "many", 2 * rounds),
        "llm, disk": _racer("native", state, s.disk / "llm", rounds, ["cold load"]),
        "one array": _racer("native", "huge:0.125", s.ram / "one", rounds),
        "training": _entry(training.training_lost, s.repeats, name="native", folder=s.ram, workload=state),
    }.items():
        results |= take_turns({f"{label} {PREVIOUS}": _before(entry, old), label: entry})
    return results


def thousands(s: Setting) -> Results:
    address = f"{servers.HOST}:{servers.free_port()}"
    calls = [{"address": address, "process": process} for process in range(2)]
    return take_turns({"jaxckpt": Entry(coordination.gathers, calls, min(s.repeats, 2), warm_up=False)})


def minio(s: Setting) -> Results:
    return bucket.client_cpu(s.ram, min(s.repeats, 2)) if _has_minio() and _has_history() else {}


def slow_link(s: Setting) -> Results:
    return bucket.slow_link(s.ram, 1) if _has_minio() else {}  # the link sets the pace, so rounds agree


def shared_reads(s: Setting) -> Results:
    return sharing.replicas(s.ram, s.repeats) if _has_minio() else {}


def local_tier(s: Setting) -> Results:
    return tier.train_and_restart(s.ram, s.disk, s.repeats) if _has_minio() else {}


def _has_minio() -> bool:
    if not (found := servers.find_minio()):
        print("  skipped: MinIO is not installed (`make minio`)", file=sys.stderr)
    return bool(found)


def _has_peers() -> bool:
    if not (found := libraries.PYTHON.exists()):
        print("  skipped: the other libraries are not installed (`make peers`)", file=sys.stderr)
    return found


def _has_history() -> bool:
    if not (found := in_history()):
        print(f"  skipped: release {PREVIOUS} is not in this checkout's git history", file=sys.stderr)
    return found


_DEFAULT = (llm, many, peers, cold, compression, compressed_link, slim, local_tier, shared_reads)
_ON_REQUEST = (
    release,
    finite,
    many_steps,
    peers_disk,
    accelerator,
    engines,
    orbax_files,
    llm_disk,
    export,
    logs,
    gpt2,
    huge,
    train,
    peaks,
    growth,
    plans,
    inspect,
    hosts,
    thousands,
    minio,
    slow_link,
    simulated,
    sharded,
)
SECTIONS = {section.__name__: section for section in (*_DEFAULT, *_ON_REQUEST)}


def default_sections() -> list[str]:
    """These fill docs/performance.md. An accelerator's own section goes first."""
    return ["accelerator"] * (device_kind() != "cpu") + [section.__name__ for section in _DEFAULT]
