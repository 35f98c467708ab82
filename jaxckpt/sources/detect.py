"""Detects a checkpoint's format from its content and opens it, or explains why there is nothing to open.

Someone else may be overwriting it, so `read_current` and `read_store` open it again if that happens.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import errno
import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, cast

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format.layout import MANIFEST, UNFINISHED, ZARR_JSON
from jaxckpt.format.paths import nodes_by_path
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources import names as known
from jaxckpt.sources.base import ReplacedError, Source, still_current
from jaxckpt.sources.flax_msgpack import has_references, scan_flax
from jaxckpt.sources.hub import HubPath, download, hub_path
from jaxckpt.sources.names import folder_format, step_of
from jaxckpt.sources.own import open_own
from jaxckpt.sources.probing import FIRST_READ, ProbingStore
from jaxckpt.sources.safetensors import scan_safetensors
from jaxckpt.sources.sharded import open_weights
from jaxckpt.sources.subtree import subtree
from jaxckpt.sources.untrusted import (
    FORMATS_READ,
    HEAD_BYTES,
    bad_file,
    file_kind,
    other_format,
    refuse_wrong_file,
    unread,
)
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

T = TypeVar("T")
_RESTARTS = 8
# What to ask for where the storage cannot list.
_PROBES = (
    known.ORBAX_STEP,
    known.ORBAX_TREE,
    *known.SAFETENSORS_USUAL,
    known.ORBAX_AGGREGATE,
    f"default/{known.ORBAX_TREE}",
    f"default/{known.ORBAX_AGGREGATE}",
)
# Orbax writes these anew for each save, so they also tell one save from another.
_ORBAX_VERSIONED = (known.ORBAX_STEP, known.ORBAX_TREE, known.ORBAX_AGGREGATE, "manifest.ocdbt")
_ORBAX_METADATA = (known.ORBAX_STEP, known.ORBAX_TREE, "manifest.ocdbt", "_sharding", "_strings.json")
_FOLDERS_LISTED = 16  # of the steps, and of the other folders, where there may be no checkpoint
_DEEPEST = 32  # keys in a path below a checkpoint
_INSIDE = re.compile(
    r"(.*?)[/\\](?:manifest\.msgpack|_METADATA|_CHECKPOINT_METADATA|_sharding|manifest\.ocdbt"
    r"|(?:data-[0-9a-f]{24}|ocdbt\.process_[^/\\]+)(?:[/\\].*)?)"
)
_PART_OF_A_SAVE = re.compile(rf"data-[0-9a-f]{{24}}/|ocdbt\.process_.*|{re.escape(known.UNFINISHED)}")


def read_current(path: str | os.PathLike[str], options: Options, read: Callable[[Source], T]) -> T:
    return read_store(locate(path, options), options, read)


def locate(path: str | os.PathLike[str], options: Options) -> Store | HubPath:
    """Where a checkpoint is to be read from. The storage is not touched."""
    is_hub = isinstance(path, str | os.PathLike) and str(path).lower().startswith("hf://")
    return hub_path(str(path)) if is_hub else open_store(path, options)


def read_store(
    place: Store | HubPath, options: Options, read: Callable[[Source], T], opened: Source | None = None
) -> T:
    """`read` the checkpoint, which may be `opened` already. Start again if it is overwritten meanwhile."""
    if isinstance(place, HubPath):
        return _read(opened or open_source(open_store(download(place, options), options), options), read)
    for _ in range(_RESTARTS):
        with contextlib.suppress(ReplacedError):
            return _read(opened or open_source(place, options), read)
        opened = None
    return _read(open_source(place, options), read)


class _OutOfMemoryError(CheckpointError, MemoryError):
    pass


def _read(source: Source, read: Callable[[Source], T]) -> T:
    try:
        return read(source)
    except (MemoryError, OSError) as error:
        # If the manifest claims sizes that the files do not have, report damage and not a lack of memory.
        if getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM:
            source.check_largest()
        if isinstance(error, OSError | CheckpointError):
            raise
        raise _OutOfMemoryError(
            f"Ran out of memory or address space while reading {source.url}. {error}".strip(),
            remedy="Check `ulimit -v`, or lower Options(memory_limit=). "
            "In Python, you can load fewer leaves with select=.",
        ) from error


def open_source(store: Store, options: Options) -> Source:
    """The checkpoint at `store`, in whichever format it is, with no array read yet."""
    refusal = None
    try:
        if (own := open_own(store, options)) is not None:
            return own
    except StorageError as error:
        if error.errno != errno.EACCES or store.cheap_requests:
            raise
        refusal = error
    _refuse_part(store)
    probing = ProbingStore(store, refusal)
    try:
        with still_current(functools.partial(probing.check_unchanged, options)):
            return _open_other(store, probing, options)
    except (CheckpointNotFoundError, CorruptCheckpointError) as error:
        if (cause := probing.refusal_behind(error)) is not None:
            raise cause from None
        raise
    finally:
        probing.finish()


def _open_other(plain: Store, probing: ProbingStore, options: Options) -> Source:
    store = cast(Store, probing)
    probing.watch([""], options)
    head = store.read("", 0, FIRST_READ) if probing.is_watched("") else None
    if head is not None and file_kind(head) != "html":
        return _watched(_open_file(probing, head[:HEAD_BYTES], options), probing, options)
    listed, unlisted = _listing(store, options)
    if head is not None and listed is not None:  # a web server answers a folder's URL with a page too
        refuse_wrong_file(store, "", head)
    probing.forget("")
    names = listed
    if names is None:
        names = [key for key, there in zip(_PROBES, concurrently(store.exists, _PROBES, options)) if there]
    found = folder_format(names)
    if found == "jaxckpt":  # it may have been committed just now
        if (own := open_own(plain, options)) is not None:
            return own
        raise bad_file(store, MANIFEST, "is listed but cannot be opened", "It may be a broken symbolic link.")
    if names and known.is_orbax_temporary(_name(store)):
        raise _unfinished(store, "it still has Orbax's temporary name")
    if found == "orbax":
        return _open_orbax(probing, names, listed is not None, options)
    entries = known.safetensors_entries(names) or [name for name in known.FLAX_USUAL if name in names][:1]
    if entries and not known.is_run(names):  # an export may lie beside a run's steps
        if entries[1:]:
            raise CheckpointNotFoundError(
                f"{store.url} holds several safetensors checkpoints: {_some(entries)}.",
                remedy="Pass the path of one.",
            )
        probing.watch(entries, options)
        return _watched(open_weights(probing, entries[0], options), probing, options)
    # Orbax may give a leaf a folder of its own.
    if not names or ".zarray" in names or ZARR_JSON in names:
        source, beside, hint = _look_above(plain, options)
        if source is not None:
            return source
        if not names:
            raise _nothing_there(store, beside, hint)
    raise _why_none(store, names, unlisted)


def _watched(source: Source, probing: ProbingStore, options: Options) -> Source:
    """A source whose files are those that `probing` watches."""
    check = functools.partial(probing.check_unchanged, options)
    store = cast(ProbingStore, source.store).store
    return dataclasses.replace(source, store=store, check_current=check, stored_bytes=probing.watched_bytes)


def _open_orbax(probing: ProbingStore, names: Sequence[str], listed: bool, options: Options) -> Source:
    from jaxckpt.sources.orbax.step import open_orbax

    store = cast(Store, probing)
    last = {name: name.rpartition("/")[2] for name in names if not name.startswith((".", "ocdbt."))}
    probing.watch([name for name in last if last[name] in _ORBAX_VERSIONED], options)
    probing.prefetch([name for name in last if listed and last[name] in _ORBAX_METADATA], options)
    source = _watched(open_orbax(store, names if listed else None, options), probing, options)
    return dataclasses.replace(source, stored_bytes=lambda: _folder_bytes(store) if listed else None)


def _folder_bytes(store: Store) -> int:
    files = {key: entry for key, entry in (store.entries() or {}).items() if not key.endswith("/")}
    return sum((store.size(key) or 0) if entry.size is None else entry.size for key, entry in files.items())


def _look_above(store: Store, options: Options) -> tuple[Source | None, Sequence[str], str]:
    """The subtree that the path names, if any; else the names beside the path, and perhaps a hint.

    It takes one request for each level up to the first folder that holds anything.
    """
    folder, keys, beside = store, list[str](), None
    # The folders above may be closed to this user, or hold something that only looks like a checkpoint.
    while len(keys) < _DEEPEST:
        below, name = folder, _name(folder)
        above = folder = below.above()
        if above.url == below.url or name == "..":
            break
        names = None
        with contextlib.suppress(StorageError):
            names = above.list(depth=1)
        beside = (names or ()) if beside is None else beside
        if keys and name in (names or ()):
            above = below
        else:
            keys.insert(0, name)
            if not (folder_format(names) if names is not None else _has_manifest(above)):
                if names:
                    break
                continue
        try:
            whole = open_source(above, options)
        except CheckpointError:
            if MANIFEST in (names or ()):
                raise
            break
        path = "/".join(keys)
        if (source := subtree(whole, path, store.url)) is not None:
            return source, (), ""
        near = difflib.get_close_matches(path, [*nodes_by_path(whole.root)][:10_000], 1)
        hint = f"{above.url} is a checkpoint, but has nothing at {path}."
        return None, beside, hint + "".join(f" Did you mean {other}?" for other in near)
    return None, beside or (), ""


def _has_manifest(store: Store) -> bool:
    with contextlib.suppress(StorageError):
        return store.exists(MANIFEST)
    return False


def _listing(store: Store, options: Options) -> tuple[Sequence[str] | None, Collection[str]]:
    """The names two levels deep, as far as they are needed, and the folders that were not looked into."""
    top = store.list(depth=1)
    if top is None or MANIFEST in top or known.ORBAX_TREE in top:
        return top, ()
    if folder_format(top) and known.ORBAX_STEP not in top and all(step_of(name) is None for name in top):
        return top, ()

    def inside(folders: Sequence[str]) -> list[str]:
        found = concurrently(lambda folder: store.list(folder[:-1], 1) or (), folders, options)
        return [folder + name for folder, names in zip(folders, found) for name in names]

    folders = {name: step_of(name) for name in top if name.endswith("/") and not name.startswith(".")}
    steps = [name for _, name in sorted((step, name) for name, step in folders.items() if step is not None)]
    first = [name for name, step in folders.items() if step is None][:_FOLDERS_LISTED] + steps[
        -_FOLDERS_LISTED:
    ]
    names, rest = [*top, *inside(first)], folders.keys() - first
    if folder_format(names) == "orbax":  # any folder may be an item
        return sorted(names + inside(list(rest))), ()
    return sorted(names), rest


def _open_file(probing: ProbingStore, head: bytes, options: Options) -> Source:
    store, kind = cast(Store, probing), file_kind(head)
    name = _name(store)

    def in_folder(open_it: Callable[[ProbingStore], Source]) -> Source:
        above = probing.parent(name)
        try:
            return open_it(above)
        finally:
            above.finish()

    if kind == "safetensors":
        return scan_safetensors(store, "").source("safetensors", store, options)
    if kind == "json" and known.is_index(name):
        return in_folder(lambda above: open_weights(above, name, options))
    if kind == "zip":
        from jaxckpt.sources.npz import open_npz

        return open_npz(store, options)
    if kind == "msgpack":
        scanned = scan_flax(store, options)
        if not has_references(scanned.root):
            return scanned.source("flax", store, options)
        from jaxckpt.sources.orbax.step import open_references

        return in_folder(lambda above: open_references(cast(Store, above), name, scanned, options))
    refuse_wrong_file(store, "", head)
    # Only its name can tell a file with a damaged start from one of another kind.
    raise (bad_file if known.format_of_file(name) else unread)(
        store, "", "is not in a known format", FORMATS_READ
    )


def _refuse_part(store: Store) -> None:
    """Raise if the path is one of a checkpoint's own files or folders."""
    if not (inside := _INSIDE.fullmatch(store.url.rstrip("/"))):
        return
    folder = store
    while len(folder.url) > len(inside[1]) and folder.above().url != folder.url:
        folder = folder.above()
    if any(folder.exists(key) for key in (MANIFEST, known.ORBAX_TREE, known.ORBAX_STEP)):
        raise CheckpointNotFoundError(
            f"{store.url} is only a part of a checkpoint.",
            remedy=f"Pass the checkpoint's folder, {folder.url}.",
        )


def _why_none(store: Store, names: Sequence[str], unlisted: Collection[str]) -> CheckpointError:
    """Say what the folder holds: a run, other checkpoints, another format, part of a save, or other files."""
    children = known.children_of(names)
    if ZARR_JSON in names:
        return CheckpointNotFoundError(
            f"{store.url} is plain Zarr, which jaxckpt writes for other programs and does not read.",
            remedy='Open it in Python with zarr.open(path, mode="r"), or use the checkpoint that it was made '
            "from.",
        )
    if signs := [name for name in names if "/" not in name[:-1] and _PART_OF_A_SAVE.fullmatch(name)]:
        # Only a mark shows that the manifest was never there. A save that is not a step leaves none.
        marked = UNFINISHED in names or known.UNFINISHED in names
        return _unfinished(store, f"it has {signs[0]}, but no file that commits it", maybe_lost=not marked)
    formats = {
        child: known.format_of(below) if child.endswith("/") else known.format_of_file(child)
        for child, below in children.items()
    }
    steps = sorted(
        (step, child)
        for child, below in children.items()
        if (step := step_of(child)) is not None and (child in unlisted or _may_be_committed(child, below))
    )
    if steps:
        latest = steps[-1][1]
        manager = ' In Python, use CheckpointManager(directory).load("latest").' * latest.endswith("/")
        return CheckpointNotFoundError(
            f"{store.url} is a run directory, not one checkpoint. Its steps are "
            f"{_some([str(step) for step, _ in steps])}.",
            remedy=f"Pass one of them, such as {store.where(latest)}.{manager}",
        )
    if shards := [child for child in children if known.is_safetensors_shard(child)]:
        return _unfinished(store, f"it has {shards[0]}, but no index")
    if inner := [child.rstrip("/") for child, format in formats.items() if format in known.READ]:
        return CheckpointNotFoundError(
            f"{store.url} is not a checkpoint, but holds some: {_some(inner)}.",
            remedy="Pass the path of one.",
        )
    if other := next((child for child, format in formats.items() if format), None):
        return other_format(store, other, formats[other] or "")
    return CheckpointNotFoundError(
        f"There is no checkpoint in {store.url}, which holds {_some(list(children)) or 'nothing'}.",
        remedy=FORMATS_READ,
    )


def _may_be_committed(child: str, below: Sequence[str]) -> bool:
    """Flax's steps are single files, and old Orbax steps contain only item folders."""
    if not child.endswith("/") or folder_format(below):
        return True
    return any(name.endswith("/") and not _PART_OF_A_SAVE.fullmatch(name) for name in below)


def _nothing_there(store: Store, beside: Sequence[str], hint: str) -> CheckpointError:
    folder, name = store.above().url, _name(store)
    beside = [other.rstrip("/") for other in beside]
    if any(other.startswith(f"{name}.") and known.is_orbax_temporary(other) for other in beside):
        return _unfinished(store, "there is only Orbax's temporary folder beside it")
    if name in beside:
        return CheckpointNotFoundError(f"There is no checkpoint at {store.url}: it is empty.")
    steps = {other: step for other in beside if (step := step_of(other)) is not None}
    if name in ("latest", "best") and steps:
        best_by = ", best_by=..." if name == "best" else ""
        return CheckpointNotFoundError(
            f"There is no checkpoint at {store.url}: a run's folders are named by step.",
            remedy=f'Use CheckpointManager("{folder}"{best_by}).load("{name}"), or pass a step\'s path.',
        )
    if (wanted := step_of(name)) is not None:
        near = sorted(steps, key=lambda other: abs(steps[other] - wanted))[:3]
    else:
        near = difflib.get_close_matches(name, beside[:10_000])
    hint = f"Did you mean {' or '.join(near)}?" if near else hint or "Check the path."
    return CheckpointNotFoundError(f"There is no checkpoint at {store.url}.", remedy=hint)


def _unfinished(store: Store, sign: str, *, maybe_lost: bool = False) -> CheckpointError:
    problem = f"is an unfinished save: {sign}. The save or copy is still running, or was cut short"
    if maybe_lost:
        problem = f"has lost its manifest, or is an unfinished save: {sign}"
    return CheckpointNotFoundError(
        f"{store.url} {problem}.",
        remedy="Wait for it, copy it again, or use an earlier checkpoint.",
    )


def _name(store: Store) -> str:
    return os.path.basename(store.url)


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= 12 else [*names[:3], f"... ({len(names) - 9} more)", *names[-6:]]
    return ", ".join(shown)
