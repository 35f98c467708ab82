"""From the path or URL that a user gives to the store that serves it."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import PurePath
from urllib.parse import unquote

from jaxckpt.options import Options
from jaxckpt.reporting.text import printable
from jaxckpt.storage.base import Store
from jaxckpt.storage.local import LocalStore

_REMOTE = ("s3", "gs", "az", "http", "https")
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_MANGLED = re.compile(rf"[/\\]({'|'.join(_REMOTE)}|hf):[/\\]", re.IGNORECASE)


def open_store(path: str | os.PathLike[str], options: Options) -> Store:
    """The store at `path`, which need not exist. The storage is not touched."""
    text = _text(path)
    url = _URL.fullmatch(text)
    if url is None:
        return _local(os.path.expanduser(text), options)
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file":
        return _local(_path_of_file_url(rest), options)
    if scheme == "hf":
        raise ValueError("hf:// is only for reading one checkpoint. Write to a folder, and upload that.")
    if scheme not in _REMOTE:
        raise ValueError(
            f"jaxckpt does not know {scheme}:// URLs. Use a local path, file://, s3://, gs://, az:// "
            "or, for reading, http(s):// or hf://."
        )
    if options.engine == "native":
        raise ValueError(f'The native engine serves only local paths, not {scheme}://. Use engine="auto".')
    from jaxckpt.storage.remote.store import open_remote

    return open_remote(scheme, rest, options)


def _text(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a PathLike, not a {type(path).__name__}.")
    # Some cloud path classes download the file when they are asked for `__fspath__`.
    text = str(path) if _URL.fullmatch(str(path)) else os.fsdecode(path)
    if not text:
        raise ValueError('path is empty. For the current directory, pass ".".')
    if "\0" in text:
        raise ValueError(f"path holds a null character: {printable(text)}")
    return text


def _path_of_file_url(rest: str) -> str:
    host, slash, path = rest.partition("/")
    if host not in ("", "localhost") or not slash:
        raise ValueError(f"file://{printable(rest)} is not a path on this host. Write file:///absolute/path.")
    path = unquote(path, errors="surrogateescape")
    return path if os.path.splitdrive(path)[0] else f"/{path}"


def _local(path: str, options: Options) -> Store:
    path = _absolute(path)
    if mangled := _MANGLED.search(path):  # or a run meant for a bucket would be lost with its machine
        raise ValueError(
            f"{printable(path)} is a local path, but looks like what pathlib.Path or os.path.abspath makes "
            f"of {mangled[1]}://.\nPass a URL as a str, unchanged. "
            f'If a folder really is named "{mangled[1]}:", rename it or go through a link to it.'
        )
    engine = "tensorstore"  # obstore does not sync files, so a folder has the default engine in its place
    if options.engine != "tensorstore":
        from jaxckpt.storage.native import available

        if available():
            engine = "native"
        elif options.engine == "native":
            raise ValueError(
                "The native engine is not built. "
                'Install a C compiler and reinstall jaxckpt, or use engine="auto".'
            )
    return LocalStore(path, engine, options)


def _absolute(path: str) -> str:
    # After a name, which may be a symbolic link, only the filesystem knows where ".." leads.
    if ".." in itertools.dropwhile("..".__eq__, PurePath(path).parts):
        return str(PurePath(path) if os.path.isabs(path) else PurePath(os.getcwd(), path))
    return os.path.abspath(path)
