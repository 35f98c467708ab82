"""`load`: match a checkpoint with `like`, read it, and build the tree."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, overload

import numpy as np
from jax.sharding import Mesh

from jaxckpt.errors import MismatchError, entry_point
from jaxckpt.format.dtypes import floating_dtype
from jaxckpt.format.nodes import Branch, Node
from jaxckpt.inspecting.api import array_info
from jaxckpt.loading.read import same_bytes
from jaxckpt.loading.run import Load
from jaxckpt.loading.shared.session import Sharing, shared_load
from jaxckpt.options import Options, or_default
from jaxckpt.processes.group import process
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.progress import progress_bar
from jaxckpt.reporting.text import shortened
from jaxckpt.runtime.memory import gc_paused
from jaxckpt.sources.base import Source
from jaxckpt.sources.detect import locate, read_store
from jaxckpt.sources.hub import HubPath
from jaxckpt.storage.base import Store
from jaxckpt.tree import stateful
from jaxckpt.tree.match import Match, match
from jaxckpt.tree.messages import as_migration, shown
from jaxckpt.tree.origins import Wanted
from jaxckpt.tree.patterns import Transform
from jaxckpt.tree.surgery import Rename

_log = logging.getLogger("jaxckpt")
T = TypeVar("T")
Globs = str | Sequence[str]
Rules = Sequence[tuple[str, Any]] | Mapping[str, Any]
Build = Callable[[Sequence[Any]], Any]
_SLIM = (
    "This step is slim: its manager kept only the leaves that `slim` selects. For any others, load a whole "
    "step; `jaxckpt ls` marks the slim ones."
)


class LoadArgs(TypedDict, total=False):
    """The keyword arguments of `load`."""

    to: Any
    rules: Rules | None
    select: Globs | None
    rename: Rename | None
    transform: Transform | None
    partial: bool
    cast: bool
    resize: Globs | None
    dtype: Any
    plain: bool
    options: Options | None


class Resuming(NamedTuple):
    """What `resume` adds to a load."""

    migrations: Sequence[LoadArgs] = ()  # further arguments, tried in order if the step does not fit without
    init: Callable[[], Any] | None = None  # gives values to the abstract leaves that are not loaded
    # It sees the step before that is read, and may refuse it.
    admit: Callable[[Source], None] = lambda source: None


@overload
def load(path: str | os.PathLike[str], like: None = None, **args: Unpack[LoadArgs]) -> Any: ...
@overload
def load(path: str | os.PathLike[str], like: T, **args: Unpack[LoadArgs]) -> T: ...
@entry_point
def load(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    to: Any = None,
    rules: Rules | None = None,
    select: Globs | None = None,
    rename: Rename | None = None,
    transform: Transform | None = None,
    partial: bool = False,
    cast: bool = False,
    resize: Globs | None = None,
    dtype: Any = None,
    plain: bool = False,
    options: Options | None = None,
) -> Any:
    """Load the checkpoint at `path` onto the devices at hand, checking every byte that is read.

        state = jaxckpt.load("runs/gpt/400")              # as it was saved
        state = jaxckpt.load("runs/gpt/400", like=state)  # with the classes and shardings of `state`
        params = jaxckpt.load("runs/gpt/400", select="params", to="numpy")

    Args:
        path: A jaxckpt, Orbax, Flax msgpack, safetensors or .npz checkpoint, as a path or URL, such as
            `hf://owner/name`. A path below a checkpoint, such as `runs/gpt/400/params`, is that subtree.
        like: A tree of arrays or `ShapeDtypeStruct`s, or a module, whose structure, classes, shardings and
            layouts the result takes. It is not changed. `...` in it stands for a subtree as saved.
        to: `"numpy"`, a device, a sharding, a `Format`, a `Mesh`, or a tree or prefix of those. Or a
            function of each array's path and `LeafInfo`, which returns one of those or None.
        rules: Pairs of a logical axis name and mesh axes, as in Flax, for loading onto a mesh.
        select: Globs of the leaves to load. `*` stays within a key, `**` crosses keys, and `!` excludes.
        rename: A dict of path prefixes, or a function from a saved path to a new one, to None, to
            `(path, index)` for stacking, to a `Part`, or to a list of those.
        transform: A function for each glob, applied to the NumPy value of one leaf at a time.
        partial: Load the paths that both sides have, and log the rest.
        cast: Convert to the dtypes of `like`.
        resize: Globs of the leaves that may differ in size. What was not saved comes from `like`.
        dtype: A floating-point type to cast the floating-point arrays to. `like` must not disagree.
        plain: Return only dicts, lists, tuples and leaves.
        options: See `Options`.
    """
    args = LoadArgs(
        to=to, rules=rules, select=select, rename=rename, transform=transform, partial=partial, cast=cast,
        resize=resize, dtype=dtype, plain=plain,
    )  # fmt: skip
    settings = or_default(options)
    return load_from(locate(path, settings), like, args, settings)


def load_from(
    store: Store | HubPath,
    like: Any,
    args: LoadArgs,
    options: Options,
    opened: Source | None = None,
    resuming: Resuming | None = None,
) -> Any:
    """`load`, from a checkpoint that may be `opened` already. `args` has no "options"."""
    check_arguments(like, args)
    migrations = resuming.migrations if resuming else ()

    def read(args: LoadArgs, sharing: Sharing | None, source: Source) -> Any:
        # No object's state is set until every process has its tree.
        with sharing.step() if sharing else contextlib.nullcontext():
            if resuming:
                resuming.admit(source)
            loading, build = prepare(source, like, args, options, operation, sharing, resuming)
            with progress_bar(f"Loading {source.url}", operation, options):
                leaves = loading.run()
            with stateful.deferred() as changes:
                tree = build(leaves)
        stateful.apply(changes)
        return tree

    with Operation("load", store.url) as operation:
        operation.emit("open")
        shared, errors = is_shared(options, opened), []
        for migration in (LoadArgs(), *migrations):
            try:
                with shared_load(options, operation) if shared else contextlib.nullcontext() as sharing:
                    tree = read_store(
                        store, options, functools.partial(read, args | migration, sharing), opened
                    )
            except MismatchError as error:
                if resuming is None:
                    raise
                errors.append(error.with_traceback(None))  # the frames keep arrays alive
                continue
            if errors:  # it happens once, so a migration that was left in for another change is noticed
                how = " ".join(line.strip() for line in errors[0].problem.split("\n"))
                _log.warning("Migrated with %s, since %s", shortened(repr(migration), 200), how)
            return tree
        raise _no_migration_fits(errors)


def migrations_of(migrate: LoadArgs | Sequence[LoadArgs] | None, like: Any) -> list[LoadArgs]:
    """The `migrate` of `resume` as a list. It is checked now, though only an old step uses it."""
    given: Any = [] if migrate is None else migrate if isinstance(migrate, list | tuple) else [migrate]
    for migration in given:
        if not issubclass(type(migration), Mapping):
            raise TypeError(
                '`migrate` takes a dict of arguments of `load`, such as {"rename": {"old": "new"}}, or a '
                f"list of them, not {migration!r}."
            )
        if unknown := [name for name in migration if name not in LoadArgs.__optional_keys__ - {"options"}]:
            names = ", ".join(name for name in LoadArgs.__annotations__ if name != "options")
            raise TypeError(
                f"`migrate` has the key {unknown[0]!r}. It takes these arguments of `load`: {names}."
            )
        check_arguments(like, migration)
    return [{**migration} for migration in given]  # type: ignore[typeddict-item]


def _no_migration_fits(errors: Sequence[MismatchError]) -> MismatchError:
    """One error, from that of the step as it is and that of each migration. The last gives the remedy."""
    problem, *details = errors[0].problem.split("\n")
    for number, error in enumerate(errors[1:]):
        first, *rest = error.problem.split("\n")
        details += [f"With migrate{f'[{number}]' * (len(errors) > 2)}: {first}", *rest]
    last = errors[-1]
    return MismatchError(problem, details=details, remedy=as_migration(last.remedy), leaf=last.leaf)


def is_shared(options: Options, opened: Source | None = None) -> bool:
    asked = options.share_reads or (opened is not None and opened.holders is not None)
    return asked and process(options)[1] > 1


def prepare(
    source: Source,
    like: Any,
    args: LoadArgs,
    options: Options,
    operation: Operation,
    sharing: Sharing | None = None,
    resuming: Resuming | None = None,
) -> tuple[Load, Build]:
    """Match the checkpoint with `like`, and place and plan its leaves."""
    matching: Any = {name: value for name, value in args.items() if name != "rules"}
    if (dtype := args.get("dtype")) is not None:
        matching["dtype"] = floating_dtype(dtype)
    fit = functools.partial(
        match,
        arrays=source.arrays,
        like=like,
        where=source.url,
        process=process(options),
        absent=source.absent,
        equal=None if source.format == "jaxckpt" else functools.partial(same_bytes, source),
        init=resuming.init if resuming else None,
        resuming=resuming is not None,
        **matching,
    )
    with gc_paused():
        try:
            wanted, build = _with_either_root(source, like, fit)
        except MismatchError as error:
            if not (source.manifest and source.manifest.slim):
                raise
            problem, *details = error.problem.split("\n")
            remedy = [_SLIM, *error.remedy.splitlines()]
            raise MismatchError(problem, details=details, remedy=remedy, leaf=error.leaf) from None
        if not source.records_weak_types:
            wanted = [_weakened(leaf) if getattr(leaf.like, "weak_type", False) else leaf for leaf in wanted]
    if args.get("to") is not None:
        wanted = [_with_target(leaf, source) for leaf in wanted]
    return Load(source, wanted, args.get("rules"), options, operation, sharing), build


def _with_either_root(source: Source, like: Any, fit: Callable[[Node], Match]) -> Match:
    """`like` may describe a one-item Orbax step with or without the item's name.

    If neither fits, the error is for the root that `like` resembles.
    """

    def is_named(node: Node) -> bool:
        if not isinstance(node, Branch) or node.kind != "dict":
            return False
        return all(key in like if isinstance(like, Mapping) else hasattr(like, str(key)) for key in node.keys)

    if (other := source.other_root) is None:
        return fit(source.root)
    # The order matters under `partial`, where one path in common is enough for the wrong root to fit.
    first, second = sorted([source.root, other], key=lambda root: not is_named(root))
    try:
        return fit(first)
    except MismatchError:
        with contextlib.suppress(MismatchError):
            return fit(second)
        raise


def _weakened(leaf: Wanted) -> Wanted:
    return leaf._replace(info=leaf.info._replace(weak=True))


def _with_target(leaf: Wanted, source: Source) -> Wanted:
    """If the leaf's share of `to` is a function, ask it. A Mesh is callable as a decorator."""
    if not callable(leaf.to) or isinstance(leaf.to, Mesh):
        return leaf
    saved = source.arrays[leaf.origin] if isinstance(leaf.origin, int) else None
    unchanged = (
        saved and not leaf.convert and (saved.shape, saved.dtype) == (leaf.info.shape, leaf.info.dtype)
    )
    info = array_info(leaf.info if unchanged else leaf.info._replace(finite=None), leaf.logical_axes)
    try:
        return leaf._replace(to=leaf.to(leaf.path, info))
    except Exception as error:
        error.add_note(
            f"Raised by `to` on {shown(leaf.path)}. A function in `to` is called as to(path, LeafInfo), and "
            'returns where that array goes, such as a sharding or "numpy". To apply a function to the '
            'values, pass transform={"**": function}.'
        )
        raise


def check_arguments(like: Any, args: LoadArgs) -> None:
    if unknown := sorted(args.keys() - LoadArgs.__optional_keys__):
        raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
    if isinstance(like, type):
        raise TypeError(
            f"`like` is the class {like.__name__}. Pass an instance, or an abstract one from "
            "`jax.eval_shape` or `nnx.eval_shape`."
        )
    if args.get("dtype") is not None:
        floating_dtype(args["dtype"])
    for name in ("partial", "cast", "plain"):
        if not isinstance(value := args.get(name), int | np.bool_ | None):
            hint = " It converts to the dtypes of `like`, so put the dtype there." if name == "cast" else ""
            raise TypeError(f"`{name}` is True or False, not {value!r}.{hint}")
