"""A typed request runs with no HTTP, as a batch's line will."""

import asyncio
import contextlib
import json

from corral.gateway.accounts.callers import ANYONE
from corral.gateway.api.openai.chat import ChatRequest, ChatWriter
from corral.gateway.generation.answering import prepare_generation
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.services import Services
from corral.gateway.http.replies import encode
from corral.settings import GatewaySettings
from tests.support.dialogues import user


def test_a_request_without_http_gets_the_routes_reply_and_is_billed(scripted):
    fields = {"messages": [user("Hi")], "n": 2, "stop": "ere", "logprobs": True}

    async def run():
        async with contextlib.aclosing(Services(GatewaySettings())) as services:
            watching = asyncio.create_task(services.fleet.watch([scripted.controller]))
            while not any(link.ready for link in services.fleet.links.values()):
                await asyncio.sleep(0.01)
            with contextlib.closing(RequestContext(services, "line-1", caller=ANYONE)) as context:
                body = ChatRequest.model_validate(fields)
                generation = await prepare_generation(context, body.to_request)
                reply = await ChatWriter(generation, streams_usage=False).whole()
            watching.cancel()
            return json.loads(encode(reply)), services.metrics.exposition().decode()

    (reply, metrics), expected = asyncio.run(run()), scripted.ok("/v1/chat/completions", **fields)
    assert (reply["choices"], reply["usage"]) == (expected["choices"], expected["usage"])
    assert 'corral_tokens_total{kind="completion",model="smol"} 4.0' in metrics
