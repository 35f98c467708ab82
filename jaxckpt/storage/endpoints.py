"""From a URL, `Options.storage` and the environment to the tensorstore spec of a bucket or server."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from jaxckpt.options import Options
from jaxckpt.text import printable

THREADS = 32
# About 40 seconds in all. tensorstore's own 32 retries would take a quarter of an hour.
_RETRIES = {"max_retries": 10, "initial_delay": "100ms", "max_delay": "8s"}
_SETTINGS = {
    "s3": ("endpoint", "region", "profile", "anonymous", "retries", "tensorstore"),
    "gcs": ("retries", "tensorstore"),
    "http": ("headers", "retries", "tensorstore"),
}


class Endpoint(NamedTuple):
    """A whole bucket or server."""

    url: str  # free of credentials
    spec: dict[str, Any]


def parse_url(scheme: str, rest: str, options: Options) -> tuple[Endpoint, str]:
    """The bucket or server that `scheme://rest` names, and the path within it."""
    driver = {"s3": "s3", "gs": "gcs"}.get(scheme, "http")
    settings = _checked(options.storage or {}, driver, scheme)
    if driver == "http":
        host, path, spec = _http(f"{scheme}://{rest}", settings)
    else:
        host, _, path = rest.partition("/")  # as in the clouds' own tools, nothing in it is an escape
        spec = {"bucket": host, **(_s3(settings) if driver == "s3" else {})}
    if not host or "@" in host:
        raise ValueError(
            f"{scheme}:// must be followed by the name of a bucket or server alone, as in {scheme}://name/path."
        )
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ValueError(f'A URL cannot have ".." in its path: {printable(path)}')
    spec["driver"] = driver
    spec[f"{driver}_request_concurrency"] = {"limit": options.threads or THREADS}
    spec[f"{driver}_request_retries"] = _RETRIES | {"max_retries": settings.get("retries", 10)}
    return Endpoint(f"{scheme}://{host}", spec | dict(settings.get("tensorstore", {}))), "/".join(names)


def gcs_api() -> str:
    """Where tensorstore sends its requests for gs:// URLs."""
    return os.environ.get("TENSORSTORE_GCS_HTTP_URL", "https://storage.googleapis.com")


def _checked(storage: Mapping[str, Any], driver: str, scheme: str) -> dict[str, Any]:
    """The settings. Those for another scheme are ignored, since a conversion may use two."""
    known = {name for names in _SETTINGS.values() for name in names}
    for name in storage:
        if name not in known:
            raise ValueError(
                f"Options.storage has no setting {name!r}. For {scheme}:// there are: "
                f"{', '.join(_SETTINGS[driver])}. Credentials come from the environment or a profile."
            )
    if driver == "gcs" and "endpoint" in storage:  # ignoring this one would send data to the wrong place
        raise ValueError("The endpoint of gs:// is not a setting. Set TENSORSTORE_GCS_HTTP_URL instead.")
    kinds = {"anonymous": bool, "retries": int, "headers": Mapping, "tensorstore": Mapping}
    settings = {name: value for name, value in storage.items() if value is not None}
    for name, value in settings.items():
        kind = kinds.get(name, str)
        if not isinstance(value, kind):
            raise ValueError(
                f"Options.storage[{name!r}] must be {kind.__name__}, not {type(value).__name__}."
            )
    if settings.get("retries", 1) < 1:
        raise ValueError("Options.storage['retries'] must be at least 1.")
    return settings


def _s3(settings: Mapping[str, Any]) -> dict[str, Any]:
    env = os.environ.get
    spec: dict[str, Any] = {"use_conditional_write": True}
    region = settings.get("region") or env("AWS_REGION") or env("AWS_DEFAULT_REGION")
    if endpoint := settings.get("endpoint") or env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL"):
        if not endpoint.startswith(("http://", "https://")):
            raise ValueError("The S3 endpoint must start with http:// or https://.")
        spec["endpoint"] = endpoint.rstrip("/")
        region = region or "us-east-1"  # only Amazon's servers can be asked
    if region:
        spec["aws_region"] = region
    if settings.get("anonymous"):
        spec["aws_credentials"] = {"type": "anonymous"}
    elif "profile" in settings:
        spec["aws_credentials"] = {"type": "profile", "profile": settings["profile"]}
    elif env("AWS_ACCESS_KEY_ID") and env("AWS_SECRET_ACCESS_KEY"):
        # The default chain would choose these too, after complaining on stderr of each source that it lacks.
        spec["aws_credentials"] = {"type": "environment"}
    return spec


def _http(url: str, settings: Mapping[str, Any]) -> tuple[str, str, dict[str, Any]]:
    parts = urlsplit(url, allow_fragments=False)
    user, _, host = parts.netloc.rpartition("@")
    headers = dict(settings.get("headers", {}))
    if user:
        secret = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        headers.setdefault("Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}")
    spec = {
        "base_url": f"{parts.scheme}://{host}" + (f"?{parts.query}" if parts.query else ""),
        "headers": [f"{name}: {value}" for name, value in headers.items()],
    }
    return host, unquote(parts.path), spec
