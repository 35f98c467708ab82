"""Decides, before anything is written, whether a conversion may go where it was sent."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence

from jaxckpt.errors import CheckpointExistsError, CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.sources import names as known
from jaxckpt.sources.sharded import read_index, same_series
from jaxckpt.storage.base import Store
from jaxckpt.storage.side_files import SideFile

SINGLE, INDEX = known.SAFETENSORS_USUAL
_ORBAX_TOP = (known.ORBAX_STEP, known.ORBAX_TREE, known.ORBAX_AGGREGATE, known.ORBAX_SUCCESS)
_STEPS_LOOKED_AT = 8
NEW_PATH = "Write to a new path."


def weights_format(name: str) -> str | None:
    """The format of the checkpoint that some library would take a name at the top of a folder for part of."""
    if name.rstrip("/") == layout.MANIFEST or layout.attempt_of_folder(name):
        return "jaxckpt"
    if name in _ORBAX_TOP:
        return "orbax"
    if name == "model_index.json":
        return "diffusers"
    format = known.format_of_file(name)
    # A file such as `norm_stats.npz` or `optimizer.pt` may lie beside any weights.
    return format if format in ("safetensors", "Zarr", "PyTorch DCP") or "model" in name.lower() else None


def replaced_file(store: Store, overwrite: bool) -> bool:
    """Whether a one-file destination is there already. Raises unless it may be written."""
    index = f"{os.path.basename(store.url)}.index.json"
    if store.list(depth=1):
        raise _occupied(store, "is a folder")
    if store.above().exists(index):
        raise _occupied(store.above(), f"holds {index}, which some libraries would load in its place")
    if (there := store.exists("")) and not overwrite:
        raise exists_error(store)
    return there


def replaced_in_folder(store: Store, names: Sequence[str], format: str, overwrite: bool) -> str | None:
    """The one file that an overwrite replaces, if any. Raises unless `format` may go beside `names`."""
    if store.exists(""):
        raise _occupied(store, "is a file")
    steps = sorted((step, name) for name in names if (step := known.step_of(name)) is not None)
    for _, name in steps[-_STEPS_LOOKED_AT:]:
        if known.is_run([name, *(name + below for below in store.list(name.rstrip("/"), 2) or ())]):
            raise _occupied(store, f"holds the steps of a run, such as {name.rstrip('/')}")
    usual = {"jaxckpt": [layout.MANIFEST], "safetensors": [SINGLE, INDEX]}.get(format, [])
    entry = next((name for name in usual if name in names), None)
    old = {entry, *(shards_of(store) if entry == INDEX else ())}
    for name in names:
        found = None if name in old else weights_format(name)
        if found and not (format == "jaxckpt" and (entry or found == "jaxckpt")):  # a save removes its own
            raise _occupied(store, f"holds {name}, part of a checkpoint that cannot be replaced in one step")
    if entry and not overwrite:
        raise exists_error(store)
    return entry


def shards_of(folder: Store) -> set[str]:
    """The safetensors files in a folder that its index stands for. None if that is missing or damaged."""
    with contextlib.suppress(CorruptCheckpointError):
        files = set(read_index(folder, INDEX).values())
        return {
            name for name in files | same_series(files) if "/" not in name and name.endswith(".safetensors")
        }
    return set()


def files_to_write(
    folder: Store, files: Mapping[str, SideFile], replaceable: Collection[str]
) -> dict[str, bool]:
    """Those of the side files that are not there yet, each with whether it replaces another. All are read."""
    found = {}
    for name, file in files.items():
        top = "".join(name.partition("/")[:2])
        if weights_format(top) or top.startswith(known.UNFINISHED):
            raise ValueError(
                f"The file {name!r} would be mistaken for part of the weights. Give it another name."
            )
        size, at = folder.size(name), 0
        same = size == file.size
        for part in file.parts():
            same = same and folder.read(name, at, at := at + len(part)) == part
        if same:
            continue
        if size is not None and name not in replaceable:
            raise CheckpointExistsError(
                f"{folder.where(name)} already exists, with other contents.",
                remedy="Remove it, or write to a new path. Only where there are no weights yet does "
                "overwrite=True replace a file, and only one that you name.",
                file=folder.where(name),
            )
        if folder.is_folder(name):
            raise _occupied(folder.child(name), "is a folder")
        for above in folders_of([name]):
            if folder.is_link(above) or folder.exists(above.rstrip("/")):
                raise _occupied(folder.child(above), f"is a link or a file, so {name} cannot go in it")
        found[name] = size is not None
    return found


def folders_of(keys: Collection[str]) -> list[str]:
    """The parent folders of these files, each before its own parent."""
    return sorted({key[: at + 1] for key in keys for at, each in enumerate(key) if each == "/"}, reverse=True)


def exists_error(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.url} already exists.",
        remedy="Pass overwrite=True to replace it, or write to a new path.",
        file=store.url,
    )


def _occupied(store: Store, problem: str) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.url} already exists, and {problem}.", remedy=NEW_PATH, file=store.url
    )
