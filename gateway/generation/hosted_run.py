"""Runs a request at a provider, under its caller's quotas."""

import functools
import time
from array import array
from typing import Any

from msgspec import json

from corral.client.sse import EventReader
from corral.errors import CorralError, InvalidOutput, InvalidRequest
from corral.gateway.accounts.quotas import Demand
from corral.gateway.fleet.dispatch import Flush
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.hosted_request import HostedRequest
from corral.gateway.generation.run import find_invalid_value
from corral.gateway.output.stream import Usage
from corral.gateway.providers import bodies
from corral.gateway.providers.answers import BYTES_IN_A_TOKEN, ProviderStream
from corral.gateway.providers.client import ProviderCall
from corral.gateway.providers.embeddings import read_embeddings

# A chunk of JSON wraps each token.
_STREAM_BYTES_FOR_A_TOKEN = 64


async def open_call(
    context: RequestContext, model: Hosted, usage: Usage, demand: Demand
) -> ProviderCall:
    """Admit a request under its caller's quotas, and return the call that it is to make."""
    context.timeline.note_ready()
    await context.bill.open(context.payer, usage, demand)
    max_bytes = context.limits.max_reply_tokens * _STREAM_BYTES_FOR_A_TOKEN
    context.provider_call = context.services.providers.new_call(model, max_bytes)
    return context.provider_call


async def embed(
    context: RequestContext, model: Hosted, inputs: list[str | list[int]], dimensions: int | None
) -> tuple[list["array[float]"], int]:
    """Return a provider's vectors for the inputs, and the number of their tokens."""
    body: bodies.Json = {"model": model.entry.provider.model, "input": inputs}
    if dimensions:
        body["dimensions"] = dimensions
    encoded = await context.threads.run_unless_small(lambda: json.encode(body))
    usage = Usage(len(encoded) // BYTES_IN_A_TOKEN)
    demand = Demand(usage.prompt_tokens, one_answer=min(usage.prompt_tokens, model.context_length))
    try:
        call = await open_call(context, model, usage, demand)
        await call.send("/embeddings", encoded)
        content = await call.receive_all()
    except CorralError:
        context.bill.waive()
        raise
    read = functools.partial(read_embeddings, content, len(inputs), dimensions)
    try:
        vectors, tokens = await context.threads.for_size(len(content)).run_unless_small(read)
    except ValueError as error:
        context.bill.waive()
        raise call.failure(f"sent what cannot be used: {error}") from None
    context.provider_has_begun = True
    usage.prompt_tokens = tokens or usage.prompt_tokens
    return vectors, usage.prompt_tokens


class ProviderRun:
    """A request's run at a provider."""

    def __init__(self, context: RequestContext, request: HostedRequest) -> None:
        self.request = request
        self.model = request.model
        estimate = request.prompt_bytes // BYTES_IN_A_TOKEN
        self.output = ProviderStream(request.n, request.format.tool_use, estimate)
        self._context = context
        # Unlike Python's, this decoder refuses half a character, which no reply could hold.
        self._events = EventReader(json.decode)
        self._call: ProviderCall
        self._fault: CorralError | None = None

    async def start(self) -> None:
        """Send the request, and return at its first token. Until then, a failure costs nothing."""
        context = self._context
        context.finishes = self.output.finishes
        try:
            self._call = await open_call(
                context, self.model, self.output.usage, self.request.demand()
            )
            await self._send()
            while self.output.unfinished and not self.output.has_begun:
                await self.wait()
        except CorralError:
            if not self.output.usage.completion_tokens:
                context.bill.waive()
            raise
        context.provider_has_begun = True
        context.timeline.first_output_at = time.monotonic()

    async def wait(self, flush: Flush | None = None) -> None:
        """Read what the provider sends next."""
        call = self._call
        if self._fault:
            raise self._fault
        received = await (call.receive_all() if call.is_json else call.receive())
        try:
            self._read(received)
            if call.is_json or self._events.done or not received:
                await self._finish()
        except CorralError as error:
            if not self.output.has_begun:
                raise
            self._fault = error  # What came before it goes out first.

    def _read(self, received: bytes) -> None:
        call = self._call
        try:
            # At the end, a last line may lack its line break.
            chunks = (
                [json.decode(received)] if call.is_json else self._events.feed(received or b"\n")
            )
            for chunk in chunks:
                if isinstance(chunk, list) or (isinstance(chunk, dict) and chunk.get("error")):
                    raise call.refusal(_status_in(chunk), chunk)
                self.output.feed(chunk)
        except (ValueError, RecursionError):
            raise call.failure("sent what is no chat completion") from None

    async def _send(self) -> None:
        """Send the body, and again whenever it is refused for what can be changed or left out."""
        context, body, provider = self._context, self.request.body, self.model.entry.provider
        renamed = context.services.providers.takes_completion_tokens
        if (provider.url, provider.model) in renamed:
            bodies.rename_max_tokens(body)
        while True:
            encoded = await context.threads.run_unless_small(lambda: json.encode(body))
            try:
                await self._call.send("/chat/completions", encoded)
                break
            except InvalidRequest as refusal:
                changed = bodies.mend(body, refusal)
                if not changed:
                    raise
            if changed == "reasoning_effort":
                context.ignore([self.request.effort_param])
        # Only now, because a refusal may merely quote that name from a client's request.
        if "max_completion_tokens" in body:
            renamed.add((provider.url, provider.model))

    async def _finish(self) -> None:
        """End the answers, unless the stream was cut or one of them breaks a schema."""
        request = self.request
        if self.output.is_filtered:
            raise InvalidOutput(
                f"The content filter of {self.model.name}'s provider cut the answer."
            )
        if not self.output.is_finished:
            raise self._call.failure("ended its stream before the answer was whole")
        endings = self.output.end()
        for last, whole in endings:
            if last.finish != "length":
                error = await find_invalid_value(
                    self._context, whole, request.format, request.checked
                )
                if error:
                    raise error
        for last, _ in endings:
            self.output.finish(last)


def _status_in(chunk: Any) -> int:
    """Return the status that an error in a stream names, as OpenRouter's and vLLM's do."""
    error = chunk.get("error") if isinstance(chunk, dict) else None
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) else 500
