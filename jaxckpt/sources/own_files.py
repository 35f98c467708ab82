"""Checks what reading our own format's arrays does not: the sizes of the files, and the Zarr metadata."""

from __future__ import annotations

import contextlib
import json

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.paths import array_paths
from jaxckpt.options import Options
from jaxckpt.plan.boxes import cells, whole
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage.base import Store

_LARGEST_DOCUMENT = 2**20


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
