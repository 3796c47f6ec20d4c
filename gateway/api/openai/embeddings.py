"""OpenAI's embeddings."""

import base64
import math
from array import array
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from corral.errors import ContextLengthExceeded, InvalidRequest
from corral.gateway.api.fields.inputs import Inputs, each_input
from corral.gateway.fleet.fleet import Pool
from corral.gateway.generation.run import Usage
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.routing import Current, new_router
from corral.protocol.wire import Submit

router = new_router("OpenAI")


class EmbeddingRequest(Body):
    refused = {"truncate_prompt_tokens": (), "normalize": ()}

    model: str | None = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Int, Field(ge=1)] | None = None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: dict[str, Any]


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, exchange: Current) -> Embeddings:
    """Token ids are the model's own, and are taken as they are."""
    pool = exchange.pool(body.model, kind="embedding")
    inputs = each_input(body.input, "input", exchange.limits)
    prompts = await exchange.off_loop(lambda: [_ids(pool, *entry) for entry in enumerate(inputs)])
    tokens = sum(map(len, prompts))
    dispatch = await exchange.dispatch(
        pool, (Submit(ids, max_tokens=0) for ids in prompts), Usage(tokens)
    )
    data: dict[int, Embedding] = {}
    while news := await dispatch.receive():
        for index, output in news:
            vector = _shortened(array("f", output.embedding), body.dimensions)
            spelt = (
                base64.b64encode(vector).decode()
                if body.encoding_format == "base64"
                else vector.tolist()
            )
            data[index] = Embedding(object="embedding", index=index, embedding=spelt)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Embeddings(
        object="list", model=pool.name, data=[data[i] for i in sorted(data)], usage=usage
    )


def _ids(pool: Pool, index: int, given: str | list[int]) -> list[int]:
    param = f"input[{index}]"
    if not given:
        raise InvalidRequest(f"{param} is empty.", param=param)
    ids = (
        pool.model.raw_ids(given) if isinstance(given, str) else pool.model.check_ids(given, param)
    )
    if len(ids) > pool.context_length:
        raise ContextLengthExceeded(
            f"{param} has {len(ids)} tokens; the maximum context length of {pool.name} is "
            f"{pool.context_length} tokens. Split it.",
            param=param,
        )
    return ids


def _shortened(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """A unit vector stays one, as at OpenAI."""
    if dimensions is None or dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        raise InvalidRequest(
            f"dimensions is {dimensions}; the model has {len(vector)}.", param="dimensions"
        )
    short = vector[:dimensions]
    norm = math.hypot(*short) if math.isclose(math.hypot(*vector), 1, abs_tol=1e-2) else 1
    return array("f", [value / (norm or 1) for value in short])
