"""The UI's door. Only the gateway knows the callers and the limits, so the UI asks it."""

import asyncio
import contextlib
import hashlib
import re
import time
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from cachetools import LRUCache
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from corral.client.errors import Refused
from corral.client.gateway import GatewayClient
from corral.errors import Conflict, CorralError, Forbidden, Unauthorized
from corral.runtime.door import Door, DoorMiddleware, Sender
from corral.runtime.sites import SitePolicy, check_own_site
from corral.runtime.uploads import BodyLimits
from corral.runtime.waiting import wait_at_most
from corral.settings import FREE_BYTES, AccessSettings, Limits, from_flat
from corral.webui.credentials import credentials_in, typed_key
from corral.webui.errors import explain, is_lost_connection
from corral.webui.parsers import Parsers
from corral.webui.visitor import NO_GATEWAY, READ_SECONDS, VISITOR, Visitor

# The page, at which a visitor enters their key, and its files. Gradio's other routes are closed.
_PAGE_FILES = re.compile(
    r"/?|/(config|theme\.css|favicon\.ico|manifest\.json)|/(assets|static|corral/static)/.+"
)
# The gateway's sign-in, which a UI on a port of its own relays.
_SIGN_IN = re.compile(r"/auth/(methods|sign-in|callback|sign-out)")
_NO_BODY = BodyLimits(0, "this route takes none")
_TRUST_SECONDS = 1
_PAGE_SECONDS = 5


class _OtherPerson(Conflict):
    code = "other_person"


@dataclass(frozen=True)
class _Answer:
    """What the gateway's `/me` said about some credentials, and when."""

    me: dict[str, Any]
    time: float


def behind_door(
    app: ASGIApp,
    path: str,
    gateway: GatewayClient,
    parsers: Parsers,
    access: AccessSettings,
    *,
    is_loopback: bool,
) -> ASGIApp:
    """Put the UI that is served under `path` behind its door."""
    root = path.rstrip("/")
    visitors = _Visitors(root, gateway, parsers, may_be_keyless=is_loopback or access.no_auth)
    sites = SitePolicy(access, origin_remedy="Only the UI's own page may call it.")

    async def only_what_the_page_uses(scope: Scope, receive: Receive, send: Send) -> None:
        if _is_open(scope, root) or scope["path"].startswith(f"{root}/corral/"):
            await app(scope, receive, send)
        elif scope["type"] == "http":
            await JSONResponse({"error": "The UI has no such route."}, 404)(scope, receive, send)
        else:
            await WebSocketClose()(scope, receive, send)

    return DoorMiddleware(only_what_the_page_uses, Door(visitors.identify, sites), refusal)


def refusal(error: CorralError, headers: Headers) -> Response:
    """Return an error as the page's scripts read it."""
    if is_lost_connection(error):
        return JSONResponse({"error": explain(error), "trouble": NO_GATEWAY}, 503)
    status = error.http_status if isinstance(error, Refused) else error.status
    message = explain(error, has_key=bool(typed_key(headers)))
    reply = {"error": message, "code": error.code, "needsKey": error.code == Unauthorized.code}
    return JSONResponse(reply, 400 if status in (None, 500) else status or 400)


class _Visitors:
    """Identifies visitors by their keys, their sessions or their proxy's word."""

    def __init__(
        self, root: str, gateway: GatewayClient, parsers: Parsers, *, may_be_keyless: bool
    ) -> None:
        self._root = root
        self._gateway = gateway
        self._parsers = parsers
        self._may_be_keyless = may_be_keyless
        self._answers = LRUCache[bytes, _Answer](10_000)
        self._is_keyless = False
        self._page_checked_at = -float("inf")
        self._checking_page = asyncio.Lock()

    async def identify(self, scope: Scope, headers: Headers) -> Sender:
        if _is_open(scope, self._root):
            await self._check_for_page()
            return self._sender("", _NO_BODY)
        visitor = Visitor(self._gateway, credentials_in(headers), self._parsers)
        me = await self._ask(visitor)
        given = me["request_limits"]
        visitor = replace(
            visitor,
            tenant=me["person"] or me["key"] or "",
            limits=from_flat(Limits, given),
            person=me["person"] or "",
            via=me["via"],
        )
        if visitor.via and not typed_key(headers):
            check_own_site(headers)
        _check_same_person(visitor, headers)
        scope[VISITOR] = visitor
        max_bytes = visitor.limits.max_body_bytes
        if scope["path"].endswith("/check-file"):  # The file is in Base64.
            max_bytes += max_bytes // 3 + FREE_BYTES
        limits = BodyLimits(
            max_bytes, max_buffered_bytes=given["max_buffered_bytes"], timeout=given["body_timeout"]
        )
        if scope["path"].endswith("/transcript"):
            limits = replace(
                limits,
                max_bytes=given["max_file_bytes"],
                flag="--max-file-bytes",
                is_file=True,
                is_recording=True,
            )
        return self._sender(visitor.tenant, limits)

    def _sender(self, tenant: str, limits: BodyLimits) -> Sender:
        if self._is_keyless and not self._may_be_keyless:
            raise Forbidden(
                "This UI listens beyond loopback, and its gateway has no keys. "
                "Give the gateway keys, or start the UI with --no-auth."
            )
        return Sender(tenant, not self._is_keyless, limits)

    async def _check_for_page(self) -> None:
        """Find out whether the gateway has keys. The page loads even if it is away."""
        async with self._checking_page:
            if time.monotonic() > self._page_checked_at + _PAGE_SECONDS:
                with contextlib.suppress(CorralError):
                    await wait_at_most(1, self._ask(Visitor(self._gateway, (), self._parsers)))
                self._page_checked_at = time.monotonic()

    async def _ask(self, visitor: Visitor) -> dict[str, Any]:
        """Return what the gateway says of a visitor. While it is away, its last word stands."""
        digest = hashlib.sha256(repr(visitor.credentials).encode()).digest()
        last = self._answers.get(digest)
        if last and time.monotonic() < last.time + _TRUST_SECONDS:
            return last.me
        try:
            me: dict[str, Any] = await visitor.get("/me?limits=false", 1 if last else READ_SECONDS)
        except CorralError as error:
            if not (last and is_lost_connection(error)):
                self._answers.pop(digest, None)
                self._is_keyless &= error.code != Unauthorized.code
                raise
            me = last.me
        else:
            self._is_keyless = me["via"] is None
        self._answers[digest] = _Answer(me, time.monotonic())
        return me


def _is_open(scope: Scope, root: str) -> bool:
    """Return whether a request needs no caller: it is for the page, its files or the sign-in."""
    if scope["type"] == "http" and _SIGN_IN.fullmatch(scope["path"]):
        return True
    is_read = scope.get("method") in ("GET", "HEAD")
    return is_read and bool(_PAGE_FILES.fullmatch(scope["path"].removeprefix(root)))


def _check_same_person(visitor: Visitor, headers: Headers) -> None:
    """Refuse a page that was opened for someone else, so that it cannot mix two people's chats."""
    expected = headers.get("x-corral-person")
    person = visitor.person if visitor.is_signed_in else ""
    if expected is not None and unquote(expected) != person:
        raise _OtherPerson("Someone else is signed in now. Reload the page.")
