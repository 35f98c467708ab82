"""The file in a run's directory that ties the hosts' local folders to that run, and to no other."""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import LARGEST_JSON, parse_json

RUN_FILE = "local.jaxckpt"
_REMEMBERED = 32  # deletions
_ID = re.compile(r"[0-9a-f]{16}")


class Run(NamedTuple):
    folder: str  # its name inside `local`
    rolled_back: float  # when its latest step was last deleted by hand, in Unix seconds
    deleted: Sequence[str]  # the last few attempts that were deleted by hand


def find_run(store: Store) -> Run | None:
    """None if no manager with `local` has saved to this directory."""
    if (fields := _read(store)) is None:
        return None
    # With the URL in it, a directory that was duplicated file by file is a different run too.
    place = hashlib.blake2b(os.fsencode(store.url), digest_size=4).hexdigest()
    return Run(f"run-{fields['id']}-{place}", fields.get("rolled_back", 0), fields.get("deleted", []))


def begin_run(store: Store) -> Run:
    while (run := find_run(store)) is None:
        _write(store, {"id": os.urandom(8).hex()}, replace=False)
    return run


def record_deletion(store: Store, attempt: str | None, *, rollback: bool) -> None:
    """Keep a step from coming back out of `local`. After a `rollback`, no local step saved until now does."""
    if (fields := _read(store)) is not None:
        fields["deleted"] = [*fields.get("deleted", []), *filter(None, [attempt])][-_REMEMBERED:]
        if rollback:
            fields["rolled_back"] = time.time()
        _write(store, fields, replace=True)


def _read(store: Store) -> dict[str, Any] | None:
    if (data := store.read(RUN_FILE, 0, LARGEST_JSON)) is None:
        return None
    fields = parse_json(data)
    if not (
        isinstance(fields, dict)
        and _ID.fullmatch(str(fields.get("id")))
        and isinstance(fields.get("rolled_back", 0), int | float)
        and isinstance(deleted := fields.get("deleted", []), list)
        and all(isinstance(attempt, str) for attempt in deleted)
    ):
        raise CorruptCheckpointError(
            f"{store.where(RUN_FILE)} is damaged, so the run's local steps cannot be identified.",
            remedy="Delete that file. The steps in the directory do not depend on it.",
            file=store.where(RUN_FILE),
        )
    return fields


def _write(store: Store, fields: dict[str, Any], *, replace: bool) -> None:
    staging = f"{RUN_FILE}.{os.urandom(6).hex()}.tmp"
    store.publish(RUN_FILE, json.dumps(fields).encode() + b"\n", staging=staging, replace=replace)
