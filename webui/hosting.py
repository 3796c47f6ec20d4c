"""Serves the UI on a port of its own, or on a gateway's. Gradio is imported only then."""

import asyncio
import contextlib
import importlib.util
from collections.abc import AsyncIterator, Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from corral.client.gateway import GatewayClient
from corral.runtime.server import Listener, serving
from corral.settings import AccessSettings


def is_installed() -> bool:
    return importlib.util.find_spec("gradio") is not None


@contextlib.asynccontextmanager
async def running_ui(
    listener: Listener, client: GatewayClient, access: AccessSettings
) -> AsyncIterator[None]:
    """Serve the UI on a port of its own during the block."""
    # The client closes first. That ends what waits for the gateway, so the server stops at once.
    async with _page(listener, client, access, "/") as app, serving(app, listener), client:
        yield


@contextlib.asynccontextmanager
async def _page(
    listener: Listener, client: GatewayClient, access: AccessSettings, path: str
) -> AsyncIterator[ASGIApp]:
    # The import takes seconds, so it runs in a thread while any workers load.
    await asyncio.to_thread(importlib.import_module, "corral.webui.app")
    from corral.webui.app import ui_app

    access = listener.with_own_name(access)
    async with ui_app(client, path, access, is_loopback=listener.is_loopback) as app:
        yield app


@contextlib.asynccontextmanager
async def gateway_wrapper(
    listener: Listener, client: GatewayClient, access: AccessSettings
) -> AsyncIterator[Callable[[ASGIApp], ASGIApp]]:
    """Yield a wrapper that adds the UI at /ui to the gateway's app, and leads there from /.

    The UI's page needs no API key; its calls do.
    """
    async with client, _page(listener, client, access, "/ui") as page:

        def wrap(api: ASGIApp) -> ASGIApp:
            async def route(scope: Scope, receive: Receive, send: Send) -> None:
                is_page = scope["path"] == "/" or f"{scope['path']}/".startswith("/ui/")
                await (page if is_page else api)(scope, receive, send)

            return route

        yield wrap
