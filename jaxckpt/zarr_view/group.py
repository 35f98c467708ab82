"""`open_zarr`."""

from __future__ import annotations

import os

import zarr

from jaxckpt.options import Options, or_default
from jaxckpt.sources.current import read_current
from jaxckpt.zarr_view import dtypes
from jaxckpt.zarr_view.view import View


def open_zarr(path: str | os.PathLike[str], *, options: Options | None = None) -> zarr.Group:
    """The checkpoint at `path` as a read-only Zarr group, with every array under its leaf's path.

        group = jaxckpt.open_zarr("runs/gpt/400")
        rows = group["params/embed"][:10]  # reads and checks only the part that holds them

    A PRNG key shows as its uint32 data. `group.attrs["jaxckpt"]` has the leaves that are not arrays, the
    metadata, and the name of any array whose path Zarr does not allow.
    """
    dtypes.register()
    view = read_current(path, or_default(options), View)
    return zarr.open_group(view, mode="r", zarr_format=3, use_consolidated=False)
