"""A failure of the operating system, as an error that names the file and the remedy."""

from __future__ import annotations

import errno
import os

from jaxckpt.errors import StorageError

_PERMISSION = "Check the owner and permissions of it and of the folders above it."
_OPEN_FILES = "Raise the limit on open files (`ulimit -n`), or lower Options(threads=)."
_REMEDIES = {
    errno.ENOSPC: "The disk is full. Free some space, or save somewhere else.",
    errno.EDQUOT: "The disk quota is used up. Free some space, or ask for a larger quota.",
    errno.EFBIG: "The file is larger than the filesystem or `ulimit -f` allows.",
    errno.EACCES: _PERMISSION,
    errno.EPERM: _PERMISSION,
    errno.EROFS: "The filesystem is read-only. Save somewhere else, or mount it for writing.",
    errno.EMFILE: _OPEN_FILES,
    errno.ENFILE: _OPEN_FILES,
    errno.ENOTDIR: "A file is where a folder has to be. Choose another path.",
    errno.EEXIST: "Something else has that name, or the name of a folder above it. Choose another path.",
    errno.EISDIR: "A folder is where a file has to be. Choose another path.",
    errno.ENOENT: "A folder on the way to it is gone. Check that nothing else is deleting it.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.ELOOP: "Symbolic links on the way to it form a loop.",
    errno.ESTALE: "Another host replaced it, or the network filesystem was remounted. Try again.",
    errno.ENOMEM: "The host is out of memory. Lower Options(memory_limit=).",
    errno.EIO: "The disk or network filesystem failed. Check the system log.",
}


def storage_error(
    error: OSError, where: str, action: str, kind: type[StorageError] = StorageError
) -> StorageError:
    """The error for failing to `action` (such as "write") the file at `where`."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    remedy = _REMEDIES.get(error.errno or 0, "Check the storage, and try again.")
    return failure(where, action, cause, remedy, error.errno, kind)


def failure(
    where: str,
    action: str,
    cause: str,
    remedy: str,
    code: int | None = None,
    kind: type[StorageError] = StorageError,
) -> StorageError:
    """A `StorageError` in the form that they all have."""
    error = kind(
        f"Could not {action} {where}: {cause.rstrip('.')}.",
        remedy=remedy,
        file=where,
    )
    error.errno = code  # set apart, since OSError would print "[Errno n]" if it also had a strerror
    return error
