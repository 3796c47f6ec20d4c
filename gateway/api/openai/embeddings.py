"""OpenAI's embeddings."""

import base64
import functools
import math
from array import array
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import ContextLengthExceeded
from corral.gateway.api.fields.inputs import (
    Inputs,
    PurposeFields,
    Truncation,
    cut_input,
    each_input,
    longest_input,
)
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.hosted_run import embed
from corral.gateway.generation.run import evaluate
from corral.gateway.http.bodies import Int, invalid_field
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.stream import Usage
from corral.model.encoder import Purpose
from corral.protocol.wire import Output, Submit
from corral.settings import Limits

router = new_router("OpenAI")


class EmbeddingRequest(Truncation, PurposeFields):
    refused = {"normalize": ()}

    model: str | None = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Int, Field(ge=1)] | None = None
    own_token_ids: bool = Field(False, description="Says that token ids are this model's own.")

    def vector_of(self, output: Output, truncate_dim: int | None) -> "array[float]":
        vector = array("f", output.embedding)
        if self.dimensions is None:
            return vector[:truncate_dim]  # sentence-transformers does not normalize it again.
        return _shortened(vector, self.dimensions)

    def spell(self, vector: "array[float]") -> list[float] | str:
        """Return a vector in the format that was asked for."""
        if self.encoding_format == "base64":
            return base64.b64encode(vector).decode()
        return vector.tolist()


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: dict[str, Any]


@router.post("/v1/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingRequest, context: Context) -> Response:
    """Embed texts or token ids. Token ids are the model's own, and are taken as they are."""
    model = await context.model_to_run(body.model, "embedding")
    inputs = each_input(body.input, "input", context.limits)
    if isinstance(model, Hosted):
        vectors, tokens = await _from_provider(body, inputs, model, context)
    else:
        vectors, tokens = await _from_workers(body, inputs, model, context)
    data = (
        Embedding(object="embedding", index=index, embedding=body.spell(vector))
        for index, vector in enumerate(vectors)
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "model": model.name, "data": data, "usage": usage}
    reply["system_fingerprint"] = model.fingerprint
    return sized_reply(reply, context.threads.for_size(4 * sum(map(len, vectors))))


async def _from_workers(
    body: EmbeddingRequest, inputs: list[str | list[int]], pool: Pool, context: RequestContext
) -> tuple[list["array[float]"], int]:
    """Return the vectors, and the number of tokens."""
    purpose = body.purpose(pool.model, context) or Purpose()
    submits = await context.threads.run(
        lambda: list(_submits(body, inputs, pool, purpose, context.limits))
    )
    tokens = sum(len(submit.prompt_ids) for submit in submits)
    read = functools.partial(body.vector_of, truncate_dim=pool.model.encoder.settings.truncate_dim)
    return await evaluate(context, pool, iter(submits), Usage(tokens), read), tokens


async def _from_provider(
    body: EmbeddingRequest, inputs: list[str | list[int]], model: Hosted, context: RequestContext
) -> tuple[list["array[float]"], int]:
    for name in ("prompt_name", "truncate_prompt_tokens"):
        if getattr(body, name) is not None:
            raise model.lacks(name, name)
    context.ignore(name for name in ("input_type", "truncation_side") if getattr(body, name))
    # Token ids are passed on too, since LangChain sends OpenAI's models their own.
    return await embed(context, model, inputs, body.dimensions)


def _submits(
    body: EmbeddingRequest,
    inputs: list[str | list[int]],
    pool: Pool,
    purpose: Purpose,
    limits: Limits,
) -> Iterator[Submit]:
    """Yield a submit for each text or list of token ids."""
    encoder = pool.model.encoder
    frame = encoder.frame(purpose, limits)
    kept = encoder.kept_frame(purpose, limits)
    prompt_length = encoder.prompt_length(purpose)
    longest = longest_input(pool, purpose)
    room = body.room(longest, len(frame))

    def check_ids(ids: list[int], param: str) -> bool:
        """Refuse ids of another model, or without a prompt asked for. Return if they hold it."""
        if trait := encoder.foreign_trait(ids, frame, is_vouched_for=body.own_token_ids):
            raise invalid_field(
                param,
                f"{trait}. Send text, or the ids that /tokenize gives. LangChain's "
                "OpenAIEmbeddings sends tiktoken's unless it has check_embedding_ctx_length=False.",
            )
        has_prompt = encoder.holds_prompt(ids, purpose, frame)
        if not has_prompt and (body.prompt_name is not None or body.input_type is not None):
            raise invalid_field(
                param,
                "is token ids, to which no prompt can be added. Send text, or the ids "
                "that /tokenize gives with the same prompt_name and input_type.",
            )
        return has_prompt

    for index, given in enumerate(inputs):
        param = f"input[{index}]"
        if not given:
            raise invalid_field(param, "is empty.")
        if isinstance(given, str):
            has_prompt = True
            parts = encoder.parts([given], purpose, limits)
        else:
            has_prompt = check_ids(given, param)
            parts = iter([given])
        if room is None:
            ids = pool.gather(parts, param)
        else:
            ids = cut_input(parts, room + len(frame), kept, body.side(pool.model))
        if len(ids) > longest:
            raise ContextLengthExceeded(
                f"{param} has {len(ids)} tokens; the maximum context length of {pool.name} "
                f"is {longest} tokens. Split it, or have it cut with truncate_prompt_tokens.",
                param=param,
            )
        yield Submit(
            ids, max_tokens=0, prompt_length=prompt_length if has_prompt else 0, task=purpose.task
        )


def _shortened(vector: "array[float]", dimensions: int) -> "array[float]":
    """Cut a vector to `dimensions`. A unit vector is normalized again, as at OpenAI."""
    if dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        raise invalid_field("dimensions", f"is {dimensions}; the model has {len(vector)}.")
    short = vector[:dimensions]
    norm = math.hypot(*short) if math.isclose(math.hypot(*vector), 1, abs_tol=1e-2) else 1
    return array("f", [value / (norm or 1) for value in short])
