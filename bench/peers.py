"""The fastest libraries outside JAX. They run in an environment of their own, which has PyTorch and no JAX.

Each gets the workload as whole tensors in host memory. A save is durable, and a load ends in memory that the
caller owns, not in a mapping of the file. Two libraries leave that last copy to the caller, and are timed
with PyTorch's `clone`, and again with a faster copy.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.release import ROOT
from bench.timing import Figures, drop_cache, free_space, settle, sync, timed, trim

PYTHON = ROOT / ".tools/peers/bin/python"
Tensors = dict[str, Any]
_Named = Iterable[tuple[str, Any]]
_LEND = ("ztensor", "runai")  # a mapping of the file, and a buffer that is reused


def save_and_load(
    name: str, shapes: dict[str, tuple[list[int], str]], folder: str, load: str
) -> Iterator[Figures]:
    """`load` is "load" or "cold load". A library that only loads reads what safetensors wrote."""
    import torch

    saver, loader = _LIBRARIES[name]
    pool = torch.randn(max(math.prod(shape) for shape, _ in shapes.values()) + 2**16) * 0.02
    for turn in itertools.count():
        tensors = {
            key: pool[(turn + n) % 2**16 :][: math.prod(shape)]
            .to(getattr(torch, dtype), copy=True)
            .view(shape)
            for n, (key, (shape, dtype)) in enumerate(shapes.items())
        }
        room, expected = 5 * sum(t.nbytes for t in tensors.values()) // 2 + 2**28, _checksums(tensors)
        (path := Path(folder, f"{name}{turn}")).mkdir(parents=True)
        figures: Figures = {}
        settle(room if saver else 0)
        with timed(figures if saver else {}, "save"):
            (saver or _save_safetensors)(path, tensors)
            for target in (*path.iterdir(), path):
                sync(target)
        del tensors
        copies = {f"{load} into huge pages": _into_huge_pages} if name in _LEND else {}
        for figure, own in (copies | {load: torch.clone}).items():
            if load == "cold load":
                drop_cache(path)
            trim()
            settle(room)
            with timed(figures, figure):
                tensors = {key: own(t) if name in _LEND else t for key, t in loader(path, shapes)}
            if figure == load:
                free_space(path)  # first, so that a tensor that still maps its file cannot pass
            if _checksums(tensors) != expected:
                raise AssertionError(f"{name}'s load is wrong")
            del tensors
        yield figures


def _bytes(tensor: Any) -> Any:
    import torch

    return tensor.view(torch.uint8).reshape(-1).numpy()


def _checksums(tensors: Tensors) -> dict[str, int]:
    return {key: zlib.crc32(_bytes(tensor)) for key, tensor in tensors.items()}


def _into_huge_pages(tensor: Any) -> Any:
    """A copy into NumPy's memory, which has huge pages, and so fills faster than PyTorch's own."""
    import torch

    return (
        torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        .view(tensor.dtype)
        .view(tensor.shape)
        .copy_(tensor)
    )


def _save_safetensors(path: Path, tensors: Tensors) -> None:
    from safetensors.torch import save_file

    save_file(tensors, path / "model.safetensors")


def _save_ztensor(path: Path, tensors: Tensors) -> None:
    import ztensor

    with ztensor.Writer(str(path / "model.zt")) as writer:
        for key, tensor in sorted(tensors.items()):
            writer.add(key, _bytes(tensor), shape=tensor.shape, dtype={2: "bf16", 4: "f32"}[tensor.itemsize])


def _load_ztensor(path: Path, shapes: Any) -> _Named:
    import torch
    import ztensor

    with ztensor.open(str(path / "model.zt")) as source:
        yield from ((key, torch.from_dlpack(tensor)) for key, tensor in source.items())


def _save_dcp(path: Path, tensors: Tensors) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path, thread_count=8), no_dist=True)


def _load_dcp(path: Path, shapes: Any) -> _Named:
    import torch
    import torch.distributed.checkpoint as dcp

    tensors = {key: torch.empty(shape, dtype=getattr(torch, dtype)) for key, (shape, dtype) in shapes.items()}
    dcp.load(tensors, storage_reader=dcp.FileSystemReader(path), no_dist=True)
    return tensors.items()


def _load_fastsafetensors(path: Path, shapes: Any) -> _Named:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(str(path / "model.safetensors"), nogds=True) as file:
        return [(key, file.get_tensor(key)) for key in shapes]


def _load_runai(path: Path, shapes: Any) -> _Named:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path / "model.safetensors"))
        yield from streamer.get_tensors()


_LIBRARIES = {
    "ztensor": (_save_ztensor, _load_ztensor),
    "dcp": (_save_dcp, _load_dcp),
    "fastsafetensors": (None, _load_fastsafetensors),
    "runai": (None, _load_runai),
}
NAMES = tuple(_LIBRARIES)
