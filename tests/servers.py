"""Loopback servers for the tests: MinIO, GCS and Azure emulators, a file server, and a proxy with faults.

The fixtures `s3`, `gcs`, `azure` and `web` each give an empty `Remote` behind a fresh proxy, and `bucket` is
each of the first two. They set the environment, so subprocesses reach the same place.
"""

import base64
import contextlib
import dataclasses
import email.utils
import hmac
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from jaxckpt.options import Options
from jaxckpt.storage.locate import open_store
from tests.needs import missing

HOST = "127.0.0.1"
BUCKET = "checkpoints"
ACCESS_KEY, SECRET_KEY = "test-user", "test-password"
ACCOUNT, ACCOUNT_KEY = "testaccount", base64.b64encode(SECRET_KEY.encode()).decode()


def pytest_configure():
    """No library may look for a cloud's metadata server, unless a test names a loopback one."""
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")


class Server(http.server.ThreadingHTTPServer):
    """Serves on a free port for the length of a `with`."""

    request_queue_size = 256
    _context = None

    def __init__(self, exchange):
        super().__init__((HOST, 0), exchange)
        self.url = f"http://{HOST}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def secure(self, folder):
        """Serve TLS from now on. Gives the file of the authority that vouches for it."""
        self._context, bundle = certificate(folder)
        self.url = self.url.replace("http:", "https:")
        return bundle

    def finish_request(self, request, client_address):
        if self._context is None:
            return super().finish_request(request, client_address)
        with self._context.wrap_socket(request, server_side=True) as stream:
            super().finish_request(stream, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):  # clients hang up on stalls
            super().handle_error(request, client_address)


class Exchange(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class FileServer(Server):
    """Serves the files below `root`. With `ranges` off it ignores the Range header, as simple servers do."""

    def __init__(self, root):
        super().__init__(FileExchange)
        self.root = Path(root)
        self.ranges = True


class FileExchange(Exchange):
    def do_GET(self):
        path = self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        if not path.is_file():
            return self.reply(404)
        data = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (wanted and self.server.ranges):
            return self.reply(200, data)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        if first >= len(data):
            return self.reply(416, headers=[("Content-Range", f"bytes */{len(data)}")])
        self.reply(206, data[first : last + 1], [("Content-Range", f"bytes {first}-{last}/{len(data)}")])

    do_HEAD = do_GET


@dataclasses.dataclass
class Fault:
    kind: int | str
    methods: tuple[str, ...]
    path: str
    times: float
    fired: threading.Event = dataclasses.field(default_factory=threading.Event)


@dataclasses.dataclass
class Seen:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes = b""  # only until it is forwarded
    port: int = 0  # the client's, which tells its connections apart
    received: int = 0  # bytes in the reply's body
    answered: threading.Event = dataclasses.field(default_factory=threading.Event)  # by the upstream


class Proxy(Server):
    """Forwards to `upstream`, records `requests`, and waits `delay` seconds before each.

    If `answer` returns a status and a body for a request, that is the reply instead.
    """

    def __init__(self, upstream):
        super().__init__(ProxyExchange)
        self.upstream = urlsplit(upstream).netloc
        self.requests = []
        self.delay = 0
        self.answer = lambda seen: None
        self.released = threading.Event()
        self._faults = []
        self._lock = threading.Lock()

    def inject(self, kind, *, methods=(), path="", times=float("inf")):
        """Spoil the next `times` requests that have one of `methods`, and `path` in their URL.

        `kind` is a status to answer with, "reset" (before forwarding), "lose reply" (a reset after it),
        "cut" (a reset halfway through the reply), or "hold" (forward only after `release`).
        """
        self._faults.append(Fault(kind, methods, path, times))
        return self._faults[-1]

    def release(self):
        """Forward what is held, and inject no more."""
        self._faults.clear()
        self.released.set()

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                method = not fault.methods or request.method in fault.methods
                if fault.times > 0 and method and fault.path in request.path:
                    fault.times -= 1
                    fault.fired.set()
                    return fault.kind
        return None

    def ask(self, method, path, body=b"", headers=()):
        """The upstream's status, body and headers."""
        with contextlib.closing(http.client.HTTPConnection(self.upstream, timeout=60)) as upstream:
            upstream.request(method, path, body or None, dict(headers))
            response = upstream.getresponse()
            dropped = ("connection", "transfer-encoding")
            kept = [pair for pair in response.getheaders() if pair[0].lower() not in dropped]
            return response.status, response.read(), kept

    def __exit__(self, *_):
        self.release()
        super().__exit__()


class GcsProxy(Proxy):
    """Adds what the emulator lacks: conditions, and the uploads and headers of the XML API for obstore."""

    changing = threading.Lock()

    def ask(self, method, path, body=b"", headers=()):
        url = urlsplit(path)
        if xml := re.fullmatch("/(?!storage/|upload/|batch/|download/)([^/]+)/(.+)", url.path):
            bucket, name = unquote(xml[1]), xml[2]
            path = f"/download/storage/v1/b/{bucket}/o/{name}?alt=media"
            if method == "PUT":
                method, path = "POST", f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}"
            status, data, kept = super().ask(method, path, body, headers)
            return (
                status,
                data,
                [*kept, ("ETag", '"1"'), ("Last-Modified", email.utils.formatdate(usegmt=True))],
            )
        query = dict(parse_qsl(url.query))
        if "ifGenerationMatch" not in query:
            return super().ask(method, path, body, headers)
        name = f"/{quote(query['name'], safe='')}" if "name" in query else ""
        with self.changing:
            status, found, _ = super().ask("GET", url.path.removeprefix("/upload") + name)
            if query["ifGenerationMatch"] != (json.loads(found)["generation"] if status == 200 else "0"):
                return 404 if method == "DELETE" and status == 404 else 412, b"", []
            return super().ask(method, path, body, headers)


class ProxyExchange(Exchange):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = Seen(self.command, unquote(self.path), self.headers, body, self.client_address[1])
        fault = self.server.admit(seen)
        answer, seen.body = self.server.answer(seen), b""
        time.sleep(self.server.delay)
        if isinstance(fault, int):
            return self.reply(fault, b'{"error": {"code": %d}}' % fault)  # the form that GCS gives
        if answer:
            return self.reply(*answer)
        if fault == "reset":
            return self.reset()
        if fault == "hold":
            self.server.released.wait()
        # The Host header passes unchanged, since it is signed.
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        status, data, headers = self.server.ask(self.command, self.path, body, headers)
        seen.received = len(data)
        seen.answered.set()
        if fault != "lose reply":
            self.reply(status, data[: len(data) // 2] if fault == "cut" else data, headers)
        if fault in ("lose reply", "cut"):
            self.reset()

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@dataclasses.dataclass
class Remote:
    url: str  # of an empty folder
    proxy: Proxy  # which every request passes through
    files: FileServer | None = None  # for `web`, whose folder is `files.root`
    engine: str = "auto"

    def open(self, url=None, **options):
        return open_store(url or self.url, Options(**{"engine": self.engine} | options))


def certificate(folder):
    """A TLS context for a server on loopback, and the file of the new authority that vouches for it."""
    import trustme  # not at the top, since the GPU tests do without it

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(context)
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return context, folder / "authority.pem"


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def find_tool(name, folder):
    in_checkout = Path(__file__).parent.parent / ".tools" / folder
    return shutil.which(name) or shutil.which(name, path=str(in_checkout))


def find_minio():
    return find_tool("minio", "minio/bin")


def s3_environment(endpoint):
    """Dummy credentials for the server at `endpoint`, and no way to find real ones."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_SESSION_TOKEN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": HOST,
    }


def gcs_environment(endpoint):
    return {"TENSORSTORE_GCS_HTTP_URL": endpoint, "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test", "no_proxy": HOST}


def azure_environment(endpoint):
    parts = {"AccountName": ACCOUNT, "AccountKey": ACCOUNT_KEY, "BlobEndpoint": f"{endpoint}/{ACCOUNT}"}
    return {"AZURE_STORAGE_CONNECTION_STRING": ";".join(map("=".join, parts.items())), "no_proxy": HOST}


@contextlib.contextmanager
def running(command, port, health, log, environment):
    """Run a server, and give its URL once it answers at the path `health`, or listens if that is None."""
    if shutil.which("setpriv"):  # so that it ends even if the tests are killed
        command = ["setpriv", "--pdeathsig", "KILL", *command]
    with open(log, "wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, cwd=log.parent)
    try:
        deadline = time.monotonic() + 60
        while not answers(port, health):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield f"http://{HOST}:{port}"
    finally:
        process.kill()
        process.wait()


def answers(port, path):
    connection = http.client.HTTPConnection(HOST, port, timeout=5)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        if path is None:
            connection.connect()
            return True
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def running_minio(program, folder):
    """A context in which MinIO serves `BUCKET` from `folder`. It gives the endpoint."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    port = free_port()
    environment = {
        "HOME": str(folder),
        "PATH": os.environ.get("PATH", ""),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [program, "server", "--quiet", "--address", f"{HOST}:{port}", str(folder / "data")]
    return running(command, port, "/minio/health/cluster", folder / "log", environment)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint of a MinIO server."""
    program = find_minio()
    if program is None:
        missing("MinIO", "run `micromamba create -p .tools/minio -c conda-forge minio-server`")
    folder = tmp_path_factory.mktemp("minio")
    with running_minio(program, folder) as endpoint:
        yield endpoint
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    """The endpoint of a GCS emulator. It ignores credentials, and stores no empty file."""
    port = free_port()
    # Its own backlog of 5 connections would make parallel clients wait a second for TCP to try again.
    script = (
        "import socketserver; socketserver.TCPServer.request_queue_size = 256\n"
        "from gcp_storage_emulator.server import create_server\n"
        f"create_server({HOST!r}, {port}, in_memory=True, default_bucket={BUCKET!r}).run()"
    )
    log = tmp_path_factory.mktemp("gcs") / "log"
    with running([sys.executable, "-c", script], port, "/", log, os.environ) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The endpoint of Azure's emulator, which has the container `BUCKET`."""
    program = find_tool("azurite-blob", "azurite/node_modules/.bin")
    if program is None:
        missing("Azurite", "run `make azurite`")
    port, folder = free_port(), tmp_path_factory.mktemp("azurite")
    command = [program, "--blobHost", HOST, "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    environment = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}",
    }
    with running(command, port, None, folder / "log", environment) as endpoint:
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}"]
        signature = hmac.digest(
            SECRET_KEY.encode(), "\n".join([*lines, "restype:container"]).encode(), "sha256"
        )
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
            connection.request("PUT", f"/{ACCOUNT}/{BUCKET}?restype=container", headers=headers)
            assert connection.getresponse().status == 201
        yield endpoint


@contextlib.contextmanager
def proxied(upstream, environment, monkeypatch, kind=Proxy):
    # Tests count and hold requests, so none is sent again only because this machine is busy.
    monkeypatch.setattr("jaxckpt.storage.remote.retries.LEAST_PATIENCE", 60)
    with kind(upstream) as proxy:
        for name, value in environment(proxy.url).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def s3(minio, monkeypatch):
    with proxied(minio, s3_environment, monkeypatch) as proxy:
        yield Remote(f"s3://{BUCKET}/{uuid.uuid4().hex}", proxy)


@pytest.fixture
def gcs(gcs_emulator, monkeypatch):
    with proxied(gcs_emulator, gcs_environment, monkeypatch, GcsProxy) as proxy:
        yield Remote(f"gs://{BUCKET}/{uuid.uuid4().hex}", proxy)


@pytest.fixture
def azure(azurite, monkeypatch):
    with proxied(azurite, azure_environment, monkeypatch) as proxy:
        yield Remote(f"az://{BUCKET}/{uuid.uuid4().hex}", proxy)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def web(tmp_path_factory, monkeypatch):
    files = FileServer(tmp_path_factory.mktemp("web"))
    with files, proxied(files.url, lambda _: {"no_proxy": HOST}, monkeypatch) as proxy:
        yield Remote(proxy.url, proxy, files)
