"""What is known about an array apart from its bytes, and the form of that in a manifest."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxckpt.format import limits, zarr_metadata
from jaxckpt.format.compression import Codec
from jaxckpt.format.dtypes import EXTENDED, FLOATS, dtype_name, dtype_named, itemsize_named
from jaxckpt.format.limits import field, shown

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # (start, stop) on each axis
# For each dimension: not split, split over one mesh axis, or over several (major first).
Partition = tuple[str | tuple[str, ...] | None, ...]
T = TypeVar("T")
_MESH_FIELDS = ("names", "sizes", "types", "group", "whole", "local", "on_host")


class MeshSpec(NamedTuple):
    """A mesh without its devices. One with no axes stands for a single device."""

    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    types: tuple[str, ...] = ()  # "auto" or "explicit", for each axis
    group: int = 0  # meshes over the same devices share a group, numbered in order of first use
    whole: bool = True  # it covered all the devices that there were, not part of them
    local: bool = False  # each process had one of its own, over its own devices
    on_host: bool = False  # it was on the CPU while an accelerator was the default backend


class Spec(NamedTuple):
    """How a JAX array was laid out, with no device id, name or order."""

    mesh: MeshSpec = MeshSpec()
    partition: Partition = ()
    memory_kind: str | None = None  # None for the device's own memory
    committed: bool = True

    def __str__(self) -> str:
        where = [f"P({', '.join(map(repr, self.partition))})"] if self.mesh.names else []
        if self.mesh.names:
            where.append("on " + " ".join(f"{n}={s}" for n, s in zip(self.mesh.names, self.mesh.sizes)))
        else:
            where.append("one device")
        notes = [note for note in (self.memory_kind, "CPU" if self.mesh.on_host else None) if note]
        return " ".join(where) + "".join(f", {note}" for note in notes)


class ArrayInfo(NamedTuple):
    """An array as stored. For PRNG keys, `shape` and `dtype` are those of the key data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # little-endian, as stored
    # The type that it returns as: jax.Array, np.ndarray, or a NumPy scalar.
    kind: Literal["jax", "numpy", "scalar"] = "numpy"
    spec: Spec | None = None  # None for NumPy values, and for formats that record no layout
    weak: bool = False
    key_impl: str | None = None  # the PRNG implementation of a typed key, whose data has one more axis
    big_endian: bool = False  # a NumPy array that returns in big-endian order
    finite: bool | None = None  # whether it was saved with no NaN or infinity, if that was recorded

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def leaf_shape(self) -> tuple[int, ...]:
        """The shape that the user sees."""
        return self.shape[:-1] if self.key_impl else self.shape


class ArrayRecord(NamedTuple):
    """An `ArrayInfo`, and how the array is stored.

    The dtype is kept by name, because importing ml_dtypes takes longer than all the rest of `inspect`.
    """

    shape: tuple[int, ...]
    dtype: str
    kind: Literal["jax", "numpy", "scalar"]
    spec: Spec | None
    weak: bool
    key_impl: str | None
    big_endian: bool
    chunk_shape: tuple[int, ...]
    zarr: str | None  # its path in the Zarr group, or None if it is packed
    finite: bool | None = None  # known once it is written

    @classmethod
    def of(cls, info: ArrayInfo, chunk_shape: tuple[int, ...], zarr: str | None) -> ArrayRecord:
        return cls(info.shape, str(dtype_name(info.dtype)), *info[2:7], chunk_shape, zarr)

    @property
    def info(self) -> ArrayInfo:
        dtype = dtype_named(self.dtype)
        assert dtype is not None
        return ArrayInfo(self.shape, dtype, *self[2:7], self.finite)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (itemsize_named(self.dtype) or 0)

    @property
    def chunk_count(self) -> int:
        return _chunk_count(self.shape, self.chunk_shape)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * (itemsize_named(self.dtype) or 0)

    def zarr_document(self, codec: Codec | None) -> bytes:
        dtype = self.dtype if self.dtype in EXTENDED else self.info.dtype
        return zarr_metadata.array_document(self.shape, dtype, self.chunk_shape, codec)


@functools.lru_cache(maxsize=1024)
def _chunk_count(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> int:
    return math.prod([-(-n // extent) for n, extent in zip(shape, chunk_shape)])


def encode_arrays(records: Sequence[ArrayRecord]) -> dict[str, Any]:
    """The manifest's `meshes`, `specs` and `arrays`. Arrays share specs, and specs share meshes."""
    specs: dict[Spec, int] = {}
    arrays = []
    for shape, dtype, kind, spec, weak, key_impl, big_endian, chunk_shape, zarr, finite in records:
        entry: dict[str, Any] = {"shape": shape, "dtype": dtype, "chunk_shape": chunk_shape, "kind": kind}
        if spec is not None:
            entry["spec"] = specs.setdefault(spec, len(specs))
        optional = (("zarr", zarr), ("weak", weak), ("key_impl", key_impl), ("big_endian", big_endian))
        entry.update(item for item in optional if item[1])
        if finite is not None:
            entry["finite"] = finite
        arrays.append(entry)
    meshes: dict[MeshSpec, int] = {}
    entries = [
        {
            "mesh": meshes.setdefault(mesh, len(meshes)),
            "partition": partition,
            "memory_kind": kind,
            "committed": committed,
        }
        for mesh, partition, kind, committed in specs
    ]
    return {
        "meshes": [dict(zip(_MESH_FIELDS, mesh, strict=True)) for mesh in meshes],
        "specs": entries,
        "arrays": arrays,
    }


def decode_arrays(manifest: dict[str, Any]) -> list[ArrayRecord]:
    """The inverse of `encode_arrays`, for untrusted input. Raises ValueError with the cause."""
    meshes = [_mesh(entry) for entry in field(manifest, "meshes", list)]
    specs = [_spec(entry, meshes) for entry in field(manifest, "specs", list)]
    arrays = field(manifest, "arrays", list)
    if len(arrays) > limits.LEAVES:
        raise ValueError(f"it has {len(arrays):,} arrays, and the limit is {limits.LEAVES:,}")
    records: list[ArrayRecord] = []
    for index, entry in enumerate(arrays):
        try:
            repeats = index and entry == arrays[index - 1]  # a fast path for trees of many small arrays
            records.append(records[-1] if repeats else _array(entry, specs))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"in array {index}, {error}") from None
    return records


def _array(entry: Any, specs: list[Spec]) -> ArrayRecord:
    dtype = field(entry, "dtype", str)
    if (itemsize := itemsize_named(dtype)) is None:
        raise ValueError(f"the dtype {shown(dtype)} is unknown to this jaxckpt")
    shape, chunk_shape = _counts(entry, "shape", 0), _counts(entry, "chunk_shape", 1)
    if len(shape) != len(chunk_shape):
        raise ValueError("`shape` and `chunk_shape` differ in length")
    if any(extent > (n or 1) for n, extent in zip(shape, chunk_shape)):
        raise ValueError("`chunk_shape` is larger than `shape`")
    if math.prod(filter(None, shape)) * itemsize > limits.ARRAY_BYTES:
        raise ValueError(f"the size is over the limit of {limits.ARRAY_BYTES:,} bytes")
    if math.prod(chunk_shape) * itemsize > limits.CHUNK_BYTES:
        raise ValueError(f"the chunks are over the limit of {limits.CHUNK_BYTES:,} bytes")
    kind: Any = field(entry, "kind", str)
    if kind not in ("jax", "numpy", "scalar") or (kind == "scalar" and shape):
        raise ValueError(f"the kind {shown(kind)} is unknown or does not suit the shape")
    key_impl = field(entry, "key_impl", str, None)
    if key_impl is not None and (not shape or dtype != "uint32" or kind != "jax"):
        raise ValueError("the PRNG key's data is not a uint32 JAX array with a last axis")
    spec = _pick(entry, "spec", specs) if entry.get("spec") is not None else None
    if spec is not None and len(spec.partition) > len(shape):
        raise ValueError("the partition is longer than the shape")
    zarr = field(entry, "zarr", str, None)
    if zarr is not None and (len(zarr) > 1000 or not zarr_metadata.PATH.fullmatch(zarr)):
        raise ValueError(f"the Zarr path {shown(zarr)} is not a plain path inside the checkpoint")
    weak, big_endian = field(entry, "weak", bool, False), field(entry, "big_endian", bool, False)
    if weak and (kind != "jax" or key_impl is not None):
        raise ValueError("only a JAX array of numbers can be weak")
    if big_endian and kind == "jax":
        raise ValueError("a JAX array cannot be big-endian")
    finite = field(entry, "finite", bool, None)
    if finite is not None and dtype not in FLOATS:
        raise ValueError("only a floating-point array can say whether it is finite")
    return ArrayRecord(shape, dtype, kind, spec, weak, key_impl, big_endian, chunk_shape, zarr, finite)


def _mesh(entry: Any) -> MeshSpec:
    names, types, sizes = field(entry, "names", list), field(entry, "types", list), _counts(entry, "sizes", 1)
    if not all(type(name) is str for name in names) or not len(set(names)) == len(names) == len(sizes):
        raise ValueError("a mesh does not have one distinct name for each axis")
    if len(types) != len(names) or any(kind not in ("auto", "explicit") for kind in types):
        raise ValueError("a mesh does not have a known type for each axis")
    if math.prod(sizes) > limits.MESH_DEVICES:
        raise ValueError(f"a mesh is over the limit of {limits.MESH_DEVICES:,} devices")
    flags = (field(entry, name, bool) for name in ("whole", "local", "on_host"))
    return MeshSpec(tuple(names), sizes, tuple(types), field(entry, "group", int), *flags)


def _spec(entry: Any, meshes: list[MeshSpec]) -> Spec:
    mesh = _pick(entry, "mesh", meshes)
    partition = tuple(tuple(axes) if type(axes) is list else axes for axes in field(entry, "partition", list))
    used = [
        name for axes in partition if axes is not None for name in (axes if type(axes) is tuple else [axes])
    ]
    if any(name not in mesh.names for name in used) or len(set(used)) != len(used):
        raise ValueError("a partition names an axis twice, or one that its mesh lacks")
    return Spec(mesh, partition, field(entry, "memory_kind", str, None), field(entry, "committed", bool))


def _counts(entry: Any, name: str, least: int) -> tuple[int, ...]:
    counts = field(entry, name, list)
    if len(counts) > limits.RANK or not all(type(n) is int and n >= least for n in counts):
        raise ValueError(f"`{name}` is not a list of at most {limits.RANK} whole numbers from {least} up")
    return tuple(counts)


def _pick(entry: Any, name: str, choices: list[T]) -> T:
    index = field(entry, name, int)
    if not 0 <= index < len(choices):
        raise ValueError(f"`{name}` is {index}, and there are {len(choices)}")
    return choices[index]
