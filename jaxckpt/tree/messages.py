"""Telling the caller how a checkpoint differs from what was asked of it, and the likely fix."""

from __future__ import annotations

import collections
import difflib
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from jaxckpt.errors import MismatchError
from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.format.nodes import EnumMember, Placeholder, ScalarType
from jaxckpt.format.paths import below, enclosing, joined
from jaxckpt.reporting.text import array_text, printable, shortened, some
from jaxckpt.tree.keras_names import OPTIMIZER
from jaxckpt.tree.template import Flattened, Template, TemplateLeaf, containers

_LIKE = "The second argument is `like`, a tree for the result to resemble."
_LINES = 200  # a mistaken prefix makes every leaf differ twice, and the advice must still be seen
_HINTS = 8
_SUGGESTION = re.compile(r"\b(pass|load with) (rename|select|transform|partial|cast|resize)=(.+)\.$")


class Difference(NamedTuple):
    path: str
    text: str
    fix: str = ""  # a sentence, or the argument "cast" or "resize"
    only_in: Literal["like", "checkpoint", None] = None


def shown(path: str) -> str:
    return printable(shortened(path, 1000)) if path else "(the root)"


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
    text = printable(repr(value[:40] if isinstance(value, str | bytes) else value))
    return f"{type(value).__name__} {shortened(text, 40)}"


def no_match(where: str, argument: str, pattern: str, what: str, paths: Collection[str]) -> MismatchError:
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
    return MismatchError(f"{where}: {_quoted(pattern)} in `{argument}` matches no {what}.", remedy=advice)


def mismatch(
    where: str,
    differences: Sequence[Difference],
    agreed: Collection[str] = (),
    select: Sequence[str] = (),
    advice: Sequence[str] = (),
) -> MismatchError:
    """The one error for all `differences`. `agreed` are the paths that fit, and `select` is the caller's."""
    count = len(differences)
    problem = [f"{where} does not fit `like` ({count} difference{'s' * (count != 1)}):", *listed(differences)]
    missing = [d.path for d in differences if d.only_in == "like"]
    surplus = [d.path for d in differences if d.only_in == "checkpoint"]
    lines = [*advice, *_path_advice(missing, surplus, agreed)]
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
    return MismatchError(problem[0], details=problem[1:], remedy=lines, leaf=differences[0].path)


def as_migration(remedy: str) -> list[str]:
    """`remedy` for `resume`, where an argument of `load` would be applied again at every later restart."""
    lines = [_SUGGESTION.sub(r'\1 migrate={"\2": \3}.', line) for line in remedy.splitlines()]
    general = "To load a step from before the state changed, pass migrate={...}, with arguments of `load`."
    return lines if any("migrate=" in line for line in lines) else [*lines, general]


def listed(differences: Sequence[Difference]) -> list[str]:
    """A line for each difference. Of very many, some of each sort are shown."""
    lines = differences
    if len(differences) > _LINES:
        seen: collections.Counter[str | None] = collections.Counter()
        lines = []
        for difference in differences:
            seen[difference.only_in] += 1
            if seen[difference.only_in] <= _LINES // 3:
                lines.append(difference)
    width = min(max(len(shown(d.path)) for d in lines), 60)
    more = [f"  and {len(differences) - len(lines)} more"] if len(lines) < len(differences) else []
    return [f"  {shown(d.path):<{width}}   {d.text}" for d in lines] + more


def like_advice(
    like: Any, flat: Flattened, differences: Sequence[Difference], any_matched: bool
) -> list[str]:
    """What the caller may have meant by a `like` that does not fit."""
    surplus = [d.path for d in differences if d.only_in == "checkpoint"]
    advice = [] if any_matched else _argument_advice(like, flat.root)
    if any(OPTIMIZER in d.path.split("/") for d in differences):
        advice += [
            "A Keras model must first be compiled, with the optimizers that were saved.",
            f'To take only its weights, pass select="!**/{OPTIMIZER}".',
        ]
    return advice + _blank_advice(flat.root, surplus) + _tracer_advice(flat, surplus)


def _argument_advice(like: Any, root: Template | TemplateLeaf) -> list[str]:
    """Advice for a `like` that has the form of `select`, `rename` or `transform`."""
    if isinstance(root, TemplateLeaf) and callable(like):
        return [
            f"{_LIKE} Pass a function of paths as rename=function, one of arrays as "
            'transform={"**": function}, and one that builds the tree as `jax.eval_shape(function)`.'
        ]
    parts = root.children if isinstance(root, Template) else [root]
    values = [part.value if isinstance(part, TemplateLeaf) else None for part in parts]
    if values and all(type(value) is str for value in values):
        if type(like) in (str, list, tuple):
            return [f"{_LIKE} To load some paths only, pass select={_quoted(like)}."]
        if type(like) is dict and all(type(key) is str for key in like):
            return [f"{_LIKE} To move paths, pass rename={_quoted(like)}."]
    if values and type(like) is dict and all(map(callable, values)):
        return [f"{_LIKE} To apply functions to arrays, pass the dict as `transform`."]
    return []


def _blank_advice(root: Template | TemplateLeaf, surplus: Sequence[str]) -> list[str]:
    """Advice for a `like` that has None, `{}` or `[]` where something was saved."""
    blanks: dict[str, None] = {}
    for path, node in containers(root, "", set()):
        if node.kind == "dict":  # a None in a module, such as an absent bias, is meant
            for text, child in zip(node.texts, node.children):
                empty = isinstance(child, Template) and child.kind in ("dict", "list") and not child.children
                if empty or (isinstance(child, TemplateLeaf) and child.value is None):
                    blanks[joined(path, text)] = None
    paths = list(dict.fromkeys(blank for path in surplus if (blank := enclosing(path, blanks))))
    return [f"To load {some(paths)} as saved, put `...` there in `like`."] if paths else []


def _tracer_advice(like: Flattened, surplus: Sequence[str]) -> list[str]:
    """Advice for an abstract NNX module with a bare array, which Flax treats as static while tracing."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    traced = {
        joined(path, name)
        for path, node in containers(like.root, "", set())
        if node in like.originals and isinstance(module := like.originals[node][0], nnx.Pytree)
        for name, value in vars(module).items()
        if isinstance(value, sys.modules["jax"].core.Tracer)
    }
    if not (paths := [path for path in surplus if path in traced]):
        return []
    return [
        f"Under `eval_shape`, Flax treats a bare array as static, so `like` has no place for {some(paths)}. "
        "Wrap it in `nnx.data(...)` in the module, or load into a live module."
    ]


def _path_advice(missing: Sequence[str], surplus: Sequence[str], agreed: Collection[str]) -> list[str]:
    if not missing or not surplus:
        return []
    absent = set(missing)
    if sum(path.endswith("/value") and path[:-6] in absent for path in surplus) * 2 > len(missing):
        return ['The saved paths end in /value: pass rename=lambda path: path.removesuffix("/value").']
    if sum(path.replace(".", "/") in absent for path in surplus) * 2 > len(missing):
        return ['The saved keys are joined by dots: pass rename=lambda path: path.replace(".", "/").']
    lines = []
    for place in _covering(missing, agreed)[:3] if agreed else [""]:
        new, found = _fitting(_under(missing, [place]), place, surplus)
        lines += [
            f"If {shown(old)} is now {shown(new)}, pass rename={{{_quoted(old)}: {_quoted(new)}}}."
            for old in found[:_HINTS]
        ]
        if found[_HINTS:]:
            lines.append(f"These fit {shown(new)} too: {some(found[_HINTS:], _LINES)}.")
    return lines


def _fitting(missing: Sequence[str], top: str, surplus: Sequence[str]) -> tuple[str, list[str]]:
    """The outermost place, from `top` down to the first of `missing`, that saved subtrees would fill.

    With it comes every such subtree. For a leaf, those are the ones with the closest spelling.
    """
    saved, first = set(surplus), missing[0]
    for new in ["", *_prefixes(first)][:-1]:
        if len(new) >= len(top):
            inside = [below(path, new) for path in _under(missing, [new])]
            olds = [p[: -len(inside[0])].rstrip("/") for p in surplus if f"/{p}".endswith(f"/{inside[0]}")]
            if found := [old for old in olds if all(joined(old, path) in saved for path in inside)]:
                # Within a part that both sides have, more leaves than a rename would use mean that the state
                # is of another kind: Adam's `mu` and `nu` each have the shape of SGD's `trace`.
                near = [old for old in found if old.partition("/")[0] == new.partition("/")[0]]
                return new, found if len(_under(surplus, near)) <= len(inside) else []
    return first, _close(first, surplus, 3)


def _under(paths: Iterable[str], prefixes: Iterable[str]) -> list[str]:
    above = dict.fromkeys(prefixes)
    return [path for path in paths if enclosing(path, above) is not None]


def _covering(paths: Iterable[str], agreed: Collection[str]) -> list[str]:
    """The fewest prefixes that cover `paths` and none of `agreed`."""
    needed = {prefix for path in agreed for prefix in _prefixes(path)}
    return list(dict.fromkeys(next((p for p in _prefixes(path) if p not in needed), "") for path in paths))


def _prefixes(path: str) -> list[str]:
    keys = path.split("/", 100)
    return ["/".join(keys[: i + 1]) for i in range(len(keys))]


def _close(path: str, others: Sequence[str], count: int = 1) -> list[str]:
    """The paths spelled most like `path`, if they are close in the keys where the two differ."""
    near = []
    for other in difflib.get_close_matches(path[:200], [o for o in others[:5000] if len(o) <= 200], count):
        ours, theirs = path[:200].split("/"), other.split("/")
        differing = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
        if difflib.SequenceMatcher(None, "/".join(differing[0]), "/".join(differing[1])).ratio() >= 0.6:
            near.append(other)
    return near


def _quoted(value: Any) -> str:
    return printable(json.dumps(value, ensure_ascii=False))


def _globs(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return _quoted(texts[0])
    return "[" + ", ".join([*map(_quoted, texts[:12]), *["..."] * (len(texts) > 12)]) + "]"
