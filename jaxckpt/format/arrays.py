"""What is known about an array apart from its bytes: shape, dtype, type and logical spec."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]  # (start, stop) on each axis
# For each dimension: not split, split over one mesh axis, or over several (major first).
Partition = tuple[str | tuple[str, ...] | None, ...]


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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def leaf_shape(self) -> tuple[int, ...]:
        """The shape that the user sees."""
        return self.shape[:-1] if self.key_impl else self.shape
