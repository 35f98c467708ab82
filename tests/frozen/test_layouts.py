"""One tree in each layout and compression, as release 1.1.0 wrote it. Never regenerate the samples."""

import hashlib
from pathlib import Path

import jax
import pytest

import jaxckpt
from tests.frozen import layouts
from tests.strategies import assert_same

HERE = Path(__file__).parent
OLD = [HERE / "release-1.1.0" / name for name in ("plain", "packed", "zstd")]


def test_the_files_are_those_that_were_frozen():
    digest = hashlib.sha256()
    for folder in OLD:
        for name in sorted(
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        ):
            digest.update(name.encode() + (folder / name).read_bytes())
    assert digest.hexdigest() == "e05f56f09199f47e7b8a3905a085fcd6699b0e4997bd68db1b28c1eb302a7c91"


@pytest.mark.parametrize("folder", OLD, ids=lambda folder: folder.name)
def test_they_verify_and_load(folder, engine):
    options = jaxckpt.Options(engine=engine)
    jaxckpt.verify(folder, options=options)
    assert_same(jax.device_get(jaxckpt.load(folder, options=options)), jax.device_get(layouts.tree()))


def test_whether_old_arrays_are_finite_is_not_known_until_they_are_converted(tmp_path):
    assert {leaf.finite for leaf in jaxckpt.inspect(OLD[2]).leaves.values()} == {None}
    jaxckpt.convert(OLD[2], tmp_path / "new", format="jaxckpt")
    leaves = jaxckpt.inspect(tmp_path / "new").leaves
    assert [leaves[name].finite for name in ("weights", "diverged", "counts")] == [True, False, None]
