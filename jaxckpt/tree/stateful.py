"""`Stateful`, which wraps an object with its own state methods, and sets the state after a load succeeds."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxckpt.errors import MismatchError, UnsupportedTypeError
from jaxckpt.format.nodes import GRAIN_FILE, NOT_A_VALUE, recorded
from jaxckpt.reporting.text import printable
from jaxckpt.tree import keras
from jaxckpt.tree.containers import is_instance

T = TypeVar("T")
Reshard = Callable[[list[Any]], Any]
_GRAIN_FILE = "process_{}-of-{}.json"
_METHODS = (
    ("get_state", "set_state"),
    ("state_dict", "load_state_dict"),
    ("get_state_tree", "set_state_tree"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Stateful(Generic[T]):
    """Wraps an object with state of its own: a Keras model, a `numpy.random.Generator`, or anything with
    `get_state` and `set_state`, such as a Grain iterator, or with `state_dict` and `load_state_dict`.

        state = {"params": params, "data": Stateful(iterator)}
        save(path, state)          # stores `iterator.get_state()`
        state = load(path, state)  # calls `iterator.set_state`, once everything has been read and verified

    The loaded tree holds the same wrapper. With no `like`, it holds the plain state.
    """

    obj: T

    def __post_init__(self) -> None:
        _methods(self.obj)


class Change(NamedTuple):
    """A loaded state that waits to be set."""

    path: str
    obj: Any
    state: Any


_deferred = contextvars.ContextVar[list[Change] | None]("deferred", default=None)


def state_of(obj: Any) -> Any:
    return _methods(obj)[0]()


def is_keras(obj: Any) -> bool:
    return is_instance(obj, "keras", "Model") and not hasattr(obj, "set_state")


def like_of(obj: Any, saved: Callable[[], Sequence[str]], resuming: bool) -> tuple[Any, Callable[[Any], Any]]:
    """What stands for `obj` in `like`, and a function from what is loaded there to its state.

    Plain state, such as a shuffle buffer, may differ in shape from what was saved, and so is taken as saved.
    JAX arrays and classes are checked and placed as in any other subtree. `saved` gives the saved paths.
    """
    if is_keras(obj):
        return keras.like_of(obj, saved(), resuming)
    return ... if _is_plain(state := state_of(obj)) else state, lambda loaded: loaded


def from_grain(
    obj: Any, files: Mapping[str, str], path: str, process: tuple[int, int], reshard: Reshard | None
) -> Any:
    """This process's state, out of the files that Grain wrote into an Orbax step."""
    decode: Callable[[str], Any] = str.encode if isinstance(state_of(obj), bytes) else json.loads
    if (name := _GRAIN_FILE.format(*process)) in files:
        return decode(files[name])
    counts = sorted({found[2] for file in files if (found := GRAIN_FILE.fullmatch(file))})
    names = [_GRAIN_FILE.format(index, len(files)) for index in range(len(files))]
    if reshard is None or files.keys() != set(names):
        raise MismatchError(
            f"`{path}` has no {name}. Grain saved it from {' or '.join(counts)} processes.",
            remedy=f'Pass `reshard` to PerProcess, or start the data anew with select="!{path}".',
            leaf=path,
        )
    return resharded(reshard, [decode(files[name]) for name in names], path)


def resharded(reshard: Reshard, values: list[Any], path: str) -> Any:
    try:
        return reshard(values)
    except Exception as error:
        error.add_note(f"Raised by `reshard` of the PerProcess at `{printable(path)}`.")
        raise


def apply(changes: Sequence[Change]) -> None:
    """Set each state. If an object refuses its own, it and those before it get their old ones back."""
    for path, obj, state in changes:  # before they are deferred, so that `resume` can still try a migration
        if isinstance(obj, np.random.Generator):
            _check_generator(path, obj.bit_generator, state)
    if (waiting := _deferred.get()) is not None:
        waiting += changes
        return
    with contextlib.ExitStack() as undo:
        for change in changes:
            get, put = _methods(change.obj)
            before = get()
            # An object may give out its own containers, and then fill them in place.
            undo.callback(_put_back, put, copy.deepcopy(before) if _is_plain(before) else before)
            try:
                put(change.state)
            except Exception as error:
                error.add_note(f"While setting the state of the Stateful at `{printable(change.path)}`.")
                raise
        undo.pop_all()


def _put_back(put: Callable[[Any], Any], state: Any) -> None:
    with contextlib.suppress(Exception):  # the first error is the one to report
        put(state)


@contextlib.contextmanager
def deferred() -> Iterator[list[Change]]:
    """Collect the changes of the loads in the block, for a caller that may still reject the results."""
    changes: list[Change] = []
    token = _deferred.set(changes)
    try:
        yield changes
    finally:
        _deferred.reset(token)


def has_methods(obj: Any) -> bool:
    paired = any(all(callable(getattr(obj, name, None)) for name in pair) for pair in _METHODS)
    return paired or isinstance(obj, np.random.Generator)


def _generator_state(bits: Any) -> dict[str, Any]:
    """NumPy's own state leaves out how many children were spawned, whose streams would then repeat."""
    spawned = getattr(bits.seed_seq, "n_children_spawned", 0)
    return {**bits.state, **({"seed_sequence": bits.seed_seq.state} if spawned else {})}


def _check_generator(path: str, bits: Any, state: Any) -> None:
    ours = bits.state.get("bit_generator")
    if (saved := state.get("bit_generator") if isinstance(state, Mapping) else None) == ours:
        return
    remedy = (
        f"Make it as `np.random.Generator({saved}())`." if saved else "Load `...` there to see what it is."
    )
    raise MismatchError(
        f"The Stateful at `{path}` is a Generator of {ours}, but was saved from "
        f"{saved or 'something other than a Generator'}.",
        remedy=remedy,
        leaf=path,
    )


def _set_generator(bits: Any, state: dict[str, Any]) -> None:
    seed = np.random.SeedSequence(**state["seed_sequence"]) if "seed_sequence" in state else bits.seed_seq
    bits.__setstate__(({name: value for name, value in state.items() if name != "seed_sequence"}, seed))


def _methods(obj: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if is_keras(obj):
        return lambda: keras.state_of(obj), lambda state: keras.set_state(obj, state)
    if isinstance(obj, np.random.Generator):
        return lambda: _generator_state(obj.bit_generator), lambda state: _set_generator(
            obj.bit_generator, state
        )
    for get, put in () if isinstance(obj, type) else _METHODS:
        if callable(getattr(obj, get, None)) and callable(getattr(obj, put, None)):
            return getattr(obj, get), getattr(obj, put)
    name = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
    remedy = "Wrap an object that has both, or put the state itself in the tree."
    if str(type(obj).__module__).startswith("grain."):
        remedy = "Wrap the iterator that `iter(...)` gives, not the dataset or loader."
    raise UnsupportedTypeError(
        "Stateful needs an object with the methods `get_state` and `set_state`, or `state_dict` and "
        f"`load_state_dict`, and was given {name}.",
        remedy=remedy,
    )


def _is_plain(x: Any) -> bool:
    if type(x) in (dict, collections.OrderedDict, list, tuple):
        return all(map(_is_plain, x.values() if isinstance(x, dict) else x))
    return isinstance(x, np.ndarray | np.generic) or recorded(x) is not NOT_A_VALUE
