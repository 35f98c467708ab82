"""Small files of the other formats take little time and memory, whichever call reads them."""

import json
import tracemalloc

import msgpack
import numpy as np
import pytest

import jaxckpt
from tests.sources import handmade
from tests.sources.reading import opened, read_boxes

ONE_BYTE = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
CALLS = {
    "load": lambda path: jaxckpt.load(path, to="numpy"),
    "inspect": lambda path: str(jaxckpt.inspect(path)),
    "verify": jaxckpt.verify,
    "convert": lambda path: jaxckpt.convert(path, f"{path}-copy"),
    "open_zarr": jaxckpt.open_zarr,
}


def slashes(path):
    path.write_bytes(handmade.safetensors_bytes({"a/" * 200_000: ONE_BYTE}, b"x"))


def long_key_over_many_leaves(path):
    path.write_bytes(msgpack.packb({"k" * 4000: [0] * 10_000}))


def long_key_in_a_json_item(path):
    (path / "config").mkdir(parents=True)
    (path / "_CHECKPOINT_METADATA").write_text("{}")
    (path / "config/metadata").write_text(json.dumps({"k" * 100_000: [0] * 10_000}))


def zarr(shape, chunks, fill_value=0):
    def write(path):
        handmade.orbax_metadata(path, ["a"], use_ocdbt=True)
        array = {"zarr_format": 2, "dtype": "<f4", "compressor": None, "order": "C"}
        text = json.dumps(array | {"shape": shape, "chunks": chunks, "fill_value": fill_value})
        (path / "data").write_text(text)
        handmade.ocdbt_database(path, handmade.ocdbt_leaf(b"data", {b"a/.zarray": (0, len(text))}))

    return write


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """Imports take memory too."""
    path = handmade.orbax_array(tmp_path_factory.mktemp("bounds") / "c", np.ones(2), [2])
    for call in CALLS.values():
        call(path)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (slashes, "path of 400,000 characters"),
        (long_key_over_many_leaves, "mean length"),
        (long_key_in_a_json_item, "path of 100,0"),
        (zarr([2**25], [1], None), "a/0 is missing"),
        (zarr([1], [2**29]), "far larger than the array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_file_is_refused_cheaply(write, cause, call, tmp_path):
    write(tmp_path / "c")

    def refuse():
        with pytest.raises(jaxckpt.CorruptCheckpointError, match=cause):
            CALLS[call](tmp_path / "c")

    assert peak_of(refuse) < 2**25


def test_millions_of_tiny_chunks_are_not_taken_for_zeros(tmp_path):
    zarr([2**25], [1])(tmp_path / "c")
    with pytest.raises(jaxckpt.CorruptCheckpointError, match="more chunks than can have been zeros"):
        jaxckpt.open_zarr(tmp_path / "c")


@pytest.mark.parametrize("call", ["convert", "open_zarr"])
def test_names_with_many_slashes_make_few_zarr_groups(call, tmp_path):
    header = {f"{n}/" + "a/" * 2000: ONE_BYTE | {"data_offsets": [n, n + 1]} for n in range(10)}
    (tmp_path / "c").write_bytes(handmade.safetensors_bytes(header, bytes(10)))
    assert peak_of(lambda: CALLS[call](tmp_path / "c")) < 2**23


def test_our_own_compressed_chunks_stream_within_the_limit(tmp_path):
    value = np.random.default_rng(0).integers(0, 2**16, 2**23, dtype=np.int32)
    jaxckpt.save(tmp_path, value, options=jaxckpt.Options(compression="zstd"))
    source = opened(tmp_path, memory_limit=2**24)
    assert source.chunking(0) == (value.shape, False)
    found = []
    assert peak_of(lambda: found.extend(read_boxes(source, 0, [((0, 2**23),)]))) - value.nbytes < 2**22
    assert np.array_equal(found[0], value)
