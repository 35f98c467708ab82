"""Writes one process's portion of a tree, and describes it. All the portions together make the manifest."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
import numpy.typing as npt

from jaxckpt.format.arrays import ArrayRecord, decode_arrays, encode_arrays
from jaxckpt.format.compression import Codec, codec_for
from jaxckpt.format.limits import field
from jaxckpt.format.manifest import FileRecord, Manifest, decode_files, encode_files, encode_manifest
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.format.nodes import Node, own_parts
from jaxckpt.plan.writes import warn_if_many
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.saving.attempt import Output
from jaxckpt.saving.files import write_files
from jaxckpt.saving.merge import merge
from jaxckpt.saving.plan import SavePlan
from jaxckpt.saving.staging import Staging
from jaxckpt.saving.write import Writer, largest_first, report
from jaxckpt.storage.base import Pending, Write


@dataclasses.dataclass(frozen=True, eq=False)
class Portion:
    process: int  # or, from `process_count` on, the number of a portion that two hosts store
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
        if self.process >= self.process_count:
            return self.chunks
        parts = [encode_node(part) for part in own_parts(self.root)]
        return {**self.chunks, "parts": parts, **encode_arrays(self.records[self.shared :])}

    @gc_paused()
    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[Manifest, bytes]:
        """For process 0's portion, and the report of each portion in order."""
        manifest = dataclasses.replace(
            merge(attempt, self, self.records, self.codec, reports), files=self.files
        )
        return manifest, encode_manifest(manifest)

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


def write_portion(
    output: Output, plan: SavePlan, staging: Staging, release: Callable[[], None] = lambda: None
) -> Portion:
    """`release` is called once the rest can be written from the snapshot."""
    documents = functools.partial(plan.documents, output.attempt)
    return write_portions(output, [plan], staging, release, documents)[0]


def write_portions(
    output: Output,
    plans: Sequence[SavePlan],
    staging: Staging,
    release: Callable[[], None],
    documents: Callable[[], Mapping[str, bytes]] = dict,
) -> list[Portion]:
    """The plans are of one tree and share no chunk. The first has the side files."""
    plan, options = plans[0], plans[0].options
    if not plan.process:
        warn_if_many(staging.grids, plan.process_count, options.pack_below, plan.largest_pack)
    writer = Writer(staging, output.queue, output.store.window, options, output.operation)
    output.threads.callback(writer.close)
    files = [each.keyed(output.attempt) for each in plans]
    urgent, later = staging.order({key: file for some in files for key, file in some.items()})
    if not output.store.cheap_requests:
        urgent, later = (largest_first(some, staging.grids) for some in (urgent, later))
    output.keys += [*urgent, *later]

    @functools.cache
    def describe() -> Pending[list[bytes]]:
        jobs = [Write(key, [data]) for key, data in documents().items()]
        output.keys += [job.key for job in jobs]
        return output.queue.write(jobs)

    writer.write(urgent, lambda: later or describe())
    if len(staging.side_files) == len(plan.side_files):
        release()
    records = write_files(output, {**plan.side_files, **staging.side_files})
    release()
    writer.write(later, describe)
    describe().result()
    return [
        Portion(
            each.process, plan.process_count, plan.root, plan.metadata, plan.records, plan.shared,
            codec_for(options.compression), records if each is plan else {}, report(some, writer.written),
        )
        for each, some in zip(plans, files)
    ]  # fmt: skip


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
