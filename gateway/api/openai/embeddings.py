"""OpenAI's embeddings."""

import base64
import math
from array import array
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import ContextLengthExceeded, InvalidRequest
from corral.gateway.api.fields.inputs import Inputs, each_input
from corral.gateway.api.fields.truncation import Truncation, first_ids
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.admission import pool_to_run
from corral.gateway.generation.run import evaluate
from corral.gateway.http.bodies import Int
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.stream import Usage
from corral.protocol.wire import Output, Submit

router = new_router("OpenAI")


class EmbeddingRequest(Truncation):
    refused = {**Truncation.refused, "normalize": ()}

    model: str | None = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Int, Field(ge=1)] | None = None

    def vector_of(self, output: Output) -> "array[float]":
        return _shortened(array("f", output.embedding), self.dimensions)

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
    pool = await pool_to_run(context, body.model, "embedding")
    inputs = each_input(body.input, "input", context.limits)
    prompts = await context.threads.run(
        lambda: [_ids(pool, body, *entry) for entry in enumerate(inputs)]
    )
    tokens = sum(map(len, prompts))
    submits = (Submit(ids, max_tokens=0) for ids in prompts)
    vectors = await evaluate(context, pool, submits, Usage(tokens), body.vector_of)
    data = (
        Embedding(object="embedding", index=index, embedding=body.spell(vector))
        for index, vector in enumerate(vectors)
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "model": pool.name, "data": data, "usage": usage}
    reply["system_fingerprint"] = pool.fingerprint
    return sized_reply(reply, context.threads.for_size(4 * sum(map(len, vectors))))


def _ids(pool: Pool, truncation: Truncation, index: int, given: str | list[int]) -> list[int]:
    param = f"input[{index}]"
    if not given:
        raise InvalidRequest(f"{param} is empty.", param=param)
    before, after = pool.model.tokenizer.bos_ids, pool.model.tokenizer.eos_ids
    if isinstance(given, list):
        ids = pool.model.check_ids(given, param)
        end = after if ids[len(ids) - len(after) :] == after else []
        ids = ids[: len(ids) - len(end)][: truncation.room(pool, len(end))] + end
    elif room := truncation.room(pool, len(before) + len(after)):
        ids = [*before, *first_ids(pool.model.text_parts(given), room), *after]
    else:
        ids = pool.gather(pool.model.raw_parts(given), param)
    if len(ids) > pool.context_length:
        raise ContextLengthExceeded(
            f"{param} has {len(ids)} tokens; the maximum context length of {pool.name} is "
            f"{pool.context_length} tokens. Split it, or have it cut with truncate_prompt_tokens.",
            param=param,
        )
    return ids


def _shortened(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """Cut a vector to `dimensions`. A unit vector is normalized again, as at OpenAI."""
    if dimensions is None or dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        raise InvalidRequest(
            f"dimensions is {dimensions}; the model has {len(vector)}.", param="dimensions"
        )
    short = vector[:dimensions]
    norm = math.hypot(*short) if math.isclose(math.hypot(*vector), 1, abs_tol=1e-2) else 1
    return array("f", [value / (norm or 1) for value in short])
