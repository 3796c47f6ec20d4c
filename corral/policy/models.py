"""What gateways need to know of a cluster file's models: their prices, and their providers."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from corral.policy.fields import Secret, Section, Text, Url
from corral.quotas import NANO

PerMillion = Annotated[float, Field(ge=0, le=10**7)]


class Price(Section):
    """What a million tokens cost. Cached and output tokens cost as input does, unless given."""

    input: PerMillion
    cached: PerMillion | None = None
    output: PerMillion | None = None

    def cost(self, prompt_tokens: int, output_tokens: int = 0, cached_tokens: int = 0) -> int:
        """Return a cost in billionths. The cached tokens are among those of the prompt."""
        cached = self.input if self.cached is None else self.cached
        output = self.input if self.output is None else self.output
        per_million = (prompt_tokens - cached_tokens) * self.input
        per_million += cached_tokens * cached + output_tokens * output
        return round(per_million * (NANO // 10**6))


def _base_url(url: str) -> str:
    if urlsplit(url).path.rstrip("/").endswith(("/chat/completions", "/embeddings")):
        raise ValueError("should end before /chat/completions or /embeddings")
    return url


class Provider(Section):
    """An OpenAI-compatible API, and one of its models."""

    url: Annotated[Url, AfterValidator(_base_url)]
    """What comes before `/chat/completions`."""
    model: Text
    key: Secret | None = None
    kind: Literal["generation", "embedding"] | None = None
    """None lets the provider decide which requests it takes."""
    timeout: Annotated[float, Field(gt=0)] = 600
    """The seconds for which it may be silent."""


class HostedEntry(Section):
    """A model that a provider runs."""

    provider: Provider
    max_context: int | None = None
    arena: bool = False

    @property
    def fingerprint(self) -> str:
        """What its answers come from, as far as Corral can know."""
        return self.provider.model
