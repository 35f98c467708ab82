"""The client of S3: botocore, which finds credentials and addresses as the `aws` command does."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxckpt.runtime.streaming import stream
from jaxckpt.runtime.workers import Workers
from jaxckpt.storage.base import Entry
from jaxckpt.storage.driver import refuse_fork
from jaxckpt.storage.remote.client import ABSENT, Bucket, Page
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.engines import Engine, Obstore, Tensorstore
from jaxckpt.storage.remote.errors import RequestError, status_error
from jaxckpt.storage.remote.retries import Credentials, RetryClock, T, likely_size, threaded
from jaxckpt.storage.remote.web import range_header

LARGEST_COPY = 2**30  # of one request. S3 allows 5 GiB, but parts go in parallel
# botocore's names for the sources of credentials that tensorstore can read too, and tensorstore's.
_SOURCES = {"env": "environment", "shared-credentials-file": "profile", "iam-role": "imds"}


class Keys(NamedTuple):
    access_key_id: str
    secret_access_key: str
    token: str | None
    source: str


class S3Client(Bucket):
    bulk, checks_conditions = 1000, False

    def __init__(self, endpoint: Endpoint) -> None:
        identity = endpoint.profile, endpoint.region, endpoint.environment, os.getpid()
        super().__init__(endpoint, _credentials(*identity))
        self._botocore = functools.lru_cache(maxsize=1)(self._open_botocore)

    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        size, span = likely_size(start, stop), range_header(start, stop)
        reply = self._ask("get_object", clock, size, Key=path, **span)
        if "ContentRange" not in reply:
            return reply["Body"][start:stop], Entry(len(reply["Body"]), reply.get("ETag"))
        return reply["Body"], Entry(int(reply["ContentRange"].rpartition("/")[2]), reply.get("ETag"))

    def put(self, path: str, data: bytes, tag: str | None, clock: RetryClock) -> Any:
        condition = {} if tag is None else {"IfNoneMatch": "*"} if tag == ABSENT else {"IfMatch": tag}
        return self._ask("put_object", clock, len(data), Key=path, Body=data, **condition).get("ETag")

    def upload(self, path: str, parts: Iterable[bytes], new: bool, threads: int, clock: RetryClock) -> None:
        def send(data: bytes, **part: Any) -> Any:
            return self._ask("upload_part", clock, len(data), Body=data, **part)

        self._in_parts(path, send, parts, threads, clock, **{"IfNoneMatch": "*"} if new else {})

    def copy(self, path: str, new_path: str, clock: RetryClock) -> None:
        source, size = {"Bucket": self.endpoint.bucket, "Key": path}, self.stat(path, clock).size or 0
        step = max(LARGEST_COPY, size // 9_999)

        def send(start: int, **part: Any) -> Any:
            part |= {"CopySource": source, "CopySourceRange": f"bytes={start}-{min(start + step, size) - 1}"}
            return self._ask("upload_part_copy", clock, step, **part)["CopyPartResult"]

        if size <= step:
            self._ask("copy_object", clock, size, Key=new_path, CopySource=source)
        else:
            self._in_parts(new_path, send, range(0, size, step), 8, clock)

    def page(self, prefix: str, delimiter: str, token: Any, clock: RetryClock) -> Page:
        query = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        page = self._ask("list_objects_v2", clock, **{name: value for name, value in query.items() if value})
        entries = {file["Key"]: Entry(file["Size"], file.get("ETag")) for file in page.get("Contents", ())}
        entries |= {folder["Prefix"]: Entry() for folder in page.get("CommonPrefixes", ())}
        return entries, page.get("NextContinuationToken")

    def delete(self, path: str, tag: str | None, clock: RetryClock) -> None:
        try:
            self._ask("delete_object", clock, 0, Key=path, **({"IfMatch": tag} if tag else {}))
        except RequestError as error:
            if not tag or error.status not in (400, 501):  # from a server that knows no such condition
                raise
            self.delete(path, None, clock)

    def delete_all(self, paths: Sequence[str], clock: RetryClock) -> bool:
        files = {"Objects": [{"Key": path} for path in paths], "Quiet": True}
        return not self._ask("delete_objects", clock, 2**14 * len(paths), Delete=files).get("Errors")

    def move(self, request: Callable[[Engine], T], clock: RetryClock) -> T:
        try:
            return super().move(request, clock)
        except RequestError as error:
            if error.status not in (301, 400):
                raise
        # The region may be wrong. botocore learns the right one, even if its own request is then denied.
        with contextlib.suppress(RequestError):
            self.get("absent", 0, 1, clock)
        self._engine.cache_clear()
        return super().move(request, clock)

    def _in_parts(
        self, path: str, send: Callable[..., Any], parts: Any, threads: int, clock: RetryClock, **end: Any
    ) -> None:
        upload = {"Key": path, "UploadId": self._ask("create_multipart_upload", clock, Key=path)["UploadId"]}

        def numbered(number: int, part: Any) -> dict[str, Any]:
            return {"PartNumber": number, "ETag": send(part, PartNumber=number, **upload)["ETag"]}

        try:
            with contextlib.closing(Workers(threads)) as workers:
                each = ((part, 1) for part in enumerate(parts, 1))
                started = stream(each, lambda part: workers.submit(numbered, *part), threads)
                sent = [part.result() for part in started]
            joined = 2**25 * len(sent)  # it can take minutes, and some servers refuse a second copy of it
            end |= {"MultipartUpload": {"Parts": sent}, **upload}
            self._ask("complete_multipart_upload", clock, joined, **end)
        except BaseException:
            with contextlib.suppress(RequestError):
                self._ask("abort_multipart_upload", clock, **upload)
            raise

    def _ask(self, operation: str, clock: RetryClock, nbytes: int = 0, **arguments: Any) -> Any:
        refuse_fork(self.endpoint.url, "botocore")
        arguments |= {"RequestPayer": "requester"} if self.endpoint.requester_pays else {}

        def request(client: Any) -> Any:
            reply = getattr(client, operation)(Bucket=self.endpoint.bucket, **arguments)
            return reply | {"Body": reply["Body"].read()} if "Body" in reply else reply

        def signed(keys: Keys | None) -> Any:
            with _translating():
                with self._opening:
                    client, _ = self._botocore(keys)
                return clock.wait(lambda: threaded(request, client), operation, nbytes)

        return clock.retrying(signed)

    def _open_botocore(self, keys: Keys | None) -> tuple[Any, str | None]:
        """A client, and the CA bundle that it was given."""
        import botocore.config

        endpoint, session = self.endpoint, _session(self.endpoint.profile, self.endpoint.region)
        if keys:
            session.set_credentials(*keys[:3])
        # Most of a listing's CPU time would go to parsing dates.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        config = botocore.config.Config(
            signature_version=None if keys else botocore.UNSIGNED,
            s3={"addressing_style": endpoint.addressing_style} if endpoint.addressing_style else None,
            retries={"total_max_attempts": 1},
            read_timeout=min(2 * endpoint.timeout, 10**6),
            max_pool_connections=2 * endpoint.threads,
            response_checksum_validation="when_required",
        )
        bundle = endpoint.ca_bundle or session.get_config_variable("ca_bundle")
        verify = bundle or endpoint.authorities
        client = session.create_client("s3", endpoint_url=endpoint.endpoint, verify=verify, config=config)
        client.meta.events.register_last("before-call.s3", _plainly)
        client.meta.events.register("before-sign.s3.ListObjects", _Located.stop)
        return client, bundle

    def _open_engine(self, keys: Keys | None) -> Engine:
        endpoint = self.endpoint
        with _translating():
            client, bundle = self._botocore(keys)
            try:
                client.list_objects(Bucket=endpoint.bucket)
            except _Located as located:
                address, region = located.args
        source = _SOURCES.get(keys.source) if keys else "anonymous"
        server, _, last = address.rpartition("/")
        usual = address.replace(f".s3.{region}.", ".s3.") == f"https://{endpoint.bucket}.s3.amazonaws.com"
        # tensorstore forms only these two kinds of address, and misspells the header of requester-pays.
        able = (usual or last == endpoint.bucket) and not endpoint.requester_pays
        if endpoint.engine == "tensorstore" and source and able:
            profile = {"profile": endpoint.profile} if source == "profile" and endpoint.profile else {}
            spec = {"aws_credentials": {"type": source, **profile}} | ({} if usual else {"endpoint": server})
            return Tensorstore(endpoint, "s3", aws_region=region, **spec)
        config = {
            "aws_endpoint_url_s3": address,
            "virtual_hosted_style_request": True,  # which only means that the address names the bucket
            "region": region,
            "request_payer": endpoint.requester_pays,
            "unsigned_payload": address.startswith("https://"),  # for a fifth of the CPU time
            "skip_signature": not keys,
            "credential_provider": keys and (lambda: keys._asdict() | {"expires_at": None}),
        }
        if client.meta.config.request_checksum_calculation != "when_required":
            config["checksum_algorithm"] = "CRC64NVME"
        return Obstore("S3Store", endpoint, {"ca_bundle": bundle}, **config)


class _Located(Exception):
    """Stops a request that is made only to learn its address, and the region to sign for."""

    @classmethod
    def stop(cls, request: Any, region_name: str, **_: Any) -> NoReturn:
        region = request.context.get("signing", {}).get("region", region_name)
        raise cls(request.url.partition("?")[0].rstrip("/"), region)


def _plainly(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """Save a round trip, and send the checksum in a header, since not every server reads a trailer."""
    params["headers"].pop("Expect", None)
    if algorithm := context.get("checksum", {}).get("request_algorithm"):
        algorithm["in"] = "header"


def _session(profile: str | None, region: str | None) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _loader())
    if region := region or os.environ.get("AWS_REGION"):  # which the `aws` command reads, and botocore not
        session.set_config_variable("region", region)
    return session


@functools.cache
def _loader() -> Any:
    """Reading S3's description is most of the time that a new client takes."""
    import botocore.loaders

    return botocore.loaders.create_loader()


@functools.cache
def _credentials(profile: str | None, region: str | None, environment: object, process: int) -> Credentials:
    def find() -> Callable[[], Keys] | None:
        def current() -> Keys:
            keys = found.get_frozen_credentials()
            return Keys(keys.access_key, keys.secret_key, keys.token or None, found.method)

        return current if (found := _session(profile, region).get_credentials()) else None

    return Credentials(find)


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    from botocore import exceptions, parsers

    try:
        yield
    except exceptions.ClientError as error:
        status, said = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response.get("Error", {})
        raise status_error(status, f"{said.get('Code')} <Message>{said.get('Message') or ''}") from None
    except (exceptions.BotoCoreError, parsers.ResponseParserError, ValueError) as error:
        if isinstance(error, exceptions.SSLError) and re.search("certificate|No such file", str(error)):
            raise RequestError("certificate", "The server's certificate is not trusted") from None
        broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        passing = isinstance(error, (*broken, parsers.ResponseParserError))
        raise RequestError("network" if passing else "other", str(error)) from None
