"""The manifest round-trips, and its reader refuses each kind of invalid one with the cause."""

import dataclasses

import msgpack
import numpy as np
import pytest

from jaxckpt import CorruptCheckpointError, UnsupportedTypeError
from jaxckpt.format import layout, limits
from jaxckpt.format.arrays import ArrayInfo, ArrayRecord, MeshSpec, Spec
from jaxckpt.format.chunks import BLOCK, OWN_FILE, table_of
from jaxckpt.format.manifest import Manifest, attempt_of, decode_manifest, encode_manifest
from jaxckpt.format.nodes import ArrayRef, Branch, Value
from tests.reliability.forgery import edited, packed, sealed

SPEC = Spec(MeshSpec(("data", "model"), (2, 4), ("auto", "explicit")), ("data",), "pinned_host")
ROWS = [(OWN_FILE, 0, BLOCK + 4), (OWN_FILE, 0, BLOCK + 4), (1, 0, 8), (1, 8, 6)]
MANIFEST = Manifest(
    attempt=layout.new_attempt(),
    root=Branch("dict", ("w", "key", "counts", "step"), (ArrayRef(0), ArrayRef(1), ArrayRef(2), Value(400))),
    metadata={"run": ("a", 2**70)},
    arrays=[
        ArrayRecord.of(
            ArrayInfo((BLOCK // 2 + 2,), np.dtype("f4"), "jax", SPEC, True), (BLOCK // 4 + 1,), "w"
        ),
        ArrayRecord.of(ArrayInfo((2,), np.dtype("u4"), "jax", Spec(), key_impl="threefry2x32"), (2,), None),
        ArrayRecord.of(ArrayInfo((3,), np.dtype("i2"), big_endian=True), (3,), None),
    ],
    codec=None,
    packs=[("0-0", 14)],
    chunks=table_of(ROWS, bytes(range(24))),
)
DATA = encode_manifest(MANIFEST)
FIELDS = msgpack.unpackb(DATA)


def refusal(data):
    with pytest.raises(CorruptCheckpointError, match=r"^ckpt/manifest\.msgpack ") as caught:
        decode_manifest(data, "ckpt/manifest.msgpack")
    return str(caught.value)


def column(dtype, *values):
    return np.array(values, dtype).tobytes()


def nested(depth):
    node = {"value": 1}
    for _ in range(depth):
        node = {"kind": "list", "children": [node]}
    return node


def test_a_manifest_round_trips():
    found = decode_manifest(DATA, "")
    assert (found.attempt, found.arrays, found.metadata) == (
        MANIFEST.attempt,
        MANIFEST.arrays,
        MANIFEST.metadata,
    )
    assert found.first_row == [0, 2, 3, 4]
    assert found.chunks.row(1) == (*ROWS[1], bytes(range(8, 16)))
    assert encode_manifest(found) == DATA


def test_unknown_optional_fields_are_ignored():
    places = [(), ("arrays", 0), ("meshes", 0), ("specs", 0), ("packs", 0), ("chunks",), ("tree",)]
    data = packed(edited(FIELDS, *(((*at, "later"), [1]) for at in places)))
    assert encode_manifest(decode_manifest(data, "")) == DATA


INVALID = [
    (("format",), "other", "not a jaxckpt manifest"),
    (("version",), 2, "needs format version 2"),
    (("version",), 0, "no format version 0"),
    (("requires",), ["encryption"], "needs the feature 'encryption'"),
    (("attempt",), "../" * 8, "attempt id"),
    (("compression",), "lz4", "compression is unknown"),
    (("tree",), {"array": 3}, "names array 3"),
    (("tree",), nested(limits.NESTING + 1), "nests more than 100 deep"),
    (("arrays",), None, "`arrays` is missing"),
    (("arrays", 0, "dtype"), "O", "dtype 'O' is unknown"),
    (("arrays", 0, "shape"), [-1], "`shape` is not a list"),
    (("arrays", 0, "shape"), [1] * (limits.RANK + 1), "at most 32"),
    (("arrays", 0, "shape"), [limits.ARRAY_BYTES], "size is over the limit"),
    (("arrays", 0, "shape"), [2**47], "chunks, and the limit is"),
    (("arrays", 0, "shape"), [BLOCK], "and the chunk table 4"),
    (("arrays", 0, "chunk_shape"), [0], "`chunk_shape` is not a list"),
    (("arrays", 0, "chunk_shape"), [], "differ in length"),
    (("arrays", 2, "chunk_shape"), [4], "larger than `shape`"),
    (
        ("arrays", 2),
        FIELDS["arrays"][2] | {"shape": [2**30], "chunk_shape": [2**30]},
        "chunks are over the limit",
    ),
    (("arrays", 2, "dtype"), "int32", "length does not suit its shape"),
    (("arrays", 2, "kind"), "scalar", "does not suit the shape"),
    (("arrays", 2, "key_impl"), "rbg", "PRNG key"),
    (("arrays", 2, "weak"), True, "weak"),
    (("arrays", 1, "weak"), True, "weak"),
    (("arrays", 0, "big_endian"), True, "big-endian"),
    (("arrays", 0, "spec"), 2, "`spec` is 2"),
    (("arrays", 0, "zarr"), "a/../../b", "not a plain path"),
    (("arrays", 0, "zarr"), None, "not in the file"),
    (("specs", 0, "partition"), ["data", "model"], "longer than the shape"),
    (("specs", 0, "partition"), [["data", "data"]], "names an axis twice"),
    (("meshes", 0, "names"), ["data", "data"], "distinct name"),
    (("meshes", 0, "types"), ["auto", "manual"], "known type"),
    (("meshes", 0, "sizes"), [2, limits.MESH_DEVICES], "devices"),
    (("packs", 0, "name"), "../0-0", "pack's name"),
    (("packs", 0, "size"), 15, "does not agree with its chunks"),
    (("packs",), [{"name": "0-0", "size": 14}, {"name": "0-0", "size": 0}], "one name"),
    (("chunks", "file"), column("<u4", 0, 0, 1, 2), "outside the packs"),
    (("chunks", "file"), column("<u4", 0, 0, 1), "differ in length"),
    (("chunks", "offset"), column("<u8", 0, 0, 0, 9), "does not agree with its chunks"),
    (("chunks", "offset"), column("<u8", 0, 0, 0, 2**64 - 1), "outside the packs"),
    (("chunks", "crc32c"), bytes(20), "one checksum for each block"),
    (("chunks", "crc32c"), None, "`crc32c` is"),
]


@pytest.mark.parametrize(("at", "value", "cause"), INVALID, ids=[cause for *_, cause in INVALID])
def test_an_invalid_field_is_refused_with_its_cause(at, value, cause):
    assert cause in refusal(packed(edited(FIELDS, (at, value))))


def test_a_compressed_chunk_cannot_claim_more_than_zstd_could_hold():
    lengths = [(("compression",), "zstd"), (("chunks", "crc32c"), bytes(16))]
    decode_manifest(packed(edited(FIELDS, *lengths, (("chunks", "length"), column("<u4", 33, 33, 8, 6)))), "")
    short = packed(edited(FIELDS, *lengths, (("chunks", "length"), column("<u4", 33, 32, 8, 6))))
    assert "length does not suit its shape" in refusal(short)


def test_too_many_leaves_are_refused_before_any_is_decoded():
    many = [None] * (limits.LEAVES + 1)
    assert "limit is 2,000,000" in refusal(packed(FIELDS | {"arrays": many}))
    assert "more than 2000000 leaves" in refusal(
        packed(FIELDS | {"tree": {"kind": "list", "children": many}})
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "checksum is wrong"),
        (DATA[:-1], "checksum is wrong"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (sealed(b"\xdd\xff\xff\xff\xff" + bytes(4)), "not valid msgpack"),
        (sealed(b"\x91" * 100_000 + b"\xc4\x04" + bytes(4)), "not valid msgpack"),
        (sealed(b"\xc4\x04" + bytes(4)), "found a bytes"),
    ],
    ids=["empty", "cut", "pointer", "a list of 4 billion", "deep lists", "no map"],
)
def test_a_file_that_is_no_manifest_is_refused_and_names_no_attempt(data, cause):
    assert cause in refusal(data)
    assert attempt_of(data) is None


def test_a_manifest_of_a_newer_version_still_names_its_attempt():
    assert attempt_of(packed(FIELDS | {"version": 2, "arrays": "changed"})) == MANIFEST.attempt


def test_the_writer_refuses_what_the_reader_would(monkeypatch):
    with pytest.raises(ValueError, match="does not agree with its chunks"):
        encode_manifest(dataclasses.replace(MANIFEST, packs=[("0-0", 13)]))
    monkeypatch.setattr(limits, "MANIFEST_BYTES", len(DATA) - 1)
    with pytest.raises(UnsupportedTypeError, match="The manifest would be"):
        encode_manifest(MANIFEST)


def test_two_chunks_cannot_share_a_packs_bytes():
    record = ArrayRecord.of(ArrayInfo((2,), np.dtype("u1")), (1,), None)

    def packed_at(*offsets):
        table = table_of([(1, offset, 1) for offset in offsets], bytes(8))
        return Manifest("0" * 24, ArrayRef(0), None, [record], None, [("0-0", 2)], table)

    decode_manifest(encode_manifest(packed_at(1, 0)), "manifest")
    with pytest.raises(ValueError, match="does not agree with its chunks"):
        encode_manifest(packed_at(1, 1))


@pytest.mark.parametrize("rows", [0, 31, 32, 2**13 - 1, 2**13])  # columns around each size of msgpack header
def test_the_manifest_is_what_msgpack_itself_would_write(rows):
    record = ArrayRecord.of(ArrayInfo((rows,), np.dtype("u1")), (1,), "x")
    table = table_of([(OWN_FILE, 0, 1)] * rows, bytes(4 * rows))
    data = encode_manifest(Manifest("0" * 24, ArrayRef(0), None, [record], None, [], table))
    assert msgpack.packb(msgpack.unpackb(data)) == data
    assert decode_manifest(data, "").chunks.encode() == table.encode()
