"""Says who pays for the use of a model, and how much."""

import secrets
from dataclasses import dataclass, field

from corral.gateway.accounts.callers import Caller, Grant
from corral.gateway.output.stream import Usage
from corral.policy.models import Price
from corral.quotas import Unit


@dataclass(frozen=True, slots=True)
class Payer:
    """A caller, the grant under which they use a model, and that model's price at the time."""

    caller: Caller
    grant: Grant
    model: str
    price: Price | None

    def cost(self, usage: Usage) -> int:
        """Return what a usage costs, in billionths."""
        if not self.price:
            return 0
        return self.price.cost(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)

    def amounts(self, usage: Usage) -> dict[Unit, int]:
        return {"tokens": usage.total_tokens, "budget": self.cost(usage)}


@dataclass(frozen=True, slots=True, eq=False)
class Charge:
    """What a request has used, and who pays for it."""

    payer: Payer
    usage: Usage
    id: str = field(default_factory=lambda: secrets.token_hex(16))
