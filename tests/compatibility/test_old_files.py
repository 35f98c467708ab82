"""Today's code opens what the previous release writes, and goes on with its runs and local folders."""

import pytest

import jaxckpt
from tests.cluster import Cluster
from tests.compatibility import programs
from tests.compatibility.programs import check_everything, save_everything, train

RETENTION = {"keep_last": 2, "keep_every": 4, "keep_best": 1}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("pack_below", [0, 2**20])
def test_a_checkpoint_loads_and_is_replaced_without_a_trace(old, tmp_path, compression, pack_below):
    old(save_everything, tmp_path, compression=compression, pack_below=pack_below)
    for engine in ("native", "tensorstore"):
        check_everything(tmp_path, engine=engine)
    jaxckpt.save(tmp_path, [1], overwrite=True)
    assert len(names(tmp_path)) == 2


def test_a_checkpoint_in_a_bucket_loads_and_so_does_its_copy(old, s3, tmp_path):
    old(save_everything, s3.url, compression="zstd")
    jaxckpt.copy(s3.url, tmp_path)
    for place in (s3.url, tmp_path):
        check_everything(place)


def test_a_run_goes_on_under_the_same_rules(old, place):
    assert old(train, place, 5, **RETENTION) == (None, [2, 4, 5])
    assert train(place, 9, **RETENTION) == (5, [4, 6, 8, 9])


def test_its_steps_are_set_aside_and_slimmed(old, tmp_path):
    old(train, tmp_path, 4, options=jaxckpt.Options(compression="zstd"))
    with jaxckpt.CheckpointManager(tmp_path, slim="w") as manager:
        manager.rewind(2)
        manager.save(3, programs.state(30))
    assert manager.steps() == [1, 2, 3] and manager.metrics(1) == {"loss": programs.LOSSES[1]}
    assert (
        manager.load(1).keys() == {"w"}
        and manager.load(1, to="numpy")["w"][0] == 1
        and manager.load(4)["step"] == 4
    )


def test_a_run_that_was_killed_in_a_save_resumes_and_is_swept(old, tmp_path):
    old(train, tmp_path / "run", 2)
    old(programs.killed_before_commit, tmp_path / "run", 3, tmp_path / "killed")
    [dead] = tmp_path.glob("killed/3/data-*")
    assert train(tmp_path / "killed", 4) == (2, [1, 2, 3, 4]) and not dead.exists()


def test_a_step_that_two_hosts_left_in_their_local_folders_is_resumed_and_uploaded(old_environment, tmp_path):
    run, folders = tmp_path / "run", [tmp_path / "a", tmp_path / "b"]
    with Cluster(2, environment=old_environment) as cluster:
        cluster.run(programs.strand, run, folders)
    assert jaxckpt.CheckpointManager(run).steps() == [1]
    with Cluster(2) as cluster:
        assert cluster.run(programs.resume_spread, run, folders[::-1]) == [2, 2]
    jaxckpt.verify(run)
    manager = jaxckpt.CheckpointManager(run)
    assert manager.load(2, to="numpy")["w"].tolist() == list(range(2, 10)) and manager.metrics(2) == {
        "loss": 2
    }
