"""Replies with a generation, as server-sent events or as one body."""

import asyncio
import functools
import time
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.errors import CorralError
from corral.gateway.generation.answering import Generation
from corral.gateway.http.middleware import context_of
from corral.gateway.http.replies import PART_BYTES, encode, sized_reply
from corral.gateway.output.delta import Delta
from corral.runtime.connection import HttpConnection

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def event(data: Any) -> bytes:
    """Return an event that has data and no name."""
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **data: Any) -> bytes:
    """Return an event whose name is also the `type` of its data."""
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **data}))


def event_data(named: bytes) -> bytes:
    """Return the JSON of an event that `named_event` made."""
    return named.partition(b"\ndata: ")[2]


class EventWriter(Protocol):
    """Writes a dialect's events. A stream ends in either `closing` or `failure`."""

    def opening(self) -> bytes: ...

    def events(self, delta: Delta) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Return what this dialect's clients count as activity, and otherwise pass over."""

    async def closing(self) -> bytes: ...

    def failure(self, error: CorralError) -> bytes: ...


class EventStream(Response):
    """A streamed reply. It is the middleware that watches for the client leaving.

    Its headers wait for the first token, so that a refusal has its own status, but no longer than
    the stream may be silent.
    """

    def __init__(self, generation: Generation, writer: EventWriter) -> None:
        self._generation = generation
        self._writer = writer
        self._connection: HttpConnection | None = None
        self._writing = asyncio.Lock()
        """Held from making an event until it is sent, which keeps keep-alives in their order."""
        self._is_open = False
        self._unsent = b""
        self._last_sent = 0.0
        self.status_code, self.background = 200, None
        self.init_headers(STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        self._connection, self._last_sent = HttpConnection.of(scope), time.monotonic()
        seconds = context.services.settings.keep_alive_seconds
        keeper = asyncio.create_task(self._keep_alive(send, seconds))
        try:
            await self._stream(send)
        except Exception as error:
            async with self._writing:
                if not self._is_open:
                    raise
                self._unsent += self._writer.failure(context.fail(error))
                await self._send_unsent(send, is_last=True)
        finally:
            keeper.cancel()

    async def _stream(self, send: Send) -> None:
        generation = self._generation
        # An echoed prompt is too much to write as it arrives.
        flush = None if generation.request.echo else self._write_directly
        await generation.start()
        while True:
            async with self._writing:
                await self._open(send)
                await self._add_new_events(send)
                if not generation.output.unfinished:
                    self._unsent += await self._writer.closing()
                    await self._send_unsent(send, is_last=True)
                    return
                await self._send_unsent(send)
            await generation.wait(flush)

    async def _keep_alive(self, send: Send, seconds: float) -> None:
        """Send a keep-alive whenever the stream has been silent for this long."""
        while seconds:
            await asyncio.sleep(self._last_sent + seconds - time.monotonic())
            async with self._writing:
                if time.monotonic() >= self._last_sent + seconds:
                    await self._open(send)
                    threads = self._generation.threads()
                    self._unsent += await threads.run_unless_small(self._writer.keep_alive)
                    await self._send_unsent(send)

    async def _open(self, send: Send) -> None:
        if not self._is_open:
            self._is_open = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            self._unsent = self._writer.opening()

    async def _add_new_events(self, send: Send) -> None:
        for delta in self._generation.output.take():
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
            self._last_sent = time.monotonic()

    def _write_directly(self) -> bool:
        """Write the new events to the socket, unless the client is behind."""
        if self._writing.locked() or not (self._connection and self._connection.keeps_up()):
            return False
        for delta in self._generation.output.take():
            if events := self._writer.events(delta):
                self._connection.write_chunk(events)
                self._last_sent = time.monotonic()
        return True


class Writer(EventWriter, Protocol):
    """Writes a generation in one dialect, as events or as one body."""

    async def whole(self) -> dict[str, Any]: ...


async def generation_reply(generation: Generation, writer: Writer, *, stream: bool) -> Response:
    """Return a stream of events, or else wait for the end and return one body."""
    if stream:
        return EventStream(generation, writer)
    return sized_reply(await writer.whole(), generation.threads())
