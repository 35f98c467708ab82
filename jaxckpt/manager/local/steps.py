"""A step in the local tier, and the payload that uploads it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.format import layout, zarr_metadata
from jaxckpt.manager.local.folders import Folder, Saved
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.saving import copies
from jaxckpt.saving.payload import TreePayload
from jaxckpt.saving.portion import Portion
from jaxckpt.storage.base import Queue, Store


@dataclass(eq=False)
class LocalStep:
    """One process's view of it. Only process 0's `metrics`, `overwrite` and `first` count."""

    number: int
    attempt: str
    metrics: Mapping[str, float]
    overwrite: bool
    may_exist: bool  # in the directory, as far as the manager knew
    folders: Sequence[Folder] = ()  # those that this process is to remove
    held: Sequence[Saved] = ()  # what it is to upload. After a restart that may be any number of portions
    unwritten: TreePayload | None = None  # in their place, if its local write failed
    first: Portion | None = None  # process 0's at the save, which describes the tree
    whole: bool = True  # every process wrote its portion. Otherwise the upload is part of the save
    found: bool = False  # an earlier job saved it
    admitted: bool = False  # process 0 has heard from every process
    kept: bool = True  # it may not be skipped, as process 0 last decided
    uploaded: bool = False
    began: float = field(default_factory=time.perf_counter)
    blocked: float = 0.0
    tries: int = 0
    progressed: float = 0.0  # when its first upload last made progress
    error: BaseException | None = None  # of its last upload

    def reports(self) -> list[tuple[int, bytes]]:
        """For process 0: the writer and the encoded report of each portion that this process holds."""
        return [(saved.portion.process, msgpack.packb(saved.portion.report())) for saved in self.held]


@dataclass
class Upload:
    """A `Payload`: the step's local files, and whatever could not be written locally."""

    step: LocalStep
    run: Store
    options: Options
    root_group = zarr_metadata.GROUP

    def __post_init__(self) -> None:
        self._stored = [saved.stored(self.run) for saved in self.step.held]
        rest = self.step.unwritten
        self.nbytes = rest.nbytes if rest else sum([stored.nbytes for stored in self._stored])

    def compare(self, group: ProcessGroup, url: str, overwrite: bool) -> None:
        """The save did."""

    def new_attempt(self) -> str:
        return layout.attempt_for_copy(self.step.attempt)

    def write(self, store: Store, queue: Queue, attempt: str, operation: Operation) -> tuple[list[str], Any]:
        try:
            return self._write(store, queue, attempt, operation)
        except CorruptCheckpointError as error:
            remedy = "This step cannot be uploaded. Check the disk, and keep other programs out of `local`."
            raise CorruptCheckpointError(
                error.problem, remedy=remedy, leaf=error.leaf, file=error.file
            ) from None

    def _write(self, store: Store, queue: Queue, attempt: str, operation: Operation) -> tuple[list[str], Any]:
        if (rest := self.step.unwritten) is not None:
            [folder] = self.step.folders
            written = rest.stored(self.run.child(folder.name), folder.attempt)
            keys = copies.copy_files(written, store, queue, attempt, operation)
            more, report = rest.write(store, queue, attempt, operation)
            self.step.first = rest.portion
            return keys + more, [(folder.process, msgpack.packb(report))]
        keys = [
            key for each in self._stored for key in copies.copy_files(each, store, queue, attempt, operation)
        ]
        return keys, self.step.reports()

    def stop(self) -> None:
        if self.step.unwritten:
            self.step.unwritten.stop()

    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[bytes, int]:
        assert self.step.first is not None
        return self.step.first.manifest(attempt, in_order(reports))

    def close(self) -> None:
        """The save closes its own payload."""


def in_order(reports: Sequence[Any]) -> list[Any]:
    """From each process's `LocalStep.reports`, the reports in the order of their writers."""
    numbered = {number: msgpack.unpackb(report) for pairs in reports for number, report in pairs}
    return [numbered[number] for number in range(len(numbered))]
