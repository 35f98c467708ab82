"""Times writing the llm state as one durable safetensors file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import jaxckpt
from bench import memory, workloads
from bench.timing import Figures, settle, sync, timed

LIMIT = 256 * memory.MIB


def to_safetensors(name: str, workload: str, folder: str) -> Iterator[Figures]:
    path = Path(folder, f"{name}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    for tree in workloads.fresh(workload):
        figures: Figures = {}
        settle(min(5 * workloads.nbytes(tree) // 2, 9 * 2**30))
        with memory.peak(figures, "export MiB"), timed(figures, "export"):
            if name == "safetensors":
                _save_file(path, tree)
            else:
                jaxckpt.export(path, tree, options=jaxckpt.Options(memory_limit=LIMIT))
        with safetensors.safe_open(path, "numpy") as file:
            for key, leaf in _named(tree).items():
                if workloads.checksums(file.get_tensor(key)) != workloads.checksums(leaf):
                    raise AssertionError(f"{name}'s {key} is wrong")
        path.unlink()
        del tree, leaf
        yield figures


def _save_file(path: Path, tree: workloads.Tree) -> None:
    safetensors.numpy.save_file({key: np.asarray(leaf) for key, leaf in _named(tree).items()}, path)
    sync(path)
    sync(path.parent)


def _named(tree: workloads.Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
