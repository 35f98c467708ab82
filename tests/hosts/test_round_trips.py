"""Saving on some processes, and loading on the same or others."""

import collections
import contextlib
import os
from unittest import mock

import jax
import numpy as np
import pytest
import zarr
from jax.sharding import Mesh

import jaxckpt
from jaxckpt import Options, PerProcess
from jaxckpt.storage.local import LocalStore
from tests.cluster import Cluster
from tests.hosts.trees import assert_same, check_state, mesh, ramp, save_state, spread, state
from tests.rig import recorded_reads
from tests.servers import s3_environment


def check_without_like(path):
    wanted, found = state(), jaxckpt.load(path)
    both = found["params"]["both"]
    assert both.sharding.device_set == set(jax.devices())
    assert both.addressable_shards[0].data.size * jax.device_count() == both.size
    assert found["count"].is_fully_addressable and found["key"].is_fully_addressable
    step = jax.jit(lambda s: s["params"]["both"].sum() + s["params"]["rows"].sum() + s["count"])
    assert step(found | {"name": None}) == ramp(24, 8, start=7).sum() + ramp(24, 5, start=7).sum() + 7
    for shard in both.addressable_shards:
        np.testing.assert_array_equal(shard.data, ramp(24, 8, start=7)[shard.index])
    assert_same(jaxckpt.load(path, to=mesh())["params"], wanted["params"])
    np.testing.assert_array_equal(jaxckpt.load(path, to="numpy")["keys"], ramp(24, 2))


def check_as_saved(path):
    assert_same(jaxckpt.load(path), state())


@pytest.mark.parametrize("writers", ["trio", "pair", "one"])
def test_any_number_of_processes_loads_what_any_number_saved(request, trio, pair, tmp_path, writers):
    if writers == "one":
        save_state(tmp_path)
    else:
        cluster = request.getfixturevalue(writers)
        stats = cluster.run(save_state, tmp_path)
        assert {one.nbytes for one in stats} == {jaxckpt.inspect(tmp_path).nbytes}
        cluster.run(check_as_saved, tmp_path)
    jaxckpt.verify(tmp_path)
    for check in (check_state, check_without_like):
        trio.run(check, tmp_path)
        pair.run(check, tmp_path)
        check(tmp_path)


def test_two_processes_load_what_four_saved(pair, tmp_path):
    with Cluster(4, devices=2) as four:
        four.run(save_state, tmp_path)
        four.run(check_as_saved, tmp_path)
    pair.run(check_state, tmp_path)
    pair.run(check_without_like, tmp_path)


def test_one_process_loads_without_the_others(pair, tmp_path):
    pair.run(save_state, tmp_path)
    pair.run(check_as_saved, tmp_path, on=[1])


def check_placed_by_function(path):
    wanted = state()["params"]
    turned = spread(ramp(24, 8, start=7), "model")
    places = {"params/both": turned.sharding, "params/rows": "numpy"}
    found = jaxckpt.load(path, select="params", to=lambda name, info: places.get(name))
    assert_same(found["params"], wanted | {"both": turned, "rows": ramp(24, 5, start=7)})


def test_a_function_places_each_array_on_every_process(pair, tmp_path):
    pair.run(save_state, tmp_path)
    pair.run(check_placed_by_function, tmp_path)


@pytest.mark.parametrize("options", [{"pack_below": 0}, {"compression": "zstd"}], ids=str)
def test_each_engine_and_layout_round_trips(pair, tmp_path, engine, options):
    pair.run(save_state, tmp_path, engine=engine, **options)
    check_state(tmp_path)
    if "pack_below" in options:
        [arrays] = tmp_path.glob("data-*/arrays")
        np.testing.assert_array_equal(zarr.open(arrays, mode="r")["params"]["both"], ramp(24, 8, start=7))


@contextlib.contextmanager
def recorded(method):
    """The jobs that this process gives to its engine's `read` or `write`."""
    jobs, make = [], LocalStore.queue

    def queue(store):
        real = make(store)
        run = getattr(real, method)
        setattr(real, method, lambda batch: jobs.extend(batch) or run(batch))
        return real

    with mock.patch.object(LocalStore, "queue", queue):
        yield jobs


def count_writes(path, **options):
    tree = {
        "sharded": spread(ramp(24, 2**12), ("data", "model")),
        "half": [spread(ramp(2, 2**14), "model") for _ in range(3)],
        "replicated": [spread(ramp(2**14)) for _ in range(6)],
        "host": [ramp(2**14) for _ in range(3)],
        "own": PerProcess(ramp(2**10)),
    }
    with recorded("write") as jobs:
        stats = jaxckpt.save(path, tree, options=Options(**options))
    chunks = [job for job in jobs if not job.key.endswith("zarr.json")]
    return [job.key for job in jobs], sum(len(part) for job in chunks for part in job.parts), stats.nbytes


@pytest.mark.parametrize("pack_below", [0, 2**20])
def test_each_byte_is_written_once_and_replicas_share_the_work(trio, tmp_path, pack_below):
    keys, written, [total, *_] = zip(*trio.run(count_writes, tmp_path, pack_below=pack_below))
    assert written == (total // 3,) * 3
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.glob("data-*/**/*") if path.is_file()]
    assert sorted(key for some in keys for key in some) == sorted(files)


def count_reads(path, axes):
    like = {"w": spread(ramp(12, 2**18), *axes)}
    with recorded("read") as jobs:
        assert_same(jaxckpt.load(path, like=like), like)
    return sum(job.length for job in jobs)


@pytest.mark.parametrize(
    ("axes", "share"), [([("data", "model")], 3), (["data"], 3), (["model"], 1)], ids=str
)
def test_a_process_reads_only_what_its_devices_need_and_that_once(trio, tmp_path, axes, share):
    jaxckpt.save(tmp_path, {"w": ramp(12, 2**18)})
    assert trio.run(count_reads, tmp_path, axes) == [12 * 2**20 // share] * 3


def save_in_little_memory(path):
    tree = {"w": spread(ramp(12, 2**17), "data"), "everywhere": spread(ramp(7, 2**16)), "host": ramp(2**19)}
    options = Options(memory_limit=2**20, compression="zstd")
    handle = jaxckpt.save_async(path, tree, options=options)
    tree["host"][:] = 0
    handle.wait()
    assert_same(jaxckpt.load(path, options=options), tree | {"host": ramp(2**19)})


def test_a_tree_larger_than_the_memory_limit_round_trips(trio, tmp_path):
    trio.run(save_in_little_memory, tmp_path)


def round_trip_pmap_state(path):
    step = jax.pmap(lambda w, x: w + jax.lax.psum(x, "batch"), axis_name="batch")
    batch = np.full((2, 3), jax.process_index() + 1, np.float32)
    tree = {"w": step(np.zeros((2, 3), np.float32), batch), "own": PerProcess(jax.pmap(abs)(batch))}
    jaxckpt.save(path, tree)
    for loaded in (jaxckpt.load(path), jaxckpt.load(path, like=tree)):
        assert_same(loaded["w"], tree["w"])
        assert_same(loaded["own"].value, tree["own"].value)
    return np.asarray(step(jaxckpt.load(path)["w"], batch))


def test_pmap_state_returns_to_each_process_and_loads_on_one(pair, trio, tmp_path):
    np.testing.assert_array_equal(pair.run(round_trip_pmap_state, tmp_path), np.full((2, 2, 3), 12))
    np.testing.assert_array_equal(jaxckpt.load(tmp_path)["w"], np.full((2, 3), 6))
    trio.run(check_local_leaf, tmp_path)


def check_local_leaf(path):
    np.testing.assert_array_equal(jaxckpt.load(path, select="w")["w"].addressable_data(1), [[6, 6, 6]])


def loader(index):
    return [
        {"at": 5, "order": ramp(2**18 + 1), "key": jax.random.key(3)},
        None,
        ("epoch", ramp(3, 2**18, start=1), {"order": jax.numpy.arange(4)}),
    ][index]


def with_loaders():
    index = jax.process_index()
    return {
        "a": PerProcess(loader(index)),
        "shared": spread(ramp(24), "data"),
        "z": PerProcess(ramp(index + 1)),
    }


def save_loaders(path):
    jaxckpt.save(path, with_loaders())


def check_own_loader(path):
    tree = with_loaders()
    for loaded in (jaxckpt.load(path), jaxckpt.load(path, like=tree)):
        assert_same(loaded["shared"], tree["shared"])
        assert_same([loaded["a"].value, loaded["z"].value], [tree["a"].value, tree["z"].value])


def check_all_loaders(path):
    like = with_loaders()
    with pytest.raises(jaxckpt.MismatchError, match=f"saved by 3 processes, wanted by {jax.process_count()}"):
        jaxckpt.load(path, like=like)
    for loaded in (jaxckpt.load(path), jaxckpt.load(path, like=like | {"a": ..., "z": ...})):
        assert_same(loaded["a"].value, [loader(index) for index in range(3)])
        assert_same(loaded["z"].value, [ramp(1), ramp(2), ramp(3)])


def test_per_process_values_return_to_their_owners_or_as_a_list(trio, pair, tmp_path):
    trio.run(save_loaders, tmp_path)
    jaxckpt.verify(tmp_path)
    assert {path.name for path in tmp_path.glob("data-*/arrays/~*")} == {"~process0", "~process2"}
    trio.run(check_own_loader, tmp_path)
    pair.run(check_all_loaders, tmp_path)
    check_all_loaders(tmp_path)


def test_a_conversion_keeps_the_values_of_every_process(trio, tmp_path):
    trio.run(save_loaders, tmp_path / "saved")
    jaxckpt.convert(tmp_path / "saved", tmp_path / "copy")
    assert list(jaxckpt.inspect(tmp_path / "copy").leaves) == list(jaxckpt.inspect(tmp_path / "saved").leaves)
    check_all_loaders(tmp_path / "copy")
    trio.run(check_own_loader, tmp_path / "copy")


def load_own_layers(path):
    like = {"w": spread(np.zeros((4, 256, 1024), np.float32), ("data", "model"))}
    parts = [jaxckpt.Part("w", take=n, apply=np.transpose, put=n) for n in range(4)]
    with recorded_reads() as reads:
        found = jaxckpt.load(path, like, rename=lambda _: parts)["w"]
    assert sum(length for *_, length in reads) == found.nbytes // 2
    for shard in found.addressable_shards:
        np.testing.assert_array_equal(shard.data, ramp(4, 1024, 256).transpose(0, 2, 1)[shard.index])


def test_a_process_reads_only_the_parts_that_its_shards_need(pair, tmp_path):
    jaxckpt.save(tmp_path, {"w": ramp(4, 1024, 256)})
    pair.run(load_own_layers, tmp_path)


def export_alone(path):
    tree = {"whole": spread(ramp(4, 3)), "split": spread(ramp(4, 3), "data")}
    with pytest.raises(jaxckpt.UnsupportedTypeError, match=r"export split(?s:.*)Save .* then convert"):
        jaxckpt.export(path, tree)
    assert not os.listdir(path)
    jaxckpt.export(path, tree, select="whole")


def test_an_export_is_not_collective_and_needs_whole_arrays(pair, tmp_path):
    pair.run(export_alone, tmp_path, on=[1])
    np.testing.assert_array_equal(jaxckpt.load(tmp_path)["whole"], ramp(4, 3))


def save_alone(path):
    alone = Options(collective=False)
    tree = {"whole": spread(ramp(4, 3), "model"), "index": jax.process_index()}
    jaxckpt.save(path, tree, options=alone)
    for tree, options in ((spread(ramp(4), "data"), alone), (PerProcess(spread(ramp(4), "data")), alone)):
        with pytest.raises(jaxckpt.UnsupportedTypeError, match="only other processes hold"):
            jaxckpt.save(path.with_name("part"), tree, options=options)


def test_one_process_saves_what_it_holds_alone(pair, tmp_path):
    pair.run(save_alone, tmp_path / "c", on=[1])
    assert_same(jaxckpt.load(tmp_path / "c", to="numpy"), {"whole": ramp(4, 3), "index": 1})
    pair.run(save_state, tmp_path / "together")  # the calls still match


def stage(first, last, start):
    devices = [device for device in jax.devices() if first <= device.process_index <= last]
    on = Mesh(np.array(devices), ("data",))
    keys = spread(ramp(4, 2, dtype=np.uint32), "data", on=on)
    return {"w": spread(ramp(8, 3, start=start), "data", on=on), "b": spread(ramp(3), on=on), "keys": keys}


def round_trip_stages(path):
    tree = [stage(0, 1, 10), stage(1, 2, 20)]
    jaxckpt.save_async(path, tree).wait()
    assert_same(jaxckpt.load(path, like=tree), tree)
    for loaded, start in zip(jaxckpt.load(path), (10, 20)):
        assert len(loaded["w"].sharding.device_set) == 4
        for shard in loaded["w"].addressable_shards:
            np.testing.assert_array_equal(shard.data, ramp(8, 3, start=start)[shard.index])


def test_stages_on_some_of_the_processes_round_trip(trio, tmp_path):
    trio.run(round_trip_stages, tmp_path)
    np.testing.assert_array_equal(jaxckpt.load(tmp_path)[1]["w"], ramp(8, 3, start=20))


def round_trip_one_process_stage(path):
    tree = stage(1, 1, 10)
    with pytest.raises(jaxckpt.CoordinationError, match=r"devices of process 1 alone.*\n.*PerProcess"):
        jaxckpt.save(path, tree)
    own = tree if jax.process_index() == 1 else None
    jaxckpt.save(path, PerProcess(own))
    assert_same(jaxckpt.load(path).value, own)


def test_a_stage_on_one_process_needs_per_process(trio, tmp_path):
    trio.run(round_trip_one_process_stage, tmp_path)


def round_trip_on_s3(url, endpoint):
    with mock.patch.dict(os.environ, s3_environment(endpoint)):
        for step in (6, 7):
            save_state(url, step, overwrite=True)
        check_as_saved(url)


def test_several_processes_save_to_a_bucket(pair, s3):
    pair.run(round_trip_on_s3, s3.url, s3.proxy.url)
    check_state(s3.url)
    written = [request.path for request in s3.proxy.requests if request.method == "PUT"]
    again = collections.Counter(written) - collections.Counter(set(written))
    # The manifest is written by each save, and the first claim twice, to try the server's conditions.
    assert sorted(path.rpartition("/")[2] for path in again.elements()) == ["claim", "manifest.msgpack"]
