"""Puts the gateway together."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from corral import __version__
from corral.gateway.api.anthropic import routes as anthropic
from corral.gateway.api.arena import routes as arena
from corral.gateway.api.audio import routes as audio
from corral.gateway.api.native import account, choose, counting, docs, rerank, status, tokens
from corral.gateway.api.openai import batches, chat, completions, embeddings, files, models
from corral.gateway.api.people import chats, keys, sign_in
from corral.gateway.api.responses import routes as responses
from corral.gateway.api.responses.background import BackgroundResponses
from corral.gateway.api.responses.request import ResponsesRequest
from corral.gateway.api.responses.store import ResponseStore
from corral.gateway.fleet.fleet import Fleet
from corral.gateway.generation.services import Services
from corral.gateway.http.errors import reraise_http_exception, reraise_validation_error
from corral.gateway.http.middleware import RequestMiddleware
from corral.gateway.http.routing import call_endpoint
from corral.gateway.jobs.batches import Endpoint, run_batch
from corral.gateway.jobs.leases import Kind
from corral.gateway.jobs.runner import Handler, JobRunner
from corral.gateway.jobs.upkeep import keep_up, open_database
from corral.runtime.server import Listener, Stop, serving
from corral.runtime.sites import SitePolicy
from corral.settings import GatewaySettings

_CATCH_UP_SECONDS = 10

# Routes are tried in this order, so the busiest come first.
_APIS = (
    chat,
    completions,
    responses,
    anthropic,
    embeddings,
    rerank,
    audio,
    choose,
    tokens,
    counting,
    models,
    status,
    files,
    batches,
    account,
    arena,
    sign_in,
    keys,
    chats,
    docs,
)


def create_app(services: Services) -> FastAPI:
    """Return the gateway's routes behind its middleware."""
    settings = services.settings
    app = FastAPI(title="Corral", version=__version__, docs_url=None, redoc_url=None)
    app.state.responses = ResponseStore(
        services.redis, services.database, settings.store_bytes, settings.store_seconds
    )
    app.state.jobs = JobRunner(services)
    app.state.background = BackgroundResponses(services, app.state.responses, app.state.jobs)
    services.metrics.expose(app.state.jobs)
    for api in _APIS:
        app.include_router(api.router)
    app.add_exception_handler(HTTPException, reraise_http_exception)
    app.add_exception_handler(RequestValidationError, reraise_validation_error)
    app.add_middleware(
        RequestMiddleware, services, SitePolicy(settings.access, settings.cors_origin)
    )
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


def _job_handlers(app: FastAPI, services: Services) -> dict[Kind, Handler]:
    """Return what runs each kind of job. A batch's lines enter at their routes' functions."""
    respond = partial(responses.respond, store=app.state.responses)
    endpoints: dict[str, Endpoint] = {
        "/v1/chat/completions": partial(call_endpoint, chat.ChatRequest, chat.chat_completions),
        "/v1/completions": partial(
            call_endpoint, completions.CompletionRequest, completions.completions
        ),
        "/v1/embeddings": partial(
            call_endpoint, embeddings.EmbeddingRequest, embeddings.embeddings
        ),
        "/v1/responses": partial(call_endpoint, ResponsesRequest, respond),
    }
    return {"batch": partial(run_batch, services, endpoints), "response": app.state.background.run}


@contextlib.asynccontextmanager
async def running_gateway(
    listener: Listener,
    controllers: list[str],
    settings: GatewaySettings,
    stop: Stop,
    wrap: Callable[[ASGIApp], ASGIApp] | None = None,
) -> AsyncIterator[Fleet]:
    """Run a gateway for the duration of the block.

    On exit, running answers get the time that `stop` allows, and then end with a clear error.
    Jobs are left to other gateways at once.
    """
    settings = replace(settings, access=listener.with_own_name(settings.access))
    async with (
        contextlib.aclosing(Services(settings)) as services,
        asyncio.TaskGroup() as group,
    ):
        app = create_app(services)
        # Without this, each full collection stalls every stream to walk the libraries' objects.
        gc.freeze()
        watching = group.create_task(services.fleet.watch(controllers))
        # Clients wait in the socket's queue meanwhile, which is better than a 503.
        if services.database.exists:
            stop.suspend_guards.append(services.database.between_writes)
            await open_database(services)
        await services.fleet.catch_up(_CATCH_UP_SECONDS)
        jobs = []
        upkeep = [group.create_task(services.history.record())]
        upkeep.append(group.create_task(services.directory.keyring.watch()))
        if services.database.exists:
            upkeep.append(group.create_task(services.directory.people.watch()))
            jobs.append(group.create_task(app.state.jobs.run(_job_handlers(app, services))))
            upkeep.append(group.create_task(keep_up(services, app.state.responses.save)))
        async with serving(wrap(app) if wrap else app, listener, int(settings.drain_seconds) + 3):
            yield services.fleet
            app.state.background.events.close()
            for task in jobs:
                task.cancel()
            asyncio.get_running_loop().call_later(
                stop.grace(settings.drain_seconds), watching.cancel
            )
        for task in (watching, *upkeep):
            task.cancel()
