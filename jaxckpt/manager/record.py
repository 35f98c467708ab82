"""The run's record: which steps are set aside, and what the hosts' local folders may still bring back.

It is one small file, which each change replaces on the condition that no other came first. A run that has
never been rewound, nor saved with `local`, has none.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.metrics import LARGEST_JSON, parse_json

FILE = "run.jaxckpt"
FILES = (FILE, "local.jaxckpt")  # release 1.1 wrote the second, which counts until the first exists
_ID = re.compile(r"[0-9a-f]{16}")


class Aside(NamedTuple):
    """A step that was set aside. A later save of that number has another origin, and so is not."""

    step: int
    origin: str
    previous: int  # the step that led to it, or -1
    previous_origin: str | None


class Rewind(NamedTuple):
    step: int
    time: float


@dataclasses.dataclass(frozen=True)
class Record:
    id: str | None = None  # ties local folders to this run
    aside: Sequence[Aside] = ()
    rewinds: Sequence[Rewind] = ()  # each leaves behind the later steps that were then only in `local`
    deleted: Sequence[str] = ()  # the last few saves that were deleted by hand

    @functools.cached_property
    def set_aside(self) -> set[tuple[int, str]]:
        return {(entry.step, entry.origin) for entry in self.aside}

    def leaves_behind(self, step: int, attempt: str) -> bool:
        """Whether the run has since gone back from a step that was saved, or has deleted it."""
        began = layout.attempt_started(attempt) + 0.001  # an id has whole milliseconds
        rewound = any(rewind.step < step and began <= rewind.time for rewind in self.rewinds)
        return rewound or any(layout.same_origin(other, attempt) for other in self.deleted)

    def line_of(self, step: int, origin: str) -> list[Aside]:
        """The entry of a step, and of each step that led to it, for as long as those are set aside too."""
        entries: dict[object, Aside] = {entry[:2]: entry for entry in self.aside}
        line = []
        key: tuple[object, ...] = step, origin
        while entry := entries.pop(key, None):
            line.append(entry)
            key = entry[2:]
        return line


def read(store: Store, names: Collection[str] = FILES) -> Record:
    """`names` may be a listing of the directory, which spares a request for a file that is not there."""
    for name in FILES:
        if name in names and (data := store.read(name, 0, LARGEST_JSON)) is not None:
            return _decode(data, store.where(name))
    return Record()


def update(store: Store, change: Callable[[Record], Record]) -> Record:
    """`change` may be called again, even with its own result."""

    def changed(data: bytes | None) -> bytes:
        old = read(store, FILES[1:]) if data is None else _decode(data, store.where(FILE))
        return json.dumps(dataclasses.asdict(change(old))).encode() + b"\n"

    return _decode(commit.update(store, FILE, changed), store.where(FILE))


def _decode(data: bytes, where: str) -> Record:
    fields: Any = parse_json(data)
    try:
        if "rolled_back" in fields:  # as release 1.1 noted the deletion of the latest step
            fields["rewinds"] = [(-1, fields.pop("rolled_back"))]
        record = Record(**fields)
        if not (record.id is None or _ID.fullmatch(record.id)):
            raise ValueError
        return Record(
            record.id,
            [Aside(int(a), str(b), int(c), d and str(d)) for a, b, c, d in record.aside],
            [Rewind(int(step), float(time)) for step, time in record.rewinds],
            [str(attempt) for attempt in record.deleted],
        )
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise CorruptCheckpointError(
            f"{where} is damaged, or from a later release, so the run's latest step is not known.",
            remedy="Restore that file, or upgrade jaxckpt. Deleting it brings back every step that was set "
            "aside, and drops those that are only in `local`.",
            file=where,
        ) from None
