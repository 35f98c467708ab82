"""Turns the shardings that Orbax recorded into logical specs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from jaxckpt.format import limits
from jaxckpt.format.arrays import MeshSpec, Partition, Spec
from jaxckpt.format.limits import expect, field
from jaxckpt.sources.untrusted import Malformed, brief, parse_json


class Shardings:
    """The specs of one checkpoint. Device ids serve only to tell which meshes were over the same devices."""

    def __init__(self) -> None:
        self._parsed: dict[str, Spec | None] = {}
        self._groups: dict[Hashable, int] = {}
        self._ids: set[int] = set()
        self._largest = 0

    def spec(self, text: str, rank: int) -> Spec | None:
        """The spec of an array with `rank` axes, or None for a kind of sharding that has no named axes."""
        if text not in self._parsed:
            self._parsed[text] = self._parse(expect(parse_json(text), dict, "a sharding"))
        spec = self._parsed[text]
        if spec is None or len(spec.partition) <= rank:
            return spec
        # The sharding of a PRNG key may be that of its data, which has one more axis.
        if any(spec.partition[rank:]):
            raise Malformed(f"splits an array with {rank} axes as {brief(spec.partition)}")
        return spec._replace(partition=spec.partition[:rank])

    def finished(self, spec: Spec | None) -> Spec | None:
        """`spec`, with `whole` corrected now that all the checkpoint's meshes are known."""
        if spec and spec.mesh.names and math.prod(spec.mesh.sizes) < max(self._largest, len(self._ids)):
            return spec._replace(mesh=spec.mesh._replace(whole=False))
        return spec

    def _parse(self, sharding: dict[str, Any]) -> Spec | None:
        kind = sharding.get("sharding_type")
        if kind not in ("NamedSharding", "SingleDeviceSharding"):
            return None
        if kind == "SingleDeviceSharding" or sharding["axis_names"] == []:
            # Orbax does not record commitment, and an uncommitted array can be mixed with any other.
            return Spec(committed=False)
        names = tuple(map(str, field(sharding, "axis_names", list)))
        sizes = tuple(expect(n, int, "a mesh's size") for n in sharding["shape"])
        recorded = sharding.get("axis_types") or ["AxisType.Auto"] * len(names)
        types = tuple("explicit" if name == "AxisType.Explicit" else "auto" for name in recorded)
        if (
            not len(names) == len(set(names)) == len(sizes) == len(types) <= limits.RANK
            or min(sizes) < 1
            or math.prod(sizes) > limits.MESH_DEVICES
        ):
            raise Malformed(f"has an impossible mesh, with axes {brief(names)} of sizes {brief(sizes)}")
        ids = frozenset(_ids(expect(sharding.get("device_mesh") or {}, dict, "a mesh").get("mesh", [])))
        if len(ids) == math.prod(sizes):
            self._ids |= ids
        self._largest = max(self._largest, math.prod(sizes))
        group = self._groups.setdefault((math.prod(sizes), ids), len(self._groups))
        return Spec(MeshSpec(names, sizes, types, group), _partition(sharding["partition_spec"], names))


def _partition(entries: Any, names: tuple[str, ...]) -> Partition:
    axes = [
        () if entry is None else tuple(map(str, entry)) if isinstance(entry, list) else (str(entry),)
        for entry in expect(entries, list, "a partition spec")
    ]
    used = [name for entry in axes for name in entry]
    if len(set(used)) != len(used) or not set(used) <= set(names):
        raise Malformed(f"has the partition spec {brief(entries)} on a mesh with axes {brief(names)}")
    return tuple(entry[0] if len(entry) == 1 else entry or None for entry in axes)


def _ids(devices: Any) -> list[int]:
    if isinstance(devices, list):
        return [found for part in devices for found in _ids(part)]
    return [field(devices, "id", int)]
