"""Detects a checkpoint's format from its content and opens it, or explains why there is nothing to open."""

from __future__ import annotations

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import cast
from urllib.parse import quote

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from jaxckpt.format.layout import MANIFEST, ZARR_JSON, attempt_of_folder
from jaxckpt.format.paths import nodes_by_path
from jaxckpt.options import Options
from jaxckpt.runtime.workers import concurrently
from jaxckpt.sources import names as known
from jaxckpt.sources.base import Source
from jaxckpt.sources.names import folder_format, step_of
from jaxckpt.sources.own import open_own
from jaxckpt.sources.probing import FIRST_READ, ProbingStore
from jaxckpt.sources.subtree import subtree
from jaxckpt.sources.untrusted import HEAD_BYTES, bad_file, file_kind, refuse_wrong_file
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

# What to ask for where the storage cannot list.
_PROBES = (
    known.ORBAX_STEP,
    known.ORBAX_TREE,
    *known.SAFETENSORS_USUAL,
    known.ORBAX_AGGREGATE,
    f"default/{known.ORBAX_TREE}",
    f"default/{known.ORBAX_AGGREGATE}",
)
_ORBAX_METADATA = (known.ORBAX_STEP, known.ORBAX_TREE, "manifest.ocdbt", "_sharding", "_strings.json")
_FOLDERS_LISTED = 16  # of the steps, and of the other folders, where there may be no checkpoint
_TRIED_BY_PATH = (*known.OPENED_BY_PATH, ".zip")
_DEEPEST = 32  # keys in a path below a checkpoint
_FORMATS = "jaxckpt reads its own checkpoints, Orbax's, Flax msgpack, safetensors and .npz files."
_INSIDE = re.compile(
    r"(.*?)[/\\](?:manifest\.msgpack|_METADATA|_CHECKPOINT_METADATA|_sharding|manifest\.ocdbt"
    r"|(?:data-[0-9a-f]{24}|ocdbt\.process_[^/\\]+)(?:[/\\].*)?)"
)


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
    _refuse_part(store, options)
    probing = ProbingStore(store, refusal)
    try:
        return _open_other(store, probing, options)
    except (CheckpointNotFoundError, CorruptCheckpointError) as error:
        if (cause := probing.refusal_behind(error)) is not None:
            raise cause from None
        raise
    finally:
        probing.finish()


def _open_other(plain: Store, probing: ProbingStore, options: Options) -> Source:
    store = cast(Store, probing)
    head = store.read("", 0, FIRST_READ)
    if head is not None and (source := _open_file(probing, head[:HEAD_BYTES], options)) is not None:
        return source
    listed, unlisted = _listing(store, options) if head is None or file_kind(head) == "html" else ([], ())
    names = listed
    if names is None:
        names = [key for key, there in zip(_PROBES, concurrently(store.exists, _PROBES, options)) if there]
    found = folder_format(names)
    if found == "jaxckpt" and (own := open_own(plain, options)) is not None:  # committed just now
        return own
    if names and known.is_orbax_temporary(_split(store.url)[1]):
        raise _unfinished(store, "it still has Orbax's temporary name")
    if found == "orbax":
        from jaxckpt.sources.orbax.step import open_orbax

        probing.prefetch(
            [name for name in listed or () if name.rpartition("/")[2] in _ORBAX_METADATA], options
        )
        return open_orbax(store, listed, options)
    if found == "safetensors":
        from jaxckpt.sources.safetensors import open_safetensors

        entries = known.safetensors_entries(names)
        if len(entries) > 1:
            raise CheckpointNotFoundError(
                f"{_at(store)} holds several safetensors checkpoints: {_some(entries)}.",
                remedy="Pass the path of one.",
            )
        return open_safetensors(store, entries[0], options)
    if found == "jaxckpt":
        raise bad_file(store, MANIFEST, "is listed but cannot be opened", "It may be a broken symbolic link.")
    # A web server answers a folder's URL with an HTML page, which is not a damaged checkpoint.
    if head is not None and not (listed is None and file_kind(head) == "html"):
        refuse_wrong_file(store, "", head)
        raise bad_file(store, "", "is not in a known format", _FORMATS)
    # Orbax may give a leaf a folder of its own.
    if not names or ".zarray" in names or ZARR_JSON in names:
        source, beside, hint = _look_above(store, options)
        if source is not None:
            return source
        if not names:
            raise _nothing_there(store, beside, hint)
    raise _why_none(store, names, unlisted, options)


def _look_above(store: Store, options: Options) -> tuple[Source | None, Sequence[str], str]:
    """The subtree that the path names, if any; else the names beside the path, and perhaps a hint.

    It takes one request for each level up to the first folder that holds anything.
    """
    folder, keys, beside = store.url, list[str](), None
    # The folders above may be closed to this user, or hold something that only looks like a checkpoint.
    while len(keys) < _DEEPEST:
        folder, name = _split(below := folder)
        if not folder or name in ("", ".."):
            break
        above, names = _reopen(folder, options), None
        with contextlib.suppress(StorageError):
            names = above.list(depth=1)
        beside = (names or ()) if beside is None else beside
        if keys and name in (names or ()):
            above = _reopen(below, options)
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
        hint = f"{_at(above)} is a checkpoint, but has nothing at {path}."
        return None, beside, hint + "".join(f" Did you mean {other}?" for other in near)
    return None, beside or (), ""


def _has_manifest(store: Store) -> bool:
    with contextlib.suppress(StorageError):
        return store.exists(MANIFEST)
    return False


def _listing(store: Store, options: Options) -> tuple[Sequence[str] | None, Collection[str]]:
    """The names two levels deep, as far as they are needed, and the folders that were not looked into."""
    top = store.list(depth=1)
    if top is None or (folder_format(top) and (known.ORBAX_STEP not in top or known.ORBAX_TREE in top)):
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


def _open_file(probing: ProbingStore, head: bytes, options: Options) -> Source | None:
    store, kind = cast(Store, probing), file_kind(head)
    folder, name = _split(store.url)

    def in_folder(open_it: Callable[[Store], Source]) -> Source:
        above = probing.parent(_reopen(folder, options), name)
        try:
            return open_it(cast(Store, above))
        finally:
            above.finish()

    if kind == "safetensors" or (kind == "json" and name.lower().endswith(".index.json")):
        from jaxckpt.sources.safetensors import open_safetensors

        if kind == "json":
            return in_folder(lambda above: open_safetensors(above, name, options))
        return open_safetensors(store, "", options)
    if kind == "zip":
        from jaxckpt.sources.npz import open_npz

        return open_npz(store, options)
    if kind == "msgpack":
        from jaxckpt.sources.flax_msgpack import has_references, scan_flax
        from jaxckpt.sources.raw import raw_source

        scanned = scan_flax(store, options)
        if not has_references(scanned.root):
            return raw_source("flax", store, options, *scanned)
        from jaxckpt.sources.orbax.step import open_references

        return in_folder(lambda above: open_references(above, name, scanned, options))
    return None


def _refuse_part(store: Store, options: Options) -> None:
    """Raise if the path is one of a checkpoint's own files or folders."""
    if not (inside := _INSIDE.fullmatch(store.url.rstrip("/"))):
        return
    folder = _reopen(inside[1] or "/", options)
    if any(folder.exists(key) for key in (MANIFEST, known.ORBAX_TREE, known.ORBAX_STEP)):
        raise CheckpointNotFoundError(
            f"{_at(store)} is only a part of a checkpoint.",
            remedy=f"Pass the checkpoint's folder, {_at(folder)}.",
        )


def _why_none(
    store: Store, names: Sequence[str], unlisted: Collection[str], options: Options
) -> CheckpointError:
    children: dict[str, list[str]] = {}
    for name in names:
        child, slash, below = name.partition("/")
        if not child.startswith("."):
            children.setdefault(child + slash, []).append(below)
    if ZARR_JSON in names:
        return CheckpointNotFoundError(
            f"{_at(store)} is plain Zarr, which jaxckpt writes for other programs and does not read.",
            remedy='Open it in Python with zarr.open(path, mode="r"), or use the checkpoint that it was made '
            "from.",
        )
    if any(attempt_of_folder(child) for child in children if child.endswith("/")):
        return _unfinished(store, f"it has data but no {MANIFEST}")
    if any(map(known.is_safetensors_shard, children)):
        return _unfinished(
            store, "it has parts of a safetensors checkpoint but no model.safetensors.index.json"
        )
    if any(child.startswith("ocdbt.process_") for child in children):
        return _unfinished(store, f"it has Orbax's data but no {known.ORBAX_TREE}")

    steps = sorted(
        (step, child.rstrip("/"))
        for child, below in children.items()
        if (step := step_of(child)) is not None and (child in unlisted or _may_be_committed(child, below))
    )
    if steps:
        latest = steps[-1][1]
        manager = (
            ' In Python, use CheckpointManager(directory).load("latest").' if latest + "/" in children else ""
        )
        return CheckpointNotFoundError(
            f"{_at(store)} is a run directory, not one checkpoint. Its steps are "
            f"{_some([str(step) for step, _ in steps])}.",
            remedy=f"Pass one of them, such as {store.where(latest)}.{manager}",
        )
    if inner := [child.rstrip("/") for child, below in children.items() if folder_format(below)]:
        return CheckpointNotFoundError(
            f"{_at(store)} is not a checkpoint, but holds some: {_some(inner)}.",
            remedy="Pass the path of one.",
        )
    if begun := [c for c in children if known.is_orbax_temporary(c) or step_of(c) is not None]:
        return _unfinished(store, f"nothing in it is committed ({_some(begun)})")
    if files := [
        child for child in children if child.lower().endswith(_TRIED_BY_PATH + known.UNREAD_WEIGHTS)
    ]:
        if any(file.lower().endswith(_TRIED_BY_PATH) for file in files):
            return CheckpointNotFoundError(
                f"{_at(store)} is not a checkpoint, but holds {_some(files)}.",
                remedy="Pass the path of the file.",
            )
        head = store.read(files[0], 0, HEAD_BYTES) or b""
        if file_kind(head) == "zip":
            open_source(store.child(files[0]), options)  # which says what is inside
        refuse_wrong_file(store, files[0], head)
    if children:
        return CheckpointNotFoundError(
            f"There is no checkpoint in {_at(store)}, which holds {_some(list(children))}.", remedy=_FORMATS
        )
    return _nothing_there(store, *_look_above(store, options)[1:])


def _may_be_committed(child: str, below: Sequence[str]) -> bool:
    """Whether a step looks committed from one level of listing.

    Flax's steps are single files, and old Orbax steps contain only item folders.
    """
    if not child.endswith("/") or folder_format(below):
        return True
    return any(
        n.endswith("/") and not attempt_of_folder(n) and not known.is_orbax_temporary(n) for n in below
    )


def _nothing_there(store: Store, beside: Sequence[str], hint: str) -> CheckpointError:
    folder, name = _split(store.url)
    beside = [other.rstrip("/") for other in beside]
    if any(other.startswith(f"{name}.") and known.is_orbax_temporary(other) for other in beside):
        return _unfinished(store, "there is only Orbax's temporary folder beside it")
    if name in beside:
        return CheckpointNotFoundError(f"There is no checkpoint at {_at(store)}: it is empty.")
    if name in ("latest", "best") and any(step_of(other) is not None for other in beside):
        best_by = ", best_by=..." if name == "best" else ""
        return CheckpointNotFoundError(
            f"There is no checkpoint at {_at(store)}: a run's folders are named by step.",
            remedy=f'Use CheckpointManager("{folder}"{best_by}).load("{name}"), or pass a step\'s path.',
        )
    if (step := step_of(name)) is not None:
        steps = sorted((abs(n - step), other) for other in beside if (n := step_of(other)) is not None)
        near = [other for _, other in steps[:3]]
    else:
        near = difflib.get_close_matches(name, beside[:10_000])
    hint = f"Did you mean {' or '.join(near)}?" if near else hint or "Check the path."
    return CheckpointNotFoundError(f"There is no checkpoint at {_at(store)}.", remedy=hint)


def _unfinished(store: Store, sign: str) -> CheckpointError:
    return CheckpointNotFoundError(
        f"{_at(store)} is an unfinished save: {sign}. The save or copy is still running, or was cut short.",
        remedy="Wait for it, copy it again, or use an earlier checkpoint.",
    )


def _split(url: str) -> tuple[str, str]:
    """The folder above a path or URL ("" at the top of a bucket or server), and the last name."""
    if "://" not in url:
        return os.path.split(url)
    folder, _, name = url.rstrip("/").rpartition("/")
    return ("", name) if folder.endswith(":/") else (folder, name)


def _reopen(url: str, options: Options) -> Store:
    """The store at a part of `Store.url`, in which nothing is escaped."""
    if web := re.fullmatch(r"(https?://[^/]*)(.*)", url, re.DOTALL):
        url = web[1] + quote(web[2])
    return open_store(url, options)


def _at(store: Store) -> str:
    return store.url


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= 12 else [*names[:3], f"... ({len(names) - 9} more)", *names[-6:]]
    return ", ".join(shown)
