"""`convert` and `export`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast, get_args

from jaxckpt.converting.chunks import write_jaxckpt, write_zarr
from jaxckpt.converting.contents import Contents, contents_of
from jaxckpt.converting.destination import Destination
from jaxckpt.converting.to_orbax import orbax_destination
from jaxckpt.converting.to_safetensors import write_safetensors
from jaxckpt.errors import entry_point
from jaxckpt.format.dtypes import floating_dtype
from jaxckpt.format.node_codec import decode_value, encode_value
from jaxckpt.options import Options, or_default
from jaxckpt.reporting.text import some
from jaxckpt.saving.files import Files, check_names, check_sizes, checked_files
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import read_current
from jaxckpt.sources.names import format_of_suffix
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.side_files import SideFile
from jaxckpt.tree.patterns import Transform
from jaxckpt.tree.surgery import Rename
from jaxckpt.tree.unsaved import left_out_of

_log = logging.getLogger("jaxckpt")
Format = Literal["jaxckpt", "zarr", "safetensors", "orbax"]


@entry_point
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    format: Format | None = None,
    select: str | Sequence[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    dtype: Any = None,
    metadata: Any = None,
    files: Files | None = None,
    overwrite: bool = False,
    options: Options | None = None,
) -> None:
    """Copy a checkpoint into another format or place, within the memory limit and with no devices.

        jaxckpt.convert("runs/gpt/400", "gpt.safetensors", dtype="bfloat16")

    The destination appears whole or not at all. Zarr and safetensors hold named arrays, so there a PRNG key
    becomes its uint32 data, a tied variable is written under each of its paths, and other leaves go into the
    attributes or metadata as JSON (in safetensors a number is a 0-d tensor).

    Args:
        source: A checkpoint in any format that `load` reads, as a path or URL.
        destination: A path or URL. Except for the jaxckpt format, a folder may already hold other files,
            such as `config.json`. For safetensors, a name that ends in `.safetensors` is one file, and any
            other is a folder, with several files and an index if it is large.
            For Orbax, a name that is a number is a step for its manager, and any other is one tree.
        format: What to write. By default the suffix `.safetensors` or `.zarr` says, or else it is "jaxckpt".
        select: Globs of the leaves to take, as in `load`. It must leave out any that cannot be read.
        rename: New paths or `Part`s for leaves, as in `load`.
        transform: A function for each glob, as in `load`. It is first called on zeros, to learn the shape and
            dtype that it returns.
        dtype: A floating-point type to cast the floating-point arrays to. Other leaves keep theirs.
        metadata: Plain values to store in place of the source's.
        files: Files to add to the source's, as in `save`. In other formats they lie beside the weights, and
            beside one safetensors file only these are written.
        overwrite: Replace a jaxckpt or safetensors checkpoint with one of the same format. Other files stay,
            and so does the old checkpoint if the call fails. What would take more than one step is refused.
        options: See `Options`.
    """
    format = chosen_format(destination, format, "jaxckpt")
    writing = _Writing(
        destination, format, select, rename, transform, dtype, metadata, files, overwrite, options
    )
    read_current(source, writing.options, writing.write)


@entry_point
def export(
    destination: str | os.PathLike[str],
    tree: Any,
    *,
    format: Format | None = None,
    select: str | Sequence[str] | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    dtype: Any = None,
    metadata: Any = None,
    files: Files | None = None,
    overwrite: bool = False,
    options: Options | None = None,
) -> None:
    """`convert` with a live tree as the source, streamed from its devices within the memory limit.

        jaxckpt.export("hf/model", params, rename=to_hugging_face, files={"config.json": config})

    It is not collective: call it on one process, which must hold the whole of each array that it writes.
    The other arguments are those of `convert`, but the default format is "safetensors".
    """
    from jaxckpt.converting.live import live_source  # which needs JAX

    format = chosen_format(destination, format, "safetensors")
    writing = _Writing(
        destination, format, select, rename, transform, dtype, metadata, files, overwrite, options
    )
    writing.write(live_source(tree, metadata, writing.store, writing.options))


def chosen_format(destination: str | os.PathLike[str], format: Format | None, default: Format) -> Format:
    """The format that is asked for. A suffix must agree with it, since other programs go by the suffix."""
    if format is not None and (not isinstance(format, str) or format not in get_args(Format)):
        raise ValueError(f'format must be "jaxckpt", "zarr", "safetensors" or "orbax", not {format!r}.')
    suffix = format_of_suffix(str(destination))
    if suffix not in (None, "safetensors", "zarr"):
        raise ValueError(
            f"jaxckpt does not write .{suffix} files. End the name in .safetensors or .zarr, or leave the "
            "suffix out."
        )
    if format and suffix and format != suffix:
        raise ValueError(
            f"The destination ends in .{suffix}, but the format is {format}. Change one of them."
        )
    return cast(Format, format or suffix or default)


class _Writing:
    """The arguments of `convert` and `export`, which are checked before the source is opened."""

    def __init__(
        self,
        destination: str | os.PathLike[str],
        format: Format,
        select: str | Sequence[str] | None,
        rename: Rename | None,
        transform: Transform | None,
        dtype: Any,
        metadata: Any,
        files: Files | None,
        overwrite: bool,
        options: Options | None,
    ) -> None:
        self.options = or_default(options)
        if format == "safetensors" and self.options.compression:
            raise ValueError(
                "safetensors cannot be compressed. Leave out the compression, or choose another format."
            )
        self._format, self._overwrite = format, bool(overwrite)
        self._changes = select, rename, transform, None if dtype is None else floating_dtype(dtype)
        self._metadata, self._files = decode_value(encode_value(metadata)), checked_files(files)
        self.store = open_store(destination, self.options)

    def write(self, source: Source) -> None:
        format, store, options = self._format, self.store, self.options
        writer: Callable[[Contents, Destination, Options], None]
        writer = write_zarr if format == "zarr" else write_safetensors
        if format == "orbax":
            store, writer = orbax_destination(store, source.store, options)
        destination = Destination(store, format, self._overwrite)
        contents = self._contents(source, {} if destination.one_file else source.files)
        if format == "jaxckpt":
            return write_jaxckpt(contents, store, bool(destination.replaces), options)
        destination.add_files(contents.files, self._files)
        writer(contents, destination, options)
        if unsaved := list(left_out_of(contents.root)):  # only our own format can check them on loading
            _log.warning("%s lacks %s, which the tree holds outside its leaves.", store.url, some(unsaved))
        if left_out := [name for name in source.files if name not in contents.files]:
            _log.warning(
                "%s is one file, so the source's files were not written: %s.", store.url, some(left_out)
            )

    def _contents(self, source: Source, kept: Mapping[str, SideFile]) -> Contents:
        contents = contents_of(source, *self._changes)
        files = {**kept, **self._files}
        check_names(files)
        check_sizes(files, self.store)
        return contents._replace(
            files=files, metadata=contents.metadata if self._metadata is None else self._metadata
        )
