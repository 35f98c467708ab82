"""`copy`."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt.copying.checkpoint import copy_checkpoint, warn_not_copied
from jaxckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedTypeError,
    entry_point,
)
from jaxckpt.format import layout
from jaxckpt.manager import directory, record
from jaxckpt.manager.directory import Step
from jaxckpt.manager.record import Aside, Record
from jaxckpt.options import Options, or_default
from jaxckpt.reporting.events import for_step
from jaxckpt.reporting.text import printable, some
from jaxckpt.saving.attempt import open_destination
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import locate, read_store
from jaxckpt.sources.hub import HubPath
from jaxckpt.sources.names import step_of
from jaxckpt.storage.base import Store

_log = logging.getLogger("jaxckpt")
_MOST_LISTINGS = 8  # of a run that keeps deleting steps before they are copied


class Copied(NamedTuple):
    """Counts of checkpoints."""

    copied: int
    skipped: int  # the destination had them already


@entry_point
def copy(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    options: Options | None = None,
) -> None:
    """Copy a checkpoint, or all the steps of a run, with their metrics and files, between any two storages.

        jaxckpt.copy("runs/gpt", "s3://bucket/runs/gpt")

    Every byte is checked, and each checkpoint becomes visible only once it is complete. A second call skips
    what is there and finishes what was cut short. The run may be in use. With several processes, one calls.

    Args:
        source: A checkpoint in jaxckpt's format, or a manager's directory. `convert` takes other formats.
        destination: The path or URL that the copy is to have.
        overwrite: Replace a different checkpoint or step that is there. A copy that is there already is
            verified, and repaired if it is damaged.
        options: See `Options`. The copy keeps the source's chunks and compression.
    """
    copy_counting(source, destination, bool(overwrite), or_default(options))


def copy_counting(
    source: str | os.PathLike[str], destination: str | os.PathLike[str], overwrite: bool, options: Options
) -> Copied:
    origin, store, opened = locate(source, options), open_destination(destination, options), []

    def one(checkpoint: Source) -> bool:
        opened.append(True)
        return _copy(store, overwrite, options, checkpoint)

    try:
        copied = read_store(origin, options, one)
    except CheckpointNotFoundError:
        if opened or isinstance(origin, HubPath) or not (steps := directory.steps_if_run(origin, options)):
            raise
    else:
        return Copied(int(copied), int(not copied))
    return _copy_run(origin, steps, store, overwrite, options)


def _copy(store: Store, overwrite: bool, options: Options, source: Source) -> bool:
    if source.manifest is None:
        what = "only part of a checkpoint" if source.format == "jaxckpt" else f"in the {source.format} format"
        raise UnsupportedTypeError(
            f"{source.url} is {what}, and only whole jaxckpt checkpoints are copied.",
            remedy="Use jaxckpt.convert for it.",
            file=source.url,
        )
    return copy_checkpoint(source, store, overwrite, options)


def _copy_run(
    run: Store, steps: Mapping[int, Step], store: Store, overwrite: bool, options: Options
) -> Copied:
    """The newest step goes first. One that cannot be copied raises, after the others have been."""
    replaceable = _follow_record(record.read(run), steps, store, overwrite, options)
    others = [name for name in run.list(depth=1) or () if step_of(name) is None and name not in record.FILES]
    warn_not_copied(run, others, "a step")
    done: dict[int, bool] = {}
    failed: dict[int, CheckpointError] = {}
    for _ in range(_MOST_LISTINGS):
        deleted = False
        for number, step in sorted(steps.items(), key=lambda pair: (pair[1].aside, -pair[0])):
            one = functools.partial(
                _copy, store.child(str(number)), overwrite or number in replaceable, options
            )
            try:
                with for_step(number):
                    done[number] = read_store(run.child(step.name), options, one)
            except (CheckpointNotFoundError, CorruptCheckpointError, UnsupportedTypeError) as error:
                if (now := directory.find(run, number)) is None:
                    _log.info("Step %d was deleted before it was copied.", number)
                    deleted = True
                else:
                    failed[number] = directory.lost_error(run, now) if now.lost else error
        # Retention deleted a step because of a later one, so the copy should have that.
        if not deleted or not (steps := directory.all_steps(run, options, above=max(steps))):
            break
    if failed:
        first = failed[max(failed)]
        first.add_note(
            f"Steps not copied: {', '.join(map(str, sorted(failed)))}. The other {len(done)} are at "
            f"{printable(store.url)}."
        )
        raise first
    if not done:
        raise CheckpointNotFoundError(
            f"The steps in {run.url} were deleted before any was copied.",
            remedy="Have the run keep more steps, or copy it when it has stopped.",
            file=run.url,
        )
    return Copied(sum(done.values()), len(done) - sum(done.values()))


def _follow_record(
    source: Record, steps: Mapping[int, Step], store: Store, overwrite: bool, options: Options
) -> set[int]:
    """Refuse to mix two runs, and have the copy go back where the source has, before any step arrives.

    Returns the steps that the source has set aside and saved again, whose old copies may be replaced.
    """
    there, theirs = directory.all_steps(store, options), record.read(store)
    known = max([rewind.time for rewind in theirs.rewinds], default=0)
    rewinds = [rewind for rewind in source.rewinds if rewind.time > known]
    current = {(number, step.origin) for number, step in steps.items() if not step.aside}

    def is_left(step: Step) -> bool:
        """The source may since have deleted a step that it went back from."""
        since = source.rewinds if step.aside else rewinds
        gone_back = any(back.step < step.number and (step.time or math.inf) < back.time for back in since)
        return gone_back and (step.number, step.origin) not in current | source.set_aside

    left = [Aside(number, step.origin, number - 1, None) for number, step in there.items() if is_left(step)]
    gone = source.set_aside | {entry[:2] for entry in left}
    replaceable = {number for number, step in there.items() if (number, step.origin) in gone}
    for number in () if overwrite else sorted((steps.keys() & there.keys()) - replaceable):
        attempt, other = steps[number].attempt, there[number]
        if attempt and not other.lost and not layout.same_origin(other.attempt, attempt):
            raise CheckpointExistsError(
                f"{store.url} has a different step {number}.",
                remedy="Copy to another path, or pass overwrite=True to replace such steps.",
                file=store.where(other.name),
            )

    later = [step for step in there.values() if not step.aside and (step.number, step.origin) not in gone]
    if current:
        _check_later_steps(steps[max(current)[0]], later, store)

    def change(old: Record) -> Record:
        staying = [entry for entry in old.aside if entry[:2] not in current]
        aside = list(dict.fromkeys([*staying, *source.aside, *left]))
        return dataclasses.replace(old, aside=aside, rewinds=list(dict.fromkeys([*old.rewinds, *rewinds])))

    if rewinds and (source.aside or left or theirs.aside):
        record.update(store, change)
    return {number for number in replaceable & steps.keys() if steps[number].origin != there[number].origin}


def _check_later_steps(latest: Step, there: Sequence[Step], store: Store) -> None:
    """`resume` in the copy takes one of any steps beyond the source's `latest`."""
    later = [step for step in there if step.number > latest.number]
    if abandoned := [str(step.number) for step in later if (step.time or math.inf) < (latest.time or 0)]:
        raise CheckpointExistsError(
            f"{store.url} has steps that are older than the source's latest, {latest.number}, but would hide "
            f"it from `resume`: {some(abandoned)}.",
            remedy="Copy to another path, or first rewind that run, or remove those steps.",
            file=store.url,
        )
    if later:
        _log.warning(
            "%s has steps beyond the source's latest: %s. They stay, so `resume` there takes one of them.",
            store.url, some([str(step.number) for step in later]),
        )  # fmt: skip
