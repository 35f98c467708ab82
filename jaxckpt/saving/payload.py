"""What an attempt writes. A save's payload is a tree; that of a copy or an upload is stored files."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jaxckpt.format import layout, zarr_metadata
from jaxckpt.format.compression import codec_for
from jaxckpt.format.manifest import FileRecord
from jaxckpt.options import Options
from jaxckpt.plan.objects import warn_if_many
from jaxckpt.plan.writes import File
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.saving import copies
from jaxckpt.saving.agreement import check_agreement
from jaxckpt.saving.files import write_files
from jaxckpt.saving.plan import SavePlan
from jaxckpt.saving.portion import Portion
from jaxckpt.saving.staging import Staging
from jaxckpt.saving.write import Writer, Written, report
from jaxckpt.storage.base import Queue, Store, Write


class Payload(Protocol):
    @property
    def options(self) -> Options: ...

    @property
    def nbytes(self) -> int:
        """What this process writes."""

    @property
    def root_group(self) -> bytes:
        """The `zarr.json` of the Zarr hierarchy's root, which is the attempt's first file."""

    def compare(self, group: ProcessGroup, url: str, overwrite: bool) -> None:
        """Raise on every process unless they are all writing the same checkpoint."""

    def new_attempt(self) -> str: ...

    def write(self, store: Store, queue: Queue, attempt: str, operation: Operation) -> tuple[list[str], Any]:
        """Write this process's files. Returns their keys, and its report for process 0."""

    def stop(self) -> None:
        """End the threads of `write`, before its queue is closed."""

    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[bytes, int]:
        """On process 0: the encoded manifest, and the bytes of its arrays."""

    def close(self) -> None:
        """Release all memory."""


class TreePayload:
    """A staged tree. After a failure, `write` may be called again, and writes only what is left."""

    root_group = zarr_metadata.GROUP

    def __init__(self, plan: SavePlan, staging: Staging) -> None:
        self.plan, self.staging, self.options, self.nbytes = plan, staging, plan.options, plan.nbytes
        self.released = threading.Event()  # the caller's arrays and files are no longer needed
        self._written: dict[str, Written] = {}  # by key, in the attempt that wrote it
        self._file_records: dict[str, FileRecord] = {}
        self.portion: Portion | None = None  # once all is written
        self._threads = contextlib.ExitStack()

    def compare(self, group: ProcessGroup, url: str, overwrite: bool) -> None:
        check_agreement(group, self.plan, self.staging, url, overwrite)

    def new_attempt(self) -> str:
        return layout.new_attempt()

    def write(self, store: Store, queue: Queue, attempt: str, operation: Operation) -> tuple[list[str], Any]:
        plan = self.plan
        if not plan.process:
            warn_if_many(self.staging.grids, plan.process_count, plan.options.pack_below, plan.largest_pack)
        written = self._written = {layout.in_attempt(key, attempt): w for key, w in self._written.items()}
        writer = Writer(self.staging, queue, store.window, plan.options, operation, written)
        self._threads.callback(writer.close)
        files = plan.keyed(attempt)
        urgent, later = self.staging.order({key: f for key, f in files.items() if key not in written})
        documents = functools.cache(lambda: plan.documents(attempt))
        described = functools.cache(lambda: queue.write([Write(k, [d]) for k, d in documents().items()]))
        writer.write(urgent, lambda: later or described())
        side_files = {**plan.side_files, **self.staging.side_files}
        if len(self.staging.side_files) == len(side_files):
            self.released.set()
        if not self._file_records:
            self._file_records = write_files(store, queue, attempt, side_files, operation)
        self.released.set()
        writer.write(later, described)
        described().result()
        self.portion = self._portion_of(files)
        keys = [*files, *documents(), *[layout.file_key(attempt, name) for name in side_files]]
        return keys, self.portion.report()

    def stored(self, store: Store, attempt: str) -> copies.Stored:
        """What a `write` to this store and attempt wrote before it failed."""
        files = {key: file for key, file in self.plan.keyed(attempt).items() if key in self._written}
        packs = [key.rpartition("/")[2] for key, file in files.items() if file.packed]
        data = copies.files_of_portion(self._portion_of(files), attempt, packs)
        return copies.Stored(store, attempt, data, {}, self._file_records)

    def _portion_of(self, files: Mapping[str, File]) -> Portion:
        """The description of these files, which are written and are in the plan's order."""
        plan = self.plan
        return Portion(
            plan.process, plan.process_count, plan.root, plan.metadata, plan.records, plan.shared,
            codec_for(plan.options.compression), self._file_records, report(files, self._written),
        )  # fmt: skip

    def stop(self) -> None:
        self._threads.close()

    def manifest(self, attempt: str, reports: Sequence[Any]) -> tuple[bytes, int]:
        assert self.portion is not None
        return self.portion.manifest(attempt, reports)

    def close(self) -> None:
        self.staging.close()
        self.released.set()
