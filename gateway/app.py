"""Puts the gateway together."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from corral import __version__
from corral.errors import CorralError, quote
from corral.gateway.api.anthropic import routes as anthropic
from corral.gateway.api.native import choose, counting, tokens
from corral.gateway.api.native import status as overview
from corral.gateway.api.openai import chat, completions, embeddings
from corral.gateway.api.responses import routes as responses
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.generation.services import Services
from corral.gateway.http.middleware import Edge
from corral.gateway.http.routing import Shortcut
from corral.runtime.server import Listener, Stop, serving
from corral.settings import GatewaySettings


def create_app(services: Services) -> FastAPI:
    settings = services.settings
    app = FastAPI(title="Corral", version=__version__, redoc_url=None)
    for dialect in (
        chat,
        choose,
        completions,
        tokens,
        counting,
        embeddings,
        responses,
        anthropic,
        overview,
    ):
        app.include_router(dialect.router)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Shortcut, app.routes)
    app.add_middleware(Edge, services)
    if settings.cors_origin:
        # Outermost, so that a page can read errors too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in settings.cors_origin],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


@contextlib.asynccontextmanager
async def running_gateway(
    listener: Listener,
    controllers: list[str],
    settings: GatewaySettings,
    stop: Stop,
    wrap: Callable[[ASGIApp], ASGIApp] | None = None,
) -> AsyncIterator[Fleet]:
    """On leaving, running answers get the time that `stop` allows, and then a clear error."""
    async with (
        contextlib.aclosing(Services(settings)) as services,
        asyncio.TaskGroup() as group,
    ):
        app = create_app(services)
        gc.freeze()  # Or each full collection stalls every stream to walk over the libraries.
        watching = group.create_task(services.fleet.watch(controllers))
        async with serving(wrap(app) if wrap else app, listener, int(settings.drain_seconds) + 3):
            yield services.fleet
            asyncio.get_running_loop().call_later(
                stop.grace(settings.drain_seconds), watching.cancel
            )
        watching.cancel()


async def _no_such_route(request: Request, cause: Exception) -> NoReturn:
    assert isinstance(cause, HTTPException)
    allowed = (cause.headers or {}).get("Allow")
    error = CorralError(
        f"There is no route {request.method} {quote(request.scope['path'])}. "
        + (f"Use {allowed}." if allowed else "OpenAI clients need a base URL that ends in /v1.")
    )
    error.status, error.code = cause.status_code, "unknown_route"
    raise error
