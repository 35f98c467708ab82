"""What a save writes, as plain data that never changes: arrays, chunks, files and keys."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format import layout, limits, zarr_metadata
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord
from jaxckpt.format.compression import Codec, codec_for
from jaxckpt.format.nodes import Node
from jaxckpt.options import Options
from jaxckpt.plan.writes import CHUNK_TARGET, File, Grid, Share, everything, planned_files, shares
from jaxckpt.reporting.text import array_text
from jaxckpt.saving.files import check_sizes
from jaxckpt.storage.base import Store
from jaxckpt.storage.side_files import SideFile


class Array(NamedTuple):
    keys: Sequence[str]
    info: ArrayInfo
    grid: Grid
    compared: bool = False  # each process has its own copy, and they must agree

    @property
    def path(self) -> str:
        return "/".join(self.keys) or "the root"


@dataclass(frozen=True, eq=False)
class SavePlan:
    """One process's plan. Whatever a snapshot does not need is worked out later, while training goes on."""

    root: Node
    metadata: Any
    arrays: Sequence[Array]
    shared: int  # the arrays after this many are in a `PerProcess`
    shares: Sequence[Share]  # what this process writes of each array
    options: Options
    largest_pack: int
    process: int
    process_count: int
    side_files: Mapping[str, SideFile]
    left_out: Mapping[str, str]  # by path, the checksum of each array in the tree that is not saved

    @property
    def nbytes(self) -> int:
        """What this process writes, before compression."""
        return sum([share.nbytes for share in self.shares] + [file.size for file in self.side_files.values()])

    @functools.cached_property
    def records(self) -> list[ArrayRecord]:
        arrays, least = self.arrays, self.options.pack_below
        large = [index for index, array in enumerate(arrays) if array.grid.chunk_bytes >= least]
        common, own = [i for i in large if i < self.shared], [i for i in large if i >= self.shared]
        paths = dict(zip(common, zarr_metadata.node_paths(arrays[index].keys for index in common)))
        for index, path in zip(own, zarr_metadata.node_paths(arrays[index].keys for index in own)):
            paths[index] = f"{zarr_metadata.process_group(self.process)}/{path}"
        return [ArrayRecord.of(a.info, a.grid.chunk_shape, paths.get(i)) for i, a in enumerate(arrays)]

    @functools.cached_property
    def files(self) -> Sequence[File]:
        """The files that this process writes, with the packs first."""
        packed = tuple([record.zarr is None for record in self.records])
        return planned_files(tuple(self.shares), packed, self.largest_pack)

    def keyed(self, attempt: str) -> dict[str, File]:
        def key(number: int, file: File) -> str:
            if file.packed:
                return layout.pack_key(attempt, layout.pack_name(self.process, number))
            [(index, chunk)] = file.chunks
            return layout.chunk_key(attempt, self.records[index].zarr or "", chunk.cell)

        return {key(number, file): file for number, file in enumerate(self.files)}

    def documents(self, attempt: str) -> dict[str, bytes]:
        codec = codec_for(self.options.compression)
        return documents(attempt, self.records, self.shared, codec, self.process, self.process_count)


def documents(
    attempt: str, records: Sequence[ArrayRecord], shared: int, codec: Codec | None, process: int, count: int
) -> dict[str, bytes]:
    """One process's share of the `zarr.json` files, by key."""
    folder = layout.arrays_folder(attempt)

    def of(records: Sequence[ArrayRecord]) -> list[tuple[str, bytes]]:
        arrays = [(r.zarr, r.zarr_document(codec)) for r in records if r.zarr]
        return [(f"{folder}/{key}", content) for key, content in zarr_metadata.documents(arrays)]

    return dict(of(records[:shared])[process::count] + of(records[shared:]))


def chunk_target(options: Options) -> int:
    """Several chunks have to fit the window. The default limit differs between hosts, so it is ignored."""
    return min(CHUNK_TARGET, max(options.memory_limit // 16, 2**16)) if options.memory_limit else CHUNK_TARGET


def plan_save(
    root: Node,
    metadata: Any,
    arrays: Sequence[Array],
    shared: int,
    store: Store,
    options: Options,
    process: int = 0,
    process_count: int = 1,
    *,
    files: Mapping[str, SideFile] | None = None,
    left_out: Mapping[str, str] | None = None,
) -> SavePlan:
    check_sizes(files or {}, store)
    if sum([array.grid.count for array in arrays]) > limits.CHUNKS:
        worst = max(arrays, key=lambda array: array.grid.count)
        raise UnsupportedTypeError(
            f"The tree would have more than {limits.CHUNKS:,} chunks, {worst.grid.count:,} of them in "
            f"{worst.path}, whose shards are {array_text(worst.info.dtype, worst.grid.shard_shape)}.",
            remedy="Pad it so that its shards' extents are not large primes, or raise "
            "Options(memory_limit=...).",
            leaf="/".join(worst.keys),
        )
    common = shares(tuple([array.grid for array in arrays[:shared]]), process, process_count)
    own = [everything(array.grid) for array in arrays[shared:]]
    largest_pack = min(store.window // 2, max(store.largest_pack, 4 * options.pack_below))
    return SavePlan(
        root, metadata, arrays, shared, [*common, *own], options, largest_pack, process, process_count,
        files or {}, left_out or {},
    )  # fmt: skip
