"""Clusters that the tests share. A test leaves its cluster with every process alive and no save pending."""

import pytest

from tests.cluster import Cluster

pytest.register_assert_rewrite("tests.hosts.trees", "tests.hosts.faults")


@pytest.fixture(scope="package")
def trio():
    with Cluster(3, devices=2) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def pair():
    with Cluster(2, devices=2) as cluster:
        yield cluster
