"""The failure of a request, whichever library made it, and its remedy."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Literal

Kind = Literal["status", "network", "silence", "credentials", "certificate", "condition", "other"]


class RequestError(Exception):
    """`retries` is how often to repeat the request, where the kind and status do not tell."""

    def __init__(self, kind: Kind, cause: str, status: int = 0, body: str = "", retries: int = 0) -> None:
        super().__init__(re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", cause))  # a query may be a credential
        self.kind, self.status, self.body, self.retries = kind, status, body, retries
        self.throttled = status in (429, 503)
        self.denied = status in (401, 403) or (status == 400 and "Token" in body)


def status_error(status: int, body: str = "") -> RequestError:
    """The error for an unsuccessful reply, with the server's message if it sent one."""
    found = re.search(r'<Message>([^<\n]{1,300})|"message": *"([^"]{1,300})', body)
    words = (found[1] or found[2]).rstrip(". ") if found else "The request failed"
    return RequestError("status", f"{words} (HTTP {status})", status, body)


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.status not in statuses:
            raise


def diagnose(error: RequestError) -> tuple[str, str, int | None]:
    """A remedy, its continuation for Python callers (the command line has no `Options`), and an errno."""
    if error.kind == "condition":
        advice = "The server lacks conditional writes, which keep two jobs from undoing each other's saves"
        return advice, "a single job can set conditional_writes=False in Options(storage=)", None
    if error.status == 400 and re.search("appendable|zonal|rapid storage", error.body, re.IGNORECASE):
        return "A Rapid (zonal) bucket needs GCS's gRPC API. Use a regional bucket", "", None
    if error.denied or error.kind == "credentials":
        return "Check the credentials, and that they allow this on this path", "", errno.EACCES
    if error.status == 404:
        return "Check the name of the bucket and the endpoint. jaxckpt does not create buckets", "", None
    if error.kind == "silence":
        return "Check the network and the server", "you can raise Options(timeout=)", errno.ETIMEDOUT
    if error.kind == "certificate":
        advice = "Name the authority's file in AWS_CA_BUNDLE or SSL_CERT_FILE"
        return advice, 'you can name it in Options(storage={"ca_bundle": ...})', None
    if error.status == 507:
        return "The server is full. Free some space, or save somewhere else", "", errno.ENOSPC
    if error.throttled:
        advice = "The server is throttling requests, or is overloaded. Try again later"
        return advice, "you can lower Options(threads=), or raise Options(pack_below=, timeout=)", None
    if error.status >= 500:
        return "The server failed. Check its status, and try again", "", None
    return "Check the address, the region and the network", "also check Options(storage=)", None
