"""Reranking with a cross-encoder, in the shape of Cohere's and Jina's APIs."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from corral.errors import ContextLengthExceeded
from corral.gateway.api.fields.inputs import Truncation, cut_input, cut_text, read_ids
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.run import evaluate
from corral.gateway.http.bodies import Body, Int
from corral.gateway.http.replies import sized_reply
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.stream import Usage
from corral.gateway.prompt.model import Model
from corral.model.encoder import Frame, Purpose
from corral.model.pairs import Pair, cut_longest_first
from corral.model.tokenizer import count_shared, joined
from corral.protocol.profile import Side
from corral.protocol.wire import Output, Submit
from corral.settings import Limits

router = new_router("Reranking")

Count = Annotated[Int, Field(ge=1)]
Pairs = tuple[int, Iterator[Pair]]
"""The tokens of all pairs together, and the pairs."""

# Of a query that is to be cut, this much is read to tell whether it is longer than a document.
_LONGEST_QUERY = 2**20


class Document(Body):
    refused = {"image": ()}

    text: str


class RerankRequest(Truncation):
    refused = {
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
    prompt_name: str | None = Field(None, description="One of the prompts saved with the model.")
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
    pool = await context.pool_to_run(body.model, "rerank", lambda: opening_of(body.query))
    context.limits.check("max_inputs", "documents", len(body.documents), "items")
    encoder = pool.model.encoder
    purpose = encoder.purpose(body.prompt_name)
    tokenize = _templated_pairs if encoder.has_template else _plain_pairs
    tokens, pairs = await context.threads.run(lambda: tokenize(body, pool, purpose, context.limits))
    prompt_length = encoder.prompt_length(purpose)
    submits = (
        Submit(ids, max_tokens=0, second_segment=second, prompt_length=prompt_length)
        for ids, second in pairs
    )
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


def _plain_pairs(body: RerankRequest, pool: Pool, purpose: Purpose, limits: Limits) -> Pairs:
    """Join the query to each document with the tokenizer's separators, cut as far as allowed."""
    encoder, form = pool.model.encoder, pool.model.tokenizer.pair_format
    special = form.special_tokens
    side = body.side(pool.model)
    room = body.room(pool.context_length, special)
    parts = encoder.text_parts(purpose.prompt + body.query)
    query = pool.gather(parts, "query") if room is None else read_ids(parts, _LONGEST_QUERY, side)

    def fit(index: int) -> _Fitted:
        parts, most = encoder.text_parts(body.text(index)), body.max_tokens_per_doc
        if room is not None:
            ids = read_ids(parts, min(most or _LONGEST_QUERY, max(room, len(query))), side)
            query_tokens, kept = cut_longest_first(len(query), len(ids), room)
            return _Fitted(cut_text(ids, kept, side), query_tokens)
        left, param = pool.context_length - special - len(query), f"documents[{index}]"
        if left < 1:
            raise _too_long(pool, "query", len(query) + special, "truncate_prompt_tokens")
        ids = read_ids(parts, min(most, left), side) if most else pool.gather(parts, param)
        if len(ids) > left:
            raise _too_long(pool, param, len(query) + len(ids) + special, "max_tokens_per_doc")
        return _Fitted(ids, len(query))

    fitted = list(map(fit, range(len(body.documents))))
    tokens = sum(each.query_tokens + len(each.ids) + special for each in fitted)
    pairs = (form.join(cut_text(query, each.query_tokens, side), each.ids) for each in fitted)
    return tokens, pairs


def _templated_pairs(body: RerankRequest, pool: Pool, purpose: Purpose, limits: Limits) -> Pairs:
    """Write the query and each document into the model's template, cut as far as allowed."""
    encoder, context = pool.model.encoder, pool.context_length
    frame = encoder.frame(purpose, limits)
    kept = encoder.kept_frame(purpose, limits)
    side = body.side(pool.model)
    room = body.room(context, len(frame))
    most = context if room is None else room + len(frame)
    alone = encoder.parts([body.query, ""], purpose, limits)
    query = pool.gather(alone, "query") if room is None else read_ids(alone, most, "right")
    if room is None and len(query) >= context:
        raise _too_long(pool, "query", len(query), "truncate_prompt_tokens")
    if room is None and body.max_tokens_per_doc:
        # Only the document may be cut, so all that stands before it stays.
        filled = joined(encoder.parts([body.query, "0"], purpose, limits))
        kept = Frame(query[: count_shared(query, filled)], kept.after)

    def fit(index: int) -> _Fitted:
        text, param = body.text(index), f"documents[{index}]"
        if body.max_tokens_per_doc and body.max_tokens_per_doc < context:
            text = _cut_document(pool.model, text, body.max_tokens_per_doc, side)
        parts = encoder.parts([body.query, text], purpose, limits)
        may_cut = room is not None or body.max_tokens_per_doc
        ids = cut_input(parts, most, kept, side) if may_cut else pool.gather(parts, param)
        if len(ids) > context:
            raise _too_long(pool, param, len(ids), "max_tokens_per_doc")
        shared = count_shared(query, ids)  # So that a long query is held only once.
        return _Fitted(ids[shared:], shared)

    fitted = list(map(fit, range(len(body.documents))))
    tokens = sum(each.query_tokens + len(each.ids) for each in fitted)
    inputs = (query[: each.query_tokens] + each.ids for each in fitted)
    return tokens, (Pair(ids, len(ids)) for ids in inputs)


def _cut_document(model: Model, text: str, count: int, side: Side) -> str:
    ids = read_ids(model.encoder.text_parts(text), count + 1, side)
    if len(ids) <= count:
        return text
    ids = cut_text(ids, count, side)
    kept = b"".join(map(model.tokenizer.bytes_of, ids)).decode(errors="ignore")
    return kept.removeprefix(" ") if model.tokenizer.drops_leading_space else kept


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
