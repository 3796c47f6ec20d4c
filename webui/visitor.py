"""Calls the gateway with one visitor's credentials."""

import asyncio
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request

from corral.client.errors import ConnectionBroken
from corral.client.gateway import Body, GatewayClient, HeaderList
from corral.errors import CorralError, Unauthorized, Unavailable
from corral.runtime.json_limits import check_values
from corral.settings import Limits
from corral.webui.errors import explain
from corral.webui.parsers import Parsers

NO_MODEL = "No model is ready yet. Models appear here by themselves once a worker is up."
NO_GATEWAY = "The gateway does not answer. This page will keep trying."

VISITOR = "corral.visitor"
"""Where the door leaves the visitor in a request's scope."""

READ_SECONDS = 8


@dataclass(frozen=True)
class Visitor:
    """The gateway as one visitor sees it."""

    gateway: GatewayClient
    credentials: HeaderList
    parsers: Parsers
    tenant: str = ""
    """The name under which they take turns with others."""
    limits: Limits = field(default_factory=Limits)
    person: str = ""
    """Their address, if a sign-in or their key gives one."""
    via: str | None = None
    """What proves them: "session", "proxy" or "key", or None if the gateway asks for nothing."""

    @property
    def is_signed_in(self) -> bool:
        return self.via in ("session", "proxy")

    async def post(self, path: str, body: Body) -> Any:
        return await self.call("POST", path, body)

    async def call(self, method: str, path: str, body: Body | None = None) -> Any:
        return await self.gateway.call(path, body, headers=self.credentials, method=method)

    def stream(self, path: str, body: Body) -> AsyncGenerator[Any]:
        return self.gateway.stream(path, body, headers=self.credentials)

    async def get(self, path: str, seconds: float = READ_SECONDS) -> Any:
        """Return what a quick route says. A gateway that hangs counts as one that is away."""
        try:
            async with asyncio.timeout(seconds):
                return await self.call("GET", path)
        except TimeoutError as error:
            raise ConnectionBroken(f"{path} did not answer in time.") from error

    async def model(self, name: str | None) -> dict[str, Any]:
        """Return the status of the model in a picker, or raise the reason why there is none."""
        known = {model["id"]: model for model in (await self.get("/status"))["models"]}
        if name not in known:
            raise Unavailable(f"{name} is not served. Pick another model." if name else NO_MODEL)
        return dict(known[name])

    def read_json(self, text: str, what: str) -> Any:
        """Parse JSON that was typed into a field, within the gateway's limits on a request."""
        check_values(text.encode(errors="replace"), what, self.limits)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CorralError(f"{what} is not valid JSON: {error}.") from error

    def explain(self, error: CorralError) -> str:
        if self.is_signed_in and error.code == Unauthorized.code:
            return "You are no longer signed in. Sign in again at the top of the page."
        return explain(error, has_key=self.via == "key")


async def visitor_of(request: Request) -> Visitor:
    visitor: Visitor = request.scope[VISITOR]
    return visitor


Asker = Annotated[Visitor, Depends(visitor_of)]
