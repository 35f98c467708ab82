"""Where credentials and addresses come from, and where they must not go."""

import base64
import contextlib
import errno
import hashlib
import json
import logging
import os
import zlib
from datetime import UTC, datetime, timedelta

import google_crc32c
import numpy as np
import pytest
import requests
import safetensors.numpy
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import jaxckpt
from jaxckpt.errors import StorageError
from jaxckpt.format.chunks import BLOCK
from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store
from jaxckpt.storage.remote import retries
from jaxckpt.storage.remote.errors import status_error
from jaxckpt.storage.remote.s3 import Keys
from tests.servers import (
    ACCESS_KEY,
    ACCOUNT,
    ACCOUNT_KEY,
    BUCKET,
    HOST,
    SECRET_KEY,
    Exchange,
    Proxy,
    Server,
    free_port,
    s3_environment,
)
from tests.storage.backends import checked_read, filled, noise, put, run

KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
EXPIRED = b"<Error><Code>ExpiredToken</Code></Error>"
FILE = [("ETag", '"1"'), ("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")]
ROLE = {
    "AccessKeyId": ACCESS_KEY,
    "SecretAccessKey": SECRET_KEY,
    "Token": "",
    "Expiration": "2999-01-01T00:00:00Z",
}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """A request for any other host meets a closed port."""
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{HOST}:{free_port()}")
    for name, value in {
        "no_proxy": HOST,
        "NO_PROXY": HOST,
        "HOME": str(tmp_path),
        "NO_GCE_CHECK": "true",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("TENSORSTORE_CA_BUNDLE", raising=False)


@contextlib.contextmanager
def answering(answer):
    """A server that replies with `answer(exchange)`, and keeps the exchanges in `seen`."""

    class Answer(Exchange):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.server.seen.append((self.path, self.headers))
            self.reply(*answer(self))

        do_HEAD = do_PUT = do_POST = do_GET

    with Server(Answer) as server:
        server.seen = []
        yield server


@pytest.fixture
def configure(s3, monkeypatch, tmp_path):
    """Takes the keys out of the environment, and gives a function that writes AWS's config file."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


@pytest.fixture
def no_rest(monkeypatch):
    """Credentials are looked up whenever they are due, however long that took before."""
    monkeypatch.setattr(retries, "LONGEST_REST", 0)


def assert_works(store):
    put(store, {"key": b"x"})
    assert (store.read("key"), store.list()) == (b"x", ["key"])


def assert_refused(call, words):
    with pytest.raises(StorageError, match=words) as caught:
        call()
    assert caught.value.errno == errno.EACCES


@pytest.mark.parametrize(
    "endpoint", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"]
)
def test_a_profile_gives_keys_an_endpoint_and_a_region(s3, configure, monkeypatch, endpoint):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    configure(f"[profile lab]\n{KEYS}region = far-away-1\n{endpoint.format(s3.proxy.url)}")
    store = s3.open()
    assert_works(store)
    assert store.engine == "obstore" and "/far-away-1/" in s3.proxy.requests[0].headers["Authorization"]


def test_keys_that_are_replaced_during_a_run_are_taken_up(s3, configure, no_rest):
    configure(f"[default]\n{KEYS.replace(SECRET_KEY, 'expired')}")
    store = s3.open()
    assert_refused(store.list, "credentials")
    configure(f"[default]\n{KEYS}")
    assert store.list() == []


def test_a_profiles_program_runs_once_for_the_process_and_may_fail_at_first(s3, configure, tmp_path):
    keys = json.dumps({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY})
    (tmp_path / "keys.sh").write_text(
        f"cd {tmp_path}; echo >>runs; [ $(wc -l <runs) -gt 1 ] && echo '{keys}'"
    )
    configure(f"[default]\ncredential_process = sh {tmp_path / 'keys.sh'}")
    for threads in (1, 2, 3):
        jaxckpt.save(f"{s3.url}/{threads}", np.ones(2), options=Options(threads=threads))
    assert (tmp_path / "runs").read_text() == "\n\n"


@pytest.fixture
def role(configure, no_rest, monkeypatch):
    """A metadata server whose keys are always due to be refreshed. With `up` false it has none."""

    def answer(exchange):
        keys = ROLE | {"Expiration": (datetime.now(UTC) + timedelta(minutes=1)).isoformat()} | metadata.keys
        return 200 if metadata.up else 500, json.dumps(keys).encode() if exchange.path.endswith(
            "/r"
        ) else b"r"

    with answering(answer) as metadata:
        metadata.up, metadata.keys = True, {}
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        yield metadata


def test_a_metadata_server_that_is_down_at_first_is_asked_again(s3, role):
    role.up = False
    s3.proxy.answer = lambda _: setattr(role, "up", True)
    assert_works(s3.open())


def test_while_the_metadata_server_is_down_old_keys_serve_and_nothing_goes_unsigned(s3, role):
    assert_works(s3.open())
    role.up = False
    assert_works(s3.open(threads=3))
    s3.proxy.answer = lambda _: not role.up and (400, EXPIRED)
    assert_refused(s3.open(storage={"retries": 1}).list, "credentials")
    s3.proxy.answer = lambda _: not role.up and (setattr(role, "up", True), (400, EXPIRED))[1]
    assert_works(s3.open())
    assert all("Authorization" in request.headers for request in s3.proxy.requests)


def test_keys_are_refreshed_during_an_upload_in_parts(s3, role):
    part = noise(5 * BLOCK)

    def parts():
        yield from [part] * 4
        role.keys = {"AccessKeyId": "later"}
        yield part

    # MinIO knows only the first keys.
    s3.proxy.answer = lambda seen: (
        "=later/" in seen.headers["Authorization"] and (200, b"<A/>", [("ETag", "1")])
    )
    assert s3.open(memory_limit=120 * BLOCK).create("file", parts(), replace=True)
    signers = [each.headers["Authorization"].split("=")[1].partition("/")[0] for each in s3.proxy.requests]
    assert (signers[0], signers[-2:]) == (ACCESS_KEY, ["later"] * 2)


def test_a_search_that_is_slow_is_not_repeated_for_each_denial(monkeypatch):
    now, searches = [0], []
    monkeypatch.setattr(retries, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    credentials = retries.Credentials(lambda: (searches.append(1), now.__setitem__(0, now[0] + 2))[1])

    def denied(keys):
        raise status_error(403)

    for wait, expected in ((0, 2), (1, 2), (30, 3)):
        now[0] += wait
        with pytest.raises(Exception, match="403"):
            credentials.use(denied)
        assert len(searches) == expected


def test_an_sso_profile_works_once_signed_in(s3, configure, monkeypatch, tmp_path):
    start = f"http://{HOST}/start"
    configure(
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r"
    )
    role = {"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY, "sessionToken": "", "expiration": 2**42}
    with answering(lambda _: (200, json.dumps({"roleCredentials": role}).encode())) as portal:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", portal.url)
        assert_refused(s3.open(storage={"retries": 1}).list, "SSO Token")
        cache = tmp_path / "sso"
        cache.mkdir()
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
        token = {"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"}
        (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))
        store = s3.open(engine="tensorstore")
        assert_works(store)
        assert store.engine == "obstore"  # tensorstore would look for another identity


@pytest.mark.parametrize("has_role", [True, False])
def test_an_instance_role_is_used_and_without_one_nothing_is_signed(s3, configure, monkeypatch, has_role):
    def answer(exchange):
        return (200 if has_role else 404), json.dumps(ROLE).encode() if exchange.path.endswith("/r") else b"r"

    with answering(answer) as metadata:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        if has_role:
            assert_works(s3.open())
        else:
            assert_refused(s3.open().list, "credentials")
        assert metadata.seen and ("Authorization" in s3.proxy.requests[-1].headers) == has_role


def test_tls_takes_a_ca_bundle_and_signs_no_payload(minio, monkeypatch, tmp_path):
    with Proxy(minio) as proxy:
        bundle = proxy.secure(tmp_path)
        for name, value in s3_environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        url = f"s3://{BUCKET}/{tmp_path.name}"
        with pytest.raises(StorageError, match=r"(?s)not trusted.*AWS_CA_BUNDLE"):
            open_store(url, Options()).read("key")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        assert_works(open_store(url, Options()))
        assert proxy.requests[0].headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"


@pytest.mark.parametrize("engine", ["obstore", "tensorstore"])
def test_every_upload_has_a_checksum_which_the_server_checks(s3, engine):
    store, part = s3.open(engine=engine, memory_limit=120 * BLOCK), noise(6 * BLOCK)
    jaxckpt.save(s3.url, np.ones(2), options=Options(engine=engine))
    assert store.create("large", [part])
    uploads = [each.headers for each in s3.proxy.requests if each.method == "PUT"]
    assert all(any(name.lower().startswith("x-amz-checksum-") for name in each) for each in uploads)
    assert base64.b64encode(zlib.crc32(part[5 * BLOCK :]).to_bytes(4)).decode() in [
        each["x-amz-checksum-crc32"] for each in uploads
    ]


def test_a_bucket_with_object_lock_takes_a_save_over_tls(minio, monkeypatch, tmp_path):
    import botocore.session

    with Proxy(minio) as proxy:
        bundle, bucket = str(proxy.secure(tmp_path)), f"locked-{free_port()}"
        for name, value in (s3_environment(proxy.url) | {"AWS_CA_BUNDLE": bundle}).items():
            monkeypatch.setenv(name, value)
        client = botocore.session.Session().create_client("s3", endpoint_url=minio)
        client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)

        def amazon(seen):
            checked = any(name.lower().startswith("x-amz-checksum-") for name in seen.headers)
            return (
                seen.method == "PUT" and not checked and (400, b"<Error><Code>InvalidRequest</Code></Error>")
            )

        proxy.answer = amazon
        jaxckpt.save(f"s3://{bucket}/a", np.arange(3))
        assert jaxckpt.load(f"s3://{bucket}/a").tolist() == [0, 1, 2]


def test_checksums_can_be_left_out_as_for_the_aws_command(s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    jaxckpt.save(s3.url, np.ones(2))
    assert not any("checksum" in str(each.headers) for each in s3.proxy.requests if each.method == "PUT")


def test_uploads_to_gcs_have_a_checksum(gcs):
    store, part = gcs.open(memory_limit=120 * BLOCK), noise(6 * BLOCK)
    for key, data in (("small", b"x"), ("large", part)):
        assert store.create(key, [data])
        crc = base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
        assert gcs.proxy.requests[-1].headers["X-Goog-Hash"] == f"crc32c={crc}"


def test_without_tls_the_payload_is_signed(s3):
    put(s3.open(), {"key": b"x"})
    assert s3.proxy.requests[0].headers["x-amz-content-sha256"] == hashlib.sha256(b"x").hexdigest()


@pytest.mark.parametrize("engine", ["obstore", "tensorstore"])
@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("first", ["small file", "array"])
def test_a_wrong_region_is_put_right(s3, engine, status, first):
    def answer(exchange):
        if "/right-1/" in exchange.headers.get("Authorization", ""):
            return 206, b"x", [*FILE, ("Content-Range", "bytes 0-0/1")]
        body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>right-1</Region></Error>"
        return status, body, [("x-amz-bucket-region", "right-1")]

    with answering(answer) as server:
        store = s3.open(engine=engine, storage={"endpoint": server.url})
        if first == "array":
            run(store, [checked_read("key", b"x")])
        assert store.read("key") == b"x"
        server.seen.clear()
        run(store, [checked_read("key", b"x")])
        assert (store.read("key"), len(server.seen), store.engine) == (b"x", 2, engine)


def test_a_virtual_hosted_endpoint_has_the_bucket_in_its_name(s3, monkeypatch):
    with answering(lambda _: (200, b"", FILE)) as server:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, server.url)
        store = s3.open(
            f"s3://{BUCKET}", storage={"endpoint": "http://s3.localhost", "addressing_style": "virtual"}
        )
        store.put("key", b"x")
        put(store, {"key": b"x"})
    assert [path for path, _ in server.seen] == [f"http://{BUCKET}.s3.localhost/key"] * 2


ELSEWHERE = {"AWS_ENDPOINT_URL": "http://localhost:1"}


@pytest.mark.parametrize(
    ("bucket", "settings", "address"),
    [
        ("bkt", {}, "https://bkt.s3.amazonaws.com"),
        ("a.b", {"region": "eu-west-1"}, "https://s3.eu-west-1.amazonaws.com/a.b"),
        ("bkt", {"AWS_REGION": "cn-north-1"}, "https://bkt.s3.cn-north-1.amazonaws.com.cn"),
        ("bkt", {"AWS_DEFAULT_REGION": "us-iso-east-1"}, "https://bkt.s3.us-iso-east-1.c2s.ic.gov"),
        ("bkt", {"region": "eusc-de-east-1"}, "https://bkt.s3.eusc-de-east-1.amazonaws.eu"),
        ("bkt", {"AWS_USE_FIPS_ENDPOINT": "true"}, "https://bkt.s3-fips.us-east-1.amazonaws.com"),
        ("bkt", {"AWS_USE_DUALSTACK_ENDPOINT": "true"}, "https://bkt.s3.dualstack.us-east-1.amazonaws.com"),
        ("bkt", ELSEWHERE, "http://localhost:1/bkt"),
        ("bkt", ELSEWHERE | {"AWS_ENDPOINT_URL_S3": "http://localhost:2"}, "http://localhost:2/bkt"),
        ("bkt", ELSEWHERE | {"endpoint": "http://localhost:3/"}, "http://localhost:3/bkt"),
        (
            "bkt",
            ELSEWHERE | {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            "https://bkt.s3.amazonaws.com",
        ),
    ],
)
def test_array_data_goes_to_botocores_address(monkeypatch, bucket, settings, address):
    """Opening an engine sends nothing."""
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name, value in ({"AWS_DEFAULT_REGION": "us-east-1"} | settings).items():
        monkeypatch.setenv(name, value) if name.isupper() else None
    storage = {name: value for name, value in settings.items() if name.islower()}
    engine = open_store(f"s3://{bucket}", Options(storage=storage)).client._open_engine(
        Keys("a", "b", None, "env")
    )
    assert address in engine.store.config.values()


@pytest.mark.parametrize("engine", ["obstore", "tensorstore"])
def test_s3_express_gets_a_session_and_signs_with_it(s3, engine):
    keys = "<AccessKeyId>id</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
    session = f"<CreateSessionResult><Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration>"

    def answer(exchange):
        signature = exchange.headers["Authorization"]
        if "?session" in exchange.path and f"={ACCESS_KEY}/" in signature:
            return 200, f"{session}</Credentials></CreateSessionResult>".encode()
        right = (
            "=id/" in signature and "/s3express/" in signature and exchange.headers["x-amz-s3session-token"]
        )
        return 200 if right else 403, b"", FILE

    with answering(answer) as server:
        store = s3.open("s3://b--use1-az4--x-s3", engine=engine, storage={"endpoint": server.url})
        store.put("small", b"x")
        put(store, {"array": b"x"})
    assert store.engine == "botocore"
    assert [path.rpartition("/")[2] for path, _ in server.seen if "session" not in path] == ["small", "array"]


@pytest.mark.parametrize("engine", ["obstore", "tensorstore"])
def test_the_requester_pays_for_every_request(s3, engine):
    s3.proxy.answer = lambda seen: not seen.headers["x-amz-request-payer"] and (403, b"")
    assert_refused(s3.open().list, "403")
    store = s3.open(engine=engine, storage={"requester_pays": True})
    assert_works(store)
    assert store.duplicate([("key", "copy")], lambda: None) == [True]
    store.delete(["key", "copy"], ordered=False)


@pytest.mark.parametrize("engine", ["obstore", "tensorstore"])
def test_on_gcs_a_project_pays_for_every_request(gcs, engine):
    assert_works(gcs.open(engine=engine, storage={"user_project": "lab"}))
    assert all(
        "userProject=lab" in each.path or each.headers["x-goog-user-project"] for each in gcs.proxy.requests
    )


def test_anonymous_gcs_sends_no_token(gcs):
    put(gcs.open(), {"key": b"x"})
    gcs.proxy.requests.clear()
    store, job = gcs.open(storage={"anonymous": True}), checked_read("key", b"x")
    run(store, [job])
    assert (filled(job), store.list()) == (b"x", ["key"])
    assert not any("Authorization" in request.headers for request in gcs.proxy.requests)


@pytest.fixture
def google(gcs, no_rest, monkeypatch, tmp_path):
    """A token server, whose `use` makes a file the default credentials. It fails while `failures` last."""

    def answer(exchange):
        server.failures -= 1
        reply = {"access_token": f"{exchange.path[1:]}-{server.turn}", "expires_in": server.life}
        return 200 if server.failures < 0 else 400, json.dumps(reply).encode()

    def use(kind, **more):
        (tmp_path / "subject").write_text("from another cloud")
        federated = {"audience": "pool", "subject_token_type": "jwt", "token_url": f"{server.url}/federated"}
        federated["credential_source"] = {"file": str(tmp_path / "subject")}
        (tmp_path / "default.json").write_text(json.dumps({"type": kind, **federated, **more}))

    monkeypatch.delenv("GOOGLE_AUTH_TOKEN_FOR_TESTING")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "default.json"))
    with answering(answer) as server:
        server.use, server.failures, server.turn, server.life = use, 0, 1, 3600
        yield server


def tokens(gcs):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in gcs.proxy.requests]


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_an_identity_that_tensorstore_cannot_read_makes_every_request(gcs, google, kind, monkeypatch):
    def refresh(credentials, request):  # google-auth impersonates only through Google's own server
        credentials.token = requests.post(f"{google.url}/federated").json()["access_token"]
        credentials.expiry = datetime(2999, 1, 1)

    monkeypatch.setattr("google.auth.impersonated_credentials.Credentials.refresh", refresh)
    user = {"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"}
    url = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@b:generateAccessToken"
    more = {"source_credentials": user, "service_account_impersonation_url": url}
    google.use(kind, **more if "impersonated" in kind else {})
    google.failures = kind == "external_account"
    for name in "ab":
        assert jaxckpt.save(f"{gcs.url}/{name}", np.arange(3)).engine == "obstore"
    assert jaxckpt.load(f"{gcs.url}/b").tolist() == [0, 1, 2]
    assert set(tokens(gcs)) == {"federated-1"} and len(google.seen) == 1 + (kind == "external_account")


def test_a_token_is_refreshed_during_an_upload_in_parts(gcs, google):
    def parts():
        yield from [noise(5 * BLOCK)] * 4
        google.turn = 2

    google.use("external_account")
    google.life = 1
    assert gcs.open(memory_limit=120 * BLOCK).create("file", parts())
    assert (tokens(gcs)[2], tokens(gcs)[-1]) == ("federated-1", "federated-2")


def test_a_token_that_is_denied_is_replaced(gcs, google):
    google.use("external_account")
    assert_works(gcs.open())
    google.turn = 2
    gcs.proxy.answer = lambda seen: seen.headers["Authorization"].endswith("-1") and (401, b"")
    assert_works(gcs.open())


def test_a_private_key_is_left_to_tensorstore_and_a_broken_file_is_named(gcs, google, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    store = gcs.open(storage={"retries": 1})
    assert_refused(store.list, r"default\.json")
    google.use(
        "service_account",
        private_key=key.decode(),
        client_email="me@localhost",
        token_uri=f"{google.url}/key",
    )
    assert store.list() == [] and tokens(gcs) == ["key-1"]
    # tensorstore is not opened, since it would ask Google's own server for its token.
    assert store.client.credentials.use(lambda token: token.tensorstore_finds_it)


def test_azure_takes_separate_variables_and_reports_a_wrong_key(azure, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", ACCOUNT_KEY)
    storage = {"account": ACCOUNT, "endpoint": f"{azure.proxy.url}/{ACCOUNT}"}
    assert_works(azure.open(storage=storage))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    assert_refused(azure.open(storage=storage).list, "credentials")


def test_an_azure_identity_is_kept_and_its_server_may_fail_at_first(azure, monkeypatch):
    def answer(exchange):
        token = {"access_token": "granted", "expires_on": str(2**32), "expires_in": "3600"}
        return 200 if len(metadata.seen) > 1 else 500, json.dumps(token).encode()

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    azure.proxy.answer = lambda seen: (
        201 if seen.headers["Authorization"] == "Bearer granted" else 403,
        b"",
        FILE,
    )
    with answering(answer) as metadata:
        for name in ("IDENTITY_ENDPOINT", "AZURE_MSI_ENDPOINT"):
            monkeypatch.setenv(name, metadata.url)
        for _ in range(2):
            put(azure.open(storage={"account": ACCOUNT, "endpoint": azure.proxy.url}), {"key": b"x"})
    assert len(metadata.seen) == 2


@pytest.mark.parametrize("secret", ["nothing", "headers", "password", "query"])
def test_redirects_are_followed_and_secrets_stay_with_their_host(web, secret):
    (web.files.root / "key").write_bytes(b"weights")

    def onward(exchange):
        if exchange.path == "/first":
            return 307, b"", [("Location", "/second")]
        return 302, b"", [("Location", f"{web.url}/key")]

    with (
        answering(onward) as other,
        answering(lambda _: (302, b"", [("Location", f"{other.url}/first")])) as hub,
    ):
        url = hub.url.replace("://", "://me:secret@") if secret == "password" else hub.url
        headers = {"Authorization": "secret", "X-Key": "secret"} if secret == "headers" else {}
        store = web.open(url + "/key" + "?t=secret" * (secret == "query"), storage={"headers": headers})
        job = checked_read("", b"eig", 1)
        run(store, [job])
        assert (filled(job), store.size(""), store.read("")) == (b"eig", 7, b"weights")
    shown = [*other.seen, *((request.path, request.headers) for request in web.proxy.requests)]
    assert not any("secret" in f"{path}{headers}" or "Authorization" in headers for path, headers in shown)
    assert all(("Authorization" in each) == (secret in ("headers", "password")) for _, each in hub.seen)


def test_a_presigned_url_is_read_and_never_shown(s3):
    import botocore.config
    import botocore.session

    put(s3.open(), {"a b+é": b"weights"})
    client = botocore.session.Session().create_client(
        "s3", config=botocore.config.Config(signature_version="s3v4")
    )
    key = f"{s3.url.rpartition('/')[2]}/a b+é"
    store = s3.open(client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key}))
    assert (store.size(""), store.read("", 1, 4), store.exists("")) == (7, b"eig", True)
    with pytest.raises(StorageError) as caught:
        store.read("manifest.msgpack")
    assert caught.value.errno == errno.EACCES and "X-Amz" not in str(caught.value)


@pytest.mark.parametrize("secret", ["password", "query"])
def test_a_urls_secret_reaches_every_file_on_its_host_and_no_message(web, secret, caplog):
    root, tree = web.files.root, {"params": {"w": np.arange(3)}}
    with jaxckpt.CheckpointManager(root / "run") as manager:
        manager.save(7, tree)
    safetensors.numpy.save_file({"w": np.arange(3)}, root / "shard.safetensors")
    (root / "model.safetensors.index.json").write_text('{"weight_map": {"w": "shard.safetensors"}}')

    def url(path):
        if secret == "query":
            return f"{web.url}/{path}?sig=hush"
        return f"{web.url.replace('://', '://me:hush@')}/{path}"

    caplog.set_level(logging.DEBUG, "jaxckpt")
    for path in ("model.safetensors.index.json", "run/7/params"):
        assert jaxckpt.load(url(path))["w"].tolist() == [0, 1, 2]
    with jaxckpt.CheckpointManager(url("run")) as manager:
        assert manager.load(7)["params"]["w"].tolist() == [0, 1, 2]
        assert jaxckpt.load(manager.path(7), select="params")["params"]["w"][2] == 2
        shown = [repr(manager), repr(jaxckpt.inspect(url("run/7")))]
    for wrong in ("run/7/nothing", "run/7/manifest.msgpack", "nothing"):
        with pytest.raises(jaxckpt.CheckpointError) as caught:
            jaxckpt.load(url(wrong))
        shown.append(f"{caught.value} {vars(caught.value)}")
    assert all("sig=hush" in each.path or each.headers["Authorization"] for each in web.proxy.requests)
    assert "hush" not in f"{shown}{caplog.text}"
