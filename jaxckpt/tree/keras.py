"""A Keras model's state: the tree of `get_state_tree`, for any built model, under names that do not depend
on how many layers the process made before."""

from __future__ import annotations

import collections
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxckpt.errors import MismatchError
from jaxckpt.format.paths import distinct
from jaxckpt.reporting.text import some
from jaxckpt.tree.containers import Unsupported, is_array

_OPTIMIZER, _METRICS = "optimizer_variables", "metrics_variables"
_NUMBERED = re.compile(r"(.*?)(?:_([0-9]+))?", re.DOTALL)


def state_of(model: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for group, variables in _variables(model).items():
        state[group] = {}
        for path, variable in variables.items():
            *outer, last = path.split("/")
            inner = state[group]
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[last] = variable.value if is_array(variable.value) else variable.numpy()
    return state


def like_of(model: Any, is_saved: Callable[[str], bool]) -> dict[str, Any]:
    """Keras makes the variables of an optimizer and of metrics at the first step, so they may be missing."""
    like = state_of(model)
    for group in (_METRICS,) if getattr(_optimizer(model), "built", False) else (_METRICS, _OPTIMIZER):
        like[group] = ... if is_saved(group) else {}
    return like


def set_state(model: Any, state: Mapping[str, Any]) -> None:
    values = {group: dict(_flat(tree, "")) for group, tree in state.items() if tree is not ...}
    variables, optimizer, saved = _variables(model), _optimizer(model), values.get(_OPTIMIZER, {})
    if optimizer is None and saved:
        logging.getLogger("jaxckpt").warning(
            "The Keras model is not compiled, so the saved optimizer state is not loaded."
        )
    elif optimizer is not None and saved:
        if not optimizer.built and saved.keys() != variables[_OPTIMIZER].keys():
            optimizer.build(model.trainable_variables)
            variables = _variables(model)
        shapes = {(path, tuple(v.shape)) for path, v in variables[_OPTIMIZER].items()}
        if differ := shapes ^ {(path, tuple(value.shape)) for path, value in saved.items()}:
            raise MismatchError(
                f"The saved optimizer differs from the Keras model's at {some(sorted(dict(differ)))}.",
                remedy=f'Compile it with the same optimizer, or pass select="!**/{_OPTIMIZER}".',
            )
    for group, named in variables.items():
        for path, variable in named.items():
            value = values.get(group, {}).get(path)
            # Only a metric's shape may differ.
            if value is not None and tuple(value.shape) == tuple(variable.shape):
                variable.assign(value)


def _optimizer(model: Any) -> Any:
    return getattr(model, "optimizer", None)


def _variables(model: Any) -> dict[str, dict[str, Any]]:
    """Each group's variables, by path."""
    if not model.built:
        raise Unsupported(
            "is a Keras model that is not built, and so has no weights", "Call it once, or call its `build`."
        )
    if hasattr(model, "jax_state_sync"):  # during `fit` the values are not in the variables
        model.jax_state_sync()
    groups = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_variables,
        _OPTIMIZER: getattr(_optimizer(model), "variables", []),
        _METRICS: model.metrics_variables,
    }
    # Keras names whatever has no name after its class, and counts those over the whole process.
    owners = [*model._flatten_layers(), *model.metrics, _optimizer(model)]
    automatic = {"variable", "seedgenerator", *(_letters(type(owner).__name__) for owner in owners)}
    renamed = _renumbered([variable.path for group in groups.values() for variable in group], automatic)
    # An optimizer names its variables after the weights that they belong to.
    weights = {v.path.replace("/", "_"): renamed[v.path].replace("/", "_") for v in model.trainable_variables}
    for variable in groups[_OPTIMIZER]:
        scope, slash, name = renamed[variable.path].rpartition("/")
        weight = name
        while weight and weight not in weights:
            weight = weight.rpartition("_")[0]
        renamed[variable.path] = scope + slash + weights.get(weight, "") + name[len(weight) :]
    return {
        name: dict(zip(distinct([renamed[variable.path] for variable in group]), group))
        for name, group in groups.items()
    }


def _renumbered(paths: Sequence[str], automatic: set[str]) -> dict[str, str]:
    """Each path with its automatic names counted anew in each scope, so `dense_7` may become `dense`."""
    numbers = collections.defaultdict(set)
    for path in paths:
        for scope, base, number in _parts(path):
            numbers[scope, base].add(number)
    ranks = {key: {n: rank for rank, n in enumerate(sorted(found))} for key, found in numbers.items()}

    def name(part: str, scope: str, base: str, number: int) -> str:
        if _letters(base) not in automatic:
            return part
        return f"{base}_{rank}" if (rank := ranks[scope, base][number]) else base

    return {
        path: "/".join(name(part, *found) for part, found in zip(path.split("/"), _parts(path)))
        for path in paths
    }


def _parts(path: str) -> Iterator[tuple[str, str, int]]:
    scope = ""
    for part in path.split("/"):
        found = _NUMBERED.fullmatch(part)
        assert found is not None
        yield scope, found[1], int(found[2] or 0)
        scope += part + "/"


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _flat(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
