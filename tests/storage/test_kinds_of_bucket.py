"""Conditions, copies and folders, on servers that have them and on those that do not."""

import base64
import hmac
import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pytest

import jaxckpt
from jaxckpt.format import layout
from jaxckpt.format.chunks import BLOCK
from jaxckpt.storage import commit
from jaxckpt.storage.remote import s3 as s3_client
from tests.servers import ACCOUNT, BUCKET, SECRET_KEY
from tests.storage.backends import noise, put

TREE = {"w": np.arange(BLOCK // 4)}
NOT_IMPLEMENTED = 501, b"<Error><Code>NotImplemented</Code></Error>"


@pytest.mark.parametrize(
    ("header", "reply"),
    [
        ("If-None-Match", NOT_IMPLEMENTED),
        (
            "If-None-Match",
            (400, b"<Error><Code>InvalidArgument</Code><Message>If-None-Match</Message></Error>"),
        ),
        ("If-Match", NOT_IMPLEMENTED),
        ("If-Match", (412, b"")),
    ],
)
def test_a_server_without_conditions_is_refused_before_the_upload_and_works_without(s3, header, reply):
    s3.proxy.answer = lambda seen: header in seen.headers and reply
    with pytest.raises(jaxckpt.StorageError, match="conditional_writes=False"):
        jaxckpt.save(s3.url, TREE, options=jaxckpt.Options(storage={"retries": 1}))
    assert all(each.path.endswith("/claim") for each in s3.proxy.requests if each.method == "PUT")
    assert s3.open().list() == []
    s3.proxy.requests.clear()
    options = jaxckpt.Options(storage={"conditional_writes": False})
    with jaxckpt.CheckpointManager(s3.url, keep_last=1, options=options) as manager:
        for step, overwrite in ((1, False), (2, False), (2, True)):
            manager.save(step, TREE, metrics={"loss": step}, overwrite=overwrite)
    assert manager.steps() == [2] and manager.load(2)["w"][5] == 5
    with pytest.raises(jaxckpt.CheckpointExistsError):
        jaxckpt.save(f"{s3.url}/2", TREE, options=options)
    assert not any(name.lower().startswith("if-") for each in s3.proxy.requests for name in each.headers)


def test_without_conditions_a_change_before_the_request_is_still_seen(s3):
    store = s3.open(storage={"conditional_writes": False})
    assert not store.publish(
        "key", b"ours", staging="", replace=True, ready=lambda: store.put("key", b"theirs")
    )
    assert not store.withdraw("key", staging="", ready=lambda: not store.put("key", b"newer"))
    assert store.read("key") == b"newer"


def shared_access_signature():
    fields = {"sp": "racwdl", "se": "2999-01-01T00:00:00Z", "sv": "2020-12-06", "sr": "c"}
    lines = [fields["sp"], "", fields["se"], f"/blob/{ACCOUNT}/{BUCKET}", "", "", "", fields["sv"], "c"]
    signature = hmac.digest(SECRET_KEY.encode(), "\n".join(lines + [""] * 7).encode(), "sha256")
    return urlencode(fields | {"sig": base64.b64encode(signature).decode()})


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure", "azure with a signature"])
def test_a_deletion_that_is_overtaken_by_an_overwrite_spares_it(kind, request, monkeypatch):
    bucket = request.getfixturevalue(kind.split()[0])
    if "signature" in kind:
        parts = f"BlobEndpoint={bucket.proxy.url}/{ACCOUNT};SharedAccessSignature={shared_access_signature()}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName={ACCOUNT};{parts}")
    store = bucket.open()
    jaxckpt.save(bucket.url, {"w": 1})
    if kind == "s3":  # MinIO ignores the condition that Amazon checks
        bucket.proxy.answer = lambda seen: (
            seen.method == "DELETE"
            and layout.MANIFEST in seen.path
            and (jaxckpt.save(bucket.url, {"w": 2}, overwrite=True) if not held.fired.is_set() else True)
            and seen.headers["If-Match"] not in (None, store.entry(layout.MANIFEST).tag)
            and (412, b"")
        )
    held = bucket.proxy.inject("hold", methods=("DELETE",), path=layout.MANIFEST, times=kind != "s3")
    with ThreadPoolExecutor(1) as pool:
        withdrawn = pool.submit(commit.withdraw, store, commit.current(store).attempt)
        if kind != "s3":
            assert held.fired.wait(30)
            jaxckpt.save(bucket.url, {"w": 2}, overwrite=True)
            bucket.proxy.release()
    assert not withdrawn.result() and jaxckpt.load(bucket.url) == {"w": 2}
    bucket.proxy.answer = lambda _: None
    assert commit.withdraw(store, commit.current(store).attempt) and not store.exists(layout.MANIFEST)


@pytest.mark.parametrize(("kind", "refusal"), [("s3", NOT_IMPLEMENTED), ("azure", (403, b""))])
def test_where_a_deletion_can_have_no_condition_it_goes_without(kind, refusal, request):
    bucket = request.getfixturevalue(kind)
    store = bucket.open(storage={"retries": 1})
    store.put("key", b"x")
    bucket.proxy.answer = lambda seen: "If-Match" in seen.headers and refusal
    assert store.withdraw("key", staging="", ready=lambda: True) and store.list() == []


def test_a_deletion_whose_reply_is_lost_counts(each_bucket):
    store = each_bucket.open()
    store.put("key", b"x")
    lost = each_bucket.proxy.inject("lose reply", methods=("DELETE",), times=1)
    assert store.withdraw("key", staging="", ready=lambda: True) and lost.fired.is_set()


def test_the_server_makes_a_duplicate_of_any_size(each_bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "LARGEST_COPY", 5 * BLOCK)
    store, files = each_bucket.open(), {"a b+é%41": b"small", "large": noise(6 * BLOCK)}
    put(store, files)
    requests = each_bucket.proxy.requests
    requests.clear()
    pairs = [(key, f"to/{key}") for key in (*files, "missing")]
    assert store.duplicate(pairs, lambda: None) == [True, True, False]
    assert sum(each.received + int(each.headers["Content-Length"] or 0) for each in requests) < 2**14
    assert {key: store.read(f"to/{key}") for key in store.list("to")} == files


def test_a_copy_that_takes_time_is_waited_for_on_gcs(gcs):
    store = gcs.open()
    store.put("key", b"x")
    gcs.proxy.answer = lambda seen: "rewriteToken" not in seen.path and (200, b'{"rewriteToken": "more"}')
    assert store.duplicate([("key", "copy")], lambda: None) == [True]
    assert gcs.proxy.requests[-1].path.endswith("rewriteToken=more")


def test_a_copy_that_takes_time_is_waited_for_on_azure(azure):
    store, pending = azure.open(), [(200, b"", FOLDER[:2])] * 2
    store.put("key", b"x")
    azure.proxy.answer = lambda seen: (
        seen.method == "GET" and "/copy" in seen.path and pending and pending.pop()
    )
    assert store.duplicate([("key", "copy")], lambda: None) == [True]
    assert not pending and azure.proxy.requests[-1].received == 1


def test_gcs_may_keep_only_some_of_a_part(gcs):
    store, data, kept = gcs.open(memory_limit=120 * BLOCK), noise(6 * BLOCK), bytearray()

    def answer(seen):
        if seen.method != "PUT":
            return None
        start, total = re.fullmatch(r"bytes (\d+)-\d+/(.*)", seen.headers["Content-Range"]).groups()
        kept[int(start) :] = seen.body[: 3 * BLOCK]
        return (
            (200, b"{}") if str(len(kept)) == total else (308, b"", [("Range", f"bytes=0-{len(kept) - 1}")])
        )

    gcs.proxy.answer = answer
    assert store.create("file", [data]) and kept == data


def test_a_rapid_bucket_is_refused_before_the_upload(gcs):
    refusal = {"error": {"code": 400, "message": "This bucket requires appendable objects."}}
    gcs.proxy.answer = lambda seen: seen.path.startswith("/upload") and (400, json.dumps(refusal).encode())
    with pytest.raises(jaxckpt.StorageError, match="Rapid"):
        jaxckpt.save(gcs.url, TREE)
    assert [each.path.count("/claim") for each in gcs.proxy.requests if "/upload" in each.path] == [1]


class Folders:
    """The folders of a hierarchical bucket, which uploads make and only a request of their own removes."""

    def __init__(self, bucket):
        self.bucket, self.paths = bucket, set()

    def made_by(self, path):
        self.paths |= {path[: slash.start()] for slash in re.finditer("/", path)}

    def remove(self, path):
        if path not in self.paths:
            return 404, b""
        if any(other.startswith(f"{path}/") for other in self.paths) or self.holds_files(path):
            return 409, b""
        self.paths.remove(path)
        return 202, b""

    def steps(self):
        return {path.split("/")[1] for path in self.paths if "/" in path}


def test_a_hierarchical_gcs_bucket_keeps_no_empty_folder(gcs):
    folders, objects = Folders(gcs), f"/storage/v1/b/{BUCKET}/o"
    folders.holds_files = lambda path: json.loads(gcs.proxy.ask("GET", f"{objects}?prefix={path}/")[1]).get(
        "items"
    )

    def answer(seen):
        if seen.path.startswith("/upload"):
            folders.made_by(dict(parse_qsl(urlsplit(seen.path).query))["name"])
        if seen.path.endswith("/storageLayout"):
            return 200, b'{"hierarchicalNamespace": {"enabled": true}}'
        return "/folders/" in seen.path and folders.remove(seen.path.partition("/folders/")[2].rstrip("/"))

    gcs.proxy.answer = answer
    with jaxckpt.CheckpointManager(gcs.url, keep_last=1) as manager:
        for step, overwrite in ((1, False), (2, False), (2, True)):
            manager.save(step, TREE, overwrite=overwrite)
    top = gcs.url.rpartition("/")[2]
    assert folders.paths == {top, *(f"{top}/{name[:-1]}" for name in gcs.open().list() if name.endswith("/"))}
    assert folders.steps() == {"2"}


FOLDER = [
    ("ETag", '"1"'),
    ("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT"),
    ("x-ms-resource-type", "directory"),
]


@pytest.mark.parametrize("removable", [True, False])
def test_azure_data_lake_is_as_a_flat_account(azure, removable, tmp_path):
    folders, container = Folders(azure), f"/{ACCOUNT}/{BUCKET}"

    def listing(**query):
        query = urlencode({"restype": "container", "comp": "list"} | query)
        return azure.proxy.ask("GET", f"{container}?{query}&{shared_access_signature()}")[1].decode()

    def answer(seen):
        url = urlsplit(seen.path)
        path, query = url.path.removeprefix(f"{container}/"), dict(parse_qsl(url.query))
        if seen.method == "PUT":
            folders.made_by(path)
        if query.get("comp") == "batch" and removable:
            return 400, b"<Error><Code>FeatureNotYetSupportedForHierarchicalNamespaceAccounts</Code></Error>"
        if "delimiter" in query:
            inside = [each for each in folders.paths if f"{each.rpartition('/')[0]}/" == query["prefix"]]
            text = re.sub("<BlobPrefix>.*?</BlobPrefix>", "", listing(prefix=query["prefix"], delimiter="/"))
            prefixes = "".join(f"<BlobPrefix><Name>{each}/</Name></BlobPrefix>" for each in inside)
            return 200, text.replace("<Blobs/>", "<Blobs></Blobs>").replace(
                "<Blobs>", f"<Blobs>{prefixes}"
            ).encode()
        if path in folders.paths and seen.method == "DELETE":
            return folders.remove(path) if removable else (400, b"")
        return path in folders.paths and (416 if "Range" in seen.headers else 200, b"", FOLDER)

    folders.holds_files = lambda path: "<Blob>" in listing(prefix=f"{path}/")
    azure.proxy.answer, counts = answer, []
    with jaxckpt.CheckpointManager(azure.url, keep_last=1) as manager:
        for step in range(5):
            azure.proxy.requests.clear()
            manager.save(step, {"w": np.arange(3)})
            manager.wait()
            counts.append(len(azure.proxy.requests))
    assert counts[4] == counts[2] and azure.open().list(depth=1) == ["4/"]
    assert folders.steps() == ({"4"} if removable else set("01234"))
    jaxckpt.copy(azure.url, tmp_path / "copy")
    jaxckpt.convert(f"{azure.url}/4", f"{azure.url}/hub", format="safetensors")
    for path in (tmp_path / "copy/4", f"{azure.url}/hub"):
        assert jaxckpt.load(path)["w"].tolist() == [0, 1, 2]
    azure.open().delete(["hub/model.safetensors/"])
    assert azure.open().exists("hub/model.safetensors") and not azure.open().exists("hub")


def test_a_file_in_parts_ends_on_a_condition(bucket):
    store, data = bucket.open(memory_limit=120 * BLOCK), noise(6 * BLOCK)

    def overtake(seen):
        if seen.method == "POST" and ("uploadId" in seen.path or "resumable" in seen.path):
            store.put("file", b"theirs")

    bucket.proxy.answer = overtake
    assert not store.create("file", [data]) and store.read("file") == b"theirs"


def test_a_file_in_parts_whose_last_reply_is_lost_is_known_by_its_bytes(s3):
    store, data, ends = s3.open(memory_limit=120 * BLOCK), noise(6 * BLOCK), []

    def amazon(seen):  # MinIO forgets an upload that has ended
        ends.extend([seen] * (seen.method == "POST" and "uploadId" in seen.path))
        return seen in ends[1:] and (412, b"")

    s3.proxy.answer = amazon
    s3.proxy.inject("lose reply", methods=("POST",), path="uploadId", times=1)
    assert store.create("file", [data]) and len(ends) == 2
