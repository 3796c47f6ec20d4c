"""Uvicorn's HTTP protocol, with limits on slow clients, and with quicker writes for streams.

This is the only file that uses uvicorn's private names, so check it when uvicorn's bound is raised.
"""

import asyncio
import contextlib
import math
import socket
from collections.abc import Generator
from typing import Any

import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from corral.runtime.open_files import ConnectionLimit, raise_open_file_limit
from corral.settings import ServerSettings

_EXTENSION = "corral.connection"
_MAX_HEADER_BYTES = 2**18
# A request that waits behind another takes kilobytes, and uvicorn queues any number.
_MAX_PIPELINED = 128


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

    def __init__(
        self, writes: WriteQueue, limit: ConnectionLimit, settings: ServerSettings, **options: Any
    ) -> None:
        super().__init__(**options)
        self._writes = writes
        self._limit = limit
        self._settings = settings
        self._send_timer: asyncio.TimerHandle | None = None
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._takes_requests = True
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

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limit.waiting[transport] = None
        self._limit.make_room(len(self.connections))
        self._expect_headers()

    def data_received(self, data: bytes) -> None:
        if not self._takes_requests:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        is_upgraded = self not in self.connections
        if is_upgraded:
            self._stop_waiting()
        elif self._header_bytes > _MAX_HEADER_BYTES:
            self.send_400_response(f"The headers have over {_MAX_HEADER_BYTES} bytes.")
        elif self.cycle is None or self.cycle.response_complete:
            self._expect_headers()

    def on_headers_complete(self) -> None:
        self._reset_header_limits()
        if len(self.pipeline) >= _MAX_PIPELINED:
            # Close after the queued ones. HTTP has a client send the unanswered ones again.
            self._takes_requests = self.cycle.keep_alive = False
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._reset_header_limits()  # The body of a request that was refused may still come.
        if self._takes_requests:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._stop_waiting()
        super().on_message_complete()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_EXTENSION] = self  # type: ignore[literal-required]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        cycle.transport = _QueuedTransport(self.transport, self._writes)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._writes.flush()  # From here on, uvicorn may close the connection at any time.
        if not (self.pipeline or self.transport.is_closing()):
            self._limit.waiting[self.transport] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_send_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        # Uvicorn tells only the newest request, which may be waiting behind the running one.
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        self._stop_waiting()
        self._stop_send_timer()
        super().connection_lost(exc)

    def _expect_reading(self, unsent_before: float = math.inf) -> None:
        """Close the connection if its client has read nothing since the last look."""
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        else:
            seconds = self._settings.send_timeout
            self._send_timer = self.loop.call_later(seconds, self._expect_reading, unsent)

    def _stop_send_timer(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()

    def _expect_headers(self) -> None:
        if not self._header_timer:
            seconds = self._settings.header_timeout
            self._header_timer = self.loop.call_later(seconds, self.transport.abort)

    def _reset_header_limits(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer, self._header_bytes = None, 0

    def _stop_waiting(self) -> None:
        self._reset_header_limits()
        self._limit.waiting.pop(self.transport, None)


class HttpServer(uvicorn.Server):
    """Uvicorn's server, which leaves signals to the command and times out TLS handshakes."""

    def __init__(self, config: uvicorn.Config, settings: ServerSettings) -> None:
        super().__init__(config)
        self._settings = settings

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        config, settings = self.config, self._settings
        writes, limit = WriteQueue(), ConnectionLimit(raise_open_file_limit())
        shared = {"config": config, "server_state": self.server_state, "app_state": {}}
        for each in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                lambda: HttpConnection(writes, limit, settings, **shared),
                sock=each,
                backlog=config.backlog,
                ssl=config.ssl,
                ssl_handshake_timeout=settings.header_timeout if config.ssl else None,
            )
            self.servers.append(server)
