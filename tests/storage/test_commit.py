import errno
import itertools
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxckpt
from jaxckpt.errors import CheckpointExistsError, StorageError
from jaxckpt.format import layout
from jaxckpt.format.chunks import table_of
from jaxckpt.format.layout import UNFINISHED
from jaxckpt.format.manifest import Manifest, attempt_of, encode_manifest
from jaxckpt.format.nodes import Value
from jaxckpt.manager.changes import delete_by_hand
from jaxckpt.manager.directory import look
from jaxckpt.options import Options
from jaxckpt.storage.commit import (
    OtherWriterError,
    attempts_in,
    claim,
    commit,
    discard,
    swap,
    unused,
    update,
    withdraw,
)
from jaxckpt.storage.locate import open_store
from tests.storage.backends import files_of, open_backend, put


def manifest_of(attempt):
    return encode_manifest(Manifest(attempt, Value(1), None, [], None, [], table_of([], b"")))


def dead_attempts(store):
    return unused(store, attempts_in(store.list(depth=1)))


def delete_step(store, number):
    if step := look(store, number).step:
        delete_by_hand(store, step)


def data_of(attempt):
    return [f"data-{attempt}/arrays/w/c.0", layout.root_group(attempt), f"data-{attempt}/packs/0-0"]


def begin(store):
    attempt = layout.new_attempt()
    claim(store, attempt)
    put(store, dict.fromkeys(data_of(attempt), b"data"))
    return attempt


def finish(store, attempt, overwrite=False):
    if replaced := commit(store, attempt, manifest_of(attempt), overwrite=overwrite):
        discard(store, replaced)
    return attempt


def assert_holds(store, attempt, *others):
    assert attempt_of(store.read(layout.MANIFEST)) == attempt
    data = [key for each in (attempt, *others) for key in data_of(each)]
    files = [name for name in files_of(store) if not name.endswith(("/claim", "/manifest.tmp"))]
    assert files == sorted([*data, layout.MANIFEST])


@pytest.fixture
def local(tmp_path):
    return open_store(tmp_path / "checkpoint", Options())


def failing(monkeypatch, name, *, after=False, when=lambda *_: True):
    real = getattr(os, name)

    def fail(*args):
        if after or not when(*args):
            result = real(*args)
            if not after:
                return result
        raise OSError(errno.EIO, "injected")

    monkeypatch.setattr(os, name, fail)


def test_a_second_commit_loses_and_cleans_up(store):
    first = finish(store, begin(store))
    with pytest.raises(CheckpointExistsError, match="overwrite=True"):
        finish(store, begin(store))
    assert_holds(store, first)
    assert store.list(depth=1) == [f"data-{first}/", layout.MANIFEST]


def test_an_overwrite_removes_only_the_attempt_that_it_replaced(store):
    finish(store, begin(store), overwrite=True)
    running = begin(store)
    assert_holds(store, finish(store, begin(store), overwrite=True), running)
    assert dead_attempts(store) == [running]


@pytest.mark.parametrize("backend", ["native", "tensorstore", "s3", "gcs", "azure"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_racing_commits_leave_one_whole_checkpoint(backend, overwrite, request):
    store = open_backend(backend, request)
    attempts = [begin(store) for _ in range(4)]
    together = threading.Barrier(len(attempts))
    with ThreadPoolExecutor(len(attempts)) as pool:
        futures = [pool.submit(lambda a: (together.wait(), finish(store, a, overwrite)), a) for a in attempts]
    winners = [attempt for attempt, future in zip(attempts, futures) if future.exception() is None]
    assert overwrite or len(winners) == 1
    loss = OtherWriterError if overwrite else CheckpointExistsError
    assert all(isinstance(future.exception(), loss | None) for future in futures)
    last = attempt_of(store.read(layout.MANIFEST))
    assert last in winners
    assert_holds(store, last, *(dead_attempts(store) if overwrite else ()))


def test_removal_spares_files_that_are_not_ours(store):
    step = store.child("7")
    attempt = finish(step, begin(step))
    foreign = [f"data-{attempt}/arrays/w/notes.txt", "README"]
    put(step, dict.fromkeys(foreign, b"x"))
    delete_step(store, 7)
    assert files_of(step) == sorted([*foreign, UNFINISHED])  # the mark stays while a data folder does


def test_a_damaged_manifest_makes_no_attempt_dead(store):
    attempt = begin(store)
    assert dead_attempts(store) == [attempt]
    put(store, {layout.MANIFEST: manifest_of(attempt)[:-1]})
    assert dead_attempts(store) == []


def test_nothing_is_left_of_a_removed_or_discarded_checkpoint(local, tmp_path):
    discard(local, begin(local))
    assert os.listdir(tmp_path) == []
    step = local.child("7")
    finish(step, begin(step))
    delete_step(local, 7)
    delete_step(local, 7)
    assert os.listdir(local.url) == []


def test_discarding_does_not_follow_a_link(local, tmp_path):
    other = open_store(tmp_path / "other", Options())
    attempt = finish(other, begin(other))
    os.mkdir(local.url)
    os.symlink(other.where(f"data-{attempt}"), local.where(f"data-{attempt}"))
    discard(local, attempt)
    assert_holds(other, attempt)


def test_data_outlives_a_removal_that_is_not_durable(local, monkeypatch):
    run = open_store(local.url, Options(engine="tensorstore"))
    step = run.child("7")
    attempt = finish(step, begin(step))
    failing(monkeypatch, "fsync", when=lambda _: not step.exists(layout.MANIFEST))
    with pytest.raises(StorageError):
        delete_step(run, 7)
    assert {*data_of(attempt), UNFINISHED} <= set(files_of(step))


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_before_publishing_leaves_only_the_old_checkpoint(local, monkeypatch, call):
    old, new = finish(local, begin(local)), begin(local)
    failing(monkeypatch, call)
    with pytest.raises(StorageError) as caught:
        finish(local, new, overwrite=True)
    assert caught.value.errno == errno.EIO
    assert_holds(local, old)


def test_a_failed_sync_after_publishing_fails_and_deletes_nothing(local, monkeypatch):
    old, new = finish(local, begin(local)), begin(local)
    failing(monkeypatch, "fsync", when=lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))
    with pytest.raises(StorageError, match="Could not sync"):
        finish(local, new, overwrite=True)
    assert_holds(local, new, old)


def test_a_link_that_works_but_reports_failure_commits(local, monkeypatch):
    failing(monkeypatch, "link", after=True)
    assert_holds(local, finish(local, begin(local)))


def test_failing_to_remove_the_old_attempt_is_only_logged(local, monkeypatch, caplog):
    old, new = finish(local, begin(local)), begin(local)
    failing(monkeypatch, "unlink", when=lambda path: old in path)
    finish(local, new, overwrite=True)
    assert_holds(local, new, old)
    assert [(record.name, old in record.message) for record in caplog.records] == [("jaxckpt", True)]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("retried", [False, True])
def test_a_commit_whose_reply_is_lost_succeeds(bucket, overwrite, retried):
    store = open_store(bucket.url, Options(storage={"retries": 1}))
    if overwrite:
        finish(store, begin(store))
    attempt = begin(store)
    lost = bucket.proxy.inject(
        "lose reply", methods=("PUT", "POST"), path=layout.MANIFEST, times=1 if retried else 99
    )
    finish(store, attempt, overwrite)
    assert lost.fired.is_set()
    assert_holds(store, attempt)


def test_a_commit_in_doubt_keeps_its_data_and_cannot_undo_a_later_one(s3):
    store = open_store(s3.url, Options())
    finish(store, begin(store))
    late, winner = begin(store), begin(store)
    s3.proxy.inject("hold", methods=("PUT",), path=layout.MANIFEST, times=2)
    with pytest.raises(StorageError, match="may yet commit"):
        finish(open_store(s3.url, Options(timeout=2)), late, overwrite=True)
    held = [request for request in s3.proxy.requests if request.method == "PUT"][-2:]
    finish(store, winner, overwrite=True)
    s3.proxy.release()
    assert all(request.answered.wait(30) for request in held)
    assert_holds(store, winner, late)


def test_a_commit_that_is_beaten_after_its_check_loses(s3):
    store = open_store(s3.url, Options())
    slow, quick = begin(store), begin(store)
    held = s3.proxy.inject("hold", methods=("PUT",), path=layout.MANIFEST, times=1)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(finish, store, slow)
        assert held.fired.wait(30)
        finish(store, quick)
        s3.proxy.release()
    assert isinstance(future.exception(), CheckpointExistsError)
    assert_holds(store, quick)


def test_a_refused_commit_frees_its_space(bucket):
    store = open_store(bucket.url, Options())
    attempt = begin(store)
    bucket.proxy.inject(403, methods=("PUT", "POST"))
    with pytest.raises(StorageError, match="credentials"):
        finish(store, attempt)
    assert store.list() == []


@pytest.mark.parametrize("first", [504, 500, "reset"])
def test_a_refusal_after_an_unclear_answer_leaves_the_commit_in_doubt(each_bucket, first):
    store = each_bucket.open()
    old, new = finish(store, begin(store)), begin(store)
    for fault, times in ((first, 1), (403, 99)):
        each_bucket.proxy.inject(fault, methods=("PUT", "POST"), path=layout.MANIFEST, times=times)
    with pytest.raises(StorageError, match="may yet commit"):
        finish(store, new, overwrite=True)
    assert_holds(store, old, new)


def test_a_manifest_is_withdrawn_only_while_it_names_the_attempt(store):
    old = finish(store, begin(store))
    assert not withdraw(store, old, lambda: False)
    assert not withdraw(store, old, lambda: bool(finish(store, begin(store), overwrite=True)))
    new = attempt_of(store.read(layout.MANIFEST))
    assert_holds(store, new)
    assert withdraw(store, new) and not store.exists(layout.MANIFEST)
    assert not withdraw(store, new)


@pytest.mark.parametrize("paused", ["deletion", "overwrite"])
def test_on_a_disk_the_later_of_a_deletion_and_an_overwrite_stops_the_other(local, monkeypatch, paused):
    old, new, real = finish(local, begin(local)), begin(local), os.replace

    def overwrite():
        commit(local, new, manifest_of(new), overwrite=True)  # and the old data is not removed yet

    def rename(*paths):
        monkeypatch.setattr(os, "replace", real)
        overwrite() if paused == "deletion" else withdraw(local, old)
        real(*paths)

    monkeypatch.setattr(os, "replace", rename)
    if paused == "deletion":
        assert not withdraw(local, old)
        assert_holds(local, new, old)
    else:
        with pytest.raises(StorageError):
            overwrite()
        assert not local.exists(layout.MANIFEST)


def test_a_swap_needs_the_bytes_that_it_expects(store):
    assert not swap(store, "a/run.json", b"none", b"1") and swap(store, "a/run.json", None, b"1")
    assert not swap(store, "a/run.json", None, b"2") and swap(store, "a/run.json", b"1", b"2")
    assert (store.read("a/run.json"), files_of(store)) == (b"2", ["a/run.json"])


@pytest.mark.parametrize("backend", ["native", "s3", "gcs", "azure"])
def test_racing_updates_lose_nothing(backend, request):
    store, names = open_backend(backend, request), [bytes([n]) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: update(store, "set", lambda old: bytes({*(old or b""), *name})), names))
    assert (sorted(store.read("set")), files_of(store)) == (list(range(12)), ["set"])


@pytest.mark.parametrize("nth", [1, 2], ids=["claim", "manifest"])
def test_a_save_whose_whole_folder_is_removed_blames_another_writer(tmp_path, monkeypatch, nth):
    calls, unlink = itertools.count(1), os.unlink

    def remove_first(path, **more):
        if str(path).endswith("manifest.tmp") and next(calls) == nth:
            shutil.rmtree(tmp_path / "c")
        unlink(path, **more)

    monkeypatch.setattr(os, "unlink", remove_first)
    with pytest.raises(OtherWriterError):
        jaxckpt.save(tmp_path / "c", {"step": 1})


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder in which nothing can be made")
def test_a_folder_that_cannot_be_made_is_not_blamed_on_another_writer():
    with pytest.raises(StorageError, match=r"Could not create runs/c/.* in /proc"):
        jaxckpt.save("/proc/runs/c", {"step": 1})
