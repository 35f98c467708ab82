"""The template of a load's result: containers to rebuild, around leaves that the load fills in.

It comes from `like`, or from the saved description. Nothing that a file names is imported.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxckpt.format import limits
from jaxckpt.format.nodes import GRAIN_FILE, WRAPPERS, ArrayRef, Branch, Node, Value, imported_class, revived
from jaxckpt.format.paths import Leaf, below, distinct, joined, key_text, nodes_by_path
from jaxckpt.tree import flax, stateful
from jaxckpt.tree.containers import (
    BY_NAME,
    Container,
    PerProcess,
    Rebuild,
    Unsupported,
    is_array,
    split_pytree,
)
from jaxckpt.tree.describe import split, stored_keys
from jaxckpt.tree.stateful import Change, Stateful


@dataclasses.dataclass(eq=False, slots=True)
class TemplateLeaf:
    """A leaf of the result. It stays `value` unless matching gives it something else."""

    value: Any = None
    wanted: int | None = None  # a position among the arrays that are read
    finish: Callable[[Any], Any] | None = None  # applied last
    subtree: Template | TemplateLeaf | None = None  # for `...`


@dataclasses.dataclass(eq=False, slots=True)
class Template:
    """A container of the result, with the fields of its `Container`. One that appears twice is built once."""

    rebuild: Rebuild
    children: list[Template | TemplateLeaf]
    kind: str = ""
    keys: tuple[Any, ...] = ()
    texts: tuple[str, ...] = ()
    info: dict[str, Any] | None = None
    empty: Callable[[], Any] | None = None
    change: Callable[[Any], list[Change]] | None = None  # from its child's value to what a Stateful is set to


class Occurrence(NamedTuple):
    """A leaf under one of its paths. A tied variable has several."""

    path: str
    exact: tuple[Any, ...]
    leaf: TemplateLeaf
    logical_axes: tuple[Any, ...] | None
    box: str | None  # the path of the box or variable that it is in


# The modules, variables and other objects themselves, each with the static pairs of its `Container`.
Originals = dict[Template, tuple[Any, Sequence[tuple[Any, Any]]]]


class Flattened(NamedTuple):
    root: Template | TemplateLeaf
    occurrences: list[Occurrence]
    per_process: list[str]  # the path of each PerProcess
    originals: Originals


Ties = dict[int, tuple[Node, Template]]


class SavedPaths:
    """What is saved at a path. Most loads never ask, so it is indexed on first use."""

    def __init__(
        self, root: Node, renamed: Mapping[str, Any], process: tuple[int, int], resuming: bool
    ) -> None:
        """`renamed` has the SavedLeaf at each path. `process` is the one that loads, and of how many."""
        self.root, self._renamed, self.process, self.resuming = root, renamed, process, resuming

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        return nodes_by_path(self.root)

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(path + "/" for path in self._renamed)

    def _first(self, prefix: str) -> str | None:
        """The first leaf whose path, with a slash after it, starts with `prefix`."""
        i = bisect.bisect_left(self._sorted, prefix)
        return self._sorted[i][:-1] if i < len(self._sorted) and self._sorted[i].startswith(prefix) else None

    def leaves_below(self, path: str) -> list[str]:
        return [below(leaf, path) for leaf in self._renamed if not path or leaf.startswith(path + "/")]

    def has_leaves(self, path: str) -> bool:
        return self._first(path and path + "/") is not None

    def by_other_processes(self, path: str) -> bool:
        """Whether it is a PerProcess that another number of processes saved."""
        if (first := self._first(path and path + "/")) is not None:
            owner = self._renamed[first].leaves[0].process
            return owner is not None and owner[1] != self.process[1]
        node = self.nodes.get(path)
        return isinstance(node, Branch) and node.kind == "per_process" and len(node.keys) != self.process[1]

    def has(self, path: str) -> bool:
        return self.has_leaves(path) or path in self.nodes

    def is_grain(self, path: str) -> bool:
        """Whether it is the item in which Orbax keeps a Grain iterator."""
        first = self._first(joined(path, "process_"))
        return first is not None and bool(GRAIN_FILE.fullmatch(below(first, path)))

    def info(self, path: str) -> Mapping[str, Any]:
        return node.info if isinstance(node := self.nodes.get(path), Branch) else {}


def flatten(tree: Any, name: str, process: int, saved: SavedPaths | None = None) -> Flattened:
    """The template of `tree`, which errors call `name`, and its leaves by path.

    A registered object with no arrays in it is a single leaf where its type is `saved`.
    """
    walk = _Walk(name, process, saved, {}, {})
    return _listed(walk.template(tree, (), 0), walk.originals)


def build(root: Template | TemplateLeaf, arrays: Sequence[Any]) -> Any:
    """The result, given the arrays that were read. Once it is whole, each Stateful in it gets its state."""
    built: dict[Template, Any] = {}
    tree = _build(root, arrays, built)
    states = [(node.change, _build(node.children[0], arrays, built)) for node in list(built) if node.change]
    stateful.apply([each for change, state in states if state is not ... for each in change(state)])
    return tree


# No walk over `like` is a recursive closure: that is a reference cycle, which would keep arrays in device
# memory until the next garbage collection.
class _Walk(NamedTuple):
    name: str
    process: int
    saved: SavedPaths | None
    shared: dict[int, Template]
    originals: Originals  # also keeps each alive, so that no other object takes its id

    def template(self, x: Any, texts: tuple[str, ...], depth: int) -> Template | TemplateLeaf:
        if id(x) in self.shared:
            return self.shared[id(x)]
        try:
            if type(x) in (Stateful, PerProcess) and (found := self.stateful(x, texts, depth)):
                return found
            path = "/".join(texts) if type(x) is PerProcess and x.reshard else None
            if path is not None and self.saved and self.saved.by_other_processes(path):
                return _resharding(x, path)
            if (container := split(x)) is None:
                return TemplateLeaf(x)
            if container.by_fields and self.saved:
                container = _as_saved(container, container.by_fields, "/".join(texts), self.saved)
            kind = container.kind
            keys, key_texts = stored_keys((self.process,) if kind == "per_process" else container.keys)
        except Unsupported as error:
            raise error.at(texts, self.name) from None
        if depth > limits.NESTING:
            problem = f"nests more than {limits.NESTING} deep, or holds itself"
            raise Unsupported(problem, "Flatten it.").at(texts[:5], self.name)
        made = Template(container.rebuild, [], kind, keys, key_texts, container.info, container.empty)
        if container.shared:
            self.shared[id(x)] = made
        if container.static or container.shared or kind == "object":
            self.originals[made] = x, container.static
        paths = [(*texts, text) for text in key_texts] or [texts]
        made.children += [self.template(c, path, depth + 1) for c, path in zip(container.children, paths)]
        if kind == "registered" and self.saved and container.info:
            arrays = any(is_array(at.leaf.value) for at in _listed(made, {}).occurrences)
            if not arrays and self.saved.info("/".join(texts)).get("name") == container.info["name"]:
                return TemplateLeaf(x, subtree=made)
        return made

    def stateful(self, x: Any, texts: tuple[str, ...], depth: int) -> Template | None:
        """The template of `x` if it is a Stateful for which something is saved."""
        wrapper = x.value if type(x) is PerProcess else x
        if type(wrapper) is not Stateful or (saved := self.saved) is None:
            return None
        path, obj, process = "/".join(texts), wrapper.obj, saved.process
        if saved.is_grain(path):  # whose files are per process already
            reshard = getattr(x, "reshard", None)
            return Template(
                lambda _: x,
                [TemplateLeaf(...)],
                change=lambda files: [
                    Change(path, obj, stateful.from_grain(obj, files, path, process, reshard))
                ],
            )
        if x is not wrapper or not saved.has(path):
            return None
        like, as_state = stateful.like_of(obj, lambda: saved.leaves_below(path), saved.resuming)
        child = self.template(like, texts, depth + 1)
        return Template(lambda _: x, [child], change=lambda loaded: [Change(path, obj, as_state(loaded))])


def _resharding(like: PerProcess[Any], path: str) -> Template:
    """The template that loads every process's value, and gives what `reshard` makes of them."""
    changes: list[Change] = []

    def rebuild(children: Sequence[Any]) -> Any:
        if (saved := children[0]) is ...:  # `select` leaves it out
            return like
        if type(saved) is dict:  # a `rename` function moved its leaves one by one
            saved = [saved[key] for key in sorted(saved, key=int)]
        assert like.reshard is not None
        value = stateful.resharded(like.reshard, saved.value if type(saved) is PerProcess else saved, path)
        return PerProcess(_with_wrappers(like.value, value, path, changes), like.reshard)

    return Template(rebuild, [TemplateLeaf(...)], change=lambda _: changes)


def _with_wrappers(like: Any, value: Any, path: str, changes: list[Change]) -> Any:
    """`value`, with each Stateful of `like` in place of its new state, which goes into `changes`."""
    if type(like) is Stateful and type(value) is not Stateful:
        changes.append(Change(path, like.obj, value))
        return like
    if (ours := split(like)) is None or (theirs := split(value)) is None or not ours.keys or not theirs.keys:
        return value
    before, wrappers = len(changes), dict(zip(ours.keys, ours.children))
    children = [
        _with_wrappers(wrappers.get(key), child, joined(path, key_text(key)), changes)
        for key, child in zip(theirs.keys, theirs.children)
    ]
    return value if len(changes) == before else theirs.rebuild(children)


def _as_saved(own: Container, fields: Container, path: str, saved: SavedPaths) -> Container:
    """For a class with a custom flatten, choose `own` or `fields`, whichever has the checkpoint's keys."""
    node = saved.nodes.get(path)
    same = (
        isinstance(node, Branch)
        and own.kind != node.kind == fields.kind
        and set(node.keys) == set(fields.keys)
    )
    only_fields = set(stored_keys(fields.keys)[1]) - set(stored_keys(own.keys)[1])
    if not same and not any(saved.has_leaves(joined(path, key)) for key in only_fields):
        return own
    if own.kind != "object" or not saved.info(path).get("own_flatten"):
        return fields
    from_fields, unflatten = fields.rebuild, own.rebuild

    def rebuild(children: Sequence[Any]) -> Any:  # its static fields come from `like`
        loaded = split_pytree(from_fields(children))
        assert loaded is not None
        return unflatten(loaded.children)

    return fields._replace(rebuild=rebuild)


def containers(
    node: Template | TemplateLeaf, path: str, seen: set[Template]
) -> Iterator[tuple[str, Template]]:
    """Each container at or below `node`, under its first path."""
    if isinstance(node, Template) and node not in seen:
        seen.add(node)
        yield path, node
        for text, child in zip(node.texts or [""], node.children):
            yield from containers(child, joined(path, text), seen)


def _listed(root: Template | TemplateLeaf, originals: Originals) -> Flattened:
    flat = Flattened(root, [], [], originals)
    _list(root, "", (), None, None, flat, set())
    return flat


def _list(
    node: Template | TemplateLeaf,
    prefix: str,
    exact: tuple[Any, ...],
    axes: tuple[Any, ...] | None,
    box: str | None,
    flat: Flattened,
    on_the_way: set[Template],
) -> None:
    if isinstance(node, TemplateLeaf):
        if node.value is not None:
            flat.occurrences.append(Occurrence(prefix[:-1], exact, node, axes, box))
    elif node not in on_the_way:
        on_the_way.add(node)
        kind, info = node.kind, node.info
        if kind == "per_process":
            flat.per_process.append(prefix[:-1])
        if kind in ("box", "variable") and info:
            _list(node.children[0], prefix, exact, info.get("axes"), prefix[:-1], flat, on_the_way)
        elif kind in ("registered", ""):
            _list(node.children[0], prefix, exact, None if kind else axes, box, flat, on_the_way)
        for key, text, child in zip(node.keys, node.texts, node.children):
            _list(child, f"{prefix}{text}/", (*exact, key), None, box, flat, on_the_way)
        on_the_way.remove(node)


def _build(node: Template | TemplateLeaf, arrays: Sequence[Any], built: dict[Template, Any]) -> Any:
    if isinstance(node, TemplateLeaf):
        if node.subtree is not None:
            return _build(node.subtree, arrays, built)
        value = node.value if node.wanted is None else arrays[node.wanted]
        return value if node.finish is None else node.finish(value)
    if node not in built:
        empty = () if node.empty is None else (built.setdefault(node, node.empty()),)
        built[node] = node.rebuild([_build(child, arrays, built) for child in node.children], *empty)
    return built[node]


def named(occurrences: list[Occurrence], saved: Sequence[Leaf]) -> list[Occurrence]:
    """Resolve ambiguous paths, such as those of the keys 0 and "0", by comparing the exact keys."""
    counts = collections.Counter(at.path for at in occurrences)
    unclear = {"/".join(leaf.keys) for leaf in saved if "#" in leaf.path and leaf.path != "/".join(leaf.keys)}
    if len(counts) < len(occurrences):
        unclear.update(path for path, count in counts.items() if count > 1)
    if not unclear:
        return occurrences
    names = collections.defaultdict(list)
    for leaf in reversed(saved):
        if "/".join(leaf.keys) in unclear:
            names[_exactly(leaf.exact)].append(leaf.path)
    taken = [name for found in names.values() for name in found]
    result, unmatched = list(occurrences), []
    for i, at in enumerate(occurrences):
        if at.path in unclear:
            if found := names[_exactly(at.exact)]:
                result[i] = at._replace(path=found.pop())
            else:
                unmatched.append(i)
    taken += [path for path in counts if path not in unclear]
    for i, name in zip(unmatched, distinct([occurrences[i].path for i in unmatched], taken)):
        result[i] = occurrences[i]._replace(path=name)
    return result


def _exactly(key: Any) -> Any:
    return tuple(map(_exactly, key)) if type(key) is tuple else (type(key), key_text(key))


def from_saved(
    root: Node, want: Callable[[int], int], plain: bool, process: tuple[int, int], ties: Ties
) -> Template | TemplateLeaf:
    """`want(array)` is called for each array of the result, and gives its position among those read."""
    unregistered: set[str] = set()

    def template(node: Node, in_state: bool, ties: Ties) -> Template | TemplateLeaf:
        if isinstance(node, ArrayRef):
            return TemplateLeaf(wanted=want(node.array))
        if isinstance(node, Value):
            return TemplateLeaf(node.value, finish=revived)
        kind, info = node.kind, node.info
        if kind == "per_process":
            parts = node.children
            if len(parts) == process[1]:
                value = template(parts[process[0]], False, {})
            else:
                value = Template(list, [template(part, False, {}) for part in parts])
            return value if plain else Template(lambda c: PerProcess(c[0]), [value])
        if kind in WRAPPERS:
            tie = info.get("tie")
            if tie in ties and ties[tie][0] == node.children[0]:
                return ties[tie][1]
            child = template(node.children[0], False, ties)
            if plain or (wrap := _wrapper(node)) is None:
                if kind == "registered" and not plain:
                    unregistered.add(info["name"])
                return child
            made = Template(lambda c: wrap(c[0]), [child])
            if tie is not None:
                ties[tie] = node.children[0], made
            return made
        if kind == "state":
            node = flax.without_empty_states(node)
        children = [template(child, in_state or kind == "state", ties) for child in node.children]
        return Template(_rebuild(node, plain or (in_state and kind == "state")), children)

    made = template(root, False, ties)
    for name in sorted(unregistered):
        logging.getLogger("jaxckpt").warning(
            "No type is registered as '%s', so it is returned as the tree that its `encode` gave. "
            "Call jaxckpt.register before loading to get the object.",
            name,
        )
    return made


def _rebuild(node: Branch, plain: bool) -> Rebuild:
    if node.kind in ("list", "tuple"):
        return list if node.kind == "list" else tuple
    make: Callable[[Any], Any] = dict
    if plain:
        pass
    elif node.kind == "namedtuple" and (cls := _namedtuple(node.info["class"], node.keys)) is not None:
        return functools.partial(tuple.__new__, cls)
    elif node.kind == "ordered_dict":
        make = collections.OrderedDict
    elif node.kind in ("frozen_dict", "state"):
        make = flax.mapping_class(node.kind)
    return lambda children: make(zip([k if type(k) is str else revived(k) for k in node.keys], children))


def _namedtuple(name: str, fields: tuple[Any, ...]) -> Any:
    cls = imported_class(name, tuple)
    return cls if getattr(cls, "_fields", None) == fields else _look_alike(name, fields)


@functools.lru_cache(maxsize=1024)
def _look_alike(name: str, fields: tuple[Any, ...]) -> Any:
    """A namedtuple with this name and these fields, if Python allows one."""
    module, _, qualname = name.partition(":")
    try:
        cls: Any = collections.namedtuple(qualname.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
        cls.__qualname__ = qualname
    except (ValueError, SyntaxError):
        return None
    return cls if cls._fields == fields else None


def _wrapper(node: Branch) -> Callable[[Any], Any] | None:
    if node.kind != "registered":
        return flax.wrapper(node)
    return BY_NAME[node.info["name"]].decode if node.info["name"] in BY_NAME else None
