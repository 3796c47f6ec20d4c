"""Uvicorn's HTTP, with a way to add to a streamed body from outside the request's task."""

from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_EXTENSION = "corral.runtime.connection"


class HttpConnection(HttpToolsProtocol):
    """ASGI's `send` has to be awaited, and waking a task costs more than writing a token."""

    _running: RequestResponseCycle | None = None

    @staticmethod
    def of(scope: Scope) -> "HttpConnection | None":
        """None unless the reply to this request can be sent in chunks."""
        return scope.get(_EXTENSION) if scope["http_version"] == "1.1" else None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_EXTENSION] = self  # type: ignore[literal-required]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        """Uvicorn tells only the newest request, which may be waiting behind the running one."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def keeps_up(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, body: bytes) -> None:
        """Only for a reply that has begun without a length, and while the client `keeps_up`."""
        if body:  # An empty chunk would end the reply.
            self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))
