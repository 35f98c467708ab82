"""Logs, metrics, profiler spans and stall warnings: one listener to the events of every operation."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
import typing
import weakref
from typing import Any

from jaxckpt.reporting.events import Event, Operation, Phase
from jaxckpt.reporting.text import printable, size_text

STALL_SECONDS = 30.0

_log = logging.getLogger("jaxckpt")
_PHASES = frozenset(typing.get_args(Phase))
_WAITS_FOR = {"describe": "the devices", "stage": "the devices", "queue": "an earlier save"}
_WORDS = {  # for each kind of operation: its name, and the first word of its log line
    "save": ("save", "Saved"),
    "load": ("load", "Loaded"),
    "convert": ("conversion", "Wrote"),
    "copy": ("copy", "Copied to"),
    "upload": ("upload", "Uploaded"),
    "slim": ("slimming", "Slimmed"),
    "verify": ("verification", "Read"),
    "delete": ("deletion", "Deleted"),
    "resume": ("resume", "Resumed from"),
}


def _escape(record: logging.LogRecord) -> bool:
    """Escape the control characters in what a message quotes."""
    if isinstance(record.args, tuple):
        record.args = tuple(printable(x) if isinstance(x, str) else x for x in record.args)
    return True


_log.addFilter(_escape)


class _Timeline:
    """Where an operation's time goes. It does not keep the operation alive."""

    def __init__(self, operation: Operation) -> None:
        self.operation = weakref.ref(operation)
        self.since = time.perf_counter()
        self.began = operation.called or self.since
        # A manager first waits for the save before this one.
        self.seconds = (
            {"wait": self.since - self.began} if operation.called and operation.kind == "save" else {}
        )
        self.blocked: float | None = None
        self.phase: str | None = None
        self.ticks = 0
        self._span: Any = None
        self._seen, self._quiet_since, self._warn_after = (0, 0), self.since, STALL_SECONDS

    def enter(self, operation: Operation, phase: str | None) -> None:
        now, span, self._span = time.perf_counter(), self._span, None
        if self.phase:
            self.seconds[self.phase] = self.seconds.get(self.phase, 0) + now - self.since
            self.since = now
        self.phase = phase
        if span is not None:  # it is recorded when it ends, so another thread may have begun it
            span.__exit__(None, None, None)
        if phase and (annotation := _of_jax("profiler", "TraceAnnotation")):
            step = {} if operation.step is None else {"step": operation.step}
            self._span = annotation(f"jaxckpt/{operation.kind}/{phase}", **step)
            self._span.__enter__()

    def warn_if_stalled(self, operation: Operation, inner_running: bool) -> None:
        """Warn after `STALL_SECONDS` without progress, and again each time the wait has doubled."""
        now, seen = time.perf_counter(), (self.ticks, operation.moved)
        if seen != self._seen or inner_running:
            self._seen, self._quiet_since, self._warn_after = seen, now, STALL_SECONDS
        elif (quiet := now - self._quiet_since) >= self._warn_after:
            self._warn_after = 2 * quiet
            what = next(iter(operation.waits[-1:]), _WAITS_FOR.get(self.phase or "", "the storage"))
            _log.warning(
                "The %s of %s has made no progress for %.0f s. It is waiting for %s, in its %s phase.",
                _WORDS[operation.kind][0], _subject(operation), quiet, what, self.phase,
            )  # fmt: skip


class _Running:
    """The operations under way, and the one thread that watches them while there are any."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.timelines: weakref.WeakKeyDictionary[Operation, _Timeline] = weakref.WeakKeyDictionary()
        self.lock = threading.RLock()  # a signal handler may save while its thread is in here
        self._watcher: tuple[threading.Thread, threading.Lock] | None = None

    def add(self, operation: Operation) -> _Timeline:
        timeline = self.timelines[operation] = _Timeline(operation)
        if self._watcher is None:
            (stop := threading.Lock()).acquire()  # Ctrl-C can leave an Event locked
            thread = threading.Thread(target=self._watch, args=(stop,), name="jaxckpt watcher", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter shuts down
                thread.start()
                self._watcher = thread, stop
        return timeline

    def stop_if_idle(self) -> None:
        if self._watcher and not self.timelines:
            (thread, stop), self._watcher = self._watcher, None
            stop.release()
            if thread is not threading.current_thread():
                thread.join(1)  # a log handler may be holding it up

    def _watch(self, stop: threading.Lock) -> None:
        while not stop.acquire(timeout=STALL_SECONDS / 30):
            if not self.lock.acquire(blocking=False):  # its holder may be waiting for this thread to end
                continue
            try:
                if not self._watcher or self._watcher[1] is not stop:
                    return
                self.stop_if_idle()  # an operation that was interrupted may never say that it ended
                timelines = list(self.timelines.values())
            finally:
                self.lock.release()
            _warn_of_stalls(timelines)


_running = _Running()
if hasattr(os, "register_at_fork"):  # a child has neither its parent's operations nor its thread
    os.register_at_fork(after_in_child=_running.reset)


def listen(event: Event) -> None:
    operation, name = event.operation, event.name
    if name == "progress":
        if timeline := _running.timelines.get(operation):
            timeline.ticks += 1
        return
    with _running.lock:
        timeline = _running.timelines.get(operation)
        if name in _PHASES or (name == "staged" and timeline):
            timeline = timeline or _running.add(operation)
            timeline.ticks += 1
            if (phase := "queue" if name == "staged" else name) != timeline.phase:
                timeline.enter(operation, phase)
        elif timeline and name == "returned":
            timeline.blocked = time.perf_counter() - timeline.began
        elif timeline and name in ("ended", "dropped"):
            timeline.enter(operation, None)
            del _running.timelines[operation]
        if name in ("ended", "dropped"):
            _running.stop_if_idle()
    if timeline and name == "ended":
        if event.detail is None:
            _report(operation, timeline)
        elif operation.background and operation.kind == "save":
            problem = getattr(event.detail, "problem", None) or repr(event.detail)
            _log.warning("The background save of %s failed. %s", _subject(operation), problem)


def _report(operation: Operation, timeline: _Timeline) -> None:
    if (outer := operation.outer) and outer.kind == "resume" and operation.kind == "load":
        outer.total = operation.total
    total = timeline.since - timeline.began
    blocked = total if timeline.blocked is None else timeline.blocked
    nbytes = operation.total if operation.committed is None else operation.committed
    blocks = operation.kind not in ("delete", "slim", "upload")
    seconds = {"blocked": blocked, **timeline.seconds} if blocks else timeline.seconds
    if operation.kind == "resume" and operation.step is None:
        _log.info("Found no step to resume from at %s", operation.url)
    elif _log.isEnabledFor(logging.INFO):
        _log.info(
            "%s %s: %s in %.3f s (%s)",
            _WORDS[operation.kind][1], _subject(operation), size_text(nbytes), total,
            ", ".join(f"{name} {value:.3f} s" for name, value in seconds.items()),
        )  # fmt: skip
    if record := _of_jax("monitoring", "record_event_duration_secs"):
        try:
            for name, value in {"total": total, **seconds}.items():
                record(f"/jaxckpt/{operation.kind}/{name}", value)
            _of_jax("monitoring", "record_scalar")(f"/jaxckpt/{operation.kind}/bytes", nbytes)
        except Exception as error:  # the operation succeeded, so this must not fail it
            _log.warning("A jax.monitoring listener raised %r.", error)


def _warn_of_stalls(timelines: list[_Timeline]) -> None:
    running = {operation: timeline for timeline in timelines if (operation := timeline.operation())}
    outers = {operation.outer for operation in running if not operation.background}
    for operation, timeline in running.items():
        timeline.warn_if_stalled(operation, operation in outers)


def _subject(operation: Operation) -> str:
    url = operation.url
    return url if operation.step is None else f"step {operation.step} at {url}"


def _of_jax(module: str, name: str) -> Any:
    """An attribute of a JAX module, or None if the program has not imported JAX."""
    return getattr(sys.modules.get(f"jax.{module}"), name, None)
