"""`corral ui`: the browser UI in front of any gateway."""

import asyncio
import contextlib
import logging

import uvloop

from corral.cli.flags import DEFAULT_URL, GatewayUrl, Port, gateway_root
from corral.cli.terminal import stop_on_signal
from corral.errors import CorralError, SetupError
from corral.settings import AccessSettings, ServerSettings

log = logging.getLogger(__name__)

_ASK_SECONDS = 2


def ui(
    server: ServerSettings, access: AccessSettings, url: GatewayUrl = DEFAULT_URL, port: Port = 7860
) -> None:
    """Chat, compare and count in the browser."""
    from corral.client.gateway import GatewayClient
    from corral.runtime.server import listen
    from corral.webui.hosting import is_installed, running_ui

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
