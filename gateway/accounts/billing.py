"""Counts a request's tokens against its key's quotas, in its usage and in the metrics."""

import asyncio
from typing import TYPE_CHECKING

from corral.gateway.accounts.keys import Key
from corral.gateway.accounts.ledger import Ledger, Standing
from corral.gateway.accounts.quotas import Account, Demand, Quotas, Reservation, Verdict
from corral.gateway.accounts.saved_counts import SavedCounts
from corral.gateway.accounts.usage import Entry, UsageLog
from corral.gateway.metrics import Metrics
from corral.gateway.output.stream import Usage
from corral.runtime.database import Database

if TYPE_CHECKING:
    from redis.asyncio import Redis

ANYONE = "anyone"
"""The owner of what is stored at a gateway without keys."""


class Accounts:
    """A gateway's quotas and usage."""

    def __init__(
        self, database: Database, redis: "Redis | None", metrics: Metrics, quota_wait: float
    ) -> None:
        self._metrics = metrics
        self.usage = UsageLog(database)
        self._counts = SavedCounts(database, self.usage.source)
        self._ledger = Ledger(redis, self._counts)
        self.quotas = Quotas(self._ledger, quota_wait)
        self._saving = asyncio.Lock()

    async def charge(self, key: Key | None, model: str, usage: Usage) -> None:
        """Count the tokens of a job's request, once its result and its usage are stored."""
        self.count_in_metrics(model, usage)
        if key and key.tokens:
            await self._ledger.spend(key, "tokens", usage.total_tokens)

    def count_in_metrics(self, model: str, usage: Usage) -> None:
        amounts = {
            "prompt": usage.prompt_tokens,
            "completion": usage.completion_tokens,
            "cached": usage.cached_tokens,
        }
        for kind, amount in amounts.items():
            self._metrics.tokens.labels(model, kind).inc(amount)

    async def save(self) -> None:
        """Write the usage and the quotas' counts to the database."""
        async with self._saving:
            await self._counts.save()
            await self.usage.save()


class Bill:
    """What one request is charged. It is opened when work is sent, and settled at the end.

    A job's request may run more than once, so its bill only reserves tokens. Whoever stores its
    result charges them.
    """

    def __init__(self, accounts: Accounts, *, only_reserves: bool) -> None:
        self._accounts = accounts
        self._only_reserves = only_reserves
        self._account: Account | None = None
        self._reservation: Reservation | None = None
        self._standings: list[Standing] = []
        self.is_counted = False
        """Whether the request has been counted against its key's quota of requests."""
        self.model = ""
        self.usage: Usage | None = None

    async def check(self, key: Key | None) -> None:
        """Raise `QuotaSpent` for a key that would be refused, before costly work is done for it."""
        if not self.is_counted and (account := self._accounts.quotas.account(key)):
            self._accept(await account.check())

    async def open(self, key: Key | None, model: str, usage: Usage, demand: Demand) -> None:
        """Admit the request under its key's quotas, or raise `QuotaSpent`.

        `usage` may grow until the bill is settled. A request that sends work twice is counted
        once, and pays for the later work alone.
        """
        self.waive()
        if account := self._accounts.quotas.account(key):
            self._account = account
            self._reservation = Reservation(demand, usage, is_for_job=self._only_reserves)
            self._accept(await account.admit(self._reservation, is_new_request=not self.is_counted))
        self.model, self.usage, self.is_counted = model, usage, True
        if not self._only_reserves:
            owner, name = (key.owner_id, key.name) if key else (ANYONE, "")
            self._accounts.usage.begin(self, Entry.today(owner, name, model), usage)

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
        if self.usage and not self._only_reserves:
            self._accounts.count_in_metrics(self.model, self.usage)

    def _accept(self, verdict: Verdict) -> None:
        self._standings = verdict.standings
        if verdict.refusal:
            raise verdict.refusal

    def _release(self) -> None:
        self._accounts.usage.end(self, is_charged=self.usage is not None)
        if self._account and self._reservation:
            self._account.release(self._reservation, self.usage.total_tokens if self.usage else 0)
