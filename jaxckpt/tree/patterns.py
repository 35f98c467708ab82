"""Globs and prefixes of leaf paths, and the check that each names a leaf.

In a glob, `*` stays within a key, `**` crosses keys, and a match covers all below it.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.format.paths import enclosing
from jaxckpt.tree.messages import no_match

Transform = Mapping[str, Callable[[Any], Any]]
_FEW = 8  # globs, which are quickest to try one by one


class Globs:
    """Many globs, each filed under text that its matches must contain, so that a path meets few of them."""

    def __init__(self, texts: Sequence[str], mark: str = "") -> None:
        """`mark` is what the caller wrote before each."""
        self.texts, self._tests = [mark + text for text in texts], [glob(text) for text in texts]
        literals = [re.split(r"\*\*/|\*", _trimmed(text)) for text in texts]
        uses = collections.Counter(literal for each in literals for literal in each)
        # By whether the text starts the path, and by its length.
        self._filed: dict[tuple[bool, int], dict[str, list[int]]] = {}
        for number, each in enumerate(literals):
            rarest = min(each, key=lambda literal: (not literal, uses[literal], -len(literal)))
            shelf = self._filed.setdefault((rarest == each[0], len(rarest)), {})
            shelf.setdefault(rarest, []).append(number)

    def covering(self, path: str) -> list[int]:
        """The positions of the globs that cover `path`, in order."""
        if len(self._tests) <= _FEW:
            return [number for number, test in enumerate(self._tests) if test(path)]
        found: set[int] = set()
        for (at_start, length), shelf in self._filed.items():
            for start in range(1 if at_start else len(path) - length + 1):
                found.update(shelf.get(path[start : start + length], ()))
        return [number for number in sorted(found) if self._tests[number](path)]

    def check(self, paths: Collection[str], argument: str, what: str, where: str) -> None:
        """Raise unless each covers one of `paths`."""
        unused = set(range(len(self.texts)))
        for path in paths:
            if not unused:
                return
            unused.difference_update(self.covering(path))
        if unused:
            raise no_match(where, argument, self.texts[min(unused)], what, paths)


class Selection(NamedTuple):
    included: Globs
    excluded: Globs

    @property
    def texts(self) -> list[str]:
        return [*self.included.texts, *self.excluded.texts]

    def covers(self, path: str) -> bool:
        """With exclusions alone, all else is included."""
        if self.excluded.texts and self.excluded.covering(path):
            return False
        return bool(self.included.covering(path) if self.included.texts else self.excluded.texts)


def _trimmed(text: str) -> str:
    return text.rstrip("/").removesuffix("/**") or text.rstrip("/")


def glob(text: str) -> Callable[[str], Any]:
    """The test of whether `text` covers a path."""
    if "*" not in (text := _trimmed(text)):
        return lambda path: not text or path == text or path.startswith(text + "/")

    # Atomic groups prevent backtracking, which takes polynomial time with several wildcards on a long path.
    # That is safe because the first match after a wildcard is as good as any, except at the pattern's end.
    def joined(parts: list[str]) -> str:
        return parts[0] + "".join(f"(?>{part})" for part in parts[1:-1]) + "".join(parts[1:][-1:])

    def within_keys(part: str) -> str:
        first, *rest = map(re.escape, part.split("*"))
        return joined([first, *("[^/]*?" + literal for literal in rest)])

    first, *rest = re.split(r"((?<![^/])\*\*/|\*\*)", text)
    spans = ["(?:.*?/)??" if wildcard == "**/" else ".*?" for wildcard in rest[::2]]
    pattern = joined([within_keys(first), *(span + within_keys(p) for span, p in zip(spans, rest[1::2]))])
    return re.compile(f"{pattern}(?:/.*)?", re.DOTALL).fullmatch


def selection(patterns: str | Iterable[str], argument: str) -> Selection:
    """A glob or several, `!` excluding."""
    texts: list[Any] = list(patterns) if isinstance(patterns, list | tuple | set | frozenset) else [patterns]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(
                f'`{argument}` takes a glob such as "params/**/kernel" or a list of them, not {text!r}.'
            )
    included = Globs([text for text in texts if not text.startswith("!")])
    return Selection(included, Globs([text[1:] for text in texts if text.startswith("!")], "!"))


def transforms_of(
    transform: object, paths: Collection[str], where: str
) -> Callable[[str], list[Callable[[Any], Any]]]:
    """What gives the functions for a path, in order."""
    if transform is None:
        return lambda _: []
    if not isinstance(transform, Mapping) or not all(
        isinstance(k, str) and callable(f) for k, f in transform.items()
    ):
        raise TypeError(
            '`transform` takes a dict from globs to functions, such as {"**/kernel": np.transpose}.'
        )
    globs, functions = Globs(list(transform)), list(transform.values())
    globs.check(paths, "transform", "array that is loaded", where)
    return lambda path: [functions[number] for number in globs.covering(path)]


def resizable_of(resize: str | Iterable[str] | None, paths: Sequence[str], where: str) -> Selection | None:
    if resize is None:
        return None
    chosen = selection(resize, "resize")
    for globs in chosen:
        globs.check(paths, "resize", "leaf of `like`", where)
    return chosen


def check_prefixes(
    prefixes: Iterable[str], paths: Collection[str], argument: str, what: str, where: str
) -> None:
    unused = dict.fromkeys(prefixes)
    for path in paths:
        while unused and (prefix := enclosing(path, unused)) is not None:
            del unused[prefix]
    if unused:
        raise no_match(where, argument, next(iter(unused)), what, paths)
