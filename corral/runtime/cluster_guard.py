"""The door of controllers and workers, at which the cluster token identifies a caller."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Scope

from corral.errors import CorralError, Unauthorized
from corral.protocol.cluster_token import TOKEN_VARIABLE, cluster_headers
from corral.runtime.door import Caller, Door, DoorMiddleware
from corral.runtime.sites import SitePolicy
from corral.runtime.uploads import BodyLimits

# The largest body is a profile, whose tokenizer has tens of megabytes.
_LIMITS = BodyLimits(2**28, "a fixed one", max_buffered_bytes=2**32)


def cluster_guard(app: ASGIApp) -> ASGIApp:
    """Admit holders of the cluster token or, where there is none, programs on this machine."""
    expected = cluster_headers().get("authorization", "").encode()

    async def identify(scope: Scope, headers: Headers) -> Caller:
        given = headers.get("authorization", "").encode("latin-1")
        if expected and not hmac.compare_digest(given, expected):
            raise Unauthorized(f"{TOKEN_VARIABLE} is missing or wrong.")
        return Caller("", bool(expected), _LIMITS)

    sites = SitePolicy(
        host_remedy=f"Set {TOKEN_VARIABLE} to the same secret for all roles.",
        origin_remedy="Browsers may not call the cluster's own routes.",
    )
    return DoorMiddleware(app, Door(identify, sites), _refusal)


def _refusal(error: CorralError, _: Headers) -> Response:
    return PlainTextResponse(str(error), error.status)
