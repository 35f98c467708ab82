"""What a manager asks of its local tier."""

from __future__ import annotations

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import CorruptCheckpointError, StorageError
from jaxckpt.format import layout
from jaxckpt.manager import directory, record
from jaxckpt.manager.local import folders
from jaxckpt.manager.local.folders import Folder, LocalStep
from jaxckpt.manager.local.reading import open_local
from jaxckpt.manager.local.saving import Begun, with_replicas, write_locally
from jaxckpt.manager.local.survey import Found, survey
from jaxckpt.manager.local.uploads import Admission, Uploads
from jaxckpt.manager.resuming import Load, Local
from jaxckpt.manager.steps import StepWriter
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup, together
from jaxckpt.reporting.text import printable
from jaxckpt.saving.merge import nonfinite_count
from jaxckpt.saving.save import Save
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store
from jaxckpt.storage.locate import open_store

_log = logging.getLogger("jaxckpt")


def local_store(local: str | os.PathLike[str] | None, options: Options) -> Store | None:
    """The manager's argument, checked."""
    if local is None:
        return None
    is_url = "://" in str(local) and not str(local).startswith("file://")
    if is_url or not isinstance(local, str | os.PathLike):
        raise ValueError(
            f"local must be a folder on this host, such as a RAM disk, not {printable(str(local))}."
        )
    return open_store(local, options)


class Resumed(NamedTuple):
    """A step that `resume` took from the local folders, and that had yet to be uploaded."""

    number: int
    attempt: str
    metadata: Any
    metrics: Mapping[str, float]


class LocalTier:
    def __init__(self, root: Store, writer: StepWriter, options: Options) -> None:
        self._root, self._writer, self._store, self._options = root, writer, writer.store, options
        self.uploads: Uploads | None = None  # once the run is known
        self.resumed: Resumed | None = None
        self.left_waiting = False  # `resume` saw steps that have yet to be uploaded
        self._trains = False  # it has taken over in order to save
        self.surveyed = False
        self._damaged: set[str] = set()
        self._lock: folders.Lock | None = None

    def prepare(self, save: Save) -> Callable[[], None]:
        """Before the snapshot. The result puts `save` back as it was, for writing it to the directory."""
        assert self.uploads is not None
        plan, operation = save.plan, save.operation
        save.plan, save.staging.keep, operation.url = with_replicas(plan), True, self.uploads.run.url

        def restore() -> None:
            save.plan, operation.url, operation.total, operation.done = plan, save.store.url, plan.nbytes, 0

        return restore

    def write(self, save: Save, number: int, overwrite: bool, metrics: Mapping[str, float]) -> bool:
        """Write a step here and queue its upload. False if any process could not, once no upload is left."""
        uploads, group, plan = self.uploads, save.group, save.plan
        assert uploads is not None

        def begin(packs: Sequence[int]) -> Begun:
            return Begun(layout.new_attempt(), min(packs), metrics, bool(plan.side_files))

        def decide(found: Sequence[Any]) -> Admission:
            if None in found:
                return uploads.decide(step, None)
            group.seal()
            return uploads.decide(step, nonfinite_count(plan.shared, found))

        save.operation.emit("begin")
        begun = Begun(*group.agree(plan.largest_pack, begin))
        folder = Folder(number, begun.attempt, group.index)
        uploads.offer(step := LocalStep(number, begun.attempt, metrics, overwrite, [folder]))
        try:
            nonfinite = None
            if saved := self._written(save, folder, begun, overwrite):
                blocked = save.blocked or time.perf_counter() - save.began
                uploads.offer(step := saved.as_step(save.began, blocked))
                nonfinite = [array for _, portion in step.held for array in portion.chunks["nonfinite"]]
            save.operation.emit("gather")
            decision = Admission(*group.agree(nonfinite, decide))
        except BaseException as error:
            if group.fail(error):
                uploads.withdraw(step)
            raise
        uploads.admit(step, decision)
        if decision.whole:
            save.operation.committed = sum([array.info.nbytes for array in plan.arrays])
        else:
            uploads.wait()
            if uploads.numbers:  # they would count as overtaken, so raise what has stopped them
                uploads.finish(restart=False)
        return decision.whole

    def take_over(self, *, to_save: bool) -> list[int]:
        """On every process: upload what an earlier job left, unless another job is at work on these hosts.

        Only a manager that is going `to_save` removes the rest, and it waits for another job's uploads.
        Returns the steps that were waiting.
        """
        if self._trains:
            return []
        if self.uploads:
            self.uploads.wait()
        self.let_go()  # before the processes meet, so that none takes another's lock for another job's
        deadline = time.monotonic() + self._options.timeout
        with together(self._options) as group:
            if not (uploads := self._open(group, create=to_save)):
                return []
            while True:
                if not (busy := group.agree(folders.is_locked(uploads.run), any)):
                    self._lock = folders.Lock(
                        uploads.run, create=to_save
                    )  # before a job that starts can save
                found, here = survey(self._store, uploads.run, group, warn=not (busy or self.surveyed))
                steps = [step for at, step in found if at.attempt not in self._damaged]
                waiting = [step for at, step in found if step in steps and not at.committed]
                if not (busy and waiting and to_save):
                    break
                time.sleep(min(1, self._options.timeout / 10))
                if group.agree(None, lambda _: time.monotonic() > deadline):
                    raise commit.other_writer(uploads.run, f"has yet to upload step {waiting[-1].number}")
            if busy and to_save:
                self._lock = folders.Lock(uploads.run)
            # All have listed before any saves, since the processes of one host may share the folder.
            group.agree(None, lambda _: None)
        if not busy:
            kept = {step.attempt for step in [*waiting, *steps[-1:]]}
            folders.remove(uploads.run, [folder for folder in here if to_save and folder.attempt not in kept])
            uploads.adopt(waiting, steps[-1] if steps else None)
            self.resumed = None
        self._trains, self.left_waiting, self.surveyed = to_save, False, True
        return [step.number for step in waiting]

    def let_go(self, *, even_if_training: bool = True) -> None:
        """Let another job upload from the local folders."""
        if self._lock and (even_if_training or not self._trains):
            self._lock.release()
            self._lock, self._trains = None, False

    def for_resume(self, load: Load, options: Options) -> Local | None:
        """On every process: the steps that the hosts' folders hold. It writes nothing."""
        with together(options) as group:
            if not (uploads := self._open(group, create=False)):
                return None
            found, _ = survey(self._store, uploads.run, group, warn=True)
        self.surveyed, self.resumed = True, None
        waiting = {at.number: (at, step) for at, step in found if not at.committed}
        committed = {str(at.number): (at, step) for at, step in found if at.committed}
        self.left_waiting = bool(waiting) and not self._trains

        def read(at: Found, step: LocalStep, group: ProcessGroup) -> Any:
            _log.info("Reading step %d from the hosts' local folders, here %s", at.number, uploads.run.url)
            name = str(at.number)
            source, metrics = open_local(self._store.child(name), uploads.run, at, step, options, group)
            tree = load(name, source)
            if source and not at.committed:
                _check_side_files(step, uploads.run)
                self.resumed = Resumed(at.number, at.attempt, source.metadata, metrics)
            return tree

        def load_committed(group: ProcessGroup, name: str) -> Any:
            return read(*committed[name], group) if name in committed else load(name, None)

        def pass_over(number: int) -> None:
            self._damaged.add(waiting[number][0].attempt)
            self.resumed = None

        return Local(
            list(waiting), lambda group, name: read(*waiting[int(name)], group), load_committed, pass_over
        )

    def only_local(self, number: int) -> Resumed | None:
        """The step that was resumed, for as long as the directory has at most an older save of its number."""
        if not (resumed := self.resumed) or resumed.number != number:
            return None
        there = directory.find(self._store, number)
        # Ids begin with the time, so a later origin is that of a save that has replaced this one.
        arrived = there and there.attempt and there.origin >= layout.origin(resumed.attempt)
        return None if arrived else resumed

    def _written(self, save: Save, folder: Folder, begun: Begun, overwrite: bool) -> folders.Saved | None:
        assert self.uploads is not None
        try:
            return write_locally(save, self.uploads.run, folder, begun, overwrite)
        except StorageError as error:
            if error.file in [file.where for file in save.plan.side_files.values()]:
                raise  # the user's own file is at fault
            _log.warning(
                "Step %d goes straight to %s, since the local folder failed. %s",
                folder.step, save.store.url, error.problem,
            )  # fmt: skip
            return None

    def _open(self, group: ProcessGroup, *, create: bool) -> Uploads | None:
        """Find the run's folder. None if no manager with `local` has saved to the directory."""

        def find(_: object) -> tuple[str, str] | None:
            run = record.read(self._store).id
            if create and not run:
                new = os.urandom(8).hex()
                run = record.update(self._store, lambda old: dataclasses.replace(old, id=old.id or new)).id
            return (folders.run_folder(run, self._store.url), os.urandom(8).hex()) if run else None

        if (agreed := group.agree(None, find)) is None:
            return None
        run = self._root.child(agreed[0])
        if self.uploads is None or self.uploads.run.url != run.url:
            self.let_go()
            self.uploads = Uploads(self._writer, run, f"upload-{agreed[1]}", self._options)
        return self.uploads


def _check_side_files(step: LocalStep, run: Store) -> None:
    """A load reads none, and a step that has lost one could not be uploaded."""
    try:
        for stored in step.stored(run) if any(portion.files for _, portion in step.held) else ():
            for file in stored.side_files().values():
                for _ in file.parts():
                    pass
    except StorageError as error:
        if folders.is_shortage(error):
            raise
        raise CorruptCheckpointError(error.problem, file=error.file) from error
