"""What the names in a folder say about the checkpoint in it. No file is read."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxckpt.format.layout import MANIFEST

ORBAX_STEP = "_CHECKPOINT_METADATA"
ORBAX_TREE = "_METADATA"
ORBAX_SUCCESS = "commit_success.txt"
ORBAX_AGGREGATE = "checkpoint"
SAFETENSORS_USUAL = ("model.safetensors", "model.safetensors.index.json")
FLAX_USUAL = ("flax_model.msgpack", "flax_model.msgpack.index.json")
UNFINISHED = ".unfinished-conversion"  # lists the files of a conversion that has not ended
READ = ("jaxckpt", "orbax", "safetensors", "flax", "npz")
# Grain's state in a step. MaxText's elastic iterator has one file, with no count.
GRAIN_STATE = re.compile(r"process_[0-9]+(-of-[0-9]+)?\.json")
# Suffixes of files of weights.
PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt")
UNREAD_WEIGHTS = (*PICKLES, ".h5", ".gguf", ".eqx")
OPENED_BY_PATH = (".msgpack", ".npz")

# ".bin" and ".pkl" are used for anything, so they count only under the names that libraries look for.
_WEIGHTS = {
    "safetensors": r".*\.safetensors(\.index(\.\w+)?\.json)?",
    "flax": r"(?!manifest\.).*\.msgpack(\.index\.json)?",
    "npz": r".*\.npz",
    "Zarr": r"zarr\.json|\.zgroup|\.zarray",
    "PyTorch DCP": r".*\.distcp",
    "PyTorch": r".*\.(pt|pth|ckpt)|((diffusion_)?pytorch|adapter)_model\b.*\.bin(\.index.*\.json)?",
    "HDF5": r".*\.(h5|hdf5)",
    "Keras": r".*\.keras",
    "GGUF": r".*\.gguf",
    "ONNX": r".*\.onnx",
    "Equinox": r".*\.eqx",
    "TensorFlow": r".*\.data-[0-9]+-of-[0-9]+|saved_model\.pb",
}
# Suffixes that imply a format. ".ckpt" does not, since it is used for anything.
_SUFFIX = re.compile(
    r"\.(zarr|safetensors?|np[yz]|pth?|bin|h5|hdf5|keras|pb|tflite|onnx|gguf|pkl|pickle|msgpack|zip|tar|t?gz)\Z",
    re.IGNORECASE,
)
_STEP = re.compile(r"(?:[^./][^/]*_)?([0-9]{1,19})/?")
FLAX_STEP = re.compile(r"checkpoint_[0-9]+")
_SHARD = re.compile(r".*-[0-9]+-of-[0-9]+(\.\w+)?\.safetensors", re.IGNORECASE)
_INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.IGNORECASE | re.DOTALL)  # perhaps of a variant, as "fp16"


def folder_format(names: Sequence[str]) -> str | None:
    """The format in which a folder with this `Store.list(depth=2)` loads, or None."""
    present = set(names)
    if MANIFEST in present or f"{MANIFEST}/" in present:
        return "jaxckpt"
    # TensorFlow also writes a file named "checkpoint", beside its `.index` files. T5X has those for its data.
    indexes = [name.rpartition("/") for name in names if name.endswith(".index")]
    present -= {
        f"{folder}{slash}checkpoint" for folder, slash, file in indexes if not file.startswith("train_ds")
    }
    if present & {ORBAX_STEP, ORBAX_TREE, ORBAX_AGGREGATE}:
        return "orbax"
    if safetensors_entries(names):
        return "safetensors"
    # Old Orbax steps have no file of their own, so they are recognised by the files in their items.
    for name in names:
        item, _, file = name.partition("/")
        if file in (ORBAX_TREE, ORBAX_AGGREGATE) and name in present and _is_item(item, present):
            return "orbax"
    return None


def format_of(names: Sequence[str]) -> str | None:
    """`folder_format`, or else the format of any other weights in the folder, read or not."""
    loose = (format_of_file(name) for name in names if "/" not in name)
    return folder_format(names) or next(filter(None, loose), None)


def children_of(names: Sequence[str]) -> dict[str, list[str]]:
    """The names at the top of a listing that are not hidden, each with the names below it."""
    children: dict[str, list[str]] = {}
    for name in names:
        child, slash, below = name.partition("/")
        if not child.startswith("."):
            children.setdefault(child + slash, []).extend([below] if below else [])
    return children


def is_run(names: Sequence[str]) -> bool:
    """Whether a `Store.list(depth=2)` shows a step that a manager would resume from."""
    for child, below in children_of(names).items():
        format = folder_format(below) if step_of(child) is not None else None
        if (
            format in ("jaxckpt", "orbax")
            or (format and child[:-1].isdecimal())
            or FLAX_STEP.fullmatch(child)
        ):
            return True
    return False


def format_of_file(name: str) -> str | None:
    """The format of the weights that a file of this name holds, or is part of."""
    if name.startswith("._"):  # macOS keeps a file's attributes under such a name
        return None
    return next((format for format, pattern in _WEIGHTS.items() if re.fullmatch(pattern, name.lower())), None)


def format_of_suffix(url: str) -> str | None:
    """The format that a path's suffix makes a reader expect, such as "safetensors", "zarr" or "npz"."""
    found = _SUFFIX.search(url.rstrip("/"))
    return found[1].lower() if found else None


def step_of(name: str) -> int | None:
    """The step in a name such as "3", "0003" or "checkpoint_3", or None. Temporary names hold none."""
    found = _STEP.fullmatch(name)
    return int(found[1]) if found and not is_orbax_temporary(name) else None


def is_orbax_temporary(name: str) -> bool:
    return ".orbax-checkpoint-tmp" in name or name.rstrip("/").endswith(".partial_save")


def is_safetensors_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def safetensors_entries(names: Sequence[str]) -> list[str]:
    """The files that could each stand for the folder: the usual name, else indexes, else any but shards."""
    files = [n for n in names if "/" not in n and n[:1] != "." and format_of_file(n) == "safetensors"]
    return (
        [name for name in SAFETENSORS_USUAL if name in files][:1]
        or [name for name in files if name.lower().endswith(".safetensors.index.json")]
        or [name for name in files if not is_safetensors_shard(name)]
    )


def _is_item(name: str, present: set[str]) -> bool:
    if name.startswith(".") or is_orbax_temporary(name) or step_of(name) is not None:
        return False
    return f"{name}/{ORBAX_STEP}" not in present
