"""Reads jaxckpt's own format, and checks what reading its arrays does not: file sizes and Zarr metadata."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import json
from collections.abc import Iterator, Sequence

from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from jaxckpt.format import layout, limits, zarr_metadata
from jaxckpt.format.chunks import OWN_FILE
from jaxckpt.format.dtypes import itemsize_named
from jaxckpt.format.manifest import Manifest, attempt_of, decode_manifest, unreadable
from jaxckpt.format.paths import array_paths
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape, cells, grid_shape, whole
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources.base import ReplacedError, Source, still_current
from jaxckpt.sources.chunked import ChunkReader, StoredArray, best_read_whole
from jaxckpt.sources.locations import Extent
from jaxckpt.storage.base import Store, damaged
from jaxckpt.storage.side_files import SideFile, checked_parts

_FIRST_READ = 2**26  # nearly every manifest fits, and so takes one request
_WORTH_A_LOOK = 2**30
_LARGEST_FEW = 16
_LARGEST_DOCUMENT = 2**20


def open_own(store: Store, options: Options) -> Source | None:
    """The checkpoint in `store`, or None if it has no manifest."""
    data = store.read(layout.MANIFEST, 0, _FIRST_READ)
    where = store.where(layout.MANIFEST)
    if data is not None and len(data) == _FIRST_READ:
        if (store.size(layout.MANIFEST) or 0) > limits.MANIFEST_BYTES:
            raise unreadable(where, f"it is over the limit of {limits.MANIFEST_BYTES:,} bytes")
        data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES)
    if data is None:
        return None
    with gc_paused():
        manifest, size = decode_manifest(data, where), len(data)
        source = own_source(store, options, manifest)
    return dataclasses.replace(source, stored_bytes=lambda: size + data_bytes(manifest))


def own_source(store: Store, options: Options, manifest: Manifest) -> Source:
    check = functools.partial(_check_current, store, manifest.attempt)

    def chunking(array: int) -> tuple[Shape, bool]:
        record, codec = manifest.arrays[array], "zstd" if manifest.codec == "zstd" else None
        return record.chunk_shape, best_read_whole(codec, record.chunk_bytes, store.window)

    def parts(key: str, name: str) -> Iterator[bytes]:
        with still_current(check):
            yield from checked_parts(store, key, manifest.files[name])

    def faults() -> list[str]:
        with still_current(check):
            found = file_faults(store, manifest, options)
        if found:
            check()
        return found

    files = {}
    for name, record in manifest.files.items():
        key = layout.file_key(manifest.attempt, name)
        files[name] = SideFile(record.size, functools.partial(parts, key, name), store.where(key))
    return Source(
        format="jaxckpt",
        store=store,
        url=store.url,
        root=manifest.root,
        records=manifest.arrays,
        start_reader=lambda: ChunkReader(store, options, functools.partial(stored_array, manifest)),
        metadata=manifest.metadata,
        files=files,
        manifest=manifest,
        chunking=chunking,
        check_stored=functools.partial(_check_stored, store, manifest),
        check_largest=functools.partial(_check_largest, store, manifest),
        check_current=check,
        file_faults=faults,
    )


def stored_array(manifest: Manifest, array: int) -> StoredArray:
    record = manifest.arrays[array]
    chunk_shape, zarr = record.chunk_shape, record.zarr
    grid = grid_shape(record.shape, chunk_shape)

    def extents(cell: Shape) -> list[Extent]:
        number = 0
        for index, count in zip(cell, grid):
            number = number * count + index
        file, offset, length, crcs = manifest.chunks.row(manifest.first_row[array] + number)
        if file == OWN_FILE:
            key = layout.chunk_key(manifest.attempt, zarr or "", cell)
        else:
            key = layout.pack_key(manifest.attempt, manifest.packs[file - 1][0])
        return [Extent(key, offset, length, crcs)]

    itemsize = itemsize_named(record.dtype) or 0
    return StoredArray(record.shape, itemsize, chunk_shape, manifest.codec, extents, True)


def _check_stored(store: Store, manifest: Manifest, arrays: Sequence[tuple[int, str]]) -> None:
    # A destination takes memory only as verified bytes arrive, so a false size costs address space alone.
    # That can still run out, hence one look at the end of each very large array.
    for array, leaf in arrays:
        if manifest.arrays[array].nbytes > _WORTH_A_LOOK:
            _look_at(store, manifest, array, leaf, 1)


def _check_largest(store: Store, manifest: Manifest) -> None:
    """Raise if the manifest's largest arrays are not all there."""
    records, paths = manifest.arrays, array_paths(manifest.root)
    for array in heapq.nlargest(_LARGEST_FEW, paths, lambda array: records[array].nbytes):
        for part in (0, 0.5, 1) if records[array].nbytes else ():
            _look_at(store, manifest, array, paths[array], part)


def _look_at(store: Store, manifest: Manifest, array: int, leaf: str, part: float) -> None:
    """Raise unless the chunk this `part` of the way through an array has a file of its size."""
    stored = stored_array(manifest, array)
    cell = tuple(int(part * (n - 1)) for n in grid_shape(stored.shape, stored.chunk_shape))
    [(key, offset, length, _)] = stored.extents(cell)
    size = store.size(key)
    if size is None or size < offset + length:
        _check_current(store, manifest.attempt)
        raise damaged(store, key, leaf, "is missing" if size is None else "is cut short")


def _check_current(store: Store, attempt: str) -> None:
    data = store.read(layout.MANIFEST, 0, limits.MANIFEST_BYTES)
    if data is None:
        raise CheckpointNotFoundError(
            f"{store.url} was deleted while it was being read. Load a checkpoint that is kept."
        )
    if attempt_of(data) not in (attempt, None):
        raise ReplacedError(f"{store.url} was overwritten while it was being read. Read it again.")


def data_bytes(manifest: Manifest) -> int:
    """The size of all the files in the attempt's folder, found without a request."""
    arrays = [
        (record.zarr, record.zarr_document(manifest.codec)) for record in manifest.arrays if record.zarr
    ]
    documents = [zarr_metadata.GROUP, *(content for _, content in zarr_metadata.documents(arrays))]
    index = len(json.dumps(list(manifest.files))) if manifest.files else 0
    chunks, files = int(manifest.chunks.length.sum(dtype="u8")), sum(f.size for f in manifest.files.values())
    return chunks + sum(map(len, documents)) + index + files


def file_faults(store: Store, manifest: Manifest, options: Options) -> list[str]:
    """One line for each overlong file and wrong `zarr.json`."""
    names, attempt = array_paths(manifest.root), manifest.attempt
    sizes = {layout.pack_key(attempt, name): ("A pack", size) for name, size in manifest.packs}
    for array, record in enumerate(manifest.arrays):
        if record.zarr:
            owner = f"Leaf {names.get(array, '?')}"
            lengths = manifest.chunks.length[manifest.first_row[array] : manifest.first_row[array + 1]]
            for cell, length in zip(cells(whole(record.info.shape), record.chunk_shape), lengths.tolist()):
                sizes[layout.chunk_key(attempt, record.zarr, cell)] = owner, length
    overlong = concurrently(lambda item: _overlong(store, item[0], *item[1]), list(sizes.items()), options)
    wrong = [fault for _, _, fault in _read_documents(store, manifest, options)]
    return [fault for fault in overlong + wrong if fault]


def zarr_documents(store: Store, manifest: Manifest, options: Options) -> dict[str, bytes]:
    """Each `zarr.json` by key, with any attributes that were added. A wrong one raises."""
    documents = {}
    for key, data, fault in _read_documents(store, manifest, options):
        if fault:
            raise CorruptCheckpointError(
                fault,
                remedy="Rewrite the checkpoint with jaxckpt.convert, which does not need that file.",
                file=store.where(key),
            )
        documents[key] = data
    return documents


def _read_documents(
    store: Store, manifest: Manifest, options: Options
) -> list[tuple[str, bytes, str | None]]:
    """The key, the content and any fault of each."""
    names, folder = array_paths(manifest.root), layout.arrays_folder(manifest.attempt)
    stored = {array: record for array, record in enumerate(manifest.arrays) if record.zarr}
    owners = {f"{record.zarr}/{layout.ZARR_JSON}": names.get(array, "?") for array, record in stored.items()}
    arrays = [(record.zarr or "", record.zarr_document(manifest.codec)) for record in stored.values()]

    def read(item: tuple[str, bytes]) -> tuple[str, bytes, str | None]:
        key = f"{folder}/{item[0]}"
        data = store.read(key, 0, _LARGEST_DOCUMENT)
        return key, data or b"", _wrong(store, key, owners.get(item[0]), item[1], data)

    return concurrently(
        read, [(layout.ZARR_JSON, zarr_metadata.GROUP), *zarr_metadata.documents(arrays)], options
    )


def _overlong(store: Store, key: str, owner: str, expected: int) -> str | None:
    size = store.size(key)
    if size is None or size <= expected:  # reading it has found those
        return None
    return f"{owner} is damaged: {store.where(key)} has {size:,} bytes, and should have {expected:,}."


def _wrong(store: Store, key: str, leaf: str | None, expected: bytes, data: bytes | None) -> str | None:
    with contextlib.suppress(ValueError, RecursionError):
        document = None if data is None else json.loads(data)
        if isinstance(document, dict) and isinstance(document.get("attributes"), dict):
            document["attributes"] = {}  # they are free for others to use, and do not affect the values
        if document == json.loads(expected):
            return None
    owner = "a group" if leaf is None else f"leaf {leaf}"
    problem = "is missing" if data is None else "does not agree with the manifest"
    return f"The Zarr metadata of {owner} is damaged: {store.where(key)} {problem}."
