"""Runs as releases 1.1 and 1.2 left them. Never regenerate them."""

import shutil
from pathlib import Path

import jaxckpt
from jaxckpt.manager import record
from jaxckpt.manager.local.folders import run_folder

HERE = Path(__file__).parent


def test_a_step_that_release_1_1_left_in_a_local_folder_is_resumed_and_uploaded(tmp_path):
    """It was saved with zstd, after the latest step had been deleted by hand."""
    shutil.copytree(HERE / "release-1.1.0-local", tmp_path, dirs_exist_ok=True)
    run, [folder] = tmp_path / "run", (tmp_path / "local").iterdir()
    folder.rename(
        folder.with_name(run_folder(folder.name.split("-")[1], str(run)))
    )  # which has the run's path
    with jaxckpt.CheckpointManager(run, local=tmp_path / "local") as manager:
        tree, step = manager.resume(None)
        assert step == 3 and tree["w"].tolist() == [3] * 64 and tree["b"].tolist() == [3, 4, 5]
    assert manager.steps() == [1, 3] and (manager.metrics(3), manager.metadata(3)) == ({"loss": 3}, {"at": 3})
    jaxckpt.verify(run)

    before = record.read(manager._store)
    manager.rewind(1)
    after = record.read(manager._store)
    assert (after.id, after.deleted, after.rewinds[:1]) == (before.id, before.deleted, before.rewinds)
    assert before.id and before.deleted and before.rewinds and manager.steps() == [1]


def test_a_run_with_a_slim_step_and_one_that_is_set_aside():
    manager = jaxckpt.CheckpointManager(HERE / "format-1.2-run")
    assert manager.steps() == [1, 2] and manager.resume(None)[0]["b"].tolist() == [2, 3, 4]
    assert manager.load(1).keys() == {"w"} and manager.load(1)["w"].tolist() == [1] * 64
    assert [jaxckpt.inspect(manager.path(step)).leaves["w"].finite for step in (1, 2, 3)] == [
        True,
        True,
        False,
    ]
    jaxckpt.verify(HERE / "format-1.2-run")
