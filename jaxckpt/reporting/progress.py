"""A progress bar for long work."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from jaxckpt.options import Options
from jaxckpt.reporting.events import Operation
from jaxckpt.reporting.text import printable

_DELAY_SECONDS = 1.0  # quicker work shows nothing
_NOTEBOOK_COLUMNS = 100


@contextlib.contextmanager
def progress_bar(label: str, operation: Operation, options: Options) -> Iterator[None]:
    """Show on stderr how far `operation` is while the block runs."""
    wanted = options.progress
    if wanted is None:
        with contextlib.suppress(AttributeError, ValueError):  # stderr may be None or closed
            wanted = sys.stderr.isatty()
    if not wanted:
        yield
        return
    ended = threading.Event()
    delay = 0 if options.progress else _DELAY_SECONDS
    thread = threading.Thread(target=_draw, args=(label, operation, delay, ended), daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter shuts down
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()


def _draw(label: str, operation: Operation, delay: float, ended: threading.Event) -> None:
    if delay and ended.wait(delay):
        return
    from rich import progress
    from rich.console import Console

    # In a notebook rich would need ipywidgets. But every notebook redraws a line after a carriage return.
    notebook = Console().is_jupyter
    console = Console(stderr=True, force_jupyter=False, force_terminal=False if notebook else None)
    if notebook:
        console.width = _NOTEBOOK_COLUMNS
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        label = printable(label)
        task = bar.add_task(
            label if len(label) <= 40 else f"{label[:10]}…{label[-29:]}", total=operation.total
        )
        while not ended.wait(0.1):
            bar.update(task, completed=operation.done, refresh=True)
            if notebook:
                with console.capture() as line:
                    console.print(bar)
                print(line.get().rstrip("\n").ljust(console.width), end="\r", file=sys.stderr, flush=True)
        bar.update(task, completed=operation.done)
