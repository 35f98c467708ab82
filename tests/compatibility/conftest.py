"""The previous release, from the repository's history, in a process of its own."""

import os

import pytest

from bench.release import PREVIOUS, build_release, in_history
from tests.cluster import ROOT, Cluster
from tests.needs import missing, need_native

pytest.register_assert_rewrite("tests.compatibility.programs")

from tests.compatibility import programs  # noqa: E402


@pytest.fixture(scope="session")
def old_checkout(tmp_path_factory):
    need_native()
    if not in_history():
        missing(f"release {PREVIOUS} in the git history", "run `git fetch --unshallow`")
    return build_release(tmp_path_factory.mktemp("old"), "README.md", "docs", "examples")


@pytest.fixture(scope="session")
def old_environment(old_checkout):
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{old_checkout}{os.pathsep}{ROOT}"}


@pytest.fixture(scope="session")
def old(old_checkout, old_environment):
    """`old(function, *arguments)` calls a function of `programs` where `jaxckpt` is the previous release."""
    with Cluster(1, devices=8, environment=old_environment) as cluster:

        def call(function, *arguments, **keywords):
            cluster.run(programs.set_environment, dict(os.environ))  # which names this test's bucket server
            return cluster.run(function, *arguments, **keywords)[0]

        assert call(programs.release) == (PREVIOUS, [old_checkout] * 2)
        yield call


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return str(tmp_path / "place") if request.param == "disk" else request.getfixturevalue("s3").url
