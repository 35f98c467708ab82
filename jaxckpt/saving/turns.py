"""Makes this process's saves to one path run in the order of their calls, so that the last call wins."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


class Turn:
    """A place in the line for one path. It must be ended, whether or not it was waited for."""

    def __init__(self, url: str) -> None:
        self._url = url
        with _Lines.changed:
            _Lines.waiting.setdefault(url, []).append(self)

    def wait(self, check: Callable[[], None]) -> None:
        while True:
            with _Lines.changed:
                if _Lines.changed.wait_for(lambda: _Lines.waiting[self._url][0] is self, 0.1):
                    return
            check()

    def end(self) -> None:
        with _Lines.changed:
            line = _Lines.waiting.get(self._url, [])
            if self in line:
                line.remove(self)
                if not line:
                    del _Lines.waiting[self._url]
                _Lines.changed.notify_all()


class _Lines:
    changed: threading.Condition
    waiting: dict[str, list[Turn]]

    @classmethod
    def reset(cls) -> None:
        cls.changed, cls.waiting = threading.Condition(), {}


_Lines.reset()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's saves
    os.register_at_fork(after_in_child=_Lines.reset)
