"""Log-probabilities as OpenAI's APIs write them."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from corral.errors import InvalidRequest
from corral.gateway.http.bodies import Int
from corral.gateway.output.delta import ScoredToken
from corral.model.tokenizer import Tokenizer
from corral.settings import Limits

Alternatives = Annotated[Int, Field(ge=0)]


def alternatives(top_logprobs: int, limits: Limits, *, asked: bool, how: str) -> int | None:
    """Return how many alternatives to report for each token, or None for no log-probabilities.

    `how` tells the client, in an error, how this dialect asks for log-probabilities.
    """
    limits.check("max_top_logprobs", "top_logprobs", top_logprobs)
    if top_logprobs and not asked:
        raise InvalidRequest(
            f"top_logprobs is {top_logprobs}, which needs {how}.", param="top_logprobs"
        )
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
