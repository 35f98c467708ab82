"""`clean` removes dead attempts, only when told, and nothing else."""

import threading
import time
from pathlib import Path

import pytest

import jaxckpt
from jaxckpt import Options
from jaxckpt.cli.main import main
from jaxckpt.format import layout
from jaxckpt.format.layout import UNFINISHED, metrics_file
from jaxckpt.reporting import events
from jaxckpt.storage.locate import open_store
from tests.manager.runs import entries
from tests.rig import assert_holds, ramp, watching

DAY = 86400


def attempt_folder(age):
    return f"data-{int((time.time() - age) * 1000):012x}{'a' * 12}"


def leftover(folder, age):
    packs = Path(folder, attempt_folder(age), "packs")
    packs.mkdir(parents=True)
    (packs / "0-0").write_bytes(bytes(2048))
    return packs.parent


def states(result):
    return [attempt["state"] for attempt in result.data["attempts"]]


@pytest.mark.parametrize("path", ["run", "run/1"])
def test_it_lists_then_removes_the_old_and_keeps_the_recent(cli, path):
    jaxckpt.save("run/1", ramp(3))
    old, recent = leftover("run/1", 3.5 * DAY), leftover("run/1", 3 * 3600 + 60)
    rows = cli("clean", path).rows
    assert (
        rows[1].endswith(f"{old.name} 3 d 2.0 KiB dead") and "3 h 2.0 KiB kept: may be a running" in rows[2]
    )
    assert old.exists()
    assert states(cli("clean", path, "--delete", "--json")) == ["removed", "recent"]
    assert recent.exists() and not old.exists()
    assert states(cli("clean", path, "--delete", "--older-than", "2h", "--json")) == ["removed"]
    assert cli("clean", path).out.startswith("Nothing to clean")
    jaxckpt.verify("run/1")


def test_a_running_save_survives(cli):
    jaxckpt.save("c", ramp(1))
    writing, go = threading.Event(), threading.Event()

    def pause(jobs):
        if any("packs" in job.key for job in jobs):
            writing.set()
            go.wait()

    with watching(write=pause):
        handle = jaxckpt.save_async("c", ramp(3), overwrite=True)
        try:
            assert writing.wait(60)
            assert states(cli("clean", "c", "--delete", "--json")) == ["recent"]
        finally:
            go.set()
        handle.wait()
    jaxckpt.verify("c")


def test_a_step_that_may_have_lost_its_manifest_goes_only_by_its_own_path(cli):
    lost, marked = leftover("run/1", 3 * DAY), leftover("run/2", 2 * DAY)
    Path("run/2", UNFINISHED).touch()
    assert states(cli("clean", "run", "--delete", "--json")) == ["lost", "removed"]
    assert lost.exists() and not marked.parent.exists()
    assert states(cli("clean", "run/1", "--delete", "--json")) == ["removed"]


def test_the_mark_and_metrics_of_a_step_stay_as_long_as_their_attempt(cli):
    old, recent = leftover("run/1", 2 * DAY), leftover("run/1", 60)
    metrics = [metrics_file(data.name.removeprefix("data-")) for data in (old, recent)]
    for name in (UNFINISHED, f"{UNFINISHED}.tmp", *metrics):
        Path("run/1", name).touch()
    assert states(cli("clean", "run", "--delete", "--json")) == ["removed", "recent"]
    assert entries("run/1") == [recent.name, metrics[1], UNFINISHED, f"{UNFINISHED}.tmp"]
    assert states(cli("clean", "run", "--delete", "--older-than", "0", "--json")) == ["removed"]
    assert entries("run") == []


def test_others_files_links_and_data_beside_a_damaged_manifest_stay(cli):
    for name in ("run/1", "run/2", "elsewhere"):
        jaxckpt.save(name, ramp(1))
    Path("run/1/manifest.msgpack").write_bytes(b"damaged")
    Path("run/3").symlink_to("../elsewhere")
    kept = [leftover("run/1", 9 * DAY), leftover("elsewhere", 9 * DAY), leftover("run/2", 9 * DAY) / "notes"]
    kept[-1].write_text("mine")
    result = cli("clean", "run", "--delete", "--older-than", "0", "--json")
    assert (result.code, states(result)) == (6, ["failed"])
    assert all(path.exists() for path in kept) and len([*Path("run/1").iterdir()]) == 3


def test_it_cleans_a_bucket(cli, s3):
    jaxckpt.save(f"{s3.url}/1", ramp(3))
    store = open_store(s3.url, Options())
    before = store.list()
    store.publish(f"1/{attempt_folder(2 * DAY)}/packs/0-0", bytes(10), staging="", replace=False)
    [attempt] = cli("clean", s3.url, "--delete", "--json").data["attempts"]
    assert (attempt["nbytes"], attempt["state"], store.list()) == (10, "removed", before)
    assert_holds(jaxckpt.load(f"{s3.url}/1"), ramp(3))


def test_the_age_of_a_running_copy_counts_from_when_the_copy_began(tmp_path, monkeypatch):
    def clean_meanwhile(event):
        if event.name == "sync":
            assert main(["clean", str(tmp_path / "backup"), "--delete"]) == 0

    with monkeypatch.context() as patch:
        patch.setattr(layout, "new_attempt", lambda: f"{10**9:012x}{0:012x}")
        jaxckpt.save(tmp_path / "old", 1)
    with events.listening(clean_meanwhile):
        jaxckpt.copy(tmp_path / "old", tmp_path / "backup/1")
    assert jaxckpt.load(tmp_path / "backup/1") == 1
