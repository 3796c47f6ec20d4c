"""Relays the gateway's sign-in, so that its cookie is set for a UI that has a port of its own."""

from fastapi import APIRouter, Request
from starlette.responses import PlainTextResponse, Response

from corral.client.gateway import GatewayClient
from corral.errors import CorralError
from corral.webui.credentials import relayed
from corral.webui.errors import explain

_RETURNED = (b"location", b"set-cookie", b"content-type", b"cache-control", b"retry-after")


def relay_routes(gateway: GatewayClient) -> APIRouter:
    router = APIRouter()

    @router.api_route("/auth/{step}", methods=["GET", "POST"])
    async def relay(step: str, request: Request) -> Response:
        headers = list(relayed(request.headers))
        # The gateway builds its redirect URI from these. A proxy in front of the UI knows better.
        own = {"x-forwarded-proto": request.url.scheme, "x-forwarded-host": request.url.netloc}
        headers += [(name, value) for name, value in own.items() if name not in request.headers]
        try:
            reply = await gateway.relay(
                request.method, f"/auth/{step}?{request.url.query}", headers
            )
        except CorralError as error:
            return PlainTextResponse(explain(error), 503)
        response = Response(reply.content, reply.status)
        for name, value in reply.headers:
            if name.lower() in _RETURNED:
                response.raw_headers.append((name.lower(), value))
        return response

    return router
