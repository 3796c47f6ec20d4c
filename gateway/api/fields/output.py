"""Usage, log-probabilities and pages of lists, as OpenAI's APIs write them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from corral.gateway.http.bodies import Int, invalid_field
from corral.gateway.output.delta import ScoredToken
from corral.gateway.output.stream import Usage
from corral.model.tokenizer import Tokenizer
from corral.settings import Limits

Alternatives = Annotated[Int, Field(ge=0)]


def usage_body(usage: Usage) -> dict[str, Any]:
    """Return usage as completions and `/v1/choose` write it."""
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def response_usage_body(usage: Usage) -> dict[str, Any]:
    """Return usage as responses and batches write it."""
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }


def alternatives(top_logprobs: int, limits: Limits, *, asked: bool, how: str) -> int | None:
    """Return how many alternatives to report for each token, or None for no log-probabilities.

    `how` tells the client, in an error, how this dialect asks for log-probabilities.
    """
    limits.check("max_top_logprobs", "top_logprobs", top_logprobs)
    if top_logprobs and not asked:
        raise invalid_field("top_logprobs", f"is {top_logprobs}, which needs {how}.")
    return top_logprobs if asked else None


def finite(logprob: float) -> float:
    """Clamp a log-probability to -9999, as OpenAI does, because JSON has no minus infinity."""
    return max(logprob, -9999.0)


def entries(tokens: Iterable[ScoredToken], tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    """Yield the tokens as entries of OpenAI's `logprobs` list, without stop tokens."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelling = tokenizer.bytes_of(token_id)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(spelling)}

    return (
        {
            **entry(token.id, token.logprob.value),
            "top_logprobs": [entry(*other) for other in token.logprob.alternatives],
        }
        for token in tokens
        if token.logprob and not token.is_stop
    )


def list_body(data: list[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }
