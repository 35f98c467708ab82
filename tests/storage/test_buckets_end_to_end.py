"""Whole saves and loads on buckets and web servers."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.python_queue import PythonQueue
from tests.needs import missing
from tests.servers import ACCESS_KEY, BUCKET, SECRET_KEY

WRITES = ("PUT", "POST")


def state(seed=0):
    """One leaf with files of its own, and some that are packed."""
    rng = np.random.default_rng(seed)
    rows = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    kernel = jax.device_put(rng.standard_normal((1024, 640), np.float32), rows)
    return {"params": {"a b%é": kernel, "bias": jnp.asarray(rng.random(7), jnp.bfloat16)}, "step": seed}


def assert_same(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved)):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()


def attempts(url):
    return [name for name in open_store(url, jaxckpt.Options()).list(depth=1) if name.startswith("data-")]


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_save_overwrite_verify_and_reshard(kind, request):
    bucket = request.getfixturevalue(kind)
    with pytest.raises(jaxckpt.CheckpointNotFoundError):
        jaxckpt.load(bucket.url)
    jaxckpt.save(bucket.url, state(1))
    with pytest.raises(jaxckpt.CheckpointExistsError):
        jaxckpt.save(bucket.url, state(2))
    assert_same(jaxckpt.load(bucket.url), state(1))
    jaxckpt.save(bucket.url, state(2), overwrite=True)
    jaxckpt.verify(bucket.url)
    assert_same(jaxckpt.load(bucket.url, to=Mesh(jax.devices(), "x")), state(2))
    assert len(attempts(bucket.url)) == 1


def test_a_save_and_a_load_outlast_faults(bucket):
    for call in (lambda: jaxckpt.save(bucket.url, state()), lambda: jaxckpt.load(bucket.url)):
        faults = [bucket.proxy.inject(kind, path="/arrays/", times=1) for kind in (503, "reset", "cut")]
        result = call()
        assert all(fault.fired.is_set() for fault in faults)
    assert_same(result, state())


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_whose_commit_reply_is_lost_succeeds(bucket, overwrite):
    if overwrite:
        jaxckpt.save(bucket.url, state(1))
    lost = bucket.proxy.inject("lose reply", methods=WRITES, path="manifest.msgpack", times=1)
    jaxckpt.save(bucket.url, state(2), overwrite=overwrite)
    assert lost.fired.is_set()
    assert_same(jaxckpt.load(bucket.url), state(2))
    assert len(attempts(bucket.url)) == 1


def test_a_failed_overwrite_leaves_the_old_checkpoint(bucket):
    jaxckpt.save(bucket.url, state(1))
    bucket.proxy.inject(503, methods=WRITES, path="/packs/")
    with pytest.raises(jaxckpt.StorageError, match="503"):
        jaxckpt.save(bucket.url, state(2), overwrite=True, options=jaxckpt.Options(storage={"retries": 1}))
    assert_same(jaxckpt.load(bucket.url), state(1))
    assert len(attempts(bucket.url)) == 1


def test_of_two_racing_saves_exactly_one_wins(s3):
    held = s3.proxy.inject("hold", methods=WRITES, path="manifest.msgpack", times=1)
    script = "import sys, jaxckpt, numpy; jaxckpt.save(sys.argv[1], {'theirs': numpy.arange(3)})"
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(jaxckpt.save, s3.url, state())
        try:
            assert held.fired.wait(60)
            subprocess.run([sys.executable, "-c", script, s3.url], check=True, timeout=120)
        finally:
            s3.proxy.release()
    assert isinstance(ours.exception(), jaxckpt.CheckpointExistsError)
    assert_same(jaxckpt.load(s3.url), {"theirs": np.arange(3)})
    assert len(attempts(s3.url)) == 1


def test_a_missing_bucket_or_a_refusal_is_never_no_checkpoint(bucket):
    calls = (jaxckpt.load, jaxckpt.inspect, lambda url: jaxckpt.save(url, {"x": np.ones(2)}))
    for call in calls:
        with pytest.raises(jaxckpt.StorageError, match="name of the bucket"):
            call(bucket.url.replace(BUCKET, "no-such-bucket"))
    bucket.proxy.inject(403)
    for call in calls:
        with pytest.raises(jaxckpt.StorageError, match="credentials"):
            call(bucket.url)


def test_a_checkpoint_copied_by_curl_loads(s3, tmp_path):
    if not shutil.which("curl"):
        missing("curl", "install it with the system's package manager")
    curl = ["curl", "-q", "-fsS", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{ACCESS_KEY}:{SECRET_KEY}"]
    curl += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    address = s3.url.replace("s3:/", s3.proxy.url)
    trees = [{"params": {"kernel": np.full((512, 640), n, np.float32)}, "bias": np.arange(n)} for n in (1, 2)]

    jaxckpt.save(tmp_path / "up", trees[0])
    for file in filter(lambda path: path.is_file(), (tmp_path / "up").rglob("*")):
        subprocess.run([*curl, "-T", file, f"{address}/{file.relative_to(tmp_path).as_posix()}"], check=True)
    assert_same(jaxckpt.load(f"{s3.url}/up"), trees[0])

    jaxckpt.save(f"{s3.url}/down", trees[1])
    for name in open_store(f"{s3.url}/down", jaxckpt.Options()).list():
        if not name.endswith("/"):
            file = tmp_path / "down" / name
            subprocess.run([*curl, "--create-dirs", "-o", file, f"{address}/down/{name}"], check=True)
    assert_same(jaxckpt.load(tmp_path / "down"), trees[1])


def test_many_small_leaves_take_few_requests(bucket):
    bucket.proxy.delay = 0.05
    tree = {f"leaf{n}": np.full(1024, n, np.float32) for n in range(2000)}
    jaxckpt.save(bucket.url, tree)
    assert len(bucket.proxy.requests) <= 11  # one for the leaves, and ten to claim and commit
    bucket.proxy.requests.clear()
    assert_same(jaxckpt.load(bucket.url, to="numpy"), tree)
    assert len(bucket.proxy.requests) <= 10


def test_save_async_returns_before_any_request_is_answered(bucket):
    held = bucket.proxy.inject("hold")
    safety = threading.Timer(60, bucket.proxy.release)  # so that a blocked call fails the test, and no more
    safety.start()
    handle = jaxckpt.save_async(bucket.url, state())
    safety.cancel()
    assert held.fired.wait(60)
    assert not handle.done()
    assert not any(request.answered.is_set() for request in bucket.proxy.requests)
    bucket.proxy.release()
    handle.wait()
    assert_same(jaxckpt.load(bucket.url), state())


def test_a_pending_save_finishes_at_exit(s3):
    script = "import sys, jaxckpt, numpy; jaxckpt.save_async(sys.argv[1], {'x': numpy.arange(3)})"
    done = subprocess.run([sys.executable, "-c", script, s3.url], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert_same(jaxckpt.load(s3.url), {"x": np.arange(3)})


@pytest.mark.parametrize("ranges", [True, False])
def test_load_over_http(web, ranges):
    web.files.ranges = ranges
    jaxckpt.save(web.files.root / "my run", state())
    assert_same(jaxckpt.load(f"{web.url}/my%20run"), state())
    jaxckpt.verify(f"{web.url}/my%20run")
    with pytest.raises(jaxckpt.CheckpointNotFoundError):
        jaxckpt.load(f"{web.url}/other")
    with pytest.raises(jaxckpt.StorageError, match="read-only"):
        jaxckpt.save(f"{web.url}/other", state())


def test_the_largest_files_are_uploaded_first(s3, monkeypatch):
    jobs, real = [], PythonQueue.write
    monkeypatch.setattr(PythonQueue, "write", lambda self, more: (jobs.extend(more), real(self, more))[1])
    tree = {name: np.zeros(mib * 2**20, np.uint8) for name, mib in (("a", 1), ("b", 3), ("c", 2))}
    jaxckpt.save(s3.url, tree)
    assert [job.key.split("/")[-2] for job in jobs if job.key.endswith("/c.0")] == ["b", "c", "a"]
