"""What the manager asks of a bucket follows the number of steps at most, and never the number of files."""

import threading

import pytest

from jaxckpt import CheckpointManager, Options
from jaxckpt.format import layout
from jaxckpt.runtime.workers import concurrently
from jaxckpt.storage.locate import open_store
from tests.manager.runs import PATIENCE, fill, tree, value

STEPS = 40


def copy_of_a_step(tmp_path, url, steps):
    """Steps whose loss is their number. Copies are quicker than saves."""
    fill(tmp_path, {0: 0})
    files = {str(p.relative_to(tmp_path / "0")): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}
    store = open_store(url, Options())
    puts = [
        (f"{step}/{name}", b'{"loss": %d}' % step if name.startswith("metrics") else data)
        for step in steps
        for name, data in files.items()
    ]
    concurrently(lambda put: store.put(*put), puts, Options(threads=8))
    return store, next(name for name in files if name.startswith("data-")).partition("/")[0]


def requests_of(remote, action):
    start = len(remote.proxy.requests)
    action()
    return remote.proxy.requests[start:]


def save(manager, step):
    manager.save(step, tree(step), metrics={"loss": step})
    manager.wait()


def whole_listings(requests, remote):
    """Those that list more than one step's files."""
    prefix = f"prefix={remote.url.split('/', 3)[3]}/"
    listings = [request.path for request in requests if f"{prefix}&" in request.path + "&"]
    assert listings
    return [path for path in listings if "delimiter=" not in path]


def test_resuming_looks_at_the_latest_step_only(tmp_path, bucket):
    store, _ = copy_of_a_step(tmp_path, bucket.url, [STEPS])
    for step in range(STEPS):
        store.put(f"{step}/{layout.MANIFEST}", b"never read")
    manager = CheckpointManager(bucket.url)
    requests = requests_of(bucket, lambda: value(manager.resume(tree(1))[0]))
    assert len(requests) <= 10 and not whole_listings(requests, bucket)
    assert len(requests_of(bucket, manager.latest_step)) <= 3


def test_scores_are_read_once_and_in_parallel(tmp_path, s3, monkeypatch):
    copy_of_a_step(tmp_path, s3.url, range(0, 2 * STEPS, 2))
    together, admit = threading.Barrier(4, timeout=PATIENCE), s3.proxy.admit
    old = [f"/{step}/metrics-" for step in (10, 12, 14, 16)]

    def meet(request):
        if any(name in request.path for name in old):
            together.wait()
        return admit(request)

    monkeypatch.setattr(s3.proxy, "admit", meet)
    with CheckpointManager(s3.url, keep_every=2, keep_best=2, best_by="loss") as manager:
        first = requests_of(s3, lambda: (save(manager, 101), save(manager, 103)))
        later = requests_of(s3, lambda: save(manager, 105))
    assert sum(name in request.path for request in first for name in old) == len(old) and not together.broken
    # The two best are read again, since a step is deleted on their account.
    assert [step for step in range(2 * STEPS) if any(f"/{step}/" in r.path for r in later)] == [0, 2]
    assert not whole_listings(later, s3)
    assert manager.steps() == [*range(0, 2 * STEPS, 2), 105]


def test_a_score_from_another_program_saves_its_step_in_a_long_run(tmp_path, s3):
    copy_of_a_step(tmp_path, s3.url, range(0, 2 * STEPS, 2))
    with CheckpointManager(s3.url, keep_every=2, keep_best=1, best_by="loss") as manager:
        save(manager, 101)
        CheckpointManager(s3.url).set_metrics(101, {"loss": -1})
        save(manager, 103)
    assert manager.steps()[-2:] == [101, 103]


@pytest.mark.parametrize("by", ["retention", "hand"])
def test_a_step_is_deleted_in_bulk(tmp_path, s3, by):
    store, data = copy_of_a_step(tmp_path, s3.url, [1])
    concurrently(lambda n: store.put(f"1/{data}/arrays/w/c.{n}", b"x"), range(60), Options(threads=8))
    with CheckpointManager(s3.url, keep_last=1) as manager:
        requests = requests_of(s3, lambda: save(manager, 2) if by == "retention" else manager.delete(1))
    assert sum(request.method in ("DELETE", "POST") for request in requests) <= 7 and not store.list("1")
