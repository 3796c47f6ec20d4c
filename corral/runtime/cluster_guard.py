"""Middleware that checks the cluster token for controllers and workers."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from corral.protocol.cluster_token import TOKEN_VARIABLE, cluster_headers


class ClusterGuard:
    """Admits holders of the cluster token or, where there is none, anyone but a browser."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._expected = cluster_headers().get("authorization", "").encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        if refusal is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers) -> PlainTextResponse | None:
        if self._expected:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, self._expected):
                return PlainTextResponse(f"{TOKEN_VARIABLE} is missing or wrong.", 401)
        elif "origin" in headers:
            return PlainTextResponse("Browsers may not call the cluster's own routes.", 403)
        return None
