"""The checks that every request to any role passes before a route sees it."""

import contextlib
import hmac
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from corral.errors import CorralError, Unauthorized
from corral.protocol.cluster_token import TOKEN_VARIABLE, cluster_headers
from corral.runtime.sites import SitePolicy
from corral.runtime.uploads import BodyLimits, Uploads

# The largest body is a profile, whose tokenizer has tens of megabytes.
_LIMITS = BodyLimits(2**28, "a fixed one", max_buffered_bytes=2**32)


class Sender(NamedTuple):
    """Who has sent a request, and how large it may be."""

    tenant: str
    """The name under which it takes turns with others."""
    is_locked: bool
    """Whether the server asks for a secret, which no other site's page has."""
    limits: BodyLimits


class Entry(NamedTuple):
    """A request that has been let in."""

    receive: Receive
    body: bytes | None
    """None for a file or a WebSocket, which the route itself receives."""


Identify = Callable[[Scope, Headers], Awaitable[Sender]]
"""Returns a request's caller, or raises the error that refuses it."""


class Door:
    """Checks a request's caller, host and origin, and then takes its body within the limits.

    Roles differ only in how they identify a caller, and in how they write a refusal. `buffered`
    is kept at the bytes of each tenant's big bodies.
    """

    def __init__(
        self, identify: Identify, sites: SitePolicy, buffered: Counter[str] | None = None
    ) -> None:
        self._identify = identify
        self._sites = sites
        self._uploads = Uploads(Counter() if buffered is None else buffered)

    @contextlib.asynccontextmanager
    async def enter(self, scope: Scope, headers: Headers, receive: Receive) -> AsyncIterator[Entry]:
        """Let a request in for the time of the block, or raise the error that refuses it."""
        tenant, is_locked, limits = await self._identify(scope, headers)
        if not is_locked:
            self._sites.check(headers)
        if scope["type"] == "websocket":
            yield Entry(receive, None)
        elif limits.is_file:
            async with self._uploads.file(tenant, limits, headers, receive) as receive_part:
                yield Entry(receive_part, None)
        else:
            body = await self._uploads.receive(tenant, limits, headers, receive)
            try:
                yield Entry(_replay(body, receive), body)
            finally:
                self._uploads.release(tenant, len(body))


@dataclass(eq=False)
class DoorMiddleware:
    """Puts an app behind a door. `refusal` makes the reply to a request that is not let in."""

    app: ASGIApp
    door: Door
    refusal: Callable[[CorralError, Headers], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        async with contextlib.AsyncExitStack() as stack:
            try:
                entry = await stack.enter_async_context(self.door.enter(scope, headers, receive))
            except ClientDisconnect:
                return
            except CorralError as error:
                is_http = scope["type"] == "http"
                refusal = self.refusal(error, headers) if is_http else WebSocketClose()
                await refusal(scope, receive, send)
                return
            await self.app(scope, entry.receive, send)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def cluster_guard(app: ASGIApp) -> ASGIApp:
    """Admit holders of the cluster token or, where there is none, programs on this machine."""
    expected = cluster_headers().get("authorization", "").encode()

    async def identify(scope: Scope, headers: Headers) -> Sender:
        given = headers.get("authorization", "").encode("latin-1")
        if expected and not hmac.compare_digest(given, expected):
            raise Unauthorized(f"{TOKEN_VARIABLE} is missing or wrong.")
        return Sender("", bool(expected), _LIMITS)

    sites = SitePolicy(
        host_remedy=f"Set {TOKEN_VARIABLE} to the same secret for all roles.",
        origin_remedy="Browsers may not call the cluster's own routes.",
    )
    return DoorMiddleware(app, Door(identify, sites), _refusal)


def _refusal(error: CorralError, _: Headers) -> Response:
    return PlainTextResponse(str(error), error.status)
