"""The names of a checkpoint's files."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence

MANIFEST = "manifest.msgpack"
ZARR_JSON = "zarr.json"
FILES = "files/"
FILES_INDEX = "files.json"
# In a step's folder, from before a new step's first byte until it has committed, and throughout a deletion.
# Nothing else tells those from a step that has lost its manifest.
UNFINISHED = "unfinished.jaxckpt"

ATTEMPT = re.compile(r"[0-9a-f]{24}")
_KEPT_BY_COPIES = 16  # digits of an attempt id
_DATA_FOLDER = re.compile(rf"data-({ATTEMPT.pattern})/?")
PACK = re.compile(r"[0-9]{1,9}-[0-9]{1,9}")
_OURS = re.compile(
    rf"claim|(?:deleting/)?manifest\.tmp|packs/{PACK.pattern}|arrays/(?:[^/]+/)*(?:zarr\.json|c(?:\.[0-9]+)*)"
    r"|files\.json|files/.*\.[0-9a-f]{12}\.partial"
)
_METRICS = re.compile(rf"metrics-({ATTEMPT.pattern})\.(?:json|[0-9a-f]+\.tmp)")


def new_attempt() -> str:
    """A fresh attempt id: 12 hex digits of Unix milliseconds, then 12 random ones."""
    return f"{time.time_ns() // 10**6:012x}{os.urandom(6).hex()}"


def attempt_for_copy(attempt: str) -> str:
    """A fresh id for a copy of an attempt. It keeps the time, and enough more to recognise the original."""
    return origin(attempt) + os.urandom(12 - _KEPT_BY_COPIES // 2).hex()


def origin(attempt: str) -> str:
    """What a save's id has in common with those of its copies."""
    return attempt[:_KEPT_BY_COPIES]


def same_origin(attempt: str | None, other: str) -> bool:
    """Whether two attempts are one save, or copies of it."""
    return attempt is not None and origin(attempt) == origin(other)


def in_attempt(key: str, attempt: str) -> str:
    """The key that a file of one attempt has in another."""
    return f"data-{attempt}/{key.partition('/')[2]}"


def attempt_started(attempt: str) -> float:
    """When the attempt began, in Unix seconds by its writer's clock."""
    return int(attempt[:12], 16) / 1000


def data_folder(attempt: str) -> str:
    return f"data-{attempt}"


def attempt_of_folder(name: str) -> str | None:
    """The attempt that a folder of this name holds, if it is one of ours."""
    found = _DATA_FOLDER.fullmatch(name)
    return found[1] if found else None


def claim(attempt: str) -> str:
    """A file without which the attempt does not commit."""
    return f"data-{attempt}/claim"


def withdrawal_folder(attempt: str) -> str:
    """Where a deletion moves the manifest, so that it fails once this folder or the attempt is gone."""
    return f"data-{attempt}/deleting"


def withdrawn_manifest(attempt: str | None) -> str:
    return f"{withdrawal_folder(attempt or 'unknown')}/manifest.tmp"


def metrics_file(attempt: str) -> str:
    """Metrics are named for their attempt, so the manifest commits both and no crash can mismatch them."""
    return f"metrics-{attempt}.json"


def attempt_of_metrics(name: str) -> str | None:
    """The attempt whose metrics a file of this name holds, or is about to."""
    found = _METRICS.fullmatch(name)
    return found[1] if found else None


def staged_manifest(attempt: str) -> str:
    """Where a manifest waits to be published. It is inside the attempt, so it is swept with it."""
    return f"data-{attempt}/manifest.tmp"


def arrays_folder(attempt: str) -> str:
    return f"data-{attempt}/arrays"


def root_group(attempt: str) -> str:
    return f"{arrays_folder(attempt)}/{ZARR_JSON}"


def file_key(attempt: str, name: str) -> str:
    return f"data-{attempt}/{FILES}{name}"


def files_index(attempt: str) -> str:
    """The names that the attempt gives its `files`. A removal takes these, and leaves any others."""
    return f"data-{attempt}/{FILES_INDEX}"


def pack_name(process: int, number: int) -> str:
    return f"{process}-{number}"


def pack_process(name: str) -> int:
    return int(name.partition("-")[0])


def pack_key(attempt: str, pack: str) -> str:
    return f"data-{attempt}/packs/{pack}"


def chunk_name(cell: Sequence[int]) -> str:
    """Zarr's default chunk key with `.` as separator, which needs no folders to be made and synced."""
    return ".".join(["c", *map(str, cell)])


def chunk_key(attempt: str, zarr_path: str, cell: Sequence[int]) -> str:
    return f"data-{attempt}/arrays/{zarr_path}/{chunk_name(cell)}"


def is_ours(key: str) -> bool:
    """Whether a file at `key` below a data folder has a name that jaxckpt chooses."""
    return _OURS.fullmatch(key) is not None
