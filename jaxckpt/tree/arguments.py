"""Reading a load's `to`, `transform` and `resize`, each part of which must name a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxckpt.format.paths import Leaf
from jaxckpt.tree.entries import Entry, check_globs, check_prefixes
from jaxckpt.tree.moulds import Slot, form_of
from jaxckpt.tree.naming import named
from jaxckpt.tree.patterns import Glob, Selection, glob, selection

Transform = Mapping[str, Callable[[Any], Any]]


def targets_of(
    to: Any, saved: Sequence[Leaf], paths: Sequence[str], process: int, where: str
) -> dict[str, Any]:
    form = form_of(to, "`to`", process)
    if isinstance(form.root, Slot):
        return {} if to is None else {"": to}
    targets = {place.path: place.slot.value for place in named(form.places, saved)}
    check_prefixes(targets, paths, "to", "leaf", where)
    return targets


def transforms_of(
    transform: Transform | None, entries: dict[str, Entry], where: str
) -> list[tuple[Glob, Callable[[Any], Any]]]:
    if transform is None:
        return []
    if not isinstance(transform, Mapping) or not all(
        isinstance(k, str) and callable(f) for k, f in transform.items()
    ):
        raise TypeError(
            '`transform` takes a dict from globs to functions, such as {"**/kernel": np.transpose}.'
        )
    transforms = [(glob(pattern), function) for pattern, function in transform.items()]
    paths = [path for path, entry in entries.items() if entry.sources]
    check_globs([pattern for pattern, _ in transforms], paths, "transform", "array that is loaded", where)
    return transforms


def resizable_of(resize: str | Iterable[str] | None, paths: Sequence[str], where: str) -> Selection | None:
    if resize is None:
        return None
    chosen = selection(resize, "resize")
    globs = [pattern for pattern in (*chosen.included, *chosen.excluded) if pattern.text]
    check_globs(globs, paths, "resize", "leaf of `like`", where)
    return chosen
