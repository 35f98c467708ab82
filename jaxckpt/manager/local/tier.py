"""What a manager asks of its local tier."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.manager import directory, resuming
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.loading import open_local
from jaxckpt.manager.local.run_file import begin_run, find_run
from jaxckpt.manager.local.saving import LocalAttempt
from jaxckpt.manager.local.steps import LocalStep
from jaxckpt.manager.local.survey import Found, on_this_host, survey
from jaxckpt.manager.local.uploads import Uploads
from jaxckpt.manager.resuming import Resumed
from jaxckpt.manager.retention import Retention
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup, together
from jaxckpt.reporting.text import printable
from jaxckpt.saving.api import MakeAttempt
from jaxckpt.sources.base import Source
from jaxckpt.storage.locate import open_store
from jaxckpt.tree import stateful

_log = logging.getLogger("jaxckpt")
Load = Callable[[str, Source | None], Any]  # from the name of a step's folder, and the step if it is open


class LocalTier:
    def __init__(self, local: str | os.PathLike[str], retention: Retention, options: Options) -> None:
        is_url = "://" in str(local) and not str(local).startswith("file://")
        if is_url or not isinstance(local, str | os.PathLike):
            raise ValueError(
                f"local must be a folder on this host, such as a RAM disk, not {printable(str(local))}."
            )
        self._root = open_store(local, options)
        self._retention, self._store, self._options = retention, retention.store, options
        self.uploads: Uploads | None = None  # once the run is known
        self._swept = self._resumed = False

    def attempts(self, number: int, metrics: Mapping[str, float], may_exist: bool) -> MakeAttempt:
        """Before a save, on every process. It waits while too many steps have yet to be uploaded."""
        if not self._swept:
            with together(self._options) as group:
                self._open(group, create=True)
                self._sweep(group)
        assert self.uploads is not None
        self.uploads.make_room()
        return functools.partial(LocalAttempt, self.uploads, number, metrics, may_exist)

    def resume(self, load: Load, fallback: bool, options: Options, group: ProcessGroup) -> Resumed:
        """The newest step that is whole in the local folders, the directory, or both together."""
        store = self._store
        if not self._open(group, create=False):
            return resuming.resume(store, lambda name: load(name, None), fallback, group)
        uploads = self.uploads
        assert uploads is not None
        steps, existing, top, busy = survey(store, uploads.run, group)

        def load_local(found: Found, step: LocalStep, name: str) -> Any:
            _log.info(
                "Reading step %d from the hosts' local folders, here %s",
                found.number,
                uploads.run.url,
            )
            tree = load(name, open_local(store.child(name), uploads.run, found, step, options, group))
            if not found.committed:
                _check_side_files(step, uploads)
            return tree

        def load_committed(name: str) -> Any:
            pairs = [(f, step) for f, step in steps if f.committed and str(f.number) == name]
            return load_local(*pairs[0], name) if pairs else load(name, None)

        waiting = [(found, step) for found, step in steps if not found.committed]

        def newest_waiting(least: int) -> Resumed | None:
            """Those that turn out to be damaged leave `waiting`."""
            for found, step in sorted(waiting, key=lambda pair: pair[0][:2], reverse=True):
                if (number := found.number) < least:
                    break
                with stateful.deferred() as changes:
                    read = functools.partial(load_local, found, step)
                    tree, why = resuming.load_everywhere(store, number, str(number), read, group)
                if why is None:
                    stateful.apply(changes)
                    return Resumed(tree, number, existing, ())
                _log.warning(
                    "Step %d never reached %s, and its local files are damaged. %s",
                    number, store.url, why,
                )  # fmt: skip
                waiting.remove((found, step))
            return None

        resumed = newest_waiting(top)
        while resumed is None:
            resumed = resuming.resume(store, load_committed, fallback, group)
            if (number := resumed.step) is not None and any(found.number >= number for found, _ in waiting):
                # It fell back past a local step, which an earlier job saved after it had fallen back too.
                damaged, resumed = resumed.damaged, None  # which frees the tree
                resumed = (local := newest_waiting(number)) and local._replace(damaged=damaged)
        usable = [(found, step) for found, step in steps if found.committed or (found, step) in waiting]
        kept = [step for found, step in usable if found.number == resumed.step]
        # Jobs on different hosts may each have left an attempt of one step. The last is the one that counts.
        last = {step.number: step for _, step in waiting}
        top = -1 if resumed.step is None else resumed.step
        earlier = [step for _, step in waiting if step is last[step.number] and step.number <= top]
        uploads.adopt(kept[-1] if kept else None, earlier, start=not busy)
        self._swept, self._resumed = False, True
        return resumed._replace(existing=[*resumed.existing, *[step.number for step in earlier]])

    def _open(self, group: ProcessGroup, *, create: bool) -> bool:
        """Find the run's folder. False if it has none."""

        def find(_: object) -> tuple[str, str] | None:
            run = begin_run(self._store) if create else find_run(self._store)
            return run and (run.folder, os.urandom(8).hex())

        if (agreed := group.agree(None, find)) is None:
            return False
        folder, channel = agreed
        run = self._root.child(folder)
        if self.uploads is None or self.uploads.run.url != run.url:
            self.uploads = Uploads(self._retention, run, f"upload-{channel}", self._options)
        return True

    def _sweep(self, group: ProcessGroup) -> None:
        """Remove what earlier jobs of this run left, except the steps that `resume` took on."""
        uploads = self.uploads
        assert uploads is not None
        here = on_this_host(uploads.run)
        stale = [folder for folder in here if not uploads.holds(folder.attempt)]
        if not (self._resumed or group.index) and (finished := [f.step for f in stale if here[f]]):
            latest = next(directory.newest_first(self._store, directory.entries(self._store)), None)
            if latest is None or latest.number < max(finished):
                _log.warning(
                    "Dropping step %d from %s. It was never uploaded, and this job saves without `resume`.",
                    max(finished), uploads.run.url,
                )  # fmt: skip
        # All list before any saves, since the processes of one host may share the folder.
        group.agree(None, lambda _: None)
        folders.remove(uploads.run, stale)
        self._swept = True


def _check_side_files(step: LocalStep, uploads: Uploads) -> None:
    """A load reads none, and a step that has lost one could not be uploaded."""
    try:
        for saved in step.held:
            for file in saved.stored(uploads.run).side_files().values() if saved.portion.files else ():
                for _ in file.parts():
                    pass
    except StorageError as error:
        raise CorruptCheckpointError(error.problem, file=error.file) from error
