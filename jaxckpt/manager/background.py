"""Starts the save of each step, and keeps track of all that goes on behind the training loop."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from jaxckpt.errors import CoordinationError
from jaxckpt.manager import changes, directory, slim
from jaxckpt.manager.local.tier import LocalTier
from jaxckpt.manager.local.uploads import Uploads
from jaxckpt.manager.policy import Policy
from jaxckpt.manager.resuming import Position, position
from jaxckpt.manager.retention import Retention
from jaxckpt.manager.steps import OnCommit, StepWriter, check_new, naming
from jaxckpt.options import Options
from jaxckpt.processes.group import process, together
from jaxckpt.saving.files import Files
from jaxckpt.saving.save import Save, SaveHandle, SaveStats
from jaxckpt.storage.base import Store
from jaxckpt.tree.static import check_unchanged


class Background:
    """The pending save, uploads, `on_commit` and retention. A forked child gets a new one.

    With several processes a failure is raised only by calls that all of them make, to stay in step.
    """

    def __init__(
        self, store: Store, policy: Policy, on_commit: OnCommit | None, local: Store | None, options: Options
    ) -> None:
        self.process_id = os.getpid()
        self.lock = threading.RLock()  # held by each call that saves
        self.retention = Retention(store, policy, options)
        self.writer = StepWriter(self.retention, on_commit, options)
        self.tier = LocalTier(local, self.writer, options) if local else None
        # These are the same on every process, so that all take the same branch.
        self.position: Position | None = None
        self.fell_back_to: int | None = None
        self._hooked: bool | None = None  # whether process 0 has `on_commit`
        self._store, self._policy, self._options = store, policy, options
        self._pending: list[SaveHandle] = []
        self._left_out: Mapping[str, str] | None = None
        self._slim_checked = False

    @property
    def idle(self) -> bool:
        """Whether no save is pending. Uploads do not count."""
        return all(handle.done() for handle in list(self._pending))

    @property
    def saving(self) -> bool:
        return not self.idle or bool(self.tier and self.tier.uploads and self.tier.uploads.busy)

    def save(
        self, number: int, tree: Any, read_metrics: Callable[[], dict[str, float]], metadata: Any,
        files: Files | None, overwrite: bool,
    ) -> None:  # fmt: skip
        """Start saving a step, after the one before it."""
        tier, writer, metrics = self.tier, self.writer, dict[str, float]()
        restore: Callable[[], None] | None = None

        def prepare(save: Save) -> None:
            """On the caller's thread. The other processes hear at once of what this one refuses."""
            nonlocal restore
            metrics.update(read_metrics())
            self._check_tree(save)
            self.retention.supplied |= self._policy.best_by in metrics
            restore = tier.prepare(save) if tier else None

        def write(save: Save) -> SaveStats:
            """In the background."""
            with naming(number), save.running(overwrite):
                if tier and restore:
                    if tier.write(save, number, replaces, metrics):
                        return save.stats()
                    restore()
                with writer.attempt(number, save.group, save.operation, overwrite, metrics) as attempt:
                    save.write_and_commit(attempt)
            writer.committed(number, attempt, stats := save.stats())
            if uploads := self._uploads:
                uploads.overtaken()
            return stats

        self.collect()
        replaces = self._admit(number, overwrite)
        save = Save(self._store.child(str(number)), self._options)
        save.start(tree, metadata, files, write, background=True, prepare=prepare, keep=self._pending.append)

    def rewind(self, number: int) -> None:
        """On every process. The later steps that are only in `local` are uploaded first, to be set aside."""
        try:
            self.retention.paused = True  # or those steps would displace the one that is wanted
            self.collect()
            self._take_over(to_save=False)
            if uploads := self._uploads:
                uploads.finish(restart=True)
            self._go_back(lambda progress: changes.rewind(self._store, number, self._options, progress))
        finally:
            self.retention.paused = False
            if self.tier:
                self.tier.let_go(even_if_training=False)

    def forget_position(self) -> None:
        """Another job may have saved since."""
        self._hooked = self.position = None

    def collect(self) -> None:
        """Wait for the pending save, and raise its failure."""
        for handle in () if self.writer.hooks.inside else list(self._pending):
            try:
                handle.wait()
            except BaseException:
                if not handle.done() or self._take(handle):  # otherwise another thread has raised it
                    raise
            self._take(handle)

    def raise_known_failure(self) -> None:
        """For a process that is alone. It does not wait."""
        if self.idle:
            self.collect()
        self.writer.raise_hook_failure()
        if uploads := self._uploads:
            uploads.raise_failure()

    def finish_saves(self) -> None:
        """Wait until the newest step is in the directory, or raise why it is not."""
        self.collect()
        if uploads := self._uploads:
            uploads.finish(restart=self.alone)

    def wait(self, *, take_over: bool) -> None:
        """For all of it."""
        try:
            if take_over and not self.writer.hooks.inside:
                self._take_over(to_save=False)
            self.finish_saves()
        except Exception:
            self._wait_for_the_rest()
            raise
        self._wait_for_the_rest()
        self.writer.raise_hook_failure()

    def settle(self, *, upload: int | Literal["all"] | None = None, retention: bool = False) -> None:
        """Before a query: wait for the pending save, and on request for a step's upload and for retention."""
        if self.retention.asking:
            return
        if self.alone:
            self.collect()
        elif not self.writer.hooks.inside:
            for handle in list(self._pending):
                handle._task.wait()
        if upload is not None and (uploads := self._uploads):
            uploads.wait(None if upload == "all" else upload)
            if self.alone:
                uploads.raise_failure()
        if retention:
            self.retention.wait()

    def is_stranded(self, number: int) -> bool:
        """Whether the uploads have stopped with this step still waiting."""
        return bool((uploads := self._uploads) and not uploads.busy and number in uploads.numbers)

    @property
    def alone(self) -> bool:
        return process(self._options)[1] == 1

    @property
    def _uploads(self) -> Uploads | None:
        """None inside `on_commit`, which must not wait for the manager."""
        return self.tier.uploads if self.tier and not self.writer.hooks.inside else None

    def _take(self, handle: SaveHandle) -> bool:
        try:
            self._pending.remove(handle)
        except ValueError:
            return False
        return True

    def _admit(self, number: int, overwrite: bool) -> bool:
        """On every process: raise unless the step may be saved. True if it may replace one.

        A step above the latest, which is the usual case, needs no request to the storage.
        """
        store, options = self._store, self._options

        def greet(has_local: Sequence[bool]) -> tuple[bool, Position]:
            same_tiers(has_local)
            self.writer.raise_hook_failure()
            at = self.position or position(store, directory.listing(store, group.check))
            return self.writer.on_commit is not None, at

        def check(_: object) -> int:
            self.retention.wait(group.check)  # it may be deleting this very step
            return check_new(store, number, overwrite, self._uploads.numbers if self._uploads else [])

        if self._hooked is not False:  # a later save takes this round trip only if there is a hook
            with together(options) as group:
                hooked, at = group.agree(self.tier is not None, greet)
            self.position, self._hooked = Position(*at), hooked
        if (good := self.fell_back_to) is not None:
            self._go_back(lambda progress: changes.set_aside_after(store, good, options, progress))
        self._take_over(to_save=True)
        assert self.position is not None
        latest = self.position.latest
        if replaces := number <= latest or number in self.position.foreign:
            with together(options) as group:
                latest = group.agree(None, check)
        if uploads := self._uploads:
            uploads.make_room()
        self.position = self.position._replace(latest=max(latest, number))
        return replaces and overwrite

    def _take_over(self, *, to_save: bool) -> None:
        adopted = self.tier.take_over(to_save=to_save) if self.tier else []
        if self.position:
            self.position = self.position._replace(latest=max([self.position.latest, *adopted]))

    def _go_back(self, change: Callable[[Callable[[], None]], object]) -> None:
        """On every process: have process 0 change the run's record, and learn where the run then stands."""

        def decide(_: object) -> Position:
            self.retention.wait(group.check)
            change(group.check)
            listed = directory.listing(self._store, group.check)
            self.retention.known.record = listed.record
            return position(self._store, listed)

        with together(self._options) as group:
            self.position, self.fell_back_to = Position(*group.agree(None, decide)), None

    def _check_tree(self, save: Save) -> None:
        check_unchanged(self._left_out, save.plan.left_out)
        self._left_out = save.plan.left_out
        if self._policy.slim and not self._slim_checked:
            arrays = [array.info for array in save.plan.arrays]
            slim.selected(save.plan.root, arrays, self._policy.slim, "The tree")
            self._slim_checked = True

    def _wait_for_the_rest(self) -> None:
        if uploads := self._uploads:
            uploads.wait()
        self.writer.hooks.wait()
        self.retention.wait()
        if self.tier:
            self.tier.let_go(even_if_training=False)


def same_tiers(has_local: Sequence[bool]) -> None:
    if len(set(has_local)) > 1:
        raise CoordinationError(
            f"The manager of process {has_local.index(True)} has `local`, and that of process "
            f"{has_local.index(False)} does not.",
            remedy="Pass it on every process, or on none. The folders may differ.",
        )
