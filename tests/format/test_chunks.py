"""Joining the processes' rows into one table, and checking it against the packs, across slices of rows."""

import numpy as np
import pytest

from jaxckpt.format import chunks
from jaxckpt.format.chunks import BLOCK, OWN_FILE, interleave, table_of


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(chunks, "_SLICE", 7)


def table(rows):
    return table_of([row[:3] for row in rows], b"".join(row[3] for row in rows))


@pytest.mark.parametrize("count", [0, 1, 7, 50])
def test_interleaved_rows_keep_their_checksums(count):
    random = np.random.default_rng(count)
    lengths = random.choice([1, BLOCK, BLOCK + 1, 5 * BLOCK], count).tolist()
    rows = [(n, 2**40 + n, length, random.bytes(4 * -(-length // BLOCK))) for n, length in enumerate(lengths)]
    places = np.array_split(random.permutation(count), 3)
    joined = interleave(count, [(some, table([rows[n] for n in some])) for some in places])
    assert [joined.row(n) for n in range(count)] == rows
    assert joined.encode() == table(rows).encode()


@pytest.mark.parametrize("places", [[0, 1], [0, 1, 1], [0, 1, 2, 2]])
def test_a_missing_or_repeated_row_is_caught(places):
    with pytest.raises(AssertionError, match="exactly once"):
        interleave(3, [(np.array(places), table([(1, 0, 1, b"crc!")] * len(places)))])


def test_packs_are_filled_only_when_each_byte_is_in_one_chunk():
    def fills(rows, sizes):
        owners = [np.zeros(size + 9, int) for size in sizes]
        for file, offset, length in rows:
            if file != OWN_FILE:
                owners[file - 1][offset : offset + length] += 1
        expected = all(owner.tolist() == [1] * size + [0] * 9 for owner, size in zip(owners, sizes))
        assert table_of(rows, bytes(4 * len(rows))).fills(sizes) == expected
        return expected

    rows = [(file, offset, 2) for offset in range(0, 10, 2) for file in (2, 1, 3)] + [(OWN_FILE, 0, 5)] * 3
    assert fills(rows, [10, 10, 10])
    assert not fills(rows, [10, 8, 12]) and not fills(rows, [10, 10, 10, 1])
    for n, (file, offset, length) in enumerate(rows[:15]):
        for wrong in [(file % 3 + 1, offset, length), (file, offset + 1, length), (file, offset, length + 1)]:
            assert not fills([*rows[:n], wrong, *rows[n + 1 :]], [10, 10, 10])
    assert not fills([(1, 0, 2), (1, 2, 2)], [2, 2])  # end to end, the packs would be filled
