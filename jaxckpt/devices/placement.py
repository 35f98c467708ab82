"""Chooses the sharding and layout of each loaded array."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxckpt.devices import hardware
from jaxckpt.devices.hardware import Device, axes_of, partition_of
from jaxckpt.devices.meshes import Loads, Seats, apply_rules, fit_partition, names_in, resize, seat
from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo, MeshSpec, Spec
from jaxckpt.format.dtypes import is_numeric
from jaxckpt.reporting.text import array_text, printable

_UNPLACED = Spec(committed=False)


class Leaf(Protocol):
    """The properties of a leaf that determine its placement."""

    @property
    def path(self) -> str: ...
    @property
    def info(self) -> ArrayInfo: ...
    @property
    def like(self) -> Any: ...
    @property
    def to(self) -> Any: ...
    @property
    def logical_axes(self) -> tuple[Any, ...] | None: ...


class Target(NamedTuple):
    sharding: Sharding
    committed: bool = True
    layout: Any = None  # None for the device's default


class Placement:
    """The targets of one load's leaves, under the calling thread's mesh and default device.

    No backend is started until some leaf needs a device.
    """

    def __init__(self, leaves: Sequence[Leaf], rules: Any) -> None:
        self._leaves = leaves
        self._rules = _checked_rules(rules)
        try:
            mesh = jax.sharding.get_mesh()
        except ValueError:  # `get_mesh` raises this only while tracing
            raise ValueError(
                "jaxckpt.load cannot run inside `jit`, `eval_shape` or another transformation. "
                "Load outside it; `jaxckpt.inspect` gives shapes and dtypes without reading arrays."
            ) from None
        self._ambient = None if mesh.empty else mesh
        self._default = jax.config.jax_default_device  # type: ignore[attr-defined]
        self._known: dict[Any, Target | None] = {}
        if (
            rules is not None
            and leaves
            and not self._ambient
            and not any(isinstance(x.to, Mesh) for x in leaves)
        ):
            raise ValueError(
                "rules= needs a mesh to map onto. Pass to=mesh, or load under jax.set_mesh(mesh)."
            )

    def target(self, leaf: Leaf) -> Target | None:
        """The sharding and layout for `leaf`, or None to load it as a NumPy array."""
        like = leaf.like
        committed = like.committed if isinstance(like, jax.Array) else True
        # Layout is irrelevant below two dimensions.
        ordered = len(leaf.info.shape) > 1
        layout = _layout(getattr(like, "format", None)) if ordered and not leaf.info.key_impl else None
        sharding = getattr(like, "sharding", None)
        key = (leaf.info, leaf.to, leaf.logical_axes, type(like), sharding, committed, layout)
        try:
            return self._known[key]
        except KeyError:
            remember = True
        except TypeError:  # an unhashable argument; `_choose` reports it if it is invalid
            remember = False
        to = leaf.to
        if isinstance(to, Format):
            to, layout = to.sharding, _layout(to) or layout
        target = self._choose(leaf, to)
        if target is not None:
            _check(leaf, target.sharding)
            target = _with_layout(leaf, target, layout)
        if remember:
            self._known[key] = target
        return target

    def _choose(self, leaf: Leaf, to: Any) -> Target | None:
        like, saved = leaf.like, leaf.info.spec or _UNPLACED
        on_host = isinstance(like, np.ndarray | np.generic | _HostStruct)
        for_jax = leaf.info.kind == "jax" if like is None else not on_host
        if isinstance(to, str) and to == "numpy":
            return None
        if to is not None:
            if not isinstance(to, Mesh | Sharding | jax.Device):
                raise TypeError(
                    f"to= gives {to!r} for {printable(leaf.path)}. "
                    'Give "numpy", a device, a sharding, a Format, a Mesh, a tree of those, or a function '
                    "that is called as to(path, LeafInfo) and returns one."
                )
            if not for_jax and (leaf.info.kind == "scalar" or not _jax_holds(leaf.info.dtype)):
                return None  # such as a data loader's int64 state, in a tree that is sent to a mesh
            if isinstance(to, Mesh):
                return self._on_mesh(leaf, to)
            return Target(to) if isinstance(to, Sharding) else _on_device(to, saved.memory_kind, True)
        if not for_jax:
            return None

        sharding = getattr(like, "sharding", None)
        if isinstance(sharding, Sharding) and not _is_abstract(sharding):
            return Target(sharding, like.committed if isinstance(like, jax.Array) else True)

        spec = self._spec(leaf)
        if self._default is not None and not spec.mesh.names:
            default = self._default
            device = jax.local_devices(backend=default)[0] if isinstance(default, str) else default
            return _on_device(device, spec.memory_kind, spec.committed)
        if self._ambient is not None:
            return self._on_mesh(leaf, self._ambient)

        moved_to_cpu = spec.mesh.on_host and self._pool_key(spec.mesh)[0]
        if not spec.mesh.names and not spec.committed:
            return _on_device(hardware.own(self._pool(spec.mesh))[0], spec.memory_kind, moved_to_cpu)
        place = self._fitted[spec.mesh]
        if isinstance(place, Mesh):
            return _named(place, spec.partition, leaf, spec.memory_kind)
        return _on_device(place, spec.memory_kind, True)

    def _on_mesh(self, leaf: Leaf, mesh: Mesh) -> Target:
        like, saved = _named_sharding(leaf.like), leaf.info.spec or _UNPLACED
        partition: Sequence[Any]
        if leaf.logical_axes is not None and (self._rules is not None or not (like or saved.mesh.names)):
            partition = apply_rules(leaf.logical_axes, self._rules or ())
        else:
            partition = partition_of(like) if like else saved.partition
        return _named(mesh, partition, leaf, self._spec(leaf).memory_kind)

    def _spec(self, leaf: Leaf) -> Spec:
        """The saved spec, with the axes of `like`'s sharding in its place if that has any."""
        saved, like = leaf.info.spec or _UNPLACED, _named_sharding(leaf.like)
        if like is None:
            return saved
        axes = axes_of(like.mesh)
        same_devices = saved.mesh.names and (saved.mesh.whole or like.mesh.size == np.prod(saved.mesh.sizes))
        base = saved.mesh if same_devices else MeshSpec()
        mesh = base._replace(names=axes.names, sizes=axes.sizes, types=axes.types)
        memory_kind = (
            saved.memory_kind if _is_abstract(like) and like.memory_kind is None else like.memory_kind
        )
        return Spec(mesh, partition_of(like), memory_kind)

    def _pool_key(self, mesh: MeshSpec) -> tuple[bool, bool]:
        """Whether the mesh goes on CPU devices despite accelerators, and whether only on local devices."""
        beside = (
            mesh.on_host and hardware.is_accelerator(hardware.default_devices()[0]) and hardware.cpu_devices()
        )
        return bool(beside), mesh.local and jax.process_count() > 1

    def _pool(self, mesh: MeshSpec) -> list[Device]:
        on_cpu, local = self._pool_key(mesh)
        devices = hardware.cpu_devices() if on_cpu else hardware.default_devices()
        return hardware.own(devices) if local else devices

    @functools.cached_property
    def _fitted(self) -> dict[MeshSpec, Mesh | Device]:
        """For each saved mesh, the equivalent mesh or device among the available devices."""
        loads: dict[MeshSpec, Loads] = defaultdict(Counter)
        for leaf in self._leaves:
            spec = self._spec(leaf)
            if spec.mesh.names or spec.committed:
                loads[spec.mesh][leaf.info.leaf_shape, spec.partition] += leaf.info.nbytes
        pools: dict[tuple[bool, bool], list[MeshSpec]] = defaultdict(list)
        for mesh in sorted(loads, key=lambda mesh: not mesh.names):
            pools[self._pool_key(mesh)].append(mesh)

        fitted: dict[MeshSpec, Mesh | Device] = {}
        for meshes in pools.values():
            pool = self._pool(meshes[0])
            seats, own = seat(meshes, len(pool)), hardware.own(pool)
            # One `jit` needs its arrays' devices in one order, so the first mesh of a group sets it.
            leaders: dict[Seats, Mesh] = {}
            named_groups = {mesh.group for mesh in meshes if mesh.names}
            for mesh in meshes:
                run = seats[mesh.group]
                if mesh.names:
                    sizes = resize(mesh, run.size, loads[mesh])
                    devices = pool[run.first : run.first + run.size]
                    fitted[mesh] = _make_mesh(mesh, sizes, devices, leaders.get(run))
                    leaders.setdefault(run, fitted[mesh])
                elif mesh.group in named_groups:  # it shared its one device with a mesh that may have grown
                    fitted[mesh] = leaders[run] if run.size > 1 else pool[run.first]
                else:
                    fitted[mesh] = own[run.first % len(own)]
        return fitted


def _layout(format: Any) -> Layout | None:
    layout = getattr(format, "layout", None)
    return layout if isinstance(layout, Layout) else None  # `Layout.AUTO` is not a `Layout`


def _with_layout(leaf: Leaf, target: Target, layout: Layout | None) -> Target:
    if layout is None:
        return target
    order, like = layout.major_to_minor, leaf.like
    if len(order) != len(leaf.info.shape):
        raise MismatchError(
            f"{leaf.path or 'The array'} is {array_text(leaf.info.dtype, leaf.info.shape)}, "
            f"which cannot take a layout of {len(order)} axes.",
            remedy="Give `to` as a tree, with a Format for each leaf that needs one.",
            leaf=leaf.path,
        )
    if isinstance(like, jax.Array) and not _layout(leaf.to) and target.sharding != like.sharding:
        # The tiling of `like` may not suit another sharding, so only a non-default axis order is kept.
        layout = None if list(order) == sorted(order) else Layout(order)
    return target._replace(layout=layout)


def _make_mesh(mesh: MeshSpec, sizes: tuple[int, ...], devices: list[Device], leader: Mesh | None) -> Mesh:
    types = tuple(AxisType.Explicit if kind == "explicit" else AxisType.Auto for kind in mesh.types)
    if leader is None:
        try:
            return jax.make_mesh(sizes, mesh.names, axis_types=types, devices=devices)
        except (ValueError, AssertionError, NotImplementedError):
            pass  # `make_mesh` rejects multi-slice devices, and shapes that do not fit a TPU's topology
    order = np.array(devices) if leader is None else leader.devices
    return Mesh(order.reshape(sizes), mesh.names, axis_types=types)


def _named(mesh: Mesh, partition: Sequence[Any], leaf: Leaf, memory_kind: str | None) -> Target:
    names = {str(name): name for name in mesh.axis_names}
    fitted = fit_partition(partition, leaf.info.leaf_shape, dict(zip(names, mesh.axis_sizes)))
    split = [tuple(names[name] for name in names_in(axes)) for axes in fitted]
    # Whether an axis is reduced is part of an array's type, and decides how its gradient is summed.
    free = {name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind == AxisType.Explicit}
    free, like = free.difference(*split), _named_sharding(leaf.like)
    sums = {name: free & getattr(like.spec, name) for name in ("reduced", "unreduced")} if like else {}
    spec = PartitionSpec(*(axes or None for axes in split), **sums)  # type: ignore[no-untyped-call]
    kind = _supported(memory_kind, mesh.local_devices[0]) if memory_kind and mesh.local_devices else None
    return Target(NamedSharding(mesh, spec, memory_kind=kind))


def _on_device(device: Device, memory_kind: str | None, committed: bool) -> Target:
    kind = _supported(memory_kind, device)
    return Target(hardware.sharding_on(device, kind), committed or kind is not None)


def _supported(memory_kind: str | None, device: Device) -> str | None:
    return memory_kind if any(m.kind == memory_kind for m in device.addressable_memories()) else None


def _is_abstract(sharding: Sharding) -> bool:
    return isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)


def _named_sharding(like: Any) -> NamedSharding | None:
    sharding = getattr(like, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


class _HostStruct(jax.ShapeDtypeStruct):
    """Stands for a NumPy value that JAX cannot hold, such as a data loader's int64 state."""


def struct_of(info: ArrayInfo) -> Any:
    """A `ShapeDtypeStruct` with no sharding, which in `like` loads the saved array."""
    if info.key_impl:
        dtype: Any = jax.random.key_dtype(info.key_impl)
        info = info._replace(shape=info.leaf_shape, dtype=dtype)
    struct: Any = jax.ShapeDtypeStruct if info.kind == "jax" or _jax_holds(info.dtype) else _HostStruct
    return struct(info.shape, info.dtype, weak_type=info.weak)


def _jax_holds(dtype: np.dtype[Any]) -> bool:
    return is_numeric(dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _check(leaf: Leaf, sharding: Sharding) -> None:
    info = leaf.info
    what = f"{leaf.path or 'The array'} is {array_text(info.dtype, info.leaf_shape)}"
    if not is_numeric(info.dtype):
        raise MismatchError(f'{what}, which JAX cannot hold. Load it with to="numpy".')
    if not _jax_holds(info.dtype):
        narrow = jax.dtypes.canonicalize_dtype(info.dtype)
        raise MismatchError(
            f"{what}, which JAX would narrow to {narrow} while x64 is off.",
            remedy='Set jax_enable_x64, load with to="numpy", or pass cast=True and a `like` of the narrower '
            "type.",
        )
    try:
        if isinstance(sharding, NamedSharding) and any(partition_of(sharding)[len(info.leaf_shape) :]):
            raise ValueError("the spec has more dimensions than the array")
        if _is_abstract(sharding):
            raise ValueError("its mesh is abstract")
        if getattr(getattr(sharding, "spec", None), "unreduced", None):
            raise ValueError("it is unreduced, so the replicas would be added up")
        sharding.shard_shape(info.leaf_shape)
    except (ValueError, IndexError) as error:
        raise MismatchError(
            f"{what}, which cannot take the sharding {sharding}: {error}",
            remedy="Give this leaf a sharding of its own, or pass to=mesh, which drops the axes that do not "
            "divide.",
        ) from None


def _checked_rules(rules: Any) -> list[tuple[str, Any]] | None:
    if rules is None:
        return None
    pairs = list(
        rules.items() if isinstance(rules, Mapping) else rules if isinstance(rules, Iterable) else [rules]
    )
    if not all(
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(isinstance(name, str) for name in (pair[0], *names_in(pair[1])))
        for pair in pairs
    ):
        raise TypeError(f"rules= must be pairs such as [('embed', None), ('mlp', 'model')], not {rules!r}.")
    return [(name, axes) for name, axes in pairs]
