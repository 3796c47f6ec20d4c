"""A run as server-sent events."""

from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.errors import CorralError
from corral.gateway.fleet.dispatch import Relay
from corral.gateway.generation.run import Run
from corral.gateway.http.replies import encode
from corral.gateway.output.answer import Delta
from corral.protocol.wire import Output
from corral.runtime.connection import HttpConnection


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **data: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **data}))


class EventWriter(Protocol):
    """A dialect's events. A stream ends in either `closing` or `failure`."""

    def opening(self) -> bytes: ...

    def events(self, delta: Delta) -> bytes: ...

    def more_text(self, index: int, text: str) -> bytes:
        """For an answer whose text has begun. Nearly every token comes this way."""
        return self.events(Delta(index, text))

    async def closing(self) -> bytes: ...

    def failure(self, error: CorralError) -> bytes: ...


class EventStream(Response):
    """The edge watches for the client leaving."""

    def __init__(self, run: Run, writer: EventWriter) -> None:
        self._run = run
        self._writer = writer
        self.status_code, self.background = 200, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        run, writer, connection = self._run, self._writer, HttpConnection.of(scope)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        unsent = writer.opening()
        try:
            async for deltas in run.deltas(self._relay_to(connection) if connection else None):
                unsent += b"".join(map(writer.events, deltas))
                if unsent and run.unfinished:
                    await send({"type": "http.response.body", "body": unsent, "more_body": True})
                    unsent = b""
            unsent += await writer.closing()
        except CorralError as error:
            scope["corral"].error = error
            unsent += writer.failure(error)
        await send({"type": "http.response.body", "body": unsent})

    def _relay_to(self, connection: HttpConnection) -> Relay:
        run, writer = self._run, self._writer

        def relay(index: int, output: Output) -> bool:
            if not connection.keeps_up():
                return False
            if text := run.read_plain(index, output):
                connection.write_chunk(writer.more_text(index, text))
            elif text is None and (delta := run.read(index, output)):
                connection.write_chunk(writer.events(delta))
            return True

        return relay
