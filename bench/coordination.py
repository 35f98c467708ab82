"""Process 0's part in a save by thousands of hosts: the real key-value service, with simulated senders."""

from __future__ import annotations

import contextlib
import itertools
import tracemalloc
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from bench.timing import Figures, timed
from jaxckpt.devices.jax_internals import key_value_client
from jaxckpt.format import layout
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord, encode_arrays
from jaxckpt.format.chunks import ChunkTable
from jaxckpt.format.manifest import encode_manifest
from jaxckpt.format.nodes import ArrayRef, Branch
from jaxckpt.processes.group import DistributedGroup
from jaxckpt.processes.service import Keys
from jaxckpt.saving.merge import merge

HOSTS = (256, 1024, 4096)
DEVICES, CHUNK = 4, 4096
LEAVES = 1000
SENT_LEAVES = 100  # one process has to compress all the reports that are sent
_TIMEOUT = 600


class Metered:
    """A client that adds up the bytes of the keys and values that it fetches."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.fetched: list[int] = []

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = getattr(self._client, name)(*args, **kwargs)
            if "_get_" in name:
                entries = result if isinstance(result, list) else [(args[0], result)]
                self.fetched.append(sum(len(key) + len(value) for key, value in entries))
            return result

        return call


def gathers(address: str, process: int) -> Iterator[Figures]:
    """Process 0 runs the service and the real group. Process 1 sends for all the other hosts, in turn."""
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    client = key_value_client()
    for number in itertools.count():
        figures: Figures = {}
        for hosts in HOSTS:
            channel = f"bench-{number}-{hosts}"
            client.wait_at_barrier(channel, 1000 * _TIMEOUT)
            if process:
                send_for_all(client, channel, hosts, report)
            else:
                figures |= _receive(client, channel, hosts) | _merge(hosts)
        yield figures


def report(host: int, leaves: int = SENT_LEAVES) -> dict[str, Any]:
    """What a host says of its one pack, which has a chunk of each leaf from each of its devices."""
    row = np.arange(leaves * DEVICES)
    places = np.stack([row // DEVICES, host * DEVICES + row % DEVICES], axis=1)
    table = ChunkTable(np.ones_like(row), row * CHUNK, np.full_like(row, CHUNK), row * 65599 + host)
    written = {"packs": [len(row) * CHUNK], "places": places.astype("<u4").tobytes(), "table": table.encode()}
    return written | {"nonfinite": [], "parts": [], **encode_arrays([])}


def send_for_all(client: Any, channel: str, hosts: int, value: Callable[[int], Any]) -> None:
    """Act for hosts 1 and up in the first round of a channel's first group."""
    keys = Keys(client, f"jaxckpt/{channel}/0/", _TIMEOUT, 1)

    def send(host: int) -> None:
        keys.set_now(f"beat/{host}", b"alive")
        keys.offer("0", host, hosts, [0, value(host)], lambda: None)

    with ThreadPoolExecutor(4) as senders:
        list(senders.map(send, range(1, hosts)))
    keys.watch("0/reply").result()


def _receive(client: Any, channel: str, hosts: int) -> Figures:
    figures: Figures = {}
    metered = Metered(client)
    group = DistributedGroup(metered, 0, hosts, channel, _TIMEOUT)
    with contextlib.closing(group), timed(figures, "gather"):
        assert group.agree(report(0), len) == hosts
    figures["MiB"] = sum(metered.fetched) / 2**20
    return {f"{name} {hosts}": value for name, value in figures.items()}


def _merge(hosts: int) -> Figures:
    """From the reports to the manifest's bytes. The memory is what that takes beyond the reports."""
    info = ArrayInfo((hosts * DEVICES, CHUNK), np.dtype(np.uint8))
    records = [ArrayRecord.of(info, (1, CHUNK), None)] * LEAVES
    root = Branch("list", tuple(range(LEAVES)), tuple(map(ArrayRef, range(LEAVES))))
    plan: Any = types.SimpleNamespace(root=root, metadata=None, shared=LEAVES)
    reports = [report(host, LEAVES) for host in range(hosts)]

    def manifest() -> bytes:
        return encode_manifest(merge(layout.new_attempt(), plan, records, None, reports))

    figures: Figures = {}
    with timed(figures, "merge"):
        manifest()
    tracemalloc.start()
    manifest()
    figures["merge MiB"] = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return {f"{name} {hosts}": value for name, value in figures.items()}
