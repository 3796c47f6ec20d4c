"""`corral ui`, and the same UI under `corral serve`."""

import asyncio
import contextlib
import importlib.util
import logging
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

import uvloop

from corral.cli.flags import DEFAULT_URL, GatewayUrl, Port, gateway_root
from corral.cli.terminal import stop_on_signal
from corral.errors import SetupError
from corral.settings import ServerSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

    from corral.client.gateway import GatewayClient
    from corral.runtime.server import Listener

log = logging.getLogger(__name__)


def ui(server: ServerSettings, url: GatewayUrl = DEFAULT_URL, port: Port = 7860) -> None:
    """Chat, compare and count in the browser."""
    from corral.client.gateway import GatewayClient
    from corral.runtime.server import listen

    if not is_installed():
        raise SetupError.missing_extra("The UI", "ui")
    client, listener = GatewayClient(gateway_root(url)), listen(port, server)

    async def run() -> None:
        stop = stop_on_signal()
        async with running_ui(listener, client):
            log.info("The UI is at %s/", listener.url)
            await stop.wait()

    uvloop.run(run())


def is_installed() -> bool:
    return importlib.util.find_spec("gradio") is not None


@contextlib.asynccontextmanager
async def running_ui(listener: "Listener", client: "GatewayClient") -> AsyncIterator[None]:
    """Serve the UI on a port of its own during the block."""
    from corral.runtime.server import serving

    # The client closes first. That ends what waits for the gateway, so the server stops at once.
    async with _page(client, "/") as app, serving(app, listener), client:
        yield


@contextlib.asynccontextmanager
async def _page(client: "GatewayClient", path: str) -> AsyncIterator["ASGIApp"]:
    # The import takes seconds, so it runs in a thread while any workers load.
    await asyncio.to_thread(importlib.import_module, "corral.webui.app")
    from corral.webui.app import ui_app

    async with ui_app(client, path) as app:
        yield app


@contextlib.asynccontextmanager
async def gateway_wrapper(client: "GatewayClient") -> AsyncIterator["Callable[[ASGIApp], ASGIApp]"]:
    """Yield a wrapper that adds the UI at /ui to the gateway's app.

    The UI's page needs no API key; its calls do.
    """
    async with client, _page(client, "/ui") as page:

        def wrap(api: "ASGIApp") -> "ASGIApp":
            async def route(scope: "Scope", receive: "Receive", send: "Send") -> None:
                await (page if f"{scope['path']}/".startswith("/ui/") else api)(
                    scope, receive, send
                )

            return route

        yield wrap
