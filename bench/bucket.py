"""Saves and loads on an S3 server: CPU time beside the previous release's, and rates on a slow link."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import obstore.store

from bench import compression, contenders, workloads
from bench.link import link
from bench.processes import Entry, take_turns
from bench.release import PREVIOUS, ROOT, build_release
from bench.timing import Figures, settle, timed
from tests import servers

_WORKLOAD, _LARGE_SHARDS = "llm", "huge:0.25"
_DELAY, _EACH, _CONNECTIONS = 0.05, 4e6, 32  # slow enough that the link is the limit, even on two cores
_RANGE = 8 * 2**20
_LOADS = 3


def client_cpu(folder: Path, repeats: int, workload: str = _LARGE_SHARDS) -> dict[str, list[Figures]]:
    """This release with each engine, and the previous one, with and without TLS."""
    old = build_release(folder)
    kinds = (PREVIOUS, old, "auto"), ("jaxckpt", ROOT, "auto"), ("tensorstore", ROOT, "tensorstore")
    context, bundle = servers.certificate(folder)
    with _minio(folder) as plain, link(plain, tls=context) as secure:
        os.environ["TENSORSTORE_CA_BUNDLE"] = str(bundle)  # which both releases read
        entries = {
            f"{name} {scheme}": Entry(
                round_trips,
                [{"workload": workload, "endpoint": url, "folder": folder, "engine": engine}],
                repeats,
                source=source,
            )
            for scheme, url in (("http", plain), ("https", secure))
            for name, source, engine in kinds
        }
        return take_turns(entries)


def slow_link(folder: Path, repeats: int, workload: str = _WORKLOAD) -> dict[str, list[Figures]]:
    """Our requests and raw ones for the same files, with the same number of connections."""
    slow: Any = {"delay": _DELAY, "each": _EACH}
    with _minio(folder) as near, link(near, **slow) as far, link(near, **slow, hang_every=100) as hanging:
        call = {"workload": workload, "near": near, "far": far, "hanging": hanging, "folder": folder}
        rounds = take_turns({"jaxckpt": Entry(rates, [call], repeats, warm_up=False)})
        return rounds | take_turns({"manager": Entry(later_saves, [{"near": near}], 3)})


def compressed_link(folder: Path, repeats: int, workload: str = _WORKLOAD) -> dict[str, list[Figures]]:
    with _minio(folder) as near, link(near, delay=_DELAY, each=_EACH) as far:
        settings = {"threads": _CONNECTIONS, "storage": {"endpoint": far}}
        call = {"workload": workload, "bucket": f"s3://{servers.BUCKET}", "settings": settings}
        call["files"] = folder / "data" / servers.BUCKET
        return take_turns({"jaxckpt": Entry(compression.over_a_link, [call], repeats, warm_up=False)})


def round_trips(workload: str, endpoint: str, folder: str, engine: str) -> Iterator[Figures]:
    import jaxckpt

    options = jaxckpt.Options(progress=False, engine=engine, storage={"endpoint": endpoint})
    like, url = workloads.abstract(workload), f"s3://{servers.BUCKET}/ours"
    nbytes = workloads.nbytes(like)
    for tree in workloads.fresh(workload):
        figures: Figures = {"GiB": nbytes / 2**30}
        settle(2 * nbytes)
        with timed(figures, "save"):
            jaxckpt.save(url, tree, options=options)
        # The kernel's time for new pages can double from one load to the next, so the cheapest counts.
        loads: list[Figures] = [{} for _ in range(_LOADS)]
        for each in loads:
            settle(2 * nbytes)
            with timed(each, "load"):
                loaded = jax.block_until_ready(jaxckpt.load(url, like, options=options))
            _check(loaded, tree)
            del loaded
        shutil.rmtree(Path(folder, "data", servers.BUCKET, "ours"))
        yield figures | min(loads, key=lambda each: each["load cpu"])


def rates(workload: str, near: str, far: str, hanging: str, folder: str) -> Iterator[Figures]:
    import jaxckpt

    options = jaxckpt.Options(progress=False, threads=_CONNECTIONS, storage={"endpoint": far})
    like, bucket = workloads.abstract(workload), f"s3://{servers.BUCKET}"
    jaxckpt.load(jaxckpt.save(f"{bucket}/imports", np.zeros(1), options=options).path, options=options)
    for tree in workloads.fresh(workload):
        figures: Figures = {}
        staged = Path(folder, "orbax")
        contenders.contender("uncompressed").save(staged, tree)()
        for file in filter(Path.is_file, staged.rglob("*")):
            _raw(near).put(f"orbax/{file.relative_to(staged)}", file)
        shutil.rmtree(staged)
        with timed(figures, "save"):
            jaxckpt.save(f"{bucket}/ours", tree, options=options)
        for name, figure in (("ours", "load"), ("orbax", "Orbax load")):
            with timed(figures, figure):
                loaded = jax.block_until_ready(jaxckpt.load(f"{bucket}/{name}", like, options=options))
            _check(loaded, tree)
            del loaded
        unreliable = dataclasses.replace(options, storage={"endpoint": hanging})
        with timed(figures, "hanging save"):
            jaxckpt.save(f"{bucket}/hanging", tree, options=unreliable)
        with timed(figures, "hanging load"):
            loaded = jax.block_until_ready(jaxckpt.load(f"{bucket}/hanging", like, options=unreliable))
        _check(loaded, tree)
        del loaded
        shutil.rmtree(Path(folder, "data", servers.BUCKET, "hanging"))
        ours, theirs = (_raw(near).list(name).collect() for name in ("ours", "orbax"))
        _raw_save(figures, "raw save", far, ours)
        _raw_load(figures, "raw load", far, ours)
        _raw_load(figures, "raw Orbax load", far, theirs)
        for name in ("ours", "orbax", "raw"):
            shutil.rmtree(Path(folder, "data", servers.BUCKET, name))
        yield figures


def later_saves(near: str) -> Iterator[Figures]:
    """The connections that each save of a manager opens, once its retention has deleted a step."""
    import jaxckpt

    opened: list[None] = []
    tree = [np.zeros(2**20, np.uint8) for _ in range(2 * _CONNECTIONS)]
    with link(near, delay=_DELAY, each=_EACH, on_connect=lambda: opened.append(None)) as far:
        options = jaxckpt.Options(progress=False, threads=_CONNECTIONS, storage={"endpoint": far})
        manager = jaxckpt.CheckpointManager(f"s3://{servers.BUCKET}/run", keep_last=1, options=options)
        for step in itertools.count():
            opened.clear()
            manager.save(step, tree)
            manager.wait()
            if step:
                yield {"connections": len(opened)}


def _raw(endpoint: str) -> Any:
    settings: Any = {"aws_endpoint_url_s3": endpoint, "unsigned_payload": True}
    return obstore.store.S3Store(servers.BUCKET, client_options={"allow_http": True}, **settings)


def _raw_save(figures: Figures, name: str, endpoint: str, files: list[Any]) -> None:
    """The largest go first, so that all the connections end together."""
    store, sizes = _raw(endpoint), sorted((file["size"] for file in files), reverse=True)
    data = np.frombuffer(np.random.default_rng().bytes(sizes[0]), np.uint8)
    with ThreadPoolExecutor(_CONNECTIONS) as pool, timed(figures, name):
        list(
            pool.map(
                lambda n: store.put(f"raw/{n}", data[: sizes[n]], use_multipart=False), range(len(sizes))
            )
        )


def _raw_load(figures: Figures, name: str, endpoint: str, files: list[Any]) -> None:
    store = _raw(endpoint)
    ranges = [
        (min(_RANGE, f["size"] - at), f["path"], at) for f in files for at in range(0, f["size"], _RANGE)
    ]
    ranges.sort(reverse=True)
    with ThreadPoolExecutor(_CONNECTIONS) as pool, timed(figures, name):
        total = sum(
            pool.map(lambda each: len(store.get_range(each[1], start=each[2], length=each[0])), ranges)
        )
    if total != sum(file["size"] for file in files):
        raise AssertionError("the load is wrong")


def _check(loaded: Any, tree: Any) -> None:
    if workloads.checksums(loaded) != workloads.checksums(tree):
        raise AssertionError("the load is wrong")


@contextlib.contextmanager
def _minio(folder: Path) -> Iterator[str]:
    with (
        servers.running_minio(servers.find_minio(), folder) as url,
        mock.patch.dict(os.environ, servers.s3_environment(url)),
    ):
        yield url
