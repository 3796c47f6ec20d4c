"""FastAPI's routing, with JSON bodies that are read within limits and off the event loop."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.utils import get_flat_dependant
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders

from corral.errors import InvalidRequest
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, read_body
from corral.gateway.http.errors import ErrorBody
from corral.gateway.http.middleware import context_of
from corral.gateway.http.replies import whole_body

B = TypeVar("B", bound=Body)


async def _context(request: Request) -> RequestContext:
    return context_of(request.scope)


Context = Annotated[RequestContext, Depends(_context)]
"""The type of an endpoint's parameter that receives the request's context."""


def from_app_state(name: str) -> Any:
    """Return the dependency for a parameter that receives this member of `app.state`."""

    async def member(request: Request) -> Any:
        return getattr(request.app.state, name)

    return Depends(member)


def new_router(tag: str) -> APIRouter:
    """Return a router whose endpoints take a subclass of `Body` as their JSON body."""
    failure = {"model": ErrorBody}
    return APIRouter(
        route_class=_Route,
        tags=[tag],
        strict_content_type=False,
        responses={"4XX": failure, "5XX": failure},
    )


class _Route(APIRoute):
    """Validates the body before FastAPI's handler runs, and notes unknown fields as ignored.

    The handler runs again if its model is replaced while it waits for a worker, or for a fallback.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = {field.alias for field in get_flat_dependant(self.dependant).query_params}
        model = self.body_field and self.body_field.field_info.annotation
        body_model = model if isinstance(model, type) and issubclass(model, Body) else None

        async def validate_and_handle(request: Request) -> Response:
            context = context_of(request.scope)
            if request.scope["query_string"]:
                context.ignore(name for name in request.query_params if name not in known)
            if body_model:
                request = _JsonRequest(request.scope, request.receive)
                await request.validate(body_model, context)
            return await context.with_fallbacks(partial(handle, request))

        return validate_and_handle


class _JsonRequest(Request):
    """A request whose `json` is a valid model already, which FastAPI then passes on as it is."""

    async def validate(self, model: type[Body], context: RequestContext) -> None:
        # A body is JSON whatever its label says, and curl labels it a form.
        del MutableHeaders(scope=self.scope)["content-type"]
        self._validated = await _read(context, await self.body(), model)

    async def json(self) -> Body:
        return self._validated


async def _read(context: RequestContext, raw: bytes, kind: type[B]) -> B:
    read = partial(read_body, raw, kind, context.limits)
    body, unknown = await context.threads.run_unless_small(read)
    context.ignore(unknown)
    return body


async def call_endpoint(
    kind: type[B],
    endpoint: Callable[[B, RequestContext], Awaitable[Response]],
    context: RequestContext,
    raw: bytes,
) -> bytes:
    """Return the JSON that a route would answer to this body."""
    context.size = len(raw)
    body = await _read(context, raw, kind)
    for name in ("stream", "background"):
        if name in kind.model_fields and getattr(body, name):
            raise InvalidRequest(f"{name} is true, which a batch's line cannot be.", param=name)
    return await whole_body(await context.with_fallbacks(partial(endpoint, body, context)))
