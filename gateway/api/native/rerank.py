"""Reranking with a cross-encoder, in the shape of Cohere's and Jina's APIs."""

import math
from array import array
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import ContextLengthExceeded
from corral.gateway.api.fields.truncation import Truncation, first_ids
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.admission import pool_to_run
from corral.gateway.generation.run import evaluate
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.stream import Usage
from corral.model.pairs import cut_longest_first
from corral.protocol.wire import Output, Submit

router = new_router("Reranking")

Count = Annotated[Int, Field(ge=1)]

# Of a query that is to be cut, this much is read to tell whether it is longer than a document.
_LONGEST_QUERY = 2**20


class Document(Body):
    refused = {"image": ()}

    text: str


class RerankRequest(Truncation):
    refused = {
        **Truncation.refused,
        "activation": (True,),
        "instruction": ("",),
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
        "normalize": (True,),
        "rank_fields": (["text"],),
        "raw_scores": (False,),
        "use_activation": (True,),
    }

    model: str | None = None
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str | Document], Field(min_length=1)]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = Field(
        None, description="Cut each document to this many tokens, or to what the context leaves."
    )

    def text(self, index: int) -> str:
        document = self.documents[index]
        return document if isinstance(document, str) else document.text

    def document(self, index: int) -> dict[str, Any]:
        document = self.documents[index]
        return {"text": document} if isinstance(document, str) else document.model_dump()


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: dict[str, int]


@router.post("/rerank", response_model=Ranking)
@router.post("/v1/rerank", response_model=Ranking)
@router.post("/v2/rerank", response_model=Ranking)
async def rerank(body: RerankRequest, context: Context) -> Response:
    """Score how well each document answers the query, from 0 to 1, and list the best first."""
    pool = await pool_to_run(context, body.model, "rerank")
    context.limits.check("max_inputs", "documents", len(body.documents), "items")
    query, fitted = await context.threads.run(lambda: _tokenize(body, pool))
    form = pool.model.tokenizer.pair_format
    tokens = sum(each.query_tokens + len(each.ids) + form.special_tokens for each in fitted)
    pairs = (form.join(query[: each.query_tokens], each.ids) for each in fitted)
    submits = (Submit(ids, max_tokens=0, second_segment=second) for ids, second in pairs)
    logits = await evaluate(context, pool, submits, Usage(tokens), _logit)

    def result(index: int) -> Ranked:
        ranked = Ranked(index=index, relevance_score=_sigmoid(logits[index]))
        if body.return_documents:
            ranked["document"] = body.document(index)
        return ranked

    best = sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"id": context.request_id, "model": pool.name, "results": map(result, best)}
    reply["system_fingerprint"] = pool.fingerprint
    return sized_reply(reply | {"usage": usage}, context.threads)


@dataclass(frozen=True, slots=True)
class _Fitted:
    """A document's ids, and how much of the query goes with them."""

    ids: list[int]
    query_tokens: int


def _tokenize(body: RerankRequest, pool: Pool) -> tuple[list[int], list[_Fitted]]:
    """Return the query's ids and the documents', cut as far as the request allows."""
    model, special = pool.model, pool.model.tokenizer.pair_format.special_tokens
    room, parts = body.room(pool, special), model.text_parts(body.query)
    query = pool.gather(parts, "query") if room is None else first_ids(parts, _LONGEST_QUERY)

    def fit(index: int) -> _Fitted:
        parts, most = model.text_parts(body.text(index)), body.max_tokens_per_doc
        if room is not None:
            ids = first_ids(parts, min(most or _LONGEST_QUERY, max(room, len(query))))
            query_tokens, kept = cut_longest_first(len(query), len(ids), room)
            return _Fitted(ids[:kept], query_tokens)
        left, param = pool.context_length - special - len(query), f"documents[{index}]"
        if left < 1:
            raise _too_long(pool, "query", len(query) + special, "truncate_prompt_tokens")
        ids = first_ids(parts, min(most, left)) if most else pool.gather(parts, param)
        if len(ids) > left:
            raise _too_long(pool, param, len(query) + len(ids) + special, "max_tokens_per_doc")
        return _Fitted(ids, len(query))

    return query, list(map(fit, range(len(body.documents))))


def _too_long(pool: Pool, param: str, tokens: int, remedy: str) -> ContextLengthExceeded:
    size = "leaves no room for a document" if param == "query" else "is too long beside the query"
    return ContextLengthExceeded(
        f"{param} {size}: that makes {tokens} tokens, and the maximum context length of "
        f"{pool.name} is {pool.context_length} tokens. Shorten it, or have it cut with {remedy}.",
        param=param,
    )


def _logit(output: Output) -> float:
    return array("f", output.embedding)[0]


def _sigmoid(logit: float) -> float:
    # In this form, no logit overflows.
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
