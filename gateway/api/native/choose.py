"""The route `/v1/choose`, which scores how likely the model finds each whole option."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from corral.errors import InvalidRequest
from corral.gateway.api.fields.conversation import ChatMessage, PromptOptions
from corral.gateway.api.fields.generation import Share
from corral.gateway.api.fields.openings import opening_of
from corral.gateway.api.fields.output import finite, usage_body
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.inputs import chat_prompt
from corral.gateway.generation.run import evaluate
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.routing import Context, new_router
from corral.gateway.output.stream import Usage
from corral.protocol.wire import Image, Submit

router = new_router("Choosing")

# A prompt's last whitespace is tokenized again with every option.
_MAX_SPACE_BEFORE_OPTION = 1024


class ChooseRequest(PromptOptions):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    options: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    min_coverage: Share = 0


class ScoredOption(TypedDict):
    text: str
    logprob: float
    probability: float


class Chosen(TypedDict):
    choice: str | None
    coverage: float
    options: list[ScoredOption]
    usage: dict[str, Any]
    system_fingerprint: str


@dataclass(frozen=True)
class _Question:
    """A request as token ids: the prefix that all options share, and each one's ending."""

    shared: list[int]
    endings: list[tuple[int, ...]]
    """For each option, the tokens that are scored."""
    stop_ids: frozenset[int] = frozenset()
    """If there are any, one of them must follow the option."""
    images: tuple[Image, ...] = ()


@router.post("/v1/choose")
async def choose(body: ChooseRequest, context: Context) -> Chosen:
    """Score each option as the continuation of a prompt or the reply to messages, and pick one.

    `coverage` is the share of the model's probability that the options hold together. `choice` is
    the likeliest option, or null if `coverage` is below `min_coverage`.
    """
    pool = await context.pool_to_run(
        body.model, "generation", lambda: opening_of(body.messages or body.prompt or "")
    )
    context.limits.check("max_choose_options", "options", len(body.options), "items")
    question = await _tokenize(body, context, pool)
    pool.check_room(len(question.shared) + max(map(len, question.endings)), needed=1)
    scores, usage = await _score(context, pool, question)

    logprobs = [scores[ending] for ending in question.endings]
    total = _log_sum(logprobs)
    disjoint = scores if question.stop_ids else _without_extensions(scores)
    coverage = min(sum(math.exp(scores[ending]) for ending in disjoint), 1.0)
    likeliest = body.options[logprobs.index(max(logprobs))]
    return Chosen(
        choice=likeliest if coverage >= body.min_coverage else None,
        coverage=coverage,
        options=[
            ScoredOption(text=text, logprob=logprob, probability=math.exp(logprob - total))
            for text, logprob in zip(body.options, logprobs, strict=True)
        ],
        usage=usage_body(usage),
        system_fingerprint=pool.fingerprint,
    )


async def _tokenize(body: ChooseRequest, context: RequestContext, pool: Pool) -> _Question:
    tokenizer, prompt = pool.model.tokenizer, body.prompt
    if (prompt is None) == (body.messages is None):
        raise InvalidRequest("Give exactly one of prompt and messages.", param="prompt")
    longest = tokenizer.encode_in_parts(max(body.options, key=len))
    await context.threads.run_unless_small(lambda: pool.gather(longest, "options"))
    if prompt is not None:
        context.ignore(body.prompt_options_set())
        return await context.threads.run(lambda: _after_prompt(pool, prompt, body.options))
    conversation = await context.threads.run_unless_small(
        lambda: body.conversation(body.messages or [])
    )
    if conversation.ending != "new_turn":
        raise InvalidRequest(
            "After messages, an option is a whole turn. To continue a text, use prompt.",
            param="messages",
        )
    endings = await context.threads.run(
        lambda: [
            tuple(tokenizer.encode(tokenizer.escape_special(option))) for option in body.options
        ],
    )
    shared = await chat_prompt(context, pool, conversation)
    return _Question(shared.ids, endings, pool.model.stop_ids, shared.images)


def _after_prompt(pool: Pool, prompt: str, options: list[str]) -> _Question:
    """Tokenize options that continue a raw prompt.

    Scoring starts at the first token that any option changes, so all scores are comparable.
    """
    tokenizer, stem = pool.model.tokenizer, prompt.rstrip() or prompt
    stem = prompt[: max(len(stem), len(prompt) - _MAX_SPACE_BEFORE_OPTION)]
    stem_ids = pool.gather(pool.model.raw_parts(stem))
    endings = [prompt[len(stem) :] + tokenizer.escape_special(option) for option in options]
    head, tails = tokenizer.encode_endings(stem, stem_ids, ["", *endings])
    common = len(commonprefix(tails))  # noqa: RUF071 (these are not paths)
    if not (shared := head + tails[0][:common]):
        raise invalid_field("prompt", "needs at least one whole token before the options.")
    return _Question(shared, [tuple(tail[common:]) for tail in tails[1:]])


async def _score(
    context: RequestContext, pool: Pool, question: _Question
) -> tuple[dict[tuple[int, ...], float], Usage]:
    """Return each ending's log-probability, and the usage.

    Each distinct ending is one sequence. The worker's prefix cache computes what they share once.
    """
    endings = list(dict.fromkeys(question.endings))
    submits = (
        Submit(
            [*question.shared, *ending],
            max_tokens=0,
            score_from=len(question.shared),
            score_next=sorted(question.stop_ids),
            images=question.images,
        )
        for ending in endings
    )
    usage = Usage(len(question.shared), completion_tokens=sum(map(len, endings)))
    outputs = await evaluate(context, pool, submits, usage, lambda output: output)
    usage.cached_tokens = outputs[0].cached_tokens
    scores = {}
    for ending, output in zip(endings, outputs, strict=True):
        values = [logprob.value for logprob in output.prompt_logprobs]
        own, stops = values[: len(ending)], values[len(ending) :]
        scores[ending] = finite(sum(own) + _log_sum(stops or [0]))
    return scores, usage


def _without_extensions(endings: Iterable[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Yield the endings that do not start with another one.

    The probability of "New" already includes that of "New York".
    """
    kept = None
    for ending in sorted(endings):
        if kept is None or ending[: len(kept)] != kept:
            kept = ending
            yield ending


def _log_sum(logprobs: Iterable[float]) -> float:
    values = list(map(finite, logprobs))
    highest = max(values)
    return highest + math.log(sum(math.exp(value - highest) for value in values))
