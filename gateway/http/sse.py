"""Sends a generation as server-sent events."""

import asyncio
import functools
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.errors import CorralError
from corral.gateway.generation.run import Generation
from corral.gateway.http.middleware import context_of
from corral.gateway.http.replies import PART_BYTES, encode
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
        self._unsent = b""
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
        # An echoed prompt is too much to write as it arrives.
        flush = None if generation.request.echo else self._write_directly
        try:
            self._unsent = writer.opening()
            await self._add_new_events(send)
            while self._output.unfinished:
                await self._send_unsent(send)
                await generation.wait(flush)
                await self._add_new_events(send)
            self._unsent += await writer.closing()
        except Exception as error:
            self._unsent += writer.failure(context_of(scope).fail(error))
        await self._send_unsent(send, is_last=True)

    async def _add_new_events(self, send: Send) -> None:
        for delta in self._output.take():
            write = functools.partial(self._writer.events, delta)
            self._unsent += await self._generation.threads(delta).run_unless_small(write)
            if len(self._unsent) > PART_BYTES:
                await self._send_unsent(send)

    async def _send_unsent(self, send: Send, *, is_last: bool = False) -> None:
        body, self._unsent = self._unsent, b""
        for start in range(0, len(body), PART_BYTES):
            if start:
                await asyncio.sleep(0)  # `send` waits only for a client that is behind.
            end = start + PART_BYTES
            more = not is_last or end < len(body)
            await send({"type": "http.response.body", "body": body[start:end], "more_body": more})

    def _write_directly(self) -> bool:
        """Write the new events to the socket, unless the client is behind."""
        if not (self._connection and self._connection.keeps_up()):
            return False
        for delta in self._output.take():
            self._connection.write_chunk(self._writer.events(delta))
        return True
