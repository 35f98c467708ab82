"""The plan of a shared load: every process gets what it needs, from readers that may read it."""

import collections
import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxckpt.format.arrays import ArrayInfo
from jaxckpt.loading.shared.routes import TRAILER, Need, Routes, Stored, rounds, route
from jaxckpt.plan.boxes import cell_box, cells, grid_shape, intersect, volume, whole, within
from jaxckpt.processes.service import pack, unpack

FLOAT = np.dtype(np.float32)
MIB = 2**20


def planned(needs, arrays, count, frame=MIB):
    """The routes as the other processes receive them."""
    return Routes.from_lists(unpack(pack(route(needs, arrays.__getitem__, count, frame))))


@st.composite
def loads(draw):
    """Arrays, and for each process the boxes that it needs. Edges are multiples of 64."""
    count, arrays = draw(st.integers(2, 9)), []
    for _ in range(draw(st.integers(1, 4))):
        shape = tuple(64 * n for n in draw(st.lists(st.integers(1, 9), max_size=2)))
        chunk = draw(st.none() | st.tuples(*[st.integers(min(n, 100), n) for n in shape]))
        holders = None
        if chunk is not None and draw(st.booleans()):
            size = math.prod(grid := grid_shape(shape, chunk))
            held = draw(st.lists(st.integers(-1, count - 1), min_size=size, max_size=size))
            holders = np.array(held, np.int32).reshape(grid)
        arrays.append(Stored(ArrayInfo(shape, FLOAT), chunk, holders))

    def box(shape):
        starts = [draw(st.integers(0, n // 64 - 1)) for n in shape]
        return tuple((64 * a, 64 * draw(st.integers(a + 1, n // 64))) for a, n in zip(starts, shape))

    def needs():
        order = draw(st.lists(st.integers(0, len(arrays) - 1), unique=True))
        return [Need(at, str(n), n, (box(arrays[n].info.shape),)) for at, n in enumerate(order)]

    return arrays, [needs() for _ in range(count)]


@given(loads())
def test_every_needed_element_has_one_permitted_reader(load):
    arrays, needs = load
    plan = planned([(1 << process, some) for process, some in enumerate(needs)], arrays, len(needs), 2**16)
    reads = [np.zeros(array.info.shape, int) for array in arrays]
    for process, some in enumerate(needs):
        pieces, _ = rounds(plan, arrays.__getitem__, process, 2**17)
        for piece in pieces:
            info, _, holders = arrays[piece.route.array]
            assert piece.nbytes <= 2**17 and (holders is None or holders[piece.cell] in (-1, piece.reader))
            reads[piece.route.array][within(piece.box, whole(info.shape))] += piece.reader == process
        for need in some:
            (info, chunk, holders), [box] = arrays[need.array], need.boxes
            left = np.zeros(info.shape, int)
            left[within(box, whole(info.shape))] = 1
            for piece in pieces:
                if piece.route.array == need.array and (part := intersect(piece.box, box)) is not None:
                    left[within(part, whole(info.shape))] -= 1
            assert left.min() >= 0
            reads[need.array] += left
            for cell in cells(box, chunk) if holders is not None else ():
                unshared = left[within(cell_box(cell, chunk), whole(info.shape))].any()
                assert not unshared or holders[cell] in (-1, process)
    assert max(read.max() for read in reads) <= 1


@given(loads())
def test_the_members_of_a_stream_run_the_same_rounds_and_never_deadlock(load):
    arrays, needs = load
    plan = planned([(1 << process, some) for process, some in enumerate(needs)], arrays, len(needs), 2**16)
    queues = []
    for process in range(len(needs)):
        pieces, ordered = rounds(plan, arrays.__getitem__, process, 2**17)
        sent = collections.Counter()
        for piece, start, offset, length in itertools.chain(*[each.spans for each in ordered]):
            assert start == sent[piece] and offset + length <= 2**16 - TRAILER
            sent[piece] += length
        assert list(map(sent.get, range(len(pieces)))) == [piece.nbytes for piece in pieces]
        queues.append([(r.stream, [(pieces[s.piece], *s[1:]) for s in r.spans]) for r in ordered])
    while any(queues):
        heads = [(queue[:1], plan.streams[queue[0][0]].members) for queue in queues if queue]
        ready = [members for head, members in heads if all(queues[m][:1] == head for m in members)]
        assert ready
        for member in ready[0]:
            queues[member].pop(0)


def sharded(shards, replicas, rows, leaves):
    """What processes need when process `n` has shard `n % shards` of each leaf."""
    step = rows // shards
    return [
        (
            sum(1 << shard + shards * replica for replica in range(replicas)),
            [Need(n, str(n), n, (((shard * step, (shard + 1) * step), (0, 4096)),)) for n in range(leaves)],
        )
        for shard in range(shards)
    ]


def test_among_thousands_of_hosts_each_exchanges_only_with_its_replicas():
    arrays = [Stored(ArrayInfo((256 * 512, 4096), FLOAT), (512, 4096))] * 64
    plan = planned(sharded(256, 16, 256 * 512, 64), arrays, 4096, 64 * MIB)
    assert len(pack(plan)) < 2**15
    pieces, ordered = rounds(plan, arrays.__getitem__, 1000, 128 * MIB)
    [stream] = {each.stream for each in ordered}
    assert list(plan.streams[stream].members) == list(range(1000 % 256, 4096, 256))
    assert len(ordered) == 33 and sum(piece.nbytes for piece in pieces) == 64 * 8 * MIB
    assert set(collections.Counter(piece.reader for piece in pieces).values()) == {4}


def test_a_process_joins_few_streams_however_its_chunks_are_scattered():
    # Each pair of 32 processes needs a chunk of its own.
    pairs = list(itertools.combinations(range(32), 2))
    arrays = [Stored(ArrayInfo((MIB,), FLOAT), (MIB,))] * len(pairs)
    needs = [(1 << a | 1 << b, [Need(n, str(n), n, (((0, MIB),),))]) for n, (a, b) in enumerate(pairs)]
    plan = planned(needs, arrays, 32)
    joined = collections.Counter(member for stream in plan.streams for member in stream.members)
    assert max(joined.values()) == 4


def test_an_array_without_chunks_is_cut_where_its_shards_end():
    arrays = [Stored(ArrayInfo((6 * 700, 4096), FLOAT), None)]
    plan = planned(sharded(6, 2, 6 * 700, 1), arrays, 12)
    pieces, _ = rounds(plan, arrays.__getitem__, 7, 128 * MIB)
    assert sum(volume(piece.box) for piece in pieces) == 700 * 4096
    assert {piece.reader for piece in pieces} == {1, 7}
