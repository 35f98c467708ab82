"""`jaxckpt clean`: the attempts that no manifest names, in a checkpoint's folder or those just below."""

from __future__ import annotations

import argparse
import errno
import time
from typing import NamedTuple

from jaxckpt.cli.report import Exit, Report
from jaxckpt.errors import CheckpointNotFoundError, StorageError
from jaxckpt.format import layout
from jaxckpt.manager import changes
from jaxckpt.options import Options
from jaxckpt.reporting.text import Table, counted, size_text
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

_STATES = {
    "dead": "dead",
    "recent": "kept: may be a running save",
    "lost": "kept: its manifest may be lost",
    "removed": "removed",
    "committed": "kept: it has just committed",
    "committing": "kept: it may still commit",
    "failed": "could not be removed whole",
}


class _Attempt(NamedTuple):
    folder: str  # "" or a name that ends with "/"
    id: str
    age: float
    nbytes: int
    state: str

    @property
    def key(self) -> str:
        return self.folder + layout.data_folder(self.id)


def run(arguments: argparse.Namespace, options: Options) -> Report:
    store = open_store(arguments.path, options)
    names = store.list(depth=1)
    if names is None:
        raise StorageError(
            f"{store.url} cannot be listed or changed.",
            remedy="Clean it where it is stored.",
            file=store.url,
        )
    if not names and not store.is_folder(""):
        raise CheckpointNotFoundError(
            f"There is no folder at {store.url}.", remedy="Check the path.", file=store.url
        )
    folders = [name for name in names if name.endswith("/") and not layout.attempt_of_folder(name)]
    folders = ["", *(name for name in folders if not store.is_link(name))]
    found = concurrently(lambda folder: _dead(store, folder, arguments.older_than, options), folders, options)
    attempts = sorted((attempt for some in found for attempt in some), key=lambda attempt: attempt.id)
    if arguments.delete:
        attempts = [a._replace(state=_remove(store, a)) if a.state == "dead" else a for a in attempts]

    entries = [
        {"path": store.where(a.key), "age": a.age, "nbytes": a.nbytes, "state": a.state} for a in attempts
    ]
    rows = [[a.key, _age_text(a.age), size_text(a.nbytes), _STATES[a.state]] for a in attempts]
    table = Table(["attempt", "age", "size", "state"], rows, ["age", "size"])
    return Report(
        {"path": store.url, "attempts": entries},
        [table, *_advice(attempts)] if attempts else [f"Nothing to clean in {store.url}."],
        Exit.STORAGE if any(attempt.state == "failed" for attempt in attempts) else Exit.OK,
    )


def _dead(store: Store, name: str, older_than: float, options: Options) -> list[_Attempt]:
    folder = store.child(name)
    try:
        # List before reading the manifest, so that an attempt that commits meanwhile is seen as in use.
        names = folder.list(depth=1) or ()
        ids = commit.unused(folder, commit.attempts_in(names))
    except StorageError as error:
        if name and error.errno == errno.EACCES:  # someone else's, such as lost+found
            return []
        raise
    # Data with no manifest, and no manager's mark, may be a checkpoint that lost one file in a copy.
    lost = bool(name) and layout.MANIFEST not in names and layout.UNFINISHED not in names
    attempts = []
    for id in ids:
        data = folder.child(layout.data_folder(id))
        listed = data.entries() or {}
        files = {key: listed[key].size for key in commit.own_files(folder, id, listed)}
        sizes = [
            *files.values(),
            *concurrently(data.size, [key for key in files if files[key] is None], options),
        ]
        age = max(time.time() - commit.began(folder, id), 0)
        state = "recent" if age < older_than else "lost" if lost else "dead"
        if state == "dead" and commit.may_commit(folder, id):
            state = "committing"
        attempts.append(_Attempt(name, id, age, sum(filter(None, sizes)), state))
    return attempts


def _remove(store: Store, attempt: _Attempt) -> str:
    folder = store.child(attempt.folder)
    if not commit.unused(folder, [attempt.id]):  # check again, since the scan may have taken long
        return "committed"
    names = folder.list(depth=1) or ()
    fate = commit.remove(folder, attempt.id, [n for n in names if layout.attempt_of_metrics(n) == attempt.id])
    if fate == "removed" and layout.MANIFEST not in names:
        changes.unmark(folder, None)
    return fate


def _advice(attempts: list[_Attempt]) -> list[str]:
    lines = []
    for state, line in (
        ("removed", "Removed {}."),
        ("dead", "--delete would remove {}."),
        ("recent", "Too recent: {}. If no save is running, pass --older-than 0."),
        ("committing", "Interrupted while committing: {}. The next save of that checkpoint removes it."),
        ("lost", "In a folder with no manifest: {}. To remove it anyway, pass that folder's own path."),
    ):
        if sizes := [attempt.nbytes for attempt in attempts if attempt.state == state]:
            lines.append(line.format(f"{counted(len(sizes), 'attempt')}, {size_text(sum(sizes))}"))
    return lines


def _age_text(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
