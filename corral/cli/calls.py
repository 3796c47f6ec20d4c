"""Calls to a gateway for the commands, which wait for one reply at a time."""

import asyncio
from typing import Any

from corral.cli.flags import check_key, gateway_root
from corral.client.gateway import Body, GatewayClient, takes_requests
from corral.errors import SetupError


def client_for(
    url: str, api_key: str | None, silence_seconds: float | None = None
) -> GatewayClient:
    """Return the client that a command's --url and --api-key describe."""
    root, key = gateway_root(url), check_key(api_key)
    return GatewayClient(root, key, use_proxy=True, silence_seconds=silence_seconds)


def call(client: GatewayClient, path: str, body: Body | None = None) -> Any:
    """Make one call, and wait for its reply."""

    async def connect_and_call() -> Any:
        async with client:
            return await client.call(path, body)

    return asyncio.run(connect_and_call())


def default_model(client: GatewayClient) -> str:
    """Return the model to use when the user names none, which is never an external one."""
    models = [each for each in call(client, "/status")["models"] if each["kind"] == "generation"]
    own = [model for model in models if not model.get("external")]
    for model in own:
        if takes_requests(model):
            return str(model["id"])
    if models and not own:
        names = ", ".join(model["id"] for model in models)
        raise SetupError(f"Prompts to {names} may go to a provider. Pass --model to choose that.")
    raise SetupError(f"{client.url} has no ready model. `corral status` shows its workers.")
