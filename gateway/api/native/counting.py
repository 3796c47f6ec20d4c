"""Token counts for many inputs at once. They come from the code that builds prompts."""

import asyncio
import time
from functools import partial
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from corral.errors import InvalidRequest
from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.inputs import PurposeFields, longest_input
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import chat_tokens
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.routing import Context, new_router
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.encoding import count
from corral.settings import Limits

router = new_router("Counting")

_TURN_SECONDS = 0.05

Reserve = Annotated[Int, Field(ge=-1, description="Room to leave for the answer.")]


class Chat(PromptOptions):
    """A conversation with prompt options of its own, which override the request's."""

    messages: list[ChatMessage]


class TokenlenRequest(PromptOptions, PurposeFields):
    model: str | None = None
    inputs: list[str | list[ChatMessage] | Chat]
    max_tokens: Reserve = 0

    def read_input(self, index: int, limits: Limits) -> str | Conversation:
        given = self.inputs[index]
        if isinstance(given, str):
            return given
        if isinstance(given, Chat):
            own = {name: getattr(given, name) for name in given.prompt_options_set()}
            options, messages = self.model_copy(update=own), given.messages
        else:
            options, messages = self, given
        limits.check("max_inputs", "messages", len(messages), "items")
        return options.conversation(messages)


class Fit(TypedDict):
    count: int
    remaining: int
    fits: bool


class TokenlenReply(TypedDict):
    context_length: int
    results: list[Fit]


class CheckedPrompt(Body):
    model: str | None = None
    prompt: str
    max_tokens: Reserve = 0


class TokenCheckRequest(Body):
    prompts: list[CheckedPrompt]


class TokenCheck(TypedDict):
    fits: bool
    tokenCount: int
    contextLength: int


class TokenCheckReply(TypedDict):
    prompts: list[TokenCheck]


@router.post("/tokenlen")
async def tokenlen(body: TokenlenRequest, context: Context) -> TokenlenReply:
    """Count the tokens of each input, and say whether it fits in the context with `max_tokens`.

    An input is a raw prompt or a conversation. `remaining` is negative if the input is longer than
    the context.
    """
    pools = await _pools_of(body, context)
    purposes = {pool.name: body.purpose(pool.model, context) for pool in pools}
    counts, unused = list[int](), set[str]()

    def count_some() -> Conversation | None:
        """Count for a while. Stop at a conversation with files, and return it."""
        deadline = time.monotonic() + _TURN_SECONDS
        while len(counts) < len(body.inputs) and time.monotonic() < deadline:
            given, pool = body.read_input(len(counts), context.limits), pools[len(counts)]
            if isinstance(given, str):
                purpose = purposes[pool.name]
                counts.append(count(pool.model.input_parts(given, purpose, context.limits)))
            elif given.has_files:
                return given
            else:
                counts.append(count(pool.model.chat_parts(given, context.limits)))
                unused.update(pool.model.unused(given))
        return None

    try:
        # In turns, because every input repeats the request's tools: a small body can take minutes.
        while len(counts) < len(body.inputs):
            if conversation := await context.threads.run(count_some):
                counts.append(await chat_tokens(context, pools[len(counts)], conversation, count))
    except InvalidRequest as error:
        param = f"inputs[{len(counts)}]"
        raise InvalidRequest(f"{param}: {error}", param=param) from error
    context.ignore(sorted(unused))
    lengths = [longest_input(pool, purposes[pool.name]) for pool in pools]
    results = [_fit(tokens, lengths[at], body.max_tokens) for at, tokens in enumerate(counts)]
    return TokenlenReply(context_length=min(lengths), results=results)


async def _pools_of(body: TokenlenRequest, context: RequestContext) -> list[Pool]:
    """Return each input's pool, and at least one. Behind a route, they may differ."""
    name = context.check_name(body.model)
    if name not in context.services.fleet.policy.routes or not body.inputs:
        return [await context.find_pool(name)] * max(len(body.inputs), 1)
    pools = []
    for given in body.inputs:
        opening = partial(opening_of, given.messages if isinstance(given, Chat) else given)
        pools.append(await context.find_pool(name, opening))
        await asyncio.sleep(0)  # There may be ten thousand.
    return pools


@router.post("/api/v1/token_check")
async def token_check(body: TokenCheckRequest, context: Context) -> TokenCheckReply:
    """Count each prompt's tokens and say whether it fits in the context, as FastChat does."""
    pools = [
        await context.find_pool(item.model, partial(opening_of, item.prompt))
        for item in body.prompts
    ]

    def check() -> list[TokenCheck]:
        checks = []
        for item, pool in zip(body.prompts, pools, strict=True):
            tokens = count(pool.model.input_parts(item.prompt, None, context.limits))
            length = pool.context_length
            fits = _fit(tokens, length, item.max_tokens)["fits"]
            checks.append(TokenCheck(fits=fits, tokenCount=tokens, contextLength=length))
        return checks

    return TokenCheckReply(prompts=await context.threads.run(check))


def _fit(tokens: int, context_length: int, reserve: int) -> Fit:
    # -1 is the rest of the context, of which there must be some.
    fits = tokens + abs(reserve) <= context_length
    return Fit(count=tokens, remaining=context_length - tokens, fits=fits)
