"""`verify`: reads and checks every byte of a checkpoint, or of each step of a run."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, MismatchError, entry_point
from jaxckpt.format.manifest import TooNewError
from jaxckpt.loading.taking import taken
from jaxckpt.loading.verify import find_faults
from jaxckpt.manager.directory import Step, find, read_metrics, steps_if_run
from jaxckpt.options import Options, or_default
from jaxckpt.reporting.text import counted, some
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import locate, read_store
from jaxckpt.sources.hub import HubPath
from jaxckpt.sources.untrusted import UnreadFormatError
from jaxckpt.storage import commit
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
NOT_DAMAGE = (UnreadFormatError, TooNewError)
_Select = str | Sequence[str] | None


class Verdict(NamedTuple):
    """What was found in one checkpoint."""

    url: str
    faults: Sequence[str]
    step: int | None = None  # if a whole run was checked
    format: str = ""  # this and the rest are known only if it could be opened
    checksummed: bool = False
    arrays: int = 0
    nbytes: int = 0

    def damage(self) -> list[str]:
        heading = f"{self.url} is damaged ({counted(len(self.faults), 'fault')}):"
        return [heading, *(f"  {fault}" for fault in self.faults)]


@entry_point
def verify(path: str | os.PathLike[str], *, select: _Select = None, options: Options | None = None) -> None:
    """Read all of a checkpoint, or of a run, and raise `CorruptCheckpointError` listing all the damage found.

    For a format with no checksums it logs a warning, since a changed value there cannot be seen.

    Args:
        path: A checkpoint in any format that `load` reads, or a run's directory.
        select: Globs of the leaves to check, as in `load`. It must leave out any that cannot be read.
        options: See `Options`.
    """
    found = verdicts(path, select, or_default(options))
    if lines := [line for verdict in found if verdict.faults for line in verdict.damage()]:
        raise CorruptCheckpointError(
            lines[0],
            details=lines[1:],
            remedy="Copy it again from its origin, or use an earlier checkpoint. select= loads the other "
            "leaves.",
        )
    if unchecked := [verdict for verdict in found if not verdict.checksummed]:
        _log.warning(
            "%s was read completely, but the %s format has no checksums to check its values against.",
            some([verdict.url for verdict in unchecked]),
            unchecked[0].format,
        )


def verdicts(path: str | os.PathLike[str], select: _Select, options: Options) -> list[Verdict]:
    """One for a checkpoint, or one for each step of a run."""
    place = locate(path, options)
    try:
        return [_checkpoint(place, select, options)]
    except CheckpointNotFoundError:
        if isinstance(place, HubPath) or not (steps := steps_if_run(place, options)):
            raise
    found = {number: _step(place, step, select, options) for number, step in steps.items()}
    if not any(found.values()):
        return verdicts(path, select, options)  # a live run has moved on
    return [verdict._replace(step=number) for number, verdict in found.items() if verdict]


def _step(run: Store, step: Step, select: _Select, options: Options) -> Verdict | None:
    """None if a live run has deleted the step since it was listed."""
    try:
        verdict = _checkpoint(run.child(step.name), select, options)
        if not verdict.faults:
            read_metrics(run, step)
    except NOT_DAMAGE:
        raise
    except MismatchError:
        if (
            select is None
            or not step.attempt
            or not getattr(commit.current(run.child(step.name)), "slim", False)
        ):
            raise
        return _step(run, step, None, options)  # a slim step may lack those leaves
    except (CheckpointNotFoundError, CorruptCheckpointError) as error:
        return Verdict(run.where(step.name), [error.problem]) if find(run, step.number) else None
    return verdict


def _checkpoint(place: Store | HubPath, select: _Select, options: Options) -> Verdict:
    def read(source: Source) -> Verdict:
        _, chosen, unreadable = taken(source, select)
        if error := next((error for error in unreadable if isinstance(error, NOT_DAMAGE)), None):
            raise error
        arrays = sorted(origin for origin, _ in chosen if isinstance(origin, int))
        faults = [error.problem for error in unreadable]
        faults += find_faults(source, options, None if select is None else arrays)
        nbytes = sum(info.nbytes for _, info in chosen)
        return Verdict(source.url, faults, None, source.format, source.checksummed, len(arrays), nbytes)

    return read_store(place, options, read)
