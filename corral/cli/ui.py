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
from corral.errors import CorralError, SetupError
from corral.settings import AccessSettings, ServerSettings

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

    from corral.client.gateway import GatewayClient
    from corral.runtime.server import Listener

log = logging.getLogger(__name__)

_ASK_SECONDS = 2


def ui(
    server: ServerSettings, access: AccessSettings, url: GatewayUrl = DEFAULT_URL, port: Port = 7860
) -> None:
    """Chat, compare and count in the browser."""
    from corral.client.gateway import GatewayClient
    from corral.runtime.server import listen

    if not is_installed():
        raise SetupError.missing_extra("The UI", "ui")
    client = GatewayClient(gateway_root(url))

    async def run() -> None:
        is_guarded = access.no_auth or not await _is_keyless(client.url)
        listener = listen(port, server, is_guarded=is_guarded)
        stop = stop_on_signal()
        async with running_ui(listener, client, access):
            log.info("The UI is at %s/", listener.url)
            await stop.wait()

    uvloop.run(run())


async def _is_keyless(url: str) -> bool:
    """Return whether the gateway answers without a key. If it is away, the UI's door finds out."""
    from corral.client.gateway import GatewayClient

    with contextlib.suppress(CorralError, TimeoutError):
        async with asyncio.timeout(_ASK_SECONDS), GatewayClient(url) as client:
            await client.call("/me")
            return True
    return False


def is_installed() -> bool:
    return importlib.util.find_spec("gradio") is not None


@contextlib.asynccontextmanager
async def running_ui(
    listener: "Listener", client: "GatewayClient", access: AccessSettings
) -> AsyncIterator[None]:
    """Serve the UI on a port of its own during the block."""
    from corral.runtime.server import serving

    # The client closes first. That ends what waits for the gateway, so the server stops at once.
    async with _page(listener, client, access, "/") as app, serving(app, listener), client:
        yield


@contextlib.asynccontextmanager
async def _page(
    listener: "Listener", client: "GatewayClient", access: AccessSettings, path: str
) -> AsyncIterator["ASGIApp"]:
    # The import takes seconds, so it runs in a thread while any workers load.
    await asyncio.to_thread(importlib.import_module, "corral.webui.app")
    from corral.webui.app import ui_app

    access = listener.with_own_name(access)
    async with ui_app(client, path, access, is_loopback=listener.is_loopback) as app:
        yield app


@contextlib.asynccontextmanager
async def gateway_wrapper(
    listener: "Listener", client: "GatewayClient", access: AccessSettings
) -> AsyncIterator["Callable[[ASGIApp], ASGIApp]"]:
    """Yield a wrapper that adds the UI at /ui to the gateway's app, and leads there from /.

    The UI's page needs no API key; its calls do.
    """
    async with client, _page(listener, client, access, "/ui") as page:

        def wrap(api: "ASGIApp") -> "ASGIApp":
            async def route(scope: "Scope", receive: "Receive", send: "Send") -> None:
                is_page = scope["path"] == "/" or f"{scope['path']}/".startswith("/ui/")
                await (page if is_page else api)(scope, receive, send)

            return route

        yield wrap
