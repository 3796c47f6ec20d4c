"""The routes that turn text into token ids and back, in vLLM's shape. They need no worker."""

import functools
from array import array
from typing import NotRequired

from pydantic import AliasChoices, Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest
from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.inputs import PurposeFields
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.generation.inputs import chat_tokens
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.model import Parts

router = new_router("Counting")


class TokenizeRequest(PromptOptions, PurposeFields):
    model: str | None = None
    prompt: str | None = None
    content: str | None = Field(None, description="llama.cpp's name for `prompt`.")
    suffix: str = Field("", description="With `prompt`, as in a completion.")
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool = Field(
        True,
        validation_alias=AliasChoices("add_special_tokens", "add_special"),
        description="Whether a `prompt` gets the tokenizer's BOS.",
    )
    return_token_strs: bool = True
    with_pieces: bool = Field(False, description="Also give the text that each token adds.")


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    pieces: NotRequired[list[str]]


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, context: Context) -> Response:
    """Return the token ids of a raw prompt, or of the chat prompt that `messages` become."""
    given = body.messages or body.prompt or body.content or ""
    pool = await context.find_pool(body.model, lambda: opening_of(given))
    tokenizer = pool.model.tokenizer
    if sum(each is not None for each in (body.prompt, body.content, body.messages)) != 1:
        raise InvalidRequest("Give exactly one of prompt, content and messages.", param="prompt")
    purpose = body.purpose(pool.model, context)
    if body.messages is not None:
        if body.suffix:
            context.ignore(["suffix"])
        conversation = await context.threads.run_unless_small(
            functools.partial(body.conversation, body.messages)
        )
        ids = await chat_tokens(context, pool, conversation, _packed)
    else:
        context.ignore(body.prompt_options_set())
        text, with_bos = body.prompt or body.content or "", body.add_special_tokens

        def encode() -> Parts:
            if with_bos and not body.suffix:
                return pool.model.input_parts(text, purpose, context.limits)
            return pool.model.completion_parts(text, body.suffix, with_bos=with_bos)

        ids = await context.threads.run(lambda: _packed(encode()))
    spellings = map(functools.cache(tokenizer.piece), ids) if body.return_token_strs else None
    reply = {
        "count": len(ids),
        "max_model_len": pool.context_length,
        "tokens": iter(ids),
        "token_strs": spellings,
    }
    if body.with_pieces:
        reply["pieces"] = map(Decoder(tokenizer).feed, ids)
    return sized_reply(reply, context.threads.for_size(16 * len(ids)))


def _packed(parts: Parts) -> "array[int]":
    """Return the ids in four bytes each. There may be one for each byte of the request."""
    ids = array("I")
    for part in parts:
        ids.fromlist(part)
    return ids


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, context: Context) -> Detokenized:
    """Return the text that the token ids spell."""
    pool = await context.find_pool(body.model, has_ids=True)
    model = pool.model
    decode = Decoder(model.tokenizer).decode
    return Detokenized(
        prompt=await context.threads.run(lambda: decode(model.check_ids(body.tokens, "tokens")))
    )
