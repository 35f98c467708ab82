"""Takes containers and registered types apart, one level at a time, and rebuilds them.

Optional libraries are looked for in `sys.modules`: a tree cannot hold objects of one that is not imported.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxckpt.errors import UnsupportedTypeError
from jaxckpt.format.nodes import BASIC, NOT_A_VALUE, class_name, recorded_key
from jaxckpt.reporting.text import shortened

T = TypeVar("T")
Rebuild = Callable[..., Any]


class Container(NamedTuple):
    kind: str  # a kind of branch, or "" for a wrapper that the description leaves out
    keys: Sequence[Any]  # none for a wrapper
    children: Sequence[Any]
    # From new children to a new container. It outlives `like`, so it must not refer to the old children.
    rebuild: Rebuild
    info: dict[str, Any] | None = None
    shared: bool = False  # it is one object wherever it appears
    # For a container that may contain itself: makes an empty instance, which `rebuild` then fills.
    empty: Callable[[], Any] | None = None
    # The static (key, value) pairs, which are not saved but may contain arrays. An unknown key is None.
    static: Sequence[tuple[Any, Any]] = ()
    # For a namedtuple or mapping with a custom JAX flatten: the same object, taken apart by its fields.
    by_fields: Container | None = None


class Unsupported(Exception):
    """Something cannot be saved. The arguments are the problem, worded to follow its path, and the remedy."""

    def at(self, keys: Sequence[str], tree: str = "the tree") -> UnsupportedTypeError:
        path = "/".join(keys)
        subject = f"`{shortened(path, 300)}` in {tree}" if keys else f"The root of {tree}"
        return UnsupportedTypeError(f"{subject} {self.args[0]}.", remedy=self.args[1], leaf=path)


@dataclasses.dataclass(frozen=True)
class PerProcess(Generic[T]):
    """A subtree that each process saves for itself and gets back, such as a data loader's position.

        save(path, {"model": model, "data": PerProcess(loader.get_state())})
        state = load(path, {"model": model, "data": PerProcess(...)})
        loader.set_state(state["data"].value)

    If the number of processes has changed, `reshard` in `like` is called with the list of the saved values,
    and returns this process's. With no `like`, `value` is then that list.
    """

    value: T
    reshard: Callable[[list[Any]], Any] | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.reshard is not None and not callable(self.reshard):
            raise TypeError(f"`reshard` takes a function of the list of saved values, not {self.reshard!r}.")


class Registration(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


BY_CLASS: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}


def register(cls: type[T], *, name: str, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Teach jaxckpt to save and load instances of exactly `cls`.

    `encode` turns an instance into any tree that can be saved, and `decode` turns that tree into an instance.
    The checkpoint records `name`, so the class is free to move.

        register(Fraction, name="fraction", encode=Fraction.as_integer_ratio, decode=lambda x: Fraction(*x))
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, and was given an instance of {type(cls).__name__}.")
    if not isinstance(name, str) or not name:
        raise TypeError(f"The name for {cls.__name__} must be text that is not empty, not {name!r}.")
    if not callable(encode) or not callable(decode):
        raise TypeError(f"`encode` and `decode` for {cls.__name__} must be functions.")
    if cls in BASIC or cls in (dict, list, tuple, np.ndarray):
        raise ValueError(f"{cls.__name__} is built into jaxckpt. Register a class of your own.")
    # A class defined again under the same name, as in a notebook, takes the old one's place.
    if name in BY_NAME and class_name(BY_NAME[name].cls) != class_name(cls):
        raise ValueError(f"The name {name!r} already stands for {class_name(BY_NAME[name].cls)}.")
    BY_CLASS[cls] = BY_NAME[name] = Registration(cls, name, encode, decode)


def is_array(x: Any) -> bool:
    """Whether `x` is an array, a NumPy scalar or a ShapeDtypeStruct."""
    return _is_array_class(type(x))  # type: ignore[arg-type]


def is_abstract(x: Any) -> bool:
    return is_instance(x, "jax", "ShapeDtypeStruct")


@functools.lru_cache(maxsize=512)
def _is_array_class(cls: type) -> bool:
    jax = sys.modules.get("jax")
    if issubclass(cls, np.ndarray | np.generic):
        return True
    return jax is not None and issubclass(cls, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer)


def is_instance(x: Any, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(x, cls)


def split_mapping(kind: str, items: Any, make: Callable[[Any], Any]) -> Container:
    keys = tuple(items)
    return Container(kind, keys, tuple(items.values()), lambda children: make(zip(keys, children)))


def split_pytree(x: Any) -> Container | None:
    if (jax := sys.modules.get("jax")) is None:
        return None
    if is_instance(x, "jax", "Ref"):
        return Container("", (), (x[...],), lambda c: c[0] if is_abstract(c[0]) else jax.new_ref(c[0]))
    at_top = iter([False])
    flat, treedef = jax.tree_util.tree_flatten_with_path(x, is_leaf=lambda _: next(at_top, True))
    if flat and not flat[0][0]:
        return None
    keys = [_key_of(path[0]) for path, _ in flat]
    if len(set(keys)) < len(keys):
        keys = list(range(len(keys)))
    children = [child for _, child in flat]
    static = [("func", x.func)] if isinstance(x, functools.partial) else [(None, treedef.node_data()[1])]
    return Container(
        "object",
        keys,
        children,
        treedef.unflatten,
        {"class": class_name(type(x))},
        static=may_hold_arrays(static),
    )


def split_equinox_state(x: Any) -> Container | None:
    """The top level of an `eqx.nn.State`, keyed by its markers and not by position."""
    if not is_instance(x, "equinox.nn", "State"):
        return None
    try:
        children, markers = x.tree_flatten()
    except ValueError:
        problem = "is an Equinox State that has been replaced"
        raise Unsupported(problem, "Use the one that `set` returned.") from None
    if not all(isinstance(marker, str | int) for marker in markers):
        problem = "is an Equinox State whose entries have no names"
        raise Unsupported(problem, "Make it with `eqx.nn.make_with_state`.")
    rebuild = functools.partial(type(x).tree_unflatten, markers)
    return Container("object", markers, children, rebuild, {"class": class_name(type(x))})


def may_hold_arrays(items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The pairs whose values are more than numbers, text and tuples of those."""
    return [item for item in items if type(item[1]) not in BASIC and not _is_basic(item[1])]


def named_static(holder: Any, static: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """A pytree's auxiliary data has no keys, so its parts are named by the attributes that hold them."""
    names = {id(value): name for name, value in attributes(holder).items()} if static else {}
    named, waiting = [], list(static)
    for key, value in waiting:
        if key is None and id(value) not in names and isinstance(value, tuple):
            waiting += may_hold_arrays((None, item) for item in value)
        else:
            named.append((names.get(id(value), "<static>") if key is None else key, value))
    return named


def _is_basic(x: Any) -> bool:
    return type(x) is tuple and all(type(item) in BASIC or _is_basic(item) for item in x)


def own_flatten(x: Any, by_fields: Container) -> Container:
    """`by_fields`, unless the class of `x` is registered with JAX to flatten in another way."""
    if (own := split_pytree(x)) is None:
        return by_fields
    if list(own.keys) == list(by_fields.keys) and all(map(operator.is_, own.children, by_fields.children)):
        return by_fields
    return own._replace(by_fields=by_fields)


def _key_of(entry: Any) -> Any:
    for field in ("name", "key", "idx"):
        if hasattr(entry, field):
            return getattr(entry, field)
    return str(entry) if recorded_key(entry) is NOT_A_VALUE else entry


def split_dataclass(x: Any) -> Container | None:
    if isinstance(x, type) or not dataclasses.is_dataclass(x):
        return None
    cls: Any = type(x)
    fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if hasattr(x, field.name)}
    keys, others = list(fields), {name: value for name, value in attributes(x).items() if name not in fields}

    def rebuild(children: Sequence[Any]) -> Any:
        new = cls.__new__(cls)  # no __init__, which would run __post_init__ on its own results
        for name, value in (*others.items(), *zip(keys, children)):
            object.__setattr__(new, name, value)
        return new

    info = {"class": class_name(cls)}
    return Container("object", keys, list(fields.values()), rebuild, info, static=list(others.items()))


def attributes(x: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__`, and in the slots of its class and its bases."""
    state: Any = object.__getstate__(x)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}
