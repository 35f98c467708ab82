"""`hf://`: the real client, against the real hub and against a loopback one that serves a folder."""

import hashlib
import http.server
import json
import re
import sys
import threading
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxckpt
from jaxckpt import CheckpointNotFoundError, StorageError
from jaxckpt.cli.main import main
from tests.needs import missing

COMMIT = "a" * 40
TREE = {"a": np.arange(3), "b": np.ones(2)}


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path, folder = unquote(self.path.partition("?")[0]), self.server.folder
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        known = f"(?:main|refs/pr/1|{COMMIT})"
        if "/me/private" in path:
            status = 401
        elif "/me/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif re.fullmatch(f"/api/models/me/model(?:/revision/{known})?", path):
            body = json.dumps(
                {"id": "me/model", "sha": COMMIT, "siblings": []}
            ).encode()  # it may be cut short
        elif path == f"/api/models/me/model/tree/{COMMIT}":
            page, paths = int(self.path.partition("page=")[2] or 0), sorted(folder.rglob("*"))
            entries = [
                {"type": "file" if p.is_file() else "directory", "path": str(p.relative_to(folder))}
                for p in paths[4 * page :][:4]
            ]
            body = json.dumps([entry | {"oid": "1", "size": 1} for entry in entries]).encode()
            if len(paths) > 4 * (page + 1):
                headers["Link"] = f'<{constants.ENDPOINT}{path}?page={page + 1}>; rel="next"'
        elif file := re.fullmatch(f"/me/model/resolve/{known}/(.*)", path):
            body = (folder / file[1]).read_bytes()
            if "/main/" in path and self.server.pushed:
                body, headers["X-Repo-Commit"] = self.server.pushed, "b" * 40
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.server.fetched += [file[1]] * (self.command == "GET")
        else:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched, server.pushed = tmp_path / "repo", [], b""
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_indexed_shards_are_fetched_and_only_once(hub, monkeypatch):
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(TREE, 1)}
    for name, file in shards.items():
        save_file({name: TREE[name]}, hub.folder / file)
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for other in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors", "flax_model.msgpack"):
        (hub.folder / other).write_text(other)
    for url in ("hf://me/model", "hf://me/model@refs/pr/1/", f"hf://me/model@{COMMIT}"):
        np.testing.assert_equal(jaxckpt.load(url), TREE)
    assert sorted(hub.fetched) == [*shards.values(), "model.safetensors.index.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(jaxckpt.load_async("hf://me/model/b").wait(), TREE["b"])
    with pytest.raises(StorageError, match="Could not download hf://me/other"):
        jaxckpt.load("hf://me/other")


def test_a_path_names_a_folder_a_file_or_a_subtree_in_any_format(hub, tmp_path):
    for step in (1, 2):
        jaxckpt.save(hub.folder / f"run/{step}", {"params": TREE, "step": step})
    np.testing.assert_equal(jaxckpt.load("hf://me/model@main/run/2/params"), TREE)
    assert all(name.startswith("run/2/") for name in hub.fetched)
    jaxckpt.export(hub.folder / "orbax", TREE, format="orbax")
    np.savez(hub.folder / "w.npz", **TREE)
    for path in ("orbax", "w.npz"):
        np.testing.assert_equal(jaxckpt.load(f"hf://me/model/{path}", to="numpy"), TREE)
    for command in (["ls"], ["verify"], ["convert"]):
        assert not main(
            [*command, "hf://me/model/run/1", *[str(tmp_path / "copy")] * (command == ["convert"])]
        )
    assert jaxckpt.load(tmp_path / "copy")["step"] == 1


def test_a_push_just_after_the_listing_is_not_mixed_in(hub):
    save_file(TREE, hub.folder / "model.safetensors")
    hub.pushed = b"the file of a later commit"
    np.testing.assert_equal(jaxckpt.load("hf://me/model"), TREE)


def test_errors(hub, monkeypatch):
    (hub.folder / "pytorch_model.bin").touch()
    for url, error, words in [
        ("me/model", CheckpointNotFoundError, "holds pytorch_model.bin.*never opens pickles"),
        ("me/model@nope", CheckpointNotFoundError, "no revision 'nope'"),
        ("me/other", CheckpointNotFoundError, "has no hf://me/other"),
        ("me/private", StorageError, "refused.*HF_TOKEN"),
        ("gpt2", ValueError, "hf://owner/name"),
        ("me/model/../x", ValueError, "hf://owner/name"),
    ]:
        with pytest.raises(error, match=f"(?s){words}"):
            jaxckpt.load(f"hf://{url}")
    assert not hub.fetched
    with pytest.raises(ValueError, match="only for reading"):
        jaxckpt.save("hf://me/model", TREE)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(jaxckpt.CheckpointError, match=r"jaxckpt\[hf\]"):
        jaxckpt.inspect("hf://me/model")


def test_a_real_model():
    name = "transformer.ln_f.weight"
    try:
        loaded = jaxckpt.load("hf://distilbert/distilgpt2", select=name)
    except StorageError as error:
        missing("distilbert/distilgpt2", f"connect to the Hugging Face hub ({error})")
    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "np") as file:
        np.testing.assert_array_equal(loaded[name], file.get_tensor(name))
