"""Calls the gateway with one visitor's key."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Request

from corral.client.errors import ConnectionBroken
from corral.client.gateway import Body, GatewayClient
from corral.errors import CorralError, Unavailable
from corral.webui.errors import explain

NO_MODEL = "No model is ready yet. Models appear here by themselves once a worker is up."

_READ_SECONDS = 8


@dataclass(frozen=True)
class Visitor:
    """The gateway as one visitor sees it."""

    gateway: GatewayClient
    key: str | None

    async def post(self, path: str, body: Body) -> Any:
        return await self.gateway.call(path, body, api_key=self.key)

    async def get(self, path: str) -> Any:
        """Return what a quick route says. A gateway that hangs counts as one that is away."""
        try:
            async with asyncio.timeout(_READ_SECONDS):
                return await self.gateway.call(path, api_key=self.key)
        except TimeoutError as error:
            raise ConnectionBroken(f"{path} did not answer in time.") from error

    async def model(self, name: str | None) -> dict[str, Any]:
        """Return the status of the model in a picker, or raise the reason why there is none."""
        known = {model["id"]: model for model in (await self.get("/status"))["models"]}
        if name not in known:
            raise Unavailable(f"{name} is not served. Pick another model." if name else NO_MODEL)
        return dict(known[name])

    def explain(self, error: CorralError) -> str:
        return explain(error, has_key=bool(self.key))


async def visitor_of(request: Request) -> Visitor:
    # A proxy's own login may be using the Authorization header.
    return Visitor(request.app.state.gateway, unquote(request.headers.get("x-corral-key", "")))


Asker = Annotated[Visitor, Depends(visitor_of)]
