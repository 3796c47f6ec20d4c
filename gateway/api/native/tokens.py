"""The routes that turn text into token ids and back, in vLLM's shape. They need no worker."""

from typing import NotRequired

from pydantic import AliasChoices, Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import InvalidRequest
from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.inputs import Many
from corral.gateway.generation.inputs import chat_ids
from corral.gateway.http.bodies import Body
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.text import Decoder
from corral.gateway.threads import run_in_thread

router = new_router("Counting")


class TokenizeRequest(PromptOptions):
    model: str | None = None
    prompt: str | None = None
    content: str | None = Field(None, description="llama.cpp's name for `prompt`.")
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
    tokens: Many[int]


class Detokenized(TypedDict):
    prompt: str


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, context: Context) -> Response:
    """Return the token ids of a raw prompt, or of the chat prompt that `messages` become."""
    pool = context.models.find(body.model)
    tokenizer = pool.model.tokenizer
    if sum(given is not None for given in (body.prompt, body.content, body.messages)) != 1:
        raise InvalidRequest("Give exactly one of prompt, content and messages.", param="prompt")
    if body.messages is not None:
        ids = await chat_ids(context, pool, body.conversation(body.messages))
    else:
        context.ignore(body.prompt_options_set())
        encode = pool.model.raw_ids if body.add_special_tokens else tokenizer.encode
        ids = await run_in_thread(context.size, lambda: encode(body.prompt or body.content or ""))
    pieces = (
        await run_in_thread(context.size, lambda: tokenizer.pieces(ids))
        if body.return_token_strs
        else None
    )
    reply = Tokenized(
        count=len(ids), max_model_len=pool.context_length, tokens=ids, token_strs=pieces
    )
    if body.with_pieces:
        reply["pieces"] = await run_in_thread(
            context.size, lambda: list(map(Decoder(tokenizer).feed, ids))
        )
    return json_reply(reply)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, context: Context) -> Detokenized:
    """Return the text that the token ids spell."""
    model = context.models.find(body.model).model
    decode = Decoder(model.tokenizer).decode
    return Detokenized(
        prompt=await run_in_thread(
            context.size, lambda: decode(model.check_ids(body.tokens, "tokens"))
        )
    )
