"""A folder on a local or network filesystem."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.runtime import memory
from jaxckpt.storage.base import Bytes, Entry, NotDurableError, Queue
from jaxckpt.storage.failures import failure, storage_error

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK, errno.EINVAL}
_NO_RENAME = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NO_FULL_SYNC = {errno.ENOTSUP, errno.ENOTTY, errno.EINVAL}
_NO_FOLDER_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
NO_SPACE = {errno.ENOSPC, errno.EDQUOT}
_NOT_OURS_TO_SYNC = {errno.EACCES, errno.EPERM, errno.EROFS}
_FOLDER_STAYS = {errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY}
_WRITE_BEHIND = 2**24


@dataclass(frozen=True)
class LocalStore:
    """A `Store` at an absolute path. Only its queue depends on the engine."""

    url: str
    engine: str
    options: Options
    cheap_requests = renames = True
    largest_pack = 2**28
    largest_file = 2**63

    @property
    def window(self) -> int:
        return memory.window(self.options)

    def is_link(self, key: str) -> bool:
        return os.path.islink(self.where(key))

    def is_folder(self, key: str) -> bool:
        return os.path.isdir(self.where(key))

    def child(self, key: str) -> LocalStore:
        return LocalStore(self.where(key), self.engine, self.options)

    def above(self) -> LocalStore:
        return LocalStore(os.path.dirname(self.url), self.engine, self.options)

    def where(self, key: str) -> str:
        key = key.strip("/")
        return os.path.join(self.url, key.replace("/", os.sep)) if key else self.url

    def exists(self, key: str) -> bool:
        return self.size(key) is not None

    def size(self, key: str) -> int | None:
        return (self.entry(key) or Entry()).size

    def entry(self, key: str) -> Entry | None:
        path = self.where(key)
        with failing(path, "read"), contextlib.suppress(*_ABSENT):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                return Entry(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")
        return None

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if not self.exists(key):  # a FIFO or a device is no file, and could block for ever
            return None
        path = self.where(key)
        with failing(path, "read"), contextlib.suppress(*_ABSENT), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # of the file that is open, in case it was just replaced
            stop = size if stop is None else min(stop, size)
            if start >= stop:
                return b""
            file.seek(start)
            return file.read(stop - start)
        return None

    def list(
        self, key: str = "", depth: int | None = None, progress: Callable[[], None] | None = None
    ) -> Sequence[str]:
        top = self.where(key)
        names = []
        folders = [("", 1)]
        while folders:
            if progress:
                progress()
            folder, level = folders.pop()
            path = os.path.join(top, folder) if folder else top
            with failing(path, "list"), contextlib.suppress(*_ABSENT), os.scandir(path) as entries:
                for entry in entries:
                    link = entry.is_symlink()
                    if not (os.path.isdir(entry) if link else entry.is_dir()):
                        names.append(folder + entry.name)
                        continue
                    names.append(f"{folder}{entry.name}/")
                    if not link if depth is None else level < depth:
                        folders.append((names[-1], level + 1))
        return sorted(names)

    def entries(
        self, key: str = "", depth: int | None = None, *, progress: Callable[[], None] | None = None
    ) -> Mapping[str, Entry]:
        return dict.fromkeys(self.list(key, depth, progress), Entry())

    def queue(self) -> Queue:
        if self.engine == "native":
            from jaxckpt.storage.native import NativeQueue

            return NativeQueue(self, self.url, self.options)
        from jaxckpt.storage.driver import FileDriver
        from jaxckpt.storage.python_queue import PythonQueue

        return PythonQueue(self, FileDriver(self, self.options), self.window)

    def sync(self, keys: Sequence[str]) -> None:
        folders = {""}
        for key in keys:
            while (key := key.rpartition("/")[0]) not in folders:
                folders.add(key)
        paths = [self.where(folder) for folder in sorted(folders, reverse=True)]
        if self.engine == "native" and len(paths) > 2:  # for fewer, starting threads costs more than it saves
            from jaxckpt.storage.native import sync_folders

            sync_folders(paths)
        else:
            for path in paths:
                with failing(path, "sync"):
                    _sync_folder(path)
        _sync_ancestors(self.url)

    def free_space(self) -> int | None:
        with contextlib.suppress(OSError, AttributeError):  # a system may lack statvfs
            return shutil.disk_usage(self.url).free
        return None

    def put(self, key: str, data: bytes, *, staging: str | None = None) -> None:
        path, staged = self.where(key), self.where(staging or key)
        try:
            _write_new(staged, data)
        except StorageError as error:
            if error.errno not in (errno.ENOENT, errno.EEXIST):
                raise
            _write_new(staged, data)  # another writer removed the folder while it was empty
        if staging:
            try:
                os.replace(staged, path)
            except OSError as error:
                if error.errno not in _NO_RENAME:
                    raise storage_error(error, path, "write") from error
                cause = "The filesystem cannot rename a file, so nothing can be committed on it in one step"
                remedy = "If it is a mounted bucket, such as Mountpoint for S3, save to the bucket's own URL."
                raise failure(self.url, "save to", cause, remedy, error.errno) from error

    def duplicate(self, pairs: Sequence[tuple[str, str]], progress: Callable[[], None]) -> Sequence[bool]:
        def link(key: str, new_key: str) -> bool:
            path, new_path = self.where(key), self.where(new_key)
            progress()
            with contextlib.suppress(OSError), open(path, "rb") as file:
                sync_file(file.fileno())  # its writer may have been killed just before that
                os.makedirs(os.path.dirname(new_path), exist_ok=True)
                os.link(os.path.realpath(path), new_path)
                return True
            # NFS can lose the reply to a link that it made, and writing there would change the original.
            self.delete([new_key])
            return False

        return [link(*pair) for pair in pairs]

    def withdraw(self, key: str, *, staging: str, ready: Callable[[], bool]) -> bool:
        path, staged = self.where(key), self.where(staging)
        folder = os.path.dirname(staged)
        moves = not os.path.islink(os.path.dirname(folder))
        try:
            if moves:
                os.mkdir(folder)
        except OSError as error:
            moves = isinstance(error, FileExistsError)
        try:
            if not ready():
                return False
            with failing(path, "delete"):
                try:
                    if moves:
                        os.replace(path, staged)
                        return True
                except FileNotFoundError:
                    return False
                except OSError as error:
                    if error.errno not in NO_SPACE | _NO_RENAME:
                        raise
            self.delete([key])
            return True
        finally:
            with contextlib.suppress(StorageError):
                self.delete([staging.rpartition("/")[0] + "/"])

    def publish(
        self, key: str, data: bytes, *, staging: str, replace: bool, ready: Callable[[], None] | None = None
    ) -> bool:
        return self._publish(self.where(key), self.where(staging), [data], replace, ready)

    def create(self, key: str, parts: Iterable[Bytes | bytes], *, replace: bool = False) -> bool:
        folder, name = os.path.split(path := self.where(key))
        staged = os.path.join(folder, f"{name[:40]}.{os.urandom(6).hex()}.partial")
        created = self._publish(path, staged, parts, replace, None)
        _sync_ancestors(folder)
        return created

    @staticmethod
    def _publish(
        path: str,
        staged: str,
        parts: Iterable[Bytes | bytes],
        replace: bool,
        ready: Callable[[], None] | None,
    ) -> bool:
        folder = os.path.dirname(path)
        new = [name for name in {folder, os.path.dirname(staged)} if not os.path.isdir(name)]
        try:
            for name in new:
                _make_folder(name)
            _write_synced(staged, parts)
            if new:
                _sync_ancestors(folder)
            if ready:
                ready()
            with failing(path, "write"):
                if replace:
                    os.replace(staged, path)
                elif not _create_file(staged, path):
                    return False
        finally:
            with contextlib.suppress(OSError):
                os.unlink(staged)
        try:
            _sync_folder(folder)
        except OSError as error:
            raise storage_error(error, folder, "sync", NotDurableError) from error
        return True

    def delete(self, keys: Sequence[str], *, ordered: bool = True) -> None:
        @functools.cache
        def inside(folder: str) -> bool:
            return not folder or (
                os.path.basename(folder) != ".."
                and inside(folder.rpartition("/")[0])
                and not os.path.islink(self.where(folder))
            )

        for key in keys:
            if not inside(key.strip("/").rpartition("/")[0]):
                continue
            path = self.where(key)
            with failing(path, "delete"), contextlib.suppress(*_ABSENT):
                if key.endswith("/"):
                    _remove_if_empty(path)
                else:
                    os.unlink(path)


@contextlib.contextmanager
def failing(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(error, path, action) from error


def sync_file(descriptor: int) -> None:
    """Put a file or folder on the medium. On macOS, `fsync` stops at the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NO_FULL_SYNC:  # a sync that failed must not be tried again
                raise
    os.fsync(descriptor)


def _make_folder(path: str) -> None:
    """A failure's `file` is the folder in which the next could not be made."""
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        above = os.path.dirname(error.filename or path)
        raise storage_error(error, above, f"create {os.path.relpath(path, above)} in") from error


def _write_new(path: str, data: bytes) -> None:
    _make_folder(os.path.dirname(path))
    with failing(path, "write"), contextlib.suppress(FileExistsError), open(path, "xb") as file:
        file.write(data)


def _write_synced(path: str, parts: Iterable[Bytes | bytes]) -> None:
    with failing(path, "write"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # one left by a crash may be a hard link to the published file
        file = open(path, "xb")  # noqa: SIM115 - an error from `parts` is not a failed write
    try:
        started = 0
        for part in parts:
            with failing(path, "write"):
                file.write(memoryview(part))  # type: ignore[arg-type]
                if (behind := file.tell() - started) >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                    # This starts the disk on these bytes, which it would otherwise leave until the sync.
                    os.posix_fadvise(file.fileno(), started, behind, os.POSIX_FADV_DONTNEED)
                    started += behind
        with failing(path, "write"):
            file.flush()
            sync_file(file.fileno())
            file.close()
    finally:
        with contextlib.suppress(OSError):
            file.close()


def _create_file(staged: str, path: str) -> bool:
    """Give the staged file the name `path`, unless that is taken."""
    try:
        os.link(staged, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        try:
            os.lstat(path)
        except FileNotFoundError:
            os.replace(staged, path)
        else:
            return False
    return True


def _remove_if_empty(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError as error:
        # Permission is checked before emptiness, so a full folder can give either error.
        if error.errno not in _FOLDER_STAYS and not os.path.islink(path) and not os.listdir(path):
            raise


def _sync_folder(path: str | Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            raise
    finally:
        os.close(descriptor)


def _sync_ancestors(path: str) -> None:
    """Sync the folders above `path` on its filesystem.

    Any may be new, made by this process, another, or a save that crashed. An unchanged one is cheap.
    """
    with failing(path, "sync"):
        device = os.stat(path).st_dev
    for folder in Path(os.path.realpath(path)).parents:
        try:
            if os.stat(folder).st_dev != device:
                return
            _sync_folder(folder)
        except OSError as error:
            if error.errno not in _NOT_OURS_TO_SYNC:
                raise storage_error(error, str(folder), "sync") from error
