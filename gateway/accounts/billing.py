"""Counts a request's tokens against its key's quotas, and in the metrics."""

from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.quotas import Quotas
from corral.gateway.metrics import Metrics
from corral.gateway.output.stream import Usage


class Bill:
    """What one request is charged. It is opened when work is sent, and settled at the end."""

    def __init__(self, quotas: Quotas, metrics: Metrics) -> None:
        self._quotas = quotas
        self._metrics = metrics
        self._key: Key | None = None
        self.model = ""
        self.usage: Usage | None = None

    async def open(self, key: Key | None, model: str, usage: Usage) -> None:
        """Admit the request under its key's quotas, or raise `QuotaSpent`.

        `usage` may grow until the bill is settled. A request that sends work twice is admitted
        once, and pays for the later work alone.
        """
        if key and self.usage is None:
            await self._quotas.admit(key)
        self._key, self.model, self.usage = key, model, usage

    def waive(self) -> None:
        """Charge no tokens for this request."""
        self.usage = None

    def settle(self) -> None:
        """Charge the tokens that were used."""
        if (usage := self.usage) is None:
            return
        amounts = {
            "prompt": usage.prompt_tokens,
            "completion": usage.completion_tokens,
            "cached": usage.cached_tokens,
        }
        for kind, amount in amounts.items():
            self._metrics.tokens.labels(self.model, kind).inc(amount)
        if self._key:
            self._quotas.charge(self._key, usage.total_tokens)
