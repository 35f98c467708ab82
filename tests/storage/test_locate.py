import os
import subprocess
import sys
from pathlib import Path

import pytest
from etils import epath

from jaxckpt.options import Options
from jaxckpt.storage import native
from jaxckpt.storage.locate import open_store


def url(path, **options):
    return open_store(path, Options(**options)).url


def test_local_paths_become_absolute_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "a b#%41模型"
    wanted = tmp_path / name
    for path in (name, f"./{name}/", Path(name), epath.Path(name), f"~/{name}", wanted.as_uri()):
        assert url(path) == str(wanted)
    assert url("../x") == str(tmp_path.parent / "x")
    assert url("run:1") == str(tmp_path / "run:1")
    assert os.listdir(tmp_path) == []


def test_urls_keep_their_text():
    assert url("s3://bucket/a b#%41//c/") == "s3://bucket/a b#%41/c"
    assert url(epath.Path("gs://bucket/run")) == "gs://bucket/run"
    assert url("S3://bucket") == "s3://bucket"


def test_a_url_shows_no_credentials():
    store = open_store("https://me:secret@localhost:1/a%20b?token=secret", Options())
    assert store.where("key") == "https://localhost:1/a b/key"
    assert "secret" not in repr(store)


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        ("", {}, "empty"),
        ("a\0b", {}, "null"),
        ("ftp://localhost/x", {}, "does not know ftp://"),
        (Path("s3://bucket/x"), {}, "pathlib.Path"),
        (Path("/runs", "s3://bucket/x"), {}, "abspath makes of s3://"),
        ("/home/me/gs:/bucket", {}, "abspath makes of gs://"),
        ("file://relative/x", {}, "file:///absolute/path"),
        ("s3:///x", {}, "name of a bucket"),
        ("s3://key:secret@bucket/x", {}, "name of a bucket"),
        ("gs://bucket/a/../b", {}, r'"\.\."'),
        ("s3://bucket/x", {"engine": "native"}, "only local paths"),
        ("az://bucket/x", {"engine": "tensorstore", "storage": {"account": "a"}}, "does not serve az://"),
        ("s3://bucket/x", {"storage": {"tensorstore": {}}}, "no setting 'tensorstore'.*conditional_writes"),
        ("s3://bucket/x", {"storage": {"addressing_style": "dns"}}, '"path" or "virtual"'),
        ("s3://bucket/x", {"storage": {"end_point": "x"}}, "no setting 'end_point'.*endpoint"),
        ("s3://bucket/x", {"storage": {"endpoint": "localhost:9000"}}, "must start with http"),
        ("s3://bucket/x", {"storage": {"retries": "3"}}, "must be int"),
        ("gs://bucket/x", {"storage": {"endpoint": "http://localhost:1"}}, "TENSORSTORE_GCS_HTTP_URL"),
    ],
)
def test_bad_locations_say_what_is_wrong(path, options, words):
    with pytest.raises(ValueError, match=words):
        url(path, **options)


def test_the_default_engine_follows_the_scheme():
    urls, options = ("s3://b", "az://b", "gs://b", "https://localhost"), Options(storage={"account": "a"})
    assert [open_store(url, options).engine for url in urls] == ["obstore"] * 2 + ["tensorstore", "requests"]


def test_the_folder_above_ends_at_the_top():
    for path, top in (("/a/b", "/"), ("s3://bucket/a/b", "s3://bucket")):
        store = open_store(path, Options())
        assert (store.above().url, store.above().above().above().url) == (path[:-2], top)


def test_a_path_must_be_text():
    with pytest.raises(TypeError, match="not a dict"):
        url({"params": 1})


def test_without_the_extension_only_native_is_refused(monkeypatch):
    monkeypatch.setattr(native, "available", lambda: False)
    assert open_store("x", Options()).engine == "tensorstore"
    with pytest.raises(ValueError, match="not built"):
        url("x", engine="native")


def test_tensorstore_is_not_imported_until_a_job_needs_it(tmp_path):
    script = """
import sys
from jaxckpt.options import Options
from jaxckpt.storage import commit
from jaxckpt.storage.locate import open_store
store = open_store(sys.argv[1], Options(engine="tensorstore"))
store.publish("key", b"x", staging="tmp", replace=False)
assert (store.read("key"), store.size("key"), store.list()) == (b"x", 1, ["key"])
store.delete(["key"])
store.queue().close()
open_store("http://127.0.0.1:1/x", Options()).queue().close()
open_store("s3://bucket/x", Options()), open_store("gs://bucket/x", Options())
assert not {"tensorstore", "obstore", "requests", "botocore", "google.auth", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)
