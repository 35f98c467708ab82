"""Reduces a step to some of its leaves, by committing a copy that has only those."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from jaxckpt.errors import MismatchError
from jaxckpt.format import layout
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.chunks import OWN_FILE, table_of
from jaxckpt.format.manifest import Manifest, encode_manifest
from jaxckpt.format.nodes import Node
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.saving import copies
from jaxckpt.saving.attempt import Attempt
from jaxckpt.sources.own import zarr_documents
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import read_metrics
from jaxckpt.tree.surgery import take


def selected(
    root: Node, arrays: Sequence[ArrayInfo], globs: Sequence[str], where: str
) -> tuple[Node, list[int]]:
    """The slim tree, and the old number of each of its arrays. It raises if a glob matches nothing."""
    try:
        root, kept = take(root, arrays, select=globs, where=where)
    except MismatchError as error:
        problem, *details = error.problem.replace("`select`", "`slim`").split("\n")
        raise MismatchError(problem, details=details, remedy=error.remedy.split("\n")) from None
    return root, [origin for origin, _ in kept if isinstance(origin, int)]


def slim_step(
    folder: Store, whole: Manifest, globs: Sequence[str], wanted: Callable[[], bool], options: Options
) -> bool:
    """False if it is no longer `wanted` at the commit. Only packs that lose a chunk are rewritten."""
    root, arrays = selected(whole.root, [record.info for record in whole.arrays], globs, folder.url)
    slim, old = _manifest(whole, root, arrays), whole.attempt
    files = copies.files_of_manifest(whole, only=set(arrays))
    packs = {layout.pack_key(old, name): size for name, size in whole.packs}
    stored = copies.Stored(folder, old, files, zarr_documents(folder, slim, options), whole.files)

    def manifest(attempt: str, _: object) -> tuple[Manifest, bytes]:
        return (new := dataclasses.replace(slim, attempt=attempt)), encode_manifest(new)

    with Operation("slim", folder.url) as operation:
        attempt = Attempt(
            folder, ProcessGroup(), operation, options, origin=old, only=old,
            metrics=read_metrics(folder, old), root_group=stored.root_group,
        )  # fmt: skip
        with attempt:
            unchanged = [file for file in files if packs.get(file.key, file.size) == file.size]
            copies.copy_files(
                stored.without(copies.duplicate(unchanged, old, attempt.output)), attempt.output
            )
            if not wanted():
                operation.emit("dropped")
                return False
            attempt.commit(None, manifest)
    return True


def _manifest(whole: Manifest, root: Node, arrays: Sequence[int]) -> Manifest:
    """In each pack the chunks that stay move up, as `files_of_manifest` has them."""
    rows = [whole.chunks.row(row) for a in arrays for row in range(*whole.first_row[a : a + 2])]
    sizes: dict[int, int] = {}  # by the old number of each pack that stays
    numbers, places = {OWN_FILE: OWN_FILE}, [(0, 0, 0)] * len(rows)
    for index in sorted(range(len(rows)), key=lambda index: rows[index][:2]):
        file, _, length, _ = rows[index]
        places[index] = numbers.setdefault(file, len(numbers)), sizes.get(file, 0), length
        if file != OWN_FILE:
            sizes[file] = sizes.get(file, 0) + length
    return dataclasses.replace(
        whole,
        root=root,
        arrays=[whole.arrays[array] for array in arrays],
        packs=[(whole.packs[file - 1][0], size) for file, size in sizes.items()],
        chunks=table_of(places, b"".join([crcs for *_, crcs in rows])),
        slim=True,
    )
