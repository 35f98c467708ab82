"""Telling the caller how a checkpoint differs from what was asked of it, and the likely fix."""

from __future__ import annotations

import collections
import difflib
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.paths import below, enclosing, joined
from jaxckpt.format.values import EnumMember, Placeholder, ScalarType
from jaxckpt.text import array_text, printable, shortened, some

MISSING = "wanted, but not saved"
SAVED_NONE = "wanted, but saved as None"
SURPLUS = "saved, but not in `like`"
_LINES = 200  # a mistaken prefix makes every leaf differ twice, and the advice must still be seen


class Difference(NamedTuple):
    path: str
    text: str
    fix: str = ""  # a sentence, or the argument "cast" or "resize"


def shown(path: str) -> str:
    return printable(path) if path else "(the root)"


def info_text(info: ArrayInfo) -> str:
    return array_text(f"key<{printable(info.key_impl)}>" if info.key_impl else info.dtype, info.leaf_shape)


def value_text(value: Any) -> str:
    if isinstance(value, Placeholder):
        return f"the function {printable(value.name)}"
    if isinstance(value, EnumMember):
        return printable(f"{value.enum.rpartition(':')[2]}.{value.name}")
    if isinstance(value, ScalarType):
        return f"the dtype {value.name}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    text = printable(repr(value))
    return f"{type(value).__name__} {shortened(text, 40)}"


def names_nothing(
    where: str, argument: str, pattern: str, what: str, paths: Collection[str]
) -> MismatchError:
    bare = pattern.removeprefix("!")
    above = list(dict.fromkeys(prefix for path in paths for prefix in _prefixes(path)))
    if any(path.endswith("/" + bare) for path in above) and argument in ("select", "transform", "resize"):
        advice = (
            f"Patterns start at the root: did you mean {_quoted(pattern.removesuffix(bare) + '**/' + bare)}?"
        )
    elif close := [path for path in above if path.endswith("/" + bare)] or _close(bare, above):
        advice = f"Did you mean {_quoted(close[0])}?"
    elif above:
        firsts = list(dict.fromkeys(path.partition("/")[0] for path in paths if path))
        advice = f"The paths start with: {some(firsts, 8)}."
    else:
        advice = "There are none."
    return MismatchError(f"{where}: {_quoted(pattern)} in `{argument}` matches no {what}. {advice}")


def mismatch(
    where: str,
    differences: Sequence[Difference],
    agreed: Collection[str] = (),
    select: Sequence[str] = (),
    advice: Sequence[str] = (),
) -> MismatchError:
    """The one error for all `differences`. `agreed` are the paths that fit, and `select` is the caller's."""
    count = len(differences)
    lines = [f"{where} does not fit `like` ({count} difference{'s' * (count != 1)}):", *listed(differences)]
    missing = [d.path for d in differences if d.text.startswith((MISSING, SAVED_NONE))]
    surplus = [d.path for d in differences if d.text.startswith(SURPLUS)]
    lines += [*advice, *_path_advice(missing, surplus, agreed)]
    for fix in dict.fromkeys(d.fix for d in differences if d.fix):
        if fix == "cast":
            lines.append("To convert to `like`'s dtypes, pass cast=True.")
        elif fix == "resize":
            paths = [d.path for d in differences if d.fix == fix]
            lines.append(f"To load the overlap and keep the rest from `like`, pass resize={_globs(paths)}.")
        else:
            lines.append(fix)
    if agreed:
        excluded = ["!" + path for path in _covering([d.path for d in differences], agreed)]
        if len(excluded) <= 6 and "!" not in excluded:
            lines.append(f"To load everything else, pass select={_globs([*select, *excluded])}.")
        if len(missing) + len(surplus) == count and not any(d.fix for d in differences):
            lines.append("To load the paths that both have, pass partial=True.")
    return MismatchError("\n".join(lines))


def listed(differences: Sequence[Difference]) -> list[str]:
    """A line for each difference. Of very many, some of each sort are shown."""
    lines = differences
    if len(differences) > _LINES:
        seen: collections.Counter[str] = collections.Counter()
        lines = []
        for difference in differences:
            sort = difference.text if difference.text in (MISSING, SURPLUS) else ""
            seen[sort] += 1
            if seen[sort] <= _LINES // 3:
                lines.append(difference)
    width = min(max(len(shown(d.path)) for d in lines), 60)
    more = [f"  and {len(differences) - len(lines)} more"] if len(lines) < len(differences) else []
    return [f"  {shown(d.path):<{width}}   {d.text}" for d in lines] + more


def _path_advice(missing: Sequence[str], surplus: Sequence[str], agreed: Collection[str]) -> list[str]:
    if not missing or not surplus:
        return []
    absent = set(missing)
    if sum(path.endswith("/value") and path[:-6] in absent for path in surplus) * 2 > len(missing):
        return ['The saved paths end in /value: pass rename=lambda path: path.removesuffix("/value").']
    if sum(path.replace(".", "/") in absent for path in surplus) * 2 > len(missing):
        return ['The saved keys are joined by dots: pass rename=lambda path: path.replace(".", "/").']
    if (move := _likely_move(missing, surplus, agreed)) is not None:
        old, new = move
        return [f"If {shown(old)} is now {shown(new)}, pass rename={{{_quoted(old)}: {_quoted(new)}}}."]
    pairs = [(close[0], path) for path in missing[:3] if (close := _close(path, surplus))]
    return [
        f"If {shown(old)} is now {shown(new)}, pass rename={{{_quoted(old)}: {_quoted(new)}}}."
        for old, new in pairs
    ]


def _likely_move(
    missing: Sequence[str], surplus: Sequence[str], agreed: Collection[str]
) -> tuple[str, str] | None:
    """The change of prefix that turns the most surplus paths into missing ones, and spoils none that fit."""
    by_last_key = collections.defaultdict(list)
    for path in surplus:
        by_last_key[path.rpartition("/")[2]].append(path.split("/"))
    moves: collections.Counter[tuple[str, str]] = collections.Counter()
    for path in missing[:: len(missing) // 8 + 1]:
        new = path.split("/")
        for old in by_last_key[new[-1]][:5000]:
            common = 1
            while common < min(len(old), len(new)) and old[-common - 1] == new[-common - 1]:
                common += 1
            moves["/".join(old[:-common]), "/".join(new[:-common])] += 1
    absent = set(missing)
    fitting = {prefix for path in agreed for prefix in ("", *_prefixes(path))}

    def mended(move: tuple[str, str]) -> tuple[int, float]:
        old, new = move
        inside = (path for path in surplus if enclosing(path, {old: new}) is not None)
        count = sum(joined(new, below(path, old)) in absent for path in inside)
        return count, difflib.SequenceMatcher(None, old[:200], new[:200]).ratio()

    likely = sorted(
        (move for move in moves if move[0] not in fitting), key=lambda m: (-moves[m], len(m[0]) + len(m[1]))
    )
    return max(likely[:8], key=mended, default=None)


def _covering(paths: Iterable[str], agreed: Collection[str]) -> list[str]:
    """The fewest prefixes that cover `paths` and none of `agreed`."""
    needed = {prefix for path in agreed for prefix in _prefixes(path)}
    return list(dict.fromkeys(next((p for p in _prefixes(path) if p not in needed), "") for path in paths))


def _prefixes(path: str) -> list[str]:
    keys = path.split("/", 100)
    return ["/".join(keys[: i + 1]) for i in range(len(keys))]


def _close(path: str, others: Sequence[str]) -> list[str]:
    """The path spelled most like `path`, if any is close in the keys where the two differ."""
    near = difflib.get_close_matches(path[:200], [o for o in others[:5000] if len(o) <= 200], n=1)
    for other in near:
        ours, theirs = path[:200].split("/"), other.split("/")
        differing = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
        if difflib.SequenceMatcher(None, "/".join(differing[0]), "/".join(differing[1])).ratio() < 0.6:
            return []
    return near


def _quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False))


def _globs(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return _quoted(texts[0])
    return "[" + ", ".join([*map(_quoted, texts[:12]), *["..."] * (len(texts) > 12)]) + "]"
