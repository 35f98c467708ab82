"""Describes a tree: its structure, and each array's type, spec and chunk grid. It reads no bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.devices.hardware import logical_spec, shards_of
from jaxckpt.devices.pinned import Ring
from jaxckpt.devices.shards import NumPyShards, Reader, reader_for
from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.arrays import ArrayInfo, MeshSpec
from jaxckpt.format.node_codec import decode_value, encode_value
from jaxckpt.options import Options
from jaxckpt.plan.boxes import Shape
from jaxckpt.plan.writes import Grid, chunk_shape
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.saving.files import Files, checked_files
from jaxckpt.saving.plan import Array, SavePlan, chunk_target, plan_save
from jaxckpt.saving.staging import ShardSource, Staging
from jaxckpt.storage.base import Store
from jaxckpt.tree.describe import describe

_NUMPY = np.ndarray, np.generic


class _Kind(NamedTuple):
    """All that JAX arrays of one shape, type and sharding have in common."""

    info: ArrayInfo
    grid: Grid
    reader: Reader
    host_local: bool


def describe_save(
    tree: Any,
    metadata: Any,
    files: Files | None,
    store: Store,
    group: ProcessGroup,
    options: Options,
) -> tuple[SavePlan, Staging]:
    """The plan, and what supplies its bytes. Neither has anything to close before `Staging.snapshot`."""
    metadata = decode_value(encode_value(metadata))  # checked now, and safe from the caller's later changes
    root, values, all_keys, shared, left_out = describe(tree, group.index, metadata)
    target, ring = chunk_target(options), Ring(options, store.window)
    kinds: dict[Any, _Kind] = {}
    groups: dict[Any, MeshSpec] = {}
    arrays = []
    sources: list[ShardSource] = []
    for index, (value, keys) in enumerate(zip(values, all_keys)):
        together = group.count if index < shared else 1
        if isinstance(value, _NUMPY):
            info = array_info(value, keys, groups)
            grid = _grid(value.shape, value.shape, value.itemsize, (tuple(range(together)),), target)
            arrays.append(Array(keys, info, grid, together > 1))
            sources.append(NumPyShards(np.asarray(value)))
            continue
        require_alive(value, keys)
        aval = value.aval
        key = (aval.shape, aval.dtype, aval.weak_type, value.sharding, value.committed, together)
        known = kinds.get(key) or kinds.setdefault(key, _kind(value, keys, together, target, groups, ring))
        data = jax.random.key_data(value) if known.info.key_impl else value
        sources.append(known.reader(data))
        arrays.append(Array(keys, known.info, known.grid, known.host_local and together > 1))
    side_files = {} if group.index else checked_files(files)
    plan = plan_save(
        root,
        metadata,
        arrays,
        shared,
        store,
        options,
        group.index,
        group.count,
        files=side_files,
        left_out=left_out,
    )
    return plan, Staging([array.grid for array in arrays], sources, ring)


def require_alive(value: jax.Array, keys: Sequence[str]) -> None:
    if value.is_deleted():
        raise _refused(
            keys, "was deleted or donated before the save", "Save the step's result, not its input."
        )


def array_info(value: Any, keys: Sequence[str], groups: dict[Any, MeshSpec]) -> ArrayInfo:
    """How a JAX or NumPy leaf is stored. `groups` collects the meshes of one tree."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("<")
        kind: Any = "scalar" if isinstance(value, np.generic) else "numpy"
        return ArrayInfo(value.shape, dtype, kind, big_endian=not value.dtype.isnative)
    if getattr(getattr(value.sharding, "spec", None), "unreduced", None):
        raise _refused(
            keys, "is unreduced, so its shards are partial sums", "Reduce it with jax.reshard first."
        )
    is_key = jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(value) if is_key else value
    spec = logical_spec(value.sharding, value.shape, value.committed, groups)
    key_impl = str(jax.random.key_impl(value)) if is_key else None
    return ArrayInfo(data.shape, data.dtype, "jax", spec, data.weak_type, key_impl)


def _kind(
    value: Any, keys: Sequence[str], together: int, target: int, groups: dict[Any, MeshSpec], ring: Ring
) -> _Kind:
    info = array_info(value, keys, groups)
    data = jax.random.key_data(value) if info.key_impl else value
    shards = shards_of(data.sharding, data.shape)
    holders = shards.holders
    host_local = data.sharding.is_fully_addressable
    if together == 1 and len(shards.replicas) < len(holders):
        raise _refused(
            keys,
            "has shards that only other processes hold",
            "Save it from every process after jax.distributed.initialize(), outside any PerProcess and "
            "without Options(collective=False), or gather it first.",
        )
    if together == 1 or host_local:
        holders = (tuple(range(together)),) * len(holders)
    grid = _grid(data.shape, shards.shape, data.dtype.itemsize, holders, target)
    return _Kind(info, grid, reader_for(data, ring), host_local)


@functools.lru_cache(maxsize=1024)
def _grid(
    shape: Shape, shard: Shape, itemsize: int, holders: tuple[tuple[int, ...], ...], target: int
) -> Grid:
    return Grid(shape, shard, chunk_shape(shape, shard, itemsize, target), itemsize, holders)


def _refused(keys: Sequence[str], problem: str, remedy: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"Cannot save {'/'.join(keys) or 'the array'}: it {problem}.",
        remedy=remedy,
        leaf="/".join(keys),
    )
