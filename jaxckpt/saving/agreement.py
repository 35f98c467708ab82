"""Checks that the processes are saving the same tree to the same place."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import msgpack

from jaxckpt.errors import CoordinationError
from jaxckpt.format.chunks import block_crcs
from jaxckpt.format.node_codec import encode_node, encode_value
from jaxckpt.format.nodes import ArrayRef, Value, without_parts
from jaxckpt.format.paths import leaves
from jaxckpt.plan.writes import everything
from jaxckpt.processes.group import ProcessGroup
from jaxckpt.reporting.text import array_text
from jaxckpt.saving.plan import Array, SavePlan, chunk_target
from jaxckpt.saving.staging import Staging
from jaxckpt.saving.write import raw_bytes
from jaxckpt.tree.unsaved import left_out_of

_SHOWN = 10


def check_agreement(
    group: ProcessGroup, plan: SavePlan, staging: Staging, url: str, overwrite: bool, files: Sequence[str]
) -> None:
    """Raise on every process if any differs. Only a digest is sent, unless there is a difference to name."""
    options = plan.options
    root = without_parts(plan.root)
    call = {
        "the path": url,
        "overwrite": str(overwrite),
        "Options.compression": str(options.compression),
        "Options.pack_below": str(options.pack_below),
        "the chunk size, from Options.memory_limit": str(chunk_target(options)),
        "metadata": _brief(plan.metadata, encode_value(plan.metadata)),
    }
    arrays = [_array_text(plan.arrays[index], index, staging, group) for index in range(plan.shared)]
    structure = _digest(encode_node(root))
    if group.agree([_digest([call, arrays, structure]), files], _are_alike):
        return
    tree = {path: f"the unsaved {checksum}" for path, checksum in left_out_of(root).items()}
    for leaf in leaves(root):
        if isinstance(leaf.node, ArrayRef):
            _check_spread(plan.arrays[leaf.node.array], group)
            tree[leaf.path] = arrays[leaf.node.array]
        else:
            tree[leaf.path] = _brief(
                leaf.node.value if isinstance(leaf.node, Value) else leaf.node, encode_node(leaf.node)
            )
    group.agree([call, tree], _raise_differences)


def _are_alike(views: Sequence[Any]) -> bool:
    """Each view is a digest, and the names in `files`. Only process 0's files are saved."""
    saved = set(views[0][1])
    for index, (_, names) in enumerate(views):
        if lost := [name for name in names if name not in saved]:
            raise CoordinationError(
                f"Process {index} has {lost[0]!r} in `files`, but only the files of process 0 are saved.",
                remedy="Pass it on process 0, or put its bytes in the tree, in jaxckpt.PerProcess(...).",
            )
    return len({digest for digest, _ in views}) == 1


def _check_spread(array: Array, group: ProcessGroup) -> None:
    """To its holder, an array on one process's devices looks like a value that each process has a copy of."""
    holder, *others = {process for holders in array.grid.holders for process in holders}
    if not others and holder != group.index:
        raise CoordinationError(
            f"{array.path} is on the devices of process {holder} alone, so the processes cannot share it.",
            remedy=f"Wrap it as jaxckpt.PerProcess(value if jax.process_index() == {holder} else None), "
            "or put it on a mesh that spans several processes.",
        )


def _array_text(array: Array, index: int, staging: Staging, group: ProcessGroup) -> str:
    info = array.info
    text = array_text(info.key_impl or info.dtype, info.leaf_shape) + (f" {info.spec}" if info.spec else "")
    details: list[Any] = [repr(info), array.grid.chunk_shape, hash(array.grid.holders)]
    for chunk in everything(array.grid).chunks if array.compared else ():
        group.check()
        raw = raw_bytes(staging.fetch(index, chunk)(), array.grid.chunk_shape)
        details.append(block_crcs(raw))
        if not info.shape:
            text = f"{raw.view(info.dtype)[0]} as {text}"
    return f"{text} (digest {_digest(details)[:12]})"


def _brief(value: Any, encoded: Any) -> str:
    text = hex(value) if isinstance(value, int) and value.bit_length() > 128 else repr(value)
    return text if len(text) <= 60 else f"{text[:40]}... (digest {_digest(encoded)[:12]})"


def _digest(value: Any) -> str:
    return hashlib.blake2b(msgpack.packb(value, unicode_errors="surrogatepass"), digest_size=16).hexdigest()


def _raise_differences(views: Sequence[Any]) -> None:
    for part, subject, remedy in (
        (0, "different paths or settings", "Every process must make the same call."),
        (
            1,
            "different trees or host values",
            "Every process must save the same tree. Wrap what is meant to differ in jaxckpt.PerProcess(...).",
        ),
    ):
        first = views[0][part]
        for index, view in enumerate(views[1:], 1):
            other = view[part]
            lines = [
                f"  {name or 'the root'}: {first.get(name, 'absent')} on process 0, "
                f"{other.get(name, 'absent')} on process {index}"
                for name in first | other
                if first.get(name) != other.get(name)
            ]
            if lines:
                more = [f"  and {len(lines) - _SHOWN} more"] if lines[_SHOWN:] else []
                heading = f"The processes are saving with {subject}:"
                raise CoordinationError(heading, details=[*lines[:_SHOWN], *more], remedy=remedy)
    raise CoordinationError(
        "The processes are saving different trees: the leaves agree, but not their order or containers.",
        remedy="Build the tree the same way on every process; iterating over a set is a common cause.",
    )
