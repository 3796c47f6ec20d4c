"""Counts a request's tokens against its key's quotas, and in the metrics."""

from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.ledger import Standing
from corral.gateway.accounts.quotas import Account, Demand, Quotas, Reservation, Verdict
from corral.gateway.metrics import Metrics
from corral.gateway.output.stream import Usage


class Bill:
    """What one request is charged. It is opened when work is sent, and settled at the end."""

    def __init__(self, quotas: Quotas, metrics: Metrics) -> None:
        self._quotas = quotas
        self._metrics = metrics
        self._account: Account | None = None
        self._reservation: Reservation | None = None
        self._standings: list[Standing] = []
        self.model = ""
        self.usage: Usage | None = None

    async def check(self, key: Key | None) -> None:
        """Raise `QuotaSpent` for a key that would be refused, before costly work is done for it."""
        if self.usage is None and (account := self._quotas.account(key)):
            self._accept(await account.check())

    async def open(self, key: Key | None, model: str, usage: Usage, demand: Demand) -> None:
        """Admit the request under its key's quotas, or raise `QuotaSpent`.

        `usage` may grow until the bill is settled. A request that sends work twice is counted
        once, and pays for the later work alone.
        """
        is_new_request = self.usage is None
        self.waive()
        if account := self._quotas.account(key):
            self._account, self._reservation = account, Reservation(demand, usage)
            self._accept(await account.admit(self._reservation, is_new_request=is_new_request))
        self.model, self.usage = model, usage

    def tightest_quotas(self) -> list[Standing]:
        """Return, for requests and for tokens, the quota of which least is left now."""
        used = self.usage.total_tokens if self.usage else 0
        standings = [each.less(used, "tokens") for each in self._standings]
        standings.sort(key=lambda each: (each.remaining, -each.renews_at), reverse=True)
        return list({standing.unit: standing for standing in standings}.values())

    def waive(self) -> None:
        """Charge no tokens for the work that was sent."""
        self.usage = None
        self._release()

    def settle(self) -> None:
        """Charge the tokens that were used."""
        self._release()
        if (usage := self.usage) is None:
            return
        amounts = {
            "prompt": usage.prompt_tokens,
            "completion": usage.completion_tokens,
            "cached": usage.cached_tokens,
        }
        for kind, amount in amounts.items():
            self._metrics.tokens.labels(self.model, kind).inc(amount)

    def _accept(self, verdict: Verdict) -> None:
        self._standings = verdict.standings
        if verdict.refusal:
            raise verdict.refusal

    def _release(self) -> None:
        if self._account and self._reservation:
            self._account.release(self._reservation, self.usage.total_tokens if self.usage else 0)
