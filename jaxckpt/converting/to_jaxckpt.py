"""Writes jaxckpt's own format, through the same `Attempt` as a save."""

from __future__ import annotations

from jaxckpt.converting.chunks import grid_for, staged
from jaxckpt.converting.contents import Contents, metrics_of
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.node_codec import decode_node, decode_value, encode_node, encode_value
from jaxckpt.options import Options
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.saving.attempt import Attempt
from jaxckpt.saving.plan import Array, chunk_target, plan_save
from jaxckpt.saving.portion import write_portion
from jaxckpt.storage.base import Store


def write_jaxckpt(contents: Contents, store: Store, options: Options) -> None:
    _check_readable(contents)
    metadata = decode_value(encode_value(contents.metadata))
    target = chunk_target(options)
    arrays = [Array(array.keys, array.info, grid_for(array, target)) for array in contents.arrays]
    plan = plan_save(contents.root, metadata, arrays, len(arrays), store, options, files=contents.files)
    metrics = metrics_of(contents.source)
    with (
        staged(contents.source, contents.arrays, [array.grid for array in arrays], plan.files) as staging,
        Operation("convert", store.url) as operation,
    ):
        operation.total = plan.nbytes
        attempt = Attempt(
            store, ProcessGroup(), operation, options, overwrite=contents.replace, metrics=metrics
        )
        with progress_bar(f"Writing {store.url}", operation, options), attempt:
            portion = write_portion(attempt.output, plan, staging)
            attempt.commit(portion.report(), portion.manifest)


def _check_readable(contents: Contents) -> None:
    """`rename` can take a tree past the format's limits, which for a save are checked as it is described."""
    try:
        decode_node(encode_node(contents.root), len(contents.arrays))
    except ValueError as error:
        raise UnsupportedTypeError(
            f"The result could not be read back: {error}.",
            remedy="Give it shorter paths with rename=.",
        ) from None
