"""Sends a generation as server-sent events."""

from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.errors import CorralError
from corral.gateway.generation.run import Generation
from corral.gateway.http.middleware import context_of
from corral.gateway.http.replies import encode
from corral.gateway.output.delta import Delta
from corral.runtime.connection import HttpConnection


def event(data: Any) -> bytes:
    """Return an event that has data and no name."""
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **data: Any) -> bytes:
    """Return an event whose name is also the `type` of its data."""
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **data}))


class EventWriter(Protocol):
    """Writes a dialect's events. A stream ends in either `closing` or `failure`."""

    def opening(self) -> bytes: ...

    def events(self, delta: Delta) -> bytes: ...

    async def closing(self) -> bytes: ...

    def failure(self, error: CorralError) -> bytes: ...


class EventStream(Response):
    """A streamed reply. It is the middleware that watches for the client leaving."""

    def __init__(self, generation: Generation, writer: EventWriter) -> None:
        self._generation = generation
        self._output = generation.output
        self._writer = writer
        self._connection: HttpConnection | None = None
        self.status_code, self.background = 200, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, writer = self._generation, self._writer
        self._connection = HttpConnection.of(scope)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        unsent = writer.opening() + self._new_events()
        try:
            while self._output.unfinished:
                if unsent:
                    await send({"type": "http.response.body", "body": unsent, "more_body": True})
                    unsent = b""
                await generation.wait(self._write_directly)
                unsent = self._new_events()
            unsent += await writer.closing()
        except CorralError as error:
            context_of(scope).error = error
            unsent += writer.failure(error)
        await send({"type": "http.response.body", "body": unsent})

    def _new_events(self) -> bytes:
        return b"".join(map(self._writer.events, self._output.take()))

    def _write_directly(self) -> bool:
        """Write the new events to the socket, unless the client is behind."""
        if not (self._connection and self._connection.keeps_up()):
            return False
        for delta in self._output.take():
            self._connection.write_chunk(self._writer.events(delta))
        return True
