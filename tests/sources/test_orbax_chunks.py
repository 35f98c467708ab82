"""Orbax's chunks and indexes: any box of any layout, within the memory window, and damage."""

import contextlib
import json
import tracemalloc

import numpy as np
import pytest
import tensorstore as ts
import zstandard

import jaxckpt
from jaxckpt import CorruptCheckpointError
from jaxckpt.loading.verify import find_faults
from jaxckpt.options import Options
from jaxckpt.plan.boxes import box_shape, slabs, whole, within
from jaxckpt.sources import decoding
from jaxckpt.sources.base import Fill
from jaxckpt.sources.locations import read_now
from jaxckpt.sources.orbax.ocdbt import read_index
from jaxckpt.storage.locate import open_store
from tests.sources import handmade
from tests.sources.handmade import orbax_array, varint
from tests.sources.reading import assert_same, opened, read_all, read_boxes, sample

W = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("seed", range(24))
def test_any_boxes_of_any_layout_are_what_tensorstore_wrote(seed, tmp_path):
    rng = np.random.default_rng(seed)
    # With the smallest window, chunks of the larger arrays take several pieces.
    shape = tuple(int(n) for n in rng.integers(1, [9, 70][seed // 2 % 2], seed % 7 % 4))
    value = rng.integers(0, 99, shape).astype(["int8", "bfloat16", "float64", "complex128"][rng.integers(4)])
    inner = [int(rng.integers(-(-n // 3), n + 1)) for n in shape]
    zarr3 = bool(seed % 2)
    orbax_array(
        tmp_path,
        value,
        [n * int(rng.integers(1, 3)) for n in inner],
        codec=["zstd", "zstd", "gzip", "blosc", None][seed % 5],
        zarr3=zarr3,
        inner=inner if zarr3 else None,
        database={} if seed % 3 else None,
    )
    source = opened(tmp_path, memory_limit=1)
    boxes = [
        tuple(tuple(sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in shape) for _ in range(3)
    ]
    for some in (boxes[:1], boxes, [whole(shape), *boxes]):
        for box, found in zip(some, read_boxes(source, 0, some)):
            assert_same(found, np.asarray(value[within(box, whole(shape))]))
    assert find_faults(source, Options()) == []


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of all the stretches that were decoded."""
    sizes, read_into = [], decoding.Stream.read_into
    monkeypatch.setattr(
        decoding.Stream, "read_into", lambda s, into: (sizes.append(len(into)), read_into(s, into))
    )
    return sizes


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    value = np.random.default_rng(0).integers(0, 2**16, (2048, 4096), dtype=np.int32)
    return orbax_array(tmp_path_factory.mktemp("large"), value, [2048, 2048], database={}), value


def test_a_chunk_is_decoded_once_for_all_its_boxes_through_small_buffers(large, decoded):
    path, value = large
    source = opened(path, memory_limit=2**24)
    columns = [((0, 2048), (start, start + 512)) for start in range(0, 4096, 512)]
    tracemalloc.start()
    try:
        found = read_boxes(source, 0, columns)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(np.hstack(found), value)
    assert sum(decoded) == value.nbytes and peak - value.nbytes < 2**22


def test_slabs_go_on_from_where_the_last_one_stopped(large, decoded):
    path, value = large
    boxes = list(slabs(whole(value.shape), 100 * 4096))
    found = [np.empty(box_shape(box), value.dtype) for box in boxes]
    reader = opened(path, memory_limit=2**27).reader()
    try:
        for pending in [reader.fill([Fill(0, "w", [pair])]) for pair in zip(boxes, found)]:
            pending.result()
        assert sum(decoded) == value.nbytes
        reader.fill([Fill(0, "w", [(boxes[2], found[2])])]).result()
        reader.fill([Fill(0, "w", [(boxes[1], found[1])])]).result()  # behind the paused stream
    finally:
        reader.close()
    assert_same(np.vstack(found), value)


@pytest.mark.parametrize(
    "config",
    [{"max_decoded_node_bytes": 200}, {"compression": None}, {"manifest_kind": "numbered"}],
    ids=["deep", "uncompressed", "numbered"],
)
def test_the_index_agrees_with_tensorstore(config, tmp_path):
    spec = {
        "driver": "ocdbt",
        "base": f"file://{tmp_path}/",
        "config": config | {"max_inline_value_bytes": 20},
    }
    database = ts.KvStore.open(spec, context=ts.Context({"file_io_sync": False})).result()
    for version in range(20):  # more than the manifest itself holds
        with ts.Transaction() as transaction:
            for i in range(version * 8, version * 8 + 12):
                database.with_transaction(transaction)[f"layer.{i % 7}.é/{i}"] = bytes([version]) * (i % 50)
    store = open_store(tmp_path, Options())
    index = read_index(store, "", Options())
    assert {key: read_now(store, value) for key, value in index.items()} == {
        key: database[key] for key in database.list().result()
    }


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("harm", ["missing", "empty", "cut", "extended", "swapped"])
def test_a_damaged_chunk_is_an_error_that_names_its_file(harm, zarr3, tmp_path):
    path = orbax_array(tmp_path / "c", W, [2, 6], zarr3=zarr3)
    key = "c/1/0" if zarr3 else "1.0"
    chunk = path / "w" / key
    smaller = orbax_array(tmp_path / "other", W, [2, 3], zarr3=zarr3) / "w" / key
    data = chunk.read_bytes()
    chunk.write_bytes(
        {"cut": data[:-5], "extended": data * 2 + b"x", "swapped": smaller.read_bytes()}.get(harm, b"")
    )
    if harm == "missing":
        chunk.unlink()
    with pytest.raises(CorruptCheckpointError, match=f"w/{key} "):
        read_all(path)
    (fault,) = find_faults(opened(path), Options())
    assert fault.startswith("Leaf w is damaged")
    assert_same(read_boxes(opened(path), 0, [((0, 2), (0, 6))])[0], W[:2])


def test_a_truncated_or_missing_data_file_is_found_before_anything_is_allocated(tmp_path):
    value = np.random.default_rng(0).random(1000)
    source = opened(orbax_array(tmp_path, value, [1000], database={}))
    file = max(tmp_path.glob("d/*"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CorruptCheckpointError, match="is truncated"):
        source.check_stored([(0, "w")])
    file.unlink()
    with pytest.raises(CorruptCheckpointError, match="is missing"):
        source.check_stored([(0, "w")])


def test_files_lost_in_a_copy_are_named(tmp_path):
    path = sample("0.5.3_noocdbt", tmp_path)
    for lost in ("p.w/.zarray", "_strings.json"):
        (path / lost).unlink()
        with pytest.raises(CorruptCheckpointError, match=f"{lost} is missing"):
            opened(path)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": [2**20, 2**20], "chunks": [2**20, 2**20]}, "too short for the array's shape"),
        ({"shape": [8000, 6000]}, r"w/0\.1 is missing"),
        ({"shape": [2**30, 6]}, "limit of .* chunks"),
        ({"shape": [2**40, 2**40]}, "over the limit"),
        ({"chunks": [0, 6]}, "do not fit"),
        ({"dtype": "|O"}, "does not read"),
        ({"compressor": {"id": "pickle"}}, "does not read"),
        ({"filters": [{"id": "pickle"}]}, "does not read"),
        ({"dimension_separator": "/../"}, "does not read"),
        ({"shape": [2**20, 2**20], "chunks": [2**20, 2**20], "fill_value": 0}, "stores nothing for 4.0 TiB"),
        ({"shape": [8000, 6000], "fill_value": 0}, "more chunks than can have been zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_array_metadata_is_refused_before_anything_is_allocated(changes, cause, tmp_path):
    orbax_array(tmp_path, W, [2, 6])
    edit(tmp_path / "_METADATA", store_array_data_equal_to_fill_value=False)
    edit(tmp_path / "w/.zarray", **changes)
    with pytest.raises(CorruptCheckpointError, match=cause):
        opened(tmp_path).check_stored([(0, "w")])


def test_a_chunk_that_unpacks_to_far_more_than_its_size_is_not_unpacked(tmp_path, decoded):
    orbax_array(tmp_path, W, [4, 6])
    (tmp_path / "w/0.0").write_bytes(zstandard.compress(bytes(2**26), 1))
    with pytest.raises(CorruptCheckpointError, match="too long"):
        read_all(tmp_path)
    assert sum(decoded) == W.nbytes


@pytest.mark.parametrize("name", ["../outside/w", "w/../../outside/w", "{}/outside/w"])
def test_a_leafs_name_cannot_lead_outside(name, tmp_path):
    orbax_array(tmp_path / "outside", W, [4, 6])
    handmade.orbax_metadata(tmp_path / "c", [name.format(tmp_path)])
    with pytest.raises(CorruptCheckpointError, match="not a path inside"):
        opened(tmp_path / "c")


def test_an_items_name_cannot_lead_outside(tmp_path):
    orbax_array(tmp_path / "outside", W, [4, 6])
    (tmp_path / "c").mkdir()
    (tmp_path / "c/_CHECKPOINT_METADATA").write_text('{"item_handlers": {"../outside": "orbax.PyTree"}}')
    with pytest.raises(CorruptCheckpointError, match="not a path inside"):
        opened(tmp_path / "c")


def test_an_ocdbt_reference_cannot_lead_outside_or_count_bytes_twice(tmp_path):
    orbax_array(tmp_path / "outside", W, [4, 6])
    metadata, chunk = [(tmp_path / "outside/w" / name).read_bytes() for name in (".zarray", "0.0")]
    spans = {b"w/.zarray": (0, len(metadata)), b"w/0.0": (len(metadata), len(chunk))}
    path = tmp_path / "c"
    handmade.orbax_metadata(path, ["w"])
    for folder in (path, tmp_path):
        (folder / "data").write_bytes(metadata + chunk)
    handmade.ocdbt_database(path, handmade.ocdbt_leaf(b"data", spans))
    assert_same(read_all(path), {"w": W})

    for leaf, root, cause in (
        (handmade.ocdbt_leaf(b"../data", spans), b"root", "not a path inside"),
        (handmade.ocdbt_leaf(bytes(tmp_path / "data"), spans), b"root", "not a path inside"),
        (handmade.ocdbt_leaf(b"data", spans), b"../c/root", "not a path inside"),
        (handmade.ocdbt_leaf(b"data", spans | {b"w/0.1": spans[b"w/0.0"]}), b"root", "points twice"),
    ):
        handmade.ocdbt_database(path, leaf, root_path=root)
        with pytest.raises(CorruptCheckpointError, match=cause):
            opened(path)


def test_an_ocdbt_index_cannot_loop_or_unpack_without_bound(tmp_path):
    handmade.orbax_metadata(tmp_path, ["w"])
    start = b"\1" + handmade.ocdbt_file_table(b"root") + varint(1, 0, 0, 0, 0)
    handmade.ocdbt_database(tmp_path, start + varint(len(start) + 22, 1, 0, 0), height=1)
    with pytest.raises(CorruptCheckpointError, match="points twice"):
        opened(tmp_path)
    for body in (bytes(2**27), b"\0\0" + varint(2**40)):
        handmade.ocdbt_database(tmp_path, body, compressed=True)
        with pytest.raises(CorruptCheckpointError, match="unpacks to over the limit"):
            opened(tmp_path)


def test_two_paths_that_orbax_filed_under_one_name_are_refused(tmp_path):
    orbax_array(tmp_path, W, [4, 6])
    handmade.orbax_metadata(tmp_path, ["a.b", "other"])
    text = (tmp_path / "_METADATA").read_text()
    (tmp_path / "_METADATA").write_text(
        text.replace('"key": "other"', '"key": "a", "key_type": 2}, {"key": "b"')
    )
    with pytest.raises(CorruptCheckpointError, match=r"both 'a\.b' and 'a/b'"):
        opened(tmp_path)


@pytest.mark.parametrize("codec", ["zstd", "gzip", "blosc", None])
@pytest.mark.parametrize("zarr3", [False, True])
def test_slabs_across_many_chunks_decode_each_once(codec, zarr3, tmp_path, decoded):
    value = np.random.default_rng(0).integers(0, 99, (256, 4096), dtype=np.int32)
    orbax_array(tmp_path, value, [256, 2048 if zarr3 else 512], codec=codec, zarr3=zarr3, inner=[256, 512])
    source = opened(tmp_path)
    assert source.chunking(0) == ((256, 512), codec is not None)
    boxes = list(slabs(whole(value.shape), 16 * 4096))
    found = [np.empty(box_shape(box), value.dtype) for box in boxes]
    with contextlib.closing(source.reader()) as reader:
        for pair in zip(boxes, found):
            reader.fill([Fill(0, "w", [pair])]).result()
    assert_same(np.vstack(found), value)
    assert sum(decoded) == (value.nbytes if codec else 0)


def test_open_zarr_reads_a_large_chunk_in_parts_without_starting_again(large, decoded):
    path, value = large
    array = jaxckpt.open_zarr(path, options=Options(memory_limit=2**27))["w"]
    assert array.nchunks == 8
    assert_same(array[:], value)
    assert sum(decoded) == value.nbytes


@pytest.mark.parametrize("codec", ["zstd", None])
@pytest.mark.parametrize("rows", [4, 2**16], ids=["small", "large"])
def test_the_reader_goes_on_after_a_damaged_chunk(rows, codec, tmp_path):
    value = np.random.default_rng(0).random((2 * rows, 6))
    orbax_array(tmp_path, value, [rows, 6], codec=codec)
    (file := tmp_path / "w/0.0").write_bytes(file.read_bytes()[:50])
    found = np.empty((rows // 2, 6))
    with contextlib.closing(opened(tmp_path).reader()) as reader:
        for start in (0, rows // 2):
            pending = reader.fill([Fill(0, "w", [(((start, start + rows // 2), (0, 6)), found)])])
            with pytest.raises(CorruptCheckpointError) as caught:
                pending.result()
            assert (caught.value.leaf, caught.value.file) == ("w", str(file))
            assert caught.value.problem.startswith("Leaf w is damaged")
        reader.fill([Fill(0, "w", [(((rows, rows + rows // 2), (0, 6)), found)])]).result()
    assert_same(found, value[rows : rows + rows // 2])
