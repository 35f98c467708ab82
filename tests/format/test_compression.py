"""Chunks as Blosc frames of byte planes: stock Blosc and zstd decode them, with or without the compiler."""

import struct

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxckpt
from jaxckpt import Options
from jaxckpt.format import compression
from jaxckpt.format.compression import Frame, compress
from jaxckpt.storage.native import NativeQueue
from tests.frozen.layouts import bell
from tests.needs import need_native
from tests.rig import MIB, mesh_of, on
from tests.sources.reading import opened, read_boxes
from tests.strategies import DTYPES

ZSTD = Options(compression="zstd")
CONTENTS = {
    "weights": lambda rng, n: rng.normal(0, 0.02, n).astype("f4").view("u1")[:n],
    "noise": lambda rng, n: rng.integers(0, 256, n, "u1"),
    "zeros": lambda rng, n: np.zeros(n, "u1"),
    "counts": lambda rng, n: np.arange(n, dtype="u4").view("u1")[:n],
    "half noise": lambda rng, n: rng.integers(0, 256, n, "u1") * (np.arange(n) < n // 2),
}


@pytest.fixture(params=["native", "no compiler"])
def either_way(request, monkeypatch):
    if request.param == "native":
        need_native()
    else:
        for name, function in (("split", "numpy_split"), ("join", "numpy_join"), ("huffman", "no_huffman")):
            monkeypatch.setattr(compression, name, getattr(compression, function))


def decoded(frame, nbytes):
    header, raw = Frame.read(frame, nbytes, len(frame)), np.empty(nbytes, np.uint8)
    for at, start, stop in zip(range(0, nbytes, header.block_size), header.starts, header.starts[1:]):
        header.decode(frame[start:stop], raw[at : at + header.block_size])
    return raw


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16", "U3", "S3"])
def test_we_and_blosc_decode_frames_of_any_size(content, dtype, either_way):
    dtype = np.dtype(dtype)
    most = 2 * MIB // dtype.itemsize + 2
    data = CONTENTS[content](np.random.default_rng(0), most * dtype.itemsize)
    for count in (1, 127, 128, 4095, 4096, 4097, 2**15, most // 2 - 1, most // 2, most):
        raw = data[: count * dtype.itemsize]
        frame, _ = compress(raw, dtype)
        assert len(frame) <= len(raw) + len(raw) // 128 + 1024
        assert numcodecs.Blosc().decode(frame) == decoded(frame, len(raw)).tobytes() == raw.tobytes()


@pytest.mark.parametrize(
    ("value", "most"),
    [
        (bell(MIB, ml_dtypes.bfloat16), 0.68),
        (bell(MIB, np.float32) * np.float32(0.731), 0.85),
        (bell(MIB, ml_dtypes.bfloat16).astype(np.float32), 0.35),
        (np.random.default_rng(0).integers(0, 50_000, MIB, np.int32), 0.51),
        (np.arange(MIB), 0.01),
        (np.zeros(MIB, np.float32), 0.001),
    ],
    ids=["bfloat16", "float32", "widened", "tokens", "counts", "zeros"],
)
def test_each_plane_that_can_shrink_does(value, most, either_way):
    assert len(compress(value.view(np.uint8), value.dtype)[0]) < most * value.nbytes


@settings(max_examples=300)
@given(
    st.integers(0, 2**32),
    st.sampled_from([4096, 4099, 65536, 65537, 200_001]),
    st.integers(1, 256),
    st.sampled_from([0.02, 0.2, 1, 100]),
    st.booleans(),
)
def test_libzstd_decodes_our_huffman_frames_whatever_the_bytes(seed, size, kinds, evenness, scattered):
    need_native()
    rng = np.random.default_rng(seed)
    kinds = rng.permutation(256)[:kinds] if scattered else np.arange(kinds) + rng.integers(256)
    plane = np.repeat(kinds.astype(np.uint8), rng.multinomial(size, rng.dirichlet([evenness] * len(kinds))))
    rng.shuffle(plane[: size // (1 + seed % 2)])
    plane[rng.integers(size, size=seed % 3)] = seed % 256  # which the sample is likely to miss
    frame = np.empty(2 * size, np.uint8)
    length = compression.huffman(plane, frame)
    assert length or len(kinds) > 40
    assert not length or zstandard.decompress(frame[:length]) == plane.tobytes()


def test_every_dtype_round_trips_between_builds_with_and_without_the_compiler(tmp_path):
    tree = {
        dtype.name: (np.arange(5000) % 2).astype(f"u{min(dtype.itemsize, 8)}").view(dtype) for dtype in DTYPES
    }
    jaxckpt.save(tmp_path / "native", tree, options=ZSTD)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "split", compression.numpy_split)
        patch.setattr(compression, "huffman", compression.no_huffman)
        patch.setattr(compression, "join", compression.numpy_join)
        jaxckpt.save(tmp_path / "plain", tree, options=ZSTD)
        first = jaxckpt.load(tmp_path / "native")
    for loaded in (first, jaxckpt.load(tmp_path / "plain")):
        assert {k: v.tobytes() for k, v in loaded.items()} == {k: v.tobytes() for k, v in tree.items()}


def test_no_change_to_a_frame_gets_past_its_bounds():
    raw = bell(MIB // 2 + 9, np.float32).view(np.uint8)
    frame, _ = compress(raw, np.dtype("f4"))
    starts, refused = Frame.read(frame, len(raw), len(frame)).starts, 0
    for at in [*range(starts[0] + 4), *range(starts[-2], starts[-2] + 4)]:
        for bit in (1, 128):
            changed = frame.copy()
            changed[at] ^= bit
            with pytest.raises(ValueError):
                decoded(changed, len(raw))
            refused += 1
    assert refused > 60


def test_a_plane_that_declares_a_huge_size_is_not_decoded():
    plane = b"\x28\xb5\x2f\xfd\xc0\x50" + (2**40).to_bytes(8, "little") + b"\x03\x00\x10\x00"
    frame = struct.pack("<3sBIIIII", b"\2\1\x81", 1, 999, 999, 24 + len(plane), 20, len(plane)) + plane
    with pytest.raises(ValueError, match="wrong size"):
        decoded(np.frombuffer(frame, np.uint8), 999)


@pytest.fixture(scope="module")
def one_large_chunk(tmp_path_factory):
    value, path = bell(8 * MIB, np.float32).reshape(8, 1024, 1024), tmp_path_factory.mktemp("large")
    jaxckpt.save(path, value, options=ZSTD)
    [file] = path.rglob("c.*")
    return path, value, file.stat().st_size


@pytest.mark.parametrize(
    ("boxes", "most"),
    [
        ([((5, 6), (0, 1024), (0, 1024))], 6),
        ([((0, 1), (0, 9), (5, 7)), ((7, 8), (1000, 1024), (0, 1024))], 3),
        ([((2, 4), (300, 310), (0, 512))], 5),
    ],
)
def test_part_of_a_chunk_takes_only_the_blocks_that_hold_it(one_large_chunk, monkeypatch, boxes, most):
    need_native()
    (path, value, size), reads, real = one_large_chunk, [], NativeQueue.read
    monkeypatch.setattr(NativeQueue, "read", lambda self, jobs: (reads.extend(jobs), real(self, jobs))[1])
    for box, found in zip(boxes, read_boxes(opened(path), 0, boxes), strict=True):
        assert np.array_equal(found, value[tuple(slice(*axis) for axis in box)])
    assert sum(read.length for read in reads) <= most * MIB < size / 3
    assert all(read.crcs for read in reads)


@pytest.mark.parametrize("spec", [("x",), (None, "x"), (None, None, "x")])
def test_a_load_that_reshards_fetches_no_byte_twice(one_large_chunk, monkeypatch, spec):
    need_native()
    (path, value, size), reads, real = one_large_chunk, [], NativeQueue.read
    monkeypatch.setattr(NativeQueue, "read", lambda self, jobs: (reads.extend(jobs), real(self, jobs))[1])
    assert np.array_equal(jaxckpt.load(path, on(mesh_of(x=8), np.zeros_like(value), *spec)), value)
    assert sum(read.length for read in reads) == size
