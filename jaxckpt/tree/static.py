"""What a save leaves out, and a load takes from `like`: callables, static fields and other attributes.

A callable that owns weights is refused. Any other state in them may be a constant, so a save records its
checksum. A load compares that with `like`, and a manager with its next save.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import io
import logging
import math
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.errors import MismatchError
from jaxckpt.format.chunks import crc32c
from jaxckpt.format.nodes import BASIC, NOT_A_VALUE, Placeholder, recorded
from jaxckpt.format.paths import joined
from jaxckpt.reporting.text import array_text, shortened, some
from jaxckpt.tree import stateful
from jaxckpt.tree.containers import Unsupported, attributes, is_abstract, is_array, is_instance, named_static

Checksums = dict[str, str]  # by path
UNKNOWN = ""  # the checksum of an array that has no values, as it is abstract, traced or deleted
_TO_SAVE_IT = "Make it a leaf of the tree, or teach jaxckpt its holder's type with `jaxckpt.register`."

# These libraries keep state in arrays, so a plain number in one of their callables is only a setting.
_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "flax", "optax", "equinox", "keras"})
# Objects of these types are shared by the whole program, so they do not count as a callable's state.
_SHARED = (type, types.ModuleType, logging.Logger, io.IOBase)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# These hold values that cannot be reached through attributes.
_OPAQUE: tuple[type, ...] = (operator.methodcaller, operator.itemgetter, type({}.values()), type({}.items()))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LARGEST_IN_A_FILE = 2**24  # elements; a larger array there is a data set, which no save should read
# JAX's arrays never change, so each is copied from its device only once. They are known by id.
_known: dict[int, tuple[weakref.ref[Any], str]] = {}


class _Reached(NamedTuple):
    value: Any
    step: str
    parent: _Reached | None
    captured: bool  # through a closure or a default argument
    variable: bool  # a number here may change from call to call
    setting: bool = False  # a library's function captured it, as an optimizer does its learning rate


class State(NamedTuple):
    """An array, a random generator, an iterator or a number inside something that is not saved."""

    value: Any
    steps: tuple[str, ...]  # the way to it, in Python's notation
    is_weights: bool  # it is an array that its holder owns, and not one that a function captured
    is_array: bool  # or a random generator, whose state is one

    @property
    def place(self) -> str:
        return f" at `{shortened(''.join(self.steps), 120)}`" if self.steps else ""

    @property
    def path(self) -> str:
        return joined(*[step.removeprefix(".<closure>").strip(".[]'") for step in self.steps])


def placeholder(x: Any) -> Placeholder | None:
    """What stands for the leaf `x` if it is recorded by name only. The name is the same on every process."""
    if isinstance(x, Placeholder):
        return x
    if is_instance(x, "equinox.nn._shared", "SharedNode"):  # which stands in place of a shared layer
        return Placeholder("equinox.nn.SharedNode")
    if not callable(x) or isinstance(x, type):
        return None
    while isinstance(x, functools.partial):
        x = x.func
    named = x if isinstance(getattr(x, "__qualname__", None), str) else type(x)
    return Placeholder(f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}")


class Search:
    """Finds the state in what one tree leaves out. Layers share their activations and configurations."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, list[State]]] = {}  # each is kept alive, so no other takes its id

    def states(self, x: Any) -> list[State]:
        if (found := self._found.get(id(x))) is None:
            found = self._found[id(x)] = x, list(_states(x))
        return found[1]

    def weights(self, x: Any) -> State | None:
        return next((state for state in self.states(x) if state.is_weights), None)

    def in_function(self, function: Any) -> Checksums:
        """The checksums of all the state in a callable leaf. Raises Unsupported."""
        if isinstance(function, Placeholder):
            return dict(function.left_out)
        return _checksums([("", state) for state in self.states(function)])

    def in_static(self, holder: Any, static: Sequence[tuple[Any, Any]]) -> Checksums:
        """The checksums of the arrays in the `static` pairs of a container. Raises Unsupported."""
        if not self._any([value for _, value in static]):
            return {}
        named = named_static(holder, static)
        return _checksums([(str(key), s) for key, value in named for s in self.states(value) if s.is_array])

    def _any(self, values: Iterable[Any]) -> bool:
        """Whether there is state in `values`. Layers have tuples of their own, but share what is in them."""
        for x in values:
            if type(x) in BASIC:
                continue
            if type(x) is tuple:
                found = self._any(x)
            elif id(x) not in self._found and is_instance(x, "flax.nnx", "GraphDef"):
                found = self._any([value for _, value in _static_attributes(x)])
            else:
                found = bool(self.states(x))
            if found:
                return True
        return False


def check_unchanged(previous: Mapping[str, str] | None, now: Mapping[str, str]) -> None:
    """Raise if something that two saves of one run leave out is not a constant."""
    if changed := [
        path for path, checksum in (previous or {}).items() if now.get(path, checksum) != checksum
    ]:
        raise MismatchError(
            f"{some(changed)} changed since the last save, but would not be saved: callables, static fields "
            "and other attributes come from `like`.",
            remedy=_TO_SAVE_IT,
            leaf=changed[0],
        )


def _checksums(states: Sequence[tuple[str, State]]) -> Checksums:
    found = collections.defaultdict(list)
    for key, state in states:
        try:
            found[joined(key, state.path)].append(_checksum(state.value))
        except Unsupported as error:
            what, remedy = error.args
            place = state._replace(steps=(key, *state.steps)).place
            raise Unsupported(f"holds {what}{place}, which would not be saved", remedy) from None
    # The members of a set share a path, and have no order.
    return {path: UNKNOWN if UNKNOWN in each else " ".join(sorted(each)) for path, each in found.items()}


def _checksum(x: Any) -> str:
    """Text that is the same for equal values, wherever they are placed."""
    if isinstance(x, random.Random):
        return f"generator {crc32c(repr(x.getstate()).encode()):08x}"
    if isinstance(x, np.random.Generator | np.random.RandomState):
        state = x.bit_generator.state if isinstance(x, np.random.Generator) else x.get_state(legacy=False)
        with np.printoptions(threshold=sys.maxsize, linewidth=sys.maxsize):
            return f"generator {crc32c(repr(state).encode()):08x}"
    if isinstance(x, Iterator):
        raise Unsupported(
            f"the position of a {type(x).__name__}",
            "Leave it out of the tree, or save the position, as `jaxckpt.Stateful` does.",
        )
    if not is_array(x) and isinstance(x, int | float | complex):
        return hex(x) if isinstance(x, int) and x.bit_length() > 128 else str(x)
    if is_abstract(x) or is_instance(x, "jax.core", "Tracer"):
        return UNKNOWN
    if _is_in_a_file(x) and math.prod(x.shape) > _LARGEST_IN_A_FILE:
        return array_text(x.dtype, x.shape)
    if not is_instance(x, "jax", "Array"):
        try:
            array = np.asarray(x[...] if is_instance(x, "jax", "Ref") else x, order="C")
        except Exception as error:
            raise Unsupported(f"a {type(x).__name__} that NumPy cannot read ({error})", _TO_SAVE_IT) from None
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.reshape(-1).view(np.uint8)
        return f"{array_text(array.dtype, array.shape)} {crc32c(data):08x}"
    if (key := id(x)) not in _known:
        if x.is_deleted():
            return UNKNOWN
        if not x.is_fully_addressable and not x.is_fully_replicated:
            raise Unsupported("an array that is spread over several processes", _TO_SAVE_IT)
        jax = sys.modules["jax"]
        with jax.transfer_guard("allow"):
            host = np.asarray(x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x))
        _known[key] = weakref.ref(x, lambda _: _known.pop(key, None)), _checksum(host)
    return _known[key][1]


def _states(x: Any) -> Iterator[State]:
    seen: dict[tuple[int, ...], Any] = {}  # each is kept alive, so that no other takes its id
    waiting = collections.deque([_Reached(x, "", None, False, False)])
    while waiting:
        value, _, _, captured, variable, setting = at = waiting.popleft()
        # A weak proxy owns nothing, and raises on any access once its object is gone.
        if type(value) in weakref.ProxyTypes or isinstance(value, _SHARED):
            continue
        key = id(value), captured, setting, variable and not callable(value)
        if _is_tensor(value):
            if not (setting and getattr(value, "shape", None) == ()):
                owned = not (captured or is_abstract(value) or isinstance(value, np.generic))
                yield State(value, _steps(at), owned, True)
        elif isinstance(value, int | float | complex):
            if variable:
                yield State(value, _steps(at), False, False)
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):
                yield State(value, _steps(at), False, True)
        elif recorded(value) is NOT_A_VALUE and key not in seen:
            seen[key] = value
            if isinstance(value, Iterator):
                yield State(value, _steps(at), False, False)
            waiting += _inside(at)


def remedy(x: Any) -> str:
    """How to save the weights of `x`."""
    if stateful.has_methods(x):
        return "Wrap it in `jaxckpt.Stateful`, which saves its state and sets it again on loading."
    if any(is_instance(x, "keras", name) for name in ("Layer", "Optimizer", "Metric", "Variable")):
        return (
            "Wrap its model in `jaxckpt.Stateful`, or save the `value` of each Keras variable, and `assign` "
            "what is loaded."
        )
    if is_instance(x, "flax.linen", "Module"):
        return "Save its `variables`, and `bind` the module to them after loading."
    if isinstance(x, functools.partial):
        return "Bind the arrays with `jax.tree_util.Partial`, or save them as leaves of their own."
    if isinstance(x, _METHODS) or hasattr(x, "__wrapped__") or isinstance(x, types.FunctionType):
        return "Save the arrays, or the object that holds them, and make the function again after loading."
    return (
        "Make its class a dataclass or a pytree, or teach jaxckpt the type with "
        f"`jaxckpt.register({type(x).__name__}, ...)`."
    )


def _is_tensor(x: Any) -> bool:
    """Whether `x` is an array of any library, such as a Keras variable."""
    if isinstance(x, np.ndarray):
        return not x.dtype.hasobject
    return is_array(x) or hasattr(type(x), "__array__") or is_instance(x, "jax", "Ref")


def _is_in_a_file(x: Any) -> bool:
    """Whether `x` is a memory map, or an array of HDF5, Zarr or Dask. Those outlive the program."""
    return isinstance(x, np.memmap) or (not is_array(x) and hasattr(type(x), "chunks"))


def _inside(at: _Reached) -> Iterator[_Reached]:
    x, _, _, captured, variable, setting = at
    module = str(type(x).__module__)
    if callable(x):
        variable = _is_users_object(x)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(x, dict | types.MappingProxyType):
        items = x.items()
    elif isinstance(x, list | tuple | collections.deque | np.ndarray):
        items = enumerate(x.flat if isinstance(x, np.ndarray) else x)
    elif isinstance(x, set | frozenset):
        items = ((None, item) for item in x)
    elif isinstance(x, _OPAQUE) or is_instance(x, "jax.tree_util", "PyTreeDef"):
        items = ((None, item) for item in gc.get_referents(x))
    elif is_instance(x, "flax.nnx", "GraphDef"):
        yield from (at._replace(value=item, step=f".{key}", parent=at) for key, item in _static_attributes(x))
        return
    elif module.startswith("jax.") and type(x).__name__.endswith("Jaxpr"):  # which captures as a closure does
        yield _Reached(getattr(x, "consts", None), ".consts", at, True, False)
    elif isinstance(x, threading.local):
        items = vars(x).items()
    elif isinstance(x, functools.partial):
        for name in ("func", "args", "keywords"):
            yield _Reached(getattr(x, name), f".{name}", at, captured, False, setting)
    elif isinstance(x, _METHODS):
        yield _Reached(x.__self__, ".__self__", at, captured, _is_users_object(x.__self__))
        yield _Reached(getattr(x, "__func__", None), ".__func__", at, captured, False)
        return
    elif isinstance(x, types.FunctionType):
        variable = not hasattr(x, "__wrapped__")  # for attributes of its own, as in `f.calls += 1`
        in_library = str(x.__module__).partition(".")[0] in _LIBRARIES
        yield _Reached(x.__defaults__, ".__defaults__", at, True, False, in_library)
        yield _Reached(x.__kwdefaults__, ".__kwdefaults__", at, True, False, in_library)
        assigned = () if in_library or not x.__closure__ else _assigned(x.__code__)
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or ()):
            try:
                yield _Reached(
                    cell.cell_contents, f".<closure>.{name}", at, True, name in assigned, in_library
                )
            except ValueError:  # the variable has no value
                continue
    elif module.startswith("jaxckpt."):  # such as the manager, in a trainer whose method is in the tree
        return
    for key, item in list(items):
        if variable or type(item) not in BASIC:
            step = f"[{key!r}]" if type(key) in (int, str) else "[...]"
            yield _Reached(item, step, at, captured, variable, setting)
    # JAX's own objects, such as meshes and compiled functions, hold caches. Only what they wrap counts.
    wrapper = module.startswith(("jax.", "jaxlib.")) and not module.startswith("jax.experimental.sparse")
    for name, item in attributes(x).items():
        pythons = str(name).startswith("__") and name != "__wrapped__" and not is_array(item)
        if not pythons and (not wrapper or callable(item)):
            yield _Reached(item, f".{name}", at, captured, variable)


def _static_attributes(graphdef: Any) -> list[tuple[Any, Any]]:
    """All that may hold state in a GraphDef, which is large."""
    values = [(key, getattr(kind, "value", None)) for key, kind in graphdef.attributes]
    return [item for item in values if type(item[1]) not in BASIC and item[0] != "_pytree__nodes"]


def _is_users_object(x: Any) -> bool:
    cls = type(x)
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    if packages[0] in sys.stdlib_module_names:
        return False
    frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return not frozen and _LIBRARIES.isdisjoint(packages)


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType) -> frozenset[str]:
    """The closure variables that `code` assigns to, as with `nonlocal`."""
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF")


def _steps(at: _Reached) -> tuple[str, ...]:
    steps = []
    while at.parent is not None:
        steps.append(at.step)
        at = at.parent
    return tuple(reversed(steps))
