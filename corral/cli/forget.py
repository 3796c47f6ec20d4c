"""`corral forget`: removes a model name that has no worker."""

import asyncio
import contextlib
from typing import Annotated
from urllib.parse import quote

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.roles import controller_urls
from corral.errors import SetupError


def forget(
    name: Annotated[str, typer.Argument(help="The model's name.")],
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    controller: Annotated[
        str | None, typer.Option(help="Ask these controllers instead of a gateway.")
    ] = None,
) -> None:
    """Remove a model name that has no worker."""
    asyncio.run(
        _at_controllers(name, controller_urls(controller))
        if controller
        else _at_gateway(name, url, api_key)
    )
    print(f"{name} is forgotten.")


async def _at_gateway(name: str, url: str, api_key: str | None) -> None:
    from corral.cli.calls import client_for

    async with client_for(url, api_key) as client:
        await client.call(f"/v1/models/{quote(name, safe='')}", method="DELETE")


async def _at_controllers(name: str, addresses: list[str]) -> None:
    from corral.protocol.controller_client import ControllerClient

    async with contextlib.AsyncExitStack() as stack:
        controllers = [
            await stack.enter_async_context(contextlib.aclosing(ControllerClient(address)))
            for address in addresses
        ]
        snapshots = [await controller.snapshot(after="") for controller in controllers]
        known = sorted({model.name for snapshot in snapshots for model in snapshot.models})
        if name not in known:
            raise SetupError(f"No model is named {name}. Known: {', '.join(known) or 'none'}.")
        for controller in controllers:
            await controller.forget(name)
