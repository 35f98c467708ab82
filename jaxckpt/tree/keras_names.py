"""Matches a Keras model with a state that goes by its variables' names, as that of `get_state_tree` does.

Keras's Orbax callback stores such states, and so did release 1.1. Keras names whatever has no name after its
class, and counts those over the whole process, so both sides are counted anew.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxckpt.format.paths import distinct

OPTIMIZER, METRICS = "optimizer_variables", "metrics_variables"
_TRAINED, _FROZEN = "trainable_variables", "non_trainable_variables"
_NUMBERED = re.compile(r"(.*?)(?:_([0-9]+))?", re.DOTALL)


def are_names(saved: Sequence[str]) -> bool:
    return any(path.partition("/")[0] in (_TRAINED, _FROZEN) for path in saved)


def variables(model: Any, optimizers: Iterable[Any], saved: Sequence[str]) -> dict[str, Any]:
    """The variables to load, each by the path in `saved` that it has, or would have."""
    theirs: dict[str, list[str]] = {group: [] for group in (_TRAINED, _FROZEN, OPTIMIZER, METRICS)}
    for group, _, name in (path.partition("/") for path in saved):
        theirs.get(group, []).append(name)
    optimizer = getattr(model, "optimizer", None) if theirs[OPTIMIZER] else None
    if optimizer is not None and not optimizer.built and len(theirs[OPTIMIZER]) > len(optimizer.variables):
        optimizer.build(model.trainable_variables)
    ours = {
        _TRAINED: model.trainable_variables,
        _FROZEN: model.non_trainable_variables,
        OPTIMIZER: getattr(optimizer, "variables", []),
        METRICS: model.metrics_variables,
    }
    owners = [*model._flatten_layers(), *model.metrics, *optimizers]
    automatic = {"variable", "seedgenerator", *(_letters(type(owner).__name__) for owner in owners)}
    stored = {
        (group, name): f"{group}/{path}"
        for group, names in _counted_anew(theirs, automatic).items()
        for name, path in zip(names, theirs[group])
    }
    names = _counted_anew({group: [v.path for v in each] for group, each in ours.items()}, automatic)
    uses = collections.Counter(name.partition("#")[0] for name in names[_TRAINED] + names[_FROZEN])
    found: dict[str, Any] = {}
    unsaved = []
    for group, each in ours.items():
        for name, variable in zip(names[group], each):
            # A weight may have been frozen or unfrozen since.
            others = (_TRAINED, _FROZEN) if group in (_TRAINED, _FROZEN) and uses[name] == 1 else ()
            paths = (stored[where, name] for where in (group, *others) if (where, name) in stored)
            if (path := next(paths, None)) is not None:
                found[path] = variable
            else:
                unsaved.append((f"{group}/{name}", variable))
    return found | dict(zip(distinct([path for path, _ in unsaved], saved), [v for _, v in unsaved]))


def _counted_anew(groups: Mapping[str, Sequence[str]], automatic: set[str]) -> dict[str, list[str]]:
    renamed = _renumbered([path for paths in groups.values() for path in paths], automatic)
    # An optimizer names its variables after the weights that they belong to.
    weights = {path.replace("/", "_"): renamed[path].replace("/", "_") for path in groups[_TRAINED]}
    for path in set(groups[OPTIMIZER]):
        scope, slash, name = renamed[path].rpartition("/")
        weight = name
        while weight and weight not in weights:
            weight = weight.rpartition("_")[0]
        renamed[path] = scope + slash + weights.get(weight, "") + name[len(weight) :]
    return {group: distinct([renamed[path] for path in paths]) for group, paths in groups.items()}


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
