import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def in_memory():
    """A folder on a RAM disk where there is one, for tests that make and sync very many files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture(params=["disk", "s3", "gcs"])
def anywhere(request, tmp_path):
    """An empty directory on each kind of storage."""
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue(request.param).url
