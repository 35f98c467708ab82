"""A checkpoint of any format that is open for reading, and the reader that fills memory from it."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord
from jaxckpt.format.manifest import Manifest
from jaxckpt.format.nodes import Node
from jaxckpt.plan.boxes import Box, Shape
from jaxckpt.storage.base import Pending, Store
from jaxckpt.storage.side_files import SideFile

ANY_PROCESS = -1


class ReplacedError(StorageError):
    """The checkpoint was overwritten while it was being read, so the reader should start again.

    It is not a `CheckpointNotFoundError`, on which a caller might start training from scratch.
    """


class Fill(NamedTuple):
    """Boxes wanted from one array, each with the memory to put it in.

    Each destination has its box's shape and the stored dtype. It may be a view, with a contiguous last axis.
    """

    array: int
    leaf: str  # for errors
    boxes: Sequence[tuple[Box, npt.NDArray[Any]]]


class All(NamedTuple):
    """Several pieces of started work as one."""

    parts: Sequence[Pending[None]]

    def result(self) -> None:
        for part in self.parts:
            part.result()


class Later(NamedTuple):
    """Started work that a function waits for."""

    result: Callable[[], None]


class Reader(Protocol):
    """The threads that read for one call."""

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        """Start filling. Buffers other than the destinations stay within `memory.window`."""

    def close(self) -> None:
        """Drop unfinished work. Afterwards no destination is touched."""


def unchecked(*_: object) -> None:
    """For a check that a source has no need of."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """A checkpoint in some format, with its description read and validated, and no array read yet."""

    format: str  # "jaxckpt", "orbax", "flax", "safetensors" or "npz", or "memory" for a live tree
    store: Store
    url: str
    root: Node
    records: Sequence[ArrayInfo | ArrayRecord]  # `arrays`, for those who can do without ml_dtypes
    start_reader: Callable[[], Reader]
    metadata: Any = None
    files: Mapping[str, SideFile] = field(default_factory=dict)  # saved with the tree; reading one checks it
    manifest: Manifest | None = None  # only of a whole checkpoint in our own format

    # For an Orbax step with one item: the tree with that item's name if `root` lacks it, or without.
    other_root: Node | None = None
    # The items and leaves that Orbax lists but that cannot be read, by path, each with the error for that,
    # or None if it holds nothing of the user's.
    absent: Mapping[str, CheckpointError | None] = field(default_factory=dict)
    # For a checkpoint spread over the hosts' own disks, which makes its load collective. For each array it
    # has the grid of its chunks, and is the same on every process. An entry is the one process that may read
    # that chunk, or `ANY_PROCESS`.
    holders: Sequence[npt.NDArray[np.int32]] | None = None

    # The shape of an array's stored chunks and whether each is read whole, or None to suggest nothing.
    chunking: Callable[[int], tuple[Shape, bool] | None] = lambda array: None
    # Contiguous buffers that hold an array's bytes in order, if host memory already has such.
    in_memory: Callable[[int], Sequence[npt.NDArray[Any]]] = lambda array: ()
    # Before these (array, leaf path) are allocated, raises unless storage holds enough bytes.
    check_stored: Callable[[Sequence[tuple[int, str]]], None] = unchecked
    # After memory has run out, raises if the cause is a size that `check_stored` let pass.
    check_largest: Callable[[], None] = unchecked
    # Raises if the checkpoint has been deleted or overwritten, in which case a missing file is not damage.
    check_current: Callable[[], None] = unchecked
    # One line for each fault that reading all of the arrays would not find.
    file_faults: Callable[[], list[str]] = list
    # The size of the checkpoint's files, or None where finding them would take a listing that is refused.
    stored_bytes: Callable[[], int | None] = lambda: None

    @functools.cached_property
    def arrays(self) -> Sequence[ArrayInfo]:
        return [record if isinstance(record, ArrayInfo) else record.info for record in self.records]

    @property
    def checksummed(self) -> bool:
        """Whether damaged array bytes can be told from good ones. Orbax's checksums cover only indexes."""
        return self.format in ("jaxckpt", "npz")

    @property
    def records_weak_types(self) -> bool:
        """Whether an array that is not marked as weak is known not to be."""
        return self.format == "jaxckpt"

    def reader(self) -> Reader:
        return _CurrentReader(self.start_reader(), self.check_current, self.format != "jaxckpt")

    def still_current(self) -> contextlib.AbstractContextManager[None]:
        return still_current(self.check_current)


@contextlib.contextmanager
def still_current(check_current: Callable[[], None]) -> Iterator[None]:
    """Report damage in the block only if the checkpoint is still the one that was opened."""
    try:
        yield
    except CorruptCheckpointError:
        check_current()
        raise
    except StorageError as error:
        if error.errno == errno.ESTALE:  # how NFS says that an open file was deleted
            check_current()
        raise


@dataclass
class _CurrentReader:
    reader: Reader
    check_current: Callable[[], None]
    # Our own files are never reused by a later save, so an overwrite makes a read fail. In other formats it
    # succeeds, with the new values.
    reuses_names: bool
    unfinished: set[object] = field(default_factory=set)

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        self.unfinished.add(token := object())
        return Later(functools.partial(self._wait, self.reader.fill(fills), token))

    def close(self) -> None:
        self.reader.close()

    def _wait(self, reads: Pending[None], token: object) -> None:
        try:
            with still_current(self.check_current):
                reads.result()
        except CorruptCheckpointError:
            self.check_current = unchecked  # once damage is certain, more faults need not each ask again
            raise
        finally:
            self.unfinished.discard(token)
        if self.reuses_names and not self.unfinished:  # one check covers all the reads before it
            self.check_current()
