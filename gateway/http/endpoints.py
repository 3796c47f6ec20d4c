"""Calls a route's function without HTTP, for the lines of a batch."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.responses import Response

from corral.errors import InvalidRequest
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, read_body
from corral.gateway.http.replies import whole_body

B = TypeVar("B", bound=Body)


async def call_endpoint(
    kind: type[B],
    endpoint: Callable[[B, RequestContext], Awaitable[Response]],
    context: RequestContext,
    raw: bytes,
) -> bytes:
    """Return the JSON that a route would answer to this body."""
    context.size = len(raw)
    body, unknown = await context.threads.run_unless_small(
        lambda: read_body(raw, kind, context.limits)
    )
    context.ignore(unknown)
    for name in ("stream", "background"):
        if name in kind.model_fields and getattr(body, name):
            raise InvalidRequest(f"{name} is true, which a batch's line cannot be.", param=name)
    return await whole_body(await endpoint(body, context))
