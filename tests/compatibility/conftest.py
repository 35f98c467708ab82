"""Release 1.0.0, from the repository's history, in a process of its own."""

import os

import pytest

from bench.release import build_release, in_history
from tests.cluster import ROOT, Cluster
from tests.needs import missing, need_native

pytest.register_assert_rewrite("tests.compatibility.programs")

from tests.compatibility import programs  # noqa: E402


@pytest.fixture(scope="session")
def old_checkout(tmp_path_factory):
    need_native()
    if not in_history("1.0.0"):
        missing("release 1.0.0 in the git history", "run `git fetch --unshallow`")
    return build_release(
        tmp_path_factory.mktemp("old"), "README.md", "docs", "examples", "tests/test_api.py", version="1.0.0"
    )


@pytest.fixture(scope="session")
def old(old_checkout):
    """`old(function, *arguments)` calls a function of `programs` where `jaxckpt` is release 1.0.0."""
    environment = {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{old_checkout}{os.pathsep}{ROOT}"}
    with Cluster(1, devices=8, environment=environment) as cluster:

        def call(function, *arguments, **keywords):
            cluster.run(programs.set_environment, dict(os.environ))  # which names this test's bucket server
            return cluster.run(function, *arguments, **keywords)[0]

        assert call(programs.release) == ("1.0.0", [old_checkout] * 2)
        yield call


@pytest.fixture(scope="session")
def new():
    """The same for today's code."""
    return lambda function, *arguments, **keywords: function(*arguments, **keywords)


@pytest.fixture(params=["old then new", "new then old"])
def releases(request):
    return [request.getfixturevalue(name) for name in request.param.split(" then ")]


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return str(tmp_path / "place") if request.param == "disk" else request.getfixturevalue("s3").url
