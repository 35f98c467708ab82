"""Downloads the files of one checkpoint from the Hugging Face hub into the local cache."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from jaxckpt.errors import CheckpointError, CheckpointNotFoundError, StorageError
from jaxckpt.format import layout
from jaxckpt.format.manifest import attempt_of
from jaxckpt.format.paths import joined
from jaxckpt.options import Options
from jaxckpt.reporting import events
from jaxckpt.reporting.text import printable, some
from jaxckpt.runtime.workers import Workers
from jaxckpt.sources.names import (
    FLAX_USUAL,
    OPENED_BY_PATH,
    PICKLES,
    UNREAD_WEIGHTS,
    folder_format,
    is_index,
    safetensors_entries,
)
from jaxckpt.sources.sharded import read_index, same_series
from jaxckpt.sources.untrusted import NEVER_OPENED
from jaxckpt.storage.locate import open_store

_URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*?))?/*", re.I | re.S)
_OTHER_WEIGHTS = (*UNREAD_WEIGHTS, *OPENED_BY_PATH, ".safetensors", ".onnx", ".onnx_data", ".tflite")
_DOWNLOADS = 8
_LOG_IN = "Check its name. For a private or gated model, get access, and run `hf auth login` or set HF_TOKEN."


class HubPath(NamedTuple):
    url: str
    repo: str
    revision: str | None
    path: str


def hub_path(url: str) -> HubPath:
    found = _URL.fullmatch(url)
    if not found or (found[3] and {"", ".", ".."} & set(found[3].split("/"))):
        raise ValueError(f"{printable(url)} is not of the form hf://owner/name[@revision][/path].")
    return HubPath(url, found[1], found[2] and unquote(found[2]), found[3] or "")


def download(place: HubPath, options: Options) -> str:
    """The local path that stands for `place`. What is in the cache is not fetched again."""
    with events.waiting("the Hugging Face hub"):
        repo = _Repo(place, options)
        names, at = repo.names(), place.path
        # The rest of a path that the repository does not have may be a subtree.
        while at and not any(name == at or name.startswith(f"{at}/") for name in names):
            at = at.rpartition("/")[0]
        entry, files = (at, [at]) if at in names else _checkpoint_in(place, at, names)
        repo.fetch(files)
        folder, last = os.path.dirname(files[0]), os.path.basename(files[0])
        if last == layout.MANIFEST:
            attempt = attempt_of(Path(repo.folder, files[0]).read_bytes())
            data = posixpath.join(folder, layout.data_folder(attempt or "") + "/")
            repo.fetch([name for name in names if name.startswith(data)])
        elif is_index(last):
            shards = set(read_index(open_store(repo.folder, options), entry).values())
            wanted = {posixpath.join(folder, file) for file in shards | same_series(shards)}
            repo.fetch(sorted(wanted.intersection(names)))
    return os.path.join(repo.folder, entry, place.path[len(at) :].lstrip("/"))


def _checkpoint_in(place: HubPath, folder: str, names: Sequence[str]) -> tuple[str, list[str]]:
    """What to open in a folder of the repository, and the files to begin with."""
    prefix = posixpath.join(folder, "")
    below = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    top, found = [name for name in below if "/" not in name], folder_format(below)
    if found == "jaxckpt":
        return folder, [prefix + layout.MANIFEST]
    # A repository often has one model in several formats, and safetensors is the most usual.
    entries = safetensors_entries(top)
    if found == "orbax" and not entries:
        return folder, [prefix + name for name in below if not name.lower().endswith(_OTHER_WEIGHTS)]
    entries = entries or [name for name in FLAX_USUAL if name in top][:1]
    entries = entries or [name for name in top if name.lower().endswith(OPENED_BY_PATH)]
    if len(entries) == 1:
        return prefix + entries[0], [prefix + entries[0]]
    url = place.url
    if entries:
        raise CheckpointNotFoundError(
            f"{url} holds several checkpoints: {some(entries)}.", remedy="Add one to the URL."
        )
    held = sorted({name.partition("/")[0] for name in below})
    pickled = any(name.lower().endswith(PICKLES) for name in top)
    raise CheckpointNotFoundError(
        f"There is no checkpoint that jaxckpt reads at {url}. "
        f"{joined(place.repo, folder)} holds {some(held, 20) or 'nothing'}.",
        remedy=NEVER_OPENED if pickled else "Check the path, or add the checkpoint's folder to the URL.",
    )


class _Repo:
    """One commit of a repository: the one that the revision stands for when it is listed."""

    def __init__(self, place: HubPath, options: Options) -> None:
        try:
            import huggingface_hub
        except ImportError as error:
            raise CheckpointError(
                "hf:// needs the package huggingface_hub.", remedy="Run `pip install 'jaxckpt[hf]'`."
            ) from error
        self._hub: Any = huggingface_hub
        self._place, self._options = place, options
        self.folder, self.moved, self._commit = "", 0, ""
        events.count_moved(self)

    def names(self) -> list[str]:
        repo, revision = self._place.repo, self._place.revision
        try:
            with self._failing():
                # The files that come with a model's description are not all of a large repository's.
                self._commit = self._hub.model_info(repo, revision=revision).sha
                tree = self._hub.list_repo_tree(repo, revision=self._commit, recursive=True)
                return [entry.path for entry in tree if not isinstance(entry, self._hub.RepoFolder)]
        except StorageError as error:  # offline, the cache is all there is
            try:
                cached = self._hub.snapshot_download(
                    repo, revision=revision, local_files_only=True, allow_patterns=[]
                )
            except FileNotFoundError:
                raise error from error.__cause__
        return [path.relative_to(cached).as_posix() for path in Path(cached).rglob("*") if path.is_file()]

    def fetch(self, names: Sequence[str]) -> None:
        if not self.folder:
            # Asking by the revision's name records its commit, for use offline. It may have just moved.
            folder = Path(self._fetch(names[0], self._place.revision)).parents[names[0].count("/")]
            self.folder = str(folder.with_name(self._commit or folder.name))
        with contextlib.closing(Workers(self._options.threads or _DOWNLOADS)) as workers:
            for started in [
                workers.submit(self._fetch, name, os.path.basename(self.folder)) for name in names
            ]:
                started.result()

    def _fetch(self, name: str, revision: str | None) -> str:
        from tqdm.auto import tqdm

        repo, shown = self, self._options.progress

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **settings: Any) -> None:
                settings.pop("name", None)
                super().__init__(*args, **settings | {"disable": None if shown is None else not shown})

            def update(self, n: float | None = 1) -> None:
                repo.moved += int(n or 0)
                super().update(n)

        with self._failing():
            return str(self._hub.hf_hub_download(self._place.repo, name, revision=revision, tqdm_class=Bar))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        from huggingface_hub import errors

        place, url = self._place, self._place.url
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise CheckpointNotFoundError(
                f"{place.repo} has no revision {place.revision!r} on the Hugging Face hub.",
                remedy="Name a branch, a tag or a commit, or leave it out.",
            ) from error
        except errors.HFValidationError:
            raise
        except Exception as error:  # its HTTP library's errors have no base in common with its own
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == 404:
                raise CheckpointNotFoundError(
                    f"The Hugging Face hub has no {url}.", remedy=_LOG_IN
                ) from error
            if status in (401, 403):
                raise StorageError(
                    f"The Hugging Face hub refused {url} ({status}).", remedy=_LOG_IN
                ) from error
            raise StorageError(
                f"Could not download {url}: {str(error) or type(error).__name__}",
                remedy="Check the connection, HF_HUB_OFFLINE, and the free space of the hub's cache.",
            ) from error
