"""The description of what one process wrote of a checkpoint. Those of all processes make its manifest."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayRecord, decode_arrays, encode_arrays
from jaxckpt.format.compression import Codec
from jaxckpt.format.limits import field
from jaxckpt.format.manifest import FileRecord, decode_files, encode_files, encode_manifest
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.format.nodes import Node, own_parts
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving.merge import merge


@dataclasses.dataclass(frozen=True, eq=False)
class Portion:
    process: int
    process_count: int
    root: Node  # with this process's subtree in each `PerProcess`
    metadata: Any
    records: Sequence[ArrayRecord]
    shared: int  # the records after this many are this process's own
    codec: Codec | None
    files: Mapping[str, FileRecord]  # only process 0 has any
    chunks: dict[str, Any]  # the writer's report

    @property
    def places(self) -> npt.NDArray[np.uint32]:
        """The array and the number of each chunk, as rows."""
        return np.frombuffer(self.chunks["places"], "<u4").reshape(-1, 2)

    def report(self) -> dict[str, Any]:
        """What process 0 needs of it."""
        parts = [encode_node(part) for part in own_parts(self.root)]
        return {**self.chunks, "parts": parts, **encode_arrays(self.records[self.shared :])}

    @gc_paused()
    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[bytes, int]:
        """For process 0's portion and every report: the encoded manifest, and the bytes of its arrays."""
        manifest = merge(attempt, self, self.records, self.codec, reports)
        data = encode_manifest(dataclasses.replace(manifest, files=self.files))
        return data, sum([record.nbytes for record in manifest.arrays])

    def encode(self) -> bytes:
        fields = {
            "process": self.process,
            "process_count": self.process_count,
            "tree": encode_node(self.root),
            "metadata": encode_value(self.metadata),
            **encode_arrays(self.records),
            "shared": self.shared,
            "compression": self.codec,
            "files": encode_files(self.files),
            "chunks": self.chunks,
        }
        return bytes(msgpack.packb(fields))


def decode_portion(data: bytes) -> Portion:
    """Raises `ValueError` for anything else."""
    fields = msgpack.unpackb(data)
    records = decode_arrays(fields)
    return Portion(
        field(fields, "process", int),
        field(fields, "process_count", int),
        decode_node(fields.get("tree"), len(records)),
        decode_value(fields.get("metadata")),
        records,
        field(fields, "shared", int),
        "zstd" if fields.get("compressed") else fields.get("compression"),  # the first is release 1.1's
        decode_files(field(fields, "files", list)),
        field(fields, "chunks", dict),
    )
