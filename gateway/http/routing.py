"""Routes that FastAPI documents but does not run: its own body handling is slow and blocks."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.gateway.generation.context import Exchange
from corral.gateway.http.bodies import read_body
from corral.gateway.http.replies import json_reply


def _exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["corral"]
    return exchange


Current = Annotated[Exchange, Depends(_exchange_of)]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class _Route(APIRoute):
    """Calls its endpoint with the `exchange`, the URL's parameters as text, and any `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        body = inspect.signature(self.endpoint).parameters.get("body")
        queries = {field.name for field in self.dependant.query_params}

        async def handle(request: Request) -> Response:
            exchange = _exchange_of(request)
            arguments = {"exchange": exchange, **request.path_params}
            if request.scope["query_string"]:
                given = request.query_params
                arguments |= {name: given[name] for name in queries if name in given}
                exchange.ignore(name for name in given if name not in queries)
            if body:
                arguments["body"], unknown = await exchange.off_loop_if_big(
                    lambda: read_body(exchange.body, body.annotation, exchange.limits)
                )
                exchange.ignore(unknown)
            result = await self.endpoint(**arguments)
            return result if isinstance(result, Response) else json_reply(result)

        return handle


class Shortcut:
    """Takes a POST straight to its route, past the layers of FastAPI that it has no use for."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._posts = {
            route.path: (route, route.get_route_handler())
            for route in routes
            if isinstance(route, _Route) and route.methods == {"POST"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (found := self._posts.get(scope["path"])):
            scope["route"], handle = found
            await (await handle(Request(scope)))(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def new_router(tag: str) -> APIRouter:
    failure = {"model": ErrorBody}
    return APIRouter(route_class=_Route, tags=[tag], responses={"4XX": failure, "5XX": failure})
