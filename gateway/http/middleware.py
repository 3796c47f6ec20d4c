"""What happens around every request: its id, key, size, errors, record, and client leaving."""

import asyncio
import logging
import re
import secrets
import time
from urllib.parse import quote as percent_encode

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.errors import BodyTooLarge, CorralError, Unauthorized
from corral.gateway.accounts.keys import Key
from corral.gateway.generation.context import Exchange
from corral.gateway.generation.services import Services
from corral.gateway.http.replies import error_reply

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MAX_IGNORED_HEADER = 2000
_OPEN_PATHS = ("/health", "/ready")
_CLIENT_LEFT = 499


class Edge:
    """Pure ASGI: Starlette's HTTP middleware is slow per event, and hides disconnects."""

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12)
        exchange = scope["corral"] = Exchange(self._services, request_id)
        reply = _Reply(send, exchange)
        try:
            exchange.key = self._authenticate(scope["path"], headers)
            exchange.body = await _read_body(headers, receive, exchange.limits.max_body_bytes)
            await self._serve_while_wanted(scope, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, CorralError):
                log.exception("Request %s failed", request_id)
                error = CorralError(
                    f"The gateway failed. Its log has the cause, under {request_id}."
                )
            exchange.error = error
            if not reply.status:
                await error_reply(error, scope["path"])(scope, receive, reply.send)
        finally:
            exchange.close()
        self._record(scope, exchange, reply)

    def _authenticate(self, path: str, headers: Headers) -> Key | None:
        keyring = self._services.keyring
        if not keyring.is_locked or path in _OPEN_PATHS:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if key := next(filter(None, map(keyring.find, given)), None):
            return key
        raise Unauthorized(
            "The API key is not valid."
            if any(given)
            else "An API key is needed, as Authorization: Bearer KEY."
        )

    def _record(self, scope: Scope, exchange: Exchange, reply: "_Reply") -> None:
        """Nothing that a client wrote goes into a label or the log, not even an error's message."""
        route = getattr(scope.get("route"), "path", "other")
        status = reply.status if reply.complete else _CLIENT_LEFT
        metrics, usage, error = self._services.metrics, exchange.usage, exchange.error
        metrics.requests.labels(route, status).inc()
        if error:
            metrics.errors.labels(error.code).inc()
        if scope["method"] == "POST" or (error and route != "/ready"):
            fields = {
                "request_id": exchange.request_id,
                "route": route,
                "status": status,
                "error": error and error.code,
                "key": exchange.key and exchange.key.name,
                "model": exchange.model,
                "worker": exchange.worker_id,
                "prompt_tokens": usage and usage.prompt_tokens,
                "completion_tokens": usage and usage.completion_tokens,
                "ms": round((time.monotonic() - exchange.arrived) * 1000),
            }
            log.info(
                "request",
                extra={"fields": {k: v for k, v in fields.items() if v not in (None, "")}},
            )

    async def _serve_while_wanted(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        """A client that leaves cancels its request, whatever that is waiting for."""

        async def watch(deadline: asyncio.Timeout) -> None:
            await receive()  # The body is read, so only a disconnect can come.
            if not reply.complete:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch(deadline))
                try:
                    await self._app(scope, receive, reply.send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientDisconnect from None
            raise


async def _read_body(headers: Headers, receive: Receive, limit: int) -> bytes:
    declared, size, parts = int(headers.get("content-length", 0)), 0, []
    while max(declared, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise BodyTooLarge(
        f"The request body has {declared or f'at least {size}'} bytes; "
        f"the limit is {limit} (--max-body-bytes)."
    )


class _Reply:
    def __init__(self, send: Send, exchange: Exchange) -> None:
        self._send = send
        self._exchange = exchange
        self.status, self.complete = 0, False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._headers()]
        else:
            self.complete = not message.get("more_body")
        await self._send(message)

    def _headers(self) -> list[tuple[bytes, bytes]]:
        exchange = self._exchange
        ignored = ", ".join(percent_encode(name[:100]) for name in dict.fromkeys(exchange.ignored))
        if len(ignored) > _MAX_IGNORED_HEADER:
            ignored = ignored[:_MAX_IGNORED_HEADER].rpartition(", ")[0] + ", ..."
        headers = {
            b"x-request-id": exchange.request_id,
            b"request-id": exchange.request_id,  # Anthropic's name for it.
            b"x-corral-worker": exchange.worker_id,
            b"x-corral-ignored": ignored,
        }
        return [(name, value.encode()) for name, value in headers.items() if value]
