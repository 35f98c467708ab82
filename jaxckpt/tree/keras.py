"""A Keras model's state. Each variable goes by its place in the model, since names differ between instances.

A place is made of attribute names and, within a list such as `layers`, of a class's name and a count. These
are the groups of a state, and the first two must fit the model:

    variables             layers/dense_1/kernel
    optimizer_variables   optimizer/adam/iterations, optimizer/adam/slots/layers/dense_1/kernel/momentums
    metrics_variables     which Keras may not make until the first step
    seed_variables        those of layers such as Dropout, which has none at a rate of zero
    layer_state           whatever else a layer's own `save_own_variables` stores
"""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxckpt.format.nodes import BASIC
from jaxckpt.format.paths import below, distinct, enclosing, joined
from jaxckpt.tree import keras_names
from jaxckpt.tree.containers import Unsupported, is_array
from jaxckpt.tree.keras_names import METRICS, OPTIMIZER

Keys = tuple[str, ...]
_WEIGHTS, _SEEDS, _OWN = "variables", "seed_variables", "layer_state"
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class _Parts:
    """All that a model holds, each thing at the first place where it is found."""

    def __init__(self, model: Any) -> None:
        if not model.built:
            problem = "is a Keras model that is not built, and so has no weights"
            raise Unsupported(problem, "Call it once, or call its `build`.")
        if hasattr(model, "jax_state_sync"):  # during `fit` the values are not in the variables
            model.jax_state_sync()
        self._keras, self._seen = sys.modules["keras"], set[int]()
        self.variables: dict[Keys, Any] = {}
        self.layers: dict[Keys, Any] = {}
        self.optimizers: dict[Keys, Any] = {}
        self._visit(model, ())
        self.weights = {"/".join(keys[1:]): v for keys, v in self.variables.items() if keys[0] == _WEIGHTS}
        for place, optimizer in reversed(self.optimizers.items()):  # a wrapper lists its inner one's too
            self._add_optimizer(optimizer, (OPTIMIZER, *place, _class_key(optimizer)))

    def _visit(self, x: Any, place: Keys) -> None:
        keras = self._keras
        if not isinstance(x, keras.Layer | keras.Metric | keras.Optimizer | list | tuple | dict):
            return
        if not isinstance(x, tuple) and not self._is_new(x):
            return
        children: Iterable[tuple[str, Any]]
        if isinstance(x, list | tuple | dict):
            children = _members(x)
        else:
            # `_layers` has the order of creation, and is only for a layer that no attribute holds.
            names = sorted(vars(x), key=lambda name: (name == "_layers", name.startswith("_"), name))
            children = [(name, vars(x)[name]) for name in names]
            if isinstance(x, keras.Sequential | keras.Function):
                children = [*[(f"layers/{key}", layer) for key, layer in _members(x.layers)], *children]
        if isinstance(x, keras.Optimizer):
            self.optimizers[place] = x
        elif isinstance(x, keras.Metric):
            self._add(x, x._variables, (METRICS, *place))
        elif isinstance(x, keras.Layer):
            self.layers[place] = x
            self._add(x, x._trainable_variables + x._non_trainable_variables, (_WEIGHTS, *place))
            for number, generator in enumerate(x._seed_generators):
                self.variables[(_SEEDS, *place, str(number))] = generator.state
        for key, child in children:
            self._visit(child, (*place, *key.split("/")))

    def _add(self, owner: Any, variables: Sequence[Any], place: Keys) -> None:
        """Each variable goes by the attribute that holds it, or else by its position among the others."""
        attributes = vars(owner)
        names = {id(attributes[name]): name for name in sorted(attributes, reverse=True)}
        unnamed = (str(number) for number in range(len(variables)))
        for variable in filter(self._is_new, variables):
            name = names.get(id(variable)) or next(unnamed)
            self.variables[(*place, name if name[1:] in attributes else name.removeprefix("_"))] = variable

    def _add_optimizer(self, optimizer: Any, place: Keys) -> None:
        """Keras keeps each kind of slot in a list beside that of the weights, or in a dict by their paths."""
        weights = optimizer._trainable_variables
        places, own = {id(v): path for path, v in self.weights.items()}, set(map(id, optimizer.variables))
        kinds = {
            name.removeprefix("_"): [slots.get(w.path) for w in weights] if isinstance(slots, dict) else slots
            for name, slots in vars(optimizer).items()
            if isinstance(slots, list | tuple | dict) and name != "_variables"
        }
        for number, weight in enumerate(weights):
            for kind, slots in kinds.items():
                if len(slots) == len(weights) and id(slots[number]) in own and self._is_new(slots[number]):
                    # The weight's place stays one key, so that the order of the weights is saved too.
                    self.variables[(*place, "slots", places.get(id(weight), str(number)), kind)] = slots[
                        number
                    ]
        self._add(optimizer, optimizer.variables, place)

    def _is_new(self, x: Any) -> bool:
        known = id(x) in self._seen
        self._seen.add(id(x))
        return not known


def _members(container: Any) -> Iterable[tuple[str, Any]]:
    """The items by class and count, as in `save_weights`. A dict's keys are used unless they are names."""
    counts, keys, items = collections.Counter[str](), [], []
    for key, item in container.items() if isinstance(container, dict) else ((None, x) for x in container):
        if type(item) in BASIC:
            continue
        if type(key) not in (str, int) or key == getattr(item, "name", None):
            name = "container" if isinstance(item, list | tuple | dict) else _class_key(item)
            key = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1
        keys.append(str(key).replace("/", "_"))
        items.append(item)
    return zip(distinct(keys), items)


def _class_key(x: Any) -> str:
    return _WORD_START.sub("_", type(x).__name__).lower()


def state_of(model: Any) -> dict[str, Any]:
    parts = _Parts(model)
    values = {keys: _value(variable) for keys, variable in parts.variables.items()}
    for place, layer in parts.layers.items():
        for name, value in (_own_store(layer) or {}).items():
            if not isinstance(value, sys.modules["keras"].Variable):
                values[(_OWN, *place, name)] = np.array(value)
    state: dict[str, Any] = {_WEIGHTS: {}}
    for (*outer, last), value in values.items():
        inner = state
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return state


def like_of(model: Any, saved: Sequence[str], resuming: bool) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """What stands for `model` in `like`, and a function from what is loaded there to a state to set.

    `saved` has the paths of the saved state. An optimizer that has yet to take a step is built for them.
    """
    parts = _Parts(model)
    if keras_names.are_names(saved):
        variables = keras_names.variables(model, parts.optimizers.values(), saved)
    else:
        variables = _variables(model, parts, saved)
    # A model that is not compiled takes only the weights, but a run must not go on from those alone.
    optional = {METRICS, _SEEDS, _OWN, *([] if model.compiled or resuming else [OPTIMIZER])}
    like = {path: ... for path in saved if path.partition("/")[0] in optional}
    for path, variable in variables.items():
        if path.partition("/")[0] not in (METRICS, _SEEDS):
            like[path] = ... if variable is None else _value(variable)
    places = {id(variable): "/".join(keys) for keys, variable in _Parts(model).variables.items()}
    moves = {path: places.get(id(variable), "") for path, variable in variables.items()}
    return like, lambda loaded: {moves.get(path, path): value for path, value in loaded.items()}


def _variables(model: Any, parts: _Parts, saved: Sequence[str]) -> dict[str, Any]:
    """The variables to load, by path. None stands for a slot of a weight that is no longer trained."""
    present = set(map("/".join, parts.variables))
    for place, optimizer in parts.optimizers.items():
        paths = _under(saved, joined(OPTIMIZER, *place))
        if not optimizer.built and not present.issuperset(paths):
            owner = parts.layers.get(place[:-1]) if place[-1] == "optimizer" else None
            trained = dict.fromkeys(path.partition("/slots/")[2].rpartition("/")[0] for path in paths)
            if owner is not None:  # as `fit` would
                optimizer.build(owner.trainable_variables)
            elif weights := [parts.weights[path] for path in trained if path in parts.weights]:
                optimizer.build(weights)

    parts = _Parts(model)
    variables = {"/".join(keys): variable for keys, variable in parts.variables.items()}
    if not _under(saved, OPTIMIZER):
        return {path: variable for path, variable in variables.items() if not path.startswith(OPTIMIZER)}
    for place, optimizer in parts.optimizers.items():
        prefix = joined(OPTIMIZER, *place, _class_key(optimizer))
        if not (paths := _under(saved, prefix)):
            continue
        # Freezing changes which weights have slots. Those of any other weight must fit.
        had_slots = {path.rpartition("/")[0] for path in paths}
        for path in _under(variables, joined(prefix, "slots")):
            if path.rpartition("/")[0] not in had_slots:
                del variables[path]
        trained_now = set(map(id, optimizer._trainable_variables))
        for path in _under(paths, joined(prefix, "slots")):
            weight = parts.weights.get(below(path, joined(prefix, "slots")).rpartition("/")[0])
            if weight is not None and id(weight) not in trained_now:
                variables[path] = None
    return variables


def set_state(model: Any, state: Mapping[str, Any]) -> None:
    parts, values = _Parts(model), dict(_flat(state, ""))
    for keys, variable in parts.variables.items():
        value = values.get("/".join(keys))
        # Only a metric's shape may differ.
        if value is not None and tuple(value.shape) == tuple(variable.shape):
            variable.assign(value)
    stores = {
        place: store for place, layer in parts.layers.items() if (store := _own_store(layer)) is not None
    }
    prefixes = {joined(_OWN, *place): stores.get(place, {}) for place in parts.layers}
    for path, value in values.items():
        if (prefix := enclosing(path, prefixes)) is not None:
            prefixes[prefix][below(path, prefix)] = value
    for place, store in stores.items():
        parts.layers[place].load_own_variables(store)
    for name in ("train", "test", "predict") if stores else ():  # they hold what such layers derived before
        if getattr(model, f"{name}_function", None) is not None:
            getattr(model, f"make_{name}_function")(force=True)


def _own_store(layer: Any) -> dict[str, Any] | None:
    """What `layer` saves, if it loads in a way of its own, as Normalization does to derive its constants.

    Keras's other layers only assign their variables, except that they would merge LoRA's into the kernel.
    """
    methods = (layer.save_own_variables, layer.load_own_variables)
    custom = not all(str(method.__module__).startswith("keras.") for method in methods)
    if not (custom or hasattr(layer, "finalize_state")) or getattr(layer, "lora_enabled", False):
        return None
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return store


def _value(variable: Any) -> Any:
    return variable.value if is_array(variable.value) else variable.numpy()


def _under(paths: Iterable[str], prefix: str) -> list[str]:
    return [path for path in paths if path.startswith(prefix + "/")]


def _flat(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        elif value is not ...:
            yield prefix + key, value
