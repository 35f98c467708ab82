"""Notices SIGTERM: with a handler in one process, and at JAX's sync point in several."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from jaxckpt.errors import CoordinationError
from jaxckpt.options import Options
from jaxckpt.processes.group import agree
from jaxckpt.processes.service import Keys

_log = logging.getLogger("jaxckpt")
_PARTING_SECONDS = 30.0


class _Notices:
    """Counts this process's preemption notices, for as long as any manager listens."""

    def __init__(self) -> None:
        self.count = 0
        self.answered = 0  # how many of them a save has followed
        self._polls = itertools.count()  # JAX's sync point needs a counter that rises by one, unlike steps
        self._listeners: set[object] = set()
        self._process: int | None = None  # that listens. A data loader's forked workers must still die
        self._previous: Any = None

    def poll(self) -> None:
        """Each of several processes calls this as often as the others, and all notice at the same call."""
        from jaxckpt.devices.jax_internals import reached_preemption_point

        if reached_preemption_point(next(self._polls)):
            self.count += 1

    def has_listener(self, listener: object) -> bool:
        return listener in self._listeners

    def listen(self, listener: object) -> None:
        """Count each SIGTERM, and pass it on to the program's handler."""
        self._listeners.add(listener)
        # With several processes JAX has a handler of its own, which one in Python would displace.
        if _on_main_thread() and not _distributed() and self._process != os.getpid():
            if (previous := signal.getsignal(signal.SIGTERM)) != self._handle:
                self._previous = signal.SIG_DFL if previous is None else previous
            self._process = os.getpid()
            signal.signal(signal.SIGTERM, self._handle)

    def stop_listening(self, listener: object, options: Options, error: BaseException | None) -> None:
        """The last to stop delivers a SIGTERM that no save has answered, and that the program has not had."""
        if listener not in self._listeners:
            return
        self._listeners.discard(listener)
        if self._listeners or not _on_main_thread():
            return
        if _distributed():
            unanswered = options.collective and not self.answered and _all_noticed(options)
        else:
            ours, self._process = signal.getsignal(signal.SIGTERM) == self._handle, None
            if ours:
                signal.signal(signal.SIGTERM, self._previous)
            unanswered = ours and self._previous == signal.SIG_DFL and self.count > self.answered
            self.answered = self.count
        if unanswered:
            if error is not None:  # whose traceback Python will have no chance to print
                _log.error("Ending for SIGTERM, after this error:", exc_info=error)
            _terminate()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        ours = bool(self._listeners) and self._process == os.getpid()
        if ours:
            self.count += 1
        if callable(self._previous):
            self._previous(number, frame)
        elif not ours and self._previous == signal.SIG_DFL and signal.getsignal(number) == self._handle:
            _terminate()


notices = _Notices()


def _all_noticed(options: Options) -> bool:
    """If any process has had a notice, wait a little for the others, whose service ends with process 0."""
    from jaxckpt.devices.jax_internals import PREEMPTION_KEY, key_value_client

    brief, noticed = dataclasses.replace(options, timeout=min(options.timeout, _PARTING_SECONDS)), False
    with contextlib.suppress(CoordinationError):
        if noticed := Keys(key_value_client(), "", brief.timeout, 0.05).get(PREEMPTION_KEY) is not None:
            agree(brief, None, lambda _: None, "parting")
    return noticed


def _terminate() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _distributed() -> bool:
    if "jax" not in sys.modules:
        return False
    from jaxckpt.devices.jax_internals import distributed_count

    return distributed_count() > 1
