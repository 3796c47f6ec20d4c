"""Wraps every request: its id, the door, its errors, its log line, and a client that leaves."""

import asyncio
import re
import secrets
import string
from dataclasses import replace
from urllib.parse import quote as percent_encode
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from corral.errors import BodyTimedOut, CorralError
from corral.gateway.accounts.callers import ANYONE, STRANGER
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.report import report
from corral.gateway.generation.services import Services
from corral.gateway.http.authentication import authenticate
from corral.gateway.http.errors import error_reply
from corral.runtime.door import Door, Sender
from corral.runtime.sites import SitePolicy
from corral.runtime.uploads import BodyLimits

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MAX_IGNORED_HEADER = 2000
_FILE_UPLOAD = "POST", "/v1/files"
_RECORDING_UPLOADS = ("POST", "/v1/audio/transcriptions"), ("POST", "/v1/audio/translations")
_CLIENT_LEFT = 499
_CANCEL_AGAIN_SECONDS = 0.1
_CONTEXT = "corral.context"


def context_of(scope: Scope) -> RequestContext:
    """Return the context that `RequestMiddleware` has made for this request."""
    context: RequestContext = scope[_CONTEXT]
    return context


class RequestMiddleware:
    """Makes each request's context, and closes it however the request ends.

    It is pure ASGI, because Starlette's HTTP middleware is slow per event and hides disconnects.
    """

    def __init__(self, app: ASGIApp, services: Services, sites: SitePolicy) -> None:
        self._app = app
        self._services = services
        settings = services.settings
        self._door = Door(self._identify, sites, services.buffered_bytes)
        self._body_limits = BodyLimits(
            settings.limits.max_body_bytes,
            max_buffered_bytes=settings.max_buffered_bytes,
            timeout=settings.body_timeout,
        )
        self._file_limits = replace(
            self._body_limits,
            max_bytes=settings.storage.max_file_bytes,
            flag="--max-file-bytes",
            is_file=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await WebSocketClose()(scope, receive, send)
            return
        headers = Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12)
        context = scope[_CONTEXT] = RequestContext(self._services, request_id)
        reply = _Reply(send, context)
        if scope["method"] == "POST":
            context.trace(headers)
        try:
            async with self._door.enter(scope, headers, receive) as entry:
                if (scope["method"], scope["path"]) in _RECORDING_UPLOADS:
                    await self._serve_until_disconnect(scope, entry.receive, receive, reply)
                elif entry.body is None:
                    await self._app(scope, entry.receive, reply.send)
                else:
                    context.size = len(entry.body)
                    await self._serve_until_disconnect(scope, entry.receive, receive, reply)
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = context.fail(cause)
            if not reply.status:
                await self._refusal(error, scope, headers)(scope, receive, reply.send)
        finally:
            context.close()
            del scope[_CONTEXT]  # An idle connection keeps its last request's scope.
        self._record(scope, context, reply)

    async def _identify(self, scope: Scope, headers: Headers) -> Sender:
        context = context_of(scope)
        await authenticate(context, scope["path"], headers)
        is_file = (scope["method"], scope["path"]) == _FILE_UPLOAD
        limits = self._file_limits if is_file else self._body_limits
        if (scope["method"], scope["path"]) in _RECORDING_UPLOADS:
            limits = replace(self._file_limits, is_recording=True)
        if context.caller is STRANGER:  # The routes that need no key take no body.
            limits = replace(limits, max_bytes=0, flag="this route takes none")
        return Sender(context.tenant, context.caller is not ANYONE, limits)

    def _refusal(self, error: CorralError, scope: Scope, headers: Headers) -> Response:
        """Return an error's reply. A browser that opens /docs is led through the sign-in."""
        is_page = scope["path"] == "/docs" and "text/html" in headers.get("accept", "")
        if is_page and error.status == 401 and (url := self._sign_in_url()):
            return RedirectResponse(url, 303)
        return error_reply(error, scope["path"], headers)

    def _sign_in_url(self) -> str | None:
        sign_in = self._services.directory.policy.sign_in
        prefix = urlsplit(sign_in.url or "").path.rstrip("/")
        return f"auth/sign-in?next={percent_encode(prefix)}/docs" if sign_in.oidc else None

    def _record(self, scope: Scope, context: RequestContext, reply: "_Reply") -> None:
        """Count and log the request. Nothing that a client wrote goes into a label."""
        route = getattr(scope.get("route"), "path", "other")
        metrics, error = self._services.metrics, context.error
        status = reply.recorded_status()
        metrics.requests.labels(route, status).inc()
        if error:
            metrics.errors.labels(error.code).inc()
        if scope["method"] == "POST" or (error and route != "/ready"):
            report(context, route, status)

    async def _serve_until_disconnect(
        self, scope: Scope, receive_body: Receive, receive: Receive, reply: "_Reply"
    ) -> None:
        """Run the app, and cancel it if the client leaves, whatever it is waiting for."""
        task, cancels = asyncio.current_task(), 0
        assert task
        has_body = asyncio.Event()
        if (scope["method"], scope["path"]) not in _RECORDING_UPLOADS:
            has_body.set()

        async def receive_part() -> Message:
            message = await receive_body()
            if not message.get("more_body"):
                has_body.set()
            return message

        async def watch() -> None:
            nonlocal cancels
            await has_body.wait()
            await receive()  # The body is read, so only a disconnect can come.
            # Python 3.11's `wait_for`, which libraries use, can swallow a cancellation.
            while not reply.complete:
                cancels += 1
                task.cancel()
                await asyncio.sleep(_CANCEL_AGAIN_SECONDS)

        watcher = asyncio.create_task(watch())
        try:
            await self._app(scope, receive_part, reply.send)
        except asyncio.CancelledError:
            if cancels and task.cancelling() == cancels:
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()
            for _ in range(cancels):
                task.uncancel()


class _Reply:
    """Adds Corral's headers to a reply, and notes its status and whether it was sent whole."""

    def __init__(self, send: Send, context: RequestContext) -> None:
        self._send = send
        self._context = context
        self.status, self.complete = 0, False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self._headers()]
        else:
            self.complete = not message.get("more_body")
        await self._send(message)

    def recorded_status(self) -> int:
        """Return the status to log. A refusal has its own, also after a keep-alive's 200."""
        error = self._context.error
        if error and not (self.complete and self._context.has_begun):
            return error.status
        return self.status if self.complete else _CLIENT_LEFT

    def _headers(self) -> list[tuple[bytes, bytes]]:
        context = self._context
        ignored = ", ".join(percent_encode(name[:100], safe="/[]") for name in context.ignored)
        if len(ignored) > _MAX_IGNORED_HEADER:
            ignored = ignored[:_MAX_IGNORED_HEADER].rpartition(", ")[0] + ", ..."
        worker = context.worker_id or context.awaited_worker_id
        is_known = context.has_begun or (
            (worker or context.provider_call) and not context.has_fallback
        )
        model = context.model if is_known and not context.conceal else ""
        headers = {
            b"x-request-id": context.request_id,
            b"request-id": context.request_id,  # Anthropic's name for it.
            b"x-corral-worker": "" if context.conceal else worker,
            b"x-corral-model": percent_encode(model, safe=string.punctuation),
            b"x-corral-ignored": ignored,
        }
        for balance in context.bill.tightest_quotas():
            unit = balance.unit.encode()
            headers[b"x-ratelimit-limit-" + unit] = str(balance.quota.amount)
            headers[b"x-ratelimit-remaining-" + unit] = str(balance.remaining)
            headers[b"x-ratelimit-reset-" + unit] = _duration(balance.renews_in)
        if isinstance(context.error, BodyTimedOut):
            headers[b"connection"] = "close"
        return [(name, value.encode()) for name, value in headers.items() if value]


def _duration(seconds: int) -> str:
    """Return a time as OpenAI's headers spell it, such as `59s`, `6m0s` or `1h0m5s`."""
    hours, minutes = divmod(seconds // 60, 60)
    if hours:
        return f"{hours}h{minutes}m{seconds % 60}s"
    if minutes:
        return f"{minutes}m{seconds % 60}s"
    return f"{seconds}s"
