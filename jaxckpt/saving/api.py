"""`save` and `save_async`."""

from __future__ import annotations

import os
from typing import Any

from jaxckpt.errors import entry_point
from jaxckpt.options import Options, or_default
from jaxckpt.processes.group import join
from jaxckpt.saving.attempt import Attempt, open_destination
from jaxckpt.saving.files import Files
from jaxckpt.saving.save import Save, SaveHandle, SaveStats


@entry_point
def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    files: Files | None = None,
    options: Options | None = None,
) -> SaveStats:
    """Save `tree` at `path`, and return once it is durable.

        jaxckpt.save("runs/gpt/final", {"params": params, "opt": opt_state, "step": 400})

    With several processes, each makes the same call. If the save fails, what was at `path` is still there.

    Args:
        path: A folder, or a `file://`, `s3://`, `gs://` or `az://` URL.
        tree: A pytree of arrays and plain values, or a Flax or Equinox object.
        overwrite: Replace a checkpoint that is already at `path`, in one atomic step.
        metadata: Plain values to keep beside the tree, which `inspect` returns.
        files: Files to commit with the tree, by relative name: `bytes`, text, or the `pathlib.Path` of a file
            or folder. `inspect(path).files` says where each is. With several processes they are process 0's.
        options: See `Options`.
    """
    return _start(path, tree, bool(overwrite), metadata, files, or_default(options), background=False).wait()


@entry_point
def save_async(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    files: Files | None = None,
    options: Options | None = None,
) -> SaveHandle:
    """Start saving `tree` in the background. The arguments are those of `save`.

        handle = jaxckpt.save_async("runs/gpt/400", state)
        state = train_step(state, batch)  # may donate `state`
        handle.wait()

    Once it returns, any array or file may be donated, deleted or overwritten. It blocks while it writes what
    does not fit in `Options.memory_limit`, or a file over 64 MiB. A tree that cannot be saved raises here,
    and any other failure in `wait`. A pending save finishes before the interpreter exits.
    """
    return _start(path, tree, bool(overwrite), metadata, files, or_default(options), background=True)


def _start(
    path: str | os.PathLike[str],
    tree: Any,
    overwrite: bool,
    metadata: Any,
    files: Files | None,
    options: Options,
    *,
    background: bool,
) -> SaveHandle:
    def write(save: Save) -> SaveStats:
        with (
            save.running(overwrite),
            Attempt(store, save.group, save.operation, options, overwrite=overwrite) as attempt,
        ):
            save.write_and_commit(attempt)
        return save.stats()

    try:
        store = open_destination(path, options)
    except Exception:
        with join(options):  # so that the other processes hear of it
            raise
    return Save(store, options).start(tree, metadata, files, write, background=background)
