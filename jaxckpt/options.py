"""The settings that every call accepts as `options=`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to save and load. Sizes are bytes and times are seconds.

    Attributes:
        memory_limit: Host memory that this process may use beyond the tree itself, over all pending saves.
            By default, half of what is free, container limits counted.
        compression: `None` or `"zstd"`.
        pack_below: Arrays whose chunks are smaller than this share files. 0 packs nothing.
        engine: `"native"` (folders), `"obstore"` (buckets and servers), `"tensorstore"` (both), or `"auto"`.
        threads: Files or requests in flight at once. By default, chosen for the storage.
        timeout: How long to wait for another process or a server that makes no progress.
        progress: Whether to draw a progress bar for long work. By default, when stderr is a terminal.
        collective: `False` lets this process save what it holds without the other processes.
        storage: Settings for a bucket or server, such as `{"endpoint": "http://localhost:9000"}`.
        snapshot: Where a background save holds an accelerator's arrays: `"host"`, or `"device"` as far as
            they fit now, which takes memory that training may need later. `"auto"` means `"host"`.
        share_reads: Make a load collective: each chunk that several processes need is read by one of them,
            and reaches the others through the devices' interconnect. Every process must make the same call.
    """

    memory_limit: int | None = None
    compression: Literal["zstd"] | None = None
    pack_below: int = 2**20
    engine: Literal["auto", "native", "obstore", "tensorstore"] = "auto"
    threads: int | None = None
    timeout: float = 600.0
    progress: bool | None = None
    collective: bool = True
    storage: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)  # may hold secrets
    snapshot: Literal["auto", "host", "device"] = "auto"
    share_reads: bool = False

    def __post_init__(self) -> None:
        for name, least in (("memory_limit", 1), ("threads", 1), ("pack_below", 0)):
            value = getattr(self, name)
            if value is None and name != "pack_below":
                continue
            # 8e9 is a natural way to write a size, so whole floats pass.
            self._require(
                name,
                _is_number(value) and value >= least and value % 1 == 0,
                f"a whole number of at least {least}",
            )
            object.__setattr__(self, name, int(value))
        self._require("timeout", _is_number(self.timeout) and self.timeout > 0, "a number of seconds above 0")
        self._require("compression", self.compression in (None, "zstd"), 'None or "zstd"')
        self._require(
            "engine",
            self.engine in ("auto", "native", "obstore", "tensorstore"),
            '"auto", "native", "obstore" or "tensorstore"',
        )
        self._require("snapshot", self.snapshot in ("auto", "host", "device"), '"auto", "host" or "device"')
        self._require("progress", self.progress in (None, True, False), "None, True or False")
        self._require("collective", self.collective in (True, False), "True or False")
        self._require("share_reads", self.share_reads in (True, False), "True or False")
        if self.storage is not None and not isinstance(self.storage, Mapping):
            raise ValueError(f"Options.storage must be a dict, not a {type(self.storage).__name__}.")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"Options.{name} must be {wanted}, not {getattr(self, name)!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def or_default(options: Options | None) -> Options:
    """The `options=` argument of a public call, checked."""
    if options is None:
        return Options()
    if not isinstance(options, Options):
        raise TypeError(f"options must be a jaxckpt.Options, not a {type(options).__name__}.")
    return options
