"""Two ways to answer `/tokenlen` for `corral count`: ask a gateway, or run its code here."""

import asyncio
import json
from typing import TYPE_CHECKING, Any, Self

from corral.cli.calls import call
from corral.client.gateway import GatewayClient
from corral.errors import SetupError
from corral.settings import GatewaySettings, Limits, ProfileSettings

if TYPE_CHECKING:
    from corral.gateway.prompt.model import Model


class RemoteCounter:
    """Counts by calling a gateway's `/tokenlen`."""

    def __init__(self, client: GatewayClient, model: str | None) -> None:
        self._client = client
        # Ask /status, not /v1/models, because counting also works for a model with no worker.
        models = {known["id"]: known for known in call(client, "/status")["models"]}
        if model is None and len(models) == 1:
            (model,) = models
        if model is None or model not in models:
            raise SetupError(
                f"Pass --model with a model of {client.url}. It has: {', '.join(models) or 'none'}."
            )
        self.model = model
        self.context_length = models[model]["context_length"]
        self.has_template = models[model]["chat"]

    def count(self, inputs: list[Any]) -> list[int]:
        reply = call(self._client, "/tokenlen", {"model": self.model, "inputs": inputs})
        return [result["count"] for result in reply["results"]]

    def close(self) -> None:
        """Do nothing: no connection stays open."""


class LocalCounter:
    """Counts in this process, with the gateway's own code."""

    def __init__(self, model: str, loaded: "Model") -> None:
        from corral.gateway.generation.services import Services

        self.model = model
        self.context_length = loaded.own_context_length
        self.has_template = loaded.can_chat
        self._loop = asyncio.Runner()
        self._services = Services(GatewaySettings())
        self._services.fleet.offer(model, loaded)

    @classmethod
    def open(cls, model: str, settings: ProfileSettings) -> Self:
        """Return a counter for a model that is given by its hub id or folder."""
        from corral.gateway.prompt.model import Model
        from corral.model.profile_builder import block_torch_import, read_profile

        block_torch_import(settings)
        return cls(model, Model(read_profile(model, settings)))

    def count(self, inputs: list[Any]) -> list[int]:
        from corral.gateway.accounts.callers import ANYONE
        from corral.gateway.api.native.counting import TokenlenRequest, tokenlen
        from corral.gateway.generation.context import RequestContext
        from corral.gateway.http.bodies import read_body

        request, _ = read_body(json.dumps({"inputs": inputs}).encode(), TokenlenRequest, Limits())
        context = RequestContext(self._services, "count", caller=ANYONE)
        reply = self._loop.run(tokenlen(request, context))
        return [result["count"] for result in reply["results"]]

    def close(self) -> None:
        self._loop.run(self._services.aclose())
        self._loop.close()


Counter = RemoteCounter | LocalCounter
