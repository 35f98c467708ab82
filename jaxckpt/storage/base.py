"""The byte-store interface that every storage and engine implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format.dtypes import NonFinite

T_co = TypeVar("T_co", covariant=True)
Bytes = npt.NDArray[np.uint8]


class NotDurableError(StorageError):
    """`Store.publish` took effect, but could not be made to survive a loss of power."""


class InDoubtError(StorageError):
    """`Store.publish` got no clear answer. Its request may have been applied, or may yet be."""


class Search(NamedTuple):
    """Asks which parts of a `Write` hold a NaN or an infinity, as they are stored."""

    patterns: tuple[NonFinite | None, ...]  # for each part
    found: bytearray  # for each part: the engine sets it to 1 if it does, and otherwise leaves it


class Write(NamedTuple):
    """A new file: `parts` back to back. Each part is contiguous, and is checksummed in blocks of its own."""

    key: str
    parts: Sequence[Bytes | bytes]
    stable: bool = False  # the parts cannot change. Otherwise the CRCs must still be of the bytes stored
    search: Search | None = None


class Copy(NamedTuple):
    """Fills `destination`, whose last axis is contiguous, from the bytes of a `Read`.

    `destination[i, j, k]` is byte `offset + i * strides[0] + j * strides[1] + k` of the range. All those
    bytes are inside the range, and they ascend in C order.
    """

    destination: Bytes
    offset: int
    strides: tuple[int, ...]


class Read(NamedTuple):
    """A range of a file, read once, checked, and scattered. With no copies it is only checked."""

    key: str
    offset: int
    length: int
    crcs: bytes | None  # a little-endian uint32 for each block, counted from `offset`; None checks nothing
    copies: Sequence[Copy]
    leaf: str  # for errors


class Entry(NamedTuple):
    """What a listing tells of a file. Either field is None where the storage does not say."""

    size: int | None = None
    tag: str | None = None  # changes when the file is written with other bytes


class Pending(Protocol[T_co]):
    """Work that has been started."""

    def result(self) -> T_co:
        """Wait for it, and raise its first failure. Ctrl-C interrupts the wait."""


class Queue(Protocol):
    """An engine's threads, for one save or load. They take jobs in order, and all start when it is made."""

    @property
    def moved(self) -> int:
        """The bytes read or written so far. Any thread may ask."""

    def write(self, jobs: Sequence[Write]) -> Pending[list[bytes]]:
        """Start writing and syncing files, making folders as needed.

        The result has, for each job, the block CRCs of its parts one after another. By then the engine
        holds no reference to the parts. Names are durable only after `Store.sync`.
        """

    def read(self, jobs: Sequence[Read]) -> Pending[None]:
        """Start reading. A missing or short file, or a wrong CRC, raises the error of `damaged`."""

    def close(self) -> None:
        """Drop unfinished jobs and end the threads. Afterwards no buffer or file is touched."""


class Store(Protocol):
    """A folder on some storage. Keys are relative, with `/` between names; "" is the location itself.

    A failure of the storage is a `StorageError`, and is never reported as absence.
    """

    @property
    def url(self) -> str:
        """The absolute path or URL, free of credentials."""

    @property
    def engine(self) -> str:
        """The name of what moves the array data, such as "native" or "obstore"."""

    @property
    def cheap_requests(self) -> bool:
        """Whether a request takes microseconds and costs nothing, so that avoiding one gains little."""

    @property
    def window(self) -> int:
        """The bytes that a pipeline keeps in flight to fill the storage: a quarter of the limit at most."""

    @property
    def largest_pack(self) -> int:
        """The size above which a file of small chunks is better split in two."""

    @property
    def largest_file(self) -> int:
        """The most that `create` takes within the memory limit."""

    @property
    def renames(self) -> bool:
        """Whether another process can stop a `publish` or `withdraw`, by removing what it has staged."""

    def is_link(self, key: str) -> bool:
        """Whether the name is a symbolic link. A bucket has none."""

    def is_folder(self, key: str) -> bool:
        """Whether there is a folder that exists in its own right, even when empty. A bucket has none."""

    def child(self, key: str) -> Store:
        """The store of a folder below this one. It costs no I/O."""

    def above(self) -> Store:
        """The store of the folder that holds this one, or itself at the top. It costs no I/O.

        Like `child`, it keeps the password or signature of a URL, which opening a part of `url` would lose.
        """

    def where(self, key: str) -> str:
        """The path or URL of `key`, for messages."""

    def exists(self, key: str) -> bool:
        """Whether there is such a file."""

    def size(self, key: str) -> int | None:
        """The size of a file, or None if there is no such file (a folder is none)."""

    def entry(self, key: str) -> Entry | None:
        """The size and tag of a file, in one request, or None if there is no such file."""

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """A file's bytes, cut short at its end like a slice, or None if there is no such file."""

    def list(self, key: str = "", depth: int | None = None) -> Sequence[str] | None:
        """The sorted names at most `depth` levels below a folder, relative to it. Folders end with `/`.

        A missing folder is empty. The answer is None where the storage cannot list, as with HTTP.
        On a bucket `depth=1` takes a request for each 1,000 names that it returns, and no depth one for each
        1,000 files. Other depths take one request for up to 1,000 files, else one more for each folder.
        """

    def entries(
        self, key: str = "", depth: int | None = None, *, progress: Callable[[], None] | None = None
    ) -> Mapping[str, Entry] | None:
        """`list`, with what the same requests tell of each name. Any thread may call `progress` meanwhile."""

    def queue(self) -> Queue:
        """Start the engine's threads. Its buffers stay within `window`, or one job if larger."""

    def sync(self, keys: Sequence[str]) -> None:
        """Make the names of these files durable: sync each folder on the way, and into its parent."""

    def free_space(self) -> int | None:
        """The bytes that can still be written, or None if the storage does not say."""

    def put(self, key: str, data: bytes, *, staging: str | None = None) -> None:
        """Write a small marker file, with no sync and no condition. One that exists may be left as it is.

        With `staging`, a store that `renames` writes that key first, so it raises if it cannot rename.
        """

    def publish(
        self, key: str, data: bytes, *, staging: str, replace: bool, ready: Callable[[], None] | None = None
    ) -> bool:
        """Make `key` hold `data` in one atomic, durable step. False if it exists and `replace` is not set.

        `ready` is called just before that step, and may raise to stop it. By then a store that `renames` has
        written `staging`. Any other has noted the state of `key`, and returns False if that changes.
        """

    def create(self, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
        """`publish` for parts that arrive one at a time, and that together may be larger than memory.

        A folder stages them as `<name>.<12 hexadecimal digits>.partial`.
        """

    def duplicate(self, pairs: Sequence[tuple[str, str]], progress: Callable[[], None]) -> Sequence[bool]:
        """Give files a second key each without moving their bytes here, and say for which that worked.

        Names are durable only after `sync`.
        """

    def withdraw(self, key: str, *, staging: str, ready: Callable[[], bool]) -> bool:
        """Remove a file if `ready` returns true, and say whether it did. It needs no free space.

        A store that `renames` first makes the folder of `staging` if it can, and then moves the file there.
        """

    def delete(self, keys: Sequence[str], *, ordered: bool = True) -> None:
        """Remove files in order, and folders (ending with `/`) if they are empty. Missing ones are ignored.

        "/" is the store's own folder. With `ordered=False` a bucket removes many files at once.
        """


def damaged(store: Store, key: str, leaf: str, problem: str) -> CorruptCheckpointError:
    """The error for a file that does not hold what was saved. `problem` reads like "is missing"."""
    return CorruptCheckpointError(
        f"Leaf {leaf} is damaged: {store.where(key)} {problem}.",
        remedy="Copy the checkpoint again from its origin, or use an earlier one. "
        "`jaxckpt verify` lists all the damage. With select=, jaxckpt.convert or a load gets the rest.",
        leaf=leaf,
        file=store.where(key),
    )
