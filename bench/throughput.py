"""Times one contender's saves and loads of one workload."""

from __future__ import annotations

import itertools
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from bench import workloads
from bench.contenders import contender, direct_reads
from bench.timing import Figures, drop_cache, free_space, settle, timed, trim


def save_and_load(
    name: str,
    workload: str,
    folder: str,
    loads: list[str],
    cluster: dict[str, Any] | None = None,
    **options: Any,
) -> Iterator[Figures]:
    """`loads` may have "load", "reshard", "cold load", and of its files "jaxckpt load" and "direct reads"."""
    if cluster:
        jax.distributed.initialize(**cluster, cluster_detection_method="deactivate")
    Path(folder).mkdir(parents=True, exist_ok=True)
    subject, like, trees = contender(name, **options), workloads.abstract(workload), workloads.fresh(workload)
    room = min(5 * workloads.nbytes(like) // 2 + 2**28, 9 * 2**30) // jax.process_count()
    for turn in itertools.count():
        path, tree = Path(folder, f"{name}{turn}"), next(trees)
        figures: Figures = {"bytes": workloads.nbytes(like)}
        settle(room)
        _together()
        with timed(figures, "save"):
            began = time.perf_counter()
            wait = subject.save(path, tree)
            figures["blocked"] = time.perf_counter() - began
            wait()
        expected = workloads.checksums(tree)
        del tree, wait
        for kind in loads[:: -1 if turn % 2 else 1]:
            target = workloads.column_wise(like) if kind == "reshard" else like
            load = contender("native").load if kind == "jaxckpt load" else subject.load
            if kind in ("cold load", "direct reads"):
                drop_cache(path)
            trim()
            settle(room)
            if kind == "direct reads":
                with timed(figures, kind):
                    loaded = direct_reads(path)
                del loaded
                continue
            _together()
            with timed(figures, kind):
                loaded = jax.block_until_ready(load(path, target))
                _together()
            placed = jax.tree.map(
                lambda a, b: a.sharding.is_equivalent_to(b.sharding, a.ndim), loaded, target
            )
            if workloads.checksums(loaded) != expected or not jax.tree.all(placed):
                raise AssertionError(f"{name}'s {kind} of {workload} is wrong")
            del loaded
        _together()
        if jax.process_index() == 0:
            free_space(path)
        yield figures


def with_and_without(feature: str, workload: str, folder: str) -> Iterator[Figures]:
    """The same save with and without INFO "logs" to a file, or the "finite" check, in alternating order."""
    from jaxckpt.reporting import events
    from jaxckpt.saving import write

    Path(folder).mkdir(parents=True, exist_ok=True)
    if feature == "logs":
        logging.getLogger("jaxckpt").addHandler(logging.FileHandler(Path(folder, "log")))
        logging.getLogger("jaxckpt").setLevel(logging.INFO)
    off = {"logs": (events, "everywhere", []), "finite": (write, "FLOATS", {})}[feature]
    save, trees = contender("native").save, workloads.fresh(workload)
    for turn in itertools.count():
        figures: Figures = {}
        for name in ("with", "without") if turn % 2 else ("without", "with"):
            path, tree = Path(folder, f"{name}{turn}"), next(trees)
            settle(2 * workloads.nbytes(tree) + 2**28)
            with mock.patch.object(*off) if name == "without" else nullcontext(), timed(figures, name):
                save(path, tree)()
            del tree
            free_space(path)
        yield figures


def real_weights(folder: str) -> Iterator[Figures]:
    """distilgpt2 with Adam moments, saved from every device, and loaded on two and as NumPy."""
    import jaxckpt

    for tree in workloads.fresh("gpt2"):
        figures: Figures = {}
        settle(2**31)
        with timed(figures, "save"):
            jaxckpt.save(folder, tree, overwrite=True)
        for kind, to in (
            ("load on 2", workloads.make_mesh(min(2, jax.device_count()), 1)),
            ("load as NumPy", "numpy"),
        ):
            settle(2**31)
            with timed(figures, kind):
                loaded = jax.block_until_ready(jaxckpt.load(folder, to=to))
            if workloads.checksums(loaded) != workloads.checksums(tree):
                raise AssertionError(f"the {kind} is wrong")
            del loaded
        yield figures


_LISTINGS = {
    "native": "import jaxckpt; found = jaxckpt.inspect(sys.argv[1]); print(found); "
    "assert len(found.leaves) == 252",
    "orbax": "import jax, orbax.checkpoint as ocp; "
    "assert len(jax.tree.leaves(ocp.StandardCheckpointer().metadata(sys.argv[1]).item_metadata.tree)) == 252",
}


def cold_inspect(name: str, folder: str) -> Iterator[Figures]:
    """From starting Python to the shape and dtype of every leaf: as a printed table, for jaxckpt."""
    path = Path(folder, name)
    contender(name).save(path, next(workloads.fresh("llm")))()
    while True:
        figures: Figures = {}
        with timed(figures, "inspect"):
            subprocess.run([sys.executable, "-c", f"import sys; {_LISTINGS[name]}", path], check=True)
        yield figures


def _together() -> None:
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices("bench")
