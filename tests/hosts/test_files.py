"""With several processes, `files` are process 0's."""

from pathlib import Path

import jax
import pytest

import jaxckpt


def save_with(path, source):
    own = source if jax.process_index() == 0 else source.with_name("only on process 0")
    jaxckpt.save_async(path, {"x": 1}, files={"f": own, "who": str(jax.process_index())}).wait()


def refused(path, source):
    with pytest.raises((FileNotFoundError, jaxckpt.CoordinationError), match="does not exist"):
        save_with(path, source)


def test_the_files_are_those_of_process_0(pair, tmp_path):
    pair.run(refused, tmp_path / "c", tmp_path / "source")
    assert not (tmp_path / "c").exists()
    (tmp_path / "source").write_text("text")
    pair.run(save_with, tmp_path / "c", tmp_path / "source")
    files = jaxckpt.inspect(tmp_path / "c").files
    assert {name: Path(where).read_text() for name, where in files.items()} == {"f": "text", "who": "0"}


def save_own(path):
    with pytest.raises(jaxckpt.CoordinationError, match=r"Process 1 has 'loader-1' in `files`"):
        jaxckpt.save(path, {"x": 1}, files={f"loader-{jax.process_index()}": "position"})
    jaxckpt.save(path, {"x": 1}, files=None if jax.process_index() else {"config": "text"})


def test_a_file_that_only_another_process_has_is_not_dropped(pair, tmp_path):
    pair.run(save_own, tmp_path / "c")
    assert list(jaxckpt.inspect(tmp_path / "c").files) == ["config"]
