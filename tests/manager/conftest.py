import pytest


@pytest.fixture(params=["disk", "s3", "gcs"])
def anywhere(request, tmp_path):
    """An empty directory on each kind of storage."""
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue(request.param).url
