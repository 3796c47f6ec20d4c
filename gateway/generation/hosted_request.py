"""The typed request for a provider's model, and preparing it from a conversation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from msgspec import json

from corral.gateway.accounts.quotas import Demand
from corral.gateway.constraints.outline import outline
from corral.gateway.constraints.parts import Criterion, Part, Schema
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.documents import with_documents
from corral.gateway.generation.tools import ToolChoice, allowed_calls
from corral.gateway.images.sources import data_url, is_data_url
from corral.gateway.output.options import AnswerFormat
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.providers import bodies
from corral.gateway.providers.answers import BYTES_IN_A_TOKEN
from corral.protocol.wire import Sampling
from corral.settings import Limits

_TOKENS_OF_AN_IMAGE = 1500


@dataclass(frozen=True, kw_only=True)
class HostedRequest:
    """What to ask of a provider, whichever dialect asked."""

    logprobs: ClassVar[None] = None
    logprobs_per_token: ClassVar[int] = 0
    echo: ClassVar[bool] = False
    echoed_tokens: ClassVar[int] = 0

    model: Hosted
    body: bodies.Json
    n: int
    max_tokens: int | None
    format: AnswerFormat
    checked: dict[str, Criterion]
    """The schemas, by their place in the request. Not every provider enforces them."""
    effort_param: str
    prompt_bytes: int
    """Those of its text, with an allowance for each image."""

    @property
    def sampling(self) -> Sampling:
        """What a reply says of its sampling. The provider's defaults are taken to be OpenAI's."""
        return Sampling(
            temperature=self.body.get("temperature", 1), top_p=self.body.get("top_p", 1)
        )

    def check_reply(self, limits: Limits, generated: int = 0) -> None:
        limits.check("max_reply_tokens", "The reply", generated, "tokens")

    def demand(self) -> Demand:
        """Return the most that it can use. No token is shorter than a byte."""
        context = self.model.context_length
        prompt, answer = self.prompt_bytes, min(self.max_tokens or context, context)
        return Demand(total=prompt + self.n * answer, one_answer=prompt + answer)


async def hosted_request(
    context: RequestContext,
    model: Hosted,
    conversation: Conversation,
    tool_choice: ToolChoice,
    constraint: Part | None,
    *,
    sampling: bodies.Json,
    n: int,
    max_tokens: int | None,
) -> HostedRequest:
    """Return the request for a conversation's next turn, or refuse what no provider can do."""
    if not (constraint is None or isinstance(constraint, Schema)):
        raise model.lacks(constraint.param, constraint.param)
    if conversation.ending != "new_turn":
        raise model.lacks("going on with a message", "messages")
    if conversation.template_kwargs:
        raise model.lacks("chat_template_kwargs", "chat_template_kwargs")
    use = allowed_calls(conversation, tool_choice)
    tools = use.tools if use else {}
    context.ignore(f"{param}.format" for param, tool in tools.items() if tool.grammar)
    if conversation.thinking.budget:
        is_anthropics = conversation.thinking.param == "thinking"
        context.ignore(["thinking.budget_tokens" if is_anthropics else "thinking_token_budget"])
    schemas = [Schema(param, tool.parameters or {}) for param, tool in tools.items() if tool.strict]
    schemas += [constraint] if constraint else []
    await _check_schemas(context, schemas)

    conversation = await with_documents(context, conversation, can_see=True)
    image_urls = await _image_urls(context, conversation)
    messages = await context.threads.run_unless_small(
        functools.partial(bodies.messages_of, conversation, image_urls)
    )
    optional = {
        "n": n if n > 1 else None,
        "max_tokens": max_tokens,
        "response_format": constraint and bodies.response_format(constraint),
        "reasoning_effort": bodies.reasoning_effort(conversation.thinking),
    }
    body = {"model": model.entry.provider.model, "messages": messages, **sampling}
    body |= {name: value for name, value in optional.items() if value}
    body |= bodies.tool_fields(conversation, use)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    size = len(await context.threads.run_unless_small(lambda: json.encode(body)))
    for image in conversation.image_parts():
        size += _TOKENS_OF_AN_IMAGE * BYTES_IN_A_TOKEN - len(image_urls[image.url])
    return HostedRequest(
        model=model,
        body=body,
        n=n,
        max_tokens=max_tokens,
        format=AnswerFormat(constraint, use),
        checked={schema.param: schema for schema in schemas},
        effort_param=conversation.thinking.param,
        prompt_bytes=size,
    )


async def _check_schemas(context: RequestContext, schemas: Sequence[Schema]) -> None:
    """Refuse a schema that a worker's model would refuse, before anything is paid for it."""
    for schema in schemas:
        if recipe := outline(schema, None, None, space_first=False):
            await context.services.compilers.compile(recipe, context.tenant)


async def _image_urls(context: RequestContext, conversation: Conversation) -> dict[str, str]:
    """Return a data URL for each image. A provider could reach hosts that the client may not."""
    parts = conversation.image_parts()
    context.limits.check("max_images", "messages", len(parts), "images")
    urls = {part.url: part.url for part in parts if is_data_url(part.url)}
    for part in parts:
        if part.url not in urls:
            room = context.limits.max_body_bytes - context.size
            data = await context.services.images.file_of(part, context.threads, room)
            context.size += len(data)
            urls[part.url] = await context.threads.run(
                functools.partial(data_url, data, part.param)
            )
    return urls
