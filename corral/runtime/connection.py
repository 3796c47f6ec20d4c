"""Uvicorn's HTTP protocol, with a way to add to a streamed body from outside the request's task.

This is the only file that uses uvicorn's private names, so check it when uvicorn's bound is raised.
"""

import asyncio
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_EXTENSION = "corral.connection"


class WriteQueue:
    """Holds a server's writes until the event loop is free, and then makes one for each client.

    A system call leaves the processor's caches cold. So it is quicker to decode all of a step's
    tokens and then write them than to do both for each in turn.
    """

    def __init__(self) -> None:
        self._writes: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        if not self._writes:
            asyncio.get_running_loop().call_soon(self.flush)
        self._writes[transport] = self._writes.get(transport, b"") + data

    def flush(self) -> None:
        writes, self._writes = self._writes, {}
        for transport, data in writes.items():
            if not transport.is_closing():
                transport.write(data)


class _QueuedTransport:
    """What uvicorn writes a reply to, so that its writes and ours stay in order."""

    def __init__(self, transport: asyncio.Transport, writes: WriteQueue) -> None:
        self._transport = transport
        self._writes = writes

    def write(self, data: bytes) -> None:
        self._writes.add(self._transport, data)

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._writes.flush()
        self._transport.close()


class HttpConnection(HttpToolsProtocol):
    """A client's connection, which takes chunks of a reply without being awaited.

    ASGI's `send` has to be awaited, and waking a task costs more than writing a token.
    """

    def __init__(self, writes: WriteQueue, **options: Any) -> None:
        super().__init__(**options)
        self._writes = writes
        self._running: RequestResponseCycle | None = None

    @staticmethod
    def of(scope: Scope) -> "HttpConnection | None":
        """Return a request's connection, or None if its reply cannot be sent in chunks."""
        return scope.get(_EXTENSION) if scope["http_version"] == "1.1" else None

    def keeps_up(self) -> bool:
        """Return whether the client is there, and reads as quickly as we write."""
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, body: bytes) -> None:
        """Add to a reply that has begun without a length, while the client `keeps_up`."""
        if body:  # An empty chunk would end the reply.
            self._writes.add(self.transport, b"%x\r\n%b\r\n" % (len(body), body))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_EXTENSION] = self  # type: ignore[literal-required]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        cycle.transport = _QueuedTransport(self.transport, self._writes)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._writes.flush()  # From here on, uvicorn may close the connection at any time.
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        # Uvicorn tells only the newest request, which may be waiting behind the running one.
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)
