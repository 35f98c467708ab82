"""The `Reader` of a shared load. It reads this process's pieces, and receives the others' in collectives."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import hardware, transfers
from jaxckpt.devices.hardware import Device
from jaxckpt.devices.pinned import Ring, expect
from jaxckpt.loading.read import Values, overlap
from jaxckpt.loading.shared.needs import Needs
from jaxckpt.loading.shared.routes import RUN, Piece, Round, Span
from jaxckpt.plan.boxes import Box, Shape, box_shape, cell_box, cells, intersect, volume, within
from jaxckpt.runtime import memory
from jaxckpt.runtime.host import usable_cores
from jaxckpt.runtime.streaming import batched
from jaxckpt.runtime.workers import Workers
from jaxckpt.sources.base import All, Fill, Later, Source
from jaxckpt.storage.base import Bytes, Pending
from jaxckpt.tree.origins import view_of

_Region = tuple[Box, Values]
_WORD = np.dtype(np.uint32)  # adding zeros to unsigned integers changes no bit
_MOST_DEVICES = 64


class PeerFailedError(Exception):
    """A frame said that another process has failed. That process reports its error to the group."""


class AllReduce:
    """The sum of `nbytes`, a power of two, over `processes`. Making one compiles it.

    The buffer is split into equal `parts`, one for each of a process's devices, so that all links are used.
    """

    def __init__(self, processes: Sequence[int], nbytes: int, ring: Ring) -> None:
        found: dict[int, list[Device]] = collections.defaultdict(list)
        for device in hardware.default_devices():
            found[device.process_index].append(device)
        self.parts = memory.power_of_two(min(_MOST_DEVICES, *[len(found[process]) for process in processes]))
        self.part_bytes = nbytes // self.parts
        self._devices, self._ring = found[jax.process_index()][: self.parts], ring
        expect(self._devices)
        grid = tuple([tuple(found[process][: self.parts]) for process in processes])
        self._program = transfers.compile_sum(grid, self.part_bytes // _WORD.itemsize)
        zeros = np.zeros(self.part_bytes, np.uint8)
        self._zeros = [self._put(zeros, device) for device in self._devices]
        transfers.current.wait(self._zeros)

    def start(self, parts: Sequence[Bytes | None]) -> Sequence[jax.Array]:
        """Start the collective. None stands for a part of zeros. The others must not change afterwards."""
        with jax.transfer_guard("allow"):
            shards = [
                zeros if part is None else self._put(part, device)
                for part, zeros, device in zip(parts, self._zeros, self._devices)
            ]
        return transfers.current.sum(self._program, shards)

    def fetch(self, part: jax.Array) -> Bytes:
        """The bytes of one part of the sum. Any thread may call this."""
        return self._ring.to_host([part], brief=True)[0].view(np.uint8)

    def _put(self, part: Bytes, device: Device) -> jax.Array:
        words = part.view(_WORD)
        return transfers.current.to_devices(
            [words], [device], words.shape, hardware.sharding_on(device, None)
        )


class Exchange:
    """Runs a process's rounds in order, on the calling thread. No collective is pending between calls.

    A process that fails marks its next frame in each stream, and that round is the stream's last.
    """

    def __init__(
        self, rounds: Sequence[Round], links: Mapping[int, AllReduce], wait: Callable[[Future[Any]], None]
    ) -> None:
        self.left = collections.deque(rounds)
        self._links, self._wait = links, wait
        self._ended: set[int] = set()
        self._workers = Workers(usable_cores())
        self._pending: tuple[int | None, list[Future[bool]]] | None = None

    def connect(self) -> None:
        """One empty round in each stream. A first collective has a short time limit for all to arrive."""
        for stream in sorted(self._links):
            self._start(stream, [], [], False, counts=False)
            self._finish()

    def run(self, sent: Sequence[tuple[Span, Bytes]], received: Sequence[tuple[Span, Bytes]]) -> None:
        """The next round. Each span comes with the buffer of its piece."""
        self._start(self.left[0].stream, sent, received, False)
        if self._finish():
            raise PeerFailedError

    def abort(self) -> None:
        """Tell the members of every unfinished stream to stop, in the round that they expect next."""
        self._finish()
        while self.left:
            if self.left[0].stream in self._ended:
                self.left.popleft()
            else:
                self._start(self.left[0].stream, [], [], True)
                self._finish()

    def _start(
        self,
        stream: int,
        sent: Sequence[tuple[Span, Bytes]],
        received: Sequence[tuple[Span, Bytes]],
        failed: bool,
        counts: bool = True,
    ) -> None:
        link = self._links[stream]
        parts = [_filled(link.part_bytes, copies) if copies else None for copies in _by_part(link, sent)]
        if failed:
            parts[-1] = marked = np.zeros(link.part_bytes, np.uint8)
            marked.view(np.uint32)[-1] = 1

        def receive(part: jax.Array, copies: Sequence[tuple[slice, Bytes]], last: bool) -> bool:
            if not copies and not last:
                part.block_until_ready()
                return False
            data = link.fetch(part)
            for where, view in copies:
                view[:] = data[where]
            return last and bool(data[-4:].any())

        arriving = _by_part(link, received)
        sums = link.start(parts)
        jobs: list[Future[bool]] = []
        self._pending = self.left.popleft().stream if counts else None, jobs
        for n in reversed(range(link.parts)):
            jobs.append(self._workers.submit(receive, sums[n], arriving[n], n == link.parts - 1))

    def _finish(self) -> bool:
        """Wait for the pending round, if there is one. True if any member marked it as failed."""
        stream, jobs = self._pending or (None, [])
        for job in jobs:
            self._wait(job)
        if (failed := any(job.result() for job in jobs)) and stream is not None:
            self._ended.add(stream)
        self._pending = None
        return failed


def _by_part(link: AllReduce, spans: Sequence[tuple[Span, Bytes]]) -> list[list[tuple[slice, Bytes]]]:
    """For each part of the frame, the slices that the spans cover, with their pieces' bytes."""
    size = link.part_bytes
    parts: list[list[tuple[slice, Bytes]]] = [[] for _ in range(link.parts)]
    for (_, start, offset, length), buffer in spans:
        for n in range(offset // size, -(-(offset + length) // size)):
            low, high = max(offset, n * size), min(offset + length, (n + 1) * size)
            view = buffer[start + low - offset : start + high - offset]
            parts[n].append((slice(low - n * size, high - n * size), view))
    return parts


def _filled(nbytes: int, copies: Sequence[tuple[slice, Bytes]]) -> Bytes:
    part, end = memory.allocate(nbytes), 0
    for where, view in copies:
        part[end : where.start] = 0
        part[where], end = view, where.stop
    part[end:] = 0
    return part


class SharedReader:
    """Fills boxes from the pieces that arrive, and passes those of unshared chunks to the source's reader.

    Rounds run when a fill is waited for. Pieces arrive in the order of the leaves, and each is dropped once
    its elements have been copied out, so at most about one leaf's shards wait in host memory.
    """

    def __init__(
        self,
        source: Source,
        needs: Needs,
        pieces: Sequence[Piece],
        rounds: Sequence[Round],
        process: int,
        progress: Callable[[], None],
    ) -> None:
        self._progress = progress
        self._arrays, self._pieces, self._process = source.arrays, pieces, process
        self._cells: dict[tuple[str, int], tuple[Shape, dict[Shape, list[int]]]] = {}
        self._uncopied: dict[int, float] = {}  # the elements still to be copied out of each piece
        self._by_position: dict[int, list[int]] = collections.defaultdict(list)
        wanted = {(need.leaf, need.array): need for need in needs.needs}
        for number, (route, cell, box, _, _) in enumerate(pieces):
            if need := wanted.get(key := (route.leaf, route.array)):
                self._cells.setdefault(key, (route.tile, {}))[1].setdefault(cell, []).append(number)
                if elements := _overlap(need.boxes, box):
                    self._uncopied[number] = float("inf") if need.position in needs.repeated else elements
                    self._by_position[need.position].append(number)
        self._last_round = {span.piece: n for n, each in enumerate(rounds) for span in each.spans}
        self._arrived: dict[int, Bytes] = {}
        self._rounds_done = self._position = 0

        window = source.store.window
        own = [number for number in self._last_round if pieces[number].reader == process]
        self._unread = collections.deque(batched(own, lambda n: pieces[n].nbytes, min(window // 4, RUN)))
        self._reading: dict[int, tuple[Bytes, Callable[[], None]]] = {}
        # Requests that all start at once also end at once, and then no round would overlap them.
        self._room = min(window // 2, max(sum([nbytes for _, nbytes in self._unread]) // 4, 2 * RUN))
        self._reader = source.reader()
        self.exchange: Exchange | None = None

    def read_ahead(self, needed: int | None = None) -> None:
        """Start reading this process's pieces as far as memory allows, and in any case up to `needed`."""
        while self._unread and (self._room > 0 or (needed is not None and needed not in self._reading)):
            numbers, nbytes = self._unread.popleft()
            buffers = {number: memory.allocate(self._pieces[number].nbytes) for number in numbers}
            fills = [
                Fill(route.array, route.leaf, [self._region(number, buffers[number]) for number in run])
                for route, run in itertools.groupby(numbers, lambda number: self._pieces[number].route)
            ]
            wait = functools.cache(self._reader.fill(fills).result)
            self._reading.update({number: (buffer, wait) for number, buffer in buffers.items()})
            self._room -= nbytes

    def fill(self, fills: Sequence[Fill]) -> Pending[None]:
        direct: list[Fill] = []
        copies: list[tuple[int, _Region]] = []
        for fill in fills:
            if (fill.leaf, fill.array) not in self._cells:
                direct.append(fill)
                continue
            (tile, shared), unshared = self._cells[fill.leaf, fill.array], list[_Region]()
            for region in fill.boxes:
                for cell in cells(region[0], tile):
                    if cell not in shared:
                        unshared += overlap([region], cell_box(cell, tile))
                    for number in shared.get(cell, ()):
                        copies += [(number, part) for part in overlap([region], self._pieces[number].box)]
            if unshared:
                direct.append(fill._replace(boxes=unshared))
        copies.sort(key=lambda copy: self._last_round[copy[0]], reverse=True)
        return All([Later(functools.partial(self._copy, copies)), self._reader.fill(direct)])

    def reach(self, position: float) -> None:
        """Note that the leaves before `position` are loaded, and run their rounds, which others wait for."""
        while self._position < position and self._by_position:
            for number in self._by_position.pop(self._position, ()):
                self._uncopied.pop(number, None)
                self._arrived.pop(number, None)
            self._position += 1
        while self.exchange and self.exchange.left and self.exchange.left[0].position < position:
            self._run_round()

    def close(self) -> None:
        self._reader.close()
        self._reading.clear()
        self._arrived.clear()

    def _copy(self, copies: list[tuple[int, _Region]]) -> None:
        while copies:
            number, (part, view) = copies.pop()
            while self._rounds_done <= self._last_round[number]:
                self._run_round()
            box, value = self._region(number, self._arrived[number])
            bits = f"V{view.dtype.itemsize}"
            np.copyto(view.view(bits), view_of(value, within(part, box)).view(bits))
            self._uncopied[number] -= view.size
            if not self._uncopied[number]:
                del self._arrived[number], self._uncopied[number]

    def _run_round(self) -> None:
        assert self.exchange is not None
        sent, received = [], []
        for span in self.exchange.left[0].spans:
            number, piece = span.piece, self._pieces[span.piece]
            if piece.reader == self._process:
                self.read_ahead(number)
                buffer, wait = self._reading[number]
                wait()
                sent.append((span, buffer))
                if number in self._uncopied:
                    self._arrived[number] = buffer
            elif number in self._uncopied:
                if not span.start:
                    self._arrived[number] = memory.allocate(piece.nbytes)
                received.append((span, self._arrived[number]))
        self.exchange.run(sent, received)
        for span, buffer in sent:
            if span.start + span.length == len(buffer):
                del self._reading[span.piece]
                self._room += len(buffer)
        self._rounds_done += 1
        self._progress()
        self.read_ahead()

    def _region(self, number: int, buffer: Bytes) -> _Region:
        route, _, box, _, _ = self._pieces[number]
        return box, np.ndarray(box_shape(box), self._arrays[route.array].dtype, buffer)


@functools.lru_cache(maxsize=4096)
def _overlap(boxes: tuple[Box, ...], piece: Box) -> int:
    return sum([volume(part) for box in boxes if (part := intersect(box, piece)) is not None])
