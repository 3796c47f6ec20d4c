"""Two ways to answer `/tokenlen` for `corral count`: ask a gateway, or run its code here."""

import json
from typing import Any, Protocol

from corral.cli.calls import call
from corral.client.gateway import GatewayClient
from corral.errors import SetupError
from corral.settings import Limits, ProfileSettings


class Counter(Protocol):
    model: str
    context_length: int
    has_template: bool

    def count(self, inputs: list[Any]) -> list[int]: ...


class RemoteCounter:
    def __init__(self, client: GatewayClient, model: str | None) -> None:
        self._client = client
        # Not /v1/models: a model needs no worker to be counted for.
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


class LocalCounter:
    def __init__(self, model: str, settings: ProfileSettings) -> None:
        from corral.gateway.prompt.model import Model
        from corral.model.profile_builder import do_without_torch, read_profile

        do_without_torch(settings)
        self.model = model
        self._model = Model(read_profile(model, settings))
        self.context_length = self._model.own_context_length
        self.has_template = self._model.has_template

    def count(self, inputs: list[Any]) -> list[int]:
        from corral.gateway.api.native.counting import TokenlenRequest
        from corral.gateway.http.bodies import read_body

        request, _ = read_body(json.dumps({"inputs": inputs}).encode(), TokenlenRequest, Limits())
        return request.counts(self._model, Limits())[0]
