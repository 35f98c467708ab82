"""From a URL, `Options.storage` and the environment to the address and settings of a bucket or server."""

from __future__ import annotations

import base64
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from jaxckpt.options import Options
from jaxckpt.reporting.text import printable
from jaxckpt.runtime.host import usable_cores

_BUCKETS = ("s3", "gs", "az")
_SETTINGS: dict[str, tuple[type, tuple[str, ...]]] = {
    "endpoint": (str, ("s3", "az")),
    "region": (str, ("s3",)),
    "profile": (str, ("s3",)),
    "addressing_style": (str, ("s3",)),
    "requester_pays": (bool, ("s3",)),
    "user_project": (str, ("gs",)),
    "account": (str, ("az",)),
    "anonymous": (bool, _BUCKETS),
    "conditional_writes": (bool, _BUCKETS),
    "headers": (Mapping, ("http",)),
    "ca_bundle": (str, (*_BUCKETS, "http")),
    "retries": (int, (*_BUCKETS, "http")),
}
_READ_BY_THE_LIBRARIES = re.compile(r"AWS_|AZURE_|GOOGLE_|GCE_|CLOUDSDK_|TENSORSTORE_|SSL_|HOME$|\w+_PROXY$")


@dataclass(frozen=True, repr=False)  # it may hold secrets
class Endpoint:
    """A whole bucket or server, and how to reach it. Equal ones share a client."""

    kind: str  # "s3", "gs", "az" or "http"
    url: str  # free of credentials
    engine: str
    threads: int
    timeout: float
    environment: frozenset[tuple[str, str]]
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    addressing_style: str | None = None
    requester_pays: bool = False
    user_project: str | None = None
    account: str | None = None
    anonymous: bool = False
    conditional_writes: bool = True
    headers: tuple[tuple[str, str], ...] = ()
    query: str = ""
    ca_bundle: str | None = None
    retries: int | None = None

    @property
    def bucket(self) -> str:
        return self.url.partition("://")[2]

    @property
    def authorities(self) -> str | None:
        """The file of certificates to trust. Python's libraries would pass over the system's."""
        return self.ca_bundle or ssl.get_default_verify_paths().cafile


def parse_url(scheme: str, rest: str, options: Options) -> tuple[Endpoint, str]:
    """The bucket or server that `scheme://rest` names, and the path within it."""
    kind = scheme if scheme in _BUCKETS else "http"
    settings = _checked(options.storage or {}, kind, scheme)
    if kind == "http":
        parts = urlsplit(f"{scheme}://{rest}", allow_fragments=False)
        (user, _, host), path = parts.netloc.rpartition("@"), unquote(parts.path)
        headers = {name: str(value) for name, value in settings.get("headers", {}).items()}
        if user:
            secret = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            headers.setdefault("Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}")
        settings |= {"headers": tuple(headers.items()), "query": parts.query}
    else:
        host, _, path = rest.partition("/")  # as in the clouds' own tools, nothing in it is an escape
    if not host or "@" in host:
        raise ValueError(
            f"{scheme}:// must be followed by the name of a bucket or server alone, as in {scheme}://name/path."
        )
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError(f'A URL cannot have ".." in its path: {printable(path)}')
    if bundle := settings.get("ca_bundle") or os.environ.get("TENSORSTORE_CA_BUNDLE"):
        settings["ca_bundle"] = os.path.expanduser(bundle)
    if kind == "az" and options.engine == "tensorstore":
        raise ValueError('tensorstore does not serve az://. Use engine="auto".')
    engine: str = options.engine
    if kind == "http":
        engine = "requests"
    elif kind == "s3" and host.endswith(("--x-s3", "--xa-s3")):
        engine = "botocore"  # for S3 Express, obstore would get its session from an address of its own
    elif engine == "auto":  # obstore refuses a name that holds a control character
        engine = "tensorstore" if kind == "gs" or (kind == "s3" and not path.isprintable()) else "obstore"
    # One connection carries about 90 MB/s, so 100 Gbit/s takes 140. Such hosts also have many cores.
    threads = options.threads or min(max(2 * usable_cores(), 32), 160)
    environment = frozenset(
        each for each in os.environ.items() if _READ_BY_THE_LIBRARIES.match(each[0].upper())
    )
    endpoint = Endpoint(kind, f"{scheme}://{host}", engine, threads, options.timeout, environment, **settings)
    return endpoint, "/".join(names)


def _checked(storage: Mapping[str, Any], kind: str, scheme: str) -> dict[str, Any]:
    """The settings. Those for another scheme are ignored, since a conversion may use two."""
    ours = [name for name, (_, kinds) in _SETTINGS.items() if kind in kinds]
    for name, value in storage.items():
        if name not in _SETTINGS:
            raise ValueError(
                f"Options.storage has no setting {name!r}. For {scheme}:// there are: "
                f"{', '.join(ours)}. Credentials come from the environment or a profile."
            )
        if value is not None and not isinstance(value, wanted := _SETTINGS[name][0]):
            raise ValueError(
                f"Options.storage[{name!r}] must be {wanted.__name__}, not {type(value).__name__}."
            )
    if kind == "gs" and "endpoint" in storage:  # ignoring this one would send data to the wrong place
        raise ValueError("The endpoint of gs:// is not a setting. Set TENSORSTORE_GCS_HTTP_URL instead.")
    settings = {name: storage[name] for name in ours if storage.get(name) not in (None, "")}
    if settings.get("retries", 1) < 1:
        raise ValueError("Options.storage['retries'] must be at least 1.")
    if settings.get("addressing_style", "auto") not in ("auto", "path", "virtual"):
        raise ValueError('Options.storage["addressing_style"] must be "auto", "path" or "virtual".')
    if not settings.get("endpoint", "http://").startswith(("http://", "https://")):
        raise ValueError(f"The endpoint of {scheme}:// must start with http:// or https://.")
    return settings
