"""Callables are saved by name only. This module names them, and finds any state that would be lost."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import io
import logging
import operator
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxckpt.format.nodes import BASIC, NOT_A_VALUE, Placeholder, recorded
from jaxckpt.reporting.text import shortened
from jaxckpt.tree import equinox, stateful
from jaxckpt.tree.containers import attributes, is_abstract, is_array, is_instance

# These libraries keep state in arrays, so a plain number in one of their callables is only a setting.
_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "flax", "optax", "equinox", "keras"})
# Objects of these types are shared by the whole program, so they do not count as a callable's state.
_SHARED = (type, types.ModuleType, logging.Logger, io.TextIOBase)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# These hold values that cannot be reached through attributes.
_OPAQUE: tuple[type, ...] = (operator.methodcaller, operator.itemgetter, type({}.values()), type({}.items()))


class State(NamedTuple):
    text: str  # what it is and where, such as "an array at .layers[0].kernel"
    is_weights: bool  # it is an array that the callable owns, and not one that a function captured
    may_be_weights: bool = False  # or a captured array with axes, unlike a learning rate


class _Reached(NamedTuple):
    value: Any
    step: str
    parent: _Reached | None
    captured: bool  # through a closure or a default argument
    variable: bool  # a number here may change from call to call


def placeholder(x: Any) -> Placeholder | None:
    """What stands for the leaf `x` if it is recorded by name only. The name is the same on every process."""
    if isinstance(x, Placeholder):
        return x
    if not callable(x) or isinstance(x, type):
        return equinox.placeholder(x)
    while isinstance(x, functools.partial):
        x = x.func
    named = x if isinstance(getattr(x, "__qualname__", None), str) else type(x)
    return Placeholder(f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}")


def state_in(x: Any) -> State | None:
    """The most important state in `x`, or None.

    An array that it owns comes first, then an array that it captured, then any other state.
    """
    other = None
    seen: dict[tuple[int, bool, bool], Any] = {}  # each is kept alive, so that no other takes its id
    waiting = collections.deque([_Reached(x, "", None, False, False)])
    while waiting:
        value, _, _, captured, variable = at = waiting.popleft()
        # A weak proxy owns nothing, and raises on any access once its object is gone.
        if (key := (id(value), captured, variable)) in seen or type(value) in weakref.ProxyTypes:
            continue
        seen[key] = value
        if isinstance(value, int | float | complex | np.generic):
            if variable and other is None:
                other = State(f"a number{_trail(at)}", False)
        elif isinstance(value, _SHARED) or recorded(value) is not NOT_A_VALUE or is_abstract(value):
            pass
        elif _is_tensor(value):
            if not captured:
                return State(f"an array{_trail(at)}", True, True)
            if not (other and other.may_be_weights):
                other = State(f"an array{_trail(at)}", False, getattr(value, "shape", None) != ())
        elif not is_instance(value, "flax.nnx", "GraphDef"):  # which is large, and has no state by design
            if isinstance(value, Iterator | random.Random | np.random.Generator | np.random.RandomState):
                other = other or State(f"a {type(value).__name__}{_trail(at)}", False)
            waiting += _inside(at)
    return other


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


def _inside(at: _Reached) -> Iterator[_Reached]:
    x, _, _, captured, variable = at
    if callable(x):
        variable = _is_users_object(x)
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(x, dict | types.MappingProxyType):
        items = x.items()
    elif isinstance(x, list | tuple | set | frozenset | collections.deque | np.ndarray):
        items = enumerate(x.flat if isinstance(x, np.ndarray) else x)
    elif isinstance(x, _OPAQUE):
        items = ((None, item) for item in gc.get_referents(x))
    elif isinstance(x, threading.local):
        items = vars(x).items()
    elif isinstance(x, functools.partial):
        for name in ("func", "args", "keywords"):
            yield _Reached(getattr(x, name), f".{name}", at, captured, False)
    elif isinstance(x, _METHODS):
        yield _Reached(x.__self__, ".__self__", at, captured, _is_users_object(x.__self__))
        yield _Reached(getattr(x, "__func__", None), ".__func__", at, captured, False)
        return
    elif isinstance(x, types.FunctionType):
        variable = not hasattr(x, "__wrapped__")  # for attributes of its own, as in `f.calls += 1`
        yield _Reached(x.__defaults__, ".__defaults__", at, True, False)
        yield _Reached(x.__kwdefaults__, ".__kwdefaults__", at, True, False)
        in_library = str(x.__module__).partition(".")[0] in _LIBRARIES
        assigned = () if in_library or not x.__closure__ else _assigned(x.__code__)
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or ()):
            try:
                yield _Reached(cell.cell_contents, f".<closure>.{name}", at, True, name in assigned)
            except ValueError:  # the variable has no value
                continue
    for key, item in list(items):
        if variable or type(item) not in BASIC:
            yield _Reached(item, f"[{key!r}]" if type(key) in (int, str) else "[...]", at, captured, variable)
    # JAX's own objects, such as meshes and compiled functions, hold caches. Only what they wrap counts.
    module = str(type(x).__module__)
    wrapper = module.startswith(("jax.", "jaxlib.")) and not module.startswith("jax.experimental.sparse")
    for name, item in attributes(x).items():
        pythons = str(name).startswith("__") and name != "__wrapped__" and not is_array(item)
        if not pythons and (not wrapper or callable(item)):
            yield _Reached(item, f".{name}", at, captured, variable)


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


def _trail(at: _Reached | None) -> str:
    steps = []
    while at is not None:
        steps.append(at.step)
        at = at.parent
    trail = "".join(reversed(steps))
    return trail and f" at `{shortened(trail, 120)}`"
