"""Save and load JAX training state, on any devices.

import jaxckpt

jaxckpt.save("checkpoint", state)
state = jaxckpt.load("checkpoint")
"""

import importlib as _importlib
import typing as _typing

from jaxckpt.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    MismatchError,
    StorageError,
    UnsupportedTypeError,
)
from jaxckpt.options import Options
from jaxckpt.reporting import events as _events
from jaxckpt.reporting import logs as _logs
from jaxckpt.version import __version__

_events.everywhere.append(_logs.listen)

# The rest is imported on first use, so that a program that only inspects never waits for JAX.
_HOMES = {
    "Checkpoint": "inspecting.listing",
    "CheckpointManager": "manager.manager",
    "LeafInfo": "inspecting.listing",
    "LoadHandle": "loading.background",
    "load_async": "loading.background",
    "Part": "tree.parts",
    "PerProcess": "tree.containers",
    "SaveHandle": "saving.save",
    "SaveStats": "saving.save",
    "Stateful": "tree.stateful",
    "convert": "converting.convert",
    "copy": "copying.api",
    "export": "converting.convert",
    "inspect": "inspecting.api",
    "load": "loading.api",
    "open_zarr": "zarr_view.view",
    "register": "tree.containers",
    "save": "saving.api",
    "save_async": "saving.api",
    "verify": "manager.verify",
}

if _typing.TYPE_CHECKING:
    from jaxckpt.converting.convert import convert, export
    from jaxckpt.copying.api import copy
    from jaxckpt.inspecting.api import inspect
    from jaxckpt.inspecting.listing import Checkpoint, LeafInfo
    from jaxckpt.loading.api import load
    from jaxckpt.loading.background import LoadHandle, load_async
    from jaxckpt.manager.manager import CheckpointManager
    from jaxckpt.manager.verify import verify
    from jaxckpt.saving.api import save, save_async
    from jaxckpt.saving.save import SaveHandle, SaveStats
    from jaxckpt.tree.containers import PerProcess, register
    from jaxckpt.tree.parts import Part
    from jaxckpt.tree.stateful import Stateful
    from jaxckpt.zarr_view.view import open_zarr
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxckpt' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"jaxckpt.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__


__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CoordinationError",
    "CorruptCheckpointError",
    "LeafInfo",
    "LoadHandle",
    "MismatchError",
    "Options",
    "Part",
    "PerProcess",
    "SaveHandle",
    "SaveStats",
    "Stateful",
    "StorageError",
    "UnsupportedTypeError",
    "__version__",
    "convert",
    "copy",
    "export",
    "inspect",
    "load",
    "load_async",
    "open_zarr",
    "register",
    "save",
    "save_async",
    "verify",
]
