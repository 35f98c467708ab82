"""The interface of a client. Each scheme has one, which makes every request but those for array data."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxckpt.storage.base import Entry
from jaxckpt.storage.remote.endpoints import Endpoint
from jaxckpt.storage.remote.engines import Engine, event_loop
from jaxckpt.storage.remote.errors import RequestError
from jaxckpt.storage.remote.retries import Credentials, Pace, RetryClock, T

ABSENT = ""  # in place of a file's tag: the condition that there is no such file
Page = tuple[dict[str, Entry], Any]  # paths, and the token of the next page if there is one


class Client(ABC):
    """Its methods block and retry. A missing file is a status of 404, and a condition that fails is 412."""

    exists = False  # the bucket or server, until a reply has shown it

    def __init__(self, endpoint: Endpoint, credentials: Credentials | None = None) -> None:
        self.endpoint, self.credentials, self.pace = endpoint, credentials or Credentials(), Pace()
        self.engine = endpoint.engine  # until it is opened, when the credentials may call for the other

    @abstractmethod
    def get(self, path: str, start: int, stop: int | None, clock: RetryClock) -> tuple[bytes, Entry]:
        """A range of a file, cut short at its end. A range that starts there may be a status of 416."""

    def stat(self, path: str, clock: RetryClock) -> Entry:
        """Not by HEAD, which a presigned URL refuses, and whose reply does not say why it failed."""
        try:
            if (entry := self.get(path, 0, 1, clock)[1]).size is not None:
                return entry
        except RequestError as error:
            if error.status != 416:  # it is empty
                raise
        return self.get(path, 0, None, clock)[1]


class Bucket(Client):
    bulk: int  # the most paths that `delete_all` takes
    checks_conditions = True  # false until it has been seen to, where the server may be anyone's

    def __init__(self, endpoint: Endpoint, credentials: Credentials | None) -> None:
        super().__init__(endpoint, None if endpoint.anonymous else credentials)
        self._opening = threading.RLock()
        self._engine = functools.lru_cache(maxsize=1)(self._open_engine)
        event_loop()

    def move(self, request: Callable[[Engine], T], clock: RetryClock) -> T:
        """Make a request with the `Engine`."""

        def signed(keys: Any) -> T:
            with self._opening:
                engine = self._engine(keys)
            self.engine = engine.name
            return request(engine)

        return clock.retrying(signed)

    @abstractmethod
    def _open_engine(self, keys: Any) -> Engine:
        """The endpoint's engine, or obstore where tensorstore would use another identity or address."""

    @abstractmethod
    def put(self, path: str, data: bytes, tag: str | None, clock: RetryClock) -> str | None:
        """Write a file if it has this tag, or None for no condition. S3 gives the new tag."""

    @abstractmethod
    def upload(self, path: str, parts: Iterable[bytes], new: bool, threads: int, clock: RetryClock) -> None:
        """Write a file from parts of one size, but for the last. It is abandoned if `parts` raises.

        With `new` it ends on the condition that there is no such file, where the client can send that.
        """

    @abstractmethod
    def copy(self, path: str, new_path: str, clock: RetryClock) -> None:
        """Have the server copy a file of any size."""

    @abstractmethod
    def page(self, prefix: str, delimiter: str, token: Any, clock: RetryClock) -> Page:
        """Some of the paths that start with `prefix`."""

    @abstractmethod
    def delete(self, path: str, tag: str | None, clock: RetryClock) -> None:
        """Remove a file if it has this tag, as far as the server checks that, or an empty folder ("a/")."""

    @abstractmethod
    def delete_all(self, paths: Sequence[str], clock: RetryClock) -> bool:
        """Remove files in one request. False if some may be left."""

    def has_folders(self, clock: RetryClock) -> bool:
        """Whether folders outlive their files."""
        return False
