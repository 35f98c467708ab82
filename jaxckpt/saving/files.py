"""The `files` of a save: checks them at the call, and writes them inside the attempt."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from jaxckpt.errors import StorageError, UnsupportedTypeError
from jaxckpt.format import layout, manifest
from jaxckpt.format.chunks import BLOCK, block_crcs
from jaxckpt.format.manifest import FileRecord
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import printable, size_text
from jaxckpt.runtime.streaming import batched
from jaxckpt.saving.attempt import Output
from jaxckpt.storage.base import Store, Write
from jaxckpt.storage.local import failing
from jaxckpt.storage.side_files import SideFile, in_memory, on_disk

Files = Mapping[str, bytes | str | os.PathLike[str]]
_log = logging.getLogger("jaxckpt")
_LARGEST_BATCH = 2**24


def checked_files(files: Files | None) -> dict[str, SideFile]:
    """The argument `files`, with each folder replaced by the files in it. No file is read."""
    if files is None:
        return {}
    if not isinstance(files, Mapping) or not all(isinstance(name, str) for name in files):
        raise TypeError('files must map names to contents, such as {"config.json": text}.')
    found: list[tuple[str, SideFile]] = []
    for name, content in files.items():
        check_names([name])
        if isinstance(content, str):
            found.append((name, in_memory(content.encode(errors="surrogateescape"))))
        elif isinstance(content, bytes | bytearray | memoryview):
            found.append((name, in_memory(bytes(content))))
        elif isinstance(content, os.PathLike):
            inside = list(_walk(name, _local_path(name, content), ()))
            if not inside:
                _log.warning("The folder given as files[%r] holds no file, so nothing of it is saved.", name)
            found += inside
        else:
            raise UnsupportedTypeError(
                f"files[{name!r}] is a {type(content).__name__}.",
                remedy="Pass bytes, text, or the pathlib.Path of a file or folder.",
            )
    check_names(name for name, _ in found)
    return dict(found)


def check_names(names: Iterable[str]) -> None:
    try:
        manifest.check_names(names)
    except ValueError as error:
        raise ValueError(
            f'In `files`, {error}.\nGive each file its own relative name, such as "tokenizer/vocab.json".'
        ) from None


def check_sizes(files: Mapping[str, SideFile], store: Store) -> None:
    for name, file in files.items():
        if file.size > (most := store.largest_file):
            raise UnsupportedTypeError(
                f"The file {name!r} has {size_text(file.size)}, and the {store.engine} engine can upload "
                f"{size_text(most)} within the memory limit.",
                remedy="Raise Options(memory_limit=...).",
                file=file.where,
            )


def write_files(output: Output, files: Mapping[str, SideFile]) -> dict[str, FileRecord]:
    """Write and sync each file. Small ones go together, and a large one is streamed."""
    if not files:
        return {}
    store, queue, attempt, operation = output.store, output.queue, output.attempt, output.operation
    output.keys += [layout.file_key(attempt, name) for name in files]
    index, names = layout.files_index(attempt), json.dumps(list(files)).encode()
    queue.write([Write(index, [names])]).result()
    store.sync([index])  # or what a crash leaves could not be told from a user's files
    crcs: dict[str, bytes] = {}
    most = max(min(store.window // 2, _LARGEST_BATCH), BLOCK)
    try:
        for batch, nbytes in batched(files, lambda name: files[name].size, most):
            keys = [layout.file_key(attempt, name) for name in batch]
            if nbytes > most:
                crcs[batch[0]] = _stream(store, keys[0], files[batch[0]], operation)
            else:
                jobs = [Write(key, [b"".join(files[name].parts())], True) for key, name in zip(keys, batch)]
                crcs.update(zip(batch, queue.write(jobs).result()))
                operation.advance(nbytes)
    finally:
        with contextlib.suppress(StorageError):  # another writer may have removed the attempt meanwhile
            store.put(index, names)
    return {name: FileRecord(file.size, crcs[name]) for name, file in files.items()}


def _stream(store: Store, key: str, file: SideFile, operation: Operation) -> bytes:
    crcs = []

    def parts() -> Iterator[bytes]:
        for part in file.parts():
            crcs.append(block_crcs(part))
            yield part
            operation.advance(len(part))

    if not store.create(key, parts()):
        raise StorageError(f"{store.where(key)} appeared during the save.", file=store.where(key))
    return b"".join(crcs)


def _local_path(name: str, path: os.PathLike[str]) -> str:
    if "://" in str(path):
        raise ValueError(f"files[{name!r}] is a URL, and only local paths are taken in. Pass its bytes.")
    return os.path.join(os.getcwd(), os.path.expanduser(os.fsdecode(path)))


def _walk(name: str, path: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, SideFile]]:
    """Links are followed, as a model hub's cache is made of them."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"{printable(path)}, which `files` would save as {name!r}, does not exist."
        ) from None
    identity = status.st_dev, status.st_ino
    if stat.S_ISREG(status.st_mode):
        with failing(path, "read"):
            open(path, "rb").close()
        yield name, on_disk(path, status)
    elif stat.S_ISDIR(status.st_mode) and identity not in above:
        for child in sorted(os.listdir(path)):
            yield from _walk(f"{name}/{child}", os.path.join(path, child), (*above, identity))
    else:
        what = "a link to a folder above it" if identity in above else "neither a file nor a folder"
        raise UnsupportedTypeError(
            f"{path}, which `files` would save as {name!r}, is {what}.",
            remedy="Leave it out.",
            file=path,
        )
