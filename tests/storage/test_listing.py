"""Long listings and deletions: their cost, their pages, and what interrupts them."""

import errno
import json
from urllib.parse import parse_qs, urlsplit

import pytest

from jaxckpt.errors import StorageError
from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.remote import retries
from tests.servers import BUCKET, Exchange, Proxy, Server, gcs_environment, s3_environment
from tests.storage.backends import put

RUN = [f"{step}/data/{n}" for step in range(40) for n in range(2000)]


class Listing(Exchange):
    """Lists the server's `names` in pages of `size`, as S3's XML or GCS's JSON. The emulator has no pages."""

    def do_GET(self):
        query = {name: value for name, [value] in parse_qs(urlsplit(self.path).query).items()}
        prefix, first = (
            query.get("prefix", ""),
            int(query.get("pageToken") or query.get("continuation-token", 0)),
        )
        names = [name for name in self.server.names if name.startswith(prefix)]
        if "delimiter" in query:
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        last = first + self.server.size
        page, more = sorted(names)[first:last], last < len(names)
        folders = [name for name in page if "delimiter" in query and name.endswith("/") and name != prefix]
        files = [name for name in page if name not in folders]
        if self.path.startswith("/storage/v1"):
            reply = {"items": [{"name": name, "size": "0"} for name in files], "prefixes": folders}
            return self.reply(
                200, json.dumps(reply | ({"nextPageToken": str(last)} if more else {})).encode()
            )
        rest = "<Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        xml = [f"<Contents><Key>{name}</Key>{rest}</Contents>" for name in files]
        xml += [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
        xml += [f"<IsTruncated>{str(more).lower()}</IsTruncated>"]
        xml += [f"<NextContinuationToken>{last}</NextContinuationToken>"] * more
        self.reply(200, f"<ListBucketResult>{''.join(xml)}</ListBucketResult>".encode())


@pytest.fixture(params=["s3", "gs"])
def listed(request, monkeypatch):
    """A function from names to a store that lists them, and the proxy in between."""
    monkeypatch.setattr(retries, "LEAST_PATIENCE", 60)
    with Server(Listing) as server, Proxy(server.url) as proxy:
        for name, value in (s3_environment(proxy.url) | gcs_environment(proxy.url)).items():
            monkeypatch.setenv(name, value)

        def serve(names, size=1000, **options):
            server.names, server.size = [f"run/{name}" for name in names], size
            return open_store(f"{request.param}://{BUCKET}/run", Options(**options)), proxy

        yield serve


def test_one_level_costs_one_request_however_many_files_are_below(listed):
    store, proxy = listed(RUN)
    assert store.list(depth=1) == sorted(f"{step}/" for step in range(40))
    assert len(proxy.requests) == 1


def test_two_levels_cost_one_request_or_follow_the_folders(listed):
    store, proxy = listed(RUN[:999])
    assert (store.list(depth=2), len(proxy.requests)) == (["0/", "0/data/"], 1)
    store, proxy = listed([*RUN[:6000], "2/top"])
    assert store.list(depth=2) == ["0/", "0/data/", "1/", "1/data/", "2/", "2/data/", "2/top"]
    assert len(proxy.requests) == 1 + 5


def test_pages_count_as_progress(listed):
    names, beats = [f"{n:02}" for n in range(15)], []
    store, proxy = listed(names, size=1, timeout=1)
    proxy.delay = 0.1
    assert list(store.entries(depth=1, progress=lambda: beats.append(1))) == names
    assert len(beats) > 1


@pytest.mark.parametrize("depth", [1, None])
@pytest.mark.parametrize("page", ["", "oken=2"], ids=["first page", "later page"])
def test_a_refused_page_is_an_error(listed, page, depth):
    store, proxy = listed("abcde", size=2)
    proxy.inject(403, path=page)
    with pytest.raises(StorageError, match="Could not list") as caught:
        store.list(depth=depth)
    assert caught.value.errno == errno.EACCES


def test_a_throttled_page_is_asked_for_again_alone(listed):
    store, proxy = listed("abcde", size=2)
    proxy.inject(503, path="oken=2", times=1)
    assert (store.list(), len(proxy.requests)) == (list("abcde"), 4)


@pytest.mark.parametrize("depth", [1, None])
def test_a_consoles_folders_and_a_strangers_odd_names_do_no_harm(listed, depth):
    store, _ = listed(["", "a/", "a/b"])
    assert store.list(depth=depth) == ["a/", "a/b"][:depth]
    store, _ = listed(["a", "/b"])
    assert "a" in store.list(depth=depth)


def test_entries_have_sizes_and_tags_that_follow_the_bytes(each_bucket):
    store = each_bucket.open()
    put(store, {"a": b"one", "b": b"same"})
    before = store.entries(depth=1)
    put(store, {"a": b"two"})
    after = store.entries(depth=1)
    assert (after["a"].size, after["b"]) == (3, before["b"])
    assert after["a"].tag != before["a"].tag


@pytest.mark.parametrize("each_bucket", ["s3", "gcs", "azure"], indirect=True)
def test_small_files_take_one_request_and_deletes_go_in_bulk(each_bucket):
    store, requests = each_bucket.open(), each_bucket.proxy.requests
    names = [f"{n} & <é>" for n in range(12)]
    put(store, dict.fromkeys([*names, "kept"], b"x"))
    requests.clear()
    assert (store.read("kept", 0, 2**20), store.size("kept"), store.read("gone")) == (b"x", 1, None)
    store.delete(names, ordered=False)
    assert (len(requests), store.list()) == (4, ["kept"])


def test_a_server_with_no_bulk_delete_gets_single_ones(bucket):
    store = bucket.open()
    put(store, dict.fromkeys("abc", b"x"))
    refused = bucket.proxy.inject(405, methods=("POST",))
    store.delete(list("abc"), ordered=False)
    assert refused.fired.is_set() and store.list() == []


def test_a_refused_bulk_delete_is_an_error(each_bucket):
    store = each_bucket.open()
    each_bucket.proxy.inject(403)
    with pytest.raises(StorageError, match="Could not delete") as caught:
        store.delete(list("abc"), ordered=False)
    assert caught.value.errno == errno.EACCES
