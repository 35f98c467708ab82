"""The extension module built from native/."""

from collections.abc import Sequence
from typing import Any, NewType, final

Ticket = NewType("Ticket", object)

@final
class Queue:
    """Threads that run jobs on the files below `root`. A malformed job raises before its batch starts."""

    def __new__(cls, root: str, threads: int, direct: int) -> Queue: ...
    def write(self, jobs: Sequence[tuple[Any, ...]], /) -> Ticket: ...
    def read(self, jobs: Sequence[tuple[Any, ...]], /) -> Ticket: ...
    def sync(self, folders: Sequence[str], /) -> Ticket: ...
    def wait(self, ticket: Ticket, /) -> tuple[int, int, int, Any]:
        """The fields of `struct outcome` in native/pool.h, then the CRCs of a write or None."""

    def moved(self) -> int: ...
    def close(self) -> None: ...

def crc32c_by_variant(data: Any, start: int = 0, /) -> dict[str, int]:
    """The CRC of `data` by each variant that this CPU runs. The engine uses the first."""

def block_crcs(data: Any, /) -> bytes:
    """As in jaxckpt.format.chunks, but without the GIL."""

def check_part(part: Any, pattern: tuple[int, int, int] | None, copy: Any = ..., /) -> tuple[bytes, bool]:
    """As `numpy_check_part` in jaxckpt.storage.python_queue, but in one pass and without the GIL."""

def split(block: Any, planes: Any, width: int, gap: int, pattern: tuple[int, int, int] | None, /) -> bool:
    """As `numpy_split` in jaxckpt.format.compression."""

def join(planes: list[Any], block: Any, /) -> None:
    """As `numpy_join` there."""

def huffman(plane: Any, frame: Any, /) -> int:
    """Put a zstd frame of `plane` in `frame`, and return its length. 0 leaves the plane to libzstd."""
