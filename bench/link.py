"""A loopback proxy that behaves as a distant server's link does: late, and limited in rate."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from tests.servers import HOST

_PIECE = 2**18
_BURST = 0.01  # seconds of credit, which make up for sleeps that run over


class _Rate:
    def __init__(self, per_second: float) -> None:
        self._per_second, self._free_at = per_second, 0.0

    def reserve(self, nbytes: int) -> float:
        """The time at which these bytes will have passed."""
        self._free_at = max(self._free_at, time.monotonic() - _BURST) + nbytes / self._per_second
        return self._free_at


@contextlib.contextmanager
def link(
    upstream: str,
    *,
    delay: float = 0,
    each: float = math.inf,
    shared: float = math.inf,
    tls: ssl.SSLContext | None = None,
    hang_every: int = 0,
    on_connect: Callable[[], object] = lambda: None,
) -> Iterator[str]:
    """Gives a URL that leads to the HTTP server at `upstream`, and speaks TLS if given a context.

    Every reply is `delay` seconds late. `each` limits one connection, and `shared` all of them together, in
    bytes a second for both directions. One request in `hang_every` never reaches the server.
    """
    target, everyone = urlsplit(upstream), _Rate(shared)
    numbers = itertools.count(1)

    async def serve(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        rate, asked = _Rate(each), False
        on_connect()

        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            nonlocal asked
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(_PIECE):
                    if (
                        hang_every
                        and writer is not to_client
                        and not asked
                        and not next(numbers) % hang_every
                    ):
                        while await reader.read(_PIECE):  # until the client hangs up
                            pass
                        return
                    late, asked = asked and writer is to_client, writer is not to_client
                    if late and delay:
                        await asyncio.sleep(delay)
                    due = max(rate.reserve(len(data)), everyone.reserve(len(data)))
                    await asyncio.sleep(due - time.monotonic())
                    writer.write(data)
                    await writer.drain()

        from_server, to_server = await asyncio.open_connection(target.hostname, target.port, limit=_PIECE)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(carry(from_client, to_server), carry(from_server, to_client))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        server = runner.run(asyncio.start_server(serve, HOST, 0, ssl=tls, backlog=1024, limit=_PIECE))
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield f"{'https' if tls else 'http'}://{HOST}:{server.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()
