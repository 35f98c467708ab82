"""Plans for a 70B model with Adam over 1,024 devices in 128 processes. No array is made."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from bench.timing import Figures, timed
from bench.workloads import llama_shapes
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord, MeshSpec, Spec
from jaxckpt.format.chunks import BLOCK, ChunkTable
from jaxckpt.format.manifest import Manifest, decode_manifest, encode_manifest
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.options import Options
from jaxckpt.plan.boxes import cell_box
from jaxckpt.plan.reads import plan_reads
from jaxckpt.plan.writes import Grid, assign, chunk_shape, count_objects, files, shares
from jaxckpt.sources.own import stored_array

PROCESSES, EACH = 128, 8


def model(replicas: int) -> tuple[list[ArrayInfo], tuple[Grid, ...]]:
    """Each matrix has `replicas` copies. Its rows are split across processes, and its columns within each."""
    rows = PROCESSES // replicas
    shapes = jax.tree.leaves(
        llama_shapes(80, 8192, 28672, 128256, 1024), is_leaf=lambda x: isinstance(x, tuple)
    )
    mesh = MeshSpec(("replica", "fsdp", "model"), (replicas, rows, EACH), ("auto",) * 3)
    infos = [
        ArrayInfo(shape, np.dtype(dtype), "jax", Spec(mesh, ("fsdp", "model") if len(shape) == 2 else ()))
        for dtype in (jnp.bfloat16, np.float32, np.float32)
        for shape in shapes
    ]

    @functools.cache
    def grid(shape: tuple[int, ...], itemsize: int) -> Grid:
        shard, holders = shape, (tuple(range(PROCESSES)),)
        if len(shape) == 2:
            shard = (shape[0] // rows, shape[1] // EACH)
            holders = tuple(tuple(range(row, PROCESSES, rows)) for row in range(rows) for _ in range(EACH))
        return Grid(shape, shard, chunk_shape(shape, shard, itemsize), itemsize, holders)

    return infos, tuple(grid(info.shape, info.dtype.itemsize) for info in infos)


def plans(replicas: int) -> Iterator[Figures]:
    figures: Figures = {}
    with timed(figures, "plan save"):
        infos, grids = model(replicas)
        packed = [g.chunk_bytes < Options().pack_below for g in grids]
        own = list(files(zip(range(len(grids)), shares(grids, 0, PROCESSES), packed), 2**28))

    writers = assign(grids, PROCESSES)
    loads = sum(np.bincount(w, minlength=PROCESSES) * g.chunk_bytes for w, g in zip(writers, grids))
    data = encode_manifest(_manifest(infos, grids, packed, np.concatenate(writers)))
    with timed(figures, "open manifest"):
        manifest = decode_manifest(data, "manifest")

    with timed(figures, "plan load"):
        for array, g in enumerate(grids):
            cells = [(0, column) for column in range(EACH)] if len(g.shape) == 2 else [(0,)]
            stored, boxes = (
                stored_array(manifest, array),
                tuple(cell_box(cell, g.shard_shape) for cell in cells),
            )
            for cell, _ in plan_reads(g.chunk_shape, g.itemsize, boxes, BLOCK, 8 * BLOCK):
                stored.extents(cell)

    documents = zarr_metadata.documents((record.zarr, b"") for record in manifest.arrays if record.zarr)
    unpacked = sum(g.count for g, small in zip(grids, packed) if not small)
    yield figures | {
        "arrays": len(infos),
        "GiB": sum(info.nbytes for info in infos) / 2**30,
        "manifest MiB": len(data) / 2**20,
        "imbalance %": 100 * (loads.max() / loads.min() - 1),
        "chunks": sum(g.count for g in grids),
        "files": unpacked + PROCESSES * sum(file.packed for file in own) + len(list(documents)) + 2,
        "packed objects": count_objects(grids, PROCESSES, 2**24, 2**26),
    }


def _manifest(
    infos: list[ArrayInfo], grids: tuple[Grid, ...], packed: list[bool], writer: np.ndarray
) -> Manifest:
    """The manifest of that save, with one pack standing for all of a process's."""
    counts = [g.count for g in grids]
    length = np.repeat([g.chunk_bytes for g in grids], counts)
    file = np.where(np.repeat(packed, counts), writer + 1, 0)
    offset, packs = np.zeros(len(file), np.uint64), []
    for process in range(PROCESSES):
        rows = np.flatnonzero(file == process + 1)
        offset[rows] = np.cumsum(length[rows]) - length[rows]
        packs.append((layout.pack_name(process, 0), int(length[rows].sum())))
    blocks = sum(g.count * math.ceil(g.chunk_bytes / BLOCK) for g in grids)
    names = tuple(f"leaf{n}" for n in range(len(infos)))
    records = [
        ArrayRecord.of(i, g.chunk_shape, None if p else n) for i, g, p, n in zip(infos, grids, packed, names)
    ]
    root = Branch("dict", names, tuple(map(ArrayRef, range(len(infos)))))
    table = ChunkTable(file, offset, length, np.zeros(blocks, np.uint32))
    return Manifest(layout.new_attempt(), root, None, records, None, packs, table)
