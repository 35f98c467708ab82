"""Joins what each process wrote into one manifest."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import layout, limits
from jaxckpt.format.arrays import ArrayRecord, decode_arrays
from jaxckpt.format.chunks import OWN_FILE, ChunkTable, decode_table, interleave
from jaxckpt.format.compression import Codec
from jaxckpt.format.dtypes import FLOATS
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.node_codec import decode_node, encode_node
from jaxckpt.format.nodes import Node, join_parts, own_parts


class Described(Protocol):
    """Process 0's plan or portion."""

    @property
    def root(self) -> Node: ...
    @property
    def metadata(self) -> Any: ...
    @property
    def shared(self) -> int: ...


def merge(
    attempt: str, plan: Described, records: Sequence[ArrayRecord], codec: Codec | None, reports: Sequence[Any]
) -> Manifest:
    """`reports` has each `Portion.report`: first that of each process, and then any of replicas."""
    shared = plan.shared
    arrays = list(records[:shared])
    packs: list[tuple[str, int]] = []
    offsets, parts, first_packs = [], [], []
    for process, report in enumerate(reports):
        offsets.append(len(arrays) - shared)
        if not process:
            arrays += records[shared:]
            parts.append(own_parts(plan.root))
        elif "parts" in report:
            arrays += (own := decode_arrays(report))
            parts.append([decode_node(part, shared + len(own)) for part in report["parts"]])
        first_packs.append(len(packs))
        packs += [(layout.pack_name(process, number), size) for number, size in enumerate(report["packs"])]

    first_row = np.array([0, *itertools.accumulate(record.chunk_count for record in arrays)])
    # Alone there is nothing to join, and a converted tree may hold the parts of many processes already.
    root = plan.root
    if parts[1:] and parts[0]:
        root = join_parts(root, parts, shared, offsets)
        _check_limits(root, len(arrays), first_row.item(-1))

    def pieces() -> Iterator[tuple[npt.NDArray[np.intp], ChunkTable]]:
        for report, offset, first_pack in zip(reports, offsets, first_packs):
            array, number = np.frombuffer(report["places"], "<u4").reshape(-1, 2).astype(np.intp).T
            table = decode_table(report["table"])
            file = np.where(table.file == OWN_FILE, table.file, table.file + first_pack)
            rows = first_row[np.where(array < shared, array, array + offset)] + number
            yield rows, dataclasses.replace(table, file=file)

    chunks = interleave(first_row.item(-1), pieces())
    return Manifest(
        attempt, root, plan.metadata, _with_finite(arrays, shared, offsets, reports), codec, packs, chunks
    )


def nonfinite_count(shared: int, found: Sequence[Sequence[int]]) -> int:
    """How many arrays are not finite, given those that each process found."""
    return len({(array, array >= shared and process) for process, some in enumerate(found) for array in some})


def _with_finite(
    arrays: list[ArrayRecord], shared: int, offsets: Sequence[int], reports: Sequence[Any]
) -> list[ArrayRecord]:
    """An array is finite if no process found otherwise in the chunks that it wrote."""
    if not all("nonfinite" in report for report in reports):  # a local step of release 1.1
        return arrays
    found = {
        array if array < shared else array + offset
        for report, offset in zip(reports, offsets)
        for array in report["nonfinite"]
    }
    return [
        ArrayRecord._make((*record[:-1], array not in found)) if record.dtype in FLOATS else record
        for array, record in enumerate(arrays)
    ]


def _check_limits(root: Node, arrays: int, chunks: int) -> None:
    """Each process checked only its own tree, and a reader refuses one that is too large as a whole."""
    try:
        if chunks > limits.CHUNKS:
            raise ValueError(f"the tree has more than {limits.CHUNKS:,} chunks")
        decode_node(encode_node(root), arrays)
    except ValueError as error:
        raise UnsupportedTypeError(
            f"With the PerProcess values of every process, {error}.",
            remedy="Hold each process's values in a few arrays, or in one `bytes` leaf.",
        ) from None
