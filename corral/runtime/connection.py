"""Uvicorn's HTTP protocol, with a way to add to a streamed body from outside the request's task.

This is the only file that uses uvicorn's private names, so check it when uvicorn's bound is raised.
"""

from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_EXTENSION = "corral.connection"


class HttpConnection(HttpToolsProtocol):
    """A client's connection, which takes chunks of a reply without being awaited.

    ASGI's `send` has to be awaited, and waking a task costs more than writing a token.
    """

    _running: RequestResponseCycle | None = None
    _queued = b""

    @staticmethod
    def of(scope: Scope) -> "HttpConnection | None":
        """Return a request's connection, or None if its reply cannot be sent in chunks."""
        return scope.get(_EXTENSION) if scope["http_version"] == "1.1" else None

    def keeps_up(self) -> bool:
        """Return whether the client is there, and reads as quickly as we write."""
        return not (self.flow.write_paused or self.transport.is_closing())

    def queue_chunk(self, body: bytes) -> None:
        """Add to a reply that has begun without a length, as soon as the event loop is free.

        A system call leaves the processor's caches cold. So all of a step's tokens are decoded
        first and written afterwards, which takes a third less time than each in turn.
        """
        if body:  # An empty chunk would end the reply.
            self._queued += b"%x\r\n%b\r\n" % (len(body), body)
            self.loop.call_soon(self.write_queued)

    def write_queued(self) -> None:
        """Write the queued chunks now. Call this before ASGI's `send`, to keep the order."""
        queued, self._queued = self._queued, b""
        if queued and not self.transport.is_closing():
            self.transport.write(queued)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_EXTENSION] = self  # type: ignore[literal-required]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        # Uvicorn tells only the newest request, which may be waiting behind the running one.
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)
