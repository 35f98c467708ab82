"""`local=` on several processes, each with a folder of its own, and MinIO behind the proxy."""

import collections
import contextlib
import dataclasses
import itertools
import logging.handlers
import os
import re
import shutil
import signal
import threading
import uuid
from unittest import mock

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt import CheckpointManager, CoordinationError, Options, PerProcess, Stateful, StorageError
from jaxckpt.format import layout
from jaxckpt.manager.local import uploads
from jaxckpt.reporting import events
from jaxckpt.storage.local import LocalStore
from jaxckpt.storage.locate import open_store
from tests.cluster import Cluster
from tests.hosts import trees
from tests.manager.runs import PATIENCE, flip_a_bit, snapshot
from tests.servers import BUCKET, Proxy, s3_environment

SHARDED, REPLICATED = (("data", "model"),), ()


class Reader:
    def __init__(self, position):
        self.position = position

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def common(seed, axes):
    """Random bits, so with NaN payloads, in arrays that have a file for each chunk. The rest is packed."""
    bits = np.random.default_rng(seed).integers(0, 2**32, (2, 24, 1024), np.uint32)
    return {"w": trees.spread(bits[0].view(np.float32), *axes), "table": bits[1], **trees.state(seed)}


def state(seed, axes):
    own = 100 * seed + jax.process_index()
    mine = {"buffer": np.full(2**12, own), "reader": Stateful(Reader(own))}
    return {"common": common(seed, axes), "mine": PerProcess(mine)}


def assert_common(found, seed, axes):
    wanted = common(seed, axes)
    trees.assert_same(found, wanted)
    for ours, theirs in zip(found["w"].addressable_shards, wanted["w"].addressable_shards):
        assert np.asarray(ours.data).tobytes() == np.asarray(theirs.data).tobytes()


# What runs in each process. A manager stays open between calls, so that a test can act in the middle.

_managers, _patches = {}, contextlib.ExitStack()
_log = logging.handlers.BufferingHandler(10**6)


@dataclasses.dataclass(frozen=True)
class Job:
    url: str
    endpoint: str
    folders: tuple  # of each process
    axes: tuple = SHARDED
    compression: str | None = None

    @property
    def options(self):
        storage = {"endpoint": self.endpoint, "retries": 1}
        return Options(storage=storage, compression=self.compression, pack_below=2**13)

    def on(self, *folders):
        return dataclasses.replace(self, folders=folders)


def prepare(endpoint):
    _patches.enter_context(mock.patch.dict(os.environ, s3_environment(endpoint)))
    logging.getLogger("jaxckpt").addHandler(_log)
    _patches.callback(logging.getLogger("jaxckpt").removeHandler, _log)


def clean_up():
    with _patches:
        while _managers:
            with contextlib.suppress(jaxckpt.CheckpointError):
                _managers.popitem()[1].close()
        _log.flush()


def warnings():
    return "\n".join(record.getMessage() for record in _log.buffer if record.levelno >= logging.WARNING)


def begin(job, **rules):
    local = job.folders[jax.process_index()]
    _managers[job.url] = CheckpointManager(job.url, local=local, options=job.options, **rules)


def start_save(job, step, seed=None):
    tree, files = state(seed or step, job.axes), {"note": f"step {step}"}
    return _managers[job.url].save(step, tree, metrics={"loss": abs(step - 4)}, files=files)


def save(job, *steps, seed=None):
    """It returns when the last has been written locally."""
    for step in steps:
        start_save(job, step, seed)
    _managers[job.url]._background.collect()


def call(job, method):
    return getattr(_managers[job.url], method)()


def resume(job, seed=None, **rules):
    """The step that a new manager resumes, once every bit of it has been compared."""
    begin(job, **rules)
    like = state(0, job.axes)
    tree, step = _managers[job.url].resume(like)
    seed = seed or step or 0
    assert_common(tree["common"], seed, job.axes)
    own = 100 * seed + jax.process_index()
    assert like["mine"].value["reader"].obj.position == own
    np.testing.assert_array_equal(tree["mine"].value["buffer"], np.full(2**12, own), strict=True)
    return step


def resume_from_another_count(job):
    begin(job)
    tree, step = _managers[job.url].resume({"common": common(0, job.axes), "mine": ...})
    assert_common(tree["common"], step, job.axes)
    return step, [(int(mine["buffer"][-1]), mine["reader"]["position"]) for mine in tree["mine"].value]


# What runs in the tests' own process.


def new_job(proxy, folder, **settings):
    folders = tuple(folder / f"host{n}" for n in range(3))
    return Job(f"s3://{BUCKET}/{uuid.uuid4().hex}", proxy.url, folders, **settings)


@pytest.fixture
def job(s3, tmp_path):
    return new_job(s3.proxy, tmp_path)


def prepared(cluster, proxy):
    cluster.run(prepare, proxy.url)
    yield cluster
    proxy.release()
    cluster.run(clean_up)


@pytest.fixture
def two(pair, s3):
    yield from prepared(pair, s3.proxy)


@pytest.fixture
def three(trio, s3):
    yield from prepared(trio, s3.proxy)


def upload(cluster, job, *steps, **rules):
    cluster.run(begin, job, **rules)
    cluster.run(save, job, *steps)
    cluster.run(call, job, "wait")


def strand(cluster, job, proxy, *steps, seed=None):
    """End the job with one or two more steps, which the bucket refuses."""
    refusal = proxy.inject(403, methods=("PUT",), path="/data-")
    cluster.run(save, job, *steps, seed=seed)
    assert all(isinstance(error, jaxckpt.CheckpointError) for error in cluster.outcomes(call, job, "close"))
    refusal.times = 0


def local_steps(folder):
    return sorted(int(portion.name.split("-")[0]) for portion in folder.glob("run-*/*"))


def portion(folder, step):
    [found] = folder.glob(f"run-*/{step}-*")
    return found


def arrays_read(proxy):
    """The chunks and packs that were fetched from the bucket."""
    paths = [request.path for request in proxy.requests if request.method == "GET"]
    return {
        found[1] for path in paths if (found := re.search(r"/data-\w+/(packs/.+|arrays/.+/c[.\d]*)$", path))
    }


def assert_in_bucket(job, steps, seeds=None):
    """It has these steps, whole and with their metrics and files, and nothing of any other attempt."""
    manager, store = CheckpointManager(job.url, options=job.options), open_store(job.url, job.options)
    assert sorted(store.list(depth=1)) == sorted([f"{step}/" for step in steps] + ["run.jaxckpt"])
    for step, seed in zip(steps, seeds or steps):
        [data] = [name for name in store.list(str(step), 1) if name.startswith("data-")]
        assert store.read(f"{step}/{data}files/note") == f"step {step}".encode()
        assert manager.metrics(step) == {"loss": abs(step - 4)}
        tree = manager.load(step, to="numpy")
        bits = np.random.default_rng(seed).integers(0, 2**32, (2, 24, 1024), np.uint32)
        assert tree["common"]["w"].tobytes() + tree["common"]["table"].tobytes() == bits.tobytes()
        assert all(mine["buffer"][0] == 100 * seed + n for n, mine in enumerate(tree["mine"].value))


def test_training_saves_every_step_while_the_bucket_is_held_and_the_kept_steps_arrive(three, job, s3):
    upload(three, job, 1, keep_last=1, keep_every=6, keep_best=1, best_by="loss")
    held = s3.proxy.inject("hold")
    three.run(save, job, 2)
    assert held.fired.wait(PATIENCE)
    three.run(save, job, *range(3, 10))
    assert [local_steps(folder) for folder in job.folders] == [[2, 4, 6, 9]] * 3
    s3.proxy.release()
    three.run(call, job, "close")
    assert three.run(call, job, "steps") == [[4, 6, 9]] * 3
    assert_in_bucket(job, [4, 6, 9])
    assert [local_steps(folder) for folder in job.folders] == [[9]] * 3


@pytest.fixture(scope="module")
def killed(minio, tmp_path_factory):
    """Runs whose processes were killed with step 1 uploaded, step 2 half uploaded, and step 4 waiting."""
    kinds = {"sharded": {}, "replicated": {"axes": REPLICATED, "compression": "zstd"}, "wiped": {}}
    jobs = {}
    with contextlib.ExitStack() as proxies:  # which hold their requests until the tests are over
        with Cluster(2, devices=2, environment=s3_environment(minio)) as cluster:
            for name, settings in kinds.items():
                proxy = proxies.enter_context(Proxy(minio))
                job = jobs[name] = new_job(proxy, tmp_path_factory.mktemp(name), **settings)
                upload(cluster, job, 1, keep_last=5)
                held = proxy.inject("hold", methods=("PUT",), path="/packs/1-")
                cluster.run(save, job, 2)
                assert held.fired.wait(PATIENCE)
                cluster.run(save, job, 3, 4)
        yield jobs


@pytest.mark.parametrize("kind", ["sharded", "replicated"])
def test_after_a_kill_the_newest_local_step_is_resumed_and_the_uploads_are_finished(killed, two, s3, kind):
    job = dataclasses.replace(killed[kind], endpoint=s3.proxy.url)
    assert CheckpointManager(job.url, options=job.options).steps() == [1]
    assert two.run(resume, job, keep_last=5) == [4, 4]
    two.run(call, job, "close")
    assert two.run(resume, job) == [4, 4]  # now that the bucket has it too
    assert arrays_read(s3.proxy) == set() and two.run(warnings) == ["", ""]
    assert_in_bucket(job, [1, 2, 4])
    assert [local_steps(folder) for folder in job.folders[:2]] == [[4], [4]]


def test_an_upload_that_was_cut_short_is_dropped_if_a_host_was_wiped(killed, two, s3):
    job = dataclasses.replace(killed["wiped"], endpoint=s3.proxy.url)
    shutil.rmtree(job.folders[1])
    assert open_store(job.url, job.options).list("2", 1)
    assert two.run(resume, job) == [1, 1]
    assert re.search("Step 4 never reached .* portion 1", two.run(warnings)[0])
    two.run(save, job, 3)
    two.run(call, job, "close")
    assert_in_bucket(job, [1, 3])
    assert [local_steps(folder) for folder in job.folders[:2]] == [[3], [3]]


def test_hosts_that_changed_places_resume_and_upload_each_others_portions(three, job, s3):
    three.run(begin, job)
    strand(three, job, s3.proxy, 2)
    a, b, c = job.folders
    assert three.run(resume, job.on(b, c, a)) == [2] * 3
    three.run(call, job, "close")
    assert three.run(resume, job.on(c, b, a)) == [2] * 3
    assert arrays_read(s3.proxy) == set()
    assert_in_bucket(job, [2])


def test_only_a_wiped_or_damaged_hosts_chunks_come_from_the_bucket(two, job, s3):
    upload(two, job, 1)
    folder = portion(job.folders[0], 1)
    ours, theirs = (
        {str(path).split("/data-")[1][25:] for path in [*host.rglob("packs/*"), *host.rglob("c.*")]}
        for host in job.folders[:2]
    )
    flip_a_bit(folder, "0-0")
    assert two.run(resume, job) == [1, 1] and arrays_read(s3.proxy) == {"packs/0-0"}
    shutil.rmtree(job.folders[0])
    assert two.run(resume, job) == [1, 1] and arrays_read(s3.proxy) == ours - theirs < ours


@pytest.mark.parametrize("file", ["data-*/arrays/common/w/c.2.0", "portion.msgpack"])
def test_all_pass_over_a_local_step_that_is_damaged_on_one_host(two, job, s3, file):
    two.run(begin, job)
    strand(two, job, s3.proxy, 2, 3)
    [path] = portion(job.folders[1], 3).glob(file)
    path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
    assert two.run(resume, job) == [2, 2] and arrays_read(s3.proxy) == set()
    two.run(save, job, 3, seed=30)
    two.run(call, job, "close")
    assert_in_bucket(job, [2, 3], [2, 30])


def test_two_attempts_of_one_step_are_never_mixed(two, job, s3, tmp_path):
    upload(two, job, 1)
    strand(two, job, s3.proxy, 2, seed=20)
    a, b, _ = job.folders
    c, d = tmp_path / "c", tmp_path / "d"
    assert two.run(resume, job.on(c, d)) == [1, 1]
    strand(two, job, s3.proxy, 2, seed=21)
    assert two.run(resume, job.on(a, d)) == [1, 1]
    assert two.run(resume, job.on(c, b)) == [1, 1]
    shutil.copytree(c, a, dirs_exist_ok=True)
    shutil.copytree(d, b, dirs_exist_ok=True)
    assert two.run(resume, job, seed=21) == [2, 2]
    two.run(call, job, "close")
    assert_in_bucket(job, [1, 2], [1, 21])


def test_a_stale_folder_gives_the_newest_step_that_it_completes(two, job, s3, tmp_path):
    two.run(begin, job)
    strand(two, job, s3.proxy, 2, 3)
    shutil.copytree(job.folders[1], stale := tmp_path / "stale", ignore=shutil.ignore_patterns("3-*"))
    assert two.run(resume, job.on(job.folders[0], stale)) == [2, 2]
    two.run(save, job, 5)
    two.run(call, job, "close")
    assert two.run(resume, job) == [5, 5]  # the other folder is the stale one now
    two.run(save, job, 6)
    two.run(call, job, "close")
    assert_in_bucket(job, [2, 5, 6])
    assert local_steps(job.folders[1]) == [6]


def test_a_folder_from_another_run_is_neither_used_nor_changed(two, job, s3, tmp_path):
    other = new_job(s3.proxy, tmp_path / "other")
    upload(two, job, 1)
    two.run(begin, other)
    for each in (job, other):
        strand(two, each, s3.proxy, 2)
    before = snapshot(other.folders[1])
    assert two.run(resume, job.on(job.folders[0], other.folders[1])) == [1, 1]
    two.run(save, job, 3)
    two.run(call, job, "close")
    assert before.items() <= snapshot(other.folders[1]).items()
    assert_in_bucket(job, [1, 3])


def fill_the_disk():
    _patches.enter_context(mock.patch.object(LocalStore, "free_space", lambda _: 0))


def test_one_full_folder_sends_the_step_straight_to_the_bucket(two, job):
    upload(two, job, 1)
    two.run(fill_the_disk, on=[0])
    two.run(save, job, 2)
    assert_in_bucket(job, [1, 2])
    assert "Step 2 goes straight to" in two.run(warnings)[0]
    assert two.run(resume, job) == [2, 2]


def test_a_folder_that_dies_loses_its_waiting_step_but_not_the_next(two, job, s3):
    upload(two, job, 1)
    held = s3.proxy.inject("hold", times=1)
    two.run(save, job, 2, 3)
    assert held.fired.wait(PATIENCE)
    shutil.rmtree(portion(job.folders[1], 3))
    two.run(fill_the_disk, on=[1])
    two.run(start_save, job, 4)
    s3.proxy.released.set()
    assert all("step 3" in str(error) for error in two.outcomes(call, job, "wait"))
    assert two.run(call, job, "steps") == [[1, 2, 4]] * 2


def test_a_full_folder_and_a_refusing_bucket_fail_that_step_alone(two, job, s3):
    upload(two, job, 1)
    held, refusal = s3.proxy.inject("hold", times=1), s3.proxy.inject(403, methods=("PUT",))
    two.run(save, job, 2)
    assert held.fired.wait(PATIENCE)
    two.run(fill_the_disk, on=[1])
    two.run(start_save, job, 3)
    s3.proxy.released.set()
    assert all("step 3 failed" in str(error) for error in two.outcomes(call, job, "wait"))
    two.outcomes(call, job, "wait")
    assert [local_steps(folder) for folder in job.folders[:2]] == [[2], [2]]
    refusal.times = 0
    two.run(save, job, 4)
    assert_in_bucket(job, [1, 2, 4])


def test_more_processes_resume_a_local_step(two, three, job, s3):
    two.run(begin, job)
    strand(two, job, s3.proxy, 2)
    a, b, c = job.folders
    assert three.run(resume_from_another_count, job.on(c, a, b)) == [(2, [(200, 200), (201, 201)])] * 3
    three.run(save, job, 3)
    three.run(call, job, "close")
    assert arrays_read(s3.proxy) == set()
    assert_in_bucket(job, [2, 3])


def test_fewer_processes_resume_a_local_step_only_if_they_have_every_portion(two, three, job, s3):
    upload(three, job, 1)
    strand(three, job, s3.proxy, 2)
    assert two.run(resume_from_another_count, job) == [(1, [(100, 100), (101, 101), (102, 102)])] * 2
    s3.proxy.requests.clear()
    shutil.copytree(job.folders[2], job.folders[1], dirs_exist_ok=True)
    assert two.run(resume_from_another_count, job) == [(2, [(200, 200), (201, 201), (202, 202)])] * 2
    two.run(call, job, "close")
    assert arrays_read(s3.proxy) == set()
    assert_in_bucket(job, [1, 2])


def pairs_state(seed):
    """On two devices in each process: whole in every process, or in halves that two processes each hold."""
    bits = np.random.default_rng(seed).integers(0, 2**32, (3, 24, 1024), np.uint32)
    devices = np.array(jax.devices())
    grid = devices.reshape(2, -1) if jax.process_count() == 4 else devices.reshape(1, -1)
    mesh = jax.sharding.Mesh(grid, ("replica", "shard"))

    def on(value, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])

    small = {f"b{n}": on(bits[2, n, :24], "shard") for n in range(4)}
    return {"halves": on(bits[0], "shard"), "whole": on(bits[1]), "host": bits[2], "step": seed, **small}


def save_replicated(job, step):
    _managers[job.url].save(step, pairs_state(step), metrics={"loss": jax.process_index()})
    _managers[job.url]._background.collect()


def resume_replicated(job):
    begin(job)
    tree, step = _managers[job.url].resume(pairs_state(0))
    for found, wanted in zip(jax.tree.leaves(tree), jax.tree.leaves(pairs_state(step or 0))):
        if isinstance(wanted, jax.Array):
            found, wanted = ([shard.data for shard in x.addressable_shards] for x in (found, wanted))
        np.testing.assert_array_equal(found, wanted)
    return step


def test_a_step_that_was_never_uploaded_survives_the_loss_of_any_one_host(three, s3, tmp_path):
    job = new_job(s3.proxy, tmp_path).on(*[tmp_path / f"host{n}" for n in range(4)])
    with Cluster(4, devices=2, environment=s3_environment(s3.proxy.url)) as four:
        four.run(begin, job)
        refusal = s3.proxy.inject(403, methods=("PUT",), path="/data-")
        four.run(save_replicated, job, 2)
        four.outcomes(call, job, "close")
        refusal.times = 0
        files = [
            str(path).split("/data-")[1]
            for path in tmp_path.glob("host*/**/*")
            if "/data-" in str(path) and path.is_file()
        ]
        assert set(collections.Counter(files).values()) == {2}
        for lost in range(4):
            rest = job.folders[:lost] + job.folders[lost + 1 :]
            replaced = job.on(*rest[:lost], tmp_path / "new", *rest[lost:])
            assert four.run(resume_replicated, replaced) == [2] * 4
            assert three.run(resume_replicated, job.on(*rest)) == [2] * 3
        assert three.run(resume_replicated, job.on(*job.folders[1::2], tmp_path / "new")) == [None] * 3
        s3.proxy.requests[:] = [request for request in s3.proxy.requests if request.method == "GET"]
        assert three.run(resume_replicated, job.on(*job.folders[1:])) == [2] * 3
        three.run(call, job, "close")
        assert four.run(resume_replicated, job.on(*job.folders[:3], tmp_path / "new")) == [2] * 4
    assert arrays_read(s3.proxy) == set()
    sent = [
        r.path.split("/data-")[1]
        for r in s3.proxy.requests
        if r.method == "PUT" and re.search(r"/packs/|/c[.\d]*$", r.path)
    ]
    assert len(sent) == len(set(files))
    jaxckpt.verify(f"{job.url}/2", options=job.options)
    assert CheckpointManager(job.url, options=job.options).metrics(2) == {"loss": 0}


def test_wait_uploads_what_an_earlier_job_left_even_without_resume(two, job, s3):
    two.run(begin, job)
    strand(two, job, s3.proxy, 2)
    two.run(begin, job)
    two.run(call, job, "wait")
    assert_in_bucket(job, [2])


def rewind(job, step):
    _managers[job.url].rewind(step)


def test_all_rewind_together_and_go_on(two, job):
    upload(two, job, 1, 2, 3)
    assert all(isinstance(error, jaxckpt.CheckpointNotFoundError) for error in two.outcomes(rewind, job, 7))
    assert all(isinstance(error, jaxckpt.CheckpointExistsError) for error in two.outcomes(save, job, 0))
    two.run(rewind, job, 1)
    two.run(save, job, 2, seed=20)
    two.run(call, job, "close")
    assert two.run(resume, job, seed=20) == [2, 2] and two.run(call, job, "steps") == [[1, 2]] * 2


def resume_renamed(job):
    begin(job)
    like = {"shared": common(0, job.axes), "mine": state(0, job.axes)["mine"]}
    tree, step = _managers[job.url].resume(like, migrate={"rename": {"common": "shared"}})
    assert_common(tree["shared"], step, job.axes)
    return step


def test_a_step_that_was_never_uploaded_is_migrated(two, job, s3):
    upload(two, job, 1)
    strand(two, job, s3.proxy, 2)
    assert two.run(resume_renamed, job) == [2, 2]
    assert arrays_read(s3.proxy) == set()


def test_uploaded_steps_are_slimmed_and_the_latest_stays_whole(two, job):
    rules = {"keep_last": 1, "keep_every": 1, "slim": "common/w"}
    upload(two, job, 1, 2, 3, **rules)
    two.run(call, job, "close")
    manager = CheckpointManager(job.url, options=job.options)
    for step in (1, 2):
        bits = np.random.default_rng(step).integers(0, 2**32, (2, 24, 1024), np.uint32)
        assert list(jaxckpt.inspect(f"{job.url}/{step}", options=job.options).leaves) == ["common/w"]
        assert manager.load(step, to="numpy")["common"]["w"].tobytes() == bits[0].tobytes()
    assert two.run(resume, job, **rules) == [3, 3]


def test_the_processes_of_one_host_share_a_folder(three, job, s3):
    a, b, _ = job.folders
    job = job.on(a, a, b)
    three.run(begin, job)
    strand(three, job, s3.proxy, 2, 3)
    before = three.run(warnings)
    assert three.run(resume, job.on(b, a, a)) == [3] * 3
    three.run(save, job, 4)
    three.run(call, job, "close")
    assert arrays_read(s3.proxy) == set() and three.run(warnings) == before
    assert_in_bucket(job, [2, 3, 4])
    assert (local_steps(a), local_steps(b)) == ([4, 4], [4])


def test_local_on_only_some_processes_raises_on_all(two, job):
    job = job.on(None, job.folders[1])
    for error in two.outcomes(resume, job) + two.outcomes(save, job, 1):
        assert isinstance(error, CoordinationError)
        assert "process 1 has `local`, and that of process 0 does not" in str(error)


def test_a_bucket_that_fails_while_a_local_step_is_opened_raises_on_all(two, job, s3):
    upload(two, job, 1)
    s3.proxy.requests.clear()
    two.run(resume, job)
    reads = sum(r.method == "GET" and r.path.endswith(layout.MANIFEST) for r in s3.proxy.requests)
    for spared in range(reads):
        s3.proxy.inject(None, methods=("GET",), path=layout.MANIFEST, times=spared)
        refusal = s3.proxy.inject(403, methods=("GET",), path=layout.MANIFEST)
        first, second = two.outcomes(resume, job)
        assert isinstance(first, StorageError) and "StorageError" in str(second)
        refusal.times = 0
    assert reads and two.run(resume, job) == [1, 1]


class Clock:
    """Time passes only in the pauses between uploads, and costs nothing."""

    now = 1.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += Options().timeout / 2


def skip_pauses():
    _patches.enter_context(mock.patch.object(uploads, "time", Clock()))


def save_until_errors(job, count):
    raised, most = [], 0
    for step in itertools.count(3):
        try:
            save(job, step)
        except jaxckpt.CheckpointError as error:
            assert "The save of step 2 failed" in str(error)
            raised.append(step)
        most = max(most, len(local_steps(job.folders[jax.process_index()])))
        if len(raised) == count:
            return raised, most


@pytest.mark.parametrize("rule", [{}, {"keep_last": 1}], ids=["keep all", "keep one"])
def test_a_bucket_that_stays_down_warns_and_then_raises_at_the_same_call_on_all(two, job, s3, rule):
    upload(two, job, 1, **rule)
    two.run(skip_pauses)
    outage = s3.proxy.inject(503, methods=("PUT",), path="/packs/1-")
    two.run(save, job, 2)
    assert outage.fired.wait(PATIENCE)  # so that it is not skipped
    (raised, most), other = two.run(save_until_errors, job, 2)
    assert other[0] == raised and max(most, other[1]) <= 4
    assert all("The upload of step 2 will be tried again" in text for text in two.run(warnings))
    assert all(isinstance(error, jaxckpt.CheckpointError) for error in two.outcomes(call, job, "wait"))
    outage.times = 0
    two.run(save, job, last := raised[-1] + 1)
    two.run(call, job, "close")
    assert_in_bucket(job, [last] if rule else [n for n in range(1, last + 1) if n not in raised])


def test_an_upload_that_fails_on_one_host_is_tried_again_by_all(two, job, s3):
    two.run(skip_pauses)
    outage = s3.proxy.inject(503, methods=("PUT",), path="/packs/1-", times=2)
    upload(two, job, 1)
    assert outage.fired.is_set() and all("will be tried again" in text for text in two.run(warnings))
    assert_in_bucket(job, [1])


def train_until_preempted(job):
    manager = _managers[job.url]
    for step in itertools.count(2):
        if step == 3 and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        start_save(job, step, seed=7)
        if manager.preempted:
            return step, CheckpointManager(job.url, options=job.options).latest_step()


def save_and_leave(job):
    """Its first upload, and its last save, go on only once the main thread has ended."""

    def pause(event):
        if event.name == "write" and (event.operation.kind, event.operation.step) in [
            ("upload", 1),
            ("save", 3),
        ]:
            threading.main_thread().join()

    events.everywhere.append(pause)
    begin(job)
    for step in (1, 2, 3):
        start_save(job, step)


def test_sigterm_waits_for_the_bucket_and_so_does_an_exit_without_close(job, s3, tmp_path):
    unclosed = new_job(s3.proxy, tmp_path)
    with Cluster(2, devices=2) as cluster:
        cluster.run(begin, job, save_every=10**9)
        held = s3.proxy.inject("hold", methods=("PUT",), path=layout.MANIFEST)
        cluster.start(train_until_preempted, job)
        assert held.fired.wait(PATIENCE)
        with pytest.raises(TimeoutError):
            cluster.collect(on=[1], deadline=0)
        s3.proxy.release()
        [(step, latest), other] = cluster.collect()
        assert (step, latest) == other == (step, step)
        cluster.run(save_and_leave, unclosed)
        assert cluster.exit() == [0, 0], cluster.log(0) + cluster.log(1)
    assert_in_bucket(job, [step], [7])
    assert_in_bucket(unclosed, [1, 2, 3])
