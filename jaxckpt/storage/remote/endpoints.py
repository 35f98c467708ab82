"""From a URL, `Options.storage` and the environment to the address and settings of a bucket or server."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from jaxckpt.options import Options
from jaxckpt.reporting.text import printable
from jaxckpt.runtime.workers import usable_cores
from jaxckpt.storage.remote import aws

_COMMON = ("retries", "ca_bundle")
_SETTINGS = {
    "s3": ("endpoint", "region", "profile", "anonymous", "addressing_style", "requester_pays", "tensorstore"),
    "gs": ("anonymous", "tensorstore"),
    "az": ("account", "endpoint", "anonymous"),
    "http": ("headers", "tensorstore"),
}
_TYPES = {
    "anonymous": bool,
    "requester_pays": bool,
    "retries": int,
    "headers": Mapping,
    "tensorstore": Mapping,
}


@dataclass(frozen=True)
class Endpoint:
    """A whole bucket or server."""

    kind: str  # "s3", "gs", "az" or "http"
    url: str  # free of credentials
    settings: dict[str, Any] = field(repr=False)  # with what the environment adds, and none that is None
    threads: int
    timeout: float

    @property
    def bucket(self) -> str:
        return self.url.partition("://")[2]


def parse_url(scheme: str, rest: str, options: Options) -> tuple[Endpoint, str]:
    """The bucket or server that `scheme://rest` names, and the path within it."""
    kind = scheme if scheme in _SETTINGS else "http"
    settings = _checked(options.storage or {}, kind, scheme)
    if kind == "http":
        host, path, settings = _http(f"{scheme}://{rest}", settings)
    else:
        host, _, path = rest.partition("/")  # as in the clouds' own tools, nothing in it is an escape
    if not host or "@" in host:
        raise ValueError(
            f"{scheme}:// must be followed by the name of a bucket or server alone, as in {scheme}://name/path."
        )
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError(f'A URL cannot have ".." in its path: {printable(path)}')
    if bundle := os.environ.get("TENSORSTORE_CA_BUNDLE"):
        settings.setdefault("ca_bundle", bundle)
    found = aws.settings(settings) if kind == "s3" else _azure(settings) if kind == "az" else settings
    if kind == "gs":
        found["endpoint"] = os.environ.get("TENSORSTORE_GCS_HTTP_URL")
    settings = {name: value for name, value in found.items() if value not in (None, "")}
    if "endpoint" in settings:
        if kind != "gs" and not settings["endpoint"].startswith(("http://", "https://")):
            raise ValueError(f"The endpoint of {scheme}:// must start with http:// or https://.")
        settings["endpoint"] = settings["endpoint"].rstrip("/")
    # One connection carries about 90 MB/s, so 100 Gbit/s takes 140. Such hosts also have many cores.
    threads = options.threads or min(max(2 * usable_cores(), 32), 160)
    return Endpoint(kind, f"{scheme}://{host}", settings, threads, options.timeout), "/".join(names)


def _checked(storage: Mapping[str, Any], kind: str, scheme: str) -> dict[str, Any]:
    """The settings. Those for another scheme are ignored, since a conversion may use two."""
    ours = (*_SETTINGS[kind], *_COMMON)
    for name in storage:
        if not any(name in names for names in (_COMMON, *_SETTINGS.values())):
            raise ValueError(
                f"Options.storage has no setting {name!r}. For {scheme}:// there are: "
                f"{', '.join(ours)}. Credentials come from the environment or a profile."
            )
    if kind == "gs" and "endpoint" in storage:  # ignoring this one would send data to the wrong place
        raise ValueError("The endpoint of gs:// is not a setting. Set TENSORSTORE_GCS_HTTP_URL instead.")
    settings = {name: value for name, value in storage.items() if value is not None}
    for name, value in settings.items():
        wanted = _TYPES.get(name, str)
        if not isinstance(value, wanted):
            raise ValueError(
                f"Options.storage[{name!r}] must be {wanted.__name__}, not {type(value).__name__}."
            )
    if settings.get("retries", 1) < 1:
        raise ValueError("Options.storage['retries'] must be at least 1.")
    if settings.get("addressing_style", "auto") not in ("auto", "path", "virtual"):
        raise ValueError('Options.storage["addressing_style"] must be "auto", "path" or "virtual".')
    return {name: value for name, value in settings.items() if name in ours}


def _azure(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the variables of Azure's own tools. obstore reads the others."""
    env = os.environ.get
    pairs = (part.partition("=") for part in env("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    given = {name.strip().lower(): value for name, _, value in pairs}
    if settings.get("account", given.get("accountname")) != given.get("accountname"):
        given = {}
    endpoint = given.get("blobendpoint") or env("AZURE_STORAGE_ENDPOINT") or env("AZURE_ENDPOINT")
    if not endpoint and "endpointsuffix" in given:
        endpoint = f"https://{given.get('accountname')}.blob.{given['endpointsuffix']}"
    found = {
        "account": given.get("accountname")
        or env("AZURE_STORAGE_ACCOUNT_NAME")
        or env("AZURE_STORAGE_ACCOUNT"),
        "endpoint": endpoint,
        "key": given.get("accountkey") or env("AZURE_STORAGE_KEY"),
        "sas": given.get("sharedaccesssignature"),
    } | settings
    if not found["account"] and endpoint:
        found["account"] = urlsplit(endpoint).netloc.partition(".")[0]
    if not found["account"] and not env("AZURE_STORAGE_USE_EMULATOR"):
        raise ValueError(
            "az:// needs the name of the storage account. Set AZURE_STORAGE_ACCOUNT_NAME or "
            'AZURE_STORAGE_CONNECTION_STRING, or pass Options(storage={"account": ...}).'
        )
    return found


def _http(url: str, settings: dict[str, Any]) -> tuple[str, str, dict[str, Any]]:
    parts = urlsplit(url, allow_fragments=False)
    user, _, host = parts.netloc.rpartition("@")
    headers = {name: str(value) for name, value in settings.get("headers", {}).items()}
    if user:
        secret = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        headers.setdefault("Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}")
    return host, unquote(parts.path), settings | {"headers": headers, "query": parts.query}
