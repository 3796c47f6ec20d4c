"""The request fields that OpenAI's chat and text completions share."""

from typing import Annotated

from pydantic import Field

from corral.gateway.api.fields.generation import Budget, GenerationFields, budget
from corral.gateway.http.bodies import Body, Int
from corral.settings import Limits


class StreamOptions(Body):
    include_usage: bool = False


class CompletionFields(GenerationFields):
    max_tokens: Budget | None = None
    max_completion_tokens: Budget | None = None
    n: Annotated[Int, Field(ge=1)] = 1
    stream_options: StreamOptions | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def answer_count(self, limits: Limits) -> int:
        limits.check("max_n", "n", self.n)
        return self.n

    def token_budget(self, *, echo: bool = False) -> int | None:
        """Return the limit on an answer's tokens. Of its two spellings, the newer one counts."""
        if self.max_completion_tokens is not None:
            return budget(self.max_completion_tokens, "max_completion_tokens", echo=echo)
        return budget(self.max_tokens, "max_tokens", echo=echo)
